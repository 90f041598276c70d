"""From a Graph to the bytes of a .ms file."""

from __future__ import annotations

from mslite_train.errors import ModelError
from mslite_train.flatbuffer import Table, Writer
from mslite_train.limits import MAX_FILE_BYTES
from mslite_train.msfile.operators import OPERATORS
from mslite_train.msfile.schema import IDENTIFIER, SCHEMA
from mslite_train.msfile.structure import Graph, Node, Subgraph

_NUMBERS = {op: number for number, op in enumerate(OPERATORS, 1)}


def _node(node: Node) -> Table:
    return vars(node) | {"primitive": {"number": _NUMBERS[node.op], "attrs": node.attrs}}


def write(graph: Graph) -> bytes:
    """`read` gives the same graph back."""
    return b"".join(chunks_of(graph))


def chunks_of(graph: Graph) -> list[bytes | memoryview]:
    """The file in parts. The large constants among them are not copied."""
    everything = tuple(range(len(graph.nodes))), tuple(range(len(graph.tensors)))
    subgraphs = graph.subgraphs or (Subgraph("main", graph.inputs, graph.outputs, *everything),)
    root = vars(graph) | {
        "nodes": [_node(node) for node in graph.nodes],
        "tensors": [vars(tensor) for tensor in graph.tensors],
        "subgraphs": [vars(subgraph) for subgraph in subgraphs],
    }
    constants = sum(len(tensor.data or b"") for tensor in graph.tensors)
    room = constants + 512 * (len(graph.tensors) + len(graph.nodes) + 2)
    if room > MAX_FILE_BYTES:
        raise ModelError(
            f"The model's constants take {constants} bytes, and a .ms file holds {MAX_FILE_BYTES} at most."
        )
    return Writer(SCHEMA).root("Graph", root, IDENTIFIER)
