"""safetensors files, which hold both weights and checkpoints. A damaged one raises ValueError with a clause.

They are read and written here, a tensor at a time. The `safetensors` package holds all tensors at once, and ends the
process if memory runs out, or if the file that it has mapped is cut short.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from mslite_train.errors import InputError
from mslite_train.system.files import PathLike, write_atomically

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_BLOCK = 1 << 20


def raw(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def write(path: PathLike, tensors: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> None:
    write_atomically(path, chunks(tensors, metadata))


def chunks(tensors: Mapping[str, NDArray[Any]], metadata: dict[str, str] | None = None) -> Iterator[bytes | memoryview]:
    """The file's bytes, a tensor at a time. The tensors are float32 or float64."""
    names, end = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    for name in names:
        array = tensors[name]
        header[name] = {
            "dtype": f"F{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": [end, end := end + array.nbytes],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    yield from (raw(tensors[name]) for name in names)


def _end_of(entries: Mapping[str, Any]) -> int:
    """Of the tensors' bytes, which follow each other without a gap."""
    end = 0
    for entry in sorted(entries.values(), key=lambda entry: entry["data_offsets"]):
        (start, stop), shape = entry["data_offsets"], entry["shape"]
        if start != end or stop < start or not all(type(n) is int and n >= 0 for n in (start, stop, *shape)):
            raise ValueError(entry)
        if entry["dtype"] in _DTYPES and stop - start != math.prod(shape) * np.dtype(_DTYPES[entry["dtype"]]).itemsize:
            raise ValueError(entry)
        end = stop
    return end


def _version_of(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class TensorFile:
    """`shapes` has each tensor's, by name."""

    def __init__(self, file: BinaryIO) -> None:
        self._version = _version_of(file)
        self._file, start = file, file.read(9)
        size = int.from_bytes(start[:8], "little")
        if not start:
            raise ValueError("it is empty")
        if start[8:] != b"{" or not 2 <= size <= _MAX_HEADER_BYTES:
            pickled = start.startswith((b"PK\x03\x04", b"\x80"))
            raise ValueError(
                "it is a zip or pickle file, which is never opened" if pickled else f"it starts with {start!r}"
            )
        try:
            self._entries, self._start = json.loads(b"{" + file.read(size - 1)), 8 + size
            self.metadata = dict(self._entries.pop("__metadata__", None) or {})
            if not all(isinstance(text, str) for text in self.metadata.values()):
                raise TypeError(self.metadata)
            expected = self._start + _end_of(self._entries)
            self.shapes = {name: tuple(entry["shape"]) for name, entry in self._entries.items()}
        except (ValueError, TypeError, LookupError, RecursionError):
            raise ValueError("its header is damaged") from None
        if (found := os.fstat(file.fileno()).st_size) != expected:
            raise ValueError(f"it is damaged, with {found} bytes where its header says {expected}")

    def close(self) -> None:
        self._file.close()

    def _seek(self, name: str) -> int:
        begin, end = self._entries[name]["data_offsets"]
        self._file.seek(self._start + begin)
        return int(end - begin)

    def blocks(self, name: str) -> Iterator[bytes]:
        size = self._seek(name)
        return (self._file.read(min(_BLOCK, size - done)) for done in range(0, size, _BLOCK))

    def read_into(self, name: str, target: NDArray[Any]) -> None:
        """`target` has the tensor's dtype and size, and is contiguous."""
        if self._seek(name) != target.nbytes:
            raise ValueError(f"its tensor {name!r} has another type or size than it should")
        count = self._file.readinto(raw(target))  # type: ignore[attr-defined]
        if count != target.nbytes or _version_of(self._file) != self._version:
            raise InputError(f"{self._file.name} was written over while it was being read. Load it again.")

    def read(self, name: str) -> NDArray[Any]:
        if (kind := self._entries[name]["dtype"]) not in _DTYPES:
            raise ValueError(f"its tensor {name!r} is {kind}, not floating point")
        self.read_into(name, array := np.empty(math.prod(self.shapes[name]), _DTYPES[kind]))
        if kind == "BF16":  # NumPy has no such type. It is the upper half of a float32.
            array = (array.astype(np.uint32) << 16).view(np.float32)
        return array.reshape(self.shapes[name])
