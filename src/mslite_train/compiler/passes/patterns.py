"""Helpers with which passes recognize a formula in a graph, however an exporter has written it.

A `skip_*` function looks through nodes that do not matter to a pattern. A `match_*` function returns the operands of
its pattern, or None. For example, `match_complement` returns `p` for both `1 - p` and `-p + 1`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, Value, ancestors, evaluate
from mslite_train.compiler.ir.sizes import example_of

ARITHMETIC_OPS = (ops.add, ops.subtract, ops.multiply, ops.divide)
MOVEMENT_OPS = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.cast)
POOLING_OPS = (ops.reduce_mean, ops.reduce_max, ops.reduce_min, ops.average_pool, ops.max_pool)
LINEAR_LAYER_OPS = (ops.matmul, ops.conv, ops.conv_transpose)
SOFTMAX_OPS = (ops.softmax, ops.log_softmax)

EPSILON = 1e-3  # A constant up to this size only keeps a divisor or a logarithm's argument away from 0.
_MAX_EVALUATED_SIZE = 2**20
_NO_UPPER_BOUND = 1e30  # A clip with a bound above this only limits from below.


def in_creation_order(values: Iterable[Value]) -> list[Value]:
    """Sort a set of values. The bytes of a file must not depend on a set's order."""
    return sorted(values, key=lambda x: x.serial)


def count_readers(graph: Graph) -> Counter[Value]:
    """Count how often each value is an input of a node or an output of the graph."""
    readers = Counter(graph.outputs.values())
    readers.update(x for y in graph.values() for x in y.inputs)
    return readers


def constant_data(x: Value) -> Array | None:
    """Return the present numbers of `x`, or None if they depend on an input or cannot be computed cheaply.

    Parameters count as constants, because ONNX does not tell a formula's constant from a weight. Outside `analysis`,
    the dynamic dimensions that `x` is computed from become static.
    """
    if x.data is not None or x.depends_on_inputs:
        return x.data
    if any(y.op and (example_of(y.size) > _MAX_EVALUATED_SIZE or not y.op.compute) for y in ancestors([x])):
        return None
    return evaluate([x], {})[0]


def is_computed_from_sizes(x: Value) -> bool:
    """Whether `x` depends on no input, but changes with the dynamic dimensions."""
    return not x.depends_on_inputs and any(y.is_size_constant for y in ancestors([x]))


def constant_scalar(x: Value) -> float | None:
    """Return the number of a constant scalar, or of a literal that is filled with one number. It holds at all sizes."""
    if x.size != 1 or is_computed_from_sizes(x):
        return x.fill_value
    data = constant_data(x)
    return None if data is None else float(data.flat[0])


def is_near(number: float | None, expected: float) -> bool:
    return number is not None and math.isclose(number, expected, abs_tol=1e-6)


def is_range_clamp(x: Value) -> bool:
    """Whether `x` only limits an activation to the range that a quantized model has for it, and may round it."""
    return x.op is ops.fake_quantize or bool(x.attrs.get("of_range"))


def skip_layout_changes(x: Value) -> Value:
    """Look through reshapes and transposes."""
    while x.op in (ops.reshape, ops.transpose):
        x = x.inputs[0]
    return x


def skip_conversions(x: Value) -> Value:
    """Look through casts between float types, and through the range clamps of a quantized source."""
    while is_range_clamp(x) or (x.op is ops.cast and x.dtype.kind == x.inputs[0].dtype.kind == "f"):
        starts_at_zero = x.attrs.get("low") == 0
        x = x.inputs[0]
        if starts_at_zero and x.op is ops.relu:
            x = x.inputs[0]
    return x


def skip_reshapes(x: Value) -> Value:
    """Look through reshapes and broadcasts, and all that `skip_conversions` skips."""
    x = skip_conversions(x)
    while x.op in (ops.reshape, ops.broadcast):
        x = skip_conversions(x.inputs[0])
    return x


def skip_casts(x: Value) -> Value:
    """Look through every cast, such as that of a boolean mask, and all that `skip_reshapes` skips."""
    x = skip_reshapes(x)
    while x.op is ops.cast:
        x = skip_reshapes(x.inputs[0])
    return x


def _skip_broadcast(x: Value) -> Value:
    x = skip_conversions(x)
    return x.inputs[0] if x.op is ops.broadcast else x


def skip_epsilon(divisor: Value) -> Value:
    """Look through what keeps a divisor from 0: an added epsilon, or a lower bound of up to 1, as a count has."""
    x = divisor
    while True:
        x = skip_reshapes(x)
        base, scale, shift = as_affine(x)
        if base is not x and scale == 1 and 0 <= shift <= EPSILON:
            x = base
        elif x.op is ops.clamp and 0 < x.attrs["low"] <= 1 and x.attrs["high"] > _NO_UPPER_BOUND:
            x = x.inputs[0]
        elif x.op is ops.maximum and any(0 < (constant_scalar(bound) or 0) <= 1 for bound in x.inputs):
            x = max(x.inputs, key=lambda operand: operand.depends_on_inputs)
        else:
            return x


