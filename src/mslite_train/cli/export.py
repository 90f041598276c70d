"""`mslite-train export`: writes any model as an inference model in some format, or a training model's weights."""

from __future__ import annotations

import argparse

from mslite_train.api.model import Model, set_metadata
from mslite_train.api.train_model import TrainModel
from mslite_train.cli import common, data_options, export_options
from mslite_train.cli.samples import SampleReader
from mslite_train.data import splits
from mslite_train.errors import InputError
from mslite_train.system.files import MODEL_FORMATS

_FORMATS = (*MODEL_FORMATS, "safetensors", "micro")  # The last is a file of weights for MindSpore Lite Micro.


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "export", _export)
    common.add_model_arguments(parser, any_source=True, weights=True)
    common.add_output_argument(parser, "the file to write: .ms, .onnx, .tflite, .c, .keras or .safetensors")
    add = parser.add_argument
    add("--format", choices=_FORMATS, help="the format (default: by the suffix, or ms if there is none)")
    add("--float16", action="store_true", help="with --format micro: store the weights as float16")
    export_options.add_arguments(parser, batch_size_flag="--batch-size")
    data_options.add_arguments(parser, labelled=False, flag="--calibration", purpose="typical inputs to quantize with")


def _export_model(options: argparse.Namespace, model: TrainModel | Model, path: str, file_format: str) -> None:
    reader = SampleReader(options, model, labelled=False)
    calibration = None
    if options.data:
        calibration = tuple(reader.read(options.data, splits.FOR_TRAINING).arrays)
    reader.check_options_were_used(exports_scaling=True)
    reader.classes.check_not_reordered()
    if options.class_names:
        set_metadata(model, reader.metadata)
    arguments = export_options.export_arguments(options)
    with export_options.print_export_log():
        model.export(path, format=file_format, calibration=calibration, mean=options.mean, std=options.std, **arguments)


def _check_options_apply(options: argparse.Namespace, file_format: str) -> None:
    idle_flags = []
    if file_format not in MODEL_FORMATS:
        idle_flags += export_options.given_flags(options)
        if options.data:
            idle_flags.append("--calibration")
    if options.float16 and file_format != "micro":
        idle_flags.append("--float16")
    if idle_flags:
        raise InputError(
            f"{idle_flags[0]} does not apply to the format {file_format!r}. Leave it out, or choose another --format."
        )


def _export(options: argparse.Namespace) -> None:
    """Export a model for inference, trained or not, or write only a training model's weights."""
    from mslite_train.export.destinations import paths_of

    path = common.output_path(options)
    file_format = options.format or export_options.format_of(path)
    _check_options_apply(options, file_format)
    common.check_distinct_paths(paths_of(path, file_format), [options.model, options.weights, *(options.data or ())])
    with common.open_model(options) as model:
        if file_format in MODEL_FORMATS:
            _export_model(options, model, path, file_format)
        elif not isinstance(model, TrainModel):
            raise InputError(f"The format {file_format!r} is for a training model. Make one with the prepare command.")
        elif file_format == "safetensors":
            model.save_weights(path)
        else:
            model.export_micro_weights(path, float16=options.float16)
