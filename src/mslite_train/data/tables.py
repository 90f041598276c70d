"""Reads CSV and TSV tables, with errors that name the row and the column of a bad cell.

Rows are numbered as a spreadsheet shows them, from 1. Columns are given by their position, from 0.
"""

from __future__ import annotations

import csv
import math
import os
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mslite_train.arguments import format_items, suggest_names
from mslite_train.data.text import normalize_name, parse_number
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array

DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}
# The delimiters that a misread header is searched for, each as it is typed after --delimiter.
_OTHER_DELIMITERS = {";": "';'", "\t": "tab", "|": "'|'", ",": ","}
_BYTE_ORDER_MARK = "\ufeff"
_MAX_MAGNITUDE = 3.4e38  # A number has to stay below this, which is about the largest float32.
_SAFE_ROW_NORM = 3e38  # If a row's Euclidean norm is less, each of its numbers is finite and small enough.
_MAX_QUOTED_LENGTH = 60  # An error message shows this many characters of a cell.


@dataclass(frozen=True)
class Dialect:
    """How a table is written. The fields have the names of the command's options."""

    delimiter: str | None = None  # None leaves it to the file's suffix.
    decimal: str = "."
    encoding: str = "utf-8"
    header: bool | None = None  # None assumes a header too, but then `columns.py` refuses one that is all numbers.
    skip_rows: int = 0


def _are_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


class _Row(NamedTuple):
    number: int
    cells: list[str]


@dataclass
class Cells:
    """The contents of the columns that were asked for."""

    numbers: Array  # A float64 matrix, with the numeric columns in the order in which they were asked for.
    texts: dict[int, list[str]]  # The cells of each textual column, by its position in the table.
    rows: Sequence[int]  # The number that each row has in the file.


