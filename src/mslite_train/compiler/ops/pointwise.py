"""Operators that treat each element alone. Their inputs broadcast as in NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler.ir import BOOL, UNBOUNDED, Array, Bounds, DType, Op, Shape, Value
from mslite_train.errors import ModelError


@functools.lru_cache(1024)
def broadcast_shape(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ModelError(f"it cannot broadcast the shapes {', '.join(map(str, shapes))}") from None


def common_dtype(*inputs: Value) -> DType:
    """Real numbers of several widths may meet, since a run has them all as float32."""
    dtypes = {x.dtype for x in inputs}
    if len(dtypes) > 1 and {dtype.kind for dtype in dtypes} != {"f"}:
        raise ModelError(f"it mixes {' and '.join(sorted(map(str, dtypes)))}")
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def aligned_axis(y: Value, position: int, axis: int) -> int:
    return axis + y.rank - y.inputs[position].rank


def union(y: Value, *inputs: Bounds) -> Bounds:
    return Bounds(min(x.low for x in inputs), max(x.high for x in inputs))


def elementwise(
    name: str,
    compute: Callable[..., Any],
    gradient: Callable[..., Sequence[Value | None]] | None = None,
    bounds: Callable[..., Bounds] | None = None,
    *,
    kinds: str = "f",
    result: DType | None = None,
    simplify: Callable[..., Value | None] | None = None,
) -> Op:
    """`kinds` are the NumPy kinds of the inputs that it takes."""

    def infer(*inputs: Value, **_: object) -> tuple[Shape, DType]:
        dtype = common_dtype(*inputs)
        if dtype.kind not in kinds:
            raise ModelError(f"{name} does not take {dtype}")
        return broadcast_shape(*(x.shape for x in inputs)), dtype if result is None else result

    return Op(name, infer, compute, gradient, aligned_axis, bounds, simplify, elementwise=True)


def _corners(y: Value, *inputs: Bounds) -> Bounds:
    """For a function that is monotonic in each input."""
    assert y.op
    assert y.op.compute
    grid = np.meshgrid(*([x.low, x.high] for x in inputs)) if len(inputs) > 1 else [np.array(inputs[0][:2], float)]
    return Bounds.around(np.ravel(y.op.compute(*grid, **y.attrs)))


def _from(edge: float) -> Callable[[Value, Bounds], Bounds]:
    """For a rising function that is NaN below `edge`."""
    return lambda y, x: _corners(y, Bounds(max(x.low, edge), max(x.high, edge)))._replace(nan=x.low < edge)


def _even(y: Value, x: Bounds) -> Bounds:
    return _corners(y, Bounds(max(x.low, -x.high, 0), x.size))


def _product_bounds(y: Value, a: Bounds, b: Bounds) -> Bounds:
    if y.inputs[0] is y.inputs[1]:
        return Bounds(0, a.size * a.size)
    return Bounds.around(m * n if m and n else 0 for m in a[:2] for n in b[:2])


def _quotient_bounds(y: Value, a: Bounds, b: Bounds) -> Bounds:
    if y.dtype.kind != "f":
        return Bounds(0 if min(a.low, b.low) >= 0 else -a.size, a.size)
    if b.low <= 0 <= b.high:
        return Bounds(nan=a.low <= 0 <= a.high)
    return _product_bounds(y, a, Bounds(1 / b.high, 1 / b.low))


def _neutral(number: int, *positions: int) -> Callable[[Value, Value], Value | None]:
    """Leaves out an operand that changes nothing."""

    def simplify(*pair: Value) -> Value | None:
        for other, own in ((pair[1 - at], pair[at]) for at in positions):
            if own.fill_value == number and broadcast_shape(own.shape, other.shape) == other.shape:
                return other
        return None

    return simplify


def _divide(a: Array, b: Array) -> Array:
    """Integers round toward zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _lead(dy: Value, own: Value, other: Value) -> Value:
    """A tie gives each input half."""
    return where(own > other, dy, where(own < other, 0, dy * 0.5))


def _power_gradient(dy: Value, y: Value, x: Value, exponent: Value) -> tuple[Value, Value]:
    by_base = where(equal(exponent, 0), 0, exponent * power(x, exponent - 1))
    return dy * by_base, dy * y * log(where(equal(x, 0), 1, x))


_NUMBERS, _ALL = "fiu", "fiub"
_erf = np.vectorize(math.erf, otypes=[float])

