"""`mslite-train convert` and `mslite-train prepare`, which write a .ms file for a model of another format.

They are the command-line forms of `mt.convert` and `mt.make_trainable`.
"""

from __future__ import annotations

import argparse
import warnings
from dataclasses import replace

from mslite_train.api.model import Model
from mslite_train.cli import common, data_options, export, loss_and_optimizer
from mslite_train.cli.samples import SampleReader
from mslite_train.compiler.lora import LoRA
from mslite_train.data import splits
from mslite_train.errors import InputError
from mslite_train.formats import msfile
from mslite_train.runtime.arrays import Array
from mslite_train.system.files import check_ms_name, check_writable, write_ms


def register(commands: common.Commands) -> None:
    _add_source_arguments(common.add_command(commands, "convert", _convert))
    parser = common.add_command(commands, "prepare", _prepare)
    _add_source_arguments(parser)
    loss_and_optimizer.add_arguments(parser)
    add = parser.add_argument
    add("--batch-size", type=int, metavar="N", help="the largest number of samples in a batch (default: 32)")
    add(
        "--trainable", nargs="+", action="extend", metavar="PATTERN",
        help="train only the parameters whose names match (default: all that the source has not frozen)",
    )  # fmt: skip
    add(
        "--freeze-statistics", action="store_true", default=None,
        help="make batch norms use their running statistics in training too, and never update them",
    )  # fmt: skip
    add(
        "--num-classes", action="append", metavar="[OUTPUT=]N",
        help="replace the last layer by a new one with N classes",
    )  # fmt: skip
    add("--keep-head", action="store_true", help="with --num-classes: keep the weights of the old classes")
    add("--quantize-frozen", action="store_true", default=None, help="store the large frozen weights as int8")
    add(
        "--quantize-aware", action=argparse.BooleanOptionalAction,
        help="train with the rounding that an int8 export will have (default: if the source is int8)",
    )  # fmt: skip
    add("--lora", action="append", metavar="PATTERN", help="train LoRA adapters on the dense layers whose names match")
    add("--lora-rank", type=int, metavar="N", help="the rank of the adapters (default: 8)")
    add("--lora-alpha", type=float, metavar="X", help="scale the adapters' output by X / rank (default: 8)")
    add("--no-augment", action="store_true", help="leave out a Keras model's augmentation layers")
    add("--calls", type=int, metavar="N", help="for a model with state: train on sequences of N calls")
    add(
        "--state", type=_parse_state_pair, action="append", default=[], metavar="INPUT=OUTPUT",
        help="an input that gets this output of the call before",
    )  # fmt: skip
    add("--train-output", metavar="NAME", help="the output to train, if the model has several")
    purpose = "typical inputs, for --quantize-aware of a float model or to see what --quantize-frozen costs"
    data_options.add_arguments(parser, labelled=False, flag="--calibration", purpose=purpose)


def _add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a Keras, ONNX, TFLite, MindIR or .ms model")
    common.add_output_argument(parser, "the .ms file to write")
    common.add_shape_arguments(parser)


def _parse_state_pair(text: str) -> tuple[str, str]:
    input_name, _, output_name = text.partition("=")
    if not input_name or not output_name:
        raise argparse.ArgumentTypeError(f"expected an input and an output, such as state=next_state, got {text!r}")
    return input_name, output_name


def _checked_output_path(options: argparse.Namespace) -> str:
    path = common.output_path(options)
    common.check_distinct_paths([path], [options.source])
    check_ms_name(path)
    check_writable(path)
    return path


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


def _read_calibration(options: argparse.Namespace) -> tuple[Array, ...] | None:
    from mslite_train.api.authoring import convert

    if options.class_names:
        raise InputError("--class-names is for the data that trains. Pass it to the fit command.")
    if not options.data:
        for name in (*data_options.TABLE_OPTIONS, *data_options.IMAGE_OPTIONS):
            if getattr(options, name) is not None:
                raise InputError(f"{common.flag_of(name)} is for the data of --calibration. Leave it out.")
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # `make_trainable` gives those that apply to training.
        data = convert(options.source, input_shapes=dict(options.input_shape), batch_axis=options.batch_axis)
    with Model(data) as model:
        reader = SampleReader(options, model, labelled=False)
        arrays = tuple(reader.read(options.data, splits.FOR_TRAINING).arrays)
    reader.check_options_were_used()
    return arrays


def _with_normalization(data: bytes, options: argparse.Namespace) -> bytes:
    """Return the training file with --mean and --std in its metadata, from where later commands take them."""
    from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of

    file = msfile.read(data)
    manifest = manifest_of(file)
    stored = manifest.metadata
    metadata = replace(stored, mean=tuple(options.mean or stored.mean), std=tuple(options.std or stored.std))
    return msfile.write(replace(manifest, metadata=metadata).attached_to(file))


def _convert(options: argparse.Namespace) -> None:
    """Convert a model to a .ms inference model."""
    from mslite_train.api.authoring import convert

    path = _checked_output_path(options)
    data = convert(options.source, input_shapes=dict(options.input_shape), batch_axis=options.batch_axis)
    write_ms(path, [data])


def _prepare(options: argparse.Namespace) -> None:
    """Add a loss, gradients and an optimizer to a model, and write a .ms training model."""
    from mslite_train.api.authoring import make_trainable

    path = _checked_output_path(options)
    calibration = _read_calibration(options)
    with export.print_export_log():
        data = make_trainable(
            options.source,
            loss=loss_and_optimizer.loss_argument(options),
            loss_weights=loss_and_optimizer.loss_weights_argument(options),
            optimizer=loss_and_optimizer.optimizer_argument(options),
            clip_norm=options.clip_norm,
            trainable=options.trainable,
            freeze_statistics=options.freeze_statistics,
            num_classes=_num_classes_argument(options),
            keep_head=options.keep_head,
            lora=_lora_argument(options),
            quantize_frozen=options.quantize_frozen,
            quantize_aware=options.quantize_aware,
            calibration=calibration,
            augment=not options.no_augment,
            output=options.train_output,
            calls=options.calls,
            state=dict(options.state),
            input_shapes=dict(options.input_shape),
            batch_axis=options.batch_axis,
            **common.drop_unset(batch_size=options.batch_size),
        )
    if options.mean or options.std:  # The ranges hold for images that are normalized in this way.
        data = _with_normalization(data, options)
    write_ms(path, [data])
