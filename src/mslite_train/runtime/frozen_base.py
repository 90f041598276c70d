"""The large frozen weights of a model, such as the base under LoRA adapters.

All sessions of the model borrow them from here, so that they are in memory once. Those of a large file are
memory-mapped, which means noticing if another program overwrites that file.
"""

from __future__ import annotations

import mmap
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from mslite_train.errors import ModelError
from mslite_train.formats.msfile import Graph, Tensor
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import updated_tensors
from mslite_train.formats.msfile.structure import ELIDED
from mslite_train.formats.pieces import chunks_of, piece_of
from mslite_train.system import lazy, mapped

_MIN_BORROWED_BYTES = 1024
_CHECKSUM_BLOCK_BYTES = 2**20
_OVERREAD_BYTES = 320  # Kernels read that far past a tensor's end.


class FrozenBase:
    """`weights` has the memory of each borrowed weight, by name. A write to it stays in this process.

    `graph` views `data`. If those are the bytes of a file at `path`, that file is mapped, and else they are copied.
    """

    def __init__(self, graph: Graph, manifest: Manifest, data: bytes, path: str | None) -> None:
        self.path = path
        self._is_overwritten = False
        self._has_own_writes = False
        if path:
            self._descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
            self._memory = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_COPY)
            self._size_and_time = _size_and_time(self._descriptor)
            self._checksum = zlib.crc32(data)
            self._guard = mapped.SigbusGuard(self._memory)
            weakref.finalize(self, self._guard.release).atexit = False
        else:
            self._memory = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE)
        self.weights: dict[str, memoryview] = {}
        start = mapped.address_of(data)
        for tensor in _large_frozen_weights(graph, manifest):
            values = tensor.data or b""
            offset = mapped.address_of(values) - start
            # A tensor that a workaround has replaced lies outside of `data`.
            if 0 <= offset <= len(data) - len(values) - _OVERREAD_BYTES:
                self.weights[tensor.name] = memoryview(self._memory)[offset : offset + len(values)]
                if not path:
                    self.weights[tensor.name][:] = values

    def note_writes(self, names: Iterable[str]) -> None:
        """Record that this process has written to the constants of those names."""
        self._has_own_writes |= not self.weights.keys().isdisjoint(names)

    def check(self) -> None:
        """Raise if the file has been overwritten. Call before reading weights: the public call checks again after."""
        if not self.path:
            return
        self._is_overwritten = self._is_overwritten or self._guard.faulted or self._has_file_changed()
        if self._is_overwritten:
            raise ModelError(
                f"{self.path} has been written over, and this model reads its frozen weights from there. "
                "Keep what it has learned with save_weights(trainable=True), and open the model again."
            ) from None
        mapped.add_watch(self)

    def _has_file_changed(self) -> bool:
        """A file that was replaced or removed lives on in the mapping, and one that got the same bytes will do."""
        size, modified = _size_and_time(self._descriptor)
        if (size, modified) == self._size_and_time:
            return False
        # Cutting a file short also discards this process's own writes to its pages.
        if self._has_own_writes:
            return True
        checksum = 0
        for offset in range(0, size, _CHECKSUM_BLOCK_BYTES):
            checksum = zlib.crc32(os.pread(self._descriptor, _CHECKSUM_BLOCK_BYTES, offset), checksum)
        self._size_and_time = size, modified
        return checksum != self._checksum

    def end_watch(self) -> None:
        """Do nothing when a public call stops watching this, since the guard lasts as long as the mapping."""

    def release(self) -> None:
        """Give the pages back to the system."""
        self._memory.madvise(mmap.MADV_DONTNEED)


def _size_and_time(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _large_frozen_weights(graph: Graph, manifest: Manifest) -> Iterator[Tensor]:
    trained = updated_tensors(graph)
    for index, tensor in enumerate(graph.tensors):
        entry = manifest.constants.get(tensor.name)
        is_frozen_parameter = entry and entry.role == "parameter" and index not in trained
        is_used_as_stored = tensor.name in manifest.scales or not tensor.quantization
        if is_frozen_parameter and is_used_as_stored and len(tensor.data or b"") >= _MIN_BORROWED_BYTES:
            yield tensor


def borrowable_copy(array: lazy.Array) -> memoryview:
    """Return the array's bytes in memory that a session can borrow, and that goes back to the system afterwards."""
    memory = mmap.mmap(-1, array.nbytes + _OVERREAD_BYTES, mmap.MAP_PRIVATE)
    for chunk in chunks_of([piece_of(array)]):
        memory.write(chunk)
    return memoryview(memory)[: array.nbytes]


def with_borrowed_data(graph: Graph, borrowed: Mapping[str, memoryview]) -> Graph:
    """Return `graph` with that memory as the values of the tensors of those names."""
    if not borrowed:
        return graph
    return graph.edited(
        replace(tensor, data=borrowed[tensor.name], deferred=None) if tensor.name in borrowed else tensor
        for tensor in graph.tensors
    )


def without_borrowed_data(graph: Graph, borrowed: Mapping[str, memoryview]) -> Graph:
    """Return `graph` with a placeholder for each borrowed weight, so that a file written from it is small."""
    return with_borrowed_data(graph, dict.fromkeys(borrowed, ELIDED))
