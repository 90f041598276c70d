"""Emits convolutions, pools and matmuls as TFLite nodes, with the bias and activation of `builder.layer` fused in."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import decompositions
from mslite_train.compiler.backends.builder import Builder
from mslite_train.compiler.backends.program import Tensor, constant_tensor
from mslite_train.compiler.ir import FLOAT, INT, Op, QuantParams, Value
from mslite_train.compiler.passes.folding import channel_axis, is_weighted_layer
from mslite_train.compiler.passes.quantized_weights import bias_quant_params
from mslite_train.formats.tflite_schema import RELU, RELU6, SAME, VALID

_ACTIVATIONS: dict[Op | None, int] = {None: 0, ops.relu: RELU, ops.relu6: RELU6}


def activation_of(builder: Builder) -> int:
    """Return TFLite's code for the activation that the present node is to apply."""
    return _ACTIVATIONS[builder.layer.activation]


def padded(builder: Builder, x: Value, widths: Any, fill: float) -> Tensor:
    """Pad `x` with `fill`. `widths` has the amounts before and after, for each axis."""
    like = replace(builder[x], shape=tuple(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)))
    if not fill:
        return builder.node("PAD", x, constant_tensor(widths, INT), like=like)
    fill_value = x.quant_params.quantize(np.array([fill])) if x.quant_params else np.array([fill], like.dtype)
    return builder.node(
        "PADV2", x, constant_tensor(widths, INT), constant_tensor(fill_value, quant_params=x.quant_params), like=like
    )


def _image_and_options(builder: Builder, y: Value, x: Value, fill: float = 0) -> tuple[Tensor, dict[str, int]]:
    """Return the input of a convolution or a pool, and the options for its window.

    The format knows only "valid" and "same" padding. Any other is done by a node before the layer.
    """
    window: ops.Window = y.attrs["window"]
    options = {"stride_h": window.strides[0], "stride_w": window.strides[1], "padding": VALID}
    if window.pads == window.unpadded().pads:
        return builder[x], options
    if window.has_same_pads(x.shape[1:3]):
        return builder[x], options | {"padding": SAME}
    return padded(builder, x, [(0, 0), *window.pads, (0, 0)], fill), options


def _weighted_layer(
    builder: Builder, op: str, x: Tensor, weights: Value, *output_shape: Tensor, **options: Any
) -> Tensor:
    """Add a node with weights and a bias: in floats, in integers, or in floats with weights stored as int8.

    Only TRANSPOSE_CONV has an `output_shape`, and it takes its inputs in another order.
    """
    core = builder.layer.core
    bias = builder.layer.bias
    quant_params = bias_quant_params(core.inputs[0], weights) if x.quant_params else None
    if quant_params and x.dtype == np.int16:  # The type of the bias is that of the sums.
        quant_params = replace(quant_params, bits=64)
        bias = bias and replace(bias, quant_params=quant_params)
    zeros = builder.shared(
        ("zeros", core.shape[-1], quant_params),
        constant_tensor(np.zeros(core.shape[-1]), quant_params.dtype if quant_params else FLOAT, quant_params),
    )

    def node(filters: Tensor, bias_tensor: Tensor, activation: int) -> Tensor:
        inputs = (*output_shape, filters, x) if output_shape else (x, filters)
        return builder.node(op, *inputs, bias_tensor, activation=activation, **options)

    if quant_params or not weights.quant_params:
        return node(builder[weights], builder[bias] if bias else zeros, activation_of(builder))
    if not builder.has_static_sizes:
        floats = _dequantized(builder, weights, weights.quant_params)
        return node(floats, builder[bias] if bias else zeros, activation_of(builder))
    # A file with static sizes may run on TFLite Micro, whose DEQUANTIZE takes the first scale for all channels. So the
    # scales go after the layer.
    sums = node(_dequantized(builder, weights, QuantParams((1.0,))), zeros, activation=0)
    scales = constant_tensor(weights.quant_params.scales, FLOAT)
    scaled = builder.node(
        "MUL", sums, builder.shared((weights, "scales"), scales), activation=0 if bias else activation_of(builder)
    )
    return builder.node("ADD", scaled, bias, activation=activation_of(builder)) if bias else scaled


def _dequantized(builder: Builder, weights: Value, quant_params: QuantParams) -> Tensor:
    if (weights, quant_params) not in builder.cache:
        builder.cache[weights, quant_params] = builder.node(
            "DEQUANTIZE", replace(builder[weights], quant_params=quant_params), like=Tensor(weights.shape, FLOAT)
        )
    floats: Tensor = builder.cache[weights, quant_params]
    return floats


def conv(builder: Builder, y: Value, x: Value, filters: Value) -> Tensor:
    image, options = _image_and_options(builder, y, x)
    options |= dict(zip(("gap_h", "gap_w"), y.attrs["window"].dilations, strict=True))
    if y.attrs["groups"] > 1 and filters.shape[3] == 1:
        filters = builder.transposed(filters, (3, 1, 2, 0))
        return _weighted_layer(
            builder, "DEPTHWISE_CONV_2D", image, filters, multiplier=y.shape[3] // x.shape[3], **options
        )
    return _weighted_layer(builder, "CONV_2D", image, filters, **options)


def conv_transpose(builder: Builder, y: Value, x: Value, filters: Value) -> Tensor:
    """By now the operator has no pads, groups or dilation: `ops` composes those from other operators."""
    height, width = y.attrs["window"].strides
    filters = builder.transposed(filters, (3, 1, 2, 0))
    options = {"padding": VALID, "stride_h": height, "stride_w": width}
    return _weighted_layer(builder, "TRANSPOSE_CONV", builder[x], filters, constant_tensor(y.shape, INT), **options)


def pool(builder: Builder, y: Value, x: Value) -> Tensor | Value:
    window: ops.Window = y.attrs["window"]
    if y.op is ops.average_pool and not window.has_same_or_valid_pads(x.shape[1:3]):
        return decompositions.pool_of_padded(y, x)
    image, options = _image_and_options(builder, y, x, fill=-np.inf)  # Only a max pool gets a padding node.
    op = "MAX_POOL_2D" if y.op is ops.max_pool else "AVERAGE_POOL_2D"
    return builder.node(op, image, height=window.size[0], width=window.size[1], like=builder.result, **options)


def matmul(builder: Builder, y: Value, x: Value, other: Value) -> Tensor:
    """Emit a dense layer if `other` is a constant matrix, and else a general product."""
    if not is_weighted_layer(y):
        return builder.node("BATCH_MATMUL", x, other, **dict(zip(("flip_a", "flip_b"), y.attrs["flips"], strict=True)))
    # FULLY_CONNECTED takes a row of weights for each output channel.
    weights = builder.transposed(other, (1, 0)) if channel_axis(y) == 1 else other
    return _weighted_layer(builder, "FULLY_CONNECTED", builder[x], weights, keep_axes=x.rank != 2)
