"""Post-training int8 quantization for exports: of the weights alone, or of the activations too, by LiteRT's scheme.

Values stay floats in the graph. A quantized one has `Value.quant_params`, which says how a file stores it, and a
quantized constant holds its rounded numbers. Only a `convert` node joins quantized values to float operators. `rewrite`
drops the parameters of computed values, so this must be the last pass.

A loop's body is quantized like any other nodes. Its states stay floats, so that no rounding adds up over the steps.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, QuantParams, Role, Value, literal, rebuild, require, rewrite
from mslite_train.compiler.passes.folding import ConstantCache, cached_constant, channel_axis, is_weighted_layer
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.compiler.passes.loops import is_state, loop_begin, loop_end
from mslite_train.compiler.passes.patterns import count_readers

Ranges = Mapping[Value, tuple[float, float]]  # The least and the greatest number that calibration saw in each value.

# The int8 kernels besides layers: their result has the input's parameters, its own, or those that LiteRT prescribes.
_SAME_PARAMS_OPS = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max)
_REQUANTIZING_OPS = (
    *(ops.add, ops.subtract, ops.multiply, ops.concat, ops.reduce_mean),
    *(ops.relu, ops.relu6, ops.leaky_relu, ops.hard_swish),
)
_FIXED_PARAMS = {
    ops.sigmoid: QuantParams((1 / 256,), -128),
    ops.softmax: QuantParams((1 / 256,), -128),
    ops.tanh: QuantParams((1 / 128,)),
}
_MAX_KERNEL_RANK = 4
_MASK_MAGNITUDE = 1e4  # A constant this large is a mask, beside which all other numbers would round to 0.
_MAX_QUANTIZED_BIAS = 2**23  # A layer sums in int32, where its bias has to fit.


def with_int8_weights(graph: Graph) -> Graph:
    """Quantize the weights of layers and embeddings, and leave the activations as floats."""
    cache: ConstantCache = {}
    return rewrite(graph, lambda y, inputs: rebuild(y, _quantize_weight_inputs(y, inputs, cache)))


def values_to_calibrate(graph: Graph) -> list[Value]:
    """Return the values whose ranges calibration has to measure for `with_int8_activations`."""
    return [x for x in (*graph.inputs, *fuse_layers(graph)) if x.dtype.kind == "f"]


def with_int8_activations(graph: Graph, ranges: Ranges, *, plain_scales: bool = False) -> Graph:
    """Quantize the layers, inputs and outputs, and all between them that LiteRT has int8 kernels for.

    With `plain_scales`, a dense layer has one scale for all its units.
    """
    # A value that only goes into a clamp takes the clamp's range, so that quantizing does the clamping.
    readers = count_readers(graph)
    clamped = {y.inputs[0]: ranges[y] for y in ranges if y.op is ops.clamp and readers[y.inputs[0]] == 1}
    quantizer = _Quantizer({**ranges, **_state_ranges(ranges), **clamped}, per_tensor_dense=plain_scales)
    inputs = tuple(quantizer.add_input(x) for x in graph.inputs)
    for y, layer in fuse_layers(graph).items():
        quantizer.add_layer(y, layer)
    outputs = {name: quantizer.as_quantized(y) for name, y in graph.outputs.items()}
    return replace(graph, inputs=inputs, outputs=outputs)


def _state_ranges(ranges: Ranges) -> Ranges:
    """Return one range for each state of a loop, before and after a step, so that it is not rounded in two ways."""
    ends = {y.attrs["loop"]: y for y in ranges if y.op is loop_end}
    merged = {}
    for state in ranges:
        if state.op is not loop_begin or not is_state(state):
            continue
        new_state = ends[state.attrs["loop"]].inputs[state.attrs["of"]]
        bounds = [*ranges[state], *ranges[new_state]]
        if new_state.op is ops.tanh and max(map(abs, bounds)) <= 1:
            bounds = [-1, 127 / 128]  # This gives the parameters that a tanh has.
        merged[state] = merged[new_state] = min(bounds), max(bounds)
    return merged


def with_simulated_quantization(graph: Graph) -> Graph:
    """Return a float graph that rounds wherever the quantized `graph` does, so that its errors can be measured."""

    def fake_quantize(x: Value, params: QuantParams | None) -> Value:
        if not params:
            return x
        integers = ops.clip(ops.floor(x / params.scale + 0.5), -128 - params.zero_point, 127 - params.zero_point)
        return integers * literal(params.scale, x.dtype)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        inputs = tuple(fake_quantize(x, x.quant_params) if x.role is Role.INPUT else x for x in inputs)
        return fake_quantize(inputs[0] if y.op is ops.convert else rebuild(y, inputs), y.quant_params)

    constants = {x: replace(x, quant_params=None) for x in graph.values() if x.quant_params and x.data is not None}
    return rewrite(graph, rule, constants)


def bias_quant_params(x: Value, weights: Value) -> QuantParams:
    """Return the parameters of the int32 bias of a layer with that quantized input and those quantized weights."""
    assert x.quant_params
    assert weights.quant_params
    scales = np.array(weights.quant_params.scales, np.float32) * np.float32(x.quant_params.scale)
    return QuantParams(tuple(scales.tolist()), zero_point=0, axis=0, is_int32=True)


def _quantize_constant(x: Value, params: QuantParams) -> Value:
    assert x.data is not None
    require(np.isfinite(x.data).all(), f"its constant {x.name!r} is not finite, and so has no int8 form")
    rounded = params.dequantize(params.quantize(x.data))
    role = Role.BUFFER if x.role is Role.LITERAL else x.role
    return replace(x, data=rounded, quant_params=params, role=role, name=x.name or "constant")


def _quantize_per_channel(weights: Value, axis: int, cache: ConstantCache, min_scales: tuple[float, ...] = ()) -> Value:
    """Quantize symmetrically, with a scale for each channel along `axis` that is no less than its `min_scales`."""

    def quantize() -> Value:
        channels = np.moveaxis(np.asarray(weights.data), axis, 0).reshape(weights.shape[axis], -1)
        scales = np.maximum(np.maximum(channels.max(1), -channels.min(1)) / 127, 1e-9)
        return _quantize_constant(weights, QuantParams(tuple(scales.astype(np.float32).tolist()), axis=axis))

    quantized = cached_constant(cache, ("int8", weights, axis), quantize)
    assert quantized.quant_params
    scales = quantized.quant_params.scales
    if not min_scales or (np.array(min_scales) <= scales).all():
        return quantized
    coarser = QuantParams(tuple(np.maximum(min_scales, scales).astype(np.float32).tolist()), axis=axis)
    return cached_constant(cache, (weights, coarser), lambda: _quantize_constant(weights, coarser))


def _quantize_keeping_sums(weights: Value, params: QuantParams) -> Value:
    """Quantize a dense layer's weights with one scale, such that the sum of each unit's weights is kept.

    With so coarse a scale, rounding would undo a small change that all of a unit's weights share. So the weights that
    are nearest to the next integer are rounded the other way, until the unit's errors add up to nothing.
    """
    axis = params.axis or 0
    exact = np.moveaxis(np.asarray(weights.data) / params.scale, axis, 0)
    rounded = np.rint(exact)
    deficit = np.rint((exact - rounded).sum(1, keepdims=True))
    direction = np.sign(deficit)
    ranks = np.argsort(np.argsort((rounded - exact) * direction, 1), 1)
    rounded = (rounded + direction * (ranks < np.abs(deficit))).clip(-127, 127)
    return _quantize_constant(replace(weights, data=np.moveaxis(rounded * params.scale, 0, axis)), params)


def _is_embedding(y: Value) -> bool:
    return y.op is ops.take and y.inputs[0].data is not None and y.inputs[0].rank == 2 and y.attrs["axes"] == (0,)


def _quantize_weight_inputs(y: Value, inputs: tuple[Value, ...], cache: ConstantCache) -> tuple[Value, ...]:
    """Return `inputs` with the weights quantized, if `y` is a layer or an embedding."""
    if is_weighted_layer(y):
        x, weights = inputs
        return x, _quantize_per_channel(weights, channel_axis(y), cache)
    if y.op is ops.recurrent:
        matrices = (x if x.data is None else _quantize_per_channel(x, 0, cache) for x in inputs[1:3])
        return inputs[0], *matrices, *inputs[3:]
    if _is_embedding(y) and y.dtype.kind == "f":
        table, indices = inputs
        if np.abs(np.asarray(table.data)).max() < _MASK_MAGNITUDE:
            return _quantize_per_channel(table, 0, cache), indices
    return inputs


def _makes_clamp_redundant(params: QuantParams, clamp: Value) -> bool:
    """Whether the range of `params` lies within the bounds of `clamp`, or exceeds them by at most one scale."""
    second_lowest = (-127 - params.zero_point) * params.scale
    second_highest = (126 - params.zero_point) * params.scale
    return bool(clamp.attrs["low"] <= second_lowest and second_highest <= clamp.attrs["high"])


class _Quantizer:
    """Builds the quantized graph layer by layer. Its methods take values of the float graph."""

    def __init__(self, ranges: Ranges, *, per_tensor_dense: bool) -> None:
        self._ranges = ranges
        self._cache: ConstantCache = {}
        self._per_tensor_dense = per_tensor_dense
        self._new_values: dict[Value, Value] = {}
        self._conversions: dict[tuple[Value, QuantParams | None], Value] = {}

    def add_input(self, x: Value) -> Value:
        self._new_values[x] = replace(x, quant_params=self._calibrated_params(x)) if x.dtype.kind == "f" else x
        return self._new_values[x]

    def add_layer(self, y: Value, layer: FusedLayer) -> None:
        """Add the layer whose last node is `y`: in int8 if it has such a kernel, and otherwise in float."""
        core, bias = layer.core, layer.bias
        if core.op is ops.clamp:
            x = self._new_values[core.inputs[0]]
            if x.quant_params and _makes_clamp_redundant(x.quant_params, core):
                self._new_values[y] = x
                return
        params: QuantParams | None
        if is_weighted_layer(core):
            params = self._calibrated_params(y)
            x = self.as_quantized(core.inputs[0])
            weights = self._layer_weights(core, x, bias)
            inputs: tuple[Value, ...] = (x, weights)
            bias = _quantize_constant(bias, bias_quant_params(x, weights)) if bias else None
        elif core.op in (loop_begin, loop_end):
            inputs = self._loop_inputs(core)
            params = inputs[core.attrs["of"]].quant_params
        elif params := self._result_params(y, core):
            input_params = params if core.op is ops.concat else None  # A concatenation does not rescale its inputs.
            inputs = tuple(self.as_quantized(x, input_params) for x in core.inputs)
        else:
            inputs = _quantize_weight_inputs(core, tuple(self._convert(x, None) for x in core.inputs), self._cache)
        result = replace(core, inputs=inputs)
        if bias:
            result = result + bias
        if layer.activation:
            result = layer.activation(result)
        self._new_values[y] = replace(result, quant_params=params, name=y.name, layer=y.layer)

    def as_quantized(self, x: Value, params: QuantParams | None = None) -> Value:
        """Return the new `x` in int8: with `params`, or else with those that it has. Integers stay as they are."""
        new = self._new_values.get(x, x)
        if x.dtype.kind != "f":
            return new
        return self._convert(x, params or new.quant_params or self._calibrated_params(x))

    def _loop_inputs(self, y: Value) -> tuple[Value, ...]:
        """Return the new inputs of a loop's begin or end. Sequences go in as they are, and come out in int8."""
        count = y.attrs["loop"].state_count
        states = [self._convert(x, None) for x in y.inputs[:count]]
        if y.op is loop_begin:
            return *states, *(self._new_values.get(x, x) for x in y.inputs[count:])
        return *states, *map(self.as_quantized, y.inputs[count:])

    def _convert(self, x: Value, params: QuantParams | None) -> Value:
        """Return the new `x` with exactly those parameters, or as a float for None. Each conversion is made once."""
        new = self._new_values.get(x, x)
        if new.quant_params == params:
            return new
        if (x, params) not in self._conversions:
            if params and x.data is not None:
                self._conversions[x, params] = _quantize_constant(x, params)
            else:
                self._conversions[x, params] = replace(ops.convert(new), quant_params=params)
        return self._conversions[x, params]

    def _range(self, x: Value) -> tuple[float, float]:
        return self._ranges[x] if x.data is None else (float(x.data.min()), float(x.data.max()))

    def _is_below(self, x: Value, magnitude: float) -> bool:
        return all(abs(bound) < magnitude for bound in self._range(x))

    def _calibrated_params(self, x: Value) -> QuantParams:
        require(self._is_below(x, math.inf), f"the {x} is not finite on the calibration data")
        return QuantParams.for_range(*self._range(x))

    def _result_params(self, y: Value, core: Value) -> QuantParams | None:
        """Return the parameters of a result that has no weights, or None if its operator has to work on floats."""
        data_inputs = core.inputs[:1] if core.op is ops.take else core.inputs
        input_params = [self._new_values[x].quant_params for x in data_inputs if x.data is None]
        if not input_params or not all(input_params) or max(x.rank for x in (y, *data_inputs)) > _MAX_KERNEL_RANK:
            return None
        pads_with_zeros = core.op is ops.pad and not core.attrs["fill"]
        is_plain_pool = core.op is ops.average_pool and core.attrs["window"].has_same_or_valid_pads(
            core.inputs[0].shape[1:3]
        )
        if core.op in _SAME_PARAMS_OPS or pads_with_zeros or is_plain_pool or ops.is_averaging_resize(core):
            return input_params[0]
        last_axis = (y.rank - 1,)
        if core.op in _FIXED_PARAMS and core.attrs.get("axes", last_axis) == last_axis:
            return _FIXED_PARAMS[core.op]
        if core.op not in _REQUANTIZING_OPS:
            return None
        has_no_mask = all(self._is_below(x, _MASK_MAGNITUDE) for x in data_inputs if x.data is not None)
        return self._calibrated_params(y) if has_no_mask else None

    def _layer_weights(self, core: Value, quantized_input: Value, bias: Value | None) -> Value:
        """Quantize a layer's weights, with scales that are coarse enough for its bias to fit."""
        assert quantized_input.quant_params
        float_weights = core.inputs[1]
        min_scales: tuple[float, ...] = ()
        if bias:
            input_scale = quantized_input.quant_params.scale
            min_scales = tuple(np.abs(np.asarray(bias.data)) / (input_scale * _MAX_QUANTIZED_BIAS))
        weights = _quantize_per_channel(float_weights, channel_axis(core), self._cache, min_scales)
        if not (self._per_tensor_dense and core.op is ops.matmul):
            return weights
        assert weights.quant_params
        scales = weights.quant_params.scales
        params = replace(weights.quant_params, scales=(max(scales),) * len(scales))
        key = float_weights, params
        return cached_constant(self._cache, key, lambda: _quantize_keeping_sums(float_weights, params))
