"""The range of pixel values that a model expects, read from what it does to its input."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, ancestors, evaluate
from mslite_train.formats.msfile.manifest import Metadata

# On an image of one color, these change nothing that tells the range.
_MOVES = (
    ops.reshape, ops.transpose, ops.crop, ops.take, ops.pad, ops.concat, ops.broadcast, ops.cast, ops.dropout,
    ops.clamp, ops.relu, ops.max_pool, ops.average_pool, ops.straight_through,
)  # fmt: skip
# An input that is divided by more than this, or quantized for a wider range, does not hold values from 0 to 1.
_WIDE = 32
_WIDER_THAN_BYTES = 2**15
# The norm of a first layer's filters is 0.02 to 1.5. With 1/255 or 1/127.5 folded in, it is below the first of these.
# A batch norm that is folded in too can raise it up to the second.
_FOLDED_FILTER_NORM, _NORMALIZED_FILTER_NORM = 0.012, 0.2
_DARKEST_MEAN = 8  # Of images from 0 to 255.
_NARROWEST_IMAGE = 16


@dataclass(frozen=True)
class _Affine:
    """A value that is `gain * pixel + offset`, on average over its channels."""

    gain: float
    offset: float


def with_pixel_scaling(metadata: Metadata, graph: Graph, *, folded: bool = False) -> Metadata:
    """Adds the mean and deviation that turn pixels from 0 to 1 into what the model expects.

    A source that has a legend was trained with that one. `folded` says that the source's converter folds a scaling
    into the convolution after it.
    """
    if metadata != Metadata() or len(graph.inputs) != 1 or not _may_be_an_image(x := graph.inputs[0]):
        return metadata
    order = graph.values()
    scaling, layer = _first_layer(x, order)
    if _is_a_series(x):  # Its numbers may have any range, so only the usual division of bytes tells of pixels.
        is_rescaled = any(math.isclose(scaling.gain, 1 / divisor, rel_tol=0.01) for divisor in (127.5, 255))
        return replace(metadata, std=(1 / 255,)) if is_rescaled else metadata
    low, high = _quantized_range(x, order) or (0, 1)
    if low < -high / _WIDE or 2 < high <= _WIDE:  # The pixels are the quantized values themselves.
        return replace(metadata, mean=(-low / (high - low),), std=(1 / (high - low),))
    takes_bytes = high > _WIDE or (folded and layer is not None and _has_folded_bytes(layer, scaling, order))
    largest = 255 if takes_bytes else _largest_pixel(scaling)
    return metadata if largest == 1 else replace(metadata, std=(1 / largest,))


def _may_be_an_image(x: Value) -> bool:
    return x.dtype.kind == "f" and (x.rank == 3 or (x.rank == 4 and bool({x.shape[1], x.shape[3]} & {1, 3})))


def _is_a_series(x: Value) -> bool:
    """Whether it is long and narrow, as the steps of a few sensors or a sound's coefficients are."""
    sides = x.shape[2:] if x.rank == 4 and x.shape[3] not in (1, 3) else x.shape[1:3]
    return min(sides) < _NARROWEST_IMAGE and max(sides) > 2 * min(sides)


def _quantized_range(x: Value, order: list[Value]) -> tuple[float, float] | None:
    """Of an input that the source stored in 8 bits, or quantized first thing."""
    if "quantized" in x.attrs:
        dtype, scale, zero = x.attrs["quantized"]
        limits = np.iinfo(dtype)
        return ((limits.min - zero) * scale, (limits.max - zero) * scale) if limits.bits == 8 and scale > 0 else None
    unchanged = {x}
    for y in order:
        if y.op in (ops.relu, ops.transpose, ops.reshape) and y.inputs[0] in unchanged:
            unchanged.add(y)
        elif y.attrs.get("of_range") and y.inputs[0] in unchanged and y.attrs["low"] < y.attrs["high"]:
            # A range of 16 bits is symmetric, and says nothing about where black lies.
            is_symmetric = y.attrs["high"] > _WIDE and math.isclose(-y.attrs["low"], y.attrs["high"], rel_tol=1e-3)
            return 0 if is_symmetric else y.attrs["low"], y.attrs["high"]
    return None


