"""Makes a softmax safe for a row whose scores are all minus infinity, as in attention for a fully masked token.

A kernel would fail or be wrong on such a row, and its gradient would be NaN. So the softmax gets zeros for that row,
and its result is then set to what the source computes: NaN, or zeros if the source replaces that NaN with zeros.
The composite `attention` gets a bias of zeros for such a row, and the same is done to its result.
"""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Op, Role, Value, literal, rebuild, rewrite

_OPS_THAT_PASS_INFINITY = (
    *(ops.subtract, ops.multiply, ops.divide, ops.negative, ops.minimum, ops.cast, ops.straight_through),
    *(ops.reshape, ops.transpose, ops.broadcast, ops.crop, ops.concat, ops.take, ops.max_pool, ops.resize),
)
# Says that the `attention` which it reads gives zeros for a fully masked row. It lasts only until this pass.
zero_masked_rows = Op("zero_masked_rows", lambda x: (x.shape, x.dtype), compute=None)


def with_safe_masked_softmax(graph: Graph) -> Graph:
    """Protect each softmax and attention that a mask may reach. A fully masked row passes no gradient."""
    masked = _MaskedPositions()
    zero_filled: dict[Value, Value] = {}  # For each softmax, its variant with zeros in place of NaN.
    zero_filled_attention: dict[Value, Value] = {}

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        if y.op is ops.softmax:
            (scores,) = inputs
            with_nan, with_zeros = _safe_softmax(y, scores, masked.of(scores))
            zero_filled[with_nan] = with_zeros
            return with_nan
        if y.op is ops.attention:
            with_nan, with_zeros = _safe_attention(y, ops.AttentionInputs.of(inputs), masked)
            zero_filled_attention[with_nan] = with_zeros
            return with_nan
        if y.op is zero_masked_rows:
            return zero_filled_attention[inputs[0]]
        if y.op is ops.where and inputs[2] in zero_filled:  # It may be where(p != p, 0, p).
            condition, fill, p = inputs
            if condition.op is ops.not_equal and condition.inputs == (p, p) and fill.fill_value == 0:
                return zero_filled[p]
        result = rebuild(y, inputs)
        masked.track(result)
        return result

    return rewrite(graph, rule)


def _safe_softmax(softmax: Value, scores: Value, is_masked: Value) -> tuple[Value, Value]:
    """Return the softmax of `scores` with NaN in its fully masked rows, and the same with zeros there."""
    is_empty_row = ops.reduce_min(ops.with_rank(is_masked, scores.rank), **softmax.attrs)
    if _is_never(is_empty_row):
        result = rebuild(softmax, [scores])
        return result, result
    return _with_nan_and_with_zeros(rebuild(softmax, [_without_empty_rows(scores, is_empty_row)]), is_empty_row)


def _safe_attention(attention: Value, inputs: ops.AttentionInputs, masked: _MaskedPositions) -> tuple[Value, Value]:
    """Like `_safe_softmax`. Only the bias can be minus infinity, and only where the mask lets it through."""
    is_masked = masked.of(inputs.bias) if inputs.bias else literal(False)
    if inputs.mask and not _is_never(is_masked):
        is_masked = ops.minimum(inputs.mask, is_masked)
    is_empty_row = ops.reduce(ops.reduce_min, ops.with_rank(is_masked, attention.rank), [-1])
    if not inputs.bias or _is_never(is_empty_row):
        result = rebuild(attention, list(map(ops.or_empty, inputs)))
        return result, result
    is_empty_row = ops.squeeze(is_empty_row, *range(attention.rank - len(inputs.scores_shape)))
    inputs = inputs._replace(bias=_without_empty_rows(inputs.bias, is_empty_row))
    return _with_nan_and_with_zeros(rebuild(attention, list(map(ops.or_empty, inputs))), is_empty_row)


def _without_empty_rows(scores: Value, is_empty_row: Value) -> Value:
    safe_scores = ops.maximum(scores, ops.where(is_empty_row, 0, literal(-math.inf, scores.dtype)))
    return ops.straight_through(safe_scores, ops.expand(scores, safe_scores.shape))


def _with_nan_and_with_zeros(y: Value, is_empty_row: Value) -> tuple[Value, Value]:
    with_zeros = y * ops.where(is_empty_row, 0, literal(1, y.dtype))
    return with_zeros + ops.where(is_empty_row, math.nan, literal(0, y.dtype)), with_zeros


class _MaskedPositions:
    """Builds, for each value, a boolean tensor that is true where a mask has made the value minus infinity.

    That tensor is often smaller than the value. For `scores + mask`, only `mask` has to be tested.
    """

    def __init__(self) -> None:
        self._positions: dict[Value, Value] = {}

    def of(self, x: Value) -> Value:
        may_be_mask = x.dtype.kind == "f" and x.role in (Role.INPUT, Role.LITERAL, Role.BUFFER)
        if x not in self._positions and may_be_mask and (x.data is None or x.data.min(initial=0) == -math.inf):
            self._positions[x] = x <= -math.inf
        return self._positions.get(x) or literal(False)

    def track(self, y: Value) -> None:
        """Derive the positions for the node `y` from those of its inputs."""
        if y.op is ops.add:
            left, right = y.inputs
            self._positions[y] = _logical_or(self.of(left), self.of(right))
        elif y.op is ops.where and self._any_masked(y.inputs[1:]):
            condition, if_true, if_false = y.inputs
            self._positions[y] = ops.where(condition, self.of(if_true), self.of(if_false))
        elif y.op is ops.log or (y.op in _OPS_THAT_PASS_INFINITY and self._any_masked(y.inputs)):
            self._positions[y] = y <= -math.inf if y.dtype.kind == "f" else literal(False)

    def _any_masked(self, values: tuple[Value, ...]) -> bool:
        return any(not _is_never(self.of(x)) for x in values)


def _is_never(condition: Value) -> bool:
    return condition.fill_value == 0


def _logical_or(a: Value, b: Value) -> Value:
    if _is_never(a):
        return b
    return a if _is_never(b) else ops.maximum(a, b)
