"""Reads the data files that a subcommand is given into one array for each input of its model.

`SampleReader` tells tables, images and NumPy files apart, and uses the module for each. The column and class names that
it meets go into the model's metadata, so that later data is matched by name.
"""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TypeVar

import numpy as np

from mslite_train.api.model import Model
from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import format_items
from mslite_train.cli import array_files, columns, data_options, images, splits
from mslite_train.cli.class_mapping import ClassMapping
from mslite_train.cli.common import drop_unset, flag_of
from mslite_train.cli.image_folders import ImageFolder
from mslite_train.cli.labels import Target
from mslite_train.cli.tables import DELIMITERS, Cells, Dialect, Table
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Metadata
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.interface import batch_first, batch_restored
from mslite_train.runtime.open_model import manifest_and_interface_of

T = TypeVar("T")
_INT32_BOUNDS = -(2**31), 2**31 - 1


@dataclass
class Samples:
    """The data that was read."""

    arrays: list[Array]  # One for each of the model's inputs, in their order.
    # Where the features are stored: each image's path, or one entry for the table or for all arrays. Validation data
    # must not share any with the training data.
    sources: set[str]
    weights: Array | None = None
    # Named columns with a text for each sample, which `predict` repeats: file names, or a table's unused columns.
    extra_columns: list[tuple[str, Sequence[str]]] = field(default_factory=list)


def _targets_of_inference_model(model: Model, metrics: Sequence[str]) -> list[Target]:
    """Such a model has no label inputs. Its outputs are taken for classes, unless it or the metrics say otherwise."""
    from mslite_train.training.metrics import CLASSIFICATION_METRICS

    manifest, _ = manifest_and_interface_of(model)
    wants_errors = not CLASSIFICATION_METRICS.keys() >= set(metrics)
    targets = []
    for output in model.outputs:
        name = "labels" if len(model.outputs) == 1 else f"{output.name}_labels"
        classifier = manifest.classifiers.get(output.name)
        holds_numbers = not classifier and (wants_errors or output.name in manifest.regressions)
        is_multi_label = classifier and classifier.axis is None and math.prod(output.shape[1:]) > 1
        if holds_numbers or is_multi_label or len(output.shape) > 2:
            targets.append(Target(name, output.name, output.shape[1:]))
        else:
            targets.append(Target(name, output.name, classes=class_count(manifest, output)))
    return targets


def _find_targets(model: TrainModel | Model, options: argparse.Namespace) -> list[Target]:
    """Describe the labels that the model takes."""
    from mslite_train.training.batching.feeds import BINARY_KERNEL, feeds_of
    from mslite_train.training.metrics import labelled_outputs_of

    manifest, _ = manifest_and_interface_of(model)
    outputs = model.outputs
    if isinstance(model, Model):
        return _targets_of_inference_model(model, options.metrics or ())
    trainer = trainer_of(model)
    pairs = {
        pair.label: pair for pair in labelled_outputs_of(trainer.file)
    }  # Each tells which output a label input belongs to.
    label_feeds = [feed for feed in feeds_of(trainer.file) if feed.is_label]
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
            target = replace(target, classes=class_count(manifest, output), is_binary=feed.loss == BINARY_KERNEL)
        targets.append(target)
    return targets


