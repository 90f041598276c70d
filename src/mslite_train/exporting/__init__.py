"""From a training run to a file in any format. The caller holds the lock."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mslite_train.backends.c.file import BANNER
from mslite_train.backends.open_sizes import Closed, merged, with_sizes_checked
from mslite_train.backends.program import Labels, Program, Sizes
from mslite_train.errors import InputError, ModelError, UnsupportedError
from mslite_train.exporting import calibration
from mslite_train.exporting.cleaning import Cleaner
from mslite_train.exporting.keras import keras_file
from mslite_train.exporting.networks import at_rows, network_of, other_batches
from mslite_train.exporting.options import KERAS_FORMATS, Options, Target, target_of
from mslite_train.frontends.network import Network
from mslite_train.ir import Graph
from mslite_train.ops.reductions import with_sizes
from mslite_train.passes.batch import rows_of
from mslite_train.runtime.exports import inference_model
from mslite_train.runtime.trainer import Trainer

__all__ = ["Options", "check_is_no_other_header", "exported"]


def check_is_no_other_header(path: str) -> None:
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read(len(BANNER)) not in (BANNER.encode(), b""):
            raise InputError(f"The export's header would replace {path}, which is no export's. Choose another name.")


def exported(trainer: Trainer, options: Options) -> list[bytes]:
    """The file, and for C also its header."""
    if options.format in KERAS_FORMATS:
        with _explained(options.format):
            return [keras_file(trainer, options.format)]
    if not options.optimize:
        return [inference_model(trainer, quantize=bool(options.quantize), outputs=options.outputs)]
    target = target_of(options)
    options = replace(options, plain_scales=options.format == "tflite" and trainer.manifest.plain_scales)
    with _explained(options.format):
        try:
            network = network_of(trainer, options.outputs)
        except ModelError:
            if trainer.manifest.network or not options.suit_the_runtime:
                raise
            return exported(trainer, replace(options, optimize=False))
        program, cautions = program_of(network, target, options)
        files = target.write(program, trainer.manifest.for_inference(), options.name)
    for caution in cautions:
        warnings.warn(caution, stacklevel=3)
    return files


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
        raise ModelError(f"it takes only batches of {rows_of(network.own)} rows, and C runs one sample")
    # Microcontrollers cannot compute with sizes.
    is_static = fixed and rows and options.format in ("c", "tflite")
    if network.sizes and not is_static and (fixed or network.batches):
        yield Sizes.OPEN, network.sizes
    if not (fixed and rows and options.format != "ms") and (batches := other_batches(network)):
        yield Sizes.OPEN_BATCH, batches
    if not fixed:
        raise ModelError(f"its batch size of {rows_of(network.own)} cannot be changed to {rows}")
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
    rows = options.batch_size or (1 if options.format == "tflite" else rows_of(own))
    for sizes, graphs in _attempts(network, options):
        try:
            cleaned, cautions = calibration.quantized(graphs[0], [*map(clean, graphs)], clean.memo, options)
            programs = [target.emit(graph, sizes) for graph in cleaned]
            program = programs[0]
            if sizes is not Sizes.FIXED and target.dialect:
                labels = _labels(network, graphs, batch=options.format == "ms" or not options.batch_size)
                batch = tuple(map(rows_of, graphs))
                defaults = [
                    with_sizes(x.shape, [own.batch_axes.get(x.name, -1)], [rows if len(set(batch)) > 1 else batch[0]])
                    for x in own.inputs
                ]
                program = merged(programs, target.dialect, labels, defaults, batch)
        except Closed as reason:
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
