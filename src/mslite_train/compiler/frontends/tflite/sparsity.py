"""Decodes TFLite's format for sparse tensors, which says where in the dense tensor each stored number belongs.

The format goes through the tensor's axes, and then through those of a block, in an order that the file states. Each
such level is either dense, or compressed like a CSR matrix: it lists its entries for each entry of the level before.
"""

from __future__ import annotations

import math

import numpy as np

from mslite_train.compiler.ir import FLOAT, Array, Shape, require
from mslite_train.formats.flatbuffer import Table
from mslite_train.limits import MAX_TENSOR_BYTES

_DENSE = 0
_COMPRESSED = 1


def dense_indices(name: str, shape: Shape, sparsity: Table) -> Array:
    """Return each stored number's index in the flattened dense tensor."""
    damaged = f"it is damaged: the indices of its sparse tensor {name!r} do not fit the shape {shape}"
    size = math.prod(shape)
    rank = len(shape)
    byte_count = FLOAT.itemsize * size
    require(
        byte_count <= MAX_TENSOR_BYTES,
        f"its tensor {name!r} takes {byte_count} bytes, and the limit is {MAX_TENSOR_BYTES}",
    )
    order, block_axes, levels = (sparsity[key] or () for key in ("order", "block_axes", "levels"))
    require(sorted(order) == list(range(rank + len(block_axes))) and len(levels) == len(order), damaged)

    # An axis with blocks becomes two: one that counts the blocks, and a new last one within a block.
    lengths = list(shape)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for new_axis, axis in enumerate(block_axes, rank):
        block_size = levels[order.index(new_axis)]["size"]
        require(0 <= axis < rank and block_size > 0 and lengths[axis] % block_size == 0, damaged)
        lengths.append(block_size)
        strides.append(strides[axis])
        lengths[axis] //= block_size
        strides[axis] *= block_size

    offsets = np.zeros(1, np.int64)  # Where each entry of the levels so far starts.
    for axis, level in zip(order, levels, strict=True):
        require(len(offsets) <= size and level["format"] in (_DENSE, _COMPRESSED), damaged)
        if level["format"] == _DENSE:
            require(level["size"] == lengths[axis] and len(offsets) * lengths[axis] <= size, damaged)
            offsets = (offsets[:, None] + np.arange(lengths[axis]) * strides[axis]).ravel()
            continue
        segments = _index_array(level["segments"])
        indices = _index_array(level["indices"])
        counts = np.diff(segments)
        require(len(segments) == len(offsets) + 1 and segments[0] == 0 and segments[-1] == len(indices), damaged)
        require((counts >= 0).all() and ((indices >= 0) & (indices < lengths[axis])).all(), damaged)
        offsets = offsets.repeat(counts) + indices * strides[axis]
    return offsets


def _index_array(vector: Table | None) -> Array:
    values = vector["values"] if vector else None
    return np.array(values or (), np.int64)
