"""Gathers, scatters and slices as ONNX and NumPy have them, composed of the primitives in `lookups`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType

import numpy as np
from numpy.typing import ArrayLike

from mslite_train.compiler.ir import INT, Value, literal, require
from mslite_train.compiler.ir.sizes import Size, are_equal, ceil_divide, example_of, is_dynamic, larger, smaller
from mslite_train.compiler.ops.lookups import flat_indices, index, last_positions, segment_sum, take, take_along
from mslite_train.compiler.ops.movement import expand, join, narrow, select, unsqueeze, view
from mslite_train.compiler.ops.pointwise import add, cast, equal, maximum, minimum, multiply, where
from mslite_train.compiler.ops.reductions import normalize_axis, shape_along, top_indices
from mslite_train.compiler.ops.sizes import arange

_FAR = 2**30  # Exporters write a bound at least this far out for a slice that has none.
_SCATTER_REDUCTIONS: dict[str, Callable[..., Value]] = {"add": add, "mul": multiply, "max": maximum, "min": minimum}


def _normalize_indices(indices: Value, size: int) -> Value:
    """Return indices into an axis of that size as non-negative int32."""
    return cast(index(indices, size=size), dtype=INT)


def gather(x: Value, indices: Value, axis: int, frozen: int | None = None) -> Value:
    """Take entries along an axis, with indices of any shape. The entry at the index `frozen` gets no gradient."""
    axis = normalize_axis(axis, x.rank)
    entries = indices.size_entries
    if entries is not None and entries.size == 1 and frozen is None and is_dynamic([x.shape[axis], entries.item()]):
        position = entries.item()
        taken = narrow(x, axis, position + x.shape[axis] if position < 0 else position, 1)
        return view(taken, *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    index_vector = view(_normalize_indices(indices, x.shape[axis]), -1)
    taken = take(x, index_vector, axes=(axis,), frozen=frozen)
    return view(taken, *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def gather_at(x: Value, axis: int, indices: ArrayLike) -> Value:
    """Gather with constant indices."""
    return gather(x, literal(indices, INT), axis)


def slice_axis(x: Value, axis: int, part: slice) -> Value:
    """Apply a Python slice, with any step, along one axis."""
    length = x.shape[normalize_axis(axis, x.rank)]
    if is_dynamic([length, part.start, part.stop]):
        return _slice_dynamic_axis(x, axis, length, part)
    indices = range(length)[part]
    if indices.step != 1:
        return gather_at(x, axis, indices)
    return narrow(x, axis, indices[0] if indices else 0, len(indices))


def _slice_dynamic_axis(x: Value, axis: int, length: int, part: slice) -> Value:
    step = 1 if part.step is None else int(part.step)
    lowest, highest = (0, length) if step > 0 else (-1, length - 1)

    def position_of(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if abs(example_of(bound)) >= _FAR:
            return highest if example_of(bound) > 0 else lowest
        position = bound + length if bound < 0 else bound
        # A position table that is cut to a dynamic length gets a guard, and keeps that length as its own.
        if (
            isinstance(position, Size)
            and not isinstance(length, Size)
            and position.example <= highest
            and position <= highest
        ):
            return larger(position, lowest)
        return smaller(larger(position, lowest), highest)

    start = position_of(part.start, lowest if step > 0 else highest)
    stop = position_of(part.stop, highest if step > 0 else lowest)
    distance = stop - start if step > 0 else start - stop
    if distance <= 0:
        return narrow(x, axis, 0, 0)
    if step == 1:
        return narrow(x, axis, start, distance)
    indices = arange(ceil_divide(distance, abs(step))) * step + start
    return take(x, indices, axes=(normalize_axis(axis, x.rank),), frozen=None)


def basic_index(x: Value, key: Sequence[int | slice | EllipsisType | None]) -> Value:
    """Return `x[key]`, by the rules of NumPy's basic indexing."""
    ellipsis_rank = x.rank - sum(part is not None and part is not ... for part in key)
    axis = 0
    for part in key:
        if part is ...:
            axis += ellipsis_rank
        elif part is None:
            x = unsqueeze(x, axis)
            axis += 1
        elif isinstance(part, slice):
            x = slice_axis(x, axis, part)
            axis += 1
        else:
            length = x.shape[axis]
            if not -length <= part < length:
                raise IndexError(part)
            x = select(x, axis, part + length if part < 0 else part)
    return x


def tile(x: Value, repeats: Iterable[int]) -> Value:
    for axis, count in enumerate(repeats):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size == 1:
            x = expand(x, (*before, count, *after))
        elif count != 1:
            copies = expand(unsqueeze(x, axis), (*before, count, size, *after))
            x = view(copies, *before, count * size, *after)
    return x


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """Like `take_along`, but the indices may be negative, and shorter than `x` along the other axes."""
    axis = normalize_axis(axis, x.rank)
    require(indices.rank == x.rank, "its indices do not fit its data")
    for other in set(range(x.rank)) - {axis}:
        x = narrow(x, other, 0, indices.shape[other])
    return take_along(x, _normalize_indices(indices, x.shape[axis]), axes=(axis,))


