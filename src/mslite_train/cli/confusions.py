"""Prints a confusion matrix and the accuracy of each class, in a form that stays readable with many classes."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence

import numpy as np

from mslite_train.cli.common import print_table
from mslite_train.runtime.arrays import Array

_MAX_CLASSES = 16  # Of more classes only the worst so many are shown, and as many of their confusions.
_MAX_NAME_LENGTH = 28
_MAX_SHARED_LENGTH = 8
_INDENT = "  "


def names_for(matrix: Array, class_names: Sequence[str]) -> list[str]:
    """Return the names of the matrix's classes, or else their numbers."""
    return list(class_names if len(class_names) == len(matrix) else map(str, range(len(matrix))))


def class_accuracies(matrix: Array) -> list[float]:
    """Return the share of each class's samples that were given that class, or NaN if it has none."""
    totals = matrix.sum(1)
    return [float(right / total) if total else math.nan for right, total in zip(matrix.diagonal(), totals, strict=True)]


def _shared_length(names: Sequence[str]) -> int:
    return len(os.path.commonprefix(names))  # noqa: RUF071  # These are no paths.


def _without_shared_ends(names: Sequence[str]) -> Sequence[str]:
    """Leave out a long start or end that all names have, if any is too long to be shown whole."""
    if max(map(len, names)) <= _MAX_NAME_LENGTH:
        return names
    start = _shared_length(names)
    if start > _MAX_SHARED_LENGTH:
        names = [f"...{name[start:]}" for name in names]
    end = _shared_length([name[::-1] for name in names])
    return [f"{name[:-end]}..." for name in names] if end > _MAX_SHARED_LENGTH else names


def _shortened(name: str) -> str:
    """Both ends of a long name are kept, since names often differ only at one. Control characters are escaped."""
    name = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)
    end_length = (_MAX_NAME_LENGTH - len("...")) // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:end_length]}...{name[-end_length:]}"


def _format_share(share: float) -> str:
    return "-" if math.isnan(share) else f"{share:.1%}"


def print_classes(names: Sequence[str], matrix: Array, matrix_of_export: Array | None = None) -> None:
    """Print the accuracy of each class, also the export's, and then the confusions."""
    names = [_shortened(name) for name in _without_shared_ends(names)]
    accuracies = {"accuracy": class_accuracies(matrix)}
    if matrix_of_export is not None:
        accuracies["export"] = class_accuracies(matrix_of_export)
    occurring = np.flatnonzero(matrix.sum(0) + matrix.sum(1)).tolist()
    shown = list(range(len(names))) if len(names) <= _MAX_CLASSES else occurring
    print()
    if len(shown) > _MAX_CLASSES:
        labelled = np.flatnonzero(matrix.sum(1)).tolist()
        shown = sorted(labelled, key=accuracies["accuracy"].__getitem__)[:_MAX_CLASSES]
        print(f"The worst {len(shown)} of {len(names)} classes. With --json you get them all.")
    elif len(shown) < len(names):
        print(f"Only {len(shown)} of the {len(names)} classes occur.")
    rows = [
        [number, names[number], matrix[number].sum(), *(_format_share(each[number]) for each in accuracies.values())]
        for number in shown
    ]
    print_table([["", "class", "samples", *accuracies], *rows], _INDENT)
    if len(occurring) > _MAX_CLASSES:
        _print_largest_confusions(names, matrix)
        return
    print("\nThe confusion matrix, with a row for each true class and a column for each predicted one:")
    rows = [[number, names[number], *matrix[number, shown]] for number in shown]
    print_table([["", "", *shown], *rows], _INDENT)


def _print_largest_confusions(names: Sequence[str], matrix: Array) -> None:
    pairs = [(true, predicted) for true, predicted in np.argwhere(matrix).tolist() if true != predicted]
    largest = sorted(pairs, key=lambda pair: -matrix[pair])[:_MAX_CLASSES]
    if not largest:
        print("\nThe confusion matrix has nothing off its diagonal.")
        return
    print("\nThe largest counts off the diagonal of the confusion matrix:")
    rows = [[matrix[true, given], f"{true} {names[true]}", f"{given} {names[given]}"] for true, given in largest]
    print_table([["samples", "of the class", "were taken for"], *rows], _INDENT)
