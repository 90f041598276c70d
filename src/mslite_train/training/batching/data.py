"""Cuts the user's data into batches of the model's size. `filling.py` deals with those that come out shorter.

The data is either `Arrays`, which hold all the samples, or a `Stream` of batches of any sizes, such as a DataLoader.
Both have a feed for each of the model's inputs, and with sample weights one more for each term of the loss.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mslite_train.data import splits
from mslite_train.data.dataset import Augmentation, Dataset, Samples
from mslite_train.errors import InputError, InputTypeError, Option
from mslite_train.runtime.arrays import Array, is_array_list, match_to_inputs
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.system import mapped
from mslite_train.system.lazy_samples import is_slow_to_read
from mslite_train.system.read_ahead import map_ahead
from mslite_train.training.batching.feeds import Feed, Indices, blocks_of, feeds_of, take_samples
from mslite_train.training.batching.reading import DataReader
from mslite_train.training.batching.splitting import split_off_last, split_samples
from mslite_train.training.batching.weighting import sample_weights_by_term, weight_feeds

_LARGE_FILE_BYTES = 64 << 20


class Pool(NamedTuple):
    """The samples that came before a short batch, and that can fill it up."""

    size: int
    # Returns an array for each feed, with the samples at those positions or random ones in their place.
    take: Callable[[list[int], random.Random], list[Array]]


class Batch(NamedTuple):
    # An array for each feed, with the batch axis first.
    arrays: list[Array]
    # The data's own samples. Once `filling.py` has filled a short batch up, the arrays go on with others.
    sample_count: int
    # The model's inputs and outputs at this batch's sizes. Its batch size is the largest until `filling.py` sets it.
    interface: Interface
    # How many samples the batch was drawn from. It is None if that is unknown, but at least a full batch.
    pool_size: int | None = None
    pool: Pool | None = None  # Only a short batch has one.


@dataclass(frozen=True)
class Arrays:
    """The samples `indices` of an array for each feed. The arrays may be memory-mapped, and far larger than memory."""

    feeds: list[Feed]
    interface: Interface
    arrays: list[Array]
    indices: Indices
    # For either part of a split: the share of the samples that was held out.
    validation_split: float = 0.0
    # If the arrays are a dataset's: its samples, which may have their own split and augmentation.
    samples: Samples | None = None
    # For one epoch of training: its number and the run's seed. Without it, nothing is augmented.
    augmentation_seed: tuple[int, int] | None = None

    @property
    def steps(self) -> int:
        """The number of batches in an epoch."""
        return math.ceil(len(self.indices) / self.interface.batch_size)

    def take(self, indices: Indices) -> list[Array]:
        """Return those samples of each array, checked and converted."""
        return [
            feed.convert(self._read(feed, array, indices), indices) if feed.is_batched else feed.convert(array, None)
            for feed, array in zip(self.feeds, self.arrays, strict=True)
        ]

    def _read(self, feed: Feed, array: Array, indices: Indices) -> Array:
        if self.augmentation_seed is None or not _is_feature(feed):
            return take_samples(array, indices)
        assert self.augmentation
        positions = np.asarray(indices, np.int64)
        generators = [np.random.default_rng([position, *self.augmentation_seed]) for position in positions.tolist()]
        return self.augmentation.read(positions, generators).reshape(len(positions), *array.shape[1:])

    @property
    def augmentation(self) -> Augmentation | None:
        return self.samples.augmentation if self.samples else None

    def augmented(self, seed: int, epoch: int) -> Arrays:
        """Return the data as that epoch of the run with that seed trains on it."""
        return replace(self, augmentation_seed=(epoch, seed)) if self.augmentation else self

    def check(self, *, reads_large_files: bool) -> None:
        """Raise what the batches would. Without `reads_large_files`, features in such files wait for their batches."""
        for feed, array in zip(self.feeds, self.arrays, strict=True):
            if not feed.is_batched:
                feed.convert(array, None)
                continue
            is_large_file = array.nbytes > _LARGE_FILE_BYTES and mapped.mapping_of(array) is not None
            is_deferred = (is_large_file or is_slow_to_read(array)) and not (reads_large_files or feed.is_label)
            indices = self.indices[:1] if is_deferred or _is_always_valid(feed, array) else self.indices
            for block in blocks_of(array, indices):
                feed.convert(take_samples(array, block), block)

    def batches(self, epoch: int = 0, seed: int | None = None, skip: int = 0) -> Iterator[Batch]:
        """Yield the batches of an epoch after the first `skip`. With a seed they are shuffled, anew in each epoch."""
        order = self.indices if seed is None else self._shuffled_indices(epoch, seed)
        batch_size, total = self.interface.batch_size, len(order)

        def batch_at(start: int) -> Batch:
            indices = order[start : start + batch_size]
            sample_count = len(indices)
            pool = self._pool(order[:start]) if sample_count < batch_size else None
            return Batch(self.take(indices), sample_count, self.interface, total, pool)

        starts = range(skip * batch_size, total, batch_size)
        is_slow = self.augmentation_seed is not None or any(map(is_slow_to_read, self.arrays))
        return map_ahead(batch_at, starts) if is_slow and len(starts) > 1 else map(batch_at, starts)

    def _pool(self, indices: Indices) -> Pool:
        return Pool(len(indices), lambda positions, _: self.take(np.array([indices[i] for i in positions])))

    def _shuffled_indices(self, epoch: int, seed: int) -> Array:
        dtype = np.min_scalar_type(self.indices[-1])  # With millions of samples, int64 would take much memory.
        if isinstance(self.indices, range):
            order = np.arange(self.indices.start, self.indices.stop, dtype=dtype)
        else:
            order = self.indices.astype(dtype)
        shuffler_of(seed, epoch).shuffle(order)
        return order

    def split(self, share: float) -> tuple[Arrays, Arrays]:
        """Return the samples to train on, and the `share` of them that is held out for validation."""
        training: Indices
        held_out: Indices
        if self.samples and self.samples.split:
            training, held_out = self.samples.split(share)
        else:
            training, held_out = split_samples(self.feeds, self.arrays, len(self.indices), share)
        if not len(training) or not len(held_out):
            purpose = "validate" if len(training) else "train"
            raise InputError(
                f"{Option.VALIDATION_SPLIT} is {share}, which leaves none of the {len(self.indices)} samples "
                f"to {purpose} on."
            )
        whole = replace(self, validation_split=share)
        return replace(whole, indices=training), replace(whole, indices=held_out)

    def as_read_earlier(self, trainer: Trainer) -> Arrays:
        """Return all of a dataset's samples as earlier releases read them, or else this data as it is."""
        if not (self.samples and self.samples.as_read_earlier):
            return self
        data = data_of(trainer, [self.samples.as_read_earlier], "fit")
        assert isinstance(data, Arrays)
        return data

    def split_off_last_samples(self) -> tuple[Arrays, Arrays]:
        """Return both parts of the split that this is one part of, as they would be without regard to classes."""
        total = next(len(array) for feed, array in zip(self.feeds, self.arrays, strict=True) if feed.is_batched)
        training, held_out = split_off_last(total, self.validation_split)
        return replace(self, indices=training), replace(self, indices=held_out)


