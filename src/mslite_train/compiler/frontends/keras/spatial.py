"""The rules for Keras's convolutions, pools, padding, cropping and resizing layers, in one to three dimensions.

A rule takes the `Call` of `call.py` and the layer's input. The compiler's operators have channels last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.activations import activation_of
from mslite_train.compiler.frontends.keras.call import Call, MaskedValue, Rule, float_rule, require_axes
from mslite_train.compiler.ir import Op, Shape, Value, require

LayerFunction = Callable[[Call, Value], Value]


def _channels_last(function: LayerFunction) -> Rule:
    """Return the rule for a function that needs channels last. Channels that come first are moved there and back."""

    def moved(call: Call, x: Value) -> Value:
        if not call.channels_first:
            return function(call, x)
        return ops.move_axis(function(call, ops.move_axis(x, 1, -1)), -1, 1)

    return float_rule(moved)


def _of_rank(rank: int, rule: Rule) -> Rule:
    """Return `rule` with a check that the input has `rank` axes besides the batch and the channels."""
    axes = ("steps",) if rank == 1 else ("depth", "height", "width")[-rank:]

    def checked(call: Call, x: MaskedValue) -> Any:
        require_axes(x.value, *(("channels", *axes) if call.channels_first else (*axes, "channels")))
        return rule(call, x)

    return checked


def _window(call: Call, x: Value, option: str) -> ops.Window:
    """Return the layer's sliding window, whose size is in the config's `option`."""
    rank = x.rank - 2
    size = call.sizes(option, rank)
    padding = call.get("padding")
    window = ops.Window(size, call.sizes("strides", rank, size), call.sizes("dilation_rate", rank), ((0, 0),) * rank)
    if padding == "causal":
        return ops.Window(size, window.strides, window.dilations, ((window.spans[0] - 1, 0),))
    require(padding in ("valid", "same"), f"its padding {padding!r} is not supported")
    return window.with_same_pads(x.shape[1:-1]) if padding == "same" else window


def _filters(call: Call, weight_name: str, size: Shape, channels: tuple[int, int], *, depthwise: bool = False) -> Value:
    """Return filters that Keras has as (*size, *channels) in the operators' layout, (count, *size, depth).

    Each pair of a channel and a multiplier of `depthwise` filters is a filter of depth 1. The constant of 1D filters
    has a height of 1, as the kernels take it. 3D filters stay 3D, since that convolution is composed from slices.
    """
    rank = len(size)
    if depthwise:
        count = channels[0] * channels[1]
        order = (rank, rank + 1, *range(rank))
    else:
        count = channels[1]
        order = (rank + 1, *range(rank), rank)
    stored_shape = (count, 1, *size, -1) if rank == 1 else (count, *size, -1)
    filters = call.weight(weight_name, (*size, *channels), stored_shape, order, filter_rank=rank)
    return ops.squeeze(filters, 1) if rank == 1 else filters


def _convolution(call: Call, x: Value) -> Value:
    window = _window(call, x, "kernel_size")
    groups = call.get("groups", 1)
    require(x.shape[-1] % groups == 0, f"its {groups} groups do not divide the {x.shape[-1]} channels")
    filters = _filters(call, "kernel", window.size, (x.shape[-1] // groups, call.get("filters")))
    return activation_of(call)(call.add_bias(ops.convolution(x, filters, window, groups)))


def _depthwise_convolution(call: Call, x: Value, weight_name: str) -> Value:
    call.ignore("groups")
    window = _window(call, x, "kernel_size")
    filters = _filters(call, weight_name, window.size, (x.shape[-1], call.get("depth_multiplier")), depthwise=True)
    return ops.convolution(x, filters, window, x.shape[-1])


def _depthwise(call: Call, x: Value) -> Value:
    return activation_of(call)(call.add_bias(_depthwise_convolution(call, x, "kernel")))


def _separable(call: Call, x: Value) -> Value:
    x = _depthwise_convolution(call, x, "depthwise_kernel")
    ones = (1,) * (x.rank - 2)
    filters = _filters(call, "pointwise_kernel", ones, (x.shape[-1], call.get("filters")))
    y = ops.convolution(x, filters, ops.Window(ones, ones, ones, ((0, 0),) * len(ones)))
    return activation_of(call)(call.add_bias(y))


def _transposed(call: Call, x: Value) -> Value:
    """A transposed convolution is the gradient of a convolution, whose pads are chosen to give Keras's output size."""
    require(call.get("groups", 1) == 1, "it has groups")
    window = _window(call, x, "kernel_size")
    is_same = call.get("padding") == "same"
    output_paddings = call.sizes("output_padding", x.rank - 2, default=-1)  # -1 stands for None.
    pads = []
    for span, stride, output_padding in zip(window.spans, window.strides, output_paddings, strict=True):
        if is_same:
            total = span - stride if output_padding < 0 else span // 2 * 2 - output_padding
        else:
            total = min(span - stride, 0) if output_padding < 0 else -output_padding
        before = max(total, 0) // 2
        pads.append((before, total - before))
    filters = _filters(call, "kernel", window.size, (call.get("filters"), x.shape[-1]))
    y = ops.transposed_convolution(x, filters, ops.Window(window.size, window.strides, window.dilations, tuple(pads)))
    return activation_of(call)(call.add_bias(y))


