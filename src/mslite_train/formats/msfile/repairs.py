"""Changes to a training graph without which the official library trains it wrongly, or corrupts memory.

The backend makes them in every file that it writes, and the runtime makes them in memory for any other. They change no
number, and the bridge leaves the added nodes out.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.msfile.edits import pruned
from mslite_train.formats.msfile.roles import BACKWARD_NAME, CONVOLUTIONS, OPTIMIZERS, is_update, updated_tensors
from mslite_train.formats.msfile.shapes import infer
from mslite_train.formats.msfile.structure import Graph, Node, Shape, Tensor
from mslite_train.limits import MAX_TENSOR_BYTES

# The bridge knows the added nodes by these names.
_FORWARD, _BACKWARD = "Default/repair/", f"{BACKWARD_NAME}/repair/"
REPAIR_SCOPES = _FORWARD, _BACKWARD
_WINOGRAD_TILE, _CHANNEL_BLOCK, _GRADIENT_CHUNK = 8 * 8, 16, 32
_BROADCASTING = {
    "AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "Maximum", "Minimum", "SquaredDifference", "Mod",
    "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual",
}  # fmt: skip
_PRODUCTS = (*CONVOLUTIONS, "MatMulFusion", "FullConnection")


class _Editor:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.tensors, self.nodes = graph, list(graph.tensors), list(graph.nodes)
        self.shapes = [value.shape or () for value in infer(graph)]
        self.trained = {index for index in updated_tensors(graph) if graph.tensors[index].constant}
        self._copies: dict[int, int] = {}

    def tensor(self, name: str, shape: Shape = (), data: NDArray[Any] | None = None) -> int:
        tensor = Tensor(f"{name}-{len(self.tensors)}", shape)
        self.tensors.append(tensor if data is None else tensor.holding(data))
        self.shapes.append(self.tensors[-1].shape)
        return len(self.tensors) - 1

    def node(self, scope: str, op: str, inputs: tuple[int, ...], shape: Shape, **attrs: object) -> Node:
        result = self.tensor(f"{scope}{op}", shape)
        return Node(self.tensors[result].name, op, inputs, (result,), attrs)

    def integers(self, numbers: Shape) -> int:
        return self.tensor("Default/data", data=np.array(numbers, np.int32))

    def copy(self, scope: str, index: int) -> list[Node]:
        """The last node gives it. An empty list of sizes cannot be stored."""
        shape = self.shapes[index]
        node = self.node(scope, "Reshape", (index, self.integers(shape or (1,))), shape or (1,))
        return [node] if shape else [node, self.node(scope, "Squeeze", node.outputs, (), axis=(0,))]

    def reading_copies(self, node: Node, indices: set[int]) -> Iterator[Node]:
        """The node with a copy of each of those constants, after the nodes that make the new copies."""
        for index in sorted(indices - self._copies.keys()):
            yield from (copy := self.copy(_FORWARD, index))
            self._copies[index] = copy[-1].outputs[0]
        yield replace(node, inputs=tuple(self._copies[i] if i in indices else i for i in node.inputs))

    def result(self) -> Graph:
        return (
            self.graph if len(self.tensors) == len(self.graph.tensors) else self.graph.edited(self.tensors, self.nodes)
        )


def repaired(graph: Graph) -> Graph:
    """Returns `graph` itself if it needs nothing."""
    editor = _Editor(graph)
    editor.nodes = [new for node in editor.nodes for new in _without_stale_values(editor, node)]
    while _put_in_order(editor):
        pass
    _reserve_workspace(editor)
    return editor.result()


def is_repair(node: Node) -> bool:
    return node.name.startswith(REPAIR_SCOPES)


def without_repairs(graph: Graph) -> Graph:
    origins: dict[int, int] = {}
    nodes = []
    for node in graph.nodes:
        inputs = tuple(origins.get(index, index) for index in node.inputs)
        if is_repair(node) and inputs:
            origins[node.outputs[0]] = inputs[0]
        else:
            nodes.append(replace(node, inputs=inputs))
    return pruned(graph.edited(graph.tensors, nodes), (node.outputs[0] for node in nodes))


def _without_stale_values(editor: _Editor, node: Node) -> Iterator[Node]:
    """A kernel broadcasts a constant operand once, and packs a bias once. It reads a computed one at each step."""
    shapes, result = editor.shapes, editor.shapes[node.outputs[0]]
    if node.op in _BROADCASTING and len(result) != 1:
        stale = {i for i in editor.trained.intersection(node.inputs) if math.prod(shapes[i]) != math.prod(result)}
        yield from editor.reading_copies(node, stale)
    elif node.op in _PRODUCTS and editor.trained.intersection(node.inputs[2:]):
        product, kind = editor.tensor(node.name, result), node.attrs["activation_type"]
        biased = editor.tensor(node.name, result) if kind else node.outputs[0]
        plain = {"activation_type": 0} | ({"has_bias": False} if "has_bias" in node.attrs else {})
        yield replace(node, inputs=node.inputs[:2], outputs=(product,), attrs=node.attrs | plain)
        yield Node(f"{node.name}/bias", "BiasAdd", (product, node.inputs[2]), (biased,))
        if kind:
            yield Node(f"{node.name}/activation", "Activation", (biased,), node.outputs, {"activation_type": kind})
    else:
        yield node


def _put_in_order(editor: _Editor) -> bool:
    """The library runs the nodes by their depth. Returns whether that needed a change.

    What reads a weight after its update gets an early copy. An optimizer that would run before its step count is
    assigned gets its gradient later.
    """
    depths: dict[int, int] = {}  # Of the node that computes each tensor.
    updated: dict[int, int] = {}
    assigned: dict[int, int] = {}
    after_updates: set[int] = set()
    for node in editor.nodes:
        depth = 1 + max((depths.get(index, 0) for index in node.inputs), default=0)
        depths |= dict.fromkeys(node.outputs, depth)
        if is_update(node) or not after_updates.isdisjoint(node.inputs):
            after_updates.update(node.outputs)
        if node.op in OPTIMIZERS:
            updated[node.inputs[0]] = min(depth, updated.get(node.inputs[0], depth))
        elif node.op == "Assign":
            assigned[node.inputs[0]] = depth
    nodes, changed = [], False
    for node in editor.nodes:
        depth = depths[node.outputs[0]]
        if node.op in OPTIMIZERS:
            inputs, at = list(node.inputs), OPTIMIZERS[node.op].gradient
            last = max((assigned[i] for i in inputs[1:] if i in assigned and i not in updated), default=0)
            for _ in range(last - depths.get(inputs[at], 0) if last >= depth else 0):
                nodes += editor.copy(_BACKWARD, inputs[at])
                inputs[at], changed = nodes[-1].outputs[0], True
            nodes.append(replace(node, inputs=tuple(inputs)) if last >= depth else node)
            continue
        late = {i for i in node.inputs if updated.get(i, depth + 1) <= depth and i in editor.trained}
        late = set() if node.outputs[0] in after_updates or is_repair(node) else late
        nodes += editor.reading_copies(node, late) if late else [node]
        changed |= bool(late)
    editor.nodes = nodes
    return changed


def _most_needed(node: Node, filters: Shape) -> int:
    count, height, width, channels = filters
    plain_square = height == width > 1 and {*node.attrs["stride"], *node.attrs["dilation"]} == {1}
    taps = max(height * width, _WINOGRAD_TILE if plain_square and node.attrs["group"] == 1 else 0)
    packed, other = (channels, count) if node.op == "Conv2dTransposeFusion" else (count, channels)
    return taps * other * _CHANNEL_BLOCK * math.ceil(packed / _CHANNEL_BLOCK)


def _least_reported(node: Node, shapes: list[Shape]) -> int:
    if node.op == "MatMulFusion":
        a, b = (shapes[index] for index in node.inputs[:2])
        # The operands of a product with a vector are not packed.
        return max(map(math.prod, (a, b))) if len(a) > 1 and len(b) > 1 and 1 not in a[-2:] + b[-2:] else 0
    if node.op == "Conv2DBackpropFilterFusion" and node.attrs["group"] == 1 and (filters := shapes[node.outputs[0]]):
        return math.prod(filters[1:]) * (filters[0] + _GRADIENT_CHUNK)
    return 0


def missing_workspace(nodes: list[Node], shapes: list[Shape]) -> int:
    """Kernels share as many numbers as the largest need reported. Convolutions use them, but report none."""
    filters = ((node, shapes[node.inputs[1]]) for node in nodes if node.op in CONVOLUTIONS)
    needed = max((_most_needed(node, shape) for node, shape in filters if len(shape) == 4), default=0)
    return needed if needed > max(_least_reported(node, shapes) for node in nodes) else 0


def _reserve_workspace(editor: _Editor) -> None:
    """With a product that nothing reads, since a product reports its packed operands."""
    rows = math.ceil(missing_workspace(editor.nodes, editor.shapes) / 4)
    if 0 < 16 * rows <= MAX_TENSOR_BYTES:
        zeros = editor.tensor("Default/data", data=np.zeros((2, 2), np.float32))
        tile = editor.node(_BACKWARD, "TileFusion", (zeros, editor.integers((rows, 1))), (2 * rows, 2))
        editor.nodes += tile, editor.node(_BACKWARD, "MatMulFusion", (*tile.outputs, zeros), (2 * rows, 2))
