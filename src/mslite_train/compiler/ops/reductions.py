"""Reductions, softmax and other operators that work along the axes in their attribute `axes`. All keep the rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler.ir import INT, Array, Bounds, DType, Op, Shape, Value, literal, require
from mslite_train.compiler.ir.bounds import largest_count
from mslite_train.compiler.ir.sizes import Size
from mslite_train.compiler.ops.pointwise import aligned_axis, broadcast_shape, cast, equal, exp, where


def normalize_axis(axis: int, rank: int) -> int:
    """Check an axis that may be negative, and return it counted from the front."""
    require(-rank <= axis < rank, f"its axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def with_sizes(shape: Shape, axes: Iterable[int], sizes: Iterable[int]) -> Shape:
    """Return the shape with the sizes of those axes replaced."""
    new_sizes = dict(zip(axes, sizes, strict=False))
    return tuple(new_sizes.get(axis, size) for axis, size in enumerate(shape))


def shape_along(axis: int, rank: int) -> Shape:
    """Return the shape, with a -1, in which a vector broadcasts along that axis of a tensor of that rank."""
    return (-1,) + (1,) * (rank - axis - 1)


def other_axes(y: Value, position: int, axis: int) -> int | None:
    """An `Op.axis` rule, which follows an input's axis to `y`: entries mix along `axes`, and other axes stay."""
    return None if axis in y.attrs["axes"] else axis


def _reduced_count(x: Value, axes: Shape) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def reciprocal_of(count: int, dtype: DType) -> Value:
    """Return one over a size, as a scalar."""
    return 1 / literal(count, dtype) if isinstance(count, Size) else literal(1 / count, dtype)


def _infer_reduction(x: Value, axes: Shape) -> tuple[Shape, DType]:
    require(len(set(axes)) == len(axes), "it names an axis twice")
    return with_sizes(x.shape, axes, [1] * len(axes)), x.dtype


def _simplify_reduction(x: Value, axes: Shape) -> Value | None:
    """Drop a reduction of a single element, unless it is along an axis of the data, which resizing may lengthen."""
    may_grow = bool(axes) and x.depends_on_inputs
    return x if _reduced_count(x, axes) == 1 and not may_grow else None


def _reduction(
    name: str,
    compute: Callable[..., Any],
    gradient: Callable[..., Sequence[Value]],
    bounds: Callable[[Value, Bounds], Bounds] = lambda y, x: x,
) -> Op:
    return Op(
        name,
        _infer_reduction,
        compute=lambda x, axes: compute(x, axes, keepdims=True),
        gradient=gradient,
        axis=other_axes,
        bounds=bounds,
        simplify=_simplify_reduction,
        on_sizes=(lambda x, axes: compute(x, axes, keepdims=True)) if compute in (np.sum, np.prod) else None,
    )


def _dtype_range(dtype: DType) -> tuple[float, float]:
    """Return the lowest and the highest value, which are the maximum and the minimum of an empty axis."""
    if dtype.kind == "f":
        return -np.inf, np.inf
    if dtype.kind == "b":
        return False, True
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _max(x: Array, axes: Shape, keepdims: bool) -> Any:
    lowest, _ = _dtype_range(x.dtype)
    return np.max(x, axes, keepdims=keepdims, initial=lowest)


def _min(x: Array, axes: Shape, keepdims: bool) -> Any:
    _, highest = _dtype_range(x.dtype)
    return np.min(x, axes, keepdims=keepdims, initial=highest)


def _mean(x: Array, axes: Shape, keepdims: bool) -> Any:
    return np.sum(x, axes, np.float64, keepdims=keepdims) / math.prod(x.shape[axis] for axis in axes)


def _extreme_gradient(dy: Value, y: Value, x: Value, axes: Shape) -> list[Value]:
    """The elements that tie for the maximum or minimum share its gradient equally."""
    is_extreme = cast(equal(x, y), dtype=dy.dtype)
    return [is_extreme * (dy / reduce_sum(is_extreme, axes=axes))]


def _prod_gradient(dy: Value, y: Value, x: Value, axes: Shape) -> list[Value]:
    """Each element gets the product of the others, computed without dividing by a zero."""
    is_zero = cast(equal(x, 0), dtype=dy.dtype)
    nonzero = where(equal(x, 0), 1, x)
    no_other_is_zero = equal(reduce_sum(is_zero, axes=axes), is_zero)
    return [where(no_other_is_zero, dy * reduce_prod(nonzero, axes=axes) / nonzero, 0)]


