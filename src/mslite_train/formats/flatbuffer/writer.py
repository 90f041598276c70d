"""Encodes tables, given as dicts, as a FlatBuffers file."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from mslite_train.formats.flatbuffer.schema import I32, OPAQUE, SCALARS, SHARED_TYPES, U32, Schema, layout
from mslite_train.formats.pieces import Piece, chunks_of
from mslite_train.system.files import Bytes

_CACHE_LINE = 64
_LARGE_PAYLOAD_BYTES = 1024  # A `bytes` field of this size or more is written after the tables.
_PAYLOAD_ALIGNMENT = 8  # Of a smaller one.

# A field that a table stores: its index, and then a scalar's type and number, or else None and the value's distance.
_Slot: TypeAlias = tuple[int, struct.Struct | None, Any]


class Writer:
    """Encodes one file. Large `bytes` fields are not copied: they follow the tables in the file.

    An offset can only point forward, so the tables are written from the back, each after the values that it refers to.
    The methods return where they wrote a value as its distance from the end of the tables, which is negative for a
    large field.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._reversed = bytearray()  # The bytes of the tables so far, last byte first.
        self._tail: list[Piece] = []  # What follows the tables in the file.
        self._tail_size = 0
        self._shared_distances: dict[tuple[str, str], int] = {}
        self._vtable_distances: dict[tuple[int, ...], int] = {}

    def root(self, name: str, table: Mapping[str, Any], identifier: bytes) -> Iterator[Bytes]:
        """Encode the root table, and return the chunks of the file in order."""
        return chunks_of(self.pieces(name, table, identifier))

    def pieces(self, name: str, table: Mapping[str, Any], identifier: bytes) -> list[Piece]:
        """Like `root`, but a large field that is deferred stays so."""
        try:
            root_distance = self._write_table(name, table)
        except struct.error as error:
            raise TypeError(f"A number does not fit its field: {error}.") from None
        header_size = U32.size + len(identifier)
        size = self._pad(header_size, _CACHE_LINE) + header_size  # The tables then fill whole cache lines.
        self._prepend(U32.pack(size - root_distance) + identifier)
        self._reversed.reverse()
        return [memoryview(self._reversed), *self._tail]

    def _pad(self, size: int, alignment: int) -> int:
        """Add zeros, so that the next `size` bytes will start at a multiple of `alignment`."""
        if padding := -(len(self._reversed) + size) % alignment:
            self._reversed += bytes(padding)
        return len(self._reversed)

    def _prepend(self, data: bytes) -> int:
        self._reversed += data[::-1]
        return len(self._reversed)

    def _write_table(self, name: str, table: Mapping[str, Any]) -> int:
        if name == OPAQUE:
            return self._write_opaque_table(table)
        fields = layout(self._schema.tables[name])
        slots: list[_Slot] = []
        for index, field in enumerate(fields):
            value = table.get(field.name)
            if value is None:
                continue
            if scalar := SCALARS.get(field.type):
                if value != field.default:
                    slots.append((index, scalar, value))
            elif field.type == "union":
                selector = table[fields[index - 1].name]
                slots.append((index, None, self._write_table(self._schema.union_table(selector), value)))
            elif "|" in field.type:
                selected = field.type.split("|")[table[fields[index - 1].name] - 1]
                slots.append((index, None, self._write_table(selected, value)))
            elif field.type in SHARED_TYPES:
                slots.append((index, None, self._write_shared_value(field.type, value)))
            else:
                slots.append((index, None, self._write_value(field.type, value)))
        return self._write_slots(slots)

    def _write_opaque_table(self, table: Mapping[str, Any]) -> int:
        """Write what `Reader._read_opaque_table` returned. The tables end on a cache line, so padding can align it."""
        self._pad(I32.size + len(table["fields"]) + table["phase"], 8)
        table_distance = self._prepend(I32.pack(len(table["vtable"])) + table["fields"])
        self._prepend(table["vtable"])
        return table_distance

    def _write_slots(self, slots: list[_Slot]) -> int:
        """Write a table, and also its vtable (see `Reader._read_vtable`) unless the file has an equal one."""
        table_end = len(self._reversed)
        field_distances = {}
        for index, scalar, number in slots:
            if scalar:
                self._pad(0, scalar.size)
                field_distances[index] = self._prepend(scalar.pack(number))
            else:
                distance = self._pad(0, U32.size) + U32.size
                field_distances[index] = self._prepend(U32.pack(distance - number))
        table_distance = self._pad(0, I32.size) + I32.size
        offsets = [0] * (slots[-1][0] + 1 if slots else 0)
        for index, distance in field_distances.items():
            offsets[index] = table_distance - distance
        vtable_size = 2 * (2 + len(offsets))
        vtable = vtable_size, table_distance - table_end, *offsets
        vtable_distance = self._vtable_distances.setdefault(vtable, table_distance + vtable_size)
        self._prepend(I32.pack(vtable_distance - table_distance))
        if vtable_distance > table_distance:
            self._prepend(struct.pack(f"<{len(vtable)}H", *vtable))
        return table_distance

    def _write_shared_value(self, type_name: str, value: Any) -> int:
        key = type_name, repr(value)
        if key not in self._shared_distances:
            self._shared_distances[key] = self._write_value(type_name, value)
        return self._shared_distances[key]

    def _write_value(self, type_name: str, value: Any) -> int:
        """Write anything but a scalar."""
        if type_name == "str":
            text = value.encode("utf-8", "surrogateescape")
            return self._write_vector(len(text), text + b"\0")
        if type_name == "bytes":
            if len(value) >= _LARGE_PAYLOAD_BYTES:
                return self._append_to_tail(value)
            payload = b"".join(chunks_of([value]))
            return self._write_vector(len(payload), payload, _PAYLOAD_ALIGNMENT)
        if not type_name.endswith("[]"):
            return self._write_table(type_name, value)
        item_type = type_name.removesuffix("[]")
        if scalar := SCALARS.get(item_type):
            items = np.fromiter(value, scalar.format)
            return self._write_vector(len(items), items.tobytes(), max(scalar.size, U32.size))
        distances = [self._write_table(item_type, item) for item in value]
        first_distance = self._pad(0, U32.size) + U32.size * len(distances)
        offsets = [first_distance - U32.size * index - distance for index, distance in enumerate(distances)]
        return self._write_vector(len(offsets), struct.pack(f"<{len(offsets)}I", *offsets))

    def _write_vector(self, length: int, items: bytes, alignment: int = U32.size) -> int:
        self._pad(len(items), alignment)
        return self._prepend(U32.pack(length) + items)

    def _append_to_tail(self, payload: Piece) -> int:
        # Weights are used in place, and vector loads are fastest from the start of a cache line.
        padding = bytes(-(self._tail_size + U32.size) % _CACHE_LINE)
        vector_position = self._tail_size + len(padding)
        self._tail += [padding + U32.pack(len(payload)), payload]
        self._tail_size = vector_position + U32.size + len(payload)
        return -vector_position
