"""Turns the MODEL of `mslite-train fit` into a training model: as it is, from a source, or as a net of `auto`."""

from __future__ import annotations

import argparse
import contextlib
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from mslite_train.api.authoring import make_trainable
from mslite_train.api.sources import ModelSource, explain_errors, is_ms_file
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import check_integer, format_items
from mslite_train.cli import common, export_options, fit_heads, prepare_options
from mslite_train.cli.fit_defaults import Budget
from mslite_train.cli.samples import dataset_of
from mslite_train.compiler.optimizers import Adam, LearningRateOverride
from mslite_train.compiler.survey import Survey, survey_source
from mslite_train.data.array_dataset import ArrayDataset
from mslite_train.data.dataset import Dataset
from mslite_train.data.folder_dataset import FolderDataset
from mslite_train.data.image_dataset import ImageDataset
from mslite_train.data.labels import ClassLookup
from mslite_train.data.table_dataset import TableDataset
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import REGRESSION_LOSSES, placeholder_class_name
from mslite_train.runtime.model_file import InferenceModelError
from mslite_train.runtime.shape_probe import probe_output_shapes

if TYPE_CHECKING:
    from mslite_train.cli.auto.design import Task

_DEFAULT_IGNORED_LABEL = -100
_RAW_PIXEL_STD = 1 / 255
_HEAD_LEARNING_RATE = 0.003
_HEAD_BUDGET = Budget(steps=500, max_epochs=100)
_NET_BUDGET = Budget(steps=1000, max_epochs=100)
# At a new net's high learning rate the validation loss is noisy, and one lucky epoch must not end the run.
_AUTO_PATIENCE_SHARE = 0.5
# The flags that change a trained net, and so have no use with `auto`.
_SOURCE_FLAGS = (
    "trainable", "num_classes", "keep_head", "lora", "quantize_frozen", "quantize_aware", "freeze_statistics", "calls",
    "state", "train_output", "input_shape", "batch_axis",
)  # fmt: skip


@dataclass(frozen=True)
class Start:
    """The model that a run begins with, and its training data."""

    model: TrainModel
    data: Dataset
    file_size: int  # That of the training model.
    budget: Budget | None = None  # Without one, the run has no defaults but those of `TrainModel.fit`.
    note: str = ""  # What was decided for the user.


def is_auto(options: argparse.Namespace) -> bool:
    return bool(options.model == "auto" and not os.path.isfile("auto"))


def open_start(options: argparse.Namespace) -> Start:
    arguments = prepare_options.trainable_arguments(options)
    if is_auto(options):
        return _start_auto(options, arguments)
    if options.image_size:
        raise InputError("--image-size is for auto. If a source leaves its size open, pass --input-shape.")
    model = _open_if_prepared(options)
    if model is None:
        return _start_source(options, arguments)
    with contextlib.ExitStack() as stack:
        stack.enter_context(model)
        survey = _survey_training_model(model)
        data = _training_data(options, survey)
        has_flags = any(not isinstance(value, LearningRateOverride) for value in arguments.values())
        classes = None
        # Weights bring their own class names, and --class-names renames the model's.
        if options.keep_head or (survey.class_names and not (options.weights or options.class_names)):
            with contextlib.suppress(InputError):  # Reading the data for the model tells more.
                classes = _classes_of(options, data, survey)
        if not has_flags and not fit_heads.brings_new_classes(survey, classes or ()):
            if options.weights:
                model.load_weights(options.weights)
            if options.learning_rate is not None:
                model.learning_rate = options.learning_rate
            stack.pop_all()
            return Start(model, data, os.path.getsize(options.model))
    if options.replay and not options.num_classes and fit_heads.brings_new_classes(survey, classes or ()):
        options = common.with_options(options, keep_head=True)
        arguments["keep_head"] = True
    arguments |= fit_heads.head_arguments(options, survey, classes, is_prepared=True)
    _warn_of_forgetting(options, survey, classes)
    start = _prepare(options, arguments, survey, data, may_replace_model=True)
    if options.replay and options.keep_head:  # A day's few samples train as they do on a day without a new class.
        return replace(start, budget=None)
    return start if options.keep_head or "num_classes" in arguments else replace(start, budget=None, note="")


