"""The primitive operators that read or write by index. `indexing` composes the general gathers and scatters of them."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mslite_train.compiler.ir import INT, Array, Bounds, DType, Op, Shape, Value, literal, require
from mslite_train.compiler.ir.bounds import largest_count
from mslite_train.compiler.ir.sizes import are_equal, is_dynamic
from mslite_train.compiler.ops.movement import first_input_bounds, narrow, pad_or_crop, reshape, view
from mslite_train.compiler.ops.pointwise import add, aligned_axis, cast, not_equal, where
from mslite_train.compiler.ops.reductions import broadcast, other_axes, reduce_sum, shape_along, with_sizes
from mslite_train.compiler.ops.sizes import arange, iota

_MAX_READS_PER_INDEX = 4  # Up to here, a gradient is faster by gathering than by scattering.


def _infer_take(x: Value, indices: Value, axes: Shape, frozen: int | None = None) -> tuple[Shape, DType]:
    require(indices.dtype.kind in "iu" and indices.rank == 1, f"it needs whole numbers as indices, not {indices.dtype}")
    return with_sizes(x.shape, axes, indices.shape), x.dtype


def _simplify_take(x: Value, indices: Value, axes: Shape, frozen: int | None = None) -> Value | None:
    """Constant, consecutive indices are a slice."""
    if indices.op is iota and frozen is None:
        return narrow(x, axes[0], 0, indices.size)
    data = indices.literal_data
    if data is not None and frozen is None and (np.diff(data) == 1).all():
        return narrow(x, axes[0], int(data[0]), len(data))
    return None


def _take_gradient(dy: Value, y: Value, x: Value, indices: Value, axes: Shape, frozen: int | None = None) -> list[Any]:
    if frozen is not None:
        is_trained = cast(not_equal(indices, frozen), dtype=dy.dtype)
        dy = dy * view(is_trained, *shape_along(axes[0], x.rank))
    (axis,) = axes
    readers = _readers_by_position(indices, x.shape[axis])
    if readers is None:
        return [segment_sum(dy, indices, axes=axes, size=x.shape[axis]), None]
    if readers.max() == indices.size:
        dy = pad_or_crop(dy, {axis: (0, 1)})
    terms = take(dy, literal(readers.ravel(), INT), axes=axes)
    by_reader = view(terms, math.prod(x.shape[:axis]), len(readers), math.prod(x.shape[axis:]))
    return [view(reduce_sum(by_reader, axes=(1,)), *x.shape), None]


def _readers_by_position(indices: Value, size: int) -> Array | None:
    """Invert constant indices, such as a resize's. Column i lists where i occurs, and is filled up with their count.

    Returns None if the indices are not constant, or if the table would be mostly filling.
    """
    data = indices.literal_data
    if data is None or not data.size or is_dynamic(size):
        return None
    counts = np.bincount(data.astype(int), minlength=size)
    if int(counts.max()) * size > _MAX_READS_PER_INDEX * data.size:
        return None
    order = np.argsort(data, kind="stable")
    earlier_occurrences = np.arange(data.size) - np.repeat(counts.cumsum() - counts, counts)
    readers = np.full((counts.max(), size), data.size)
    readers[earlier_occurrences, data[order]] = order
    return readers


def _take_axis(y: Value, position: int, axis: int) -> int | None:
    is_indices = position == 1
    return y.attrs["axes"][0] if is_indices else other_axes(y, position, axis)


# NumPy's `take` along one axis, with a vector of non-negative indices. The entry of `x` at the index `frozen` gets no
# gradient, like an embedding's `padding_idx`.
take = Op(
    "take",
    _infer_take,
    compute=lambda x, indices, axes, frozen=None: x.take(indices, axes[0]),
    gradient=_take_gradient,
    axis=_take_axis,
    bounds=first_input_bounds,
    simplify=_simplify_take,
    on_sizes=lambda x, indices, axes, frozen=None: x.take(indices.astype(int), axes[0]),
)


def _segment_sum(x: Array, indices: Array, axes: Shape, size: int) -> Array:
    total = np.zeros(with_sizes(x.shape, axes, [size]), x.dtype)
    np.add.at(np.moveaxis(total, axes[0], 0), indices, np.moveaxis(x, axes[0], 0))
    return total


def _segment_sum_bounds(y: Value, x: Bounds, indices: Bounds) -> Bounds:
    count = largest_count(y.inputs[1].size)
    return Bounds(min(x.low, 0) * count, max(x.high, 0) * count)


# A scatter-add along one axis: entry i of `x` is added to entry `indices[i]` of `size` zeros.
segment_sum = Op(
    "segment_sum",
    lambda x, indices, axes, size: (with_sizes(x.shape, axes, [size]), x.dtype),
    compute=_segment_sum,
    gradient=lambda dy, y, x, indices, axes, size: (take(dy, indices, axes=axes), None),
    axis=lambda y, position, axis: other_axes(y, position, axis) if position == 0 else None,
    bounds=_segment_sum_bounds,
)


def flat_indices(indices: Value, axis: int, shape: Shape) -> Value:
    """Turn the indices of a `take_along` into a vector of offsets into the flattened array of that shape."""
    offsets = indices * math.prod(shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis:
            starts = arange(size, indices.dtype) * math.prod(shape[other + 1 :])
            offsets = offsets + view(starts, *shape_along(other, indices.rank))
    return view(offsets, -1)


def _infer_take_along(x: Value, indices: Value, axes: Shape) -> tuple[Shape, DType]:
    """The indices have the shape of `x`, except along the axis."""
    (axis,) = axes
    expected = with_sizes(x.shape, axes, indices.shape[axis : axis + 1])
    require(are_equal(indices.shape, expected), "its indices do not fit its data")
    return indices.shape, x.dtype


def _take_along_gradient(dy: Value, y: Value, x: Value, indices: Value, axes: Shape) -> tuple[Value, None]:
    total = segment_sum(view(dy, -1), flat_indices(indices, axes[0], x.shape), axes=(0,), size=x.size)
    return view(total, *x.shape), None


take_along = Op(
    "take_along",
    _infer_take_along,
    compute=lambda x, indices, axes: np.take_along_axis(x, indices, axes[0]),
    gradient=_take_along_gradient,
    axis=other_axes,
    bounds=first_input_bounds,
)


def _last_positions(indices: Array, size: int) -> Array:
    positions = np.full(size, -1)
    np.maximum.at(positions, indices, np.arange(len(indices)))
    return positions


# Entry i of the result is the position at which i last occurs in a vector of indices, or -1. This turns a scatter that
# overwrites into a gather.
last_positions = Op(
    "last_places",  # The name in stored networks.
    lambda indices, size: ((size,), indices.dtype),
    compute=_last_positions,
    bounds=lambda y, indices: Bounds(-1, largest_count(y.inputs[0].size) - 1),
)


def _infer_index(x: Value, size: int) -> tuple[Shape, DType]:
    require(x.dtype.kind in "iu", f"it needs whole numbers as indices, not {x.dtype}")
    data = x.literal_data
    if data is not None and x.size:
        require(-size <= int(data.min()) and int(data.max()) < size, f"it has an index past an axis of size {size}")
    elif x.is_size_constant and (last := _last_of_range(x)) is not None:
        require(last < size, f"it has an index past an axis of size {size}")
    return x.shape, x.dtype


def _last_of_range(x: Value) -> int | None:
    """Return the largest element of `x`, if it is a range of positions that may be shifted and rearranged."""
    shift = 0
    while x.op in (reshape, broadcast, cast, add):
        if x.op is add:
            fill = x.inputs[1].fill_value
            if fill is None:
                return None
            shift += int(fill)
        x = x.inputs[0]
    return x.size - 1 + shift if x.op is iota else None


def _simplify_index(x: Value, size: int) -> Value | None:
    """Indices that are known not to be negative need no wrapping, and no input's range follows from them."""
    data = x.literal_data
    is_plain_literal = data is not None and is_dynamic(size) and data.min() >= 0
    return x if is_plain_literal or x.op is iota else None


# Marks its input as indices into an axis of that `size`, and makes negative indices count from the end. The mark tells
# later stages which range a model's integer input must stay in.
index = Op(
    "index",
    _infer_index,
    compute=lambda x, size: np.where(x < 0, x + size, x),
    axis=aligned_axis,
    bounds=lambda y, x: Bounds(0, largest_count(y.attrs["size"]) - 1),
    simplify=_simplify_index,
    on_sizes=lambda x, size: np.frompyfunc(lambda i: i + size if i < 0 else i, 1, 1)(x),
    elementwise=True,
)


def wrap_negative_indices(x: Value, size: int) -> Value:
    """Return the decomposition of `index`, for backends."""
    return where(x < 0, x + size, x)
