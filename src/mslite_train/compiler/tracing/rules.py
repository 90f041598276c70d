"""Tracing rules: how each supported NumPy function is built from the operator table.

A rule has the signature of its NumPy function, and the tracer turns the arguments annotated as `Value` into values.
A rule's result may have another dtype than NumPy's, and more or fewer axes of size one. The tracer reshapes and casts
it to match, which is why the rules ignore `keepdims`.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Op, Shape, Value, literal
from mslite_train.compiler.ir.sizes import Size, larger, smaller
from mslite_train.compiler.tracing.sorting import SORTING
from mslite_train.errors import UnsupportedError


def _bool_to_int(x: Value) -> Value:
    return ops.cast(x, dtype=INT) if x.dtype == BOOL else x


def _as_bool(x: Value) -> Value:
    return ops.cast(x, dtype=BOOL)


def _promote(*values: Value) -> list[Value]:
    """Cast the values to their widest dtype."""
    dtype = max((x.dtype for x in values), key=(BOOL, INT, FLOAT).index)
    return [ops.cast(x, dtype=dtype) for x in values]


def _arithmetic(function: Callable[..., Value]) -> Callable[..., Value]:
    """Return a rule that counts booleans as integers."""
    return lambda *operands: function(*map(_bool_to_int, operands))


def _logic(function: Callable[..., Value], *, bitwise: bool = False) -> Callable[..., Value]:
    """Return a rule that works on truth values. `&`, `|`, `^` and `~` are supported on booleans only."""

    def rule(*operands: Value) -> Value:
        if bitwise and operands[0].dtype != BOOL:
            raise UnsupportedError("there is no rule for the bits of whole numbers.")
        return function(*map(_as_bool, operands))

    return rule


def _logaddexp(a: Value, b: Value) -> Value:
    """For equal operands the maximum already gives each half of the gradient, so the second term must give none."""
    return ops.maximum(a, b) + ops.softplus(ops.where(ops.equal(a, b), 0, -ops.absolute(a - b)))


def _floor_divide(a: Value, b: Value) -> Value:
    quotient = (a - ops.modulo(a, b)) / b
    return ops.rint(quotient) if quotient.dtype == FLOAT else quotient


# The ufuncs that have an operator of the same name.
_SAME_NAME = (
    "absolute", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cos", "cosh", "divide", "equal", "erf",
    "exp", "expm1", "less", "less_equal", "log", "log1p", "maximum", "minimum", "negative", "not_equal", "sign", "sin",
    "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_LOGIC = {"and": ops.minimum, "or": ops.maximum, "xor": ops.not_equal}

# The rules for ufuncs, some of SciPy's included. The tracer casts their operands to one dtype.
UFUNCS: dict[str, Callable[..., Value]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME},
    **{name: _arithmetic(getattr(ops, name)) for name in ("add", "subtract", "multiply")},
    **{name: lambda x, name=name: getattr(ops, name)(ops.as_float(x)) for name in ("floor", "ceil", "rint")},
    **{f"logical_{name}": _logic(op) for name, op in _LOGIC.items()},
    **{f"bitwise_{name}": _logic(op, bitwise=True) for name, op in _LOGIC.items()},
    "logical_not": _logic(ops.logical_not),
    "invert": _logic(ops.logical_not, bitwise=True),
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "true_divide": ops.divide,
    "floor_divide": _floor_divide,
    "remainder": ops.modulo,
    "positive": lambda x: x,
    "fabs": ops.absolute,
    "square": _arithmetic(lambda x: ops.constant_power(x, 2)),
    "power": _arithmetic(ops.exponentiate),
    "reciprocal": lambda x: 1 / x,
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "isnan": ops.is_nan,
    "isinf": lambda x: ops.absolute(ops.as_float(x)) >= math.inf,
    "isfinite": lambda x: ops.absolute(ops.as_float(x)) < math.inf,
    "matmul": _arithmetic(ops.numpy_matmul),
    "expit": ops.sigmoid,
    "log_expit": lambda x: -ops.softplus(-x),
    "xlogy": lambda x, y: x * ops.log(ops.where(ops.equal(x, 0), 1, y)),
}


def _listed_axes(x: Value, axis: Any) -> list[int]:
    return list(range(x.rank)) if axis is None else np.ravel(axis).tolist()


def as_shape(sizes: Any) -> Shape:
    """Return one size, or a sequence of sizes, as a shape."""
    return tuple(np.ravel(sizes).tolist())


def diagonal_offsets(rows: int, columns: int) -> Value:
    """Return the matrix that numbers the diagonals: 0 on the main one, and positive above it."""
    return ops.arange(columns) - ops.view(ops.arange(rows), -1, 1)


def _flatten_if_no_axis(x: Value, axis: int | None) -> tuple[Value, int]:
    """Return the value and the axis to work along. Without an axis, NumPy works on the flattened array."""
    return (ops.view(x, -1), 0) if axis is None else (x, ops.normalize_axis(axis, x.rank))


def _reduction(op: Op, convert: Callable[[Value], Value] = _bool_to_int) -> Callable[..., Value]:
    def rule(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return ops.reduce(op, convert(a), _listed_axes(a, axis))

    return rule


def _logsumexp(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return ops.log_sum_exp(ops.as_float(a), _listed_axes(a, axis))


def _variance(*, root: bool) -> Callable[..., Value]:
    def rule(a: Value, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
        x = ops.as_float(a)
        axes = _listed_axes(a, axis)
        centred = x - ops.reduce(ops.reduce_mean, x, axes)
        count = math.prod(x.shape[each] for each in axes)
        if isinstance(count, Size):
            divisor = literal(count, FLOAT) - float(ddof)
            if root:
                return ops.l2_norm(centred, axes) / ops.sqrt(divisor)
            return ops.reduce(ops.reduce_sum, ops.square(centred), axes) / divisor
        if root:
            return ops.l2_norm(centred, axes) / math.sqrt(count - ddof)
        return ops.reduce(ops.reduce_sum, ops.square(centred), axes) / float(count - ddof)

    return rule


def _average(a: Value, axis: Any = None, weights: Value | None = None, *, keepdims: bool = False) -> Value:
    axes = _listed_axes(a, axis)
    weights = ops.as_float(weights or ops.full(a.shape, 1, FLOAT))
    if weights.rank != a.rank:  # They are a vector along the axis.
        weights = ops.view(weights, *ops.with_sizes((1,) * a.rank, [ops.normalize_axis(axis, a.rank)], weights.shape))
    return ops.reduce(ops.reduce_sum, ops.as_float(a) * weights, axes) / ops.reduce(ops.reduce_sum, weights, axes)


def _norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x = ops.as_float(x)
    axes = _listed_axes(x, axis)
    if ord in (None, "fro") or (ord == 2 and len(axes) == 1):
        return ops.l2_norm(x, axes)
    if len(axes) != 1 or ord <= 0:
        raise UnsupportedError(f"there is no rule for np.linalg.norm with ord={ord!r} over {len(axes)} axes.")
    if ord == math.inf:
        return ops.reduce(ops.reduce_max, ops.absolute(x), axes)
    total = ops.reduce(ops.reduce_sum, ops.constant_power(ops.absolute(x), ord), axes)
    is_zero = ops.equal(total, 0)  # The root's gradient at zero would be NaN.
    return ops.where(is_zero, 0, ops.constant_power(ops.where(is_zero, 1, total), 1 / ord))


def _ptp(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return ops.reduce(ops.reduce_max, a, _listed_axes(a, axis)) - ops.reduce(ops.reduce_min, a, _listed_axes(a, axis))


def _arg_extreme(*, largest: bool) -> Callable[..., Value]:
    def rule(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        return ops.arg_extreme(*_flatten_if_no_axis(_bool_to_int(a), axis), largest=largest)

    return rule


def _cumsum(a: Value, axis: int | None = None) -> Value:
    x, along = _flatten_if_no_axis(_bool_to_int(a), axis)
    return ops.cumsum(x, axes=(along,), reverse=False)


def _diff(a: Value, n: int = 1, axis: int = -1) -> Value:
    for _ in range(n):
        a = _bool_to_int(ops.slice_axis(a, axis, slice(1, None))) - _bool_to_int(ops.slice_axis(a, axis, slice(-1)))
    return a


def _where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(_as_bool(condition), *_promote(x, y))


def _clip(
    a: Value, a_min: Value | None = None, a_max: Value | None = None, min: Value | None = None, max: Value | None = None
) -> Value:
    """As in PyTorch, a value that lies on a bound keeps all of its gradient."""
    for bound, exceeds in ((a_min or min, operator.lt), (a_max or max, operator.gt)):
        if bound:
            a, limit = _promote(a, bound)
            a = ops.where(exceeds(a, limit), limit, a)
    return a


def _round(a: Value, decimals: int = 0) -> Value:
    return ops.rint(ops.as_float(a) * 10.0**decimals) / 10.0**decimals


def _ravel(a: Value) -> Value:
    return ops.view(a, -1)


def _unchanged(a: Value) -> Value:
    return a


def _reshape(a: Value, shape: Any = None, *, newshape: Any = None) -> Value:
    """NumPy infers the size that is negative, whatever its value."""
    sizes = as_shape(newshape if shape is None else shape)
    return ops.view(a, *(-1 if size < 0 else size for size in sizes))


def _change_unit_axes(a: Value, axis: Any = None) -> Value:
    """The tracer adds and removes axes of size one anyway."""
    return a


def _transpose(a: Value, axes: Any = None) -> Value:
    return ops.permute(a, range(a.rank)[::-1] if axes is None else (axis % a.rank for axis in axes))


def _swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    order = list(range(a.rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return ops.permute(a, order)


def _moveaxis(a: Value, source: Any, destination: Any) -> Value:
    # Axis i of this array has the size i, so its shape after the move is the permutation.
    numbered_axes = np.empty(range(a.rank))
    return ops.permute(a, np.moveaxis(numbered_axes, source, destination).shape)


def _broadcast_to(array: Value, shape: Any) -> Value:
    return ops.expand(array, as_shape(shape))


def _concatenate(arrays: Sequence[Value], axis: int | None = 0) -> Value:
    return ops.join([_flatten_if_no_axis(x, axis)[0] for x in _promote(*arrays)], axis or 0)


def _stack(arrays: Sequence[Value], axis: int = 0) -> Value:
    return ops.stack(_promote(*arrays), axis)


def _split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    length = ary.shape[axis]
    if isinstance(length, Size):
        cuts = indices_or_sections
        if not np.ndim(cuts):  # The first parts are one longer than the others.
            cuts = [length // cuts * part + smaller(length % cuts, part) for part in range(1, cuts)]
        return [ops.slice_axis(ary, axis, slice(*bounds)) for bounds in itertools.pairwise([None, *cuts, None])]
    return [ops.gather_at(ary, axis, part) for part in np.array_split(np.arange(ary.shape[axis]), indices_or_sections)]


def _repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    x, along = _flatten_if_no_axis(a, axis)
    length = x.shape[along]
    if isinstance(length, Size) and not np.ndim(repeats):
        indices = ops.expand(ops.view(ops.arange(length), -1, 1), (length, int(repeats)))
        return ops.gather(x, ops.view(indices, -1), along)
    return ops.gather_at(x, along, np.repeat(np.arange(int(length)), repeats))


def _roll(a: Value, shift: int, axis: int | None = None) -> Value:
    x, along = _flatten_if_no_axis(a, axis)
    length = literal(x.shape[along], INT)
    indices = ops.modulo(ops.arange(x.shape[along]) - int(np.sum(shift)), length)
    return ops.view(ops.gather(x, indices, along), *a.shape)


def _flip(m: Value, axis: Any = None) -> Value:
    for each in _listed_axes(m, axis):
        m = ops.slice_axis(m, each, slice(None, None, -1))
    return m


def _take(a: Value, indices: Value, axis: int | None = None) -> Value:
    x, along = _flatten_if_no_axis(a, axis)
    return ops.gather(x, _bool_to_int(indices), along)


def _take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    x, along = _flatten_if_no_axis(arr, axis)
    # The array and the indices broadcast along all other axes.
    shape = ops.broadcast_shape(*(ops.with_sizes(y.shape, [along], [1]) for y in (x, indices)))
    x, indices = (ops.expand(y, ops.with_sizes(shape, [along], [y.shape[along]])) for y in (x, indices))
    return ops.gather_elements(x, indices, along)


def _diagonal(a: Value, offset: int = 0) -> Value:
    rows, columns = a.shape[:2]
    first_row, first_column = max(-offset, 0), max(offset, 0)
    length = larger(smaller(rows - first_row, columns - first_column), 0)
    offsets = ops.arange(length) * (columns + 1) + (first_row * columns + first_column)
    return ops.move_axis(ops.gather(ops.view(a, -1, *a.shape[2:]), offsets, 0), 0, -1)


def _diag(v: Value) -> Value:
    if v.rank == 2:
        return _diagonal(v)
    return ops.where(ops.equal(diagonal_offsets(v.size, v.size), 0), _bool_to_int(v), 0)


def _triangle(keeps: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def rule(m: Value, k: int = 0) -> Value:
        matrix_shape = (m.size, m.size) if m.rank == 1 else m.shape[-2:]
        return ops.where(keeps(diagonal_offsets(*matrix_shape), k), _bool_to_int(m), 0)

    return rule


def _trace(a: Value) -> Value:
    return ops.reduce(ops.reduce_sum, _bool_to_int(_diagonal(a)), [-1])


def _dot(a: Value, b: Value) -> Value:
    if b.rank > 2:
        raise UnsupportedError("there is no rule for np.dot past two axes. Use @.")
    a, b = _promote(_bool_to_int(a), b)
    return ops.numpy_matmul(a, b) if a.rank and b.rank else a * b


def _outer(a: Value, b: Value) -> Value:
    return ops.multiply(*_promote(ops.view(_bool_to_int(a), -1, 1), ops.view(b, -1)))


def _einsum(subscripts: str, *operands: Value, optimize: Any = False) -> Value:
    return ops.einsum(subscripts, *_promote(*map(_bool_to_int, operands)))


# The rules for NumPy's other functions, by name.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **SORTING,
    "sum": _reduction(ops.reduce_sum),
    "mean": _reduction(ops.reduce_mean, ops.as_float),
    "prod": _reduction(ops.reduce_prod),
    **dict.fromkeys(("max", "amax"), _reduction(ops.reduce_max)),
    **dict.fromkeys(("min", "amin"), _reduction(ops.reduce_min)),
    "any": _reduction(ops.reduce_max, lambda x: ops.as_float(_as_bool(x))),
    "all": _reduction(ops.reduce_min, lambda x: ops.as_float(_as_bool(x))),
    "count_nonzero": _reduction(ops.reduce_sum, lambda x: ops.as_float(_as_bool(x))),
    "var": _variance(root=False),
    "std": _variance(root=True),
    "triu": _triangle(operator.ge),
    "tril": _triangle(operator.le),
    "argmax": _arg_extreme(largest=True),
    "argmin": _arg_extreme(largest=False),
    **dict.fromkeys(("squeeze", "expand_dims"), _change_unit_axes),
    "reshape": _reshape,
    "ravel": _ravel,
    "copy": _unchanged,
    **dict.fromkeys(("round", "around"), _round),
    **dict.fromkeys(("split", "array_split"), _split),
    "average": _average,
    "broadcast_to": _broadcast_to,
    "clip": _clip,
    "concatenate": _concatenate,
    "cumsum": _cumsum,
    "diag": _diag,
    "diagonal": _diagonal,
    "diff": _diff,
    "dot": _dot,
    "einsum": _einsum,
    "flip": _flip,
    "logsumexp": _logsumexp,
    "moveaxis": _moveaxis,
    "norm": _norm,
    "outer": _outer,
    "ptp": _ptp,
    "repeat": _repeat,
    "roll": _roll,
    "stack": _stack,
    "swapaxes": _swapaxes,
    "take": _take,
    "take_along_axis": _take_along_axis,
    "trace": _trace,
    "transpose": _transpose,
    "where": _where,
}
