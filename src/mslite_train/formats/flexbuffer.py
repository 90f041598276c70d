"""Reads FlexBuffers, the schema-less format in which a custom operator of a .tflite file may keep its options.

Each value has a type byte, whose two low bits give the width of what it points to. A vector or a map lies earlier in
the buffer than the offset that refers to it, and has its length just before its first item.
"""

from __future__ import annotations

import struct
from typing import Any

_INT, _UINT, _FLOAT, _MAP, _VECTOR, _BOOL = 1, 2, 3, 9, 10, 26
# The type of the items of each kind of vector whose items have no type bytes.
_TYPED_VECTORS = {11: _INT, 12: _UINT, 13: _FLOAT}
_SCALAR_FORMATS = {_INT: "bhiq", _UINT: "BHIQ", _BOOL: "BHIQ", _FLOAT: "xefd"}  # For widths of 1, 2, 4 and 8 bytes.
_WIDTHS = (1, 2, 4, 8)
_MAX_BYTES = 8192  # Every key may point to the same long vector, so the work can grow with the square of the size.


def read_map(data: bytes) -> dict[str, Any]:
    """Return the root of `data`, which has to be a map of numbers and lists of numbers. Raises ValueError otherwise."""
    if len(data) > _MAX_BYTES:
        raise ValueError(f"the options have {len(data)} bytes, and the limit is {_MAX_BYTES}")
    try:
        type_byte, root_width = data[-2:]
        if type_byte >> 2 != _MAP:
            raise ValueError("the options are not a map")
        start = _follow(data, len(data) - 2 - root_width, root_width)
        width = _WIDTHS[type_byte & 3]
        keys_start = _follow(data, start - 3 * width, width)
        key_width = _read_scalar(data, start - 2 * width, width, _UINT)
        options = {}
        for index, item_type_byte in enumerate(_type_bytes(data, start, width)):
            key_start = _follow(data, keys_start + index * key_width, key_width)
            key = data[key_start : data.index(0, key_start)].decode()
            options[key] = _read_item(data, start + index * width, width, item_type_byte)
    except (LookupError, struct.error) as error:
        raise ValueError("the options are damaged, or are not numbers") from error
    return options


def _read_item(data: bytes, position: int, width: int, type_byte: int) -> Any:
    kind = type_byte >> 2
    if kind in _SCALAR_FORMATS:
        return _read_scalar(data, position, width, kind)
    start = _follow(data, position, width)
    item_width = _WIDTHS[type_byte & 3]
    type_bytes = _type_bytes(data, start, item_width) if kind == _VECTOR else b""
    items = []
    for index in range(_read_scalar(data, start - item_width, item_width, _UINT)):
        item_kind = type_bytes[index] >> 2 if kind == _VECTOR else _TYPED_VECTORS[kind]
        items.append(_read_scalar(data, start + index * item_width, item_width, item_kind))
    return items


def _type_bytes(data: bytes, start: int, width: int) -> bytes:
    """Return the types of the items of a map or an untyped vector, which follow those items."""
    count = _read_scalar(data, start - width, width, _UINT)
    end = start + count * width
    return bytes(data[end + index] for index in range(count))


def _follow(data: bytes, position: int, width: int) -> int:
    """Return where the offset at `position` points."""
    return position - int(_read_scalar(data, position, width, _UINT))


def _read_scalar(data: bytes, position: int, width: int, kind: int) -> Any:
    if position < 0:
        raise IndexError(position)
    return struct.unpack_from("<" + _SCALAR_FORMATS[kind][_WIDTHS.index(width)], data, position)[0]
