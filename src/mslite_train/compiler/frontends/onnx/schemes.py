"""The scales and zero points by which a node of an ONNX graph writes or reads integers."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mslite_train.compiler.frontends.onnx.call import Ends, spread
from mslite_train.compiler.frontends.ranges import integer_ends
from mslite_train.compiler.ir import FLOAT, Array
from mslite_train.formats.msfile.manifest import Quantized


class NeedsIntegers(Exception):
    """The graph computes with the integers themselves, and so has to stay as it is."""


@dataclass(frozen=True, eq=False)
class Scheme:
    """Several scales lie along `axis`, each for `block` entries if that is set."""

    scale: Array
    zero: Array
    dtype: str = "uint8"
    axis: int = 0
    block: int = 0

    @property
    def is_single(self) -> bool:
        return self.scale.size == self.zero.size == 1

    def single(self) -> Quantized:
        if not self.is_single or self.scale.item() <= 0:
            raise NeedsIntegers
        return Quantized(self.dtype, self.scale.item(), int(self.zero.item()))

    def equals(self, other: Scheme) -> bool:
        if self.is_single and other.is_single:
            return bool(self.scale.item() == other.scale.item() and self.zero.item() == other.zero.item())
        same_layout = (self.axis, self.block) == (other.axis, other.block)
        return same_layout and np.array_equal(self.scale, other.scale) and bool(np.all(self.zero == other.zero))

    def _spread(self, array: Array) -> tuple[Array, Array]:
        scale, zero = (spread(part, array.shape, self.axis, self.block) for part in (self.scale, self.zero))
        return scale, zero

    def real(self, integers: Array) -> Array:
        scale, zero = self._spread(integers)
        return np.asarray((integers.astype(np.float64) - zero) * scale, FLOAT)

    def integers(self, real: Array) -> Array:
        scale, zero = self._spread(real)
        with np.errstate(all="ignore"):  # A channel that is all zeros may have a scale of zero.
            steps = np.nan_to_num(np.rint(real / scale.astype(FLOAT)))
        return np.asarray(np.clip(steps + zero, *integer_ends(self.dtype)))

    def ends(self) -> Ends:
        low, high = ((end - self.zero) * self.scale for end in integer_ends(self.dtype))
        return Ends(low, high, self.axis, self.block)
