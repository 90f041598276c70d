"""Refuses the graphs on which the runtime would corrupt memory, or train on wrong numbers in silence."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from mslite_train.capi.runtime import runtime
from mslite_train.errors import UnsupportedError
from mslite_train.msfile import Graph, Node
from mslite_train.msfile.faults import has_long_row
from mslite_train.msfile.roles import CONVOLUTIONS, Roles
from mslite_train.msfile.shapes import infer
from mslite_train.msfile.structure import Shape

_WINOGRAD_TILE = 8 * 8
_CHANNEL_BLOCK = 16
_GRADIENT_CHUNK = 32
_BROADCASTING = {
    "AddFusion",
    "SubFusion",
    "MulFusion",
    "DivFusion",
    "RealDiv",
    "Maximum",
    "Minimum",
    "SquaredDifference",
}
# From which input on a kernel works from copies.
_FIRST_COPIED = dict.fromkeys((*CONVOLUTIONS, "MatMulFusion", "FullConnection"), 2) | {"ScaleFusion": 1, "BatchNorm": 1}


def _most_needed(node: Node, filters: Shape) -> int:
    count, height, width, channels = filters
    plain_square = height == width > 1 and {*node.attrs["stride"], *node.attrs["dilation"]} == {1}
    taps = max(height * width, _WINOGRAD_TILE if plain_square and node.attrs["group"] == 1 else 0)
    return taps * channels * _CHANNEL_BLOCK * math.ceil(count / _CHANNEL_BLOCK)


def _least_reported(node: Node, shapes: list[Shape]) -> int:
    if node.op == "MatMulFusion":
        a, b = (shapes[index] for index in node.inputs[:2])
        # The operands of a product with a vector are not packed.
        return math.prod(b) if len(a) > 1 and len(b) > 1 and 1 not in a[-2:] + b[-2:] else 0
    if node.op == "Conv2DBackpropFilterFusion" and node.attrs["group"] == 1 and (filters := shapes[node.outputs[0]]):
        return math.prod(filters[1:]) * (filters[0] + _GRADIENT_CHUNK)
    return 0


def _workspace_faults(graph: Graph, roles: Roles, shapes: list[Shape]) -> Iterator[str]:
    """Kernels share a workspace as large as the largest need reported. Convolutions use it, but report none."""
    available = max(_least_reported(node, shapes) for node in graph.nodes)
    for node in (node for node in graph.nodes if node.op in CONVOLUTIONS):
        weight, groups = node.inputs[1], node.attrs["group"]
        if graph.tensors[weight].constant and weight not in roles.trainable:
            yield f"corrupts memory on frozen convolutions, such as {node}"
        if len(filters := shapes[weight]) == 4:
            if groups > 1 and (filters[0], filters[3]) != (groups, 1):
                yield f"crashes on the grouped {node}"
            if _most_needed(node, filters) > available:
                yield f"may corrupt memory on the large {node}"


def _copied_inputs(node: Node, shapes: list[Shape]) -> tuple[int, ...]:
    if node.op in _BROADCASTING:
        result = shapes[node.outputs[0]]
        return tuple(i for i in node.inputs if len(result) != 1 and math.prod(shapes[i]) != math.prod(result))
    if node.op == "FusedBatchNorm" and not (node.attrs["mode"] and len(node.outputs) >= 5):
        return node.inputs[1:]
    return node.inputs[_FIRST_COPIED.get(node.op, len(node.inputs)) :]


def _stale_copies(graph: Graph, roles: Roles, shapes: list[Shape]) -> Iterator[str]:
    for node in graph.nodes:
        for index in roles.trainable.intersection(_copied_inputs(node, shapes)):
            yield f"would go on using the first value of {graph.tensors[index].name!r} in {node}"


def _long_rows(nodes: Iterable[Node], shapes: list[Shape]) -> Iterator[str]:
    for node in (node for node in nodes if node.op in ("MatMulFusion", "FullConnection")):
        right, result = shapes[node.inputs[1]], shapes[node.outputs[0]]
        if len(right) < 2 or not result:
            continue
        dense = node.op == "FullConnection"
        rows = math.prod(result[:-1] if dense else result[-2:-1])
        depth = right[-1 if dense or node.attrs["transpose_b"] else -2]
        if has_long_row(rows, depth, result[-1]):
            yield f"may sum the wrong terms of the one long row in {node}"


def check_runtime_can_predict(graph: Graph) -> None:
    if runtime().is_bridge or len(graph.subgraphs) > 1:
        return
    computed = (node for node in graph.nodes if node.inputs[1:] and not graph.tensors[node.inputs[1]].constant)
    for fault in _long_rows(computed, [value.shape or () for value in infer(graph)]):
        raise UnsupportedError(f"The official library {fault}. Pass the model through mt.convert.")


def check_runtime_can_export(graph: Graph, roles: Roles) -> None:
    if runtime().is_bridge:
        return
    for node in roles.forward:
        if all(graph.tensors[index].constant for index in node.inputs):
            raise UnsupportedError(
                f"The official library may export stale memory for {node}, which reads only constants. "
                "Save the model, and export it with MSLITE_HOME unset."
            )


def check_runtime_can_train(graph: Graph, roles: Roles) -> None:
    if runtime().is_bridge:
        return
    shapes = [value.shape or () for value in infer(graph)]
    searches = _workspace_faults(graph, roles, shapes), _stale_copies(graph, roles, shapes)
    for fault in itertools.chain(*searches, _long_rows(graph.nodes, shapes)):
        raise UnsupportedError(f"The official library {fault}. Unset MSLITE_HOME to train on the bundled runtime.")
