"""From the class names or numbers in a file to the labels that a model takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mslite_train.arguments import listing, suggestion
from mslite_train.cli.tables import number_in, tidy
from mslite_train.errors import InputError
from mslite_train.msfile.manifest import unnamed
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


def class_numbers(
    cells: Sequence[str], target: Target, names: Sequence[str], place: Callable[[int], str], decimal: str = "."
) -> tuple[Array, tuple[str, ...]]:
    """The labels, and the classes' names: `names` if there are any, none for class numbers, or else the cells sorted.

    New names go to the classes that have none, if there are as many of both. `place` says where a cell is.
    """
    assert target.classes
    firsts = {cell: at for at, cell in reversed(list(enumerate(cells)))}
    texts = {cell: tidy(cell) for cell in sorted(firsts, key=firsts.__getitem__)}
    values = {cell: number_in(cell, decimal) for cell in texts}
    known = {tidy(name): number for number, name in enumerate(names)}
    for cell, text in texts.items():
        if text not in known and text.casefold() in _MISSING:
            what = f"has {text!r}, which stands for a missing label" if text else "is empty"
            raise InputError(f"{place(firsts[cell])}, {what}. Fill it, or remove the row.")

    def is_class_number(value: float | None) -> bool:
        if value is None:
            return False
        is_index = value.is_integer() and int(value) in range(target.classes or 0)
        return is_index or value == target.ignored or (target.fractions and 0 <= value <= 1)

    names_are_numbers = any(number_in(name) is not None for name in names)
    if not names_are_numbers and all(map(is_class_number, values.values())):
        return np.array([values[cell] for cell in cells]), tuple(names)
    if not names:
        names = _sorted_names(texts, values, target, lambda cell: place(firsts[cell]), is_class_number)
    free = [number for number, name in enumerate(names) if name == unnamed(number)]
    if free and len(new := sorted(set(texts.values()) - known.keys())) == len(free):
        names = [new[free.index(number)] if number in free else name for number, name in enumerate(names)]
    known = {tidy(name): number for number, name in enumerate(names)}
    by_value: dict[float | None, int] = {number_in(name): number for name, number in known.items()}
    by_value |= {} if target.ignored is None else {target.ignored: target.ignored}
    by_value.pop(None, None)
    found = {cell: known.get(text, by_value.get(values[cell])) for cell, text in texts.items()}
    for cell in (cell for cell, number in found.items() if number is None):
        raise InputError(
            f"{place(firsts[cell])}, has {texts[cell]!r}, which is none of the model's classes. "
            f"{suggestion(texts[cell], names)}"
        )
    return np.array([found[cell] for cell in cells]), tuple(names)


def _sorted_names(
    texts: dict[str, str],
    values: dict[str, float | None],
    target: Target,
    place: Callable[[str], str],
    is_class_number: Callable[[float | None], bool],
) -> list[str]:
    numbers = {value for value in values.values() if value is not None and value != target.ignored}
    names = sorted(set(texts.values())) if None in values.values() else [f"{n:.15g}" for n in sorted(numbers)]
    if len(names) == target.classes:
        return names
    odd = next(cell for cell, value in values.items() if not is_class_number(value))
    if numbers and (len(numbers) >= len(names) - 1):
        raise InputError(
            f"{place(odd)}, has {texts[odd]!r}, and the model's classes are 0 to {(target.classes or 0) - 1}. "
            "If the labels are names, list them all with --class-names."
        )
    raise InputError(
        f"The data has {len(names)} classes, {listing(names)}, and the model has {target.classes}. Correct the labels, "
        f"list all of the model's with --class-names, or prepare it with --num-classes {len(names)}."
    )
