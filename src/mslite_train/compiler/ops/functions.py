"""Functions of numbers that are compositions, and so have every gradient and backend already."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from mslite_train.compiler.ir import FLOAT, INT, Op, Value, literal, require
from mslite_train.compiler.ops.movement import padded, squeeze
from mslite_train.compiler.ops.pointwise import (
    absolute,
    arctan,
    cast,
    clamp,
    cos,
    equal,
    exp,
    floor,
    log,
    log1p,
    maximum,
    minimum,
    not_equal,
    power,
    relu,
    relu6,
    remainder,
    sigmoid,
    sin,
    sqrt,
    square,
    straight_through,
    where,
)
from mslite_train.compiler.ops.reductions import axis_of, reduce_max, reduce_mean, reduce_min, reduce_sum


def logical_not(x: Value) -> Value:
    return equal(x, literal(False))


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def ceil(x: Value) -> Value:
    return -floor(-x)


def sign(x: Value) -> Value:
    return where(x > 0, literal(1, x.dtype), where(x < 0, literal(np.array(-1).astype(x.dtype)), straight_through(x)))


def modulo(a: Value, b: Value) -> Value:
    """It has the sign of the divisor."""
    rest = remainder(a, b)
    return rest if a.dtype.kind == "u" else rest + where(minimum(not_equal(rest, 0), not_equal(rest < 0, b < 0)), b, 0)


def clip(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    """With `low` above `high`, all is `high`."""
    if x.dtype.kind != "f" or not low < high:
        x = x if low == -math.inf else maximum(x, literal(low, x.dtype))
        return x if high == math.inf else minimum(x, literal(high, x.dtype))
    if low == 0 and high in (6, math.inf):
        return relu6(x) if high == 6 else relu(x)
    return x if (low, high) == (-math.inf, math.inf) else clamp(x, low=low, high=high)


def exponentiate(x: Value, exponent: Value) -> Value:
    """Whole exponents become products, which are exact and take any sign."""
    if (n := exponent.fill_value) is None or np.broadcast_shapes(x.shape, exponent.shape) != x.shape:
        return _general_power(x, exponent)
    if abs(n) == 0.5 and x.dtype.kind == "f":
        return sqrt(x) if n > 0 else 1 / sqrt(x)
    if not n.is_integer() or not 0 < abs(n) <= 64 or (n < 0 and x.dtype.kind != "f"):
        return _general_power(x, exponent)
    result = x
    for bit in f"{int(abs(n)):b}"[1:]:
        result = square(result) if x.dtype.kind == "f" else result * result
        result = result * x if bit == "1" else result
    return result if n > 0 else 1 / result


def constant_power(x: Value, exponent: float) -> Value:
    return exponentiate(x, literal(exponent, x.dtype))


def _general_power(x: Value, exponent: Value) -> Value:
    if x.dtype.kind == "f":
        return power(x, cast(exponent, dtype=x.dtype))
    known = exponent.literal_data
    if x.literal_data is not None and known is not None:
        return literal(np.power(x.literal_data, known if known.min(initial=0) >= 0 else known.astype(float)), x.dtype)
    whole = known is not None and (known == known.round()).all() and 0 <= known.min() <= known.max() <= 64
    require(whole, "a power of integers needs constant whole exponents from 0 to 64")
    assert known is not None
    result = where(literal(known > 0), x, 1)
    for count in range(1, int(known.max())):
        result = result * where(literal(known > count), x, 1)
    return result


def expm1(x: Value) -> Value:
    near = clip(x, -0.2, 0.2)
    series = near * (1 + near * (1 / 2 + near * (1 / 6 + near * (1 / 24 + near * (1 / 120)))))
    return where(absolute(x) < 0.1, series, exp(x) - 1)


def tan(x: Value) -> Value:
    return sin(x) / cos(x)


def arcsin(x: Value) -> Value:
    return arctan(x / sqrt((1 - x) * (x + 1)))


def arccos(x: Value) -> Value:
    return arctan(sqrt((1 - x) / (x + 1))) * 2


def sinh(x: Value) -> Value:
    return (expm1(x) - expm1(-x)) * 0.5


def cosh(x: Value) -> Value:
    return (exp(x) + exp(-x)) * 0.5


def arcsinh(x: Value) -> Value:
    """From 1e4 on it is a logarithm, and the square would overflow later."""
    side = where(x < 0, -1.0, literal(1, x.dtype))
    near, far = minimum(x * side, 1e4), maximum(x * side, 1e4)
    return side * (log1p(near + square(near) / (sqrt(square(near) + 1) + 1)) + log(far / 1e4))


def arccosh(x: Value) -> Value:
    return log(x) + log1p(sqrt((x - 1) / x * ((x + 1) / x)))


def arctanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) * 0.5


def swish(x: Value) -> Value:
    return x * sigmoid(x)


def tanh_gelu(x: Value) -> Value:
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (square(x) * (0.044715 * slope) + slope))


def prelu(x: Value, slope: Value) -> Value:
    return where(x > 0, x, x * slope)


def reduce(op: Op, x: Value, axes: Iterable[int], *, keep: bool = True) -> Value:
    listed = tuple(sorted(axis_of(axis, x.rank) for axis in axes))
    if op is reduce_mean and x.dtype.kind != "f":
        y = reduce_sum(x, axes=listed) / math.prod(x.shape[axis] for axis in listed)
    else:
        y = op(x, axes=listed)
    return y if keep else squeeze(y, *listed)


def mean(x: Value) -> Value:
    return reduce(reduce_mean, x, range(x.rank), keep=False)


def l2_norm(x: Value, axes: Iterable[int]) -> Value:
    """A vector of zeros gets the gradient zero, as in PyTorch, and not NaN."""
    squares = reduce(reduce_sum, square(x), axes)
    empty = equal(squares, 0)
    return where(empty, 0, sqrt(where(empty, 1, squares)))


def log_sum_exp(x: Value, axes: Iterable[int]) -> Value:
    listed = list(axes)
    top = straight_through(reduce(reduce_max, x, listed))
    top = where(absolute(top) < math.inf, top, 0)
    return log(reduce(reduce_sum, exp(x - top), listed)) + top


def normalized(x: Value, axes: Iterable[int], epsilon: float, *, centre: bool = True) -> Value:
    """Layer norm without its scale and shift. Without `centre`, RMS norm."""
    listed = list(axes)
    x = x - reduce(reduce_mean, x, listed) if centre else x
    return x / sqrt(reduce(reduce_mean, square(x), listed) + epsilon)


def arg_extreme(x: Value, axis: int, *, largest: bool, last: bool = False) -> Value:
    """Argmax or argmin, with the axis kept. NaN counts as the extreme."""
    axis = axis_of(axis, x.rank)
    hits = equal(x, (reduce_max if largest else reduce_min)(x, axes=(axis,)))
    hits = maximum(hits, is_nan(x)) if x.dtype.kind == "f" else hits
    places = literal(np.arange(x.shape[axis], dtype=INT).reshape(-1, *[1] * (x.rank - axis - 1)))
    if last:
        return reduce_max(where(hits, places, 0), axes=(axis,))
    return reduce_min(where(hits, places, x.shape[axis] - 1), axes=(axis,))


def cumprod(x: Value, axis: int, *, reverse: bool) -> Value:
    """Each round doubles the stretch that an entry is the product of."""
    for shift in (2**n for n in range((x.shape[axis] - 1).bit_length())):
        x = x * padded(x, {axis: (-shift, shift) if reverse else (shift, -shift)}, 1)
    return x


def as_float(x: Value) -> Value:
    return x if x.dtype.kind == "f" else cast(x, dtype=FLOAT)
