"""Operators that move elements without arithmetic: reshape, transpose, concat, crop and pad.

Each primitive is followed by the functions that call it in a more convenient way, named as in PyTorch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from mslite_train.compiler.ir import Array, Bounds, DType, Op, Shape, Value, literal, require
from mslite_train.compiler.ir.sizes import are_equal, example_of, larger, lower_bound, smaller
from mslite_train.compiler.ops.pointwise import common_dtype, negative, union
from mslite_train.compiler.ops.reductions import broadcast, normalize_axis, other_axes, reduce_sum, with_sizes
from mslite_train.errors import ModelError

_MAX_CONCAT_PARTS_SEARCHED = 8  # Keeps the slices of a long concat, such as an unrolled RNN's, from quadratic time.


def first_input_bounds(y: Value, x: Bounds, *_: Bounds) -> Bounds:
    """The `bounds` rule of an operator whose elements all come from its first input."""
    return x


def _infer_reshape(x: Value, shape: Shape, **_: object) -> tuple[Shape, DType]:
    fits = all(size >= 0 for size in shape) and are_equal([math.prod(shape)], [x.size])
    if not fits:
        raise ModelError(f"it cannot reshape {x.shape} to {shape}")
    return shape, x.dtype


def _reshape_axis(y: Value, position: int, axis: int) -> int | None:
    """An axis can be followed only through a reshape that just adds or removes axes of size one."""
    if added := y.attrs.get("added"):
        original_axes = [other for other in range(y.rank) if other not in added]
        return original_axes[axis]
    removed = y.attrs.get("removed")
    if not removed or axis in removed:
        return None
    return axis - sum(other < axis for other in removed)


def _simplify_reshape(x: Value, shape: Shape, **hints: object) -> Value | None:
    if x.shape == shape:
        return x
    # Two reshapes of data merge only if they cancel out. A merged one might no longer show where the batch axis goes.
    if x.op is reshape and (x.inputs[0].shape == shape or not x.depends_on_inputs):
        return reshape(x.inputs[0], shape=shape)
    return None


# Three optional attributes are hints for following the batch axis. `added` and `removed` list axes of size one, if that
# is all that changes. `inferred` is the axis whose size was given as -1, which often is the batch axis.
reshape: Op = Op(
    "reshape",
    _infer_reshape,
    compute=lambda x, shape, **hints: x.reshape(shape),
    gradient=lambda dy, y, x, **_: [reshape(dy, shape=x.shape)],
    axis=_reshape_axis,
    bounds=first_input_bounds,
    simplify=_simplify_reshape,
    on_sizes=lambda x, shape, **hints: x.reshape(shape),
)


def view(x: Value, *sizes: int) -> Value:
    """Reshape `x`. One size may be -1, and is then inferred."""
    if -1 not in sizes:
        return reshape(x, shape=sizes)
    require(sizes.count(-1) == 1, f"it cannot reshape {x.shape} to {sizes}")
    known_size = math.prod(size for size in sizes if size != -1)
    inferred_size = x.size if known_size == 0 else x.size // known_size
    shape = tuple(inferred_size if size == -1 else size for size in sizes)
    return reshape(x, shape=shape, inferred=sizes.index(-1))


def unsqueeze(x: Value, *axes: int) -> Value:
    """Insert axes of size one. `axes` are their positions in the result."""
    rank = x.rank + len(axes)
    added = {normalize_axis(axis, rank) for axis in axes}
    require(len(added) == len(axes), "it names an axis twice")
    old_sizes = iter(x.shape)
    shape = tuple(1 if axis in added else next(old_sizes) for axis in range(rank))
    return reshape(x, shape=shape, added=tuple(sorted(added)))


def squeeze(x: Value, *axes: int) -> Value:
    removed = {normalize_axis(axis, x.rank) for axis in axes}
    if not all(are_equal([x.shape[axis]], [1]) for axis in removed):
        raise ModelError(f"it cannot squeeze the axes {axes} of {x.shape}")
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in removed)
    return reshape(x, shape=shape, removed=tuple(sorted(removed)))


def with_rank(x: Value, rank: int) -> Value:
    """Add leading axes of size one, up to that rank."""
    return unsqueeze(x, *range(rank - x.rank))


def inverse_permutation(order: Sequence[int]) -> Shape:
    """Return the permutation that undoes `order`."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _infer_transpose(x: Value, order: Shape) -> tuple[Shape, DType]:
    require(sorted(order) == list(range(x.rank)), f"{order} is no order of {x.rank} axes")
    return tuple(x.shape[axis] for axis in order), x.dtype


