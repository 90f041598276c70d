"""NumPy's functions that put values in order. A gradient goes back to where each value came from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Value
from mslite_train.errors import UnsupportedError

# By method: the places in the sorted values that a quantile reads, from its exact one.
_PLACES: dict[str, Callable[[Array], Any]] = {
    "linear": lambda place: place,
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
    "midpoint": lambda place: (np.floor(place) + np.ceil(place)) / 2,
}


def _in_order(a: Value, axis: int | None) -> tuple[Value, Value]:
    """The values from the least on, and their places. Equal ones keep their order."""
    x, along = (ops.view(a, -1), 0) if axis is None else (a, axis)
    return ops.top_k(ops.as_float(x) if x.dtype.kind == "b" else x, x.shape[along], along, largest=False)


def _sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return _in_order(a, axis)[0]


def _argsort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    return _in_order(a, axis)[1]


def _partition(a: Value, kth: Any, axis: int | None = -1, kind: Any = None) -> Value:
    """NumPy leaves the order on each side of `kth` open, so sorted values will do."""
    return _in_order(a, axis)[0]


def _argpartition(a: Value, kth: Any, axis: int | None = -1, kind: Any = None) -> Value:
    return _in_order(a, axis)[1]


def _quantile(a: Value, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    if method not in _PLACES:
        raise UnsupportedError(f"there is no rule for a quantile with method={method!r}.")
    axes = range(a.rank) if axis is None else [ops.axis_of(at, a.rank) for at in np.ravel(axis).tolist()]
    others = [at for at in range(a.rank) if at not in axes]
    rows = ops.view(ops.permute(ops.as_float(a), [*others, *axes]), *(a.shape[at] for at in others), -1)
    ordered = _in_order(rows, -1)[0]
    places = _PLACES[method](np.ravel(q).astype(float) * (rows.shape[-1] - 1))
    result, share = ops.gather_at(ordered, -1, np.floor(places)), (places % 1).astype(FLOAT)
    if share.any():
        result = result * (1 - share) + ops.gather_at(ordered, -1, np.ceil(places)) * share
    return ops.move_axis(result, -1, 0)


def _percentile(a: Value, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    return _quantile(a, np.divide(q, 100), axis, method=method)


def _median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _quantile(a, 0.5, axis)


SORTING: dict[str, Callable[..., Value]] = {
    rule.__name__[1:]: rule for rule in (_sort, _argsort, _partition, _argpartition, _quantile, _percentile, _median)
}
