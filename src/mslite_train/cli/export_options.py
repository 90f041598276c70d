"""The flags that `export` and `fit` share, and the arguments of `Model.export` that they stand for."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from mslite_train.cli import common
from mslite_train.system.files import suffix_of

# The `quantize` argument for each value of --quantize.
_QUANTIZE_ARGUMENTS = {None: False, "weights": True, "full": "full", "int16": "int16"}
_SHORTEST_QUANTIZE_FLAG = {"export": "--q", "fit": "--qua"}  # By the command. `fit` also has --quiet.
_ATTRIBUTES = ("quantize", "keep_float", "outputs", "no_optimize", "io", "channels_last", "streaming", "no_in_place")


def add_arguments(parser: argparse.ArgumentParser, *, batch_size_flag: str) -> None:
    parser.set_defaults(export_batch_size_flag=batch_size_flag)
    add = parser.add_argument_group("export").add_argument
    add(
        "--quantize", nargs="?", choices=("weights", "full", "int16"),
        help="store the weights as int8. 'full' also makes the activations int8, and 'int16' int16",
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
    add(
        batch_size_flag, dest="export_batch_size", type=int, metavar="N",
        help="the batch size of the export, such as 1 for a microcontroller",
    )  # fmt: skip
    add("--outputs", nargs="+", metavar="TENSOR", help="cut the model off at these tensors, which become its outputs")
    add("--no-optimize", action="store_true", help="write the .ms file as the runtime itself exports it")
    add(
        "--streaming",
        action="store_true",
        help="export a causal net that takes the next frames and its state",
    )
    add("--no-in-place", action="store_true", help="compile a .tflite or .onnx anew, without its source's interface")


def given_flags(options: argparse.Namespace) -> list[str]:
    """Return those of the flags that the command line has."""
    flags = [common.flag_of(name) for name in _ATTRIBUTES if getattr(options, name) not in (None, False)]
    return flags if options.export_batch_size is None else [*flags, options.export_batch_size_flag]


def export_arguments(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "quantize": _QUANTIZE_ARGUMENTS[options.quantize],
        "keep_float": options.keep_float,
        "batch_size": options.export_batch_size,
        "outputs": options.outputs,
        "optimize": not options.no_optimize,
        "streaming": options.streaming,
        "io": options.io,
        "channels_last": options.channels_last,
        "in_place": not options.no_in_place,
    }


def expand_bare_quantize(arguments: Sequence[str]) -> list[str]:
    """Return the command line with --quantize=weights in place of each --quantize that has no value.

    argparse would otherwise take a file name after it for its value. It also accepts abbreviations, such as --quant.
    """
    if not arguments or arguments[0] not in _SHORTEST_QUANTIZE_FLAG:
        return list(arguments)
    shortest = _SHORTEST_QUANTIZE_FLAG[arguments[0]]
    expanded = []
    for argument, next_argument in itertools.zip_longest(arguments, arguments[1:]):
        is_quantize = argument.startswith(shortest) and "--quantize".startswith(argument)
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
