"""What each term of a loss divides a batch's sum by, such as the number of labels that are not ignored."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np

from mslite_train.errors import ModelError
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.edits import with_values
from mslite_train.formats.msfile.enums import ReduceMode
from mslite_train.formats.msfile.manifest import Term
from mslite_train.formats.msfile.sizes import Sized
from mslite_train.runtime.arrays import Array

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer

Counter: TypeAlias = Callable[[Sequence[Array], Sized | None], float]

_COMPARES_LABELS = {"NotEqual", "Cast", "Reshape"}


class LossCounts:
    """They are computed in NumPy, so that they are known before the step. A file without terms has one count, 1.

    `vary` says whether batches can differ in them. `unknown` lists the outputs whose count only a step could tell.
    """

    def __init__(self, trainer: Trainer) -> None:
        terms = trainer.file.manifest.terms
        self.can_vary = bool(terms and trainer.file.sizes) or any(term.counts for term in terms)
        self.unknown_outputs: list[str] = []
        # The labels' position, what stands for a masked label, and the tensor that is 0 at the masked steps.
        self._masked: list[tuple[int, np.generic, _Lifted]] = []
        self._counters = [self._counter(trainer, term) for term in terms] or [_one]

    def for_batch(self, batch: Sequence[Array], sized: Sized | None) -> list[float]:
        """`batch` starts with the graph's inputs."""
        return [counter(batch, sized) for counter in self._counters]

    def with_masked_labels_ignored(self, batch: Sequence[Array], sized: Sized | None) -> list[Array]:
        """For metrics, which in Keras leave out the steps that its masks do. Such a model has its rows first.

        A masked class number becomes the ignored one, and a masked real number NaN.
        """
        arrays = list(batch)
        for position, blank, steps in self._masked:
            labels, kept = batch[position], steps.each(batch, sized).reshape(-1, 1) > 0
            if labels.size % len(kept) == 0:  # A function's labels need not have an axis of steps.
                arrays[position] = np.where(kept, labels.reshape(len(kept), -1), blank).reshape(labels.shape)
        return arrays

    def _counter(self, trainer: Trainer, term: Term) -> Counter:
        graph = trainer.file.graph
        places = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
        if not term.counts:
            return _size_of(term.weights, graph.tensors[places[term.weights]].size) if term.weights else _one
        nodes = graph.ancestors([places[term.counts]])
        read = {index for node in nodes for index in node.inputs}
        inputs = [position for position, index in enumerate(graph.inputs) if index in read]
        labels = [graph.inputs.index(places[name]) for name in term.labels]
        if term.ignored is not None and inputs == labels and {node.op for node in nodes} <= _COMPARES_LABELS:
            return lambda batch, sized: int(np.count_nonzero(batch[labels[0]] != term.ignored))
        if read.isdisjoint(trainer.file.roles.trainable) and all(node.op != "Dropout" for node in nodes):
            try:
                lifted = _Lifted(trainer, nodes, places[term.counts])
            except ModelError:
                pass
            else:
                if len(labels) == 1 and not read.isdisjoint(trainer.file.roles.features):
                    self._add_mask(trainer, term, labels[0], nodes, lifted)
                return lifted
        self.unknown_outputs.append(term.outputs[0])
        return _one

    def _add_mask(self, trainer: Trainer, term: Term, position: int, nodes: Sequence[Node], counts: _Lifted) -> None:
        if term.ignored is not None:
            self._masked.append((position, np.int32(term.ignored), counts))
        elif trainer.file.interface.inputs[position].dtype.kind == "f":
            last = next((node for node in reversed(nodes) if node.op != "Reshape"), nodes[-1])
            if last.op == "ReduceFusion" and last.attrs["mode"] == ReduceMode.MEAN:
                # A function's counts are each sample's mean over the steps.
                counts = _Lifted(trainer, trainer.file.graph.ancestors(last.inputs[:1]), last.inputs[0])
            self._masked.append((position, np.float32("nan"), counts))


def _one(batch: Sequence[Array], sized: Sized | None) -> float:
    return 1


def _size_of(name: str, largest: int) -> Counter:
    return lambda batch, sized: math.prod(sized.shapes[name]) if sized and name in sized.shapes else largest


def _no_rule(node: Node, inputs: object) -> NoReturn:
    raise ModelError(f"it has the {node}")


class _Lifted:
    """The sum of the tensor `result`, by the NumPy definitions of the nodes that compute it."""

    def __init__(self, trainer: Trainer, nodes: Sequence[Node], result: int) -> None:
        read = {trainer.file.graph.tensors[index].name for node in nodes for index in node.inputs}
        read.add(trainer.file.graph.tensors[result].name)
        values = {name: array.copy() for name, array in trainer.constant_values().items() if name in read}
        self._graph: Graph = with_values(trainer.file.graph, values)
        self._manifest, self._sizes, self._inputs = (
            trainer.file.manifest,
            trainer.file.sizes,
            trainer.file.interface.inputs,
        )
        self._nodes, self._result = nodes, result
        self._lift(None)

    def _lift(self, sized: Sized | None) -> None:
        from mslite_train.compiler import ir
        from mslite_train.compiler.frontends.ms.lifting import Lifter

        graph = self._sizes.with_constants(self._graph, sized) if self._sizes and sized else self._graph
        sources = [
            ir.Value(sized.shapes[info.name] if sized else info.shape, info.dtype, ir.Role.INPUT, info.name)
            for info in self._inputs
        ]
        lifter = Lifter(graph, self._manifest, dict(zip(graph.inputs, sources, strict=True)), _no_rule)
        lifter.lift(self._nodes)
        wanted = lifter.values[self._result] if self._nodes else ir.literal(graph.tensors[self._result].array())
        self._evaluate: Callable[[Sequence[Array]], Array]
        self._evaluate = lambda batch: ir.evaluate([wanted], dict(zip(sources, batch, strict=False)))[0]
        self._sized = sized

    def each(self, batch: Sequence[Array], sized: Sized | None) -> Array:
        if sized is not self._sized:
            self._lift(sized)
        return self._evaluate(batch)

    def __call__(self, batch: Sequence[Array], sized: Sized | None) -> float:
        return float(self.each(batch, sized).sum(dtype=np.float64))
