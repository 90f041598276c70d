"""`mslite-train convert` and `mslite-train prepare`."""

from __future__ import annotations

import argparse

from mslite_train.cli import recipes
from mslite_train.cli.common import Commands, add_command, check_distinct, given
from mslite_train.compiler.lora import LoRA
from mslite_train.errors import InputError
from mslite_train.system.files import check_ms_name, check_writable, write_ms


def register(commands: Commands) -> None:
    _add_files(add_command(commands, "convert", _convert))
    parser = add_command(commands, "prepare", _prepare)
    _add_files(parser)
    recipes.add_options(parser)
    add = parser.add_argument
    add("--batch-size", type=int, metavar="ROWS", help="default: 32")
    add(
        "--trainable", nargs="+", action="extend", metavar="PATTERN", help="default: all that the source has not frozen"
    )
    add("--freeze-statistics", action="store_true", help="batch norms use their running statistics, and keep them")
    add("--num-classes", action="append", metavar="[OUTPUT=]N", help="put a fresh last layer on the model")
    add("--keep-head", action="store_true", help="with --num-classes: the old classes keep their weights")
    add("--quantize-frozen", action="store_true", help="keep the large weights that do not train as int8")
    add("--lora", action="append", metavar="PATTERN", help="train adapters beside the dense layers that match")
    add("--lora-rank", type=int, metavar="N", help="with --lora: their rank (default: 8)")
    add("--lora-alpha", type=float, metavar="X", help="with --lora: their scale times their rank (default: 8)")
    add("--no-augment", action="store_true", help="leave out a Keras model's augmentation layers")
    add("--train-output", metavar="NAME", help="the output to train, if the model has several")


def _lora_of(options: argparse.Namespace) -> LoRA | None:
    settings = given(rank=options.lora_rank, alpha=options.lora_alpha)
    if settings and not options.lora:
        raise InputError("--lora-rank and --lora-alpha need --lora, with the layers that get adapters.")
    return LoRA(targets=options.lora, **settings) if options.lora else None


def _add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a Keras, ONNX, TFLite, MindIR or .ms inference model")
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
    check_ms_name(path)
    check_writable(path)
    return path


def _convert(options: argparse.Namespace) -> None:
    """Convert a model to a .ms inference model."""
    from mslite_train.api.authoring import convert

    path = _target(options)
    write_ms(path, [convert(options.source, input_shapes=dict(options.input_shape), batch_axis=options.batch_axis)])


def _prepare(options: argparse.Namespace) -> None:
    """Add a loss, gradients and an optimizer to a model, and write a .ms training model."""
    from mslite_train.api.authoring import make_trainable

    path = _target(options)
    data = make_trainable(
        options.source,
        loss=recipes.loss_of(options),
        loss_weights=recipes.loss_weights_of(options),
        optimizer=recipes.optimizer_of(options),
        clip_norm=options.clip_norm,
        trainable=options.trainable,
        freeze_statistics=options.freeze_statistics,
        num_classes=recipes.classes_of(options),
        keep_head=options.keep_head,
        lora=_lora_of(options),
        quantize_frozen=options.quantize_frozen,
        augment=not options.no_augment,
        output=options.train_output,
        input_shapes=dict(options.input_shape),
        batch_axis=options.batch_axis,
        **given(batch_size=options.batch_size),
    )
    write_ms(path, [data])
