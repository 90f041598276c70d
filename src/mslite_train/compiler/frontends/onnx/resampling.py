"""The rules for ONNX's Resize, Upsample and GridSample. `call.py` says what a rule is.

The usual resizes are the composite `resize`. One that crops, antialiases or has rare coordinates becomes gathers, at
positions that are computed during the import.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import optional_inputs, shape_along
from mslite_train.compiler.frontends.onnx.call import Call, Rule, channels_first, channels_last
from mslite_train.compiler.ir import Array, Value, literal, require
from mslite_train.compiler.ir.sizes import are_equal, is_dynamic, is_equal

_CROP_AND_RESIZE = "tf_crop_and_resize"
_MAX_DENOMINATOR = 1024  # A float32 scale with a larger one is inexact, so its products may round either way.


def _coordinate_mode(call: Call) -> str:
    return str(call.get("coordinate_transformation_mode", "half_pixel" if call.opset >= 11 else "asymmetric"))


def _input_coordinates(call: Call, input_size: int, output_size: int, scale: Any, crop: tuple[float, float]) -> Array:
    """Return where each output along an axis reads the input. `crop` has the region's bounds, from 0 to 1.

    The coordinates are computed in the NumPy type of `scale`, as in ONNX Runtime.
    """
    mode = _coordinate_mode(call)
    exact_size = float(input_size * scale)
    if mode in ("align_corners", _CROP_AND_RESIZE):
        # Runtimes differ in whether the size here is the rounded one. PyTorch means that one.
        is_unambiguous = call.from_pytorch or abs(exact_size - output_size) < 1e-3
        require(is_unambiguous, f"{mode} is ambiguous for the fractional size {exact_size:g}")
        start, end = crop if mode == _CROP_AND_RESIZE else (0, 1)
        if output_size > 1:
            fractions = np.linspace(start, end, output_size)
        else:
            fractions = np.array([(start + end) / 2 if mode == _CROP_AND_RESIZE else 0])
        return np.asarray(fractions * (input_size - 1)).round(ops.POSITION_DECIMALS)
    outputs = np.arange(output_size, dtype=type(scale))
    half_pixel = (outputs + 0.5) / scale - 0.5
    by_mode = {
        "asymmetric": outputs / scale,
        "half_pixel": half_pixel,
        "pytorch_half_pixel": half_pixel if output_size > 1 else np.zeros(output_size),
        "half_pixel_symmetric": half_pixel + input_size / 2 * (1 - output_size / exact_size),
        "tf_half_pixel_for_nn": half_pixel + 0.5,
    }
    require(mode in by_mode, f"its coordinate_transformation_mode {mode!r} is unknown")
    return np.asarray(by_mode[mode], float).round(ops.POSITION_DECIMALS)


def _sizes_and_scales(
    call: Call, input_sizes: list[int], scales: list[float], sizes: list[int]
) -> tuple[list[int], list[Any]]:
    """Return the output's size and the scale along each resized axis. The node states only one of the two."""
    stated = scales or sizes
    require(len(stated) == len(input_sizes) and min(stated) > 0, "it needs a scale or a size for each axis")
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    if scales:
        factors = [np.float32(scale) for scale in scales]
        return [int(np.float32(size) * factor) for size, factor in zip(input_sizes, factors, strict=True)], factors
    ratios = list(np.divide(sizes, input_sizes))
    if policy == "stretch":
        return sizes, ratios
    require(policy in ("not_larger", "not_smaller"), f"its keep_aspect_ratio_policy {policy!r} is unknown")
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [int(ratio * size + 0.5) for size in input_sizes], [ratio] * len(input_sizes)


def _crop_bounds(region: list[float], axis_count: int) -> list[tuple[float, float]]:
    """Return the start and the end for each axis. `region` lists all starts and then all ends, or is empty."""
    if not region:
        return [(0, 1)] * axis_count
    return [(region[index], region[index + axis_count]) for index in range(axis_count)]


def _size_for_scale(call: Call, length: int, scale: float) -> int:
    if scale == 1:
        return length
    require(0 < scale < math.inf, "it needs a scale or a size for each axis")
    if is_dynamic(length):
        outputs, inputs = scale.as_integer_ratio()
        require(inputs <= _MAX_DENOMINATOR, f"its scale {scale:g} is no exact fraction. Resize to a size instead")
        size = length * outputs // inputs
        is_whole = size * inputs == length * outputs
    else:
        exact_size = float(np.float32(length) * np.float32(scale))
        size = int(exact_size)
        is_whole = exact_size - size < 1e-3
    # Runtimes differ in whether the corners are those of the rounded size. PyTorch means that one.
    is_unambiguous = _coordinate_mode(call) != "align_corners" or call.from_pytorch or is_whole
    require(is_unambiguous, f"align_corners is ambiguous for the fractional size {length} * {scale:g}")
    return size


def _plain_resize(call: Call, x: Value, axes: list[int], scales: list[float], sizes: list[int], **method: Any) -> Value:
    """Resize by `scales`, or else to `sizes`. `method` has the other fields of `AxisResize`."""
    require(len(scales or sizes) == len(axes), "it needs a scale or a size for each axis")
    by_axis = {}
    for index, axis in enumerate(axes):
        length = x.shape[axis]
        scale = float(np.float32(scales[index])) if scales else None
        size = sizes[index] if scale is None else _size_for_scale(call, length, scale)
        if method["coordinates"] == "align_corners":
            scale = None
        if size != length or scale not in (None, 1):
            by_axis[axis] = ops.AxisResize(length, size, scale=scale, **method)
    return ops.resize_axes(x, _without_copied_axes(call, by_axis))


