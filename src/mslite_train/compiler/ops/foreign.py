"""The opaque operator: a node of a .ms source that has no equivalent in the operator table.

It is carried through the compiler unchanged, and only the .ms backend can write it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mslite_train.compiler.ir import DType, Op, Shape, Value
from mslite_train.compiler.ir.sizes import Size, StaticSizeError

# Their attributes and settings say nothing of the batch size. The frontend gives a Reshape -1 for it.
_FOR_ANY_BATCH_SIZE = (
    "Activation", "AvgPoolFusion", "Cast", "Conv2DFusion", "Conv2dTransposeFusion", "DepthToSpace", "DynamicQuant",
    "Flatten", "FullConnection", "InstanceNorm", "L2NormalizeFusion", "LRN", "LayerNormFusion", "MaxPoolFusion",
    "PadFusion", "QuantDTypeCast", "Reshape", "Resize", "Softmax", "SpaceToDepth",
)  # fmt: skip
# The same holds for these, unless a constant operand has a part for each sample.
_WITH_OPERANDS = ("AddFusion", "BiasAdd", "MatMulFusion", "MulFusion", "ScaleFusion", "SubFusion")


def _holds_for_any_batch_size(node: Any, tensors: Sequence[Any], inputs: Sequence[Value], rank: int) -> bool:
    constants = [tensor for tensor in tensors[: len(node.inputs)] if tensor.is_constant]
    if node.op in ("Transpose", "ReduceFusion"):
        axes = [axis % len(inputs[0].shape) for tensor in constants for axis in tensor.array().ravel().tolist()]
        return bool(axes) and (axes[0] == 0 if node.op == "Transpose" else 0 not in axes)
    if node.op == "Concat":
        return not constants
    if node.op in _WITH_OPERANDS:
        is_dense_layer = node.op == "MatMulFusion" and rank == 2 and not tensors[0].is_constant
        return is_dense_layer or all(len(tensor.shape) < rank or tensor.shape[0] == 1 for tensor in constants)
    return node.op in _FOR_ANY_BATCH_SIZE


def _infer_native(*inputs: Value, shape: Shape, dtype: DType, **attrs: Any) -> tuple[Shape, DType]:
    """Only the batch size can be dynamic here, since the frontend makes all other sizes of such a node static."""
    node = attrs["node"]
    if (
        shape
        and isinstance(shape[0], Size)
        and not _holds_for_any_batch_size(node, attrs["tensors"], inputs, len(shape))
    ):
        raise StaticSizeError(shape[0].names, f"its {node} is not known to hold for another batch size")
    return shape, dtype


def _batch_axis(y: Value, position: int, axis: int) -> int | None:
    """MindSpore Lite's operators keep the batch in axis 0, unless their `axis` attribute makes them work along it."""
    if axis != 0 or not y.inputs[position].depends_on_inputs:
        return None
    works_along_batch = y.attrs["node"].attrs.get("axis") in (0, (0,))
    return None if works_along_batch else 0


# Attributes:
#   node       the node, as read from the file
#   tensors    the file's tensors for the node's inputs and outputs
#   positions  which of the node's inputs are this value's inputs; the others are constants
#   output     which of the node's outputs this value is
native = Op("native", _infer_native, compute=None, axis=_batch_axis)
