"""Element-wise operators, whose inputs broadcast as in NumPy.

`ir.Op` describes the rules that each entry gives. Here `y` is the result, and `dy` its gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler.ir import BOOL, UNBOUNDED, Array, Bounds, DType, Op, Shape, Value
from mslite_train.compiler.ir.sizes import Size, are_equal, larger, smaller
from mslite_train.errors import ModelError


def broadcast_shape(*shapes: Shape) -> Shape:
    """Return the shape of a result. A dynamic size never broadcasts: the size that it meets has to be equal to it."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result and shape:
            rank = max(len(result), len(shape))
            pairs = zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape, strict=True)
            sizes = [_broadcast_size(a, b) for a, b in pairs]
            if None in sizes:
                raise ModelError(f"it cannot broadcast the shapes {', '.join(map(str, shapes))}")
            result = tuple(size for size in sizes if size is not None)
    return result


def _broadcast_size(a: int, b: int) -> int | None:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not are_equal([a], [b]):
        return None
    return a if not isinstance(a, Size) or (isinstance(b, Size) and a.length <= b.length) else b


def common_dtype(*inputs: Value) -> DType:
    """Return the inputs' dtype. Only floats may differ in width, since all of them are float32 at run time."""
    dtypes = {x.dtype for x in inputs}
    if len(dtypes) > 1 and {dtype.kind for dtype in dtypes} != {"f"}:
        raise ModelError(f"it mixes {' and '.join(sorted(map(str, dtypes)))}")
    return max(dtypes, key=lambda dtype: dtype.itemsize)


def aligned_axis(y: Value, position: int, axis: int) -> int:
    """The `axis` rule of a broadcasting operator, which aligns its inputs at their last axis."""
    return axis + y.rank - y.inputs[position].rank


def union(y: Value, *inputs: Bounds) -> Bounds:
    """The `bounds` rule of an operator whose every element is an element of one of its inputs."""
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
    on_sizes: Callable[..., Any] | None = None,
) -> Op:
    """Define an element-wise operator. `kinds` are the dtype kinds that it takes, and `result` overrides its dtype."""

    def infer(*inputs: Value, **_: object) -> tuple[Shape, DType]:
        dtype = common_dtype(*inputs)
        if dtype.kind not in kinds:
            raise ModelError(f"{name} does not take {dtype}")
        return broadcast_shape(*(x.shape for x in inputs)), dtype if result is None else result

    return Op(
        name,
        infer,
        compute,
        gradient,
        axis=aligned_axis,
        bounds=bounds,
        simplify=simplify,
        elementwise=True,
        on_sizes=on_sizes,
    )


def _monotonic_bounds(y: Value, *inputs: Bounds) -> Bounds:
    """A function that is monotonic in each input has its extremes at the corners of the inputs' intervals."""
    assert y.op
    assert y.op.compute
    if len(inputs) == 1:
        corners: Sequence[Array] = [np.array([inputs[0].low, inputs[0].high], float)]
    else:
        corners = np.meshgrid(*([x.low, x.high] for x in inputs))
    return Bounds.enclosing(np.ravel(y.op.compute(*corners, **y.attrs)))


def _bounds_if_defined_from(least: float) -> Callable[[Value, Bounds], Bounds]:
    """Return the `bounds` rule of an increasing function that is NaN below `least`."""

    def bounds(y: Value, x: Bounds) -> Bounds:
        domain = Bounds(max(x.low, least), max(x.high, least))
        return _monotonic_bounds(y, domain)._replace(nan=x.low < least)

    return bounds


def _even_function_bounds(y: Value, x: Bounds) -> Bounds:
    """The `bounds` rule of a function that grows with the absolute value of its input."""
    return _monotonic_bounds(y, Bounds(max(x.low, -x.high, 0), x.magnitude))


def _multiply_bounds(y: Value, a: Bounds, b: Bounds) -> Bounds:
    if y.inputs[0] is y.inputs[1]:
        return Bounds(0, a.magnitude * a.magnitude)
    # Zero times an infinite bound counts as zero, not as NaN.
    return Bounds.enclosing(m * n if m and n else 0 for m in (a.low, a.high) for n in (b.low, b.high))


