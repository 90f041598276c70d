"""Generates `attributes.h`, by which the bridge reads the attributes of a node in a .ms file.

The header has one constant for each attribute, with its field index in the operator's FlatBuffers table and its
default. Both come from the package's own table of operators, so that Python and C++ agree.
"""

from __future__ import annotations

import runpy
from pathlib import Path

OPERATOR_TABLE = Path(__file__).resolve().parent.parent / "src" / "mslite_train" / "formats" / "msfile" / "operators.py"
_CPP_TYPES = {"bool": "uint8_t", "i8": "int8_t", "i32": "int32_t", "i64": "int64_t", "f32": "float"}


def _declare_fields(fields: str) -> list[str]:
    """Return the C++ declarations for an operator's fields, which are given as "name:type" or "name:type=default".

    Only scalars and lists of int64 are declared, since the bridge reads no other type.
    """
    lines = []
    for index, field in enumerate(fields.split()):
        name, _, type_and_default = field.partition(":")
        field_type, _, default = type_and_default.partition("=")
        if field_type in _CPP_TYPES:
            lines.append(f"constexpr ScalarField<{_CPP_TYPES[field_type]}> {name}{{{index}, {default or 0}}};")
        elif field_type == "i64[]":
            lines.append(f"constexpr ListField {name}{{{index}}};")
    return lines


def write_header(path: Path) -> None:
    """Write the header, unless it is unchanged: a new modification time would make the bridge compile again."""
    lines = [f"// Generated from {OPERATOR_TABLE.name}.", "#pragma once", '#include "session/flat_table.h"']
    # The package cannot be imported while it is being built, so the one file is run by its path.
    fields_by_operator = runpy.run_path(str(OPERATOR_TABLE))["ATTRIBUTES"]
    for op, fields in fields_by_operator.items():
        if constants := _declare_fields(fields):
            lines += [f"namespace bridge::attr::{op} {{", *constants, "}"]
    text = "\n".join(lines) + "\n"
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
