"""Finds, reads and removes the fake quantization of a graph that rounds as an int8 model does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Graph, QuantParams, Role, Value, rewrite
from mslite_train.compiler.passes.folding import evaluate_lazily

INT8_STEPS = 255
_MAX_WEIGHT = 127  # Symmetric int8 weights leave out -128.
_TOLERANCE = 2e-3  # In steps. It is well above float32's error in a dequantized weight.
_SAMPLED_COLUMNS = 32

# Each element of their result is one of their first input.
_PICKING_OPS = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max)


def picks_elements(y: Value) -> bool:
    """Whether `y` has only elements of its first input, and zeros. Rounding before it is the same as after it."""
    return y.op in _PICKING_OPS or (y.op is ops.pad and not y.attrs["fill"])


def find_rounding(x: Value) -> Value | None:
    """Return the `fake_quantize` node that has rounded all elements of `x`, if there is one."""
    while picks_elements(x):
        x = x.inputs[0]
    return x if x.op is ops.fake_quantize else None


def count_steps(rounding: Value) -> int:
    """Return how many steps the range of a `fake_quantize` node has."""
    steps: float = (rounding.attrs["high"] - rounding.attrs["low"]) / rounding.attrs["scale"]
    return round(steps)


def is_any_rounding(y: Value) -> bool:
    """Whether `y` rounds an input or an activation."""
    return y.op is ops.fake_quantize and y.depends_on_inputs


def is_int8_rounding(y: Value) -> bool:
    return is_any_rounding(y) and count_steps(y) == INT8_STEPS


def rounds_activations(graph: Graph, is_rounding: Callable[[Value], bool] = is_any_rounding) -> bool:
    """Whether the graph has such a rounding after a layer. One that only rounds an input does not count."""
    after_weights: set[Value] = set()
    for y in graph.values():
        is_weight = y.role is Role.PARAMETER or (y.data is not None and y.rank > 1)
        if is_weight or not after_weights.isdisjoint(y.inputs):
            if is_rounding(y):
                return True
            after_weights.add(y)
    return False


def params_of(rounding: Value) -> QuantParams:
    """Return the parameters of a node for which `is_int8_rounding` holds."""
    scale = rounding.attrs["scale"]
    return QuantParams((scale,), -128 - round(rounding.attrs["low"] / scale))


def rounded_to(x: Value, params: QuantParams) -> Value:
    """Return `x` fake-quantized with those parameters, unless it already is."""
    low, high = (limit * params.scale for limit in params.centred_limits)
    attrs = {"scale": params.scale, "low": low, "high": high}
    earlier = find_rounding(x)
    return x if earlier and earlier.attrs == attrs else ops.fake_quantize(x, **attrs)


def without_rounding(graph: Graph, keeps: Callable[[Value], bool] = lambda y: False) -> Graph:
    """Make a clamp of each `fake_quantize` node, but of those for which `keeps` is true. Layers count on the range."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.fake_quantize or keeps(y):
            return None
        return ops.clamp(inputs[0], low=y.attrs["low"], high=y.attrs["high"], of_range=True)

    return rewrite(graph, rule) if any(y.op is ops.fake_quantize for y in graph.values()) else graph


def without_hidden_rounding(graph: Graph) -> Graph:
    """Make each recurrent layer keep its hidden state in floats."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not rounds_hidden_state(y):
            return None
        cell = replace(ops.cell_of(y), hidden_rounding=())
        return ops.recurrent(*inputs, of=y.attrs["of"], **cell.attributes)

    return rewrite(graph, rule) if any(map(rounds_hidden_state, graph.values())) else graph


def rounds_hidden_state(y: Value) -> bool:
    return y.op is ops.recurrent and "hidden_rounding" in y.attrs


def rounds_weights(graph: Graph) -> bool:
    return any(y.op is ops.fake_quantize_weights for y in graph.values())


def without_weight_rounding(graph: Graph) -> Graph:
    return rewrite(graph, lambda y, inputs: inputs[0] if y.op is ops.fake_quantize_weights else None)


def with_weight_rounding_folded(graph: Graph) -> Graph:
    """Replace each fake-quantized weight by its rounded numbers, under the same name."""
    rounded = {
        y: replace(y.inputs[0], data=evaluate_lazily(y))
        for y in graph.values()
        if y.op is ops.fake_quantize_weights and y.inputs[0].data is not None
    }
    return rewrite(graph, given=rounded) if rounded else graph


@dataclass(frozen=True)
class WeightScales:
    """How a weight is stored in integers. The arrays have one entry, or one for each channel along `axis`."""

    scales: Array
    zero_points: Array
    axis: int | None = None
    low: int = -128
    high: int = 127

    def apply(self, weights: Value) -> Value:
        """Return `weights` fake-quantized in this way."""
        shape = [-1 if axis == self.axis else 1 for axis in range(weights.rank)]
        scales, zero_points = (np.asarray(array, FLOAT).reshape(shape) for array in (self.scales, self.zero_points))
        symmetric = self.low < 0 and not zero_points.any()
        return ops.fake_quantize_weights(
            weights, scales, zero_points, channel_axis=self.axis, low=self.low, high=self.high, symmetric=symmetric
        )


def find_weight_scales(weights: Array, axis: int) -> WeightScales:
    """Return the scales with which symmetric int8 holds `weights` exactly: one for all, or else one for each channel.

    A channel that has no such scale gets 0.
    """
    channels = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
    common = _exact_scales(channels.reshape(1, -1))
    if common.all():
        return WeightScales(common, np.zeros(1))
    return WeightScales(_exact_scales(channels), np.zeros(1), axis)


def _exact_scales(rows: Array) -> Array:
    """Return for each row the finest scale of which all its entries are multiples that int8 holds, or 0."""
    peaks = np.abs(rows).max(1)
    scales = np.zeros(len(rows), FLOAT)
    pending = np.flatnonzero(peaks)
    for steps in range(_MAX_WEIGHT, 0, -1):
        matches = pending
        for columns in (slice(_SAMPLED_COLUMNS), slice(None)):  # A few entries rule out most scales cheaply.
            multiples = rows[matches, columns] / (peaks[matches, None] / steps)
            matches = matches[(np.abs(multiples - np.rint(multiples)) < _TOLERANCE).all(1)]
        scales[matches] = peaks[matches] / steps
        pending = pending[scales[pending] == 0]
        if not pending.size:
            break
    return scales