def shuffler_of(seed: int, epoch: int) -> np.random.RandomState:
    """RandomState, unlike Generator, promises the same order in every version of NumPy. It takes 32-bit words."""
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch])


def _is_feature(feed: Feed) -> bool:
    return type(feed) is Feed and not feed.is_label  # The subclass is for sample weights.


def _is_always_valid(feed: Feed, array: Array) -> bool:
    """Whether the array has bytes, such as pixels, for float features of any value. Only its type can be wrong then."""
    return _is_feature(feed) and array.itemsize == 1 and feed.slot.info.dtype.kind == "f" and not feed.slot.bounds


@dataclass(frozen=True)
class Stream:
    """Batches of any sizes, which keep their order. `source` is an iterable of them, or a function that returns one."""

    feeds: list[Feed]
    trainer: Trainer
    source: Any
    # What messages call the data, such as "validation_data".
    argument: str
    # Whether each of the source's batches ends with its sample weights.
    has_sample_weights: bool = False

    @property
    def is_loader(self) -> bool:
        """Whether its samples are known only as they are read, unlike those of a list of batches."""
        return not isinstance(self.source, list | tuple)

    @property
    def is_one_shot(self) -> bool:
        """Whether it can be read only once, as a generator can."""
        return isinstance(self.source, Iterator)

    @property
    def length(self) -> int | None:
        """The number of the source's own batches, if it tells."""
        return length_of(self.source)

    @property
    def steps(self) -> int | None:
        """A guess at the number of batches in an epoch, for the progress bar."""
        has_models_batch_size = getattr(self.source, "batch_size", None) == self.trainer.file.interface.batch_size
        return self.length if has_models_batch_size else None

    def check(self, *, reads_large_files: bool) -> None:
        """Raise what the batches of a list would. Reading a loader could use it up, or move its random state."""
        if self.is_loader:
            return
        sample_count = 0
        for number, source_batch in enumerate(self.source_batches()):
            sample_count += len(source_batch.indices)
            try:
                source_batch.check(reads_large_files=reads_large_files)
            except InputError as error:
                raise type(error)(f"Batch {number}: {error}") from None
        if not sample_count:
            raise InputError(f"{self.argument} got no samples.")

    def source_batches(self) -> Iterator[Arrays]:
        """Yield the source's own batches, in one pass."""
        items = self.source if isinstance(self.source, Iterable) else self.source()
        if not isinstance(items, Iterable):
            raise InputTypeError(f"{self.argument} got a function that returns a {type(items).__name__}, not batches.")
        reader = DataReader(self.trainer)
        for number, item in enumerate(items):
            inputs = item if isinstance(item, tuple | list) else [item]
            try:
                with mapped.watching_one_batch():  # A loader may write its next batch into the same file.
                    sample_weights = []
                    if self.has_sample_weights:
                        sample_weights = sample_weights_by_term(self.trainer.file.manifest, inputs[-1])
                        inputs = inputs[:-1]
                    yield _accept_arrays(self.trainer.file, reader, self.feeds, inputs, sample_weights, self.argument)
            except InputError as error:
                raise type(error)(f"Batch {number}: {error}") from None

    def batches(self, epoch: int = 0, seed: int | None = None, skip: int = 0) -> Iterator[Batch]:
        """Yield the batches of an epoch after the first `skip`. Shuffling is the source's job, so `seed` is unused."""
        return islice(self.whole_epoch(epoch, steps_taken=skip), skip, None)

    def whole_epoch(self, epoch: int, steps_taken: int) -> Iterator[Batch]:
        """Yield all the batches of an epoch, of which the model has already trained on `steps_taken`."""
        for owner in (self.source, getattr(self.source, "sampler", None)):
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)  # type: ignore[union-attr]
        is_empty = True
        key = self.trainer.state.mask_key
        for batch in self._regroup(random.Random(f"{key.seed} {key.steps - steps_taken} pool")):
            is_empty = False
            yield batch
        if is_empty and epoch:
            raise InputError(
                f"{self.argument} got no samples in epoch {epoch + 1}. "
                "It has to start again each time that it is iterated over."
            )
        if is_empty:
            raise InputError(f"{self.argument} got no samples.")

    def _regroup(self, generator: random.Random) -> Iterator[Batch]:
        """Yield the source's samples in batches of the model's size. Samples of different shapes never share one."""
        batch_size = self.trainer.file.interface.batch_size
        parts: list[list[Array]] = []  # The samples that wait for a batch to fill up.
        waiting_count = 0
        reservoir = _Reservoir(generator)  # It has the full batches of the present shapes.
        previous: Arrays | None = None
        for number, source_batch in enumerate(self.source_batches()):
            if previous and previous.interface.sized != source_batch.interface.sized:
                if parts:
                    yield reservoir.short_batch(previous, parts, waiting_count)
                parts, waiting_count, reservoir = [], 0, _Reservoir(generator)
            previous = source_batch
            remaining = source_batch.indices
            while len(remaining):
                room = batch_size - waiting_count
                indices, remaining = remaining[:room], remaining[room:]
                try:
                    # These are copies, because a loader may fill the same memory again.
                    parts.append([array.copy() for array in source_batch.take(indices)])
                except InputError as error:
                    raise InputError(f"Batch {number}: {error}") from None
                waiting_count += len(indices)
                if waiting_count == batch_size:
                    arrays = _join_parts(source_batch, parts)
                    reservoir.add(arrays)
                    parts, waiting_count = [], 0
                    yield Batch(arrays, batch_size, source_batch.interface)
        if parts and previous:
            yield reservoir.short_batch(previous, parts, waiting_count)


