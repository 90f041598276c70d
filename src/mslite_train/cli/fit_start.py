"""The model that `mslite-train fit` begins with, and the steps that a source and `auto` share in making it."""

from __future__ import annotations

import argparse
import contextlib
from dataclasses import dataclass
from typing import Any

from mslite_train.api.authoring import make_trainable
from mslite_train.api.sources import ModelSource
from mslite_train.api.train_model import TrainModel
from mslite_train.cli import common, export_options, fit_heads
from mslite_train.cli.fit_defaults import Budget
from mslite_train.compiler.optimizers import Adam, LearningRateOverride
from mslite_train.compiler.survey import Survey
from mslite_train.data.array_dataset import ArrayDataset
from mslite_train.data.dataset import Dataset
from mslite_train.errors import InputError

_DEFAULT_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Start:
    """The model that a run begins with, and its training data."""

    model: TrainModel
    data: Dataset
    file_size: int  # That of the training model.
    budget: Budget | None = None  # Without one, the run has no defaults but those of `TrainModel.fit`.
    note: str = ""  # What was decided for the user.


def classes_of(options: argparse.Namespace, data: Dataset, survey: Survey) -> list[str] | None:
    """Return the classes that the model is to tell apart, or None if the labels are no classes."""
    if not fit_heads.takes_classes(options) or (survey.is_regression and not options.loss):
        return None
    if options.class_names:
        return list(options.class_names)
    if isinstance(data, ArrayDataset):
        try:
            classes = data.class_names
        except InputError:  # Its arrays are named for the model's inputs.
            return None
    else:
        classes = data.class_names
    ignored = str(_DEFAULT_IGNORED_LABEL if options.ignore_index is None else options.ignore_index)
    return classes and [name for name in classes if name != ignored]


def default_to_adam(arguments: dict[str, Any], learning_rate: float, weight_decay: float = 0.0) -> None:
    """Set the optimizer, unless a flag other than --learning-rate has."""
    chosen = arguments.get("optimizer")
    if isinstance(chosen, LearningRateOverride):
        learning_rate = chosen.learning_rate
    elif chosen is not None:
        return
    arguments["optimizer"] = Adam(learning_rate, weight_decay=weight_decay, decoupled=bool(weight_decay))


def open_trainable(
    options: argparse.Namespace, source: ModelSource, arguments: dict[str, Any]
) -> tuple[TrainModel, int]:
    with contextlib.nullcontext() if options.json else export_options.print_export_log():
        file = make_trainable(source, **arguments)
    return common.open_train_model(options, file), len(file)
