"""Mixes a replay memory into the training data, and updates the memory when the run has ended.

A sample is known by a digest of its features. So none is kept or mixed in twice, and none that the run validates on.
Nor is a window mixed in that overlaps a validation window.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import math
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.data.dataset import Samples
from mslite_train.data.labels import Target
from mslite_train.data.replay import DEFAULT_PER_CLASS, Replay
from mslite_train.errors import InputError, InputTypeError, Option, UnsupportedError
from mslite_train.formats.msfile.manifest import Metadata, placeholder_class_name
from mslite_train.formats.replay_file import Memory, Record, ReplayFileError, StoredClass, read_memory, write_memory
from mslite_train.limits import MAX_REPLAY_BYTES
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import check_writable
from mslite_train.system.lazy_samples import is_slow_to_read, lazy_samples
from mslite_train.training.batching.data import Arrays, Data, Stream
from mslite_train.training.batching.feeds import blocks_of, take_samples
from mslite_train.training.batching.reading import targets_of_training_model
from mslite_train.training.replay.choosing import Descriptions, choose_samples, describe_samples
from mslite_train.training.replay.overlaps import find_overlapping
from mslite_train.training.resuming.lock import lock_file

_ClassKey: TypeAlias = int | StoredClass  # A class's number, or the memory's record of one that the model lacks.
_SamplesByClass: TypeAlias = defaultdict[_ClassKey, dict[int, int]]  # The position of each sample, by its digest.

_NO_CLASS = -1  # For a label that the loss ignores.
_DIGEST_BYTES = 12
# The fields that give a sample's values their meaning. How windows were cut does not, so a day may have another stride.
_INPUT_METADATA = ("columns", "mean", "std", "sample_rate")
_MAX_LISTED_CLASSES = 5


@contextlib.contextmanager
def open_replay(replay: object, file: ModelFile, data: Data, validation: Data | None) -> Iterator[ReplayRun]:
    """Yield the memory for one call of `fit`, which holds its file. Nothing is changed before `ReplayRun.remember`."""
    if not isinstance(replay, Replay):
        raise InputTypeError(f"replay must be an mt.Replay, such as mt.Replay('memory.npz'), got {replay!r}.")
    if not isinstance(data, Arrays):
        raise InputError(f"{Option.REPLAY} works on arrays or a dataset, and not on batches.")
    if isinstance(validation, Stream) and validation.is_one_shot:
        raise InputError(f"{Option.REPLAY} has to read the validation data first, so that cannot be a generator.")
    with lock_file(replay.path, "replay memory"):
        check_writable(replay.path)
        yield ReplayRun(replay, file, data, validation)


class ReplayRun:
    """The memory and the call's own samples, both sorted into the model's classes."""

    def __init__(self, replay: Replay, file: ModelFile, data: Arrays, validation: Data | None) -> None:
        self._path = replay.path
        self._data = data
        self._target = _single_target(file, data)
        self._features = list(file.interface.feature_positions)
        self._label = next(position for position, feed in enumerate(data.feeds) if feed.is_label)
        metadata = file.manifest.metadata
        self._metadata = _metadata_of_inputs(metadata)
        self._windows = metadata.windows
        names = metadata.class_names.get(self._target.output) or [None] * (self._target.classes or 0)
        self._classes = [
            StoredClass(None if name == placeholder_class_name(number) else name, number)
            for number, name in enumerate(names)
        ]
        self._memory = self._read_memory()
        self._per_class = replay.per_class or self._memory.record.per_class
        self._class_of_stored = self._match_classes()

        self._own_classes = self._read_own_classes()
        self._offered: _SamplesByClass = defaultdict(dict)  # The call's own samples that the memory may keep.
        self._kept: _SamplesByClass = defaultdict(dict)
        self._recalled: defaultdict[int, list[int]] = defaultdict(list)  # By class, the memory's samples that train.
        self._sort_samples(validation)
        self._keys = list(dict.fromkeys([*self._kept, *self._offered]))
        self._check_size()

    def _sort_samples(self, validation: Data | None) -> None:
        own_digests = self._digests_of(self._data)
        validation_digests = set(self._digests_of(validation)) if validation else set()
        # Of two equal samples, the later one counts. So does the call's own against the memory's, to correct a label.
        positions = {digest: position for position, digest in enumerate(own_digests)}
        for digest, position in positions.items():
            if self._own_classes[position] != _NO_CLASS and digest not in validation_digests:
                self._offered[int(self._own_classes[position])][digest] = position
        is_overlapping = self._find_overlapping(validation)
        for row, digest in enumerate(_digests(self._memory.features)):
            key = self._class_of_stored[self._memory.labels[row]]
            if digest in positions and int(self._own_classes[positions[digest]]) != key:
                continue
            self._kept[key][digest] = row
            is_validated = digest in validation_digests or is_overlapping[row]
            if isinstance(key, int) and digest not in positions and not is_validated:
                self._recalled[key].append(row)

    def _find_overlapping(self, validation: Data | None) -> Array:
        """Return for each sample of the memory whether it is a window that shares rows with a validation window."""
        stored, windows = self._memory.features[0], self._windows
        if not (validation and windows and len(stored)) or stored[0].size % windows.size:
            return np.zeros(len(stored), bool)
        batches = (batch.arrays[self._features[0]] for batch in validation.batches())
        return find_overlapping(stored, batches, windows.size)

    # Reading

    def _read_memory(self) -> Memory:
        slots = [self._data.feeds[position].slot.info for position in self._features]
        empty = [np.empty((0, *info.shape[1:]), info.dtype) for info in slots]
        if not os.path.exists(self._path):
            return Memory(Record(DEFAULT_PER_CLASS, (), len(empty), self._metadata), np.empty(0, np.int32), empty)
        try:
            memory = read_memory(self._path)
        except ReplayFileError as error:
            raise self._refusal(str(error)) from None
        stored, wanted = _shapes_of(memory.features), _shapes_of(empty)
        if stored != wanted:
            raise self._refusal(f"it is for another model's inputs. Its samples are {stored}, and these are {wanted}")
        for name in self._metadata.keys() & memory.record.metadata.keys():
            if (value := memory.record.metadata[name]) != self._metadata[name]:
                difference = f"Its samples have the {name} {value}, and these {self._metadata[name]}"
                raise self._refusal(f"it is for another model's inputs. {difference}")
        return memory

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{self._path} cannot be the replay memory: {reason}. It is untouched.")

    def _match_classes(self) -> list[_ClassKey]:
        """Return the model's number for each class of the memory, or that class itself if the model lacks it."""
        stored = self._memory.record.classes
        numbers = {entry.name: entry.number for entry in self._classes if entry.name is not None}
        names = [entry.name for entry in stored if entry.name is not None]
        if names and numbers.keys().isdisjoint(names):
            raise self._refusal(
                f"it has the classes {format_items(names, _MAX_LISTED_CLASSES)}, and the model has none of those "
                "names. Name the model's classes first, or use another file"
            )
        for entry in stored:
            if entry.name is None and entry.number >= len(self._classes):
                raise self._refusal(f"it has the class {entry.number}, and the model has {len(self._classes)} classes")
        return [entry.number if entry.name is None else numbers.get(entry.name, entry) for entry in stored]

    def _take(self, position: int, samples: Array) -> Array:
        """Return those of the call's own samples for the feed at `position`, as the model takes them."""
        data = self._data
        indices = samples + data.indices.start if isinstance(data.indices, range) else data.indices[samples]
        return data.feeds[position].convert(take_samples(data.arrays[position], indices), indices)

    def _read_own_classes(self) -> Array:
        blocks = []
        for samples in blocks_of(self._data.arrays[self._label], np.arange(len(self._data.indices))):
            labels = self._take(self._label, samples).reshape(len(samples), -1)
            if labels.dtype.kind != "f":
                blocks.append(np.where(labels[:, 0] == self._target.ignored, _NO_CLASS, labels[:, 0]))
                continue
            classes = labels.argmax(1) if labels.shape[1] > 1 else np.rint(labels[:, 0]).astype(int)
            if not np.array_equal(self._labels_for(classes).reshape(labels.shape), labels):
                raise InputError(f"{Option.REPLAY} needs one class for each sample, and got soft or several labels.")
            blocks.append(classes)
        return np.concatenate(blocks)

    def _labels_for(self, classes: Array) -> Array:
        feed = self._data.feeds[self._label]
        shape = feed.slot.info.shape[1:]
        return feed.convert(classes.reshape(-1, *shape) if math.prod(shape) == 1 else classes, None)

    def _digests_of(self, data: Data) -> list[int]:
        """Return that of each sample, in their order, and without augmentation."""
        return [
            digest
            for batch in data.batches()
            for digest in _digests([batch.arrays[position] for position in self._features])
        ]

    def _check_size(self) -> None:
        sample_bytes = sum(math.prod(array.shape[1:]) * array.itemsize for array in self._memory.features)
        count = sum(min(len(self._kept[key] | self._offered[key]), self._per_class) for key in self._keys)
        if count * sample_bytes > MAX_REPLAY_BYTES:
            raise InputError(
                f"The replay memory would have {count} samples of {sample_bytes} bytes, and its limit is "
                f"{MAX_REPLAY_BYTES} bytes. Lower {Option.PER_CLASS}."
            )

    # Training

    def check_classes_train(self) -> None:
        """Refuse one class alone, as a mistyped memory's path would give. With more, warn of those that are missing."""
        present = {*self._recalled, *np.unique(self._own_classes).tolist()}
        missing = [entry.name or str(entry.number) for entry in self._classes if entry.number not in present]
        if not missing:
            return
        problem = (
            f"Neither the data nor the replay memory {self._path} has a sample to train on of the classes "
            f"{format_items(missing, _MAX_LISTED_CLASSES)}, so the model forgets what it knows of them. "
            f"Fill the memory first, with {Option.REPLAY} in the call that has their samples."
        )
        if len(present - {_NO_CLASS}) == 1:
            raise InputError(problem)
        warnings.warn(problem, stacklevel=4)  # That is the user's call of fit.

    def mixed_data(self) -> Arrays:
        """Return the data of an epoch: all samples, repeated until each class has as many as the largest."""
        if not self._recalled:
            return self._data
        own_count = len(self._data.indices)
        members = {
            number: np.flatnonzero(self._own_classes == number) for number in np.unique(self._own_classes).tolist()
        }
        for number, rows in self._recalled.items():
            members[number] = np.concatenate([members.get(number, np.empty(0, int)), np.array(rows) + own_count])
        members.pop(_NO_CLASS, None)
        numbers = sorted(members)
        # All batches are full. A last step on a sample or two would undo much of so short an epoch.
        batch_size = self._data.interface.batch_size
        count = math.ceil(len(numbers) * max(map(len, members.values())) / batch_size) * batch_size
        rounds = math.ceil(count / len(numbers))
        # The classes take turns, so that batches are balanced without shuffling too.
        order = np.stack([np.resize(members[number], rounds) for number in numbers], 1).ravel()
        return self._with_augmentation(self._as_arrays(order[:count], np.tile(numbers, rounds)[:count]))

    def _with_augmentation(self, mixed: Arrays) -> Arrays:
        """Change the dataset's samples just as the memory's, or the kind of change would tell new classes from old."""
        augmentation = self._data.augmentation
        if augmentation is None:
            return mixed
        features = mixed.arrays[self._features[0]]

        def read(positions: Array, generators: Sequence[np.random.Generator]) -> Array:
            return augmentation.change(take_samples(features, positions), generators)

        return replace(mixed, samples=Samples(mixed.arrays, set(), augmentation=augmentation._replace(read=read)))

    def _as_arrays(self, samples: Array, classes: Array) -> Arrays:
        """Return those samples with those labels. The memory's samples are numbered after the call's own."""
        data = self._data
        own_count = len(data.indices)

        def read(position: int, rows: Array) -> Array:
            if position == self._label:
                return self._labels_for(classes[rows])
            info = data.feeds[position].slot.info
            chosen = samples[rows]
            is_own = chosen < own_count
            result = np.ones((len(chosen), *info.shape[1:]), info.dtype)  # The memory's sample weights stay 1.
            if is_own.any():
                result[is_own] = self._take(position, chosen[is_own])
            if position in self._features:
                result[~is_own] = self._memory.features[self._features.index(position)][chosen[~is_own] - own_count]
            return result

        arrays = []
        for position, (feed, array) in enumerate(zip(data.feeds, data.arrays, strict=True)):
            shape = (len(samples), *feed.slot.info.shape[1:])
            read_input = functools.partial(read, position)
            arrays.append(lazy_samples(read_input, shape, feed.slot.info.dtype, is_slow=is_slow_to_read(array)))
        return Arrays(data.feeds, data.interface, arrays, range(len(samples)))

    # Writing

    def _numbers_of(self, key: _ClassKey, digests: Sequence[int]) -> Array:
        """Return the numbers that `_as_arrays` has for those samples of one class."""
        kept, offered, own_count = self._kept[key], self._offered[key], len(self._data.indices)
        return np.array([own_count + kept[digest] if digest in kept else offered[digest] for digest in digests], int)

    def _describe(self, trainer: Trainer, key: _ClassKey, digests: Sequence[int]) -> Descriptions:
        data = self._as_arrays(self._numbers_of(key, digests), np.zeros(len(digests), int))
        return describe_samples(trainer, data, self._target.output, key if isinstance(key, int) else None)

    def remember(self, trainer: Trainer) -> None:
        """Write the memory with the samples that it keeps now, which depends on what the model makes of them."""
        chosen = []
        for key in self._keys:
            describe = functools.partial(self._describe, trainer, key)
            digests = choose_samples(self._kept[key], self._offered[key], self._per_class, describe)
            chosen.append(self._numbers_of(key, digests))
        labels = np.repeat(np.arange(len(chosen)), [len(numbers) for numbers in chosen])
        data = self._as_arrays(np.concatenate([np.empty(0, int), *chosen]), np.zeros_like(labels))
        features = [np.empty((len(labels), *array.shape[1:]), array.dtype) for array in self._memory.features]
        for position, array in zip(self._features, features, strict=True):
            for rows in blocks_of(array, np.arange(len(labels))):
                array[rows] = data.arrays[position][rows]
        classes = tuple(self._classes[key] if isinstance(key, int) else key for key in self._keys)
        record = Record(self._per_class, classes, len(features), self._memory.record.metadata | self._metadata)
        write_memory(self._path, Memory(record, labels, features))


def _single_target(file: ModelFile, data: Arrays) -> Target:
    targets = targets_of_training_model(file)
    if len(targets) != 1 or not targets[0].classes or not all(feed.is_batched for feed in data.feeds):
        raise UnsupportedError(
            f"{Option.REPLAY} needs a classifier with one class for each sample, and inputs that all have a batch axis."
        )
    return targets[0]


def _metadata_of_inputs(metadata: Metadata) -> dict[str, Any]:
    """Return the JSON of what the metadata knows of the inputs. Images without a scaling have the neutral one."""
    fields = asdict(metadata) | {"mean": metadata.mean or (0,), "std": metadata.std or (1,)}
    known = {name: fields[name] for name in _INPUT_METADATA if fields[name]}
    return dict(json.loads(json.dumps(known)))


def _shapes_of(features: Sequence[Array]) -> str:
    return " and ".join(f"{array.dtype}{list(array.shape[1:])}" for array in features)


def _digests(features: Sequence[Array]) -> Iterator[int]:
    for sample in zip(*features, strict=True):
        digest = hashlib.blake2b(digest_size=_DIGEST_BYTES)
        for array in sample:
            digest.update(array.tobytes())
        yield int.from_bytes(digest.digest(), "little")
