"""Convolutions, pools and batch norms of any rank and grouping, as compositions of the 2-D ones. Channels are last."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mslite_train.compiler.ir import Op, Value, require
from mslite_train.compiler.ir.sizes import is_dynamic, larger
from mslite_train.compiler.ops.indexing import gather, gather_at
from mslite_train.compiler.ops.layers import batch_norm
from mslite_train.compiler.ops.movement import full, move_axis, pad_or_crop, squeeze, unsqueeze, view
from mslite_train.compiler.ops.pointwise import equal, remainder, where
from mslite_train.compiler.ops.sizes import arange
from mslite_train.compiler.ops.windows import Window, conv, conv_transpose, max_pool, unpadded_fraction


def _subwindow(window: Window, axes: slice) -> Window:
    return Window(window.size[axes], window.strides[axes], window.dilations[axes], window.pads[axes])


def _as_2d(window: Window) -> Window:
    """Give a 1-D window a height of one."""
    return Window((1, *window.size), (1, *window.strides), (1, *window.dilations), ((0, 0), *window.pads))


def _window_indices(window: Window, axis: int, length: int) -> Value:
    """Return a row of the indices that each output reads, along a padded axis of that length."""
    starts = arange((length - window.spans[axis]) // window.strides[axis] + 1) * window.strides[axis]
    return unsqueeze(starts, 1) + arange(window.size[axis]) * window.dilations[axis]


def _check_filters(x: Value, filters: Value, window: Window, groups: int, channels: int) -> None:
    ranks_fit = x.rank == filters.rank == len(window.size) + 2
    fits = ranks_fit and groups > 0 and x.shape[-1] == channels and filters.shape[0] % groups == 0
    require(fits, f"its filters {filters.shape} in {groups} group(s) do not fit its input {x.shape}")


def convolution(x: Value, filters: Value, window: Window, groups: int = 1) -> Value:
    """The filters have the shape (output channels, *window, input channels per group)."""
    rank = len(window.size)
    out_channels, group_channels = filters.shape[0], filters.shape[-1]
    _check_filters(x, filters, window, groups, channels=groups * group_channels)
    window.output_size(x.shape[1:-1])  # Raises if the window does not fit.
    if rank == 1:
        return squeeze(convolution(unsqueeze(x, 1), unsqueeze(filters, 1), _as_2d(window), groups), 1)
    if rank > 2:
        return _convolution_by_lower_rank(x, filters, window, groups)
    if group_channels == 1 and groups > 1:
        # Repeating the input channels gives a depthwise convolution a channel multiplier of one.
        x = gather_at(x, 3, np.arange(out_channels) // (out_channels // groups))
        groups = out_channels
    return conv(x, filters, window=window, groups=groups)


def _convolution_by_lower_rank(x: Value, filters: Value, window: Window, groups: int) -> Value:
    """Remove the first spatial axis: the window's taps along it become channels, and its outputs join the batch."""
    x = pad_or_crop(x, {1: window.pads[0]})
    windows = move_axis(gather(x, _window_indices(window, 0, x.shape[1]), 1), 2, -1)
    outer_shape = windows.shape[:2]
    filters = move_axis(filters, 1, -1)
    images = view(windows, math.prod(outer_shape), *x.shape[2:-1], -1)
    y = convolution(images, view(filters, *filters.shape[:-2], -1), _subwindow(window, slice(1, None)), groups)
    return view(y, *outer_shape, *y.shape[1:])


def _insert_zeros(x: Value, axis: int, stride: int) -> Value:
    """Put `stride - 1` zeros between neighbours along the axis."""
    if stride == 1:
        return x
    length = x.shape[axis]
    positions = arange((length - 1) * stride + 1)
    with_trailing_zero = pad_or_crop(x, {axis: (0, 1)})
    return gather(with_trailing_zero, where(equal(remainder(positions, stride), 0), positions / stride, length), axis)


def transposed_convolution(x: Value, filters: Value, window: Window, groups: int = 1) -> Value:
    """Return the input gradient of the convolution with these filters and this window.

    The window's pads crop the result, and negative ones add zeros to it.
    """
    rank = len(window.size)
    _check_filters(x, filters, window, groups, channels=filters.shape[0])
    if rank == 1:
        return squeeze(transposed_convolution(unsqueeze(x, 1), unsqueeze(filters, 1), _as_2d(window), groups), 1)
    if rank > 2 or groups > 1 or max(window.dilations) > 1:
        return _transposed_by_convolution(x, filters, window, groups)
    uncropped = tuple(
        (length - 1) * stride + span
        for length, stride, span in zip(x.shape[1:3], window.strides, window.spans, strict=True)
    )
    y = conv_transpose(x, filters, window=window.unpadded(), groups=1, image=uncropped)
    return pad_or_crop(y, {axis: (-before, -after) for axis, (before, after) in enumerate(window.pads, 1)})


