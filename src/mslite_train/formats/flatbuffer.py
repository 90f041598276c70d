"""FlatBuffers tables as dicts. The `flatbuffers` package writes them, but its reader checks no bounds."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from mslite_train.errors import ModelError
from mslite_train.limits import MAX_TABLES

_CACHE_LINE = 64
_CODES = {"bool": "?", "i8": "b", "u8": "B", "u16": "H", "i32": "i", "u32": "I", "i64": "q", "f32": "f", "f64": "d"}
_SCALARS = {name: struct.Struct("<" + code) for name, code in _CODES.items()}
_U32, _I32 = _SCALARS["u32"], _SCALARS["i32"]
_SLOT_WRITERS = {
    "bool": "Bool", "i8": "Int8", "u8": "Uint8", "i32": "Int32", "u32": "Uint32", "i64": "Int64", "f32": "Float32",
    "f64": "Float64",
}  # fmt: skip
_SHARED = {"i32[]", "Primitive"}  # Shapes and attributes repeat, and the package is slow to write them.

Table: TypeAlias = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Later:
    """The bytes of a large array that is not contiguous, so that only one such is copied at a time."""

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


# The defaults; each field that is there, with its offset, its type if scalar and the name before it; their end.
_Vtable: TypeAlias = tuple[Table, list[tuple[Field, int, struct.Struct | None, str]], int]


@dataclass(frozen=True)
class Schema:
    """`tables` holds each table's layout. The table of a `union` field is `union[value of the field before it - 1]`."""

    tables: Mapping[str, str]
    union: list[str]


@cache
def layout(text: str) -> tuple[Field, ...]:
    """Parse `name:type=default ...`. A type is a scalar, `str`, `bytes`, `union` or a table; `[]` makes a vector.

    `A|B` is a union of those tables, which is only read. The field before it says which, counting from 1.
    """
    fields = []
    for item in text.split():
        name, _, rest = item.partition(":")
        kind, _, given = rest.partition("=")
        default = None
        if scalar := _SCALARS.get(kind):
            number = float(given or 0)
            default = scalar.unpack(scalar.pack(number if kind.startswith("f") else int(number)))[0]
        fields.append(Field(name, kind, default))
    return tuple(fields)


class Reader:
    """Absent scalars get their defaults, and anything else that is absent is None. Bytes are not copied.

    The tables of a vector go through the function that `makers` has for their kind, as soon as each is read.
    """

    def __init__(self, data: memoryview, schema: Schema, makers: Mapping[str, Callable[[Table], Any]] = {}) -> None:
        self._data, self._schema, self._makers = data, schema, makers
        self._shared: dict[tuple[int, str], Any] = {}
        # Offsets may share a target, so a small file could otherwise unfold into a huge one.
        self._bytes_left, self._tables_left = 4 * len(data) + 4096, MAX_TABLES
        # The starts and ends, in turns, of the `bytes` fields and of all else that was read.
        self._payloads, self._structure = array("q"), array("q")
        self._vtables: dict[tuple[int, str], _Vtable] = {}

    def root(self, table: str) -> Table:
        root = self._table(self._follow(0), table)
        self._check_apart()
        return root

    def _check_apart(self) -> None:
        """Weights are trained in place, so a length or an offset that lies in one would change after this check."""
        payloads, structure = (np.array(spans).reshape(-1, 2) for spans in (self._payloads, self._structure))
        starts, ends = payloads[payloads[:, 0].argsort()].T
        reach = np.maximum.accumulate(np.append(0, ends))
        if (inside := reach[starts.searchsorted(structure[:, 1])] > structure[:, 0]).any():
            raise ModelError(
                f"it is damaged: the value at byte {structure[inside.argmax(), 0]} lies in a tensor's data"
            )

    def _need(self, at: int, size: int, alignment: int, *, payload: bool = False) -> None:
        if at < 0 or at + size > len(self._data):
            raise ModelError(f"it is cut short or damaged: it refers to byte {at + size} of {len(self._data)}")
        if at % alignment:
            raise ModelError(f"it is damaged: the value at byte {at} is misaligned")
        if size:
            (self._payloads if payload else self._structure).extend((at, at + size))

    def _scalar(self, at: int, scalar: struct.Struct) -> Any:
        self._need(at, scalar.size, scalar.size)
        return scalar.unpack_from(self._data, at)[0]

    def _follow(self, at: int) -> int:
        if not (offset := self._scalar(at, _U32)):
            raise ModelError(f"it is damaged: the offset at byte {at} is zero")
        return at + int(offset)

    def _vector(self, at: int, item_size: int, *, payload: bool = False) -> memoryview:
        size = self._scalar(at, _U32) * item_size
        self._need(at + 4, size, 1, payload=payload)
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise ModelError("it is damaged: its parts overlap")
        return self._data[at + 4 : at + 4 + size]

    def _table(self, at: int, name: str) -> Table:
        self._tables_left -= 1
        if self._tables_left < 0:
            raise ModelError(f"it has more than {MAX_TABLES} parts")
        key = at - self._scalar(at, _I32), name
        defaults, present, end = self._vtables.get(key) or self._vtables.setdefault(key, self._vtable(*key))
        self._need(at, end, 4)
        table = defaults.copy()
        for field, offset, scalar, before in present:
            if (place := at + offset) % (scalar or _U32).size:
                raise ModelError(f"it is damaged: the value at byte {place} is misaligned")
            (number,) = (scalar or _U32).unpack_from(self._data, place)
            if scalar:
                table[field.name] = number
            else:
                kind = _member(self._schema, table[before]) if field.type == "union" else field.type
                kind = _alternative(field, table[before]) if "|" in kind else kind
                target = place + number if number else self._follow(place)
                table[field.name] = (self._shared_value if kind in _SHARED else self._value)(target, kind)
        return table

    def _vtable(self, at: int, name: str) -> _Vtable:
        fields = layout(self._schema.tables[name])
        self._need(at, 4, 2)
        size = struct.unpack_from("<H", self._data, at)[0]
        self._need(at, size, 2)
        offsets = struct.unpack_from(f"<{min(max(size // 2 - 2, 0), len(fields))}H", self._data, at + 4)
        present = [
            (field, offset, _SCALARS.get(field.type), fields[index - 1].name)
            for index, (field, offset) in enumerate(zip(fields, offsets, strict=False))
            if offset
        ]
        end = max((offset + (scalar or _U32).size for _, offset, scalar, _ in present), default=0)
        return {field.name: field.default for field in fields}, present, end

    def _shared_value(self, at: int, kind: str) -> Any:
        if (at, kind) not in self._shared:
            self._shared[at, kind] = self._value(at, kind)
        return self._shared[at, kind]

    def _value(self, at: int, kind: str) -> Any:
        if kind == "bytes":
            return self._vector(at, 1, payload=True)
        if kind == "str":
            text = self._vector(at, 1)
            if self._scalar(at + 4 + len(text), _SCALARS["u8"]):
                raise ModelError(f"it is damaged: the string at byte {at} has no end")
            return str(text, "utf-8", "surrogateescape")
        if not kind.endswith("[]"):
            return self._table(at, kind)
        if scalar := _SCALARS.get(kind[:-2]):
            items = self._vector(at, scalar.size)
            return struct.unpack(f"<{len(items) // scalar.size}{_CODES[kind[:-2]]}", items)
        slots = range(at + 4, at + 4 + len(self._vector(at, 4)), 4)
        tables = (self._table(self._follow(slot), kind[:-2]) for slot in slots)
        return tuple(map(self._makers[kind[:-2]], tables) if kind[:-2] in self._makers else tables)


