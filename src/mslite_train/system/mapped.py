"""Protection against memory-mapped files that another program overwrites or truncates while they are being read.

Reading past a file's new end would kill the process with SIGBUS, and reading its new bytes would go unnoticed. Every
public call therefore runs in a `Scope`, which watches the mapped files that the call uses. There a read past the end
gives zeros, and `check` raises before anything is trained on the changed data or saved.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import stat
import weakref
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mslite_train.errors import Error, InputError, ModelError

_PROBE_LIBRARY = Path(__file__).parents[1] / "capi" / "bundled" / "libmslite_probe.so"
_MIN_MAPPED_BYTES = 2**24  # Smaller files are read into memory.
_FINGERPRINT_BYTES = 4096  # This much of each end of a mapping is compared, to tell an append from an overwrite.
_NO_GUARD = -1
_MAX_RESIDENT_BYTES = 2**23  # Of a mapping whose pages are released as they are read.
_FAULT_BYTES = 2**16  # Linux maps this much around a page that is read.


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Load the library that has the SIGBUS handler. Return None in an installation without the bundled runtime."""
    if not _PROBE_LIBRARY.exists():
        return None
    library = ctypes.CDLL(str(_PROBE_LIBRARY))
    library.MSBridgeGuardMapping.argtypes = ctypes.c_void_p, ctypes.c_size_t
    library.MSBridgeMappingFaulted.restype = ctypes.c_bool
    return library


def address_of(data: bytes | memoryview | mmap.mmap) -> int:
    return int(np.frombuffer(data, np.uint8).ctypes.data)


class SigbusGuard:
    """Registers a mapping with the SIGBUS handler, so that a read past the file's end gives zeros and is recorded.

    It must be released before the mapping is closed.
    """

    def __init__(self, mapping: mmap.mmap) -> None:
        self._library = _library()
        self._slot = _NO_GUARD
        if self._library:
            self._slot = self._library.MSBridgeGuardMapping(address_of(mapping), len(mapping))

    @property
    def faulted(self) -> bool:
        """Whether there has been a read past the file's end."""
        return bool(self._library and self._library.MSBridgeMappingFaulted(self._slot))

    def release(self) -> None:
        slot, self._slot = self._slot, _NO_GUARD
        if self._library:
            self._library.MSBridgeReleaseGuard(slot)


class Watch(Protocol):
    """Detects changes to one file for as long as a `Scope` holds it."""

    def check(self) -> None:
        """Raise an error that names the file, if what was read from it cannot be trusted."""

    def end_watch(self) -> None:
        """Release what was held for watching. The scope calls this when it drops the watch."""


