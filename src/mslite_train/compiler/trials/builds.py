"""One network at other sizes, and whether it has the same nodes there."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Shape, Value
from mslite_train.compiler.passes.cleanup import without_dropout
from mslite_train.errors import InputError, ModelError

Build: TypeAlias = Callable[[Mapping[str, Shape], int], Graph]  # For the inputs' shapes and a batch size.
Labels: TypeAlias = dict[str, tuple[str | None, ...]]


class Trials:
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


def computed(graph: Graph) -> list[Value]:
    return [y for y in graph.values() if y.depends_on_inputs]


def difference(graph: Graph, other: Graph) -> str:
    for pair in itertools.zip_longest(computed(graph), computed(other)):
        if len({y and y.op for y in pair}) > 1:
            layer = next(filter(None, pair)).layer
            return f"its nodes depend on the sizes at the layer {layer!r}, as those of a recurrent layer or a crop do"
    return ""


def labels_of(source: Source) -> Labels:
    return {
        name: source.dynamic_axes.get(name) or tuple(f"{name}_{at}" if n == -1 else None for at, n in enumerate(shape))
        for name, shape in source.shapes.items()
    }


def by_size(labels: Labels, shapes: Mapping[str, Shape], sizes: Mapping[str, int]) -> Labels:
    """Exporters name the lengths of a text and of its mask apart."""
    first = {size: label for label, size in reversed([*sizes.items()])}
    return {
        name: tuple(first[sizes[label]] if label and label in sizes else label for label in labels[name])
        for name in shapes
    }
