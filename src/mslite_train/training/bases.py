"""Which base a file belongs to: the weights that it needs and does not hold. docs/reference/formats.md has the format.

The caller holds the lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import zlib
from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass

import numpy as np

from mslite_train.arguments import listing
from mslite_train.errors import ModelError
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer

KEY, VERSION = "mslite-train base", 1
_SAMPLED_VALUES = 8
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class _Summary:
    """Of one weight. An int8 weight has its largest `scale`, and a float32 one has 0."""

    shape: list[int]
    checksum: int
    scale: float
    values: list[float]

    def matches(self, other: _Summary) -> bool:
        """An int8 weight matches the float32 one that it was rounded from."""
        if bool(self.scale) == bool(other.scale):
            return self.checksum == other.checksum
        return bool(np.allclose(self.values, other.values, rtol=0, atol=0.501 * max(self.scale, other.scale)))


def checksum_of(array: Array) -> int:
    """The CRC-32 of the values in row-major order. A view in another order is copied a block at a time."""
    array, checksum = np.atleast_1d(array), 0
    rows = max(_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
    for start in range(0, len(array), rows):
        checksum = zlib.crc32(np.ascontiguousarray(array[start : start + rows]).data, checksum)
    return checksum


def _summary(trainer: Trainer, name: str) -> _Summary:
    entry = trainer.file.manifest.constants[name]
    stored, *scales = weights.stored_parts(trainer, name)
    array = weights.in_user_layout(stored, entry)
    places = np.linspace(0, array.size - 1, _SAMPLED_VALUES, dtype=np.int64)
    values, checksum, scale = array.flat[places], checksum_of(array), 0.0
    if scales:
        each = weights.in_user_layout(np.broadcast_to(scales[0], stored.shape), entry)
        values, scale = values * each.flat[places], float(scales[0].max())
        checksum ^= checksum_of(scales[0])
    return _Summary(list(array.shape), checksum, scale, [float(str(value)) for value in values])


def _summaries(trainer: Trainer, names: Iterable[str]) -> dict[str, _Summary]:
    return {name: _summary(trainer, name) for name in sorted(names)}


def base_record(trainer: Trainer, stored_names: Collection[str]) -> str:
    """Describes each weight and buffer that is not among `stored_names`.

    If the base's file has been written over, what was trained can still be saved, with a record of what is left.
    """
    summaries = {}
    for name in sorted(set(weights.settable_names(trainer)).difference(stored_names)):
        with contextlib.suppress(ModelError):
            summaries[name] = _summary(trainer, name)
    return json.dumps({"version": VERSION, "weights": {name: astuple(entry) for name, entry in summaries.items()}})


def base_digest(trainer: Trainer) -> str | None:
    """A short name for the frozen weights, if there are any."""
    summaries = _summaries(trainer, set(weights.names_of(trainer)).difference(weights.changing_names(trainer)))
    checksums = {name: entry.checksum for name, entry in summaries.items()}
    return hashlib.sha256(json.dumps(checksums).encode()).hexdigest()[:16] if checksums else None


def check_base(trainer: Trainer, record: str | None) -> None:
    """Raises ValueError with a clause. Files of other programs and of earlier releases have no record, and pass."""
    if record is None:
        return
    try:
        differing = _differing(trainer, json.loads(record))
    except (TypeError, LookupError, AttributeError):
        raise ValueError("its record of its base is damaged") from None
    if differing:
        raise ValueError(f"it was trained on another base, with other values in {listing(differing, 3)}")


def _differing(trainer: Trainer, record: dict[str, object]) -> list[str]:
    """Two exports of one base may name a few weights differently, and may fold constants of other shapes."""
    version, entries = record["version"], record["weights"]
    if not isinstance(version, int) or not isinstance(entries, dict):
        raise TypeError(record)
    if version > VERSION:
        raise ValueError(f"its record of its base has the newer version {version}. Upgrade mslite-train")
    recorded = {name: _Summary(*entry) for name, entry in entries.items()}
    present = _summaries(trainer, recorded.keys() & set(weights.settable_names(trainer)))
    if recorded and not present and base_digest(trainer):
        return list(recorded)
    differing = []
    for name, summary in present.items():
        if summary.shape == recorded[name].shape:
            differs = not summary.matches(recorded[name])
        else:
            differs = trainer.file.manifest.constants[name].role != "buffer"
        if differs:
            differing.append(name)
    return differing
