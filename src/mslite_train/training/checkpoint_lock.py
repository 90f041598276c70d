"""Keeps a second run away from a checkpoint that is in use.

The file is replaced at each save, so it cannot carry the lock. The lock is on one byte of its folder, which the name
picks. That leaves no file behind, works in a read-only folder, and ends with the process however that ends.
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
_held: set[int] = set()


def _let_go_after_fork() -> None:
    """A loader's worker would otherwise keep the lock of a parent that was killed."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_after_fork)


def _is_alone(folder: int, name: str) -> bool:
    """A folder takes only shared locks. So each run takes one, and then asks whether another run has one too."""
    place = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7], "little")
    fcntl.fcntl(folder, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, place, 1, 0))
    answer = fcntl.fcntl(folder, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, place, 1, 0))
    return bool(_FLOCK.unpack(answer)[0] == fcntl.F_UNLCK)


@contextlib.contextmanager
def locked(path: str) -> Iterator[None]:
    parent, name = os.path.split(os.path.realpath(path))
    try:
        folder = os.open(parent, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    _held.add(folder)
    try:
        if not _is_alone(folder, name):
            raise CheckpointError(f"Another run is using the checkpoint {path}. Wait for it, or name another file.")
        yield
    finally:
        if folder in _held:
            _held.remove(folder)
            os.close(folder)
