"""What NumPy's functions are in the operator table. The caller gives each result the shape and type of NumPy's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Op, Value, literal
from mslite_train.compiler.tracing.sorting import SORTING
from mslite_train.errors import UnsupportedError


def _number(x: Value) -> Value:
    return ops.cast(x, dtype=INT) if x.dtype == BOOL else x


def _truth(x: Value) -> Value:
    return ops.cast(x, dtype=BOOL)


def _alike(*values: Value) -> list[Value]:
    dtype = max((x.dtype for x in values), key=(BOOL, INT, FLOAT).index)
    return [ops.cast(x, dtype=dtype) for x in values]


def _arithmetic(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands: function(*map(_number, operands))


def _logic(function: Callable[..., Value], *, bitwise: bool = False) -> Callable[..., Value]:
    def rule(*operands: Value) -> Value:
        if bitwise and operands[0].dtype != BOOL:
            raise UnsupportedError("there is no rule for the bits of whole numbers.")
        return function(*map(_truth, operands))

    return rule


def _logaddexp(a: Value, b: Value) -> Value:
    """Where they are equal, the halves of the maximum's gradient are the right ones."""
    return ops.maximum(a, b) + ops.softplus(ops.where(ops.equal(a, b), 0, -ops.absolute(a - b)))


def _floor_divide(a: Value, b: Value) -> Value:
    whole = (a - ops.modulo(a, b)) / b
    return ops.rint(whole) if whole.dtype == FLOAT else whole


