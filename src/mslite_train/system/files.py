"""Output files: checks of their paths and suffixes, and atomic writes of one file or of a set of files.

A write first *stages* the new content in a synced temporary file beside its target, and then *commits* it by a rename.
"""

from __future__ import annotations

import contextlib
import csv
import errno
import fcntl
import io
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from mslite_train.errors import InputError, InputTypeError, Option
from mslite_train.system import mapped

PathLike: TypeAlias = "str | os.PathLike[str]"
Bytes: TypeAlias = bytes | bytearray | memoryview
MODEL_FORMATS = ("ms", "onnx", "tflite", "c", "keras", "h5")
_DEFAULT_SUFFIX_ADVICE = "Choose a name that says so."
_TEMPORARY_NAME = re.compile(r"\.mslite-[0-9a-f]{16}")
# Matches text that starts with -, +, =, @, a tab or a carriage return, unless it is a plain number such as -1.5e3.
_SPREADSHEET_FORMULA = re.compile(r"(?![-+]?[\d.,]+([eE][-+]?\d+)?\Z)(\s*[-+=@]|[\t\r])")


def path_of(path: object) -> str:
    """Return `path` as a string. An integer, which `open` would take for a file descriptor, is refused."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputTypeError(f"Expected a path, got {type(path).__name__}.")
    name = os.fsdecode(path)
    if "\0" in name:
        raise InputTypeError("Expected a path, got a string with a null character.")
    return name


def folder_on_disk() -> str:
    """Return a folder for temporary files, if possible not /tmp, which many boards keep in memory."""
    if folder := os.environ.get("TMPDIR"):
        return folder
    return "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()


def csv_bytes(rows: Iterable[Iterable[object]], delimiter: str = ",") -> bytes:
    """Return `rows` as a CSV file in UTF-8, with lines that end in LF."""
    text = io.StringIO()
    # The writer quotes a cell that holds a CR only if the line terminator has one. So each line is written with CR LF,
    # which is then overwritten with LF.
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\r\n")
    for row in rows:
        writer.writerow(map(_escape_formula, row))
        text.seek(text.tell() - len("\r\n"))
        text.write("\n")
    return text.getvalue()[: text.tell()].encode(errors="backslashreplace")


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and _SPREADSHEET_FORMULA.match(cell):
        return f"'{cell}"
    return cell


def write_atomically(path: PathLike, chunks: Iterable[Bytes]) -> None:
    """Replace the file in one step, and sync it. A failure or a power cut leaves the old one.

    As with `open`, a link is followed and an existing file keeps its permissions.
    """
    write_together([(path, chunks)])


def write_together(files: Iterable[tuple[PathLike, Iterable[Bytes]]]) -> None:
    """Replace several files as one. The last must be a small file without which the set cannot be loaded.

    All are written and synced first, so a failure leaves the old set. Linux cannot rename two files in one step, so
    the old last file is removed before the others are replaced: a kill leaves the old set, the new set, or a set
    without its last file. A pair whose last file does not change is replaced in one step.
    """
    with contextlib.ExitStack() as stack:
        staged = []
        for path, chunks in files:
            name = path_of(path)
            with _errors_naming(name):
                if _is_replaceable(name):
                    staged.append(stack.enter_context(_stage(name, chunks)))
                else:  # A pipe or a device cannot be replaced, and a folder gets its usual error.
                    with open(name, "wb") as file:
                        file.writelines(chunks)
        # The chunks may come from a memory-mapped file. If that was overwritten meanwhile, they must replace nothing.
        mapped.check(outer=False)
        if len(staged) == 2 and staged[1].is_unchanged():
            staged.pop()
        try:
            _commit(staged)
        except (KeyboardInterrupt, SystemExit):
            # The old set may be incomplete by now, so finish the new one.
            _commit([file for file in staged if file.is_pending()])
            raise


def check_writable(path: PathLike) -> None:
    """Raise the OSError that creating or replacing the file would raise. Nothing is changed."""
    name = path_of(path)
    with _errors_naming(name):
        if _is_replaceable(name):
            with _stage(name, [b"\0"]):
                return
        if not os.path.basename(name) or os.path.isdir(name):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
        if not os.access(name, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


@contextlib.contextmanager
def _errors_naming(name: str) -> Iterator[None]:
    """Make each OSError name the user's path, and not a temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None


def _is_replaceable(name: str) -> bool:
    """Whether a rename can put a file at this path: it is a regular file, or a file name that is not yet in use."""
    try:
        return stat.S_ISREG(os.stat(name).st_mode)
    except FileNotFoundError:
        return bool(os.path.basename(name))


