"""Operators that rearrange numbers and compute none."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import numpy as np

from mslite_train.compiler.ir import Array, Bounds, DType, Op, Shape, Value, literal, require
from mslite_train.compiler.ops.pointwise import aligned_axis, cast, common_dtype, not_equal, union, where
from mslite_train.compiler.ops.reductions import axis_of, broadcast, other_axes, reduce_sum, with_sizes

_keeping = ContextVar("keeping", default=False)


@contextlib.contextmanager
def keeping_full_slices(keep: bool) -> Iterator[None]:
    """A table of positions that is read to its end keeps the slice, and the pad of its gradient, as at other sizes."""
    token = _keeping.set(keep)
    try:
        yield
    finally:
        _keeping.reset(token)


def _same(y: Value, x: Bounds, *_: Bounds) -> Bounds:
    return x


def _infer_reshape(x: Value, shape: Shape, **_: object) -> tuple[Shape, DType]:
    require(min(shape, default=0) >= 0 and math.prod(shape) == x.size, f"it cannot reshape {x.shape} to {shape}")
    return shape, x.dtype


def _reshape_axis(y: Value, position: int, axis: int) -> int | None:
    if added := y.attrs.get("added"):
        return [at for at in range(y.rank) if at not in added][axis]
    removed = y.attrs.get("removed")
    return None if not removed or axis in removed else axis - sum(at < axis for at in removed)


def _simplify_reshape(x: Value, shape: Shape, **hints: object) -> Value | None:
    if x.shape == shape:
        return x
    # Two reshapes of a batch stay two, since together they may no longer show where the batch lies.
    merges = x.op is reshape and (x.inputs[0].shape == shape or not x.depends_on_inputs)
    return reshape(x.inputs[0], shape=shape) if merges else None


# Hints: `added` and `removed` list the axes of size one, if that is all that changes. `inferred` is the axis whose size
# follows from the others, which often is the batch's.
reshape: Op = Op(
    "reshape",
    _infer_reshape,
    lambda x, shape, **hints: x.reshape(shape),
    lambda dy, y, x, **_: [reshape(dy, shape=x.shape)],
    _reshape_axis,
    _same,
    _simplify_reshape,
)


def view(x: Value, *sizes: int) -> Value:
    """A reshape in which one size may be -1."""
    if -1 not in sizes:
        return reshape(x, shape=sizes)
    rest = x.size // (-math.prod(sizes) or 1)
    require(sizes.count(-1) == 1, f"it cannot reshape {x.shape} to {sizes}")
    return reshape(x, shape=tuple(rest if size == -1 else size for size in sizes), inferred=sizes.index(-1))


def unsqueeze(x: Value, *axes: int) -> Value:
    rank, sizes = x.rank + len(axes), iter(x.shape)
    new = {axis_of(axis, rank) for axis in axes}
    require(len(new) == len(axes), "it names an axis twice")
    return reshape(x, shape=tuple(1 if at in new else next(sizes) for at in range(rank)), added=tuple(sorted(new)))


def squeeze(x: Value, *axes: int) -> Value:
    gone = {axis_of(axis, x.rank) for axis in axes}
    require(all(x.shape[axis] == 1 for axis in gone), f"it cannot squeeze the axes {axes} of {x.shape}")
    return reshape(x, shape=tuple(n for at, n in enumerate(x.shape) if at not in gone), removed=tuple(sorted(gone)))


def with_rank(x: Value, rank: int) -> Value:
    return unsqueeze(x, *range(rank - x.rank))


def inverse(order: Sequence[int]) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _infer_transpose(x: Value, order: Shape) -> tuple[Shape, DType]:
    require(sorted(order) == list(range(x.rank)), f"{order} is no order of {x.rank} axes")
    return tuple(x.shape[axis] for axis in order), x.dtype


def _simplify_transpose(x: Value, order: Shape) -> Value | None:
    if order == tuple(range(x.rank)):
        return x
    return permute(x.inputs[0], (x.attrs["order"][axis] for axis in order)) if x.op is transpose else None


transpose = Op(
    "transpose",
    _infer_transpose,
    lambda x, order: x.transpose(order),
    lambda dy, y, x, order: [permute(dy, inverse(order))],
    lambda y, position, axis: y.attrs["order"].index(axis),
    _same,
    _simplify_transpose,
)


def permute(x: Value, order: Iterable[int]) -> Value:
    return transpose(x, order=tuple(order))


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != axis_of(source, x.rank)]
    order.insert(axis_of(target, x.rank), axis_of(source, x.rank))
    return permute(x, order)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undoes broadcasting."""
    padded = (1,) * (x.rank - len(shape)) + shape
    return view(reduce_sum(x, axes=tuple(axis for axis, size in enumerate(padded) if size != x.shape[axis])), *shape)


def expand(x: Value, shape: Shape) -> Value:
    return broadcast(with_rank(x, len(shape)), shape=shape)


def full(shape: Shape, number: Any, dtype: DType) -> Value:
    return expand(literal(number, dtype), shape)


