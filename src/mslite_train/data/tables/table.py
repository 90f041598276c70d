"""`Table`: finds the header among a file's first rows, looks columns up by name, and yields the rows below."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from mslite_train.arguments import format_items, suggest_names
from mslite_train.data.tables import workbooks
from mslite_train.data.tables.blocks import Block, Dialect, Row, are_blank, blocks_of
from mslite_train.data.tables.text_files import TextFile
from mslite_train.data.text import normalize_name, parse_number
from mslite_train.errors import InputError, Option

# The header, and what each column holds, are told from this many rows at the top, or fewer if they have many cells.
_TOP_ROWS = 200
_TOP_CELLS = 1 << 14
_MIN_TOP_ROWS = 8


def number_in(cell: str) -> float | None:
    """Return the number in a cell, whichever decimal mark it has."""
    return parse_number(cell, "," if "," in cell else ".")


class Table:
    """A table file. Opening it reads its first rows, and `blocks` then goes through all of its data once."""

    columns: list[str]  # The names of the columns. Without a header, they are "1", "2" and so on.
    header_row: int  # The number of the header or, without one, of the first row of data.

    def __init__(self, path: str, dialect: Dialect) -> None:
        self.path = path
        self.dialect = dialect
        self.has_header = dialect.header is not False
        self.is_workbook = workbooks.is_workbook(path)
        text_file = TextFile(path, dialect)
        self.source = os.path.realpath(path)  # Two tables have the same rows if they have the same source.
        if self.is_workbook:
            sheet = workbooks.load_sheet(path, dialect.sheet)
            self.source += f", sheet {sheet.name!r}"
            self._unread_blocks = workbooks.read_blocks(sheet, dialect)
        else:
            self._unread_blocks = text_file.blocks()
        rows = self._read_top_rows()
        self.delimiter = text_file.delimiter
        if not rows:
            raise InputError(f"{path} is empty.")
        if self.has_header:
            rows = rows[_count_title_rows(rows[:_TOP_ROWS]) :]
            header = rows.pop(0)
            self.columns = [normalize_name(cell) for cell in header.cells]
        else:
            header = rows[0]
            self.columns = [str(column + 1) for column in range(_filled_width(header))]
        if not rows:
            raise InputError(f"{path} has a header, and no rows.")
        self.header_row = header.number
        self._top_rows = rows
        # A spreadsheet that was once wider ends each line with delimiters.
        del self.columns[max(_filled_width(header), _filled_width(rows[0])) :]
        for row in rows[:_TOP_ROWS]:
            self._check_width(row)

    def _read_top_rows(self) -> list[Row]:
        rows: list[Row] = []
        for block in self._unread_blocks:
            rows += block.rows()
            if len(rows) >= _TOP_ROWS or (len(rows) >= _MIN_TOP_ROWS and len(rows) * block.width >= _TOP_CELLS):
                break
        return rows

    def top_cells(self, column: int) -> Iterator[str]:
        """Yield a column's cells in the first rows of data."""
        return (row.cells[column] for row in islice(self._top_rows, _TOP_ROWS))

    def blocks(self) -> Iterator[Block]:
        """Yield the rows of data. In a table of one column, a blank row among them is an empty cell, and refused."""
        width = len(self.columns)
        next_number = self._top_rows[0].number
        for block in chain(blocks_of(self._top_rows), self._unread_blocks):
            if block.width < width or not all(are_blank(block.column(extra)) for extra in range(width, block.width)):
                for row in block.rows():
                    self._check_width(row)
            if width == 1:
                for number in block.row_numbers:
                    if number != next_number:
                        raise self.empty_cell_error(next_number, 0)
                    next_number += 1
            yield block

    @property
    def header_advice(self) -> str:
        """Sentences to append to an error if the header may have been misread, or else ""."""
        names = [name for name in self.columns if name]
        has_other_delimiter = self.header_row > 1 and any("," in name for name in names)
        if len(names) > 1 and not has_other_delimiter:
            return ""
        advice = f" If the header is further down, pass {Option.SKIP_ROWS}."
        return advice if self.is_workbook else f" If it has other columns, check {Option.DELIMITER}.{advice}"

    def _check_width(self, row: Row) -> None:
        width = len(self.columns)
        if len(row.cells) < width or not are_blank(row.cells[width:]):
            advice = self.header_advice
            if not advice and row.number == self._top_rows[0].number:
                advice = f" If the header is further down, pass {Option.SKIP_ROWS}."
            raise InputError(
                f"{self.path}, row {row.number}, has {len(row.cells)} cell(s), and row {self.header_row} has "
                f"{width}: {format_items(self.columns, 4)}.{advice}"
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
        """Return the one column of each name. `reason` is a clause for the error, such as "which was trained on"."""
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

    def empty_cell_error(self, row: int, column: int) -> InputError:
        fault = "is empty, or has an error such as #DIV/0!" if self.is_workbook else "is empty"
        return InputError(f"{self.locate(row, column)}, {fault}. Fill it, or remove the row.")


def _filled_width(row: Row) -> int:
    """Return the number of cells up to the last one that is not blank."""
    width = len(row.cells)
    while not row.cells[width - 1].strip():
        width -= 1
    return width


def _count_title_rows(rows: Sequence[Row]) -> int:
    """Return how many rows stand above the header: they are narrower than the data, and the header has no number."""
    widths = [_filled_width(row) for row in rows]
    counts = Counter(widths[len(widths) // 2 :])
    data_width = max(counts, key=lambda width: (counts[width], width))
    position = next(position for position, width in enumerate(widths) if width >= data_width)
    if position and any(number_in(cell) is not None for cell in rows[position].cells):
        return 0
    return position
