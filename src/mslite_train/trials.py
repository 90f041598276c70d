"""Builds a network for several sizes of its open axes, from which it can be told how it depends on them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from mslite_train import msfile
from mslite_train.backends.ms.sizes import Variants
from mslite_train.backends.open_sizes import Closed
from mslite_train.errors import InputError, ModelError
from mslite_train.frontends.network import Network
from mslite_train.frontends.source import Source
from mslite_train.ir import Graph, Shape, Value
from mslite_train.msfile import sizes as stored
from mslite_train.msfile.manifest import stored_manifest
from mslite_train.passes.batch import rows_of
from mslite_train.passes.cleanup import without_dropout

Build: TypeAlias = Callable[[Mapping[str, Shape], int], Graph]  # For the inputs' shapes and a batch size.
Labels: TypeAlias = dict[str, tuple[str | None, ...]]

BATCHES = (3, 5, 11)
_ROWS, _STEPS = (3, 2, 7, 4), ((1, 6, 3), (-1, -6, -3), (-1, -2, -3))
_FARTHEST = 4096
_SHORTER, _UNITS, _SHARES = 3, (1, 2, 4, 8, 16, 32), (0, 0.3)
_LONGEST = 512  # An export has masks and constant tables of positions up to here, or up to the training size.


class _Trials:
    def __init__(self, own: Graph, shapes: Mapping[str, Shape], labels: Labels, build: Build) -> None:
        self._shapes, self._labels, self._build = shapes, labels, build
        self.batch = {labels[x.name][own.batch_axes[x.name]] for x in own.inputs if x.name in own.batch_axes} - {None}
        pairs = (pair for x in own.inputs for pair in zip(labels[x.name], x.shape, strict=True))
        self.sizes = {label: size for label, size in pairs if label and label not in self.batch}

    def at(self, rows: int, sizes: Mapping[str, int]) -> Graph | None:
        graph = self.built(rows, sizes)
        return graph and without_dropout(graph)

    def built(self, rows: int, sizes: Mapping[str, int]) -> Graph | None:
        given: dict[str | None, int] = dict([*dict.fromkeys(self.batch, rows).items(), *sizes.items()])
        shapes = {
            name: tuple(given.get(label, n) for label, n in zip(self._labels[name], shape, strict=True))
            for name, shape in self._shapes.items()
        }
        with contextlib.suppress(ModelError, InputError):
            return self._build(shapes, rows)
        return None

    def shorter(self, unit: int, share: float) -> list[dict[str, int]]:
        """Multiples of `unit` with several remainders, down to that share of each size. No two axes change alike."""
        plans: list[dict[str, int]] = [{} for _ in range(_SHORTER)]
        for at, (label, size) in enumerate(self.sizes.items()):
            if (count := size // unit) < 3 or size % unit:
                return []
            least = max(int(share * count), 3)
            wanted = count - 1, (count + least - 3) // 8 * 4 + (count + 1) % 4, least, *range(count - 2, 1, -1)
            picks = [*dict.fromkeys(n for n in wanted if (least if share else 2) <= n < count)][:_SHORTER] or [2]
            for turn, plan in enumerate(plans):
                plan[label] = unit * picks[(turn + at) % len(picks)]
        return plans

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
                if reason := _difference(graph, first):
                    return reason
                found.append(graph)
            else:
                larger = self._larger(own, unit, rows)
                reason = next(filter(None, (_difference(graph, first) for graph in larger)), "")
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
            if (graph := self._scaled(own, factor, unit, rows[0])) and not _difference(graph, first):
                pairs = zip(_computed(graph), _computed(first), strict=True)
                if all(a == b or a > 3 for x, y in pairs for a, b in zip(x.shape, y.shape, strict=False)):
                    return [graph]
        return []

    def _longest(self, first: Graph, rows: int) -> list[Graph]:
        for label, own in self.sizes.items() if len(self.sizes) == 1 else ():
            for size in (_LONGEST >> halvings for halvings in range(5) if _LONGEST >> halvings > own + 6):
                if (graph := self.at(rows, {label: size})) and not _difference(graph, first):
                    return [graph]
        return []


def _computed(graph: Graph) -> list[Value]:
    return [y for y in graph.values() if y.varies]


def _difference(graph: Graph, other: Graph) -> str:
    for pair in itertools.zip_longest(_computed(graph), _computed(other)):
        if len({y and y.op for y in pair}) > 1:
            layer = next(filter(None, pair)).layer
            return f"its nodes depend on the sizes at the layer {layer!r}, as those of a recurrent layer or a crop do"
    return ""


def _is_light(graph: Graph) -> bool:
    """Whether it could be built for four times the sizes, in little time and space."""
    values = graph.values()
    stored = sum(x.size for x in values if x.known is not None and x.known.flags.c_contiguous)
    return stored < 2**14 and max(x.size for x in values if x.varies) < 2**23


def _labels_of(source: Source) -> Labels:
    return {
        name: source.open_axes.get(name) or tuple(f"{name}_{at}" if n == -1 else None for at, n in enumerate(shape))
        for name, shape in source.shapes.items()
    }


def _by_size(labels: Labels, shapes: Mapping[str, Shape], sizes: Mapping[str, int]) -> Labels:
    """Exporters name the lengths of a text and of its mask apart."""
    first = {size: label for label, size in reversed([*sizes.items()])}
    return {
        name: tuple(first[sizes[label]] if label and label in sizes else label for label in labels[name])
        for name in shapes
    }


def network_of(own: Graph, source: Source, shapes: Mapping[str, Shape], build: Build) -> Network:
    """`own` is what `build` gave for those `shapes`."""
    labels, rows = _labels_of(source), rows_of(own)
    trials = _Trials(own, shapes, labels, build)
    network = Network(without_dropout(own), labels=labels)
    if trials.batch and (not own.rows_apart or rows == 1):
        batches = [trials.at(count, {}) for count in (*BATCHES, 1)]
        network = replace(network, batches=[*filter(None, batches)] if all(batches[:-1]) else ())
    if not trials.sizes:
        return network
    counts = _ROWS if network.batches or own.rows_apart else (rows,) * len(_ROWS)
    found = trials.varied(counts)
    if isinstance(found, str) and (joined := _by_size(labels, shapes, trials.sizes)) != labels:
        found, labels = _Trials(own, shapes, joined, build).varied(counts), joined
    return replace(network, closed=found) if isinstance(found, str) else replace(network, sizes=found, labels=labels)


def with_sizes(
    file: msfile.Graph,
    own: Graph,
    source: Source,
    shapes: Mapping[str, Shape],
    build: Build,
    finish: Callable[[Graph], msfile.Graph],
) -> tuple[msfile.Graph, str]:
    """`file` is what `finish` made of `own`. Its manifest gets the way to smaller sizes. The text says why not."""
    labels, manifest, result = _labels_of(source), stored_manifest(file), file
    assert manifest
    if not (trials := _Trials(own, shapes, labels, build)).sizes:
        return file, ""
    joined = _by_size(labels, shapes, trials.sizes)
    for chosen in [labels, *[joined] * (joined != labels)]:
        trials = _Trials(own, shapes, chosen, build)
        axes = {x.name: tuple(label if label in trials.sizes else None for label in chosen[x.name]) for x in own.inputs}
        try:
            if any(entry.biased for entry in manifest.constants.values()):
                raise Closed("its batch norms keep a variance that depends on the sizes")
            result, fields = _varied(file, axes, trials, own, finish)
            break
        except (Closed, ModelError, InputError) as reason:
            fields = {"closed": str(reason).rstrip(".")}
    manifest = replace(manifest, sizes=stored.packed(axes=axes, **fields))
    return manifest.attached_to(result), str(fields.get("closed", ""))


def _varied(
    file: msfile.Graph, axes: Labels, trials: _Trials, own: Graph, finish: Callable[[Graph], msfile.Graph]
) -> tuple[msfile.Graph, dict[str, object]]:
    """A crop or a window may work otherwise below some size. Then the model takes none below those that were tried."""
    fault = Closed("its source could not be built for smaller sizes")
    for unit, share in itertools.product(_UNITS, _SHARES):
        plans, variants = trials.shorter(unit, share), Variants(file, axes)
        graphs = (trials.built(rows_of(own), sizes) for sizes in plans)
        for turn, graph in enumerate(itertools.takewhile(bool, graphs)):
            assert graph
            if reason := _difference(graph, own):
                if not turn:
                    raise Closed(reason)
                fault = Closed(reason)
                break
            variants.add(finish(graph))
            if turn == _SHORTER - 1:
                try:
                    result, fields = variants.merged()
                except Closed as error:
                    if share == _SHARES[-1]:
                        raise
                    fault = error
                    break
                least = {label: min(plan[label] for plan in plans) for label in trials.sizes} if share else {}
                return result, fields | {"unit": unit, "least": least}
    raise fault
