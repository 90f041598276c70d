"""Maps a subcommand's data files and their options to a dataset, and reads that for its model."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence

from mslite_train.api import datasets
from mslite_train.api.model import Model
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import format_items
from mslite_train.cli import data_options
from mslite_train.cli.common import drop_unset, flag_of, parse_named_number
from mslite_train.data import splits
from mslite_train.data.array_dataset import ArrayDataset
from mslite_train.data.audio_dataset import AudioDataset, audio
from mslite_train.data.audio_files import SOUND_FILES
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import Dataset, Samples, has_validation_split, read_samples
from mslite_train.data.folders import most_common_kind
from mslite_train.data.image_dataset import ImageDataset, images
from mslite_train.data.image_files import IMAGE_FILES
from mslite_train.data.table_dataset import TABLE_SUFFIXES, TableDataset, table
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Metadata
from mslite_train.runtime.open_model import manifest_and_interface_of
from mslite_train.training.batching.reading import targets_of_training_model


def dataset_of(options: argparse.Namespace, paths: Sequence[str]) -> Dataset:
    """Return the dataset of those files, whose kind their names tell."""
    if all(os.path.isdir(path) or IMAGE_FILES.matches(path) or SOUND_FILES.matches(path) for path in paths):
        if most_common_kind(paths, (IMAGE_FILES, SOUND_FILES)) is SOUND_FILES:
            sound_options = drop_unset(**{name: getattr(options, name) for name in data_options.SOUND_OPTIONS})
            return audio(paths, augment=bool(options.augment), **sound_options)
        return images(paths, augment=_image_changes(options))
    suffix = os.path.splitext(paths[0])[1].lower()
    if suffix in TABLE_SUFFIXES or (options.delimiter and suffix not in (".npy", ".npz")):
        if len(paths) > 1:
            raise InputError(f"Data is one table, got {format_items(paths)}. Join them first.")
        names = (*data_options.TABLE_OPTIONS, "sample_weight")
        return table(paths[0], **drop_unset(**{name: getattr(options, name) for name in names}))
    return ArrayDataset(paths, options.sample_weight)


def _image_changes(options: argparse.Namespace) -> bool | dict[str, float]:
    if not options.augment_with:
        return bool(options.augment)
    return dict(parse_named_number("--augment-with", text, "flip=0") for text in options.augment_with)


class SampleReader:
    """Reads data files for one model. With `labelled` it reads labels too, and otherwise only features."""

    def __init__(self, options: argparse.Namespace, model: TrainModel | Model, *, labelled: bool) -> None:
        manifest, interface = manifest_and_interface_of(model)
        targets = []
        if labelled and isinstance(model, Model):
            targets = datasets.targets_of_inference_model(manifest, interface, options.metrics or ())
        elif labelled and isinstance(model, TrainModel):
            targets = targets_of_training_model(trainer_of(model).file)
        self._options = options
        self._kinds_read: set[type[Dataset]] = set()
        self._binding = Binding(manifest, interface, targets, options.class_names)
        stored = manifest.metadata
        self._binding.update_metadata(mean=tuple(options.mean or stored.mean), std=tuple(options.std or stored.std))
        self.classes = self._binding.classes

    @property
    def metadata(self) -> Metadata:
        """The model's metadata, with what the options and the data have added. Later data has to agree with it."""
        return self._binding.metadata

    def has_validation_folder(self, paths: Sequence[str]) -> bool:
        return has_validation_split(dataset_of(self._options, paths), self._binding)

    def read(self, paths: Sequence[str], purpose: splits.Purpose) -> Samples:
        """Read the split of the files that serves `purpose`. Validation data may lack sample weights."""
        return self.read_dataset(dataset_of(self._options, paths), purpose)

    def read_dataset(self, dataset: Dataset, purpose: splits.Purpose) -> Samples:
        self._kinds_read.add(type(dataset))
        samples = read_samples(dataset, self._binding, purpose)
        if self._options.augment_with and not isinstance(dataset, ImageDataset) and purpose == splits.FOR_TRAINING:
            raise InputError("--augment-with is for images. Leave it out.")
        if self._options.augment and not samples.augmentation and purpose == splits.FOR_TRAINING:
            raise InputError("--augment is for images and sounds. Leave it out.")
        if self._options.sample_weight and samples.weights is None and purpose != splits.FOR_VALIDATION:
            raise InputError("A folder has no sample weights. Use --class-weight.")
        return samples

    def check_options_were_used(self, *, exports_scaling: bool = False) -> None:
        """After all data has been read, refuse an option that is for a kind of data that did not come.

        With `exports_scaling`, --mean and --std have a use without images.
        """
        if TableDataset not in self._kinds_read:
            self._check_unset(data_options.TABLE_OPTIONS, "a table")
        if AudioDataset not in self._kinds_read:
            self._check_unset(data_options.SOUND_OPTIONS, "sound")
        if ImageDataset not in self._kinds_read and not exports_scaling:
            self._check_unset(data_options.IMAGE_OPTIONS, "images")

    def _check_unset(self, option_names: Sequence[str], data_kind: str) -> None:
        for name in option_names:
            if getattr(self._options, name) is not None:
                raise InputError(f"{flag_of(name)} is for {data_kind}. Leave it out.")
