"""Puts weights, and with their ranges also activations, on grids of int8.

Values stay real numbers in the graph, and `Value.quant_params` says how a file stores them.
Only a `convert` joins quantized values to float operators. `rewrite` drops the quantization parameters of computed
values, so this is the last pass.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, QuantParams, Role, Value, literal, rebuilt, require, rewrite
from mslite_train.compiler.passes.folding import Memo, channel_axis, is_weighted, remembered
from mslite_train.compiler.passes.layers import Layer, layers_of

Ranges = Mapping[Value, tuple[float, float]]

_KEEPING = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max)
_RESCALING = (
    *(ops.add, ops.subtract, ops.multiply, ops.concat, ops.reduce_mean),
    *(ops.relu, ops.relu6, ops.leaky_relu, ops.hard_swish),
)
_FIXED = {
    ops.sigmoid: QuantParams((1 / 256,), -128),
    ops.softmax: QuantParams((1 / 256,), -128),
    ops.tanh: QuantParams((1 / 128,)),
}
_MASKING = 1e4  # A constant this large is a mask, beside which no other number would be left.
_LARGEST_BIAS = 2**23


def _on(x: Value, quant_params: QuantParams) -> Value:
    assert x.data is not None
    require(np.isfinite(x.data).all(), f"its constant {x.name!r} is not finite, and so has no int8 form")
    role = Role.BUFFER if x.role is Role.LITERAL else x.role
    return replace(
        x,
        data=quant_params.dequantize(quant_params.quantize(x.data)),
        quant_params=quant_params,
        role=role,
        name=x.name or "constant",
    )


def _by_channel(x: Value, axis: int, memo: Memo, least: tuple[float, ...] = ()) -> Value:
    """`least` has a lower bound for each scale."""

    def make() -> Value:
        rows = np.moveaxis(np.asarray(x.data), axis, 0).reshape(x.shape[axis], -1)
        scales = np.maximum(np.maximum(rows.max(1), -rows.min(1)) / 127, 1e-9)
        return _on(x, QuantParams(tuple(scales.astype(np.float32).tolist()), axis=axis))

    own = remembered(memo, ("int8", x, axis), make)
    assert own.quant_params
    if not least or (np.array(least) <= own.quant_params.scales).all():
        return own
    wider = QuantParams(tuple(np.maximum(least, own.quant_params.scales).astype(np.float32).tolist()), axis=axis)
    return remembered(memo, (x, wider), lambda: _on(x, wider))


def _with_sums_kept(x: Value, quant_params: QuantParams) -> Value:
    """On a coarse grid, rounding would undo a small change that all of a unit's weights share.

    So the weights that are nearest to the next step go there, until the unit's errors add up to nothing.
    """
    rows = np.moveaxis(np.asarray(x.data) / quant_params.scale, quant_params.axis or 0, 0)
    whole = np.rint(rows)
    missing = np.rint((rows - whole).sum(1, keepdims=True))
    ranks = np.argsort(np.argsort((whole - rows) * np.sign(missing), 1), 1)
    whole = (whole + np.sign(missing) * (ranks < np.abs(missing))).clip(-127, 127)
    return _on(replace(x, data=np.moveaxis(whole * quant_params.scale, 0, quant_params.axis or 0)), quant_params)


def _is_look_up(y: Value) -> bool:
    table = y.inputs[0]
    return y.op is ops.take and table.data is not None and table.rank == 2 and y.attrs["axes"] == (0,)


def _with_int8_weights(y: Value, inputs: tuple[Value, ...], memo: Memo) -> tuple[Value, ...]:
    if is_weighted(y):
        return inputs[0], _by_channel(inputs[1], channel_axis(y), memo)
    if _is_look_up(y) and y.dtype.kind == "f" and np.abs(np.asarray(inputs[0].data)).max() < _MASKING:
        return _by_channel(inputs[0], 0, memo), inputs[1]
    return inputs


def with_int8_weights(graph: Graph, memo: Memo) -> Graph:
    return rewrite(graph, lambda y, inputs: rebuilt(y, _with_int8_weights(y, inputs, memo)))


def measured(graph: Graph) -> list[Value]:
    """The values whose ranges `in_int8` needs."""
    return [x for x in (*graph.inputs, *layers_of(graph)) if x.dtype.kind == "f"]


class _Quantizer:
    def __init__(self, ranges: Ranges, memo: Memo, plain_scales: bool) -> None:
        self._ranges, self._memo, self._plain_scales = ranges, memo, plain_scales
        self.new: dict[Value, Value] = {}
        self._converted: dict[tuple[Value, QuantParams | None], Value] = {}

    def quant_params(self, x: Value) -> QuantParams:
        require(self._fits(x, math.inf), f"the {x} is not finite on the calibration data")
        return QuantParams.for_range(*self._range(x))

    def _range(self, x: Value) -> tuple[float, float]:
        return self._ranges[x] if x.data is None else (float(x.data.min()), float(x.data.max()))

    def _fits(self, x: Value, limit: float) -> bool:
        return all(abs(end) < limit for end in self._range(x))

    def _as(self, x: Value, quant_params: QuantParams | None) -> Value:
        if (new := self.new.get(x, x)).quant_params == quant_params:
            return new
        if (x, quant_params) not in self._converted:
            converted = (
                _on(x, quant_params)
                if quant_params and x.data is not None
                else replace(ops.convert(new), quant_params=quant_params)
            )
            self._converted[x, quant_params] = converted
        return self._converted[x, quant_params]

    def whole(self, x: Value) -> Value:
        return self._as(x, self.new.get(x, x).quant_params or self.quant_params(x))

    def _result_grid(self, y: Value, core: Value) -> QuantParams | None:
        """None where the operator has to work on real numbers."""
        data = core.inputs[:1] if core.op is ops.take else core.inputs
        grids = [self.new[x].quant_params for x in data if x.data is None]
        if not (grids and all(grids)) or max(x.rank for x in (y, *data)) > 4:
            return None
        pads_zeros = core.op is ops.pad and not core.attrs["fill"]
        pools = core.op is ops.average_pool and core.attrs["window"].pads_implied(core.inputs[0].shape[1:3])
        if core.op in _KEEPING or pads_zeros or pools:
            return grids[0]
        if core.op in _FIXED and core.attrs.get("axes", (y.rank - 1,)) == (y.rank - 1,):
            return _FIXED[core.op]
        modest = all(self._fits(x, _MASKING) for x in data if x.data is not None)
        return self.quant_params(y) if core.op in _RESCALING and modest else None

    def add(self, y: Value, layer: Layer) -> None:
        core, bias = layer.core, layer.bias
        if core.op is ops.clamp and (own := self.new[core.inputs[0]].quant_params) and _saturates(own, **core.attrs):
            self.new[y] = self.new[core.inputs[0]]
            return
        if is_weighted(core):
            quant_params: QuantParams | None = self.quant_params(y)
            inputs, bias = self._weighted(core, bias)
        elif quant_params := self._result_grid(y, core):
            shared = quant_params if core.op is ops.concat else None
            inputs = tuple(
                x if x.dtype.kind != "f" and x.data is not None else self._operand(x, shared) for x in core.inputs
            )
        else:
            inputs = _with_int8_weights(core, tuple(self._as(x, None) for x in core.inputs), self._memo)
        result = replace(core, inputs=inputs)
        result = result + bias if bias else result
        result = layer.activation(result) if layer.activation else result
        self.new[y] = replace(result, quant_params=quant_params, name=y.name, layer=y.layer)

    def _operand(self, x: Value, quant_params: QuantParams | None) -> Value:
        return self.new[x] if x.dtype.kind != "f" else self._as(x, quant_params) if quant_params else self.whole(x)

    def _weighted(self, core: Value, bias: Value | None) -> tuple[tuple[Value, ...], Value | None]:
        """The sums are int32, in which the bias has to fit."""
        x = self.whole(core.inputs[0])
        assert x.quant_params
        least = tuple(np.abs(np.asarray(bias.data)) / (x.quant_params.scale * _LARGEST_BIAS)) if bias else ()
        weights = _by_channel(core.inputs[1], channel_axis(core), self._memo, least)
        if (
            self._plain_scales
            and core.op is ops.matmul
            and weights.rank == 2
            and (quant_params := weights.quant_params)
        ):
            plain = replace(quant_params, scales=(max(quant_params.scales),) * len(quant_params.scales))
            weights = remembered(self._memo, (core.inputs[1], plain), lambda: _with_sums_kept(core.inputs[1], plain))
        return (x, weights), bias and _on(bias, bias_quant_params(x, weights))


def _saturates(quant_params: QuantParams, low: float, high: float, **_: object) -> bool:
    """Whether the grid ends within a step of those bounds, or between them."""
    return (
        low <= (-127 - quant_params.zero_point) * quant_params.scale
        and (126 - quant_params.zero_point) * quant_params.scale <= high
    )


def bias_quant_params(x: Value, weights: Value) -> QuantParams:
    """That of a layer's bias."""
    assert x.quant_params
    assert weights.quant_params
    return QuantParams(
        tuple((np.array(weights.quant_params.scales, np.float32) * np.float32(x.quant_params.scale)).tolist()),
        0,
        0,
        True,
    )