def _infer_concat(*parts: Value, axes: Shape) -> tuple[Shape, DType]:
    (axis,) = axes
    others = {(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts if part.size}
    require(len(others) <= 1, f"it cannot join the shapes {', '.join(str(part.shape) for part in parts)}")
    model = max(parts, key=lambda part: part.size)
    length = sum(part.shape[axis] for part in parts if part.rank == model.rank and (part.size or not model.size))
    return with_sizes(model.shape, axes, [length]), common_dtype(*parts)


def _simplify_concat(*parts: Value, axes: Shape) -> Value | None:
    filled = [part for part in parts if part.size]
    return filled[0] if len(filled) == 1 else concat(*filled, axes=axes) if len(filled) < len(parts) else None


def _concat_gradient(dy: Value, y: Value, *parts: Value, axes: Shape) -> list[Value]:
    return split(dy, axes[0], [part.shape[axes[0]] for part in parts])


concat = Op(
    "concat",
    _infer_concat,
    lambda *parts, axes: np.concatenate(parts, axes[0]),
    _concat_gradient,
    other_axes,
    union,
    _simplify_concat,
)


def join(parts: Sequence[Value], axis: int) -> Value:
    require(parts, "it has nothing to join")
    return concat(*parts, axes=(axis_of(axis, max(part.rank for part in parts)),))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return join([unsqueeze(part, axis) for part in parts], axis)


def _infer_crop(x: Value, axes: Shape, starts: Shape, sizes: Shape) -> tuple[Shape, DType]:
    fits = (0 <= start <= start + size <= x.shape[axis] for axis, start, size in zip(axes, starts, sizes, strict=True))
    require(all(fits), f"it cannot take {sizes} from {starts} on, along the axes {axes} of {x.shape}")
    return with_sizes(x.shape, axes, sizes), x.dtype


def _crop(x: Array, axes: Shape, starts: Shape, sizes: Shape) -> Array:
    ranges = {axis: slice(start, start + size) for axis, start, size in zip(axes, starts, sizes, strict=True)}
    return x[tuple(ranges.get(axis, slice(None)) for axis in range(x.ndim))]


def _simplify_crop(x: Value, axes: Shape, starts: Shape, sizes: Shape) -> Value | None:
    if with_sizes(x.shape, axes, sizes) == x.shape:
        is_table = not x.depends_on_inputs and x.literal_data is None and min(sizes, default=1) > 1
        return None if is_table and _keeping.get() else x
    if x.op is concat and x.attrs["axes"] == axes and len(x.inputs) <= 8:
        start = starts[0]
        for part in x.inputs:
            if 0 <= start <= part.shape[axes[0]] - sizes[0]:
                return narrow(part, axes[0], start, sizes[0])
            start -= part.shape[axes[0]]
    return None


def _crop_gradient(dy: Value, y: Value, x: Value, axes: Shape, starts: Shape, sizes: Shape) -> list[Value]:
    after = tuple(x.shape[axis] - start - size for axis, start, size in zip(axes, starts, sizes, strict=True))
    return [pad(dy, axes=axes, before=starts, after=after, fill=0)]


crop = Op("crop", _infer_crop, _crop, _crop_gradient, other_axes, _same, _simplify_crop)


def narrow(x: Value, axis: int, start: int, size: int) -> Value:
    return crop(x, axes=(axis_of(axis, x.rank),), starts=(start,), sizes=(size,))


def select(x: Value, axis: int, index: int) -> Value:
    return squeeze(narrow(x, axis, index, 1), axis)


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    require(sum(sizes) == x.shape[axis_of(axis, x.rank)], f"it cannot split axis {axis} of {x.shape} into {sizes}")
    return [narrow(x, axis, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]


def _infer_pad(x: Value, axes: Shape, before: Shape, after: Shape, fill: float) -> tuple[Shape, DType]:
    require(min(before + after, default=0) >= 0, "it has a negative pad")
    sizes = (x.shape[axis] + m + n for axis, m, n in zip(axes, before, after, strict=True))
    return with_sizes(x.shape, axes, sizes), x.dtype


def _pad(x: Array, axes: Shape, before: Shape, after: Shape, fill: float) -> Array:
    widths = dict(zip(axes, zip(before, after, strict=True), strict=True))
    return np.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], constant_values=fill)


pad = Op(
    "pad",
    _infer_pad,
    _pad,
    lambda dy, y, x, axes, before, **_: [crop(dy, axes=axes, starts=before, sizes=tuple(x.shape[a] for a in axes))],
    other_axes,
    lambda y, x: Bounds.around((x.low, x.high, y.attrs["fill"])),
    lambda x, before, after, **_: None if any(before + after) or (before and _keeping.get()) else x,
)


