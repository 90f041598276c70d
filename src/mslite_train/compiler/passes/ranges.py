"""Chooses the range that each quantized activation covers, from what calibration has measured.

A range leaves out what makes no difference to the value's readers, such as all below -3 before a hard swish. Of the
rest it clips as much as gives the least squared error.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, Value
from mslite_train.compiler.passes.folding import is_weighted_layer
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.compiler.passes.loops import is_state, loop_begin, loop_end
from mslite_train.compiler.passes.patterns import count_readers
from mslite_train.compiler.passes.quantization import Ranges

Bound: TypeAlias = "Array | float"  # One number, or one for each channel.


class Interval(NamedTuple):
    low: Bound = -math.inf
    high: Bound = math.inf


@dataclass(frozen=True)
class Statistics:
    """What calibration saw in a layer or an input. The channels are its last axis.

    The extremes are those before the layer's ReLU, which tell how near a silent channel comes to firing.
    """

    lows: Array  # By sample and channel.
    highs: Array
    means: Array  # By channel, and after the ReLU.
    variances: Array

    def divided_by(self, divisors: Array) -> Statistics:
        """Return the statistics of the value whose channels are divided by those positive numbers."""
        lows, highs = (side / divisors.astype(side.dtype) for side in (self.lows, self.highs))
        return Statistics(lows, highs, self.means / divisors, self.variances / np.square(divisors))


class Gate(NamedTuple):
    """A factor that is computed from the number that it multiplies, as the sigmoid is in `x * sigmoid(x)`."""

    first_node: Value  # It reads `x`.
    closed_below: Bound  # The factor is 0 for an `x` below this.


_CLIPPING_OPS = {ops.relu: Interval(0), ops.relu6: Interval(0, 6)}
# Outside these intervals, the int8 result does not change any more.
_SATURATING_OPS = {ops.sigmoid: Interval(-6.5, 6.5), ops.tanh: Interval(-3.5, 3.5), ops.hard_swish: Interval(-3)}
_SELECTING_OPS = (ops.reshape, ops.transpose, ops.crop, ops.max_pool)  # It does not matter if clipping comes first.
_CLIPPED_SHARES = np.geomspace(1, 0.25, 13)  # The shares of the greatest number at which a range may end.
_MAX_HEADROOM = 0.25
# A mean over the positions varies much from sample to sample. If it only steers a gate, a coarser scale costs little.
_SIDE_BRANCH_HEADROOM = 2
_INT16_HEADROOM = 2  # Int16 can spare a bit for numbers beyond those of calibration.


def measured_value(y: Value, layer: FusedLayer) -> Value:
    """Return the value whose extremes `Statistics` has for the layer that ends in `y`."""
    return y.inputs[0] if layer.activation else y


def match_constant_operand(y: Value) -> tuple[Value, Array] | None:
    """Return `x` and `c` if `y` is `x + c` or `x * c`, where `c` is one number or has one for each channel."""
    if y.op not in (ops.add, ops.multiply) or y.dtype.kind != "f":
        return None
    x, other = sorted(y.inputs, key=lambda operand: operand.data is not None)
    if other.data is None or x.shape != y.shape or other.size not in (1, *other.shape[-1:]):
        return None
    return (x, other.data.ravel()) if np.isfinite(other.data).all() else None


def _undo_affine(y: Value, interval: Interval) -> tuple[Value, Interval] | None:
    """If `y` adds a constant to `x` or multiplies it by a positive one, return `x` and its side of `y`'s interval."""
    if not (match := match_constant_operand(y)):
        return None
    x, numbers = match
    if y.op is ops.add:
        return x, Interval(interval.low - numbers, interval.high - numbers)
    return (x, Interval(interval.low / numbers, interval.high / numbers)) if numbers.min() > 0 else None


def skip_constant_factors(y: Value) -> Value:
    while y.op is ops.multiply and (match := match_constant_operand(y)):
        y = match[0]
    return y


def match_gate(factor: Value, x: Value) -> Gate | None:
    """Return how `factor` gates `x`, if it is a sigmoid or a ReLU6 of `x`, apart from constant factors and terms."""
    node = skip_constant_factors(factor)
    if node.op not in (ops.sigmoid, ops.relu6) or factor.shape != x.shape:
        return None
    interval = _SATURATING_OPS.get(node.op) or _CLIPPING_OPS[ops.relu6]
    source = node.inputs[0]
    while source is not x:
        if not (undone := _undo_affine(source, interval)):
            return None
        node = source
        source, interval = undone
    return Gate(node, interval.low)


def relevant_intervals(graph: Graph, float_nodes: Container[Value] = ()) -> dict[Value, Interval]:
    """Return for each value an interval to which it may be clipped, without changing any output of an int8 graph."""
    intervals = dict.fromkeys(graph.outputs.values(), Interval())
    for y in reversed(graph.values()):
        for x in y.inputs:
            if x.data is not None:
                continue
            needed = Interval() if y in float_nodes else _interval_read_by(y, x, intervals[y])
            known = intervals.get(x, needed)
            intervals[x] = Interval(np.minimum(known.low, needed.low), np.maximum(known.high, needed.high))
    return intervals