add = elementwise(
    "add",
    np.add,
    lambda dy, y, a, b: (dy, dy),
    lambda y, a, b: Bounds.around((a.low + b.low, a.high + b.high)),
    kinds=_NUMBERS,
    simplify=_neutral(0, 1, 0),
)
subtract = elementwise(
    "subtract",
    np.subtract,
    lambda dy, y, a, b: (dy, -dy),
    lambda y, a, b: Bounds.around((a.low - b.high, a.high - b.low)),
    kinds=_NUMBERS,
    simplify=_neutral(0, 1),
)
multiply = elementwise(
    "multiply",
    np.multiply,
    lambda dy, y, a, b: (dy * b, dy * a),
    _product_bounds,
    kinds=_NUMBERS,
    simplify=_neutral(1, 1, 0),
)
divide = elementwise(
    "divide",
    _divide,
    lambda dy, y, a, b: (dy / b, -(dy / b * y)),
    _quotient_bounds,
    kinds=_NUMBERS,
    simplify=_neutral(1, 1),
)
# It has the sign of the dividend.
remainder = elementwise(
    "remainder",
    np.fmod,
    lambda dy, y, a, b: (dy, dy * rint((y - a) / b)),
    lambda y, a, b: Bounds(max(min(a.low, 0), -b.size), min(max(a.high, 0), b.size), b.low <= 0 <= b.high),
    kinds=_NUMBERS,
)
power = elementwise("power", np.power, _power_gradient, lambda y, x, e: Bounds(0) if x.low >= 0 else Bounds(nan=True))
maximum = elementwise(
    "maximum", np.maximum, lambda dy, y, a, b: (_lead(dy, a, b), _lead(dy, b, a)), _corners, kinds=_ALL
)
minimum = elementwise(
    "minimum", np.minimum, lambda dy, y, a, b: (_lead(dy, b, a), _lead(dy, a, b)), _corners, kinds=_ALL
)
negative = elementwise("negative", np.negative, lambda dy, y, x: [-dy], _corners, kinds=_NUMBERS)
absolute = elementwise(
    "absolute", np.abs, lambda dy, y, x: [relu_gradient(dy, x) - relu_gradient(dy, -x)], _even, kinds=_NUMBERS
)
square = elementwise("square", np.square, lambda dy, y, x: [dy * 2 * x], _even)
sqrt = elementwise("sqrt", np.sqrt, lambda dy, y, x: [dy * 0.5 / y], _from(0))
exp = elementwise("exp", np.exp, lambda dy, y, x: [dy * y], _corners)
log = elementwise("log", np.log, lambda dy, y, x: [dy / x], _from(0))
log1p = elementwise("log1p", np.log1p, lambda dy, y, x: [dy / (x + 1)], _from(-1))
sin = elementwise("sin", np.sin, lambda dy, y, x: [dy * cos(x)], lambda y, x: Bounds(-1, 1))
cos: Op = elementwise("cos", np.cos, lambda dy, y, x: [-(dy * sin(x))], lambda y, x: Bounds(-1, 1))
arctan = elementwise("arctan", np.arctan, lambda dy, y, x: [dy / (square(x) + 1)], _corners)
erf = elementwise("erf", _erf, lambda dy, y, x: [dy * (2 / math.sqrt(math.pi)) * exp(-square(x))], _corners)
floor = elementwise("floor", np.floor, lambda dy, y, x: [None], _corners)
rint: Op = elementwise("rint", np.rint, lambda dy, y, x: [None], _corners)

equal = elementwise("equal", np.equal, kinds=_ALL, result=BOOL)
not_equal = elementwise("not_equal", np.not_equal, kinds=_ALL, result=BOOL)
less = elementwise("less", np.less, kinds=_ALL, result=BOOL)
less_equal = elementwise("less_equal", np.less_equal, kinds=_ALL, result=BOOL)


def _infer_where(condition: Value, a: Value, b: Value) -> tuple[Shape, DType]:
    if condition.dtype != BOOL:
        raise ModelError(f"its condition is {condition.dtype}, not bool")
    return broadcast_shape(condition.shape, a.shape, b.shape), common_dtype(a, b)


def _simplify_where(condition: Value, a: Value, b: Value) -> Value | None:
    chosen = {1.0: a, 0.0: b, None: None}[condition.fill_value]
    return chosen if chosen and chosen.shape == _infer_where(condition, a, b)[0] else None


