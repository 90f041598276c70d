"""Tells today's data from yesterday's, cheaply."""

from __future__ import annotations

import zlib
from collections.abc import Iterable

import numpy as np

from mslite_train.runtime.arrays import Array
from mslite_train.training.data import Arrays, Batch, Data, Stream, length_of

_READ_IN_FULL = 256 << 20
_BLOCK = 256 << 10


def is_complete(data: Data) -> bool:
    """Whether `fingerprint` reads every value."""
    if isinstance(data, Arrays):
        return all(array.nbytes <= _READ_IN_FULL for array in data.arrays)
    return isinstance(data.source, list | tuple) and all(map(is_complete, data.pieces()))


def fingerprint(data: Data) -> str:
    """A loader is known by its length alone, because a look at its batches would move its random state."""
    if isinstance(data, Arrays):
        return f"{len(data.rows)} samples, checksum {_checksum(data.arrays):08x}"
    if isinstance(data.source, list | tuple):
        return f"{data.length} batches, checksum {_checksum(a for piece in data.pieces() for a in piece.arrays):08x}"
    if (samples := length_of(getattr(data.source, "dataset", None))) is not None:
        return f"a loader of {samples} samples"
    return "a loader" if data.length is None else f"a loader of {data.length} batches"


def _checksum(arrays: Iterable[Array]) -> int:
    value = 0
    for array in map(np.atleast_1d, arrays):
        value = zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), value)
        rows = max(_BLOCK // max(array[:1].nbytes, 1), 1)
        stride = rows * max(-(-array.nbytes // _READ_IN_FULL), 1)
        # The end is where new samples usually go.
        for start in (*range(0, len(array), stride), max(len(array) - rows, 0)):
            value = zlib.crc32(np.ascontiguousarray(array[start : start + rows]).data, value)
    return value


def batch_sum(data: Stream, batch: Batch) -> int:
    """Added up over an epoch, it depends on the samples and not on their order."""
    sums = [0] * batch.count
    for feed, array in zip(data.feeds, batch.arrays, strict=True):
        if feed.batched:
            sums = [zlib.crc32(array[row : row + 1].data, value) for row, value in enumerate(sums)]
    return sum(sums)


def epoch_sum(data: Stream) -> int:
    return sum(batch_sum(data, batch) for batch in data.batches())
