"""Rescales the channels of activations, so that a quiet channel keeps its precision beside a loud one in int8.

An activation has one scale for all its channels, but weights have one for each. So a layer divides each channel of its
result by a factor, and the layers that read the result multiply their weights by it. The float results stay the same.

The values between those layers form a *group*, which shares the factors. It reaches across all that commutes with
them: ReLUs, pools, residual sums, and the product of a squeeze-and-excite block. A SiLU or a hard swish is
`x * gate(x)`, where only the gate needs the true `x`. One more multiplication restores it there.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Graph, Value, literal, rebuild, rewrite
from mslite_train.compiler.ir.sizes import examples_of, is_dynamic
from mslite_train.compiler.passes import ranges
from mslite_train.compiler.passes.folding import channel_axis, is_weighted_layer
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.compiler.passes.patterns import count_readers, skip_layout_changes
from mslite_train.compiler.passes.quantized_weights import blocks_by_group
from mslite_train.compiler.passes.ranges import Interval, Statistics
from mslite_train.system import lazy

_CHANNELWISE_OPS = (ops.relu, ops.relu6, ops.leaky_relu, ops.max_pool, ops.average_pool, ops.reshape)
_AXIS_OPS = (ops.reduce_mean, ops.reduce_max, ops.crop, ops.concat, ops.resize, ops.pad)  # Along other axes, that is.
_MIN_SAMPLES = 8  # Fewer say too little about a single channel.
_MIN_MARGIN = 0.01  # A channel that barely fires still gets this share of its range before the ReLU.
# A channel that was quiet in calibration may be loud on other samples. So it gets more room than it has needed, and a
# small factor has to gain more than this share of the signal's power, times the square of its logarithm.
_HEADROOM = 1.25
_HEADROOM_OF_FEW_SAMPLES = 2  # This, over the square root of the number of samples, is added.
_RISK = 1.5e-4
_STRENGTHS = (0.3, 0.5, 0.75, 1.0)  # Full equalization can cost the next layer's weights more than it gains.
_SEARCH_ROUNDS = 3
_SEARCH_STEPS = np.array([1, 0.85, 1.2, 0.7, 1.4, 0.5, 2, 0.25, 4])  # A tie goes to the first, which changes nothing.
_SIDE_BRANCH_WEIGHT = 0.03
_MIN_DEVIATION = 0.02  # As a share of a channel's range. The noise in a nearly constant channel must not outweigh all.
_FACTOR_STEPS = 255  # Factors are multiples of one over this, so that int8 holds them exactly.
# The least gains, as shares of the signal's power, for which a group is rescaled: for free, and with more operators.
_MIN_GAIN = 1e-4
_MIN_GAIN_WITH_OPERATORS = 2e-4


@dataclass(eq=False)
class _Group:
    values: list[Value]  # Layers, by their last nodes.
    readers: list[Value] = field(default_factory=list)  # The nodes with weights that read them.
    gates: list[Value] = field(default_factory=list)  # The nodes that need one of them as it was.
    is_fixed: bool = False


class _Channels(NamedTuple):
    """The range of each channel of one value, which includes 0, and its variance within that."""

    low: Array
    high: Array
    variance: Array


class Equalized(NamedTuple):
    graph: Graph
    statistics: Mapping[Value, Statistics] | None  # None if it has new nodes, and so has to be measured again.


def with_channels_equalized(
    graph: Graph, statistics: Mapping[Value, Statistics], sample_count: int, *, of_gates: bool, may_add_operators: bool
) -> Equalized:
    """Rescale each group that gains enough from it. If none does, the result has `graph` itself.

    The product of a squeeze-and-excite block takes the factors of its features, or with `of_gates` those of its gates.
    Then only the groups of such gates are rescaled.
    """
    if sample_count < _MIN_SAMPLES:
        return Equalized(graph, statistics)
    layers = fuse_layers(graph)
    intervals = ranges.relevant_intervals(graph)
    margin = max(0.1, 1.5 / math.sqrt(sample_count))  # Other samples go further than those of calibration.
    headroom = _HEADROOM + _HEADROOM_OF_FEW_SAMPLES / math.sqrt(sample_count)
    factors: dict[_Group, Array] = {}
    for group in _find_groups(graph, layers, of_gates=of_gates):
        if group.is_fixed or not group.readers or (group.gates and not may_add_operators):
            continue
        if of_gates and not any(_match_gated_product(y) for y in group.values):
            continue
        period = math.gcd(*(y.shape[-1] for y in group.values))  # A flattened image repeats its channels.
        channels = {
            y: _channel_ranges(statistics[y], intervals[ranges.measured_value(y, layers[y])], period, margin)
            for y in group.values
        }
        if period > 1 and (best := _best_factors(group, channels, headroom)) is not None:
            factors[group] = best
    if not factors:
        return Equalized(graph, statistics)
    divisors = {y: np.resize(row, y.shape[-1]) for group, row in factors.items() for y in group.values}
    gates = {node for group in factors for node in group.gates}
    rescaled = _rescaled(graph, layers, divisors, gates)
    return Equalized(rescaled, None if gates else _rescaled_statistics(graph, rescaled, statistics, divisors))


def _rescaled_statistics(
    graph: Graph, rescaled: Graph, statistics: Mapping[Value, Statistics], divisors: Mapping[Value, Array]
) -> dict[Value, Statistics] | None:
    """Return what measuring `rescaled` would give, if its nodes correspond to those of `graph` one by one."""
    old_nodes, new_nodes = ([y for y in each.values() if y.op] for each in (graph, rescaled))
    if [y.op for y in old_nodes] != [y.op for y in new_nodes]:
        return None
    counterparts = dict(zip(old_nodes, new_nodes, strict=True))
    return {
        counterparts.get(y, y): seen.divided_by(divisors[y]) if y in divisors else seen
        for y, seen in statistics.items()
    }


def _find_groups(graph: Graph, layers: Mapping[Value, FusedLayer], *, of_gates: bool) -> list[_Group]:
    readers = count_readers(graph)
    first_nodes = {gate.first_node for y in graph.values() for _, gate in _self_gates(y)}
    groups: dict[Value, _Group] = {}

    def fix(x: Value) -> None:
        if x in groups:
            groups[x].is_fixed = True

    for y, layer in layers.items():
        core = layer.core
        group = groups[y] = _Group([y], is_fixed=y.dtype.kind != "f" or not y.rank or is_dynamic(y.shape[-1]))
        if is_weighted_layer(core) and all(readers[x] == 1 for x in (core.inputs[1], layer.bias) if x):
            if core.inputs[0] in groups:
                groups[core.inputs[0]].readers.append(core)
            continue
        carried = [] if core in first_nodes else _inputs_that_carry_factors(core, layers, readers)
        if of_gates and (product := _match_gated_product(core)):
            carried = [product[1]]
        group.is_fixed |= not carried or any(x not in groups for x in carried)
        if core.op is ops.hard_swish:
            group.gates.append(core)
        for x in core.inputs:
            if x in carried and x in groups:
                _merge(groups, groups[x], groups[y])
            elif core in first_nodes and x in groups:
                groups[x].gates.append(core)
            else:
                fix(x)
    for y in graph.outputs.values():
        fix(y)
    return list(dict.fromkeys(groups.values()))


def _merge(groups: dict[Value, _Group], kept: _Group, other: _Group) -> None:
    if kept is other:
        return
    kept.values += other.values
    kept.readers += other.readers
    kept.gates += other.gates
    kept.is_fixed |= other.is_fixed
    groups.update(dict.fromkeys(other.values, kept))


def _self_gates(y: Value) -> Iterator[tuple[Value, ranges.Gate]]:
    """Yield `x` and its gate, if `y` is `x * gate(x)`."""
    if y.op is ops.multiply:
        for x, factor in (y.inputs, y.inputs[::-1]):
            if gate := ranges.match_gate(factor, x):
                yield x, gate


def _inputs_that_carry_factors(y: Value, layers: Mapping[Value, FusedLayer], readers: Counter[Value]) -> list[Value]:
    """Return the inputs which, if all are rescaled by channel, rescale `y` in the same way."""
    if not y.inputs or not y.rank:
        return []
    x = y.inputs[0]
    if y.op in _CHANNELWISE_OPS:
        return [x]
    if y.op in _AXIS_OPS:
        return [] if y.rank - 1 in y.attrs["axes"] or y.attrs.get("fill") else list(y.inputs)
    if y.op is ops.transpose:
        long_axes = [axis for axis in y.attrs["order"] if x.shape[axis] != 1]
        return [x] if y.attrs["order"][-1] == y.rank - 1 or long_axes == sorted(long_axes) else []
    if y.op in (ops.add, ops.subtract):
        return list(y.inputs)
    if y.op is ops.hard_swish:  # The layer before it has to take over its division by 6.
        is_plain_layer = x in layers and is_weighted_layer(layers[x].core) and not layers[x].activation
        return [x] if is_plain_layer and readers[x] == 1 else []
    if product := _match_gated_product(y):
        return [product[0]]
    computed = [x for x in y.inputs if x.data is None]
    return computed if y.op is ops.multiply and len(computed) == 1 else []


def _match_gated_product(y: Value) -> tuple[Value, Value] | None:
    """Return the features and the gate, if `y` multiplies the two."""
    if y.op is not ops.multiply or y.inputs[0] is y.inputs[1] or any(x.data is not None for x in y.inputs):
        return None
    for gate, x in (y.inputs[::-1], y.inputs):
        if skip_layout_changes(ranges.skip_constant_factors(skip_layout_changes(gate))).op in (ops.sigmoid, ops.relu6):
            return x, gate
    return None


def _channel_ranges(seen: Statistics, interval: Interval, period: int, margin: float) -> _Channels:
    low, high = seen.lows.min(0).astype(float), seen.highs.max(0).astype(float)
    with np.errstate(invalid="ignore"):  # The quantizer names a value that is not finite.
        extra = margin * (np.clip(high, *interval) - np.clip(low, *interval)) + _MIN_MARGIN * (high - low)
        low = np.clip(np.where(low < 0, low - extra, low), *interval)
        high = np.clip(high + extra, *interval)
        low, high = low.reshape(-1, period).min(0, initial=0), high.reshape(-1, period).max(0, initial=0)
        variance = np.minimum(seen.variances.reshape(-1, period).mean(0), np.square(high - low) / 12)
        variance = np.maximum(variance, np.square(_MIN_DEVIATION * (high - low)))
    return _Channels(low, high, variance + 1e-30)


def _best_factors(group: _Group, channels: Mapping[Value, _Channels], headroom: float) -> Array | None:
    """Return the factors, from 0 to 1, with the least estimated noise. Return None if they gain too little."""
    if not all(np.isfinite(each).all() and (each.high > each.low).any() for each in channels.values()):
        return None
    rounded = [y for y in channels if y.op is not ops.reshape]
    extents = np.array([(-channels[y].low, channels[y].high) for y in rounded])
    costs = _noise_costs(group, channels, rounded)
    tightest = _tightest_factors(extents, costs)
    # A ReLU6 clips the rescaled channel at 6, which must not come before the end of its range.
    least = np.max([each.high / 6 * (y.op is ops.relu6) for y, each in channels.items()], 0).clip(0, 1)
    candidates = [np.ones_like(least)]
    for strength in _STRENGTHS:
        factors = np.maximum(headroom * tightest**strength, least).clip(0, 1)
        candidates.append(np.ceil(factors * _FACTOR_STEPS) / _FACTOR_STEPS)
    noises = _weight_noises(group, channels, np.array(candidates))
    noises += _activation_noises(extents, costs, np.array(candidates))
    noises += _RISK * np.square(np.log(candidates)).mean(1)
    best = int(np.argmin(noises))
    min_gain = max(_MIN_GAIN_WITH_OPERATORS if group.gates else _MIN_GAIN, noises[0] / 4)
    return candidates[best] if noises[0] - noises[best] > min_gain else None


def _tightest_factors(extents: Array, costs: Array) -> Array:
    """Return the factors, up to 1, that leave the least noise in the activations, and no room for other samples.

    Given where each value's range ends on either side, a channel's factor is the least that keeps it within them all.
    So the search is over those ends, one at a time.
    """
    sides = extents.reshape(-1, extents.shape[-1])
    is_silent = ~sides.any(0)
    sides = sides[sides.any(1)]
    shares = sides / sides.max(1, keepdims=True)  # How much of each side's range a channel fills.
    for _ in range(_SEARCH_ROUNDS):
        for index in range(len(shares)):
            others = np.delete(shares, index, 0).max(0, initial=0)
            tried = _SEARCH_STEPS[:, None] * shares[index]
            factors = np.maximum(tried, others)
            factors = np.maximum(factors / factors.max(1, keepdims=True), 1 / _FACTOR_STEPS)
            shares[index] = tried[np.argmin(_activation_noises(extents, costs, factors))]
    factors = shares.max(0) / shares.max()
    factors[is_silent] = np.median(factors[~is_silent])  # A silent channel is taken to be typical.
    return np.asarray(factors)


def _path_weight(y: Value, group: _Group) -> float:
    """Return how much noise in `y` counts. The pooled side branch of a squeeze-and-excite block matters little."""

    def is_pooled(x: Value) -> bool:
        return all(size == 1 for size in examples_of(x.shape[1:-1]))

    is_side_branch = is_pooled(y) and not all(is_pooled(reader.inputs[0]) for reader in group.readers)
    return _SIDE_BRANCH_WEIGHT if is_side_branch else 1.0


def _noise_costs(group: _Group, channels: Mapping[Value, _Channels], values: Sequence[Value]) -> Array:
    """Return by value and channel what a noise of power 1 there adds to the readers' results, over their power."""
    costs = np.array([np.zeros_like(channels[y].variance) for y in values])
    for reader in group.readers:
        variance = channels[reader.inputs[0]].variance
        shares = np.zeros_like(variance)
        for weights in blocks_by_group(reader, reader.inputs[1]):
            groups, _, _, width = weights.shape
            powers = np.square(weights).sum(2) * np.resize(variance, (groups, 1, width))
            shares += (powers / (powers.sum(2, keepdims=True) + 1e-30)).sum(1).reshape(-1, len(variance)).sum(0)
        shares /= reader.shape[-1]
        for index, y in enumerate(values):
            # What shrinks the signal on its way to the reader, such as a gate, shrinks the noise too.
            path_weight = min(_path_weight(y, group), _path_weight(reader.inputs[0], group))
            costs[index] += path_weight * shares / np.maximum(variance, channels[y].variance)
    return costs


