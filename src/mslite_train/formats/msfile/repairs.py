"""Repairs a training graph for three faults of the official MindSpore Lite library.

Its kernels cache some constants and so never see them train, it runs nodes by their depth and not in file order, and
its convolutions use more workspace than they reserve. The .ms backend repairs every file that it writes, and the
runtime repairs any other in memory. No repair changes a number, and the bridge leaves the added nodes out.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.msfile.edits import prune, with_input
from mslite_train.formats.msfile.roles import BACKWARD_NAME, CONVOLUTIONS, OPTIMIZERS, is_update, updated_tensors
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.structure import Graph, Node, Shape, Tensor
from mslite_train.limits import MAX_TENSOR_BYTES

# The names of the added nodes start with these, by which the bridge recognizes them.
_FORWARD_SCOPE = "Default/repair/"
_BACKWARD_SCOPE = f"{BACKWARD_NAME}/repair/"
REPAIR_SCOPES = _FORWARD_SCOPE, _BACKWARD_SCOPE
# These sizes are those of the library's kernels, and decide how much workspace they take.
_WINOGRAD_TILE = 8 * 8  # The most values that the Winograd transform makes of one 2-D filter.
_CHANNEL_BLOCK = 16  # Packed filters have their channels rounded up to a multiple of this.
_GRADIENT_CHUNK = 32  # A filter gradient unfolds this many input windows at a time.
_BROADCASTING = {
    "AddFusion", "SubFusion", "MulFusion", "DivFusion", "RealDiv", "Maximum", "Minimum", "SquaredDifference", "Mod",
    "Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual",
}  # fmt: skip
_TAKES_BIAS = (*CONVOLUTIONS, "MatMulFusion", "FullConnection")  # The third input of these operators is a bias.


class _Editor:
    """A graph under repair. The methods add tensors and return new nodes, which the caller then puts into `nodes`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.tensors = list(graph.tensors)
        self.nodes = list(graph.nodes)
        self.shapes = [value.shape or () for value in infer_shapes(graph)]
        self.trained = {index for index in updated_tensors(graph) if graph.tensors[index].is_constant}
        self._copies: dict[int, int] = {}  # The index of each constant's copy, by the constant's index.

    def add_tensor(self, name: str, shape: Shape = (), data: NDArray[Any] | None = None) -> int:
        tensor = Tensor(f"{name}-{len(self.tensors)}", shape)
        if data is not None:
            tensor = tensor.with_value(data)
        self.tensors.append(tensor)
        self.shapes.append(tensor.shape)
        return len(self.tensors) - 1

    def add_integers(self, numbers: Shape) -> int:
        return self.add_tensor("Default/data", data=np.array(numbers, np.int32))

    def make_node(self, scope: str, op: str, inputs: tuple[int, ...], output_shape: Shape, **attrs: object) -> Node:
        output = self.add_tensor(f"{scope}{op}", output_shape)
        return Node(self.tensors[output].name, op, inputs, (output,), attrs)

    def make_copy(self, scope: str, index: int) -> list[Node]:
        """Return nodes that copy a tensor, by reshaping it to its own shape. The last node's output is the copy."""
        shape = self.shapes[index]
        if shape:
            return [self.make_node(scope, "Reshape", (index, self.add_integers(shape)), shape)]
        # A scalar's shape is an empty list, which a file cannot store.
        vector = self.make_node(scope, "Reshape", (index, self.add_integers((1,))), (1,))
        return [vector, self.make_node(scope, "Squeeze", vector.outputs, (), axis=(0,))]

    def redirect_to_copies(self, node: Node, constants: set[int]) -> list[Node]:
        """Return the node changed to read copies of those constants, after the nodes for any copy that is new."""
        nodes = []
        for index in sorted(constants - self._copies.keys()):
            nodes += self.make_copy(_FORWARD_SCOPE, index)
            self._copies[index] = nodes[-1].outputs[0]
        inputs = tuple(self._copies[index] if index in constants else index for index in node.inputs)
        return [*nodes, replace(node, inputs=inputs)]

    def finish(self) -> Graph:
        if len(self.tensors) == len(self.graph.tensors):  # Every repair adds a tensor.
            return self.graph
        return self.graph.edited(self.tensors, self.nodes)


def with_repairs(graph: Graph) -> Graph:
    """Return the graph with all repairs made, or `graph` itself if it needs none."""
    editor = _Editor(graph)
    editor.nodes = [new_node for node in editor.nodes for new_node in _avoid_cached_constants(editor, node)]
    while _fix_run_order(editor):  # A fix changes depths, which can call for another.
        pass
    _reserve_workspace(editor)
    return editor.finish()


