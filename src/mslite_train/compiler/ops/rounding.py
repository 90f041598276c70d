"""Fake quantization: composites that round floats as an integer kernel would, and still give floats.

Their gradients are straight-through: they treat the rounding as if it were not there.
"""

from __future__ import annotations

import numpy as np

from mslite_train.compiler.ir import Array, DType, Op, Shape, Value, require
from mslite_train.compiler.ops.composites import composite
from mslite_train.compiler.ops.pointwise import (
    absolute,
    aligned_axis,
    broadcast_shape,
    clamp,
    maximum,
    minimum,
    rint,
    straight_through,
    where,
)
from mslite_train.compiler.ops.reductions import reduce_max, reduce_min

_SMALLEST_SCALE = 1e-9


def _infer_fake_quantize(x: Value, scale: float, low: float, high: float) -> tuple[Shape, DType]:
    require(x.dtype.kind == "f" and scale > 0 and low < high, f"it cannot round {x.dtype} to steps of {scale}")
    return x.shape, x.dtype


def _compute_fake_quantize(x: Array, scale: float, low: float, high: float) -> Array:
    return np.asarray(np.rint(np.clip(x, low, high) / scale) * scale)


def rounded_to_steps(x: Value, scale: float, low: float, high: float) -> Value:
    """Return what `fake_quantize` computes, in primitive operators."""
    clipped = clamp(x, low=low, high=high)
    return straight_through(rint(clipped / scale) * scale, clipped)


def _decompose_fake_quantize(x: Value, scale: float, low: float, high: float) -> list[Value]:
    return [rounded_to_steps(x, scale, low, high)]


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


def _infer_fake_quantize_weights(
    weights: Value, *params: Value, low: int, high: int, **_: object
) -> tuple[Shape, DType]:
    fits = all(broadcast_shape(weights.shape, x.shape) == weights.shape for x in params)
    require(weights.dtype.kind == "f" and fits and low < high, "its scales do not fit its weights")
    return weights.shape, weights.dtype


def _decompose_fake_quantize_weights(
    weights: Value, scales: Value, zero_points: Value, *, channel_axis: int | None, low: int, high: int, symmetric: bool
) -> list[Value]:
    axes = tuple(axis for axis in range(weights.rank) if axis != channel_axis)
    if symmetric:
        peaks = reduce_max(absolute(weights), axes=axes)
        fits = peaks < scales * (high + 0.5)
        scales = where(fits, scales, maximum(peaks / high, _SMALLEST_SCALE))
        integers = rint(clamp(weights / scales, low=float(low), high=float(high)))
    else:
        least = minimum(reduce_min(weights, axes=axes), 0)
        greatest = maximum(reduce_max(weights, axes=axes), 0)
        fits = minimum(least > scales * (low - 0.5 - zero_points), greatest < scales * (high + 0.5 - zero_points))
        scales = where(fits, scales, maximum((greatest - least) / (high - low), _SMALLEST_SCALE))
        zero_points = where(fits, zero_points, rint(low - least / scales))
        integers = clamp(rint(weights / scales) + zero_points, low=float(low), high=float(high)) - zero_points
    return [straight_through(integers * scales, weights)]


# `fake_quantize_weights(weights, scales, zero_points)` rounds to the integers from `low` to `high`, by channel or as a
# whole. It never clips: a channel that has outgrown its scale, or whose scale is 0, gets one that just covers it. A
# `symmetric` one keeps its zero point of 0. An export into a TFLite source's own file follows the same rule.
fake_quantize_weights = composite(
    "fake_quantize_weights", _infer_fake_quantize_weights, _decompose_fake_quantize_weights
)
