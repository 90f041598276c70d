"""Resize and GridSample."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Call, Rule, channels_first, channels_last
from mslite_train.compiler.ir import Array, Value, literal, require

_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
}


def _places(call: Call, size: int, count: int, scale: Any, region: tuple[float, float]) -> Array:
    """Where each of `count` outputs reads an axis of that size. They are as precise as `scale`, as in ONNX Runtime."""
    mode = call.get("coordinate_transformation_mode", "half_pixel" if call.opset >= 11 else "asymmetric")
    at, whole = np.arange(count, dtype=type(scale)), float(size * scale)
    if mode in ("align_corners", "tf_crop_and_resize"):
        # Runtimes differ in whether the length here is the rounded one. PyTorch means that one.
        require(
            call.from_pytorch or abs(whole - count) < 1e-3, f"{mode} is ambiguous for the fractional size {whole:g}"
        )
        start, end = region if mode == "tf_crop_and_resize" else (0, 1)
        alone = np.array([(start + end) / 2 if mode == "tf_crop_and_resize" else 0])
        return np.asarray((np.linspace(start, end, count) if count > 1 else alone) * (size - 1)).round(9)
    centres = (at + 0.5) / scale - 0.5
    known = {
        "asymmetric": at / scale,
        "half_pixel": centres,
        "pytorch_half_pixel": centres * (count > 1),
        "half_pixel_symmetric": centres + size / 2 * (1 - count / whole),
        "tf_half_pixel_for_nn": centres + 0.5,
    }
    require(mode in known, f"its coordinate_transformation_mode {mode!r} is unknown")
    return np.asarray(known[mode], float).round(9)


def _targets(call: Call, lengths: list[int], scales: list[float], sizes: list[int]) -> tuple[list[int], list[Any]]:
    """The output's sizes, and the scales."""
    require(
        len(scales or sizes) == len(lengths) and min(scales or sizes) > 0, "it needs a scale or a size for each axis"
    )
    policy = call.get("keep_aspect_ratio_policy", "stretch")
    if scales:
        return [int(np.float32(n) * np.float32(s)) for n, s in zip(lengths, scales, strict=True)], [
            *map(np.float32, scales)
        ]
    ratios = list(np.divide(sizes, lengths))
    if policy == "stretch":
        return sizes, ratios
    require(policy in ("not_larger", "not_smaller"), f"its keep_aspect_ratio_policy {policy!r} is unknown")
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [int(ratio * length + 0.5) for length in lengths], [ratio] * len(lengths)


def _resize(call: Call, x: Value, *given: Value | None) -> Value:
    roi, factors, wanted = (None, *given, None, None)[:3] if call.opset < 11 else (*given, None, None, None)[:3]
    axes = [ops.axis_of(axis, x.rank) for axis in call.get("axes", range(x.rank))]
    counts, scales = _targets(call, [x.shape[at] for at in axes], call.numbers(factors, "scales"), call.numbers(wanted))
    call.sized = True
    ops.full(ops.with_sizes(x.shape, axes, counts), 0, x.dtype)  # It checks the size first.
    mode, antialias, fill = call.get("mode", "nearest"), call.get("antialias"), call.get("extrapolation_value", 0.0)
    rounding = call.get("nearest_mode", "round_prefer_floor" if call.opset >= 11 else "floor")
    require(
        mode in ("nearest", "linear", "cubic") and rounding in _ROUNDINGS,
        f"its mode {mode!r} or {rounding!r} is unknown",
    )
    require(mode == "nearest" or x.dtype.kind == "f", f"it cannot interpolate {x.dtype}")
    cubic, crops = call.get("cubic_coeff_a", -0.75), call.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    # Against aliasing PyTorch leaves out what lies outside, and its exporter does not say so.
    inside_only = bool(call.get("exclude_outside") or (antialias and call.from_pytorch))
    region = (call.numbers(roi) if crops else None) or [0] * len(axes) + [1] * len(axes)
    outside = np.zeros((1,) * x.rank, bool)
    for at, (axis, count, scale) in enumerate(zip(axes, counts, scales, strict=True)):
        size = x.shape[axis]
        if (count, scale) == (size, 1) and not crops:
            continue
        places = _places(call, size, count, scale, (region[at], region[at + len(axes)]))
        outside = outside | (crops & ((places < 0) | (places > size - 1))).reshape(-1, *[1] * (x.rank - 1 - axis))
        if mode == "nearest":
            x = ops.gather_at(x, axis, _ROUNDINGS[rounding](places).clip(0, size - 1))
        else:
            width = max(1 / float(scale), 1) if antialias else 1
            x = ops.interpolate(
                x, axis, places, cubic=cubic if mode == "cubic" else None, width=width, inside_only=inside_only
            )
    return ops.where(literal(outside), literal(fill, x.dtype), x)


def _grid_sample(call: Call, x: Value, grid: Value) -> Value:
    mode, padding = call.get("mode", "linear").removeprefix("bi"), call.get("padding_mode", "zeros")
    known = mode in ("nearest", "linear", "cubic") and padding in ("zeros", "border", "reflection")
    require(known, f"its mode {mode!r} or {padding!r} is unknown")
    require(
        grid.rank == x.rank == grid.shape[-1] + 2 and grid.shape[0] == x.shape[0], "its grid does not fit its input"
    )
    return channels_first(
        ops.grid_sample(channels_last(x), grid, mode, padding, corners=bool(call.get("align_corners")))
    )


RULES: dict[str, Rule] = {"Resize": _resize, "Upsample": _resize, "GridSample": _grid_sample}