def is_repair(node: Node) -> bool:
    return node.name.startswith(REPAIR_SCOPES)


def without_repairs(graph: Graph) -> Graph:
    """Remove the copies and the workspace nodes that `with_repairs` added. A bias keeps its separate node."""
    originals: dict[int, int] = {}  # The tensor that each copy was made of.
    nodes = []
    for node in graph.nodes:
        inputs = tuple(originals.get(index, index) for index in node.inputs)
        if is_repair(node) and inputs:
            originals[node.outputs[0]] = inputs[0]
        else:
            nodes.append(node.with_tensors(inputs, node.outputs))
    return prune(graph.edited(graph.tensors, nodes), (node.outputs[0] for node in nodes))


def _avoid_cached_constants(editor: _Editor, node: Node) -> list[Node]:
    """Return what replaces `node` so that it sees its trained constants change.

    A kernel broadcasts a constant operand only once. It packs a bias only once, and so the filters of a strided
    transposed convolution on a large image. It reads a computed tensor anew at each step.
    """
    output_shape = editor.shapes[node.outputs[0]]
    if node.op in _BROADCASTING and len(output_shape) != 1:
        trained_inputs = editor.trained.intersection(node.inputs)
        broadcast = {index for index in trained_inputs if math.prod(editor.shapes[index]) != math.prod(output_shape)}
        return editor.redirect_to_copies(node, broadcast) if broadcast else [node]
    copies: list[Node] = []
    if _is_strided_transposed_convolution(node) and node.inputs[1] in editor.trained:
        *copies, node = editor.redirect_to_copies(node, {node.inputs[1]})
    if node.op in _TAKES_BIAS and editor.trained.intersection(node.inputs[2:]):
        return [*copies, *_split_off_bias(editor, node)]
    return [*copies, node]


def _is_strided_transposed_convolution(node: Node) -> bool:
    return node.op == "Conv2dTransposeFusion" and max(node.attrs["stride"] or (1,)) > 1


def _split_off_bias(editor: _Editor, node: Node) -> list[Node]:
    """Return the node without its bias, then a BiasAdd, and then the activation that was fused into it, if any."""
    output_shape = editor.shapes[node.outputs[0]]
    activation = node.attrs["activation_type"]
    without_bias = editor.add_tensor(node.name, output_shape)
    with_bias = editor.add_tensor(node.name, output_shape) if activation else node.outputs[0]
    attrs = node.attrs | {"activation_type": 0}
    if "has_bias" in attrs:
        attrs["has_bias"] = False
    nodes = [
        replace(node, inputs=node.inputs[:2], outputs=(without_bias,), attrs=attrs),
        Node(f"{node.name}/bias", "BiasAdd", (without_bias, node.inputs[2]), (with_bias,)),
    ]
    if activation:
        attrs = {"activation_type": activation}
        nodes.append(Node(f"{node.name}/activation", "Activation", (with_bias,), node.outputs, attrs))
    return nodes


@dataclass
class _RunOrder:
    """When the library does what. It runs nodes by their depth, which is 1 more than that of their deepest input."""

    depths: dict[int, int] = field(default_factory=dict)  # The depth of the node that computes each tensor.
    update_depths: dict[int, int] = field(default_factory=dict)  # The depth of each weight's first optimizer node.
    assign_depths: dict[int, int] = field(default_factory=dict)  # The depth of the Assign that overwrites a tensor.
    after_updates: set[int] = field(default_factory=set)  # The tensors that depend on the output of an update.


def _find_run_order(nodes: list[Node]) -> _RunOrder:
    order = _RunOrder()
    for node in nodes:
        depth = 1 + max([order.depths.get(index, 0) for index in node.inputs], default=0)
        for index in node.outputs:
            order.depths[index] = depth
        if is_update(node) or not order.after_updates.isdisjoint(node.inputs):
            order.after_updates.update(node.outputs)
        if node.op in OPTIMIZERS:
            weight = node.inputs[0]
            order.update_depths[weight] = min(depth, order.update_depths.get(weight, depth))
        elif node.op == "Assign":
            order.assign_depths[node.inputs[0]] = depth
    return order


def _fix_run_order(editor: _Editor) -> bool:
    """Fix the nodes that the library would run too early or too late. Return whether there were any."""
    order = _find_run_order(editor.nodes)
    nodes = []
    changed = False
    for node in editor.nodes:
        fix = _delay_optimizer if node.op in OPTIMIZERS else _read_weights_early
        replacements = fix(editor, node, order)
        nodes += replacements or [node]
        changed |= bool(replacements)
    editor.nodes = nodes
    return changed


