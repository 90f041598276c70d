"""Follows probabilities from the softmax or sigmoid where they arise to an output, with one rule for each operator.

This is interval arithmetic that also tracks the class axis: `p * 0.5` lies in [0, 0.5], and a sum of two such in
[0, 1]. Extra rules recognize weighted means, which stay in [0, 1] although plain intervals would not show it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import UNBOUNDED, Array, Op, Role, Value, ancestors, bounds_of
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.passes import patterns
from mslite_train.compiler.passes.axes import corresponding_axis
from mslite_train.compiler.passes.output_kinds.score_info import SUM_TOLERANCE, OutputKind, ScoreInfo, combine
from mslite_train.compiler.passes.output_kinds.tail import find_tail
from mslite_train.compiler.passes.patterns import (
    MOVEMENT_OPS,
    are_complements,
    are_equivalent,
    constant_data,
    skip_casts,
    skip_conversions,
    skip_reshapes,
)

_LOWEST_LOG = -1e30  # Minus infinity would give NaN when a bound is multiplied by 0.


def propagate_score_info(output: Value) -> ScoreInfo | None:
    """Return how `output` relates to probabilities, or None if it does not."""
    return _Propagation(output).infos.get(output)


class _Propagation:
    """Fills `infos` for the tail of an output. A rule returns None for logits, which get no entry."""

    def __init__(self, output: Value) -> None:
        order, starts = find_tail(output)
        self.infos: dict[Value, ScoreInfo] = {}
        self._bounds = bounds_of(order, {y: UNBOUNDED for y in starts if y.literal_data is None})
        for y in order:
            if y.op and y not in starts and y.dtype.kind == "f":
                with np.errstate(all="ignore"):
                    info = self._infer(y)
                if info:
                    self.infos[y] = info

    def _infer(self, y: Value) -> ScoreInfo | None:
        assert y.op
        if info := self._infer_activation(y) or self._infer_weighted_mean(y):
            return info
        rule = _RULES.get(y.op)
        if rule and any(x in self.infos for x in y.inputs):
            info = rule(self, y)
        return info or self._infer_from_bounds(y)

    def _input_info(self, y: Value, position: int = 0) -> ScoreInfo | None:
        """Return the info of an input of `y`, with its class axis translated into an axis of `y`."""
        info = self.infos.get(y.inputs[position])
        if info is None or info.class_axis is None:
            return info
        return replace(info, class_axis=corresponding_axis(y, position, info.class_axis))

    def _infer_activation(self, y: Value) -> ScoreInfo | None:
        """Recognize a node at which probabilities or their logarithms arise."""
        activations = frozenset([y])
        class_axis = y.attrs["axes"][0] if y.op in patterns.SOFTMAX_OPS else None
        if y.op in (ops.sigmoid, ops.hard_sigmoid, ops.softmax):
            return ScoreInfo(activations, class_axis)
        if y.op is ops.log_softmax or patterns.match_log_sigmoid(y):
            return ScoreInfo(activations, class_axis, low=_LOWEST_LOG, high=0.0, is_log=True)
        if quotient := patterns.match_quotient(y):  # x / sum(x), for an x that is never negative
            x, divisor = quotient
            if self._bounds[x].low >= 0:
                total = patterns.skip_epsilon(divisor)
                if total.op is ops.reduce_sum and are_equivalent(total.inputs[0], x):
                    return ScoreInfo(activations, patterns.normalized_axis(total, divisor, x))
        return None

    def _infer_from_bounds(self, y: Value) -> ScoreInfo | None:
        """Take any element-wise result from 0 to 1 for an activation, such as a hard sigmoid written as a clip."""
        assert y.op
        if y.op.elementwise and not patterns.is_range_clamp(y) and self._bounds[y].within(-1e-6, 1 + 1e-6):
            return ScoreInfo(frozenset([y]))
        return None

    def _infer_weighted_mean(self, y: Value) -> ScoreInfo | None:
        """Recognize `sum(p * w) / sum(w)`, which is also the mean over the steps that a mask keeps."""
        quotient = patterns.match_quotient(y)
        if not quotient:
            return None
        dividend, divisor = quotient
        total, weight_total = skip_reshapes(dividend), patterns.skip_epsilon(divisor)
        if not (total.op is weight_total.op is ops.reduce_sum) or _term_count(total) != _term_count(weight_total):
            return None
        terms = skip_conversions(total.inputs[0])
        for x, weights in itertools.permutations(_factors(terms), 2):
            info = self.infos.get(x)
            if info and are_equivalent(skip_casts(weights), skip_casts(weight_total.inputs[0])):
                class_axis = None
                if info.class_axis is not None:
                    class_axis = _axis_after_sum(dividend, total, info.class_axis + terms.rank - x.rank)
                return replace(_averaged(info, weights), class_axis=class_axis)
        return None

    def _sums_to_one(self, weights: Value, axes: Sequence[int], rank: int) -> bool:
        """Whether `weights`, broadcast to `rank`, is a softmax along one of `axes`."""
        info = self.infos.get(weights)
        if not info or not info.is_rearranged or info.is_log or info.class_axis is None:
            return False
        return info.class_axis + rank - weights.rank in axes

    def infer_movement_or_pool(self, y: Value) -> ScoreInfo | None:
        info = self._input_info(y)
        if not info:
            return None
        info = info.with_scalar_bounds()
        input_axis = self.infos[y.inputs[0]].class_axis
        if input_axis is not None and y.op in (ops.crop, ops.take, ops.resize) and input_axis in y.attrs["axes"]:
            # The node picks some of the classes. A single one is a yes or a no.
            return replace(info, class_axis=input_axis if y.shape[input_axis] > 1 else None, is_rearranged=False)
        only_moves = y.op in MOVEMENT_OPS or (y.op is ops.resize and y.attrs["mode"] == "nearest")
        return replace(info, is_rearranged=info.is_rearranged and only_moves)

    def infer_sum(self, y: Value) -> ScoreInfo | None:
        terms, axes = skip_conversions(y.inputs[0]), y.attrs["axes"]
        if terms.op is ops.multiply:  # It may be sum(p * softmax(...)), as in attention pooling.
            for position in (0, 1):
                info, weights = self._input_info(terms, position), terms.inputs[1 - position]
                if info and self._sums_to_one(weights, axes, terms.rank):
                    class_axis = None if info.class_axis in axes else info.class_axis
                    return replace(_averaged(info, weights), class_axis=class_axis)
        info = self.infos[y.inputs[0]]
        if info.class_axis in axes and not info.is_log:  # That one of some classes applies is a probability too.
            distributions = math.prod(terms.shape[axis] for axis in axes if axis != info.class_axis)
            return replace(info.transformed(0.0, np.max(info.high) * distributions), class_axis=None)
        zeros = np.zeros(ops.with_sizes((1,) * y.rank, axes, [terms.shape[axis] for axis in axes]))
        low, high = (np.sum(bound + zeros, axes, keepdims=True) for bound in (info.low, info.high))
        class_axis = None if info.class_axis in axes else info.class_axis
        return replace(info, class_axis=class_axis, low=low, high=high, is_rearranged=False)

    def infer_linear(self, y: Value) -> ScoreInfo | None:
        """A matmul or convolution takes a mean if its weights are a softmax, or constants that add up to 1."""
        for position in (0, 1):
            info, weights = self._input_info(y, position), y.inputs[1 - position]
            if not info or not y.inputs[position].depends_on_inputs:
                continue
            if y.op is ops.matmul:
                summed_axes = [axis for axis in range(weights.rank) if ops.matmul.axis(y, 1 - position, axis) is None]
            else:
                summed_axes = [1, 2, 3]  # A filter's height, width and input channels.
            if self._sums_to_one(weights, summed_axes, weights.rank):
                return _averaged(info, weights)
            if (data := constant_data(weights)) is not None:
                return self._infer_constant_weights(y, position, info, data, summed_axes)
        return None

    def _infer_constant_weights(
        self, y: Value, position: int, info: ScoreInfo, weights: Array, summed_axes: Sequence[int]
    ) -> ScoreInfo:
        """`y` has the probabilities that `info` describes at `position`, and `weights` as its other input."""
        if y.op is ops.conv_transpose:  # It may well resize them, but how far its windows overlap is not followed.
            return info.transformed(info.low, math.inf)
        input_axis = self.infos[y.inputs[position]].class_axis
        parameters = _mixing_weights_in(y.inputs[1 - position])
        if y.op is ops.conv and input_axis == 3 and y.attrs["groups"] == y.shape[3]:  # It is depthwise.
            info = replace(info, class_axis=3)
        info = replace(info.with_scalar_bounds(), is_rearranged=False, mixing_weights=info.mixing_weights | parameters)
        if y.op is ops.matmul and weights.ndim == 2 and input_axis is not None and info.class_axis is None:
            kept_axis = 1 - summed_axes[0]
            if np.allclose(weights.sum(kept_axis), 1):  # It merges the classes into fewer.
                return replace(info, class_axis=ops.matmul.axis(y, 1 - position, kept_axis), is_pooled=False)
        totals = weights.sum(tuple(summed_axes))
        if np.allclose(totals, 1, atol=SUM_TOLERANCE):
            return info
        if parameters:
            return info.transformed(-math.inf, math.inf)
        return info.transformed(info.low * totals.min(), info.high * totals.max())

    def infer_selection(self, y: Value) -> ScoreInfo | None:
        """Each element of the result is an element of one of the inputs."""
        positions = range(1 if y.op is ops.where else 0, len(y.inputs))
        infos = [self._input_info(y, position) for position in positions]
        parts = [info.with_scalar_bounds() for info in infos if info]
        if not parts:
            return None
        others = [constant_data(y.inputs[position]) for position in positions if y.inputs[position] not in self.infos]
        constants = [data for data in others if data is not None]
        lows = [np.min(part.low) for part in parts] + [data.min() for data in constants]
        highs = [np.max(part.high) for part in parts] + [data.max() for data in constants]
        low = max(lows) if y.op is ops.maximum else min(lows)
        high = min(highs) if y.op is ops.minimum else max(highs)
        result = combine(parts, low, high)
        if not result or len(constants) < len(others):  # Beside logits or logarithms, probabilities are unclear.
            probabilities = [part for part in parts if part.kind is OutputKind.PROBABILITIES]
            return probabilities[0].transformed(0.0, math.inf) if probabilities and y.op is ops.concat else None
        if y.op is not ops.concat:
            return result.transformed(low, high)
        (axis,) = y.attrs["axes"]
        if len(y.inputs) == y.shape[axis] == 2 and are_complements(*y.inputs):
            return replace(result, class_axis=axis)
        if constants:
            return result.transformed(low, high)
        is_rearranged = all(part.is_rearranged for part in parts)
        return replace(result, is_rearranged=is_rearranged, is_pooled=result.is_pooled and min(highs) == high)

    def infer_clip(self, y: Value) -> ScoreInfo | None:
        info = self.infos[y.inputs[0]]
        if patterns.is_range_clamp(y):
            return info.transformed(info.low, info.high)
        if np.min(info.low) < -patterns.EPSILON and not info.is_log:  # It clips logits, and may be an activation.
            return None
        low = y.attrs.get("low", 0)
        high = y.attrs.get("high", 6 if y.op is ops.relu6 else math.inf)
        if low <= np.min(info.low) and np.max(info.high) <= high:
            return replace(info, is_rearranged=False)
        return info.transformed(np.clip(info.low, low, high), np.clip(info.high, low, high))

    def infer_pad(self, y: Value) -> ScoreInfo | None:
        info, fill = self.infos[y.inputs[0]], y.attrs["fill"]
        return info.transformed(min(np.min(info.low), fill), max(np.max(info.high), fill))

    def infer_log(self, y: Value) -> ScoreInfo | None:
        info = self.infos[y.inputs[0]]
        if info.kind is not OutputKind.PROBABILITIES:
            return None
        return replace(info.transformed(_LOWEST_LOG, np.log(info.high)), is_log=True)

    def infer_exp(self, y: Value) -> ScoreInfo | None:
        info = self.infos[y.inputs[0]]
        if info.kind is not OutputKind.LOG_PROBABILITIES:
            return None
        return replace(info.transformed(0.0, np.exp(info.high)), is_log=False)

    def infer_negative(self, y: Value) -> ScoreInfo | None:
        info = self.infos[y.inputs[0]]
        return replace(info.transformed(-info.high, -info.low), class_axis=None)

    def infer_power(self, y: Value) -> ScoreInfo | None:
        """Positive powers and products of probabilities stay between 0 and 1."""
        info = self._input_info(y)
        is_increasing = y.op is not ops.power or (patterns.constant_scalar(y.inputs[1]) or 0) > 0
        if info and is_increasing and info.kind is OutputKind.PROBABILITIES:
            return info.transformed(0.0, 1.0)
        return None

    def infer_add_or_subtract(self, y: Value) -> ScoreInfo | None:
        left, right = self._input_info(y, 0), self._input_info(y, 1)
        if left and right and y.op is ops.add:
            return self._infer_gate(y) or combine([left, right], left.low + right.low, left.high + right.high)
        if left and right:
            difference = combine([left, right], left.low - right.high, left.high - right.low)
            return replace(difference, class_axis=None, is_pooled=False) if difference else None
        info = left or right
        assert info
        other = y.inputs[1 if left else 0]
        shift = constant_data(other)
        if shift is None:
            return None
        parameters = _mixing_weights_in(other)
        if parameters and (shift.size > 1 or not shift.any()):  # It is a layer's bias.
            return None
        info = replace(info, mixing_weights=info.mixing_weights | parameters)
        if y.op is ops.add:
            return info.transformed(info.low + shift, info.high + shift)
        if left:
            return info.transformed(info.low - shift, info.high - shift)
        return replace(info.transformed(shift - info.high, shift - info.low), class_axis=None)

    def _infer_gate(self, y: Value) -> ScoreInfo | None:
        """Recognize `gate * p + (1 - gate) * q`, with the factors in any order."""
        first, second = map(skip_conversions, y.inputs)
        if not (first.op is second.op is ops.multiply and first.shape == second.shape == y.shape):
            return None
        for p_position, q_position in itertools.product((0, 1), repeat=2):
            p, q = self._input_info(first, p_position), self._input_info(second, q_position)
            gate = first.inputs[1 - p_position]
            if p and q and gate in self.infos and are_complements(gate, second.inputs[1 - q_position]):
                mixture = combine([p, q], np.minimum(p.low, q.low), np.maximum(p.high, q.high))
                return _averaged(mixture, gate) if mixture else None
        return None

    def infer_multiply_or_divide(self, y: Value) -> ScoreInfo | None:
        left, right = self._input_info(y, 0), self._input_info(y, 1)
        if y.op is ops.divide and not left:
            return None
        info = left or right
        assert info
        x, other = y.inputs if left else y.inputs[::-1]
        if right and not x.depends_on_inputs:  # The softmax of a constant is only a factor.
            info = right
            x, other = other, x
        if (data := constant_data(other)) is not None:
            total = skip_reshapes(x)
            has_dynamic_count = total.op is ops.reduce_sum and is_dynamic(_term_count(total))
            if has_dynamic_count and not patterns.is_computed_from_sizes(other):  # It is a mean at one size only.
                info = replace(info, is_pooled=False)
            return _scaled(info, x, 1 / data if y.op is ops.divide else data, _mixing_weights_in(other))
        if info.is_log or np.min(info.low) < 0:
            return None
        if y.op is ops.divide:  # Nothing tells how large the quotient is.
            keeps_sign = self._bounds[other].low >= 0 or skip_reshapes(other).role is Role.INPUT
            return info.transformed(0.0, math.inf) if keeps_sign else None
        if left and right and not right.is_log and np.min(right.low) >= 0:
            product = combine([left, right], left.low * right.low, left.high * right.high)
            class_axis = right.class_axis if left.class_axis is None else left.class_axis
            return replace(product, class_axis=class_axis, is_pooled=False) if product else None
        mask = skip_casts(other)
        is_mask = mask.role is Role.INPUT and (mask.size < x.size or mask not in ancestors([x]))
        return info.transformed(0.0, info.high) if is_mask else None


_RULES: dict[Op, Callable[[_Propagation, Value], ScoreInfo | None]] = {
    **dict.fromkeys((*MOVEMENT_OPS, *patterns.POOLING_OPS), _Propagation.infer_movement_or_pool),
    **dict.fromkeys((ops.take_along, ops.straight_through, ops.dropout), _Propagation.infer_movement_or_pool),
    ops.resize: _Propagation.infer_movement_or_pool,
    **dict.fromkeys((ops.concat, ops.where, ops.maximum, ops.minimum), _Propagation.infer_selection),
    **dict.fromkeys((ops.relu, ops.relu6, ops.clamp, ops.fake_quantize), _Propagation.infer_clip),
    **dict.fromkeys((ops.square, ops.sqrt, ops.power, ops.reduce_prod), _Propagation.infer_power),
    **dict.fromkeys((ops.add, ops.subtract), _Propagation.infer_add_or_subtract),
    **dict.fromkeys((ops.multiply, ops.divide), _Propagation.infer_multiply_or_divide),
    **dict.fromkeys(patterns.LINEAR_LAYER_OPS, _Propagation.infer_linear),
    ops.reduce_sum: _Propagation.infer_sum,
    ops.pad: _Propagation.infer_pad,
    ops.log: _Propagation.infer_log,
    ops.exp: _Propagation.infer_exp,
    ops.negative: _Propagation.infer_negative,
}


def _averaged(info: ScoreInfo, weights: Value) -> ScoreInfo:
    """Return the info of a mean with those weights. Probabilities that weigh themselves are not pooled linearly."""
    is_linear = info.activations.isdisjoint(ancestors([weights]))
    return replace(info.with_scalar_bounds(), is_rearranged=False, is_pooled=info.is_pooled and is_linear)


def _scaled(info: ScoreInfo, x: Value, factors: Array, parameters: frozenset[Value]) -> ScoreInfo | None:
    """Return the info of `x * factors`, where the constant `factors` are computed from `parameters`."""
    info = replace(info, is_rearranged=False, mixing_weights=info.mixing_weights | parameters)
    # The taps of a cubic resize have both signs, and together they are a mean.
    is_resize_tap = x.op is ops.take and not parameters and factors.size > 1
    if factors.min() >= 0 or is_resize_tap:
        return replace(info, low=info.low * factors, high=info.high * factors)
    if parameters:
        return None
    bounds = info.low * factors, info.high * factors
    return replace(info.transformed(np.minimum(*bounds), np.maximum(*bounds)), class_axis=None)


def _mixing_weights_in(x: Value) -> frozenset[Value]:
    """Return the parameters behind the constant `x`. None count if the graph normalizes them, since any numbers do."""
    values = ancestors([x])
    if any(y.op in (ops.softmax, ops.sigmoid, ops.reduce_sum) for y in values):
        return frozenset()
    return frozenset(y for y in values if y.role is Role.PARAMETER)


def _term_count(total: Value) -> int:
    return total.inputs[0].size // total.size


def _factors(y: Value) -> Sequence[Value]:
    """Return the two factors of an element-wise product, or nothing. `where(mask, x, 0)` counts as `mask * x`."""
    if y.op is ops.square:
        return y.inputs * 2
    if y.op is ops.where and y.inputs[2].fill_value == 0:
        return y.inputs[:2]
    return y.inputs if y.op is ops.multiply else ()


def _axis_after_sum(y: Value, total: Value, axis: int) -> int | None:
    """Follow an axis of the terms of the sum `total` through that sum, and through the reshapes from there to `y`."""
    input_axis = axis if y is total else _axis_after_sum(y.inputs[0], total, axis)
    return None if input_axis is None else corresponding_axis(y, 0, input_axis)
