"""Where the numbers of a sparse tensor belong."""

from __future__ import annotations

import math

import numpy as np

from mslite_train.compiler.ir import Array, Shape, require
from mslite_train.formats.flatbuffer import Table
from mslite_train.limits import MAX_TENSOR_BYTES

_DENSE, _COMPRESSED = 0, 1


def stored_places(name: str, shape: Shape, sparsity: Table) -> Array:
    """For each stored number, its place in the flattened tensor.

    The file goes through the tensor's axes, and then through those of a block, in an order of its own. Each such level
    is dense, or lists the entries that it has for each entry of the level before it.
    """
    damaged = f"it is damaged: the indices of its sparse tensor {name!r} do not fit the shape {shape}"
    size, rank = math.prod(shape), len(shape)
    require(
        4 * size <= MAX_TENSOR_BYTES, f"its tensor {name!r} takes {4 * size} bytes, and the limit is {MAX_TENSOR_BYTES}"
    )
    order, blocked, levels = (sparsity[key] or () for key in ("order", "block_axes", "levels"))
    require(sorted(order) == [*range(rank + len(blocked))] and len(levels) == len(order), damaged)

    lengths, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for number, axis in enumerate(blocked):
        block = levels[order.index(rank + number)]["size"]
        require(0 <= axis < rank and block > 0 and not lengths[axis] % block, damaged)
        lengths.append(block)
        strides.append(strides[axis])
        lengths[axis] //= block
        strides[axis] *= block

    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        require(len(places) <= size and level["format"] in (_DENSE, _COMPRESSED), damaged)
        if level["format"] == _DENSE:
            require(level["size"] == lengths[axis] and len(places) * lengths[axis] <= size, damaged)
            places = (places[:, None] + np.arange(lengths[axis]) * strides[axis]).ravel()
            continue
        segments, indices = (_listed(level[key]) for key in ("segments", "indices"))
        counts = np.diff(segments)
        require(len(segments) == len(places) + 1 and segments[0] == 0 and segments[-1] == len(indices), damaged)
        require((counts >= 0).all() and ((indices >= 0) & (indices < lengths[axis])).all(), damaged)
        places = places.repeat(counts) + indices * strides[axis]
    return places


def _listed(vector: Table | None) -> Array:
    return np.array(vector["values"] or () if vector else (), np.int64)
