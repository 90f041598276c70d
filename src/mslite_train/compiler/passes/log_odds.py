"""The logarithms through which a loss on probabilities sends its gradient.

A probability in float32 rounds to 0 or to 1 where its logit is still modest, and a gradient through it would be lost.
These are computed from the logits instead. Only the backward pass reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Phase, Value, ancestors, rebuilt, scope
from mslite_train.compiler.passes.meaning import Meaning, in_order, meaning_of
from mslite_train.compiler.passes.spellings import complemented, log_sigmoid_logits

# The least that float32 can tell from 0.
TINY = 1e-37
_FAR = 60.0  # The exponential of minus this is far from underflow, also in a mean over many.
_OPPOSITES = {ops.reduce_max: ops.reduce_min, ops.reduce_min: ops.reduce_max}


def safe_log(x: Value, least: float = TINY) -> Value:
    return ops.log(ops.clip(x, least, 2))


def _like(y: Value, inputs: list[Value]) -> Value:
    return rebuilt(y, inputs)


def _for_complements(y: Value, inputs: list[Value]) -> Value:
    """The largest probability has the least complement."""
    if y.op is ops.max_pool:
        return -rebuilt(y, [-inputs[0]])
    return _OPPOSITES[y.op](*inputs, **y.attrs) if y.op in _OPPOSITES else rebuilt(y, inputs)


def _with_sources(
    output: Value, given: Mapping[Value, Value], step: Callable[[Value, list[Value]], Value] = _like
) -> Value:
    new = dict(given)
    for y in ancestors([output], given):
        if y not in new and any(x in new for x in y.inputs):
            new[y] = step(y, [new.get(x, x) for x in y.inputs])
    return new.get(output, output)


def _limited(x: Value) -> Value:
    """It passes its gradient also past the limits."""
    return ops.straight_through(ops.clip(x, -_FAR, _FAR), x)


def _above_zero(source: Value) -> Value:
    if source.op is ops.sigmoid:
        return ops.sigmoid(_limited(source.inputs[0]))
    if source.op is ops.softmax:
        return ops.exp(_limited(ops.log_softmax(*source.inputs, **source.attrs)))
    return source


def _complement(source: Value) -> Value:
    if source.op is ops.sigmoid:
        return ops.sigmoid(-_limited(source.inputs[0]))
    if source.op is not ops.softmax:
        return 1 - source
    p = _above_zero(source)
    return ops.where(p > 0.75, ops.reduce_sum(ops.where(p > 0.75, 0, p), **source.attrs), 1 - p)


def _probabilities(output: Value, meaning: Meaning) -> Value:
    """With each `1 - p` on the way as the complement of p."""
    given = {x: _above_zero(x) for x in in_order(meaning.sources)}
    for y in ancestors([output], given):
        if y not in given and (p := complemented(y)) and (inner := meaning_of(p)).sources and inner.pooled:
            given[y] = _complements(p, inner)
    return _with_sources(output, given)


def _complements(output: Value, meaning: Meaning) -> Value:
    if p := complemented(output):
        return _probabilities(p, meaning_of(p))
    if not meaning.pooled:
        return 1 - _probabilities(output, meaning)
    return _with_sources(output, {x: _complement(x) for x in in_order(meaning.sources)}, _for_complements)


def softmax_logits(output: Value, meaning: Meaning) -> Value | None:
    """What the output would be without its softmax, if only moves follow that."""
    if not meaning.moved or any(x.op is not ops.softmax for x in meaning.sources):
        return None
    with scope(output.layer, Phase.BACKWARD):
        return _with_sources(output, {x: x.inputs[0] for x in in_order(meaning.sources)})


def log_probabilities(output: Value, meaning: Meaning) -> Value:
    with scope(output.layer, Phase.BACKWARD):
        return safe_log(_probabilities(output, meaning))


def log_odds(output: Value, meaning: Meaning) -> Value:
    """The logits whose sigmoids are the probabilities that the output has, or has the logarithms of."""
    with scope(output.layer, Phase.BACKWARD):
        logits = {x: x.inputs[0] if x.op is ops.sigmoid else log_sigmoid_logits(x) for x in in_order(meaning.sources)}
        if meaning.moved and all(logits.values()):
            return _with_sources(output, {x: z for x, z in logits.items() if z})
        if meaning.logarithms:
            return output - safe_log(-ops.expm1(output))
        return safe_log(_probabilities(output, meaning)) - safe_log(_complements(output, meaning))
