"""The checksums and digests by which stored state recognises weights, data and settings.

Files hold their results, so those must never change.
"""

from __future__ import annotations

import hashlib
import json
import zlib

import numpy as np

from mslite_train.runtime.arrays import Array
from mslite_train.system import mapped
from mslite_train.training.batching.feeds import rows_per_block


def digest_of(value: object) -> str:
    """Return a short hash of anything that fits in JSON."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def crc32_of(array: Array, checksum: int = 0) -> int:
    """Continue a CRC-32 over the values in row-major order. A view in another order is copied a block at a time."""
    if not np.ndim(array):  # np.atleast_1d would read all of a dataset.
        array = np.atleast_1d(array)
    block_rows = rows_per_block(array)
    for start in range(0, len(array), block_rows):
        checksum = zlib.crc32(np.ascontiguousarray(array[start : start + block_rows]).data, checksum)
        mapped.note_read(array, block_rows)
    return checksum
