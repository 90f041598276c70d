"""Keras's weight constraints: NonNeg, MaxNorm, UnitNorm and MinMaxNorm.

No optimizer node can apply one, so the manifest stores them and the runtime applies them after each update.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_EPSILON = 1e-7  # The value that Keras uses.


@dataclass(frozen=True)
class Constraint:
    """A limit on a weight's L2 norms or, without `axes`, the rule that none of its values is negative."""

    axes: tuple[int, ...] | None = None  # The axes that a norm is taken over, in the layout that `get_weights` gives.
    low: float = 0.0  # The smallest norm allowed.
    high: float = 0.0  # The largest norm allowed.
    rate: float = 1.0  # The share of the way into that range that a norm moves after each update.

    def apply_stored(self, stored: NDArray[np.float32], layout: Sequence[Sequence[int]]) -> None:
        """Constrain a weight in place. `stored` is the array as the file has it, and `layout` its `Constant.layout`."""
        weight = stored
        if layout:
            shape, order = layout
            weight = stored.reshape(shape).transpose(order)
        if self.axes is None:
            np.maximum(weight, 0, out=weight)
            return
        norms = np.sqrt(np.square(weight).sum(self.axes, keepdims=True))
        target_norms = self.rate * norms.clip(self.low, self.high) + (1 - self.rate) * norms
        weight *= target_norms / (norms + _EPSILON)
