"""Replaces single nodes of a .ms graph by several, also inside branches and loops.

This is how a workaround for a faulty kernel gets into a finished file. A `Patch` collects the nodes that replace one
node, and `apply_patches` puts the patches into the graph.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.msfile.structure import Graph, Node, Subgraph, Tensor

_NAME_MARK = "/workaround/"  # Every node and tensor of a patch has this in its name.


def is_patched(node: Node) -> bool:
    """Whether the node belongs to a patch."""
    return _NAME_MARK in node.name


class Patch:
    """Collects in `nodes` what is to replace `node`.

    Their names begin with that node's name, because the runtime recognizes loss and gradient nodes by name. New tensors
    are appended to `tensors`, which all patches of a graph share, and the methods return their indices.
    """

    def __init__(self, node: Node, tensors: list[Tensor]) -> None:
        self.node = node
        self.nodes: list[Node] = []
        self._tensors = tensors

    def _append_tensor(self, tensor: Tensor) -> int:
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def literal(self, array: NDArray[Any]) -> int:
        """Add a constant."""
        return self._append_tensor(Tensor(f"Default/data{_NAME_MARK}data-{len(self._tensors)}").with_value(array))

    def number(self, number: float) -> int:
        """Add a float32 scalar constant."""
        return self.literal(np.array(number, np.float32))

    def integers(self, numbers: Sequence[Any]) -> int:
        """Add an int32 constant."""
        return self.literal(np.array(numbers, np.int32))

    def tensor(self, like: int, **changes: Any) -> int:
        """Add a tensor for a node to compute. It has the shape, type and format of `like`, except for `changes`."""
        template = self._tensors[like]
        name = f"{self.node.name}{_NAME_MARK}{len(self._tensors)}"
        tensor = Tensor(name, template.shape, template.type, format=template.format)
        return self._append_tensor(replace(tensor, **changes))

    def add(self, op: str, inputs: Sequence[int], output: int, **attrs: Any) -> int:
        """Add a new node, and return its output."""
        self.add_copy(Node("", op, tuple(inputs), (output,), attrs))
        return output

    def add_copy(self, node: Node, **changes: Any) -> None:
        """Add a copy of an existing node, with `changes` to its fields."""
        name = f"{self.node.name}{_NAME_MARK}{node.op}-{len(self.nodes)}"
        self.nodes.append(replace(node, name=name, **changes))


def apply_patches(graph: Graph, tensors: Sequence[Tensor], patches: Mapping[int, Sequence[Node]]) -> Graph:
    """Return the graph with its patches applied, or `graph` itself if there are none.

    `patches` has the new nodes by the position of the node that they replace. `tensors` is the patches' shared list.
    """
    if not patches:
        return graph
    nodes: list[Node] = []
    new_positions = []  # For each old node, the positions of the nodes that it has become.
    for position, node in enumerate(graph.nodes):
        replacements = patches.get(position, [node])
        new_positions.append(range(len(nodes), len(nodes) + len(replacements)))
        nodes += replacements
    if len(graph.subgraphs) <= 1:
        return graph.edited(tensors, nodes)

    def update_subgraph(subgraph: Subgraph) -> Subgraph:
        positions = tuple(position for old_position in subgraph.nodes for position in new_positions[old_position])
        used_tensors = {index for position in positions for index in nodes[position].inputs + nodes[position].outputs}
        new_tensors = sorted(index for index in used_tensors if index >= len(graph.tensors))
        return replace(subgraph, nodes=positions, tensors=(*subgraph.tensors, *new_tensors))

    subgraphs = tuple(update_subgraph(subgraph) for subgraph in graph.subgraphs)
    return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes), subgraphs=subgraphs)
