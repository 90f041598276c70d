"""Turns a table's cells into numbers, with one decimal mark for the file, and errors that name the bad cell."""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Callable, Sequence

import numpy as np

from mslite_train.data.tables.blocks import Block
from mslite_train.data.tables.table import Table, number_in
from mslite_train.data.text import normalize_name, parse_number
from mslite_train.errors import InputError, Option
from mslite_train.runtime.arrays import Array

TRUTH_VALUES = {"True": "1", "TRUE": "1", "true": "1", "False": "0", "FALSE": "0", "false": "0"}
MAX_QUOTED_LENGTH = 60  # An error message shows this many characters of a cell.
_MAX_MAGNITUDE = 3.4e38  # A number has to stay below this, which is about the largest float32.
_MAY_BE_THOUSANDS = re.compile(r"\W?[1-9]\d{0,2}[.,]\d{3}")
_WITH_THOUSANDS = re.compile(r"\W?[1-9]\d{0,2}([.,'\s]\d{3})+([.,]\d+)?")


class NumberParser:
    """Parses the blocks of one table. Unless the decimal mark was given, the first number that shows it decides.

    A number such as 1,234 does not show it. `check_mark_is_certain` refuses a table that has only such numbers.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self.mark = table.dialect.decimal or "."
        self._is_certain = table.dialect.decimal is not None
        self._evidence = ""  # Where the mark was taken from, and the cell there.
        # Semicolons come from countries in which a point separates thousands.
        self._doubts_points = table.delimiter == ";" and table.dialect.delimiter is None

    def parse(self, block: Block, columns: Sequence[int]) -> Array:
        """Return those columns as a float64 matrix."""
        row_count = len(block.row_numbers)
        cells: list[str] = []
        for column in columns:
            cells += block.column(column)

        def place_of(index: int) -> tuple[int, int]:
            return block.row_numbers[index % row_count], columns[index // row_count]

        if not self._is_certain:
            self._look_for_mark(cells, place_of)
        values = _parse_ordinary(cells, self.mark)
        if values is None:
            values = np.array([self._parse_cell(cell, *place_of(index)) for index, cell in enumerate(cells)])
        return values.reshape(len(columns), row_count).T

    def _look_for_mark(self, cells: Sequence[str], place_of: Callable[[int], tuple[int, int]]) -> None:
        text = "".join(cells)
        if "." not in text and "," not in text:
            return
        for index, cell in enumerate(cells):
            mark = "," if "," in cell else "."
            if mark not in cell or parse_number(cell, mark) is None:
                continue
            is_certain = not (_MAY_BE_THOUSANDS.fullmatch(cell.strip()) and (mark == "," or self._doubts_points))
            if is_certain and mark != self.mark:
                self.check_mark_is_certain()
            if is_certain or not self._evidence:
                self.mark = mark
                self._is_certain = is_certain
                self._evidence = f"{self._table.locate(*place_of(index))}, has {cell[:MAX_QUOTED_LENGTH]!r}"
            if is_certain:
                return

    def check_mark_is_certain(self) -> None:
        if self._evidence and not self._is_certain:
            raise InputError(
                f"{self._evidence}, in which {self.mark!r} may be the decimal mark or may separate thousands. Save the "
                f"numbers without separators of thousands or, if it is the mark, pass {Option.DECIMAL.spell(self.mark)}"
            )

    def _parse_cell(self, cell: str, row: int, column: int) -> float:
        value = parse_number(TRUTH_VALUES.get(normalize_name(cell), cell), self.mark)
        if value is not None and abs(value) < _MAX_MAGNITUDE:
            return value
        if not cell.strip():
            raise self._table.empty_cell_error(row, column)
        start = f"{self._table.locate(row, column)}, has {cell[:MAX_QUOTED_LENGTH]!r}"
        if value is not None:
            raise InputError(f"{start}, which is too large for float32.")
        raise InputError(f"{start}, which is not a number.{self._advice(cell, row, column)}")

    def _advice(self, cell: str, row: int, column: int) -> str:
        advice = ""
        if _WITH_THOUSANDS.fullmatch(cell.strip()):
            advice = " Save numbers without separators of thousands."
        other_mark = "," if self.mark == "." else "."
        if parse_number(cell, other_mark) is not None:
            if self._evidence:
                advice += f" The decimal mark is taken to be {self.mark!r}, as {self._evidence}."
            return f"{advice} If {other_mark!r} is the mark in all cells, pass {Option.DECIMAL.spell(other_mark)}"
        if advice:
            return advice
        table = self._table
        if all(number_in(top_cell) is None for top_cell in table.top_cells(column)):
            return (
                table.header_advice or f" If the column is no feature, name it with {Option.IGNORE} or {Option.LABEL}."
            )
        first_row = (next(table.top_cells(other)) for other in range(len(table.columns)))
        if row == table.header_row + 1 and all(number_in(other) is None for other in first_row):
            return f" Remove a row of units. If the header is further down, pass {Option.SKIP_ROWS}."
        return ""


def _parse_ordinary(cells: list[str], mark: str) -> Array | None:
    """Return what `_parse_cell` gives for ordinary cells, many times as fast, or else None."""
    import msgspec  # It converts text to floats in a third of the time that Python takes.

    cell_count = len(cells)
    if mark != ".":
        text = "\n".join(cells)
        if "." in text:
            return None
        cells = text.replace(mark, ".").split("\n")
    floats: list[float] = []
    try:
        floats = msgspec.convert(cells, list[float], strict=False)
    except (msgspec.ValidationError, UnicodeError):  # It takes only JSON's numbers, and so neither +1 nor .5.
        if "_" not in "".join(cells):
            with contextlib.suppress(ValueError):
                floats = list(map(float, map(TRUTH_VALUES.get, cells, cells)))
    if len(floats) != cell_count:
        return None
    values = np.frombuffer(struct.pack(f"{cell_count}d", *floats))
    if not values.all() and "-0" in cells:  # msgspec drops this sign, and a checkpoint knows its data by the bits.
        values = np.array(list(map(float, map(TRUTH_VALUES.get, cells, cells))))
    return values if (np.abs(values) < _MAX_MAGNITUDE).all() else None
