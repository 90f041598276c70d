"""The range of pixel values that a model expects, read from what it does to its input."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from mslite_train import ops
from mslite_train.ir import Graph, Role, Value, ancestors, evaluate
from mslite_train.msfile.manifest import Legend

# On an image of one color, these change nothing that tells the range.
_MOVES = (
    ops.reshape, ops.transpose, ops.crop, ops.take, ops.pad, ops.concat, ops.broadcast, ops.cast, ops.dropout,
    ops.clamp, ops.relu, ops.max_pool, ops.average_pool, ops.stand_in,
)  # fmt: skip
# An input that is divided by more than this, or quantized for a wider range, does not hold values from 0 to 1.
_WIDE = 32
_WIDER_THAN_BYTES = 2**15
# The norm of a first layer's filters is 0.1 to 3. With 1/255 or 1/127.5 folded in, it is below this.
_FOLDED_FILTER_NORM = 0.025


@dataclass(frozen=True)
class _Affine:
    """A value that is `gain * pixel + offset`, on average over its channels."""

    gain: float
    offset: float


def with_pixel_scaling(legend: Legend, graph: Graph, *, folded: bool = False) -> Legend:
    """Adds the mean and deviation that turn pixels from 0 to 1 into what the model expects.

    A source that has a legend was trained with that one. `folded` says that the source's converter folds a scaling
    into the convolution after it.
    """
    if legend != Legend() or len(graph.inputs) != 1 or not _may_be_an_image(x := graph.inputs[0]):
        return legend
    order = graph.values()
    low, high = _quantized_range(x, order) or (0, 1)
    if low < -high / _WIDE or 2 < high <= _WIDE:  # The pixels are the quantized values themselves.
        return replace(legend, mean=(-low / (high - low),), std=(1 / (high - low),))
    largest = 255 if high > _WIDE else _largest_pixel(x, order, folded)
    return legend if largest == 1 else replace(legend, std=(1 / largest,))


def _may_be_an_image(x: Value) -> bool:
    return x.dtype.kind == "f" and (x.rank == 3 or (x.rank == 4 and bool({x.shape[1], x.shape[3]} & {1, 3})))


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


def _largest_pixel(x: Value, order: list[Value], folded: bool) -> int:
    """Follows the input up to the first layer that does more than move, scale and shift it."""
    found, last = {x: _Affine(1, 0)}, _Affine(1, 0)
    for y in order:
        if not (y.op and y.varies):
            continue
        if affine := _affine_of(y, found):
            found[y] = last = affine
            continue
        last = next((found[source] for source in y.inputs if source in found), last)
        if folded and y.op is ops.conv and 0 < abs(last.gain) * _filter_norm(y.inputs[1]) < _FOLDED_FILTER_NORM:
            return 255
        break
    if not last.gain or not math.isfinite(last.gain + last.offset):
        return 1
    spread, center = 1 / abs(last.gain), -last.offset / last.gain
    if max(spread, center) >= _WIDER_THAN_BYTES - 1:
        return 65535
    return 255 if spread > _WIDE or center > 2 else 1


def _affine_of(y: Value, found: dict[Value, _Affine]) -> _Affine | None:
    if any(x.varies and x not in found for x in y.inputs):
        return None
    if y.op in _MOVES:
        return next(found[x] for x in y.inputs if x.varies)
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


def _filter_norm(filters: Value) -> float:
    if filters.data is None or not filters.size:
        return math.nan
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(filters.data)) / math.sqrt(filters.shape[0])