def _pool(op: Op) -> Rule:
    return _channels_last(lambda call, x: ops.pool(op, x, _window(call, x, "pool_size")))


def _global_pool(op: Op) -> Rule:
    def rule(call: Call, masked: MaskedValue) -> MaskedValue:
        x = ops.as_float(masked.value)
        keep = bool(call.get("keepdims"))
        axes = range(2, x.rank) if call.channels_first else range(1, x.rank - 1)
        if not (masked.mask and call.layer.kind == "GlobalAveragePooling1D"):
            return MaskedValue(ops.reduce(op, x, axes, keep=keep))
        is_kept = ops.unsqueeze(masked.mask, 1 if call.channels_first else 2)
        total, count = (
            ops.reduce(ops.reduce_sum, y, axes, keep=keep) for y in (ops.where(is_kept, x, 0), ops.as_float(is_kept))
        )
        return MaskedValue(total / ops.maximum(count, 1))

    return rule


def _padding(option: str, sign: int) -> Rule:
    """Return the rule that pads by the widths in `option`, or crops by them if `sign` is -1."""

    def padded(call: Call, x: Value) -> Value:
        widths = np.broadcast_to(call.get(option), (x.rank - 2, 2)) * sign
        return ops.pad_or_crop(x, {axis: (before, after) for axis, (before, after) in enumerate(widths.tolist(), 1)})

    return _channels_last(padded)


def _resized(call: Call, x: Value, sizes: Shape) -> Value:
    mode = call.get("interpolation", "nearest")
    require(mode in ("nearest", "bilinear"), f"its interpolation {mode!r} is not supported")
    return ops.resize_images(x, sizes, linear=mode == "bilinear", half_pixels=True)


def _upsampling(call: Call, x: Value) -> Value:
    factors = call.sizes("size", x.rank - 2)
    return _resized(call, x, tuple(size * factor for size, factor in zip(x.shape[1:-1], factors, strict=True)))


def _resizing(call: Call, x: Value) -> Value:
    call.ignore("fill_mode", "fill_value")
    return _resized(call, x, (call.get("height"), call.get("width")))


def centre_crop(call: Call, x: Value) -> Value:
    for axis, size in enumerate((call.get("height"), call.get("width")), 1):
        require(size <= x.shape[axis], "it would have to enlarge the image")
        x = ops.narrow(x, axis, (x.shape[axis] - size) // 2, size)
    return x


_BY_RANK: dict[str, Rule] = {
    "Conv{}D": _channels_last(_convolution),
    "DepthwiseConv{}D": _channels_last(_depthwise),
    "SeparableConv{}D": _channels_last(_separable),
    "Conv{}DTranspose": _channels_last(_transposed),
    "MaxPooling{}D": _pool(ops.max_pool),
    "AveragePooling{}D": _pool(ops.average_pool),
    "GlobalMaxPooling{}D": _global_pool(ops.reduce_max),
    "GlobalAveragePooling{}D": _global_pool(ops.reduce_mean),
    "ZeroPadding{}D": _padding("padding", 1),
    "Cropping{}D": _padding("cropping", -1),
    "UpSampling{}D": _channels_last(_upsampling),
}
RULES: dict[str, Rule] = {
    **{kind.format(rank): _of_rank(rank, rule) for kind, rule in _BY_RANK.items() for rank in (1, 2, 3)},
    "Resizing": _of_rank(2, _channels_last(_resizing)),
    "CenterCrop": _of_rank(2, _channels_last(centre_crop)),
}
