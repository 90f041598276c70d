"""Tells a column of times from the others, reads its dates and clock times, and finds the gaps in it."""

from __future__ import annotations

import contextlib
import re
import warnings

import numpy as np

from mslite_train.data.tables.blocks import Block
from mslite_train.data.tables.numbers import MAX_QUOTED_LENGTH
from mslite_train.data.tables.table import Table, number_in
from mslite_train.errors import InputError, Option
from mslite_train.runtime.arrays import Array

# Text that is meant as a date or a time, also in forms that are not read.
_ANY_TIME = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?(T.*| .*)?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|(.* )?\d\d?:\d\d\b.*"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{4}|[A-Za-z]{3,9} \d\d?, \d{4}"
)
_YEAR_FIRST = re.compile(r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)[T ]*")
_DAY_FIRST = re.compile(r"(?P<day>\d\d?)\.(?P<month>\d\d?)\.(?P<year>\d{4}),? *")
_TIME_WORDS = {"time", "timestamp", "datetime", "uptime"}  # Any name with one of these may be a time's.
# So may one that is made of these alone. A capital T is a temperature.
_SHORT_TIME_WORDS = {
    *("t", "ts", "date", "elapsed", "epoch", "unix", "utc", "s", "sec", "secs", "seconds", "ms", "millis"),
    *("milliseconds", "us", "micros", "microseconds", "ns", "nanoseconds", "zeit", "temps", "tiempo"),
}
_MIN_UNIX_TIME = 1e9  # The year 2001 in seconds. Finer units give greater numbers.
_MAX_TURNING_SHARE = 0.25  # A clock turns back only where a recording starts.
_GAP_FACTOR = 1.5  # A step of this many usual ones is a gap, so that a single missing row is one.
_ROUNDING_MARGIN = 1.001


def is_time_text(cell: str) -> bool:
    return bool(_ANY_TIME.fullmatch(cell.strip()))


def is_numeric_clock(table: Table, column: int, *, has_windows: bool) -> bool:
    """Whether a column of numbers is sorted, and has either the name of a time or the values of a Unix time."""
    name = table.columns[column]
    if has_windows and name.casefold() in _TIME_WORDS:  # Windows over rows that are out of order would be wrong.
        return True
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
    has_short_name = words and words <= _SHORT_TIME_WORDS and name not in ("T", "S")
    has_name = words & _TIME_WORDS or has_short_name
    if not has_name and (number_in(next(table.top_cells(column))) or 0) < _MIN_UNIX_TIME:
        return False
    steps = np.diff([value for value in map(number_in, table.top_cells(column)) if value is not None])
    rises = np.count_nonzero(steps > 0)
    falls = np.count_nonzero(steps < 0)
    return bool((has_name or rises or falls) and min(rises, falls) <= _MAX_TURNING_SHARE * (rises + falls))


def parse_times(table: Table, block: Block, column: int) -> Array:
    """Return a column of dates or clock times as seconds."""
    cells = block.column(column)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy applies a time zone's offset, and warns that it does not keep it.
        times = _parse_iso(cells)
        if times is None:
            times = _parse_iso([_to_iso(cell) for cell in cells])
        if times is None:
            index = next(index for index, cell in enumerate(cells) if _parse_iso([_to_iso(cell)]) is None)
            raise _time_error(table, cells[index], block.row_numbers[index], column)
    return times


def _parse_iso(cells: list[str]) -> Array | None:
    with contextlib.suppress(ValueError):
        times = np.array(cells, "datetime64[us]")
        if not np.isnat(times).any():
            return times.astype(np.int64) / 1e6
    return None


def _to_iso(cell: str) -> str:
    """Rewrite a date with the year first or with points, a clock time, or both, as ISO 8601."""
    text = cell.strip()
    date = "1970-01-01"
    if match := _YEAR_FIRST.match(text) or _DAY_FIRST.match(text):
        date = f"{match['year']}-{match['month']:0>2}-{match['day']:0>2}"
        text = text[match.end() :] or "00:00"
    clock = text.replace(",", ".").replace(" ", "").removesuffix("UTC")
    return f"{date}T0{clock}" if clock[1:2] == ":" else f"{date}T{clock}"


def _time_error(table: Table, cell: str, row: int, column: int) -> InputError:
    if not cell.strip():
        return table.empty_cell_error(row, column)
    has_slashes = re.match(r"\s*\d\d?[-/]\d\d?[-/]\d", cell)
    fault = "a form of date that has the day first in some countries and the month in others"
    return InputError(
        f"{table.locate(row, column)}, has {cell[:MAX_QUOTED_LENGTH]!r}, which is "
        f"{fault if has_slashes else 'not a time that can be read'}. Write times as 2026-03-01 14:05:00 or as numbers. "
        f"If the rows have no gaps in time, name the column with {Option.IGNORE}."
    )


def find_gaps(steps: Array, max_gap: float | None) -> Array:
    """Return for each step from one row's time to the next whether it goes backwards or is too long."""
    if max_gap is None:
        # A clock that is coarser than the rows stands still between its ticks.
        forward = steps[steps > 0]
        if not len(forward):
            return steps < 0
        median, high = np.quantile(forward, [0.5, 0.9], method="lower", overwrite_input=True)
        # The high quantile allows for a clock that jitters. The median bounds it, for a log with very many gaps.
        max_gap = _GAP_FACTOR * min(high, 2 * median)
    return np.asarray((steps < 0) | (steps > max_gap * _ROUNDING_MARGIN))
