"""One ONNX node while it is imported."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, DType, Shape, Value, evaluate, literal
from mslite_train.errors import ModelError

Term: TypeAlias = Value | list[Value]  # A tensor, or a sequence.
Rule: TypeAlias = Callable[..., Term | tuple[Term, ...]]  # Takes the call and its inputs, with None for one left out.


@dataclass(frozen=True)
class Ends:
    """The range of a quantized tensor. Several ranges lie along `axis`, each for `block` entries if that is set."""

    low: Array
    high: Array
    axis: int = 0
    block: int = 0


@dataclass(frozen=True)
class Notes:
    """What is known of a node, outside its attributes."""

    detached: bool = False
    padding_rows: Mapping[int, int] | None = None  # By the position of the table among its inputs.
    dropout: float = 0.0
    attention: bool = False
    training: bool = False  # It is a batch norm that was exported in training mode.
    fixed_statistics: bool = False  # It is a batch norm that uses its running statistics in training too.
    ends: Ends | None = None  # Of the integers that its result was quantized to.

    def padding_row(self, position: int) -> int | None:
        return (self.padding_rows or {}).get(position)


def spread(part: Array, shape: Shape, axis: int, block: int) -> Array:
    """Scales or zero points, so that they broadcast to a tensor of that shape."""
    if block and part.ndim == len(shape):
        return part.take(np.arange(shape[axis]) // block, axis)
    if part.size == 1:
        return part.reshape(())
    if part.ndim == len(shape):
        return part
    return part.reshape([-1 if at == axis % len(shape) else 1 for at in range(len(shape))])


def dtype_of(code: int) -> DType:
    """Narrower floats are computed as float32."""
    known = code in helper.get_all_tensor_dtypes()
    dtype = helper.tensor_dtype_to_np_dtype(code) if known else None
    if dtype is not None and dtype.name in ("float16", "bfloat16"):
        return FLOAT
    if dtype is None or dtype.kind not in "biuf" or dtype.name.startswith("float8"):
        raise ModelError(f"the data type {onnx.TensorProto.DataType.Name(code) if known else code} is not supported")
    return dtype


def array_of(tensor: onnx.TensorProto) -> Array:
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ModelError(f"its tensor {tensor.name!r} is in another file, where only a graph's own weights may be")
    return widened(numpy_helper.to_array(tensor))


def widened(array: Array) -> Array:
    return array.astype(FLOAT) if array.dtype.name in ("float16", "bfloat16") else array


def fixed(x: Value) -> Array:
    """The numbers of an input that is a setting. A parameter counts with the value that it has now."""
    if x.depends_on_inputs:
        raise ModelError("a size or a setting depends on the data, and it has to be a constant")
    return evaluate([x], {})[0]


@dataclass
class Call:
    """It notes which attributes a rule has read, so that none is ignored."""

    node: onnx.NodeProto
    attributes: Mapping[str, onnx.AttributeProto]
    opset: int
    notes: Notes
    from_pytorch: bool
    run: Callable[[onnx.GraphProto, Sequence[Term]], list[Term]]  # Imports a graph that is an attribute.
    read: set[str] = field(default_factory=set)
    sized: bool = False  # A rule sets it if another size would need other operators or attributes.

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        if name not in self.attributes:
            return default
        value = helper.get_attribute_value(self.attributes[name])
        if isinstance(value, list):
            return [item.decode() if isinstance(item, bytes) else item for item in value]
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        """For attributes that cannot change the result."""
        self.read.update(names)

    def numbers(self, given: Value | None, name: str = "", default: Iterable[Any] = ()) -> list[Any]:
        """A list that newer opsets give as an input, and older ones as the attribute `name`."""
        return list(np.ravel(self.get(name, list(default)) if given is None else fixed(given)).tolist())

    def setting(self, given: Value) -> Value:
        return literal(fixed(given))

    def axis(self, x: Value, default: int) -> int:
        return ops.axis_of(self.get("axis", default), x.rank)

    def wants(self, output: int) -> bool:
        return bool(self.node.output[output:] and self.node.output[output])


def channels_last(x: Value) -> Value:
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def as_int64(x: Value) -> Value:
    return ops.cast(x, dtype=np.dtype(np.int64))