def _activation_noises(extents: Array, costs: Array, candidates: Array) -> Array:
    """Return for each row of factors the noise that rounding the values adds to the readers' results.

    `extents` has how far the channels reach, by value, side and channel. `costs` are by value and channel.
    """
    steps = (extents / candidates[:, None, None]).max(3).sum(2) / 255
    return np.asarray((np.square(steps) / 12 * (np.square(candidates) @ costs.T)).sum(1))


def _weight_noises(group: _Group, channels: Mapping[Value, _Channels], candidates: Array) -> Array:
    """Return for each row of factors the noise that rounding the readers' weights adds, over their results' power."""
    noises = np.zeros(len(candidates))
    for reader in group.readers:
        sums = np.zeros(len(candidates))  # Over the reader's output channels.
        for weights in blocks_by_group(reader, reader.inputs[1]):
            sums += _noise_sums(weights, channels[reader.inputs[0]].variance, candidates)
        noises += _path_weight(reader.inputs[0], group) * sums / reader.shape[-1]
    return noises


def _noise_sums(weights: Array, variance: Array, candidates: Array) -> Array:
    """Return for each row of factors the sum of that noise over the output channels in one block of weights."""
    groups, _, taps, width = weights.shape
    powers = np.resize(variance, (groups, 1, width))
    signals = (np.square(weights).sum(2) * powers).sum(2, keepdims=True) + 1e-30
    peaks = np.abs(weights).max(2)
    sums = []
    for row in candidates:
        factors = np.resize(row, (groups, 1, width))
        steps = (peaks * factors.astype(np.float32)).max(2, keepdims=True) / 127
        input_power = taps * (powers / np.square(factors)).sum(2, keepdims=True)
        sums.append(np.minimum(np.square(steps) / 12 * input_power / signals, 1).sum())
    return np.array(sums)


