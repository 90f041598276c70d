"""Turns labels that are text, from a table, an array or folder names, into the class numbers that a model takes.

A label can be a class's name or its number, and a name can itself look like a number, such as 007. The rules that tell
these apart are in docs/reference/data-files.md, under "Class names".
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

import numpy as np

from mslite_train.arguments import format_items, suggest_names
from mslite_train.data.text import normalize_name, parse_number, to_python_notation
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import placeholder_class_name
from mslite_train.runtime.arrays import Array

# What spreadsheets, R and pandas write for a value that is missing.
_MISSING_MARKERS = {"", "?", "-", "#n/a", "n/a", "na", "nan", "null", "<na>"}


@dataclass(frozen=True)
class Target:
    """One of the model's label inputs."""

    name: str
    output: str  # The name of the output that these labels are for.
    shape: tuple[int, ...] = ()  # The shape of one sample's label.
    axis: int = 0  # The input's batch axis.
    classes: int | None = None  # The number of classes, if a sample's label can be given as one class.
    ignored: int | None = None  # A label value that the loss skips.
    is_binary: bool = False  # Whether it is a yes or a no, so that a probability between 0 and 1 is a label too.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def as_text_array(labels: object) -> Array | None:
    """Return the labels as an array if they are text, such as a list of names or a data frame's column."""
    try:
        array = np.asarray(labels)
    except (ValueError, TypeError, RuntimeError):
        return None  # They are checked as numbers later.
    if array.dtype.kind in "US":
        return array
    if array.dtype.kind not in "OT" or not any(isinstance(label, str) for label in array.flat):
        return None
    return np.array(["" if label is None else str(label) for label in array.flat])


def is_missing(cell: str) -> bool:
    return normalize_name(cell).casefold() in _MISSING_MARKERS


def check_no_missing_labels(cells: Sequence[str], class_names: Sequence[str], locate: Callable[[int], str]) -> None:
    """Refuse a cell that is empty or says something like NA, unless a class has that name."""
    known_names = {normalize_name(name) for name in class_names}
    for cell in dict.fromkeys(cells):
        text = normalize_name(cell)
        if text not in known_names and is_missing(text):
            fault = f"has {text!r}, which stands for a missing label" if text else "is empty"
            raise InputError(f"{locate(cells.index(cell))}, {fault}. Fill it, or remove the row.")


def merge_class_names(model_names: Sequence[str], listed_names: Sequence[str]) -> tuple[str, ...]:
    """Return the model's class names, renamed by those that the user has listed.

    A listed name that the model has keeps its class number. The others replace the unlisted names, in order.
    """
    if not model_names:
        return tuple(listed_names)
    known = {normalize_name(name) for name in model_names}
    listed = {normalize_name(name) for name in listed_names}
    new_names = (name for name in listed_names if normalize_name(name) not in known)
    return tuple(name if normalize_name(name) in listed else next(new_names, name) for name in model_names)


def _exact_value(text: str, decimal: str = ".") -> Decimal | None:
    """Return the number that `text` is, if any. It is exact, so that long ids such as article numbers stay apart."""
    if parse_number(text, decimal) is None:
        return None
    try:
        return Decimal(to_python_notation(text, decimal))
    except InvalidOperation:
        return None


class ClassLookup:
    """Finds a class's number by its name. A name that is a number also matches by value: spreadsheets make 7 of 007."""

    def __init__(self, names: Sequence[str]) -> None:
        self._by_name = {normalize_name(name): number for number, name in enumerate(names)}
        values = [_exact_value(name) for name in names]
        counts = Counter(values)
        self._by_value = {
            value: number for number, value in enumerate(values) if value is not None and counts[value] == 1
        }
        # A number in the data can be a class number only if no class is named for a number other than its own.
        self.accepts_class_numbers = all(value in (None, number) for number, value in enumerate(values))

    def find(self, text: str, decimal: str = ".") -> int | None:
        number = self._by_name.get(normalize_name(text))
        if number is not None:
            return number
        value = _exact_value(text, decimal)
        return None if value is None else self._by_value.get(value)


def encode_labels(
    cells: Sequence[str], target: Target, names: Sequence[str], locate: Callable[[int], str], decimal: str = "."
) -> tuple[Array, tuple[str, ...]]:
    """Return the class number of each cell, and the class names.

    `names` are the names known so far. If there are none, the sorted labels become the names, unless they are plain
    class numbers. `locate(index)` says for an error message where a cell is.
    """
    assert target.classes
    texts = {cell: normalize_name(cell) for cell in dict.fromkeys(cells)}
    values = {text: _exact_value(text, decimal) for text in texts.values()}
    # These are the distinct labels, without the one that the loss skips, each with its value if it is a number.
    distinct = {text: value for text, value in values.items() if value is None or value != target.ignored}
    if _are_class_numbers(distinct, target, names):
        labels = np.array([float(values[texts[cell]] or 0) for cell in cells])
        return labels, tuple(names) or _names_from_notation(distinct, target.classes)

    def locate_text(text: str) -> str:
        return locate([texts[cell] for cell in cells].index(text))

    if not names:
        names = _names_from_labels(distinct, target, locate_text)
    names = _fill_placeholders(names, distinct)
    lookup = ClassLookup(names)
    numbers = {}
    for cell, text in texts.items():
        number = lookup.find(text, decimal)
        if number is None and text not in distinct:
            number = target.ignored
        if number is None:
            raise InputError(
                f"{locate(cells.index(cell))}, has {text!r}, which is none of the model's classes. "
                f"{suggest_names(text, names)}{_advice_on_new_classes(distinct, names)}"
            )
        numbers[cell] = number
    return np.array([numbers[cell] for cell in cells]), tuple(names)


