"""Fuses a bias and a ReLU into the convolution or matmul before them, in a finished .ms graph."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.edits import prune
from mslite_train.formats.msfile.enums import Activation, Quantization
from mslite_train.formats.msfile.roles import updated_tensors

_CONVOLUTIONS = ("Conv2DFusion", "Conv2dTransposeFusion")


def fuse_bias_and_activation(graph: Graph, *, inference: bool) -> Graph:
    """Return the graph with fewer nodes. A training graph only has frozen biases fused, into convolutions.

    In training, a kernel would keep using the first value of a bias, and each tensor has to stay for exports.
    """
    reader_counts = Counter([*graph.outputs, *(index for node in graph.nodes for index in node.inputs)])
    trained = updated_tensors(graph)

    def fuse(layer: Node, node: Node) -> Node | None:
        """Return one node for `layer` and the `node` that reads it, if there is one."""
        can_fuse = layer.op in _CONVOLUTIONS or (inference and layer.op == "MatMulFusion")
        is_float = layer.quantization in (Quantization.NONE, Quantization.WEIGHTS)
        if not can_fuse or not is_float or layer.attrs["activation_type"] or reader_counts[layer.outputs[0]] > 1:
            return None
        if node.op == "BiasAdd" and len(layer.inputs) == 2 and node.inputs[1] not in trained:
            return replace(layer, inputs=(*layer.inputs, node.inputs[1]), outputs=node.outputs)
        activation = node.attrs["activation_type"] if node.op == "Activation" else None
        if inference and activation in (Activation.RELU, Activation.RELU6):
            return replace(layer, attrs=layer.attrs | {"activation_type": activation}, outputs=node.outputs)
        return None

    producers: dict[int, Node] = {}  # The new nodes, by their first output.
    for node in graph.nodes:
        layer = producers.get(node.inputs[0]) if node.inputs else None
        fused = fuse(layer, node) if layer else None
        if fused:
            del producers[node.inputs[0]]
        producers[node.outputs[0]] = fused or node
    return prune(graph.edited(graph.tensors, producers.values()), producers)
