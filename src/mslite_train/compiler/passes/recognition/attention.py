"""Recognizes the attention that exporters write out: a matmul, a scale, masks, a softmax, dropout and a matmul.

The search goes backwards from the second matmul. The scale may be on the scores, the queries or the keys.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Value, literal
from mslite_train.compiler.passes.masked_softmax import zero_masked_rows
from mslite_train.compiler.passes.recognition.matches import Lookup, Match, Readers

_MAX_BIASES = 4


@dataclass
class _Parts:
    """What has been found between the two matmuls, as values of the source's graph."""

    keep: float = 1.0
    zeroes_nan: bool = False  # The probabilities of a fully masked row are zeros, and not NaN.
    zeroed_rows: Value | None = None  # Booleans that are true for the queries whose probabilities are set to zero.
    condition: Value | None = None  # That of a `where` between the scores and `masked_score`.
    condition_keeps: bool = True  # Whether it is true for the scores that stay.
    masked_score: float = 0.0
    biases: list[Value] = field(default_factory=list)


def match_attention(y: Value, readers: Readers) -> Match | None:
    """Match the attention that ends in the matmul `y`."""
    weights, values = y.inputs
    if y.attrs["flips"][0] or not values.depends_on_inputs:
        return None
    parts = _Parts()
    softmax = _skip_to_softmax(weights, parts)
    if softmax.op is not ops.softmax or softmax.attrs["axes"] != (softmax.rank - 1,):
        return None
    scaled = _skip_biases(_skip_where(softmax.inputs[0], parts), parts, readers)
    if not scaled:
        return None
    scores, scale = _without_scale(scaled, readers)
    if scores.attrs["flips"][0] or not scores.shape == softmax.shape == weights.shape:
        return None
    queries, query_scale = _without_scale(scores.inputs[0], readers)
    keys, key_scale = _without_scale(scores.inputs[1], readers)
    operands = {queries, keys, values, *parts.biases, *filter(None, (parts.condition, parts.zeroed_rows))}
    if not keys.depends_on_inputs or not readers.is_self_contained(y, operands):
        return None

    def build(new: Lookup) -> Value:
        inputs = ops.AttentionInputs(
            new(queries),
            new(keys) if scores.attrs["flips"][1] else _transposed(new(keys)),
            _transposed(new(values)) if y.attrs["flips"][1] else new(values),
        )
        return _build(inputs, scale * query_scale * key_scale, parts, new)

    return Match(y, build)


def _build(inputs: ops.AttentionInputs, scale: float, parts: _Parts, new: Lookup) -> Value:
    biases = [new(x) for x in reversed(parts.biases)]
    masked_score = 0.0
    if parts.condition and parts.masked_score == -math.inf:
        branches = [literal(0, inputs.queries.dtype), literal(-math.inf, inputs.queries.dtype)]
        biases.append(ops.where(new(parts.condition), *(branches if parts.condition_keeps else branches[::-1])))
    elif parts.condition:
        condition = new(parts.condition)
        inputs = inputs._replace(mask=condition if parts.condition_keeps else _negated(condition))
        masked_score = parts.masked_score
    if biases:
        inputs = inputs._replace(bias=functools.reduce(ops.add, biases))
    result = ops.attend(inputs, scale, masked_score=masked_score, keep=parts.keep)
    if parts.zeroes_nan:
        result = zero_masked_rows(result)
    return ops.where(new(parts.zeroed_rows), 0, result) if parts.zeroed_rows else result


def _negated(condition: Value) -> Value:
    """Return the logical not, without a node of its own after a test for equality."""
    if condition.op is ops.equal and condition.inputs[1].dtype.kind == "b" and condition.inputs[1].fill_value == 0:
        return condition.inputs[0]
    if condition.op in (ops.equal, ops.not_equal):
        opposite = ops.equal if condition.op is ops.not_equal else ops.not_equal
        return opposite(*condition.inputs)
    return ops.logical_not(condition)


def _transposed(x: Value) -> Value:
    """Swap the last two axes. PyTorch's exporter has done that between two reshapes, which merge the leading axes."""
    if x.op is ops.reshape and x.inputs[0].op is ops.transpose and x.inputs[0].attrs["order"] == (0, 2, 1):
        merged = x.inputs[0].inputs[0]
        shape = (*x.shape[:-2], x.shape[-1], x.shape[-2])
        if merged.op is ops.reshape and merged.inputs[0].shape == shape and merged.shape[1:] == shape[-2:]:
            return merged.inputs[0]
    return ops.move_axis(x, -1, -2)


def _skip_to_softmax(weights: Value, parts: _Parts) -> Value:
    """Look through dropout, and through what gives a fully masked row zeros."""
    if weights.op is ops.dropout:
        parts.keep = weights.attrs["keep"]
        weights = weights.inputs[0]
    if _is_zeroed(weights) and weights.inputs[0].shape[-1:] == (1,) and not _is_zeroed_where_nan(weights):
        parts.zeroed_rows, _, weights = weights.inputs
    if _is_zeroed_where_nan(weights):
        parts.zeroes_nan = True
        weights = weights.inputs[2]
    return weights


def _is_zeroed(y: Value) -> bool:
    """Whether `y` is `where(condition, 0, x)`."""
    return y.op is ops.where and y.inputs[1].fill_value == 0


def _is_zeroed_where_nan(y: Value) -> bool:
    return _is_zeroed(y) and y.inputs[0].op is ops.not_equal and set(y.inputs[0].inputs) == {y.inputs[2]}


def _skip_where(scores: Value, parts: _Parts) -> Value:
    if scores.op is not ops.where:
        return scores
    condition, if_true, if_false = scores.inputs
    for kept, filler in ((if_true, if_false), (if_false, if_true)):
        if filler.fill_value is not None and filler.fill_value < math.inf:
            parts.condition = condition
            parts.condition_keeps = kept is if_true
            parts.masked_score = filler.fill_value
            return kept
    return scores


def _skip_biases(scores: Value, parts: _Parts, readers: Readers, limit: int = _MAX_BIASES) -> Value | None:
    """Return the scaled matmul in a sum, and note the other terms. None if there is no such matmul."""
    if _without_scale(scores, readers)[0].op is ops.matmul:
        return scores
    if scores.op is not ops.add or not limit:
        return None
    for rest, bias in (scores.inputs, scores.inputs[::-1]):
        parts.biases.append(bias)
        if rest.shape == scores.shape and (scaled := _skip_biases(rest, parts, readers, limit - 1)):
            return scaled
        parts.biases.pop()
    return None


def _without_scale(x: Value, readers: Readers) -> tuple[Value, float]:
    """Split `x` into a value and a literal factor. A product that other nodes read too stays whole."""
    scale = 1.0
    while x.op in (ops.multiply, ops.divide) and readers.has_one(x):
        data, number = x.inputs
        if x.op is ops.multiply and number.fill_value is None:
            data, number = number, data
        if not number.fill_value or not math.isfinite(number.fill_value) or data.shape != x.shape:
            break
        scale = scale * number.fill_value if x.op is ops.multiply else scale / number.fill_value
        x = data
    return x, scale
