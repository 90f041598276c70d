"""Tells whether an output has logits, probabilities or log-probabilities, by following its values from the last layers.

Probabilities arise at a *source*, such as a softmax or a sigmoid. From there each value has a range, and after a
softmax an axis of classes. An output that still lies from 0 to 1 has probabilities.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import (
    UNBOUNDED,
    Array,
    Graph,
    Op,
    Role,
    Value,
    ancestors,
    bounds_of,
    rebuilt,
    rewrite,
    scope,
)
from mslite_train.compiler.passes import spellings
from mslite_train.compiler.passes.classes import SOFTMAXES
from mslite_train.compiler.passes.spellings import (
    EPSILON,
    add_up_to_one,
    are_same,
    numbers_of,
    uncast,
    unconverted,
    unshaped,
)

_LOWEST = -1e30  # Minus infinity would make NaN of a product with 0.
_ROUNDING = 0.02  # The shares of a quantized mean do not quite add up to 1.
MOVES = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.cast)
POOLS = (ops.reduce_mean, ops.reduce_max, ops.reduce_min, ops.average_pool, ops.max_pool)
PRODUCTS = (ops.matmul, ops.conv, ops.conv_transpose)


class Kind(Enum):
    LOGITS = "logits"  # Also features, and any other numbers.
    PROBABILITIES = "probabilities"
    LOG_PROBABILITIES = "log-probabilities"
    UNCLEAR = "unclear"  # Made of probabilities and yet none, such as their sum, or some beside logits.


@dataclass(frozen=True)
class Meaning:
    """`axis` is the one along which classes exclude each other. Probabilities without it are each a yes or a no.

    The value is `moved` if it only rearranges its `sources`. It is `pooled` if it is a weighted sum or an extreme of
    them, so that the same steps on their complements give its complement. `shares` are the parameters whose present
    numbers keep it in range. `low` and `high` broadcast against the value.
    """

    sources: frozenset[Value] = frozenset()
    axis: int | None = None
    low: Array | float = 0.0
    high: Array | float = 1.0
    logarithms: bool = False
    moved: bool = True
    pooled: bool = True
    shares: frozenset[Value] = frozenset()

    @property
    def kind(self) -> Kind:
        low, high = np.min(self.low), np.max(self.high)
        if self.logarithms:
            return Kind.LOG_PROBABILITIES if high <= EPSILON else Kind.LOGITS
        # Parameters that do not average are a layer.
        if not self.sources or low < -EPSILON or (self.shares and not 0.9 <= high <= 1 + _ROUNDING):
            return Kind.LOGITS
        return Kind.PROBABILITIES if high <= 1 + _ROUNDING else Kind.UNCLEAR

    def collapsed(self) -> Meaning:
        """With one range for all elements."""
        pooled = self.pooled and np.ptp(self.high) <= EPSILON if np.ndim(self.high) else self.pooled
        return replace(self, low=np.min(self.low), high=np.max(self.high), pooled=bool(pooled))

    def changed(self, low: Array | float, high: Array | float) -> Meaning:
        """After a step that is neither a move nor a pool."""
        return replace(self, low=low, high=high, moved=False, pooled=False)


def in_order(values: Iterable[Value]) -> list[Value]:
    """What is built from a set must not depend on its order, since builds for several sizes are compared."""
    return sorted(values, key=lambda x: x.serial)


def carried_axis(y: Value, position: int, axis: int) -> int | None:
    """The axis of `y` that is that axis of an input, whole and alone."""
    assert y.op
    x = y.inputs[position]
    if (same := y.op.axis(y, position, axis)) is not None or y.op is not ops.reshape or x.shape[axis] == 1:
        return same
    after = math.prod(x.shape[axis + 1 :])
    return next(
        (at for at, n in enumerate(y.shape) if (n, math.prod(y.shape[at + 1 :])) == (x.shape[axis], after)), None
    )


def _is_layer(y: Value) -> bool:
    """Weights of both signs, or of none, leave nothing of what their input meant."""
    if y.op not in PRODUCTS or all(x.depends_on_inputs for x in y.inputs):
        return y.op is ops.batch_norm
    weights = numbers_of(min(y.inputs, key=lambda x: x.depends_on_inputs))
    return weights is None or weights.flat[:64].min() < 0 or weights.min() < 0 or not weights.any()


def _ending(output: Value) -> tuple[list[Value], set[Value]]:
    """The values from the last layers to the output, in order, and those layers."""
    found, layers, waiting = set(), set(), [output]
    while waiting:
        if (y := waiting.pop()) not in found:
            found.add(y)
            if _is_layer(y) or not (y.depends_on_inputs or y.op is ops.softmax):
                layers.add(y)
            else:
                waiting.extend(y.inputs)
    return ancestors([output], layers), layers


def _shares_in(x: Value) -> frozenset[Value]:
    """Parameters that the graph itself normalizes may take any numbers."""
    values = ancestors([x])
    if any(y.op in (ops.softmax, ops.sigmoid, ops.reduce_sum) for y in values):
        return frozenset()
    return frozenset(y for y in values if y.role is Role.PARAMETER)


def _count_of_terms(total: Value) -> int:
    return total.inputs[0].size // total.size


def _factors(y: Value) -> Sequence[Value]:
    """The two of a product, of which one may be a mask that chooses between the other and 0."""
    if y.op is ops.square:
        return y.inputs * 2
    if y.op is ops.where and y.inputs[2].fill_value == 0:
        return y.inputs[:2]
    return y.inputs if y.op is ops.multiply else ()


def _together(parts: Sequence[Meaning], low: Array | float, high: Array | float) -> Meaning | None:
    if len({part.logarithms for part in parts}) > 1:
        return None
    return Meaning(
        frozenset().union(*(part.sources for part in parts)),
        parts[0].axis if len({part.axis for part in parts}) == 1 else None,
        low,
        high,
        parts[0].logarithms,
        moved=False,
        pooled=all(part.pooled for part in parts),
        shares=frozenset().union(*(part.shares for part in parts)),
    )


class _Analysis:
    """Each rule gives a value's meaning from those of its inputs, or None for logits."""

    def __init__(self, output: Value) -> None:
        order, layers = _ending(output)
        self.found: dict[Value, Meaning] = {}
        self._bounds = bounds_of(order, {y: UNBOUNDED for y in layers if y.literal_data is None})
        for y in order:
            if y.op and y not in layers and y.dtype.kind == "f":
                with np.errstate(all="ignore"):
                    meaning = self._of_source(y) or self._of_weighted_mean(y) or self._by_rule(y) or self._by_bounds(y)
                if meaning:
                    self.found[y] = meaning

    def _input(self, y: Value, position: int = 0) -> Meaning | None:
        """With the axis of classes as one of `y`."""
        meaning = self.found.get(y.inputs[position])
        if meaning is None or meaning.axis is None:
            return meaning
        return replace(meaning, axis=carried_axis(y, position, meaning.axis))

    def _of_source(self, y: Value) -> Meaning | None:
        own = frozenset([y])
        axis = y.attrs["axes"][0] if y.op in SOFTMAXES else None
        if y.op in (ops.sigmoid, ops.hard_sigmoid, ops.softmax):
            return Meaning(own, axis)
        if y.op is ops.log_softmax or spellings.log_sigmoid_logits(y):
            return Meaning(own, axis, low=_LOWEST, high=0.0, logarithms=True)
        if (parts := spellings.quotient(y)) and self._bounds[parts[0]].low >= 0:
            total = spellings.without_epsilon(parts[1])
            if total.op is ops.reduce_sum and are_same(total.inputs[0], parts[0]):
                return Meaning(own, spellings.summed_axis(total, parts[1], parts[0]))
        return None

    def _by_bounds(self, y: Value) -> Meaning | None:
        """Such as a hard sigmoid that is spelled as a clip."""
        assert y.op
        fits = y.op.elementwise and not y.attrs.get("of_range") and self._bounds[y].within(-1e-6, 1 + 1e-6)
        return Meaning(frozenset([y])) if fits else None

    def _by_rule(self, y: Value) -> Meaning | None:
        assert y.op
        rule = _RULES.get(y.op)
        return rule(self, y) if rule and any(x in self.found for x in y.inputs) else None

    def _weighted(self, p: Meaning, weights: Value) -> Meaning:
        """Probabilities that weigh themselves are not linear in their sources."""
        is_linear = p.sources.isdisjoint(ancestors([weights]))
        return replace(p.collapsed(), moved=False, pooled=p.pooled and is_linear)

    def _of_weighted_mean(self, y: Value) -> Meaning | None:
        """For `sum(p * w) / sum(w)`, which is also the mean over the steps that a mask keeps."""
        if not (parts := spellings.quotient(y)):
            return None
        top, bottom = unshaped(parts[0]), spellings.without_epsilon(parts[1])
        if not (top.op is bottom.op is ops.reduce_sum) or _count_of_terms(top) != _count_of_terms(bottom):
            return None
        terms = unconverted(top.inputs[0])
        factors = _factors(terms)
        for at, x in enumerate(factors):
            if (p := self.found.get(x)) and are_same(uncast(factors[1 - at]), uncast(bottom.inputs[0])):
                axis = None if p.axis is None else self._axis_in(parts[0], top, p.axis + terms.rank - x.rank)
                return replace(self._weighted(p, factors[1 - at]), axis=axis)
        return None

    def _axis_in(self, y: Value, total: Value, axis: int) -> int | None:
        """Follows an axis of the terms of a sum through the reshapes up to `y`."""
        if y is total:
            return carried_axis(y, 0, axis)
        before = self._axis_in(y.inputs[0], total, axis)
        return None if before is None else carried_axis(y, 0, before)

    def _adds_up_to_one(self, x: Value, axes: Sequence[int], rank: int) -> bool:
        weights = self.found.get(x)
        if not (weights and weights.moved and not weights.logarithms and weights.axis is not None):
            return False
        return weights.axis + rank - x.rank in axes

    def of_move(self, y: Value) -> Meaning | None:
        if not (p := self._input(y)):
            return None
        before = self.found[y.inputs[0]].axis
        if (
            before is not None and y.op in (ops.crop, ops.take) and before in y.attrs["axes"]
        ):  # It picks some of the classes.
            return replace(p.collapsed(), axis=before if y.shape[before] > 1 else None, moved=False)
        return replace(p.collapsed(), moved=p.moved and y.op in MOVES)

    def of_sum(self, y: Value) -> Meaning | None:
        terms, axes = unconverted(y.inputs[0]), y.attrs["axes"]
        for at in (0, 1) if terms.op is ops.multiply else ():
            weights = terms.inputs[1 - at]
            if self._adds_up_to_one(weights, axes, terms.rank) and (p := self._input(terms, at)):
                return replace(self._weighted(p, weights), axis=None if p.axis in axes else p.axis)
        p = self.found[y.inputs[0]]
        if p.axis in axes and not p.logarithms:  # That some of the classes apply is a probability too.
            others = math.prod(terms.shape[axis] for axis in axes if axis != p.axis)
            return replace(p.changed(0.0, np.max(p.high) * others), axis=None)
        shape = ops.with_sizes((1,) * y.rank, axes, [terms.shape[axis] for axis in axes])
        low, high = (np.sum(end + np.zeros(shape), axes, keepdims=True) for end in (p.low, p.high))
        return replace(p, axis=None if p.axis in axes else p.axis, low=low, high=high, moved=False)

    def of_product(self, y: Value) -> Meaning | None:
        """Along a softmax's weights, or along constants that add up to 1, it is a mean."""
        for at in (0, 1):
            weights, p = y.inputs[1 - at], self._input(y, at)
            if not p or not y.inputs[at].depends_on_inputs:
                continue
            depth = (
                [axis for axis in range(weights.rank) if ops.matmul.axis(y, 1 - at, axis) is None]
                if y.op is ops.matmul
                else [1, 2, 3]
            )
            if self._adds_up_to_one(weights, depth, weights.rank):
                return self._weighted(p, weights)
            if (data := numbers_of(weights)) is not None:
                return self._of_constant_product(y, at, p, data, depth)
        return None

    def _of_constant_product(self, y: Value, at: int, p: Meaning, data: Array, depth: Sequence[int]) -> Meaning:
        before, shares = self.found[y.inputs[at]].axis, _shares_in(y.inputs[1 - at])
        if y.op is ops.conv_transpose:  # It may well resize them, but how far its windows overlap is not followed.
            return p.changed(p.low, math.inf)
        if y.op is ops.conv and before == 3 and y.attrs["groups"] == y.shape[3]:
            p = replace(p, axis=3)
        p = replace(p.collapsed(), moved=False, shares=p.shares | shares)
        sums_classes = y.op is ops.matmul and data.ndim == 2 and before is not None and p.axis is None
        if sums_classes and np.allclose(data.sum(1 - depth[0]), 1):  # It merges them into fewer.
            return replace(p, axis=ops.matmul.axis(y, 1 - at, 1 - depth[0]), pooled=False)
        totals = data.sum(tuple(depth))
        is_mean = np.allclose(totals, 1, atol=_ROUNDING)
        if shares and not is_mean:
            return p.changed(-math.inf, math.inf)
        return p if is_mean else p.changed(p.low * totals.min(), p.high * totals.max())

    def of_choice(self, y: Value) -> Meaning | None:
        """For the operators whose every element is one of an input."""
        positions = range(y.op is ops.where, len(y.inputs))
        parts = [p.collapsed() for at in positions if (p := self._input(y, at))]
        constants = [numbers_of(y.inputs[at]) for at in positions if y.inputs[at] not in self.found]
        if not parts:
            return None
        numbers = [data for data in constants if data is not None]
        lows = [*(np.min(p.low) for p in parts), *(data.min() for data in numbers)]
        highs = [*(np.max(p.high) for p in parts), *(data.max() for data in numbers)]
        low, high = max(lows) if y.op is ops.maximum else min(lows), min(highs) if y.op is ops.minimum else max(highs)
        result = _together(parts, low, high)
        if not result or len(numbers) < len(constants):
            squashed = [p for p in parts if p.kind is Kind.PROBABILITIES]
            return squashed[0].changed(0.0, math.inf) if squashed and y.op is ops.concat else None
        if y.op is not ops.concat:
            return result.changed(low, high)
        (axis,) = y.attrs["axes"]
        if len(y.inputs) == y.shape[axis] == 2 and add_up_to_one(*y.inputs):
            return replace(result, axis=axis)
        if constants:
            return result.changed(low, high)
        return replace(result, moved=all(p.moved for p in parts), pooled=result.pooled and min(highs) == high)

    def of_clip(self, y: Value) -> Meaning | None:
        p = self.found[y.inputs[0]]
        if y.attrs.get("of_range"):
            return p.changed(p.low, p.high)
        low, high = y.attrs.get("low", 0), y.attrs.get("high", 6 if y.op is ops.relu6 else math.inf)
        if np.min(p.low) < -EPSILON and not p.logarithms:  # It clips logits, and may be a source itself.
            return None
        if low <= np.min(p.low) and np.max(p.high) <= high:
            return replace(p, moved=False)
        return p.changed(np.clip(p.low, low, high), np.clip(p.high, low, high))

    def of_pad(self, y: Value) -> Meaning | None:
        p, fill = self.found[y.inputs[0]], y.attrs["fill"]
        return p.changed(min(np.min(p.low), fill), max(np.max(p.high), fill))

    def of_log(self, y: Value) -> Meaning | None:
        p = self.found[y.inputs[0]]
        if p.kind is not Kind.PROBABILITIES:
            return None
        return replace(p.changed(_LOWEST, np.log(p.high)), logarithms=True)

    def of_exp(self, y: Value) -> Meaning | None:
        p = self.found[y.inputs[0]]
        if p.kind is not Kind.LOG_PROBABILITIES:
            return None
        return replace(p.changed(0.0, np.exp(p.high)), logarithms=False)

    def of_negative(self, y: Value) -> Meaning | None:
        p = self.found[y.inputs[0]]
        return replace(p.changed(-p.high, -p.low), axis=None)

    def of_power(self, y: Value) -> Meaning | None:
        """For those that keep the range from 0 to 1."""
        p = self._input(y)
        is_rising = y.op is not ops.power or (spellings.number_of(y.inputs[1]) or 0) > 0
        if not (p and is_rising and p.kind is Kind.PROBABILITIES):
            return None
        return p.changed(0.0, 1.0)

    def of_addition(self, y: Value) -> Meaning | None:
        a, b = self._input(y, 0), self._input(y, 1)
        if a and b and y.op is ops.add:
            return self._of_gate(y) or _together([a, b], a.low + b.low, a.high + b.high)
        if a and b:
            result = _together([a, b], a.low - b.high, a.high - b.low)
            return result and replace(result, axis=None, pooled=False)
        p, other = a or b, y.inputs[1 if a else 0]
        assert p
        data, shares = numbers_of(other), _shares_in(other) if not other.depends_on_inputs else frozenset()
        if data is None or (shares and (data.size > 1 or not data.any())):  # It is a layer's bias.
            return None
        p = replace(p, shares=p.shares | shares)
        if y.op is ops.add or a:
            shift = data if y.op is ops.add else -data
            return p.changed(p.low + shift, p.high + shift)
        return replace(p.changed(data - p.high, data - p.low), axis=None)

    def _of_gate(self, y: Value) -> Meaning | None:
        """For `g * p + (1 - g) * q`."""
        first, second = map(unconverted, y.inputs)
        if not (first.op is second.op is ops.multiply and first.shape == second.shape == y.shape):
            return None
        for m, n in ((0, 0), (0, 1), (1, 0), (1, 1)):
            gate, p, q = first.inputs[1 - m], self._input(first, m), self._input(second, n)
            if p and q and gate in self.found and add_up_to_one(gate, second.inputs[1 - n]):
                result = _together([p, q], np.minimum(p.low, q.low), np.maximum(p.high, q.high))
                return result and self._weighted(result, gate)
        return None

    def of_scaling(self, y: Value) -> Meaning | None:
        a, b = self._input(y, 0), self._input(y, 1)
        p, (x, other) = a or b, y.inputs if a else y.inputs[::-1]
        assert p
        if y.op is ops.divide and not a:
            return None
        if not x.depends_on_inputs and b:
            p, x, other = b, other, x
        if (data := numbers_of(other)) is not None:
            return self._scaled(p, x, 1 / data if y.op is ops.divide else data, _shares_in(other))
        if p.logarithms or np.min(p.low) < 0:
            return None
        if y.op is ops.divide:  # Nothing tells how large the quotient is.
            return (
                p.changed(0.0, math.inf) if self._bounds[other].low >= 0 or unshaped(other).role is Role.INPUT else None
            )
        if a and b and not b.logarithms and np.min(b.low) >= 0:
            result = _together([a, b], a.low * b.low, a.high * b.high)
            return result and replace(result, axis=b.axis if a.axis is None else a.axis, pooled=False)
        mask = uncast(other)
        is_mask = mask.role is Role.INPUT and (mask.size < x.size or mask not in ancestors([x]))
        return p.changed(0.0, p.high) if is_mask else None

    def _scaled(self, p: Meaning, x: Value, factors: Array, shares: frozenset[Value]) -> Meaning | None:
        p = replace(p, moved=False, shares=p.shares | shares)
        # The taps of a cubic resize have both signs, and together they are a mean.
        if factors.min() >= 0 or (x.op is ops.take and not shares and factors.size > 1):
            return replace(p, low=p.low * factors, high=p.high * factors)
        if shares:
            return None
        ends = p.low * factors, p.high * factors
        return replace(p.changed(np.minimum(*ends), np.maximum(*ends)), axis=None)