@dataclass(frozen=True)
class _StagedFile:
    """A complete, synced file under a temporary name in the folder of its target."""

    user_path: str  # The path as the user gave it, for errors.
    folder_fd: int
    temporary_name: str
    target: str  # The absolute path to replace, with links resolved.

    def is_pending(self) -> bool:
        """Whether the file has not yet been renamed to its target."""
        return os.access(self.temporary_name, os.F_OK, dir_fd=self.folder_fd)

    def is_unchanged(self) -> bool:
        """Whether the target already has the new content."""
        old = Path(self.target)
        new = old.with_name(self.temporary_name)
        with contextlib.suppress(OSError):
            return new.stat().st_size == old.stat().st_size and new.read_bytes() == old.read_bytes()
        return False

    def remove_target(self) -> None:
        with _errors_naming(self.user_path), contextlib.suppress(FileNotFoundError):
            os.unlink(self.target)
        self._sync_folder()

    def replace_target(self) -> None:
        with _errors_naming(self.user_path):
            os.replace(self.temporary_name, self.target, src_dir_fd=self.folder_fd)
        self._sync_folder()

    def _sync_folder(self) -> None:
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(self.folder_fd)


def _commit(staged: Sequence[_StagedFile]) -> None:
    """Rename the files to their targets. A set is without its last file until all the others are in place."""
    if len(staged) > 1:
        staged[-1].remove_target()
    for file in staged:
        file.replace_target()


@contextlib.contextmanager
def _stage(name: str, chunks: Iterable[Bytes]) -> Iterator[_StagedFile]:
    """Write `chunks` to a temporary file beside `name`, and remove it on exit unless it has been committed.

    The file stays open and locked meanwhile, which tells other writers that it has not been abandoned.
    """
    target = os.path.realpath(name)
    temporary_name = f".mslite-{os.urandom(8).hex()}"
    folder_fd = os.open(os.path.dirname(target), os.O_RDONLY | os.O_DIRECTORY)
    try:
        _remove_abandoned(folder_fd)
        descriptor, has_name = _create_temporary(folder_fd, temporary_name)
        with open(descriptor, "wb") as file:
            file.writelines(chunks)
            file.flush()
            with contextlib.suppress(FileNotFoundError, PermissionError):  # FAT, as on SD cards, has no modes.
                os.fchmod(descriptor, stat.S_IMODE(os.stat(target).st_mode))
            os.fsync(descriptor)
            if not has_name:
                os.link(f"/proc/self/fd/{descriptor}", temporary_name, dst_dir_fd=folder_fd)
            yield _StagedFile(name, folder_fd, temporary_name, target)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary_name, dir_fd=folder_fd)
        os.close(folder_fd)


def _create_temporary(folder_fd: int, name: str) -> tuple[int, bool]:
    """Return the descriptor of a new, locked file, and whether the file already has `name`.

    An anonymous file (O_TMPFILE) is preferred, since it leaves nothing behind if the process is killed. Giving it a
    name later needs /proc.
    """
    if os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return _lock(os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder_fd)), False
    while True:
        descriptor = _lock(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder_fd))
        if os.access(name, os.F_OK, dir_fd=folder_fd):
            return descriptor, True
        os.close(descriptor)  # Another writer removed it as abandoned before it was locked.


def _lock(descriptor: int) -> int:
    """Lock the file, and return `descriptor`."""
    with contextlib.suppress(OSError):  # On a file system without locks, no file is removed as abandoned either.
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _remove_abandoned(folder_fd: int) -> None:
    """Remove the temporary files of writers that were killed. The kernel has released their locks."""
    with os.scandir(folder_fd) as entries:
        names = [entry.name for entry in entries if _TEMPORARY_NAME.fullmatch(entry.name)]
    for name in names:
        with contextlib.suppress(OSError):
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder_fd)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(name, dir_fd=folder_fd)
            finally:
                os.close(descriptor)


def suffix_of(path: PathLike) -> str:
    """Return the suffix in lower case and without its dot. Digits alone, as in run-0.01, are not a suffix."""
    suffix = os.path.splitext(path_of(path))[1][1:].lower()
    return "" if suffix.isdecimal() else suffix


def format_of(path: PathLike, formats: Sequence[str], what: str, advice: str = "") -> str:
    """Return the member of `formats` that the path's suffix names, or the first member if it has no suffix.

    Any other suffix is refused. For that error, `what` describes the thing being written and `advice` says what to do.
    """
    suffix = suffix_of(path) or formats[0]
    if suffix not in formats:
        expected = " or ".join(f".{name}" for name in formats)
        advice = advice or _DEFAULT_SUFFIX_ADVICE
        raise InputError(f"{path_of(path)} ends in .{suffix}, and {what} is written as {expected}. {advice}")
    return suffix


def check_ms_name(path: PathLike) -> None:
    """Refuse a path for a .ms file if it has another suffix."""
    advice_by_suffix = {"safetensors": f"For the weights alone, use {Option.SAVE_WEIGHTS}."}
    advice_by_suffix |= dict.fromkeys(MODEL_FORMATS, "Only an export writes that format.")
    format_of(path, ["ms"], "this model", advice_by_suffix.get(suffix_of(path), ""))


def write_ms(path: str, chunks: Iterable[Bytes]) -> None:
    check_ms_name(path)
    write_atomically(path, chunks)
