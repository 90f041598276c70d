"""Numerically stable log-probabilities and logits, through which a loss on probabilities sends its gradient.

In float32, `sigmoid(20)` is exactly 1, so the gradient of `log(1 - p)` would be lost. These functions rebuild the nodes
between the output and its softmaxes or sigmoids, starting from the logits: `1 - sigmoid(z)` becomes `sigmoid(-z)`, for
example. Only the backward pass reads the results. `info` is what `analyze_output` has found for the output.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Phase, Value, ancestors, rebuild, scope
from mslite_train.compiler.passes.output_kinds import ScoreInfo, analyze_output
from mslite_train.compiler.passes.patterns import in_creation_order, match_complement, match_log_sigmoid

TINY = 1e-37  # About the smallest normal float32.
_MAX_LOGIT = 60.0  # The exponential of minus this is far from underflow, also in a mean over many.
_DOMINANT = 0.75  # At most one class of a softmax has a probability above this.
_OPPOSITE_REDUCTIONS = {ops.reduce_max: ops.reduce_min, ops.reduce_min: ops.reduce_max}


def safe_log(x: Value, floor: float = TINY) -> Value:
    """Return the logarithm of a probability, which stays finite at 0."""
    return ops.log(ops.clip(x, floor, 2))


def softmax_logits(output: Value, info: ScoreInfo) -> Value | None:
    """Return the output as it would be without its softmax, or None unless that is only rearranged afterwards."""
    if not info.is_rearranged or any(x.op is not ops.softmax for x in info.activations):
        return None
    with scope(output.layer, Phase.BACKWARD):
        return _substitute(output, {x: x.inputs[0] for x in in_creation_order(info.activations)})


def log_probabilities(output: Value, info: ScoreInfo) -> Value:
    with scope(output.layer, Phase.BACKWARD):
        return safe_log(_stable_probabilities(output, info))


def sigmoid_logits(output: Value, info: ScoreInfo) -> Value:
    """Return `log(p / (1 - p))` for an output that holds `p` or `log(p)`."""
    with scope(output.layer, Phase.BACKWARD):
        logits = {}
        for activation in in_creation_order(info.activations):
            argument = activation.inputs[0] if activation.op is ops.sigmoid else match_log_sigmoid(activation)
            if argument:
                logits[activation] = argument
        if info.is_rearranged and len(logits) == len(info.activations):
            return _substitute(output, logits)
        if info.is_log:
            return output - safe_log(-ops.expm1(output))
        return safe_log(_stable_probabilities(output, info)) - safe_log(_stable_complement(output, info))


def _substitute(
    output: Value, replacements: Mapping[Value, Value], rebuild: Callable[[Value, list[Value]], Value] = rebuild
) -> Value:
    """Return `output` as computed from the replacements. `rebuild` makes each node in between anew."""
    new_values = dict(replacements)
    for y in ancestors([output], replacements):
        if y not in new_values and any(x in new_values for x in y.inputs):
            new_values[y] = rebuild(y, [new_values.get(x, x) for x in y.inputs])
    return new_values.get(output, output)


def _stable_probabilities(output: Value, info: ScoreInfo) -> Value:
    """Return `output` with activations that never reach 0, and with a stable form of each `1 - p` on the way."""
    replacements = {x: _nonzero_activation(x) for x in in_creation_order(info.activations)}
    for y in ancestors([output], replacements):
        p = None if y in replacements else match_complement(y)
        if p:
            p_info = analyze_output(p)
            if p_info.activations and p_info.is_pooled:
                replacements[y] = _stable_complement(p, p_info)
    return _substitute(output, replacements)


def _stable_complement(output: Value, info: ScoreInfo) -> Value:
    """Return `1 - output`, if possible without that subtraction, which cancels where `output` is near 1."""
    if p := match_complement(output):
        return _stable_probabilities(p, analyze_output(p))
    if not info.is_pooled:
        return 1 - _stable_probabilities(output, info)
    complements = {x: _complement_of_activation(x) for x in in_creation_order(info.activations)}
    return _substitute(output, complements, _rebuild_for_complements)


def _rebuild_for_complements(y: Value, inputs: list[Value]) -> Value:
    """Swap maxima and minima, since the largest probability has the smallest complement."""
    if y.op is ops.max_pool:
        return -rebuild(y, [-inputs[0]])
    if y.op in _OPPOSITE_REDUCTIONS:
        return _OPPOSITE_REDUCTIONS[y.op](*inputs, **y.attrs)
    return rebuild(y, inputs)


def _clip_logits(logits: Value) -> Value:
    """Clip in the forward pass alone: the gradient also passes beyond the limits."""
    return ops.straight_through(ops.clip(logits, -_MAX_LOGIT, _MAX_LOGIT), logits)


def _nonzero_activation(activation: Value) -> Value:
    if activation.op is ops.sigmoid:
        return ops.sigmoid(_clip_logits(activation.inputs[0]))
    if activation.op is ops.softmax:
        return ops.exp(_clip_logits(ops.log_softmax(*activation.inputs, **activation.attrs)))
    return activation


def _complement_of_activation(activation: Value) -> Value:
    if activation.op is ops.sigmoid:
        return ops.sigmoid(-_clip_logits(activation.inputs[0]))
    if activation.op is not ops.softmax:
        return 1 - activation
    # For the dominant class, the sum of the others is more precise than 1 - p.
    p = _nonzero_activation(activation)
    is_dominant = p > _DOMINANT
    sum_of_others = ops.reduce_sum(ops.where(is_dominant, 0, p), **activation.attrs)
    return ops.where(is_dominant, sum_of_others, 1 - p)