def _join_parts(like: Arrays, parts: list[list[Array]]) -> list[Array]:
    if len(parts) == 1:
        return parts[0]
    return [
        np.concatenate(feed_parts) if feed.is_batched else feed_parts[0]
        for feed, feed_parts in zip(like.feeds, zip(*parts, strict=True), strict=True)
    ]


class _Reservoir:
    """Keeps one of a stream's full batches, each with the same probability, to stand for them all in a `Pool`."""

    def __init__(self, generator: random.Random) -> None:
        self._generator = generator
        self._kept: list[Array] = []
        self._batch_count = 0
        self._next_to_keep = 1

    def add(self, arrays: list[Array]) -> None:
        self._batch_count += 1
        if self._batch_count == self._next_to_keep:
            self._kept = arrays
            # Batch n replaces the kept one with the probability 1/n. This draws the next that does.
            self._next_to_keep = int(self._batch_count / (1 - self._generator.random())) + 1

    def short_batch(self, like: Arrays, parts: list[list[Array]], sample_count: int) -> Batch:
        batch_size, kept = like.interface.batch_size, self._kept

        def take(positions: list[int], generator: random.Random) -> list[Array]:
            rows = generator.sample(range(batch_size), len(positions))
            return [array[rows] if feed.is_batched else array for feed, array in zip(like.feeds, kept, strict=True)]

        pool = Pool(self._batch_count * batch_size, take)
        return Batch(_join_parts(like, parts), sample_count, like.interface, None if kept else sample_count, pool)


