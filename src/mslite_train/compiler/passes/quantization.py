"""Gives a graph integer activations, by LiteRT's scheme and as a `Plan` says. `export/quantizing.py` makes the plan.

Values stay floats in the graph. A quantized one has `Value.quant_params`, which says how a file stores it. Only a
`convert` node joins values of different types. `rewrite` drops the parameters of computed values, so this must be the
last pass.

A loop's body is quantized like any other nodes. Its states stay floats, so that no rounding adds up over the steps.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, QuantParams, Role, Value, literal, rebuild, require, rewrite
from mslite_train.compiler.passes import fused_lstm
from mslite_train.compiler.passes.folding import ConstantCache, is_weighted_layer
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.compiler.passes.loops import loop_begin, loop_end
from mslite_train.compiler.passes.quantized_weights import (
    MASK_MAGNITUDE,
    bias_quant_params,
    convert_to,
    corrected_bias,
    quantize_constant,
    quantize_layer_weights,
    quantize_weight_inputs,
)

Ranges = Mapping[Value, tuple[float, float]]  # The least and the greatest number that each value has to hold.
FLOAT_BITS = 32  # Where a layer's bits are given, this stands for float32.

# The int8 kernels besides layers: their result has the input's parameters, its own, or those that LiteRT prescribes.
SAME_PARAMS_OPS = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max)
REQUANTIZING_OPS = (
    *(ops.add, ops.subtract, ops.multiply, ops.concat, ops.reduce_mean),
    *(ops.relu, ops.relu6, ops.leaky_relu, ops.hard_swish),
)
FIXED_PARAMS = {
    ops.sigmoid: QuantParams((1 / 256,), -128),
    ops.softmax: QuantParams((1 / 256,), -128),
    ops.tanh: QuantParams((1 / 128,)),
}
_FIXED_INT16_PARAMS = QuantParams((1 / 32768,), bits=16)
_WITHOUT_INT16_KERNEL = (ops.take, ops.broadcast, ops.reduce_max)  # In TensorFlow Lite Micro.
_MAX_KERNEL_RANK = 4


@dataclass(frozen=True)
class Plan:
    """How to quantize one graph. All values are those of the float graph."""

    ranges: Mapping[int, Ranges]  # For 8 and for 16 bits.
    bits: int = 8
    wider_layers: Mapping[Value, int] = field(default_factory=dict)  # The bits of the layers that get more.
    float_ports: Set[Value] = frozenset()  # The inputs and outputs that stay floats.
    integer_ports: Set[Value] = frozenset()  # Those that have to be integers, even if a float would be better.
    pinned: Mapping[Value, QuantParams] = field(default_factory=dict)  # Parameters that the interface prescribes.
    input_means: Mapping[Value, Array] = field(default_factory=dict)  # By channel, for correcting a layer's bias.
    mean_errors: Mapping[Value, Array] = field(default_factory=dict)  # What a layer's bias has to undo besides.
    per_tensor_dense: bool = False  # Whether a dense layer has one scale for all its units.


@dataclass
class Rounding:
    """What quantizing does to one layer or input: it rounds the result to `params`, and replaces `constants`."""

    params: QuantParams | None = None
    constants: dict[Value, Value] = field(default_factory=dict)


class Quantized(NamedTuple):
    """A quantized graph, and what became of the values of the float graph."""

    graph: Graph
    layer_bits: Mapping[Value, int]  # For each layer that computes on the inputs' floats, by its last node.
    roundings: Mapping[Value, Rounding]


def with_integer_activations(graph: Graph, plan: Plan, cache: ConstantCache) -> Quantized:
    """Quantize the layers, inputs and outputs, and all between them that LiteRT has integer kernels for.

    `cache` keeps the rounded weights, for a further call on the same graph.
    """
    quantizer = _Quantizer(plan, cache)
    inputs = tuple(quantizer.add_input(x) for x in graph.inputs)
    for y, layer in fuse_layers(graph).items():
        quantizer.add_layer(y, layer)
    outputs = {name: quantizer.add_output(y) for name, y in graph.outputs.items()}
    return Quantized(replace(graph, inputs=inputs, outputs=outputs), quantizer.layer_bits, dict(quantizer.roundings))


def keeps_params(core: Value) -> bool:
    """Whether the integer kernel of `core` gives its result the parameters of its input."""
    if core.op is ops.average_pool:
        return bool(core.attrs["window"].has_same_or_valid_pads(core.inputs[0].shape[1:3]))
    pads_with_zeros = core.op is ops.pad and not core.attrs["fill"]
    return core.op in SAME_PARAMS_OPS or pads_with_zeros or ops.is_averaging_resize(core)


def has_integer_kernel(y: Value, core: Value, bits: int) -> bool:
    """Whether there is a kernel with those bits for the layer `y`, whose `core` has no weights."""
    data_inputs = core.inputs[:1] if core.op is ops.take else core.inputs
    if max(x.rank for x in (y, *data_inputs)) > _MAX_KERNEL_RANK:
        return False
    if keeps_params(core):
        return bits == 8 or core.op not in _WITHOUT_INT16_KERNEL
    if core.op in FIXED_PARAMS:
        last_axis = (y.rank - 1,)
        return bool(core.attrs.get("axes", last_axis) == last_axis)
    has_no_mask = all(abs(x.data).max() < MASK_MAGNITUDE for x in data_inputs if x.data is not None and x.size)
    return core.op in REQUANTIZING_OPS and has_no_mask


def makes_clamp_redundant(params: QuantParams, clamp: Value) -> bool:
    """Whether the range of `params` lies within the bounds of `clamp`, or exceeds them by at most one scale."""
    least, greatest = params.centred_limits
    second_lowest = (least + 1) * params.scale
    second_highest = (greatest - 1) * params.scale
    return bool(clamp.attrs["low"] <= second_lowest and second_highest <= clamp.attrs["high"])


def with_simulated_quantization(graph: Graph) -> Graph:
    """Return a float graph that rounds wherever the quantized `graph` does, so that its errors can be measured."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        inputs = tuple(_rounded(x, x.quant_params) if x.role is Role.INPUT else x for x in inputs)
        return _rounded(inputs[0] if y.op is ops.convert else rebuild(y, inputs), y.quant_params)

    constants = {x: replace(x, quant_params=None) for x in graph.values() if x.quant_params and x.data is not None}
    return rewrite(graph, rule, constants)