_SAME_NAME = (
    "absolute", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "cos", "cosh", "divide", "equal", "erf",
    "exp", "expm1", "less", "less_equal", "log", "log1p", "maximum", "minimum", "negative", "not_equal", "sign", "sin",
    "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_LOGIC = {"and": ops.minimum, "or": ops.maximum, "xor": ops.not_equal}

# They get operands of one type. Some of SciPy's are among them.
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


def _axes(x: Value, axis: Any) -> list[int]:
    return list(range(x.rank)) if axis is None else np.ravel(axis).tolist()


def _flat(x: Value, axis: int | None) -> tuple[Value, int]:
    """For the functions that flatten unless they get an axis."""
    return (ops.view(x, -1), 0) if axis is None else (x, ops.axis_of(axis, x.rank))


def _reduction(op: Op, prepared: Callable[[Value], Value] = _number) -> Callable[..., Value]:
    def rule(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        return ops.reduce(op, prepared(a), _axes(a, axis))

    return rule


def _logsumexp(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return ops.log_sum_exp(ops.as_float(a), _axes(a, axis))


def _variance(root: bool) -> Callable[..., Value]:
    def rule(a: Value, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Value:
        x, axes = ops.as_float(a), _axes(a, axis)
        centred, count = x - ops.reduce(ops.reduce_mean, x, axes), math.prod(x.shape[at] for at in axes) - ddof
        if root:
            return ops.l2_norm(centred, axes) / math.sqrt(count)
        return ops.reduce(ops.reduce_sum, ops.square(centred), axes) / float(count)

    return rule


def _average(a: Value, axis: Any = None, weights: Value | None = None, *, keepdims: bool = False) -> Value:
    shares, axes = ops.as_float(weights or ops.full(a.shape, 1, FLOAT)), _axes(a, axis)
    if shares.shape != a.shape:
        shares = ops.view(shares, *ops.with_sizes((1,) * a.rank, [ops.axis_of(axis, a.rank)], shares.shape))
    return ops.reduce(ops.reduce_sum, ops.as_float(a) * shares, axes) / ops.reduce(ops.reduce_sum, shares, axes)


def _norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x, axes = ops.as_float(x), _axes(x, axis)
    if ord in (None, "fro") or (ord == 2 and len(axes) == 1):
        return ops.l2_norm(x, axes)
    if len(axes) != 1 or ord <= 0:
        raise UnsupportedError(f"there is no rule for np.linalg.norm with ord={ord!r} over {len(axes)} axes.")
    if ord == math.inf:
        return ops.reduce(ops.reduce_max, ops.absolute(x), axes)
    total = ops.reduce(ops.reduce_sum, ops.constant_power(ops.absolute(x), ord), axes)
    empty = ops.equal(total, 0)
    return ops.where(empty, 0, ops.constant_power(ops.where(empty, 1, total), 1 / ord))


def _ptp(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return ops.reduce(ops.reduce_max, a, _axes(a, axis)) - ops.reduce(ops.reduce_min, a, _axes(a, axis))


def _place(largest: bool) -> Callable[..., Value]:
    def rule(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        return ops.arg_extreme(*_flat(_number(a), axis), largest=largest)

    return rule


def _cumsum(a: Value, axis: int | None = None) -> Value:
    x, along = _flat(_number(a), axis)
    return ops.cumsum(x, axes=(along,), reverse=False)


def _diff(a: Value, n: int = 1, axis: int = -1) -> Value:
    for _ in range(n):
        a = _number(ops.sliced(a, axis, slice(1, None))) - _number(ops.sliced(a, axis, slice(-1)))
    return a


def _where(condition: Value, x: Value, y: Value) -> Value:
    return ops.where(_truth(condition), *_alike(x, y))


def _clip(
    a: Value, a_min: Value | None = None, a_max: Value | None = None, min: Value | None = None, max: Value | None = None
) -> Value:
    """As in PyTorch, a value that lies on a bound keeps all of its gradient."""
    for bound, passes in ((a_min or min, operator.lt), (a_max or max, operator.gt)):
        if bound:
            a, limit = _alike(a, bound)
            a = ops.where(passes(a, limit), limit, a)
    return a


def _round(a: Value, decimals: int = 0) -> Value:
    return ops.rint(ops.as_float(a) * 10.0**decimals) / 10.0**decimals


def _unchanged(a: Value) -> Value:
    return a


def _same_order(a: Value, shape: Any = None, *, newshape: Any = None, axis: Any = None) -> Value:
    return a


def _transpose(a: Value, axes: Any = None) -> Value:
    return ops.permute(a, range(a.rank)[::-1] if axes is None else (axis % a.rank for axis in axes))


def _swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    order = list(range(a.rank))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return ops.permute(a, order)


def _moveaxis(a: Value, source: Any, destination: Any) -> Value:
    return ops.permute(a, np.moveaxis(np.empty(range(a.rank)), source, destination).shape)


def _broadcast_to(array: Value, shape: Any) -> Value:
    return ops.expand(array, tuple(np.ravel(shape).tolist()))


def _concatenate(arrays: Sequence[Value], axis: int | None = 0) -> Value:
    return ops.join([_flat(x, axis)[0] for x in _alike(*arrays)], axis or 0)


def _stack(arrays: Sequence[Value], axis: int = 0) -> Value:
    return ops.stack(_alike(*arrays), axis)


def _split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    return [ops.gather_at(ary, axis, part) for part in np.array_split(np.arange(ary.shape[axis]), indices_or_sections)]


def _repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    x, along = _flat(a, axis)
    return ops.gather_at(x, along, np.repeat(np.arange(x.shape[along]), repeats))


def _roll(a: Value, shift: int, axis: int | None = None) -> Value:
    x, along = _flat(a, axis)
    return ops.gather_at(x, along, np.roll(np.arange(x.shape[along]), shift))


def _flip(m: Value, axis: Any = None) -> Value:
    return functools.reduce(lambda x, at: ops.sliced(x, at, slice(None, None, -1)), _axes(m, axis), m)


def _take(a: Value, indices: Value, axis: int | None = None) -> Value:
    x, along = _flat(a, axis)
    return ops.gather(x, _number(indices), along)


def _take_along_axis(arr: Value, indices: Value, axis: int | None = -1) -> Value:
    x, along = _flat(arr, axis)
    shape = ops.broadcast_shape(*(ops.with_sizes(y.shape, [along], [1]) for y in (x, indices)))
    x, indices = (ops.expand(y, ops.with_sizes(shape, [along], [y.shape[along]])) for y in (x, indices))
    return ops.gather_elements(x, indices, along)


def _diagonal(a: Value, offset: int = 0) -> Value:
    places = np.arange(a.shape[0] * a.shape[1]).reshape(a.shape[:2]).diagonal(offset)
    return ops.move_axis(ops.gather_at(ops.view(a, -1, *a.shape[2:]), 0, places), 0, -1)


def _diag(v: Value) -> Value:
    return _diagonal(v) if v.rank == 2 else ops.where(literal(np.eye(v.size, dtype=bool)), _number(v), 0)


def _triangle(upper: bool) -> Callable[..., Value]:
    def rule(m: Value, k: int = 0) -> Value:
        kept = (np.triu if upper else np.tril)(np.ones((m.shape * 2)[-2:], bool), k)
        return ops.where(literal(kept), _number(m), 0)

    return rule


def _trace(a: Value) -> Value:
    return ops.reduce(ops.reduce_sum, _number(_diagonal(a)), [-1])


def _dot(a: Value, b: Value) -> Value:
    if b.rank > 2:
        raise UnsupportedError("there is no rule for np.dot past two axes. Use @.")
    return (ops.numpy_matmul if a.rank and b.rank else ops.multiply)(*_alike(_number(a), b))


def _outer(a: Value, b: Value) -> Value:
    return ops.multiply(*_alike(ops.view(_number(a), -1, 1), ops.view(b, -1)))


def _einsum(subscripts: str, *operands: Value, optimize: Any = False) -> Value:
    return ops.einsum(subscripts, *_alike(*map(_number, operands)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **SORTING,
    "sum": _reduction(ops.reduce_sum),
    "mean": _reduction(ops.reduce_mean, ops.as_float),
    "prod": _reduction(ops.reduce_prod),
    **dict.fromkeys(("max", "amax"), _reduction(ops.reduce_max)),
    **dict.fromkeys(("min", "amin"), _reduction(ops.reduce_min)),
    "any": _reduction(ops.reduce_max, lambda x: ops.as_float(_truth(x))),
    "all": _reduction(ops.reduce_min, lambda x: ops.as_float(_truth(x))),
    "count_nonzero": _reduction(ops.reduce_sum, lambda x: ops.as_float(_truth(x))),
    "var": _variance(root=False),
    "std": _variance(root=True),
    "triu": _triangle(upper=True),
    "tril": _triangle(upper=False),
    "argmax": _place(largest=True),
    "argmin": _place(largest=False),
    **dict.fromkeys(("reshape", "squeeze", "expand_dims"), _same_order),
    **dict.fromkeys(("ravel", "copy"), _unchanged),
    **dict.fromkeys(("round", "around"), _round),
    **dict.fromkeys(("split", "array_split"), _split),
    **{
        rule.__name__[1:]: rule
        for rule in (
            *(_average, _broadcast_to, _clip, _concatenate, _cumsum, _diag, _diagonal, _diff, _dot, _einsum, _flip),
            *(_logsumexp, _moveaxis, _norm, _outer, _repeat, _roll, _stack, _swapaxes, _take, _take_along_axis),
            *(_ptp, _trace, _transpose, _where),
        )
    },
}


def indexed(x: Value, key: Sequence[Any]) -> Value:
    """`x[key]`, but for the axes of size one that None adds."""
    parts: list[Any] = []
    for part in key:
        if part is None or part is ... or isinstance(part, slice | Value):
            parts.append(part)
        else:
            array = np.asarray(part)
            parts += [literal(places, INT) for places in (array.nonzero() if array.dtype == bool else [array])]
    lists = [at for at, part in enumerate(parts) if isinstance(part, Value)]
    spare = x.rank - sum(part is not None and part is not ... for part in parts)
    axis, axes = 0, []
    for part in parts:
        if isinstance(part, slice):
            x = ops.sliced(x, axis, part)
        axes += [axis] * isinstance(part, Value)
        axis += spare if part is ... else part is not None
    if not lists:
        return x
    # NumPy puts the axes of the indices first, unless those stand side by side.
    rest, first = [at for at in range(x.rank) if at not in axes], axes[0] * (lists[-1] - lists[0] < len(lists))
    places = literal(0, INT)
    for at, axis in zip(lists, axes, strict=True):
        places = places * x.shape[axis] + ops.index(parts[at], size=x.shape[axis])
    before, after = rest[:first], rest[first:]
    table = ops.permute(x, [*before, *axes, *after])
    table = ops.view(table, *table.shape[:first], -1, *(x.shape[at] for at in after))
    return ops.take(table, ops.view(places, -1), axes=(first,))
