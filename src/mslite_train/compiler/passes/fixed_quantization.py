"""Quantizes a graph that says itself where it rounds: that of an int8 source, or of quantization-aware training.

Each `fake_quantize` node becomes the `quant_params` of a value, in the form that `quantization.py` describes. Nothing
else is rounded, so the export computes what the graph does, and needs no calibration. A node works on integers if its
inputs are rounded, its result is rounded next, and it has an int8 kernel. Any other stays float32.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, QuantParams, Value
from mslite_train.compiler.passes.folding import ConstantCache, cached_constant, channel_axis, is_weighted_layer
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.compiler.passes.quantization import FIXED_PARAMS, has_integer_kernel, keeps_params
from mslite_train.compiler.passes.quantized_weights import (
    bias_quant_params,
    convert_to,
    is_embedding,
    quantize_constant,
    quantize_layer_weights,
)
from mslite_train.compiler.passes.rounding import find_weight_scales, params_of, picks_elements

_CLIPPING_OPS = (ops.relu, ops.relu6, ops.clamp)


def with_fixed_quantization(graph: Graph, *, float_ports: bool) -> Graph:
    """With `float_ports` the inputs and outputs are floats. Otherwise those that the graph rounds are int8."""
    quantizer = _FixedQuantizer(_next_roundings(graph))
    inputs = tuple(x if float_ports else quantizer.add_input(x) for x in graph.inputs)
    for y, layer in fuse_layers(graph).items():
        quantizer.add_layer(y, layer)
    outputs = {name: quantizer.convert(y, None) if float_ports else quantizer[y] for name, y in graph.outputs.items()}
    return replace(graph, inputs=inputs, outputs=outputs)


def _next_roundings(graph: Graph) -> dict[Value, QuantParams | None]:
    """Return the parameters to which each value may be rounded at once, since all its readers will do so anyway."""
    wanted: defaultdict[Value, set[QuantParams | None]] = defaultdict(set, {y: {None} for y in graph.outputs.values()})
    roundings: dict[Value, QuantParams | None] = {}
    for y in reversed(graph.values()):
        roundings[y] = wanted[y].pop() if len(wanted[y]) == 1 else None
        for position, x in enumerate(y.inputs):
            if y.op is ops.fake_quantize:
                wanted[x].add(params_of(y))
            elif position == 0 and (picks_elements(y) or y.op in _CLIPPING_OPS):
                wanted[x].add(roundings[y])
            else:
                wanted[x].add(None)
    return roundings


def _clips_nothing(y: Value, params: QuantParams) -> bool:
    """Whether `y` is a ReLU or a clamp that changes no quantized value with those parameters."""
    if y.op not in _CLIPPING_OPS:
        return False
    low = y.attrs.get("low", 0)
    high = y.attrs.get("high", 6 if y.op is ops.relu6 else math.inf)
    return bool(np.array_equal(params.quantize(np.array([low, high], float)), [-128, 127]))


class _FixedQuantizer:
    """Builds the quantized graph layer by layer. Its methods take values of the float graph."""

    def __init__(self, next_roundings: dict[Value, QuantParams | None]) -> None:
        self._next_roundings = next_roundings
        self._cache: ConstantCache = {}
        self._new_values: dict[Value, Value] = {}
        self._convert_once = functools.cache(convert_to)

    def __getitem__(self, x: Value) -> Value:
        return self._new_values.get(x, x)

    def add_input(self, x: Value) -> Value:
        if params := self._next_roundings[x]:
            self._new_values[x] = replace(x, quant_params=params)
        return self[x]

    def convert(self, x: Value, params: QuantParams | None) -> Value:
        """Return the new `x` with exactly those parameters, or as a float for None. Each conversion is made once."""
        return self._convert_once(self[x], params)

    def add_layer(self, y: Value, layer: FusedLayer) -> None:
        core, bias = layer.core, layer.bias
        input_params = self[core.inputs[0]].quant_params if core.inputs else None
        if core.op is ops.fake_quantize:
            self._new_values[y] = self.convert(core.inputs[0], params_of(core))
            return
        if input_params and _clips_nothing(core, input_params):
            self._new_values[y] = self[core.inputs[0]]
            return
        params = self._result_params(y, core)
        if not params:
            inputs = self._float_inputs(core)
        elif is_weighted_layer(core):
            assert input_params
            x = self[core.inputs[0]]
            exact = replace(core, inputs=(x, self._exactly_quantized(core.inputs[1], channel_axis(core))))
            inputs = x, quantize_layer_weights(exact, input_params, bias, self._cache, per_tensor_dense=False)
            bias = quantize_constant(bias, bias_quant_params(*inputs)) if bias else None
        else:
            inputs = tuple(self._operand(x, params if core.op is ops.concat else None) for x in core.inputs)
        result = layer.completed(replace(core, inputs=inputs), bias)
        self._new_values[y] = replace(result, quant_params=params, name=y.name, layer=y.layer)

    def _result_params(self, y: Value, core: Value) -> QuantParams | None:
        """Return the parameters of a layer's result, or None if the layer has to work on floats."""
        input_params = [self[x].quant_params for x in core.inputs if x.data is None and x.dtype.kind == "f"]
        if not input_params or not all(input_params):
            return None
        params = self._next_roundings[y]
        if is_weighted_layer(core):
            return params
        if not has_integer_kernel(y, core, bits=8):
            return None
        if picks_elements(core):
            return input_params[0]
        if core.op is ops.relu:
            return params or input_params[0]
        if keeps_params(core):
            return params if params == input_params[0] else None
        return None if core.op in FIXED_PARAMS and params != FIXED_PARAMS[core.op] else params

    def _operand(self, x: Value, params: QuantParams | None) -> Value:
        """Return an input of a node without weights. `params` are those that it must have, if any."""
        if x.dtype.kind != "f":
            return self[x]
        if not params and x.data is not None:
            params = QuantParams.for_range(float(x.data.min()), float(x.data.max()))
        return self.convert(x, params) if params else self[x]

    def _float_inputs(self, core: Value) -> tuple[Value, ...]:
        """Return the inputs of a float node. Its weights are stored as int8 if that loses nothing."""
        inputs = [self.convert(x, None) for x in core.inputs]
        if is_weighted_layer(core):
            inputs[1] = self._exactly_quantized(inputs[1], channel_axis(core))
        elif is_embedding(core) and core.dtype.kind == "f":
            inputs[0] = self._exactly_quantized(inputs[0], 0)
        return tuple(inputs)

    def _exactly_quantized(self, weights: Value, axis: int) -> Value:
        """Return `weights` with the scales that they have been rounded to, or as they are if there are none."""

        def quantize() -> Value:
            data = np.asarray(weights.data)
            scales = np.broadcast_to(find_weight_scales(data, axis).scales, data.shape[axis])
            if not scales.any() or np.compress(scales == 0, data, axis).any():
                return weights
            scales = np.where(scales > 0, scales, scales.max())  # Any scale holds a channel of zeros.
            return quantize_constant(weights, QuantParams(tuple(scales.tolist()), axis=axis))

        return cached_constant(self._cache, ("exact", weights, axis), quantize)
