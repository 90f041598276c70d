"""Small changes to a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, PadMode, Quantization
from mslite_train.formats.msfile.faults import needs_explicit_padding
from mslite_train.formats.msfile.patches import Patch, patched
from mslite_train.formats.msfile.roles import OPTIMIZERS
from mslite_train.formats.msfile.shape_rules.windows import convolution_window
from mslite_train.formats.msfile.shapes import infer
from mslite_train.formats.msfile.structure import ELIDED, Graph, Node, Shape, Tensor


def with_input(node: Node, position: int, index: int) -> Node:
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


def without_values(graph: Graph, names: Container[str]) -> Graph:
    """Lets go of the file's bytes. The constants in `names` cannot be read until `with_values` fills them in."""

    def detached(tensor: Tensor) -> Tensor:
        if not tensor.data:
            return tensor if tensor.data is None else replace(tensor, data=None)
        return replace(
            tensor, data=ELIDED if tensor.name in names and tensor.size > 1 else memoryview(bytes(tensor.data))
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
                node = with_input(node, position, len(graph.tensors))
        nodes.append(node)
    return with_unique_names(graph.edited(tensors, nodes))


def with_inputs(graph: Graph, names: Sequence[str]) -> Graph:
    """Those constants become further inputs."""
    places = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
    tensors = (Tensor(t.name, t.shape) if t.name in names else t for t in graph.tensors)
    return replace(graph.edited(tensors), inputs=(*graph.inputs, *(places[name] for name in names)))


def pruned(graph: Graph, keep: Iterable[int] = ()) -> Graph:
    """Without the nodes and tensors that neither the outputs nor the tensors in `keep` need."""
    nodes = graph.ancestors([*graph.outputs, *keep])
    used = sorted({*graph.inputs, *graph.outputs, *(i for node in nodes for i in node.inputs + node.outputs)})
    if len(nodes) == len(graph.nodes) and len(used) == len(graph.tensors):
        return graph.edited(graph.tensors)
    place = {index: position for position, index in enumerate(used)}

    def moved(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(place[index] for index in indices)

    nodes = [replace(node, inputs=moved(node.inputs), outputs=moved(node.outputs)) for node in nodes]
    smaller = graph.edited((graph.tensors[index] for index in used), nodes)
    return replace(smaller, inputs=moved(graph.inputs), outputs=moved(graph.outputs))


def with_safe_padding(graph: Graph) -> Graph:
    """Pads the input of each convolution whose kernel must not. Returns `graph` itself if there is none."""
    if len(graph.subgraphs) > 1 or not any(node.op == "Conv2DFusion" for node in graph.nodes):
        return graph
    values, tensors, nodes = infer(graph), list(graph.tensors), []
    for node in graph.nodes:
        shapes = [values[index].shape or () for index in node.inputs[:2]]
        if node.op == "Conv2DFusion" and all(shapes) and tensors[node.inputs[0]].type == FLOAT32:
            window, name = convolution_window(node, *shapes), f"{node.name}/padded"
            pads = window.pads[:2], window.pads[2:]
            if any(map(needs_explicit_padding, shapes[0][1:3], window.size, window.stride, window.dilation, pads)):
                tensors += Tensor(f"{name}-by").holding(np.array([(0, 0), *pads, (0, 0)], np.int32)), Tensor(name)
                nodes.append(Node(name, "PadFusion", (node.inputs[0], len(tensors) - 2), (len(tensors) - 1,)))
                attrs = node.attrs | {"pad_mode": PadMode.PAD, "pad_list": (0, 0, 0, 0)}
                node = replace(with_input(node, 0, len(tensors) - 1), attrs=attrs)
        nodes.append(node)
    return graph if len(nodes) == len(graph.nodes) else graph.edited(tensors, nodes)


def with_zeroed_scatters(graph: Graph) -> Graph:
    """ScatterNd leaves the places that no index names as it finds them in memory, so this adds to zeros instead."""
    tensors, patches = list(graph.tensors), {}
    for position, node in enumerate(graph.nodes):
        if node.op != "ScatterNd" or len(node.inputs) != 3:
            continue
        (indices, updates, shape), patch = node.inputs, Patch(node, tensors)
        dtype = DTYPES.get(tensors[updates].type, np.dtype(np.float32))
        zeros = patch.add("Fill", (patch.literal(np.zeros((), dtype)), shape), patch.tensor(node.outputs[0]))
        patch.add("TensorScatterAdd", (zeros, indices, updates), node.outputs[0])
        patches[position] = patch.nodes
    return patched(graph, tensors, patches)


def with_input_shapes(graph: Graph, shapes: Iterable[Shape]) -> Graph:
    """An inference graph for inputs of other shapes. Raises ModelError if a node does not fit them."""
    tensors = list(graph.tensors)
    for index, shape in zip(graph.inputs, shapes, strict=True):
        tensors[index] = replace(tensors[index], shape=shape)
    return (
        replace(graph, tensors=tuple(tensors)) if len(graph.subgraphs) > 1 else _with_fresh_hints(graph.edited(tensors))
    )


def _with_fresh_hints(graph: Graph) -> Graph:
    computed = graph.producers()
    blank = graph.edited(replace(t, shape=()) if i in computed else t for i, t in enumerate(graph.tensors))
    values = infer(blank)
    return blank.edited(
        replace(tensor, shape=value.shape or ()) if index in computed else tensor
        for index, (tensor, value) in enumerate(zip(blank.tensors, values, strict=True))
    )
