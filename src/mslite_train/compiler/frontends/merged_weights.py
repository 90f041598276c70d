"""Finds the weights that a converter stored once because they were equal, so that each layer gets its own again.

That happens to untrained weights that are filled with one value, such as biases of zeros. If they stayed merged,
training would tie them together.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mslite_train.compiler.ir import Array


class NodeInputs(NamedTuple):
    """What one node reads, as whatever keys its format has for tensors."""

    inputs: Sequence[Hashable]
    layer_inputs: Sequence[Hashable]  # The same, but for a node that adds a bias they are those of the node before it.


class WeightCopy(NamedTuple):
    """One input of one node that has to read a copy of its weight. Several inputs may read the same copy."""

    node_index: int
    position: int
    number: int  # Copies count from 0, over all weights.


def find_needed_copies(nodes: Sequence[NodeInputs], weights: Mapping[Any, Array]) -> Iterator[WeightCopy]:
    """Yield a copy for each reader of a uniform weight but the first, which keeps the original.

    Nodes that also share a weight that is not uniform are one layer that is used twice, and count as one reader.
    """
    uniform = {key for key, array in weights.items() if array.min() == array.max()}
    # For each weight, the number of the copy that each reader has. None stands for the original.
    assigned: dict[Hashable, dict[object, int | None]] = {key: {} for key in uniform}
    copy_count = 0
    for node_index, node in enumerate(nodes):
        distinctive_weights = frozenset(key for key in node.layer_inputs if key in weights and key not in uniform)
        layer = distinctive_weights or node_index
        for position, key in enumerate(node.inputs):
            if key not in uniform:
                continue
            reader = (layer, position)
            if not assigned[key]:
                assigned[key][reader] = None
            elif reader not in assigned[key]:
                assigned[key][reader] = copy_count
                copy_count += 1
            number = assigned[key][reader]
            if number is not None:
                yield WeightCopy(node_index, position, number)
