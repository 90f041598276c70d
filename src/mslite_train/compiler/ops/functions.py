"""Mathematical functions composed of primitive operators, which give them their gradients and their exports."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from mslite_train.compiler.ir import FLOAT, Op, Value, literal, require
from mslite_train.compiler.ops.movement import pad_or_crop, squeeze, view
from mslite_train.compiler.ops.pointwise import (
    absolute,
    arctan,
    broadcast_shape,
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
from mslite_train.compiler.ops.reductions import (
    normalize_axis,
    reduce_max,
    reduce_mean,
    reduce_min,
    reduce_sum,
    shape_along,
)
from mslite_train.compiler.ops.sizes import arange

_MAX_UNROLLED_EXPONENT = 64  # Integer powers up to this one become multiplications.


def logical_not(x: Value) -> Value:
    return equal(x, literal(False))


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def ceil(x: Value) -> Value:
    return -floor(-x)


def sign(x: Value) -> Value:
    """Zero and NaN stay as they are. The gradient is zero everywhere."""
    return where(x > 0, literal(1, x.dtype), where(x < 0, literal(np.array(-1).astype(x.dtype)), straight_through(x)))


def modulo(a: Value, b: Value) -> Value:
    """Return the remainder with the sign of the divisor, like Python's `%`."""
    rest = remainder(a, b)
    if a.dtype.kind == "u":
        return rest
    has_wrong_sign = minimum(not_equal(rest, 0), not_equal(rest < 0, b < 0))
    return rest + where(has_wrong_sign, b, 0)


def clip(x: Value, low: float = -math.inf, high: float = math.inf) -> Value:
    """Clip with the cheapest operator that does it. As in NumPy, the result is `high` if `low` is above it."""
    if x.dtype.kind != "f" or not low < high:
        if low != -math.inf:
            x = maximum(x, literal(low, x.dtype))
        if high != math.inf:
            x = minimum(x, literal(high, x.dtype))
        return x
    if (low, high) == (-math.inf, math.inf):
        return x
    if (low, high) == (0, math.inf):
        return relu(x)
    if (low, high) == (0, 6):
        return relu6(x)
    return clamp(x, low=low, high=high)


def exponentiate(x: Value, exponent: Value) -> Value:
    """Return `x ** exponent`. A small integer exponent becomes multiplications, which work for a negative base too."""
    n = exponent.fill_value
    is_float = x.dtype.kind == "f"
    if n is None or broadcast_shape(x.shape, exponent.shape) != x.shape:
        return _general_power(x, exponent)
    if abs(n) == 0.5 and is_float:
        return sqrt(x) if n > 0 else 1 / sqrt(x)
    if not n.is_integer() or not 0 < abs(n) <= _MAX_UNROLLED_EXPONENT or (n < 0 and not is_float):
        return _general_power(x, exponent)
    # Square and multiply, over the exponent's binary digits after the leading one.
    result = x
    for bit in f"{int(abs(n)):b}"[1:]:
        result = square(result) if is_float else result * result
        if bit == "1":
            result = result * x
    return result if n > 0 else 1 / result


def constant_power(x: Value, exponent: float) -> Value:
    return exponentiate(x, literal(exponent, x.dtype))


def _general_power(x: Value, exponent: Value) -> Value:
    if x.dtype.kind == "f":
        return power(x, cast(exponent, dtype=x.dtype))
    # The `power` operator takes only floats, so integers are folded or multiplied.
    exponents = exponent.literal_data
    if x.literal_data is not None and exponents is not None:
        if not exponents.min(initial=0) >= 0:  # NumPy refuses negative integer exponents.
            exponents = exponents.astype(float)
        return literal(np.power(x.literal_data, exponents), x.dtype)
    can_unroll = (
        exponents is not None
        and (exponents == exponents.round()).all()
        and 0 <= exponents.min() <= exponents.max() <= _MAX_UNROLLED_EXPONENT
    )
    require(can_unroll, f"a power of integers needs constant whole exponents from 0 to {_MAX_UNROLLED_EXPONENT}")
    assert exponents is not None
    result = where(literal(exponents > 0), x, 1)
    for count in range(1, int(exponents.max())):
        result = result * where(literal(exponents > count), x, 1)
    return result


