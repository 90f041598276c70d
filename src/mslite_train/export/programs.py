"""Turns a network into a `Program`, the nodes of an export's format, with as many dynamic dimensions as possible.

The graph is translated once, with its size expressions. A dimension that the backend needs the value of becomes static,
and the user is warned.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from mslite_train.compiler.backends.ports import with_port_types
from mslite_train.compiler.backends.program import Program
from mslite_train.compiler.backends.runtime_sizes import declare_shapes, with_sizes_computed
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Graph
from mslite_train.compiler.ir.sizes import Binding, is_dynamic
from mslite_train.compiler.ir.static import as_dynamic_as_possible, with_static_sizes
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.state import state_inputs, with_float_state
from mslite_train.errors import ModelError
from mslite_train.export.cleaning import clean
from mslite_train.export.networks import sizes_at_batch_size
from mslite_train.export.options import Options, Target
from mslite_train.export.quantizing import quantize_graph
from mslite_train.export.report import Report
from mslite_train.export.streaming import variables_of, with_state

_DEFAULT_REASON = "its source has a fixed batch size, and does not treat all rows alike"


class _PinnedAxis(NamedTuple):
    """An axis of an input that is static in the export, although it should be dynamic."""

    position: int  # Of the input.
    axis: int
    dimension: str | None


def build_program(network: Network, target: Target, options: Options) -> tuple[Program, Report]:
    """Return the program, and the report with the texts that the user should be warned of."""
    network, options = with_state(network, options)
    sizes = _chosen_sizes(network, options)
    dynamic = _dynamic_dimensions(network, options)

    def translate(static: Collection[str]) -> tuple[Graph, Program, Report]:
        static_sizes = {name: size for name, size in sizes.items() if name in static or name not in dynamic}
        graph = with_static_sizes(network.graph, static_sizes)
        quantized, report = quantize_graph(graph, clean(graph, options), options)
        quantized = with_float_state(quantized)
        program = replace(target.emit(quantized), graph=quantized)
        if options.streaming or state_inputs(graph):
            program = replace(program, state_count=len(state_inputs(graph)), variables=variables_of(graph, options))
        if target.dialect:
            pinned = [program.inputs[axis.position] for axis in _pinned_axes(network, graph, options)]
            program = with_sizes_computed(program, target.dialect, graph.dimensions, pinned)
            declare_shapes(program, _default_sizes(network, graph, options))
        return graph, program, report

    (graph, program, report), reasons = as_dynamic_as_possible(translate, dynamic, network.batch)
    if pinned_axes := list(_pinned_axes(network, graph, options)):
        report.warnings.append(_describe_pinned_axes(pinned_axes, graph, {**network.why_static, **reasons}))
    return with_port_types(program, options.ports, target.convert_port), report


def _wants_static_shapes(options: Options) -> bool:
    """Whether the export is for a microcontroller, which cannot compute with sizes."""
    return options.format == "c" or (options.format == "tflite" and options.batch_size is not None)


def _chosen_sizes(network: Network, options: Options) -> Binding:
    """Return the size that each dimension has if it is static: that of training, unless the options say otherwise."""
    batch_size = 1 if options.format == "c" else options.batch_size
    sizes = sizes_at_batch_size(network, batch_size) if batch_size else network.graph.dimensions.examples
    if sizes is not None:
        return sizes
    if options.format == "c":
        raise ModelError(f"it takes only batches of {_training_batch_size(network)} rows, and C runs one sample")
    raise ModelError(f"its batch size of {_training_batch_size(network)} cannot be changed to {batch_size}")


def _training_batch_size(network: Network) -> int:
    return network.graph.dimensions.examples.get(str(network.batch)) or batch_size_of(network.graph)


def _dynamic_dimensions(network: Network, options: Options) -> list[str]:
    """Return the dimensions that the export should keep dynamic. In a .ms file, `batch_size` is only the default."""
    if _wants_static_shapes(options):
        return []
    dimensions = network.graph.dimensions
    input_sizes = {size for x in network.graph.inputs for size in x.shape}
    names = [name for name in dimensions.examples if dimensions[name] in input_sizes]
    return [name for name in names if name != network.batch or not options.batch_size or options.format == "ms"]


def _default_sizes(network: Network, graph: Graph, options: Options) -> Binding:
    """Return the sizes that the file declares. A .tflite file starts with one sample, if the guards allow that."""
    examples = graph.dimensions.examples
    batch_size = options.batch_size or (1 if options.format == "tflite" else None)
    if not batch_size or not network.batch:
        return examples
    sizes = examples | {network.batch: batch_size}
    if all(guard.holds(sizes) for guard in graph.dimensions.guards):
        return sizes
    if options.batch_size:  # The next attempt has a static batch of that size.
        raise ModelError(f"it needs other nodes for a batch of {batch_size} than for one of {examples[network.batch]}")
    return examples


def _pinned_axes(network: Network, graph: Graph, options: Options) -> Iterator[_PinnedAxis]:
    if _wants_static_shapes(options):
        return
    for position, x in enumerate(graph.inputs):
        names = network.dynamic_axes.get(x.name, (None,) * x.rank)
        for axis, (name, size) in enumerate(zip(names, x.shape, strict=True)):
            is_batch = graph.batch_axes.get(x.name) == axis or (name and name == network.batch)
            should_be_dynamic = not options.batch_size if is_batch else bool(name)
            if should_be_dynamic and not is_dynamic(size):
                yield _PinnedAxis(position, axis, name)


def _describe_pinned_axes(axes: Collection[_PinnedAxis], graph: Graph, reasons: Mapping[str, str]) -> str:
    descriptions = []
    for position, axis, _ in axes:
        x = graph.inputs[position]
        descriptions.append(f"{x.shape[axis]} along axis {axis} of {x.name!r}")
    clauses = dict.fromkeys(reasons.get(str(axis.dimension)) or _DEFAULT_REASON for axis in axes)
    return f"The export takes only the size {', and '.join(descriptions)}: {', and '.join(clauses)}."
