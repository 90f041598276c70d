"""Scatters that write each place once. The kernels' threads would race for a place that is named twice."""

from __future__ import annotations

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import INT, Bounds, Phase, Value, literal, require


def _sorted(indices: Value, size: int) -> tuple[Value, Value]:
    """The order that brings equal indices together, and the indices in that order."""
    require(
        size <= 2**24 or indices.literal_data is not None, f"it scatters into {size} places, and the limit is {2**24}"
    )
    order = ops.top_indices(ops.cast(indices, dtype=np.dtype(float)), axes=(0,), count=indices.size)
    return order, ops.take(indices, order, axes=(0,))


def _last_of_each(keys: Value, size: int) -> Value:
    """`last_positions` of sorted keys. Those that another follows go to spare places."""
    is_last = ops.not_equal(keys, ops.join([ops.narrow(keys, 0, 1, keys.size - 1), literal([-1], INT)], 0))
    places = ops.where(is_last, keys, np.arange(size, size + keys.size, dtype=INT))
    return ops.narrow(ops.last_positions(places, size=size + keys.size), 0, 0, size)


def _looked_up(x: Value, axis: int, places: Value, fill: int) -> Value:
    """The place -1 gives `fill`."""
    first = ops.full(ops.with_sizes(x.shape, [axis], [1]), fill, x.dtype)
    return ops.take(ops.join([first, x], axis), places + 1, axes=(axis,))


def last_places(y: Value, known: Bounds, indices: Value) -> Value:
    order, keys = _sorted(indices, y.size)
    return _looked_up(order, 0, _last_of_each(keys, y.size), -1)


def segment_sum(y: Value, known: Bounds, x: Value, indices: Value) -> Value | None:
    """A library that trains has a sound kernel. Here, each round doubles the run of equal indices that a sum covers."""
    if y.phase is Phase.BACKWARD:
        return None
    (axis,), size, count = y.attrs["axes"], y.attrs["size"], indices.size
    order, keys = _sorted(indices, size)
    x, places = ops.take(x, order, axes=(axis,)), np.arange(count, dtype=INT)
    for shift in (2**n for n in range((count - 1).bit_length())):
        earlier = literal(np.maximum(places - shift, 0))
        same = ops.minimum(ops.equal(keys, ops.take(keys, earlier, axes=(0,))), places >= shift)
        if same.fill_value != 0:
            x = x + ops.where(ops.view(same, -1, *[1] * (x.rank - axis - 1)), ops.take(x, earlier, axes=(axis,)), 0)
    return _looked_up(x, axis, _last_of_each(keys, size), 0)