def _rescaled(
    graph: Graph, layers: Mapping[Value, FusedLayer], divisors: Mapping[Value, Array], gates: Set[Value]
) -> Graph:
    """Return the graph in which those values are divided by their divisors, and the `gates` undo that."""
    divisors = dict(divisors)
    for node in gates:
        if node.op is ops.hard_swish:
            divisors[node.inputs[0]] = 6 * divisors[node]
    constants = {}
    for y, layer in layers.items():
        if not is_weighted_layer(layer.core):
            continue
        x, weights = layer.core.inputs
        if x in divisors or y in divisors:
            constants[weights] = _rescaled_weights(layer.core, divisors.get(x), divisors.get(y))
        if layer.bias and y in divisors:
            constants[layer.bias] = replace(layer.bias, data=(layer.bias.data / divisors[y]).astype(FLOAT))

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y not in gates:
            return None
        restored = [
            new * literal(divisors[old], FLOAT) if old in divisors else new
            for old, new in zip(y.inputs, inputs, strict=True)
        ]
        return inputs[0] * ops.relu6(restored[0] + 3) if y.op is ops.hard_swish else rebuild(y, restored)

    return rewrite(graph, rule, constants)


def _rescaled_weights(core: Value, input_factors: Array | None, output_divisors: Array | None) -> Value:
    weights = core.inputs[1]
    assert weights.data is not None
    groups, axis = core.attrs.get("groups", 1), channel_axis(core)
    taps = (1,) * (weights.rank - 2)
    # These have the output channels in front, and the input channels last.
    factors = divisors = np.ones((1, *taps, 1))
    if input_factors is not None:
        factors = input_factors.reshape(groups, *taps, -1)
        if groups > 1:
            factors = factors.repeat(weights.shape[axis] // groups, 0)
    if output_divisors is not None:
        divisors = output_divisors.reshape(-1, *taps, 1)
    operands = weights.data, factors.swapaxes(0, axis), divisors.swapaxes(0, axis)
    return replace(
        weights, data=lazy.elementwise(lambda x, factor, divisor: x * factor / divisor, *operands, dtype=FLOAT)
    )
