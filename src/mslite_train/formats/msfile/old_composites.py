"""Derives the table of composites for a .ms file that has none, by finding the decompositions among its nodes.

Earlier releases wrote no table. Nor has a file from MindSpore a manifest in which to list the workarounds that it gets
as it is opened. `composites.py` describes the kinds. A recurrent layer is not looked for, and runs as its nodes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from mslite_train.formats.msfile.composites import Composite
from mslite_train.formats.msfile.enums import FLOAT32, Activation
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.repairs import is_repair
from mslite_train.formats.msfile.structure import Graph, Node

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_LITERAL_PREFIX = "Default/data"  # Any other constant is a weight, which may be set later.
_DENSE_SCALES_SUFFIX = "/dense_scales"


def composites_of(graph: Graph, manifest: Manifest) -> Sequence[Composite]:
    """Return the entries of the manifest's table, or else those that can be found in `graph`."""
    if manifest.composites is not None:
        return manifest.composites.entries
    return list(_Finder(graph, manifest.scales).entries())


class _NoMatch(Exception):
    """The nodes are not the decomposition that is being tried."""


def _expect(condition: object) -> None:
    if not condition:
        raise _NoMatch


class _Finder:
    """Each method that returns a `Composite` takes the last node of a possible decomposition, or raises _NoMatch."""

    def __init__(self, graph: Graph, scales: Mapping[str, str]) -> None:
        self._graph = graph
        self._scales = scales
        self._producers = graph.producers()
        self._loss_gradients: dict[tuple[int, int], tuple[int, int]] = {}  # Incoming and outgoing, by the operands.

    def entries(self) -> Iterator[Composite]:
        finders: dict[str, list[Callable[[Node], Composite | None]]] = {
            "Neg": [self._cross_entropy],
            "DivFusion": [self._tanh],
            "MulFusion": [self._int8_weight, self._max_pool, self._note_loss_gradient],
        }
        for node in reversed(self._graph.nodes):  # In this order, a gradient is found before its loss.
            for find in finders.get(node.op, ()):
                try:
                    if entry := find(node):
                        yield entry
                except _NoMatch:
                    pass

    def _names(self, *indices: int) -> tuple[str, ...]:
        return tuple(self._graph.tensors[index].name for index in indices)

    def _behind_copies(self, index: int) -> int:
        while (node := self._producers.get(index)) and node.inputs and (node.op in _RESHAPES or is_repair(node)):
            index = node.inputs[0]
        return index

    def _node(self, index: int, op: str, input_count: int) -> Node:
        """Return the node of that operator from which the tensor has its numbers."""
        node = self._producers.get(self._behind_copies(index))
        if not node or node.op != op or len(node.inputs) != input_count:
            raise _NoMatch
        _expect(op == "Activation" or not node.attrs.get("activation_type"))
        return node

    def _with_literal(self, index: int, op: str, number: float) -> int:
        """Return `x`, if the tensor is `op(x, number)`."""
        x, second = self._node(index, op, 2).inputs
        literal = self._graph.tensors[second]
        _expect(literal.name.startswith(_LITERAL_PREFIX) and literal.is_constant and not literal.is_packed)
        _expect(literal.type == FLOAT32 and literal.size == 1 and literal.array().item() == number)
        return x

    def _tanh(self, last: Node) -> Composite:
        """Match `(t + t) / (t² + 1)` with `t = tanh(x * 0.5)`."""
        numerator, denominator = self._node(last.outputs[0], "DivFusion", 2).inputs
        square = self._node(self._with_literal(denominator, "AddFusion", 1), "Square", 1)
        (t,) = square.inputs
        _expect(self._node(numerator, "AddFusion", 2).inputs == (t, t))
        tanh = self._node(t, "Activation", 1)
        _expect(tanh.attrs["activation_type"] == Activation.TANH)
        x = self._with_literal(tanh.inputs[0], "MulFusion", 0.5)
        return Composite("tanh", self._names(x), self._names(*last.outputs))

    def _max_pool(self, last: Node) -> Composite:
        """Match `pool(x * 0.5) * 2`."""
        pool = self._node(self._with_literal(last.outputs[0], "MulFusion", 2), "MaxPoolFusion", 1)
        x = self._with_literal(pool.inputs[0], "MulFusion", 0.5)
        return Composite("max_pool", self._names(x), self._names(*last.outputs))

    def _int8_weight(self, last: Node) -> Composite:
        """Match `cast(values) * scales`, for a pair that the manifest names."""
        floats, scales = self._node(last.outputs[0], "MulFusion", 2).inputs
        (values,) = self._node(floats, "QuantDTypeCast", 1).inputs
        values_name, scales_name = self._names(values, scales)
        _expect(self._scales.get(values_name) == scales_name)
        options = {"is_dense": _DENSE_SCALES_SUFFIX in scales_name}
        return Composite("int8_weight", (values_name, scales_name), self._names(*last.outputs), options=options)

    def _note_loss_gradient(self, last: Node) -> None:
        """Match `gradient_of_mean(logits, labels) * (dy * samples)`, for `_cross_entropy` to take up."""
        of_mean, factors = self._node(last.outputs[0], "MulFusion", 2).inputs
        node = self._node(of_mean, "SparseSoftmaxCrossEntropyWithLogits", 2)
        logits, labels = node.inputs
        shape = self._graph.tensors[logits].shape
        _expect(node.attrs["is_grad"] and len(shape) == 2 and self._graph.tensors[factors].shape == (shape[0], 1))
        dy = self._with_literal(factors, "MulFusion", shape[0])
        self._loss_gradients[self._behind_copies(logits), self._behind_copies(labels)] = dy, last.outputs[0]

    def _cross_entropy(self, last: Node) -> Composite:
        """Match `-flatten(log_softmax(logits))[labels + row_starts]`."""
        tensors = self._graph.tensors
        flat, indices, _ = self._node(self._node(last.outputs[0], "Neg", 1).inputs[0], "Gather", 3).inputs
        log_softmax = self._node(flat, "LogSoftmax", 1)
        (logits,) = log_softmax.inputs
        shape = tensors[logits].shape
        _expect(len(tensors[flat].shape) == 1 and len(shape) == 2 and min(shape) > 0)
        _expect(log_softmax.attrs["axis"] in (1, -1))
        labels, starts = self._node(indices, "AddFusion", 2).inputs
        row_starts = tensors[starts]
        _expect(row_starts.is_constant and row_starts.type != FLOAT32 and not row_starts.is_packed)
        _expect(np.array_equal(row_starts.array(), np.arange(shape[0]) * shape[1]))
        forward = self._names(logits, labels), self._names(*last.outputs)
        gradients = self._loss_gradients.get((self._behind_copies(logits), self._behind_copies(labels)), ())
        return Composite("cross_entropy", *forward, self._names(*gradients[:1]), self._names(*gradients[1:]))
