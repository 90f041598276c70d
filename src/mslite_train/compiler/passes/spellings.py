"""Recognizes a softmax or a sigmoid that a source spells out in smaller operators."""

from __future__ import annotations

import math
from typing import NamedTuple

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Value, ancestors, evaluate, rebuilt

EPSILON = 1e-3  # A constant up to this size only keeps a divisor or a logarithm's argument from 0.
_LARGEST_COMPUTED = 2**20


def numbers_of(x: Value) -> Array | None:
    """The present numbers of a value that no input affects. ONNX does not tell a formula's constant from a weight."""
    if x.data is not None or x.depends_on_inputs:
        return x.data
    if any(y.op and (y.size > _LARGEST_COMPUTED or not y.op.compute) for y in ancestors([x])):
        return None
    return evaluate([x], {})[0]


def number_of(x: Value) -> float | None:
    if x.size > 1:
        return x.fill_value
    data = numbers_of(x)
    return None if data is None else float(data.flat[0])


def is_near(number: float | None, wanted: float) -> bool:
    return number is not None and math.isclose(number, wanted, abs_tol=1e-6)


def unconverted(x: Value) -> Value:
    """Looks through casts between real types, and through the ranges of a quantized source."""
    while x.attrs.get("of_range") or (x.op is ops.cast and x.dtype.kind == x.inputs[0].dtype.kind == "f"):
        starts_at_zero = x.attrs.get("low") == 0
        x = x.inputs[0]
        if starts_at_zero and x.op is ops.relu:
            x = x.inputs[0]
    return x


def unshaped(x: Value) -> Value:
    """Also looks through reshapes and broadcasts."""
    while (x := unconverted(x)).op in (ops.reshape, ops.broadcast):
        x = x.inputs[0]
    return x


def uncast(x: Value) -> Value:
    """Also looks through every cast, such as a mask's."""
    while (x := unshaped(x)).op is ops.cast:
        x = x.inputs[0]
    return x


def are_same(a: Value, b: Value, depth: int = 6) -> bool:
    """A source may compute one thing twice."""
    a, b = unconverted(a), unconverted(b)
    if a is b or (a.fill_value is not None and a.fill_value == b.fill_value):
        return True
    if not (depth and a.op and a.op is b.op and a.attrs == b.attrs and len(a.inputs) == len(b.inputs)):
        return False
    return all(are_same(x, y, depth - 1) for x, y in zip(a.inputs, b.inputs, strict=True))


class Affine(NamedTuple):
    """Stands for `base * scale + shift`."""

    base: Value
    scale: float
    shift: float


def affine(y: Value) -> Affine:
    scale, shift = 1.0, 0.0
    while True:
        y = unconverted(y)
        if y.op is ops.negative:
            y, scale = y.inputs[0], -scale
            continue
        if y.op not in (ops.add, ops.subtract, ops.multiply, ops.divide):
            return Affine(y, scale, shift)
        is_first = y.inputs[0].depends_on_inputs
        x, other = y.inputs if is_first else y.inputs[::-1]
        number = number_of(other)
        if number is None or x.shape != y.shape or (y.op is ops.divide and not (is_first and number)):
            return Affine(y, scale, shift)
        if y.op is ops.multiply:
            scale *= number
        elif y.op is ops.divide:
            scale /= number
        elif y.op is ops.add:
            shift += scale * number
        elif is_first:
            shift -= scale * number
        else:
            scale, shift = -scale, shift + scale * number
        y = x


def complemented(y: Value) -> Value | None:
    """The p of `1 - p`."""
    base, scale, shift = affine(y)
    return base if is_near(scale, -1) and is_near(shift, 1) else None


def add_up_to_one(a: Value, b: Value) -> bool:
    """For p and `1 - p`, or the sigmoids of z and -z."""
    a, b = unconverted(a), unconverted(b)
    for own, other in ((a, b), (b, a)):
        if (p := complemented(unshaped(own))) and are_same(unshaped(p), unshaped(other)):
            return True
    a, b = unshaped(a), unshaped(b)
    if not (a.op is b.op is ops.sigmoid):
        return False
    first, second = affine(a.inputs[0]), affine(b.inputs[0])
    return are_same(first.base, second.base) and (first.scale, first.shift) == (-second.scale, -second.shift)


def quotient(y: Value) -> tuple[Value, Value] | None:
    """The dividend and the divisor, also of a product with a reciprocal."""
    if y.op is ops.divide:
        return y.inputs[0], y.inputs[1]
    for x, other in (y.inputs, y.inputs[::-1]) if y.op is ops.multiply else ():
        inverse = unshaped(other)
        if inverse.op is ops.divide and is_near(number_of(inverse.inputs[0]), 1):
            shaped = _unbroadcast(other)
            if shaped.size == inverse.inputs[1].size:
                return x, ops.reshape(inverse.inputs[1], shape=shaped.shape)
    return None


