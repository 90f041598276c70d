"""`mslite-train export`."""

from __future__ import annotations

import argparse

from mslite_train.cli.common import Commands, add_command, add_model, check_distinct, open_for_training
from mslite_train.errors import InputError

# The options that each format takes.
_FORMATS = {"ms": {"quantize", "outputs"}, "safetensors": set(), "micro": {"float16"}}


def register(commands: Commands) -> None:
    parser = add_command(commands, "export", _export)
    add_model(parser, weights=True)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("target", nargs="?", metavar="OUTPUT", help="the file to write")
    target.add_argument("-o", "--output", metavar="OUTPUT", help="the same, as an option")
    parser.add_argument("--format", choices=_FORMATS, help="default: safetensors for a name that ends so, else ms")
    parser.add_argument("--quantize", action="store_true", help="store int8 weights")
    parser.add_argument("--outputs", nargs="+", metavar="TENSOR", help="end the model at these tensors")
    parser.add_argument("--float16", action="store_true", help="store Micro weights as float16")


def format_of(path: str) -> str:
    return "safetensors" if path.endswith(".safetensors") else "ms"


def _export(options: argparse.Namespace) -> None:
    """Write a training model's inference model, or its weights."""
    path = options.output or options.target or ""
    kind = options.format or format_of(path)
    for name in set().union(*_FORMATS.values()) - _FORMATS[kind]:
        if getattr(options, name):
            raise InputError(
                f"--{name} does not apply to the format {kind!r}. Leave it out, or choose another --format."
            )
    check_distinct([path], [options.model, options.weights])
    with open_for_training(options) as model:
        write = {"ms": model.export, "safetensors": model.save_weights, "micro": model.export_micro_weights}[kind]
        write(path, **{name: getattr(options, name) for name in _FORMATS[kind]})
