"""Reads a model's inputs from one .npz file or from several .npy files. Nothing is ever unpickled.

A .npy file is memory-mapped. The arrays of a .npz file are found by name, as docs/reference/data-files.md describes.
"""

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

from mslite_train.arguments import format_items
from mslite_train.data.splits import ALIASES
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array
from mslite_train.system import mapped

_ZIP_SIGNATURE = b"PK"
_NPY_SIGNATURE = b"\x93NUMPY"
# What the arrays of a model with one input and its labels are often called.
_USUAL_NAMES = (("x", "y"), ("X", "y"), ("X", "Y"), ("images", "labels"))
# What NumPy raises for a damaged file.
_DAMAGE_ERRORS = (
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
def _report_damage(path: str) -> Iterator[None]:
    """Turn the errors that NumPy raises while it reads `path` into InputErrors."""
    try:
        yield
    except InputError:
        raise
    except _DAMAGE_ERRORS as error:
        if "object" in str(error).lower():
            raise InputError(f"{path} holds Python objects, which are never unpickled. Save numeric arrays.") from None
        raise InputError(f"{path} is damaged: {error}") from None


def _is_npz(path: str) -> bool:
    """Whether the file is a .npz file, by its first bytes. A file that is not a .npy file either is refused."""
    with open(path, "rb") as file:
        start = file.read(len(_NPY_SIGNATURE))
    if not start.startswith((_ZIP_SIGNATURE, _NPY_SIGNATURE)):
        raise InputError(
            f"{path} is not a .npz or .npy file. Write one with numpy.savez or numpy.save. "
            "A table's name ends in .csv or .tsv, or it needs --delimiter."
        )
    return start.startswith(_ZIP_SIGNATURE)


def _without_case_and_separators(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def _find_key(path: str, stored_keys: Sequence[str], name: str, split: str | None) -> str | None:
    """Return the key under which a .npz file has the array `name` of that split, such as x_train or testImages.

    Without a split, the key must be the name itself. With one, case and separators do not matter.
    """
    if split is None:
        return name if name in stored_keys else None
    candidates = [key for alias in ALIASES[split] for key in (f"{name}_{alias}", f"{alias}_{name}")]
    for key in candidates:
        if key in stored_keys:
            return key
    loose_candidates = {_without_case_and_separators(key) for key in candidates}
    matches = [key for key in stored_keys if _without_case_and_separators(key) in loose_candidates]
    if len(matches) > 1:
        raise InputError(f"{path} has {format_items(matches)}, which may each be {name!r} of {split}. Rename one.")
    return matches[0] if matches else None


def _find_keys(
    path: str, stored_keys: Sequence[str], input_names: Sequence[str], wanted_splits: Sequence[str]
) -> tuple[list[str], str | None]:
    """Return the key of a .npz file for each input, and the split that those keys name, if any."""
    count = len(input_names)
    usual_names = [names[:count] for names in _USUAL_NAMES] if count <= 2 else []
    # Keys with a wanted split come first, because bare names that stand beside them are the training data.
    for split in (*wanted_splits, None):
        for names in (input_names, *usual_names):
            matches = [_find_key(path, stored_keys, name, split) for name in names]
            keys = [key for key in matches if key]
            if len(set(keys)) == count:
                return keys, split
    if len(stored_keys) == count:
        positional_keys = [f"arr_{number}" for number in range(count)]
        if set(positional_keys) == set(stored_keys):
            return positional_keys, None
        # An export no longer knows what its labels were called, so they may be whichever array is left.
        leftover_keys = set(stored_keys) - set(input_names[:-1])
        if count > 1 and len(leftover_keys) == 1:
            return [*input_names[:-1], *leftover_keys], None
    needed = format_items(input_names)
    if usual_names:
        needed += ", or " + " and ".join(repr(name) for name in usual_names[0])
    raise InputError(
        f"{path} has the arrays {format_items(stored_keys) or '(none)'}. It needs {needed}, "
        f"bare or with a split, as in {input_names[0]}_{wanted_splits[0]}."
    )


@dataclass(frozen=True)
class InputArrays:
    arrays: list[Array]  # One for each input.
    sources: list[str]  # Where each array is stored, by which one that is read twice can be recognized.
    weights: Array | None = None  # The sample weights.


def read_inputs(
    paths: Sequence[str], input_names: Sequence[str], wanted_splits: Sequence[str], weights_name: str | None = None
) -> InputArrays:
    """Read an array for each input, from one .npz file or from a .npy file each.

    From a .npz file, it takes the first of `wanted_splits` that is there, and the array `weights_name` if it has one.
    """
    are_npz = [_is_npz(path) for path in paths]
    if len(paths) == 1 and are_npz[0]:
        return _read_npz(paths[0], input_names, wanted_splits, weights_name)
    if any(are_npz) or len(paths) != len(input_names):
        raise InputError(
            f"Data is one .npz file, or a .npy file for each of {format_items(input_names)}. Got {format_items(paths)}."
        )
    return InputArrays([read_npy(path) for path in paths], [os.path.realpath(path) for path in paths])


def _read_npz(
    path: str, input_names: Sequence[str], wanted_splits: Sequence[str], weights_name: str | None
) -> InputArrays:
    with _report_damage(path), np.load(path, allow_pickle=False) as file:
        other_keys = [key for key in file.files if key != weights_name]
        keys, split = _find_keys(path, other_keys, input_names, wanted_splits)
        weights_key = _find_key(path, file.files, weights_name, split) if weights_name else None
        return InputArrays(
            arrays=[file[key] for key in keys],
            sources=[f"{key!r} in {os.path.realpath(path)}" for key in keys],
            weights=file[weights_key] if weights_key else None,
        )


def read_npy(path: str) -> Array:
    """Memory-map a .npy file, and watch it for changes while the command runs."""
    if _is_npz(path):
        raise InputError(f"{path} is an archive, and not one array. Write it with numpy.save.")
    with _report_damage(path):
        array: Array = np.load(path, mmap_mode="r", allow_pickle=False)
    mapped.watch_array(array)
    return array
