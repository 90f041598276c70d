"""Operators in terms of others, for formats that lack them or take only some types and few axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Op, Value, literal, rebuilt

# Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
_ERF_STRETCH, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def cos_by_sine(x: Value) -> Value:
    return 1 - ops.square(ops.sin(x * 0.5)) * 2


def arctan(y: Value, x: Value) -> Value:
    """A first guess within 0.005, and the tangent of what is missing."""
    steep = ops.absolute(x) > 1
    slope = ops.where(steep, -1 / ops.where(steep, x, 1), x)
    guess = slope / (ops.square(slope) * 0.28 + 1)
    sine, cosine = ops.sin(guess), cos_by_sine(guess)
    angle = guess + (slope * cosine - sine) / (cosine + slope * sine)
    return angle + ops.where(steep, ops.where(x < 0, -math.pi / 2, literal(math.pi / 2, FLOAT)), 0)


def erf(y: Value, x: Value) -> Value:
    t = 1 / (ops.absolute(x) * _ERF_STRETCH + 1)
    series = t * _ERF_TERMS[0]
    for term in _ERF_TERMS[1:]:
        series = (series + term) * t
    size = 1 - series * ops.exp(-ops.square(x))
    return ops.where(x < 0, -size, size)


def gelu(y: Value, x: Value) -> Value:
    return x * (ops.erf(x / math.sqrt(2)) + 1) * 0.5


def log1p(y: Value, x: Value) -> Value:
    """The quotient undoes the rounding of the sum."""
    total = x + 1
    return ops.where(ops.equal(total, 1), x, ops.log(total) * ops.where(ops.absolute(x) < 0.5, x / (total - 1), 1))


def softplus(y: Value, x: Value) -> Value:
    return ops.relu(x) + ops.log1p(ops.exp(-ops.absolute(x)))


def hard_sigmoid(y: Value, x: Value) -> Value:
    return ops.relu6(x + 3) * (1 / 6)


def take_along(y: Value, x: Value, indices: Value) -> Value:
    places = ops.flat_indices(indices, y.attrs["axes"][0], x.shape)
    return ops.view(ops.take(ops.view(x, -1), places, axes=(0,)), *y.shape)


def along_axis(y: Value, axis: int) -> Value:
    """For an operator that works along one axis: the same along that one, between two transposes."""
    (own,) = y.attrs["axes"]
    x, *others = y.inputs
    return ops.move_axis(rebuilt(y, [ops.move_axis(x, own, axis), *others], axes=(axis % x.rank,)), axis, own)


def through_integers(y: Value) -> Value:
    """For an operator whose kernel takes no truth values."""
    inputs = [
        ops.cast(x, dtype=INT) if x.dtype == BOOL and (at or y.op is not ops.where) else x
        for at, x in enumerate(y.inputs)
    ]
    return ops.cast(rebuilt(y, inputs), dtype=y.dtype)


def through_reals(y: Value) -> Value:
    """For one whose kernel takes no integers. The pass for integers has made sure that they are small."""
    return ops.cast(rebuilt(y, list(map(ops.as_float, y.inputs))), dtype=y.dtype)


def pool_of_padded(y: Value, x: Value) -> Value:
    window: ops.Window = y.attrs["window"]
    if y.op is ops.max_pool:
        return ops.max_pool(window.pad(x, -math.inf), window=window.unpadded())
    ones = literal(np.ones((1, *x.shape[1:3], 1), FLOAT))
    total, share = (ops.average_pool(window.pad(image), window=window.unpadded()) for image in (x, ones))
    return total / share


def _flat(y: Value) -> Value:
    inputs = (ops.view(x) if x.size == 1 else ops.view(ops.expand(x, y.shape), -1) for x in y.inputs)
    return ops.view(rebuilt(y, list(inputs)), *y.shape)


def _axis_by_axis(y: Value) -> Value:
    """Each turn has three axes."""
    x, *others = y.inputs
    lists = {name: entry for name, entry in y.attrs.items() if isinstance(entry, tuple)}
    for at, axis in enumerate(y.attrs["axes"]):
        rows = ops.view(x, math.prod(x.shape[:axis]), x.shape[axis], -1)
        done = rebuilt(
            y, [rows, *others], **{name: entry[at : at + 1] for name, entry in lists.items()} | {"axes": (1,)}
        )
        x = ops.view(done, *ops.with_sizes(x.shape, [axis], done.shape[1:]))
    return x


def _transposed_in_turns(y: Value) -> Value:
    """Each turn brings one axis to its place."""
    x, axes = y.inputs[0], list(range(y.rank))
    for place, axis in enumerate(y.attrs["order"]):
        if (at := axes.index(axis)) != place:
            sizes = [y.inputs[0].shape[axis] for axis in axes]
            x = ops.permute(
                ops.view(x, math.prod(sizes[:place]), math.prod(sizes[place:at]), sizes[at], -1), (0, 2, 1, 3)
            )
            axes.insert(place, axes.pop(at))
    return ops.view(x, *y.shape)


def _broadcast_in_turns(y: Value) -> Value:
    x = y.inputs[0]
    for axis in (axis for axis, size in enumerate(y.shape) if size != y.inputs[0].shape[axis]):
        rows = ops.view(x, math.prod(y.shape[:axis]), 1, -1)
        x = ops.broadcast(rows, shape=ops.with_sizes(rows.shape, [1], [y.shape[axis]]))
    return ops.view(x, *y.shape)


def _concat_of_rows(y: Value) -> Value:
    count = math.prod(y.shape[: y.attrs["axes"][0]])
    return ops.view(ops.join([ops.view(x, count, -1) for x in y.inputs], 1), *y.shape)


def stacked_product(y: Value) -> Value:
    """With one axis before the matrices."""
    stacks = (ops.view(ops.expand(x, y.shape[:-2] + x.shape[-2:]), -1, *x.shape[-2:]) for x in y.inputs)
    return ops.view(rebuilt(y, list(stacks)), *y.shape)


_NARROWER: Mapping[Op | None, Callable[[Value], Value]] = {
    ops.transpose: _transposed_in_turns,
    ops.broadcast: _broadcast_in_turns,
    ops.concat: _concat_of_rows,
    ops.matmul: stacked_product,
}


def with_few_axes(y: Value) -> Value:
    """The same, of operators on four axes at most, and reshapes."""
    assert y.op
    return _NARROWER.get(y.op, _flat if y.op.elementwise else _axis_by_axis)(y)