Data: TypeAlias = Arrays | Stream


def tokens_per_step_of(data: Data) -> float | None:
    """Return the mean number of tokens in a batch, which a language model's loader tells."""
    return getattr(data.source, "tokens_per_step", None) if isinstance(data, Stream) else None


def data_of(
    trainer: Trainer,
    values: Sequence[object],
    argument: str,
    sample_weight: object = None,
    *,
    reader: DataReader | None = None,
    purpose: splits.Purpose = splits.FOR_TRAINING,
) -> Data:
    """Return the data for `values`: an array for each input as `step` takes them, a dataset, or a source of batches.

    `argument` is what messages call it. `purpose` chooses among a dataset's splits.
    """
    reader = reader or DataReader(trainer)
    if values and isinstance(dataset := values[0], Dataset | Samples):
        if len(values) > 1 or sample_weight is not None:
            raise InputError(f"{argument} got a dataset, which has its own labels and weights. Pass it alone.")
        samples = reader.samples(dataset, purpose) if isinstance(dataset, Dataset) else dataset
        data = data_of(trainer, samples.arrays, argument, samples.weights)
        assert isinstance(data, Arrays)
        return replace(data, samples=samples)
    feeds = feeds_of(trainer.file)
    input_count = len(feeds)
    has_sample_weights = sample_weight is not None
    if has_sample_weights:
        feeds += weight_feeds(trainer.file)
    if len(values) == 1 and not (hasattr(values[0], "shape") or isinstance(values[0], Mapping)):
        source = values[0]
        if isinstance(source, str | bytes) or not (isinstance(source, Iterable) or callable(source)):
            raise InputTypeError(
                f"{argument} takes arrays or an iterable of batches, such as a DataLoader, or a dataset of mt.data. "
                f"Got a {type(source).__name__}."
            )
        if not (isinstance(source, tuple | list) and _is_array_per_input(source, input_count)):
            if has_sample_weights and sample_weight is not True:
                raise InputError(
                    f"{argument} got batches, whose order an array of weights cannot follow. "
                    "End each batch with its weights, and pass sample_weight=True."
                )
            return Stream(feeds, trainer, source, argument, has_sample_weights)
        values = source
    sample_weights = sample_weights_by_term(trainer.file.manifest, sample_weight) if has_sample_weights else []
    data = _accept_arrays(trainer.file, reader, feeds, values, sample_weights, argument)
    if not len(data.indices):
        raise InputError(f"{argument} got no samples. It needs at least one.")
    return data


def _accept_arrays(
    file: ModelFile,
    reader: DataReader,
    feeds: list[Feed],
    inputs: Sequence[object],
    sample_weights: Sequence[object],
    argument: str,
) -> Arrays:
    """Match the user's values with the feeds, and check their shapes."""
    input_slots = [feed.slot for feed in feeds[: len(feeds) - len(sample_weights)]]
    values = [*reader.with_class_numbers(match_to_inputs(inputs, input_slots, argument)), *sample_weights]
    interface = file.interface.for_data([values[position] for position in file.interface.feature_positions])
    if interface.sized:  # The features have given the dynamic dimensions their sizes.
        feeds = feeds_of(file, interface)
        if sample_weights:
            feeds += weight_feeds(file, interface)
    arrays = [feed.accept(value) for feed, value in zip(feeds, values, strict=True)]
    lengths = [(feed.slot.info.name, len(array)) for feed, array in zip(feeds, arrays, strict=True) if feed.is_batched]
    distinct_lengths = {length for _, length in lengths}
    if len(distinct_lengths) > 1:
        raise InputError(
            f"{argument} got inputs of different lengths: {dict(lengths)}. Each needs one row for every sample."
        )
    return Arrays(feeds, interface, arrays, range(distinct_lengths.pop()))


def _is_array_per_input(items: Sequence[object], input_count: int) -> bool:
    """Whether it is like (x, y) or ([x1, x2], y), as opposed to a list of batches like [(x, y), (x, y)]."""
    if is_array_list(items):
        return input_count > 1 or len(items) == 1
    if len(items) > 1 and all(is_array_list(item) or isinstance(item, Mapping) for item in items):
        return sum(length_of(item) or 0 for item in items) == input_count
    return not all(isinstance(item, Mapping) or _holds_arrays(item) for item in items)


def _holds_arrays(item: object) -> bool:
    """Whether it is a tuple or a list with arrays in it, as opposed to a nested list of numbers."""
    return isinstance(item, tuple | list) and any(
        getattr(part, "shape", ()) or is_array_list(part) or isinstance(part, Mapping) for part in item
    )


def length_of(value: object) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except TypeError:  # A DataLoader has the method even when its dataset has no length.
        return None
