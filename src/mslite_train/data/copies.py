"""Chooses the files of a folder to validate on, so that no file is held out while a copy of it trains."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mslite_train.data.splits import last_of_each_class
from mslite_train.runtime.arrays import Array

_BLOCK_BYTES = 2**20


def held_out_files(files: Sequence[str], classes: Array, share: float) -> Array:
    """Return for each file whether it is among the last `share` of its class. Copies count once, and stay together."""
    classes = np.ravel(classes)
    originals, original_of_file = np.unique(_first_copies(files, classes), return_inverse=True)
    if len(originals) == len(np.unique(classes)):  # Each class is one file over and over, so there is no other choice.
        return last_of_each_class(classes, share)
    return np.asarray(last_of_each_class(classes[originals], share)[original_of_file])


def split_files(files: Sequence[str], classes: Array, share: float) -> tuple[Array, Array]:
    """Return the positions of the files to train on, and of those that are held out."""
    is_held_out = held_out_files(files, classes, share)
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def _first_copies(files: Sequence[str], classes: Array) -> list[int]:
    """Return for each file the position of the first one of its class with the same bytes."""
    keys = list(zip(classes.tolist(), map(os.path.getsize, files), strict=True))
    counts = Counter(keys)
    first_positions: dict[object, int] = {}
    positions = []
    for position, (file, key) in enumerate(zip(files, keys, strict=True)):
        digest = _digest(file) if counts[key] > 1 else None  # A file whose size no other has need not be read.
        positions.append(first_positions.setdefault((key, digest), position))
    return positions


def _digest(path: str) -> bytes:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.digest()
