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
from mslite_train.runtime.interface import batch_first
from mslite_train.runtime.model_file import ModelFile

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer

# A function of a batch, which starts with the graph's inputs, of the sizes of its dynamic dimensions, and of how many
# of its first samples to count. None stands for all.
Counter: TypeAlias = Callable[[Sequence[Array], SizeChoice | None, int | None], float]

_LABEL_COMPARISON_OPS = {"NotEqual", "Cast", "Reshape"}


class _LabelMask(NamedTuple):
    """A Keras mask over the time steps of the labels at `position`. `tensor` is 0 at the masked ones."""

    position: int
    ignored_value: np.generic
    tensor: _NumpyTensor


class LossCounts:
    """Computes the count of each term of a model's loss.

    `can_vary` says whether batches of one size can differ in their counts. `unknown_outputs` lists the outputs whose
    count only a step could tell, because it depends on trainable weights or on dropout. For those, for a loss of the
    whole batch and for a file without terms, a full batch counts as 1, and a short one as its share of that.
    """

    def __init__(self, trainer: Trainer) -> None:
        file = trainer.file
        terms = file.manifest.terms
        reads_batch = any(term.counts for term in terms)
        self.can_vary = reads_batch or (bool(terms) and file.interface.has_lengths)
        self.unknown_outputs: list[str] = []
        self._masks: list[_LabelMask] = []
        self._counters = [self._make_counter(trainer, term) for term in terms] or [_share_counter(file)]
        # Counts that do not read the batch are computed once for the file's own sizes, for the sake of small steps.
        self._fixed_counts: list[float] | None = None
        if not reads_batch:
            self._fixed_counts = self.for_batch((), None)

    def for_batch(self, batch: Sequence[Array], sized: SizeChoice | None, first: int | None = None) -> list[float]:
        """Return each term's count for the batch, or for only that many of its `first` samples."""
        if self._fixed_counts and sized is None and first is None:
            return self._fixed_counts.copy()
        return [counter(batch, sized, first) for counter in self._counters]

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
                return _share_counter(trainer.file)
            return _element_counter(trainer.file, term.weights, graph.tensors[indices[term.weights]].size)

        nodes = graph.ancestors([indices[term.counts]])
        tensors_read = {index for node in nodes for index in node.inputs}
        positions_read = [position for position, index in enumerate(graph.inputs) if index in tensors_read]
        label_positions = [graph.inputs.index(indices[name]) for name in term.labels]
        only_compares_labels = positions_read == label_positions and all(
            node.op in _LABEL_COMPARISON_OPS for node in nodes
        )
        if term.ignored is not None and only_compares_labels:
            return _label_counter(trainer.file, term, label_positions[0])

        if tensors_read.isdisjoint(roles.trainable) and all(node.op != "Dropout" for node in nodes):
            try:
                counts = _NumpyTensor(trainer, nodes, indices[term.counts])
            except ModelError:
                pass
            else:
                if len(label_positions) == 1 and not tensors_read.isdisjoint(roles.features):
                    self._add_mask(trainer, term, label_positions[0], nodes, counts)
                return _tensor_counter(trainer.file, term, counts)
        self.unknown_outputs.append(term.outputs[0])
        return _share_counter(trainer.file)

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


def _share_counter(file: ModelFile) -> Counter:
    return lambda batch, sized, first: (first or file.batch_size_at(sized)) / file.interface.batch_size


def _element_counter(file: ModelFile, name: str, size_in_file: int) -> Counter:
    """Return a counter of that tensor's elements."""

    def count(batch: Sequence[Array], sized: SizeChoice | None, first: int | None) -> float:
        size = math.prod(sized.shapes[name]) if sized and name in sized.shapes else size_in_file
        return size if first is None else size * first / file.batch_size_at(sized)

    return count


def _label_counter(file: ModelFile, term: Term, position: int) -> Counter:
    """Return a counter of the labels at that position which are not the ignored one."""

    def count(batch: Sequence[Array], sized: SizeChoice | None, first: int | None) -> float:
        labels = batch[position]
        if first is not None:
            labels = _first_samples(labels, term, first, file.batch_size_at(sized))
        return int(np.count_nonzero(labels != term.ignored))

    return count


def _tensor_counter(file: ModelFile, term: Term, counts: _NumpyTensor) -> Counter:
    def count(batch: Sequence[Array], sized: SizeChoice | None, first: int | None) -> float:
        values = counts.evaluate(batch, sized)
        if first is not None:
            values = _first_samples(values, term, first, file.batch_size_at(sized))
        return float(values.sum(dtype=np.float64))

    return count


def _first_samples(array: Array, term: Term, count: int, batch_size: int) -> Array:
    rows = batch_first(array, term.batch_axis)
    return rows[: len(rows) * count // batch_size]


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
