"""Puts other nodes in the place of some of a file's own, also inside branches and loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.msfile.structure import Graph, Node, Subgraph, Tensor

_MARK = "/workaround/"


def is_patched(node: Node) -> bool:
    return _MARK in node.name


class Patch:
    """The nodes that stand for `node`. Their names begin with its name, by which the runtime tells loss and gradients.

    New tensors are added to `tensors`, which the patches of one graph share.
    """

    def __init__(self, node: Node, tensors: list[Tensor]) -> None:
        self.node, self.nodes, self._tensors = node, list[Node](), tensors

    def _added(self, tensor: Tensor) -> int:
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def literal(self, array: NDArray[Any]) -> int:
        return self._added(Tensor(f"Default/data{_MARK}data-{len(self._tensors)}").holding(array))

    def number(self, number: float) -> int:
        return self.literal(np.array(number, np.float32))

    def integers(self, numbers: Sequence[Any]) -> int:
        return self.literal(np.array(numbers, np.int32))

    def tensor(self, like: int, **changes: Any) -> int:
        """A computed one."""
        other, name = self._tensors[like], f"{self.node.name}{_MARK}{len(self._tensors)}"
        return self._added(replace(Tensor(name, other.shape, other.type, format=other.format), **changes))

    def add(self, op: str, inputs: Sequence[int], output: int, **attrs: Any) -> int:
        self.keep(Node("", op, tuple(inputs), (output,), attrs))
        return output

    def keep(self, node: Node, **changes: Any) -> None:
        name = f"{self.node.name}{_MARK}{node.op}-{len(self.nodes)}"
        self.nodes.append(replace(node, name=name, **changes))


def patched(graph: Graph, tensors: Sequence[Tensor], patches: Mapping[int, Sequence[Node]]) -> Graph:
    """`patches` has the new nodes by the position of the old one. Returns `graph` itself if there are none."""
    if not patches:
        return graph
    nodes, places = list[Node](), []
    for position, node in enumerate(graph.nodes):
        new = patches.get(position, [node])
        places.append(range(len(nodes), len(nodes) + len(new)))
        nodes += new
    if len(graph.subgraphs) <= 1:
        return graph.edited(tensors, nodes)

    def moved(subgraph: Subgraph) -> Subgraph:
        own = tuple(place for position in subgraph.nodes for place in places[position])
        used = {index for place in own for index in nodes[place].inputs + nodes[place].outputs}
        added = sorted(index for index in used if index >= len(graph.tensors))
        return replace(subgraph, nodes=own, tensors=(*subgraph.tensors, *added))

    return replace(graph, tensors=tuple(tensors), nodes=tuple(nodes), subgraphs=tuple(map(moved, graph.subgraphs)))
