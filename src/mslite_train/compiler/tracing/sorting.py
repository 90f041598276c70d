"""Tracing rules for NumPy's sorts and quantiles, built on `top_k`. Each has the signature of its NumPy function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Value
from mslite_train.errors import UnsupportedError

# For each method of `np.quantile`: how it adjusts the quantile's fractional index into the sorted values.
_QUANTILE_METHODS: dict[str, Callable[[Array], Any]] = {
    "linear": lambda index: index,
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
    "midpoint": lambda index: (np.floor(index) + np.ceil(index)) / 2,
}


def _sort_with_indices(x: Value, axis: int | None) -> tuple[Value, Value]:
    """A stable, ascending sort. Without an axis, `x` is flattened first."""
    if axis is None:
        x = ops.view(x, -1)
        axis = 0
    if x.dtype.kind == "b":
        x = ops.as_float(x)
    return ops.top_k(x, x.shape[axis], axis, largest=False)


def _sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    values, _ = _sort_with_indices(a, axis)
    return values


def _argsort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    _, indices = _sort_with_indices(a, axis)
    return indices


def _partition(a: Value, kth: Any, axis: int | None = -1, kind: Any = None) -> Value:
    """NumPy does not specify the order on either side of `kth`, so a full sort is a valid partition."""
    return _sort(a, axis)


def _argpartition(a: Value, kth: Any, axis: int | None = -1, kind: Any = None) -> Value:
    return _argsort(a, axis)


def _quantile(a: Value, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    if method not in _QUANTILE_METHODS:
        raise UnsupportedError(f"there is no rule for a quantile with method={method!r}.")
    reduced = range(a.rank) if axis is None else [ops.normalize_axis(each, a.rank) for each in np.ravel(axis).tolist()]
    kept = [each for each in range(a.rank) if each not in reduced]
    rows = ops.view(ops.permute(ops.as_float(a), [*kept, *reduced]), *(a.shape[each] for each in kept), -1)
    ascending = _sort(rows, -1)
    indices = _QUANTILE_METHODS[method](np.ravel(q).astype(float) * (int(rows.shape[-1]) - 1))
    result = ops.gather_at(ascending, -1, np.floor(indices))
    fraction = (indices % 1).astype(FLOAT)
    if fraction.any():
        result = result * (1 - fraction) + ops.gather_at(ascending, -1, np.ceil(indices)) * fraction
    result = ops.move_axis(result, -1, 0)  # NumPy puts the axes of the quantiles first.
    return ops.view(result, *np.shape(q), *result.shape[1:]) if np.ndim(q) > 1 else result


def _percentile(a: Value, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    return _quantile(a, np.divide(q, 100), axis, method=method)


def _median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _quantile(a, 0.5, axis)


SORTING: dict[str, Callable[..., Value]] = {
    "sort": _sort,
    "argsort": _argsort,
    "partition": _partition,
    "argpartition": _argpartition,
    "quantile": _quantile,
    "percentile": _percentile,
    "median": _median,
}
