"""The last good state of a run, to go back to when it diverges."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import IO, Generic, TypeVar

import numpy as np

from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer

Note = TypeVar("Note")

_MOST_BYTES_IN_MEMORY = 4 << 20
_MOST_TIME_FOR_FILES = 0.05  # As a share of the run's.
# Writing wears an SD card out. So files are also written no sooner than this share of the run's age apart.
_PAUSE_SHARE, _LONGEST_PAUSE_SECONDS = 0.25, 600
_WINDOW, _LEAST_WINDOW = 200, 20  # The steps whose mean loss is the run's level.
_TOLERANCE = 0.5
_DRIFT = 0.1  # A lucky low level would otherwise hold every later state back.


class _Copy:
    """A large one is a file without a name, which takes none of the process's memory and goes with it."""

    def __init__(self, size: int) -> None:
        self._arrays: dict[str, Array] = {}
        self._file: IO[bytes] | None = None
        self._zeros: set[str] = set()
        if size > _MOST_BYTES_IN_MEMORY:
            # On many boards /tmp is in memory.
            folder = os.environ.get("TMPDIR") or (
                "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
            )
            if shutil.disk_usage(folder).free < 3 * size:  # The checkpoint may need the same disk.
                raise OSError(f"{folder} is too full")
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, state: Mapping[str, Array]) -> None:
        if self._file is None:
            self._arrays = {name: array.copy() for name, array in state.items()}
            return
        # A new optimizer's state is zeros, and up to two thirds of the whole.
        self._zeros = {name for name, array in state.items() if _is_zeros(array)}
        self._file.seek(0)
        for name, array in state.items():
            if name not in self._zeros:
                self._file.write(array.data)
        self._file.flush()

    def restore(self, trainer: Trainer, names: list[str]) -> None:
        if (file := self._file) is None:
            trainer.set_constants(self._arrays)
            return

        def fill(name: str, target: Array) -> None:
            if name in self._zeros:
                target[...] = 0
            else:
                file.readinto(target.data)  # type: ignore[attr-defined]

        file.seek(0)
        trainer.fill_constants(names, fill)

    def close(self) -> None:
        self._arrays = {}
        if self._file:
            with contextlib.suppress(OSError):  # What a full disk has refused is written once more.
                self._file.close()


class Recovery(Generic[Note]):
    """Keeps copies of what training changes, each with the caller's note of where the run stood.

    Weights can be finite and already blown up, and a step's loss is that of the weights before it. So a new copy
    replaces the good one only if the loss was near its lowest before the copy, and is no higher in a step after it.
    The caller holds the lock.
    """

    def __init__(self, trainer: Trainer, note: Callable[[], Note]) -> None:
        self._trainer, self._note = trainer, note
        self.names = sorted(
            (trainer.file.updated_names() | trainer.file.running_statistic_names()) & trainer.session.constant_names
        )
        self._size = sum(trainer.session.constant(name).nbytes for name in self.names)
        self._good: tuple[_Copy, Note] | None = None
        self._candidate: tuple[_Copy, Note] | None = None
        self._spare: _Copy | None = None
        self._losses: deque[float] = deque(maxlen=_WINDOW)
        self._level = self._lowest = math.nan
        self._began_at = self._next_copy_at = time.monotonic()

    def start(self) -> None:
        """Call before the first step."""
        self._copy()
        self._confirm()

    def observe(self, loss: float) -> None:
        """Call with the loss of each step in which a label counted."""
        if math.isnan(self._level):
            self._level, self._lowest = loss, 10 * max(abs(loss), 1)
        self._losses.append(loss)
        if self._candidate and loss <= _raised(self._level, _TOLERANCE):
            self._confirm()

    def offer(self, *, ends_epoch: bool, is_saved: bool) -> None:
        """Call between updates. A state that `is_saved` in a checkpoint is worth the time of a copy."""
        if self._losses and (ends_epoch or len(self._losses) >= _LEAST_WINDOW):
            self._discard_candidate()
            self._level = sum(self._losses) / len(self._losses)
            self._lowest = min(self._level, _raised(self._lowest, _DRIFT))
        if ends_epoch:
            self._losses.clear()
        if self._level <= _raised(self._lowest, _TOLERANCE) and (is_saved or time.monotonic() >= self._next_copy_at):
            self._copy()

    def _copy(self) -> None:
        self._discard_candidate()
        began, note, state = time.monotonic(), self._note(), self._trainer.constant_values()
        with contextlib.suppress(OSError, MemoryError):  # A run is not given up for want of a copy.
            self._spare = self._spare or _Copy(self._size)
            self._spare.write({name: np.ascontiguousarray(state[name]) for name in self.names})
            self._candidate, self._spare = (self._spare, note), None
        if self._size > _MOST_BYTES_IN_MEMORY and self._good:
            pause = min(_PAUSE_SHARE * (began - self._began_at), _LONGEST_PAUSE_SECONDS)
            self._next_copy_at = began + max(pause, (time.monotonic() - began) / _MOST_TIME_FOR_FILES)

    def _discard_candidate(self) -> None:
        if self._candidate:
            self._spare, self._candidate = self._candidate[0], None

    def _confirm(self) -> None:
        if self._candidate:
            self._spare = self._good[0] if self._good else None
            self._good, self._candidate = self._candidate, None

    def go_back(self) -> Note | None:
        """Put the good state into the model. None if there was no room for a copy."""
        self._trainer.discard_virtual_batch()
        if self._good is None:
            return None
        copy, note = self._good
        copy.restore(self._trainer, self.names)
        return note

    def close(self) -> None:
        self._discard_candidate()
        for copy in self._spare, self._good[0] if self._good else None:
            if copy:
                copy.close()


def _is_zeros(array: Array) -> bool:
    """The first values settle it for most arrays."""
    return not array.flat[:64].any() and not array.any()


def _raised(loss: float, share: float) -> float:
    """A loss may be negative."""
    return loss + share * abs(loss)
