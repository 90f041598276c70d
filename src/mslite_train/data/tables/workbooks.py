"""Reads a sheet of a workbook through `workbook_reader.py`, as the blocks of text that its CSV file would give."""

from __future__ import annotations

import importlib.util
import io
import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mslite_train.arguments import format_items, suggest_names
from mslite_train.data.tables.blocks import Block, Dialect, Row, blocks_of
from mslite_train.errors import InputError, Option, OutOfMemoryError, UnsupportedError
from mslite_train.limits import MAX_WORKBOOK_BYTES, MAX_WORKBOOK_MEMORY_BYTES
from mslite_train.system.children import run_child

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BLOCK_BYTES = 1 << 17
_MAX_SECONDS = 600  # A slow board reads the largest workbook in less.


class Sheet(NamedTuple):
    name: str
    rows: io.BytesIO  # The reader's lines, from the first row on.


def is_workbook(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in SUFFIXES


def read_blocks(sheet: Sheet, dialect: Dialect) -> Iterator[Block]:
    decimal = dialect.decimal or "."
    with sheet.rows:
        while lines := sheet.rows.readlines(_BLOCK_BYTES):
            rows = [
                Row(number, [_text_of(value, decimal) for value in values])
                for number, *values in map(json.loads, lines)
                if number > dialect.skip_rows
            ]
            yield from blocks_of(rows)


def load_sheet(path: str, name: str | None) -> Sheet:
    """Return the sheet of that name, or else the only one that is visible and has cells."""
    if not importlib.util.find_spec("python_calamine"):
        raise UnsupportedError("Workbooks need the extra tables: pip install 'mslite-train[tables]'.")
    try:
        _check_size(path)
        lines = io.BytesIO(_run_reader(path, name))
    except (zipfile.BadZipFile, subprocess.TimeoutExpired) as error:
        raise _unreadable_error(path, str(error)) from None
    all_names, candidates = json.loads(lines.readline())
    if name is not None and not candidates:
        raise InputError(f"{path} has no sheet {name!r}. {suggest_names(name, all_names)}")
    if not candidates:
        raise InputError(f"{path} is empty.")
    if len(candidates) > 1:
        names = format_items(candidates)
        raise InputError(f"{path} has several sheets: {names}. Say with {Option.SHEET} which has the data.")
    return Sheet(candidates[0], lines)


def _check_size(path: str) -> None:
    size = os.path.getsize(path)
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = max(size, sum(member.file_size for member in archive.infolist()))
    if size > MAX_WORKBOOK_BYTES:
        raise InputError(
            f"{path} unpacks to {size:,} bytes, and the limit for a workbook is {MAX_WORKBOOK_BYTES:,}. Save it as CSV."
        )


def _run_reader(path: str, sheet_name: str | None) -> bytes:
    # As a script, the reader would have its own folder on the import path, where `numbers` hides Python's module.
    run_file = "import runpy, sys; del sys.path[0]; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    reader = str(Path(__file__).with_name("workbook_reader.py"))
    command = [sys.executable, "-c", run_file, reader, path, str(MAX_WORKBOOK_MEMORY_BYTES)]
    if sheet_name is not None:
        command.append(sheet_name)
    try:
        result = run_child("the workbook's reader", command, seconds=_MAX_SECONDS, environment=os.environ)
    except OutOfMemoryError:
        raise InputError(
            f"{path} does not fit in memory, with every cell up to its last row and column. "
            "Delete any cell that lies far from the table, or save it as CSV."
        ) from None
    if result.returncode:
        *_, reason = result.stderr.decode(errors="replace").splitlines() or ["its reader crashed"]
        raise _unreadable_error(path, reason)
    return result.stdout


def _unreadable_error(path: str, reason: str) -> InputError:
    return InputError(f"{path} cannot be read as a workbook: {reason}. Save it again, or as CSV.")


def _text_of(value: object, decimal: str) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    return str(value).upper() if isinstance(value, bool) else str(value)
