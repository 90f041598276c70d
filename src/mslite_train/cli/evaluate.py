"""`mslite-train evaluate`: measures a model on labelled data."""

from __future__ import annotations

import argparse
from typing import Any

import numpy as np

from mslite_train.api.model import Model
from mslite_train.cli import common, confusions, data_options
from mslite_train.cli.samples import SampleReader
from mslite_train.data import splits
from mslite_train.errors import InputError
from mslite_train.system import mapped


def register(commands: common.Commands) -> None:
    add_arguments(common.add_command(commands, "evaluate", _evaluate))


def add_arguments(parser: argparse.ArgumentParser, **help_texts: Any) -> None:
    """Add the arguments of `evaluate`, all of which `fit` has too."""
    common.add_model_arguments(parser, any_source=True, weights=True, threads=True, **help_texts)
    data_options.add_arguments(parser, labelled=True)
    parser.add_argument(
        "--metrics", nargs="+", action="extend", metavar="NAME",
        help="the metrics to report: accuracy, balanced_accuracy, f1, auc, mae, mse, rmse or, in evaluate, "
        "confusion_matrix",
    )  # fmt: skip
    common.add_json_flag(parser)


def _evaluate(options: argparse.Namespace) -> None:
    """Measure a classifier's accuracy, other metrics, and a training model's loss."""
    with common.open_model(options) as model:
        if isinstance(model, Model) and options.sample_weight:
            raise InputError("--sample-weight weighs the loss, and an inference model has none.")
        reader = SampleReader(options, model, labelled=True)
        data = reader.read(options.data, splits.FOR_TESTING)
        reader.check_options_were_used()
        reader.classes.warn_if_order_was_guessed()
        for array in data.arrays:
            mapped.release_as_read(array)
        if isinstance(model, Model):
            results = model.evaluate(*data.arrays, metrics=options.metrics)
        else:
            results = model.evaluate(*data.arrays, sample_weight=data.weights, metrics=options.metrics)
    if options.json:
        common.print_json(results)
        return
    matrices = {name: value for name, value in results.items() if isinstance(value, np.ndarray)}
    common.print_table([(name, f"{value:.6g}") for name, value in results.items() if name not in matrices])
    class_names = reader.metadata.class_names
    for name, matrix in matrices.items():
        output = name.removesuffix("confusion_matrix")[:-1] or next(iter(class_names), "")
        confusions.print_classes(confusions.names_for(matrix, class_names.get(output, ())), matrix)
