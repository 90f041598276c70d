"""Which constants of a graph are parameters, and which of those to train."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from mslite_train.arguments import listing
from mslite_train.errors import InputError
from mslite_train.msfile import Graph, Node
from mslite_train.msfile.edits import with_unique_names
from mslite_train.msfile.enums import FLOAT32
from mslite_train.msfile.roles import LAYERS, LITERAL, STATISTICS

# A graph of this name has its literals marked and its merged parameters apart.
IMPORTED = "mslite-train"
# The format has no field for these, so they end a part of a node's name: no gradient passes, or none reaches that row.
DETACHED, PADDING_ROW = "/Detach", "/PaddingRow-"


def _is_weight(graph: Graph, node: Node, index: int) -> bool:
    tensor = graph.tensors[index]
    if not tensor.constant or tensor.type != FLOAT32 or LITERAL.search(tensor.name):
        return False
    return node.op in LAYERS or tensor.size > 1 or graph.name == IMPORTED


def find_parameters(graph: Graph) -> dict[str, int]:
    return {
        graph.tensors[index].name: index
        for node in graph.nodes
        for position, index in enumerate(node.inputs)
        if _is_weight(graph, node, index) and position not in STATISTICS.get(node.op, ())
    }


def with_merged_apart(graph: Graph) -> Graph:
    """Gives each layer its own copy of a weight that is filled with one value, as a fresh bias or norm is.

    Converters store equal constants once. Layers that also share a weight of other values are one layer, used twice.
    """
    tensors, nodes, producers = list(graph.tensors), [], graph.producers()
    weights = {index for node in graph.nodes for index in node.inputs if _is_weight(graph, node, index)}
    uniform = {index for index in weights if (array := tensors[index].array()).min() == array.max()}
    copies: dict[int, dict[object, int]] = {index: {} for index in uniform}
    for node in graph.nodes:
        layer = producers.get(node.inputs[0], node) if node.op in ("BiasAdd", "AddFusion") else node
        owner = frozenset(weights.intersection(layer.inputs) - uniform) or node.outputs
        inputs = list(node.inputs)
        for position, index in enumerate(inputs):
            if index not in uniform:
                continue
            if copies[index] and (owner, position) not in copies[index]:
                tensors.append(tensors[index])
                inputs[position] = len(tensors) - 1
            inputs[position] = copies[index].setdefault((owner, position), inputs[position])
        nodes.append(replace(node, inputs=tuple(inputs)))
    return with_unique_names(graph.edited(tensors, nodes))


def select(parameters: Mapping[str, int], patterns: Iterable[str]) -> set[int]:
    chosen = set()
    for pattern in patterns:
        found = {index for name, index in parameters.items() if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            raise InputError(
                f"The pattern {pattern!r} in trainable matches no parameter. The names are {listing(parameters, 1000)}."
            )
        chosen |= found
    return chosen


def patterns_for(wanted: Iterable[str], avoided: Iterable[str]) -> list[str]:
    """Short patterns that match all of `wanted` and none of `avoided`."""
    others = list(avoided)

    def shortest(name: str) -> str:
        prefixes = (name[: found.end()] for found in re.finditer(r"[./]", name.partition("[")[0]))
        return next((f"{start}*" for start in prefixes if not any(other.startswith(start) for other in others)), name)

    return list(dict.fromkeys(map(shortest, wanted)))
