"""Makes the C API's virtual batch, in which several steps accumulate gradients, equal one large batch.

The library sums the gradients, and `with_averaged_gradients` makes that sum a weighted mean. `VirtualBatch` sets the
weights, and works around two faults: Adam's step counters advance at every step and not at every update, and SGD
reads its "first step" flag the wrong way round.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mslite_train.capi.runtime import runtime
from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.edits import with_input
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import BACKWARD_NAME, OPTIMIZERS
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.sizes import SizeChoice
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.session import Session

# The names of all nodes and tensors that are added here start with this.
VIRTUAL_BATCH_SCOPE = f"{BACKWARD_NAME}/optimizer/virtual-batch/"
_ACCUMULATOR_PREFIX = VIRTUAL_BATCH_SCOPE + "sum-"
_STEP_SHARE = VIRTUAL_BATCH_SCOPE + "share"  # The factor of this step's gradient.
_KEPT_SHARE = VIRTUAL_BATCH_SCOPE + "keep"  # The factor of the running mean of the earlier steps.
_SGD_FLAG_INPUT = 5
_INT32_MAX = 2**31 - 1


def with_averaged_gradients(graph: Graph, manifest: Manifest) -> Graph:
    """Multiply each optimizer node's gradient by the step's share, a constant that `VirtualBatch` sets.

    Clipping is not linear, and has to see the mean gradient. So the graph then keeps that running mean too, and each
    step hands the optimizer only the change in its input. The library's sum of those changes is the last input. The
    same serves a library that cannot scale its sums.
    """
    builder = _Builder(graph)
    step_share = builder.add_constant(_STEP_SHARE, np.ones(1, np.float32))
    kept_share = builder.add_constant(_KEPT_SHARE, np.ones(1, np.float32))
    averaged_names = _gradients_with_running_means(graph, manifest)
    if averaged_names:
        # A file from elsewhere need not declare the shapes of what it computes.
        for index, value in enumerate(infer_shapes(graph)):
            if value.shape and not builder.tensors[index].shape:
                builder.tensors[index] = replace(builder.tensors[index], shape=value.shape)
    for share in step_share, kept_share:  # The library would fold a constant that no node writes.
        builder.add_node("Assign", share, builder.add_node("Maximum", share, share))

    mean_of: dict[int, int] = {}
    for node in graph.nodes:
        node = replace(node, inputs=tuple(mean_of.get(index, index) for index in node.inputs))
        if node.op in OPTIMIZERS:
            position = OPTIMIZERS[node.op].gradient
            if averaged_names:
                gradient = builder.add_change_since_last_step(node.inputs[position])
            else:
                gradient = builder.add_node("MulFusion", node.inputs[position], step_share)
            node = with_input(node, position, gradient)
        builder.nodes.append(node)
        for index in node.outputs:
            if builder.tensors[index].name in averaged_names:
                mean_of[index] = builder.add_running_mean(index, step_share, kept_share)
    return graph.edited(builder.tensors, builder.nodes)


def _gradients_with_running_means(graph: Graph, manifest: Manifest) -> set[str]:
    """Return the names of the gradients whose mean the graph has to keep: those of all weights, or none."""
    if manifest.clip_norm or manifest.nonlinear_updates:
        return set(manifest.gradients.values())
    if runtime().extensions.can_scale_gradients:
        return set()
    optimizers = (node for node in graph.nodes if node.op in OPTIMIZERS)
    return {graph.tensors[node.inputs[OPTIMIZERS[node.op].gradient]].name for node in optimizers}


class _Builder:
    """Collects the tensors and nodes of the new graph. Its methods take and return the indices of tensors."""

    def __init__(self, graph: Graph) -> None:
        self.tensors = list(graph.tensors)
        self.nodes: list[Node] = []

    def add_constant(self, name: str, array: Array) -> int:
        self.tensors.append(Tensor(name).with_value(array))
        return len(self.tensors) - 1

    def add_node(self, op: str, first: int, second: int) -> int:
        result = len(self.tensors)
        name = f"{VIRTUAL_BATCH_SCOPE}{op}-{result}"
        self.tensors.append(Tensor(name, self.tensors[first].shape))
        self.nodes.append(Node(name, op, (first, second), (result,)))
        return result

    def add_running_mean(self, gradient: int, step_share: int, kept_share: int) -> int:
        stored_mean = self._add_accumulator(gradient)
        earlier_part = self.add_node("MulFusion", stored_mean, kept_share)
        new_part = self.add_node("MulFusion", gradient, step_share)
        mean = self.add_node("AddFusion", earlier_part, new_part)
        self.add_node("Assign", stored_mean, mean)
        return mean

    def add_change_since_last_step(self, gradient: int) -> int:
        previous = self._add_accumulator(gradient)
        change = self.add_node("SubFusion", gradient, previous)
        self.add_node("Assign", previous, self.add_node("AddFusion", previous, change))
        return change

    def _add_accumulator(self, like: int) -> int:
        """Add a constant of zeros, to which `VirtualBatch` sets it back after each update."""
        zeros = np.zeros(self.tensors[like].shape, np.float32)
        return self.add_constant(f"{_ACCUMULATOR_PREFIX}{len(self.tensors)}", zeros)


class KeptStep(NamedTuple):
    """A step of the virtual batch under way, with what each mean of its loss was divided by."""

    batch: list[Array]
    sized: SizeChoice | None
    counts: list[float]
    share: float  # Its number of samples, over that of a full batch.


class VirtualBatch:
    """Steers the virtual batches of a session that was built from `with_averaged_gradients(graph)`.

    Call `before_step` and `after_step` around each step, and `apply` for the update. A step's weight is what its loss
    was divided by. One weight cannot suit several means whose counts vary in different ways, and their gradients
    cannot be told apart afterwards. So the trainer puts such a model's steps into `kept_steps`, to run them again.
    """

    def __init__(self, session: Session, graph: Graph, file: ModelFile, size: int, learning_rate: float) -> None:
        self.size = size
        self.pending_steps = 0
        self.kept_steps: list[KeptStep] = []
        self._session = session
        constant_names = session.constant_names

        # These have to advance once for each update: step counters, and all state of an optimizer that is not linear.
        assigned = [graph.tensors[node.inputs[0]] for node in graph.nodes if node.op == "Assign"]
        self._counters = {
            tensor.name: session.constant(tensor.name)
            for tensor in assigned
            if tensor.name in constant_names and (tensor.size == 1 or file.manifest.nonlinear_updates)
        }
        self._counters_at_start: dict[str, Array] = {}

        self._step_share = session.constant(_STEP_SHARE)
        self._kept_share = session.constant(_KEPT_SHARE)
        # There are accumulators only if the graph keeps running means.
        self._accumulators = [session.constant(name) for name in constant_names if name.startswith(_ACCUMULATOR_PREFIX)]
        self._total_weight = 0.0
        # Without running means, the library's sum is that of each step's gradient times its weight, over this.
        self._expected_weight = 0.0
        self._has_summed = False

        sgd_nodes = [node for node in file.roles.optimizers if node.op == "SGD"]
        flag_names = {graph.tensors[node.inputs[_SGD_FLAG_INPUT]].name for node in sgd_nodes}
        self._sgd_flags = {name: session.constant(name).reshape(-1)[:1] for name in flag_names & constant_names}
        self.invert_sgd_flags(self._sgd_flags)
        # The library is told of more steps than can come, so that it never makes the update on its own.
        self._native_size = min(2 * size + 1, _INT32_MAX)
        session.native.setup_virtual_batch(self._native_size, learning_rate=learning_rate)

    def invert_sgd_flags(self, names: Iterable[str]) -> None:
        """Call when those constants have been given the values that they would have without a virtual batch."""
        for name in names:
            if name in self._sgd_flags:
                flag = self._sgd_flags[name]
                flag[0] = flag[0] <= 0

    def before_step(self, weight: float) -> None:
        if self.pending_steps:
            self._restore_counters()
        else:
            for name, counter in self._counters.items():
                self._counters_at_start[name] = counter.copy()
        if self._accumulators:
            total_weight = self._total_weight + weight
            # While no label has counted, each step has the gradient of the penalties alone, and replaces the last.
            share = weight / total_weight if total_weight else 1
            self._step_share[0] = share
            self._kept_share[0] = 1 - share
        elif self._total_weight:
            self._step_share[0] = weight / self._expected_weight
        else:
            if self._has_summed:
                self._session.native.scale_gradients(0)
            # Steps of equal weight then sum to their mean, and the sums need no scaling.
            self._step_share[0] = 1 / self.size
            self._expected_weight = weight * self.size

    def after_step(self, weight: float) -> None:
        self.pending_steps += 1
        self._total_weight += weight
        self._has_summed = True

    def corrections(self) -> list[tuple[KeptStep, list[float]]]:
        """Return the kept steps, to be run again weighted by their shares, with a factor for each mean of the loss.

        The list is empty if the sums are right as they are.
        """
        counts = np.array([step.counts for step in self.kept_steps], np.float64)
        totals = counts.sum(axis=0)
        shares = np.array([[step.share] for step in self.kept_steps])
        factors = shares.sum() / shares * counts / np.where(totals > 0, totals, 1)
        if np.allclose(factors, factors[:, :1], rtol=1e-7, atol=0):
            return []
        return list(zip(self.kept_steps, factors.tolist(), strict=True))

    def start_again(self) -> None:
        """Have the next step replace the gradients so far."""
        self._restore_counters()
        self.pending_steps = 0
        self._total_weight = 0.0

    def _restore_counters(self) -> None:
        for name, counter in self._counters.items():
            counter[...] = self._counters_at_start[name]

    def apply(self, learning_rate: float) -> None:
        """Update the weights from the steps so far, and begin the next virtual batch."""
        if self._total_weight and self._total_weight != self._expected_weight and not self._accumulators:
            self._session.native.scale_gradients(self._expected_weight / self._total_weight)
        # Setting a virtual batch up again makes the library apply its sums.
        self._session.native.restart_virtual_batch_unlocked(self._native_size, learning_rate)
        self.pending_steps = 0
        self.kept_steps = []
        self._total_weight = 0.0
        self._has_summed = False
        for flag in self._sgd_flags.values():
            flag[0] = 1  # In a virtual batch this says that the first step is over.
        for accumulator in self._accumulators:
            accumulator[...] = 0

    def unaltered_constants(self) -> dict[str, Array]:
        """Return the constants that this class alters, as they would be after the last update without it."""
        values = dict(self._counters_at_start) if self.pending_steps else {}
        for name, flag in self._sgd_flags.items():
            values[name] = self._session.constant(name).copy()
            values[name].flat[0] = flag[0] <= 0
        return values
