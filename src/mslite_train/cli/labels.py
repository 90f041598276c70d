"""From the class names or numbers in a file to the labels that a model takes."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation

import numpy as np

from mslite_train.arguments import listing, suggestion
from mslite_train.cli.tables import number_in, tidy
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import unnamed
from mslite_train.runtime.arrays import Array

# What spreadsheets, R and pandas write for a value that is missing.
_MISSING = {"", "?", "-", "#n/a", "n/a", "na", "nan", "null", "<na>"}


@dataclass(frozen=True)
class Target:
    """Labels of the shape `shape` for each sample. If one class can stand for them, there are `classes` of those."""

    name: str
    output: str
    shape: tuple[int, ...] = ()
    axis: int = 0
    classes: int | None = None
    ignored: int | None = None
    fractions: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def check_none_is_missing(cells: Sequence[str], names: Sequence[str], place: Callable[[int], str]) -> None:
    known = set(map(tidy, names))
    for cell in dict.fromkeys(cells):
        if (text := tidy(cell)) not in known and text.casefold() in _MISSING:
            what = f"has {text!r}, which stands for a missing label" if text else "is empty"
            raise InputError(f"{place(cells.index(cell))}, {what}. Fill it, or remove the row.")


def merged_names(own: Sequence[str], given: Sequence[str]) -> tuple[str, ...]:
    """A name that the model has keeps its number. The other names go to the other classes, in their order."""
    known = set(map(tidy, own))
    wanted, new = set(map(tidy, given)), iter([name for name in given if tidy(name) not in known])
    return tuple(name if tidy(name) in wanted else next(new, name) for name in own) or tuple(given)


def _value_of(text: str, decimal: str = ".") -> Decimal | None:
    """Exact, so that long article numbers stay apart."""
    if number_in(text, decimal) is None:
        return None
    with contextlib.suppress(InvalidOperation):
        return Decimal(tidy(text).replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    return None


class Classes:
    """Finds a class by its name, or else by the value of a name that is a number: a spreadsheet makes 7 of 007."""

    def __init__(self, names: Sequence[str]) -> None:
        self._by_name = {tidy(name): number for number, name in enumerate(names)}
        values = [_value_of(name) for name in names]
        uses = Counter(values)
        self._by_value = {value: at for at, value in enumerate(values) if value is not None and uses[value] == 1}
        # Where no name is a number other than its own, a number in the data is a class number.
        self.takes_numbers = all(value in (None, number) for number, value in enumerate(values))

    def find(self, text: str, decimal: str = ".") -> int | None:
        if (number := self._by_name.get(tidy(text))) is not None:
            return number
        value = _value_of(text, decimal)
        return None if value is None else self._by_value.get(value)


def class_numbers(
    cells: Sequence[str], target: Target, names: Sequence[str], place: Callable[[int], str], decimal: str = "."
) -> tuple[Array, tuple[str, ...]]:
    """The labels, and the classes' names: `names` if there are any, none for class numbers, or else the cells sorted.

    New names go to the classes that have none, if there are as many of both. `place` says where a cell is.
    """
    assert target.classes
    texts = {cell: tidy(cell) for cell in dict.fromkeys(cells)}
    values = {text: _value_of(text, decimal) for text in texts.values()}
    counted = {text: value for text, value in values.items() if value is None or value != target.ignored}
    are_numbers = all(_is_class_number(value, target) for value in counted.values())
    are_names = len(counted) == target.classes > len(set(counted.values()))  # Such as 1, 01 and 001.
    if are_numbers and Classes(names).takes_numbers and (names or not are_names):
        labels = np.array([float(values[texts[cell]] or 0) for cell in cells])
        return labels, tuple(names) or _spellings(counted, target.classes)
    if not names:
        names = _sorted_names(counted, target, lambda text: place([texts[cell] for cell in cells].index(text)))
    names, found = _with_new_names(names, counted), {}
    classes = Classes(names)
    for cell, text in texts.items():
        found[cell] = classes.find(text, decimal)
        if found[cell] is None and text not in counted:
            found[cell] = target.ignored
        if found[cell] is None:
            raise InputError(
                f"{place(cells.index(cell))}, has {text!r}, which is none of the model's classes. "
                f"{suggestion(text, names)}"
            )
    return np.array([found[cell] for cell in cells]), tuple(names)


def _is_class_number(value: Decimal | None, target: Target) -> bool:
    if value is None or not 0 <= value < (target.classes or 0):
        return False
    return value == int(value) or (target.fractions and value <= 1)


def _spellings(values: Mapping[str, Decimal | None], count: int) -> tuple[str, ...]:
    """The names of classes whose numbers are typed as 01 or 1.0. None for plain numbers, and for fractions."""
    typed = {value: text for text, value in reversed(list(values.items()))}
    plain = tuple(str(number) for number in range(count))
    names = tuple(typed.pop(Decimal(name), name) for name in plain)
    return () if typed or names == plain else names


def _with_new_names(names: Sequence[str], texts: Collection[str]) -> Sequence[str]:
    free, classes = [number for number, name in enumerate(names) if name == unnamed(number)], Classes(names)
    new = sorted(text for text in texts if classes.find(text) is None)
    if len(new) != len(free):
        new = sorted(set(texts) - set(map(tidy, names)))  # A new class 1.10 is not the old 1.1.
    if len(new) != len(free):
        return names
    return [new[free.index(number)] if number in free else name for number, name in enumerate(names)]


def _sorted_names(values: Mapping[str, Decimal | None], target: Target, place: Callable[[str], str]) -> list[str]:
    """Numbers are sorted by their values. Spellings of one number are one class, unless the model has one for each."""
    numbers = {text: value for text, value in values.items() if value is not None}
    if len(numbers) < len(values):
        names = sorted(values)
    else:
        firsts = {value: text for text, value in reversed(list(numbers.items()))}
        spellings = numbers if len(numbers) == target.classes else firsts.values()
        names = sorted(spellings, key=lambda text: (numbers[text], text))
    if len(names) == target.classes:
        return names
    odd = next(text for text, value in values.items() if not _is_class_number(value, target))
    if numbers and len(set(numbers.values())) >= len(names) - 1:
        raise InputError(
            f"{place(odd)}, has {odd!r}, and the model's classes are 0 to {(target.classes or 0) - 1}. "
            "If the labels are names, list them all with --class-names."
        )
    raise InputError(
        f"The data has {len(names)} classes, {listing(names)}, and the model has {target.classes}. Correct the labels, "
        f"list all of the model's with --class-names, or prepare it with --num-classes {len(names)}."
    )
