"""Rounds constants to integers: a layer's weights with a scale for each channel, its bias, and any other constant.

A quantized constant stays a float array in the graph. It holds its rounded numbers, and has `Value.quant_params`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, QuantParams, Role, Value, rebuild, require, rewrite
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.passes.folding import ConstantCache, cached_constant, channel_axis, is_weighted_layer
from mslite_train.compiler.passes.fused_lstm import fused_lstm, matrix_params
from mslite_train.system import lazy

MASK_MAGNITUDE = 1e4  # A constant this large is a mask, beside which all other numbers would round to 0.
# By the bits of a layer's input: how large its quantized bias may be. With 8 bits, the layer sums in int32.
_MAX_QUANTIZED_BIAS = {8: 2**23, 16: 2**30}


def with_int8_weights(graph: Graph, stays_exact: Callable[[Value], bool]) -> Graph:
    """Quantize the weights of layers and embeddings, but for those that `stays_exact`. Activations stay floats."""
    cache: ConstantCache = {}

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if is_weighted_layer(y) and stays_exact(inputs[1]):
            return None
        return rebuild(y, quantize_weight_inputs(y, inputs, cache))

    return rewrite(graph, rule)


def quantize_weight_inputs(y: Value, inputs: tuple[Value, ...], cache: ConstantCache) -> tuple[Value, ...]:
    """Return `inputs` with the weights quantized, if `y` is a layer or an embedding."""
    if is_weighted_layer(y):
        x, weights = inputs
        return x, quantize_per_channel(weights, channel_axis(y), cache)
    if y.op is ops.recurrent:
        matrices = (x if x.data is None else quantize_per_channel(x, 0, cache) for x in inputs[1:3])
        return inputs[0], *matrices, *inputs[3:]
    if y.op is fused_lstm:
        return tuple(
            quantize_constant(x, matrix_params(x)) if x.rank == 2 and x.data is not None else x for x in inputs
        )
    if is_embedding(y) and y.dtype.kind == "f":
        table, indices = inputs
        if _peaks(table) < MASK_MAGNITUDE:
            return quantize_per_channel(table, 0, cache), indices
    return inputs


def _peaks(x: Value, axis: int | None = None) -> Array:
    """Return the largest magnitude in a constant, or in each of its channels along `axis`."""
    assert x.data is not None
    lows, highs = lazy.extremes(x.data, axis)
    return np.asarray(np.maximum(highs, -lows))


def is_embedding(y: Value) -> bool:
    return y.op is ops.take and y.inputs[0].data is not None and y.inputs[0].rank == 2 and y.attrs["axes"] == (0,)


def bias_quant_params(x: Value, weights: Value) -> QuantParams:
    """Return the parameters of the int32 bias of a layer with that quantized input and those quantized weights."""
    assert x.quant_params
    assert weights.quant_params
    scales = np.array(weights.quant_params.scales, np.float32) * np.float32(x.quant_params.scale)
    return QuantParams(tuple(scales.tolist()), zero_point=0, axis=0, bits=32)


def quantize_constant(x: Value, params: QuantParams) -> Value:
    return _rounded_constant(x, params, _peaks(x) if x.size else np.zeros(()))


def _rounded_constant(x: Value, params: QuantParams, peaks: Array) -> Value:
    assert x.data is not None
    require(np.isfinite(peaks).all(), f"its constant {x.name!r} is not finite, and so has no int8 form")
    rounded = params.dequantize(params.quantize(x.data))
    role = Role.BUFFER if x.role is Role.LITERAL else x.role
    return replace(x, data=rounded, quant_params=params, role=role, name=x.name or "constant")


def quantize_per_channel(weights: Value, axis: int, cache: ConstantCache, min_scales: tuple[float, ...] = ()) -> Value:
    """Quantize symmetrically, with a scale for each channel along `axis` that is no less than its `min_scales`.

    Weights that are quantized already keep their scales, unless those are less.
    """

    def quantize() -> Value:
        peaks = _peaks(weights, axis)
        scales = np.maximum(peaks / 127, 1e-9)
        return _rounded_constant(weights, QuantParams(tuple(scales.astype(np.float32).tolist()), axis=axis), peaks)

    quantized = weights if weights.quant_params else cached_constant(cache, ("int8", weights, axis), quantize)
    assert quantized.quant_params
    scales = quantized.quant_params.scales
    if not min_scales or (np.array(min_scales) <= scales).all():
        return quantized
    coarser = QuantParams(tuple(np.maximum(min_scales, scales).astype(np.float32).tolist()), axis=axis)
    return cached_constant(cache, (weights, coarser), lambda: quantize_constant(weights, coarser))


def quantize_layer_weights(
    core: Value, input_params: QuantParams, bias: Value | None, cache: ConstantCache, *, per_tensor_dense: bool
) -> Value:
    """Quantize the weights of the layer `core`, with scales that are coarse enough for its bias to fit."""
    float_weights = core.inputs[1]
    min_scales: tuple[float, ...] = ()
    if bias:
        largest_bias = input_params.scale * _MAX_QUANTIZED_BIAS[input_params.bits]
        min_scales = tuple(np.abs(np.asarray(bias.data)) / largest_bias)
    weights = quantize_per_channel(float_weights, channel_axis(core), cache, min_scales)
    if not (per_tensor_dense and core.op is ops.matmul):
        return weights
    assert weights.quant_params
    scales = weights.quant_params.scales
    params = replace(weights.quant_params, scales=(max(scales),) * len(scales))
    return cached_constant(cache, (float_weights, params), lambda: _quantize_keeping_sums(float_weights, params))


def _quantize_keeping_sums(weights: Value, params: QuantParams) -> Value:
    """Quantize a dense layer's weights with one scale, such that the sum of each unit's weights is kept.

    With so coarse a scale, rounding would undo a small change that all of a unit's weights share. So the weights that
    are nearest to the next integer are rounded the other way, until the unit's errors add up to nothing.
    """
    assert weights.data is not None
    axis = params.axis or 0
    units = lazy.blocks(np.moveaxis(weights.data, axis, 0))
    # Sorting takes too long to be lazy.
    steps = np.concatenate([round_keeping_sums(x / params.scale).clip(-127, 127).astype(np.int8) for x in units])
    return quantize_constant(replace(weights, data=params.dequantize(np.moveaxis(steps, 0, axis))), params)


def round_keeping_sums(exact: Array) -> Array:
    """Round a matrix to integers, such that the sum of each row is within a half of what it was."""
    rounded = np.rint(exact)
    deficit = np.rint((exact - rounded).sum(1, keepdims=True))
    direction = np.sign(deficit)
    ranks = np.argsort(np.argsort((rounded - exact) * direction, 1), 1)
    return np.asarray(rounded + direction * (ranks < np.abs(deficit)))


def blocks_by_group(core: Value, weights: Value) -> Iterator[Array]:
    """Yield weights in the layout of `core`'s as (groups, some outputs of a group, taps, inputs of a group)."""
    assert weights.data is not None
    outputs_first = weights.data
    if core.op is ops.conv_transpose:
        outputs_first = outputs_first.transpose(3, 1, 2, 0)
    elif channel_axis(core):
        outputs_first = outputs_first.T
    groups = core.attrs.get("groups", 1)
    for block in lazy.blocks(outputs_first) if groups == 1 else [np.asarray(outputs_first)]:
        yield block.reshape(groups, len(block) // groups, -1, block.shape[-1])


def corrected_bias(core: Value, bias: Value, rounded_weights: Value, input_means: Array) -> Value:
    """Return the bias that undoes how rounding the weights has shifted the mean of each output channel."""
    pairs = zip(blocks_by_group(core, rounded_weights), blocks_by_group(core, core.inputs[1]), strict=True)
    errors = ((rounded - exact).sum(2) for rounded, exact in pairs)
    shifts = np.concatenate([(block * input_means.reshape(len(block), 1, -1)).sum(2).ravel() for block in errors])
    if core.op is not ops.matmul:
        shifts *= _share_of_taps_on_the_image(core)
    return replace(bias, data=(bias.data - shifts).astype(np.float32))


def _share_of_taps_on_the_image(core: Value) -> float:
    """Return the share of a convolution's weights that add to an average output pixel. The others meet padding."""
    window: ops.Window = core.attrs["window"]
    if core.op is ops.conv_transpose:
        return 1 / (window.strides[0] * window.strides[1])
    share = 1.0
    for axis in range(2):
        length, count, before = examples_of(
            [core.inputs[0].shape[axis + 1], core.shape[axis + 1], window.pads[axis][0]]
        )
        starts = np.arange(count) * window.strides[axis] - before
        pixels = starts[:, None] + np.arange(window.size[axis]) * window.dilations[axis]
        share *= float(np.mean((pixels >= 0) & (pixels < length)))
    return share


def convert_to(x: Value, params: QuantParams | None) -> Value:
    """Return `x` with exactly those parameters, or as a float for None. A constant is rounded at once."""
    if x.quant_params == params:
        return x
    if params and x.data is not None:
        return quantize_constant(x, params)
    return replace(ops.convert(x), quant_params=params)
