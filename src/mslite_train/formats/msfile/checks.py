"""What a graph must satisfy before native code sees it."""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.errors import ModelError
from mslite_train.formats.msfile.enums import DTYPES, TensorKind
from mslite_train.formats.msfile.manifest import stored_manifest
from mslite_train.formats.msfile.shapes import infer
from mslite_train.formats.msfile.structure import Graph, Tensor
from mslite_train.limits import MAX_RANK, MAX_TENSOR_BYTES

# Strings, lists of tensors and the like, the unsized number types, and complex numbers.
_OTHER_TYPES = {*range(12, 29), 31, 36, 41, *range(45, 52)}
_FORMATS = range(19)
_QUANTIZATIONS = _COMPRESSIONS = range(7)


def check(graph: Graph) -> None:
    """Raise ModelError, with a clause that names the fault."""
    if graph.obfuscated:
        raise ModelError("it is obfuscated")
    if not (graph.nodes and graph.inputs and graph.outputs):
        raise ModelError("it has no nodes, no inputs or no outputs")
    _check_indices(graph)
    for tensor in graph.tensors:
        _check_tensor(tensor)
    for index in graph.inputs:
        tensor = graph.tensors[index]
        if tensor.constant or 0 in tensor.shape or tensor.type not in DTYPES or graph.inputs.count(index) > 1:
            raise ModelError(f"its input {tensor.name!r} is constant, empty, listed twice or not an array of numbers")
    stored_manifest(graph)
    # With control flow, file order is not run order and shapes depend on data.
    if len(graph.subgraphs) <= 1:
        _check_flow(graph)
        infer(graph)


def _in_range(owner: object, indices: Sequence[int], count: int, what: str) -> None:
    if indices and max(indices) >= count:
        raise ModelError(f"{owner} refers to {what} {max(indices)}, but there are only {count}")


def _check_indices(graph: Graph) -> None:
    count = len(graph.tensors)
    _in_range("the graph", graph.inputs + graph.outputs, count, "tensor")
    for node in graph.nodes:
        _in_range(node, node.inputs + node.outputs, count, "tensor")
        if not node.outputs or node.quantization not in _QUANTIZATIONS:
            raise ModelError(f"{node} has no outputs, or an unknown kind of quantization")
    for subgraph in graph.subgraphs:
        _in_range(f"subgraph {subgraph.name!r}", subgraph.inputs + subgraph.outputs + subgraph.tensors, count, "tensor")
        _in_range(f"subgraph {subgraph.name!r}", subgraph.nodes, len(graph.nodes), "node")
    if len(graph.subgraphs) == 1:
        (main,) = graph.subgraphs
        same_ends = sorted(main.inputs) == sorted(graph.inputs) and set(main.outputs) == set(graph.outputs)
        if not same_ends or main.nodes != tuple(range(len(graph.nodes))):
            raise ModelError("its subgraph lists other inputs, outputs or nodes than the graph")


def _check_tensor(tensor: Tensor) -> None:
    def refuse(what: str) -> ModelError:
        return ModelError(f"tensor {tensor.name!r} {what}")

    if "\0" in tensor.name:
        raise refuse("has a null character in its name")
    if (tensor.type not in DTYPES and tensor.type not in _OTHER_TYPES) or tensor.format not in _FORMATS:
        raise refuse(f"has an unknown data type ({tensor.type}) or format ({tensor.format})")
    if len(tensor.shape) > MAX_RANK:
        raise refuse(f"has {len(tensor.shape)} axes, and the limit is {MAX_RANK}")
    if min(tensor.shape, default=1) < (1 if tensor.constant else -1):
        raise refuse(f"has the shape {tensor.shape}")
    if tensor.external:
        raise refuse("keeps its data in another file")
    size = abs(tensor.size) * (DTYPES[tensor.type].itemsize if tensor.type in DTYPES else 1)
    if size > MAX_TENSOR_BYTES:
        raise refuse(f"of shape {tensor.shape} takes {size} bytes, and the limit is {MAX_TENSOR_BYTES}")
    if tensor.data and tensor.kind != TensorKind.CONSTANT:
        raise refuse("has data but is not marked as a constant")
    if (tensor.huffman or tensor.compression) and not (tensor.compression in _COMPRESSIONS and tensor.quantization):
        raise refuse("is marked as compressed in an unknown way, or without being quantized")
    if tensor.data and not tensor.packed and len(tensor.later or tensor.data) != size:
        raise refuse(f"has {len(tensor.data)} bytes, but its shape {tensor.shape} needs {size}")
    if tensor.data and len(tensor.quantization or ()) not in (0, 1, *tensor.shape):
        raise refuse("has neither one scale nor one for each channel")


def _check_flow(graph: Graph) -> None:
    ready = {index for index, tensor in enumerate(graph.tensors) if tensor.constant} | set(graph.inputs)
    for node in graph.nodes:
        for index in node.inputs:
            # The converter writes an empty list, such as "all axes", as a constant with no data.
            if index not in ready and 0 not in graph.tensors[index].shape:
                raise ModelError(f"{node} reads tensor {graph.tensors[index].name!r} before anything computes it")
        for index in node.outputs:
            if index in ready:
                raise ModelError(f"{node} writes tensor {graph.tensors[index].name!r}, which has a value already")
            ready.add(index)
    computed = graph.producers()
    for index in graph.outputs:
        if index not in computed and index not in graph.inputs:
            raise ModelError(f"nothing computes its output {graph.tensors[index].name!r}")
