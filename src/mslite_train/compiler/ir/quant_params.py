"""Real numbers as whole ones, by LiteRT's scheme: real = scale * (whole - zero)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class QuantParams:
    """One float32 scale, or one for each entry along `axis`. A `is_int32` grid is of int32, and others of int8."""

    scales: tuple[float, ...]
    zero_point: int = 0
    axis: int | None = None
    is_int32: bool = False

    @staticmethod
    def for_range(low: float, high: float) -> QuantParams:
        """It covers those numbers, and has zero exactly."""
        low, high = min(low, 0), max(high, 0)
        scale = float(np.float32(max((high - low) / 255 or 1 / 255, 1e-12)))
        return QuantParams((scale,), min(max(round(-128 - low / scale), -128), 127))

    @property
    def scale(self) -> float:
        return self.scales[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int32 if self.is_int32 else np.int8)

    def _spread(self, rank: int) -> NDArray[np.float32]:
        return np.array(self.scales, np.float32).reshape([-1 if axis == self.axis else 1 for axis in range(rank)])

    def quantize(self, real: NDArray[Any]) -> NDArray[Any]:
        ends = np.iinfo(self.dtype)
        return np.asarray(
            (np.rint(real / self._spread(real.ndim)) + self.zero_point).clip(ends.min, ends.max), self.dtype
        )

    def dequantize(self, whole: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray((whole.astype(np.float32) - self.zero_point) * self._spread(whole.ndim), np.float32)