def _simplify_transpose(x: Value, order: Shape) -> Value | None:
    if order == tuple(range(x.rank)):
        return x
    if x.op is transpose:
        return permute(x.inputs[0], (x.attrs["order"][axis] for axis in order))
    return None


transpose = Op(
    "transpose",
    _infer_transpose,
    compute=lambda x, order: x.transpose(order),
    gradient=lambda dy, y, x, order: [permute(dy, inverse_permutation(order))],
    axis=lambda y, position, axis: y.attrs["order"].index(axis),
    bounds=first_input_bounds,
    simplify=_simplify_transpose,
    on_sizes=lambda x, order: x.transpose(order),
)


def permute(x: Value, order: Iterable[int]) -> Value:
    return transpose(x, order=tuple(order))


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != normalize_axis(source, x.rank)]
    order.insert(normalize_axis(target, x.rank), normalize_axis(source, x.rank))
    return permute(x, order)


def sum_to(x: Value, shape: Shape) -> Value:
    """Sum `x` over the axes along which `shape` was broadcast to it. This is the gradient of broadcasting."""
    aligned_shape = (1,) * (x.rank - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(aligned_shape) if size == 1 and x.shape[axis] != 1)
    if axes and x.op is negative:  # The sum has fewer numbers to negate.
        return -sum_to(x.inputs[0], shape)
    return view(reduce_sum(x, axes=axes), *shape)


def expand(x: Value, shape: Shape) -> Value:
    """Broadcast `x` to a shape of the same or a higher rank."""
    return broadcast(with_rank(x, len(shape)), shape=shape)


def full(shape: Shape, number: Any, dtype: DType) -> Value:
    return expand(literal(number, dtype), shape)


def _infer_concat(*parts: Value, axes: Shape) -> tuple[Shape, DType]:
    """An empty part may have any shape, and is ignored unless all parts are empty."""
    (axis,) = axes
    largest = max(parts, key=lambda part: example_of(part.size))
    for shape in dict.fromkeys(part.shape for part in parts if part.size):
        if not are_equal(with_sizes(shape, axes, [0]), with_sizes(largest.shape, axes, [0])):
            raise ModelError(f"it cannot join the shapes {', '.join(str(part.shape) for part in parts)}")
    counted = [part for part in parts if part.rank == largest.rank and (part.size or not largest.size)]
    length = sum(part.shape[axis] for part in counted)
    return with_sizes(largest.shape, axes, [length]), common_dtype(*parts)


def _simplify_concat(*parts: Value, axes: Shape) -> Value | None:
    nonempty = [part for part in parts if part.size]
    if len(nonempty) == 1:
        return nonempty[0]
    if len(nonempty) < len(parts):
        return concat(*nonempty, axes=axes)
    return None


def _concat_gradient(dy: Value, y: Value, *parts: Value, axes: Shape) -> list[Value]:
    return split(dy, axes[0], [part.shape[axes[0]] for part in parts])


concat = Op(
    "concat",
    _infer_concat,
    compute=lambda *parts, axes: np.concatenate(parts, axes[0]),
    gradient=_concat_gradient,
    axis=other_axes,
    bounds=union,
    simplify=_simplify_concat,
    on_sizes=lambda *parts, axes: np.concatenate(parts, axes[0]),
)


def join(parts: Sequence[Value], axis: int) -> Value:
    """Concatenate along an axis, which may be negative."""
    require(parts, "it has nothing to join")
    return concat(*parts, axes=(normalize_axis(axis, max(part.rank for part in parts)),))


def stack(parts: Sequence[Value], axis: int) -> Value:
    return join([unsqueeze(part, axis) for part in parts], axis)


def _infer_crop(x: Value, axes: Shape, starts: Shape, sizes: Shape) -> tuple[Shape, DType]:
    fits = (0 <= start <= start + size <= x.shape[axis] for axis, start, size in zip(axes, starts, sizes, strict=True))
    if not all(fits):
        raise ModelError(f"it cannot take {sizes} from {starts} on, along the axes {axes} of {x.shape}")
    return with_sizes(x.shape, axes, sizes), x.dtype