def _delay_optimizer(editor: _Editor, node: Node, order: _RunOrder) -> list[Node] | None:
    """If an optimizer could run before its step count is assigned, deepen it by a chain of copies of its gradient."""
    assigned = [index for index in node.inputs[1:] if index in order.assign_depths and index not in order.update_depths]
    last_assign_depth = max((order.assign_depths[index] for index in assigned), default=0)
    if last_assign_depth < order.depths[node.outputs[0]]:
        return None
    position = OPTIMIZERS[node.op].gradient
    gradient = node.inputs[position]
    copies = []
    for _ in range(last_assign_depth - order.depths.get(gradient, 0)):
        copies += editor.make_copy(_BACKWARD_SCOPE, gradient)
        gradient = copies[-1].outputs[0]
    return [*copies, with_input(node, position, gradient)]


def _read_weights_early(editor: _Editor, node: Node, order: _RunOrder) -> list[Node] | None:
    """If a node could run after the update of a weight that it reads, give it a copy that is made before the update."""
    if editor.trained.isdisjoint(node.inputs) or node.outputs[0] in order.after_updates or is_repair(node):
        return None
    depth = order.depths[node.outputs[0]]
    weights = (index for index in node.inputs if index in editor.trained and index in order.update_depths)
    updated_too_early = {index for index in weights if order.update_depths[index] <= depth}
    return editor.redirect_to_copies(node, updated_too_early) if updated_too_early else None


def _workspace_used(convolution: Node, filter_shape: Shape) -> int:
    """Return an upper bound on the floats of workspace into which a convolution packs its filters."""
    filter_count, height, width, channels = filter_shape
    attrs = convolution.attrs
    is_square_and_dense = height == width > 1 and {*attrs["stride"], *attrs["dilation"]} == {1}
    values_per_filter = height * width
    if is_square_and_dense and attrs["group"] == 1:  # The kernel may then use the Winograd transform.
        values_per_filter = max(values_per_filter, _WINOGRAD_TILE)
    if convolution.op == "Conv2dTransposeFusion":
        output_channels, input_channels = channels, filter_count
    else:
        output_channels, input_channels = filter_count, channels
    return values_per_filter * input_channels * _CHANNEL_BLOCK * math.ceil(output_channels / _CHANNEL_BLOCK)


def _workspace_reported(node: Node, shapes: list[Shape]) -> int:
    """Return a lower bound on the floats of workspace that a node asks the library for."""
    if node.op == "MatMulFusion":
        a, b = (shapes[index] for index in node.inputs[:2])
        # The operands of a matmul with a vector are not packed.
        has_vector = len(a) < 2 or len(b) < 2 or 1 in a[-2:] + b[-2:]
        return 0 if has_vector else max(math.prod(a), math.prod(b))
    if node.op == "Conv2DBackpropFilterFusion" and node.attrs["group"] == 1:
        filter_shape = shapes[node.outputs[0]]
        if filter_shape:
            return math.prod(filter_shape[1:]) * (filter_shape[0] + _GRADIENT_CHUNK)
    return 0


def missing_workspace(nodes: list[Node], shapes: list[Shape]) -> int:
    """Return how many floats of workspace the convolutions need, or 0 if the library reserves that many already.

    All kernels share one workspace, as large as the largest need that any reports. Convolutions use it but report none.
    """
    needed = 0
    for node in nodes:
        if node.op in CONVOLUTIONS and len(shapes[node.inputs[1]]) == 4:
            needed = max(needed, _workspace_used(node, shapes[node.inputs[1]]))
    reserved = max(_workspace_reported(node, shapes) for node in nodes)
    return needed if needed > reserved else 0


def _reserve_workspace(editor: _Editor) -> None:
    """Enlarge the workspace by adding a matmul that nothing reads, since a matmul reports the size of its operands."""
    # The large operand is a 2x2 block of zeros that a node repeats, so that it takes no room in the file.
    block = np.zeros((2, 2), np.float32)
    repeats = math.ceil(missing_workspace(editor.nodes, editor.shapes) / block.size)
    if 0 < repeats * block.nbytes <= MAX_TENSOR_BYTES:
        shape = (2 * repeats, 2)
        zeros = editor.add_tensor("Default/data", data=block)
        tile = editor.make_node(_BACKWARD_SCOPE, "TileFusion", (zeros, editor.add_integers((repeats, 1))), shape)
        matmul = editor.make_node(_BACKWARD_SCOPE, "MatMulFusion", (tile.outputs[0], zeros), shape)
        editor.nodes += [tile, matmul]
