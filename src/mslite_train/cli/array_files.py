"""Reading .npz and .npy files, never with pickle."""

from __future__ import annotations

import contextlib
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mslite_train.arguments import listing
from mslite_train.cli.splits import SPELLINGS
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array
from mslite_train.system import mapped

# What the arrays of a model with one input and its labels are often called.
_PAIRS = (("x", "y"), ("X", "y"), ("X", "Y"), ("images", "labels"))
_DAMAGE = (
    ValueError,
    EOFError,
    SyntaxError,
    OverflowError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _DAMAGE as error:
        if "object" in str(error).lower():
            raise InputError(f"{path} holds Python objects, which are never unpickled. Save numeric arrays.") from None
        raise InputError(f"{path} is damaged: {error}") from None


def _is_archive(path: str) -> bool:
    with open(path, "rb") as file:
        start = file.read(6)
    if not start.startswith((b"PK", b"\x93NUMPY")):
        raise InputError(
            f"{path} is not a .npz or .npy file. Write one with numpy.savez or numpy.save. "
            "A table's name ends in .csv or .tsv, or it needs --delimiter."
        )
    return start.startswith(b"PK")


def _plain(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


class _Archive:
    """The names in a .npz file. In those of a split, capitals and separators do not matter."""

    def __init__(self, path: str, found: Sequence[str]) -> None:
        self._path, self._found = path, found

    def key(self, name: str, split: str | None) -> str | None:
        if split is None:
            return name if name in self._found else None
        spellings = [form for word in SPELLINGS[split] for form in (f"{name}_{word}", f"{word}_{name}")]
        if exact := [key for key in spellings if key in self._found]:
            return exact[0]
        alike = [key for key in self._found if _plain(key) in map(_plain, spellings)]
        if len(alike) > 1:
            raise InputError(f"{self._path} has {listing(alike)}, which may each be {name!r} of {split}. Rename one.")
        return alike[0] if alike else None

    def keys(self, names: Sequence[str], splits: Sequence[str]) -> tuple[list[str], str | None]:
        """One for each of `names`, and their split. That comes first, since the bare names are the training data."""
        pairs = [pair[: len(names)] for pair in _PAIRS if len(names) <= 2]
        for split in (*splits, None):
            for choice in (names, *pairs):
                keys = [key for name in choice if (key := self.key(name, split))]
                if len(set(keys)) == len(names):
                    return keys, split
        if len(self._found) == len(names):
            if set(positional := [f"arr_{number}" for number in range(len(names))]) == set(self._found):
                return positional, None
            if len(names) > 1 and len(rest := set(self._found) - set(names[:-1])) == 1:
                return [*names[:-1], *rest], None  # An export no longer knows what its labels were called.
        usual = f", or {' and '.join(map(repr, pairs[0]))}" if pairs else ""
        raise InputError(
            f"{self._path} has the arrays {listing(self._found) or '(none)'}. It needs {listing(names)}{usual}, "
            f"bare or with a split, as in {names[0]}_{splits[0]}."
        )


@dataclass(frozen=True)
class Arrays:
    """`sources` says where each of the `arrays` is stored, so that one that is read twice can be told."""

    arrays: list[Array]
    sources: list[str]
    weights: Array | None = None


def read_data(paths: Sequence[str], names: Sequence[str], splits: Sequence[str], weights: str | None = None) -> Arrays:
    """An array for each of `names`, from one .npz or from a mapped .npy each. `splits` are those to look for.

    `weights` names a further array of the .npz, which it may lack.
    """
    archives = [_is_archive(path) for path in paths]
    if archives == [True]:
        with _reading(paths[0]), np.load(paths[0], allow_pickle=False) as file:
            keys, split = _Archive(paths[0], [key for key in file.files if key != weights]).keys(names, splits)
            weights_key = weights and _Archive(paths[0], file.files).key(weights, split)
            sources = [f"{key!r} in {os.path.realpath(paths[0])}" for key in keys]
            return Arrays([file[key] for key in keys], sources, file[weights_key] if weights_key else None)
    if any(archives) or len(paths) != len(names):
        raise InputError(f"Data is one .npz file, or a .npy file for each of {listing(names)}. Got {listing(paths)}.")
    return Arrays([read_array(path) for path in paths], [os.path.realpath(path) for path in paths])


def read_array(path: str) -> Array:
    if _is_archive(path):
        raise InputError(f"{path} is an archive, and not one array. Write it with numpy.save.")
    with _reading(path):
        array: Array = np.load(path, mmap_mode="r", allow_pickle=False)
    mapped.watch_array(array)
    return array
