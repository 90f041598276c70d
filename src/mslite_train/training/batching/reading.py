"""Reads the datasets and the class names that one call of a training model is given."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from dataclasses import replace

from mslite_train.data import splits
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import Dataset, Samples, has_validation_split, read_samples
from mslite_train.data.labels import Target, as_text_array
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import Metadata
from mslite_train.runtime import class_names
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.feeds import BINARY_KERNEL, feeds_of
from mslite_train.training.metrics import labelled_outputs_of


class DataReader:
    """It binds to the model only when a dataset or a class name comes. The model's own metadata is not changed.

    With `names_classes`, labels may name the classes that have no name yet. `checkpoint` is one that the call will
    resume if it exists. The data must then mean what it meant for those weights.
    """

    def __init__(self, trainer: Trainer, *, names_classes: bool = False, checkpoint: str | None = None) -> None:
        self._trainer = trainer
        self._names_classes = names_classes
        self._checkpoint = checkpoint
        self._training_sources: set[str] = set()

    @functools.cached_property
    def binding(self) -> Binding:
        file = self._trainer.file
        manifest = replace(file.manifest, metadata=self._initial_metadata())
        return Binding(manifest, file.interface, targets_of_training_model(file), None)

    def _initial_metadata(self) -> Metadata:
        trainer = self._trainer
        if self._checkpoint is None or not os.path.exists(self._checkpoint):
            return trainer.file.manifest.metadata
        from mslite_train.training.storage.checkpoint import open_checkpoint

        with open_checkpoint(self._checkpoint, trainer) as saved:
            metadata = class_names.adopted_metadata(trainer, saved.metadata)
        return replace(metadata, class_names={**metadata.class_names, **class_names.user_class_names(trainer)})

    @property
    def metadata(self) -> Metadata | None:
        """The model's metadata with what the data has added, or None if the data was only numbers."""
        return self.binding.metadata if "binding" in vars(self) else None

    def has_validation_split(self, data: object) -> bool:
        return isinstance(data, Dataset) and has_validation_split(data, self.binding)

    def samples(self, dataset: Dataset, purpose: splits.Purpose) -> Samples:
        before = self.binding.metadata
        samples = read_samples(dataset, self.binding, purpose)
        after = self.binding.metadata
        if purpose == splits.FOR_TRAINING:
            self._training_sources = samples.sources
        elif purpose == splits.FOR_TESTING:
            self.binding.classes.warn_if_order_was_guessed()
        elif shared_sources := samples.sources & self._training_sources:
            raise InputError(
                f"{min(shared_sources)} would be both trained and validated on. "
                f"Pass other data, or use {Option.VALIDATION_SPLIT}."
            )
        elif (before.mean or before.std) and (before.mean, before.std) != (after.mean, after.std):
            raise InputError(
                f"The validation data has another {Option.MEAN} or {Option.STD} than the training data. Leave them out."
            )
        return samples

    def with_class_numbers(self, values: Sequence[object]) -> list[object]:
        """Return a value for each of the model's inputs, with class numbers in place of labels that are text."""
        interface = self._trainer.file.interface
        encoded = list(values)
        for position, info in enumerate(interface.inputs):
            texts = None if position in interface.feature_positions else as_text_array(values[position])
            if texts is None:
                continue
            target = next(target for target in self.binding.targets if target.name == info.name)
            encoded[position] = self.binding.class_numbers(texts, target, names_classes=self._names_classes)
        return encoded


def targets_of_training_model(file: ModelFile) -> list[Target]:
    """Describe the labels that the model takes."""

    outputs = file.interface.outputs
    pairs = {pair.label: pair for pair in labelled_outputs_of(file)}  # Each has the output of a label input.
    label_feeds = [feed for feed in feeds_of(file) if feed.is_label]
    targets = []
    for position, feed in enumerate(label_feeds):
        info = feed.slot.info
        pair = pairs.get(position)
        output = outputs[pair.output if pair else 0]
        target = Target(info.name, output.name, info.shape[1:], feed.axis or 0, ignored=feed.slot.ignored_label)
        is_classifier = pair and pair.class_reader
        # One class can stand for a label that is a single number, or a one-hot vector.
        takes_one_class = target.size == 1 or (feed.loss and len(target.shape) == 1)
        if is_classifier and takes_one_class:
            target = replace(target, classes=class_count(file.manifest, output), is_binary=feed.loss == BINARY_KERNEL)
        targets.append(target)
    return targets