class Table:
    """A table file. Opening it reads the header and the first row of data, and `read_cells` then reads the rest."""

    columns: list[str]  # The names of the columns. Without a header, they are "1", "2" and so on.
    header_row: int  # The number of the first row that is not blank or skipped.
    first_cells: list[str]  # The first row of data.

    def __init__(self, path: str, dialect: Dialect) -> None:
        self.path = path
        self.dialect = dialect
        self.has_header = dialect.header is not False
        self._delimiter = dialect.delimiter or DELIMITERS[os.path.splitext(path)[1].lower()]
        self._unread_rows = self._read_rows()
        top_row = self._next_filled_row(fault_if_none="is empty")
        self.header_row = top_row.number
        if self.has_header:
            self.columns = [normalize_name(cell) for cell in top_row.cells]
            self._first_row = self._next_filled_row(fault_if_none="has a header, and no rows")
        else:
            self.columns = [str(column + 1) for column in range(len(top_row.cells))]
            self._first_row = top_row
        self.first_cells = self._first_row.cells
        # A spreadsheet that was once wider ends each line with delimiters.
        while not self.columns[-1] and _are_blank(self.first_cells[len(self.columns) - 1 :]):
            self.columns.pop()
        self._check_width(self._first_row)

    def _read_rows(self) -> Iterator[_Row]:
        number = 0
        try:
            with open(self.path, newline="", encoding=self.dialect.encoding) as file:
                lines = (line.removeprefix(_BYTE_ORDER_MARK) for line in file)
                reader = csv.reader(
                    lines, delimiter=self._delimiter, skipinitialspace=self._delimiter != "\t", strict=True
                )
                for number, cells in enumerate(reader, 1):
                    if number > self.dialect.skip_rows:
                        yield _Row(number, cells)
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {self.dialect.encoding} text. Save it as CSV in UTF-8, or pass --encoding, "
                "such as cp1252 or utf-16."
            ) from None
        except csv.Error as error:
            raise InputError(
                f"{self.path}, row {number + 1}, cannot be read: {error}. Check its quotes, --delimiter and --encoding."
            ) from None

    def _next_filled_row(self, fault_if_none: str) -> _Row:
        for row in self._unread_rows:
            if not _are_blank(row.cells):
                return row
        raise InputError(f"{self.path} {fault_if_none}.")

    @property
    def header_advice(self) -> str:
        """Sentences to append to an error if the header has just one name, and so may have been misread. Or else ""."""
        if len([name for name in self.columns if name]) > 1:
            return ""
        for delimiter, argument in _OTHER_DELIMITERS.items():
            if delimiter != self._delimiter and delimiter in "".join(self.columns):
                return (
                    f" Its cells seem to be separated by {delimiter!r}, and not by {self._delimiter!r}. "
                    f"Pass --delimiter {argument}."
                )
        return (
            f" If {self._delimiter!r} does not separate its cells, pass --delimiter. "
            "If the header is further down, pass --skip-rows."
        )

    def _check_width(self, row: _Row) -> None:
        width = len(self.columns)
        if len(row.cells) < width or not _are_blank(row.cells[width:]):
            raise InputError(
                f"{self.path}, row {row.number}, has {len(row.cells)} cell(s), and row {self.header_row} has "
                f"{width}: {format_items(self.columns, 4)}.{self.header_advice}"
            )

    def names_of(self, columns: Sequence[int]) -> tuple[str, ...]:
        return tuple(self.columns[column] for column in columns)

    def find(self, name: str) -> list[int]:
        """Return the columns that have exactly this name or, if there is none, this name in another case."""
        wanted = normalize_name(name)
        if exact_matches := [column for column, header in enumerate(self.columns) if header == wanted]:
            return exact_matches
        return [column for column, header in enumerate(self.columns) if header.casefold() == wanted.casefold()]

    def require(self, names: Sequence[str], reason: str) -> list[int]:
        """Return the one column of each name. `reason` is a clause for the error, such as "which --label names"."""
        # A table of pixels has thousands of columns, too many to search once for each name.
        counts = Counter(self.columns)
        positions = {name: column for column, name in enumerate(self.columns)}
        columns = []
        for name in names:
            matches = [positions[name]] if counts[name] == 1 else self.find(name)
            if not matches:
                raise self.missing_column_error(name, reason)
            if len(matches) > 1:
                raise InputError(f"{self.path} has {len(matches)} columns called {name!r}. Rename or remove one.")
            columns.append(matches[0])
        return columns

    def missing_column_error(self, name: str, reason: str) -> InputError:
        advice = self.header_advice or f" {suggest_names(name, self.columns)}"
        return InputError(f"{self.path} has no column {name!r}, {reason}.{advice}")

    def locate(self, row: int, column: int) -> str:
        """Say where a cell is, for the start of an error message."""
        return f"{self.path}, row {row}, column {column + 1} ({self.columns[column]!r})"

    def parse_cell(self, cell: str, row: int, column: int) -> float:
        """Return the number in a cell. `row` and `column` are for the error if it has none that a float32 can hold."""
        value = parse_number(cell, self.dialect.decimal)
        if value is not None and abs(value) < _MAX_MAGNITUDE:
            return value
        if not cell.strip():
            raise InputError(f"{self.locate(row, column)}, is empty. Fill it, or remove the row.")
        fault = "not a number" if value is None else "too large for float32"
        message = f"{self.locate(row, column)}, has {cell[:_MAX_QUOTED_LENGTH]!r}, which is {fault}."
        other_mark = "," if self.dialect.decimal == "." else "."
        if parse_number(cell, other_mark) is not None:
            message += f" If {other_mark!r} is the decimal mark, pass --decimal {other_mark}"
        raise InputError(message)

    def _data_rows(self) -> Iterator[_Row]:
        """Yield the rows of data, and skip blank ones.

        In a table of one column, a blank row with data after it is an empty cell, which the caller gets.
        """
        yield self._first_row
        first_blank_row = None
        for row in self._unread_rows:
            if _are_blank(row.cells):
                if first_blank_row is None:
                    first_blank_row = _Row(row.number, [""])
                continue
            if first_blank_row is not None and len(self.columns) == 1:
                yield first_blank_row
            self._check_width(row)
            yield row

    def read_cells(self, numeric: Sequence[int], textual: Sequence[int]) -> Cells:
        """Read all rows of data, and keep those columns as numbers and as text. This can be done only once."""
        numbers = array("d")
        row_numbers = array("q")
        texts: dict[int, list[str]] = {column: [] for column in textual}
        are_adjacent = numeric and list(numeric) == list(range(numeric[0], numeric[-1] + 1))
        run = slice(numeric[0], numeric[-1] + 1) if are_adjacent else None
        for row_number, cells in self._data_rows():
            values = self._parse_quickly(cells[run] if run else [cells[column] for column in numeric])
            if values is None:
                values = [self.parse_cell(cells[column], row_number, column) for column in numeric]
            numbers.fromlist(values)
            row_numbers.append(row_number)
            for column, column_texts in texts.items():
                column_texts.append(cells[column])
        return Cells(np.frombuffer(numbers).reshape(len(row_numbers), len(numeric)), texts, row_numbers)

    def _parse_quickly(self, cells: list[str]) -> list[float] | None:
        """Return what `parse_cell` gives for a row of ordinary numbers, ten times as fast, or else None."""
        if self.dialect.decimal != "." or "_" in "".join(cells):
            return None
        try:
            values = list(map(float, cells))
        except ValueError:
            return None
        return values if math.hypot(*values) < _SAFE_ROW_NORM else None
