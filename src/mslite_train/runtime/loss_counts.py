"""What each term of a loss divides a batch's sum by, such as the number of labels that are not ignored.

Virtual batches and the mean loss of an epoch weigh each step by these counts. They are computed in NumPy, so that they
are known before the step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

import numpy as np

from mslite_train.errors import ModelError
from mslite_train.formats.msfile import Node
from mslite_train.formats.msfile.edits import with_values
from mslite_train.formats.msfile.enums import ReduceMode
from mslite_train.formats.msfile.manifest import Term
from mslite_train.formats.msfile.sizes import SizeChoice
from mslite_train.runtime.arrays import Array

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer

# A function of a batch, which starts with the graph's inputs, and of the sizes of its dynamic dimensions.
Counter: TypeAlias = Callable[[Sequence[Array], SizeChoice | None], float]

_LABEL_COMPARISON_OPS = {"NotEqual", "Cast", "Reshape"}


class _LabelMask(NamedTuple):
    """A Keras mask over the time steps of the labels at `position`. `tensor` is 0 at the masked ones."""

    position: int
    ignored_value: np.generic
    tensor: _NumpyTensor


class LossCounts:
    """Computes the count of each term of a model's loss. A file without terms has one count, which is 1.

    `can_vary` says whether batches can differ in their counts. `unknown_outputs` lists the outputs whose count only a
    step could tell, because it depends on trainable weights or on dropout. They count as 1.
    """

    def __init__(self, trainer: Trainer) -> None:
        terms = trainer.file.manifest.terms
        self.can_vary = bool(terms and trainer.file.sizes) or any(term.counts for term in terms)
        self.unknown_outputs: list[str] = []
        self._masks: list[_LabelMask] = []
        self._counters = [self._make_counter(trainer, term) for term in terms] or [_count_one]
        # Counts that cannot vary do not read the batch, and are computed once for the sake of small steps.
        self._fixed_counts = None if self.can_vary else [counter((), None) for counter in self._counters]

    def for_batch(self, batch: Sequence[Array], sized: SizeChoice | None) -> list[float]:
        if self._fixed_counts:
            return self._fixed_counts.copy()
        return [counter(batch, sized) for counter in self._counters]

    def with_masked_labels_ignored(self, batch: Sequence[Array], sized: SizeChoice | None) -> list[Array]:
        """Return the batch for metrics, which as in Keras leave out the time steps that the model masks.

        A masked class index becomes the ignored label, and a masked float NaN. Such a model has its batch axis first.
        """
        arrays = list(batch)
        for mask in self._masks:
            labels = batch[mask.position]
            is_kept = mask.tensor.evaluate(batch, sized).reshape(-1, 1) > 0
            if labels.size % len(is_kept) == 0:  # The labels of a custom loss need not have a time axis.
                by_time_step = labels.reshape(len(is_kept), -1)
                arrays[mask.position] = np.where(is_kept, by_time_step, mask.ignored_value).reshape(labels.shape)
        return arrays

    def _make_counter(self, trainer: Trainer, term: Term) -> Counter:
        graph, roles = trainer.file.graph, trainer.file.roles
        indices = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
        if not term.counts:
            if not term.weights:
                return _count_one
            return _element_counter(term.weights, graph.tensors[indices[term.weights]].size)

        nodes = graph.ancestors([indices[term.counts]])
        tensors_read = {index for node in nodes for index in node.inputs}
        positions_read = [position for position, index in enumerate(graph.inputs) if index in tensors_read]
        label_positions = [graph.inputs.index(indices[name]) for name in term.labels]
        only_compares_labels = positions_read == label_positions and all(
            node.op in _LABEL_COMPARISON_OPS for node in nodes
        )
        if term.ignored is not None and only_compares_labels:
            return lambda batch, sized: int(np.count_nonzero(batch[label_positions[0]] != term.ignored))

        if tensors_read.isdisjoint(roles.trainable) and all(node.op != "Dropout" for node in nodes):
            try:
                counts = _NumpyTensor(trainer, nodes, indices[term.counts])
            except ModelError:
                pass
            else:
                if len(label_positions) == 1 and not tensors_read.isdisjoint(roles.features):
                    self._add_mask(trainer, term, label_positions[0], nodes, counts)
                return counts.total
        self.unknown_outputs.append(term.outputs[0])
        return _count_one

    def _add_mask(
        self, trainer: Trainer, term: Term, position: int, nodes: Sequence[Node], counts: _NumpyTensor
    ) -> None:
        if term.ignored is not None:
            self._masks.append(_LabelMask(position, np.int32(term.ignored), counts))
        elif trainer.file.interface.inputs[position].dtype.kind == "f":
            last = next((node for node in reversed(nodes) if node.op != "Reshape"), nodes[-1])
            if last.op == "ReduceFusion" and last.attrs["mode"] == ReduceMode.MEAN:
                # The counts of a custom loss are each sample's mean of the mask over its time steps.
                counts = _NumpyTensor(trainer, trainer.file.graph.ancestors(last.inputs[:1]), last.inputs[0])
            self._masks.append(_LabelMask(position, np.float32("nan"), counts))


def _count_one(batch: Sequence[Array], sized: SizeChoice | None) -> float:
    return 1


def _element_counter(name: str, size_in_file: int) -> Counter:
    """Return a counter of that tensor's elements."""
    return lambda batch, sized: math.prod(sized.shapes[name]) if sized and name in sized.shapes else size_in_file


def _refuse_node(node: Node, inputs: object) -> NoReturn:
    raise ModelError(f"it has the {node}")


class _NumpyTensor:
    """Computes the graph's tensor at `index` in NumPy, from `nodes`. Raises ModelError if one has no definition."""

    def __init__(self, trainer: Trainer, nodes: Sequence[Node], index: int) -> None:
        file = trainer.file
        names_read = {file.graph.tensors[source].name for node in nodes for source in node.inputs}
        names_read.add(file.graph.tensors[index].name)
        values = {name: array.copy() for name, array in trainer.constant_values().items() if name in names_read}
        self._graph = with_values(file.graph, values)
        self._manifest = file.manifest
        self._sizes = file.sizes
        self._input_infos = file.interface.inputs
        self._nodes = nodes
        self._index = index
        self._lift(None)

    def _lift(self, sized: SizeChoice | None) -> None:
        """Translate the nodes to the compiler's operators, which have NumPy definitions, for those sizes."""
        from mslite_train.compiler import ir
        from mslite_train.compiler.frontends.ms.lifting import Lifter

        graph = self._sizes.with_constants(self._graph, sized) if self._sizes and sized else self._graph
        inputs = [
            ir.Value(sized.shapes[info.name] if sized else info.shape, info.dtype, ir.Role.INPUT, info.name)
            for info in self._input_infos
        ]
        lifter = Lifter(graph, self._manifest, dict(zip(graph.inputs, inputs, strict=True)), _refuse_node)
        lifter.lift(self._nodes)
        result = lifter.values[self._index] if self._nodes else ir.literal(graph.tensors[self._index].array())
        self._evaluate: Callable[[Sequence[Array]], Array]
        self._evaluate = lambda batch: ir.evaluate([result], dict(zip(inputs, batch, strict=False)))[0]
        self._sized = sized

    def evaluate(self, batch: Sequence[Array], sized: SizeChoice | None) -> Array:
        if sized is not self._sized:
            self._lift(sized)
        return self._evaluate(batch)

    def total(self, batch: Sequence[Array], sized: SizeChoice | None) -> float:
        return float(self.evaluate(batch, sized).sum(dtype=np.float64))
