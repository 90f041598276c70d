"""Keeps a second run away from a checkpoint or a replay memory that is in use.

The file is replaced at each save, so it cannot carry the lock. The lock is on one byte of its folder, at an offset that
a hash of its name picks. That leaves no file behind, works in a read-only folder, and ends with the process however
that ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import struct
from collections.abc import Iterator

from mslite_train.errors import CheckpointError

_FLOCK = struct.Struct("hhqqi4x")  # The type, whence, start, length and process of fcntl's struct flock.
_OFFSET_BYTES = 7  # The offset has to fit a signed 64-bit integer.
_locked_descriptors: set[int] = set()


def _close_descriptors_in_child() -> None:
    """Drop the locks after a fork. A loader's worker would otherwise keep those of a parent that was killed."""
    while _locked_descriptors:
        os.close(_locked_descriptors.pop())


os.register_at_fork(after_in_child=_close_descriptors_in_child)


def _try_lock(folder_descriptor: int, filename: str) -> bool:
    """Take the lock, and return whether no other run has it too. A folder can only take shared locks."""
    offset = int.from_bytes(hashlib.sha256(os.fsencode(filename)).digest()[:_OFFSET_BYTES], "little")
    fcntl.fcntl(folder_descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0))
    # This asks which lock of another descriptor would stand in the way of an exclusive one.
    answer = fcntl.fcntl(folder_descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0))
    return bool(_FLOCK.unpack(answer)[0] == fcntl.F_UNLCK)


@contextlib.contextmanager
def lock_file(path: str, what: str) -> Iterator[None]:
    folder, filename = os.path.split(os.path.realpath(path))
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    _locked_descriptors.add(descriptor)
    try:
        if not _try_lock(descriptor, filename):
            raise CheckpointError(f"Another run is using the {what} {path}. Wait for it, or name another file.")
        yield
    finally:
        if descriptor in _locked_descriptors:  # A forked child has closed it already.
            _locked_descriptors.remove(descriptor)
            os.close(descriptor)
