"""Opens the training model of a folder, through a cache of .ms files that lets a second run start at once.

A file's name is a digest of all that it depends on. Beside it stands its checksum, without which it is made again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import tempfile
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from mslite_train.api.sources import explain_errors
from mslite_train.api.train_model import TrainModel
from mslite_train.compiler.frontends.huggingface.config import CONFIG_NAME
from mslite_train.compiler.frontends.huggingface.folder import open_folder
from mslite_train.errors import ModelError
from mslite_train.language.compiling import TrainingOptions, write_training_file
from mslite_train.system.files import check_writable, folder_on_disk, write_atomically

_KEPT_FILES = 3  # Each is about as large as its model.
_CHECKSUM_NAME = re.compile(r"[0-9a-f]{32}\.crc32")
_BLOCK_BYTES = 2**20


def open_training_model(folder: Path, options: TrainingOptions, open_file: Callable[[Path], TrainModel]) -> TrainModel:
    """Return `open_file` of the folder's training file, which is made unless the cache has it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "mslite-train")
    key = _key_of(folder, options)
    path = cache / f"{key}.ms"
    if _is_intact(path):
        with contextlib.suppress(OSError):
            path.with_suffix(".crc32").touch()  # Its time says when the file was last used.
        return open_file(path)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        check_writable(path)
    except OSError as error:
        warnings.warn(f"Nothing is cached in {cache}: {error.strerror}. Set XDG_CACHE_HOME.", stacklevel=3)
        with tempfile.TemporaryDirectory(dir=folder_on_disk()) as temporary:
            write_training_file(Path(temporary, path.name), folder, options)
            return open_file(Path(temporary, path.name))
    _remove_least_recently_used(cache)
    write_training_file(path, folder, options)
    if _key_of(folder, options) != key:
        path.unlink(missing_ok=True)
        raise ModelError(f"The model in {folder} was changed while it was being read. Try again.")
    write_atomically(path.with_suffix(".crc32"), [_checksum_of(path)])
    return open_file(path)


def _key_of(folder: Path, options: TrainingOptions) -> str:
    with explain_errors(folder, "made trainable"):
        weight_files = open_folder(folder).files
    # Every write to a file sets its ctime, which no program can set back.
    versions = [(x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in map(os.stat, weight_files)]
    config = (folder / CONFIG_NAME).read_bytes()
    parts = options, config, weight_files, versions, _digest_of_package(), np.__version__
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@functools.cache
def _digest_of_package() -> str:
    """The version number would not tell two commits apart."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _checksum_of(path: Path) -> bytes:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return b"%08x\n" % checksum


def _is_intact(path: Path) -> bool:
    try:
        return path.with_suffix(".crc32").read_bytes() == _checksum_of(path)
    except OSError:
        return False


def _remove_least_recently_used(cache: Path) -> None:
    """Make room for one more file. A model that is open keeps its file's contents all the same."""
    with contextlib.suppress(OSError):  # Another process may be removing them too.
        checksums = [path for path in cache.iterdir() if _CHECKSUM_NAME.fullmatch(path.name)]
        checksums.sort(key=lambda path: path.stat().st_mtime_ns, reverse=True)
        for path in checksums[_KEPT_FILES - 1 :]:
            path.with_suffix(".ms").unlink(missing_ok=True)
            path.unlink()