def _without_copied_axes(call: Call, by_axis: dict[int, ops.AxisResize]) -> dict[int, ops.AxisResize]:
    """Leave out what the source's runtime copies, because a scale a little above 1 has not changed the size.

    PyTorch copies each such axis, except in a cubic resize. ONNX Runtime copies if no size changes.
    """

    def keeps_size(along: ops.AxisResize) -> bool:
        return along.scale is not None and 1 < along.scale < 2 and is_equal(along.size, along.length)

    # From a scale of 1.5 on, only a single pixel keeps its size, and resizing copies that too. It needs no guard.
    affected = [axis for axis, along in by_axis.items() if along.scale is not None and 1 < along.scale < 1.5]
    if call.from_pytorch:
        copied = [axis for axis in affected if by_axis[axis].mode != "cubic" and keeps_size(by_axis[axis])]
        return {axis: along for axis, along in by_axis.items() if axis not in copied}
    return {} if affected and all(map(keeps_size, by_axis.values())) else by_axis


def _resize(call: Call, x: Value, *others: Value | None) -> Value:
    if call.opset < 11:  # It has no region of interest.
        others = (None, *others)
    region_input, scales_input, sizes_input = optional_inputs(others, 3)
    axes = [ops.normalize_axis(axis, x.rank) for axis in call.get("axes", range(x.rank))]
    stated_scales = call.numbers(scales_input, "scales")
    stated_sizes = call.numbers(sizes_input)
    call.depends_on_sizes = True

    mode = call.get("mode", "nearest")
    rounding = call.get("nearest_mode", "round_prefer_floor" if call.opset >= 11 else "floor")
    require(mode in ops.RESIZE_MODES and rounding in ops.ROUNDINGS, f"its mode {mode!r} or {rounding!r} is unknown")
    require(mode == "nearest" or x.dtype.kind == "f", f"it cannot interpolate {x.dtype}")
    antialias = call.get("antialias")
    cubic_coefficient = call.get("cubic_coeff_a", -0.75)
    cubic = cubic_coefficient if mode == "cubic" else None
    # When it antialiases, PyTorch leaves out what lies outside the input, and its exporter does not say so.
    inside_only = bool(call.get("exclude_outside") or (antialias and call.from_pytorch))
    is_crop = call.get("coordinate_transformation_mode") == _CROP_AND_RESIZE
    crops = _crop_bounds(call.numbers(region_input) if is_crop else [], len(axes))

    coordinates_mode = _coordinate_mode(call)
    keeps_aspect_ratio = call.get("keep_aspect_ratio_policy", "stretch") != "stretch" and not stated_scales
    changes_filter = mode != "nearest" and (antialias or (inside_only and cubic is not None))
    if coordinates_mode in ops.ONNX_COORDINATES and not keeps_aspect_ratio and not changes_filter:
        method = {"mode": mode, "coordinates": coordinates_mode, "rounding": rounding, "cubic": cubic_coefficient}
        return _plain_resize(call, x, axes, stated_scales, stated_sizes, **method)

    input_sizes = [x.shape[axis] for axis in axes]
    output_sizes, scales = _sizes_and_scales(call, input_sizes, stated_scales, stated_sizes)
    ops.full(tuple(output_sizes), 0, x.dtype)  # This refuses a result that is too large.

    is_outside = np.zeros((1,) * x.rank, bool)
    for axis, input_size, output_size, scale, crop in zip(axes, input_sizes, output_sizes, scales, crops, strict=True):
        if output_size == input_size and scale == 1 and not is_crop:
            continue
        coordinates = _input_coordinates(call, input_size, output_size, scale, crop)
        is_beyond_input = is_crop & ((coordinates < 0) | (coordinates > input_size - 1))
        is_outside = is_outside | is_beyond_input.reshape(shape_along(axis, x.rank))
        if mode == "nearest":
            x = ops.gather_at(x, axis, ops.ROUNDINGS[rounding](coordinates).clip(0, input_size - 1))
        else:
            filter_width = max(1 / float(scale), 1) if antialias else 1
            x = ops.interpolate(x, axis, coordinates, cubic=cubic, width=filter_width, inside_only=inside_only)
    return ops.where(literal(is_outside), literal(call.get("extrapolation_value", 0.0), x.dtype), x)


def _grid_sample(call: Call, x: Value, grid: Value) -> Value:
    mode = call.get("mode", "linear").removeprefix("bi")  # Older opsets say "bilinear" and "bicubic".
    padding = call.get("padding_mode", "zeros")
    is_known = mode in ops.RESIZE_MODES and padding in ("zeros", "border", "reflection")
    require(is_known, f"its mode {mode!r} or {padding!r} is unknown")
    fits = grid.rank == x.rank == grid.shape[-1] + 2 and are_equal(grid.shape[:1], x.shape[:1])
    require(fits, "its grid does not fit its input")
    y = ops.grid_sample(channels_last(x), grid, mode, padding, corners=bool(call.get("align_corners")))
    return channels_first(y)


RULES: dict[str, Rule] = {"Resize": _resize, "Upsample": _resize, "GridSample": _grid_sample}
