"""Keeps a copy of a run's last good weights and optimizer state, to go back to when the run diverges."""

from __future__ import annotations

import contextlib
import math
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Generic, TypeVar

import numpy as np

from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import folder_on_disk

Point = TypeVar("Point")

_MAX_BYTES_IN_MEMORY = 4 << 20  # A larger state is copied to a file.
_FREE_SPACE_FACTOR = 3  # A disk needs room for this many copies, since the checkpoint may need it too.
_MAX_TIME_SHARE = 0.05  # Writing those files takes at most this share of the run's time.
# Writing wears an SD card out. So there is also a pause between files, which is this share of the run's age.
_PAUSE_SHARE = 0.25
_MAX_PAUSE_SECONDS = 600

# The recent loss is the mean over at most and, within an epoch, at least this many steps.
_MAX_WINDOW = 200
_MIN_WINDOW = 20
# A loss is near another if it is higher by no more than this share.
_TOLERANCE = 0.5
# The lowest recent loss rises by this share at each look, since a lucky one would hold every later state back.
_DRIFT = 0.1
# Before the first look, the lowest counts as this multiple of the first step's loss, or of 1.
_INITIAL_HEADROOM = 10


class _StateBuffer:
    """Room for one copy. A large one is a file without a name, which takes no memory and goes with the process."""

    def __init__(self, size_in_bytes: int) -> None:
        self._arrays: dict[str, Array] = {}
        self._file: IO[bytes] | None = None
        self._zero_names: set[str] = set()
        if size_in_bytes > _MAX_BYTES_IN_MEMORY:
            folder = folder_on_disk()
            if shutil.disk_usage(folder).free < _FREE_SPACE_FACTOR * size_in_bytes:
                raise OSError(f"{folder} is too full")
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, state: Mapping[str, Array]) -> None:
        if self._file is None:
            self._arrays = {name: array.copy() for name, array in state.items()}
            return
        # Zeros are not written. A new optimizer's state has nothing else, and is up to two thirds of the whole.
        self._zero_names = {name for name, array in state.items() if _is_all_zeros(array)}
        self._file.seek(0)
        for name, array in state.items():
            if name not in self._zero_names:
                self._file.write(array.data)
        self._file.flush()

    def restore(self, trainer: Trainer, names: list[str]) -> None:
        """Put the copy into the model. `names` are in the order in which they were written."""
        file = self._file
        if file is None:
            trainer.set_constants(self._arrays)
            return

        def read_into(name: str, target: Array) -> None:
            if name in self._zero_names:
                target[...] = 0
            else:
                file.readinto(target.data)  # type: ignore[attr-defined]

        file.seek(0)
        trainer.fill_constants(names, read_into)

    def close(self) -> None:
        self._arrays = {}
        if self._file:
            with contextlib.suppress(OSError):  # Closing tries once more to write what a full disk has refused.
                self._file.close()


@dataclass(frozen=True)
class _Copy(Generic[Point]):
    buffer: _StateBuffer
    point: Point


class Recovery(Generic[Point]):
    """Copies what training changes, together with what `describe_point` says of where the run stands.

    Weights can be finite and have begun to diverge, and a step's loss is that of the weights before it. So a copy is
    made only while the recent loss is near its lowest, and is a candidate until a step after it has such a loss too.
    The caller holds the model's lock.
    """

    def __init__(self, trainer: Trainer, describe_point: Callable[[], Point]) -> None:
        self._trainer = trainer
        self._describe_point = describe_point
        changing_names = trainer.file.updated_names() | trainer.file.running_statistic_names()
        self.names = sorted(changing_names & trainer.session.constant_names)
        self._size_in_bytes = sum(trainer.session.constant(name).nbytes for name in self.names)
        self._good: _Copy[Point] | None = None
        self._candidate: _Copy[Point] | None = None
        self._spare_buffer: _StateBuffer | None = None
        self._step_losses: deque[float] = deque(maxlen=_MAX_WINDOW)
        self._recent_loss = math.nan
        self._lowest_loss = math.nan
        self._start_time = self._next_copy_time = time.monotonic()

    def start(self) -> None:
        """Copy the state before the first step, which counts as good."""
        self._copy_candidate()
        self._confirm_candidate()

    def observe(self, loss: float) -> None:
        """Take note of the loss of a step in which a label counted."""
        if math.isnan(self._recent_loss):
            self._recent_loss = loss
            self._lowest_loss = _INITIAL_HEADROOM * max(abs(loss), 1)
        self._step_losses.append(loss)
        if self._candidate and loss <= _raise_by(self._recent_loss, _TOLERANCE):
            self._confirm_candidate()

    def consider_copy(self, *, ends_epoch: bool, is_saved: bool) -> None:
        """Copy the state between two updates if it looks good. One that `is_saved` in a checkpoint skips the pause."""
        if self._step_losses and (ends_epoch or len(self._step_losses) >= _MIN_WINDOW):
            self._discard_candidate()
            self._recent_loss = sum(self._step_losses) / len(self._step_losses)
            self._lowest_loss = min(self._recent_loss, _raise_by(self._lowest_loss, _DRIFT))
        if ends_epoch:
            self._step_losses.clear()
        is_near_lowest = self._recent_loss <= _raise_by(self._lowest_loss, _TOLERANCE)
        if is_near_lowest and (is_saved or time.monotonic() >= self._next_copy_time):
            self._copy_candidate()

    def _copy_candidate(self) -> None:
        self._discard_candidate()
        copy_time = time.monotonic()
        point = self._describe_point()
        values = self._trainer.constant_values()
        with contextlib.suppress(OSError, MemoryError):  # A run is not given up for want of a copy.
            self._spare_buffer = self._spare_buffer or _StateBuffer(self._size_in_bytes)
            self._spare_buffer.write({name: np.ascontiguousarray(values[name]) for name in self.names})
            self._candidate = _Copy(self._spare_buffer, point)
            self._spare_buffer = None
        if self._size_in_bytes > _MAX_BYTES_IN_MEMORY and self._good:
            pause_for_wear = min(_PAUSE_SHARE * (copy_time - self._start_time), _MAX_PAUSE_SECONDS)
            pause_for_speed = (time.monotonic() - copy_time) / _MAX_TIME_SHARE
            self._next_copy_time = copy_time + max(pause_for_wear, pause_for_speed)

    def _discard_candidate(self) -> None:
        if self._candidate:
            self._spare_buffer = self._candidate.buffer
            self._candidate = None

    def _confirm_candidate(self) -> None:
        if self._candidate:
            self._spare_buffer = self._good.buffer if self._good else None
            self._good = self._candidate
            self._candidate = None

    def restore(self) -> Point | None:
        """Put the good state into the model, and return where the run stood. None if there was no room for a copy."""
        self._trainer.discard_virtual_batch()
        if self._good is None:
            return None
        self._good.buffer.restore(self._trainer, self.names)
        return self._good.point

    def close(self) -> None:
        self._discard_candidate()
        if self._spare_buffer:
            self._spare_buffer.close()
        if self._good:
            self._good.buffer.close()


def _is_all_zeros(array: Array) -> bool:
    # The first few values settle it for most arrays.
    return not array.flat[:64].any() and not array.any()


def _raise_by(loss: float, share: float) -> float:
    """Return a loss that is higher by that share, also if it is negative."""
    return loss + share * abs(loss)
