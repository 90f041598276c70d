"""The quantization parameters with which a node of an ONNX graph writes or reads integers.

Unlike the compiler's own `QuantParams`, they may have any integer type, several zero points, and blocks.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mslite_train.compiler.frontends.onnx.call import QuantizedRange, align_quant_param
from mslite_train.compiler.frontends.quantized_ranges import integer_range
from mslite_train.compiler.ir import FLOAT, Array
from mslite_train.formats.msfile.manifest import InputQuantization


class NeedsIntegers(Exception):
    """The graph computes with the integers themselves, so it cannot become a float32 one and has to stay as it is."""


@dataclass(frozen=True, eq=False)
class OnnxQuantParams:
    """float = scale * (integer - zero_point). Several scales lie along `axis`, for blocks if those have a size."""

    scale: Array
    zero_point: Array
    dtype: str = "uint8"
    axis: int = 0
    block_size: int = 0

    @property
    def is_per_tensor(self) -> bool:
        return self.scale.size == self.zero_point.size == 1

    def per_tensor(self) -> InputQuantization:
        """Return the one scale and zero point. Raises NeedsIntegers if there are several, or if the scale is void."""
        if not self.is_per_tensor or self.scale.item() <= 0:
            raise NeedsIntegers
        return InputQuantization(self.dtype, self.scale.item(), int(self.zero_point.item()))

    def equals(self, other: OnnxQuantParams) -> bool:
        """Whether both read the same integers as the same floats, whatever their types."""
        if self.is_per_tensor and other.is_per_tensor:
            return bool(self.scale.item() == other.scale.item() and self.zero_point.item() == other.zero_point.item())
        if (self.axis, self.block_size) != (other.axis, other.block_size):
            return False
        return np.array_equal(self.scale, other.scale) and bool(np.all(self.zero_point == other.zero_point))

    def _aligned_with(self, array: Array) -> tuple[Array, Array]:
        return (
            align_quant_param(self.scale, array.shape, self.axis, self.block_size),
            align_quant_param(self.zero_point, array.shape, self.axis, self.block_size),
        )

    def dequantize(self, integers: Array) -> Array:
        scale, zero_point = self._aligned_with(integers)
        return np.asarray((integers.astype(np.float64) - zero_point) * scale, FLOAT)

    def quantize(self, floats: Array) -> Array:
        """Return the integers in a float array, since NumPy lacks some of the integer types."""
        scale, zero_point = self._aligned_with(floats)
        with np.errstate(all="ignore"):  # A channel that is all zeros may have a scale of zero.
            rounded = np.nan_to_num(np.rint(floats / scale.astype(FLOAT)))
        return np.asarray(np.clip(rounded + zero_point, *integer_range(self.dtype)))

    def float_range(self, low: float | None = None, high: float | None = None) -> QuantizedRange:
        """Return the floats that the integers from `low` to `high` stand for. The defaults are the type's bounds."""
        least, greatest = integer_range(self.dtype)
        scale = self.scale if low is None and high is None else None
        low = least if low is None else low
        high = greatest if high is None else high
        bounds = (low - self.zero_point) * self.scale, (high - self.zero_point) * self.scale
        return QuantizedRange(*bounds, self.axis, self.block_size, scale)
