"""The composite for a nearest, linear or cubic resize. Its decomposition gathers along one axis after the other.

Its attributes `axes`, `sizes` and `scales` have an entry for each resized axis. They and the others are the fields of
`AxisResize`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mslite_train.compiler.ir import Array, Bounds, DType, Op, Shape, Value, require
from mslite_train.compiler.ir.sizes import exact_quotient, example_of, is_dynamic, larger, lower_bound, smaller
from mslite_train.compiler.ops.composites import composite
from mslite_train.compiler.ops.indexing import gather_at
from mslite_train.compiler.ops.reductions import other_axes, with_sizes
from mslite_train.compiler.ops.resampling import Positions, interpolate, sample_nearest, sample_smoothly
from mslite_train.limits import MAX_TENSOR_BYTES

RESIZE_MODES = ("nearest", "linear", "cubic")
ONNX_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
# Before one of those names, it says that the positions have the rounding errors of TensorFlow's float32 arithmetic.
TENSORFLOW_PREFIX = "tensorflow_"
ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda positions: np.ceil(positions - 0.5),
    "round_prefer_ceil": lambda positions: np.floor(positions + 0.5),
}
# What to add to a position before it is rounded down: so many halves, and whether a tie goes down.
_SHIFTS = {"floor": (0, False), "ceil": (2, True), "round_prefer_floor": (1, True), "round_prefer_ceil": (1, False)}
POSITION_DECIMALS = 9  # Rounding keeps an error in the last bit from choosing another nearest pixel.
_SAMPLE_LENGTH = 3  # With an integer factor, every pixel is treated like the first, a middle one or the last.


@dataclass(frozen=True)
class AxisResize:
    """Resizes one axis from `length` to `size`. The words are those of ONNX's Resize."""

    length: int
    size: int
    mode: str  # One of `RESIZE_MODES`.
    coordinates: str  # One of `ONNX_COORDINATES`, perhaps after `TENSORFLOW_PREFIX`.
    rounding: str = "floor"  # One of `ROUNDINGS`, which finds the nearest pixel.
    cubic: float = -0.75  # The coefficient of the cubic filter.
    scale: float | None = None  # A float32 that the positions are computed with, in place of `size / length`.

    @staticmethod
    def in_tensorflow(length: int, size: int, *, linear: bool, half_pixels: bool, corners: bool) -> AxisResize:
        """Return what TensorFlow and TFLite do. `corners` is their `align_corners`, which overrides `half_pixels`."""
        coordinates = "half_pixel" if half_pixels else "asymmetric"
        coordinates = TENSORFLOW_PREFIX + ("align_corners" if corners else coordinates)
        rounding = "round_prefer_ceil" if not linear and (half_pixels or corners) else "floor"
        return AxisResize(length, size, "linear" if linear else "nearest", coordinates, rounding)

    @property
    def is_dynamic(self) -> bool:
        return is_dynamic([self.length, self.size])

    @property
    def onnx_coordinates(self) -> str:
        return self.coordinates.removeprefix(TENSORFLOW_PREFIX)

    @property
    def has_exact_scale(self) -> bool:
        """Whether the scale is `size / length`. A stated one is not if the size has been rounded down."""
        if self.scale is None:
            return True
        outputs, inputs = self.scale.as_integer_ratio()
        return self.size * inputs == self.length * outputs

    def positions(self) -> Array:
        """Return where each output reads the input, for static sizes."""
        length, size, coordinates = self.length, self.size, self.onnx_coordinates
        if size == 1 and coordinates in ("align_corners", "pytorch_half_pixel"):
            return np.zeros(1)
        centre = 0.5 if coordinates.endswith("half_pixel") else 0.0
        if self.coordinates.startswith(TENSORFLOW_PREFIX):
            step = np.float32((length - 1) / (size - 1) if coordinates == "align_corners" else length / size)
            centres = (np.arange(size, dtype=np.float32) + np.float32(centre)) * step
            return np.asarray(centres.astype(float) - centre)
        if coordinates == "align_corners":
            return np.linspace(0, length - 1, size).round(POSITION_DECIMALS)
        # With a stated scale they are computed in float32, as in ONNX Runtime.
        scale: Any = np.float64(size / length) if self.scale is None else np.float32(self.scale)
        positions = (np.arange(size, dtype=type(scale)) + centre) / scale - centre
        return np.asarray(positions, float).round(POSITION_DECIMALS)

    def nearest_pixels(self) -> Array:
        return np.asarray(ROUNDINGS[self.rounding](self.positions()).clip(0, self.length - 1))

    def _dynamic_positions(self) -> Positions:
        if self.onnx_coordinates == "align_corners":
            return Positions.for_corners(self.size, self.length)
        outputs, inputs = (self.size, self.length) if self.scale is None else self.scale.as_integer_ratio()
        positions = Positions.for_scale(self.size, outputs, inputs, half_pixels=self.onnx_coordinates != "asymmetric")
        if self.coordinates == "pytorch_half_pixel":  # A single output reads the first pixel.
            return positions._replace(offset=positions.offset * smaller(larger(self.size - 1, 0), 1))
        return positions

    def gather(self, x: Value, axis: int) -> Value:
        """Resize that axis of `x` with gathers. For dynamic sizes the graph computes the positions, in integers."""
        cubic = self.cubic if self.mode == "cubic" else None
        if not self.is_dynamic:
            if self.mode == "nearest":
                return gather_at(x, axis, self.nearest_pixels())
            return interpolate(x, axis, self.positions(), cubic=cubic, width=1, inside_only=False)
        positions = self._dynamic_positions()
        if self.mode != "nearest":
            return sample_smoothly(x, axis, positions, cubic=cubic)
        halves, tie_goes_down = _SHIFTS[self.rounding]
        return sample_nearest(x, axis, positions.shifted(halves, exclusive=tie_goes_down) if halves else positions)

    def agrees_with(self, other: AxisResize) -> bool:
        """Whether another resize, of the same mode and sizes, is known to give the same numbers at every size.

        It is meant to be a runtime's, whose float32 arithmetic may round a tie to the other pixel.
        """
        if self.mode != "nearest":
            return self._interpolates_like(other)
        if not self.is_dynamic:
            return np.array_equal(self.nearest_pixels(), other.nearest_pixels())
        if self == other and (self.scale or self.coordinates.startswith(TENSORFLOW_PREFIX)):
            return True
        sample, other_sample = self._static_sample(), other._static_sample()
        return bool(sample and other_sample and sample.agrees_with(other_sample))

    def _interpolates_like(self, other: AxisResize) -> bool:
        if self.is_dynamic:
            return self._plainest_form() == other._plainest_form()
        positions, other_positions = self.positions(), other.positions()
        if self.mode == "linear":  # Outside the axis, all taps read its end.
            positions, other_positions = (x.clip(0, self.length - 1) for x in (positions, other_positions))
        return np.allclose(positions, other_positions, rtol=1e-6, atol=1e-6)

    def _plainest_form(self) -> AxisResize:
        """Return the resize without the details that do not move its positions, or only by a rounding error."""
        coordinates = self.onnx_coordinates
        never_shrinks_to_one = lower_bound(self.size) > 1 or lower_bound(self.size - self.length) >= 0
        if coordinates == "pytorch_half_pixel" and never_shrinks_to_one:
            coordinates = "half_pixel"
        return replace(self, coordinates=coordinates, scale=None if self.has_exact_scale else self.scale)

    def _static_sample(self) -> AxisResize | None:
        """Return a small resize that stands for all sizes, if the factor is one that float32 has no trouble with."""
        plain = self._plainest_form()
        if plain.scale or plain.coordinates not in ("half_pixel", "asymmetric"):
            return None
        growth, shrinkage = exact_quotient(self.size, self.length), exact_quotient(self.length, self.size)
        if growth is not None and not is_dynamic(growth):
            return replace(plain, length=_SAMPLE_LENGTH, size=_SAMPLE_LENGTH * growth)
        if shrinkage is not None and not is_dynamic(shrinkage) and shrinkage.bit_count() == 1:
            return replace(plain, length=_SAMPLE_LENGTH * shrinkage, size=_SAMPLE_LENGTH)
        return None


