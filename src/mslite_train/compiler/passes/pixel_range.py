"""Infers the range of pixel values that a model expects, such as 0 to 1 or 0 to 255, from how it treats its input.

Image files are loaded as pixels from 0 to 1, and then normalized with the metadata's mean and deviation. A model that
starts with `x / 255` wants bytes instead, so it gets a deviation of 1/255. The evidence is the arithmetic before the
first layer, the input's quantization, and the size of the first filters.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, ancestors, evaluate
from mslite_train.compiler.passes.patterns import ARITHMETIC_OPS, is_range_clamp
from mslite_train.formats.msfile.manifest import Metadata

# On an image of one color, these change nothing that tells the range.
_RANGE_PRESERVING_OPS = (
    ops.reshape, ops.transpose, ops.crop, ops.take, ops.pad, ops.concat, ops.broadcast, ops.cast, ops.dropout,
    ops.clamp, ops.relu, ops.max_pool, ops.average_pool, ops.resize, ops.straight_through, ops.fake_quantize,
)  # fmt: skip
# An input that is divided by more than this, or quantized for a wider range, does not hold values from 0 to 1.
_BYTE_RANGE_THRESHOLD = 32
_UINT16_RANGE_THRESHOLD = 2**15 - 1
# The norm of a first layer's filters is 0.02 to 1.5. With 1/255 or 1/127.5 folded in, it is below this.
_MAX_NORM_WITH_FOLDED_SCALE = 0.012
_MAX_NORM_WITH_FOLDED_BATCH_NORM = 0.2  # A batch norm that is folded in too can raise it up to here.
_DARKEST_MEAN = 8  # The lowest mean pixel that a data set of images from 0 to 255 plausibly has.
_NARROWEST_IMAGE = 16


@dataclass(frozen=True)
class _PixelScaling:
    """Says that a value is `gain * pixel + offset`, on average over its channels."""

    gain: float
    offset: float


def with_pixel_scaling(metadata: Metadata, graph: Graph, *, scaling_may_be_folded: bool = False) -> Metadata:
    """Return the metadata with the mean and deviation that turn pixels from 0 to 1 into what the model expects.

    Metadata that the source has already stays, since the model was trained with it. `scaling_may_be_folded` says that
    the source's converter folds a scaling into the convolution after it.
    """
    if metadata != Metadata() or len(graph.inputs) != 1 or not _may_be_image(graph.inputs[0]):
        return metadata
    (image,) = graph.inputs
    order = graph.values()
    scaling, first_layer = _trace_to_first_layer(image, order)
    if _is_time_series(image):  # Its numbers may have any range, so only the usual division of bytes tells of pixels.
        is_rescaled = any(math.isclose(scaling.gain, 1 / divisor, rel_tol=0.01) for divisor in (127.5, 255))
        return replace(metadata, std=(1 / 255,)) if is_rescaled else metadata
    low, high = _quantized_range(image, order) or (0, 1)
    if low < -high / _BYTE_RANGE_THRESHOLD or 2 < high <= _BYTE_RANGE_THRESHOLD:
        # This is no range of plain pixels, such as -1 to 1. So the pixels are the quantized values themselves.
        return replace(metadata, mean=(-low / (high - low),), std=(1 / (high - low),))
    takes_bytes = high > _BYTE_RANGE_THRESHOLD
    if not takes_bytes and scaling_may_be_folded and first_layer:
        takes_bytes = _has_folded_byte_scale(first_layer, scaling, order)
    max_pixel = 255 if takes_bytes else _max_pixel(scaling)
    return metadata if max_pixel == 1 else replace(metadata, std=(1 / max_pixel,))


def _may_be_image(x: Value) -> bool:
    has_color_axis = x.rank == 4 and (x.shape[1] in (1, 3) or x.shape[3] in (1, 3))
    return x.dtype.kind == "f" and (x.rank == 3 or has_color_axis)


def _is_time_series(x: Value) -> bool:
    """Whether `x` is long and narrow, as the steps of a few sensors or a sound's coefficients are."""
    is_channels_first = x.rank == 4 and x.shape[3] not in (1, 3)
    sides = x.shape[2:] if is_channels_first else x.shape[1:3]
    return min(sides) < _NARROWEST_IMAGE and max(sides) > 2 * min(sides)


def _quantized_range(image: Value, order: list[Value]) -> tuple[float, float] | None:
    """Return the range of an input that the source stores in 8 bits, or quantizes before anything else."""
    if "quantized" in image.attrs:
        dtype, scale, zero_point = image.attrs["quantized"]
        limits = np.iinfo(dtype)
        if limits.bits == 8 and scale > 0:
            return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale
        return None
    unscaled = {image}
    for y in order:
        if y.op in (ops.relu, ops.transpose, ops.reshape) and y.inputs[0] in unscaled:
            unscaled.add(y)
        elif is_range_clamp(y) and y.inputs[0] in unscaled and y.attrs["low"] < y.attrs["high"]:
            low, high = y.attrs["low"], y.attrs["high"]
            # A range of 16 bits is symmetric, and says nothing about where black lies.
            is_symmetric = high > _BYTE_RANGE_THRESHOLD and math.isclose(-low, high, rel_tol=1e-3)
            return (0, high) if is_symmetric else (low, high)
    return None


