"""Convolutions, pools and batch norms of any rank and grouping, as compositions of the 2-D ones. Channels are last."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mslite_train.compiler.ir import Array, Op, Value, literal, require
from mslite_train.compiler.ops.indexing import gather_at
from mslite_train.compiler.ops.layers import batch_norm
from mslite_train.compiler.ops.movement import move_axis, padded, squeeze, unsqueeze, view
from mslite_train.compiler.ops.windows import Window, average_pool, conv, conv_transpose, max_pool


def _part(window: Window, axes: slice) -> Window:
    return Window(window.size[axes], window.strides[axes], window.dilations[axes], window.pads[axes])


def _with_height(window: Window) -> Window:
    return Window((1, *window.size), (1, *window.strides), (1, *window.dilations), ((0, 0), *window.pads))


def _taps(window: Window, axis: int, length: int) -> Array:
    """For each output along a padded axis of that length, the places that it reads."""
    starts = np.arange(0, length - window.spans[axis] + 1, window.strides[axis])
    return starts[:, None] + np.arange(window.size[axis]) * window.dilations[axis]


def convolution(x: Value, filters: Value, window: Window, groups: int = 1) -> Value:
    rank, count, depth = len(window.size), filters.shape[0], filters.shape[-1]
    fits = x.rank == filters.rank == rank + 2 and groups > 0 and x.shape[-1] == groups * depth and not count % groups
    require(fits, f"its filters {filters.shape} in {groups} group(s) do not fit its input {x.shape}")
    window.output(x.shape[1:-1])
    if rank == 1:
        return squeeze(convolution(unsqueeze(x, 1), unsqueeze(filters, 1), _with_height(window), groups), 1)
    if rank > 2:  # The taps along the first axis become channels, and its outputs rows of the batch.
        x = padded(x, {1: window.pads[0]})
        slabs = move_axis(gather_at(x, 1, _taps(window, 0, x.shape[1])), 2, -1)
        rows, slab_filters = slabs.shape[:2], move_axis(filters, 1, -1)
        slabs = view(slabs, math.prod(rows), *x.shape[2:-1], -1)
        y = convolution(slabs, view(slab_filters, *slab_filters.shape[:-2], -1), _part(window, slice(1, None)), groups)
        return view(y, *rows, *y.shape[1:])
    if depth == 1 and groups > 1:
        x, groups = gather_at(x, 3, np.arange(count) // (count // groups)), count
    return conv(x, filters, window=window, groups=groups)


def _spread(x: Value, axis: int, gap: int) -> Value:
    """With `gap` - 1 zeros between neighbours."""
    if gap == 1:
        return x
    places = np.arange((x.shape[axis] - 1) * gap + 1)
    return gather_at(padded(x, {axis: (0, 1)}), axis, np.where(places % gap, x.shape[axis], places // gap))


def transposed_convolution(x: Value, filters: Value, window: Window, groups: int = 1) -> Value:
    """The filters are those of the convolution whose gradient this is. Its pads cut the result, or add zeros."""
    rank, count = len(window.size), filters.shape[0]
    fits = x.rank == filters.rank == rank + 2 and groups > 0 and x.shape[-1] == count and not count % groups
    require(fits, f"its filters {filters.shape} in {groups} group(s) do not fit its input {x.shape}")
    if rank == 1:
        return squeeze(transposed_convolution(unsqueeze(x, 1), unsqueeze(filters, 1), _with_height(window), groups), 1)
    if rank > 2 or groups > 1 or max(window.dilations) > 1:  # As a convolution of the spread input.
        for axis, (stride, span, pads) in enumerate(zip(window.strides, window.spans, window.pads, strict=True), 1):
            x = padded(_spread(x, axis, stride), {axis: (span - 1 - pads[0], span - 1 - pads[1])})
            filters = gather_at(filters, axis, np.arange(filters.shape[axis])[::-1])
        grouped = view(filters, groups, count // groups, *filters.shape[1:])
        filters = view(move_axis(move_axis(grouped, -1, 1), 2, -1), -1, *window.size, count // groups)
        return convolution(x, filters, replace(window.unpadded(), strides=(1,) * rank), groups)
    whole = tuple((n - 1) * s + span for n, s, span in zip(x.shape[1:3], window.strides, window.spans, strict=True))
    y = conv_transpose(x, filters, window=window.unpadded(), groups=1, image=whole)
    return padded(y, {axis: (-before, -after) for axis, (before, after) in enumerate(window.pads, 1)})


def pool(op: Op, x: Value, window: Window) -> Value:
    """`op` is `max_pool` or `average_pool`."""
    rank = len(window.size)
    require(x.rank == rank + 2, f"its window of {window.size} does not fit its input {x.shape}")
    window.output(x.shape[1:-1])
    if rank == 1:
        return squeeze(pool(op, unsqueeze(x, 1), _with_height(window)), 1)
    if rank > 2:  # Both kinds can be taken one axis after the other.
        rows = x.shape[:2]
        y = pool(op, view(x, math.prod(rows), *x.shape[2:]), _part(window, slice(1, None)))
        return view(pool(op, view(y, *rows, -1), _part(window, slice(1))), rows[0], -1, *y.shape[1:])
    if max(window.dilations) == 1 and all(max(p) < n for p, n in zip(window.pads, window.size, strict=True)):
        return op(x, window=window)
    y = _pool_of_copies(op, window.pad(x, -math.inf if op is max_pool else 0), window)
    ones = literal(np.ones((1, *x.shape[1:3], 1), x.dtype))
    return y / _pool_of_copies(op, window.pad(ones), window) if op is average_pool else y


def _pool_of_copies(op: Op, image: Value, window: Window) -> Value:
    """With the windows copied out side by side."""
    for axis in range(2):
        image = gather_at(image, axis + 1, _taps(window, axis, image.shape[axis + 1]).ravel())
    return op(image, window=Window(window.size, window.size, (1, 1), ((0, 0),) * 2))


def batch_normalization(x: Value, *channels: Value, epsilon: float, momentum: float, **ways: bool) -> Value:
    """It uses the running statistics, until a pass finds that it trains. `ways` are `biased` and `fixed`."""
    require(x.rank >= 2 and epsilon >= 0, f"it cannot normalize the shape {x.shape} with the epsilon {epsilon}")
    extra = range(1, 5 - x.rank)
    images = unsqueeze(x, *extra) if x.rank <= 4 else view(x, x.shape[0], -1, *x.shape[-2:])
    y = batch_norm(images, *channels, epsilon=epsilon, momentum=momentum, training=False, **ways)
    return squeeze(y, *extra) if x.rank <= 4 else view(y, *x.shape)
