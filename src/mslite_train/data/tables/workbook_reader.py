"""A script that reads a workbook with python-calamine.

It is a child process, since that library allocates every cell up to a sheet's last row and column, and aborts if it
cannot. Its arguments are the path, the most bytes of memory that it may take, and optionally a sheet's name.

It writes lines of JSON. The first has the names of all sheets, and those of the candidates: the named sheet, or else
the visible ones with cells. If there is one candidate, each of its rows with a value follows, behind its number.
"""

from __future__ import annotations

import datetime
import json
import resource
import sys

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum


def _candidates(workbook: CalamineWorkbook, name: str | None) -> list[CalamineSheet]:
    if name is not None:
        return [workbook.get_sheet_by_name(name)] if name in workbook.sheet_names else []
    sheets = [
        workbook.get_sheet_by_name(entry.name)
        for entry in workbook.sheets_metadata
        if entry.typ == SheetTypeEnum.WorkSheet and entry.visible == SheetVisibleEnum.Visible
    ]
    return [sheet for sheet in sheets if sheet.start is not None]


def _time_to_json(value: object) -> float | str:
    return value.total_seconds() if isinstance(value, datetime.timedelta) else str(value)


def main(path: str, memory_bytes: str, name: str | None = None) -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit == resource.RLIM_INFINITY or hard_limit > int(memory_bytes):
        resource.setrlimit(resource.RLIMIT_AS, (int(memory_bytes), hard_limit))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(path, "rb") as file:
        workbook = CalamineWorkbook.from_filelike(file)
    sheets = _candidates(workbook, name)
    print(json.dumps([workbook.sheet_names, [sheet.name for sheet in sheets]]))
    if len(sheets) != 1 or sheets[0].start is None:
        return
    margin = [""] * sheets[0].start[1]  # The library leaves out the empty columns on the left.
    encode = json.JSONEncoder(default=_time_to_json, separators=(",", ":")).encode
    for number, values in enumerate(sheets[0].iter_rows(), 1):
        if values.count("") < len(values):
            print(encode([number, *margin, *values]))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except CalamineError as error:
        sys.exit(str(error))
