"""Keeps the runs of a model's sessions inside its memory budget, and refuses a run that cannot fit.

The bridge plans each run for the bytes that it is allowed, and says what the plan takes. For the official library,
`memory_estimate.py` says that. The caller holds the model's lock.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from mslite_train.capi.enums import Status
from mslite_train.capi.model import MemoryUse
from mslite_train.capi.runtime import runtime
from mslite_train.capi.tensor import Tensor
from mslite_train.errors import Error, Option, OutOfMemoryError
from mslite_train.formats.msfile.sizes import DynamicSizes, SizeChoice
from mslite_train.runtime.memory_estimate import estimate_memory
from mslite_train.runtime.model_file import ModelFile
from mslite_train.system import memory

if TYPE_CHECKING:
    from mslite_train.runtime.session import Session

MIB = 2**20
_UNLIMITED = 2**62
_FLOAT_BYTES = 4
_ACCUMULATION_MARGIN = MIB // 2  # For the further nodes of a graph that accumulates, and its other layout.
_NEGLIGIBLE_SHARE = 0.02  # Of a budget.
_SHARE_OF_FREE_MEMORY = 0.9  # The rest is left for the batches, and for what else the program allocates.
_ADDRESS_SPACE_PER_THREAD = 72 * MIB  # A further thread's stack, and the heap that glibc reserves for it.
_NO_RECOMPUTATION = "Only the bundled runtime's tuned plan, without callbacks, recomputes activations to save memory."


class MemoryBudget:
    """The bytes that all sessions of a model may add to the process together. Without a `size`, that is what is free.

    What is free is looked up whenever a run needs more than its session holds already. `preferred_size`
    lowers that default. A run that cannot fit in it takes its smallest plan, and is not refused.
    """

    def __init__(self, file: ModelFile, size: int | None, threads: int) -> None:
        self._file = file
        self._chosen_size = size
        self._size = _UNLIMITED if size is None else min(size, _UNLIMITED)
        self.preferred_size: int | None = None
        self._threads = threads
        self._can_plan = runtime().extensions.can_plan_memory
        self._estimates: dict[tuple[object, ...], MemoryUse] = {}
        self.sessions: weakref.WeakSet[Session] = weakref.WeakSet()

    def expect(self, session: Session, sized: SizeChoice | None, *, with_callbacks: bool = False) -> MemoryUse:
        """Plan a run of the session in its present mode, and return what it takes, even if that is too much."""
        need = self._plan(session, sized, with_callbacks, self._allowance(session))
        if self._chosen_size is not None or need.total <= session.held.total:
            return need
        self._size = min(self._spare_bytes() + self._held_bytes(), self.preferred_size or _UNLIMITED)
        return self._plan(session, sized, with_callbacks, self._allowance(session))

    def admit(self, session: Session, *, with_callbacks: bool) -> None:
        """Make room for a run of the session in its present mode and at its present sizes, or raise."""
        if self.preferred_size and session.held.arena:
            session.release_memory()  # Planning takes memory too, for a moment.
        need = self.expect(session, session.sized, with_callbacks=with_callbacks)
        is_too_large = need.total > self._allowance(session)
        if is_too_large and (self._chosen_size is not None or self._is_sure_to_fail(session, need)):
            raise self._refusal(session, need, with_callbacks)
        if (self._chosen_size is not None or self.preferred_size) and not session.held.total:
            session.release_memory()  # This also returns to the system what building the session has freed.
        session.held = MemoryUse(*map(max, session.held, need))
        if self._can_plan and self._held_bytes() > self._size:
            for other in self._others(session):
                other.release_memory()

    def must_reclaim(self, outputs: Iterable[Tensor]) -> bool:
        """Whether a change of size has to give these outputs' memory back, for the next plan to stay in the budget."""
        if self._chosen_size is None:
            return bool(self.preferred_size)
        return sum(tensor.view().nbytes for tensor in outputs) > self._chosen_size * _NEGLIGIBLE_SHARE

    def make_room(self, size: int) -> None:
        """Have the sessions free what they can, unless the budget has that many bytes to spare."""
        if self._can_plan and self._held_bytes() + size > self._size:
            for session in self._others(None):
                session.release_memory()

    def explain(self, session: Session, error: OutOfMemoryError) -> None:
        """Add to the error of a run that was admitted, and then failed to allocate, what it needs."""
        error.args = (f"{error} It needs about {_format_size(session.held.total)}. Use a smaller batch size.",)
        session.held = MemoryUse()

    def explain_failed_build(self) -> None:
        """Raise if memory is the likely cause. The official library allocates as it builds, and hides a failure."""
        if self._can_plan:
            return
        need = self._estimate(None, train=True)
        if memory.can_allocate(need.total):
            return
        self._size = min(self._size, self._spare_bytes())
        sizes, advice = self._file.sizes, [_NO_RECOMPUTATION]
        if sizes and sizes.batch:

            def largest_within(size: int) -> int:
                return _largest_batch(sizes, None, lambda sized: self._estimate(sized, train=True).total <= size)

            advice.append(self._advise(largest_within, self._size))
        raise self._error("A step", need.total, advice) from None

    def _spare_bytes(self) -> int:
        free = memory.free_memory()
        room = min(free.resident, free.address_space - (self._threads - 1) * _ADDRESS_SPACE_PER_THREAD)
        return int(_SHARE_OF_FREE_MEMORY * max(room, 0))

    def _plan(self, session: Session, sized: SizeChoice | None, with_callbacks: bool, allowance: int) -> MemoryUse:
        if self._can_plan:
            if self._file.sizes:
                session.resize(self._file.sizes, sized)
            return session.native.plan_memory(allowance, with_callbacks=with_callbacks)
        if not session.takes_batches:
            return MemoryUse()
        estimate = self._estimate(sized, train=session.is_in_train_mode)
        means = sum(array.nbytes for array in session.virtual_batch_inputs.values())
        return estimate._replace(lasting=estimate.lasting + means)

    def _estimate(self, sized: SizeChoice | None, *, train: bool) -> MemoryUse:
        key = sized.key if sized else None, train
        if key not in self._estimates:
            self._estimates[key] = estimate_memory(self._file, sized, train=train)
        return self._estimates[key]

    def _others(self, session: Session | None) -> list[Session]:
        return [other for other in self.sessions if other is not session and not other.native.closed]

    def _held_bytes(self) -> int:
        return sum(session.copied_bytes + session.held.total for session in self._others(None))

    def _reserved_bytes(self, session: Session) -> int:
        """Return the part of the budget that the session cannot have, even if the others free what they can."""
        reserved = session.copied_bytes
        for other in self._others(session):
            reserved += other.copied_bytes + (other.held.lasting if self._can_plan else other.held.total)
        return reserved

    def _allowance(self, session: Session) -> int:
        return max(self._size - self._reserved_bytes(session), 0)

    def _is_sure_to_fail(self, session: Session, need: MemoryUse) -> bool:
        """Whether the arena alone, whose size is no guess, exceeds all that the system could give."""
        if need.arena <= session.held.arena:
            return False
        if self._can_plan:
            for open_session in self._others(None):
                open_session.release_memory()
            if not memory.can_allocate(need.arena):
                return True
        return need.arena - session.held.arena > memory.free_memory().at_most

    def _refusal(self, session: Session, need: MemoryUse, with_callbacks: bool) -> OutOfMemoryError:
        file, sized = self._file, session.sized
        what = "A step" if session.is_in_train_mode else "Evaluating or predicting"
        if session.copied_bytes and session.is_in_train_mode:
            what = "Computing gradients" if session.takes_batches else "Applying gradients"
        advice = []
        if with_callbacks or not session.is_tuned:
            advice.append(_NO_RECOMPUTATION)
        if session.takes_batches:
            what += f" with a batch of {file.batch_size_at(sized)}"
            advice.append(self._advise_batch_size(session, need, with_callbacks))
        return self._error(what, need.total + self._reserved_bytes(session), advice)

    def _error(self, what: str, size: int, advice: list[str]) -> OutOfMemoryError:
        spare = self._spare_bytes() if self._size == self.preferred_size else self._size
        limit = f"the process can spare {spare // MIB} MiB"
        if self._size == self._chosen_size:
            limit = f"{Option.MEMORY_MB} allows {self._size / MIB:g} MiB"
        error = OutOfMemoryError(" ".join([f"{what} needs {_format_size(size)}, and {limit}.", *advice]))
        error.status = Status.MEMORY_FAILED
        return error

    def _advise_batch_size(self, session: Session, need: MemoryUse, with_callbacks: bool) -> str:
        sizes, sized, allowance = self._file.sizes, session.sized, self._allowance(session)
        if not (sizes and sizes.batch):  # The graph does not say what grows with the batch.
            batch_size = self._file.interface.batch_size
            return self._advise(lambda size: batch_size * size // need.total, allowance, qualifier="about ")

        def largest_within(size: int) -> int:
            return _largest_batch(
                sizes, sized, lambda choice: self._plan(session, choice, with_callbacks, size).total <= size
            )

        try:
            return self._advise(largest_within, allowance)
        finally:
            if self._can_plan:
                with contextlib.suppress(Error, MemoryError):  # The next call resizes again.
                    session.resize(sizes, sized)

    def _advise(self, largest_within: Callable[[int], int], allowance: int, *, qualifier: str = "") -> str:
        """Name a batch size that fits. `largest_within` gives the largest one for a number of bytes, or else 0."""
        batch_size = largest_within(allowance)
        if not batch_size:
            return "No smaller batch would fit either."
        advice = f"A batch of {qualifier}{batch_size} would fit: make the model with {Option.BATCH_SIZE}{batch_size}."
        if any(session.virtual_batch_inputs for session in self._others(None)):  # Their memory has been counted.
            return f"{advice} Raise {Option.ACCUMULATE} for updates from as many samples as now."
        tensors = self._file.graph.tensors
        gradient_bytes = sum(_FLOAT_BYTES * math.prod(tensors[index].shape) for index in self._file.roles.trainable)
        batch_size = largest_within(max(allowance - gradient_bytes - _ACCUMULATION_MARGIN, 0))
        cost = f"{Option.ACCUMULATE} gives updates from more samples, and takes {_format_size(gradient_bytes)} more"
        if not batch_size:
            return f"{advice} {cost}, which leaves no room for a batch."
        return f"{advice} {cost}, which leaves room for {qualifier}{Option.BATCH_SIZE}{batch_size}."


def _largest_batch(sizes: DynamicSizes, too_large: SizeChoice | None, fits: Callable[[SizeChoice], bool]) -> int:
    """Search by bisection, with the other dynamic dimensions as in `too_large`. Return 0 if no batch fits."""
    dimensions = dict(zip(sizes.largest, (too_large or sizes.full).key, strict=True))
    batch = str(sizes.batch)
    low, high = 0, dimensions[batch]
    while high - low > 1:
        middle = (low + high) // 2
        try:
            does_fit = fits(sizes.choose(dimensions | {batch: middle}))
        except (Error, MemoryError):
            does_fit = False
        if does_fit:
            low = middle
        else:
            high = middle
    return low


def _format_size(size: int) -> str:
    return f"{math.ceil(size / MIB)} MiB"
