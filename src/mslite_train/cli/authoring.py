"""`mslite-train convert` and `mslite-train prepare`, which write a .ms file for a model of another format.

They are the command-line forms of `mt.convert` and `mt.make_trainable`.
"""

from __future__ import annotations

import argparse
from dataclasses import replace

from mslite_train.cli import common, data_options, export_options, prepare_options
from mslite_train.errors import InputError
from mslite_train.formats import msfile
from mslite_train.runtime.arrays import Array
from mslite_train.system.files import check_ms_name, check_writable, write_ms


def register(commands: common.Commands) -> None:
    _add_source_arguments(common.add_command(commands, "convert", _convert))
    parser = common.add_command(commands, "prepare", _prepare)
    _add_source_arguments(parser)
    prepare_options.add_arguments(parser)
    parser.add_argument(
        "--class-weight", dest="loss_class_weight", type=float, nargs="+", metavar="WEIGHT",
        help="for cross_entropy: a weight for each class",
    )  # fmt: skip
    purpose = "typical inputs, for --quantize-aware of a float model or to see what --quantize-frozen costs"
    data_options.add_arguments(parser, labelled=False, flag="--calibration", purpose=purpose)


def _add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a Keras, ONNX, TFLite, MindIR or .ms model, or a Hugging Face folder"
    )
    common.add_output_argument(parser, "the .ms file to write")
    common.add_shape_arguments(parser)


def _checked_output_path(options: argparse.Namespace) -> str:
    path = common.output_path(options)
    common.check_distinct_paths([path], [options.source])
    check_ms_name(path)
    check_writable(path)
    return path


def _read_calibration(options: argparse.Namespace) -> tuple[Array, ...] | None:
    if options.class_names:
        raise InputError("--class-names is for the data that trains. Pass it to the fit command.")
    if not options.data:
        for name in (*data_options.TABLE_OPTIONS, *data_options.IMAGE_OPTIONS):
            if getattr(options, name) is not None:
                raise InputError(f"{common.flag_of(name)} is for the data of --calibration. Leave it out.")
        return None
    return prepare_options.read_calibration(options, options.source, options.data)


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
    with export_options.print_export_log():
        data = make_trainable(options.source, calibration=calibration, **prepare_options.trainable_arguments(options))
    if options.mean or options.std:  # The ranges hold for images that are normalized in this way.
        data = _with_normalization(data, options)
    write_ms(path, [data])
