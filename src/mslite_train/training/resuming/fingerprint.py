"""Tells whether the data of a call of `fit` is that of the run in its checkpoint.

Arrays and lists of batches have a fingerprint: a text with their size and a checksum. The samples of a loader are known
only once they have been read, so its fingerprint has its length alone, and a `LoaderChecksum` grows in the first epoch.
"""

from __future__ import annotations

import copy
import math
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mslite_train.formats.checkpoint.records import LoaderChecksum
from mslite_train.runtime.arrays import Array
from mslite_train.training.batching.data import Arrays, Batch, Data, Stream, length_of
from mslite_train.training.batching.feeds import rows_per_block
from mslite_train.training.storage.checksums import crc32_of

# A fingerprint has these words if earlier releases would have read the files otherwise.
_DECODED = "decoded samples"


def of_data(data: Data, byte_limit: int | None = None) -> str:
    """Return the fingerprint of `data`. With `byte_limit`, only about that much of each array is read."""
    if isinstance(data, Arrays):
        noun = _DECODED if data.samples and data.samples.as_read_earlier else "samples"
        fingerprint = f"{len(data.indices)} {noun}, checksum {_checksum_of_arrays(data.arrays, byte_limit):08x}"
        return f"{fingerprint}, with {data.augmentation.settings}" if data.augmentation else fingerprint
    if not data.is_loader:
        arrays = (array for source_batch in data.source_batches() for array in source_batch.arrays)
        return f"{data.length} batches, checksum {_checksum_of_arrays(arrays, byte_limit):08x}"
    sample_count = length_of(getattr(data.source, "dataset", None))
    if sample_count is not None:
        return f"a loader of {sample_count} samples"
    return "a loader" if data.length is None else f"a loader of {data.length} batches"


def of_validation_data(data: Data, validation: Data | None) -> str:
    if validation is None:
        return "none"
    if isinstance(validation, Arrays) and is_split(data, validation):  # The fingerprint of `data` covers the values.
        checksum = _checksum_of_arrays([np.asarray(validation.indices, np.int64)], byte_limit=None)
        return f"a split of {len(validation.indices)} samples, checksum {checksum:08x}"
    return of_data(validation)


def is_of_earlier_reader(stored: str | None, present: str | None) -> bool:
    """Whether the `stored` fingerprint may be of the `present` one's files, as an earlier release read them."""
    return _DECODED in (present or "") and bool(re.fullmatch(r"\d+ samples, checksum \w+", stored or ""))


def is_split(data: Data, validation: Data | None) -> bool:
    """Whether the two are the parts of a `validation_split`."""
    return isinstance(data, Arrays) and isinstance(validation, Arrays) and validation.arrays is data.arrays


def _checksum_of_arrays(arrays: Iterable[Array], byte_limit: int | None) -> int:
    """Return a CRC-32 of each array's type and shape, of evenly spaced blocks or all of them, and of its last block."""
    checksum = 0
    for stored in arrays:
        array = stored if stored.ndim else stored.reshape(1)
        checksum = zlib.crc32(f"{array.dtype.str}{array.shape}".encode(), checksum)
        block_rows = rows_per_block(array)
        if byte_limit and array.nbytes > byte_limit:
            for start in range(0, len(array), block_rows * math.ceil(array.nbytes / byte_limit)):
                checksum = crc32_of(array[start : start + block_rows], checksum)
        else:
            checksum = crc32_of(array, checksum)
        checksum = crc32_of(array[-block_rows:], checksum)
    return checksum


# Loaders


def _add_samples(checksum: LoaderChecksum, data: Stream, batch: Batch, count: int) -> None:
    """Add the first `count` samples of the batch to `checksum`."""
    sample_crcs = [0] * count
    label_crcs = [0] * count
    for feed, array in zip(data.feeds, batch.arrays, strict=True):
        if feed.is_batched:
            sample_crcs = [zlib.crc32(array[index : index + 1].data, crc) for index, crc in enumerate(sample_crcs)]
        if feed.is_batched and feed.is_label:
            label_crcs = [zlib.crc32(array[index : index + 1].data, crc) for index, crc in enumerate(label_crcs)]
    checksum.count += count
    checksum.sample_sum += sum(sample_crcs)
    checksum.label_sum = (checksum.label_sum or 0) + sum(label_crcs)


