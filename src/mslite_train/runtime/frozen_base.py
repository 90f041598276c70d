"""A model's frozen base, which all its sessions borrow, so that it is in memory once."""

from __future__ import annotations

import mmap
import os
import weakref
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

from mslite_train.errors import ModelError
from mslite_train.formats.msfile import Graph
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import updated_tensors
from mslite_train.formats.msfile.structure import ELIDED
from mslite_train.system import mapped

_LEAST_BYTES, _PART = 1024, 2**20
_SLACK = 320  # Kernels read that far past a tensor's end.


def _version(descriptor: int) -> tuple[int, int]:
    return (status := os.fstat(descriptor)).st_size, status.st_mtime_ns


class FrozenBase:
    """`graph` views `data`, which are the bytes of the file at `path`, if there is one. That file is then mapped.

    A write to `weights` stays in this process.
    """

    def __init__(self, graph: Graph, manifest: Manifest, data: bytes, path: str | None) -> None:
        self.path, start, trained = path, mapped.address_of(data), updated_tensors(graph)
        self._is_lost = self._is_written = False
        if path:
            self._file = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._file)
            self._memory, self._version = mmap.mmap(self._file, 0, access=mmap.ACCESS_COPY), _version(self._file)
            self._checksum, self._guard = zlib.crc32(data), mapped.Guard(self._memory)
            weakref.finalize(self, self._guard.release).atexit = False
        else:
            self._memory = mmap.mmap(-1, len(data), mmap.MAP_PRIVATE)
        self.weights: dict[str, memoryview] = {}
        for index, tensor in enumerate(graph.tensors):
            entry, size = manifest.constants.get(tensor.name), len(own := tensor.data or b"")
            if not (entry and entry.role == "parameter" and size >= _LEAST_BYTES) or index in trained:
                continue
            plain = tensor.name in manifest.scales or not tensor.quantization
            if plain and 0 <= (at := mapped.address_of(own) - start) <= len(data) - size - _SLACK:
                self.weights[tensor.name] = view = memoryview(self._memory)[at : at + size]
                if not path:
                    view[:] = own

    def note_writes(self, names: Iterable[str]) -> None:
        self._is_written |= not self.weights.keys().isdisjoint(names)

    def check(self) -> None:
        """Call before the weights are read. The present scope checks again afterwards."""
        if not self.path:
            return
        self._is_lost = self._is_lost or self._guard.faulted or self._has_changed()
        if self._is_lost:
            raise ModelError(
                f"{self.path} has been written over, and this model reads its frozen weights from there. "
                "Keep what it has learned with save_weights(trainable=True), and open the model again."
            ) from None
        mapped.include(self)

    def _has_changed(self) -> bool:
        """A file that was replaced or removed lives on, and one that got the same bytes again will do."""
        if (version := _version(self._file)) == self._version:
            return False
        # Cutting a file short also discards this process's own writes to its pages.
        if self._is_written:
            return True
        checksum = 0
        for start in range(0, version[0], _PART):
            checksum = zlib.crc32(os.pread(self._file, _PART, start), checksum)
        self._version = version
        return checksum != self._checksum

    def end_watch(self) -> None:
        """The guard lasts as long as the mapping."""

    def release(self) -> None:
        self._memory.madvise(mmap.MADV_DONTNEED)


def with_borrowed_data(graph: Graph, data: Mapping[str, memoryview]) -> Graph:
    return (
        graph.edited(replace(t, data=data[t.name]) if t.name in data else t for t in graph.tensors) if data else graph
    )


def without_borrowed_data(graph: Graph, lent: Mapping[str, memoryview]) -> Graph:
    return with_borrowed_data(graph, dict.fromkeys(lent, ELIDED))