def _transposed_by_convolution(x: Value, filters: Value, window: Window, groups: int) -> Value:
    """Insert zeros into the input, and convolve it with filters that are mirrored and have their channels swapped."""
    for axis, (stride, span, pads) in enumerate(zip(window.strides, window.spans, window.pads, strict=True), 1):
        x = pad_or_crop(_insert_zeros(x, axis, stride), {axis: (span - 1 - pads[0], span - 1 - pads[1])})
        filters = gather_at(filters, axis, np.arange(filters.shape[axis])[::-1])
    group_channels = filters.shape[0] // groups
    grouped = view(filters, groups, group_channels, *filters.shape[1:])
    swapped = move_axis(move_axis(grouped, -1, 1), 2, -1)
    filters = view(swapped, -1, *window.size, group_channels)
    return convolution(x, filters, replace(window.unpadded(), strides=(1,) * len(window.size)), groups)


def pool(op: Op, x: Value, window: Window) -> Value:
    """`op` is `max_pool` or `average_pool`."""
    rank = len(window.size)
    require(x.rank == rank + 2, f"its window of {window.size} does not fit its input {x.shape}")
    window.output_size(x.shape[1:-1])  # Raises if the window does not fit.
    if rank == 1:
        return squeeze(pool(op, unsqueeze(x, 1), _as_2d(window)), 1)
    if rank > 2:  # Pooling is separable: first over the other spatial axes, and then over the first one.
        batch_size, depth = x.shape[:2]
        inner = pool(op, view(x, batch_size * depth, *x.shape[2:]), _subwindow(window, slice(1, None)))
        y = pool(op, view(inner, batch_size, depth, -1), _subwindow(window, slice(1)))
        return view(y, batch_size, -1, *inner.shape[1:])
    if is_dynamic(window.pads) and not window.same and max(window.dilations) == 1:
        return pool_of_padded(op, x, window)
    pads_fit = all(larger(*pair) < size for pair, size in zip(window.pads, window.size, strict=True))
    if pads_fit and max(window.dilations) == 1:
        return op(x, window=window)
    if op is max_pool:
        return _pool_gathered_windows(op, window.pad(x, -math.inf), window)
    with_padding = _pool_gathered_windows(op, window.pad(x, 0), window)
    ones = full((1, *x.shape[1:3], 1), 1, x.dtype)
    return with_padding / _pool_gathered_windows(op, window.pad(ones), window)


def pool_of_padded(op: Op, x: Value, window: Window) -> Value:
    """Pad images with a node of its own, and pool them without padding. An average still leaves the padding out."""
    if op is max_pool:
        return op(window.pad(x, -math.inf), window=window.unpadded())
    return op(window.pad(x), window=window.unpadded()) / unpadded_fraction(x.shape[1:3], window)


def _pool_gathered_windows(op: Op, images: Value, window: Window) -> Value:
    """Pool padded images with any window, by first copying the windows out so that they lie side by side."""
    for axis in range(2):
        images = gather(images, view(_window_indices(window, axis, images.shape[axis + 1]), -1), axis + 1)
    return op(images, window=Window(window.size, strides=window.size, dilations=(1, 1), pads=((0, 0), (0, 0))))


def batch_normalization(x: Value, *per_channel: Value, epsilon: float, momentum: float, **flags: bool) -> Value:
    """Return a batch norm in eval mode, which a later pass switches to training if the layer trains.

    `per_channel` and `flags` (`biased` and `fixed`) are as for `batch_norm`.
    """
    require(x.rank >= 2 and epsilon >= 0, f"it cannot normalize the shape {x.shape} with the epsilon {epsilon}")
    missing_axes = range(1, 5 - x.rank)
    images = unsqueeze(x, *missing_axes) if x.rank <= 4 else view(x, x.shape[0], -1, *x.shape[-2:])
    y = batch_norm(images, *per_channel, epsilon=epsilon, momentum=momentum, training=False, **flags)
    return squeeze(y, *missing_axes) if x.rank <= 4 else view(y, *x.shape)
