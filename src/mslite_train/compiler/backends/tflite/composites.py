"""Says which composites a TFLite export keeps whole, and emits them.

A resize is one of TFLite's two operators, if that reads the same pixels. There is no operator for a norm, so it is
written in those that TensorFlow's converter uses, which delegates know. A spectrogram is an RFFT2D where that can be.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.builder import Builder, Emitter
from mslite_train.compiler.backends.program import Tensor, constant_tensor
from mslite_train.compiler.ir import FLOAT, INT, Op, Value
from mslite_train.compiler.ir.sizes import exact_quotient, is_dynamic
from mslite_train.compiler.passes.composites import decomposition

_MAX_RANK = 4
# The first of these that fits is taken. Half-pixel centres lead, since with an integer factor they meet no ties.
_RESIZE_OPTIONS = (
    {"half_pixels": True, "corners": False},
    {"half_pixels": False, "corners": False},
    {"half_pixels": False, "corners": True},
)
# The int8 kernel of RESIZE_BILINEAR rounds the step between two positions to a multiple of one over this.
_INT8_STEPS_PER_PIXEL = 1024
_MAX_INT8_DRIFT = 1 / 16  # In pixels: how far that may move the last position.
_NEAREST_FRACTION_BITS = 16


def keeps(y: Value, quantize: object) -> bool:
    """Whether the composite `y` stays one node, given the export's option `quantize`."""
    if y.op is ops.spectrogram:
        return ops.has_fixed_filters(y)
    if not y.depends_on_inputs or y.dtype.kind != "f" or y.rank > _MAX_RANK:
        return False
    if y.op is ops.norm:
        return True
    if y.op is not ops.resize or y.attrs["mode"] == "cubic" or y.rank - len(y.attrs["axes"]) < 2:
        return False
    options = _resize_options(y)
    if not options or quantize not in ("full", "int16"):
        return bool(options)
    resizes = ops.axis_resizes_of(y).values()
    if y.attrs["mode"] == "linear":
        return all(_is_precise_in_int8(along, corners=options["corners"]) for along in resizes)
    return any(options.values()) or all(map(_has_same_pixels_in_int8, resizes))


def _resize_options(y: Value) -> dict[str, Any] | None:
    """Return the options with which TFLite's operator gives the numbers of the resize `y`, if there are any."""
    linear = y.attrs["mode"] == "linear"
    for options in _RESIZE_OPTIONS:
        if all(
            along.agrees_with(ops.AxisResize.in_tensorflow(along.length, along.size, linear=linear, **options))
            for along in ops.axis_resizes_of(y).values()
        ):
            return options
    return None


def _is_precise_in_int8(along: ops.AxisResize, *, corners: bool) -> bool:
    inputs, outputs = (along.length - 1, along.size - 1) if corners else (along.length, along.size)
    if along.is_dynamic:
        step = exact_quotient(inputs * _INT8_STEPS_PER_PIXEL, outputs)
        return step is not None and not is_dynamic(step)
    if not outputs:
        return True
    rounded_step = round(inputs / outputs * _INT8_STEPS_PER_PIXEL) / _INT8_STEPS_PER_PIXEL
    return abs(rounded_step * outputs - inputs) <= _MAX_INT8_DRIFT


def _has_same_pixels_in_int8(along: ops.AxisResize) -> bool:
    """Without any option, LiteRT's int8 kernel finds the pixels in fixed point, and may settle ties otherwise."""
    if along.is_dynamic:
        return True
    step = (along.length << _NEAREST_FRACTION_BITS) // along.size + 1
    pixels = np.minimum((np.arange(along.size) * step) >> _NEAREST_FRACTION_BITS, along.length - 1)
    return np.array_equal(pixels, along.nearest_pixels())


