"""Rules for convolutions, pools, padding and resizing."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.activations import activation_of
from mslite_train.compiler.frontends.keras.call import Call, Rule, Tensor, plain
from mslite_train.compiler.ir import Op, Shape, Value, require

Function = Callable[[Call, Value], Value]


def _channels_last(function: Function) -> Rule:
    def moved(call: Call, x: Value) -> Value:
        if not call.channels_first:
            return function(call, x)
        return ops.move_axis(function(call, ops.move_axis(x, 1, -1)), -1, 1)

    return plain(moved)


def _window(call: Call, x: Value, option: str) -> ops.Window:
    size, padding = call.sizes(option, rank := x.rank - 2), call.get("padding")
    window = ops.Window(size, call.sizes("strides", rank, size), call.sizes("dilation_rate", rank), ((0, 0),) * rank)
    if padding == "causal":
        return ops.Window(size, window.strides, window.dilations, ((window.spans[0] - 1, 0),))
    require(padding in ("valid", "same"), f"its padding {padding!r} is not supported")
    return window.as_same(x.shape[1:-1]) if padding == "same" else window


def _filters(call: Call, own: str, size: Shape, channels: tuple[int, int], order: Shape) -> Value:
    """As the kernels take them. With three spatial axes they are composed from slices, and stay as they are."""
    rank, count = len(size), channels[1] * (channels[0] if len(order) == 2 else 1)
    order = (*(rank + axis for axis in order), *range(rank), *[rank] * (len(order) == 1))
    stored = count, *[1] * (rank == 1), *size, -1
    filters = call.weight(own, (*size, *channels), stored, order, filter_rank=rank)
    return ops.squeeze(filters, 1) if rank == 1 else filters


def _convolution(call: Call, x: Value) -> Value:
    window, groups = _window(call, x, "kernel_size"), call.get("groups", 1)
    filters = _filters(call, "kernel", window.size, (x.shape[-1] // groups, call.get("filters")), (1,))
    return activation_of(call)(call.biased(ops.convolution(x, filters, window, groups)))


def _by_channel(call: Call, x: Value, own: str) -> Value:
    call.ignore("groups")
    window = _window(call, x, "kernel_size")
    filters = _filters(call, own, window.size, (x.shape[-1], call.get("depth_multiplier")), (0, 1))
    return ops.convolution(x, filters, window, x.shape[-1])


def _depthwise(call: Call, x: Value) -> Value:
    return activation_of(call)(call.biased(_by_channel(call, x, "kernel")))


def _separable(call: Call, x: Value) -> Value:
    x, ones = _by_channel(call, x, "depthwise_kernel"), (1,) * (x.rank - 2)
    filters = _filters(call, "pointwise_kernel", ones, (x.shape[-1], call.get("filters")), (1,))
    y = ops.convolution(x, filters, ops.Window(ones, ones, ones, ((0, 0),) * len(ones)))
    return activation_of(call)(call.biased(y))


def _transposed(call: Call, x: Value) -> Value:
    """It is the gradient of a convolution, whose input has the size that Keras works out."""
    require(call.get("groups", 1) == 1, "it has groups")
    window, is_same, cuts = _window(call, x, "kernel_size"), call.get("padding") == "same", []
    extras = call.sizes("output_padding", x.rank - 2, -1)
    for span, stride, extra in zip(window.spans, window.strides, extras, strict=True):
        if is_same:
            total = span - stride if extra < 0 else span // 2 * 2 - extra
        else:
            total = min(span - stride, 0) if extra < 0 else -extra
        cuts.append((before := max(total, 0) // 2, total - before))
    filters = _filters(call, "kernel", window.size, (call.get("filters"), x.shape[-1]), (1,))
    y = ops.transposed_convolution(x, filters, ops.Window(window.size, window.strides, window.dilations, tuple(cuts)))
    return activation_of(call)(call.biased(y))


def _pool(op: Op) -> Rule:
    return _channels_last(lambda call, x: ops.pool(op, x, _window(call, x, "pool_size")))


def _global_pool(op: Op) -> Rule:
    def rule(call: Call, given: Tensor) -> Tensor:
        x, keep, first = ops.as_float(given.value), bool(call.get("keepdims")), call.channels_first
        axes = range(1 + first, x.rank - 1 + first)
        if not (given.mask and call.layer.kind == "GlobalAveragePooling1D"):
            return Tensor(ops.reduce(op, x, axes, keep=keep))
        kept = ops.unsqueeze(given.mask, 1 if first else 2)
        total, count = (
            ops.reduce(ops.reduce_sum, y, axes, keep=keep) for y in (ops.where(kept, x, 0), ops.as_float(kept))
        )
        return Tensor(total / ops.maximum(count, 1))

    return rule


def _padding(option: str, sign: int) -> Rule:
    def padded(call: Call, x: Value) -> Value:
        widths = np.broadcast_to(call.get(option), (x.rank - 2, 2)) * sign
        return ops.padded(x, {axis: (before, after) for axis, (before, after) in enumerate(widths.tolist(), 1)})

    return _channels_last(padded)


def _resized(call: Call, x: Value, sizes: Shape) -> Value:
    mode = call.get("interpolation", "nearest")
    require(mode in ("nearest", "bilinear"), f"its interpolation {mode!r} is not supported")
    return ops.resized(x, sizes, linear=mode == "bilinear", half_pixels=True)


def _upsampling(call: Call, x: Value) -> Value:
    factors = call.sizes("size", x.rank - 2)
    return _resized(call, x, tuple(size * factor for size, factor in zip(x.shape[1:-1], factors, strict=True)))


def _resizing(call: Call, x: Value) -> Value:
    call.ignore("fill_mode", "fill_value")
    return _resized(call, x, (call.get("height"), call.get("width")))


def _centre_crop(call: Call, x: Value) -> Value:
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
    **{kind.format(rank): rule for kind, rule in _BY_RANK.items() for rank in (1, 2, 3)},
    "Resizing": _channels_last(_resizing),
    "CenterCrop": _channels_last(_centre_crop),
}
