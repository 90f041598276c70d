"""Tells one run's data from another's."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mslite_train.runtime.arrays import Array
from mslite_train.training.data import Arrays, Batch, Data, Stream, length_of

_BLOCK_BYTES = 256 << 10


def is_loader(data: Data | None) -> bool:
    """Whether its samples are known only once they have been read, unlike those of arrays and of lists of batches."""
    return isinstance(data, Stream) and not isinstance(data.source, list | tuple)


def fingerprint(data: Data, most_bytes: int | None = None) -> str:
    """A loader is known here by its length alone. With `most_bytes`, only that much of each array is read."""
    if isinstance(data, Arrays):
        return f"{len(data.rows)} samples, checksum {_checksum(data.arrays, most_bytes):08x}"
    if not is_loader(data):
        arrays = (array for piece in data.pieces() for array in piece.arrays)
        return f"{data.length} batches, checksum {_checksum(arrays, most_bytes):08x}"
    if (samples := length_of(getattr(data.source, "dataset", None))) is not None:
        return f"a loader of {samples} samples"
    return "a loader" if data.length is None else f"a loader of {data.length} batches"


def is_split(data: Data, validation: Data | None) -> bool:
    return isinstance(data, Arrays) and isinstance(validation, Arrays) and validation.arrays is data.arrays


def validation_fingerprint(data: Data, validation: Data | None) -> str:
    """The fingerprint of `data` covers the values of a split already."""
    if isinstance(validation, Arrays) and is_split(data, validation):
        rows = _checksum([np.asarray(validation.rows, np.int64)], None)
        return f"a split of {len(validation.rows)} samples, checksum {rows:08x}"
    return "none" if validation is None else fingerprint(validation)


def _checksum(arrays: Iterable[Array], most_bytes: int | None) -> int:
    value = 0
    for array in map(np.atleast_1d, arrays):
        value = zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), value)
        rows = max(_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
        stride = rows * max(-(-array.nbytes // most_bytes), 1) if most_bytes else rows
        for start in (*range(0, len(array), stride), max(len(array) - rows, 0)):
            value = zlib.crc32(np.ascontiguousarray(array[start : start + rows]).data, value)
    return value


@dataclass
class Tally:
    """The first `count` samples of a loader's first epoch, which are all of it once it is `complete`.

    The sums of their checksums do not depend on their order. An earlier release recorded only `sample_sum`.
    """

    count: int = 0
    sample_sum: int = 0
    label_sum: int | None = 0
    complete: bool = False

    def add(self, data: Stream, batch: Batch, count: int) -> None:
        """The first `count` samples of the batch."""
        samples, labels = [0] * count, [0] * count
        for feed, array in zip(data.feeds, batch.arrays, strict=True):
            if feed.batched:
                samples = [zlib.crc32(array[row : row + 1].data, value) for row, value in enumerate(samples)]
            if feed.batched and feed.is_label:
                labels = [zlib.crc32(array[row : row + 1].data, value) for row, value in enumerate(labels)]
        self.count += count
        self.sample_sum += sum(samples)
        self.label_sum = (self.label_sum or 0) + sum(labels)


def tally_of(data: Stream, limit: int | None) -> Tally:
    """Reads the first epoch, or its first `limit` samples."""
    tally = Tally()
    for batch in data.batches():
        tally.add(data, batch, batch.count if limit is None else min(batch.count, limit - tally.count))
        if tally.count == limit:
            return tally
    tally.complete = True
    return tally


def compared(data: Stream, stored: Tally) -> bool | None:
    """Whether a loader has the samples of `stored`. None if it cannot be told, as that loader augments or resamples."""
    limit = None if stored.complete else stored.count
    if limit == 0:
        return None
    first = tally_of(data, limit)
    if first.sample_sum == stored.sample_sum:
        return True
    if data.one_shot:
        return False
    second = tally_of(data, limit)
    if first.sample_sum == second.sample_sum:
        return False
    if stored.label_sum is None:
        return None
    if first.count == second.count != stored.count:
        return False
    # Shuffling changes the labels of a part of an epoch, and so may a last batch that is dropped.
    has_all_labels = stored.complete and not getattr(data.source, "drop_last", False)
    if has_all_labels and first.label_sum == second.label_sum != stored.label_sum:
        return False if tally_of(data, limit).label_sum == first.label_sum else None
    return None


class OtherSamplesError(Exception):
    """A generator, which cannot be read beforehand, does not begin with the samples that its run has had."""


@dataclass(frozen=True)
class TalliedStream(Stream):
    """Extends `tally` while the first epoch is read. A batch counts once the next is asked for: it has been used."""

    tally: Tally = field(default_factory=Tally)

    def batches(self, epoch: int = 0, seed: int | None = None, skip: int = 0) -> Iterator[Batch]:
        if self.tally.complete:
            yield from super().batches(epoch, seed, skip)
            return
        found = Tally()
        for number, batch in enumerate(super().batches(epoch, seed)):
            self._check_start(found, batch)
            if number >= skip:
                yield batch
            found.add(self, batch, batch.count)
            if found.count >= self.tally.count:
                vars(self.tally).update(vars(found))
        if self.one_shot and found.count < self.tally.count:
            raise OtherSamplesError
        vars(self.tally).update(vars(found), complete=True)

    def _check_start(self, before: Tally, batch: Batch) -> None:
        missing = self.tally.count - before.count
        if self.one_shot and 0 < missing <= batch.count:
            start = Tally(**vars(before))
            start.add(self, batch, missing)
            if start.sample_sum != self.tally.sample_sum:
                raise OtherSamplesError
