"""The operators that turn dynamic sizes into tensors, and the way back from a tensor to the sizes that it holds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from mslite_train.compiler.ir import INT, Array, Bounds, DType, Op, Value, ancestors, evaluate
from mslite_train.compiler.ir.bounds import largest_count
from mslite_train.compiler.ir.sizes import (
    Size,
    ceil_divide,
    is_dynamic,
    is_equal,
    larger,
    smaller,
)
from mslite_train.compiler.ops import pointwise

_MAX_LIST_LENGTH = 64
_MAX_DENOMINATOR = 1024  # A float32 factor with a larger one is inexact, so its product may round either way.


def _size_list_bounds(y: Value) -> Bounds:
    entries = y.attrs["entries"]
    return Bounds(-max(largest_count(-size) for size in entries), max(map(largest_count, entries)))


# A short list of sizes, some of them dynamic. `literal` makes it, and arithmetic on it folds to another.
size_list = Op(
    "sizes",
    lambda entries, shape, dtype: (shape, dtype),
    compute=lambda entries, shape, dtype: np.array(entries, dtype).reshape(shape),
    bounds=_size_list_bounds,
)
# The numbers from 0 up to the one size in `shape`.
iota = Op(
    "iota",
    lambda shape, dtype: (shape, dtype),
    compute=lambda shape, dtype: np.arange(shape[0], dtype=dtype),
    bounds=lambda y: Bounds(0, largest_count(y.size) - 1),
)


def arange(count: int, dtype: DType = INT) -> Value:
    """Return the integers from 0 to `count` - 1: a literal, or a size constant if the count is dynamic."""
    return iota(shape=(count,), dtype=dtype)


def sizes_in(x: Value) -> Array:
    """Return the elements of a value that depends on no input, for use as sizes, positions or conditions.

    Those of a size constant are Python objects, and may be dynamic sizes. Each comparison on the way adds a guard. What
    no size can express makes the dimensions that it reads static.
    """
    if x.is_size_constant:
        try:
            entries = _evaluate_symbolically(x)
            if not any(isinstance(entry, _Ratio) for entry in entries.flat):
                return entries
        except _InexactError:
            pass
    return evaluate([x], {})[0]


class _InexactError(Exception):
    """An operator's result is no expression of sizes."""


@dataclass(frozen=True)
class _Ratio:
    """A float that is exactly a size over a positive size. Exporters write `n // 2` as `floor(float(n) / 2)`."""

    numerator: int
    denominator: int


def _as_ratio(number: Any) -> _Ratio:
    if isinstance(number, _Ratio):
        return number
    if isinstance(number, Size):
        return _Ratio(number, 1)
    if not math.isfinite(number) or Fraction(number).denominator > _MAX_DENOMINATOR:
        raise _InexactError
    return _Ratio(*Fraction(number).as_integer_ratio())


def _ratio(numerator: int, denominator: int) -> Any:
    if denominator < 0:
        return _ratio(-numerator, -denominator)
    if denominator == 0:
        raise _InexactError
    return numerator if denominator == 1 else _Ratio(numerator, denominator)


def _with_common_denominator(function: Callable[[int, int, int], Any]) -> Any:
    """Return a ufunc that calls `function` with the numerators of two numbers, and then their common denominator."""

    def apply(a: Any, b: Any) -> Any:
        x, y = _as_ratio(a), _as_ratio(b)
        return function(x.numerator * y.denominator, y.numerator * x.denominator, x.denominator * y.denominator)

    return np.frompyfunc(apply, 2, 1)


def _multiply(a: Any, b: Any) -> Any:
    x, y = _as_ratio(a), _as_ratio(b)
    return _ratio(x.numerator * y.numerator, x.denominator * y.denominator)


def _floor(number: Any) -> int:
    x = _as_ratio(number)
    return x.numerator // x.denominator


def _truncate(number: Any) -> int:
    x = _as_ratio(number)
    return _floor(x) if x.denominator == 1 or x.numerator >= 0 else ceil_divide(x.numerator, x.denominator)


def _cast(x: Array, dtype: DType) -> Any:
    return x if dtype.kind == "f" else np.frompyfunc(_truncate, 1, 1)(x)


_SYMBOLIC_RULES: Mapping[Op, Callable[..., Any]] = {
    pointwise.add: _with_common_denominator(lambda a, b, denominator: _ratio(a + b, denominator)),
    pointwise.subtract: _with_common_denominator(lambda a, b, denominator: _ratio(a - b, denominator)),
    pointwise.divide: _with_common_denominator(lambda a, b, denominator: _ratio(a, b)),
    pointwise.maximum: _with_common_denominator(lambda a, b, denominator: _ratio(larger(a, b), denominator)),
    pointwise.minimum: _with_common_denominator(lambda a, b, denominator: _ratio(smaller(a, b), denominator)),
    pointwise.equal: _with_common_denominator(lambda a, b, denominator: is_equal(a, b)),
    pointwise.not_equal: _with_common_denominator(lambda a, b, denominator: not is_equal(a, b)),
    pointwise.less: _with_common_denominator(lambda a, b, denominator: a < b),
    pointwise.less_equal: _with_common_denominator(lambda a, b, denominator: a <= b),
    pointwise.multiply: np.frompyfunc(_multiply, 2, 1),
    pointwise.negative: np.frompyfunc(lambda x: _multiply(x, -1), 1, 1),
    pointwise.floor: np.frompyfunc(_floor, 1, 1),
    pointwise.cast: _cast,
    pointwise.where: lambda condition, a, b: np.where(condition.astype(bool), a, b),
    pointwise.straight_through: lambda x, *source: x,
}


def _evaluate_symbolically(x: Value) -> Array:
    arrays: dict[Value, Array] = {}
    for y in ancestors([x]):
        if is_dynamic(y.shape) or y.size > _MAX_LIST_LENGTH:
            raise _InexactError
        if y.op is size_list:
            result: Any = y.size_entries
        elif not y.op:
            result = np.asarray(y.data).astype(object)
        elif y.op.on_sizes and all(operand.dtype.kind in "iu" for operand in y.inputs):
            result = y.op.on_sizes(*(arrays[operand] for operand in y.inputs), **y.attrs)
        elif y.op in _SYMBOLIC_RULES:
            result = _SYMBOLIC_RULES[y.op](*(arrays[operand] for operand in y.inputs), **y.attrs)
        elif y.op.on_sizes and not y.op.elementwise and y.op.name not in ("sum", "prod"):  # It only moves elements.
            result = y.op.on_sizes(*(arrays[operand] for operand in y.inputs), **y.attrs)
        else:
            raise _InexactError
        arrays[y] = np.asarray(result, object)
    return arrays[x]