def _open_if_prepared(options: argparse.Namespace) -> TrainModel | None:
    if not is_ms_file(options.model):
        return None
    try:
        return common.open_train_model(common.with_options(options, weights=None))
    except InferenceModelError:
        return None


def _survey_training_model(model: TrainModel) -> Survey:
    manifest = trainer_of(model).file.manifest
    survey = Survey(label_columns=manifest.metadata.label_columns, has_loss=True)
    if len(model.outputs) > 1:
        return survey
    (output,) = model.outputs
    batch_axis = manifest.batch_axes.get(output.name, 0)
    return replace(
        survey,
        sample_shape=tuple(size for axis, size in enumerate(output.shape) if axis != batch_axis),
        class_names=manifest.metadata.class_names.get(output.name, ()),
        is_regression=any(term.kind in REGRESSION_LOSSES for term in manifest.terms),
    )


def _training_data(options: argparse.Namespace, survey: Survey) -> Dataset:
    """The label columns that the model has saved are named, so that the dataset finds its classes without the model."""
    label = options.label or list(survey.label_columns) or None
    return dataset_of(common.with_options(options, label=label), options.data)


def _classes_of(options: argparse.Namespace, data: Dataset, survey: Survey) -> list[str] | None:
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


def _warn_of_forgetting(options: argparse.Namespace, survey: Survey, classes: Sequence[str] | None) -> None:
    """--keep-head keeps the old classes' places, but only their samples keep the model knowing them."""
    if not options.keep_head or options.replay or not classes:
        return
    lookup = ClassLookup(survey.class_names)
    present = {lookup.find(name) for name in classes}
    missing = [
        name
        for number, name in enumerate(survey.class_names)
        if number not in present and name != placeholder_class_name(number)
    ]
    are_numbers = lookup.accepts_class_numbers and all(map(str.isdecimal, classes))
    if missing and not are_numbers:
        warnings.warn(
            f"The data has no samples of {format_items(missing)}, so the model forgets those classes, and its held-out "
            "samples cannot show that. Add some of them, or keep some with --replay.",
            stacklevel=1,
        )


def _start_source(options: argparse.Namespace, arguments: dict[str, Any]) -> Start:
    survey = Survey()
    if options.calls is None and not options.state:
        with explain_errors(options.model, "made trainable"):
            survey = survey_source(
                options.model, options.train_output, dict(options.input_shape), options.batch_axis, probe_output_shapes
            )
    data = _training_data(options, survey)
    classes = _classes_of(options, data, survey)
    arguments |= fit_heads.head_arguments(options, survey, classes, is_prepared=False)
    _warn_of_forgetting(options, survey, classes)
    has_table_of_numbers = isinstance(data, TableDataset) and classes is None
    if has_table_of_numbers and survey.sample_shape is not None and not survey.has_loss:
        arguments.setdefault("loss", "mse")
    return _prepare(options, arguments, survey, data, may_replace_model=False)


def _prepare(
    options: argparse.Namespace, arguments: dict[str, Any], survey: Survey, data: Dataset, *, may_replace_model: bool
) -> Start:
    """Make a training model of the source. A new head trains alone, unless the user or the source says what trains."""
    has_new_head = "num_classes" in arguments and not arguments.get("keep_head")
    if not may_replace_model or (has_new_head and not options.num_classes):
        _check_model_is_not_replaced(options)
    says_what_trains = options.trainable or options.lora or survey.has_frozen_layers
    trains_head_alone = has_new_head and not (says_what_trains or survey.is_untrained)
    note = ""
    if trains_head_alone:
        arguments["trainable"] = []
        _default_to_adam(arguments, _HEAD_LEARNING_RATE)
        note = "Only a new head trains, on the features of the layers before it. To train those too, pass --trainable."
    elif has_new_head:
        note = "The model gets a new head, which trains with the layers before it."
    if has_new_head and survey.class_names:
        note += " Its old classes are dropped, unless you pass --keep-head."
    if options.quantize_aware and options.calibration:
        arguments["calibration"] = prepare_options.read_calibration(options, options.model, options.calibration)
    model, file_size = _open(options, options.model, arguments)
    return Start(model, data, file_size, _HEAD_BUDGET if trains_head_alone else _NET_BUDGET, note)


