"""Decodes a long vector of tables field by field with NumPy, which is many times faster than table by table.

The methods here make the same checks as their namesakes in `Reader`, on an array of positions at once.
"""

from __future__ import annotations

import struct
from collections.abc import Container
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer.reader import Reader
from mslite_train.formats.flatbuffer.schema import I32, SCALARS, SHARED_TYPES, U32, Field, Schema, layout

Columns: TypeAlias = dict[str, list[Any]]  # For each field, its value in each table of a vector.
_Integers: TypeAlias = NDArray[np.int64]


class ColumnReader(Reader):
    """A `Reader` that gives `Columns` for the vectors of the types in `column_types`, whose tables have no unions."""

    def __init__(self, data: memoryview, schema: Schema, column_types: Container[str]) -> None:
        super().__init__(data, schema)
        self._column_types = column_types
        # Names and indices occur several times each. One object for all occurrences saves much of a graph's memory.
        self._interned: dict[Any, Any] = {}

    def _read_value(self, position: int, type_name: str) -> Any:
        if type_name == "u32[]":
            return self._intern(super()._read_value(position, type_name))
        if type_name not in self._column_types:
            return super()._read_value(position, type_name)
        table_count = len(self._read_vector(position, 4)) // 4
        self._spend_budget(tables=table_count)
        table_positions = self._follow_offsets(position + 4 + 4 * np.arange(table_count, dtype=np.int64))
        return self._read_tables(table_positions, type_name.removesuffix("[]"))

    def _intern(self, values: list[Any]) -> tuple[Any, ...]:
        return tuple(map(self._interned.setdefault, values, values))

    def _check_ranges(self, starts: _Integers, sizes: _Integers | int, alignment: int) -> None:
        are_bad = (starts < 0) | (starts + sizes > len(self._data)) | (starts & (alignment - 1) != 0)
        if are_bad.any():
            first = are_bad.argmax()
            size = np.broadcast_to(sizes, starts.shape)[first]
            self._claim_range(int(starts[first]), int(size), alignment)  # This raises, and names the fault.

    def _claim_ranges(self, starts: _Integers, sizes: _Integers) -> None:
        self._check_ranges(starts, sizes, 4)
        self._structure_ranges.frombytes(np.column_stack((starts, starts + sizes)).tobytes())

    def _read_scalars(self, positions: _Integers, scalar: struct.Struct) -> NDArray[Any]:
        """Unlike `_read_scalar`, this leaves it to the caller to claim the table or vector that holds each scalar."""
        self._check_ranges(positions, scalar.size, scalar.size)
        all_scalars = np.frombuffer(self._data, scalar.format, len(self._data) // scalar.size)
        return all_scalars[positions // scalar.size]

    def _follow_offsets(self, positions: _Integers) -> _Integers:
        offsets = self._read_scalars(positions, U32)
        if not offsets.all():
            raise ModelError(f"it is damaged: the offset at byte {positions[offsets.argmin()]} is zero")
        return positions + offsets.astype(np.int64)

    def _read_tables(self, positions: _Integers, name: str) -> Columns:
        vtable_positions, vtable_numbers = np.unique(
            positions - self._read_scalars(positions, I32), return_inverse=True
        )
        vtables = [self._read_vtable(position, name) for position in vtable_positions.tolist()]
        table_sizes = np.array([max(vtable.table_size, I32.size) for vtable in vtables], np.int64)
        self._claim_ranges(positions, table_sizes[vtable_numbers])
        offsets_by_vtable = [{slot.field.name: slot.offset for slot in vtable.slots} for vtable in vtables]
        columns = {}
        for field in layout(self._schema.tables[name]):
            offsets = [stored.get(field.name, 0) for stored in offsets_by_vtable]
            if any(offsets):
                columns[field.name] = self._read_column(field, positions, np.array(offsets, np.int64)[vtable_numbers])
            else:
                columns[field.name] = [field.default] * len(positions)
        return columns

    def _read_column(self, field: Field, table_positions: _Integers, offsets: _Integers) -> list[Any]:
        """`offsets` says where the field is within each table. It is 0 for a table that leaves the field out."""
        (rows,) = offsets.nonzero()
        positions = (table_positions + offsets)[rows]
        if scalar := SCALARS.get(field.type):
            values: list[Any] = self._read_scalars(positions, scalar).tolist()
        else:
            values = self._read_values(self._follow_offsets(positions), field.type)
        if len(rows) == len(offsets):
            return values
        column = [field.default] * len(offsets)
        for row, value in zip(rows.tolist(), values, strict=True):
            column[row] = value
        return column

    def _read_values(self, positions: _Integers, type_name: str) -> list[Any]:
        if type_name == "str":
            return self._read_strings(positions)
        if type_name == "u32[]":
            return self._read_index_vectors(positions)
        if type_name not in SHARED_TYPES:
            return [self._read_value(position, type_name) for position in positions.tolist()]
        distinct_positions, numbers = np.unique(positions, return_inverse=True)
        distinct_values = [self._read_shared_value(position, type_name) for position in distinct_positions.tolist()]
        return [distinct_values[number] for number in numbers.tolist()]

    def _claim_vectors(self, positions: _Integers, item_size: int, terminator_size: int = 0) -> _Integers:
        """Return the number of items in each vector."""
        lengths = self._read_scalars(positions, U32).astype(np.int64)
        self._claim_ranges(positions, U32.size + item_size * lengths + terminator_size)
        self._spend_budget(byte_count=item_size * int(lengths.sum()))
        return lengths

    def _read_strings(self, positions: _Integers) -> list[str]:
        starts = positions + U32.size
        ends = starts + self._claim_vectors(positions, 1, terminator_size=1)
        terminators = self._read_scalars(ends, SCALARS["u8"])
        if terminators.any():
            raise ModelError(f"it is damaged: the string at byte {positions[terminators.argmax()]} has no end")
        strings = []
        for start, end in zip(starts.data, ends.data, strict=True):
            text = str(self._data[start:end], "utf-8", "surrogateescape")
            strings.append(self._interned.setdefault(text, text))
        return strings

    def _read_index_vectors(self, positions: _Integers) -> list[tuple[int, ...]]:
        lengths = self._claim_vectors(positions, U32.size)
        # All vectors are read as one, which is then cut at these bounds.
        ends = lengths.cumsum()
        starts = ends - lengths
        index_in_vector = np.arange(ends[-1]) - starts.repeat(lengths)
        item_positions = positions.repeat(lengths) + U32.size * (1 + index_in_vector)
        items = self._intern(self._read_scalars(item_positions, U32).tolist())
        return [items[start:end] for start, end in zip(starts.data, ends.data, strict=True)]
