"""Recognizes a softmax, a sigmoid or one of their relatives that a source has decomposed into smaller operators.

For example, `exp(x) / sum(exp(x))` becomes `softmax(x)`, and `1 / (1 + exp(-x))` becomes `sigmoid(x)`. The fused
operator cannot overflow, and it lets a loss find the logits. Each `_fuse_*` function returns None if nothing matches.
"""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Value, rebuild
from mslite_train.compiler.passes.patterns import (
    ARITHMETIC_OPS,
    are_equivalent,
    as_affine,
    constant_scalar,
    is_near,
    match_log_sigmoid,
    match_quotient,
    negate,
    normalized_axis,
    shape_before_broadcast,
    skip_conversions,
    skip_reshapes,
)


def fuse_activation(y: Value) -> Value | None:
    """Return the fused form of the decomposition that ends in `y`, or None. The inputs of `y` must be fused already."""
    if y.dtype.kind != "f" or not y.depends_on_inputs:
        return None
    fused = None
    if plain := _undo_export_workaround(y):
        fused = fuse_activation(plain) or plain
    elif y.op is ops.log1p and y.inputs[0].op is ops.exp:
        fused = ops.softplus(*y.inputs[0].inputs)
    elif y.op is ops.add:
        fused = _fuse_sum(*y.inputs) or _fuse_sum(*y.inputs[::-1])
    elif y.op is ops.exp:
        fused = _fuse_exp(skip_conversions(y.inputs[0]))
    elif y.op is ops.log:
        fused = _fuse_log(skip_conversions(y.inputs[0]))
    elif y.op is ops.subtract:
        fused = _fuse_difference(*y.inputs)
    elif quotient := match_quotient(y):
        fused = _fuse_quotient(*quotient)
    if not fused and y.op in ARITHMETIC_OPS:
        fused = _fuse_affine(y)
    return ops.cast(fused, dtype=y.dtype) if fused and fused.shape == y.shape else None


def _skip_shift(logits: Value, axis: int) -> Value:
    """Look through the subtraction of the maximum along `axis`, which does not change a softmax."""
    if logits.op is not ops.subtract:
        return logits
    unshifted, shift = logits.inputs
    if unshifted.shape == logits.shape and shape_before_broadcast(shift, logits.rank)[axis] == 1:
        return unshifted
    return logits


def _fuse_quotient(dividend: Value, divisor: Value) -> Value | None:
    dividend = skip_conversions(dividend)
    if dividend.op is ops.exp:
        axis = normalized_axis(skip_reshapes(divisor), divisor, dividend)
        if axis is not None:  # exp(x) / sum(exp(x))
            return ops.softmax(_skip_shift(dividend.inputs[0], axis), axes=(axis,))
    base, scale, shift = as_affine(divisor)
    if not is_near(scale, 1):
        return None
    if base.op is ops.exp and is_near(shift, 1):
        if is_near(constant_scalar(dividend), 1):  # 1 / (1 + exp(x))
            return ops.sigmoid(negate(base.inputs[0]))
        if are_equivalent(dividend, base):  # exp(x) / (1 + exp(x))
            return ops.sigmoid(base.inputs[0])
    if base.op is ops.add and dividend.op is ops.exp and not shift:
        left, right = map(skip_conversions, base.inputs)
        for term, other in ((left, right), (right, left)):
            if other.op is ops.exp and are_equivalent(term, dividend):  # exp(a) / (exp(a) + exp(b))
                return ops.sigmoid(dividend.inputs[0] - other.inputs[0])
    return None


def _fuse_difference(x: Value, subtrahend: Value) -> Value | None:
    """Fuse `x - softplus(x)` into a log-sigmoid, and `x - logsumexp(x)` into a log-softmax."""
    logarithm = skip_reshapes(subtrahend)
    if logarithm.op is ops.softplus and are_equivalent(logarithm.inputs[0], x):
        return -ops.softplus(-x)
    shift = None
    if logarithm.op is ops.add:  # The stable form of logsumexp is log(sum(exp(x - shift))) + shift.
        logarithm, shift = sorted(map(skip_reshapes, logarithm.inputs), key=lambda term: term.op is not ops.log)
    if logarithm.op is not ops.log:
        return None
    total = skip_reshapes(logarithm.inputs[0])
    if total.op is not ops.reduce_sum:
        return None
    terms = skip_conversions(total.inputs[0])
    axis = normalized_axis(total, subtrahend, terms) if terms.op is ops.exp else None
    if axis is None:
        return None
    exponent = skip_conversions(terms.inputs[0])
    if shift:
        if exponent.op is not ops.subtract or not are_equivalent(skip_reshapes(exponent.inputs[1]), shift):
            return None
        exponent = exponent.inputs[0]
    return ops.log_softmax(_skip_shift(x, axis), axes=(axis,)) if are_equivalent(exponent, x) else None