def _member(schema: Schema, number: int) -> str:
    if not 1 <= number <= len(schema.union):
        raise ModelError(f"it has operator number {number}, which is damaged or newer than MindSpore Lite 2.6")
    return schema.union[number - 1]


def _alternative(field: Field, number: int) -> str:
    tables = field.type.split("|")
    if not 1 <= number <= len(tables):
        raise ModelError(f"it has {field.name} of the kind {number}, which is damaged or not supported")
    return tables[number - 1]


class Writer:
    """Builds the tables with the `flatbuffers` package, and leaves large runs of bytes where they are."""

    def __init__(self, schema: Schema) -> None:
        import flatbuffers  # Most runs never write, and start faster without it.

        self._schema, self._builder = schema, flatbuffers.Builder(1 << 16)
        self._tail: list[bytes | memoryview | Later] = []  # What follows the tables in the file.
        self._tail_size = 0
        self._shared: dict[tuple[str, str], int] = {}

    def root(self, name: str, table: Mapping[str, Any], identifier: bytes) -> Iterator[bytes | memoryview]:
        """The parts of the file, in order."""
        self._builder.Prep(_CACHE_LINE, 0)  # The tables then fill whole cache lines.
        self._builder.Finish(self._table(name, table), file_identifier=identifier)
        parts = memoryview(self._builder.Bytes)[self._builder.Head() :], *self._tail
        return (part.data() if isinstance(part, Later) else part for part in parts)

    def _table(self, name: str, table: Mapping[str, Any]) -> int:
        builder, fields, offsets = self._builder, layout(self._schema.tables[name]), {}
        for index, field in enumerate(fields):
            if field.type not in _SCALARS and (value := table.get(field.name)) is not None:
                kind = _member(self._schema, table[fields[index - 1].name]) if field.type == "union" else field.type
                offsets[index] = self._once(kind, value) if field.type in _SHARED else self._value(kind, value)
        builder.StartObject(len(fields))
        for index, field in enumerate(fields):
            if index in offsets:
                builder.Prep(4, 0)
                builder.PlaceUOffsetT(builder.Offset() + 4 - offsets[index])
                builder.Slot(index)
            elif field.type in _SCALARS and (value := table.get(field.name, field.default)) != field.default:
                getattr(builder, f"Prepend{_SLOT_WRITERS[field.type]}Slot")(index, value, None)
        return int(builder.EndObject())

    def _once(self, kind: str, value: Any) -> int:
        if (key := (kind, repr(value))) not in self._shared:
            self._shared[key] = self._value(kind, value)
        return self._shared[key]

    def _value(self, kind: str, value: Any) -> int:
        """Its distance from the end of the tables, which is negative for what follows them."""
        builder = self._builder
        if kind == "str":
            return int(builder.CreateString(value.encode("utf-8", "surrogateescape")))
        if kind == "bytes" and len(value) >= 1024:
            # Weights are used in place, and vector loads are fastest from the start of a cache line.
            start = bytes(-(self._tail_size + 4) % _CACHE_LINE) + _U32.pack(len(value))
            self._tail += start, value
            self._tail_size += len(start) + len(value)
            return -(self._tail_size - len(value) - 4)
        if kind == "bytes":
            builder.Prep(8, len(value))
            return int(builder.CreateNumpyVector(np.frombuffer(value, np.uint8)))
        if not kind.endswith("[]"):
            return self._table(kind, value)
        if kind[:-2] in _CODES:
            return int(builder.CreateNumpyVector(np.array(value, "<" + _CODES[kind[:-2]])))
        items = [self._table(kind[:-2], item) for item in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return int(builder.EndVector())
