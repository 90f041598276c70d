"""From a training run to a file in any format."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler.backends.dynamic_sizes import StaticSizeError, merged, with_sizes_checked
from mslite_train.compiler.backends.program import Labels, Program, Sizes
from mslite_train.compiler.frontends.network import Network
from mslite_train.compiler.ir import Graph, Role
from mslite_train.compiler.ops.reductions import with_sizes
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.errors import DivergenceError, InputError, ModelError, UnsupportedError
from mslite_train.export import calibration
from mslite_train.export.cleaning import Cleaner
from mslite_train.export.destinations import check_destination, export_format, paths_of
from mslite_train.export.keras import keras_file
from mslite_train.export.networks import at_rows, network_of, other_batches
from mslite_train.export.options import KERAS_FORMATS, Options, Target, target_of
from mslite_train.runtime import weights
from mslite_train.runtime.exports import inference_model, micro_weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import PathLike, path_of, write_atomically, write_together

__all__ = ["Options", "export", "export_micro_weights", "exported"]


def export(trainer: Trainer, path: PathLike, format: str | None, **settings: Any) -> None:
    """Writes the files of `TrainModel.export`. `settings` are fields of Options."""
    target = path_of(path)
    kind = export_format(target) if format is None else format
    options = Options(kind, os.path.basename(os.path.splitext(target)[0]), **settings)
    check_destination(target, kind)
    with trainer.locked():
        contents = exported(trainer, options)
        write_together((name, [data]) for name, data in zip(paths_of(target, kind), contents, strict=False))


def export_micro_weights(trainer: Trainer, path: PathLike, *, float16: bool, changeable: Sequence[str]) -> None:
    target = path_of(path)
    with trainer.locked():
        weights.check_finite_weights(trainer)
        if float16:
            _check_fits_float16(trainer)
        write_atomically(target, [micro_weights(trainer, float16=float16, changeable=changeable)])


def _check_fits_float16(trainer: Trainer) -> None:
    largest = float(np.finfo(np.float16).max)
    for name in weights.names_of(trainer):
        array = weights.view_of(trainer, name)
        if max(array.max(initial=0), -array.min(initial=0)) > largest:
            raise InputError(f"{name!r} has values past {largest:g}, which float16 makes infinite. Export as float32.")


def exported(trainer: Trainer, options: Options) -> list[bytes]:
    """The file, and for C also its header. The caller holds the lock."""
    weights.check_finite_weights(trainer)
    if options.format in KERAS_FORMATS:
        with _explained(options.format):
            return [keras_file(trainer, options.format)]
    if not options.optimize:
        return [inference_model(trainer, quantize=bool(options.quantize), outputs=options.outputs)]
    target = target_of(options)
    options = replace(options, plain_scales=options.format == "tflite" and trainer.file.manifest.plain_scales)
    with _explained(options.format):
        try:
            network = network_of(trainer, options.outputs)
        except ModelError as error:
            if trainer.file.manifest.network or not options.suit_the_runtime:
                raise
            clause = str(error).rstrip(".")
            raise ModelError(f"{clause}. Export it with optimize=False, for the runtime's own export") from None
        program, cautions = program_of(network, target, options)
        _check_no_weight_is_nan(program)
        files = target.write(program, trainer.file.manifest.for_inference(), options.name)
    for caution in cautions:
        warnings.warn(caution, stacklevel=4)
    return files


def _check_no_weight_is_nan(program: Program) -> None:
    """Finite weights can fold into NaN, as with a batch norm whose variance is negative."""
    for x in program.tensors():
        is_weight = x.value and x.value.role is Role.PARAMETER
        if is_weight and x.data is not None and x.data.dtype.kind == "f" and np.isnan(x.data.min(initial=0)):
            raise DivergenceError(
                f"The weight {x.name!r} is NaN in the export, so nothing was written. "
                "Check it, and the statistics of the batch norm that is folded into it."
            )


@contextlib.contextmanager
def _explained(kind: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise UnsupportedError(f"The model cannot be exported as .{kind}: {str(error).rstrip('.')}.") from None


def _attempts(network: Network, options: Options) -> Iterator[tuple[Sizes, Sequence[Graph]]]:
    """The graphs that may be merged, from the most open export to the least."""
    rows = 1 if options.format == "c" else options.batch_size
    fixed = at_rows(network, rows) if rows else network.own
    if options.format == "c" and not fixed:
        raise ModelError(f"it takes only batches of {batch_size_of(network.own)} rows, and C runs one sample")
    # Microcontrollers cannot compute with sizes.
    is_static = fixed and rows and options.format in ("c", "tflite")
    if network.sizes and not is_static and (fixed or network.batches):
        yield Sizes.OPEN, network.sizes
    if not (fixed and rows and options.format != "ms") and (batches := other_batches(network)):
        yield Sizes.OPEN_BATCH, batches
    if not fixed:
        raise ModelError(f"its batch size of {batch_size_of(network.own)} cannot be changed to {rows}")
    yield Sizes.FIXED, [fixed]


def _labels(network: Network, graphs: Sequence[Graph], *, batch: bool) -> list[Labels]:
    """A name for each axis of the inputs that varies. Without `batch`, that one gets none."""

    def label(at: int, name: str, axis: int) -> str | None:
        is_batch = graphs[0].batch_axes.get(name) == axis
        if len({graph.inputs[at].shape[axis] for graph in graphs}) == 1 or (is_batch and not batch):
            return None
        return (network.labels[name][axis] if name in network.labels else None) or "batch"

    return [tuple(label(at, x.name, axis) for axis in range(x.rank)) for at, x in enumerate(graphs[0].inputs)]


def program_of(network: Network, target: Target, options: Options) -> tuple[Program, list[str]]:
    """Also gives what the user should be warned of."""
    own, clean, reasons = network.own, Cleaner(options.format, options.quantize), list[str]()
    rows = options.batch_size or (1 if options.format == "tflite" else batch_size_of(own))
    for sizes, graphs in _attempts(network, options):
        try:
            cleaned, cautions = calibration.quantized(graphs[0], [*map(clean, graphs)], clean.memo, options)
            programs = [target.emit(graph, sizes) for graph in cleaned]
            program = programs[0]
            if sizes is not Sizes.FIXED and target.dialect:
                labels = _labels(network, graphs, batch=options.format == "ms" or not options.batch_size)
                batch = tuple(map(batch_size_of, graphs))
                defaults = [
                    with_sizes(x.shape, [own.batch_axes.get(x.name, -1)], [rows if len(set(batch)) > 1 else batch[0]])
                    for x in own.inputs
                ]
                program = merged(programs, target.dialect, labels, defaults, batch)
        except StaticSizeError as reason:
            reasons.append(str(reason))
            continue
        if options.format == "c" or (options.batch_size and options.format == "tflite"):
            return program, cautions
        return _with_closed_axes(network, program, target, options, cautions, [network.closed, *reasons])
    raise AssertionError


def _with_closed_axes(
    network: Network, program: Program, target: Target, options: Options, cautions: list[str], reasons: Sequence[str]
) -> tuple[Program, list[str]]:
    closed, inputs = [], []
    for x, tensor in zip(network.own.inputs, program.inputs, strict=True):
        axes = itertools.zip_longest(range(x.rank), network.labels.get(x.name, ()), tensor.labels)
        for axis, was_open, is_open in axes:
            is_batch = network.own.batch_axes.get(x.name) == axis
            if not is_open and (not options.batch_size if is_batch else was_open):
                closed.append(f"{x.shape[axis]} along axis {axis} of {x.name!r}")
                inputs += [tensor] * (tensor not in inputs)
    if not closed:
        return program, cautions
    if target.dialect and options.format != "onnx":
        program = with_sizes_checked(program, target.dialect, inputs)
    why = next(filter(None, reasons[::-1]), "its source has a fixed batch size, and does not treat all rows alike")
    return program, [*cautions, f"The export takes only the size {', and '.join(closed)}: {why}."]
