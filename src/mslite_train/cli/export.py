"""`mslite-train export`: writes any model as an inference model in some format, or a training model's weights."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence

from mslite_train.api.model import Model, set_metadata
from mslite_train.api.train_model import TrainModel
from mslite_train.cli import common, data_options
from mslite_train.cli.samples import SampleReader
from mslite_train.data import splits
from mslite_train.errors import InputError
from mslite_train.system.files import MODEL_FORMATS, suffix_of

# The options that apply to each --format. "micro" is a file of weights for MindSpore Lite Micro.
_MODEL_OPTIONS = (
    "quantize",
    "calibration",
    "keep_float",
    "batch_size",
    "outputs",
    "no_optimize",
    "io",
    "channels_last",
    "streaming",
    "no_in_place",
)
_OPTIONS_BY_FORMAT = {**dict.fromkeys(MODEL_FORMATS, _MODEL_OPTIONS), "safetensors": (), "micro": ("float16",)}
# The `quantize` argument of `TrainModel.export` for each value of --quantize.
_QUANTIZE_ARGUMENTS = {None: False, "weights": True, "full": "full", "int16": "int16"}


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "export", _export)
    common.add_model_arguments(parser, any_source=True, weights=True)
    common.add_output_argument(parser, "the file to write: .ms, .onnx, .tflite, .c, .keras or .safetensors")
    add = parser.add_argument
    add("--format", choices=_OPTIONS_BY_FORMAT, help="the format (default: by the suffix, or ms if there is none)")
    add(
        "--quantize", nargs="?", choices=("weights", "full", "int16"),
        help="store the weights as int8. With --calibration, 'full' makes the activations int8 and 'int16' int16",
    )  # fmt: skip
    add(
        "--keep-float", nargs="*", metavar="LAYER",
        help="the layers that stay float32, by names or patterns (default: those that integers cannot hold)",
    )  # fmt: skip
    add(
        "--io", choices=("float32", "int8", "uint8"),
        help="the type of the inputs and outputs. With uint8 an image is raw pixels (default: as the source has them)",
    )  # fmt: skip
    add("--channels-last", action="store_true", help="make images (height, width, channels), as a camera gives them")
    add("--batch-size", type=int, metavar="N", help="the batch size of the export, such as 1 for a microcontroller")
    add("--outputs", nargs="+", metavar="TENSOR", help="cut the model off at these tensors, which become its outputs")
    add("--no-optimize", action="store_true", help="write the .ms file as the runtime itself exports it")
    add(
        "--streaming",
        action="store_true",
        help="export a causal net that takes the next frames and its state",
    )
    add("--no-in-place", action="store_true", help="compile a .tflite or .onnx anew, without its source's interface")
    add("--float16", action="store_true", help="with --format micro: store the weights as float16")
    data_options.add_arguments(parser, labelled=False, flag="--calibration", purpose="typical inputs to quantize with")


def expand_bare_quantize(arguments: Sequence[str]) -> list[str]:
    """Return the command line with --quantize=weights in place of each --quantize that has no value.

    argparse would otherwise take a file name after it for its value. It also accepts abbreviations, such as --quant.
    """
    if not arguments or arguments[0] != "export":
        return list(arguments)
    expanded = []
    for argument, next_argument in itertools.zip_longest(arguments, arguments[1:]):
        is_quantize = len(argument) > len("--") and "--quantize".startswith(argument)
        has_value = next_argument in ("weights", "full", "int16")
        expanded.append("--quantize=weights" if is_quantize and not has_value else argument)
    return expanded


def format_of(path: str) -> str:
    """Return the format that a file's suffix asks for."""
    from mslite_train.export.destinations import export_format

    return "safetensors" if suffix_of(path) == "safetensors" else export_format(path)


@contextlib.contextmanager
def print_export_log() -> Iterator[None]:
    """Print to stdout what the library logs about an export."""
    logger = logging.getLogger("mslite_train.export")
    handler = logging.StreamHandler(sys.stdout)
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)


def _export_model(options: argparse.Namespace, model: TrainModel | Model, path: str, file_format: str) -> None:
    reader = SampleReader(options, model, labelled=False)
    calibration = None
    if options.data:
        calibration = tuple(reader.read(options.data, splits.FOR_TRAINING).arrays)
    reader.check_options_were_used(exports_scaling=True)
    reader.classes.check_not_reordered()
    if options.class_names:
        set_metadata(model, reader.metadata)
    with print_export_log():
        model.export(
            path,
            format=file_format,
            quantize=_QUANTIZE_ARGUMENTS[options.quantize],  # type: ignore[arg-type]
            calibration=calibration,
            keep_float=options.keep_float,
            batch_size=options.batch_size,
            outputs=options.outputs,
            optimize=not options.no_optimize,
            streaming=options.streaming,
            io=options.io,
            channels_last=options.channels_last,
            mean=options.mean,
            std=options.std,
            in_place=not options.no_in_place,
        )


def _check_options_apply(options: argparse.Namespace, file_format: str) -> None:
    values = vars(options) | {"calibration": options.data}  # Every subcommand has its data files under `data`.
    for name in (*_MODEL_OPTIONS, "float16"):
        if values[name] and name not in _OPTIONS_BY_FORMAT[file_format]:
            raise InputError(
                f"{common.flag_of(name)} does not apply to the format {file_format!r}. "
                "Leave it out, or choose another --format."
            )


def _export(options: argparse.Namespace) -> None:
    """Export a model for inference, trained or not, or write only a training model's weights."""
    from mslite_train.export.destinations import paths_of

    path = common.output_path(options)
    file_format = options.format or format_of(path)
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
