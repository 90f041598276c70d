"""`Block`, the form in which text files and workbooks both hand over their rows, and `Dialect`, which says how."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple


@dataclass(frozen=True)
class Dialect:
    """What the user has said of how a table is written. None leaves a thing to the file."""

    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None  # None assumes a header too, but then `columns.py` refuses one that is all numbers.
    skip_rows: int = 0
    sheet: str | None = None


class Row(NamedTuple):
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Block:
    """Rows that have the same number of cells, and of which none is blank."""

    cells: list[str]  # Row after row.
    width: int
    row_numbers: Sequence[int]

    def column(self, column: int) -> list[str]:
        return self.cells[column :: self.width]

    def rows(self) -> Iterator[Row]:
        for index, number in enumerate(self.row_numbers):
            yield Row(number, self.cells[index * self.width : (index + 1) * self.width])


def are_blank(cells: Iterable[str]) -> bool:
    return not any(map(str.strip, cells))


def blocks_of(rows: Iterable[Row]) -> Iterator[Block]:
    """Join neighbouring rows of one width, and leave out the blank ones."""
    filled_rows = (row for row in rows if not are_blank(row.cells))
    for width, group in groupby(filled_rows, lambda row: len(row.cells)):
        numbers, cells = zip(*group, strict=True)
        yield Block(list(chain.from_iterable(cells)), width, numbers)
