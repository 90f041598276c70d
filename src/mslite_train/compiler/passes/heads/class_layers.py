"""Locates the classes in a dense layer or convolution that ends a head: in its weight, and in its result.

A weight may be an expression of parameters, such as a transposed or normalized matrix.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Role, Shape, Value
from mslite_train.compiler.passes.axes import corresponding_axis
from mslite_train.compiler.passes.patterns import LINEAR_LAYER_OPS


class ClassAxes(NamedTuple):
    weight_position: int  # Which input of the layer is the weight.
    in_weight: int
    in_result: int


def class_axes_of(layer: Value) -> ClassAxes:
    if layer.op is not ops.matmul:
        return ClassAxes(weight_position=1, in_weight=0 if layer.op is ops.conv else 3, in_result=3)
    left, right = layer.inputs
    left_is_transposed, right_is_transposed = layer.attrs["flips"]
    if left.depends_on_inputs:  # x @ weight
        in_weight = right.rank - 2 if right_is_transposed else right.rank - 1
        return ClassAxes(weight_position=1, in_weight=in_weight, in_result=layer.rank - 1)
    in_weight = left.rank - 1 if left_is_transposed else left.rank - 2
    return ClassAxes(weight_position=0, in_weight=in_weight, in_result=layer.rank - 2)


def class_count(layer: Value) -> int:
    return layer.shape[class_axes_of(layer).in_result]


def is_replaceable(layer: Value) -> bool:
    """Whether `layer` is a dense layer or an ungrouped convolution that can get another number of classes."""
    if layer.op not in LINEAR_LAYER_OPS or layer.attrs.get("groups", 1) != 1:
        return False
    axes = class_axes_of(layer)
    weight = layer.inputs[axes.weight_position]
    return not weight.depends_on_inputs and has_parameter_per_class(weight, axes.in_weight)


def has_parameter_per_class(weight: Value, class_axis: int) -> bool:
    """Whether `weight` is, or is computed from, a parameter with an entry for each index along `class_axis`."""
    if not weight.op:
        return weight.role is Role.PARAMETER
    if class_axis in weight.attrs.get("axes", ()):
        return False
    for position, operand in enumerate(weight.inputs):
        axis = operand_axis(weight, position, class_axis)
        if axis is not None and has_parameter_per_class(operand, axis):
            return True
    return False


def operand_axis(weight: Value, position: int, axis: int) -> int | None:
    """Return the axis of the input at `position` that becomes `axis` of `weight`, without being broadcast."""
    operand = weight.inputs[position]
    same_size = [i for i in range(operand.rank) if operand.shape[i] == weight.shape[axis]]
    matches = [i for i in same_size if corresponding_axis(weight, position, i) == axis]
    if not matches and weight.op is ops.reshape and weight.shape[axis] == 1:
        matches = [i for i in same_size if math.prod(operand.shape[i:]) == math.prod(weight.shape[axis:])]
    return matches[0] if matches else None


def initial_weights(random: np.random.Generator, shape: Shape, fan_in: int, fill: float | None = None) -> Array:
    """Return the weights or the bias of a new layer: all `fill`, or else random as PyTorch draws them."""
    Value(shape, FLOAT, Role.PARAMETER)  # This refuses a tensor that is too large, before NumPy allocates it.
    if fill is not None:
        return np.full(shape, fill)
    limit = 1 / math.sqrt(fan_in)
    return random.uniform(-limit, limit, shape)
