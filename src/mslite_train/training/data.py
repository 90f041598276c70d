"""The two kinds of data, arrays and iterables of batches, cut to the one batch size of a training graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mslite_train.errors import InputError, InputTypeError
from mslite_train.runtime.arrays import Array, is_group, spread
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.trainer import Trainer
from mslite_train.system import mapped
from mslite_train.training.feeds import Feed, Rows, blocks_of, feeds_of, rows_of
from mslite_train.training.splitting import last_rows, split_rows
from mslite_train.training.weighting import for_each_term, weight_feeds

Weights: TypeAlias = Callable[[object], list[object]]  # From what a batch ends with to the weights of each term.
_MAPPED_BYTES_TO_CHECK = 64 << 20


class Batch(NamedTuple):
    """A full batch for each input. Rows past the first `count` are filling, from earlier in the epoch.

    `pool` is the number of samples that the rows were drawn from, or None if it is unknown and no row is a repeat.
    """

    arrays: list[Array]
    count: int  # type: ignore[assignment]
    interface: Interface
    pool: int | None = None


@dataclass(frozen=True)
class Arrays:
    """The samples `rows` of arrays that may be far larger than memory. `split_at` is the share of a split."""

    feeds: list[Feed]
    interface: Interface
    arrays: list[Array]
    rows: Rows
    split_at: float = 0.0

    @property
    def size(self) -> int:
        return self.interface.batch_size

    @property
    def steps(self) -> int:
        return math.ceil(len(self.rows) / self.size)

    def take(self, rows: Rows) -> list[Array]:
        return [
            feed.convert(rows_of(array, rows), rows) if feed.batched else feed.convert(array, None)
            for feed, array in zip(self.feeds, self.arrays, strict=True)
        ]

    def check(self, *, large_files: bool) -> None:
        """Raise what the batches would. Without `large_files`, such files' features are left to their batches."""
        for feed, array in zip(self.feeds, self.arrays, strict=True):
            if not feed.batched:
                feed.convert(array, None)
                continue
            is_large_file = array.nbytes > _MAPPED_BYTES_TO_CHECK and mapped.mapping_of(array) is not None
            is_skipped = is_large_file and not (large_files or feed.is_label)
            is_pixels = array.itemsize == 1 and feed.slot.info.dtype.kind == "f" and not feed.slot.bounds
            needs_one_row = is_skipped or (is_pixels and type(feed) is Feed and not feed.is_label)
            for rows in blocks_of(array, self.rows[:1] if needs_one_row else self.rows):
                feed.convert(rows_of(array, rows), rows)

    def batches(self, epoch: int = 0, seed: int | None = None, skip: int = 0) -> Iterator[Batch]:
        order = self.rows
        if seed is not None:
            dtype = np.min_scalar_type(self.rows[-1])
            order = np.arange(order.start, order.stop, dtype=dtype) if isinstance(order, range) else order.astype(dtype)
            # RandomState, unlike Generator, promises the same order in every version of NumPy.
            np.random.RandomState([seed % 2**32, seed >> 32, epoch]).shuffle(order)
        for start in range(skip * self.size, len(order), self.size):
            rows = order[start : start + self.size]
            if (count := len(rows)) < self.size:
                rows = np.concatenate([rows, np.resize(order[: self.size], self.size - count)])
            yield Batch(self.take(rows), count, self.interface, len(order))

    def split(self, share: float) -> tuple[Arrays, Arrays]:
        """The last `share` of the rows goes to the second part, of each class if the data is grouped by class."""
        training, held_out = split_rows(self.feeds, self.arrays, len(self.rows), min(share, 1))
        if not len(training) or not len(held_out):
            raise InputError(f"validation_split={share} of {len(self.rows)} samples leaves one part empty.")
        return replace(self, rows=training, split_at=share), replace(self, rows=held_out, split_at=share)

    def split_off_last_rows(self) -> tuple[Arrays, Arrays]:
        """For a part of a split: the two parts as they would be without regard to classes."""
        count = next(len(array) for feed, array in zip(self.feeds, self.arrays, strict=True) if feed.batched)
        training, held_out = last_rows(count, self.split_at)
        return replace(self, rows=training), replace(self, rows=held_out)


