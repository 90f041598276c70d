"""`mslite-train convert` and `mslite-train prepare`."""

from __future__ import annotations

import argparse
from dataclasses import fields

from mslite_train.cli.common import Commands, add_command, check_distinct, given
from mslite_train.errors import InputError
from mslite_train.files import write_atomically

_SETTINGS = ("learning_rate", "momentum", "nesterov", "weight_decay", "decoupled")


def register(commands: Commands) -> None:
    _add_files(add_command(commands, "convert", _convert))
    parser = add_command(commands, "prepare", _prepare)
    _add_files(parser)
    parser.add_argument("--loss", help="cross_entropy (the default), binary_cross_entropy, mse or l1")
    parser.add_argument("--optimizer", choices=("adam", "sgd"), default="adam", help="default: adam")
    parser.add_argument("--learning-rate", "--lr", type=float, metavar="RATE", help="default: 0.001, or 0.01 for sgd")
    parser.add_argument("--momentum", type=float, help="for sgd")
    parser.add_argument("--nesterov", action="store_true", default=None, help="for sgd")
    parser.add_argument("--weight-decay", type=float, metavar="DECAY", help="default: 0")
    parser.add_argument("--decoupled", action="store_true", default=None, help="for adam: decay weights as AdamW does")
    parser.add_argument("--batch-size", type=int, metavar="ROWS", help="default: 32")
    parser.add_argument("--trainable", nargs="+", action="extend", metavar="PATTERN", help="default: every parameter")
    parser.add_argument("--num-classes", type=int, metavar="N", help="replace the last layer with a fresh one")
    parser.add_argument("--train-output", metavar="NAME", help="the output to train, if the model has several")
    parser.add_argument("--class-axis", type=int, metavar="AXIS", help="of the output, if the graph does not tell")


def _add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="an ONNX, TFLite, MindIR or .ms inference model")
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("target", nargs="?", metavar="OUTPUT", help="the .ms file to write")
    target.add_argument("-o", "--output", metavar="OUTPUT", help="the same, as an option")
    parser.add_argument(
        "--input-shape", type=_named_shape, action="append", default=[], metavar="NAME=1,3,64,64",
        help="the shape of an input that has open sizes besides the batch",
    )  # fmt: skip
    parser.add_argument("--batch-axis", type=int, metavar="AXIS", help="of the first input, if the graph does not tell")


def _named_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not all(size.strip().isdecimal() for size in sizes.split(",")):
        raise argparse.ArgumentTypeError(f"expected a name and sizes, such as image=1,3,64,64, got {text!r}")
    return name, tuple(map(int, sizes.split(",")))


def _target(options: argparse.Namespace) -> str:
    path: str = options.output or options.target or ""
    check_distinct([path], [options.source])
    return path


def _convert(options: argparse.Namespace) -> None:
    """Convert a model to a .ms inference model."""
    from mslite_train.authoring import convert

    path = _target(options)
    write_atomically(
        path, [convert(options.source, input_shapes=dict(options.input_shape), batch_axis=options.batch_axis)]
    )


def _prepare(options: argparse.Namespace) -> None:
    """Add a loss, gradients and an optimizer to a model, and write a .ms training model."""
    from mslite_train.authoring import make_trainable
    from mslite_train.losses import CrossEntropy
    from mslite_train.optimizers import SGD, Adam

    path, kind = _target(options), SGD if options.optimizer == "sgd" else Adam
    settings = given(**{name: getattr(options, name) for name in _SETTINGS})
    if foreign := sorted(settings.keys() - {field.name for field in fields(kind)}):
        raise InputError(f"--{foreign[0]} does not apply to {options.optimizer}. Choose another --optimizer.")
    if options.class_axis is not None and options.loss not in (None, "cross_entropy"):
        raise InputError(f"--class-axis does not apply to {options.loss}.")
    loss = options.loss if options.class_axis is None else CrossEntropy(axis=options.class_axis)
    data = make_trainable(
        options.source,
        optimizer=kind(**settings),
        trainable=options.trainable,
        num_classes=options.num_classes,
        output=options.train_output,
        input_shapes=dict(options.input_shape),
        batch_axis=options.batch_axis,
        **given(loss=loss, batch_size=options.batch_size),
    )
    write_atomically(path, [data])