def _interval_read_by(y: Value, x: Value, of_result: Interval) -> Interval:
    """Return the interval within which the input `x` matters to `y`, given that within which `y` matters."""
    if y.op is ops.clamp or y.op in _CLIPPING_OPS:
        limits = _CLIPPING_OPS.get(y.op) or Interval(y.attrs["low"], y.attrs["high"])
        return Interval(np.clip(of_result.low, *limits), np.clip(of_result.high, *limits))
    if y.op in _SATURATING_OPS:
        return _SATURATING_OPS[y.op]
    if y.op in _SELECTING_OPS:
        return Interval(np.min(of_result.low), np.max(of_result.high))
    if undone := _undo_affine(y, of_result):
        low, high = undone[1]
        # Rounding the zero point shifts a range by up to half a step. It still has to reach both ends.
        step = np.nan_to_num((high - low) / 255, posinf=0)
        return Interval(low - step, high + step)
    if y.op is ops.multiply:
        for factor in y.inputs:
            if gate := match_gate(factor, x):
                return Interval(gate.closed_below)
    return Interval()


def choose_ranges(
    graph: Graph, statistics: Mapping[Value, Statistics], float_nodes: Container[Value] = ()
) -> dict[int, Ranges]:
    """Return the ranges for 8 and for 16 bits. What `float_nodes` read is not clipped for their sake."""
    layers = fuse_layers(graph)
    intervals = relevant_intervals(graph, float_nodes)
    tail = _values_after_last_layers(graph, layers)
    readers = count_readers(graph)
    narrow, wide = {}, {}
    for y, seen in statistics.items():
        layer = layers.get(y, FusedLayer(y))
        limits = _CLIPPING_OPS[layer.activation] if layer.activation else Interval()
        low, high = np.clip([seen.lows.min(), seen.highs.max()], *limits).tolist()
        wide[y] = low * _INT16_HEADROOM, high * _INT16_HEADROOM
        interval = intervals.get(measured_value(y, layer), Interval())
        lows, highs = (np.clip(np.clip(side, *limits), *interval) for side in (seen.lows, seen.highs))
        low, high = float(lows.min()), float(highs.max())
        if y not in tail and math.isfinite(high - low):
            may_exceed = y.op is not None  # An input has the bounds of its sensor.
            low, high = -_best_end(-lows, high, may_exceed=may_exceed), _best_end(highs, -low, may_exceed=may_exceed)
            if _starts_side_branch(y, readers):
                low, high = low * _SIDE_BRANCH_HEADROOM, high * _SIDE_BRANCH_HEADROOM
            low, high = np.clip(np.clip([low, high], *limits), np.min(interval.low), np.max(interval.high)).tolist()
        narrow[y] = low, high
    return {8: narrow | _state_ranges(narrow), 16: wide | _state_ranges(wide)}


def _starts_side_branch(y: Value, readers: Counter[Value]) -> bool:
    """Whether `y` is the mean of an image that also goes on whole, as in a squeeze-and-excite block."""
    return y.op is ops.reduce_mean and y.rank - 1 not in y.attrs["axes"] and readers[y.inputs[0]] > 1


def _values_after_last_layers(graph: Graph, layers: Mapping[Value, FusedLayer]) -> set[Value]:
    """Return the values that reach an output through no further weights. Their extremes are what an app looks for."""
    tail = set(graph.outputs.values())
    for y, layer in reversed(list(layers.items())):
        if y in tail and not is_weighted_layer(layer.core):
            tail.update(layer.core.inputs)
    return tail


def _best_end(highs: Array, other_side: float, *, may_exceed: bool) -> float:
    """Return the upper end of the range that has the least squared error. The range reaches down to `-other_side`.

    Only the extremes are known. Each is taken to stand for all its positions, since a channel may be flat, and the
    errors of clipping add up where those of rounding cancel. Where it does not pay to clip, new samples must not be
    clipped either. The range then goes on by as much as the samples' greatest numbers vary.
    """
    greatest = float(highs.max())
    if greatest <= 0:
        return greatest
    ends = greatest * _CLIPPED_SHARES
    candidates = highs[highs > ends[-1]].astype(float)
    clipping = np.array([np.square(candidates[candidates > end] - end).sum() for end in ends])
    rounding = np.square((ends + max(other_side, 0)) / 255) / 12
    best = int(np.argmin(clipping + rounding * highs.size))
    if best or not may_exceed:
        return float(ends[best])
    return greatest + min(float(highs.max(1).std()), _MAX_HEADROOM * greatest)


def _state_ranges(ranges: Ranges) -> dict[Value, tuple[float, float]]:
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