def _check_model_is_not_replaced(options: argparse.Namespace) -> None:
    if options.output and os.path.realpath(options.output) == os.path.realpath(options.model):
        raise InputError(
            f"-o would replace {options.model} by a model of another kind, or without its classes. Choose another "
            "name. To add classes to a training model, pass --keep-head."
        )


def _default_to_adam(arguments: dict[str, Any], learning_rate: float, weight_decay: float = 0.0) -> None:
    """Set the optimizer, unless a flag other than --learning-rate has."""
    chosen = arguments.get("optimizer")
    if isinstance(chosen, LearningRateOverride):
        learning_rate = chosen.learning_rate
    elif chosen is not None:
        return
    arguments["optimizer"] = Adam(learning_rate, weight_decay=weight_decay, decoupled=bool(weight_decay))


def _open(options: argparse.Namespace, source: ModelSource, arguments: dict[str, Any]) -> tuple[TrainModel, int]:
    with contextlib.nullcontext() if options.json else export_options.print_export_log():
        file = make_trainable(source, **arguments)
    return common.open_train_model(options, file), len(file)


def _start_auto(options: argparse.Namespace, arguments: dict[str, Any]) -> Start:
    from mslite_train.cli.auto import designer_for

    for name in _SOURCE_FLAGS:
        if getattr(options, name) not in (None, False, []):
            raise InputError(f"{common.flag_of(name)} is for a source, and auto makes a new net. Leave it out.")
    if options.mean or options.std:
        raise InputError("A net of auto takes raw values, and scales them itself. Leave out --mean and --std.")
    os.stat(options.data[0])  # A mistyped folder would be taken for a file of arrays.
    data = _data_for_auto(options)
    design_net = designer_for(data)
    task = _task_of(options, data)
    design = design_net(task)
    arguments.setdefault("loss", design.loss or ("cross_entropy" if task.class_count else "mse"))
    arguments.setdefault("batch_size", design.batch_size)
    _default_to_adam(arguments, design.learning_rate, design.weight_decay)
    model, file_size = _open(options, design.net, arguments)
    file = trainer_of(model).file
    std = (_RAW_PIXEL_STD,) if isinstance(data, ImageDataset) else ()
    file.set_metadata(replace(file.manifest.metadata, mean=(), std=std))
    budget = Budget(
        steps=design.steps,
        max_epochs=design.max_epochs,
        patience_share=_AUTO_PATIENCE_SHARE,
        has_new_norms=bool(file.running_statistic_names()),
    )
    note = f"The net takes samples of the shape {list(model.inputs[0].shape[1:])}."
    if not task.has_labels:
        note += " No column was taken for labels, so it is an anomaly detector. To predict a column, pass --label."
    return Start(model, data, file_size, budget, note)


def _data_for_auto(options: argparse.Namespace) -> Dataset:
    """Images and sounds are augmented. But images are not flipped, since left and right may be what tells the class."""
    data = dataset_of(options, options.data)
    if not isinstance(data, FolderDataset) or options.no_augment or options.augment:
        return data
    changes = ["flip=0", *(options.augment_with or ())] if isinstance(data, ImageDataset) else None
    return dataset_of(common.with_options(options, augment=True, augment_with=changes), options.data)


def _task_of(options: argparse.Namespace, data: Dataset) -> Task:
    from mslite_train.cli.auto.design import Task

    task = Task(data=data, sample_shape=data.sample_shape, seed=options.seed or 0)
    if options.image_size:
        if not isinstance(data, ImageDataset):
            raise InputError("--image-size is for images. Leave it out.")
        height, width = (check_integer("--image-size", side, 1) for side in options.image_size)
        task = replace(task, sample_shape=(height, width, task.sample_shape[-1]), is_shape_chosen=True)
    if classes := _classes_of(options, data, Survey()):
        fit_heads.check_has_several(classes)
        return replace(task, class_count=len(classes))
    if not isinstance(data, TableDataset):
        return task
    if data.label_values is None and data.class_names:
        raise InputError("The labels are names, and --loss is one for numbers. Leave it out.")
    return replace(task, label_values=data.label_values)