def with_simulated_roundings(
    graph: Graph,
    roundings: Mapping[Value, Rounding],
    adjust: Callable[[Value, Value], Value] = lambda y, simulated: simulated,
) -> Graph:
    """Return the float `graph` with only those roundings, so that their share of the error can be measured.

    `adjust` gets each float node with its simulated result, and returns what goes on to be rounded.
    """
    params = {x: rounding.params for x, rounding in roundings.items()}

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        inputs = tuple(_rounded(x, params.get(x)) if x.role is Role.INPUT else x for x in inputs)
        return _rounded(adjust(y, rebuild(y, inputs)), params.get(y))

    constants = {
        old: replace(old, data=new.data) for rounding in roundings.values() for old, new in rounding.constants.items()
    }
    return rewrite(graph, rule, constants)


def graph_of_mean_errors(graph: Graph, roundings: Mapping[Value, Rounding]) -> tuple[Graph, list[Value]]:
    """Return a graph with an output for each quantized layer that has a bias, and those layers.

    The output is the mean error of the layer's channels in each sample. The graph subtracts it before it goes on, so
    that one run gives what each bias has to undo once all earlier ones are corrected.
    """
    layers = {y: layer for y, layer in fuse_layers(graph).items() if layer.bias and y in roundings}
    sums = {y.inputs[0] if layer.activation else y: y for y, layer in layers.items() if roundings[y].constants}
    errors: dict[Value, Value] = {}
    # Nodes run in the order in which they are made. So each float node is made again beside its simulated one, or else
    # all float results would have to wait in memory.
    floats: dict[Value, Value] = {}

    def adjust(y: Value, simulated: Value) -> Value:
        floats[y] = rebuild(y, [floats.get(x, x) for x in y.inputs])
        if y not in sums:
            return simulated
        errors[sums[y]] = ops.reduce(ops.reduce_mean, simulated - floats[y], range(1, y.rank - 1))
        return simulated - errors[sums[y]]

    with_simulated_roundings(graph, roundings, adjust)
    input_axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
    outputs = {f"mean error {index}": error for index, error in enumerate(errors.values())}
    return replace(graph, outputs=outputs, batch_axes=input_axes, batch_independent=False), list(errors)