def _sum_bounds(y: Value, x: Bounds) -> Bounds:
    count = largest_count(_reduced_count(y.inputs[0], y.attrs["axes"]))
    return Bounds(min(x.low, 0) * count, max(x.high, 0) * count)


def _prod_bounds(y: Value, x: Bounds) -> Bounds:
    count = largest_count(_reduced_count(y.inputs[0], y.attrs["axes"]))
    magnitude = float(np.float64(max(x.magnitude, 1)) ** count)  # NumPy overflows to infinity, where Python raises.
    return Bounds(-magnitude if x.low < 0 else 0, magnitude)


def _infer_broadcast(x: Value, shape: Shape) -> tuple[Shape, DType]:
    require(
        x.rank == len(shape) and broadcast_shape(x.shape, shape) == shape, f"it cannot broadcast {x.shape} to {shape}"
    )
    return shape, x.dtype


def _repeated_axes(x: Value, shape: Shape) -> Shape:
    return tuple(axis for axis, size in enumerate(shape) if x.shape[axis] == 1 and size != 1)


# Repeats axes of size one. It stands here since it and `reduce_sum` are each other's gradient.
broadcast = Op(
    "broadcast",
    _infer_broadcast,
    compute=np.broadcast_to,
    gradient=lambda dy, y, x, shape: [reduce_sum(dy, axes=_repeated_axes(x, shape))],
    axis=aligned_axis,
    bounds=lambda y, x: x,
    simplify=lambda x, shape: x if x.shape == shape else None,
    on_sizes=np.broadcast_to,
)
reduce_sum: Op = _reduction("sum", np.sum, lambda dy, y, x, axes: [broadcast(dy, shape=x.shape)], _sum_bounds)
reduce_mean = _reduction(
    "mean",
    _mean,
    lambda dy, y, x, axes: [broadcast(dy * reciprocal_of(_reduced_count(x, axes), dy.dtype), shape=x.shape)],
)
reduce_max = _reduction("max", _max, _extreme_gradient)
reduce_min = _reduction("min", _min, _extreme_gradient)
reduce_prod = _reduction("prod", np.prod, _prod_gradient, _prod_bounds)


def _infer_softmax(x: Value, axes: Shape) -> tuple[Shape, DType]:
    require(x.dtype.kind == "f", f"it needs real numbers, not {x.dtype}")
    return x.shape, x.dtype


def _log_softmax(x: Array, axes: Shape) -> Any:
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))


def _cumsum(x: Array, axes: Shape, reverse: bool) -> Any:
    if reverse:
        return np.flip(np.flip(x, axes).cumsum(axes[0]), axes)
    return x.cumsum(axes[0])


def _infer_top_indices(x: Value, axes: Shape, count: int) -> tuple[Shape, DType]:
    require(0 <= count <= x.shape[axes[0]], f"it cannot take {count} of {x.shape[axes[0]]} values")
    return with_sizes(x.shape, axes, [count]), INT


def _top_indices(x: Array, axes: Shape, count: int) -> Any:
    descending = np.argsort(-x.astype(np.float64), axes[0], kind="stable")
    return descending.take(range(count), axes[0])


# The operators below work along exactly one axis.
softmax = Op(
    "softmax",
    _infer_softmax,
    compute=lambda x, axes: np.exp(_log_softmax(x, axes)),
    gradient=lambda dy, y, x, axes: [y * (dy - reduce_sum(dy * y, axes=axes))],
    axis=other_axes,
    bounds=lambda y, x: Bounds(0, 1),
)
log_softmax = Op(
    "log_softmax",
    _infer_softmax,
    compute=_log_softmax,
    gradient=lambda dy, y, x, axes: [dy - exp(y) * reduce_sum(dy, axes=axes)],
    axis=other_axes,
    bounds=lambda y, x: Bounds(high=0),
)
cumsum: Op = Op(
    "cumsum",
    lambda x, axes, reverse: (x.shape, x.dtype),
    compute=_cumsum,
    gradient=lambda dy, y, x, axes, reverse: [cumsum(dy, axes=axes, reverse=not reverse)],
    axis=other_axes,
    bounds=_sum_bounds,
)
# The indices of the `count` largest entries, in descending order of value. Equal entries keep their order.
top_indices = Op(
    "ranking",  # The name in stored networks.
    _infer_top_indices,
    compute=_top_indices,
    axis=other_axes,
    bounds=lambda y, x: Bounds(0, largest_count(y.inputs[0].shape[y.attrs["axes"][0]]) - 1),
)
