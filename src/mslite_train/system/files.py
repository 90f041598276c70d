"""Reading models and writing results."""

from __future__ import annotations

import contextlib
import csv
import errno
import fcntl
import io
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from mslite_train.errors import InputError, InputTypeError
from mslite_train.system import mapped

PathLike: TypeAlias = "str | os.PathLike[str]"
Bytes: TypeAlias = bytes | bytearray | memoryview
MODEL_FORMATS = ("ms", "onnx", "tflite", "c", "keras", "h5")
_RENAME = "Choose a name that says so."
_TEMPORARY = re.compile(r"\.mslite-[0-9a-f]{16}")
_FORMULA = re.compile(r"(?![-+]?[\d.,]+([eE][-+]?\d+)?\Z)(\s*[-+=@]|[\t\r])")


def path_of(path: object) -> str:
    """`path` as a string. A number, which `open` would take for a descriptor, is refused."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputTypeError(f"Expected a path, got {type(path).__name__}.")
    name = os.fsdecode(path)
    if "\0" in name:
        raise InputTypeError("Expected a path, got a string with a null character.")
    return name


def csv_bytes(rows: Iterable[Iterable[object]], delimiter: str = ",") -> bytes:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\r\n")  # Only then is a cell with a CR quoted.
    for row in rows:
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row)
        text.seek(text.tell() - 2)
        text.write("\n")
    return text.getvalue()[: text.tell()].encode(errors="backslashreplace")


def write_atomically(path: PathLike, chunks: Iterable[Bytes]) -> None:
    """Replace the file in one step, and sync it. A failure or a power cut leaves the old one.

    As with `open`, a link is followed and an existing file keeps its permissions.
    """
    write_together([(path, chunks)])


def write_together(files: Iterable[tuple[PathLike, Iterable[Bytes]]]) -> None:
    """Replace several files as one. The last must be a small one that the set cannot be loaded without.

    All are written and synced first, so a failure leaves the old set. Linux cannot rename two files in one step, so
    the old last file is removed before the others are replaced: a kill leaves the old set, the new set, or a set
    without its last file. A pair whose last file does not change is replaced in one step.
    """
    with contextlib.ExitStack() as stack:
        staged = []
        for path, chunks in files:
            name = path_of(path)
            with _reported_for(name):
                if _is_replaceable(name):
                    staged.append(stack.enter_context(_staged(name, chunks)))
                else:  # A pipe or a device cannot be replaced, and a folder gets its usual error.
                    with open(name, "wb") as file:
                        file.writelines(chunks)
        mapped.check(outer=False)  # What was read from a file that has been overwritten since must replace nothing.
        if len(staged) == 2 and staged[1].is_unchanged():
            staged.pop()
        try:
            _commit(staged)
        except (KeyboardInterrupt, SystemExit):
            _commit([file for file in staged if file.is_pending()])  # The old set may be incomplete by now.
            raise


def check_writable(path: PathLike) -> None:
    """Raises the OSError that creating or replacing the file would, and changes nothing."""
    name = path_of(path)
    with _reported_for(name):
        if _is_replaceable(name):
            with _staged(name, [b"\0"]):
                return
        if not os.path.basename(name) or os.path.isdir(name):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not os.access(name, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@contextlib.contextmanager
def _reported_for(name: str) -> Iterator[None]:
    """Errors name the user's path, not a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None


def _is_replaceable(name: str) -> bool:
    try:
        return stat.S_ISREG(os.stat(name).st_mode)
    except FileNotFoundError:
        return bool(os.path.basename(name))


@dataclass(frozen=True)
class _Staged:
    """A whole, synced file under a temporary name in the folder of its target."""

    name: str
    folder: int
    temporary: str
    target: str

    def is_pending(self) -> bool:
        return os.access(self.temporary, os.F_OK, dir_fd=self.folder)

    def is_unchanged(self) -> bool:
        new, old = Path(self.target).with_name(self.temporary), Path(self.target)
        with contextlib.suppress(OSError):
            return new.stat().st_size == old.stat().st_size and new.read_bytes() == old.read_bytes()
        return False

    def remove_target(self) -> None:
        with _reported_for(self.name), contextlib.suppress(FileNotFoundError):
            os.unlink(self.target)
        self._sync_folder()

    def replace_target(self) -> None:
        with _reported_for(self.name):
            os.replace(self.temporary, self.target, src_dir_fd=self.folder)
        self._sync_folder()

    def _sync_folder(self) -> None:
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(self.folder)


def _commit(staged: Sequence[_Staged]) -> None:
    if len(staged) > 1:
        staged[-1].remove_target()
    for file in staged:
        file.replace_target()


@contextlib.contextmanager
def _staged(name: str, chunks: Iterable[Bytes]) -> Iterator[_Staged]:
    """The temporary file stays open and locked, which tells other writers that it is no stray."""
    target, temporary = os.path.realpath(name), f".mslite-{os.urandom(8).hex()}"
    folder = os.open(os.path.dirname(target), os.O_RDONLY | os.O_DIRECTORY)
    try:
        _remove_strays(folder)
        descriptor, named = _create(folder, temporary)
        with open(descriptor, "wb") as file:
            file.writelines(chunks)
            file.flush()
            with contextlib.suppress(FileNotFoundError, PermissionError):  # FAT, as on SD cards, has no modes.
                os.fchmod(descriptor, stat.S_IMODE(os.stat(target).st_mode))
            os.fsync(descriptor)
            if not named:
                os.link(f"/proc/self/fd/{descriptor}", temporary, dst_dir_fd=folder)
            yield _Staged(name, folder, temporary, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        os.close(folder)


def _create(folder: int, name: str) -> tuple[int, bool]:
    """A new, locked file, and whether it has a name yet. One without leaves nothing behind after a kill."""
    if os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return _locked(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder)), False
    while True:
        descriptor = _locked(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder))
        if os.access(name, os.F_OK, dir_fd=folder):
            return descriptor, True
        os.close(descriptor)  # Another writer took it for a stray before it was locked.


def _locked(descriptor: int) -> int:
    with contextlib.suppress(OSError):  # On a file system without locks, no file is taken for a stray either.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _remove_strays(folder: int) -> None:
    """Removes the temporary files of writers that were killed. The kernel has released their locks."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries if _TEMPORARY.fullmatch(entry.name)]
    for name in names:
        with contextlib.suppress(OSError):
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(name, dir_fd=folder)
            finally:
                os.close(descriptor)


def suffix_of(path: PathLike) -> str:
    """In lower case and without its dot. Digits alone, as in run-0.01, are part of the name."""
    suffix = os.path.splitext(path_of(path))[1][1:].lower()
    return "" if suffix.isdecimal() else suffix


def format_of(path: PathLike, formats: Sequence[str], what: str, advice: str = "") -> str:
    """The one of `formats` that the suffix names, or the first for a name without a suffix. `what` is written."""
    suffix = suffix_of(path) or formats[0]
    if suffix not in formats:
        expected = " or ".join(f".{name}" for name in formats)
        raise InputError(f"{path_of(path)} ends in .{suffix}, and {what} is written as {expected}. {advice or _RENAME}")
    return suffix


def check_ms_name(path: PathLike) -> None:
    advice = {"safetensors": "For the weights alone, use save_weights."}
    advice |= dict.fromkeys(MODEL_FORMATS, "Only an export writes that format.")
    format_of(path, ["ms"], "this model", advice.get(suffix_of(path), ""))


def write_ms(path: str, chunks: Iterable[Bytes]) -> None:
    check_ms_name(path)
    write_atomically(path, chunks)