def _fuse_affine(y: Value) -> Value | None:
    """Fuse `1 - sigmoid(x)`, and a tanh or a clip that is scaled and shifted to the range from 0 to 1."""
    base, scale, shift = as_affine(y)
    if base.op is ops.tanh and is_near(abs(scale), 0.5) and is_near(shift, 0.5):
        return ops.sigmoid(base.inputs[0] * math.copysign(2, scale))
    if base.op is ops.sigmoid and is_near(scale, -1) and is_near(shift, 1):
        return ops.sigmoid(negate(base.inputs[0]))
    if base.op in (ops.relu6, ops.clamp) and (scale, shift) != (1, 0):
        low, high = base.attrs.get("low", 0), base.attrs.get("high", 6)
        if is_near(low * scale + shift, 0) and is_near(high * scale + shift, 1):
            return ops.clip(base.inputs[0] * scale + shift, 0, 1)
    return None


def _fuse_exp(exponent: Value) -> Value | None:
    """Fuse the exponential of a log-softmax or of a log-sigmoid."""
    if exponent.op is ops.log_softmax:
        return ops.softmax(*exponent.inputs, **exponent.attrs)
    logits = match_log_sigmoid(exponent)
    return ops.sigmoid(logits) if logits else None


def _fuse_log(argument: Value) -> Value | None:
    """Fuse the logarithm of `1 + exp(x)`, of a softmax or of a sigmoid."""
    base, scale, shift = as_affine(argument)
    if base.op is ops.exp and is_near(scale, 1) and is_near(shift, 1):
        return ops.softplus(base.inputs[0])
    if argument.op is ops.softmax:
        return ops.log_softmax(*argument.inputs, **argument.attrs)
    if argument.op is ops.sigmoid:
        return -ops.softplus(negate(argument.inputs[0]))
    return None


def _fuse_sum(a: Value, b: Value) -> Value | None:
    """Drop a `b` that only passes NaN on, or fuse `max(x, 0) + softplus(-|x|)` into `softplus(x)`."""
    nan_term = b.inputs[0] if b.op is ops.reduce_sum else b
    if nan_term.op is ops.where and nan_term.inputs[2].fill_value == 0:  # where(x != x, x, 0)
        condition, x, _ = nan_term.inputs
        return a if condition.op is ops.not_equal and condition.inputs == (x, x) else None
    is_relu = a.op is ops.relu or (a.op is ops.maximum and a.inputs[1].fill_value == 0)
    if not is_relu or b.op is not ops.softplus:
        return None
    x = a.inputs[0]
    magnitude, scale, shift = as_affine(b.inputs[0])
    if magnitude.op is ops.absolute and (scale, shift) == (-1, 0) and are_equivalent(magnitude.inputs[0], x):
        return ops.softplus(x)
    return None


def _undo_export_workaround(y: Value) -> Value | None:
    """Return the operator that an export of ours decomposed, to keep a kernel in range or as its format lacks it."""
    if y.op is ops.square and y.inputs[0].op is ops.exp:  # exp(x / 2) ** 2
        x, scale, shift = as_affine(y.inputs[0].inputs[0])
        return ops.exp(x * (2 * scale) + 2 * shift)
    if y.op is ops.where:
        return _undo_safe_log(y) or _undo_decomposed_log1p(y)
    if y.op is ops.multiply:
        return _undo_scaled_extreme(y)
    return None


def _undo_safe_log(y: Value) -> Value | None:
    """Return `log(x)` for `where(in_range, log(where(in_range, x, ...)), where(..., x, ...))`. Likewise for log1p."""
    in_range, logarithm, edge_case = y.inputs
    if logarithm.op not in (ops.log, ops.log1p):
        return None
    argument = logarithm.inputs[0]
    if not (argument.op is edge_case.op is ops.where and are_equivalent(argument.inputs[0], in_range)):
        return None
    x = argument.inputs[1]
    return rebuild(logarithm, [x]) if edge_case.inputs[1] is x else None


def _undo_decomposed_log1p(y: Value) -> Value | None:
    """Return `softplus(z)` for `where(x + 1 == 1, x, softplus(z) * ...)` with `x = exp(z)`, which is `log1p(x)`."""
    condition, x, corrected = y.inputs
    if condition.op is not ops.equal or corrected.op is not ops.multiply:
        return None
    total, one = condition.inputs
    logarithm = corrected.inputs[0]
    is_log1p = one.fill_value == 1 and as_affine(total) == (x, 1, 1)
    if is_log1p and x.op is ops.exp and logarithm.op is ops.softplus and logarithm.inputs == x.inputs:
        return logarithm
    return None


def _undo_scaled_extreme(y: Value) -> Value | None:
    """Return `min(x)` for `min(x * c) / c`, or `max(x)` if `c` is negative."""
    outer = as_affine(y)
    if outer.base.op is not ops.reduce_min or outer.shift:
        return None
    inner = as_affine(outer.base.inputs[0])
    if outer.scale * inner.scale != 1 or inner.shift:
        return None
    reduction = ops.reduce_max if inner.scale < 0 else ops.reduce_min
    return reduction(inner.base, **outer.base.attrs)
