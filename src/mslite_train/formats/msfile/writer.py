"""From a Graph to the bytes of a .ms file."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator

from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer import Table, Writer
from mslite_train.formats.msfile.operators import OPERATORS
from mslite_train.formats.msfile.schema import IDENTIFIER, SCHEMA
from mslite_train.formats.msfile.structure import Graph, Node, Subgraph
from mslite_train.limits import MAX_FILE_BYTES

_NUMBERS = {op: number for number, op in enumerate(OPERATORS, 1)}
_PART = 2**24


def _node(node: Node) -> Table:
    return vars(node) | {"primitive": {"number": _NUMBERS[node.op], "attrs": node.attrs}}


def write(graph: Graph, after_each_part: Callable[[], None] = lambda: None) -> bytes:
    """`read` gives the same graph back."""
    file = io.BytesIO()
    for chunk in chunks_of(graph):
        for start in range(0, len(chunk), _PART):
            file.write(chunk[start : start + _PART])
            after_each_part()
    return file.getvalue()


def chunks_of(graph: Graph) -> Iterator[bytes | memoryview]:
    """The file in parts. The large constants among them are not copied."""
    everything = tuple(range(len(graph.nodes))), tuple(range(len(graph.tensors)))
    subgraphs = graph.subgraphs or (Subgraph("main", graph.inputs, graph.outputs, *everything),)
    root = vars(graph) | {
        "nodes": [_node(node) for node in graph.nodes],
        "tensors": [vars(tensor) | {"data": tensor.later or tensor.data} for tensor in graph.tensors],
        "subgraphs": [vars(subgraph) for subgraph in subgraphs],
    }
    constants = sum(len(tensor.later or tensor.data or b"") for tensor in graph.tensors)
    room = constants + 512 * (len(graph.tensors) + len(graph.nodes) + 2)
    if room > MAX_FILE_BYTES:
        raise ModelError(
            f"The model's constants take {constants} bytes, and a .ms file holds {MAX_FILE_BYTES} at most."
        )
    return Writer(SCHEMA).root("Graph", root, IDENTIFIER)