def _divide_bounds(y: Value, a: Bounds, b: Bounds) -> Bounds:
    if y.dtype.kind != "f":
        return Bounds(0 if min(a.low, b.low) >= 0 else -a.magnitude, a.magnitude)
    if b.low <= 0 <= b.high:
        return Bounds(nan=a.low <= 0 <= a.high)
    return _multiply_bounds(y, a, Bounds(1 / b.high, 1 / b.low))


def _remainder_bounds(y: Value, a: Bounds, b: Bounds) -> Bounds:
    low = max(min(a.low, 0), -b.magnitude)
    high = min(max(a.high, 0), b.magnitude)
    return Bounds(low, high, nan=b.low <= 0 <= b.high)


def _drop_identity(identity: int, *, commutative: bool) -> Callable[[Value, Value], Value | None]:
    """Return the `simplify` rule that turns `x + 0` or `x * 1` into `x`, unless the literal broadcasts `x`."""

    def has_no_effect(operand: Value, x: Value) -> bool:
        return operand.fill_value == identity and broadcast_shape(operand.shape, x.shape) == x.shape

    def simplify(a: Value, b: Value) -> Value | None:
        if has_no_effect(b, a):
            return a
        if commutative and has_no_effect(a, b):
            return b
        return None

    return simplify


def _divide(a: Array, b: Array) -> Array:
    """Integer division rounds toward zero, as in C."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_sizes(a: int, b: int) -> int:
    magnitude = (a if a >= 0 else -a) // (b if b >= 0 else -b)
    return magnitude if (a >= 0) == (b >= 0) else -magnitude


def _remainder_of_sizes(a: int, b: int) -> int:
    return a % abs(b) if a >= 0 else -(-a % abs(b))


def _gradient_if_greater(dy: Value, a: Value, b: Value) -> Value:
    """Return `dy` where `a > b`, zero where `a < b`, and half of `dy` for a tie."""
    return where(a > b, dy, where(a < b, 0, dy * 0.5))


def _power_gradient(dy: Value, y: Value, x: Value, exponent: Value) -> tuple[Value, Value]:
    """The two `where`s keep a zero exponent and a zero base from giving NaN."""
    base_slope = where(equal(exponent, 0), 0, exponent * power(x, exponent - 1))
    return dy * base_slope, dy * y * log(where(equal(x, 0), 1, x))


_NUMERIC = "fiu"
_NUMERIC_OR_BOOL = "fiub"
_erf = np.vectorize(math.erf, otypes=[float])

add = elementwise(
    "add",
    np.add,
    on_sizes=np.add,
    gradient=lambda dy, y, a, b: (dy, dy),
    bounds=lambda y, a, b: Bounds.enclosing((a.low + b.low, a.high + b.high)),
    kinds=_NUMERIC,
    simplify=_drop_identity(0, commutative=True),
)
subtract = elementwise(
    "subtract",
    np.subtract,
    on_sizes=np.subtract,
    gradient=lambda dy, y, a, b: (dy, -dy),
    bounds=lambda y, a, b: Bounds.enclosing((a.low - b.high, a.high - b.low)),
    kinds=_NUMERIC,
    simplify=_drop_identity(0, commutative=False),
)
multiply = elementwise(
    "multiply",
    np.multiply,
    on_sizes=np.multiply,
    gradient=lambda dy, y, a, b: (dy * b, dy * a),
    bounds=_multiply_bounds,
    kinds=_NUMERIC,
    simplify=_drop_identity(1, commutative=True),
)
divide = elementwise(
    "divide",
    _divide,
    on_sizes=np.frompyfunc(_divide_sizes, 2, 1),
    gradient=lambda dy, y, a, b: (dy / b, -(dy / b * y)),
    bounds=_divide_bounds,
    kinds=_NUMERIC,
    simplify=_drop_identity(1, commutative=False),
)
# The remainder has the sign of the dividend, like C's fmod.
remainder = elementwise(
    "remainder",
    np.fmod,
    on_sizes=np.frompyfunc(_remainder_of_sizes, 2, 1),
    gradient=lambda dy, y, a, b: (dy, dy * rint((y - a) / b)),
    bounds=_remainder_bounds,
    kinds=_NUMERIC,
)
power = elementwise(
    "power",
    np.power,
    gradient=_power_gradient,
    bounds=lambda y, x, exponent: Bounds(low=0) if x.low >= 0 else Bounds(nan=True),
)
# On booleans, `maximum` is the logical or, and `minimum` the logical and.
maximum = elementwise(
    "maximum",
    np.maximum,
    on_sizes=np.frompyfunc(larger, 2, 1),
    gradient=lambda dy, y, a, b: (_gradient_if_greater(dy, a, b), _gradient_if_greater(dy, b, a)),
    bounds=_monotonic_bounds,
    kinds=_NUMERIC_OR_BOOL,
)
minimum = elementwise(
    "minimum",
    np.minimum,
    on_sizes=np.frompyfunc(smaller, 2, 1),
    gradient=lambda dy, y, a, b: (_gradient_if_greater(dy, b, a), _gradient_if_greater(dy, a, b)),
    bounds=_monotonic_bounds,
    kinds=_NUMERIC_OR_BOOL,
)
absolute = elementwise(
    "absolute",
    np.abs,
    on_sizes=np.abs,
    gradient=lambda dy, y, x: [relu_gradient(dy, x) - relu_gradient(dy, -x)],
    bounds=_even_function_bounds,
    kinds=_NUMERIC,
)

# Each line has the name, the NumPy definition, the gradient and the bounds.
negative = elementwise(
    "negative", np.negative, lambda dy, y, x: [-dy], _monotonic_bounds, kinds=_NUMERIC, on_sizes=np.negative
)
square = elementwise("square", np.square, lambda dy, y, x: [dy * 2 * x], _even_function_bounds)
sqrt = elementwise("sqrt", np.sqrt, lambda dy, y, x: [dy * 0.5 / y], _bounds_if_defined_from(0))
exp = elementwise("exp", np.exp, lambda dy, y, x: [dy * y], _monotonic_bounds)
log = elementwise("log", np.log, lambda dy, y, x: [dy / x], _bounds_if_defined_from(0))
log1p = elementwise("log1p", np.log1p, lambda dy, y, x: [dy / (x + 1)], _bounds_if_defined_from(-1))
sin = elementwise("sin", np.sin, lambda dy, y, x: [dy * cos(x)], lambda y, x: Bounds(-1, 1))
cos: Op = elementwise("cos", np.cos, lambda dy, y, x: [-(dy * sin(x))], lambda y, x: Bounds(-1, 1))
arctan = elementwise("arctan", np.arctan, lambda dy, y, x: [dy / (square(x) + 1)], _monotonic_bounds)
erf = elementwise("erf", _erf, lambda dy, y, x: [dy * (2 / math.sqrt(math.pi)) * exp(-square(x))], _monotonic_bounds)
floor = elementwise("floor", np.floor, lambda dy, y, x: [None], _monotonic_bounds)
rint: Op = elementwise("rint", np.rint, lambda dy, y, x: [None], _monotonic_bounds)

equal = elementwise("equal", np.equal, kinds=_NUMERIC_OR_BOOL, result=BOOL)
not_equal = elementwise("not_equal", np.not_equal, kinds=_NUMERIC_OR_BOOL, result=BOOL)
less = elementwise("less", np.less, kinds=_NUMERIC_OR_BOOL, result=BOOL)
less_equal = elementwise("less_equal", np.less_equal, kinds=_NUMERIC_OR_BOOL, result=BOOL)


def _infer_where(condition: Value, a: Value, b: Value) -> tuple[Shape, DType]:
    if condition.dtype != BOOL:
        raise ModelError(f"its condition is {condition.dtype}, not bool")
    return broadcast_shape(condition.shape, a.shape, b.shape), common_dtype(a, b)


def _simplify_where(condition: Value, a: Value, b: Value) -> Value | None:
    """A constant condition picks its branch, if that has the shape of the result."""
    constant_condition = condition.fill_value
    if constant_condition is None:
        return None
    branch = a if constant_condition else b
    shape, _ = _infer_where(condition, a, b)
    return branch if branch.shape == shape else None


def _simplify_cast(x: Value, dtype: DType) -> Value | None:
    if x.dtype == dtype:
        return x
    return not_equal(x, 0) if dtype == BOOL else None


where: Op = Op(
    "where",
    _infer_where,
    compute=np.where,
    gradient=lambda dy, y, condition, a, b: (None, where(condition, dy, 0), where(condition, 0, dy)),
    axis=aligned_axis,
    bounds=lambda y, condition, a, b: union(y, a, b),
    simplify=_simplify_where,
    elementwise=True,
)
cast = Op(
    "cast",
    lambda x, dtype: (x.shape, dtype),
    compute=lambda x, dtype: x if x.dtype.kind == dtype.kind == "f" else x.astype(dtype),
    gradient=lambda dy, y, x, dtype: [dy],
    axis=aligned_axis,
    bounds=lambda y, x: x if y.dtype.kind == "f" else Bounds(np.trunc(x.low), np.trunc(x.high)),
    simplify=_simplify_cast,
    on_sizes=lambda x, dtype: x,
    elementwise=True,
)
# `straight_through(x, source)` equals `x`, but sends its gradient to `source`. With one input it is a stop-gradient.
straight_through = Op(
    "stand_in",  # The name in stored networks.
    lambda x, *source: (x.shape, x.dtype),
    compute=lambda x, *source: x,
    gradient=lambda dy, y, x, *source: (None, *(dy for _ in source)),
    axis=aligned_axis,
    bounds=lambda y, x, *source: x,
)
# An identity that marks where a quantized export quantizes, dequantizes or requantizes.
convert = elementwise("convert", lambda x, **_: x)


def _activation(
    name: str,
    compute: Callable[..., Any],
    derivative: Callable[..., Any],
    *,
    from_output: bool = False,
    low: float | None = None,
) -> tuple[Op, Op]:
    """Define an activation, and an operator for its gradient, since runtimes have a kernel for each.

    `derivative` takes the activation's input, or with `from_output` its output. An activation that is not monotonic
    gives its minimum as `low`.
    """

    def compute_gradient(dy: Array, x: Array, **attrs: Any) -> Array:
        slope = derivative(x, **attrs)
        return np.where(slope == 0, 0, dy * slope)  # A flat part stops even an infinite gradient.

    backward = elementwise(f"{name}_gradient", compute_gradient)
    forward = elementwise(
        name,
        compute,
        gradient=lambda dy, y, x, **attrs: [backward(dy, y if from_output else x, **attrs)],
        bounds=_monotonic_bounds if low is None else lambda y, x: Bounds(low, max(x.high, 0)),
    )
    return forward, backward


def _normal_cdf(x: Array) -> Array:
    return np.asarray(0.5 * (1 + _erf(x / math.sqrt(2))))


relu_gradient: Op
relu, relu_gradient = _activation("relu", lambda x: np.maximum(x, 0), lambda y: y > 0, from_output=True)
relu6, relu6_gradient = _activation("relu6", lambda x: np.clip(x, 0, 6), lambda x: (x > 0) & (x <= 6))
sigmoid, sigmoid_gradient = _activation(
    "sigmoid", lambda x: np.exp(-np.logaddexp(0, -x)), lambda y: y * (1 - y), from_output=True
)
tanh, tanh_gradient = _activation("tanh", np.tanh, lambda y: 1 - y * y, from_output=True)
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
    gradient=lambda dy, y, x, alpha: [where(x > 0, dy, dy * (y + alpha))],
    bounds=lambda y, x: Bounds(-abs(y.attrs["alpha"]), max(x.high, abs(y.attrs["alpha"]))),
)
softplus = elementwise(
    "softplus", lambda x: np.logaddexp(0, x), gradient=lambda dy, y, x: [dy * sigmoid(x)], bounds=_monotonic_bounds
)
# Clips to the constants `low` < `high`. The attribute `of_range` marks a clamp that is no layer of the source, but
# reproduces how a quantized source saturates at that tensor.
clamp = elementwise(
    "clamp",
    lambda x, low, high, **_: np.clip(x, low, high),
    gradient=lambda dy, y, x, low, high, **_: [where(minimum(x > low, x < high), dy, 0)],
    bounds=_monotonic_bounds,
)
