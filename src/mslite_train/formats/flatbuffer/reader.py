"""Decodes a FlatBuffers file table by table, and checks every offset and length in it."""

from __future__ import annotations

import struct
from array import array
from typing import Any, NamedTuple

import numpy as np

from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer.schema import I32, OPAQUE, SCALARS, SHARED_TYPES, U32, Field, Schema, Table, layout
from mslite_train.limits import MAX_TABLES

_RANGES_PER_CHECK = 2**14  # This bounds the memory that the search for overlaps takes.


class _Slot(NamedTuple):
    """Where a table stores one of its fields."""

    field: Field
    offset: int  # From the start of the table.
    encoding: struct.Struct  # Of what is stored there: the scalar itself, or else an offset to the value.
    is_scalar: bool
    previous_field: str  # If this field is a union, that one selects its table.


class _Vtable(NamedTuple):
    """A decoded vtable: FlatBuffers's list of the fields that a table stores. Many tables share one."""

    defaults: Table
    slots: list[_Slot]
    table_size: int


class Reader:
    """Decodes a file, and raises ModelError with a clause if it is damaged.

    An absent scalar gets its default, and any other absent field is None. `bytes` fields are views of `data`.
    """

    def __init__(self, data: memoryview, schema: Schema) -> None:
        self._data = data
        self._schema = schema
        self._shared_values: dict[tuple[int, str], Any] = {}
        self._vtables: dict[tuple[int, str], _Vtable] = {}
        # Offsets may share a target, so without these budgets a small file could unfold into a huge one.
        self._bytes_left = 4 * len(data) + 4096
        self._tables_left = MAX_TABLES
        # The byte ranges read so far, as start, end, start, end, ...: those of `bytes` fields, and all others.
        self._payload_ranges = array("q")
        self._structure_ranges = array("q")

    def root(self, table: str) -> Table:
        """Decode the whole file, whose root is a table of that name."""
        root = self._read_table(self._follow_offset(0), table)
        self._check_no_structure_in_payloads()
        return root

    def _check_no_structure_in_payloads(self) -> None:
        """Weights are trained in place, so a length or an offset inside one would change after it was checked."""
        payloads = np.array(self._payload_ranges).reshape(-1, 2)
        payload_starts, payload_ends = payloads[payloads[:, 0].argsort()].T
        # A range overlaps a payload if the payloads that start before its end reach past its start.
        furthest_ends = np.maximum.accumulate(np.append(0, payload_ends))
        structure = np.frombuffer(self._structure_ranges, np.int64).reshape(-1, 2)
        for first in range(0, len(structure), _RANGES_PER_CHECK):
            starts, ends = structure[first : first + _RANGES_PER_CHECK].T
            overlaps = furthest_ends[payload_starts.searchsorted(ends)] > starts
            if overlaps.any():
                raise ModelError(
                    f"it is damaged: the value at byte {starts[overlaps.argmax()]} lies in a tensor's data"
                )

    def _spend_budget(self, *, tables: int = 0, byte_count: int = 0) -> None:
        self._tables_left -= tables
        if self._tables_left < 0:
            raise ModelError(f"it has more than {MAX_TABLES} parts")
        self._bytes_left -= byte_count
        if self._bytes_left < 0:
            raise ModelError("it is damaged: its parts overlap")

    def _claim_range(self, position: int, size: int, alignment: int, *, is_payload: bool = False) -> None:
        """Check that the bytes lie in the file and are aligned, and record that they were read."""
        if position < 0 or position + size > len(self._data):
            raise ModelError(f"it is cut short or damaged: it refers to byte {position + size} of {len(self._data)}")
        if position % alignment:
            raise ModelError(f"it is damaged: the value at byte {position} is misaligned")
        if size:
            ranges = self._payload_ranges if is_payload else self._structure_ranges
            ranges.extend((position, position + size))

    def _read_scalar(self, position: int, scalar: struct.Struct) -> Any:
        self._claim_range(position, scalar.size, scalar.size)
        return scalar.unpack_from(self._data, position)[0]

    def _follow_offset(self, position: int) -> int:
        offset: int = self._read_scalar(position, U32)
        if not offset:
            raise ModelError(f"it is damaged: the offset at byte {position} is zero")
        return position + offset

    def _read_vector(self, position: int, item_size: int, *, is_payload: bool = False) -> memoryview:
        """Return the bytes of a vector's items, which follow their 4-byte count."""
        size = self._read_scalar(position, U32) * item_size
        start = position + 4
        self._claim_range(start, size, 1, is_payload=is_payload)
        self._spend_budget(byte_count=size)
        return self._data[start : start + size]

    def _read_table(self, position: int, name: str) -> Table:
        self._spend_budget(tables=1)
        if name == OPAQUE:
            return self._read_opaque_table(position)
        vtable = self._read_vtable(position - self._read_scalar(position, I32), name)
        self._claim_range(position, vtable.table_size, 4)
        table = vtable.defaults.copy()
        for field, offset, encoding, is_scalar, previous_field in vtable.slots:
            slot_position = position + offset
            if slot_position % encoding.size:
                raise ModelError(f"it is damaged: the value at byte {slot_position} is misaligned")
            (number,) = encoding.unpack_from(self._data, slot_position)
            if is_scalar:
                table[field.name] = number
                continue
            type_name = field.type
            if type_name == "union":
                type_name = self._schema.union_table(table[previous_field])
            elif "|" in type_name:
                type_name = _alternative_table(field, table[previous_field])
            if not number:
                raise ModelError(f"it is damaged: the offset at byte {slot_position} is zero")
            read = self._read_shared_value if type_name in SHARED_TYPES else self._read_value
            table[field.name] = read(slot_position + number, type_name)
        return table

    def _read_opaque_table(self, position: int) -> Table:
        """Return a table's vtable, the bytes of its fields, and its position modulo 8, which aligns them."""
        vtable_position = position - self._read_scalar(position, I32)
        vtable_size, table_size = (self._read_scalar(vtable_position + offset, SCALARS["u16"]) for offset in (0, 2))
        if min(vtable_size, table_size) < 4 or vtable_size % 2:
            raise ModelError(f"it is damaged: the table at byte {position} has no size")
        self._claim_range(vtable_position, vtable_size, 2)
        self._claim_range(position, table_size, 4)
        self._spend_budget(byte_count=table_size)
        vtable = bytes(self._data[vtable_position : vtable_position + vtable_size])
        return {
            "vtable": vtable,
            "fields": bytes(self._data[position + 4 : position + table_size]),
            "phase": position % 8,
        }

    def _read_vtable(self, position: int, name: str) -> _Vtable:
        """A vtable is a list of 16-bit numbers: its own size, the table's size, and each field's offset or else 0."""
        if vtable := self._vtables.get((position, name)):
            return vtable
        fields = layout(self._schema.tables[name])
        self._claim_range(position, 4, 2)
        (vtable_size,) = struct.unpack_from("<H", self._data, position)
        self._claim_range(position, vtable_size, 2)
        stored_fields = max(vtable_size // 2 - 2, 0)
        offsets = struct.unpack_from(f"<{stored_fields}H", self._data, position + 4)
        if self._schema.is_complete and any(offsets[len(fields) :]):
            raise ModelError(f"the table at its byte {position} has a field that is too new, or damaged")
        slots = []
        for index, offset in enumerate(offsets[: len(fields)]):
            if offset:
                field = fields[index]
                encoding = SCALARS.get(field.type, U32)
                slots.append(_Slot(field, offset, encoding, field.type in SCALARS, fields[index - 1].name))
        table_size = max((slot.offset + slot.encoding.size for slot in slots), default=0)
        vtable = _Vtable({field.name: field.default for field in fields}, slots, table_size)
        self._vtables[position, name] = vtable
        return vtable

    def _read_shared_value(self, position: int, type_name: str) -> Any:
        key = position, type_name
        if key not in self._shared_values:
            self._shared_values[key] = self._read_value(position, type_name)
        return self._shared_values[key]

    def _read_value(self, position: int, type_name: str) -> Any:
        """Read anything but a scalar."""
        if type_name == "bytes":
            return self._read_vector(position, 1, is_payload=True)
        if type_name == "str":
            text = self._read_vector(position, 1)
            terminator = self._read_scalar(position + 4 + len(text), SCALARS["u8"])
            if terminator != 0:
                raise ModelError(f"it is damaged: the string at byte {position} has no end")
            return str(text, "utf-8", "surrogateescape")
        if not type_name.endswith("[]"):
            return self._read_table(position, type_name)
        item_type = type_name.removesuffix("[]")
        if scalar := SCALARS.get(item_type):
            items = self._read_vector(position, scalar.size)
            return struct.unpack(f"<{len(items) // scalar.size}{scalar.format[-1]}", items)
        offsets = self._read_vector(position, 4)
        offset_positions = range(position + 4, position + 4 + len(offsets), 4)
        return tuple(self._read_table(self._follow_offset(start), item_type) for start in offset_positions)


def _alternative_table(field: Field, number: int) -> str:
    tables = field.type.split("|")
    if not 1 <= number <= len(tables):
        raise ModelError(f"it has {field.name} of the kind {number}, which is damaged or not supported")
    return tables[number - 1]