def _unbroadcast(x: Value) -> Value:
    x = unconverted(x)
    return x.inputs[0] if x.op is ops.broadcast else x


def _aligned(x: Value, rank: int) -> tuple[int, ...]:
    """The shape with which it broadcasts."""
    shape = _unbroadcast(x).shape
    return (1,) * (rank - len(shape)) + shape


def without_epsilon(x: Value) -> Value:
    """A divisor without what keeps it from 0, which for a count of steps is a least value of 1."""
    while True:
        x = unshaped(x)
        base, scale, shift = affine(x)
        if base is not x and scale == 1 and 0 <= shift <= EPSILON:
            x = base
        elif x.op is ops.clamp and 0 < x.attrs["low"] <= 1 and x.attrs["high"] > 1e30:
            x = x.inputs[0]
        elif x.op is ops.maximum and any(0 < (number_of(bound) or 0) <= 1 for bound in x.inputs):
            x = max(x.inputs, key=lambda part: part.depends_on_inputs)
        else:
            return x


def summed_axis(total: Value, divisor: Value, terms: Value) -> int | None:
    """The one axis along which `total` sums `terms`, if `divisor` has that sum in its place."""
    if total.op is not ops.reduce_sum or not are_same(total.inputs[0], terms):
        return None
    axes = [axis for axis in total.attrs["axes"] if terms.shape[axis] > 1] or total.attrs["axes"]
    return axes[0] if len(axes) == 1 and _aligned(divisor, terms.rank) == total.shape else None


def _unshifted(x: Value, axis: int) -> Value:
    """A softmax is the same without the maximum that was subtracted for it."""
    if x.op is ops.subtract and x.inputs[0].shape == x.shape and _aligned(x.inputs[1], x.rank)[axis] == 1:
        return x.inputs[0]
    return x


def negated(x: Value) -> Value:
    return x.inputs[0] if x.op is ops.negative else -x


def _from_quotient(dividend: Value, divisor: Value) -> Value | None:
    top = unconverted(dividend)
    if top.op is ops.exp and (axis := summed_axis(unshaped(divisor), divisor, top)) is not None:
        return ops.softmax(_unshifted(top.inputs[0], axis), axes=(axis,))
    base, scale, shift = affine(divisor)
    if not is_near(scale, 1):
        return None
    if base.op is ops.exp and is_near(shift, 1):
        if is_near(number_of(top), 1):
            return ops.sigmoid(negated(base.inputs[0]))
        return ops.sigmoid(base.inputs[0]) if are_same(top, base) else None
    if base.op is ops.add and top.op is ops.exp and not shift:
        for own, other in (map(unconverted, base.inputs), map(unconverted, base.inputs[::-1])):
            if other.op is ops.exp and are_same(own, top):
                return ops.sigmoid(top.inputs[0] - other.inputs[0])
    return None


def _from_difference(x: Value, subtrahend: Value) -> Value | None:
    """For `x - logsumexp(x)` and `x - softplus(x)`."""
    logarithm, shift = unshaped(subtrahend), None
    if logarithm.op is ops.softplus and are_same(logarithm.inputs[0], x):
        return -ops.softplus(-x)
    if logarithm.op is ops.add:
        logarithm, shift = sorted(map(unshaped, logarithm.inputs), key=lambda part: part.op is not ops.log)
    if logarithm.op is not ops.log or (total := unshaped(logarithm.inputs[0])).op is not ops.reduce_sum:
        return None
    terms = unconverted(total.inputs[0])
    if terms.op is not ops.exp or (axis := summed_axis(total, subtrahend, terms)) is None:
        return None
    exponent = unconverted(terms.inputs[0])
    if shift:
        if exponent.op is not ops.subtract or not are_same(unshaped(exponent.inputs[1]), shift):
            return None
        exponent = exponent.inputs[0]
    return ops.log_softmax(_unshifted(x, axis), axes=(axis,)) if are_same(exponent, x) else None


def _from_affine(y: Value) -> Value | None:
    """For a sigmoid's complement, and a tanh or a clip that is stretched to the range from 0 to 1."""
    base, scale, shift = affine(y)
    if base.op is ops.tanh and is_near(abs(scale), 0.5) and is_near(shift, 0.5):
        return ops.sigmoid(base.inputs[0] * math.copysign(2, scale))
    if base.op is ops.sigmoid and is_near(scale, -1) and is_near(shift, 1):
        return ops.sigmoid(negated(base.inputs[0]))
    if base.op in (ops.relu6, ops.clamp) and (scale, shift) != (1, 0):
        low, high = base.attrs.get("low", 0), base.attrs.get("high", 6)
        if is_near(low * scale + shift, 0) and is_near(high * scale + shift, 1):
            return ops.clip(base.inputs[0] * scale + shift, 0, 1)
    return None