def in_int8(graph: Graph, ranges: Ranges, memo: Memo, *, plain_scales: bool = False) -> Graph:
    """Layers, and the inputs and outputs, are int8. So is what lies between, as far as LiteRT has kernels for it."""
    readers = Counter([*graph.outputs.values(), *(x for y in graph.values() for x in y.inputs)])
    clamped = {y.inputs[0]: ranges[y] for y in ranges if y.op is ops.clamp and readers[y.inputs[0]] == 1}
    quantizer = _Quantizer({**ranges, **clamped}, memo, plain_scales)
    for x in graph.inputs:
        quantizer.new[x] = replace(x, quant_params=quantizer.quant_params(x)) if x.dtype.kind == "f" else x
    for y, layer in layers_of(graph).items():
        quantizer.add(y, layer)
    outputs = {
        name: quantizer.whole(y) if y.dtype.kind == "f" else quantizer.new.get(y, y)
        for name, y in graph.outputs.items()
    }
    return replace(graph, inputs=tuple(quantizer.new[x] for x in graph.inputs), outputs=outputs)


def simulated(graph: Graph) -> Graph:
    """A graph of real numbers that rounds where this one does."""

    def rounded(x: Value, quant_params: QuantParams | None) -> Value:
        if not quant_params:
            return x
        steps = ops.clip(
            ops.floor(x / quant_params.scale + 0.5), -128 - quant_params.zero_point, 127 - quant_params.zero_point
        )
        return steps * literal(quant_params.scale, x.dtype)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        inputs = tuple(rounded(x, x.quant_params) if x.role is Role.INPUT else x for x in inputs)
        return rounded(inputs[0] if y.op is ops.convert else rebuilt(y, inputs), y.quant_params)

    plain = {x: replace(x, quant_params=None) for x in graph.values() if x.quant_params and x.data is not None}
    return rewrite(graph, rule, plain)
