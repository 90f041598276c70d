"""Computes a training graph's own loss in NumPy, for `evaluate`, since in eval mode the library runs no loss node.

The loss nodes are translated ("lifted") to the compiler's operators, which have NumPy definitions.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from mslite_train.compiler import ir, ops
from mslite_train.compiler.frontends.ms.lifting import Lifter
from mslite_train.compiler.passes.batch import BatchLayout, SampleMixingError, batch_layout_of
from mslite_train.errors import ModelError, UnsupportedError, python_only
from mslite_train.formats.msfile import Graph, Node
from mslite_train.formats.msfile.edits import without_values
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.old_composites import composites_of
from mslite_train.formats.msfile.roles import Roles
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import Interface

_SPARSE_CROSS_ENTROPY = "SparseSoftmaxCrossEntropyWithLogits"
_DENSE_CROSS_ENTROPY = "SoftmaxCrossEntropyWithLogits"
_BINARY_CROSS_ENTROPY = "SigmoidCrossEntropyWithLogits"
_LOSS_NAMES = {
    _SPARSE_CROSS_ENTROPY: "cross-entropy, class indices",
    _DENSE_CROSS_ENTROPY: "cross-entropy, one-hot labels",
    _BINARY_CROSS_ENTROPY: "binary cross-entropy",
    "SmoothL1Loss": "smooth L1",
    "SquaredDifference": "squared error",
    "Square": "squared error",
    "Abs": "absolute error",
}
# For each classification loss, a function that says which predictions are correct.
_IS_CORRECT: dict[str, Callable[[Array, Array], Any]] = {
    _SPARSE_CROSS_ENTROPY: lambda logits, labels: logits.argmax(-1) == labels.reshape(-1),
    _DENSE_CROSS_ENTROPY: lambda logits, labels: logits.argmax(-1) == labels.argmax(-1),
    _BINARY_CROSS_ENTROPY: lambda logits, labels: (logits > 0) == (labels > 0.5),
}
# These may follow a sum over the batch, if the loss is to remain a sum of one term for each sample.
_LINEAR_OPS = {
    ops.add, ops.subtract, ops.negative, ops.reshape, ops.transpose, ops.cast, ops.reduce_sum, ops.reduce_mean,
}  # fmt: skip
# So may these, if the sum is at one of those positions and the other input does not depend on the samples.
_SCALING_OPS = {ops.multiply: (0, 1), ops.divide: (0,)}
# Smaller arrays are widened to float64 for precision.
_MAX_SIZE_TO_WIDEN = 2**22


def _cannot_evaluate(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"This model's loss is not one that can be evaluated here: {reason}."
        + python_only(" Pass loss=, a function of (labels, outputs) that returns the loss of each sample.")
    )


def _refuse_node(node: Node, inputs: object) -> NoReturn:
    raise _cannot_evaluate(f"it has the {node}")


class LossNodes:
    """The `nodes` between a model's predictions and its loss. Raises UnsupportedError if NumPy cannot compute one.

    The `arrays` that its methods take are one batch of the model's inputs, followed by its outputs.
    """

    def __init__(self, graph: Graph, manifest: Manifest, roles: Roles, interface: Interface) -> None:
        self._manifest = manifest
        indices = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
        self._argument_indices = [*graph.inputs, *(indices.get(info.name, -1) for info in interface.outputs)]
        term_names = [name for term in manifest.terms for name in (term.value, term.losses, term.counts)]
        self._term_indices = {name: indices[name] for name in term_names if name}
        forward = {node.outputs for node in roles.forward}
        ancestors = graph.ancestors(list(self._term_indices.values()) or [roles.loss])
        self.nodes = [node for node in ancestors if node.outputs not in forward]
        tensors_read = {index for node in self.nodes for index in node.inputs}
        # The graph's constants are views of the session's memory, which may go.
        self._graph = without_values(graph, {name for name, index in indices.items() if index not in tensors_read})
        # The operands of each cross-entropy, by its result.
        self._cross_entropies = {
            indices.get(entry.results[0]): [indices.get(name, -1) for name in entry.operands if name]
            for entry in composites_of(graph, manifest)
            if entry.kind == "cross_entropy" and entry.results and entry.results[0]
        }
        self._lift(interface)

    def _lift(self, interface: Interface) -> None:
        graph = self._graph
        if interface.sizes and interface.sized:
            graph = interface.sizes.with_constants(graph, interface.sized)
        infos = (*interface.inputs, *interface.outputs)
        self._arguments = [ir.Value(info.shape, info.dtype, ir.Role.INPUT, info.name) for info in infos]
        by_index = dict(zip(self._argument_indices, self._arguments, strict=True))
        lifter = Lifter(graph, self._manifest, by_index, _refuse_node)
        try:
            self._lift_nodes(lifter)
        except ModelError as error:
            raise _cannot_evaluate(str(error)) from None
        self._interface = interface
        self._lifted_values = lifter.values
        self._results = [lifter.values[index] for index in self._term_indices.values()]
        self._evaluate: Callable[[Mapping[ir.Value, Array]], list[Array]] | None = None

    def _lift_nodes(self, lifter: Lifter) -> None:
        """Lift each cross-entropy as one operator. Its decomposition would copy a large vocabulary's logits."""
        start = 0
        for end, node in enumerate(self.nodes, 1):
            result = node.outputs[0]
            operands = self._cross_entropies.get(result, ())
            if len(operands) == 2:
                lifter.lift(self.nodes[start:end])
                start = end
                if all(index in lifter.values for index in operands):
                    logits, labels = (lifter.values[index] for index in operands)
                    losses = ops.cross_entropy(logits, ops.view(labels, -1))
                    lifter.values[result] = ops.reshape(losses, shape=lifter.values[result].shape)
        lifter.lift(self.nodes[start:])

    def _compute_results(self, arrays: Sequence[Array]) -> list[Array]:
        widened = (
            array.astype(np.float64) if array.dtype.kind == "f" and array.size < _MAX_SIZE_TO_WIDEN else array
            for array in arrays
        )
        if not self._evaluate:
            self._evaluate = ir.evaluator(self._results, set(self._arguments))
        return self._evaluate(dict(zip(self._arguments, widened, strict=True)))

    def compute_terms(self, arrays: Sequence[Array], interface: Interface) -> dict[str, Array]:
        """Return the tensors that the manifest's terms name, such as each sample's loss, by name."""
        if interface.sized != self._interface.sized:
            self._lift(interface)
        return dict(zip(self._term_indices, self._compute_results(arrays), strict=True))


