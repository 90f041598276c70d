"""Operators that compute along the axes in their attribute `axes`. All keep the rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler.ir import INT, Array, Bounds, DType, Op, Shape, Value, require
from mslite_train.compiler.ops.pointwise import aligned_axis, broadcast_shape, cast, equal, exp, where


def axis_of(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"it has axis {axis} for {rank} axes")
    return axis % rank


def with_sizes(shape: Shape, axes: Iterable[int], sizes: Iterable[int]) -> Shape:
    new = dict(zip(axes, sizes, strict=False))
    return tuple(new.get(axis, size) for axis, size in enumerate(shape))


def other_axes(y: Value, position: int, axis: int) -> int | None:
    return None if axis in y.attrs["axes"] else axis


def _count(x: Value, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _reduction(
    name: str,
    compute: Callable[..., Any],
    gradient: Callable[..., Sequence[Value]],
    bounds: Callable[[Value, Bounds], Bounds] = lambda y, x: x,
) -> Op:
    def infer(x: Value, axes: Shape) -> tuple[Shape, DType]:
        require(len(set(axes)) == len(axes), "it names an axis twice")
        return with_sizes(x.shape, axes, [1] * len(axes)), x.dtype

    return Op(
        name,
        infer,
        lambda x, axes: compute(x, axes, keepdims=True),
        gradient,
        other_axes,
        bounds,
        # One over the data stays, since that axis may get another size.
        lambda x, axes: x if _count(x, axes) == 1 and not (axes and x.depends_on_inputs) else None,
    )


def _extreme(function: Callable[..., Any], *, largest: bool) -> Callable[..., Any]:
    def compute(x: Array, axes: Shape, keepdims: bool) -> Any:
        ends = (-np.inf, np.inf) if x.dtype.kind == "f" else (False, True) if x.dtype.kind == "b" else None
        return function(x, axes, keepdims=keepdims, initial=(ends or _integer_ends(x.dtype))[not largest])

    return compute


def _integer_ends(dtype: DType) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _extreme_gradient(dy: Value, y: Value, x: Value, axes: Shape) -> list[Value]:
    """Equal extremes share it."""
    hits = cast(equal(x, y), dtype=dy.dtype)
    return [hits * (dy / reduce_sum(hits, axes=axes))]


def _product_gradient(dy: Value, y: Value, x: Value, axes: Shape) -> list[Value]:
    zeros, others = cast(equal(x, 0), dtype=dy.dtype), where(equal(x, 0), 1, x)
    return [where(equal(reduce_sum(zeros, axes=axes), zeros), dy * reduce_prod(others, axes=axes) / others, 0)]


def _sum_bounds(y: Value, x: Bounds) -> Bounds:
    count = _count(y.inputs[0], y.attrs["axes"])
    return Bounds(min(x.low, 0) * count, max(x.high, 0) * count)


def _product_bounds(y: Value, x: Bounds) -> Bounds:
    size = float(np.float64(max(x.size, 1)) ** _count(y.inputs[0], y.attrs["axes"]))
    return Bounds(-size if x.low < 0 else 0, size)


def _infer_broadcast(x: Value, shape: Shape) -> tuple[Shape, DType]:
    require(
        x.rank == len(shape) and broadcast_shape(x.shape, shape) == shape, f"it cannot broadcast {x.shape} to {shape}"
    )
    return shape, x.dtype


def _repeated_axes(x: Value, shape: Shape) -> Shape:
    return tuple(axis for axis, size in enumerate(shape) if size != x.shape[axis])


# The reverse of a sum.
broadcast = Op(
    "broadcast",
    _infer_broadcast,
    np.broadcast_to,
    lambda dy, y, x, shape: [reduce_sum(dy, axes=_repeated_axes(x, shape))],
    aligned_axis,
    lambda y, x: x,
    lambda x, shape: x if x.shape == shape else None,
)
reduce_sum: Op = _reduction("sum", np.sum, lambda dy, y, x, axes: [broadcast(dy, shape=x.shape)], _sum_bounds)
reduce_mean = _reduction(
    "mean",
    lambda x, axes, keepdims: np.sum(x, axes, np.float64, keepdims=keepdims) / math.prod(x.shape[a] for a in axes),
    lambda dy, y, x, axes: [broadcast(dy * (1 / _count(x, axes)), shape=x.shape)],
)
reduce_max = _reduction("max", _extreme(np.max, largest=True), _extreme_gradient)
reduce_min = _reduction("min", _extreme(np.min, largest=False), _extreme_gradient)
reduce_prod = _reduction("prod", np.prod, _product_gradient, _product_bounds)


def _infer_real(x: Value, axes: Shape) -> tuple[Shape, DType]:
    require(x.dtype.kind == "f", f"it needs real numbers, not {x.dtype}")
    return x.shape, x.dtype


def _log_softmax(x: Array, axes: Shape) -> Any:
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def _softmax_gradient(dy: Value, y: Value, x: Value, axes: Shape) -> list[Value]:
    return [y * (dy - reduce_sum(dy * y, axes=axes))]


# These three take one axis.
softmax = Op(
    "softmax",
    _infer_real,
    lambda x, axes: np.exp(_log_softmax(x, axes)),
    _softmax_gradient,
    other_axes,
    lambda y, x: Bounds(0, 1),
)
log_softmax = Op(
    "log_softmax",
    _infer_real,
    _log_softmax,
    lambda dy, y, x, axes: [dy - exp(y) * reduce_sum(dy, axes=axes)],
    other_axes,
    lambda y, x: Bounds(high=0),
)
cumsum: Op = Op(
    "cumsum",
    lambda x, axes, reverse: (x.shape, x.dtype),
    lambda x, axes, reverse: np.flip(np.flip(x, axes).cumsum(axes[0]), axes) if reverse else x.cumsum(axes[0]),
    lambda dy, y, x, axes, reverse: [cumsum(dy, axes=axes, reverse=not reverse)],
    other_axes,
    _sum_bounds,
)


def _infer_ranking(x: Value, axes: Shape, count: int) -> tuple[Shape, DType]:
    require(0 <= count <= x.shape[axes[0]], f"it cannot take {count} of {x.shape[axes[0]]} values")
    return with_sizes(x.shape, axes, [count]), INT


# The places of the `count` largest entries, from the largest on. Of equal ones, the first comes first.
top_indices = Op(
    "ranking",
    _infer_ranking,
    lambda x, axes, count: np.argsort(-x.astype(np.float64), axes[0], kind="stable").take(range(count), axes[0]),
    axis=other_axes,
    bounds=lambda y, x: Bounds(0, y.inputs[0].shape[y.attrs["axes"][0]] - 1),
)
