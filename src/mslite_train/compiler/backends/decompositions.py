"""Decompositions of operators into other operators, for a format that lacks one or limits its types or rank.

Each function returns a value that equals the graph's value `y`. Most also take `y`'s inputs. All share that signature,
whether they read `y` or not, so that the backends can list them in their tables.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from mslite_train.compiler import ops
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Op, Value, literal, rebuild

# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7. The highest power comes first.
_ERF_P = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def cos_by_sine(x: Value) -> Value:
    return 1 - ops.square(ops.sin(x * 0.5)) * 2


def arctan(y: Value, x: Value) -> Value:
    """Refine a rational approximation, which is within 0.005, by adding the tangent of its error."""
    is_steep = ops.absolute(x) > 1
    slope = ops.where(is_steep, -1 / ops.where(is_steep, x, 1), x)  # arctan(x) = arctan(-1 / x) ± pi / 2.
    guess = slope / (ops.square(slope) * 0.28 + 1)
    sine = ops.sin(guess)
    cosine = cos_by_sine(guess)
    angle = guess + (slope * cosine - sine) / (cosine + slope * sine)
    quarter_turn = ops.where(x < 0, -math.pi / 2, literal(math.pi / 2, FLOAT))
    return angle + ops.where(is_steep, quarter_turn, 0)


def erf(y: Value, x: Value) -> Value:
    t = 1 / (ops.absolute(x) * _ERF_P + 1)
    series = t * _ERF_COEFFICIENTS[0]
    for coefficient in _ERF_COEFFICIENTS[1:]:
        series = (series + coefficient) * t
    magnitude = 1 - series * ops.exp(-ops.square(x))
    return ops.where(x < 0, -magnitude, magnitude)


def gelu(y: Value, x: Value) -> Value:
    return x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5


def log1p(y: Value, x: Value) -> Value:
    """For a small `x`, the factor x / ((x + 1) - 1) corrects for the rounding of x + 1."""
    total = x + 1
    return ops.where(ops.equal(total, 1), x, ops.log(total) * ops.where(ops.absolute(x) < 0.5, x / (total - 1), 1))


def softplus(y: Value, x: Value) -> Value:
    return ops.relu(x) + ops.log1p(ops.exp(-ops.absolute(x)))


def hard_sigmoid(y: Value, x: Value) -> Value:
    return ops.relu6(x + 3) * (1 / 6)


def take_along(y: Value, x: Value, indices: Value) -> Value:
    (axis,) = y.attrs["axes"]
    if indices.op is ops.broadcast and axis < x.rank - 1 and indices.inputs[0].shape == (*indices.shape[:-1], 1):
        # The entries along the last axis, such as a pixel's channels, share their index, and move as one row.
        row_indices = ops.flat_indices(ops.squeeze(indices.inputs[0], -1), axis, x.shape[:-1])
        return ops.view(ops.take(ops.view(x, -1, x.shape[-1]), row_indices, axes=(0,)), *y.shape)
    flat_indices = ops.flat_indices(indices, axis, x.shape)
    return ops.view(ops.take(ops.view(x, -1), flat_indices, axes=(0,)), *y.shape)


def conv_of_padded(y: Value, x: Value, filters: Value) -> Value:
    """Pad with a node of its own. The result keeps the shape of `y`, which `infer` would give in a longer form."""
    window: ops.Window = y.attrs["window"]
    attrs = {**y.attrs, "window": window.unpadded()}
    return ops.conv.apply_unchecked((window.pad(x), filters), attrs, y.shape, y.dtype)


def pool_of_padded(y: Value, x: Value) -> Value:
    assert y.op
    return ops.pool_of_padded(y.op, x, y.attrs["window"])


def along_axis(y: Value, axis: int) -> Value:
    """Make an operator that works along one axis work along `axis` instead, between two transposes."""
    (old_axis,) = y.attrs["axes"]
    x, *others = y.inputs
    result = rebuild(y, [ops.move_axis(x, old_axis, axis), *others], axes=(axis % x.rank,))
    return ops.move_axis(result, axis, old_axis)


def _operands(y: Value) -> tuple[Value, ...]:
    """Return the inputs of `y`, without the condition of a `where`."""
    return y.inputs[1:] if y.op is ops.where else y.inputs


def has_boolean_operand(y: Value) -> bool:
    return any(x.dtype == BOOL for x in _operands(y))


def through_integers(y: Value) -> Value:
    """Compute on integers, for a kernel that takes no booleans."""
    condition = y.inputs[:1] if y.op is ops.where else ()
    operands = [ops.cast(x, dtype=INT) if x.dtype == BOOL else x for x in _operands(y)]
    return ops.cast(rebuild(y, [*condition, *operands]), dtype=y.dtype)


def through_floats(y: Value) -> Value:
    """Compute on floats, for a kernel that takes no integers. `integers.py` has made sure that this is exact."""
    return ops.cast(rebuild(y, [ops.as_float(x) for x in y.inputs]), dtype=y.dtype)


def with_few_axes(y: Value) -> Value:
    """Compute `y` with reshapes, and otherwise only with operators on four axes at most."""
    assert y.op
    if y.op in _WITH_FEW_AXES:
        return _WITH_FEW_AXES[y.op](y)
    return _elementwise_on_vectors(y) if y.op.elementwise else _axis_by_axis(y)


def _elementwise_on_vectors(y: Value) -> Value:
    inputs = [ops.view(x) if x.size == 1 else ops.view(ops.expand(x, y.shape), -1) for x in y.inputs]
    return ops.view(rebuild(y, inputs), *y.shape)


def _axis_by_axis(y: Value) -> Value:
    """Apply an operator to each of its `axes` in turn, on a view of the shape (before, axis, after)."""
    x, *others = y.inputs
    per_axis_attrs = {name: entries for name, entries in y.attrs.items() if isinstance(entries, tuple)}
    for position, axis in enumerate(y.attrs["axes"]):
        attrs = {name: entries[position : position + 1] for name, entries in per_axis_attrs.items()} | {"axes": (1,)}
        three_axes = ops.view(x, math.prod(x.shape[:axis]), x.shape[axis], -1)
        result = rebuild(y, [three_axes, *others], **attrs)
        x = ops.view(result, *ops.with_sizes(x.shape, [axis], result.shape[1:]))
    return x


def _transpose_axis_by_axis(y: Value) -> Value:
    """Move one axis at a time to its target position, by swapping the middle two axes of a view with four."""
    x = y.inputs[0]
    input_shape = x.shape
    order_so_far = list(range(y.rank))
    for target, axis in enumerate(y.attrs["order"]):
        current = order_so_far.index(axis)
        if current != target:
            sizes = [input_shape[other] for other in order_so_far]
            four_axes = ops.view(x, math.prod(sizes[:target]), math.prod(sizes[target:current]), sizes[current], -1)
            x = ops.permute(four_axes, (0, 2, 1, 3))
            order_so_far.insert(target, order_so_far.pop(current))
    return ops.view(x, *y.shape)


def _broadcast_axis_by_axis(y: Value) -> Value:
    x = y.inputs[0]
    input_shape = x.shape
    for axis, size in enumerate(y.shape):
        if size != input_shape[axis]:
            three_axes = ops.view(x, math.prod(y.shape[:axis]), 1, -1)
            x = ops.broadcast(three_axes, shape=ops.with_sizes(three_axes.shape, [1], [size]))
    return ops.view(x, *y.shape)


def _concat_matrices(y: Value) -> Value:
    rows = math.prod(y.shape[: y.attrs["axes"][0]])
    return ops.view(ops.join([ops.view(x, rows, -1) for x in y.inputs], 1), *y.shape)


def _matmul_with_one_batch_axis(y: Value) -> Value:
    stacks = [ops.view(ops.expand(x, y.shape[:-2] + x.shape[-2:]), -1, *x.shape[-2:]) for x in y.inputs]
    return ops.view(rebuild(y, stacks), *y.shape)


_WITH_FEW_AXES: Mapping[Op, Callable[[Value], Value]] = {
    ops.transpose: _transpose_axis_by_axis,
    ops.broadcast: _broadcast_axis_by_axis,
    ops.concat: _concat_matrices,
    ops.matmul: _matmul_with_one_batch_axis,
}
