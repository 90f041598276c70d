"""Checks a decoded .ms graph before native code sees it, since a damaged graph can crash MindSpore Lite.

The checks cover indices, each tensor by itself, the manifest, the order of the nodes, and the shapes at each node.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

from mslite_train.errors import ModelError
from mslite_train.formats.msfile.enums import DTYPES, TensorKind
from mslite_train.formats.msfile.manifest import read_manifest
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.structure import Graph, Shape, Tensor
from mslite_train.limits import MAX_RANK, MAX_TENSOR_BYTES

# The valid type codes besides DTYPES: strings, lists of tensors and the like, unsized numbers, and complex numbers.
_OTHER_TYPES = {*range(12, 29), 31, 36, 41, *range(45, 52)}
# All the values that the file format defines for these enums.
_FORMATS = range(19)
_QUANTIZATIONS = range(7)
_COMPRESSIONS = range(7)


def check(graph: Graph) -> None:
    """Raise ModelError if the graph is unsound. Its message is a clause, for the caller to complete."""
    if graph.obfuscated:
        raise ModelError("it is obfuscated")
    if not (graph.nodes and graph.inputs and graph.outputs):
        raise ModelError("it has no nodes, no inputs or no outputs")
    _check_indices(graph)
    for tensor in graph.tensors:
        if fault := _tensor_fault(tensor):
            raise ModelError(f"tensor {tensor.name!r} {fault}")
    for index in graph.inputs:
        tensor = graph.tensors[index]
        if tensor.is_constant or 0 in tensor.shape or tensor.type not in DTYPES or graph.inputs.count(index) > 1:
            raise ModelError(f"its input {tensor.name!r} is constant, empty, listed twice or not an array of numbers")
    read_manifest(graph)  # This raises if the manifest is damaged.
    # With control flow, file order is not run order and shapes depend on data.
    if len(graph.subgraphs) <= 1:
        _check_data_flow(graph)
        infer_shapes(graph)  # This raises if a node does not fit its inputs.


def _check_in_range(owner: object, indices: Sequence[int], count: int, noun: str) -> None:
    if indices and max(indices) >= count:
        raise ModelError(f"{owner} refers to {noun} {max(indices)}, but there are only {count}")


def _check_indices(graph: Graph) -> None:
    count = len(graph.tensors)
    _check_in_range("the graph", graph.inputs + graph.outputs, count, "tensor")
    for node in graph.nodes:
        _check_in_range(node, node.inputs + node.outputs, count, "tensor")
        if not node.outputs or node.quantization not in _QUANTIZATIONS:
            raise ModelError(f"{node} has no outputs, or an unknown kind of quantization")
    for subgraph in graph.subgraphs:
        owner = f"subgraph {subgraph.name!r}"
        _check_in_range(owner, subgraph.inputs + subgraph.outputs + subgraph.tensors, count, "tensor")
        _check_in_range(owner, subgraph.nodes, len(graph.nodes), "node")
    if len(graph.subgraphs) == 1:
        (main,) = graph.subgraphs
        same_inputs = sorted(main.inputs) == sorted(graph.inputs)
        same_outputs = set(main.outputs) == set(graph.outputs)
        if not (same_inputs and same_outputs and main.nodes == tuple(range(len(graph.nodes)))):
            raise ModelError("its subgraph lists other inputs, outputs or nodes than the graph")


def _tensor_fault(tensor: Tensor) -> str | None:
    """Return what is wrong with the tensor, if anything, as the end of a sentence about it."""
    if "\0" in tensor.name:
        return "has a null character in its name"
    if len(tensor.shape) > MAX_RANK:
        return f"has {len(tensor.shape)} axes, and the limit is {MAX_RANK}"
    if fault := _layout_fault(tensor.shape, tensor.type, tensor.format):
        return fault
    if tensor.external:
        return "keeps its data in another file"
    is_compressed = tensor.huffman or tensor.compression
    if is_compressed and not (tensor.compression in _COMPRESSIONS and tensor.quantization):
        return "is marked as compressed in an unknown way, or without being quantized"
    if not tensor.data:
        return None
    if min(tensor.shape, default=1) < 1:
        return f"has the shape {tensor.shape}"
    if tensor.kind != TensorKind.CONSTANT:
        return "has data but is not marked as a constant"
    byte_count = _byte_count(tensor.shape, tensor.type)
    if not tensor.is_packed and len(tensor.deferred or tensor.data) != byte_count:
        return f"has {len(tensor.data)} bytes, but its shape {tensor.shape} needs {byte_count}"
    if len(tensor.quantization or ()) not in (0, 1, *tensor.shape):
        return "has neither one scale nor one for each channel"
    return None


@lru_cache(maxsize=256)
def _layout_fault(shape: Shape, type_code: int, format_code: int) -> str | None:
    if (type_code not in DTYPES and type_code not in _OTHER_TYPES) or format_code not in _FORMATS:
        return f"has an unknown data type ({type_code}) or format ({format_code})"
    if min(shape, default=1) < -1:  # -1 is a dynamic dimension.
        return f"has the shape {shape}"
    byte_count = _byte_count(shape, type_code)
    if byte_count > MAX_TENSOR_BYTES:
        return f"of shape {shape} takes {byte_count} bytes, and the limit is {MAX_TENSOR_BYTES}"
    return None


def _byte_count(shape: Shape, type_code: int) -> int:
    item_bytes = DTYPES[type_code].itemsize if type_code in DTYPES else 1
    return abs(math.prod(shape)) * item_bytes


def _check_data_flow(graph: Graph) -> None:
    """Check that each tensor gets its value once, and before any node reads it."""
    has_value = [bool(tensor.data) for tensor in graph.tensors]
    for index in graph.inputs:
        has_value[index] = True
    for node in graph.nodes:
        for index in node.inputs:
            # The converter writes an empty list, such as "all axes", as a constant with no data.
            if not has_value[index] and 0 not in graph.tensors[index].shape:
                raise ModelError(f"{node} reads tensor {graph.tensors[index].name!r} before anything computes it")
        for index in node.outputs:
            if has_value[index]:
                raise ModelError(f"{node} writes tensor {graph.tensors[index].name!r}, which has a value already")
            has_value[index] = True
    for index in graph.outputs:
        if not has_value[index] or graph.tensors[index].is_constant:
            raise ModelError(f"nothing computes its output {graph.tensors[index].name!r}")