def _resize(builder: Builder, y: Value, x: Value) -> Tensor | Value:
    """By now `x` is a batch of images with their channels last. See `layout.with_resizes_of_images`."""
    options = _resize_options(y)
    assert options
    op = "RESIZE_BILINEAR" if y.attrs["mode"] == "linear" else "RESIZE_NEAREST_NEIGHBOR"
    return builder.node(op, x, constant_tensor(y.shape[1:3], INT), **options)


def _normalize_groups(y: Value, x: Value) -> Value:
    """Give the groups an axis of their own, in a view of the shape (batch, pixels, groups, channels of a group)."""
    *image_axes, channel_axis = y.attrs["axes"]
    groups = y.attrs["groups"]
    batch_axes = [axis for axis in range(x.rank) if axis not in y.attrs["axes"]]
    order = (*batch_axes, *sorted(image_axes), channel_axis)
    images = ops.permute(x, order)
    grouped = ops.view(images, math.prod(images.shape[: len(batch_axes)]), -1, groups, x.shape[channel_axis] // groups)
    normalized = ops.normalize(grouped, (1, 3), y.attrs["epsilon"], centre=y.attrs["centre"])
    return ops.permute(ops.view(normalized, *images.shape), ops.inverse_permutation(order))


def _norm(builder: Builder, y: Value, x: Value, scale: Value, shift: Value) -> Tensor | Value:
    if y.attrs["groups"] > 1:
        return ops.scale_and_shift(_normalize_groups(y, x), *map(ops.if_given, (scale, shift)))
    axes, epsilon, centre = (y.attrs[name] for name in ("axes", "epsilon", "centre"))
    mean = ops.reduce(ops.reduce_mean, x, axes)
    squares = builder.node("SQUARED_DIFFERENCE", x, mean) if centre else builder.node("SQUARE", x)
    variance = builder.node("MEAN", squares, constant_tensor(sorted(axes), INT), like=mean, keep_axes=True)
    padded_variance = builder.node("ADD", variance, constant_tensor(epsilon, FLOAT), like=mean)
    reciprocal = builder.node("RSQRT", padded_variance, like=mean)
    result = builder.node("MUL", x - mean if centre else x, reciprocal)
    for op, weight in (("MUL", scale), ("ADD", shift)):
        if ops.if_given(weight):
            result = builder.node(op, result, weight)
    return result


# What TFLite's operator `part` makes of the Fourier transforms of frames, which have the shape (frames, 1, length).
_fourier_part = Op("tflite_fourier_part", lambda x, part: ((*x.shape[:2], x.shape[2] // 2 + 1), FLOAT), None)


def _emit_fourier_part(builder: Builder, y: Value, frames: Value) -> Tensor:
    key = frames, "transform"
    if key not in builder.cache:
        lengths = constant_tensor(frames.shape[1:], INT)
        builder.cache[key] = builder.node("RFFT2D", frames, lengths, like=Tensor(y.shape, np.dtype(np.complex64)))
    return builder.node(y.attrs["part"], builder.cache[key])


def _spectrogram(builder: Builder, y: Value, x: Value, window: Value, bands: Value) -> Value:
    """RFFT2D takes only powers of two. A file with static sizes may run on TFLite Micro, which lacks it."""
    length, power = y.attrs["length"], y.attrs["power"]
    if builder.has_static_sizes or length.bit_count() > 1 or length == 1:
        return decomposition(y, y.inputs)[0]
    frames = ops.windowed_frames(x, window, length, y.attrs["stride"])
    frames = ops.view(frames, math.prod(frames.shape[:-1]), 1, length)
    real, imaginary = (_fourier_part(frames, part=part) for part in ("REAL", "IMAG"))
    if not power:
        return ops.view(ops.stack([real, imaginary], -1), *y.shape)
    magnitudes = ops.constant_power(ops.square(real) + ops.square(imaginary), power / 2)
    return ops.view(ops.in_bands(magnitudes, bands), *y.shape)


EMITTERS: dict[Op, Emitter] = {
    ops.resize: _resize,
    ops.norm: _norm,
    ops.spectrogram: _spectrogram,
    _fourier_part: _emit_fourier_part,
}
