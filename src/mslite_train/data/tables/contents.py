"""Goes through a table once, and keeps the columns that were asked for, each in a compact form."""

from __future__ import annotations

import bisect
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from mslite_train.data.tables import times
from mslite_train.data.tables.numbers import NumberParser
from mslite_train.data.tables.table import Table, number_in
from mslite_train.data.text import normalize_name
from mslite_train.runtime.arrays import Array


class RowNumbers:
    """The number that each row of data has in the file. Only its jumps, over blank rows, are stored."""

    def __init__(self) -> None:
        self.count = 0
        self._starts = _Buffer(np.int64)
        self._offsets = _Buffer(np.int64)

    def extend(self, numbers: Sequence[int]) -> None:
        has_jumps = numbers[-1] - numbers[0] >= len(numbers)
        known = np.array(numbers if has_jumps else numbers[:1])
        indices = self.count + np.arange(len(known))
        self._starts.extend(indices)
        self._offsets.extend(known - indices)
        self.count += len(numbers)

    def at(self, indices: Array | int) -> Array:
        runs = np.searchsorted(self._starts.array(), indices, "right") - 1
        return np.asarray(indices + self._offsets.array()[runs])


class _Buffer:
    """An array that grows in place, so that it never needs twice its memory."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._bytes = bytearray()

    def extend(self, values: Array) -> None:
        self._bytes += values.astype(self._dtype).tobytes()

    def array(self) -> Array:
        return np.frombuffer(self._bytes, self._dtype)


class Categories:
    """A column with few distinct texts, such as class names: those in order of appearance, and each row's index."""

    def __init__(self) -> None:
        self._codes_by_text: dict[str, int] = {}
        self._parts: list[Array] = []

    def extend(self, cells: list[str]) -> None:
        known = self._codes_by_text
        codes = {cell: known.setdefault(normalize_name(cell), len(known)) for cell in dict.fromkeys(cells)}
        self._parts.append(np.fromiter(map(codes.__getitem__, cells), np.min_scalar_type(len(known)), len(cells)))

    @property
    def texts(self) -> list[str]:
        return list(self._codes_by_text)

    @property
    def codes(self) -> Array:
        if len(self._parts) > 1:
            self._parts = [np.concatenate(self._parts)]
        return self._parts[0]


class Texts:
    """A column of any text. Each block's cells are held as one string, since a string for each takes 50 bytes more."""

    def __init__(self) -> None:
        self._starts = [0]
        self._parts: list[str] = []
        self._open_part: tuple[int, list[str]] = (-1, [])

    def extend(self, cells: list[str]) -> None:
        self._parts.append(json.dumps(cells, separators=(",", ":")))
        self._starts.append(self._starts[-1] + len(cells))

    def at(self, index: int) -> str:
        part = bisect.bisect_right(self._starts, index) - 1
        if self._open_part[0] != part:
            self._open_part = part, json.loads(self._parts[part])
        return self._open_part[1][index - self._starts[part]]


@dataclass(frozen=True)
class Request:
    """The columns to keep, by the form that they are to get."""

    features: Sequence[int] = ()
    feature_type: DTypeLike = np.float32
    numbers: Sequence[int] = ()  # As float64.
    categories: Sequence[int] = ()
    texts: Sequence[int] = ()
    times: Sequence[int] = ()  # Only their gaps are kept.
    max_gap: float | None = None


@dataclass(frozen=True)
class Contents:
    """The columns of a `Request`. The dictionaries have them by their position in the table."""

    row_numbers: RowNumbers
    features: Array  # Rows by columns.
    numbers: dict[int, Array]
    categories: dict[int, Categories]
    texts: dict[int, Texts]
    gaps: Array  # For each row but the last, whether a gap in time follows it.
    decimal: str


class _Steps:
    """The steps from each row's time to the next, which unlike the times themselves fit a float32."""

    def __init__(self, table: Table, column: int) -> None:
        self.is_numeric = any(number_in(cell) is not None for cell in table.top_cells(column))
        self.buffer = _Buffer(np.float32)
        self._last_time = np.empty(0)

    def extend(self, values: Array) -> None:
        with np.errstate(over="ignore"):
            self.buffer.extend(np.diff(values, prepend=self._last_time))
        self._last_time = values[-1:]


def read_contents(table: Table, request: Request) -> Contents:
    parser = NumberParser(table)
    row_numbers = RowNumbers()
    features = _Buffer(request.feature_type)
    numbers = {column: _Buffer(np.float64) for column in request.numbers}
    categories = {column: Categories() for column in request.categories}
    texts = {column: Texts() for column in request.texts}
    clocks = {column: _Steps(table, column) for column in request.times}
    for block in table.blocks():
        row_numbers.extend(block.row_numbers)
        features.extend(parser.parse(block, request.features))
        for buffer, values in zip(numbers.values(), parser.parse(block, list(numbers)).T, strict=True):
            buffer.extend(values)
        for column, kept in categories.items():
            kept.extend(block.column(column))
        for column, kept_texts in texts.items():
            kept_texts.extend(block.column(column))
        for column, steps in clocks.items():
            is_numeric = steps.is_numeric
            steps.extend(parser.parse(block, [column])[:, 0] if is_numeric else times.parse_times(table, block, column))
    if request.features:  # Labels alone, which are read to plan a model, may be too few to show the mark.
        parser.check_mark_is_certain()
    gaps = np.zeros(row_numbers.count - 1, bool)
    for steps in clocks.values():
        gaps |= times.find_gaps(steps.buffer.array(), request.max_gap)
    return Contents(
        row_numbers=row_numbers,
        features=features.array().reshape(row_numbers.count, len(request.features)),
        numbers={column: buffer.array() for column, buffer in numbers.items()},
        categories=categories,
        texts=texts,
        gaps=gaps,
        decimal=parser.mark,
    )
