"""The record of a file's base: the weights that the file was trained with and does not hold.

Checkpoints, weight files and adapters have one, so that they are not loaded onto other frozen weights.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np

BASE_KEY = "mslite-train base"  # Weight files and adapters have the record under this key of their metadata.
_VERSION = 1
_ROUNDING_STEPS = 0.501  # Rounding to int8 moves a value by half its scale, and float32 adds a little.


class WeightSummary(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    shape: list[int]
    checksum: int
    largest_scale: float  # Of an int8 weight. A float32 weight has 0.
    sampled_values: list[float]

    def matches(self, other: WeightSummary) -> bool:
        """Whether both are the same weight. An int8 weight matches the float32 one that it was rounded from."""
        if bool(self.largest_scale) == bool(other.largest_scale):
            return self.checksum == other.checksum
        tolerance = _ROUNDING_STEPS * max(self.largest_scale, other.largest_scale)
        return bool(np.allclose(self.sampled_values, other.sampled_values, rtol=0, atol=tolerance))


class _BaseRecord(msgspec.Struct):
    version: int
    weights: dict[str, Any]  # The summaries are read only once the version is known.


def encode_base(summaries: Mapping[str, WeightSummary]) -> str:
    # msgspec's own encoder would write null for infinity, which a mask may hold.
    return json.dumps(msgspec.to_builtins(_BaseRecord(_VERSION, dict(summaries))))


def decode_base(text: str) -> dict[str, WeightSummary]:
    """Return the summary of each weight, by name. Raises ValueError with a clause."""
    try:
        record = msgspec.convert(json.loads(text), _BaseRecord)
        if record.version > _VERSION:
            raise ValueError(f"its record of its base has the newer version {record.version}. Upgrade mslite-train")
        return msgspec.convert(record.weights, dict[str, WeightSummary])
    except (msgspec.ValidationError, json.JSONDecodeError):
        raise ValueError("its record of its base is damaged") from None
