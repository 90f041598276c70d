"""The sizes from which an export learns to take any."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from mslite_train.compiler.frontends.network import Network
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Shape
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.cleanup import without_dropout
from mslite_train.compiler.trials.builds import Build, Trials, by_size, computed, difference, labels_of

BATCHES = (3, 5, 11)
_ROWS, _STEPS = (3, 2, 7, 4), ((1, 6, 3), (-1, -6, -3), (-1, -2, -3))
_FARTHEST = 4096
_LONGEST = 512  # An export has masks and constant tables of positions up to here, or up to the training size.


class _Search(Trials):
    def _plans(self) -> Iterator[tuple[int | None, list[dict[str, int]]]]:
        """A table of positions may end at the training size, and strides may allow only multiples."""
        own = {label: size if size > 2 else 9 for label, size in self.sizes.items()}
        for unit in (1, 32, None):
            for steps in _STEPS:
                plan = [
                    {name: n + steps[(turn + at) % 3] * (unit or n) for at, (name, n) in enumerate(own.items())}
                    for turn in range(3)
                ]
                if min(size for sizes in plan for size in sizes.values()) > 1:
                    yield unit, [own, *plan]

    def varied(self, rows: Sequence[int]) -> list[Graph] | str:
        """Or why there are none."""
        first = None
        for unit, (own, *others) in self._plans():
            if not (first := first or self.at(rows[0], own)):
                break
            found = [first]
            for count, sizes in zip(rows[1:], others, strict=True):
                if not (graph := self.at(count, sizes)):
                    break
                if reason := difference(graph, first):
                    return reason
                found.append(graph)
            else:
                larger = self._larger(own, unit, rows)
                reason = next(filter(None, (difference(graph, first) for graph in larger)), "")
                return reason or [
                    *found,
                    *larger,
                    *self._smaller(first, own, unit, rows),
                    *self._longest(first, rows[1]),
                ]
        return "its source could not be built for other sizes"

    def _scaled(self, own: Mapping[str, int], factor: float, unit: int | None, rows: int) -> Graph | None:
        """Each axis gets another factor, and another remainder."""
        sizes = {}
        for at, (label, n) in enumerate(own.items()):
            turn, step = (at + rows) % len(own), unit or n
            sizes[label] = n + (int(n * (factor * (1 + turn / 2) - 1)) // step + (rows + 4 * at) % 5) * step
        return self.at(rows, sizes)

    def _larger(self, own: Mapping[str, int], unit: int | None, rows: Sequence[int]) -> list[Graph]:
        """Behind a stride, sizes that are close give the same numbers. A crop or a cap shows only past its end."""
        found, factor = [*filter(None, (self._scaled(own, 2, unit, rows[2]), self._scaled(own, 3, unit, rows[3])))], 3
        while len(found) > 1 and _is_light(found[-1]) and factor * min(own.values()) < _FARTHEST:
            if not (graph := self._scaled(own, factor := factor * 4, unit, rows[1])):
                break
            found[2:] = [graph]
        return found

    def _smaller(self, first: Graph, own: Mapping[str, int], unit: int | None, rows: Sequence[int]) -> list[Graph]:
        """A table may end at the training size. Sizes that shrink to almost nothing take other nodes."""
        for factor in (0.25, 0.5) if unit and min(own.values()) >= 16 * unit else ():
            if (graph := self._scaled(own, factor, unit, rows[0])) and not difference(graph, first):
                pairs = zip(computed(graph), computed(first), strict=True)
                if all(a == b or a > 3 for x, y in pairs for a, b in zip(x.shape, y.shape, strict=False)):
                    return [graph]
        return []

    def _longest(self, first: Graph, rows: int) -> list[Graph]:
        for label, own in self.sizes.items() if len(self.sizes) == 1 else ():
            for size in (_LONGEST >> halvings for halvings in range(5) if _LONGEST >> halvings > own + 6):
                if (graph := self.at(rows, {label: size})) and not difference(graph, first):
                    return [graph]
        return []


def _is_light(graph: Graph) -> bool:
    """Whether it could be built for four times the sizes, in little time and space."""
    values = graph.values()
    stored = sum(x.size for x in values if x.literal_data is not None and x.literal_data.flags.c_contiguous)
    return stored < 2**14 and max(x.size for x in values if x.depends_on_inputs) < 2**23


def network_of(own: Graph, source: Source, shapes: Mapping[str, Shape], build: Build) -> Network:
    """`own` is what `build` gave for those `shapes`."""
    labels, rows = labels_of(source), batch_size_of(own)
    trials = _Search(own, shapes, labels, build)
    network = Network(without_dropout(own), labels=labels)
    if trials.batch and (not own.batch_independent or rows == 1):
        batches = [trials.at(count, {}) for count in (*BATCHES, 1)]
        network = replace(network, batches=[*filter(None, batches)] if all(batches[:-1]) else ())
    if not trials.sizes:
        return network
    counts = _ROWS if network.batches or own.batch_independent else (rows,) * len(_ROWS)
    found = trials.varied(counts)
    if isinstance(found, str) and (joined := by_size(labels, shapes, trials.sizes)) != labels:
        found, labels = _Search(own, shapes, joined, build).varied(counts), joined
    return replace(network, closed=found) if isinstance(found, str) else replace(network, sizes=found, labels=labels)
