"""Gives an inference graph another batch size.

Converters write the batch size into reshapes, slices and constants. In attention layers it is neither in front nor an
axis of its own, so it is followed from node to node.
"""

from __future__ import annotations

import math
from dataclasses import replace

from mslite_train.errors import ModelError
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.formats import BROADCASTING
from mslite_train.msfile.shapes import infer
from mslite_train.msfile.structure import Graph, Node, Shape

_RECURRENT = {"LSTM": (4, 5), "GRU": (4,)}  # The inputs that hold a first state for each row.
_SLICES = ("SliceFusion", "StridedSlice")


def with_batch_size(graph: Graph, rows: int) -> Graph:
    """Changes the inputs whose first size is that of the first input. Raises ModelError if a node does not fit."""
    old = graph.tensors[graph.inputs[0]].shape[:1]
    if old in ((), (rows,)):
        return graph
    inputs = [index for index in graph.inputs if graph.tensors[index].shape[:1] == old]
    tensors = (replace(t, shape=(rows, *t.shape[1:])) if i in inputs else t for i, t in enumerate(graph.tensors))
    if old[0] < 0:
        return graph.edited(tensors)
    walk = _Walk(graph, Builder(graph.edited(tensors)), old[0], rows, inputs)
    for node in graph.nodes:
        walk.visit(node)
    return walk.builder.graph()


class _Walk:
    def __init__(self, graph: Graph, builder: Builder, old: int, new: int, inputs: list[int]) -> None:
        self.builder, self.old, self.new = builder, old, new
        self.shapes = [value.shape for value in infer(graph)]
        # For each tensor with a batch: how many places along the batch's axis belong to one row, side by side.
        self.widths = dict.fromkeys(inputs, 1)

    def axis(self, index: int) -> int | None:
        before, after = self.shapes[index], self.builder.values[index].shape
        pairs = zip(before or (), after or (), strict=False)
        return next((axis for axis, (a, b) in enumerate(pairs) if a != b), None)

    def scaled(self, size: int) -> int:
        return size // self.old * self.new

    def visit(self, node: Node) -> None:
        x = next((index for index in node.inputs if index in self.widths), None)
        if x is None or node.op == "Shape":
            self.builder.append(node)
            return
        self.builder.scope = node.name
        inputs, width, axis, shape = list(node.inputs), self.widths[x], self.axis(x), self.shapes[x]
        if node.op == "Reshape" and (target := self.builder.values[inputs[1]].data) is not None:
            inputs[1], width = self.reshape_target(node, target.ravel().tolist(), axis, width)
        elif axis is not None and shape:
            inputs = [self.companion(node, position, shape, axis) for position in range(len(inputs))]
            if node.op == "Flatten":
                width *= math.prod(shape[axis + 1 : node.attrs["axis"] if axis < node.attrs["axis"] else None])
        for index in node.outputs:
            hint = self.guess(node, self.shapes[index], shape, axis)
            self.builder.tensors[index] = replace(self.builder.tensors[index], shape=hint)
            self.widths[index] = width
        self.builder.append(replace(node, inputs=tuple(inputs)))
        if node.op == "Gather" and axis is not None and self.axis(node.outputs[0]) is None:
            raise ModelError(f"{node} picks rows of the batch by their numbers")

    def reshape_target(self, node: Node, sizes: list[int], axis: int | None, width: int) -> tuple[int, int]:
        before, after = self.shapes[node.inputs[0]], self.shapes[node.outputs[0]]
        widths = {0: 1} if sizes and sizes[0] % self.old == 0 else {}
        if before and after and axis is not None:
            stride = width * math.prod(before[axis + 1 :])
            shares = {at: divmod(stride, math.prod(after[at + 1 :])) for at in range(len(after))}
            widths = {at: n for at, (n, rest) in shares.items() if n and not rest and after[at] % (n * self.old) == 0}
        if not widths:
            return node.inputs[1], width

        # A batch of one fits several axes. Most likely are one of its own, an open one, and one of heads or positions.
        def likelihood(at: int) -> tuple[bool, bool, bool, int]:
            own = (after or sizes)[at] == self.old
            return own, sizes[at] == -1, at < len(sizes) - 1, -at if own else at

        best = max(widths, key=likelihood)
        if sizes[best] > 0:
            sizes[best] = self.scaled(sizes[best]) if -1 in sizes else -1
        return self.builder.integers(sizes), widths[best]

    def companion(self, node: Node, position: int, shape: Shape, axis: int) -> int:
        """An input as it must be beside one of that shape, which has the batch along `axis`."""
        index = node.inputs[position]
        own, data = self.shapes[index] or (), self.builder.values[index].data
        if index in self.widths:
            return index
        if node.op in _SLICES and position == 2 and data is not None and data.shape == (len(shape),):
            whole = (self.scaled(n) if (at, n) == (axis, shape[axis]) else n for at, n in enumerate(data.tolist()))
            return self.builder.integers(whole)
        recurrent = position in _RECURRENT.get(node.op, ())
        along = len(own) - (2 if recurrent else len(shape) - axis)
        needed = recurrent or node.op == "Concat" or (node.op in BROADCASTING and shape[axis] > 1)
        if not needed or along < 0 or own[along] != shape[axis]:
            return index
        if data is not None and (data != data.take([0], along)).any():
            return index
        repeats = [self.scaled(shape[axis]) if at == along else 1 for at in range(len(own))]
        return self.builder.tile(self.builder.narrow(index, along, 0, 1), repeats)

    def guess(self, node: Node, before: Shape | None, source: Shape | None, axis: int | None) -> Shape:
        """An output's new shape, in case the operator has no rule."""
        if not before or not source or axis is None:
            return (-1,)
        order = [len(before) - 2 if node.op in _RECURRENT else axis, *range(len(before))]
        found = next((at for at in order if before[at : at + 1] == (source[axis],)), None)
        return tuple(self.scaled(size) if at == found else size for at, size in enumerate(before))
