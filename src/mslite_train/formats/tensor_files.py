"""Reads and writes safetensors files, which hold both weights and checkpoints.

Such a file is an 8-byte length, a JSON header of that length, and the tensors' bytes. This module handles one tensor at
a time. The `safetensors` package holds all tensors at once, and ends the process if memory runs out, or if the file
that it has mapped is cut short. A damaged file raises ValueError with a clause, such as "it is empty".
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mslite_train.errors import InputError
from mslite_train.formats.pieces import array_bytes, chunks_of, piece_of
from mslite_train.system.files import Bytes, PathLike, write_atomically
from mslite_train.system.lazy import by_rows

_LENGTH_BYTES = 8
_HEADER_ALIGNMENT = 8
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_BLOCK_BYTES = 1 << 20
_ZIP_AND_PICKLE_SIGNATURES = b"PK\x03\x04", b"\x80"


def write(path: PathLike, tensors: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> None:
    write_atomically(path, chunks(tensors, metadata))


def chunks(tensors: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> Iterator[Bytes]:
    """Yield the bytes of a file: the header, and then one tensor at a time. The tensors are float32 or float64."""
    # With the widest type first, every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name in names:
        array = tensors[name]
        header[name] = {
            "dtype": f"F{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _HEADER_ALIGNMENT)
    yield len(text).to_bytes(_LENGTH_BYTES, "little") + text
    yield from chunks_of(piece_of(tensors[name]) for name in names)


def _read_header_size(file: BinaryIO) -> int:
    """Read the header's length and its opening brace, which together tell a safetensors file from any other."""
    start = file.read(_LENGTH_BYTES + 1)
    if not start:
        raise ValueError("it is empty")
    size = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if start[_LENGTH_BYTES:] == b"{" and len(b"{}") <= size <= _MAX_HEADER_BYTES:
        return size
    if start.startswith(_ZIP_AND_PICKLE_SIGNATURES):
        raise ValueError("it is a zip or pickle file, which is never opened")
    raise ValueError(f"it starts with {start!r}")


def _checked_data_size(entries: Mapping[str, Any]) -> int:
    """Return the total size of the tensors, which must follow each other without a gap and fit their shapes."""
    total = 0
    for entry in sorted(entries.values(), key=lambda entry: entry["data_offsets"]):
        start, stop = entry["data_offsets"]
        shape = entry["shape"]
        are_counts = all(type(number) is int and number >= 0 for number in (start, stop, *shape))
        if not are_counts or start != total or stop < start:
            raise ValueError(entry)
        dtype = _DTYPES.get(entry["dtype"])
        if dtype and stop - start != math.prod(shape) * np.dtype(dtype).itemsize:
            raise ValueError(entry)
        total = stop
    return total


def _size_and_mtime(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class TensorFile:
    """An open safetensors file whose header has been checked. Its tensors are read on demand.

    `shapes` has each tensor's shape by its name, and `metadata` the strings of the header.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size_and_mtime_at_open = _size_and_mtime(file)
        header_size = _read_header_size(file)
        self._data_start = _LENGTH_BYTES + header_size
        try:
            self._entries = json.loads(b"{" + file.read(header_size - 1))
            self.metadata = dict(self._entries.pop("__metadata__", None) or {})
            if not all(isinstance(text, str) for text in self.metadata.values()):
                raise TypeError(self.metadata)
            expected_size = self._data_start + _checked_data_size(self._entries)
            self.shapes = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}
        except (ValueError, TypeError, LookupError, RecursionError):
            raise ValueError("its header is damaged") from None
        file_size = os.fstat(file.fileno()).st_size
        if file_size != expected_size:
            raise ValueError(f"it is damaged, with {file_size} bytes where its header says {expected_size}")

    def close(self) -> None:
        self._file.close()

    def _seek_tensor(self, name: str) -> int:
        """Go to the start of a tensor, and return its size in bytes."""
        start, stop = self._entries[name]["data_offsets"]
        self._file.seek(self._data_start + start)
        return int(stop - start)

    def blocks(self, name: str) -> Iterator[bytes]:
        """Return a tensor's bytes in blocks. Nothing else may be read until the last block has been taken."""
        size = self._seek_tensor(name)
        return (self._file.read(min(_BLOCK_BYTES, size - offset)) for offset in range(0, size, _BLOCK_BYTES))

    def read_into(self, name: str, target: NDArray[Any]) -> None:
        """Read a tensor into `target`, which is contiguous and has the tensor's dtype and size."""
        if self._seek_tensor(name) != target.nbytes:
            raise ValueError(f"its tensor {name!r} has another type or size than it should")
        bytes_read = self._file.readinto(array_bytes(target))  # type: ignore[attr-defined]
        if bytes_read != target.nbytes or _size_and_mtime(self._file) != self._size_and_mtime_at_open:
            raise InputError(f"{self._file.name} was written over while it was being read. Load it again.")

    def read(self, name: str) -> NDArray[Any]:
        """Return a floating-point tensor as a new array. bfloat16 becomes float32."""
        stored_type = self._entries[name]["dtype"]
        if stored_type not in _DTYPES:
            raise ValueError(f"its tensor {name!r} is {stored_type}, not floating point")
        array = np.empty(math.prod(self.shapes[name]), _DTYPES[stored_type])
        self.read_into(name, array)
        return _as_floats(array, stored_type).reshape(self.shapes[name])

    def locate(self, name: str) -> StoredTensor:
        """Return where a tensor lies, so that it can be read after this file has been closed."""
        entry = self._entries[name]
        offset = self._data_start + entry["data_offsets"][0]
        path = os.path.abspath(self._file.name)
        return StoredTensor(path, self._size_and_mtime_at_open, offset, self.shapes[name], entry["dtype"])


def _as_floats(array: NDArray[Any], stored_type: str) -> NDArray[Any]:
    """NumPy has no bfloat16. It is read as an integer, which is the upper half of a float32."""
    return np.left_shift(array, 16, dtype=np.uint32).view(np.float32) if stored_type == "BF16" else array


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. Each read opens the file anew, and nothing of it stays in memory."""

    path: str
    size_and_mtime: tuple[int, int]  # Of the file, when its header was read.
    offset: int
    shape: tuple[int, ...]
    stored_type: str  # Such as "BF16".

    @property
    def is_float(self) -> bool:
        return self.stored_type in _DTYPES

    def rows(self, rows: slice) -> NDArray[np.float32]:
        """Return a range of a floating-point tensor's rows, as float32."""
        start, stop, _ = rows.indices(self.shape[0])
        array = np.empty((max(stop - start, 0), *self.shape[1:]), _DTYPES[self.stored_type])
        with open(self.path, "rb") as file:
            file.seek(self.offset + start * math.prod(self.shape[1:]) * array.itemsize)
            if file.readinto(array_bytes(array)) != array.nbytes or _size_and_mtime(file) != self.size_and_mtime:
                raise InputError(f"{self.path} was written over while it was being read. Load it again.")
        return _as_floats(array, self.stored_type).astype(np.float32, copy=False)

    def lazy(self) -> NDArray[np.float32]:
        """Return the tensor as a float32 array, which reads the file whenever it is used, unless it is small."""
        return by_rows(self.rows, shape=self.shape, dtype=np.float32)


def stored_tensors(path: PathLike) -> dict[str, StoredTensor]:
    """Return a file's tensors by name. Only its header is read."""
    with open(path, "rb") as file:
        tensors = TensorFile(file)
        return {name: tensors.locate(name) for name in tensors.shapes}
