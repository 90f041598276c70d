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
        raise InputError(f"{path} is not a .npz or .npy file. Write one with numpy.savez or numpy.save.")
    return start.startswith(b"PK")


def _keys(path: str, found: list[str], names: Sequence[str], parts: Sequence[str]) -> Sequence[str]:
    pairs = _PAIRS if len(names) == 2 else ()
    # A split comes first, or a file with x, y, x_val and y_val would be validated on its training data.
    forms = [form for part in parts for form in (f"{{}}_{part}", f"{part}_{{}}")] + ["{}"]
    choices = [[form.format(key) for key in keys] for form in forms for keys in (names, *pairs)]
    if len(found) == len(names):
        choices.append([f"arr_{number}" for number in range(len(names))])
        if len(names) > 1 and len(rest := set(found) - set(names[:-1])) == 1:
            choices.append([*names[:-1], *rest])  # An export no longer knows what its labels were called.
    for keys in choices:
        if set(keys) <= set(found):
            return keys
    usual = ", or 'x' and 'y'" if pairs else ""
    raise InputError(f"{path} has the arrays {listing(found) or '(none)'}. It needs {listing(names)}{usual}.")


def read_data(paths: Sequence[str], names: Sequence[str], parts: Sequence[str]) -> list[Array]:
    """An array for each of `names`, from one .npz or from a mapped .npy each. `parts` are the splits to look for."""
    archives = [_is_archive(path) for path in paths]
    if archives == [True]:
        with _reading(paths[0]), np.load(paths[0], allow_pickle=False) as archive:
            return [archive[key] for key in _keys(paths[0], archive.files, names, parts)]
    if any(archives) or len(paths) != len(names):
        raise InputError(f"Data is one .npz file, or a .npy file for each of {listing(names)}. Got {listing(paths)}.")
    arrays = []
    for path in paths:
        with _reading(path):
            arrays.append(np.load(path, mmap_mode="r", allow_pickle=False))
    return arrays
