"""Reads a sheet of a workbook with python-calamine, as the blocks of text that its CSV file would give."""

from __future__ import annotations

import datetime
import importlib.util
import os
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from mslite_train.arguments import format_items, suggest_names
from mslite_train.data.tables.blocks import Block, Dialect, Row, blocks_of
from mslite_train.errors import InputError, Option, UnsupportedError
from mslite_train.limits import MAX_WORKBOOK_BYTES

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BLOCK_CELLS = 1 << 14


def is_workbook(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def read_blocks(sheet: CalamineSheet, dialect: Dialect) -> Iterator[Block]:
    if sheet.start is None:
        return
    margin = [""] * sheet.start[1]  # The library leaves out the empty columns on the left.
    decimal = dialect.decimal or "."
    rows = (
        Row(number, margin + [_text_of(value, decimal) for value in values])
        for number, values in enumerate(sheet.iter_rows(), 1)
        if number > dialect.skip_rows
    )
    while some_rows := list(islice(rows, _BLOCK_CELLS // sheet.width + 1)):
        yield from blocks_of(some_rows)


def load_sheet(path: str, name: str | None) -> CalamineSheet:
    if not importlib.util.find_spec("python_calamine"):
        raise UnsupportedError("Workbooks need the extra tables: pip install 'mslite-train[tables]'.")
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        _check_size(path)
        with open(path, "rb") as file, warnings.catch_warnings():
            # Newer versions ask for an argument that those for Python 3.10 do not have.
            warnings.simplefilter("ignore", DeprecationWarning)
            return _choose_sheet(CalamineWorkbook.from_filelike(file), path, name)
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}. Save it again, or as CSV.") from None


def _check_size(path: str) -> None:
    size = os.path.getsize(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = max(size, sum(member.file_size for member in archive.infolist()))
    if size > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{path} unpacks to {size:,} bytes, and the limit for a workbook is {MAX_WORKBOOK_BYTES:,}. Save it as CSV."
        )


def _choose_sheet(workbook: CalamineWorkbook, path: str, name: str | None) -> CalamineSheet:
    """Return the sheet of that name, or else the only one that is visible and has cells."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    if name is not None:
        if name not in workbook.sheet_names:
            raise InputError(f"{path} has no sheet {name!r}. {suggest_names(name, workbook.sheet_names)}")
        return workbook.get_sheet_by_name(name)
    sheets = [
        workbook.get_sheet_by_name(entry.name)
        for entry in workbook.sheets_metadata
        if entry.typ == SheetTypeEnum.WorkSheet and entry.visible == SheetVisibleEnum.Visible
    ]
    filled = [sheet for sheet in sheets if sheet.start is not None]
    if not filled:
        raise InputError(f"{path} is empty.")
    if len(filled) > 1:
        names = format_items(sheet.name for sheet in filled)
        raise InputError(f"{path} has several sheets: {names}. Say with {Option.SHEET} which has the data.")
    return filled[0]


def _text_of(value: object, decimal: str) -> str:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    return str(value).upper() if isinstance(value, bool) else str(value)
