"""`Reading`: one pass over a table, and the features, labels and split of the samples that it gives."""

from __future__ import annotations

import unicodedata
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from mslite_train.data.class_mapping import ClassMapping
from mslite_train.data.labels import Target
from mslite_train.data.tables.contents import Request, RowNumbers, read_contents
from mslite_train.data.tables.table import Table
from mslite_train.data.tables.windows import find_starts, split_windows, windows_of
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import Windows
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.runtime.interface import batch_restored

_INT32_BOUNDS = -(2**31), 2**31 - 1
_MAX_SLIP_SHARE = 0.25  # A spelling of a label is a slip if it is this much rarer than another.


@dataclass(frozen=True)
class Spans:
    """The rows that each sample has: `size` from its start or, without `starts`, one each."""

    row_numbers: RowNumbers
    starts: Array | None = None
    size: int = 1

    @property
    def count(self) -> int:
        return self.row_numbers.count if self.starts is None else len(self.starts)

    def last_rows(self, positions: Array) -> Array:
        """Return the index of the last row of each of those samples."""
        return positions if self.starts is None else self.starts[positions] + self.size - 1

    def at_last_rows(self, values: Array) -> Array:
        """Return a value for each sample, given one for each row."""
        return values if self.starts is None else values[self.starts + self.size - 1]

    def bounds(self, positions: Array) -> Array:
        """Return the numbers that the first and the last row of those samples have in the file."""
        return self.row_numbers.at(self.last_rows(positions)[:, None] - [self.size - 1, 0])


