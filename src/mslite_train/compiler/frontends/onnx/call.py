"""`Call`, which gives a rule access to the ONNX node that it imports, and the helpers that the rules share.

A rule is a function for one ONNX operator. It takes the call and the node's inputs, with None for one that is left out,
and returns the node's output or a tuple of its outputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, DType, Shape, Value
from mslite_train.errors import ModelError

OnnxValue: TypeAlias = Value | list[Value]  # A tensor, or a sequence of tensors.
Rule: TypeAlias = Callable[..., OnnxValue | tuple[OnnxValue, ...]]

_HALF_FLOATS = ("float16", "bfloat16")


@dataclass(frozen=True)
class QuantizedRange:
    """The floats that a quantized tensor can hold. Several ranges lie along `axis`, for blocks if those have a size."""

    low: Array
    high: Array
    axis: int = 0
    block_size: int = 0
    scale: Array | None = None  # It is None if the tensor has been rounded already, and is only clipped further.


@dataclass(frozen=True)
class Hints:
    """What earlier steps have found out about a node, and its attributes do not say."""

    detached: bool = False  # It is an Identity that stops the gradient.
    # The padding row of each embedding table that it reads, by the table's position among its inputs.
    # None means that nothing is known yet.
    padding_rows: Mapping[int, int] | None = None
    dropout_rate: float = 0.0  # That of the attention which the node is, or is a part of.
    in_attention: bool = False
    training: bool = False  # It is a batch norm that was exported in training mode.
    fixed_statistics: bool = False  # It is a batch norm that uses its running statistics in training too.
    quantized_range: QuantizedRange | None = None  # It is an Identity that stands for quantizing to this range.

    def padding_row(self, position: int) -> int | None:
        return self.padding_rows.get(position) if self.padding_rows else None


@dataclass
class Call:
    """One node while it is imported. It records which attributes the rule reads, and the importer refuses the rest."""

    node: onnx.NodeProto
    attributes: Mapping[str, onnx.AttributeProto]
    opset: int
    hints: Hints
    from_pytorch: bool
    import_subgraph: Callable[[onnx.GraphProto, Sequence[OnnxValue]], list[OnnxValue]]
    read_attributes: set[str] = field(default_factory=set)
    depends_on_sizes: bool = False  # A rule sets it if other input sizes would need other operators or attributes.

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute's value, with text as str."""
        self.read_attributes.add(name)
        if name not in self.attributes:
            return default
        value = helper.get_attribute_value(self.attributes[name])
        if isinstance(value, list):
            return [item.decode() if isinstance(item, bytes) else item for item in value]
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        """Accept any value of attributes that cannot change the result."""
        self.read_attributes.update(names)

    def numbers(self, x: Value | None, attribute: str = "", default: Iterable[Any] = ()) -> list[Any]:
        """Return the constant input `x` as a flat list, or else the attribute that older opsets have in its place."""
        numbers = self.get(attribute, list(default)) if x is None else constant_data(x)
        return list(np.ravel(numbers).tolist())

    def axis(self, x: Value, default: int) -> int:
        """Return the attribute `axis` as a non-negative axis of `x`."""
        return ops.normalize_axis(self.get("axis", default), x.rank)


def constant_data(x: Value) -> Array:
    """Return the numbers of an input that has to be known before a run. A parameter counts with its present value.

    What is computed from dynamic sizes is an array of Python objects, which may be sizes.
    """
    if x.depends_on_inputs:
        raise ModelError("a size or a setting depends on the data, and it has to be a constant")
    return ops.sizes_in(x)


def int_attribute(node: onnx.NodeProto, name: str, default: int = 0) -> int:
    """Return an integer attribute, for the steps that edit the ONNX graph before it is imported."""
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def dtype_of(type_code: int) -> DType:
    """Return the dtype in which an ONNX element type is computed. That of a 16-bit float is float32."""
    if type_code not in helper.get_all_tensor_dtypes():
        raise ModelError(f"the data type {type_code} is not supported")
    dtype = helper.tensor_dtype_to_np_dtype(type_code)
    if dtype.name in _HALF_FLOATS:
        return FLOAT
    if dtype.kind not in "biuf" or dtype.name.startswith("float8"):
        raise ModelError(f"the data type {onnx.TensorProto.DataType.Name(type_code)} is not supported")
    return dtype


def array_of(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ModelError(f"its tensor {tensor.name!r} is in another file, where only a graph's own weights may be")
    return widen_half_floats(numpy_helper.to_array(tensor))


def widen_half_floats(array: Array) -> Array:
    return array.astype(FLOAT) if array.dtype.name in _HALF_FLOATS else array


def align_quant_param(param: Array, shape: Shape, axis: int, block_size: int) -> Array:
    """Return per-tensor, per-axis or blockwise scales or zero points so that they broadcast to `shape`."""
    rank = len(shape)
    if block_size and param.ndim == rank:
        return param.take(np.arange(shape[axis]) // block_size, axis)
    if param.size == 1:
        return param.reshape(())
    if param.ndim == rank:
        return param
    return param.reshape([-1 if other == axis % rank else 1 for other in range(rank)])


def channels_last(x: Value) -> Value:
    """Go from ONNX's layout of images and filters to that of the compiler's operators."""
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def as_int64(x: Value) -> Value:
    return ops.cast(x, dtype=np.dtype(np.int64))