@dataclass(frozen=True)
class Stream:
    """Batches of any sizes from an iterable, or from a function that returns one. They keep their order."""

    feeds: list[Feed]
    trainer: Trainer
    source: Any
    name: str
    weights: Weights | None = None

    @property
    def size(self) -> int:
        return self.trainer.file.interface.batch_size

    @property
    def one_shot(self) -> bool:
        return isinstance(self.source, Iterator)

    @property
    def length(self) -> int | None:
        """The number of the source's own batches."""
        return length_of(self.source)

    @property
    def steps(self) -> int | None:
        """A guess for the progress bar."""
        return self.length if getattr(self.source, "batch_size", None) == self.size else None

    def check(self, *, large_files: bool) -> None:
        """Raise what the batches of a list would. Reading any other source could use it up or move its random state."""
        if not isinstance(self.source, list | tuple):
            return
        samples = 0
        for number, piece in enumerate(self.pieces()):
            samples += len(piece.rows)
            try:
                piece.check(large_files=large_files)
            except InputError as error:
                raise type(error)(f"Batch {number}: {error}") from None
        if not samples:
            raise InputError(f"{self.name} got no samples.")

    def pieces(self) -> Iterator[Arrays]:
        """One pass over the source's own batches."""
        items = self.source if isinstance(self.source, Iterable) else self.source()
        if not isinstance(items, Iterable):
            raise InputTypeError(f"{self.name} got a function that returns a {type(items).__name__}, not batches.")
        for number, item in enumerate(items):
            given = item if isinstance(item, tuple | list) else [item]
            try:
                with mapped.one_batch():  # A loader may write its next batch into the same file.
                    inputs, weights = (given[:-1], self.weights(given[-1])) if self.weights else (given, [])
                    yield _arrays(self.trainer, self.feeds, inputs, self.name, weights)
            except InputError as error:
                raise type(error)(f"Batch {number}: {error}") from None

    def batches(self, epoch: int = 0, seed: int | None = None, skip: int = 0) -> Iterator[Batch]:
        for owner in (self.source, getattr(self.source, "sampler", None)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)  # type: ignore[union-attr]
        number = -1
        for number, batch in enumerate(self._regrouped()):
            if number >= skip:
                yield batch
        if number < 0:
            advice = " It has to start again each time that it is iterated over." if epoch else ""
            raise InputError(f"{self.name} got no samples{f' in epoch {epoch + 1}' if epoch else ''}.{advice}")

    def _regrouped(self) -> Iterator[Batch]:
        """Rows of different lengths never share a batch."""
        first, held, count, last = None, list[list[Array]](), 0, None
        for number, piece in enumerate(self.pieces()):
            if last and last.interface.sized != piece.interface.sized:
                yield from [_joined(last, held, count, first)] if held else ()
                first, held, count = None, [], 0
            rows, last = piece.rows, piece
            while len(rows):
                part, rows = rows[: self.size - count], rows[self.size - count :]
                try:
                    # A copy, because a loader may fill the same memory again.
                    held.append([array.copy() for array in piece.take(part)])
                except InputError as error:
                    raise InputError(f"Batch {number}: {error}") from None
                if (count := count + len(part)) == self.size:
                    batch = _joined(piece, held, count, None)
                    first, held, count = first or batch.arrays, [], 0
                    yield batch
        if held and last:
            yield _joined(last, held, count, first)


def _joined(like: Arrays, parts: list[list[Array]], count: int, filling: list[Array] | None) -> Batch:
    """Without `filling`, which is a full batch, the parts are repeated."""
    parts = [*parts, filling] if filling else parts
    columns = zip(like.feeds, zip(*parts, strict=True), strict=True)
    arrays = [np.resize(np.concatenate(own), feed.slot.info.shape) if feed.batched else own[0] for feed, own in columns]
    return Batch(arrays, count, like.interface, None if filling or count == like.size else count)


Data: TypeAlias = Arrays | Stream


def length_of(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # A DataLoader has the method even when its dataset has no length.
        return None


def _arrays(
    trainer: Trainer, feeds: list[Feed], given: Sequence[object], name: str, weights: Sequence[object]
) -> Arrays:
    values = [*spread(given, [feed.slot for feed in feeds[: len(feeds) - len(weights)]], name), *weights]
    if (interface := trainer.file.interface.at([values[at] for at in trainer.file.interface.features])).sized:
        feeds = [*feeds_of(trainer, interface), *(weight_feeds(trainer, interface) if weights else ())]
    arrays = [feed.accept(value) for feed, value in zip(feeds, values, strict=True)]
    counts = [(feed.slot.info.name, len(array)) for feed, array in zip(feeds, arrays, strict=True) if feed.batched]
    if len({count for _, count in counts}) > 1:
        raise InputError(
            f"{name} got inputs of different lengths: {dict(counts)}. Each needs one row for every sample."
        )
    return Arrays(feeds, interface, arrays, range(counts[0][1]))


def data_of(trainer: Trainer, given: Sequence[object], name: str, sample_weight: object = None) -> Data:
    """`given` is an array for each input, in any form that `step` takes, or one source of batches.

    With sample weights, a feed and an array for each term of the loss follow those of the inputs.
    """
    feeds = feeds_of(trainer)
    more = [] if sample_weight is None else weight_feeds(trainer)
    if len(given) == 1 and not (hasattr(only := given[0], "shape") or isinstance(only, Mapping)):
        if isinstance(only, str | bytes) or not (isinstance(only, Iterable) or callable(only)):
            raise InputTypeError(
                f"{name} takes arrays or an iterable of batches, such as a DataLoader. Got a {type(only).__name__}."
            )
        if not (isinstance(only, tuple | list) and _is_one_batch(only, len(feeds))):
            if more and sample_weight is not True:
                raise InputError(
                    f"{name} got batches, whose order an array of weights cannot follow. "
                    "End each batch with its weights, and pass sample_weight=True."
                )
            return Stream([*feeds, *more], trainer, only, name, partial(for_each_term, trainer) if more else None)
        given = only
    data = _arrays(trainer, [*feeds, *more], given, name, for_each_term(trainer, sample_weight) if more else [])
    if not len(data.rows):
        raise InputError(f"{name} got no samples. It needs at least one.")
    return data


def _is_one_batch(items: Sequence[object], inputs: int) -> bool:
    """Whether it is like (x, y) or ([x1, x2], y), as opposed to [(x, y), (x, y)]."""
    if is_group(items):
        return inputs > 1 or len(items) == 1
    if len(items) > 1 and all(is_group(item) or isinstance(item, Mapping) for item in items):
        return sum(length_of(item) or 0 for item in items) == inputs
    return not all(isinstance(item, Mapping) or _holds_arrays(item) for item in items)


def _holds_arrays(item: object) -> bool:
    return isinstance(item, tuple | list) and any(
        getattr(part, "shape", ()) or is_group(part) or isinstance(part, Mapping) for part in item
    )
