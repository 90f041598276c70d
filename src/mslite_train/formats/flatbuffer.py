"""Reads and writes FlatBuffers, the encoding of .ms and TFLite files, with each table as a dict.

A `Schema` describes the tables in the short notation of `layout`, so no generated code is needed. Writing uses the
`flatbuffers` package. Reading is done here, because that package's reader checks no bounds.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mslite_train.errors import ModelError
from mslite_train.limits import MAX_TABLES

_CACHE_LINE = 64
_LARGE_PAYLOAD_BYTES = 1024  # A `bytes` field of this size or more is written after the tables.
_STRUCT_CODES = {
    "bool": "?", "i8": "b", "u8": "B", "u16": "H", "i32": "i", "u32": "I", "i64": "q", "f32": "f", "f64": "d",
}  # fmt: skip
_SCALARS = {name: struct.Struct("<" + code) for name, code in _STRUCT_CODES.items()}
_U32, _I32 = _SCALARS["u32"], _SCALARS["i32"]
# How the methods of the package's builder name each scalar type.
_BUILDER_TYPES = {
    "bool": "Bool", "i8": "Int8", "u8": "Uint8", "i32": "Int32", "u32": "Uint32", "i64": "Int64", "f32": "Float32",
    "f64": "Float64",
}  # fmt: skip
# Equal values of these types are written and read once. Shapes and attributes repeat, and the package writes slowly.
_SHARED_TYPES = {"i32[]", "Primitive"}

Table: TypeAlias = dict[str, Any]


@dataclass(frozen=True, eq=False)
class DeferredBytes:
    """A large non-contiguous array that is copied to bytes only as it is written, so that one copy exists at a time."""

    array: np.ndarray[Any, Any]

    def __len__(self) -> int:
        return self.array.nbytes

    def data(self) -> memoryview:
        return np.ascontiguousarray(self.array).reshape(-1).view(np.uint8).data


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


@cache
def layout(text: str) -> tuple[Field, ...]:
    """Parse the fields of a table, which are written as `name:type` or `name:type=default` with spaces between.

    A type is a scalar, `str`, `bytes`, `union` or the name of a table, and `[]` after it makes a vector. `A|B` is a
    union of just those tables, which can be read but not written. The field before a union selects its table, from 1.
    """
    fields = []
    for item in text.split():
        name, _, type_and_default = item.partition(":")
        type_name, _, default_text = type_and_default.partition("=")
        default = None
        if scalar := _SCALARS.get(type_name):
            number = float(default_text or 0)
            # Packing rounds the default to its type, so that it equals the same number read from a file.
            (default,) = scalar.unpack(scalar.pack(number if type_name.startswith("f") else int(number)))
        fields.append(Field(name, type_name, default))
    return tuple(fields)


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
    `converters` has a function for some kinds of table. It replaces each such table in a vector as soon as it is read.
    """

    def __init__(self, data: memoryview, schema: Schema, converters: Mapping[str, Callable[[Table], Any]] = {}) -> None:
        self._data = data
        self._schema = schema
        self._converters = converters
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
        structure_starts, structure_ends = np.array(self._structure_ranges).reshape(-1, 2).T
        # A range overlaps a payload if the payloads that start before its end reach past its start.
        furthest_ends = np.maximum.accumulate(np.append(0, payload_ends))
        overlaps = furthest_ends[payload_starts.searchsorted(structure_ends)] > structure_starts
        if overlaps.any():
            position = structure_starts[overlaps.argmax()]
            raise ModelError(f"it is damaged: the value at byte {position} lies in a tensor's data")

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
        offset: int = self._read_scalar(position, _U32)
        if not offset:
            raise ModelError(f"it is damaged: the offset at byte {position} is zero")
        return position + offset

    def _read_vector(self, position: int, item_size: int, *, is_payload: bool = False) -> memoryview:
        """Return the bytes of a vector's items, which follow their 4-byte count."""
        size = self._read_scalar(position, _U32) * item_size
        start = position + 4
        self._claim_range(start, size, 1, is_payload=is_payload)
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ModelError("it is damaged: its parts overlap")
        return self._data[start : start + size]

    def _read_table(self, position: int, name: str) -> Table:
        self._tables_left -= 1
        if self._tables_left < 0:
            raise ModelError(f"it has more than {MAX_TABLES} parts")
        vtable_position = position - self._read_scalar(position, _I32)
        vtable = self._vtables.get((vtable_position, name))
        if vtable is None:
            vtable = self._vtables[vtable_position, name] = self._read_vtable(vtable_position, name)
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
                type_name = _union_table(self._schema, table[previous_field])
            elif "|" in type_name:
                type_name = _alternative_table(field, table[previous_field])
            if not number:
                raise ModelError(f"it is damaged: the offset at byte {slot_position} is zero")
            read = self._read_shared_value if type_name in _SHARED_TYPES else self._read_value
            table[field.name] = read(slot_position + number, type_name)
        return table

    def _read_vtable(self, position: int, name: str) -> _Vtable:
        """A vtable is a list of 16-bit numbers: its own size, the table's size, and each field's offset or else 0."""
        fields = layout(self._schema.tables[name])
        self._claim_range(position, 4, 2)
        (vtable_size,) = struct.unpack_from("<H", self._data, position)
        self._claim_range(position, vtable_size, 2)
        stored_fields = max(vtable_size // 2 - 2, 0)
        offsets = struct.unpack_from(f"<{min(stored_fields, len(fields))}H", self._data, position + 4)
        slots = []
        for index, offset in enumerate(offsets):
            if offset:
                field = fields[index]
                encoding = _SCALARS.get(field.type, _U32)
                slots.append(_Slot(field, offset, encoding, field.type in _SCALARS, fields[index - 1].name))
        table_size = max((slot.offset + slot.encoding.size for slot in slots), default=0)
        return _Vtable({field.name: field.default for field in fields}, slots, table_size)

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
            terminator = self._read_scalar(position + 4 + len(text), _SCALARS["u8"])
            if terminator != 0:
                raise ModelError(f"it is damaged: the string at byte {position} has no end")
            return str(text, "utf-8", "surrogateescape")
        if not type_name.endswith("[]"):
            return self._read_table(position, type_name)
        item_type = type_name.removesuffix("[]")
        if scalar := _SCALARS.get(item_type):
            items = self._read_vector(position, scalar.size)
            return struct.unpack(f"<{len(items) // scalar.size}{_STRUCT_CODES[item_type]}", items)
        offsets = self._read_vector(position, 4)
        offset_positions = range(position + 4, position + 4 + len(offsets), 4)
        tables = (self._read_table(self._follow_offset(start), item_type) for start in offset_positions)
        if convert := self._converters.get(item_type):
            return tuple(convert(table) for table in tables)
        return tuple(tables)


def _union_table(schema: Schema, number: int) -> str:
    if not 1 <= number <= len(schema.union):
        raise ModelError(f"it has operator number {number}, which is damaged or newer than MindSpore Lite 2.6")
    return schema.union[number - 1]


def _alternative_table(field: Field, number: int) -> str:
    tables = field.type.split("|")
    if not 1 <= number <= len(tables):
        raise ModelError(f"it has {field.name} of the kind {number}, which is damaged or not supported")
    return tables[number - 1]


class Writer:
    """Encodes one file. Large `bytes` fields are not copied into the builder: they follow the tables in the file.

    The builder fills its buffer from the back. So the methods return where they wrote a value as its distance from the
    end of the tables, and that is negative for a large field.
    """

    def __init__(self, schema: Schema) -> None:
        import flatbuffers  # Most runs never write, and start faster without it.

        self._schema = schema
        self._builder = flatbuffers.Builder(1 << 16)
        self._tail: list[bytes | memoryview | DeferredBytes] = []  # What follows the tables in the file.
        self._tail_size = 0
        self._shared_offsets: dict[tuple[str, str], int] = {}

    def root(self, name: str, table: Mapping[str, Any], identifier: bytes) -> Iterator[bytes | memoryview]:
        """Encode the root table, and return the parts of the file in order."""
        self._builder.Prep(_CACHE_LINE, 0)  # The tables then fill whole cache lines.
        self._builder.Finish(self._write_table(name, table), file_identifier=identifier)
        tables = memoryview(self._builder.Bytes)[self._builder.Head() :]
        return (part.data() if isinstance(part, DeferredBytes) else part for part in (tables, *self._tail))

    def _write_table(self, name: str, table: Mapping[str, Any]) -> int:
        builder = self._builder
        fields = layout(self._schema.tables[name])
        # The builder needs everything that a table refers to before the table itself is started.
        offsets = {}
        for index, field in enumerate(fields):
            value = table.get(field.name)
            if value is None or field.type in _SCALARS:
                continue
            if field.type == "union":
                selector = table[fields[index - 1].name]
                offsets[index] = self._write_table(_union_table(self._schema, selector), value)
            elif field.type in _SHARED_TYPES:
                offsets[index] = self._write_shared_value(field.type, value)
            else:
                offsets[index] = self._write_value(field.type, value)
        builder.StartObject(len(fields))
        for index, field in enumerate(fields):
            if index in offsets:  # These calls accept a negative offset, which the builder's own method does not.
                builder.Prep(4, 0)
                builder.PlaceUOffsetT(builder.Offset() + 4 - offsets[index])
                builder.Slot(index)
            elif field.type in _SCALARS:
                value = table.get(field.name, field.default)
                if value != field.default:
                    getattr(builder, f"Prepend{_BUILDER_TYPES[field.type]}Slot")(index, value, None)
        return int(builder.EndObject())

    def _write_shared_value(self, type_name: str, value: Any) -> int:
        key = type_name, repr(value)
        if key not in self._shared_offsets:
            self._shared_offsets[key] = self._write_value(type_name, value)
        return self._shared_offsets[key]

    def _write_value(self, type_name: str, value: Any) -> int:
        """Write anything but a scalar."""
        builder = self._builder
        if type_name == "str":
            return int(builder.CreateString(value.encode("utf-8", "surrogateescape")))
        if type_name == "bytes":
            if len(value) >= _LARGE_PAYLOAD_BYTES:
                return self._append_to_tail(value)
            builder.Prep(8, len(value))
            return int(builder.CreateNumpyVector(np.frombuffer(value, np.uint8)))
        if not type_name.endswith("[]"):
            return self._write_table(type_name, value)
        item_type = type_name.removesuffix("[]")
        if item_type in _STRUCT_CODES:
            return int(builder.CreateNumpyVector(np.array(value, "<" + _STRUCT_CODES[item_type])))
        offsets = [self._write_table(item_type, item) for item in value]
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return int(builder.EndVector())

    def _append_to_tail(self, payload: bytes | memoryview | DeferredBytes) -> int:
        # Weights are used in place, and vector loads are fastest from the start of a cache line.
        padding = bytes(-(self._tail_size + _U32.size) % _CACHE_LINE)
        vector_position = self._tail_size + len(padding)
        self._tail += [padding + _U32.pack(len(payload)), payload]
        self._tail_size = vector_position + _U32.size + len(payload)
        return -vector_position
