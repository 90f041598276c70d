"""Finds the axis of an output that holds the classes."""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Role, Value, ancestors
from mslite_train.errors import ModelError

SOFTMAXES = (ops.softmax, ops.log_softmax)


def _carried(y: Value, position: int, axis: int) -> set[int]:
    """The axes of `y` that consist of that axis of an input, or of a part of it."""
    assert y.op
    x = y.inputs[position]
    if axis in y.attrs.get("axes", ()) and not (position and y.op is ops.take):
        return {axis}
    if (same := y.op.axis(y, position, axis)) is not None or y.op is not ops.reshape:
        return set() if same is None else {same}
    low, high = math.prod(x.shape[axis + 1 :]), math.prod(x.shape[axis:])
    return {at for at in range(y.rank) if low <= math.prod(y.shape[at + 1 :]) < math.prod(y.shape[at:]) <= high}


def _has_weights(x: Value) -> bool:
    return not x.depends_on_inputs and any(source.role is Role.PARAMETER for source in ancestors([x]))


def own_features(y: Value) -> set[int] | None:
    """For a layer that makes features."""
    if y.op in (ops.conv, ops.conv_transpose):
        return {3}
    if y.op in SOFTMAXES:
        return set(y.attrs["axes"])
    if y.op is ops.take and _has_weights(y.inputs[0]):
        return {y.rank - 1}
    if y.op is ops.matmul and (_has_weights(y.inputs[1]) or _has_weights(y.inputs[0])):
        return {y.rank - 1 if _has_weights(y.inputs[1]) else y.rank - 2}
    return None


def feature_axes(output: Value, *, any_layer: bool = False) -> dict[Value, set[int]]:
    """For each value on the way, the axes that its last layer made, as opposed to those of rows, time or space."""
    found: dict[Value, set[int]] = {}
    for y in ancestors([output]):
        inputs = enumerate(y.inputs)
        own = own_features(y) if y.depends_on_inputs else set()
        carried = {to for at, x in inputs for axis in found[x] for to in _carried(y, at, axis)}
        found[y] = carried.union(own or ()) if any_layer else own or carried
    return found


def class_axis(output: Value, batch_axis: int) -> int:
    others = [axis for axis in range(output.rank) if axis != batch_axis]
    features = feature_axes(output)[output]
    long = [axis for axis in others if output.shape[axis] > 1]
    if len(fitting := [axis for axis in others if axis in features] or long or others[-1:]) > 1:
        fitting = [axis for axis in fitting if axis in long] or fitting[-1:]
    # A layer that mixes positions may follow the one for the classes, and with equal sizes no label would show it.
    last = output.rank - 1
    if fitting and last in others and output.shape[last] == output.shape[fitting[0]]:
        fitting = sorted({*fitting, *feature_axes(output, any_layer=True)[output] & {last}})
    if len(fitting) != 1:
        raise ModelError(
            f"its output has the shape {output.shape}, and the graph does not tell which axis holds the classes. "
            "Pass loss=mt.losses.CrossEntropy(axis=...)"
        )
    return fitting[0]