def expm1(x: Value) -> Value:
    """Near zero, where `exp(x) - 1` loses its digits, this is a Taylor series."""
    small = clip(x, -0.2, 0.2)  # So that the unused branch cannot overflow.
    series = small * (1 + small * (1 / 2 + small * (1 / 6 + small * (1 / 24 + small * (1 / 120)))))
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
    """Past 1e4 the function grows as `log(|x|)`. That part is added separately, so that no square overflows."""
    signs = where(x < 0, -1.0, literal(1, x.dtype))
    small = minimum(x * signs, 1e4)
    large = maximum(x * signs, 1e4)
    return signs * (log1p(small + square(small) / (sqrt(square(small) + 1) + 1)) + log(large / 1e4))


def arccosh(x: Value) -> Value:
    return log(x) + log1p(sqrt((x - 1) / x * ((x + 1) / x)))


def arctanh(x: Value) -> Value:
    return (log1p(x) - log1p(-x)) * 0.5


def swish(x: Value) -> Value:
    return x * sigmoid(x)


def tanh_gelu(x: Value) -> Value:
    """Return GELU's tanh approximation, written with `(1 + tanh(z)) / 2 = sigmoid(2 * z)`."""
    slope = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * (square(x) * (0.044715 * slope) + slope))


def prelu(x: Value, slope: Value) -> Value:
    return where(x > 0, x, x * slope)


def reduce(op: Op, x: Value, axes: Iterable[int], *, keep: bool = True) -> Value:
    """Apply a reduction such as `reduce_sum`. Axes may be negative, and `keep` is NumPy's `keepdims`."""
    sorted_axes = tuple(sorted(normalize_axis(axis, x.rank) for axis in axes))
    if op is reduce_mean and x.dtype.kind != "f":
        y = reduce_sum(x, axes=sorted_axes) / math.prod(x.shape[axis] for axis in sorted_axes)
    else:
        y = op(x, axes=sorted_axes)
    return y if keep else squeeze(y, *sorted_axes)


def mean(x: Value) -> Value:
    """Return the mean of all elements, as a scalar."""
    return reduce(reduce_mean, x, range(x.rank), keep=False)


def safe_sqrt(x: Value) -> Value:
    """Zero gets the gradient zero, as it does in PyTorch's norms, and not NaN."""
    is_zero = equal(x, 0)
    return where(is_zero, 0, sqrt(where(is_zero, 1, x)))


def l2_norm(x: Value, axes: Iterable[int]) -> Value:
    return safe_sqrt(reduce(reduce_sum, square(x), axes))


def log_sum_exp(x: Value, axes: Iterable[int]) -> Value:
    """The maximum, if it is finite, is subtracted before `exp` so that nothing overflows."""
    axes = list(axes)
    shift = straight_through(reduce(reduce_max, x, axes))
    shift = where(absolute(shift) < math.inf, shift, 0)
    return log(reduce(reduce_sum, exp(x - shift), axes)) + shift


def arg_extreme(x: Value, axis: int, *, largest: bool, last: bool = False) -> Value:
    """Return argmax or argmin, with the axis kept. NaN counts as the extreme. The first of a tie wins, or the last."""
    axis = normalize_axis(axis, x.rank)
    reduction = reduce_max if largest else reduce_min
    is_extreme = equal(x, reduction(x, axes=(axis,)))
    if x.dtype.kind == "f":
        is_extreme = maximum(is_extreme, is_nan(x))
    indices = view(arange(x.shape[axis]), *shape_along(axis, x.rank))
    if last:
        return reduce_max(where(is_extreme, indices, 0), axes=(axis,))
    return reduce_min(where(is_extreme, indices, x.shape[axis] - 1), axes=(axis,))


def cumprod(x: Value, axis: int, *, reverse: bool) -> Value:
    """A parallel scan: each round multiplies by a shifted copy, which doubles the number of factors in an entry."""
    shift = 1
    while shift < x.shape[axis]:
        widths = (-shift, shift) if reverse else (shift, -shift)
        x = x * pad_or_crop(x, {axis: widths}, fill=1)
        shift *= 2
    return x


def as_float(x: Value) -> Value:
    return x if x.dtype.kind == "f" else cast(x, dtype=FLOAT)
