"""Reading models and writing results."""

from __future__ import annotations

import contextlib
import csv
import io
import mmap
import os
import re
import stat
import warnings
from collections.abc import Iterable
from typing import TypeAlias

from mslite_train.errors import InputTypeError

PathLike: TypeAlias = "str | os.PathLike[str]"
Bytes: TypeAlias = bytes | bytearray | memoryview
MODEL_FORMATS = ("ms", "onnx", "tflite", "c", "keras", "h5")
_LEAST_MAPPED = 2**24
_FORMULA = re.compile(r"(?![-+]?[\d.,]+([eE][-+]?\d+)?\Z)(\s*[-+=@]|[\t\r])")


def path_of(path: object) -> str:
    """`path` as a string. A number, which `open` would take for a descriptor, is refused."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputTypeError(f"Expected a path, got {type(path).__name__}.")
    name = os.fsdecode(path)
    if "\0" in name:
        raise InputTypeError("Expected a path, got a string with a null character.")
    return name


class Mappings:
    """Reads large files as views. Their pages count as memory once they are touched, until `release` is called."""

    def __init__(self) -> None:
        self._maps: list[mmap.mmap] = []

    def read(self, path: PathLike) -> bytes | memoryview:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size < _LEAST_MAPPED:
                return file.read()
            self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return memoryview(self._maps[-1])

    def release(self) -> None:
        for mapped in self._maps:
            mapped.madvise(mmap.MADV_DONTNEED)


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
    name = path_of(path)
    try:
        try:
            mode = os.stat(name).st_mode
        except FileNotFoundError:
            mode = None
        if (mode is None and os.path.basename(name)) or stat.S_ISREG(mode or 0):
            _replace(os.path.realpath(name), chunks, mode)
        else:  # A pipe or a device cannot be replaced, and a folder gets its usual error.
            with open(name, "wb") as file:
                file.writelines(chunks)
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None


def _replace(target: str, chunks: Iterable[Bytes], mode: int | None) -> None:
    folder = os.open(os.path.dirname(target), os.O_RDONLY | os.O_DIRECTORY)
    temporary = f".mslite-{os.urandom(8).hex()}"
    try:
        descriptor, named = _create(folder, temporary)
        with open(descriptor, "wb") as file:
            file.writelines(chunks)
            file.flush()
            if mode is not None:
                with contextlib.suppress(PermissionError):  # FAT, as on SD cards, has no modes.
                    os.fchmod(descriptor, stat.S_IMODE(mode))
            os.fsync(descriptor)
            if not named:
                os.link(f"/proc/self/fd/{descriptor}", temporary, dst_dir_fd=folder)
        os.replace(temporary, target, src_dir_fd=folder)
        with contextlib.suppress(OSError):  # Some file systems cannot sync a folder.
            os.fsync(folder)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        raise
    finally:
        os.close(folder)


def _create(folder: int, name: str) -> tuple[int, bool]:
    """A new file, and whether it has a name yet. One without leaves nothing behind if the process is killed."""
    if os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            return os.open(".", os.O_WRONLY | os.O_TMPFILE, 0o666, dir_fd=folder), False
    return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), True


def model_format(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()[1:]
    return suffix if suffix in MODEL_FORMATS else "ms"


def write_ms(path: str, chunks: Iterable[Bytes]) -> None:
    if (kind := model_format(path)) != "ms":
        warnings.warn(f"{path} is a .ms file in spite of its name. Only an export writes .{kind}.", stacklevel=3)
    write_atomically(path, chunks)