def _rounded(x: Value, params: QuantParams | None) -> Value:
    if not params:
        return x
    integers = ops.clip(ops.floor(x / params.scale + 0.5), *params.centred_limits)
    return integers * literal(params.scale, x.dtype)


def _hard_swish_in_int16(x: Value) -> Value:
    """No runtime has that kernel, but all have those of `x * (relu6(x + 3) / 6)`."""

    def number(value: float) -> Value:
        return quantize_constant(literal(value, x.dtype), QuantParams.for_range(0, value, 16))

    six_gates = replace(ops.relu6(x + number(3)), quant_params=QuantParams.for_range(0, 6, 16))
    return x * replace(six_gates * number(1 / 6), quant_params=QuantParams.for_range(0, 1, 16))


class _Quantizer:
    """Builds the quantized graph layer by layer. Its methods take values of the float graph."""

    def __init__(self, plan: Plan, cache: ConstantCache) -> None:
        self.layer_bits: dict[Value, int] = {}
        self.roundings: defaultdict[Value, Rounding] = defaultdict(Rounding)
        self._plan = plan
        self._cache = cache
        self._new_values: dict[Value, Value] = {}
        self._convert_once = functools.cache(convert_to)

    def add_input(self, x: Value) -> Value:
        self._new_values[x] = x
        if x.dtype.kind == "f" and x not in self._plan.float_ports:
            params = self._calibrated_params(x, self._plan.bits)
            self._new_values[x] = replace(x, quant_params=params)
            self.roundings[x].params = params
        return self._new_values[x]

    def add_output(self, y: Value) -> Value:
        if y in self._plan.float_ports:
            return self._convert(y, None)
        return self._as_quantized(y, self._plan.bits, self._plan.pinned.get(y))

    def add_layer(self, y: Value, layer: FusedLayer) -> None:
        """Add the layer whose last node is `y`: on integers if it has such a kernel, and otherwise on floats."""
        core, bias = layer.core, layer.bias
        bits = self._plan.wider_layers.get(y, self._plan.bits)
        if core.op is ops.clamp:
            x = self._new_values[core.inputs[0]]
            if x.quant_params and x.quant_params.bits == bits and makes_clamp_redundant(x.quant_params, core):
                self._new_values[y] = x
                self.layer_bits[y] = bits
                return
        params: QuantParams | None = None
        if core.op in (loop_begin, loop_end):
            inputs = self._loop_inputs(core)
            params = inputs[core.attrs["of"]].quant_params
        elif bits == FLOAT_BITS:
            inputs = tuple(self._convert(x, None) for x in core.inputs)
        elif is_weighted_layer(core):
            params = self.roundings[y].params = self._calibrated_params(y, bits)
            inputs, bias = self._weighted_inputs(y, layer, bits)
        elif bits == 8 and fused_lstm.has_int8_kernel(core):
            params = self.roundings[y].params = fused_lstm.HIDDEN_PARAMS
            inputs = self._lstm_inputs(core)
        elif self._has_integer_kernel(y, core, bits):
            inputs, params = self._weightless_inputs(y, core, bits)
        else:
            inputs = quantize_weight_inputs(core, tuple(self._convert(x, None) for x in core.inputs), self._cache)
        if y.depends_on_inputs and y.dtype.kind == "f" and core.op not in (loop_begin, loop_end):
            self.layer_bits[y] = params.bits if params else FLOAT_BITS
        if core.op is ops.hard_swish and params and bits == 16:
            result = _hard_swish_in_int16(*inputs)
        else:
            result = replace(core, inputs=inputs)
        result = layer.completed(result, bias)
        self._new_values[y] = replace(result, quant_params=params, name=y.name, layer=y.layer)

    def _weighted_inputs(self, y: Value, layer: FusedLayer, bits: int) -> tuple[tuple[Value, ...], Value | None]:
        """Return the quantized input and weights of a layer, and its quantized bias."""
        core, bias = layer.core, layer.bias
        x = self._as_quantized(core.inputs[0], bits)
        assert x.quant_params
        weights = quantize_layer_weights(
            core, x.quant_params, bias, self._cache, per_tensor_dense=self._plan.per_tensor_dense
        )
        constants = self.roundings[y].constants
        constants[core.inputs[1]] = weights
        if not bias:
            return (x, weights), None
        means = self._plan.input_means.get(core.inputs[0])
        corrected = bias if means is None else corrected_bias(core, bias, weights, means)
        if y in self._plan.mean_errors:
            corrected = replace(corrected, data=corrected.data - self._plan.mean_errors[y])
        constants[bias] = quantize_constant(corrected, bias_quant_params(x, weights))
        return (x, weights), constants[bias]

    def _lstm_inputs(self, y: Value) -> tuple[Value, ...]:
        """Return the quantized inputs of a fused LSTM. A gate's bias is added to the sums over the sequence's step."""
        x = self._as_quantized(y.inputs[0], 8)
        gates = fused_lstm.Gates.of(quantize_weight_inputs(y, y.inputs, self._cache)[1:])
        biases = [
            quantize_constant(bias, bias_quant_params(x, weights))
            for bias, weights in zip(gates.biases, gates.input_weights, strict=True)
        ]
        constants = (*gates.input_weights, *gates.recurrent_weights, *biases)
        self.roundings[y].constants |= dict(zip(y.inputs[1:], constants, strict=True))
        return x, *constants

    def _has_integer_kernel(self, y: Value, core: Value, bits: int) -> bool:
        """Whether a node without weights works on integers. After a node that has no such kernel, it does not."""
        data_inputs = core.inputs[:1] if core.op is ops.take else core.inputs
        computed = [x for x in data_inputs if x.data is None]
        return bool(computed) and all(map(self._may_be_rounded, computed)) and has_integer_kernel(y, core, bits)

    def _may_be_rounded(self, x: Value) -> bool:
        return bool(self._new_values[x].quant_params) or x in self._plan.wider_layers or x in self._plan.float_ports

    def _weightless_inputs(self, y: Value, core: Value, bits: int) -> tuple[tuple[Value, ...], QuantParams | None]:
        """Return the quantized inputs of a node without weights, and the parameters of its result."""
        if keeps_params(core):
            inputs = tuple(self._as_quantized(x, bits) for x in core.inputs)
            return inputs, inputs[0].quant_params
        if core.op in FIXED_PARAMS:
            params = FIXED_PARAMS[core.op] if bits == 8 else _FIXED_INT16_PARAMS
        else:
            params = self._calibrated_params(y, bits)
        input_params = params if core.op is ops.concat else None  # A concatenation does not rescale its inputs.
        inputs = tuple(self._as_quantized(x, bits, input_params) for x in core.inputs)
        constants = {old: new for old, new in zip(core.inputs, inputs, strict=True) if old.data is not None}
        self.roundings[y] = Rounding(params, constants)
        return inputs, params

    def _loop_inputs(self, y: Value) -> tuple[Value, ...]:
        """Return the new inputs of a loop's begin or end. Sequences go in as they are, and come out quantized."""
        count = y.attrs["loop"].state_count
        inputs = [self._convert(x, None) for x in y.inputs[:count]]
        for x in y.inputs[count:]:
            stays = y.op is loop_begin or x in self._plan.wider_layers
            inputs.append(self._new_values.get(x, x) if stays else self._as_quantized(x, self._plan.bits))
        return tuple(inputs)

    def _as_quantized(self, x: Value, bits: int, params: QuantParams | None = None) -> Value:
        """Return the new `x` with `params`, or else with any of those bits. Integers stay as they are."""
        new = self._new_values.get(x, x)
        if x.dtype.kind != "f":
            return new
        if not params and new.quant_params and new.quant_params.bits == bits:
            return new
        if not params:
            params = self._calibrated_params(x, bits)
            if x.data is None and not (new.quant_params and new.quant_params.bits < bits):
                self.roundings[x].params = params
        return self._convert(x, params)

    def _convert(self, x: Value, params: QuantParams | None) -> Value:
        """Return the new `x` with exactly those parameters, or as a float for None. Each conversion is made once."""
        return self._convert_once(self._new_values.get(x, x), params)

    def _calibrated_params(self, x: Value, bits: int) -> QuantParams:
        pinned = self._plan.pinned.get(x)
        if pinned and pinned.bits == bits:
            return pinned
        bounds = self._plan.ranges[bits][x] if x.data is None else (float(x.data.min()), float(x.data.max()))
        require(all(map(math.isfinite, bounds)), f"the {x} is not finite on the calibration data")
        return QuantParams.for_range(*bounds, bits)
