"""Turns the MODEL of `mslite-train fit` into a training model: as it is, from a source, or as a net of `auto`."""

from __future__ import annotations

import argparse
import contextlib
import os
from dataclasses import replace
from typing import Any

from mslite_train.api.sources import explain_errors, is_ms_file
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli import common, fit_heads, prepare_options
from mslite_train.cli.fit_defaults import Budget
from mslite_train.cli.fit_start import Start, classes_of, default_to_adam, open_trainable
from mslite_train.cli.samples import dataset_of
from mslite_train.compiler.optimizers import LearningRateOverride
from mslite_train.compiler.survey import Survey, survey_source
from mslite_train.data.dataset import Dataset
from mslite_train.data.table_dataset import TableDataset
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import REGRESSION_LOSSES
from mslite_train.runtime.model_file import InferenceModelError
from mslite_train.runtime.shape_probe import probe_output_shapes

_HEAD_LEARNING_RATE = 0.003
_HEAD_BUDGET = Budget(steps=500, max_epochs=100)
_NET_BUDGET = Budget(steps=1000, max_epochs=100)


def is_auto(options: argparse.Namespace) -> bool:
    return bool(options.model == "auto" and not os.path.isfile("auto"))


def open_start(options: argparse.Namespace) -> Start:
    arguments = prepare_options.trainable_arguments(options)
    if is_auto(options):
        from mslite_train.cli.auto.start import start_auto

        return start_auto(options, arguments)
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
                classes = classes_of(options, data, survey)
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
    fit_heads.check_old_classes_train(options, survey, classes)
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


def _start_source(options: argparse.Namespace, arguments: dict[str, Any]) -> Start:
    survey = Survey()
    if options.calls is None and not options.state:
        with explain_errors(options.model, "made trainable"):
            survey = survey_source(
                options.model, options.train_output, dict(options.input_shape), options.batch_axis, probe_output_shapes
            )
    data = _training_data(options, survey)
    classes = classes_of(options, data, survey)
    arguments |= fit_heads.head_arguments(options, survey, classes, is_prepared=False)
    fit_heads.check_old_classes_train(options, survey, classes)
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
        default_to_adam(arguments, _HEAD_LEARNING_RATE)
        note = "Only a new head trains, on the features of the layers before it. To train those too, pass --trainable."
    elif has_new_head:
        note = "The model gets a new head, which trains with the layers before it."
    if has_new_head and survey.class_names:
        note += " Its old classes are dropped, unless you pass --keep-head."
    if options.quantize_aware and options.calibration:
        arguments["calibration"] = prepare_options.read_calibration(options, options.model, options.calibration)
    model, file_size = open_trainable(options, options.model, arguments)
    return Start(model, data, file_size, _HEAD_BUDGET if trains_head_alone else _NET_BUDGET, note)


def _check_model_is_not_replaced(options: argparse.Namespace) -> None:
    if options.output and os.path.realpath(options.output) == os.path.realpath(options.model):
        raise InputError(
            f"-o would replace {options.model} by a model of another kind, or without its classes. Choose another "
            "name. To add classes to a training model, pass --keep-head."
        )
