"""Memory-mapped files, which another program may overwrite or cut short while they are read.

Reading past a file's new end would end the process, and reading its new bytes would go unnoticed. So inside a `Scope`
such a read gives zeros, and `check` raises before anything is trained on them or saved.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol

import numpy as np

from mslite_train.errors import Error, InputError, ModelError

_LIBRARY = Path(__file__).parents[1] / "capi" / "bundled" / "libmslite_probe.so"
_LEAST_MAPPED = 2**24
_SAMPLE_BYTES = 4096


@functools.cache
def _library() -> ctypes.CDLL | None:
    """None in an installation without the bundled runtime."""
    if not _LIBRARY.exists():
        return None
    library = ctypes.CDLL(str(_LIBRARY))
    library.MSBridgeGuardMapping.argtypes = ctypes.c_void_p, ctypes.c_size_t
    library.MSBridgeMappingFaulted.restype = ctypes.c_bool
    return library


def address_of(data: bytes | memoryview | mmap.mmap) -> int:
    return int(np.frombuffer(data, np.uint8).ctypes.data)


class Guard:
    """Until it is released, which has to be before the mapping ends, a read past the file's end gives zeros."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self._library = _library()
        self._index = self._library.MSBridgeGuardMapping(address_of(mapping), len(mapping)) if self._library else -1

    @property
    def faulted(self) -> bool:
        """Whether there has been such a read."""
        return bool(self._library and self._library.MSBridgeMappingFaulted(self._index))

    def release(self) -> None:
        index, self._index = self._index, -1
        if self._library:
            self._library.MSBridgeReleaseGuard(index)


class Watch(Protocol):
    def check(self) -> None:
        """Raises an error that names the file, if what was read from it cannot be trusted."""

    def end_watch(self) -> None: ...


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


class _MappingWatch:
    """The mapping is `shared` if the caller may write to the file through it."""

    def __init__(self, mapping: mmap.mmap, path: str, error: type[Error], *, shared: bool = False) -> None:
        self._mapping, self._path, self._error, self._shared = mapping, path, error, shared
        self._full_path = os.path.abspath(path)
        self._first, self._size = _status(self._full_path), len(mapping)
        self._guard = Guard(mapping)
        self._first_ends = self._ends()

    def _ends(self) -> bytes:
        return self._mapping[:_SAMPLE_BYTES] + self._mapping[-_SAMPLE_BYTES:]

    def check(self) -> None:
        if self._has_changed() or self._guard.faulted:
            raise self._error(
                f"{self._path} was written over or cut short while it was being read. Open it again. To replace a file "
                "that is in use, write the new one under another name and rename it."
            ) from None

    def _has_changed(self) -> bool:
        first, now = self._first, _status(self._full_path)
        # A file that was removed, or replaced under its name, lives on in the mapping.
        if not (first and now and os.path.samestat(first, now) and stat.S_ISREG(now.st_mode)):
            return False
        # The rest of a file's last page reads as zeros, without a fault.
        if now.st_size < max(first.st_size, self._size):
            return True
        if self._shared or self._mapping.closed or (first.st_size, first.st_mtime_ns) == (now.st_size, now.st_mtime_ns):
            return False
        was_appended_to = now.st_size > first.st_size and self._ends() == self._first_ends
        return not was_appended_to

    def end_watch(self) -> None:
        self._guard.release()


class Scope:
    """A `with` block that watches the mapped arrays among `values`, and each file that it is told of later.

    If one has changed by its end, that error takes the place of its result, or of an error that the new bytes caused.
    """

    __slots__ = ("_token", "_values", "outer", "watches")

    def __init__(self, values: Iterable[object] = ()) -> None:
        self._values = values
        self.watches: dict[object, Watch] = {}

    def __enter__(self) -> None:
        self.outer = _scope.get()
        self._token = _scope.set(self)
        try:
            for value in self._values:
                watch_array(value)
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        _scope.reset(self._token)
        if self.watches:
            self.end([*self.watches], checked=error is None or isinstance(error, Exception))

    def end(self, keys: Iterable[object], *, checked: bool) -> None:
        ended = [self.watches.pop(key) for key in keys]
        try:
            for watch in ended if checked else ():
                watch.check()
        finally:
            for watch in ended:
                watch.end_watch()


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def check(*, outer: bool = True) -> None:
    """Call between reading and using what was read. Without `outer`, only the innermost scope's files count."""
    scope = _scope.get()
    while scope:
        for watch in (*scope.watches.values(),):
            watch.check()
        scope = scope.outer if outer else None


def include(watch: Watch) -> None:
    if scope := _scope.get():
        scope.watches[watch] = watch


def mapping_of(value: object) -> mmap.mmap | None:
    """The mapping whose memory an array or a memoryview is."""
    while value is not None:
        if isinstance(value, np.ndarray):
            value = value.base
        elif isinstance(value, memoryview):
            value = value.obj
        elif isinstance(value, mmap.mmap):
            return value
        else:  # NumPy's sliding windows have an object of its own between them and their array.
            value = getattr(value, "base", None) if type(value).__name__ == "DummyArray" else None
    return None


def _path_of(mapping: mmap.mmap) -> str | None:
    start = address_of(mapping)
    end = start + len(mapping) + -len(mapping) % mmap.PAGESIZE
    try:
        return os.readlink(f"/proc/self/map_files/{start:x}-{end:x}")
    except OSError:
        return None


def watch_array(value: object) -> None:
    """Does nothing unless `value` is the memory of a mapped file."""
    mapping = mapping_of(value)
    if mapping is None or not (scope := _scope.get()) or mapping in scope.watches:
        return
    path = _path_of(mapping) or getattr(value, "filename", None) or "A mapped file"
    shared = not memoryview(mapping).readonly and getattr(value, "mode", None) != "c"
    scope.watches[mapping] = _MappingWatch(mapping, str(path), InputError, shared=shared)


@contextlib.contextmanager
def one_batch() -> Iterator[None]:
    """For a generator of batches, whose source may reuse a file: what is watched inside is let go at the end."""
    scope = _scope.get() or Scope()
    known = set(scope.watches)
    yield
    scope.end(scope.watches.keys() - known, checked=True)


class Mappings:
    """Reads large files as views. Their pages count as memory once they are touched, until `release` is called.

    The views may be read until the present scope ends. Where nothing can guard them, the files are read whole.
    """

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def read(self, path: str | os.PathLike[str]) -> bytes | memoryview:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size < _LEAST_MAPPED or not (_scope.get() and _library()):
                return file.read()
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        include(_MappingWatch(mapping, os.fspath(path), ModelError))
        self._maps.append(mapping)
        return memoryview(mapping)

    def release(self) -> None:
        for mapping in self._maps:
            mapping.madvise(mmap.MADV_DONTNEED)
