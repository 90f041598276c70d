"""Keeps decoded recordings in a temporary file, so that each is decoded once and none has to be in memory."""

from __future__ import annotations

import os
import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from mslite_train.data import audio_files
from mslite_train.data.audio_clips import Envelope, frame_length, frame_powers
from mslite_train.runtime.arrays import Array
from mslite_train.system.files import folder_on_disk

_SAMPLE_BYTES = 4
_FRAMES_PER_BLOCK = 1000


@dataclass(frozen=True)
class Recording:
    offset: int  # Where it begins in the store, in samples.
    envelope: Envelope


class RecordingStore:
    """Recordings at one rate. Any thread may call `read`."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._file = tempfile.TemporaryFile(dir=folder_on_disk())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._by_file: dict[tuple[str, int, int], Recording] = {}

    def load(self, path: str) -> Recording:
        """Return a file's recording. The file is decoded only if it is new or has changed."""
        status = os.stat(path)
        key = (os.path.abspath(path), status.st_size, status.st_mtime_ns)
        if key not in self._by_file:
            self._by_file[key] = self.add(audio_files.decode(path, self.rate))
        return self._by_file[key]

    def add(self, blocks: Iterable[Array]) -> Recording:
        offset = self._file.tell() // _SAMPLE_BYTES
        for block in blocks:
            self._file.write(np.asarray(block, np.float32).tobytes())
        self._file.flush()
        length = self._file.tell() // _SAMPLE_BYTES - offset
        step = _FRAMES_PER_BLOCK * frame_length(self.rate)
        powers = [
            frame_powers(self._read_at(offset + start, min(step, length - start)), self.rate)
            for start in range(0, length, step)
        ]
        # Resampling may leave nothing of a recording of one or two samples.
        return Recording(offset, Envelope(np.concatenate(powers or [np.zeros(1)]), length, self.rate))

    def read(self, recording: Recording, start: int, length: int) -> Array:
        """Return that part of the recording, with silence where it lies before the beginning or after the end."""
        samples = np.zeros(length, np.float32)
        first = max(start, 0)
        stop = min(start + length, recording.envelope.length)
        if first < stop:
            samples[first - start : stop - start] = self._read_at(recording.offset + first, stop - first)
        return samples

    def _read_at(self, position: int, count: int) -> Array:
        return np.frombuffer(os.pread(self._file.fileno(), count * _SAMPLE_BYTES, position * _SAMPLE_BYTES), np.float32)
