"""Imports a source as a network whose batch size and other dynamic dimensions are symbols.

A source with a dynamic batch axis is imported once, with the symbols in its inputs' shapes. Any other is first imported
at static sizes, to find its batch axes. A batch size that it has written into reshapes and constants is then replaced
by following that axis through the graph. An import is repeated if a dimension turns out to be static, or two to be one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.stored_network import AxisNames, Network
from mslite_train.compiler.ir import Graph, Shape, Value
from mslite_train.compiler.ir.sizes import Dimensions, StaticSizeError, TiedSizesError
from mslite_train.compiler.ir.static import as_dynamic_as_possible, with_static_sizes
from mslite_train.compiler.passes.batch import (
    SampleMixingError,
    batch_size_of,
    computes_with_batch_size,
    with_batch_axes,
    with_batch_size,
)
from mslite_train.compiler.passes.output_kinds import OutputKind, analyze_output
from mslite_train.compiler.passes.output_kinds.tail import find_tail
from mslite_train.compiler.sizing import NetworkBuilder
from mslite_train.errors import Error

_BATCH = "batch"
# Probabilities and their logarithms arise at these.
_ACTIVATIONS = (ops.softmax, ops.log_softmax, ops.sigmoid, ops.hard_sigmoid, ops.softplus, ops.exp, ops.clamp)


def dynamic_network(source: Source, builder: NetworkBuilder, batch_size: int) -> Network:
    """Return the network for `batch_size`, with as many dynamic dimensions as its source and the compiler allow."""
    static_graph = functools.cache(functools.partial(builder.for_training, batch_size))
    declared = builder.with_dynamic_batch(batch_size)
    if declared and (network := _DynamicBuild(source, *declared, static_graph).directly()):
        return network
    graph = static_graph()
    shapes = builder.static_shapes(batch_size) | {x.name: x.shape for x in graph.inputs}
    batch_axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
    return _DynamicBuild(source, shapes, batch_axes, static_graph).from_static_graph()


class _DynamicBuild:
    """`shapes` has the largest size of each input of the source. `static_graph` imports it for those, on demand."""

    def __init__(
        self,
        source: Source,
        shapes: Mapping[str, Shape],
        batch_axes: Mapping[str, int],
        static_graph: Callable[[], Graph],
    ) -> None:
        self._source = source
        self._shapes = shapes
        self._batch_axes = batch_axes
        self._static_graph = static_graph
        self._batch_size = next((shapes[name][axis] for name, axis in batch_axes.items()), 1)
        self._axis_names = self._name_axes()
        self._batch = next((self._axis_names[name][axis] for name, axis in batch_axes.items()), None)
        self._can_import_any_batch = all(source.is_dynamic(name, axis) for name, axis in batch_axes.items())

    def _name_axes(self) -> AxisNames:
        """Name each dynamic axis as the source does, where that is possible. All batch axes get one name."""
        declared = {name: self._declared_names(name) for name in self._shapes}
        batch_names = [declared[name][axis] for name, axis in self._batch_axes.items()]
        batch = next(filter(None, batch_names), None) or _BATCH
        if batch == _BATCH and not any(batch_names):
            while any(batch in names for names in declared.values()):
                batch += "_"
        size_of = {batch: self._batch_size}
        axis_names = {}
        for input_name, shape in self._shapes.items():
            names = list(declared[input_name])
            for axis, (name, size) in enumerate(zip(declared[input_name], shape, strict=True)):
                is_batch = self._batch_axes.get(input_name) == axis or (name and name in batch_names)
                if is_batch and size == self._batch_size:
                    names[axis] = batch
                elif name and size_of.setdefault(name, size) != size:  # The source has one name for unknown sizes.
                    names[axis] = f"{input_name}_{axis}"
            axis_names[input_name] = tuple(names)
        return axis_names

    def _declared_names(self, name: str) -> tuple[str | None, ...]:
        shape = self._source.shapes[name]
        generated = tuple(f"{name}_{axis}" if size == -1 else None for axis, size in enumerate(shape))
        return self._source.dynamic_axes.get(name) or generated

    def _names(self, but: Collection[str | None] = ()) -> list[str]:
        names = (name for names in self._axis_names.values() for name in names)
        return [name for name in dict.fromkeys(names) if name and name not in but]

    def directly(self) -> Network | None:
        """Import with a symbol for the batch. Return None unless that keeps the samples apart at every batch size."""

        def attempt(static: Collection[str]) -> Graph:
            return self._with_checked_outputs(self._import(static, self._shapes))

        try:
            graph, reasons = as_dynamic_as_possible(attempt, self._names(but=[self._batch]), None)
            axis = next((self._batch_axes[x.name] for x in graph.inputs if x.rank), 0)
            graph = with_batch_axes(graph, axis, self._batch_axes)
            if not graph.batch_independent or any(self._batch in guard.size.names for guard in graph.dimensions.guards):
                return None
            return self._network(_with_inferred_batch_size(graph), reasons)
        except (StaticSizeError, Error, TypeError, ValueError):
            return None  # If the symbols are not the cause, the import at static sizes raises the same error.

    def from_static_graph(self) -> Network:
        def attempt(static: Collection[str]) -> Graph:
            return self._with_checked_outputs(self._with_symbols(static))

        return self._network(*as_dynamic_as_possible(attempt, self._names(), self._batch))

    def _network(self, graph: Graph, reasons: Mapping[str, str]) -> Network:
        """Leave out the inputs that the graph's outputs do not need, and the dimensions that only those have."""
        axis_names = {x.name: self._axis_names[x.name] for x in graph.inputs}
        used = {name for names in axis_names.values() for name in names}
        if unused := {name: size for name, size in graph.dimensions.examples.items() if name not in used}:
            graph = with_static_sizes(graph, unused)
        if graph.batch_independent and self._batch and computes_with_batch_size(graph, self._batch):
            graph = replace(graph, batch_independent=False)  # Padding a short batch would change its results.
        return Network(graph, axis_names, self._batch, {name: why for name, why in reasons.items() if name in used})

    def _with_checked_outputs(self, graph: Graph) -> Graph:
        """Make the sizes static if they hide that an output holds probabilities, which a loss would take for logits."""
        for name, output in graph.outputs.items():
            if not _has_sizes_after_activation(output) or analyze_output(output).kind is not OutputKind.LOGITS:
                continue
            if analyze_output(self._static_graph().outputs[name]).kind is not OutputKind.LOGITS:
                reason = f"what its output {name!r} holds shows only at fixed sizes"
                raise StaticSizeError(graph.dimensions.examples, reason)
        return graph

    def _with_symbols(self, static: Collection[str]) -> Graph:
        if not self._batch or self._batch in static:
            graph = self._with_static_batch(static)
            return graph if batch_size_of(graph) == self._batch_size else with_batch_size(graph, self._batch_size)
        graph = self._static_graph()
        # Only an import shows what the source computes from its batch size. A batch of one also fits too many axes.
        needs_import = graph.has_baked_sizes or graph.masks or not graph.batch_independent or self._batch_size == 1
        if self._can_import_any_batch and (self._names(but=[*static, self._batch]) or needs_import):
            try:
                return self._with_known_batch_axes(self._import(static, self._shapes))
            except (StaticSizeError, Error) as error:
                concerns_batch = not isinstance(error, StaticSizeError) or self._batch in error.names
                if graph.has_baked_sizes or not concerns_batch:
                    raise
        graph = self._with_static_batch([*static, self._batch])
        try:
            return with_batch_size(graph, graph.dimensions.add(self._batch, self._batch_size))
        except SampleMixingError as error:
            raise StaticSizeError([self._batch], f"its source has a fixed batch size, and {error}") from None

    def _with_static_batch(self, static: Collection[str]) -> Graph:
        """Return the graph with symbols for all dimensions but those. A source with a fixed batch size keeps that."""
        graph = self._static_graph()
        if not self._names(but=static):
            return replace(graph, dimensions=Dimensions())
        shapes = dict(self._shapes)
        if not self._can_import_any_batch and graph.batch_independent is not None:
            for name, axis in self._batch_axes.items():
                if (declared := self._source.shapes[name][axis]) > 0:
                    shapes[name] = ops.with_sizes(shapes[name], [axis], [declared])
        return self._with_known_batch_axes(self._import(static, shapes))

    def _with_known_batch_axes(self, graph: Graph) -> Graph:
        static = self._static_graph()
        graph = replace(graph, batch_axes=static.batch_axes, batch_independent=static.batch_independent)
        return graph if graph.batch_independent is None else _with_inferred_batch_size(graph)

    def _import(self, static: Collection[str], shapes: Mapping[str, Shape]) -> Graph:
        """Import the source with a symbol for each dimension that is not `static`."""
        while True:
            dimensions = Dimensions()
            symbolic = {}
            for input_name, shape in shapes.items():
                axes = zip(self._axis_names[input_name], shape, strict=True)
                symbolic[input_name] = tuple(
                    dimensions.add(name, size) if name and name not in static else size for name, size in axes
                )
            try:
                return replace(self._source.build(symbolic), dimensions=dimensions)
            except TiedSizesError as error:
                self._merge_dimensions(error.names)

    def _merge_dimensions(self, pair: tuple[str, str]) -> None:
        """Exporters give the length of a text and that of its mask different names, although they must be equal."""
        order = self._names()
        kept, dropped = sorted(pair, key=lambda name: (name != self._batch, order.index(name)))
        self._axis_names = {
            input_name: tuple(kept if name == dropped else name for name in names)
            for input_name, names in self._axis_names.items()
        }


def _has_sizes_after_activation(output: Value) -> bool:
    """Whether, after the last layers, what may be probabilities meets a constant that is computed from sizes."""
    order, starts = find_tail(output)
    activated: set[Value] = set()
    for y in order:
        if y not in starts and (y.op in _ACTIVATIONS or not activated.isdisjoint(y.inputs)):
            activated.add(y)
    return any(x.is_size_constant for y in activated for x in y.inputs)


def _with_inferred_batch_size(graph: Graph) -> Graph:
    """Reshapes that infer the batch size let other programs resize the runtime's own export."""
    with contextlib.suppress(SampleMixingError):
        return with_batch_size(graph, batch_size_of(graph))
    return graph
