"""Fake quantization: composites that round floats as an integer kernel would, and still give floats.

Their gradients are straight-through: they treat the rounding as if it were not there.
"""

from __future__ import annotations

import numpy as np

from mslite_train.compiler.ir import Array, DType, Op, Shape, Value, require
from mslite_train.compiler.ops.pointwise import aligned_axis, clamp, rint, straight_through


def _infer_fake_quantize(x: Value, scale: float, low: float, high: float) -> tuple[Shape, DType]:
    require(x.dtype.kind == "f" and scale > 0 and low < high, f"it cannot round {x.dtype} to steps of {scale}")
    return x.shape, x.dtype


def _compute_fake_quantize(x: Array, scale: float, low: float, high: float) -> Array:
    return np.asarray(np.rint(np.clip(x, low, high) / scale) * scale)


def _decompose_fake_quantize(x: Value, scale: float, low: float, high: float) -> list[Value]:
    clipped = clamp(x, low=low, high=high)
    return [straight_through(rint(clipped / scale) * scale, clipped)]


# Clips to `low` and `high`, and rounds to a multiple of `scale`. Both bounds are such multiples. What is clipped gets
# no gradient.
fake_quantize = Op(
    "fake_quantize",
    _infer_fake_quantize,
    _compute_fake_quantize,
    axis=aligned_axis,
    bounds=lambda y, x: x._replace(low=y.attrs["low"], high=y.attrs["high"]),
    elementwise=True,
    decompose=_decompose_fake_quantize,
)