def log_sigmoid_logits(y: Value) -> Value | None:
    """The z of `-softplus(-z)`, which is how a graph has the logarithm of a sigmoid."""
    is_log_sigmoid = y.op is ops.negative and y.inputs[0].op is ops.softplus
    return negated(y.inputs[0].inputs[0]) if is_log_sigmoid else None


def _from_exp(x: Value) -> Value | None:
    if x.op is ops.log_softmax:
        return ops.softmax(*x.inputs, **x.attrs)
    logits = log_sigmoid_logits(x)
    return logits and ops.sigmoid(logits)


def _from_log(x: Value) -> Value | None:
    base, scale, shift = affine(x)
    if base.op is ops.exp and is_near(scale, 1) and is_near(shift, 1):
        return ops.softplus(base.inputs[0])
    if x.op is ops.softmax:
        return ops.log_softmax(*x.inputs, **x.attrs)
    return -ops.softplus(negated(x.inputs[0])) if x.op is ops.sigmoid else None


def _from_sum(a: Value, b: Value) -> Value | None:
    """For `max(x, 0) + softplus(-|x|)`, and for a term that only passes NaN on."""
    spread = b.inputs[0] if b.op is ops.reduce_sum else b
    if spread.op is ops.where and spread.inputs[2].fill_value == 0:
        test, x, _ = spread.inputs
        return a if test.op is ops.not_equal and test.inputs == (x, x) else None
    is_rectified = a.op is ops.relu or (a.op is ops.maximum and a.inputs[1].fill_value == 0)
    if not is_rectified or b.op is not ops.softplus:
        return None
    size, scale, shift = affine(b.inputs[0])
    fits = size.op is ops.absolute and (scale, shift) == (-1, 0) and are_same(size.inputs[0], a.inputs[0])
    return ops.softplus(a.inputs[0]) if fits else None


def _without_workaround(y: Value) -> Value | None:
    """An export of ours spells some operators so that their kernels stay in range, or because its format lacks them."""
    if y.op is ops.square and y.inputs[0].op is ops.exp:
        x, scale, shift = affine(y.inputs[0].inputs[0])
        return ops.exp(x * (2 * scale) + 2 * shift)
    if y.op is ops.where and y.inputs[1].op in (ops.log, ops.log1p):
        usual, logarithm, edge = y.inputs
        guarded = logarithm.inputs[0]
        if guarded.op is edge.op is ops.where and are_same(guarded.inputs[0], usual):
            return rebuilt(logarithm, [edge.inputs[1]]) if edge.inputs[1] is guarded.inputs[1] else None
    if y.op is ops.where and y.inputs[0].op is ops.equal and y.inputs[2].op is ops.multiply:
        (total, one), x, logarithm = y.inputs[0].inputs, y.inputs[1], y.inputs[2].inputs[0]
        is_log1p = one.fill_value == 1 and affine(total) == (x, 1, 1)
        if is_log1p and x.op is ops.exp and logarithm.op is ops.softplus and logarithm.inputs == x.inputs:
            return logarithm
    if y.op is ops.multiply:
        least, outer, shift = affine(y)
        if least.op is ops.reduce_min and not shift:
            x, inner, shift = affine(least.inputs[0])
            if outer * inner == 1 and not shift:
                return (ops.reduce_max if inner < 0 else ops.reduce_min)(x, **least.attrs)
    return None


def as_one_operator(y: Value) -> Value | None:
    """The same numbers by a softmax, a sigmoid or a part of one, which cannot overflow. None if `y` is no such."""
    if y.dtype.kind != "f" or not y.depends_on_inputs:
        return None
    found = _without_workaround(y)
    if found:
        found = as_one_operator(found) or found
    elif y.op is ops.log1p and y.inputs[0].op is ops.exp:
        found = ops.softplus(*y.inputs[0].inputs)
    elif y.op is ops.add:
        found = _from_sum(*y.inputs) or _from_sum(*y.inputs[::-1])
    elif y.op is ops.exp:
        found = _from_exp(unconverted(y.inputs[0]))
    elif y.op is ops.log:
        found = _from_log(unconverted(y.inputs[0]))
    elif y.op is ops.subtract:
        found = _from_difference(*y.inputs)
    elif parts := quotient(y):
        found = _from_quotient(*parts)
    if not found and y.op in (ops.add, ops.subtract, ops.multiply, ops.divide):
        found = _from_affine(y)
    return ops.cast(found, dtype=y.dtype) if found and found.shape == y.shape else None
