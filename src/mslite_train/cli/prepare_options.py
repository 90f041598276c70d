"""The flags that `prepare` and `fit` share, and the arguments of `make_trainable` that they stand for."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Sequence
from typing import Any

from mslite_train.api.model import Model
from mslite_train.cli import common, loss_and_optimizer
from mslite_train.cli.samples import SampleReader
from mslite_train.compiler.lora import LoRA
from mslite_train.data import splits
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add all but the loss's --class-weight, of which `fit` has its own, and those of `common.add_shape_arguments`."""
    add = parser.add_argument_group("what trains").add_argument
    add("--batch-size", type=int, metavar="N", help="the largest number of samples in a batch (default: 32)")
    add(
        "--trainable", nargs="+", action="extend", metavar="PATTERN",
        help="train only the parameters whose names match (default: all that the source has not frozen)",
    )  # fmt: skip
    add(
        "--freeze-statistics", action="store_true",
        help="make batch norms use their running statistics in training too, and never update them",
    )  # fmt: skip
    add(
        "--num-classes", action="append", metavar="[OUTPUT=]N",
        help="replace the last layer by a new one with N classes",
    )  # fmt: skip
    add("--keep-head", action="store_true", help="with a new head: keep the old classes and their weights")
    add("--quantize-frozen", action="store_true", help="store the large frozen weights as int8")
    add(
        "--quantize-aware", action=argparse.BooleanOptionalAction,
        help="train with the rounding that an int8 export will have (default: if the source is int8)",
    )  # fmt: skip
    add("--lora", action="append", metavar="PATTERN", help="train LoRA adapters on the dense layers whose names match")
    add("--lora-rank", type=int, metavar="N", help="the rank of the adapters (default: 8)")
    add("--lora-alpha", type=float, metavar="X", help="scale the adapters' output by X / rank (default: 8)")
    add(
        "--no-augment",
        action="store_true",
        help="leave out a Keras model's augmentation layers, or auto's augmentation",
    )
    add("--calls", type=int, metavar="N", help="for a model with state: train on sequences of N calls")
    add(
        "--state", type=_parse_state_pair, action="append", default=[], metavar="INPUT=OUTPUT",
        help="an input that gets this output of the call before",
    )  # fmt: skip
    add("--train-output", metavar="NAME", help="the output to train, if the model has several")
    loss_and_optimizer.add_arguments(parser)


def _parse_state_pair(text: str) -> tuple[str, str]:
    input_name, _, output_name = text.partition("=")
    if not input_name or not output_name:
        raise argparse.ArgumentTypeError(f"expected an input and an output, such as state=next_state, got {text!r}")
    return input_name, output_name


def _lora_argument(options: argparse.Namespace) -> LoRA | None:
    settings = common.drop_unset(rank=options.lora_rank, alpha=options.lora_alpha)
    if options.lora:
        return LoRA(targets=options.lora, **settings)
    if settings:
        raise InputError("--lora-rank and --lora-alpha need --lora, with the layers that get adapters.")
    return None


def _num_classes_argument(options: argparse.Namespace) -> int | dict[str, int] | None:
    if not options.num_classes:
        return None
    texts = common.parse_per_output("--num-classes", options.num_classes)
    try:
        counts = {output: int(text) for output, text in texts.items()}
    except ValueError:
        raise InputError(f"--num-classes takes an integer, got {', '.join(texts.values())}.") from None
    if common.NO_OUTPUT in counts:  # A bare N, which is then the only entry.
        return counts[common.NO_OUTPUT]
    return counts


def trainable_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments of `make_trainable` for the flags that were given, and no others."""
    return common.drop_unset(
        loss=loss_and_optimizer.loss_argument(options),
        loss_weights=loss_and_optimizer.loss_weights_argument(options),
        optimizer=loss_and_optimizer.optimizer_argument(options),
        clip_norm=options.clip_norm,
        batch_size=options.batch_size,
        trainable=options.trainable,
        freeze_statistics=options.freeze_statistics or None,
        num_classes=_num_classes_argument(options),
        keep_head=options.keep_head or None,
        lora=_lora_argument(options),
        quantize_frozen=options.quantize_frozen or None,
        quantize_aware=options.quantize_aware,
        augment=False if options.no_augment else None,
        output=options.train_output,
        calls=options.calls,
        state=dict(options.state) or None,
        input_shapes=dict(options.input_shape) or None,
        batch_axis=options.batch_axis,
    )


def read_calibration(options: argparse.Namespace, source: str, paths: Sequence[str]) -> tuple[Array, ...]:
    """Return the samples of those files as the source takes them."""
    from mslite_train.api.authoring import convert

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `make_trainable` gives those that apply to training.
        data = convert(source, input_shapes=dict(options.input_shape), batch_axis=options.batch_axis)
    with Model(data) as model:
        reader = SampleReader(common.with_options(options, class_names=None, sample_weight=None), model, labelled=False)
        arrays = tuple(reader.read(paths, splits.FOR_TRAINING).arrays)
    reader.check_options_were_used()
    return arrays
