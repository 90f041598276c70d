"""Takes a bias and a ReLU into the layer before them, where its kernel can hold them."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.edits import pruned
from mslite_train.formats.msfile.enums import Activation, Quantization
from mslite_train.formats.msfile.roles import updated_tensors

_CONVOLUTIONS = ("Conv2DFusion", "Conv2dTransposeFusion")


def fused(graph: Graph, *, inference: bool) -> Graph:
    """In training, a kernel would keep using the first value of a bias, and each tensor has to stay for exports."""
    readers = Counter([*graph.outputs, *(index for node in graph.nodes for index in node.inputs)])
    trained = updated_tensors(graph)
    nodes: dict[int, Node] = {}  # By their first output.

    def joined(layer: Node, node: Node) -> Node | None:
        takes_more = layer.op in _CONVOLUTIONS or (inference and layer.op == "MatMulFusion")
        real = layer.quantization in (Quantization.NONE, Quantization.WEIGHTS)
        if not takes_more or layer.attrs["activation_type"] or not real or readers[layer.outputs[0]] > 1:
            return None
        if node.op == "BiasAdd" and len(layer.inputs) == 2 and node.inputs[1] not in trained:
            return replace(layer, inputs=(*layer.inputs, node.inputs[1]), outputs=node.outputs)
        if (
            inference
            and node.op == "Activation"
            and node.attrs["activation_type"] in (Activation.RELU, Activation.RELU6)
        ):
            kind = {"activation_type": node.attrs["activation_type"]}
            return replace(layer, attrs=layer.attrs | kind, outputs=node.outputs)
        return None

    for node in graph.nodes:
        layer = nodes.get(node.inputs[0]) if node.inputs else None
        if layer and (both := joined(layer, node)):
            del nodes[layer.outputs[0]]
            node = both
        nodes[node.outputs[0]] = node
    return pruned(graph.edited(graph.tensors, nodes.values()), nodes)