class Reading:
    """The samples are the table's rows or, with `windows`, those. A window ends where a class in `labels` changes."""

    def __init__(self, table: Table, request: Request, windows: Windows | None, labels: Sequence[int]) -> None:
        self._table = table
        self._feature_columns = request.features
        self.contents = contents = read_contents(table, request)
        self.spans = Spans(contents.row_numbers)
        self.windows = windows  # This gains what the table has shown, for the model to store.
        self._classes: dict[int, Array] = {}  # Each row's class, by the label column.
        if windows is None:
            return
        for column in labels:
            if column in contents.categories:
                self._classes[column] = contents.categories[column].codes
            elif column in contents.numbers and np.isin(contents.numbers[column], (0, 1)).all():
                self._classes[column] = contents.numbers[column]
        is_cut = contents.gaps
        for classes in self._classes.values():
            is_cut = is_cut | (classes[1:] != classes[:-1])
        starts = find_starts(table.path, is_cut, windows.size, windows.stride)
        self.spans = Spans(contents.row_numbers, starts, windows.size)
        has_quantities = bool(labels) and not self._classes
        self.windows = replace(windows, time_columns=table.names_of(request.times), has_quantities=has_quantities)

    def _locate(self, row: int, column: int) -> str:
        return self._table.locate(int(self.contents.row_numbers.at(row)), column)

    def locate_text(self, column: int, code: int) -> str:
        """Say where a column of categories first has one of its texts."""
        return self._locate(int(np.argmax(self.contents.categories[column].codes == code)), column)

    def check_spellings(self, column: int) -> None:
        """Refuse a rare label that is a common one in another case or with a full stop, before it becomes a class."""
        categories = self.contents.categories[column]
        texts = categories.texts
        counts = np.bincount(categories.codes)
        commonest: dict[str, int] = {}
        for code in np.argsort(-counts, kind="stable").tolist():
            plain = unicodedata.normalize("NFKC", texts[code]).casefold().rstrip(".")
            usual = commonest.setdefault(plain, code)
            if len(plain) > 1 and counts[code] < _MAX_SLIP_SHARE * counts[usual]:
                raise InputError(
                    f"{self.locate_text(column, code)}, has {texts[code]!r}, and {counts[usual]} rows have "
                    f"{texts[usual]!r}. Write them alike or, if they are two classes, name them less alike."
                )

    def features(self, slot: InputSpec, shape: tuple[int, ...]) -> Array:
        """Return the samples in the order of that input's axes, each reshaped to `shape`."""
        rows = self.contents.features if slot.info.dtype.kind == "f" else self._integer_features(slot)
        if self.spans.starts is None:
            return rows.reshape(-1, *shape)
        return windows_of(rows, self.spans.starts, self.spans.size, slot.info.shape[1:], shape)

    def _integer_features(self, slot: InputSpec) -> Array:
        values = self.contents.features
        low, high = slot.bounds or _INT32_BOUNDS
        if slot.index_limit:  # The input indexes an embedding.
            low, high = 0, slot.index_limit - 1
        is_invalid = (values % 1 != 0) | (values < low) | (values > high)
        if is_invalid.any():
            row, feature = np.argwhere(is_invalid)[0]
            raise InputError(
                f"{self._locate(row, self._feature_columns[feature])}, has {values[row, feature]:.15g}, "
                f"and the model takes integers from {int(low)} to {int(high)}."
            )
        return values.astype(np.int64)

    def labels(self, classes: ClassMapping, columns: Sequence[int], target: Target, *, is_training: bool) -> Array:
        """Return one target's labels, from its columns. A window has those of its last row."""
        categories = self.contents.categories.get(columns[0])
        if categories is None:
            values = np.stack([self.spans.at_last_rows(self.contents.numbers[column]) for column in columns], axis=1)
            return batch_restored(classes.renumber(values.reshape(-1, *target.shape), target), target.axis)
        locate = partial(self.locate_text, columns[0])
        numbers = classes.encode_cells(categories.texts, target, locate, self.contents.decimal)
        labels = np.asarray(numbers[self.spans.at_last_rows(categories.codes)])
        lost = np.flatnonzero(~np.isin(numbers, labels) & (numbers != target.ignored))
        if len(lost):
            message = (
                f"{locate(lost[0])}, has the class {categories.texts[lost[0]]!r}, which is in no window: it never "
                f"lasts {self.spans.size} rows without a gap. Pass a smaller {Option.WINDOW}, or remove its rows."
            )
            if is_training:
                raise InputError(message)
            warnings.warn(message, stacklevel=1)
        return labels

    def split(self, share: float) -> tuple[Array, Array]:
        """Return the windows to train on, and those to validate on."""
        starts = self.spans.starts
        assert starts is not None
        classes = np.zeros(len(starts), np.int64)
        for column_classes in self._classes.values():  # Each combination of several columns' values is a class.
            codes = column_classes[starts].astype(np.int64)
            _, classes = np.unique(classes * (codes.max() + 1) + codes, return_inverse=True)

        def name_of(position: int) -> str:
            return ", ".join(self._class_text(column, starts[position]) for column in self._classes)

        return split_windows(starts, self.spans.size, classes, name_of, share)

    def _class_text(self, column: int, row: int) -> str:
        code = int(self._classes[column][row])
        return self.contents.categories[column].texts[code] if column in self.contents.categories else str(code)

    def extra_columns(self) -> list[tuple[str, Sequence[str]]]:
        """Return what `predict` repeats: the rows of each window, and the unused columns as its last row has them."""

        def bound(side: int, positions: Array) -> list[Any]:
            return list(self.spans.bounds(positions)[:, side].tolist())

        def texts(column: int, positions: Array) -> list[Any]:
            return [self.contents.texts[column].at(row) for row in self.spans.last_rows(positions).tolist()]

        readers = [("first_row", partial(bound, 0)), ("last_row", partial(bound, 1))] if self.windows else []
        readers += [(self._table.columns[column], partial(texts, column)) for column in self.contents.texts]
        return [(name, cast(Sequence[str], _SlicedColumn(read, self.spans.count))) for name, read in readers]


@dataclass(frozen=True)
class _SlicedColumn:
    """A value for each sample, which is worked out when a slice asks for it."""

    read: Callable[[Array], list[Any]]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, samples: slice) -> list[Any]:
        return self.read(np.arange(*samples.indices(self.count)))
