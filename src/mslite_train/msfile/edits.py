"""Small changes to a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.msfile.batch import with_batch_size
from mslite_train.msfile.enums import Quantization
from mslite_train.msfile.roles import BACKWARD_NAME, OPTIMIZERS
from mslite_train.msfile.shapes import infer
from mslite_train.msfile.structure import Graph, Node, Shape, Tensor

AVERAGING_SCOPE = f"{BACKWARD_NAME}/optimizer/virtual-batch/"
_ELIDED = memoryview(b"\0")


def _with_input(node: Node, position: int, index: int) -> Node:
    return replace(node, inputs=(*node.inputs[:position], index, *node.inputs[position + 1 :]))


def with_unique_names(graph: Graph) -> Graph:
    """The C API finds tensors by name. Returns `graph` itself if no two share one and none is without."""
    counts = Counter(tensor.name for tensor in graph.tensors)
    if len(counts) == len(graph.tensors) and "" not in counts:
        return graph
    names = [tensor.name for tensor in graph.tensors]
    taken = {""}
    # Inputs and constants come first: theirs are the names that users know.
    for index in sorted(range(len(names)), key=lambda i: not (i in graph.inputs or graph.tensors[i].constant)):
        while names[index] in taken or (names[index] != graph.tensors[index].name and names[index] in counts):
            names[index] = f"{names[index] or 'tensor'}_{index}"
        taken.add(names[index])
    return replace(graph, tensors=tuple(replace(t, name=name) for t, name in zip(graph.tensors, names, strict=True)))


def without_values(graph: Graph, names: set[str]) -> Graph:
    """Lets go of the file's bytes. The constants in `names` cannot be read until `with_values` fills them in."""

    def detached(tensor: Tensor) -> Tensor:
        if not tensor.data:
            return replace(tensor, data=None)
        return replace(
            tensor, data=_ELIDED if tensor.name in names and tensor.size > 1 else memoryview(bytes(tensor.data))
        )

    return replace(graph, tensors=tuple(map(detached, graph.tensors)), obfuscation=None)


def with_values(graph: Graph, values: Mapping[str, NDArray[Any]]) -> Graph:
    """Gives constants new values, by name. Quantized weights among them become plain."""
    tensors = [
        t.holding(values[t.name].reshape(t.shape)) if t.constant and t.name in values else t for t in graph.tensors
    ]

    def plain(node: Node) -> Node:
        decoded = node.quantization == Quantization.WEIGHTS and not any(tensors[i].quantization for i in node.inputs)
        return replace(node, quantization=Quantization.NONE) if decoded else node

    return graph.edited(tensors, map(plain, graph.nodes))


def with_rate(graph: Graph, rate: float) -> Graph:
    """Makes every optimizer read that learning rate."""
    value = np.array(rate, np.float32)
    tensors, nodes = list(graph.tensors), []
    other_uses = {
        index
        for node in graph.nodes
        for position, index in enumerate(node.inputs)
        if node.op not in OPTIMIZERS or position != OPTIMIZERS[node.op].rate
    }
    for node in graph.nodes:
        if node.op in OPTIMIZERS:
            position = OPTIMIZERS[node.op].rate
            index = node.inputs[position]
            if tensors[index].constant and index not in other_uses:
                tensors[index] = tensors[index].holding(value.reshape(tensors[index].shape))
            else:
                tensors[len(graph.tensors) :] = [Tensor("learning_rate").holding(value)]
                node = _with_input(node, position, len(graph.tensors))
        nodes.append(node)
    return with_unique_names(graph.edited(tensors, nodes))


def with_averaged_gradients(graph: Graph, count: int) -> Graph:
    """Divides every gradient by `count` on its way to the optimizer, so that the sum of that many is their mean."""
    share = len(graph.tensors)
    tensors = [*graph.tensors, Tensor(AVERAGING_SCOPE + "share").holding(np.array([1 / count], np.float32))]
    nodes = []
    for node in graph.nodes:
        if node.op in OPTIMIZERS:
            position = OPTIMIZERS[node.op].gradient
            name = f"{AVERAGING_SCOPE}mean-{len(tensors)}"
            nodes.append(Node(name, "MulFusion", (node.inputs[position], share), (len(tensors),)))
            node = _with_input(node, position, len(tensors))
            tensors.append(Tensor(name, tensors[node.inputs[0]].shape))
        nodes.append(node)
    return graph.edited(tensors, nodes)


def with_input_shapes(graph: Graph, shapes: list[Shape]) -> Graph:
    """An inference graph for inputs of other shapes. Raises ModelError if a node does not fit them."""
    plain = len(graph.subgraphs) <= 1
    if plain and shapes[0] and shapes[0][0] > 0:
        graph = with_unique_names(with_batch_size(graph, shapes[0][0]))
    tensors = list(graph.tensors)
    for index, shape in zip(graph.inputs, shapes, strict=True):
        tensors[index] = replace(tensors[index], shape=shape)
    return _with_fresh_hints(graph.edited(tensors)) if plain else replace(graph, tensors=tuple(tensors))


def _with_fresh_hints(graph: Graph) -> Graph:
    computed = graph.producers()
    blank = graph.edited(replace(t, shape=()) if i in computed else t for i, t in enumerate(graph.tensors))
    values = infer(blank)
    return blank.edited(
        replace(tensor, shape=value.shape or ()) if index in computed else tensor
        for index, (tensor, value) in enumerate(zip(blank.tensors, values, strict=True))
    )
