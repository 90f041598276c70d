"""What Keras does to a weight after each update. No optimizer node can do it, so the manifest has it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_EPSILON = 1e-7  # Keras's.


@dataclass(frozen=True)
class Constraint:
    """The norms along `axes` move by the share `rate` into the range from `low` to `high`.

    Without `axes`, no number may be negative. The axes are those of the layout that `get_weights` gives.
    """

    axes: tuple[int, ...] | None = None
    low: float = 0.0
    high: float = 0.0
    rate: float = 1.0

    def apply_stored(self, stored: NDArray[np.float32], layout: Sequence[Sequence[int]]) -> None:
        """Changes a weight in place. `layout` is that of its entry in the manifest."""
        weight = stored.reshape(layout[0]).transpose(layout[1]) if layout else stored
        if self.axes is None:
            np.maximum(weight, 0, out=weight)
            return
        norms = np.sqrt(np.square(weight).sum(self.axes, keepdims=True))
        wanted = self.rate * norms.clip(self.low, self.high) + (1 - self.rate) * norms
        weight *= wanted / (norms + _EPSILON)


def constraint_of(found: Mapping[str, Any], rank: int) -> Constraint:
    """From its JSON, for a weight of that rank. Raises ValueError, TypeError or LookupError."""
    low, high, rate = (float(found[key]) for key in ("low", "high", "rate"))
    axes = None if found["axes"] is None else tuple(sorted({range(rank)[axis] for axis in found["axes"]}))
    if not math.isfinite(low + high + rate):
        raise ValueError(found)
    return Constraint(axes, low, high, rate)
