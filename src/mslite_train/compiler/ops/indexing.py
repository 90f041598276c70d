"""Look-ups and scatters, as compositions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from types import EllipsisType

import numpy as np
from numpy.typing import ArrayLike

from mslite_train.compiler.ir import INT, Value, literal, require
from mslite_train.compiler.ops.movement import (
    expand,
    flat_indices,
    index,
    join,
    last_positions,
    narrow,
    segment_sum,
    select,
    take,
    take_along,
    unsqueeze,
    view,
)
from mslite_train.compiler.ops.pointwise import add, cast, equal, maximum, minimum, multiply, where
from mslite_train.compiler.ops.reductions import axis_of, top_indices

_COMBINE: dict[str, Callable[..., Value]] = {"add": add, "mul": multiply, "max": maximum, "min": minimum}


def _places(indices: Value, size: int) -> Value:
    return cast(index(indices, size=size), dtype=INT)


def gather(x: Value, indices: Value, axis: int, frozen: int | None = None) -> Value:
    axis = axis_of(axis, x.rank)
    taken = take(x, view(_places(indices, x.shape[axis]), -1), axes=(axis,), frozen=frozen)
    return view(taken, *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def gather_at(x: Value, axis: int, places: ArrayLike) -> Value:
    return gather(x, literal(places, INT), axis)


def sliced(x: Value, axis: int, part: slice) -> Value:
    places = range(x.shape[axis_of(axis, x.rank)])[part]
    return narrow(x, axis, places[0] if places else 0, len(places)) if places.step == 1 else gather_at(x, axis, places)


def subscripted(x: Value, key: Sequence[int | slice | EllipsisType | None]) -> Value:
    """NumPy's basic indexing."""
    axis, spare = 0, x.rank - sum(part is not None and part is not ... for part in key)
    for part in key:
        if part is None:
            x = unsqueeze(x, axis)
        elif isinstance(part, slice):
            x = sliced(x, axis, part)
        elif part is not ...:
            x = select(x, axis, range(x.shape[axis])[part])
        axis += spare if part is ... else part is None or isinstance(part, slice)
    return x


def tile(x: Value, repeats: Iterable[int]) -> Value:
    for axis, count in enumerate(repeats):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if size == 1:
            x = expand(x, (*before, count, *after))
        elif count != 1:
            x = view(expand(unsqueeze(x, axis), (*before, count, size, *after)), *before, count * size, *after)
    return x


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    axis = axis_of(axis, x.rank)
    require(indices.rank == x.rank, "its indices do not fit its data")
    for other in set(range(x.rank)) - {axis}:
        x = narrow(x, other, 0, indices.shape[other])
    return take_along(x, _places(indices, x.shape[axis]), axes=(axis,))


def _row_numbers(indices: Value, sizes: tuple[int, ...]) -> Value:
    """The last axis of `indices` has a place along each of some axes. This gives the place in them all as one axis."""
    require(indices.rank and indices.shape[-1] == len(sizes) > 0, "its indices do not fit its data")
    rows = _places(select(indices, -1, 0), sizes[0])
    for at, size in enumerate(sizes[1:], 1):
        rows = rows * size + _places(select(indices, -1, at), size)
    return rows


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    end = batch_axes + indices.shape[-1]
    batch, indexed, rest = x.shape[:batch_axes], x.shape[batch_axes:end], x.shape[end:]
    require(indices.shape[:batch_axes] == batch, "its indices do not fit its data")
    rows = view(_row_numbers(indices, indexed), math.prod(batch), -1)
    rows = rows + np.arange(math.prod(batch), dtype=INT)[:, None] * math.prod(indexed)
    taken = take(view(x, math.prod(x.shape[:end]), *rest), view(rows, -1), axes=(0,))
    return view(taken, *indices.shape[:-1], *rest)


def _scatter(x: Value, rows: Value, updates: Value, reduction: str) -> Value:
    """Along the first axis. Where a row is written twice without a reduction, the last one stays."""
    count = x.shape[0]
    if not rows.size:
        return x
    if reduction == "add":
        return x + segment_sum(updates, rows, axes=(0,), size=count)
    if reduction == "none":
        source = last_positions(rows, size=count)
        return take(join([x, updates], 0), where(source < 0, np.arange(count, dtype=INT), source + count), axes=(0,))
    require(reduction in _COMBINE, f"its reduction {reduction!r} is unknown")
    require(rows.literal_data is not None, f"its reduction {reduction!r} needs constant indices")
    assert rows.literal_data is not None
    waiting = np.arange(rows.size)
    while waiting.size:  # Each round writes a row once at most.
        places, firsts = np.unique(rows.literal_data[waiting], return_index=True)
        combined = _COMBINE[reduction](gather_at(x, 0, places), gather_at(updates, 0, waiting[firsts]))
        x, waiting = _scatter(x, literal(places), combined, "none"), np.delete(waiting, firsts)
    return x


def scatter_nd(x: Value, indices: Value, updates: Value, reduction: str = "none") -> Value:
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    require(updates.shape == indices.shape[:-1] + rest, "its updates do not fit its indices")
    rows = view(_row_numbers(indices, indexed), -1)
    return view(
        _scatter(view(x, math.prod(indexed), *rest), rows, view(updates, rows.size, *rest), reduction), *x.shape
    )


def scatter_elements(x: Value, indices: Value, updates: Value, axis: int, reduction: str = "none") -> Value:
    axis = axis_of(axis, x.rank)
    inside = all(m <= n for at, (m, n) in enumerate(zip(indices.shape, x.shape, strict=False)) if at != axis)
    require(inside and indices.shape == updates.shape and indices.rank == x.rank, "its indices do not fit its data")
    rows = flat_indices(_places(indices, x.shape[axis]), axis, x.shape)
    return view(_scatter(view(x, -1), rows, view(updates, -1), reduction), *x.shape)


def one_hot(indices: Value, depth: int, axis: int, off: Value, on: Value) -> Value:
    """An index outside 0 to `depth` - 1 gives `off` throughout."""
    axis = axis_of(axis, indices.rank + 1)
    classes = np.arange(depth, dtype=indices.dtype).reshape(-1, *[1] * (indices.rank - axis))
    return where(equal(unsqueeze(indices, axis), classes), on, off)


def top_k(x: Value, count: int, axis: int, *, largest: bool = True) -> tuple[Value, Value]:
    """The values and their places."""
    axes = (axis_of(axis, x.rank),)
    keys = x if x.dtype.kind == "f" else cast(x, dtype=np.dtype(np.float64))
    places = top_indices(keys if largest else -keys, axes=axes, count=count)
    return take_along(x, places, axes=axes), places