where: Op = Op(
    "where",
    _infer_where,
    np.where,
    lambda dy, y, condition, a, b: (None, where(condition, dy, 0), where(condition, 0, dy)),
    aligned_axis,
    lambda y, condition, a, b: union(y, a, b),
    _simplify_where,
    elementwise=True,
)
cast = Op(
    "cast",
    lambda x, dtype: (x.shape, dtype),
    lambda x, dtype: x if x.dtype.kind == dtype.kind == "f" else x.astype(dtype),
    lambda dy, y, x, dtype: [dy],
    aligned_axis,
    lambda y, x: x if y.dtype.kind == "f" else Bounds(np.trunc(x.low), np.trunc(x.high)),
    lambda x, dtype: x if x.dtype == dtype else not_equal(x, 0) if dtype == BOOL else None,
    elementwise=True,
)
# It has the numbers of its first input, and hands its gradient to the second. Without a second, the gradient ends here.
straight_through = Op(
    "stand_in",
    lambda x, *source: (x.shape, x.dtype),
    lambda x, *source: x,
    lambda dy, y, x, *source: (None, *(dy for _ in source)),
    aligned_axis,
    lambda y, x, *source: x,
)
# The same numbers, on another grid or on none.
convert = elementwise("convert", lambda x, **_: x)


def _activation(
    name: str,
    compute: Callable[..., Any],
    slope: Callable[..., Any],
    *,
    of_output: bool = False,
    low: float | None = None,
) -> tuple[Op, Op]:
    """A function and its gradient, which runtimes have a kernel for. `low` is the least value of one that dips."""
    backward = elementwise(
        f"{name}_gradient", lambda dy, x, **attrs: np.where((k := slope(x, **attrs)) == 0, 0, dy * k)
    )
    forward = elementwise(
        name,
        compute,
        lambda dy, y, x, **attrs: [backward(dy, y if of_output else x, **attrs)],
        _corners if low is None else lambda y, x: Bounds(low, max(x.high, 0)),
    )
    return forward, backward


def _normal_cdf(x: Array) -> Array:
    return np.asarray(0.5 * (1 + _erf(x / math.sqrt(2))))


relu_gradient: Op
relu, relu_gradient = _activation("relu", lambda x: np.maximum(x, 0), lambda y: y > 0, of_output=True)
relu6, relu6_gradient = _activation("relu6", lambda x: np.clip(x, 0, 6), lambda x: (x > 0) & (x <= 6))
sigmoid, sigmoid_gradient = _activation(
    "sigmoid", lambda x: np.exp(-np.logaddexp(0, -x)), lambda y: y * (1 - y), of_output=True
)
tanh, tanh_gradient = _activation("tanh", np.tanh, lambda y: 1 - y * y, of_output=True)
hard_sigmoid, hard_sigmoid_gradient = _activation(
    "hard_sigmoid", lambda x: np.clip(x / 6 + 0.5, 0, 1), lambda x: (abs(x) <= 3) / 6
)
hard_swish, hard_swish_gradient = _activation(
    "hard_swish",
    lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    lambda x: np.where(abs(x) <= 3, x / 3 + 0.5, x > 0),
    low=-0.375,
)
gelu, gelu_gradient = _activation(
    "gelu",
    lambda x: x * _normal_cdf(x),
    lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    low=-0.17,
)
leaky_relu, leaky_relu_gradient = _activation(
    "leaky_relu",
    lambda x, alpha: np.where(x > 0, x, x * alpha),
    lambda x, alpha: np.where(x > 0, 1, alpha),
    low=UNBOUNDED.low,
)
elu = elementwise(
    "elu",
    lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    lambda dy, y, x, alpha: [where(x > 0, dy, dy * (y + alpha))],
    lambda y, x: Bounds(-abs(y.attrs["alpha"]), max(x.high, abs(y.attrs["alpha"]))),
)
softplus = elementwise("softplus", lambda x: np.logaddexp(0, x), lambda dy, y, x: [dy * sigmoid(x)], _corners)
# Between two numbers, of which `low` is the smaller.
# With `of_range`, it stands for the ends of the grid that a quantized source had there.
clamp = elementwise(
    "clamp",
    lambda x, low, high, **_: np.clip(x, low, high),
    lambda dy, y, x, low, high, **_: [where(minimum(x > low, x < high), dy, 0)],
    _corners,
)
