"""Affine quantization, as LiteRT defines it: float value = scale * (quantized value - zero point)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.system import lazy

_SMALLEST_SCALE = 1e-12


@dataclass(frozen=True)
class QuantParams:
    """The quantization parameters of one tensor: per tensor, or per channel if `axis` is set."""

    scales: tuple[float, ...]  # One float32 scale, or one for each entry along `axis`.
    zero_point: int = 0
    axis: int | None = None
    bits: int = 8  # Weights have 8, activations 8 or 16, and biases 32 or 64.

    @staticmethod
    def for_range(low: float, high: float, bits: int = 8) -> QuantParams:
        """Return parameters that cover the range, widened so that zero has an exact quantized value.

        Those of 16 bits are symmetric, as LiteRT's kernels need them.
        """
        if bits == 16:
            magnitude = max(-low, high) or 1
            return QuantParams((float(np.float32(max(magnitude / 32767, _SMALLEST_SCALE))),), bits=16)
        low = min(low, 0)
        high = max(high, 0)
        step = (high - low) / 255
        if not step:
            step = 1 / 255
        scale = float(np.float32(max(step, _SMALLEST_SCALE)))
        zero_point = round(-128 - low / scale)
        return QuantParams((scale,), min(max(zero_point, -128), 127))

    @property
    def scale(self) -> float:
        """The scale of a tensor that is quantized per tensor."""
        return self.scales[0]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"int{self.bits}")

    @property
    def centred_limits(self) -> tuple[int, int]:
        """The least and the greatest quantized value, less the zero point."""
        half = 1 << (self.bits - 1)
        return -half - self.zero_point, half - 1 - self.zero_point

    def _broadcastable_scales(self, rank: int) -> NDArray[np.float32]:
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.array(self.scales, np.float32).reshape(shape)

    def quantize(self, floats: NDArray[Any]) -> NDArray[Any]:
        """A large result is lazy, as is that of `dequantize`."""
        limits = np.iinfo(self.dtype)

        def compute(block: NDArray[Any], scales: NDArray[Any]) -> Any:
            return (np.rint(block / scales) + self.zero_point).clip(limits.min, limits.max)

        return lazy.elementwise(compute, floats, self._broadcastable_scales(floats.ndim), dtype=self.dtype)

    def dequantize(self, integers: NDArray[Any]) -> NDArray[np.float32]:
        def compute(block: NDArray[Any], scales: NDArray[Any]) -> Any:
            return (block.astype(np.float32) - self.zero_point) * scales

        return lazy.elementwise(compute, integers, self._broadcastable_scales(integers.ndim), dtype=np.float32)
