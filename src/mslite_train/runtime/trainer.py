"""The state of a training run, and the moves that change it. The caller holds the lock and has checked the arrays."""

from __future__ import annotations

import contextlib
import math
import os
import stat
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mslite_train import capi
from mslite_train.capi.callbacks import Callback, check_callback
from mslite_train.capi.handle import ModelLock
from mslite_train.capi.runtime import runtime
from mslite_train.errors import ModelError, NativeError, UnsupportedError
from mslite_train.files import Bytes, PathLike, path_of
from mslite_train.msfile import Graph, edits, load, write
from mslite_train.msfile.enums import FLOAT32
from mslite_train.msfile.roles import OPTIMIZERS, find_roles, index_limits
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.hazards import check_runtime_can_export, check_runtime_can_train
from mslite_train.runtime.session import BuildOptions, Session
from mslite_train.runtime.virtual_batch import VirtualBatch, check_can_accumulate


class Trainer:
    """`graph` has the file's structure. The values of its float32 constants live in the session alone."""

    def __init__(self, source: PathLike | Bytes, options: BuildOptions, lock: ModelLock) -> None:
        self._options, self._lock = options, lock
        # A large file is read a second time, so that there are never two copies of it in memory.
        stamp = _stamp(source)
        self.session = self._build(self._study(source, keep_bytes=stamp is None))
        if stamp and _stamp(source) != stamp:
            raise ModelError(f"{path_of(source)} changed while it was being opened. Open it again.")
        self._virtual: VirtualBatch | None = None
        self._steerable = all(OPTIMIZERS[node.op].steerable for node in self.roles.optimizers)
        # None until it is set: a file may have several rates, or compute its own.
        self._chosen_rate: float | None = None

    def _study(self, source: PathLike | Bytes, *, keep_bytes: bool) -> str | bytes:
        """Check the file and note its structure. Returns what to build from."""
        graph, data = load(source)
        named = edits.with_unique_names(graph)
        self.roles = find_roles(named, self._options.loss_names)
        check_runtime_can_train(named, self.roles)
        self.index_limits = index_limits(named)
        self._loss_name = named.tensors[self.roles.loss].name
        self.graph = edits.without_values(named, {tensor.name for tensor in named.tensors if tensor.type == FLOAT32})
        if named is not graph:
            return write(named)
        return data if keep_bytes else path_of(source)

    def _build(self, source: str | bytes) -> Session:
        return Session(source, self._loss_name, self._options, self._lock)

    def _stored_rates(self) -> list[float]:
        tensors = (self.graph.tensors[node.inputs[OPTIMIZERS[node.op].rate]] for node in self.roles.optimizers)
        return [float(str(self.session.constant(t.name).flat[0])) if t.constant else math.nan for t in tensors]

    @property
    def rate(self) -> float:
        if self._chosen_rate is not None:
            return self._chosen_rate
        if not self.roles.optimizers:
            raise UnsupportedError("This model updates its weights with plain operators, so it has no learning rate.")
        first = self._stored_rates()[0]
        return self.session.native.learning_rate if math.isnan(first) else first

    def set_rate(self, rate: float) -> None:
        if self.rate == self._chosen_rate == rate:
            return
        if self._steerable:
            self.session.native.learning_rate = rate
        else:  # The C function would skip this optimizer and report success.
            self.restart(edits.with_rate(self.snapshot(), rate), 1)
        self._chosen_rate = rate

    @property
    def virtual_batch(self) -> int:
        return self._virtual.size if self._virtual else 1

    @property
    def pending(self) -> int:
        """The steps of a virtual batch whose update is still to come."""
        return self._virtual.pending if self._virtual else 0

    def set_virtual_batch(self, size: int) -> None:
        if size > 1:
            check_can_accumulate(self.graph, self.roles)
            rates = self._stored_rates()
            if self._chosen_rate is None and any(rate != rates[0] for rate in rates):
                raise UnsupportedError(
                    "This model has several learning rates or computes its own, and a virtual batch has one for all "
                    "parameters. Set learning_rate first."
                )
        if self._virtual:
            self._virtual.flush(self.rate)
        if size != self.virtual_batch:
            self.restart(self.snapshot(), size)

    def restart(self, graph: Graph, virtual_batch: int) -> None:
        """Go on in a new session, from a snapshot. Gradients that are pending are dropped."""
        session = self._build(
            write(edits.with_averaged_gradients(graph, virtual_batch) if virtual_batch > 1 else graph)
        )
        virtual = VirtualBatch(session, graph, self.roles, virtual_batch, self.rate) if virtual_batch > 1 else None
        old, self.session, self._virtual = self.session, session, virtual
        self.graph = edits.without_values(graph, session.constant_names)
        self.roles = find_roles(self.graph, self._options.loss_names)
        old.native.close()

    def state(self) -> dict[str, Array]:
        """Every float32 constant of the file as of the last update. Most are views of the session's memory."""
        names = self.session.constant_names
        values = {t.name: self.session.constant(t.name) for t in self.graph.tensors if t.constant and t.name in names}
        return values | (self._virtual.plain_state() if self._virtual else {})

    def snapshot(self) -> Graph:
        """A plain training graph that goes on from the last update. It views the session's memory."""
        return self._at_chosen_rate(edits.with_values(self.graph, self.state()))

    def restore(self, state: Mapping[str, Array]) -> None:
        """Go on with any of the values that `state()` once gave. A rate that has been set outranks theirs."""
        self.restart(self._at_chosen_rate(edits.with_values(self.snapshot(), state)), self.virtual_batch)

    def _at_chosen_rate(self, graph: Graph) -> Graph:
        return graph if self._chosen_rate is None else edits.with_rate(graph, self._chosen_rate)

    def update(self, values: Mapping[str, Array]) -> None:
        """Set float32 constants, in the file's layout."""
        tensors = [capi.Tensor(name, value) for name, value in values.items()]
        self.session.native.update_weights(tensors)

    def step(self, batch: Sequence[Array], before: Callback | None = None, after: Callback | None = None) -> float:
        session, virtual = self.session, self._virtual
        if before is not None or after is not None:
            before, after = _file_nodes(before), _file_nodes(after)
        for position, target in enumerate(session.inputs):
            target[...] = batch[position]
        session.set_mode(train=True)
        if virtual:
            virtual.before_step()
        try:
            if before is None and after is None:
                session.native.run_step_unlocked()
            else:
                session.native.run_step(before=before, after=after)
        except NativeError:
            virtual = None
            raise
        finally:
            # After a callback's exception, or Ctrl-C, the step has been taken all the same.
            if virtual:
                virtual.after_step()
        loss = session.loss()
        return self._finite_loss() if loss == math.inf else loss

    def _finite_loss(self) -> float:
        """Sparse cross-entropy takes the log of a probability that may have underflowed, with a sound gradient."""
        node = self.graph.producers()[self.roles.loss]
        if node.op != "SparseSoftmaxCrossEntropyWithLogits" or node.inputs[1] not in self.graph.inputs:
            return math.inf
        name = self.graph.tensors[node.inputs[0]].name
        for tensor in self.session.predictions:
            if tensor.name == name:
                logits = tensor.read().astype(np.float64)
                labels = self.session.inputs[self.graph.inputs.index(node.inputs[1])].reshape(-1)
                if not np.isfinite(logits).all():
                    break
                return float(np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(logits)), labels]))
        return math.inf

    @contextlib.contextmanager
    def bystander(self, *, exporting: bool) -> Iterator[Session]:
        """A session in eval mode with the current weights, whose use leaves training as it is."""
        if exporting:
            check_runtime_can_export(self.graph, self.roles)
        if runtime().is_bridge or not (exporting or self._virtual):
            self.session.set_mode(train=False)
            yield self.session
            return
        session = self._build(write(self.snapshot()))
        with session.native:
            session.set_mode(train=False)
            yield session


def _stamp(source: object) -> tuple[int, ...] | None:
    """What tells one version of a large regular file from the next."""
    if not isinstance(source, str | os.PathLike):
        return None
    status = os.stat(path_of(source))
    large = stat.S_ISREG(status.st_mode) and status.st_size > 1 << 22
    return (status.st_ino, status.st_size, status.st_mtime_ns) if large else None


def _file_nodes(callback: Callback | None) -> Callback | None:
    if callback is None:
        return None
    check_callback(callback)
    return lambda node: node.name.startswith(edits.AVERAGING_SCOPE) or callback(node)
