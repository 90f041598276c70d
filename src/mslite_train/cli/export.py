"""`mslite-train export`."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli import samples, splits
from mslite_train.cli.common import Commands, add_command, add_model, check_distinct, open_for_training
from mslite_train.errors import InputError
from mslite_train.system.files import MODEL_FORMATS, suffix_of

_OF_MODELS = ("--quantize", "--calibration", "--batch-size", "--outputs", "--no-optimize")
_FLAGS = {**dict.fromkeys(MODEL_FORMATS, _OF_MODELS), "safetensors": (), "micro": ("--float16",)}
_SCHEMES = {None: False, "weights": True, "full": "full"}


def register(commands: Commands) -> None:
    parser = add_command(commands, "export", _export)
    add_model(parser, weights=True)
    target, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    target.add_argument(
        "target", nargs="?", metavar="OUTPUT", help="a .ms, .onnx, .tflite, .c, .keras or .safetensors file"
    )
    target.add_argument("-o", "--output", metavar="OUTPUT", help="the same, as an option")
    add("--format", choices=_FLAGS, help="default: by the suffix, or ms without one")
    add("--quantize", nargs="?", choices=("weights", "full"), help="int8 weights, or with 'full' activations too")
    add("--batch-size", type=int, metavar="N", help="the number of rows, such as 1 for a microcontroller")
    add("--outputs", nargs="+", metavar="TENSOR", help="end the model at these tensors")
    add("--no-optimize", action="store_true", help="write the runtime's own .ms export")
    add("--float16", action="store_true", help="store Micro weights as float16")
    samples.add_options(parser, labelled=False, flag="--calibration")


def spelled_out(arguments: Sequence[str]) -> Iterator[str]:
    """A bare --quantize may stand before a file's name, which argparse would take for its value."""
    for argument, following in itertools.zip_longest(arguments, arguments[1:]):
        is_bare = len(argument) > 2 and "--quantize".startswith(argument) and following not in ("weights", "full")
        yield "--quantize=weights" if is_bare and arguments[0] == "export" else argument


def format_of(path: str) -> str:
    from mslite_train.export.destinations import export_format

    return "safetensors" if suffix_of(path) == "safetensors" else export_format(path)


@contextlib.contextmanager
def _printing_the_log() -> Iterator[None]:
    log, handler = logging.getLogger("mslite_train.export"), logging.StreamHandler(sys.stdout)
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _write_model(options: argparse.Namespace, model: TrainModel, path: str, kind: str) -> None:
    reader = samples.Reader(options, model, labelled=False)
    calibration = options.data and tuple(reader.read(options.data, splits.FOR_TRAINING).arrays)
    reader.check_options_were_used()
    reader.check_keeps_the_order()
    if options.class_names or options.mean or options.std:
        trainer_of(model).file.set_metadata(reader.metadata)
    with _printing_the_log():
        model.export(
            path,
            format=kind,
            quantize=_SCHEMES[options.quantize],  # type: ignore[arg-type]
            calibration=calibration,
            batch_size=options.batch_size,
            outputs=options.outputs,
            optimize=not options.no_optimize,
        )


def _export(options: argparse.Namespace) -> None:
    """Write a training model's inference model, or its weights."""
    from mslite_train.export.destinations import paths_of

    path, options.calibration = options.output or options.target or "", options.data
    kind = options.format or format_of(path)
    for flag in (*_OF_MODELS, "--float16"):
        if getattr(options, flag[2:].replace("-", "_")) not in (None, False) and flag not in _FLAGS[kind]:
            raise InputError(f"{flag} does not apply to the format {kind!r}. Leave it out, or choose another --format.")
    check_distinct(paths_of(path, kind), [options.model, options.weights, *(options.data or ())])
    with open_for_training(options) as model:
        if kind == "safetensors":
            model.save_weights(path)
        elif kind == "micro":
            model.export_micro_weights(path, float16=options.float16)
        else:
            _write_model(options, model, path, kind)
