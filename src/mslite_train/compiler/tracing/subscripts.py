"""The tracing rule for `x[key]`: NumPy's basic and advanced indexing, as slices and one gather."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import INT, Value, literal
from mslite_train.compiler.ir.sizes import Size, is_dynamic


def subscript(x: Value, key: Sequence[Any]) -> Value:
    """Return the elements of `x[key]` in order. The tracer then reshapes them, which adds the axes of any None."""
    parts = _with_literal_indices(key)
    ellipsis_rank = x.rank - sum(part is not None and part is not ... for part in parts)
    indices_by_axis: dict[int, Value] = {}
    axis = 0
    for part in parts:
        if part is ...:
            axis += ellipsis_rank
        elif isinstance(part, slice):
            x = ops.slice_axis(x, axis, part)
            axis += 1
        elif part is not None:
            indices_by_axis[axis] = part
            axis += 1
    if not indices_by_axis:
        return x
    # If the index arrays stand side by side in the key, their axes stay in place. Otherwise NumPy puts them first.
    positions = [position for position, part in enumerate(parts) if isinstance(part, Value)]
    are_adjacent = positions[-1] - positions[0] < len(positions)
    return _gather(x, indices_by_axis, result_axis=min(indices_by_axis) if are_adjacent else 0)


def _with_literal_indices(key: Sequence[Any]) -> list[Any]:
    """Turn integers and lists into literals, and a constant mask into an index literal for each of its axes."""
    parts: list[Any] = []
    for part in key:
        if part is None or part is ... or isinstance(part, slice | Value):
            parts.append(part)
            continue
        if isinstance(part, Size):
            parts.append(literal(part, INT))
            continue
        array = np.asarray(part)
        index_arrays = array.nonzero() if array.dtype == bool else [array]
        parts += [literal(indices, INT) for indices in index_arrays]
    return parts


def _gather(x: Value, indices_by_axis: dict[int, Value], result_axis: int) -> Value:
    """Merge the indexed axes into one at `result_axis`, and take from it with the combined indices."""
    if len(indices_by_axis) == 1 and is_dynamic(x.shape):
        ((axis, indices),) = indices_by_axis.items()
        return ops.gather(x, indices, axis)
    offsets = literal(0, INT)
    for axis, indices in indices_by_axis.items():
        offsets = offsets * x.shape[axis] + ops.index(indices, size=x.shape[axis])
    other_axes = [axis for axis in range(x.rank) if axis not in indices_by_axis]
    before, after = other_axes[:result_axis], other_axes[result_axis:]
    table = ops.permute(x, [*before, *indices_by_axis, *after])
    table = ops.view(table, *table.shape[:result_axis], -1, *(x.shape[axis] for axis in after))
    taken = ops.take(table, ops.view(offsets, -1), axes=(result_axis,))
    return ops.view(taken, *taken.shape[:result_axis], *offsets.shape, *taken.shape[result_axis + 1 :])
