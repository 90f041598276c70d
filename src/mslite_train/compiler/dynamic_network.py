"""Builds a network whose batch size and other dynamic dimensions are symbols, once the passes know it at fixed sizes.

A source that declares a dimension as dynamic is imported with a symbol in its place. A batch size that the source has
written into reshapes and constants is replaced afterwards, by following the batch axis through the graph.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TypeAlias

from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.stored_network import AxisNames, Network
from mslite_train.compiler.ir import Graph, Shape
from mslite_train.compiler.ir.sizes import Dimensions, StaticSizeError, TiedSizesError
from mslite_train.compiler.ir.static import as_dynamic_as_possible
from mslite_train.compiler.passes.batch import SampleMixingError, batch_size_of, with_batch_size
from mslite_train.errors import Error

BuildGraph: TypeAlias = Callable[[Mapping[str, Shape], Dimensions], Graph]  # Imports the source for those shapes.

_BATCH = "batch"


def dynamic_network(graph: Graph, source: Source, build: BuildGraph) -> Network:
    """Return `graph`, whose sizes are static, with as many of them dynamic as its source and the compiler allow."""
    return _DynamicBuild(graph, source, build).run()


class _DynamicBuild:
    def __init__(self, graph: Graph, source: Source, build: BuildGraph) -> None:
        self._graph = graph
        self._source = source
        self._build = build
        self._batch_size = batch_size_of(graph)
        self._batched_inputs = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
        self._axis_names = self._name_axes()
        self._batch = next((self._axis_names[name][axis] for name, axis in self._batched_inputs.items()), None)
        self._can_import_any_batch = all(source.is_dynamic(name, axis) for name, axis in self._batched_inputs.items())

    def _name_axes(self) -> AxisNames:
        """Name each dynamic axis as the source does, where that is possible. All batch axes get one name."""
        declared = {x.name: self._declared_names(x.name) for x in self._graph.inputs}
        batch_names = [declared[name][axis] for name, axis in self._batched_inputs.items()]
        batch = next(filter(None, batch_names), None) or _BATCH
        if batch == _BATCH and not any(batch_names):
            while any(batch in names for names in declared.values()):
                batch += "_"
        size_of = {batch: self._batch_size}
        axis_names = {}
        for x in self._graph.inputs:
            names = list(declared[x.name])
            for axis, (name, size) in enumerate(zip(declared[x.name], x.shape, strict=True)):
                is_batch = self._batched_inputs.get(x.name) == axis or (name and name in batch_names)
                if is_batch and size == self._batch_size:
                    names[axis] = batch
                elif name and size_of.setdefault(name, size) != size:  # The source has one name for unknown sizes.
                    names[axis] = f"{x.name}_{axis}"
            axis_names[x.name] = tuple(names)
        return axis_names

    def _declared_names(self, name: str) -> tuple[str | None, ...]:
        shape = self._source.shapes[name]
        generated = tuple(f"{name}_{axis}" if size == -1 else None for axis, size in enumerate(shape))
        return self._source.dynamic_axes.get(name) or generated

    def run(self) -> Network:
        names = dict.fromkeys(name for names in self._axis_names.values() for name in names if name)
        graph, reasons = as_dynamic_as_possible(self._attempt, list(names), self._batch)
        return Network(graph, self._axis_names, self._batch, reasons)

    def _attempt(self, static: Collection[str]) -> Graph:
        while True:
            try:
                return self._with_symbols(static)
            except TiedSizesError as error:
                # Exporters give the length of a text and that of its mask different names, although they must be equal.
                order = [name for names in self._axis_names.values() for name in names]
                kept, dropped = sorted(error.names, key=lambda name: (name != self._batch, order.index(name)))
                self._axis_names = {
                    input_name: tuple(kept if name == dropped else name for name in names)
                    for input_name, names in self._axis_names.items()
                }

    def _with_symbols(self, static: Collection[str]) -> Graph:
        dynamic = {name for names in self._axis_names.values() for name in names if name and name not in static}
        others = dynamic - {self._batch}
        if self._batch not in dynamic:
            graph = self._import_with_static_batch(others)
            return graph if batch_size_of(graph) == self._batch_size else with_batch_size(graph, self._batch_size)
        graph = self._graph
        # Only an import shows what the source computes from its batch size. A batch of one also fits too many axes.
        needs_import = graph.has_baked_sizes or graph.masks or not graph.batch_independent or self._batch_size == 1
        if self._can_import_any_batch and (others or needs_import):
            try:
                return self._import(dynamic)
            except (StaticSizeError, Error) as error:
                concerns_batch = not isinstance(error, StaticSizeError) or self._batch in error.names
                if graph.has_baked_sizes or not concerns_batch:
                    raise
        graph = self._import_with_static_batch(others)
        assert self._batch
        try:
            return with_batch_size(graph, graph.dimensions.add(self._batch, self._batch_size))
        except SampleMixingError as error:
            raise StaticSizeError([self._batch], f"its source has a fixed batch size, and {error}") from None

    def _import_with_static_batch(self, dynamic: Collection[str | None]) -> Graph:
        return self._import(dynamic) if dynamic else replace(self._graph, dimensions=Dimensions())

    def _import(self, dynamic: Collection[str | None]) -> Graph:
        """Import the source with a symbol for each of those dimensions. A static batch keeps the source's size."""
        dimensions = Dimensions()
        shapes = {}
        for x in self._graph.inputs:
            shape = list(x.shape)
            batch_axis = self._batched_inputs.get(x.name)
            if batch_axis is not None and not self._can_import_any_batch and self._graph.batch_independent is not None:
                declared = self._source.shapes[x.name][batch_axis]
                shape[batch_axis] = declared if declared > 0 else shape[batch_axis]
            axes = zip(self._axis_names[x.name], shape, strict=True)
            shapes[x.name] = tuple(
                dimensions.add(name, size) if name and name in dynamic else size for name, size in axes
            )
        graph = self._build(shapes, dimensions)
        graph = replace(graph, batch_axes=self._graph.batch_axes, batch_independent=self._graph.batch_independent)
        if graph.batch_independent is not None:
            # Reshapes that infer the batch size let other programs resize the runtime's own export.
            with contextlib.suppress(SampleMixingError):
                graph = with_batch_size(graph, batch_size_of(graph))
        return graph
