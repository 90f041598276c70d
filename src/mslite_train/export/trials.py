"""The trials with which an export looks for the layers that int8 cannot hold. Each runs a variant on a few samples.

A search takes up to some hundred. So a trial that rounds only late layers starts at a *cut* before them: a value
through which all of the net passes, and whose float results are computed once.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mslite_train.compiler.ir import Array, Graph, Role, Value
from mslite_train.compiler.ir.sizes import example_of
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.layer_fusion import fuse_layers
from mslite_train.compiler.passes.loops import loop_end
from mslite_train.compiler.passes.quantization import Rounding, with_simulated_roundings
from mslite_train.export.report import Comparison, Drift

_MAX_KEPT_NUMBERS = 2**22  # Of all cuts and samples together.


class Trials:
    """Measures the errors of variants of the float `graph`, against the spreads that all samples have."""

    def __init__(self, graph: Graph, comparison: Comparison, on_all_samples: Drift) -> None:
        self._graph = graph
        self._comparison = comparison
        self._on_all_samples = on_all_samples
        self._positions = {y: position for position, y in enumerate(graph.values())}
        self._batches_at = self._run_to(self._affordable(_find_cuts(graph)))

    def _affordable(self, cuts: list[Value]) -> list[Value]:
        """Return the smallest cuts, as many as may be kept."""
        room = _MAX_KEPT_NUMBERS * example_of(batch_size_of(self._graph)) // self._comparison.samples.count
        kept = []
        for cut in sorted(cuts, key=lambda cut: example_of(cut.size)):
            room -= example_of(cut.size)
            if room >= 0:
                kept.append(cut)
        return kept

    def _run_to(self, cuts: list[Value]) -> dict[Value, tuple[Array, ...]]:
        """Return the batches of each cut."""
        if not cuts:
            return {}
        graph = self._graph
        outputs = {f"cut {index}": cut for index, cut in enumerate(cuts)}
        input_axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
        head = replace(graph, outputs=outputs, batch_axes=input_axes, batch_independent=False)
        return dict(zip(cuts, zip(*self._comparison.samples.run(head), strict=True), strict=True))

    def error_of(self, graph: Graph) -> float:
        return self._comparison.drift_of(graph).error(self._on_all_samples)

    def error_with(self, roundings: Mapping[Value, Rounding]) -> float:
        """Return the error of the graph that has only those roundings."""
        first = min((self._positions[y] for y in roundings), default=0)
        earlier_cuts = [cut for cut in self._batches_at if self._positions[cut] < first]
        if not earlier_cuts:
            return self.error_of(with_simulated_roundings(self._graph, roundings))
        cut = max(earlier_cuts, key=self._positions.__getitem__)
        start = Value(cut.shape, cut.dtype, Role.INPUT, "cut")
        graph = with_simulated_roundings(self._graph, roundings, lambda y, new: start if y is cut else new)
        tail = replace(graph, inputs=(start,), batch_axes={}, batch_independent=False)
        batches = [[array] for array in self._batches_at[cut]]
        return self._comparison.drift_of(tail, batches).error(self._on_all_samples)


def _find_cuts(graph: Graph) -> list[Value]:
    """Return the layers' results after which no node reads anything else that came from the inputs."""
    layers = fuse_layers(graph)
    if any(y.op is loop_end for y in layers):
        return []
    cuts = []
    needed = set(graph.outputs.values())
    for y in reversed(graph.values()):
        if needed == {y} and y in layers and y.dtype.kind == "f" and y not in graph.outputs.values():
            cuts.append(y)
        needed.discard(y)
        needed.update(x for x in y.inputs if x.depends_on_inputs)
    return cuts
