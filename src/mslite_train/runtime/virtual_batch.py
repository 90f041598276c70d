"""What it takes to make the C API's virtual batch equal one large batch.

The runtime sums the gradients, and `with_averaged_gradients` makes that sum a mean. Two faults are left:
Adam's step counters advance at every small batch, and SGD reads its "first step" flag the wrong way round.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mslite_train.errors import UnsupportedError
from mslite_train.msfile import Graph, Node, Tensor
from mslite_train.msfile.edits import with_input
from mslite_train.msfile.manifest import Manifest
from mslite_train.msfile.roles import BACKWARD_NAME, OPTIMIZERS, Roles
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.session import Session

SCOPE = f"{BACKWARD_NAME}/optimizer/virtual-batch/"
_SUM = SCOPE + "sum-"
_SGD_FLAG = 5


def check_can_accumulate(graph: Graph, roles: Roles) -> None:
    steered = {node.inputs[0] for node in roles.optimizers if OPTIMIZERS[node.op].steerable}
    if others := sorted(roles.trainable - steered):
        raise UnsupportedError(
            "MindSpore Lite has virtual batches only for SGD, Momentum and Adam, "
            f"and {graph.tensors[others[0]].name!r} has another optimizer."
        )


def with_averaged_gradients(graph: Graph, manifest: Manifest, count: int) -> Graph:
    """Makes the sum of what each optimizer gets in `count` steps what it would get from their mean gradient.

    Clipping is not linear, and has to see that mean. So the graph sums the gradients up too, and each step hands the
    optimizer the change in its input. The runtime's sum of those changes is the last input.
    """
    tensors = [*graph.tensors, Tensor(SCOPE + "share").holding(np.array([1 / count], np.float32))]
    share, nodes, means = len(graph.tensors), list[Node](), dict[int, int]()
    raw = set(manifest.gradients.values() if manifest.clip_norm else ())

    def added(op: str, first: int, second: int) -> int:
        tensors.append(Tensor(f"{SCOPE}{op}-{len(tensors)}", tensors[first].shape))
        nodes.append(Node(tensors[-1].name, op, (first, second), (len(tensors) - 1,)))
        return len(tensors) - 1

    def zeros(like: int) -> int:
        tensors.append(Tensor(f"{_SUM}{len(tensors)}").holding(np.zeros(tensors[like].shape, np.float32)))
        return len(tensors) - 1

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
            means[index] = added("AddFusion", total := zeros(index), added("MulFusion", index, share))
            added("Assign", total, means[index])
    return graph.edited(tensors, nodes)


class VirtualBatch:
    """Call `before_step` and `after_step` around each step of `session`."""

    def __init__(self, session: Session, graph: Graph, roles: Roles, size: int, rate: float) -> None:
        self.size, self.pending = size, 0
        self._session = session
        known = session.constant_names
        assigned = [graph.tensors[node.inputs[0]] for node in graph.nodes if node.op == "Assign"]
        self._counters = {t.name: session.constant(t.name) for t in assigned if t.size == 1 and t.name in known}
        self._counts_at_start: dict[str, Array] = {}
        flags = {graph.tensors[node.inputs[_SGD_FLAG]].name for node in roles.optimizers if node.op == "SGD"}
        self._flags = {name: session.constant(name).reshape(-1)[:1] for name in flags & known}
        self._sums = [session.constant(name) for name in known if name.startswith(_SUM)]
        self.adopt(self._flags)
        session.native.setup_virtual_batch(size, learning_rate=rate)

    def adopt(self, names: Iterable[str]) -> None:
        """Call when those constants have been given their plain values."""
        for flag in (self._flags[name] for name in names if name in self._flags):
            flag[0] = flag[0] <= 0

    def before_step(self) -> None:
        for name, counter in self._counters.items():
            if self.pending:
                counter[...] = self._counts_at_start[name]
            else:
                self._counts_at_start[name] = counter.copy()

    def after_step(self) -> None:
        self.pending += 1
        if self.pending == self.size:
            self._updated()

    def flush(self, rate: float) -> None:
        """Apply the gradients of an unfinished virtual batch, as a second setup does."""
        if self.pending:
            self._session.native.setup_virtual_batch(self.size, learning_rate=rate)
            self._updated()

    def _updated(self) -> None:
        self.pending = 0
        for flag in self._flags.values():
            flag[0] = 1
        for total in self._sums:
            total[...] = 0

    def plain_state(self) -> dict[str, Array]:
        """The constants that this class meddles with, as they would be after the last update without it."""
        state = dict(self._counts_at_start) if self.pending else {}
        for name, flag in self._flags.items():
            state[name] = self._session.constant(name).copy()
            state[name].flat[0] = flag[0] <= 0
        return state
