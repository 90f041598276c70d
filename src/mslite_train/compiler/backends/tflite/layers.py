"""Convolutions, pools and products. Each applies the bias and the activation of the builder's layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import compositions
from mslite_train.compiler.backends.program import Builder, Sizes, Tensor, holding
from mslite_train.compiler.ir import FLOAT, INT, Op, QuantParams, Value
from mslite_train.compiler.passes.folding import channel_axis, is_weighted
from mslite_train.compiler.passes.quantization import bias_quant_params
from mslite_train.formats.tflite_schema import RELU, RELU6, SAME, VALID

_ACTIVATIONS: dict[Op | None, int] = {None: 0, ops.relu: RELU, ops.relu6: RELU6}


def activation_of(b: Builder) -> int:
    return _ACTIVATIONS[b.layer.activation]


def padded(b: Builder, x: Value, widths: Any, fill: float) -> Tensor:
    """`widths` has a pair for each axis."""
    like = replace(b[x], shape=tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)))
    if not fill:
        return b.node("PAD", x, holding(widths, INT), like=like)
    number = x.quant_params.quantize(np.array([fill])) if x.quant_params else np.array([fill], like.dtype)
    return b.node("PADV2", x, holding(widths, INT), holding(number, quant_params=x.quant_params), like=like)


def _slid_over(b: Builder, y: Value, x: Value, fill: float = 0) -> tuple[Tensor, dict[str, int]]:
    """The image, with the pads that the format cannot state, and the options for the window."""
    window: ops.Window = y.attrs["window"]
    options = {"stride_h": window.strides[0], "stride_w": window.strides[1], "padding": VALID}
    holds = b.sizes is not Sizes.OPEN or window.same or max(window.strides) == 1 or y.op is ops.average_pool
    if window.pads == window.unpadded().pads and not (window.same and b.sizes is Sizes.OPEN):
        return b[x], options
    if holds and window.pads_as_same(x.shape[1:3]):
        return b[x], options | {"padding": SAME}
    return padded(b, x, [(0, 0), *window.pads, (0, 0)], fill), options


def _weighted(b: Builder, op: str, x: Tensor, weights: Value, *first: Tensor, **options: Any) -> Tensor:
    core, bias = b.layer.core, b.layer.bias
    quant_params = bias_quant_params(core.inputs[0], weights) if x.quant_params else None
    zeros = b.once(
        ("zeros", core.shape[-1], quant_params),
        holding(np.zeros(core.shape[-1]), INT if quant_params else FLOAT, quant_params),
    )

    def node(filters: Tensor, terms: Tensor, activation: int) -> Tensor:
        return b.node(op, *((*first, filters, x) if first else (x, filters)), terms, activation=activation, **options)

    if quant_params or not weights.quant_params:
        return node(b[weights], b[bias] if bias else zeros, activation_of(b))
    if b.sizes is not Sizes.FIXED:
        return node(_real(b, weights, weights.quant_params), b[bias] if bias else zeros, activation_of(b))
    # Micro's DEQUANTIZE takes the first scale for all channels, so the scales go after the layer.
    sums, scales = node(_real(b, weights, QuantParams((1.0,))), zeros, 0), holding(weights.quant_params.scales, FLOAT)
    scaled = b.node("MUL", sums, b.once((weights, "scales"), scales), activation=0 if bias else activation_of(b))
    return b.node("ADD", scaled, bias, activation=activation_of(b)) if bias else scaled


def _real(b: Builder, weights: Value, quant_params: QuantParams) -> Tensor:
    if (weights, quant_params) not in b.made:
        b.made[weights, quant_params] = b.node(
            "DEQUANTIZE", replace(b[weights], quant_params=quant_params), like=Tensor(weights.shape, FLOAT)
        )
    real: Tensor = b.made[weights, quant_params]
    return real


def conv(b: Builder, y: Value, x: Value, filters: Value) -> Tensor:
    image, options = _slid_over(b, y, x)
    options |= dict(zip(("gap_h", "gap_w"), y.attrs["window"].dilations, strict=True))
    if y.attrs["groups"] > 1 and filters.shape[3] == 1:
        filters = b.transposed(filters, (3, 1, 2, 0))
        return _weighted(b, "DEPTHWISE_CONV_2D", image, filters, multiplier=y.shape[3] // x.shape[3], **options)
    return _weighted(b, "CONV_2D", image, filters, **options)


def conv_transpose(b: Builder, y: Value, x: Value, filters: Value) -> Tensor:
    """The operator table leaves pads, groups and dilation to other nodes."""
    (height, width), filters = y.attrs["window"].strides, b.transposed(filters, (3, 1, 2, 0))
    options = {"padding": VALID, "stride_h": height, "stride_w": width}
    return _weighted(b, "TRANSPOSE_CONV", b[x], filters, holding(y.shape, INT), **options)


def pool(b: Builder, y: Value, x: Value) -> Tensor | Value:
    window: ops.Window = y.attrs["window"]
    if y.op is ops.average_pool and not window.pads_implied(x.shape[1:3]):
        return compositions.pool_of_padded(y, x)
    image, options = _slid_over(b, y, x, -np.inf)
    op = "MAX_POOL_2D" if y.op is ops.max_pool else "AVERAGE_POOL_2D"
    return b.node(op, image, height=window.size[0], width=window.size[1], like=None, **options)


def matmul(b: Builder, y: Value, x: Value, other: Value) -> Tensor:
    if not is_weighted(y):
        return b.node("BATCH_MATMUL", x, other, **dict(zip(("flip_a", "flip_b"), y.attrs["flips"], strict=True)))
    rows = b.transposed(other, (1, 0)) if channel_axis(y) else other
    return _weighted(b, "FULLY_CONNECTED", b[x], rows, keep_axes=True)
