"""Follows axes through a graph, to find the one along which an output has its classes or features.

A layer creates a *feature axis*: a convolution's channels, or a dense layer's units. Later transposes and reshapes move
it. So a convolution and then a transpose to (batch, channels, height, width) has its classes along axis 1.
"""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Role, Value, ancestors
from mslite_train.compiler.ir.sizes import analysis
from mslite_train.compiler.passes.patterns import SOFTMAX_OPS
from mslite_train.errors import ModelError, Option


def corresponding_axis(y: Value, position: int, axis: int) -> int | None:
    """Return the axis of `y` that is exactly `axis` of its input at `position`: not split, and not merged."""
    assert y.op
    x = y.inputs[position]
    output_axis = y.op.axis(y, position, axis)
    if output_axis is not None or y.op is not ops.reshape or x.shape[axis] == 1:
        return output_axis
    stride = math.prod(x.shape[axis + 1 :])
    for output_axis, size in enumerate(y.shape):
        if size == x.shape[axis] and math.prod(y.shape[output_axis + 1 :]) == stride:
            return output_axis
    return None


def _derived_axes(y: Value, position: int, axis: int) -> set[int]:
    """Return the axes of `y` that consist of `axis` of its input at `position`, or of a part of it."""
    assert y.op
    is_index = position > 0 and y.op is ops.take
    if axis in y.attrs.get("axes", ()) and not is_index:
        return {axis}
    output_axis = y.op.axis(y, position, axis)
    if output_axis is not None:
        return {output_axis}
    if y.op is not ops.reshape:
        return set()
    x = y.inputs[position]
    stride, span = math.prod(x.shape[axis + 1 :]), math.prod(x.shape[axis:])
    return {i for i in range(y.rank) if stride <= math.prod(y.shape[i + 1 :]) < math.prod(y.shape[i:]) <= span}


def _is_weight(x: Value) -> bool:
    """Whether `x` is a parameter, or is computed from parameters without any input."""
    return not x.depends_on_inputs and any(source.role is Role.PARAMETER for source in ancestors([x]))


def created_feature_axes(y: Value) -> set[int] | None:
    """Return the feature axes of a convolution, softmax, embedding, dense or recurrent layer, or else None."""
    if y.op in (ops.conv, ops.conv_transpose):
        return {3}
    if y.op in SOFTMAX_OPS:
        return set(y.attrs["axes"])
    if y.op is ops.recurrent or (y.op is ops.take and _is_weight(y.inputs[0])):
        return {y.rank - 1}
    if y.op is ops.matmul and _is_weight(y.inputs[1]):
        return {y.rank - 1}
    if y.op is ops.matmul and _is_weight(y.inputs[0]):
        return {y.rank - 2}
    return None


@analysis()
def feature_axes(output: Value, *, any_layer: bool = False) -> set[int]:
    """Return the axes of `output` that its last layer created, as opposed to those of the batch, time or space.

    With `any_layer`, axes that earlier layers created count too.
    """
    axes_of: dict[Value, set[int]] = {}
    for y in ancestors([output]):
        created = created_feature_axes(y) if y.depends_on_inputs else None
        axes_of[y] = set(created or ())
        if any_layer or not created:
            for position, x in enumerate(y.inputs):
                for axis in axes_of[x]:
                    axes_of[y] |= _derived_axes(y, position, axis)
    return axes_of[output]


@analysis()
def find_class_axis(output: Value, batch_axis: int) -> int:
    """Return the axis of `output` that holds the classes. Raise ModelError if the graph leaves that in doubt."""
    other_axes = [axis for axis in range(output.rank) if axis != batch_axis]
    long_axes = [axis for axis in other_axes if output.shape[axis] > 1]
    features = feature_axes(output)
    candidates = [axis for axis in other_axes if axis in features]
    if not candidates:
        candidates = long_axes or other_axes[-1:]
    if len(candidates) > 1:
        candidates = [axis for axis in candidates if axis in long_axes] or candidates[-1:]
    # A layer that mixes positions may follow the one for the classes, and with equal sizes no label would show it.
    last = output.rank - 1
    if candidates and last in other_axes and output.shape[last] == output.shape[candidates[0]]:
        rivals = feature_axes(output, any_layer=True) & {last}
        candidates = sorted({*candidates, *rivals})
    if len(candidates) != 1:
        raise ModelError(
            f"its output has the shape {output.shape}, and the graph does not tell which axis holds the classes. "
            f"Pass {Option.CLASS_AXIS}"
        )
    return candidates[0]
