"""Finds the windows of a replay memory that share rows of a log with validation windows.

The memory has only their values. Two windows overlap if one ends with the rows that the other begins with.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mslite_train.data.tables.windows import takes_columns_first
from mslite_train.runtime.arrays import Array

# A shared stretch needs this many different rows, or half a window's. An idle or coarse sensor repeats fewer by chance.
_MIN_DIFFERENT_ROWS = 8
_MODULUS = 2**64
_BASE = 0x9E3779B97F4A7C15  # It is odd, so it has an inverse.


def find_overlapping(windows: Array, others: Iterable[Array], size: int) -> Array:
    """Return for each window of `size` rows whether it overlaps one in the batches `others`."""
    rows = _row_hashes(windows, size)
    beginnings, endings = _hashes_of_ends(rows)
    is_beginning_shared = np.zeros(rows.shape, bool)
    is_ending_shared = np.zeros(rows.shape, bool)
    for batch in others:
        other_beginnings, other_endings = _hashes_of_ends(_row_hashes(batch, size))
        is_beginning_shared |= (beginnings[:, None] == other_endings).any(1)
        is_ending_shared |= (endings[:, None] == other_beginnings).any(1)
    least = min(_MIN_DIFFERENT_ROWS, max(size // 2, 2))
    is_beginning_shared &= _count_different(rows) >= least
    is_ending_shared &= _count_different(rows[:, ::-1]) >= least
    return np.asarray((is_beginning_shared | is_ending_shared).any(1))


def _row_hashes(windows: Array, size: int) -> Array:
    """Return a number for each row of each window, the oldest first."""
    if takes_columns_first(windows.shape[1:], size):
        windows = windows.reshape(len(windows), -1, size).transpose(0, 2, 1)
    bits = windows.reshape(len(windows), size, -1).astype(np.float32).view(np.uint32).astype(np.uint64)
    sums = (bits * _powers(_BASE, bits.shape[2] + 1)[1:]).sum(2)
    return np.asarray(sums ^ (sums >> np.uint64(32)))


def _hashes_of_ends(rows: Array) -> tuple[Array, Array]:
    """Return the polynomial hashes of each window's first 1, 2, ... rows, and those of its last 1, 2, ... rows."""
    size = rows.shape[1]
    terms = rows * _powers(_BASE, size)
    # An ending's terms start at a higher power, which the inverse takes out.
    inverses = _powers(pow(_BASE, -1, _MODULUS), size)
    return terms.cumsum(1), terms[:, ::-1].cumsum(1) * inverses[::-1]


def _powers(base: int, count: int) -> Array:
    """Return the first powers of `base`, from 1 on. NumPy's integers wrap around at the modulus."""
    factors = np.full(count, base, np.uint64)
    factors[0] = 1
    return factors.cumprod()


def _count_different(rows: Array) -> Array:
    """Return how many different rows there are among each window's first 1, 2, ... rows."""
    is_new = np.zeros(rows.shape, bool)
    for flags, hashes in zip(is_new, rows, strict=True):
        flags[np.unique(hashes, return_index=True)[1]] = True
    return is_new.cumsum(1)
