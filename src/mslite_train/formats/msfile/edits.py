"""Small edits of a .ms graph, which the runtime and the exporters make before they build or write it.

They change names, values, inputs or shapes, or work around a faulty kernel. Each returns a graph, and leaves its
argument as it is.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, PadMode, Quantization
from mslite_train.formats.msfile.faults import needs_explicit_padding
from mslite_train.formats.msfile.patches import Patch, apply_patches
from mslite_train.formats.msfile.roles import OPTIMIZERS
from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.shape_rules.windows import convolution_window
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.structure import ELIDED, Graph, Node, Shape, Tensor


def with_input(node: Node, position: int, index: int) -> Node:
    """Return the node with the tensor `index` as its input number `position`."""
    return replace(node, inputs=(*node.inputs[:position], index, *node.inputs[position + 1 :]))


def with_unique_names(graph: Graph) -> Graph:
    """Give every tensor a name of its own, by which the C API can find it. Returns `graph` itself if they have one."""
    old_names = {tensor.name for tensor in graph.tensors}
    if len(old_names) == len(graph.tensors) and "" not in old_names:
        return graph

    def is_computed(index: int) -> bool:
        return index not in graph.inputs and not graph.tensors[index].is_constant

    tensors = list(graph.tensors)
    taken = {""}
    # Inputs and constants choose first, because theirs are the names that users know.
    for index in sorted(range(len(tensors)), key=is_computed):
        name = old_name = tensors[index].name
        while name in taken or (name != old_name and name in old_names):
            name = f"{name or 'tensor'}_{index}"
        taken.add(name)
        tensors[index] = tensors[index].with_name(name)
    return replace(graph, tensors=tuple(tensors))


def without_values(graph: Graph, names: Container[str]) -> Graph:
    """Return a graph that no longer views the file's bytes, so that those can be freed.

    The constants in `names` lose their values until `with_values` fills them in. All others, and any with a single
    element, get a copy of theirs.
    """

    def detach(tensor: Tensor) -> Tensor:
        if tensor.data is None:
            return tensor
        if not tensor.data:  # Even an empty view keeps the file's bytes alive.
            return replace(tensor, data=None)
        if tensor.name in names and tensor.size > 1:
            return replace(tensor, data=ELIDED)
        return replace(tensor, data=memoryview(bytes(tensor.data)))

    return replace(graph, tensors=tuple(detach(tensor) for tensor in graph.tensors), obfuscation=None)


def with_values(graph: Graph, values: Mapping[str, NDArray[Any]]) -> Graph:
    """Give constants new values, by name. A quantized weight that gets floats is no longer quantized."""
    tensors = list(graph.tensors)
    for index, tensor in enumerate(graph.tensors):
        if tensor.is_constant and tensor.name in values:
            tensors[index] = tensor.with_value(values[tensor.name].reshape(tensor.shape))
    nodes = list(graph.nodes)
    for position, node in enumerate(graph.nodes):
        if node.quantization == Quantization.WEIGHTS and not any(tensors[index].quantization for index in node.inputs):
            nodes[position] = replace(node, quantization=Quantization.NONE)
    return graph.edited(tensors, nodes)


def with_learning_rate(graph: Graph, rate: float) -> Graph:
    """Make every optimizer node read that learning rate.

    A constant that serves only as a learning rate gets the new value. Optimizers that read any other tensor, such as
    the result of a schedule, share one new constant instead.
    """
    value = np.array(rate, np.float32)
    other_uses: set[int] = set()
    for node in graph.nodes:
        rate_position = OPTIMIZERS[node.op].learning_rate if node.op in OPTIMIZERS else None
        other_uses.update(index for position, index in enumerate(node.inputs) if position != rate_position)
    tensors = list(graph.tensors)
    new_index = len(tensors)
    nodes = []
    for node in graph.nodes:
        if node.op in OPTIMIZERS:
            rate_position = OPTIMIZERS[node.op].learning_rate
            index = node.inputs[rate_position]
            if tensors[index].is_constant and index not in other_uses:
                tensors[index] = tensors[index].with_value(value.reshape(tensors[index].shape))
            else:
                if len(tensors) == new_index:
                    tensors.append(Tensor("learning_rate").with_value(value))
                node = with_input(node, rate_position, new_index)
        nodes.append(node)
    return with_unique_names(graph.edited(tensors, nodes))


def with_constants_as_inputs(graph: Graph, names: Sequence[str]) -> Graph:
    """Turn the named float32 constants into inputs, which follow the graph's own."""
    indices = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
    tensors = (Tensor(tensor.name, tensor.shape) if tensor.name in names else tensor for tensor in graph.tensors)
    return replace(graph.edited(tensors), inputs=(*graph.inputs, *(indices[name] for name in names)))