def _read_checksum(data: Stream, limit: int | None) -> LoaderChecksum:
    """Read the loader's first epoch, or its first `limit` samples, and return their checksum."""
    checksum = LoaderChecksum()
    for batch in data.batches():
        count = batch.sample_count if limit is None else min(batch.sample_count, limit - checksum.count)
        _add_samples(checksum, data, batch, count)
        if checksum.count == limit:
            return checksum
    checksum.covers_epoch = True
    return checksum


def has_same_samples(data: Stream, stored: LoaderChecksum) -> bool | None:
    """Whether a loader gives the samples of `stored`. None if that cannot be told, because it augments or resamples."""
    limit = None if stored.covers_epoch else stored.count
    if limit == 0:
        return None
    first = _read_checksum(data, limit)
    if first.sample_sum == stored.sample_sum:
        return True
    if data.is_one_shot:
        return False
    second = _read_checksum(data, limit)
    if first.sample_sum == second.sample_sum:  # The loader repeats itself, so it would have repeated `stored`.
        return False
    # The loader is random. Only its length or its labels can still show that it is another.
    if stored.label_sum is None:
        return None
    if first.count == second.count != stored.count:
        return False
    # Shuffling changes the labels of a part of an epoch, and so may a last batch that is dropped.
    has_all_labels = stored.covers_epoch and not getattr(data.source, "drop_last", False)
    if has_all_labels and first.label_sum == second.label_sum != stored.label_sum:
        third = _read_checksum(data, limit)  # Two random draws of a few labels may agree by chance.
        if third.label_sum == first.label_sum:
            return False
    return None


class OtherSamplesError(Exception):
    """A generator, which cannot be read beforehand, does not begin with the samples that its run has had."""


def with_checksum(data: Data, checksum: LoaderChecksum) -> Data:
    """Return `data` such that, if it is a loader, reading its first epoch extends `checksum`."""
    if isinstance(data, Stream) and data.is_loader:
        return _ChecksummedStream(**vars(data), checksum=checksum)
    return data


@dataclass(frozen=True)
class _ChecksummedStream(Stream):
    """A batch is added to `checksum` when the next one is asked for, since only then has it been trained on."""

    checksum: LoaderChecksum = field(default_factory=LoaderChecksum)

    def batches(self, epoch: int = 0, seed: int | None = None, skip: int = 0) -> Iterator[Batch]:
        if self.checksum.covers_epoch:
            yield from super().batches(epoch, seed, skip)
            return
        so_far = LoaderChecksum()
        for number, batch in enumerate(self.whole_epoch(epoch, steps_taken=skip)):
            if self.is_one_shot:
                self._check_resumed_generator(so_far, batch)
            if number >= skip:
                yield batch
            _add_samples(so_far, self, batch, batch.sample_count)
            if so_far.count >= self.checksum.count:
                self._record(so_far)
        if self.is_one_shot and so_far.count < self.checksum.count:
            raise OtherSamplesError
        self._record(so_far)
        self.checksum.covers_epoch = True

    def _record(self, so_far: LoaderChecksum) -> None:
        checksum = self.checksum
        checksum.count, checksum.sample_sum, checksum.label_sum = so_far.count, so_far.sample_sum, so_far.label_sum

    def _check_resumed_generator(self, before_batch: LoaderChecksum, batch: Batch) -> None:
        """Compare the generator with the recorded checksum, if this batch has the last sample which that covers."""
        remaining = self.checksum.count - before_batch.count
        if 0 < remaining <= batch.sample_count:
            up_to_there = copy.copy(before_batch)
            _add_samples(up_to_there, self, batch, remaining)
            if up_to_there.sample_sum != self.checksum.sample_sum:
                raise OtherSamplesError