def _trace_to_first_layer(image: Value, order: list[Value]) -> tuple[_PixelScaling, Value | None]:
    """Find the first node that does more than move, scale and shift `image`. Return its input's scaling, and it."""
    latest = _PixelScaling(gain=1, offset=0)
    scalings = {image: latest}
    for y in order:
        if not (y.op and y.depends_on_inputs):
            continue
        scaling = _scaling_after(y, scalings)
        if not scaling:
            return next((scalings[x] for x in y.inputs if x in scalings), latest), y
        scalings[y] = latest = scaling
    return latest, None


def _scaling_after(y: Value, scalings: dict[Value, _PixelScaling]) -> _PixelScaling | None:
    """Return the scaling of `y` from those of its inputs, or None if `y` is no affine function of the pixels."""
    if any(x.depends_on_inputs and x not in scalings for x in y.inputs):
        return None
    if y.op in _RANGE_PRESERVING_OPS:
        return next(scalings[x] for x in y.inputs if x.depends_on_inputs)
    if y.op not in (*ARITHMETIC_OPS, ops.batch_norm):
        return None
    operands = [scalings.get(x) or _PixelScaling(gain=0, offset=_mean(x)) for x in y.inputs]
    if y.op is ops.batch_norm:
        x, _, _, mean, variance = operands
        deviation = math.sqrt(abs(variance.offset) + y.attrs["epsilon"]) or 1
        return _PixelScaling(x.gain / deviation, (x.offset - mean.offset) / deviation)
    a, b = operands
    if y.op is ops.add:
        return _PixelScaling(a.gain + b.gain, a.offset + b.offset)
    if y.op is ops.subtract:
        return _PixelScaling(a.gain - b.gain, a.offset - b.offset)
    if y.op is ops.multiply and any(map(_is_parameter_of_both_signs, y.inputs)):
        return None  # Its mean is near 0, however large its numbers are.
    if y.op is ops.multiply and not (a.gain and b.gain):
        return _PixelScaling(a.gain * b.offset + b.gain * a.offset, a.offset * b.offset)
    if y.op is ops.divide and b.offset and not b.gain:
        return _PixelScaling(a.gain / b.offset, a.offset / b.offset)
    return None


def _mean(constant: Value) -> float:
    """Return the mean of a value that depends on no input, or NaN if it has no fixed numbers."""
    if not constant.size or any(x.op and not x.op.compute for x in ancestors([constant])):
        return math.nan
    with np.errstate(all="ignore"):
        return float(evaluate([constant], {})[0].mean(dtype=np.float64))


def _is_parameter_of_both_signs(x: Value) -> bool:
    return x.data is not None and x.role is Role.PARAMETER and x.size > 0 and x.data.min() < 0 < x.data.max()


def _max_pixel(scaling: _PixelScaling) -> int:
    """Return 1, 255 or 65535, taking the scaling for `(pixel - center) / spread` with results of about size 1."""
    if not scaling.gain or not math.isfinite(scaling.gain + scaling.offset):
        return 1
    spread = 1 / abs(scaling.gain)
    center = -scaling.offset / scaling.gain
    if max(spread, center) >= _UINT16_RANGE_THRESHOLD:
        return 65535
    return 255 if spread > _BYTE_RANGE_THRESHOLD or center > 2 else 1


def _has_folded_byte_scale(layer: Value, scaling: _PixelScaling, order: list[Value]) -> bool:
    """Whether `layer` is a convolution whose filters are small because they take pixels from 0 to 255."""
    if layer.op is not ops.conv:
        return False
    weights = layer.inputs[1].data
    if weights is None or not weights.size:
        return False
    filters = weights.reshape(len(weights), -1)
    bias = next((y.inputs[1].data for y in order if y.op is ops.add and y.inputs[0] is layer), None)
    with np.errstate(all="ignore"):
        norm = abs(scaling.gain) * np.linalg.norm(filters) / math.sqrt(len(filters))
        if 0 < norm < _MAX_NORM_WITH_FOLDED_SCALE:
            return True
        if not 0 < norm < _MAX_NORM_WITH_FOLDED_BATCH_NORM or bias is None or bias.size != len(filters):
            return False
        # A batch norm subtracts each filter's mean response, which is the filter's sum times the mean of its input.
        # So a least-squares fit to the biases recovers that mean.
        sums = filters.sum(1)
        input_mean = -(bias.ravel() @ sums) / (sums @ sums)
        return bool(_DARKEST_MEAN < (input_mean - scaling.offset) / scaling.gain < 255)