def _crop(x: Array, axes: Shape, starts: Shape, sizes: Shape) -> Array:
    slices = {axis: slice(start, start + size) for axis, start, size in zip(axes, starts, sizes, strict=True)}
    return x[tuple(slices.get(axis, slice(None)) for axis in range(x.ndim))]


def _simplify_crop(x: Value, axes: Shape, starts: Shape, sizes: Shape) -> Value | None:
    """Drop a crop that takes everything. A crop that lies within one part of a concat reads that part directly."""
    if with_sizes(x.shape, axes, sizes) == x.shape:
        return x
    if x.op is concat and x.attrs["axes"] == axes and len(x.inputs) <= _MAX_CONCAT_PARTS_SEARCHED:
        start = starts[0]
        for part in x.inputs:
            if lower_bound(start) >= 0 and lower_bound(part.shape[axes[0]] - sizes[0] - start) >= 0:
                return narrow(part, axes[0], start, sizes[0])
            start -= part.shape[axes[0]]
    return None


def _crop_gradient(dy: Value, y: Value, x: Value, axes: Shape, starts: Shape, sizes: Shape) -> list[Value]:
    after = tuple(x.shape[axis] - start - size for axis, start, size in zip(axes, starts, sizes, strict=True))
    return [pad(dy, axes=axes, before=starts, after=after, fill=0)]


# A slice with a step of one. `starts` and `sizes` have an entry for each of `axes`.
crop = Op(
    "crop",
    _infer_crop,
    compute=_crop,
    gradient=_crop_gradient,
    axis=other_axes,
    bounds=first_input_bounds,
    simplify=_simplify_crop,
    on_sizes=_crop,
)


def narrow(x: Value, axis: int, start: int, size: int) -> Value:
    return crop(x, axes=(normalize_axis(axis, x.rank),), starts=(start,), sizes=(size,))


def select(x: Value, axis: int, index: int) -> Value:
    """Take one entry along an axis, and drop the axis."""
    return squeeze(narrow(x, axis, index, 1), axis)


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    require(
        are_equal([sum(sizes)], [x.shape[normalize_axis(axis, x.rank)]]),
        f"it cannot split axis {axis} of {x.shape} into {sizes}",
    )
    return [narrow(x, axis, end - size, size) for end, size in zip(accumulate(sizes), sizes, strict=True)]


def _infer_pad(x: Value, axes: Shape, before: Shape, after: Shape, fill: float) -> tuple[Shape, DType]:
    require(all(width >= 0 for width in before + after), "it has a negative pad")
    sizes = (x.shape[axis] + m + n for axis, m, n in zip(axes, before, after, strict=True))
    return with_sizes(x.shape, axes, sizes), x.dtype


def _pad(x: Array, axes: Shape, before: Shape, after: Shape, fill: float) -> Array:
    widths = {axis: (m, n) for axis, m, n in zip(axes, before, after, strict=True)}
    return np.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], constant_values=fill)


def _pad_gradient(dy: Value, y: Value, x: Value, axes: Shape, before: Shape, **_: object) -> list[Value]:
    return [crop(dy, axes=axes, starts=before, sizes=tuple(x.shape[axis] for axis in axes))]


def _simplify_pad(x: Value, axes: Shape, before: Shape, after: Shape, fill: float) -> Value | None:
    return x if all(width == 0 for width in before + after) else None


# Pads with the constant `fill`. `before` and `after` have a width for each of `axes`.
pad = Op(
    "pad",
    _infer_pad,
    compute=_pad,
    gradient=_pad_gradient,
    axis=other_axes,
    bounds=lambda y, x: Bounds.enclosing((x.low, x.high, y.attrs["fill"])),
    simplify=_simplify_pad,
)


def pad_or_crop(x: Value, widths: dict[int, tuple[int, int]], fill: float = 0) -> Value:
    """Pad each axis in `widths` by its `(before, after)`. A negative width crops instead."""
    for axis, (before, after) in widths.items():
        x = narrow(x, axis, larger(-before, 0), x.shape[axis] + smaller(before, 0) + smaller(after, 0))
    growing = {axis: pair for axis, pair in widths.items() if larger(larger(*pair), 0) != 0}
    return pad(
        x,
        axes=tuple(growing),
        before=tuple(larger(before, 0) for before, _ in growing.values()),
        after=tuple(larger(after, 0) for _, after in growing.values()),
        fill=fill,
    )