_RULES: dict[Op, Callable[[_Analysis, Value], Meaning | None]] = {
    **dict.fromkeys((*MOVES, *POOLS, ops.take_along, ops.straight_through, ops.dropout), _Analysis.of_move),
    **dict.fromkeys((ops.concat, ops.where, ops.maximum, ops.minimum), _Analysis.of_choice),
    **dict.fromkeys((ops.relu, ops.relu6, ops.clamp), _Analysis.of_clip),
    **dict.fromkeys((ops.square, ops.sqrt, ops.power, ops.reduce_prod), _Analysis.of_power),
    **dict.fromkeys((ops.add, ops.subtract), _Analysis.of_addition),
    **dict.fromkeys((ops.multiply, ops.divide), _Analysis.of_scaling),
    **dict.fromkeys(PRODUCTS, _Analysis.of_product),
    ops.reduce_sum: _Analysis.of_sum,
    ops.pad: _Analysis.of_pad,
    ops.log: _Analysis.of_log,
    ops.exp: _Analysis.of_exp,
    ops.negative: _Analysis.of_negative,
}


def _respelled(output: Value) -> dict[Value, Value]:
    """The values that change when each softmax and sigmoid that is spelled out becomes one operator."""
    new: dict[Value, Value] = {}
    order, layers = _ending(output)
    for y in order:
        if y.op and y not in layers:
            with scope(y.layer, y.phase):
                same = rebuilt(y, [new.get(x, x) for x in y.inputs]) if any(x in new for x in y.inputs) else y
                result = spellings.as_one_operator(same) or same
            if result is not y:
                result.name = result.name or y.name
                new[y] = result
    return new


def meaning_of(output: Value) -> Meaning:
    """Its sources are values of the graph only after `with_plain_ending`."""
    output = _respelled(output).get(output, output)
    meaning = _Analysis(output).found.get(output)
    if meaning is None or meaning.kind is Kind.LOGITS:
        return Meaning()
    return replace(meaning, pooled=meaning.pooled and np.allclose(meaning.high, 1, atol=EPSILON))


def with_plain_ending(graph: Graph, name: str) -> Graph:
    """That output gets its probabilities by plain operators, and the shares of its means become buffers.

    Shares that trained would no longer add up to 1, and a cross-entropy would only ask for larger ones.
    """
    output = graph.outputs[name]
    meaning = meaning_of(output)
    if meaning.kind not in (Kind.PROBABILITIES, Kind.LOG_PROBABILITIES):
        return graph
    if new := _respelled(output):
        activities = tuple((new.get(y, y), l1, l2) for y, l1, l2 in graph.activities)
        graph = replace(graph, outputs={**graph.outputs, name: new.get(output, output)}, activities=activities)
    if meaning.shares:
        graph = rewrite(graph, given={x: replace(x, role=Role.BUFFER) for x in in_order(meaning.shares)})
    return graph
