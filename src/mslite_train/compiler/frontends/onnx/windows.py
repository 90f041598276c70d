"""Convolutions and pools."""

from __future__ import annotations

import math
from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Call, Rule, channels_first, channels_last
from mslite_train.compiler.ir import Op, Shape, Value, require


def _window(call: Call, size: Shape) -> ops.Window:
    rank, pads = len(size), call.get("pads", [0] * 2 * len(size))
    require(
        tuple(call.get("kernel_shape", size)) == size and len(pads) == 2 * rank > 0,
        "its attributes do not fit its filters",
    )
    strides, dilations = (tuple(call.get(name, [1] * rank)) for name in ("strides", "dilations"))
    return ops.Window(size, strides, dilations, tuple(zip(pads[:rank], pads[rank:], strict=True)))


def _auto_pad(call: Call) -> str:
    mode: str = call.get("auto_pad") or "NOTSET"
    require(mode in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"), f"its auto_pad {mode!r} is unknown")
    return mode


def _halves(total: int, *, upper: bool) -> tuple[int, int]:
    return (total // 2, total - total // 2) if upper else (total - total // 2, total // 2)


def _sliding(call: Call, x: Value, size: Shape) -> ops.Window:
    window, mode = _window(call, size), _auto_pad(call)
    require(min(map(min, window.pads)) >= 0, "it has a negative pad")
    call.sized = bool(mode.startswith("SAME") or call.get("ceil_mode")) and max(window.strides) > 1
    if mode == "NOTSET":
        return window
    steps = zip(x.shape[2:], window.strides, window.spans, strict=True)
    totals = (max((n - 1) // stride * stride + span - n, 0) * (mode != "VALID") for n, stride, span in steps)
    return replace(window, pads=tuple(_halves(total, upper=mode == "SAME_UPPER") for total in totals))


def _biased(y: Value, bias: Value | None) -> Value:
    require(bias is None or bias.shape == y.shape[-1:], "it needs one bias for each filter")
    return channels_first(y + bias if bias else y)


def _convolution(call: Call, x: Value, filters: Value, bias: Value | None = None) -> Value:
    window = _sliding(call, x, filters.shape[2:])
    return _biased(ops.convolution(channels_last(x), channels_last(filters), window, call.get("group", 1)), bias)


def _transposed_convolution(call: Call, x: Value, filters: Value, bias: Value | None = None) -> Value:
    window, mode = _window(call, filters.shape[2:]), _auto_pad(call)
    extra, wanted, cuts = call.get("output_padding", [0] * len(window.size)), call.get("output_shape"), []
    call.sized = wanted is not None
    if wanted is None and mode.startswith("SAME"):
        wanted = [n * stride for n, stride in zip(x.shape[2:], window.strides, strict=True)]
    for axis, (before, after) in enumerate(window.pads):
        if wanted is not None:
            whole = (x.shape[2 + axis] - 1) * window.strides[axis] + window.spans[axis] + extra[axis]
            total = whole - wanted[axis - len(window.size)]
            before, after = _halves(total, upper=mode == "SAME_UPPER") if total > 0 else (0, total)
        cuts.append((before, after - extra[axis]))
    window = replace(window, pads=tuple(cuts))
    return _biased(
        ops.transposed_convolution(channels_last(x), channels_last(filters), window, call.get("group", 1)), bias
    )


def _pooled(call: Call, op: Op, x: Value, *, pads_count: bool) -> Value:
    window, overhangs = _sliding(call, x, tuple(call.get("kernel_shape"))), []
    for length, stride, span, (before, after) in zip(
        x.shape[2:], window.strides, window.spans, window.pads, strict=True
    ):
        room = length + before + after - span
        last = math.ceil(room / stride) * stride  # Rounding up adds a window, unless it would start beyond the data.
        overhangs.append(last - room if call.get("ceil_mode") and last < length + before else 0)
    x = channels_last(x)
    if pads_count:
        require(max(window.dilations) == 1 or not any(overhangs), "runtimes differ on what its last window counts")
        x, window = window.pad(x), window.unpadded()
    pads = tuple((before, after + more) for (before, after), more in zip(window.pads, overhangs, strict=True))
    return channels_first(ops.pool(op, x, replace(window, pads=pads)))


def _max_pool(call: Call, x: Value) -> Value:
    call.ignore("storage_order")  # It is for the indices, which are refused where they are read.
    return ops.cast(
        _pooled(call, ops.max_pool, x if x.dtype.kind == "f" else ops.as_float(x), pads_count=False), dtype=x.dtype
    )


def _lp_pool(call: Call, x: Value) -> Value:
    require(not call.get("ceil_mode"), "its ceil_mode=1 is not supported")
    order = float(call.get("p", 2))
    means = _pooled(call, ops.average_pool, ops.constant_power(ops.absolute(x), order), pads_count=True)
    return ops.constant_power(means * math.prod(call.get("kernel_shape")), 1 / order)


def _global_lp_pool(call: Call, x: Value) -> Value:
    order = float(call.get("p", 2))
    return ops.constant_power(
        ops.reduce(ops.reduce_sum, ops.constant_power(ops.absolute(x), order), range(2, x.rank)), 1 / order
    )


def _local_response(call: Call, x: Value) -> Value:
    size = call.get("size")
    squares = ops.padded(ops.square(x), {1: ((size - 1) // 2, size // 2)})
    total = ops.reduce(
        ops.reduce_sum, ops.gather_at(squares, 1, [range(at, at + size) for at in range(x.shape[1])]), [2], keep=False
    )
    return x / ops.constant_power(
        total * (call.get("alpha", 1e-4) / size) + call.get("bias", 1.0), call.get("beta", 0.75)
    )


RULES: dict[str, Rule] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _max_pool,
    "AveragePool": lambda call, x: _pooled(call, ops.average_pool, x, pads_count=bool(call.get("count_include_pad"))),
    "LpPool": _lp_pool,
    "GlobalAveragePool": lambda call, x: ops.reduce(ops.reduce_mean, x, range(2, x.rank)),
    "GlobalMaxPool": lambda call, x: ops.reduce(ops.reduce_max, x, range(2, x.rank)),
    "GlobalLpPool": _global_lp_pool,
    "LRN": _local_response,
}