def padded(x: Value, widths: dict[int, tuple[int, int]], fill: float = 0) -> Value:
    """`widths` has what to add before and after along each axis. A negative width cuts."""
    for axis, (before, after) in widths.items():
        x = narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    axes = tuple(axis for axis, pair in widths.items() if max(pair) > 0)
    before_each, after_each = (tuple(max(widths[axis][side], 0) for axis in axes) for side in range(2))
    return pad(x, axes=axes, before=before_each, after=after_each, fill=fill)


def _infer_take(x: Value, indices: Value, axes: Shape, frozen: int | None = None) -> tuple[Shape, DType]:
    require(indices.dtype.kind in "iu" and indices.rank == 1, f"it needs whole numbers as indices, not {indices.dtype}")
    return with_sizes(x.shape, axes, indices.shape), x.dtype


def _simplify_take(x: Value, indices: Value, axes: Shape, frozen: int | None = None) -> Value | None:
    places = indices.literal_data
    in_a_row = places is not None and frozen is None and (np.diff(places) == 1).all()
    return narrow(x, axes[0], int(places[0]), len(places)) if places is not None and in_a_row else None


def _take_gradient(dy: Value, y: Value, x: Value, indices: Value, axes: Shape, frozen: int | None = None) -> list[Any]:
    if frozen is not None:
        dy = dy * view(cast(not_equal(indices, frozen), dtype=dy.dtype), -1, *[1] * (x.rank - axes[0] - 1))
    return [segment_sum(dy, indices, axes=axes, size=x.shape[axes[0]]), None]


# The indices are a list, and none is negative. The entry `frozen` of `x` gets no gradient.
take = Op(
    "take",
    _infer_take,
    lambda x, indices, axes, frozen=None: x.take(indices, axes[0]),
    _take_gradient,
    lambda y, position, axis: y.attrs["axes"][0] if position else other_axes(y, position, axis),
    _same,
    _simplify_take,
)


def _segment_sum(x: Array, indices: Array, axes: Shape, size: int) -> Array:
    total = np.zeros(with_sizes(x.shape, axes, [size]), x.dtype)
    np.add.at(np.moveaxis(total, axes[0], 0), indices, np.moveaxis(x, axes[0], 0))
    return total


# Adds each entry of `x` along an axis to the place that its index gives.
segment_sum = Op(
    "segment_sum",
    lambda x, indices, axes, size: (with_sizes(x.shape, axes, [size]), x.dtype),
    _segment_sum,
    lambda dy, y, x, indices, axes, size: (take(dy, indices, axes=axes), None),
    lambda y, position, axis: None if position else other_axes(y, position, axis),
    lambda y, x, indices: Bounds(min(x.low, 0) * y.inputs[1].size, max(x.high, 0) * y.inputs[1].size),
)


def flat_indices(indices: Value, axis: int, shape: Shape) -> Value:
    """For `take_along`: the list of the places in a flat array of that shape."""
    places = indices * math.prod(shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis:
            steps = np.arange(size, dtype=indices.dtype) * math.prod(shape[other + 1 :])
            places = places + steps.reshape(-1, *[1] * (indices.rank - other - 1))
    return view(places, -1)


def _infer_take_along(x: Value, indices: Value, axes: Shape) -> tuple[Shape, DType]:
    require(with_sizes(x.shape, axes, indices.shape[axes[0] :][:1]) == indices.shape, "its indices do not fit its data")
    return indices.shape, x.dtype


def _take_along_gradient(dy: Value, y: Value, x: Value, indices: Value, axes: Shape) -> tuple[Value, None]:
    total = segment_sum(view(dy, -1), flat_indices(indices, axes[0], x.shape), axes=(0,), size=x.size)
    return view(total, *x.shape), None


take_along = Op(
    "take_along",
    _infer_take_along,
    lambda x, indices, axes: np.take_along_axis(x, indices, axes[0]),
    _take_along_gradient,
    other_axes,
    _same,
)


def _last_places(indices: Array, size: int) -> Array:
    places = np.full(size, -1)
    np.maximum.at(places, indices, np.arange(len(indices)))
    return places


# For each number below `size`, where it last stands in a list, or -1.
last_positions = Op(
    "last_places",
    lambda indices, size: ((size,), indices.dtype),
    _last_places,
    bounds=lambda y, indices: Bounds(-1, y.inputs[0].size - 1),
)


def _infer_index(x: Value, size: int) -> tuple[Shape, DType]:
    require(x.dtype.kind in "iu", f"it needs whole numbers as indices, not {x.dtype}")
    if x.literal_data is not None and x.size:
        require(
            -size <= x.literal_data.min() and x.literal_data.max() < size,
            f"it has an index past an axis of size {size}",
        )
    return x.shape, x.dtype


# Says that its input indexes an axis of that size, and counts negative ones from the end.
index = Op(
    "index",
    _infer_index,
    lambda x, size: np.where(x < 0, x + size, x),
    axis=aligned_axis,
    bounds=lambda y, x: Bounds(0, y.attrs["size"] - 1),
    elementwise=True,
)


def wrap_negative_indices(x: Value, size: int) -> Value:
    """What `index` computes."""
    return where(x < 0, x + size, x)