def _advice_on_new_classes(labels: Iterable[str], names: Sequence[str]) -> str:
    lookup = ClassLookup(names)
    named_count = sum(name != placeholder_class_name(number) for number, name in enumerate(names))
    total = named_count + sum(lookup.find(label) is None for label in labels)
    return f" To add classes, {Option.REMAKE_WITH_MORE_CLASSES.spell(total)}."


def _are_class_numbers(labels: Mapping[str, Decimal | None], target: Target, names: Sequence[str]) -> bool:
    """Whether these distinct labels are to be read as class numbers, and not as names."""
    if not all(_is_class_number(value, target) for value in labels.values()):
        return False
    if names:
        return ClassLookup(names).accepts_class_numbers
    # Labels such as 1, 01 and 001 are names if the model has a class for each.
    has_equal_values = len(set(labels.values())) < len(labels)
    return not (has_equal_values and len(labels) == target.classes)


def _is_class_number(value: Decimal | None, target: Target) -> bool:
    if value is None or not 0 <= value < (target.classes or 0):
        return False
    return value == int(value) or (target.is_binary and value <= 1)


def _first_text_by_value(labels: Mapping[str, Decimal | None]) -> dict[Decimal | None, str]:
    texts: dict[Decimal | None, str] = {}
    for text, value in labels.items():
        texts.setdefault(value, text)
    return texts


def _names_from_notation(labels: Mapping[str, Decimal | None], class_count: int) -> tuple[str, ...]:
    """Return names that keep how class numbers are written, as in 01 or 1.0. Plain numbers and fractions give none."""
    texts = _first_text_by_value(labels)
    plain_names = tuple(str(number) for number in range(class_count))
    names = tuple(texts.pop(Decimal(name), name) for name in plain_names)
    has_fractions = bool(texts)  # Every class number has been taken out.
    return () if has_fractions or names == plain_names else names


def _fill_placeholders(names: Sequence[str], labels: Collection[str]) -> Sequence[str]:
    """Give the labels that are new, in sorted order, to the classes that have no name, if there are as many of both."""
    unnamed_classes = [number for number, name in enumerate(names) if name == placeholder_class_name(number)]
    lookup = ClassLookup(names)
    new_names = sorted(label for label in labels if lookup.find(label) is None)
    if len(new_names) != len(unnamed_classes):
        # Try again without matching by value: a new class 1.10 is not the old 1.1.
        new_names = sorted(set(labels) - {normalize_name(name) for name in names})
    if len(new_names) != len(unnamed_classes):
        return names
    replacements = dict(zip(unnamed_classes, new_names, strict=True))
    return [replacements.get(number, name) for number, name in enumerate(names)]


def sorted_class_names(labels: Iterable[str]) -> list[str]:
    """Return the distinct labels in the order that a new model gives its classes: by value if all are numbers."""
    values = {text: _exact_value(text) for text in map(normalize_name, set(labels))}
    if None in values.values():
        return sorted(values)
    return sorted(values, key=lambda text: (values[text], text))


def _names_from_labels(labels: Mapping[str, Decimal | None], target: Target, locate: Callable[[str], str]) -> list[str]:
    """Return the distinct labels in sorted order, as the class names. There must be one for each class.

    Labels that are all numbers are sorted by value. Different ways to write one number are then one class, unless the
    model has a class for each.
    """
    numbers = {text: value for text, value in labels.items() if value is not None}
    if len(numbers) < len(labels):
        names = sorted(labels)
    else:
        texts = numbers.keys() if len(numbers) == target.classes else _first_text_by_value(numbers).values()
        names = sorted(texts, key=lambda text: (numbers[text], text))
    if len(names) == target.classes:
        return names
    # If all labels but at most one are numbers, they were probably meant as class numbers.
    if numbers and len(set(numbers.values())) >= len(names) - 1:
        invalid = next(text for text, value in labels.items() if not _is_class_number(value, target))
        raise InputError(
            f"{locate(invalid)}, has {invalid!r}, and the model's classes are 0 to {(target.classes or 0) - 1}. "
            f"If the labels are names, list them all with {Option.CLASS_NAMES}, "
            f"or {Option.REMAKE_WITH_CLASSES.spell(len(names))}."
        )
    raise InputError(
        f"The data has {len(names)} classes, {format_items(names)}, and the model has {target.classes}. "
        f"Correct the labels, list all of the model's with {Option.CLASS_NAMES}, "
        f"or {Option.REMAKE_WITH_CLASSES.spell(len(names))}."
    )
