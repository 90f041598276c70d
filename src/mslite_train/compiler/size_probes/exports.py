"""Chooses the probe builds that a training file stores, so that its exports can take any batch size and length.

A probe build is the network's graph, built again from its source for other input sizes.

The sizes must expose every way in which the network depends on them. So they differ between dimensions, leave different
remainders, and lie both near the training size and far from it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir import Graph, Shape
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.cleanup import without_dropout
from mslite_train.compiler.size_probes.builds import (
    BuildNetwork,
    ProbeBuilder,
    axis_names_of,
    input_dependent_values,
    structural_difference,
)

PROBE_BATCH_SIZES = (3, 5, 11)  # The batch sizes of the probes in which nothing else varies.
_MIXED_BATCH_SIZES = (3, 2, 7, 4)  # Those of the probes in which the other dimensions vary too.
# How far the nearby probes lie from the base size. A table of positions may end at the training size, so if larger
# sizes fail, smaller ones are tried.
_NEARBY_OFFSETS = ((1, 6, 3), (-1, -6, -3), (-1, -2, -3))
_STEPS = (1, 32, None)  # The unit of those offsets, since strides may allow only multiples. None is the base size.
_BASE_FOR_TINY_SIZES = 9  # A training size of 1 or 2 is too special to start from.
_FARTHEST_SIZE = 4096
_LONGEST_TABLE = 512  # An export has masks and constant tables of positions up to here, or up to the training size.
_MAX_CHEAP_LITERALS = 2**14
_MAX_CHEAP_ACTIVATION = 2**23


def probe_network(graph: Graph, source: Source, shapes: Mapping[str, Shape], build: BuildNetwork) -> Network:
    """Return `graph`, which `build` gave for `shapes`, together with its probe builds, all without dropout."""
    builder = ProbeBuilder(graph, shapes, axis_names_of(source), build)
    batch_size = batch_size_of(graph)
    network = Network(without_dropout(graph), dynamic_axes=builder.axis_names)
    # A batch-independent graph with several samples needs no batch probes: it can be resized without the source.
    if builder.batch_dimensions and (not graph.batch_independent or batch_size == 1):
        network = replace(network, batch_variants=_batch_probes(builder))
    if not builder.training_sizes:
        return network
    batch_may_vary = network.batch_variants or graph.batch_independent
    batch_sizes = _MIXED_BATCH_SIZES if batch_may_vary else (batch_size,) * len(_MIXED_BATCH_SIZES)
    probes_or_reason = _SizeSearch(builder, batch_sizes).run()
    if isinstance(probes_or_reason, str) and (tied := builder.with_equal_sizes_tied()):
        builder = tied
        probes_or_reason = _SizeSearch(builder, batch_sizes).run()
    if isinstance(probes_or_reason, str):
        return replace(network, why_static=probes_or_reason)
    return replace(network, size_variants=probes_or_reason, dynamic_axes=builder.axis_names)


def _build_for_export(builder: ProbeBuilder, batch_size: int, sizes: Mapping[str, int]) -> Graph | None:
    graph = builder.build(batch_size, sizes)
    return without_dropout(graph) if graph else None


def _batch_probes(builder: ProbeBuilder) -> Sequence[Graph]:
    """Return a build for each probe batch size, or none if one fails. One for a single sample follows if it works."""
    probes = [_build_for_export(builder, batch_size, {}) for batch_size in PROBE_BATCH_SIZES]
    single = _build_for_export(builder, 1, {})
    return [probe for probe in (*probes, single) if probe] if all(probes) else ()


class _NearbyPlan(NamedTuple):
    step: int | None
    sizes: list[dict[str, int]]  # For each probe, the size of each dimension.


class _SizeSearch:
    """Looks for sizes at which the source can be built, and has the same operators as at the base sizes."""

    def __init__(self, builder: ProbeBuilder, batch_sizes: Sequence[int]) -> None:
        self._builder = builder
        self._batch_sizes = batch_sizes
        self._base_sizes = {
            dimension: size if size > 2 else _BASE_FOR_TINY_SIZES for dimension, size in builder.training_sizes.items()
        }

    def run(self) -> list[Graph] | str:
        """Return the probe builds, or a clause that says why the sizes must stay static."""
        unbuildable = "its source could not be built for other sizes"
        base = _build_for_export(self._builder, self._batch_sizes[0], self._base_sizes)
        if not base:
            return unbuildable
        for plan in self._nearby_plans():
            nearby = []
            for probe in self._nearby_probes(plan):
                if reason := structural_difference(probe, base):
                    return reason
                nearby.append(probe)
            if len(nearby) < len(plan.sizes):
                continue
            larger = self._larger_probes(plan.step)
            for probe in larger:
                if reason := structural_difference(probe, base):
                    return reason
            return [base, *nearby, *larger, *self._smaller_probe(base, plan.step), *self._longest_probe(base)]
        return unbuildable

    def _nearby_plans(self) -> Iterator[_NearbyPlan]:
        for step in _STEPS:
            for offsets in _NEARBY_OFFSETS:
                probes = [self._offset_sizes(offsets, rotation, step) for rotation in range(len(offsets))]
                if all(size > 1 for sizes in probes for size in sizes.values()):
                    yield _NearbyPlan(step, probes)

    def _offset_sizes(self, offsets: Sequence[int], rotation: int, step: int | None) -> dict[str, int]:
        """Give each dimension another of the offsets, so that their effects can be told apart."""
        return {
            dimension: size + offsets[(rotation + index) % len(offsets)] * (step or size)
            for index, (dimension, size) in enumerate(self._base_sizes.items())
        }

    def _nearby_probes(self, plan: _NearbyPlan) -> Iterator[Graph]:
        """Yield the plan's builds, up to the first that fails."""
        for batch_size, sizes in zip(self._batch_sizes[1:], plan.sizes, strict=True):
            probe = _build_for_export(self._builder, batch_size, sizes)
            if not probe:
                return
            yield probe

    def _scaled_probe(self, factor: float, step: int | None, batch_size: int) -> Graph | None:
        """Build at about `factor` times the base sizes. Each dimension gets another factor and another remainder."""
        sizes = {}
        for index, (dimension, size) in enumerate(self._base_sizes.items()):
            unit = step or size
            rotation = (index + batch_size) % len(self._base_sizes)
            growth = int(size * (factor * (1 + rotation / 2) - 1))
            jitter = (batch_size + 4 * index) % 5
            sizes[dimension] = size + (growth // unit + jitter) * unit
        return _build_for_export(self._builder, batch_size, sizes)

    def _larger_probes(self, step: int | None) -> list[Graph]:
        """Return builds at two and three times the sizes, and one as far beyond as is cheap to build.

        Behind a stride, sizes that are close give the same numbers. A crop or a cap shows only past its end.
        """
        doubled = self._scaled_probe(2, step, self._batch_sizes[2])
        tripled = self._scaled_probe(3, step, self._batch_sizes[3])
        if not (doubled and tripled):
            return [probe for probe in (doubled, tripled) if probe]
        farthest = tripled
        factor = 3
        while _is_cheap_to_enlarge(farthest) and factor * min(self._base_sizes.values()) < _FARTHEST_SIZE:
            factor *= 4
            probe = self._scaled_probe(factor, step, self._batch_sizes[1])
            if not probe:
                break
            farthest = probe
        return [doubled, tripled] if farthest is tripled else [doubled, tripled, farthest]

    def _smaller_probe(self, base: Graph, step: int | None) -> list[Graph]:
        """Return one much smaller build or none. It is the only distant one if a table ends at the training size."""
        if not step or min(self._base_sizes.values()) < 16 * step:
            return []
        for factor in (0.25, 0.5):
            probe = self._scaled_probe(factor, step, self._batch_sizes[0])
            if probe and not structural_difference(probe, base) and not _has_collapsed_axis(probe, base):
                return [probe]
        return []

    def _longest_probe(self, base: Graph) -> list[Graph]:
        """Return one build or none, with the longest tables that a network with a single dynamic length allows."""
        if len(self._builder.training_sizes) != 1:
            return []
        ((dimension, training_size),) = self._builder.training_sizes.items()
        for halvings in range(5):
            size = _LONGEST_TABLE >> halvings
            if size <= training_size + max(_NEARBY_OFFSETS[0]):
                break
            probe = _build_for_export(self._builder, self._batch_sizes[1], {dimension: size})
            if probe and not structural_difference(probe, base):
                return [probe]
        return []


def _has_collapsed_axis(probe: Graph, base: Graph) -> bool:
    """Whether some axis has shrunk to almost nothing, for which a backend would write other nodes."""
    for x, reference in zip(input_dependent_values(probe), input_dependent_values(base), strict=True):
        if any(size != base_size and size <= 3 for size, base_size in zip(x.shape, reference.shape, strict=False)):
            return True
    return False


def _is_cheap_to_enlarge(graph: Graph) -> bool:
    """Whether the graph could be built for four times the sizes in little time and space."""
    values = graph.values()
    # A literal that is not contiguous is a view, such as a broadcast, and takes no memory of its own.
    literal_size = sum(x.size for x in values if x.literal_data is not None and x.literal_data.flags.c_contiguous)
    largest_activation = max(x.size for x in values if x.depends_on_inputs)
    return literal_size < _MAX_CHEAP_LITERALS and largest_activation < _MAX_CHEAP_ACTIVATION
