"""Describes the tables of a FlatBuffers format, for the reader and the writer."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from mslite_train.errors import ModelError

_STRUCT_CODES = {
    "bool": "?", "i8": "b", "u8": "B", "u16": "H", "i32": "i", "u32": "I", "i64": "q", "f32": "f", "f64": "d",
}  # fmt: skip
SCALARS = {name: struct.Struct("<" + code) for name, code in _STRUCT_CODES.items()}
U32, I32 = SCALARS["u32"], SCALARS["i32"]
# Equal values of these types are written and read once, since shapes and attributes repeat.
SHARED_TYPES = {"i32[]", "Primitive"}

# In a union, this stands for a table of scalars whose fields are not known. It is read and written as bytes.
OPAQUE = "opaque"

Table: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    default: Any


@dataclass(frozen=True)
class Schema:
    """The tables of a file format."""

    tables: Mapping[str, str]  # The fields of each table, in the notation of `layout`.
    union: list[str]  # The tables that a field of type `union` can hold. The field before it selects one, from 1.
    is_complete: bool = False  # Whether a stored field that `tables` lacks is an error, and not just skipped.

    def union_table(self, number: int) -> str:
        if not 1 <= number <= len(self.union):
            raise ModelError(f"it has operator number {number}, which is damaged or newer than MindSpore Lite 2.6")
        return self.union[number - 1]


@cache
def layout(text: str) -> tuple[Field, ...]:
    """Parse the fields of a table, which are written as `name:type` or `name:type=default` with spaces between.

    A type is a scalar, `str`, `bytes`, `union` or the name of a table, and `[]` after it makes a vector. `A|B` is a
    union of just those tables. The field before a union selects its table, from 1.
    """
    fields = []
    for item in text.split():
        name, _, type_and_default = item.partition(":")
        type_name, _, default_text = type_and_default.partition("=")
        default = None
        if scalar := SCALARS.get(type_name):
            number = float(default_text or 0)
            # Packing rounds the default to its type, so that it equals the same number read from a file.
            (default,) = scalar.unpack(scalar.pack(number if type_name.startswith("f") else int(number)))
        fields.append(Field(name, type_name, default))
    return tuple(fields)
