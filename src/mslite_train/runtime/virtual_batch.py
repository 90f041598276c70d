"""What it takes to make the C API's virtual batch equal one large batch.

The runtime sums the gradients, and `with_averaged_gradients` makes that sum a weighted mean. Two faults are left:
Adam's step counters advance at every small batch, and SGD reads its "first step" flag the wrong way round.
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
from mslite_train.formats.msfile.shapes import infer
from mslite_train.formats.msfile.sizes import Sized
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.session import Session

VIRTUAL_BATCH_SCOPE = f"{BACKWARD_NAME}/optimizer/virtual-batch/"
_SUM, _SHARE, _KEEP = VIRTUAL_BATCH_SCOPE + "sum-", VIRTUAL_BATCH_SCOPE + "share", VIRTUAL_BATCH_SCOPE + "keep"
_SGD_FLAG = 5


def _averaged_in_the_graph(graph: Graph, manifest: Manifest) -> set[str]:
    if manifest.clip_norm or manifest.nonlinear_updates:
        return set(manifest.gradients.values())
    if runtime().extensions.can_scale_gradients:
        return set()
    optimizers = (node for node in graph.nodes if node.op in OPTIMIZERS)
    return {graph.tensors[node.inputs[OPTIMIZERS[node.op].gradient]].name for node in optimizers}


def with_averaged_gradients(graph: Graph, manifest: Manifest) -> Graph:
    """Multiplies what each optimizer gets in a step by that step's share, a constant that `VirtualBatch` sets.

    Clipping is not linear, and has to see the mean gradient. So the graph then keeps that mean too, and each step hands
    the optimizer the change in its input. The runtime's sum of those changes is the last input. The same serves
    a runtime that cannot scale its sums.
    """
    factors = [Tensor(name).holding(np.ones(1, np.float32)) for name in (_SHARE, _KEEP)]
    tensors, nodes, means = [*graph.tensors, *factors], list[Node](), dict[int, int]()
    share, keep = len(graph.tensors), len(graph.tensors) + 1
    raw = _averaged_in_the_graph(graph, manifest)
    # A file from elsewhere need not declare the shapes of what it computes.
    for index, value in enumerate(infer(graph) if raw else ()):
        if value.shape and not tensors[index].shape:
            tensors[index] = replace(tensors[index], shape=value.shape)

    def added(op: str, first: int, second: int) -> int:
        tensors.append(Tensor(f"{VIRTUAL_BATCH_SCOPE}{op}-{len(tensors)}", tensors[first].shape))
        nodes.append(Node(tensors[-1].name, op, (first, second), (len(tensors) - 1,)))
        return len(tensors) - 1

    def zeros(like: int) -> int:
        tensors.append(Tensor(f"{_SUM}{len(tensors)}").holding(np.zeros(tensors[like].shape, np.float32)))
        return len(tensors) - 1

    for factor in share, keep:  # A runtime would fold a constant that no node writes.
        added("Assign", factor, added("Maximum", factor, factor))
    for node in graph.nodes:
        node = replace(node, inputs=tuple(means.get(index, index) for index in node.inputs))
        if node.op in OPTIMIZERS:
            gradient = node.inputs[position := OPTIMIZERS[node.op].gradient]
            if raw:
                change = added("SubFusion", gradient, handed := zeros(gradient))
                added("Assign", handed, added("AddFusion", handed, change))
            node = with_input(node, position, change if raw else added("MulFusion", gradient, share))
        nodes.append(node)
        for index in (index for index in node.outputs if tensors[index].name in raw):
            total = zeros(index)
            means[index] = added("AddFusion", added("MulFusion", total, keep), added("MulFusion", index, share))
            added("Assign", total, means[index])
    return graph.edited(tensors, nodes)


class KeptStep(NamedTuple):
    """A step of the virtual batch under way, with what each mean of its loss was divided by."""

    batch: list[Array]
    sized: Sized | None
    counts: list[float]


class VirtualBatch:
    """Call `before_step` and `after_step` around each step of `session`, and `apply` for the update.

    A step weighs as much as its loss was divided by. One weight cannot suit several means whose counts vary in
    different ways, and their gradients cannot be told apart afterwards. So such a model's `steps` are kept.
    """

    def __init__(self, session: Session, graph: Graph, file: ModelFile, size: int, rate: float) -> None:
        manifest, roles = file.manifest, file.roles
        self.size, self.pending_steps = size, 0
        self.kept_steps: list[KeptStep] = []
        self._session = session
        known = session.constant_names
        assigned = [graph.tensors[node.inputs[0]] for node in graph.nodes if node.op == "Assign"]
        self._counters = {
            t.name: session.constant(t.name)
            for t in assigned
            if t.name in known and (t.size == 1 or manifest.nonlinear_updates)
        }
        self._counts_at_start: dict[str, Array] = {}
        self._share, self._keep = session.constant(_SHARE), session.constant(_KEEP)
        # The weights of the steps so far add up to `_total`. The runtime's sum has them in multiples of `_unit`.
        self._total = self._unit = 0.0
        self._has_summed = False
        flags = {graph.tensors[node.inputs[_SGD_FLAG]].name for node in roles.optimizers if node.op == "SGD"}
        self._flags = {name: session.constant(name).reshape(-1)[:1] for name in flags & known}
        self._sums = [session.constant(name) for name in known if name.startswith(_SUM)]
        self.invert_sgd_flags(self._flags)
        self._set_up(rate)

    def _set_up(self, rate: float) -> None:
        """This applies the runtime's sums. The runtime is told of more steps than can come, so that it never does."""
        self._session.native.setup_virtual_batch(min(2 * self.size + 1, 2**31 - 1), learning_rate=rate)

    def invert_sgd_flags(self, names: Iterable[str]) -> None:
        """Call when those constants have been given their plain values."""
        for flag in (self._flags[name] for name in names if name in self._flags):
            flag[0] = flag[0] <= 0

    def before_step(self, weight: float) -> None:
        for name, counter in self._counters.items():
            if self.pending_steps:
                counter[...] = self._counts_at_start[name]
            else:
                self._counts_at_start[name] = counter.copy()
        total = self._total + weight
        if self._sums:
            # While no label has counted, each step has the gradient of the penalties alone, and replaces the last.
            share = weight / total if total else 1
            self._share[0], self._keep[0] = share, 1 - share
        elif self._total:
            self._share[0] = weight / self._unit
        else:
            if self._has_summed:
                self._session.native.scale_gradients(0)
            # Steps of equal weight then sum to their mean, and the sums need no scaling.
            self._share[0], self._unit = 1 / self.size, weight * self.size

    def after_step(self, weight: float) -> None:
        self.pending_steps += 1
        self._total += weight
        self._has_summed = True

    def corrections(self) -> list[tuple[KeptStep, list[float]]]:
        """The steps to take again with equal weights, each with a factor for each mean. Empty if the sums are right."""
        if not self.kept_steps:
            return []
        counts = np.array([step.counts for step in self.kept_steps], np.float64)
        totals = counts.sum(axis=0)
        factors = len(counts) * counts / np.where(totals > 0, totals, 1)
        if np.allclose(factors, factors[:, :1], rtol=1e-7, atol=0):
            return []
        return list(zip(self.kept_steps, factors.tolist(), strict=True))

    def start_again(self) -> None:
        """The next step replaces the gradients so far."""
        for name, counter in self._counters.items():
            counter[...] = self._counts_at_start[name]
        self.pending_steps, self._total = 0, 0.0

    def apply(self, rate: float) -> None:
        if self._total and self._total != self._unit and not self._sums:
            self._session.native.scale_gradients(self._unit / self._total)
        self._set_up(rate)
        self.pending_steps, self._total, self._has_summed, self.kept_steps = 0, 0.0, False, []
        for flag in self._flags.values():
            flag[0] = 1
        for total in self._sums:
            total[...] = 0

    def unaltered_constants(self) -> dict[str, Array]:
        """The constants that this class meddles with, as they would be after the last update without it."""
        state = dict(self._counts_at_start) if self.pending_steps else {}
        for name, flag in self._flags.items():
            state[name] = self._session.constant(name).copy()
            state[name].flat[0] = flag[0] <= 0
        return state