class SampleReader:
    """Reads data files for one model. With `labelled` it reads labels too, and otherwise only features."""

    def __init__(self, options: argparse.Namespace, model: TrainModel | Model, *, labelled: bool) -> None:
        manifest, interface = manifest_and_interface_of(model)
        self._options = options
        self._feature_positions = list(interface.feature_positions)
        self._features = [interface.input_specs[position] for position in interface.feature_positions]
        self._targets = _find_targets(model, options) if labelled else []
        self._has_read_table = False
        self._has_read_images = False
        stored = manifest.metadata
        self._metadata = replace(stored, mean=tuple(options.mean or stored.mean), std=tuple(options.std or stored.std))
        self.classes = ClassMapping(manifest, model.outputs, options.class_names)

    @property
    def metadata(self) -> Metadata:
        """The model's metadata, with what the options and the data have added. Later data has to agree with it."""
        return replace(self._metadata, class_names=dict(self.classes.names))

    def has_validation_folder(self, paths: Sequence[str]) -> bool:
        return len(paths) == 1 and os.path.isdir(paths[0]) and self._open_folder(paths[0]).has_split(splits.VAL)

    def read(self, paths: Sequence[str], wanted_splits: Sequence[str], *, is_validation: bool = False) -> Samples:
        """Read the first of `wanted_splits` that the files have. Validation data may lack sample weights."""
        if all(os.path.isdir(path) or images.is_image(path) for path in paths):
            self._has_read_images = True
            return self._read_images(paths, wanted_splits, is_validation=is_validation)
        suffix = os.path.splitext(paths[0])[1].lower()
        if suffix in DELIMITERS or (self._options.delimiter and suffix not in (".npy", ".npz")):
            if len(paths) > 1:
                raise InputError(f"Data is one table, got {format_items(paths)}. Join them first.")
            self._has_read_table = True
            return self._read_table(paths[0], is_validation=is_validation)
        return self._read_arrays(paths, wanted_splits, is_validation=is_validation)

    def check_options_were_used(self, *, exports_scaling: bool = False) -> None:
        """After all data has been read, refuse an option that is for a kind of data that did not come.

        With `exports_scaling`, --mean and --std have a use without images.
        """
        if not self._has_read_table:
            self._check_unset(data_options.TABLE_OPTIONS, "a table")
        if not self._has_read_images and not exports_scaling:
            self._check_unset(data_options.IMAGE_OPTIONS, "images")

    def _check_unset(self, option_names: Sequence[str], data_kind: str) -> None:
        for name in option_names:
            if getattr(self._options, name) is not None:
                raise InputError(f"{flag_of(name)} is for {data_kind}. Leave it out.")

    def _in_input_order(self, features: Sequence[T], labels: Sequence[T]) -> list[T]:
        """Merge the items of the feature inputs and of the label inputs into the order of the model's inputs."""
        features_by_position = dict(zip(self._feature_positions, features, strict=True))
        remaining_labels = iter(labels)
        return [
            features_by_position[position] if position in features_by_position else next(remaining_labels)
            for position in range(len(features) + len(labels))
        ]

    def _single_feature_input(self, data_kind: str) -> InputSpec:
        """Return the input that a table or images are to fill, with the batch axis first in its shape."""
        if len(self._features) > 1:
            names = format_items([slot.info.name for slot in self._features])
            raise InputError(f"{data_kind} can fill one input, and the model has {names}. Pass arrays instead.")
        slot = self._features[0]
        if slot.batch_axis is None or -1 in slot.info.shape[1:]:
            raise InputError(
                f"{data_kind} cannot fill {slot.info.name!r}, which has no batch axis or has dynamic dimensions. "
                "Pass arrays."
            )
        placeholder = np.broadcast_to(0, np.abs(slot.info.shape))  # A dynamic batch size, -1, becomes 1.
        return replace(slot, info=replace(slot.info, shape=batch_first(placeholder, slot.batch_axis).shape))

    def _read_arrays(self, paths: Sequence[str], wanted_splits: Sequence[str], *, is_validation: bool) -> Samples:
        feature_names = [slot.info.name for slot in self._features]
        input_names = self._in_input_order(feature_names, [target.name for target in self._targets])
        weights_name = self._options.sample_weight
        data = array_files.read_inputs(paths, input_names, wanted_splits, weights_name)
        weights = data.weights
        if weights_name and weights is None and not is_validation:
            if not weights_name.endswith(".npy"):
                raise InputError(
                    f"{paths[0]} has no array {weights_name!r} for these samples, which --sample-weight names."
                )
            weights = array_files.read_npy(weights_name)
        arrays = list(data.arrays)
        for target in self._targets:
            position = input_names.index(target.name)
            arrays[position] = self._labels_from_array(arrays[position], target)
        source = " and ".join(data.sources[input_names.index(name)] for name in feature_names)
        return Samples(arrays, {source}, weights)

    def _labels_from_array(self, array: Array, target: Target) -> Array:
        labels = np.atleast_1d(array)
        if target.classes and labels.dtype.kind in "US":  # The labels are text or bytes.
            texts = np.char.decode(labels, errors="surrogateescape") if labels.dtype.kind == "S" else labels
            return self.classes.encode_cells(texts.ravel().tolist(), target, lambda row: f"The labels, row {row}")
        if self.classes.is_reordered(target.output):
            return self.classes.renumber(labels, target)
        return array

    def _open_folder(self, path: str) -> ImageFolder:
        return ImageFolder(path, {name for names in self.classes.names.values() for name in names})

    def _read_images(self, paths: Sequence[str], wanted_splits: Sequence[str], *, is_validation: bool) -> Samples:
        slot = self._single_feature_input("Images")
        files: list[str] = []
        labels = []
        if self._targets:
            self._check_folder_gives_labels(paths, is_validation=is_validation)
            files, classes = self._open_folder(paths[0]).labelled_images(wanted_splits)
            labels = [self.classes.encode(classes, self._targets[0], lambda index: f"{files[index]}, by its folder")]
        else:
            for path in paths:
                files += self._open_folder(path).images(wanted_splits) if os.path.isdir(path) else [path]
        if slot.info.dtype.kind == "f" and not (self._metadata.mean or self._metadata.std):
            self._metadata = replace(self._metadata, std=(1.0,))  # An export for raw pixels has to know the scaling.
        pixels = images.read_images(files, slot, self._metadata.mean, self._metadata.std)
        arrays = self._in_input_order([batch_restored(pixels, slot.batch_axis)], labels)
        return Samples(arrays, {os.path.realpath(file) for file in files}, extra_columns=[("file", files)])

    def _check_folder_gives_labels(self, paths: Sequence[str], *, is_validation: bool) -> None:
        if len(paths) > 1 or not os.path.isdir(paths[0]):
            raise InputError(
                f"Labelled images are one folder, with a subfolder for each class. Got {format_items(paths)}."
            )
        if len(self._targets) > 1 or not self._targets[0].classes:
            raise InputError("A folder gives one class for each image, and this model takes other labels. Pass arrays.")
        if self._options.sample_weight and not is_validation:
            raise InputError("A folder of images has no sample weights. Use --class-weight.")

    def _read_table(self, path: str, *, is_validation: bool) -> Samples:
        slot = self._single_feature_input("A table")
        sample_shape = slot.info.shape[1:]
        dialect_options = {item.name: getattr(self._options, item.name) for item in fields(Dialect)}
        table = Table(path, Dialect(**drop_unset(**dialect_options)))
        roles = columns.assign_roles(
            table, self._options, self._metadata, self._targets, math.prod(sample_shape), is_validation=is_validation
        )
        if table.has_header:
            self._metadata = replace(
                self._metadata, columns=table.names_of(roles.features), label_columns=table.names_of(roles.all_labels)
            )
        extra_columns = []
        if not self._targets:
            extra_columns = sorted(set(range(len(table.columns))) - set(roles.features))

        cells = table.read_cells(numeric=[*roles.features, *roles.weights], textual=[*roles.all_labels, *extra_columns])
        labels = [
            self._labels_from_table(table, cells, label_columns, target)
            for label_columns, target in zip(roles.labels, self._targets, strict=True)
        ]
        features = _features_from_table(table, cells, roles.features, slot).reshape(-1, *sample_shape)
        return Samples(
            arrays=self._in_input_order([batch_restored(features, slot.batch_axis)], labels),
            sources={os.path.realpath(path)},
            weights=cells.numbers[:, -1] if roles.weights else None,
            extra_columns=[(table.columns[column], cells.texts[column]) for column in extra_columns],
        )

    def _labels_from_table(self, table: Table, cells: Cells, label_columns: Sequence[int], target: Target) -> Array:
        if target.classes and len(label_columns) == 1:
            (column,) = label_columns
            return self.classes.encode_cells(
                cells.texts[column],
                target,
                lambda index: table.locate(cells.rows[index], column),
                table.dialect.decimal,
            )
        numbers = [
            [table.parse_cell(cells.texts[column][index], row, column) for column in label_columns]
            for index, row in enumerate(cells.rows)
        ]
        labels = self.classes.renumber(np.reshape(numbers, (-1, *target.shape)), target)
        return batch_restored(labels, target.axis)


def _features_from_table(table: Table, cells: Cells, feature_columns: Sequence[int], slot: InputSpec) -> Array:
    """Return the features, which are the first numeric columns. For an integer input, their values are checked."""
    values = cells.numbers[:, : len(feature_columns)]
    if slot.info.dtype.kind == "f":
        return values.astype(np.float32)
    low, high = slot.bounds or _INT32_BOUNDS
    if slot.index_limit:  # The input indexes an embedding.
        low, high = 0, slot.index_limit - 1
    is_invalid = (values % 1 != 0) | (values < low) | (values > high)
    if is_invalid.any():
        sample, feature = np.argwhere(is_invalid)[0]
        raise InputError(
            f"{table.locate(cells.rows[sample], feature_columns[feature])}, has {values[sample, feature]:.15g}, "
            f"and the model takes integers from {int(low)} to {int(high)}."
        )
    return values.astype(np.int64)