def prune(graph: Graph, keep: Iterable[int] = ()) -> Graph:
    """Drop the nodes and tensors that neither the outputs nor the tensors in `keep` need. The inputs all stay."""
    nodes = graph.ancestors([*graph.outputs, *keep])
    used_by_nodes = {index for node in nodes for index in node.inputs + node.outputs}
    used = sorted(used_by_nodes.union(graph.inputs, graph.outputs))
    if len(nodes) == len(graph.nodes) and len(used) == len(graph.tensors):
        return graph.edited(graph.tensors)
    new_indices = {old_index: new_index for new_index, old_index in enumerate(used)}

    def renumber(indices: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(new_indices.__getitem__, indices))

    nodes = [node.with_tensors(renumber(node.inputs), renumber(node.outputs)) for node in nodes]
    smaller = graph.edited((graph.tensors[index] for index in used), nodes)
    return replace(smaller, inputs=renumber(graph.inputs), outputs=renumber(graph.outputs))


def with_safe_padding(graph: Graph) -> Graph:
    """Move the padding of each convolution whose kernel would get it wrong into a PadFusion node before it.

    Returns `graph` itself if there is no such convolution, or if the graph has control flow.
    """
    if len(graph.subgraphs) > 1 or not any(node.op == "Conv2DFusion" for node in graph.nodes):
        return graph
    values = infer_shapes(graph)
    tensors = list(graph.tensors)
    nodes = []
    for node in graph.nodes:
        is_float_convolution = node.op == "Conv2DFusion" and tensors[node.inputs[0]].type == FLOAT32
        if is_float_convolution and (pads := _unsafe_pads(node, values)):
            name = f"{node.name}/padded"
            pads_index, padded_index = len(tensors), len(tensors) + 1
            tensors.append(Tensor(f"{name}-by").with_value(np.array([(0, 0), *pads, (0, 0)], np.int32)))
            tensors.append(Tensor(name))
            nodes.append(Node(name, "PadFusion", (node.inputs[0], pads_index), (padded_index,)))
            attrs = node.attrs | {"pad_mode": PadMode.PAD, "pad_list": (0, 0, 0, 0)}
            node = replace(with_input(node, 0, padded_index), attrs=attrs)
        nodes.append(node)
    return graph if len(nodes) == len(graph.nodes) else graph.edited(tensors, nodes)


def _unsafe_pads(convolution: Node, values: Sequence[Value]) -> tuple[Shape, Shape] | None:
    """Return the pads of the height and of the width, if the convolution's kernel cannot be left to apply them."""
    image_shape, filter_shape = (values[index].shape for index in convolution.inputs[:2])
    if not image_shape or not filter_shape:
        return None
    window = convolution_window(convolution, image_shape, filter_shape)
    pads = window.pads[:2], window.pads[2:]
    for axis, length in enumerate(image_shape[1:3]):
        if needs_explicit_padding(length, window.size[axis], window.stride[axis], window.dilation[axis], pads[axis]):
            return pads
    return None


def with_zeroed_scatters(graph: Graph) -> Graph:
    """Replace each ScatterNd by an addition to zeros. Its kernel does not clear the elements that no index names."""
    tensors = list(graph.tensors)
    patches = {}
    for position, node in enumerate(graph.nodes):
        if node.op != "ScatterNd" or len(node.inputs) != 3:
            continue
        indices, updates, shape = node.inputs
        patch = Patch(node, tensors)
        dtype = DTYPES.get(tensors[updates].type, np.dtype(np.float32))
        zero = patch.literal(np.zeros((), dtype))
        zeros = patch.add("Fill", (zero, shape), patch.tensor(node.outputs[0]))
        patch.add("TensorScatterAdd", (zeros, indices, updates), node.outputs[0])
        patches[position] = patch.nodes
    return apply_patches(graph, tensors, patches)


def with_input_shapes(graph: Graph, shapes: Iterable[Shape]) -> Graph:
    """Return the graph for inputs of other shapes. Raises ModelError if a node does not fit them."""
    tensors = list(graph.tensors)
    for index, shape in zip(graph.inputs, shapes, strict=True):
        tensors[index] = replace(tensors[index], shape=shape)
    if len(graph.subgraphs) > 1:  # Shapes cannot be inferred through control flow.
        return replace(graph, tensors=tuple(tensors))
    return _with_inferred_shapes(graph.edited(tensors))


def _with_inferred_shapes(graph: Graph) -> Graph:
    """Replace the stored shape of every computed tensor by the inferred one, or by () if that is unknown."""
    computed = graph.producers()
    tensors = list(graph.tensors)
    for index in computed:  # Inference would otherwise fall back on the outdated shapes.
        tensors[index] = tensors[index].with_shape(())
    values = infer_shapes(graph.edited(tensors))
    for index in computed:
        tensors[index] = tensors[index].with_shape(values[index].shape or ())
    return graph.edited(tensors)