def are_equivalent(a: Value, b: Value, depth: int = 6) -> bool:
    """Whether `a` and `b` are the same expression, compared down to `depth` nodes. A source may compute one twice."""
    a, b = skip_conversions(a), skip_conversions(b)
    if a is b or (a.fill_value is not None and a.fill_value == b.fill_value):
        return True
    if not (depth and a.op and a.op is b.op and a.attrs == b.attrs and len(a.inputs) == len(b.inputs)):
        return False
    return all(are_equivalent(x, y, depth - 1) for x, y in zip(a.inputs, b.inputs, strict=True))


class Affine(NamedTuple):
    """The expression `base * scale + shift`."""

    base: Value
    scale: float
    shift: float


def as_affine(y: Value) -> Affine:
    """Peel all arithmetic with constant scalars off `y`. For `(x + 1) / 2` the result is `Affine(x, 0.5, 0.5)`."""
    scale, shift = 1.0, 0.0
    while True:
        y = skip_conversions(y)
        if y.op is ops.negative:
            scale = -scale
            y = y.inputs[0]
            continue
        if y.op not in ARITHMETIC_OPS:
            return Affine(y, scale, shift)
        variable_is_left = y.inputs[0].depends_on_inputs
        variable, other = y.inputs if variable_is_left else y.inputs[::-1]
        number = constant_scalar(other)
        if number is None or variable.shape != y.shape or (y.op is ops.divide and not (variable_is_left and number)):
            return Affine(y, scale, shift)
        if y.op is ops.multiply:
            scale *= number
        elif y.op is ops.divide:
            scale /= number
        elif y.op is ops.add:
            shift += scale * number
        elif variable_is_left:  # variable - number
            shift -= scale * number
        else:  # number - variable
            shift += scale * number
            scale = -scale
        y = variable


def match_complement(y: Value) -> Value | None:
    """Return `p` if `y` is `1 - p`."""
    base, scale, shift = as_affine(y)
    return base if is_near(scale, -1) and is_near(shift, 1) else None


def are_complements(a: Value, b: Value) -> bool:
    """Whether `a` and `b` add up to 1, because they are `p` and `1 - p`, or the sigmoids of `z` and `-z`."""
    a, b = skip_reshapes(a), skip_reshapes(b)
    for complement, other in ((a, b), (b, a)):
        p = match_complement(complement)
        if p and are_equivalent(skip_reshapes(p), other):
            return True
    if not (a.op is b.op is ops.sigmoid):
        return False
    first, second = as_affine(a.inputs[0]), as_affine(b.inputs[0])
    return are_equivalent(first.base, second.base) and (first.scale, first.shift) == (-second.scale, -second.shift)


def match_quotient(y: Value) -> tuple[Value, Value] | None:
    """Return `a` and `b` if `y` is `a / b` or `a * (1 / b)`."""
    if y.op is ops.divide:
        return y.inputs[0], y.inputs[1]
    if y.op is not ops.multiply:
        return None
    for dividend, factor in (y.inputs, y.inputs[::-1]):
        reciprocal = skip_reshapes(factor)
        if reciprocal.op is ops.divide and is_near(constant_scalar(reciprocal.inputs[0]), 1):
            divisor = reciprocal.inputs[1]
            unbroadcast = _skip_broadcast(factor)
            if unbroadcast.size == divisor.size:
                return dividend, ops.reshape(divisor, shape=unbroadcast.shape)
    return None


def shape_before_broadcast(x: Value, rank: int) -> tuple[int, ...]:
    """Return the shape that `x` had before any explicit broadcast, padded with leading ones to `rank`."""
    shape = _skip_broadcast(x).shape
    return (1,) * (rank - len(shape)) + shape


def normalized_axis(total: Value, operand: Value, terms: Value) -> int | None:
    """Return `axis` if `total` is `terms.sum(axis)`, and `operand` has the shape of that sum with `keepdims`.

    `operand` is what `terms` is normalized with, such as the divisor in `terms / reshape(total)`.
    """
    if total.op is not ops.reduce_sum or not are_equivalent(total.inputs[0], terms):
        return None
    long_axes = [axis for axis in total.attrs["axes"] if terms.shape[axis] != 1]
    axes = long_axes or total.attrs["axes"]
    return axes[0] if len(axes) == 1 and shape_before_broadcast(operand, terms.rank) == total.shape else None


def negate(x: Value) -> Value:
    """Return `-x`, without negating twice."""
    return x.inputs[0] if x.op is ops.negative else -x


def match_log_sigmoid(y: Value) -> Value | None:
    """Return `z` if `y` is `-softplus(-z)`, which is how a graph has the logarithm of `sigmoid(z)`."""
    is_log_sigmoid = y.op is ops.negative and y.inputs[0].op is ops.softplus
    return negate(y.inputs[0].inputs[0]) if is_log_sigmoid else None
