"""Turns a network into a `Program`, the nodes of an export's format, with as many dynamic dimensions as possible.

The compiler's graphs have static shapes. A dimension becomes dynamic by translating graphs of several sizes and merging
their programs. If that fails, the export falls back to a dynamic batch alone, and then to static shapes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mslite_train.compiler.backends.dynamic_sizes import (
    Dialect,
    StaticSizeError,
    merge_builds,
    with_static_dims_checked,
)
from mslite_train.compiler.backends.program import Labels, Program, Sizes
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Graph
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.ops.reductions import with_sizes
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.errors import ModelError
from mslite_train.export import calibration
from mslite_train.export.cleaning import Cleaner
from mslite_train.export.networks import at_batch_size, at_sample_batch_sizes
from mslite_train.export.options import Options, Target

_DEFAULT_REASON = "its source has a fixed batch size, and does not treat all rows alike"


def build_program(network: Network, target: Target, options: Options) -> tuple[Program, list[str]]:
    """Return the program, and the texts that the user should be warned of."""
    clean = Cleaner(options.format, options.quantize)
    static_reasons = [*network.why_static.values()]
    dynamic = network
    network = replace(network, graph=with_static_sizes(network.graph, network.graph.dimensions.examples))
    for sizes, graphs in _attempts(dynamic, options):
        try:
            cleaned = [clean(graph) for graph in graphs]
            quantized, warning_texts = calibration.quantize_graphs(graphs[0], cleaned, clean.memo, options)
            programs = [target.emit(graph, sizes) for graph in quantized]
            if sizes is not Sizes.STATIC and target.dialect:
                program = _merge(programs, graphs, network, target.dialect, options)
            else:
                program = programs[0]
        except StaticSizeError as error:
            static_reasons.append(str(error))
            continue
        if _wants_static_shapes(options):
            return program, warning_texts
        reason = next((reason for reason in reversed(static_reasons) if reason), _DEFAULT_REASON)
        program, size_warnings = _guard_static_dimensions(program, network, target, options, reason)
        return program, [*warning_texts, *size_warnings]
    raise AssertionError("The last attempt has static shapes, and so cannot raise StaticSizeError.")


def _wants_static_shapes(options: Options) -> bool:
    """Whether the export is for a microcontroller, which cannot compute with sizes."""
    return options.format == "c" or (options.format == "tflite" and options.batch_size is not None)


def _attempts(network: Network, options: Options) -> Iterator[tuple[Sizes, Sequence[Graph]]]:
    """Yield the sets of graphs to merge, from the export with the most dynamic dimensions to the one with none."""
    batch_size = 1 if options.format == "c" else options.batch_size
    static_graph = (
        at_batch_size(network, batch_size)
        if batch_size
        else with_static_sizes(network.graph, network.graph.dimensions.examples)
    )
    if options.format == "c" and not static_graph:
        raise ModelError(f"it takes only batches of {batch_size_of(network.graph)} rows, and C runs one sample")
    # In a .ms file the chosen batch size is only the default.
    has_static_batch = static_graph and batch_size and options.format != "ms"
    if not has_static_batch and (graphs := at_sample_batch_sizes(network)):
        yield Sizes.DYNAMIC_BATCH, graphs
    if not static_graph:
        raise ModelError(f"its batch size of {batch_size_of(network.graph)} cannot be changed to {batch_size}")
    yield Sizes.STATIC, [static_graph]


def _merge(
    programs: list[Program], graphs: Sequence[Graph], network: Network, dialect: Dialect, options: Options
) -> Program:
    """Merge the programs of `graphs` into one in which the dimensions that differ between them are dynamic."""
    graph = network.graph
    names = _dimension_names(network, graphs, names_batch=options.format == "ms" or not options.batch_size)
    batch_sizes = tuple(map(batch_size_of, graphs))
    if len(set(batch_sizes)) == 1:
        default_batch_size = batch_sizes[0]
    elif options.batch_size:
        default_batch_size = options.batch_size
    else:
        default_batch_size = 1 if options.format == "tflite" else batch_size_of(graph)
    default_shapes = [
        with_sizes(x.shape, [graph.batch_axes.get(x.name, -1)], [default_batch_size]) for x in graph.inputs
    ]
    return merge_builds(programs, dialect, names, default_shapes, batch_sizes)


def _dimension_names(network: Network, graphs: Sequence[Graph], *, names_batch: bool) -> list[Labels]:
    """Return, for each input, a name for each axis whose size differs between `graphs`, and None for the others."""

    def name_of(position: int, input_name: str, axis: int) -> str | None:
        varies = len({graph.inputs[position].shape[axis] for graph in graphs}) > 1
        is_batch = graphs[0].batch_axes.get(input_name) == axis
        if not varies or (is_batch and not names_batch):
            return None
        name_in_source = network.dynamic_axes[input_name][axis] if input_name in network.dynamic_axes else None
        return name_in_source or "batch"

    return [
        tuple(name_of(position, x.name, axis) for axis in range(x.rank)) for position, x in enumerate(graphs[0].inputs)
    ]


def _guard_static_dimensions(
    program: Program, network: Network, target: Target, options: Options, reason: str
) -> tuple[Program, list[str]]:
    """Have the program fail on other sizes where a dimension that should be dynamic is not, and return a warning."""
    descriptions, affected_inputs = [], []
    for x, tensor in zip(network.graph.inputs, program.inputs, strict=True):
        axes = itertools.zip_longest(range(x.rank), network.dynamic_axes.get(x.name, ()), tensor.labels)
        for axis, name_in_source, name_in_export in axes:
            is_batch = network.graph.batch_axes.get(x.name) == axis
            should_be_dynamic = not options.batch_size if is_batch else bool(name_in_source)
            if should_be_dynamic and not name_in_export:
                descriptions.append(f"{x.shape[axis]} along axis {axis} of {x.name!r}")
                if tensor not in affected_inputs:
                    affected_inputs.append(tensor)
    if not descriptions:
        return program, []
    if target.dialect and options.format != "onnx":  # ONNX's runtimes check static dimensions themselves.
        program = with_static_dims_checked(program, target.dialect, affected_inputs)
    return program, [f"The export takes only the size {', and '.join(descriptions)}: {reason}."]
