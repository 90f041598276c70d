"""Reading CSV and TSV tables. Rows are numbered as a spreadsheet shows them."""

from __future__ import annotations

import contextlib
import csv
import math
import os
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mslite_train.arguments import listing, suggestion
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array

DELIMITERS = {".csv": ",", ".tsv": "\t", ".tab": "\t"}


@dataclass(frozen=True)
class Dialect:
    """Without `delimiter` the file's suffix gives it. Without `header`, a first row of numbers is refused."""

    delimiter: str | None = None
    decimal: str = "."
    encoding: str = "utf-8"
    header: bool | None = None
    skip_rows: int = 0


def tidy(text: str) -> str:
    """A name without what cannot be seen: spaces around it, and the way in which its accents are stored."""
    return unicodedata.normalize("NFC", text.strip("\ufeff\u200b").strip())


def number_in(cell: str, decimal: str = ".") -> float | None:
    if "_" in cell or (decimal != "." and "." in cell):
        return None
    try:
        value = float(tidy(cell).replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


@dataclass
class Cells:
    """The chosen columns of a table, and the number of each row."""

    numbers: Array
    texts: dict[int, list[str]]
    rows: Sequence[int]


class Table:
    """`columns` has the names, or numbers from 1 if there is no header. `first` is the first row of data."""

    def __init__(self, path: str, dialect: Dialect) -> None:
        self.path, self.dialect = path, dialect
        self._delimiter = dialect.delimiter or DELIMITERS[os.path.splitext(path)[1].lower()]
        self._records = self._read()
        self.header_row, header = self._next("is empty")
        self.has_header = dialect.header is not False
        if not self.has_header:
            self.columns, self._first = [str(at + 1) for at in range(len(header))], (self.header_row, header)
        else:
            self.columns, self._first = list(map(tidy, header)), self._next("has a header, and no rows")
        self.first = self._first[1]
        # A spreadsheet that was once wider ends each line with delimiters.
        while not self.columns[-1] and not "".join(self.first[len(self.columns) - 1 :]).strip():
            self.columns.pop()
        self._check_width(*self._first)

    def _read(self) -> Iterator[tuple[int, list[str]]]:
        number = 0
        try:
            with open(self.path, newline="", encoding=self.dialect.encoding) as file:
                lines = (line.removeprefix("\ufeff") for line in file)
                reader = csv.reader(
                    lines, delimiter=self._delimiter, skipinitialspace=self._delimiter != "\t", strict=True
                )
                for number, cells in enumerate(reader, 1):
                    if number > self.dialect.skip_rows:
                        yield number, cells
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {self.dialect.encoding} text. Save it as CSV in UTF-8, or pass --encoding, "
                "such as cp1252 or utf-16."
            ) from None
        except csv.Error as error:
            raise InputError(
                f"{self.path}, row {number + 1}, cannot be read: {error}. Check its quotes, --delimiter and --encoding."
            ) from None

    def _next(self, otherwise: str) -> tuple[int, list[str]]:
        if found := next(((number, cells) for number, cells in self._records if "".join(cells).strip()), None):
            return found
        raise InputError(f"{self.path} {otherwise}.")

    @property
    def advice(self) -> str:
        """For a header that may not be what it was taken for."""
        if sum(map(bool, self.columns)) > 1:
            return ""
        return (
            f" If {self._delimiter!r} does not part its cells, pass --delimiter. "
            "If the header is further down, pass --skip-rows."
        )

    def _check_width(self, number: int, cells: list[str]) -> None:
        if len(cells) < len(self.columns) or "".join(cells[len(self.columns) :]).strip():
            raise InputError(
                f"{self.path}, row {number}, has {len(cells)} cell(s), and row {self.header_row} has "
                f"{len(self.columns)}: {listing(self.columns, 4)}.{self.advice}"
            )

    def find(self, name: str) -> list[int]:
        """The columns of that name. Capitals matter only where they tell two apart."""
        exact = [at for at, own in enumerate(self.columns) if own == tidy(name)]
        return exact or [at for at, own in enumerate(self.columns) if own.casefold() == tidy(name).casefold()]

    def places(self, names: Sequence[str], why: str) -> list[int]:
        counts, exact = Counter(self.columns), {own: at for at, own in enumerate(self.columns)}
        found = [[exact[name]] if counts[name] == 1 else self.find(name) for name in names]
        for name, places in zip(names, found, strict=True):
            if not places:
                hint = self.advice or f" {suggestion(name, self.columns)}"
                raise InputError(f"{self.path} has no column {name!r}, {why}.{hint}")
            if len(places) > 1:
                raise InputError(f"{self.path} has {len(places)} columns called {name!r}. Rename or remove one.")
        return [at for (at,) in found]

    def place(self, row: int, column: int) -> str:
        return f"{self.path}, row {row}, column {column + 1} ({self.columns[column]!r})"

    def number(self, cell: str, row: int, column: int) -> float:
        if (value := number_in(cell, self.dialect.decimal)) is not None and abs(value) < 3.4e38:
            return value
        if not cell.strip():
            raise InputError(f"{self.place(row, column)}, is empty. Fill it, or remove the row.")
        other = "," if self.dialect.decimal == "." else "."
        hint = f" If {other!r} is the decimal mark, pass --decimal {other}" * (number_in(cell, other) is not None)
        what = "not a number" if value is None else "too large for float32"
        raise InputError(f"{self.place(row, column)}, has {cell[:60]!r}, which is {what}.{hint}")

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        yield self._first
        gap = None
        for number, cells in self._records:
            if not "".join(cells).strip():
                gap = gap or (number, [""])
                continue
            if gap and len(self.columns) == 1:  # There, a blank line is an empty cell.
                yield gap
            self._check_width(number, cells)
            yield number, cells

    def cells(self, numbers: Sequence[int], texts: Sequence[int]) -> Cells:
        """Reads the rest of the file."""
        values, rows, columns = array("d"), array("q"), {at: list[str]() for at in texts}
        for row, cells in self._rows():
            chosen = [cells[at] for at in numbers]
            values.extend(self._plain(chosen) or [self.number(cells[at], row, at) for at in numbers])
            rows.append(row)
            for at, column in columns.items():
                column.append(cells[at])
        return Cells(np.frombuffer(values).reshape(len(rows), len(numbers)), columns, rows)

    def _plain(self, cells: list[str]) -> list[float] | None:
        """What `number` gives for a row of ordinary numbers, ten times as fast."""
        if self.dialect.decimal == "." and "_" not in "".join(cells):
            with contextlib.suppress(ValueError):
                if sum(map(abs, values := list(map(float, cells)))) < 3e38:
                    return values
        return None
