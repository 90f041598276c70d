"""Makes a probe build, which is the same network at other sizes, and checks that it still has the same operators.

Dynamic dimensions are identified by name. Axes that have the same name always get the same size.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import TypeAlias

from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Shape, Value
from mslite_train.errors import InputError, ModelError

BuildNetwork: TypeAlias = Callable[[Mapping[str, Shape], int], Graph]  # Takes the inputs' shapes and a batch size.
AxisNames: TypeAlias = dict[str, tuple[str | None, ...]]  # By input, the name of each axis, or None for a static one.


class ProbeBuilder:
    """Builds variants of `network`, which is what `build` gave for `shapes`."""

    def __init__(self, network: Graph, shapes: Mapping[str, Shape], axis_names: AxisNames, build: BuildNetwork) -> None:
        self.network = network
        self.axis_names = axis_names
        self._shapes = shapes
        self._build = build
        batched_inputs = [x.name for x in network.inputs if x.name in network.batch_axes]
        self.batch_dimensions = {axis_names[name][network.batch_axes[name]] for name in batched_inputs} - {None}
        self.training_sizes: dict[str, int] = {}  # The size in `network` of each other dynamic dimension.
        for x in network.inputs:
            for dimension, size in zip(axis_names[x.name], x.shape, strict=True):
                if dimension and dimension not in self.batch_dimensions:
                    self.training_sizes[dimension] = size

    def build(self, batch_size: int, sizes: Mapping[str, int]) -> Graph | None:
        """Return the network with those sizes of its dynamic dimensions, or None if the source does not allow them."""
        new_sizes = dict.fromkeys(self.batch_dimensions, batch_size)
        new_sizes.update(sizes.items())
        shapes = {
            name: tuple(new_sizes.get(axis, size) for axis, size in zip(self.axis_names[name], shape, strict=True))
            for name, shape in self._shapes.items()
        }
        try:
            return self._build(shapes, batch_size)
        except (ModelError, InputError):
            return None

    def with_equal_sizes_tied(self) -> ProbeBuilder | None:
        """Return a builder that varies dimensions of equal size together, or None if that changes nothing.

        Exporters give the length of a text and that of its mask different names, although they must be equal.
        """
        first_of_size: dict[int, str] = {}
        for dimension, size in self.training_sizes.items():
            first_of_size.setdefault(size, dimension)
        renames: dict[str | None, str] = {name: first_of_size[size] for name, size in self.training_sizes.items()}
        tied = {name: tuple(renames.get(axis, axis) for axis in self.axis_names[name]) for name in self._shapes}
        return None if tied == self.axis_names else ProbeBuilder(self.network, self._shapes, tied, self._build)


def axis_names_of(source: Source) -> AxisNames:
    """Return the source's names for its dynamic axes. Where it has none, axis 1 of the input "x" is named "x_1"."""
    axis_names = {}
    for name, shape in source.shapes.items():
        generated = tuple(f"{name}_{axis}" if size == -1 else None for axis, size in enumerate(shape))
        axis_names[name] = source.dynamic_axes.get(name) or generated
    return axis_names


def input_dependent_values(graph: Graph) -> list[Value]:
    return [y for y in graph.values() if y.depends_on_inputs]


def structural_difference(graph: Graph, reference: Graph) -> str:
    """Return a clause that says where the graphs' operators start to differ, or "" if they are the same."""
    for a, b in itertools.zip_longest(input_dependent_values(graph), input_dependent_values(reference)):
        op_a = a.op if a else None
        op_b = b.op if b else None
        if op_a is not op_b:
            layer = (a or b).layer
            return f"its nodes depend on the sizes at the layer {layer!r}, as those of a recurrent layer or a crop do"
    return ""
