"""The rules for ONNX's convolutions, pools and local response norm. `call.py` says what a rule is.

ONNX has the channels after the batch, and the compiler's operators have them last, so these rules transpose on the way
in and out. A later pass removes the transposes that cancel.
"""

from __future__ import annotations

import math
from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import add_bias
from mslite_train.compiler.frontends.onnx.call import Call, Rule, channels_first, channels_last
from mslite_train.compiler.ir import Op, Shape, Value, require
from mslite_train.compiler.ir.sizes import is_dynamic, larger, smaller


def _stated_window(call: Call, size: Shape) -> ops.Window:
    """Return the window as the attributes state it, without `auto_pad`. They list all pads before, then all after."""
    rank = len(size)
    pads = call.get("pads", [0] * (2 * rank))
    fits = tuple(call.get("kernel_shape", size)) == size and len(pads) == 2 * rank > 0
    require(fits, "its attributes do not fit its filters")
    strides = tuple(call.get("strides", [1] * rank))
    dilations = tuple(call.get("dilations", [1] * rank))
    return ops.Window(size, strides, dilations, tuple(zip(pads[:rank], pads[rank:], strict=True)))


def _auto_pad(call: Call) -> str:
    mode: str = call.get("auto_pad") or "NOTSET"
    require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"its auto_pad {mode!r} is unknown")
    return mode


def _split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Return the pads before and after. With SAME_UPPER an odd one goes after, and otherwise before."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _window_over(call: Call, x: Value, size: Shape) -> ops.Window:
    """Return the window of a convolution or a pool, with the pads that `auto_pad` gives for `x`."""
    window = _stated_window(call, size)
    auto_pad = _auto_pad(call)
    require(min(min(pair) for pair in window.pads) >= 0, "it has a negative pad")
    rounds_up = auto_pad.startswith("SAME") or bool(call.get("ceil_mode"))
    call.depends_on_sizes = rounds_up and max(window.strides) > 1
    if auto_pad == "NOTSET":
        return window
    pads = []
    for length, stride, span in zip(x.shape[2:], window.strides, window.spans, strict=True):
        total = 0 if auto_pad == "VALID" else larger(span - 1 - (length - 1) % stride, 0)
        pads.append(_split_padding(total, auto_pad))
    return replace(window, pads=tuple(pads), same=auto_pad == "SAME_UPPER" and is_dynamic(pads))


def _add_filter_bias(y: Value, bias: Value | None) -> Value:
    require(bias is None or bias.shape == y.shape[-1:], "it needs one bias for each filter")
    return add_bias(y, bias)


def convolution(call: Call, x: Value, filters: Value, bias: Value | None = None) -> Value:
    window = _window_over(call, x, filters.shape[2:])
    y = ops.convolution(channels_last(x), channels_last(filters), window, call.get("group", 1))
    return channels_first(_add_filter_bias(y, bias))


def _transposed_convolution(call: Call, x: Value, filters: Value, bias: Value | None = None) -> Value:
    """Its pads are cropped from the result, and `output_padding` is added after that."""
    window = _stated_window(call, filters.shape[2:])
    auto_pad = _auto_pad(call)
    rank = len(window.size)
    output_padding = call.get("output_padding", [0] * rank)
    output_shape = call.get("output_shape")
    call.depends_on_sizes = output_shape is not None
    if output_shape is None and auto_pad.startswith("SAME"):
        output_shape = [length * stride for length, stride in zip(x.shape[2:], window.strides, strict=True)]
    crops = []
    for axis, (before, after) in enumerate(window.pads):
        if output_shape is not None:
            full_length = (x.shape[2 + axis] - 1) * window.strides[axis] + window.spans[axis] + output_padding[axis]
            excess = full_length - output_shape[axis - rank]  # The shape may begin with the batch and the channels.
            before, after = _split_padding(excess, auto_pad) if excess > 0 else (0, excess)
        crops.append((before, after - output_padding[axis]))
    window = replace(window, pads=tuple(crops))
    y = ops.transposed_convolution(channels_last(x), channels_last(filters), window, call.get("group", 1))
    return channels_first(_add_filter_bias(y, bias))


def _ceil_mode_pads(call: Call, x: Value, window: ops.Window) -> list[int]:
    """Return the further padding after each axis for the window that `ceil_mode` adds."""
    pads = []
    for length, stride, span, (before, after) in zip(
        x.shape[2:], window.strides, window.spans, window.pads, strict=True
    ):
        extra = -(length + before + after - span) % stride if call.get("ceil_mode") else 0
        # Rounding up adds a window, unless it would start beyond the data.
        starts_in_data = smaller(larger(span - after - extra, 0), 1)  # This is 1 or 0, also for a dynamic length.
        pads.append(extra * starts_in_data)
    return pads


def _pool(call: Call, op: Op, x: Value, *, count_include_pad: bool) -> Value:
    window = _window_over(call, x, tuple(call.get("kernel_shape")))
    ceil_pads = _ceil_mode_pads(call, x, window)
    x = channels_last(x)
    if count_include_pad:  # The compiler's pools leave their padding out, so it is added to the input.
        require(
            max(window.dilations) == 1 or all(pad == 0 for pad in ceil_pads),
            "runtimes differ on what its last window counts",
        )
        x = window.pad(x)
        window = window.unpadded()
    pads = tuple((before, after + extra) for (before, after), extra in zip(window.pads, ceil_pads, strict=True))
    return channels_first(ops.pool(op, x, replace(window, pads=pads)))


def _max_pool(call: Call, x: Value) -> Value:
    call.ignore("storage_order")  # It is for the indices, which are refused where they are read.
    floats = x if x.dtype.kind == "f" else ops.as_float(x)
    return ops.cast(_pool(call, ops.max_pool, floats, count_include_pad=False), dtype=x.dtype)


def _average_pool(call: Call, x: Value) -> Value:
    return _pool(call, ops.average_pool, x, count_include_pad=bool(call.get("count_include_pad")))


def _lp_pool(call: Call, x: Value) -> Value:
    require(not call.get("ceil_mode"), "its ceil_mode=1 is not supported")
    order = float(call.get("p", 2))
    means = _pool(call, ops.average_pool, ops.constant_power(ops.absolute(x), order), count_include_pad=True)
    return ops.constant_power(means * math.prod(call.get("kernel_shape")), 1 / order)


def _global_lp_pool(call: Call, x: Value) -> Value:
    order = float(call.get("p", 2))
    sums = ops.reduce(ops.reduce_sum, ops.constant_power(ops.absolute(x), order), range(2, x.rank))
    return ops.constant_power(sums, 1 / order)


def _local_response_norm(call: Call, x: Value) -> Value:
    size = call.get("size")
    squares = ops.pad_or_crop(ops.square(x), {1: ((size - 1) // 2, size // 2)})
    neighbourhoods = [range(channel, channel + size) for channel in range(x.shape[1])]
    sums = ops.reduce(ops.reduce_sum, ops.gather_at(squares, 1, neighbourhoods), [2], keep=False)
    base = sums * (call.get("alpha", 1e-4) / size) + call.get("bias", 1.0)
    return x / ops.constant_power(base, call.get("beta", 0.75))


RULES: dict[str, Rule] = {
    "Conv": convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "LpPool": _lp_pool,
    "GlobalAveragePool": lambda call, x: ops.reduce(ops.reduce_mean, x, range(2, x.rank)),
    "GlobalMaxPool": lambda call, x: ops.reduce(ops.reduce_max, x, range(2, x.rank)),
    "GlobalLpPool": _global_lp_pool,
    "LRN": _local_response_norm,
}
