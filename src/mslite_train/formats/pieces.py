"""A file as a list of pieces, whose sizes are known before their bytes are.

A writer lays out its offsets with `len`. `chunks_of` then makes the bytes of each large array as they are written.
"""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mslite_train.system import lazy
from mslite_train.system.files import Bytes


@dataclass(frozen=True, eq=False)
class DeferredBytes:
    """The bytes of a large array that is lazy or not contiguous, in row-major order."""

    array: lazy.Array

    def __len__(self) -> int:
        return self.array.nbytes


Piece: TypeAlias = Bytes | DeferredBytes


def array_bytes(array: lazy.Array) -> memoryview:
    """Return the array's bytes now, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def piece_of(array: lazy.Array) -> memoryview | DeferredBytes:
    """Return the array's bytes, which are deferred if they would be a large copy."""
    if array.size < lazy.MIN_LAZY_SIZE or (isinstance(array, np.ndarray) and array.flags.c_contiguous):
        return array_bytes(array)
    return DeferredBytes(array)


def chunks_of(pieces: Iterable[Piece]) -> Iterator[Bytes]:
    for piece in pieces:
        if isinstance(piece, DeferredBytes):
            yield from map(array_bytes, lazy.blocks(piece.array))
        else:
            yield piece


def joined(pieces: Iterable[Piece]) -> bytes:
    """Return the whole file. Unlike `bytes.join`, this holds only one chunk beside it."""
    file = io.BytesIO()
    file.writelines(chunks_of(pieces))
    return file.getvalue()


def zip_archive(members: Mapping[str, Sequence[Piece]], start: int = 0) -> list[Piece]:
    """Return an uncompressed zip archive, which follows `start` other bytes. Each member is read once for its CRC."""
    import zipfile

    outline: Any = _Outline(start)
    with zipfile.ZipFile(outline, "w") as archive:
        for name, pieces in members.items():
            entry = zipfile.ZipInfo(name)
            entry.file_size = sum(map(len, pieces))
            with archive.open(entry, "w") as member:
                outline.expect(pieces)
                member.writelines(chunks_of(pieces))
    return [piece for _, pieces in sorted(outline.pieces.items()) for piece in pieces]


class _Outline:
    """A file for `zipfile` to write to, which keeps the headers but not the members' bytes. `pieces` go by offset."""

    def __init__(self, position: int) -> None:
        self.pieces: dict[int, Sequence[Piece]] = {}
        self._position = position
        self._expected = range(0)

    def expect(self, pieces: Sequence[Piece]) -> None:
        """Say that the next bytes are those of `pieces`."""
        self.pieces[self._position] = pieces
        self._expected = range(self._position, self._position + sum(map(len, pieces)))

    def write(self, data: Bytes) -> int:
        if self._position not in self._expected:
            self.pieces[self._position] = [bytes(data)]
        self._position += len(data)
        return len(data)

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def flush(self) -> None:
        pass
