"""The composite for a layer, RMS, instance or group norm, with its scale and shift.

Its inputs are `x`, the scale and the shift. The last two are optional, depend on no input, and broadcast against `x`.
Its attributes:

- `axes`: the mean and the variance are taken over these.
- `epsilon`: it is added to the variance.
- `centre`: whether the mean is subtracted. An RMS norm leaves it in.
- `groups`: the axis that `axes` lists last is cut into so many parts, each with a mean and a variance of its own.
- `onnx_opset`, which may be missing: that of the source. It tells an ONNX export which operators it may use.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from mslite_train.compiler.ir import DType, Shape, Value, require
from mslite_train.compiler.ops.composites import composite, if_given, or_empty
from mslite_train.compiler.ops.movement import expand, view
from mslite_train.compiler.ops.pointwise import aligned_axis, broadcast_shape, sqrt, square
from mslite_train.compiler.ops.reductions import normalize_axis, other_axes, reduce_mean


def scale_and_shift(x: Value, scale: Value | None, shift: Value | None) -> Value:
    scaled = x * scale if scale else x
    return scaled + shift if shift else scaled


def _group_means(x: Value, axes: Shape, groups: int) -> Value:
    """Return the means in a shape that broadcasts against `x`.

    With groups, each channel gets its group's. Only the small tensor of the channels' means is reshaped for that.
    """
    if groups == 1:
        return reduce_mean(x, axes=tuple(sorted(axes)))
    *image_axes, channel_axis = axes
    means = reduce_mean(x, axes=tuple(sorted(image_axes)))
    by_group = view(means, -1, groups, x.shape[channel_axis] // groups, math.prod(means.shape[channel_axis + 1 :]))
    repeated = expand(reduce_mean(by_group, axes=(2,)), by_group.shape)
    return view(repeated, -1, *means.shape[1:])


def _decompose_norm(
    x: Value, scale: Value, shift: Value, *, axes: Shape, epsilon: float, centre: bool, groups: int, onnx_opset: int = 0
) -> list[Value]:
    if centre:
        x = x - _group_means(x, axes, groups)
    deviation = sqrt(_group_means(square(x), axes, groups) + epsilon)
    # The gradient of a product reads only `x`, which the backward pass of an RMS norm keeps anyway.
    normalized = x / deviation if centre else x * (1 / deviation)
    return [scale_and_shift(normalized, if_given(scale), if_given(shift))]


def _infer_norm(x: Value, *weights: Value, axes: Shape, groups: int, **_: object) -> tuple[Shape, DType]:
    require(x.dtype.kind == "f", f"it needs floats, not {x.dtype}")
    require(axes and len(set(axes) & set(range(x.rank))) == len(axes), f"{axes} are no axes of {x.shape}")
    require(groups == 1 or (groups > 1 and x.shape[axes[-1]] % groups == 0), f"it cannot make {groups} equal groups")
    require(all(_fits_into(weight, x) for weight in weights if if_given(weight)), "its weights do not fit its input")
    return x.shape, x.dtype


def _fits_into(weight: Value, x: Value) -> bool:
    return weight.dtype.kind == "f" and broadcast_shape(x.shape, weight.shape) == x.shape


def _norm_axis(y: Value, position: int, axis: int) -> int | None:
    if position == 0:
        return other_axes(y, position, axis)
    return None if y.inputs[position].shape[axis] in (0, 1) else aligned_axis(y, position, axis)


def _simplify_norm(x: Value, scale: Value, shift: Value, **attrs: object) -> Value | None:
    """Leave out a scale of ones and a shift of zeros."""
    if scale.fill_value == 1:
        return norm(x, or_empty(None), shift, **attrs)
    return norm(x, scale, or_empty(None), **attrs) if shift.fill_value == 0 else None


norm = composite("norm", _infer_norm, _decompose_norm, axis=_norm_axis, simplify=_simplify_norm)


def normalize(
    x: Value,
    axes: Iterable[int],
    epsilon: float,
    scale: Value | None = None,
    shift: Value | None = None,
    *,
    centre: bool = True,
    groups: int = 1,
) -> Value:
    """Return the `norm` of `x`. Axes may be negative, and the scale and the shift may be any values."""
    attrs = {"epsilon": float(epsilon), "centre": centre, "groups": groups}
    axes = tuple(normalize_axis(axis, x.rank) for axis in axes)
    if all(not weight.depends_on_inputs and _fits_into(weight, x) for weight in (scale, shift) if weight):
        return norm(x, or_empty(scale), or_empty(shift), axes=axes, **attrs)
    return scale_and_shift(norm(x, or_empty(None), or_empty(None), axes=axes, **attrs), scale, shift)
