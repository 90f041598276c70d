"""Builds a graph node by node, and knows the shape of every tensor on the way."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mslite_train.errors import ModelError
from mslite_train.msfile.enums import FLOAT32, Format, ReduceMode
from mslite_train.msfile.formats import IMAGE_INPUTS, output_format
from mslite_train.msfile.shape_rules import Value
from mslite_train.msfile.shapes import infer_node, value_of
from mslite_train.msfile.structure import Graph, Node, Shape, Tensor

# An int is a tensor's index, and a float is a number to compute with.
Operand: TypeAlias = int | float


class Builder:
    """It starts with the tensors of `graph` and none of its nodes. New nodes are named after `scope`."""

    def __init__(self, graph: Graph) -> None:
        self.source, self.scope = graph, "Default/network"
        self.tensors = list(graph.tensors)
        self.values = [value_of(tensor) for tensor in graph.tensors]
        self.nodes: list[Node] = []
        self.hinted: list[int] = []  # The tensors whose shape no rule could work out.
        self._known: dict[object, tuple[int, ...]] = {}

    def shape(self, index: int) -> Shape:
        if (shape := self.values[index].shape) is None:
            raise ModelError(f"the shape of tensor {self.tensors[index].name!r} is only known during a run")
        return shape

    def tensor(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        self.values.append(value_of(tensor))
        return len(self.tensors) - 1

    def constant(self, name: str, value: NDArray[Any]) -> int:
        return self.tensor(Tensor(name).holding(value))

    def literal(self, value: NDArray[Any]) -> int:
        """A constant that is no weight, named as MindSpore names those."""
        key = (value.dtype, value.shape, value.tobytes())
        if key not in self._known:
            self._known[key] = (self.constant(f"Default/data-{len(self.tensors)}", value),)
        return self._known[key][0]

    def integers(self, values: Iterable[Any]) -> int:
        return self.literal(np.array(list(values), np.int32))

    def append(self, node: Node) -> None:
        """Add a node whose tensors exist. Where no rule gives an output's shape, the tensor's own is believed."""
        inputs = [self.values[index] for index in node.inputs]
        found, tag = infer_node(node, inputs) or [], output_format(node, inputs)
        for position, index in enumerate(node.outputs):
            tensor = self.tensors[index]
            if position < len(found) and (value := found[position]).shape is not None:
                self.tensors[index] = replace(tensor, shape=value.shape, type=value.type or tensor.type)
                self.values[index] = Value(value.shape, self.tensors[index].type, format=tag)
            else:
                self.values[index] = replace(value_of(tensor), format=tag)
                self.hinted.append(index)
        self.nodes.append(node)

    def emit_several(self, count: int, op: str, *operands: Operand, **attrs: Any) -> tuple[int, ...]:
        """The outputs of a new node, or of an equal one that was emitted before."""
        inputs = tuple(self.literal(np.array(x, np.float32)) if isinstance(x, float) else x for x in operands)
        inputs = tuple(self._as_image(x) if at < IMAGE_INPUTS.get(op, 0) else x for at, x in enumerate(inputs))
        key = (op, count, inputs, repr(attrs), self.scope.partition("/")[0])
        if key not in self._known or op == "Dropout":
            name = f"{self.scope}/{op}-op{len(self.tensors)}"
            outputs = tuple(self.tensor(Tensor(f"{name}:{n}" if n else name, (-1,))) for n in range(count))
            self.append(Node(name, op, inputs, outputs, attrs))
            self._known[key] = outputs
        return self._known[key]

    def _as_image(self, x: int) -> int:
        """A product gets the format of the factor with more axes."""
        if self.values[x].format == Format.NHWC or self.tensors[x].constant:
            return x
        return self.squeeze(self.mul(x, self.literal(np.ones((1,) * 5, np.float32))), [0])

    def redirect(self, position: int, output: int) -> None:
        """Makes a node write to `output` in place of its first output, which nothing may have read."""
        node = self.nodes[position]
        self._known = {key: found for key, found in self._known.items() if found != node.outputs}
        self.nodes[position] = replace(node, outputs=(output, *node.outputs[1:]))
        self.values[output] = self.values[node.outputs[0]]
        self.tensors[output] = replace(self.tensors[output], shape=self.shape(output))

    def emit(self, op: str, *operands: Operand, **attrs: Any) -> int:
        return self.emit_several(1, op, *operands, **attrs)[0]

    def add(self, a: Operand, b: Operand) -> int:
        return self.emit("AddFusion", a, b)

    def sub(self, a: Operand, b: Operand) -> int:
        return self.emit("SubFusion", a, b)

    def mul(self, a: Operand, b: Operand) -> int:
        return self.emit("MulFusion", a, b)

    def div(self, a: Operand, b: Operand) -> int:
        return self.emit("DivFusion", a, b)

    def activation(self, x: int, kind: int, **attrs: Any) -> int:
        return self.emit("Activation", x, activation_type=kind, **attrs)

    def cast(self, x: int, code: int) -> int:
        return x if self.values[x].type == code else self.emit("Cast", x, self.integers([code]))

    def compare(self, op: str, a: Operand, b: Operand) -> int:
        """1.0 where it holds, and 0.0 elsewhere."""
        return self.cast(self.emit(op, a, b), FLOAT32)

    def reduce(self, x: int, axes: Iterable[int], mode: int = ReduceMode.SUM, *, keep: bool = True) -> int:
        listed = sorted(axes)
        if mode == ReduceMode.MAX:  # The kernel never finds a negative maximum.
            return self.emit("Neg", self.reduce(self.emit("Neg", x), listed, ReduceMode.MIN, keep=keep))
        return (
            self.emit("ReduceFusion", x, self.integers(listed), mode=mode, keep_dims=keep, coeff=1.0) if listed else x
        )

    def reshape(self, x: int, shape: Sequence[int]) -> int:
        if self.shape(x) == tuple(shape):
            return x
        # An empty list cannot be stored.
        return self.emit("Reshape", x, self.integers(shape)) if shape else self.squeeze(x, range(len(self.shape(x))))

    def unsqueeze(self, x: int, axes: Iterable[int]) -> int:
        return self.emit("Unsqueeze", x, axis=listed) if (listed := tuple(sorted(axes))) else x

    def squeeze(self, x: int, axes: Iterable[int]) -> int:
        return self.emit("Squeeze", x, axis=listed) if (listed := tuple(sorted(axes))) else x

    def transpose(self, x: int, order: Iterable[int]) -> int:
        listed = list(order)
        return x if listed == sorted(listed) else self.emit("Transpose", x, self.integers(listed))

    def tile(self, x: int, repeats: Sequence[int]) -> int:
        return self.emit("TileFusion", x, self.integers(repeats)) if max(repeats, default=1) > 1 else x

    def pad(self, x: int, pads: Sequence[Sequence[int]], value: float = 0.0) -> int:
        return self.emit("PadFusion", x, self.integers(pads), constant_value=value) if np.any(pads) else x

    def slice(self, x: int, starts: Sequence[int], sizes: Sequence[int]) -> int:
        if (shape := self.shape(x)) == tuple(sizes):
            return x
        open_sizes = [-1 if size == whole else size for size, whole in zip(sizes, shape, strict=True)]
        axes = tuple(range(len(shape)))
        return self.emit("SliceFusion", x, self.integers(starts), self.integers(open_sizes), axes=axes)

    def narrow(self, x: int, axis: int, start: int, size: int) -> int:
        starts, sizes = [0] * len(self.shape(x)), list(self.shape(x))
        starts[axis], sizes[axis] = start, size
        return self.slice(x, starts, sizes)

    def concat(self, parts: Sequence[int], axis: int) -> int:
        return self.emit("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]

    def stack(self, parts: Sequence[int], axis: int) -> int:
        return self.concat([self.unsqueeze(part, [axis]) for part in parts], axis)

    def gather(self, x: int, indices: int, axis: int) -> int:
        return self.emit("Gather", x, indices, self.integers([axis]))

    def graph(self, **ends: Any) -> Graph:
        """What has been built. `inputs` and `outputs` are the source's unless they are given."""
        return replace(self.source.edited(self.tensors, self.nodes), **ends)


def rebuilt(graph: Graph) -> Builder:
    """A builder that has all nodes of `graph`."""
    builder = Builder(graph)
    for node in graph.nodes:
        builder.append(node)
    return builder


def pruned(graph: Graph, keep: Iterable[int] = ()) -> Graph:
    """Without the nodes and tensors that neither the outputs nor the tensors in `keep` need."""
    nodes = graph.ancestors([*graph.outputs, *keep])
    used = sorted({*graph.inputs, *graph.outputs, *(i for node in nodes for i in node.inputs + node.outputs)})
    place = {index: position for position, index in enumerate(used)}

    def moved(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(place[index] for index in indices)

    nodes = [replace(node, inputs=moved(node.inputs), outputs=moved(node.outputs)) for node in nodes]
    smaller = graph.edited((graph.tensors[index] for index in used), nodes)
    return replace(smaller, inputs=moved(graph.inputs), outputs=moved(graph.outputs))
