"""Keeps the classes of a dataset in step with those of its model.

Class names come from the model, from --class-names, or from the first data that is read. If --class-names lists the
model's classes in another order, the class numbers in the data follow that order, and are translated to the model's.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.data.labels import ClassLookup, Target, check_no_missing_labels, encode_labels, merge_class_names
from mslite_train.data.text import normalize_name, parse_number
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime.arrays import Array, TensorInfo
from mslite_train.runtime.class_names import class_count


class ClassMapping:
    """The class names of a model's outputs, and how the data's labels map to its class numbers.

    `names` has the names by output. It starts as the model's, and gains those that --class-names or the data supply.
    """

    def __init__(self, manifest: Manifest, outputs: Sequence[TensorInfo], listed_names: Sequence[str] | None) -> None:
        """`listed_names` is the value of --class-names."""
        self.names = dict(manifest.metadata.class_names)
        # At most one entry, for the output that --class-names reorders: the model's number for each of the data's.
        self._orders: dict[str, list[int]] = {}
        self._guessed_names: tuple[str, ...] = ()  # Names that were taken from the data, in sorted order.
        if listed_names:
            self._apply_listed_names(manifest, outputs, listed_names)

    def _apply_listed_names(self, manifest: Manifest, outputs: Sequence[TensorInfo], listed: Sequence[str]) -> None:
        """The names are for the output that has them all already, or else for the one with as many classes."""
        classifiers = [output for output in outputs if output.name in manifest.classifiers]
        counts = {output.name: class_count(manifest, output) for output in classifiers or outputs}
        with_these_names = [output for output, names in self.names.items() if _has_all(names, listed)]
        with_this_count = [output for output, count in counts.items() if count == len(listed)]
        candidates = with_these_names or with_this_count
        has_duplicates = len({normalize_name(name) for name in listed}) < len(listed)
        if len(candidates) != 1 or has_duplicates:
            raise InputError(
                f"--class-names needs a different name for each class of one output, got {format_items(listed)}. "
                f"The numbers of classes are {counts}."
            )
        (output,) = candidates
        if not with_these_names:
            self.names[output] = merge_class_names(self.names.get(output, ()), listed)
        lookup = ClassLookup(self.names[output])
        numbers = [lookup.find(name) for name in listed]
        order = [number for number in numbers if number is not None]
        if order != list(range(len(order))):
            self._orders[output] = order

    def is_reordered(self, output: str) -> bool:
        """Whether the data's class numbers for that output differ from the model's."""
        return output in self._orders

    def check_not_reordered(self) -> None:
        """Refuse another order, for a result that can only have the classes in the model's own, such as raw scores."""
        if self._orders:
            (output,) = self._orders
            raise InputError(
                f"--class-names cannot reorder the output {output!r}, whose classes are "
                f"{format_items(self.names[output])}. Leave it out, or list them in that order."
            )

    def resolve(self, text: str) -> str | int:
        """Return the class that the user means by `text`: its name as the model has it, or else the model's number.

        Text that is neither a name nor a class number is returned as it is.
        """
        lookups = {output: ClassLookup(names) for output, names in self.names.items()}
        for output, lookup in lookups.items():
            number = lookup.find(text)
            if number is not None:
                return self.names[output][number]
        if not text.isdecimal() or not all(lookup.accepts_class_numbers for lookup in lookups.values()):
            return text
        number = int(text)
        order = next(iter(self._orders.values()), [])  # It is empty unless --class-names reorders an output.
        return order[number] if number < len(order) else number

    def encode(self, texts: Sequence[str], target: Target, locate: Callable[[int], str], decimal: str = ".") -> Array:
        """Return the model's class number for each label, and adopt any class names that the labels bring.

        `locate(index)` says for an error message where a label stands. `decimal` is the data's decimal mark.
        """
        old_names = self.names.get(target.output, ())
        labels, names = encode_labels(texts, target, old_names, locate, decimal)
        lookup = ClassLookup(names)
        if self.is_reordered(target.output) and all(lookup.find(text, decimal) is None for text in set(texts)):
            return self.renumber(labels, target)  # No label is a name, so they are all class numbers.
        if names and names != old_names:
            self.names[target.output] = names
            are_class_numbers = all(parse_number(name, decimal) == number for number, name in enumerate(names))
            self._guessed_names = () if are_class_numbers else names
        return labels

    def encode_cells(
        self, cells: Sequence[str], target: Target, locate: Callable[[int], str], decimal: str = "."
    ) -> Array:
        """Like `encode`, for labels from a table or an array. Unlike a folder's name, these can be missing values."""
        check_no_missing_labels(cells, self.names.get(target.output, ()), locate)
        return self.encode(cells, target, locate, decimal)

    def renumber(self, labels: Array, target: Target) -> Array:
        """Translate class numbers from the order of --class-names to the model's, if the two differ."""
        order = self._orders.get(target.output)
        if not order:
            return labels
        is_ignored = labels == target.ignored
        are_in_range = (np.isin(labels, range(len(order))) | is_ignored).all()
        has_one_per_sample = labels.size == len(labels)
        if not (target.classes and has_one_per_sample and are_in_range):
            raise InputError(
                f"--class-names lists the model's classes in another order, so the labels must be names, or one number "
                f"from 0 to {len(order) - 1} for each sample. "
                f"The model's are {format_items(self.names[target.output])}."
            )
        return np.where(is_ignored, labels, np.take(order, labels.astype(int), mode="clip"))

    def warn_if_order_was_guessed(self) -> None:
        if self._guessed_names:
            warnings.warn(
                f"The model has no class names, so its classes are taken to be {format_items(self._guessed_names)}, "
                f"in that order. For another, use {Option.CLASS_NAMES}.",
                stacklevel=1,
            )


def _has_all(class_names: Sequence[str], wanted: Sequence[str]) -> bool:
    lookup = ClassLookup(class_names)
    return all(lookup.find(name) is not None for name in wanted)