def _stat_or_none(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None


class _MappingWatch:
    """The `Watch` of one mapping. It raises `error_type` if the file has been overwritten or truncated.

    If the user may write to the file through the mapping (`writable`), changes are expected and only truncation counts.
    """

    def __init__(self, mapping: mmap.mmap, path: str, error_type: type[Error], *, writable: bool = False) -> None:
        self._mapping = mapping
        self._path = path
        self._error_type = error_type
        self._writable = writable
        self._full_path = os.path.abspath(path)
        self._initial_stat = _stat_or_none(self._full_path)
        self._mapped_bytes = len(mapping)
        self._guard = SigbusGuard(mapping)
        self._initial_fingerprint = self._fingerprint()

    def _fingerprint(self) -> bytes:
        return self._mapping[:_FINGERPRINT_BYTES] + self._mapping[-_FINGERPRINT_BYTES:]

    def check(self) -> None:
        if self._has_changed() or self._guard.faulted:
            raise self._error_type(
                f"{self._path} was written over or cut short while it was being read. Open it again. To replace a file "
                "that is in use, write the new one under another name and rename it."
            ) from None

    def _has_changed(self) -> bool:
        before = self._initial_stat
        now = _stat_or_none(self._full_path)
        # A file that was removed, or replaced under its name, lives on in the mapping.
        if not (before and now and os.path.samestat(before, now) and stat.S_ISREG(now.st_mode)):
            return False
        # The guard alone can miss a truncation: the rest of a file's last page reads as zeros, without a fault.
        if now.st_size < max(before.st_size, self._mapped_bytes):
            return True
        is_untouched = now.st_size == before.st_size and now.st_mtime_ns == before.st_mtime_ns
        if is_untouched or self._writable or self._mapping.closed:
            return False
        was_appended_to = now.st_size > before.st_size and self._fingerprint() == self._initial_fingerprint
        return not was_appended_to

    def end_watch(self) -> None:
        self._guard.release()


class Scope:
    """A `with` block that watches the mapped arrays among `values`, and the files that are added while it runs.

    If a file has changed when the block ends, the block raises that file's error. This replaces any exception from the
    block, which the changed bytes may have caused. Scopes nest, and each thread or task has its own.
    """

    __slots__ = ("_token", "_values", "outer", "watches")

    def __init__(self, values: Iterable[object] = ()) -> None:
        self._values = values
        self.watches: dict[object, Watch] = {}

    def __enter__(self) -> None:
        self.outer = _current_scope.get()
        self._token = _current_scope.set(self)
        try:
            for value in self._values:
                watch_array(value)
        except BaseException:
            self.__exit__(None, None, None)
            raise

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        _current_scope.reset(self._token)
        if self.watches:
            # KeyboardInterrupt and SystemExit are never replaced.
            self.end_watches(list(self.watches), check_first=error is None or isinstance(error, Exception))

    def end_watches(self, keys: Iterable[object], *, check_first: bool) -> None:
        ended = [self.watches.pop(key) for key in keys]
        try:
            if check_first:
                for watch in ended:
                    watch.check()
        finally:
            for watch in ended:
                watch.end_watch()


_current_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def check(*, outer: bool = True) -> None:
    """Raise if a watched file has changed. Call this between reading data and using it.

    With `outer=False`, only the files of the innermost scope are checked.
    """
    scope = _current_scope.get()
    while scope:
        for watch in tuple(scope.watches.values()):
            watch.check()
        scope = scope.outer if outer else None


def add_watch(watch: Watch) -> None:
    """Add `watch` to the current scope, if there is one."""
    if scope := _current_scope.get():
        scope.watches[watch] = watch


def mapping_of(value: object) -> mmap.mmap | None:
    """Return the mapping that holds the memory of an array or a memoryview, or None if it is not memory-mapped."""
    while value is not None:
        if isinstance(value, np.ndarray):
            value = value.base
        elif isinstance(value, memoryview):
            value = value.obj
        elif isinstance(value, mmap.mmap):
            return value
        elif type(value).__name__ == "DummyArray":  # NumPy puts this between a sliding-window view and its array.
            value = getattr(value, "base", None)
        else:
            return None
    return None


# For each mapping that `release_as_read` was given: how much of it has been read since its pages were last released.
_resident_bytes = weakref.WeakKeyDictionary[mmap.mmap, int]()


def release_as_read(array: object) -> None:
    """Keep little of a read-only mapped array in memory. Its pages would count as the process's once they are read."""
    mapping = mapping_of(array)
    if mapping is not None and len(mapping) > _MAX_RESIDENT_BYTES and memoryview(mapping).readonly:
        _resident_bytes.setdefault(mapping, 0)


def note_read(array: np.ndarray[Any, Any], row_count: int, *, is_scattered: bool = False) -> None:
    """Tell `release_as_read` that so many rows of any array are being read. Views of it stay valid."""
    mapping = mapping_of(array)
    if mapping is None or mapping not in _resident_bytes:
        return
    _resident_bytes[mapping] += row_count * (array[:1].nbytes + (_FAULT_BYTES if is_scattered else 0))
    if _resident_bytes[mapping] > _MAX_RESIDENT_BYTES:
        mapping.madvise(mmap.MADV_DONTNEED)
        _resident_bytes[mapping] = 0


def _path_of(mapping: mmap.mmap) -> str | None:
    """Return the path of the mapped file, if Linux tells it."""
    start = address_of(mapping)
    padding_to_page = -len(mapping) % mmap.PAGESIZE
    end = start + len(mapping) + padding_to_page
    try:
        return os.readlink(f"/proc/self/map_files/{start:x}-{end:x}")
    except OSError:
        return None


def watch_array(value: object) -> None:
    """If `value` is a view of a memory-mapped file, watch that file until the current scope ends."""
    mapping = mapping_of(value)
    if mapping is None:
        return
    scope = _current_scope.get()
    if scope is None or mapping in scope.watches:
        return
    path = _path_of(mapping) or getattr(value, "filename", None) or "A mapped file"
    is_copy_on_write = getattr(value, "mode", None) == "c"  # A mode of np.memmap, whose writes never reach the file.
    writable = not memoryview(mapping).readonly and not is_copy_on_write
    scope.watches[mapping] = _MappingWatch(mapping, str(path), InputError, writable=writable)


@contextlib.contextmanager
def watching_one_batch() -> Iterator[None]:
    """Check and stop watching, at the end of the block, the files that were first watched inside it.

    This wraps the use of one batch, because a data loader may write its next batch into the same file.
    """
    scope = _current_scope.get() or Scope()
    watched_before = set(scope.watches)
    yield
    scope.end_watches(scope.watches.keys() - watched_before, check_first=True)


class MappedFileReader:
    """Reads model files, and memory-maps the large ones. The views may be read until the current scope ends.

    Without a scope, or without the SIGBUS handler, every file is read into memory.
    """

    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def read(self, path: str | os.PathLike[str]) -> bytes | memoryview:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size < _MIN_MAPPED_BYTES or not (_current_scope.get() and _library()):
                return file.read()
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        add_watch(_MappingWatch(mapping, os.fspath(path), ModelError))
        self._mappings.append(mapping)
        return memoryview(mapping)

    def release(self) -> None:
        """Drop the pages that were read, which count as the process's memory until then. The views stay valid."""
        for mapping in self._mappings:
            mapping.madvise(mmap.MADV_DONTNEED)
