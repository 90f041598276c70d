"""`Binding`: what a dataset needs to know of the model that it feeds, and what the model learns of the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.data.class_mapping import ClassMapping
from mslite_train.data.labels import Target
from mslite_train.errors import InputError, InputTypeError, Option
from mslite_train.formats.msfile.manifest import Manifest, Metadata
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.runtime.interface import Interface, batch_first, batch_restored

T = TypeVar("T")


class Binding:
    """One model, as the datasets of one call see it. Without `targets`, they give no labels.

    It starts with the model's metadata, and gains the class names, columns and scaling that the data brings. So the
    validation data is read as the training data was. The model itself is not changed.
    """

    def __init__(
        self, manifest: Manifest, interface: Interface, targets: Sequence[Target], class_names: Sequence[str] | None
    ) -> None:
        self._feature_positions = list(interface.feature_positions)
        self._metadata = manifest.metadata
        self.features = [interface.input_specs[position] for position in interface.feature_positions]
        self.targets = list(targets)
        self.classes = ClassMapping(manifest, interface.outputs, class_names)

    @property
    def metadata(self) -> Metadata:
        return replace(self._metadata, class_names=dict(self.classes.names))

    def update_metadata(self, **fields: Any) -> None:
        """Set those fields of `metadata`. The class names come through `classes`."""
        self._metadata = replace(self._metadata, **fields)

    def in_input_order(self, features: Sequence[T], labels: Sequence[T]) -> list[T]:
        """Merge the items of the feature inputs and of the label inputs into the order of the model's inputs."""
        features_by_position = dict(zip(self._feature_positions, features, strict=True))
        remaining_labels = iter(labels)
        return [
            features_by_position[position] if position in features_by_position else next(remaining_labels)
            for position in range(len(features) + len(labels))
        ]

    def features_among(self, inputs: Sequence[T]) -> list[T]:
        """Return the items of the feature inputs, of an item for each input and perhaps labels after those."""
        if len(inputs) == len(self.features):
            return list(inputs)
        return [inputs[position] for position in self._feature_positions]

    def single_input(self, data_kind: str) -> InputSpec:
        """Return the input that data such as "Images" is to fill, with the batch axis first in its shape."""
        if len(self.features) > 1:
            names = format_items([slot.info.name for slot in self.features])
            raise InputError(f"{data_kind} can fill one input, and the model has {names}. Pass arrays instead.")
        slot = self.features[0]
        if slot.batch_axis is None or -1 in slot.info.shape[1:]:
            raise InputError(
                f"{data_kind} cannot fill {slot.info.name!r}, which has no batch axis or has dynamic dimensions. "
                "Pass arrays."
            )
        placeholder = np.broadcast_to(0, np.abs(slot.info.shape))  # A dynamic batch size, -1, becomes 1.
        return replace(slot, info=replace(slot.info, shape=batch_first(placeholder, slot.batch_axis).shape))

    def input_arrays(self, features: Array, labels: Sequence[Array]) -> list[Array]:
        """Return the arrays of `Samples`, given that of `single_input` with its batch axis first, and each target's."""
        return self.in_input_order([batch_restored(features, self.features[0].batch_axis)], labels)

    def class_numbers(self, texts: Array, target: Target, *, names_classes: bool) -> Array:
        """Return `labels_from_array`. Without `names_classes`, the model has to know the names already."""
        if not target.classes:
            raise InputTypeError(f"The labels {target.name!r} are text, and the model takes numbers there.")
        if not names_classes and not self.classes.names.get(target.output):
            raise InputTypeError(
                f"The labels {target.name!r} are text, and the model has no class names. "
                f"Pass class numbers, or name its classes with {Option.CLASS_NAMES}."
            )
        known_names = self.classes.names.get(target.output)
        labels = self.labels_from_array(texts, target)
        if not names_classes and self.classes.names[target.output] != known_names:
            raise InputError(
                f"The labels {target.name!r} have a class that is not yet among the model's, "
                f"{format_items(known_names or ())}. Name it with {Option.CLASS_NAMES}."
            )
        return labels

    def labels_from_array(self, array: Array, target: Target) -> Array:
        labels = np.atleast_1d(array)
        if target.classes and labels.dtype.kind in "US":  # The labels are text or bytes.
            texts = np.char.decode(labels, errors="surrogateescape") if labels.dtype.kind == "S" else labels
            return self.classes.encode_cells(texts.ravel().tolist(), target, lambda row: f"The labels, row {row}")
        if self.classes.is_reordered(target.output):
            return self.classes.renumber(labels, target)
        return array
