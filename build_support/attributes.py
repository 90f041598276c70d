"""Writes the header by which the bridge reads a node's attributes, from the package's own table of operators."""

from __future__ import annotations

import runpy
from pathlib import Path

TABLE = Path(__file__).resolve().parent.parent / "src" / "mslite_train" / "formats" / "msfile" / "operators.py"
_TYPES = {"bool": "uint8_t", "i8": "int8_t", "i32": "int32_t", "i64": "int64_t", "f32": "float"}


def _constants(fields: str) -> list[str]:
    lines = []
    for position, field in enumerate(fields.split()):
        name, _, rest = field.partition(":")
        kind, _, default = rest.partition("=")
        if kind in _TYPES:
            lines.append(f"constexpr ScalarField<{_TYPES[kind]}> {name}{{{position}, {default or 0}}};")
        elif kind == "i64[]":
            lines.append(f"constexpr ListField {name}{{{position}}};")
    return lines


def write_header(path: Path) -> None:
    """An unchanged file keeps its time, so that nothing is compiled again."""
    lines = [f"// Generated from {TABLE.name}.", "#pragma once", '#include "session/flat_table.h"']
    for op, fields in runpy.run_path(str(TABLE))["ATTRIBUTES"].items():
        if constants := _constants(fields):
            lines += [f"namespace bridge::attr::{op} {{", *constants, "}"]
    text = "\n".join(lines) + "\n"
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
