"""Encodes fields in Protobuf's wire format. Each public function encodes its values under one field number.

Protobuf's own library is not used, because it copies every weight, and ends the process if memory runs out.
"""

from __future__ import annotations

import struct
from typing import TypeAlias

from mslite_train.formats.pieces import Piece

# A message is the pieces that make it up, so that weights are not read until the file is written.
Message: TypeAlias = list[Piece]
_VARINT, _DELIMITED, _FIXED_32 = 0, 2, 5  # Wire types.


def _varint(value: int) -> bytes:
    value %= 2**64  # A negative number is written as its two's complement.
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _key(field: int, wire_type: int) -> bytes:
    return _varint(field << 3 | wire_type)


def integers(field: int, *values: int) -> Message:
    return [_key(field, _VARINT) + _varint(int(value)) for value in values]


def floats(field: int, *values: float) -> Message:
    return [_key(field, _FIXED_32) + struct.pack("<f", value) for value in values]


def strings(field: int, *values: str) -> Message:
    return [piece for value in values for piece in messages(field, [value.encode()])]


def messages(field: int, *values: Message) -> Message:
    """Encode nested messages, or any other bytes, each after its length."""
    pieces: Message = []
    for value in values:
        pieces += [_key(field, _DELIMITED) + _varint(sum(map(len, value))), *value]
    return pieces