class LossFunction(LossNodes):
    """The loss of a file whose manifest has no terms, so that it is known only by its operators."""

    def __init__(self, graph: Graph, manifest: Manifest, roles: Roles, interface: Interface) -> None:
        super().__init__(graph, manifest, roles, interface)
        classification_losses = [node for node in self.nodes if node.op in _IS_CORRECT]
        self._classification_loss = classification_losses[0] if len(classification_losses) == 1 else None
        logits_and_labels = self._classification_loss.inputs if self._classification_loss else ()
        self._results = [self._lifted_values[index] for index in (roles.loss, *logits_and_labels)]

    @property
    def name(self) -> str:
        operators = {node.op for node in self.nodes}
        return next((name for op, name in _LOSS_NAMES.items() if op in operators), "custom")

    @property
    def has_accuracy(self) -> bool:
        return self._classification_loss is not None

    @functools.cached_property
    def batch_axes(self) -> list[int | None]:
        """The batch axis of each input, and then of each output."""
        return [*(slot.batch_axis for slot in self._interface.input_specs), *self._interface.output_batch_axes]

    def compute_metrics(self, arrays: Sequence[Array]) -> dict[str, float]:
        """Return the batch's "loss", and a classifier's "accuracy"."""
        loss, *logits_and_labels = self._compute_results(arrays)
        metrics = {"loss": float(loss.mean())}
        if self._classification_loss:
            metrics["accuracy"] = float(_IS_CORRECT[self._classification_loss.op](*logits_and_labels).mean())
        return metrics

    def check_is_a_sum_over_samples(self) -> None:
        """Raise unless the loss is a sum of one term for each sample, so that a padded batch can be evaluated."""
        batch_size = self._interface.batch_size
        batched = [
            (value, axis) for value, axis in zip(self._arguments, self.batch_axes, strict=True) if axis is not None
        ]
        if any(not value.shape or value.shape[axis] % batch_size for value, axis in batched):
            raise _cannot_evaluate("its outputs are not one for each row")
        if batch_size <= 1:
            return
        # A value that depends on the samples either still holds them apart in some layout, or has summed over them.
        layouts = {value: BatchLayout(axis, value.shape[axis] // batch_size) for value, axis in batched}
        sums: set[ir.Value] = set()
        for value in ir.ancestors(self._results[:1]):
            dependent = [position for position, x in enumerate(value.inputs) if x in layouts or x in sums]
            if sums.intersection(value.inputs):
                is_scaled = len(dependent) == 1 and value.op in _SCALING_OPS and dependent[0] in _SCALING_OPS[value.op]
                is_linear = value.op in _LINEAR_OPS and all(value.inputs[position] in sums for position in dependent)
                if not (is_scaled or is_linear):
                    raise _cannot_evaluate(f"the {value} makes one sample's share depend on the others")
                sums.add(value)
            elif dependent:
                try:
                    layouts[value] = batch_layout_of(value, layouts, batch_size)
                except SampleMixingError:
                    if value.op not in _LINEAR_OPS:
                        raise _cannot_evaluate(f"the {value} works across the batch") from None
                    sums.add(value)
