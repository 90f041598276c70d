"""Replaces a network's last layer with a fresh one."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mslite_train.errors import ModelError
from mslite_train.msfile import Graph, Node
from mslite_train.msfile.builder import Builder, pruned, rebuilt
from mslite_train.msfile.roles import VIEWS

_PRODUCTS = ("MatMulFusion", "FullConnection", "Conv2DFusion")
_BIASES = ("BiasAdd", "AddFusion")
_PASSED = {*_BIASES, *VIEWS, "Softmax", "LogSoftmax", "Activation", "Dropout", "ReduceFusion", "AvgPoolFusion"}


def _tail(graph: Graph) -> list[Node]:
    """The last layer's product and the nodes after it."""
    producers = graph.producers()
    nodes = [producers[graph.outputs[0]]]
    while nodes[0].op in _PASSED:
        computed = [index for index in nodes[0].inputs if index in producers]
        if len(computed) != 1:
            break
        nodes.insert(0, producers[computed[0]])
    last = nodes[0]
    if last.op not in _PRODUCTS or not graph.tensors[last.inputs[1]].constant or last.attrs.get("group", 1) != 1:
        raise ModelError(f"num_classes needs a dense layer or a convolution at the end, and there is the {last}")
    return nodes


def with_new_head(graph: Graph, classes: int) -> tuple[Graph, set[str]]:
    """The graph, and the names of the fresh parameters: those of the old ones, unless other layers share these."""
    tail, before, random = _tail(graph), rebuilt(graph), np.random.default_rng(0)
    product, b, fresh = tail[0], Builder(graph), set()
    shape = b.shape(product.inputs[1])
    axis = len(shape) - 1 if product.op == "MatMulFusion" and not product.attrs["transpose_b"] else 0
    bound, old = 1 / math.sqrt(math.prod(shape) / shape[axis]), shape[axis]
    shared = {index for node in graph.nodes if node not in tail for index in node.inputs}

    def renewed(index: int, axis: int) -> int:
        sizes = list(b.shape(index))
        sizes[axis] = classes
        fresh.add(name := b.tensors[index].name + "_head" * (index in shared))
        return b.constant(name, random.uniform(-bound, bound, sizes).astype(np.float32))

    for node in graph.nodes:
        inputs, attrs = list(node.inputs), node.attrs
        if node is product:
            inputs[1:] = [renewed(inputs[1], axis), *(renewed(index, -1) for index in inputs[2:])]
            attrs = attrs | {"out_channel": classes} if "out_channel" in attrs else attrs
        elif node.op in _BIASES and node in tail:
            inputs = [renewed(i, -1) if b.tensors[i].constant and b.shape(i)[-1:] == (old,) else i for i in inputs]
        elif node.op == "Reshape" and node in tail:
            sizes = list(before.shape(node.outputs[0]))
            if old not in sizes:
                raise ModelError(f"num_classes cannot tell which axis of the {node} holds the {old} classes")
            sizes[len(sizes) - 1 - sizes[::-1].index(old)] = classes
            inputs[1] = b.integers(sizes)
        b.append(replace(node, inputs=tuple(inputs), attrs=attrs, quantization=node.quantization * (node not in tail)))
    return pruned(b.graph()), fresh