def _first_layer(x: Value, order: list[Value]) -> tuple[_Affine, Value | None]:
    """The first layer that does more than move, scale and shift the input, and what it gets."""
    found, last = {x: _Affine(1, 0)}, _Affine(1, 0)
    for y in order:
        if not (y.op and y.depends_on_inputs):
            continue
        if not (affine := _affine_of(y, found)):
            return next((found[source] for source in y.inputs if source in found), last), y
        found[y] = last = affine
    return last, None


def _largest_pixel(scaling: _Affine) -> int:
    if not scaling.gain or not math.isfinite(scaling.gain + scaling.offset):
        return 1
    spread, center = 1 / abs(scaling.gain), -scaling.offset / scaling.gain
    if max(spread, center) >= _WIDER_THAN_BYTES - 1:
        return 65535
    return 255 if spread > _WIDE or center > 2 else 1


def _has_folded_bytes(layer: Value, scaling: _Affine, order: list[Value]) -> bool:
    """Whether the layer is a convolution whose filters are small because they take pixels from 0 to 255."""
    if layer.op is not ops.conv or layer.inputs[1].data is None or not layer.inputs[1].size:
        return False
    filters = layer.inputs[1].data.reshape(layer.inputs[1].shape[0], -1)
    biases = (y.inputs[1].data for y in order if y.op is ops.add and y.inputs[0] is layer)
    bias = next(biases, None)
    with np.errstate(all="ignore"):
        norm = abs(scaling.gain) * np.linalg.norm(filters) / math.sqrt(len(filters))
        if 0 < norm < _FOLDED_FILTER_NORM:
            return True
        if not 0 < norm < _NORMALIZED_FILTER_NORM or bias is None or bias.size != len(filters):
            return False
        # A batch norm takes off each filter's mean response, which is the filter's sum times the mean of its input.
        sums = filters.sum(1)
        mean = -(bias.ravel() @ sums) / (sums @ sums)
        return bool(_DARKEST_MEAN < (mean - scaling.offset) / scaling.gain < 255)


def _affine_of(y: Value, found: dict[Value, _Affine]) -> _Affine | None:
    if any(x.depends_on_inputs and x not in found for x in y.inputs):
        return None
    if y.op in _MOVES:
        return next(found[x] for x in y.inputs if x.depends_on_inputs)
    if y.op not in (ops.add, ops.subtract, ops.multiply, ops.divide, ops.batch_norm):
        return None
    a, b, *others = (found.get(x) or _Affine(0, _mean(x)) for x in y.inputs)
    if y.op is ops.batch_norm:
        mean, variance = others[1].offset, others[2].offset
        deviation = math.sqrt(abs(variance) + y.attrs["epsilon"]) or 1
        return _Affine(a.gain / deviation, (a.offset - mean) / deviation)
    if y.op is ops.add:
        return _Affine(a.gain + b.gain, a.offset + b.offset)
    if y.op is ops.subtract:
        return _Affine(a.gain - b.gain, a.offset - b.offset)
    if y.op is ops.multiply and any(_has_both_signs(x) for x in y.inputs):
        return None  # Its mean is near 0, however large its numbers are.
    if y.op is ops.multiply and not (a.gain and b.gain):
        return _Affine(a.gain * b.offset + b.gain * a.offset, a.offset * b.offset)
    if y.op is ops.divide and b.offset and not b.gain:
        return _Affine(a.gain / b.offset, a.offset / b.offset)
    return None


def _mean(constant: Value) -> float:
    """NaN for a value that has no fixed numbers."""
    if not constant.size or any(x.op and not x.op.compute for x in ancestors([constant])):
        return math.nan
    with np.errstate(all="ignore"):
        return float(evaluate([constant], {})[0].mean(dtype=np.float64))


def _has_both_signs(x: Value) -> bool:
    return x.data is not None and x.role is Role.PARAMETER and x.size > 0 and x.data.min() < 0 < x.data.max()