def _by_axis(x: Value, axes: Shape, sizes: Shape, scales: Sequence[Any], **method: Any) -> dict[int, AxisResize]:
    entries = zip(axes, sizes, scales, strict=True)
    return {axis: AxisResize(x.shape[axis], size, scale=scale, **method) for axis, size, scale in entries}


def axis_resizes_of(y: Value) -> dict[int, AxisResize]:
    """Return what the `resize` `y` does, by axis."""
    return _by_axis(y.inputs[0], **y.attrs)


def is_averaging_resize(y: Value) -> bool:
    """Whether `y` is a resize whose results stay within the range of its input. A cubic one overshoots."""
    return y.op is resize and y.attrs["mode"] != "cubic"


def _infer_resize(x: Value, **attrs: Any) -> tuple[Shape, DType]:
    for along in _by_axis(x, **attrs).values():
        is_known = along.mode in RESIZE_MODES and along.onnx_coordinates in ONNX_COORDINATES
        require(is_known and along.rounding in ROUNDINGS, "its way of resizing is unknown")
        require(along.mode == "nearest" or x.dtype.kind == "f", f"it cannot interpolate {x.dtype}")
        require(0 < example_of(along.size) <= MAX_TENSOR_BYTES // 64, f"it cannot resize to {attrs['sizes']}")
    return with_sizes(x.shape, attrs["axes"], attrs["sizes"]), x.dtype


def _decompose_resize(x: Value, **attrs: Any) -> list[Value]:
    for axis, along in _by_axis(x, **attrs).items():
        x = along.gather(x, axis)
    return [x]


def _simplify_resize(x: Value, **attrs: Any) -> Value | None:
    """Leave out the axes that stay as they are."""
    by_axis = _by_axis(x, **attrs)
    changing = {
        axis: along for axis, along in by_axis.items() if along.size != along.length or not along.has_exact_scale
    }
    return None if by_axis and changing == by_axis else resize_axes(x, changing)


resize: Op = composite(
    "resize",
    _infer_resize,
    _decompose_resize,
    axis=other_axes,
    bounds=lambda y, x: x if is_averaging_resize(y) else Bounds(),
    simplify=_simplify_resize,
)


def resize_axes(x: Value, by_axis: dict[int, AxisResize]) -> Value:
    """Return the `resize` of `x`. The entries may differ only in their sizes and scales."""
    if not by_axis:
        return x
    first = next(iter(by_axis.values()))
    return resize(
        x,
        axes=tuple(by_axis),
        sizes=tuple(along.size for along in by_axis.values()),
        scales=tuple(along.scale for along in by_axis.values()),
        mode=first.mode,
        coordinates=first.coordinates,
        rounding=first.rounding if first.mode == "nearest" else "floor",
        cubic=first.cubic,
    )


def resize_images(x: Value, sizes: Shape, *, linear: bool, half_pixels: bool, corners: bool = False) -> Value:
    """Resize channels-last images as TensorFlow does: bilinear or nearest. `corners` is its `align_corners`."""
    by_axis = {
        axis: AxisResize.in_tensorflow(x.shape[axis], size, linear=linear, half_pixels=half_pixels, corners=corners)
        for axis, size in enumerate(sizes, 1)
    }
    y = resize_axes(x, by_axis)
    if not (corners and half_pixels):
        return y
    # Only TFLite's kernels allow both, and apply the corners' scale to the pixels' centres.
    for axis, along in by_axis.items():
        step = np.float32((along.length - 1) / (along.size - 1) if along.size > 1 else along.length)
        centres = (np.arange(along.size, dtype=np.float32) + np.float32(0.5)) * step
        if linear:
            x = interpolate(x, axis, centres - 0.5, cubic=None, width=1, inside_only=False)
        else:
            x = gather_at(x, axis, np.floor(centres + 0.5).clip(0, along.length - 1))
    return x
