"""Reading .npz and .npy files, never with pickle."""

from __future__ import annotations

import contextlib
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from mslite_train.arguments import listing
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array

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


def _forms(parts: Sequence[str]) -> list[str]:
    """A split comes first, or a file with x, y, x_val and y_val would be validated on its training data."""
    return [form for part in parts for form in (f"{{}}_{part}", f"{part}_{{}}")] + ["{}"]


def _keys(path: str, found: list[str], names: Sequence[str], parts: Sequence[str]) -> Sequence[str]:
    pairs = [pair[: len(names)] for pair in _PAIRS if len(names) <= 2]
    choices = [[form.format(key) for key in keys] for form in _forms(parts) for keys in (names, *pairs)]
    if len(found) == len(names):
        choices.append([f"arr_{number}" for number in range(len(names))])
        if len(names) > 1 and len(rest := set(found) - set(names[:-1])) == 1:
            choices.append([*names[:-1], *rest])  # An export no longer knows what its labels were called.
    for keys in choices:
        if set(keys) <= set(found):
            return keys
    usual = f", or {' and '.join(map(repr, pairs[0]))}" if pairs else ""
    raise InputError(f"{path} has the arrays {listing(found) or '(none)'}. It needs {listing(names)}{usual}.")


def _weights_key(found: list[str], keys: Sequence[str], name: str, parts: Sequence[str]) -> str | None:
    """They belong to the split that the other arrays are from."""
    split = [form for form in _forms(parts)[:-1] if form.replace("{}", "") in keys[0]]
    return next((form.format(name) for form in split or ["{}"] if form.format(name) in found), None)


def read_data(
    paths: Sequence[str], names: Sequence[str], parts: Sequence[str], weights: str | None = None
) -> tuple[list[Array], Array | None]:
    """An array for each of `names`, from one .npz or from a mapped .npy each. `parts` are the splits to look for.

    They are followed by the .npz's array `weights`, if it has that.
    """
    archives = [_is_archive(path) for path in paths]
    if archives == [True]:
        with _reading(paths[0]), np.load(paths[0], allow_pickle=False) as archive:
            keys = _keys(paths[0], [key for key in archive.files if key != weights], names, parts)
            key = weights and _weights_key(archive.files, keys, weights, parts)
            return [archive[key] for key in keys], archive[key] if key else None
    if any(archives) or len(paths) != len(names):
        raise InputError(f"Data is one .npz file, or a .npy file for each of {listing(names)}. Got {listing(paths)}.")
    return list(map(read_array, paths)), None


def read_array(path: str) -> Array:
    if _is_archive(path):
        raise InputError(f"{path} is an archive, and not one array. Write it with numpy.save.")
    with _reading(path):
        return np.load(path, mmap_mode="r", allow_pickle=False)  # type: ignore[no-any-return]
