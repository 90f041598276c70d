"""Workarounds for scatters, whose kernels' threads race for a position that the indices name twice.

The indices are sorted, so that equal ones are neighbours, and only the last of each run is written. `workarounds.py`
lists the two public functions in its table, and explains their arguments.
"""

from __future__ import annotations

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import INT, Bounds, Phase, Value, literal, require
from mslite_train.compiler.ir.sizes import example_of

_MAX_SIZE = 2**24  # Indices are sorted as float32, which is exact up to here.


def _sort_indices(indices: Value, size: int) -> tuple[Value, Value]:
    """Return the permutation that sorts the indices in descending order, and the sorted indices."""
    fits = size <= _MAX_SIZE or indices.literal_data is not None
    require(fits, f"it scatters into {size} positions, and the limit is {_MAX_SIZE}")
    order = ops.top_indices(ops.cast(indices, dtype=np.dtype(float)), axes=(0,), count=indices.size)
    return order, ops.take(indices, order, axes=(0,))


def _last_positions_of_sorted(sorted_indices: Value, size: int) -> Value:
    """Return for each number below `size` where it last occurs in `sorted_indices`, or -1.

    Each other occurrence is scattered to a spare position of its own past `size`, which is then cut off.
    """
    successors = ops.narrow(ops.join([sorted_indices, literal([-1], INT)], 0), 0, 1, sorted_indices.size)
    is_last = ops.not_equal(sorted_indices, successors)
    positions = ops.where(is_last, sorted_indices, ops.arange(sorted_indices.size) + size)
    return ops.narrow(ops.last_positions(positions, size=size + sorted_indices.size), 0, 0, size)


def _take_or_fill(x: Value, axis: int, positions: Value, fill: int) -> Value:
    """Gather along `axis`. The position -1 gives `fill`."""
    first = ops.full(ops.with_sizes(x.shape, [axis], [1]), fill, x.dtype)
    return ops.take(ops.join([first, x], axis), positions + 1, axes=(axis,))


def last_positions(y: Value, bounds: Bounds, indices: Value) -> Value:
    order, sorted_indices = _sort_indices(indices, y.size)
    return _take_or_fill(order, 0, _last_positions_of_sorted(sorted_indices, y.size), -1)


def segment_sum(y: Value, bounds: Bounds, x: Value, indices: Value) -> Value | None:
    """Sum the slices of `x` with equal indices by a parallel scan: each round doubles the run that a sum covers."""
    if y.phase is Phase.BACKWARD:
        return None  # A library that trains has a correct kernel.
    (axis,) = y.attrs["axes"]
    size = y.attrs["size"]
    count = indices.size
    rounds = (example_of(count) - 1).bit_length()
    require(count <= 2**rounds, "it scatters too many numbers")  # This leaves a guard if the count is dynamic.
    order, sorted_indices = _sort_indices(indices, size)
    x = ops.take(x, order, axes=(axis,))
    positions = ops.arange(count)
    for shift in (2**n for n in range(rounds)):
        earlier = ops.maximum(positions - shift, 0)
        has_same_index = ops.equal(sorted_indices, ops.take(sorted_indices, earlier, axes=(0,)))
        in_same_run = ops.minimum(has_same_index, positions >= shift)  # A logical and.
        if in_same_run.fill_value != 0:  # Skip a round whose mask is a literal that is false everywhere.
            x = x + ops.where(
                ops.view(in_same_run, -1, *[1] * (x.rank - axis - 1)), ops.take(x, earlier, axes=(axis,)), 0
            )
    return _take_or_fill(x, axis, _last_positions_of_sorted(sorted_indices, size), 0)
