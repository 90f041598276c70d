"""What the matchers share: their result, and the test that a group of nodes can be replaced as a whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeAlias

from mslite_train.compiler.ir import Graph, Value, ancestors

Lookup: TypeAlias = Callable[[Value], Value]  # Returns what a value of the old graph has become in the new one.


class Match(NamedTuple):
    result: Value  # The last node of the group.
    build: Callable[[Lookup], Value]  # Returns its replacement.


class Readers:
    """`readers[x]` lists the nodes that have `x` as an input."""

    def __init__(self, graph: Graph, order: Iterable[Value]) -> None:
        self._outputs = set(graph.outputs.values())
        self._readers: defaultdict[Value, list[Value]] = defaultdict(list)
        for y in order:
            for x in y.inputs:
                self._readers[x].append(y)

    def __getitem__(self, x: Value) -> list[Value]:
        return self._readers[x]

    def has_one(self, x: Value) -> bool:
        return len(self[x]) == 1 and x not in self._outputs

    def is_self_contained(self, result: Value, operands: Collection[Value]) -> bool:
        """Whether the values between `operands` and `result` are needed for nothing but `result`."""
        group = {y for y in ancestors([result], operands) if y.depends_on_inputs and y not in operands}
        return all(y not in self._outputs and group.issuperset(self[y]) for y in group - {result})
