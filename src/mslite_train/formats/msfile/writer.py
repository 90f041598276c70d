"""Writes a `Graph` as the bytes of a .ms file, from which `reader.read` gives the same graph back."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields

from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer import Table, Writer
from mslite_train.formats.msfile.operators import OPERATORS
from mslite_train.formats.msfile.schema import IDENTIFIER, SCHEMA
from mslite_train.formats.msfile.structure import Graph, Node, Subgraph, Tensor, tensor_fields
from mslite_train.formats.pieces import joined
from mslite_train.limits import MAX_FILE_BYTES
from mslite_train.system.files import Bytes

_OPERATOR_NUMBERS = {op: number for number, op in enumerate(OPERATORS, 1)}
_TENSOR_FIELDS = [field.name for field in fields(Tensor)]
_PART_BYTES = 2**24
_BYTES_PER_TABLE = 512  # An estimate of what a node or a tensor takes in the file, without its data.


def write(graph: Graph, after_each_part: Callable[[], None] = lambda: None) -> bytes:
    """Return the whole file, put together from `parts_of`."""
    return joined(parts_of(graph, after_each_part))


def parts_of(graph: Graph, after_each_part: Callable[[], None]) -> Iterator[Bytes]:
    """Yield the file in parts of at most 16 MiB, and call the function once each has been used."""
    for chunk in chunks_of(graph):
        for start in range(0, len(chunk), _PART_BYTES):
            yield chunk[start : start + _PART_BYTES]
            after_each_part()


def chunks_of(graph: Graph) -> Iterator[Bytes]:
    """Return the file as a series of chunks, without copying its large constants."""
    _check_size(graph)
    root = vars(graph) | {
        "nodes": (_node_table(node) for node in graph.nodes),
        "tensors": (_tensor_table(tensor) for tensor in graph.tensors),
        "subgraphs": [vars(subgraph) for subgraph in graph.subgraphs or [_main_subgraph(graph)]],
    }
    return Writer(SCHEMA).root("Graph", root, IDENTIFIER)


def _check_size(graph: Graph) -> None:
    constant_bytes = sum(len(tensor.deferred or tensor.data or b"") for tensor in graph.tensors)
    table_count = len(graph.tensors) + len(graph.nodes) + 2  # The graph and its main subgraph are tables too.
    if constant_bytes + _BYTES_PER_TABLE * table_count > MAX_FILE_BYTES:
        raise ModelError(
            f"The model's constants take {constant_bytes} bytes, and a .ms file holds {MAX_FILE_BYTES} at most."
        )


def _node_table(node: Node) -> Table:
    return {
        "name": node.name,
        "primitive": {"number": _OPERATOR_NUMBERS[node.op], "attrs": node.attrs},
        "inputs": node.inputs,
        "outputs": node.outputs,
        "quantization": node.quantization,
        "device": node.device,
    }


def _tensor_table(tensor: Tensor) -> Table:
    return dict(zip(_TENSOR_FIELDS, tensor_fields(tensor), strict=True), data=tensor.deferred or tensor.data)


def _main_subgraph(graph: Graph) -> Subgraph:
    all_nodes = tuple(range(len(graph.nodes)))
    all_tensors = tuple(range(len(graph.tensors)))
    return Subgraph("main", graph.inputs, graph.outputs, all_nodes, all_tensors)
