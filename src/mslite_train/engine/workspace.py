"""Refuses the graphs on which the official library corrupts the heap.

Its kernels share one workspace, as large as the largest need that one of them reports. Convolutions pack their
filters there, but report nothing.
"""

from __future__ import annotations

import math

from mslite_train.capi.runtime import runtime
from mslite_train.errors import UnsupportedError
from mslite_train.graph import Graph, Node
from mslite_train.graph.inference import infer
from mslite_train.graph.roles import CONVOLUTIONS, Roles
from mslite_train.graph.structure import Shape

_ADVICE = "Unset MSLITE_HOME to train this model on the bundled runtime."
_WINOGRAD_TILE = 8 * 8
_CHANNEL_BLOCK = 16
_GRADIENT_CHUNK = 32


def _most_needed(node: Node, filters: Shape) -> int:
    count, height, width, channels = filters
    plain_square = height == width > 1 and {*node.attrs["stride"], *node.attrs["dilation"]} == {1}
    depthwise = channels == 1 < node.attrs["group"]
    taps = max(height * width, _WINOGRAD_TILE if plain_square and not depthwise else 0)
    return taps * channels * _CHANNEL_BLOCK * math.ceil(count / _CHANNEL_BLOCK)


def _least_reported(node: Node, shapes: list[Shape]) -> int:
    if node.op == "MatMulFusion":
        a, b = (shapes[index] for index in node.inputs[:2])
        # The operands of a product with a vector are not packed.
        return math.prod(b) if min(*a[-2:], *b[-2:], 2) > 1 and len(b) > 1 else 0
    if node.op == "Conv2DBackpropFilterFusion" and node.attrs["group"] == 1 and (filters := shapes[node.outputs[0]]):
        return math.prod(filters[1:]) * (filters[0] + _GRADIENT_CHUNK)
    return 0


def check_runtime_can_train(graph: Graph, roles: Roles) -> None:
    if runtime().capabilities.sizes_convolution_workspace:
        return
    shapes = [value.shape or () for value in infer(graph)]
    available = max(_least_reported(node, shapes) for node in graph.nodes)
    for node in (node for node in graph.nodes if node.op in CONVOLUTIONS):
        weight = node.inputs[1]
        if graph.tensors[weight].constant and weight not in roles.trainable:
            raise UnsupportedError(f"The official library corrupts memory on frozen convolutions: {node}. {_ADVICE}")
        if len(shapes[weight]) == 4 and _most_needed(node, shapes[weight]) > available:
            raise UnsupportedError(f"The official library may corrupt memory on the large {node}. {_ADVICE}")
