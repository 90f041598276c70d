"""Tells along which axes an operator of a .ms file treats each index alone. `frozen_prefix` follows the batch by it.

A rule returns the axis of the output whose i-th slice reads only the i-th slice along one axis of one input, or None.
The answer holds only if both axes are equally long, which the caller checks.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mslite_train.formats.msfile.shape_rules import Value
from mslite_train.formats.msfile.structure import Node

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "ExpandDims")  # They keep the order of the elements.


@dataclass(frozen=True)
class InputAxis:
    """The axis `axis` of the node's input at `position`. All inputs have known shapes."""

    node: Node
    inputs: Sequence[Value]
    output_rank: int
    position: int
    axis: int

    def rank(self, position: int) -> int:
        return len(self.inputs[position].dims)

    def integers(self, position: int) -> list[int]:
        """Return the elements of an input, or none unless it is there and constant."""
        data = self.inputs[position].data if position < len(self.inputs) else None
        return [] if data is None else data.ravel().tolist()

    def normalized(self, axis: int) -> int:
        return axis + self.rank(0) if axis < 0 else axis

    def stays_if(self, condition: bool) -> int | None:
        """Return the same axis, if it belongs to the first input and the condition holds."""
        return self.axis if self.position == 0 and condition else None


def _broadcast(x: InputAxis) -> int | None:
    return x.axis + x.output_rank - x.rank(x.position)


def _aligned(x: InputAxis) -> int | None:
    """Every axis stays where it is. An axis that the operator changes gets another length."""
    return x.stays_if(x.rank(0) == x.output_rank)


def _first_axis(x: InputAxis) -> int | None:
    return x.stays_if(x.axis == 0 and x.rank(0) > 1)


def _layer_norm(x: InputAxis) -> int | None:
    first_axes = [x.normalized(x.node.attrs[name]) for name in ("begin_norm_axis", "begin_params_axis")]
    return x.stays_if(x.axis < min(first_axes))


def _pad(x: InputAxis) -> int | None:
    """Negative padding could shift an axis and keep its length."""
    return _aligned(x) if min(x.integers(1), default=-1) >= 0 else None


def _strided_slice(x: InputAxis) -> int | None:
    """A negative stride could reverse an axis and keep its length."""
    reshapes = x.node.attrs["new_axis_mask"] or x.node.attrs["shrink_axis_mask"]
    return _aligned(x) if len(x.inputs) == 4 and not reshapes and min(x.integers(3), default=0) > 0 else None


def _softmax(x: InputAxis) -> int | None:
    axes = x.node.attrs["axis"] or []
    return x.stays_if(len(axes) == 1 and x.axis != x.normalized(axes[0]))


def _transpose(x: InputAxis) -> int | None:
    order = x.integers(1)
    return order.index(x.axis) if x.position == 0 and x.axis in order else None


def _reduce(x: InputAxis) -> int | None:
    axes = {x.normalized(axis) for axis in x.integers(1)}
    if x.position != 0 or not axes or x.axis in axes or x.node.attrs["reduce_to_end"]:
        return None
    return x.axis if x.output_rank == x.rank(0) else x.axis - sum(axis < x.axis for axis in axes)


def _gather(x: InputAxis) -> int | None:
    axes = x.integers(2)
    if len(axes) != 1 or x.position > 1:
        return None
    gathered = x.normalized(axes[0])
    if x.position == 1:
        return gathered + x.axis
    return _broadcast(x) if x.axis > gathered else x.stays_if(x.axis < gathered)


def _matmul(x: InputAxis) -> int | None:
    if min(x.rank(0), x.rank(1)) < 2:
        return None
    if x.position > 1 or x.axis < x.rank(x.position) - 2:  # It is the bias, or an axis that counts matrices.
        return _broadcast(x)
    is_last = x.axis == x.rank(x.position) - 1
    is_column_axis = is_last != bool(x.node.attrs["transpose_b" if x.position else "transpose_a"])
    # The columns of a and the rows of b are summed over.
    if x.position == 0:
        return None if is_column_axis else x.output_rank - 2
    return x.output_rank - 1 if is_column_axis else None


Rule = Callable[[InputAxis], int | None]
_RULES_BY_GROUP: dict[str, Rule] = {
    "AddFusion SubFusion MulFusion DivFusion RealDiv Maximum Minimum SquaredDifference PowFusion BiasAdd": _broadcast,
    "Equal NotEqual Less LessEqual Greater GreaterEqual Where QuantDTypeCast": _broadcast,
    "Abs Activation Cast Clip Cos Erf ExpFusion Floor Log Neg Reciprocal Rsqrt Sin Sqrt Square": _broadcast,
    "AvgPoolFusion MaxPoolFusion Conv2DFusion Conv2dTransposeFusion FullConnection Resize": _first_axis,
    "InstanceNorm PReLUFusion": _first_axis,
    "SliceFusion Split TileFusion": _aligned,
    "Concat": _broadcast,
    "FusedBatchNorm": lambda x: x.stays_if(x.axis < x.rank(0) - 1),
    "Gather": _gather,
    "LayerNormFusion": _layer_norm,
    "MatMulFusion": _matmul,
    "PadFusion": _pad,
    "ReduceFusion": _reduce,
    "ScaleFusion": lambda x: x.stays_if(x.axis < x.normalized(x.node.attrs["axis"])),
    "Softmax": _softmax,
    "StridedSlice": _strided_slice,
    "Transpose": _transpose,
}
RULES = {op: rule for group, rule in _RULES_BY_GROUP.items() for op in group.split()}

# A recurrent layer's operands that have a batch, by position, and its axis in each: x, the two states and two masks.
_RECURRENT_BATCH_AXES = {0: 1, 5: 0, 6: 0, 7: 1, 8: 0}


def recurrent_rule(x: InputAxis) -> int | None:
    """The rule for a whole recurrent layer. The batch is the last axis but one of each result."""
    return x.output_rank - 2 if _RECURRENT_BATCH_AXES.get(x.position) == x.axis else None