def _ravel_coordinates(coordinates: Value, shape: tuple[int, ...]) -> Value:
    """Turn coordinates, which lie along the last axis, into offsets into the flattened shape."""
    require(coordinates.rank and coordinates.shape[-1] == len(shape) > 0, "its indices do not fit its data")
    offsets = _normalize_indices(select(coordinates, -1, 0), shape[0])
    for axis in range(1, len(shape)):
        offsets = offsets * shape[axis] + _normalize_indices(select(coordinates, -1, axis), shape[axis])
    return offsets


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """ONNX's GatherND, as one `take` from `x` with its batch axes and indexed axes flattened."""
    end = batch_axes + indices.shape[-1]
    batch_shape, indexed_shape, slice_shape = x.shape[:batch_axes], x.shape[batch_axes:end], x.shape[end:]
    require(are_equal(indices.shape[:batch_axes], batch_shape), "its indices do not fit its data")
    batch_size = math.prod(batch_shape)
    offsets = view(_ravel_coordinates(indices, indexed_shape), batch_size, -1)
    offsets = offsets + view(arange(batch_size), -1, 1) * math.prod(indexed_shape)
    taken = take(view(x, math.prod(x.shape[:end]), *slice_shape), view(offsets, -1), axes=(0,))
    return view(taken, *indices.shape[:-1], *slice_shape)


def _scatter(x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    """Write `updates[i]` to `x[indices[i]]`. Without a reduction, the last of several writes to one index wins."""
    size = x.shape[0]
    if not indices.size:
        return x
    if reduction == "add":
        return x + segment_sum(updates, indices, axes=(0,), size=size)
    if reduction == "none":
        # Each entry of the result is gathered from `x` or, if it is written, from the updates that are appended to it.
        writer = last_positions(indices, size=size)
        candidates = join([x, updates], 0)
        return take(candidates, where(writer < 0, arange(size), writer + size), axes=(0,))
    require(reduction in _SCATTER_REDUCTIONS, f"its reduction {reduction!r} is unknown")
    require(indices.literal_data is not None, f"its reduction {reduction!r} needs constant indices")
    assert indices.literal_data is not None
    combine = _SCATTER_REDUCTIONS[reduction]
    pending = np.arange(indices.size)
    while pending.size:  # Each round applies one of the pending updates to each index.
        targets, chosen = np.unique(indices.literal_data[pending], return_index=True)
        combined = combine(gather_at(x, 0, targets), gather_at(updates, 0, pending[chosen]))
        x = _scatter(x, literal(targets), combined, "none")
        pending = np.delete(pending, chosen)
    return x


def scatter_nd(x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    indexed_shape, slice_shape = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    require(are_equal(updates.shape, indices.shape[:-1] + slice_shape), "its updates do not fit its indices")
    offsets = view(_ravel_coordinates(indices, indexed_shape), -1)
    flat_x = view(x, math.prod(indexed_shape), *slice_shape)
    flat_updates = view(updates, offsets.size, *slice_shape)
    return view(_scatter(flat_x, offsets, flat_updates, reduction), *x.shape)


def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none") -> Value:
    axis = normalize_axis(axis, x.rank)
    fits = (
        indices.rank == x.rank
        and are_equal(indices.shape, updates.shape)
        and all(indices.shape[other] <= x.shape[other] for other in range(x.rank) if other != axis)
    )
    require(fits, "its indices do not fit its data")
    offsets = flat_indices(_normalize_indices(indices, x.shape[axis]), axis, x.shape)
    return view(_scatter(view(x, -1), offsets, view(updates, -1), reduction), *x.shape)


def one_hot(indices: Value, depth: int, axis: int, off: Value, on: Value) -> Value:
    """An index outside 0 to `depth` - 1 gives `off` throughout."""
    rank = indices.rank + 1
    axis = normalize_axis(axis, rank)
    classes = view(arange(depth, indices.dtype), *shape_along(axis, rank))
    return where(equal(unsqueeze(indices, axis), classes), on, off)


def top_k(x: Value, count: int, axis: int, *, largest: bool = True) -> tuple[Value, Value]:
    """Return the `count` largest or smallest values along an axis, sorted, and their indices."""
    axes = (normalize_axis(axis, x.rank),)
    keys = x if x.dtype.kind == "f" else cast(x, dtype=np.dtype(np.float64))
    indices = top_indices(keys if largest else -keys, axes=axes, count=count)
    return take_along(x, indices, axes=axes), indices
