"""Encodes the messages of onnx.proto that an export needs. Each bare number is a field's number in that schema."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from mslite_train.compiler.backends.onnx.protobuf import Message, floats, integers, messages, strings
from mslite_train.compiler.ir import Array, DType
from mslite_train.formats.pieces import piece_of
from mslite_train.system.lazy import LazyArray

_DATA_TYPES = {
    "float32": 1, "uint8": 2, "int8": 3, "uint16": 4, "int16": 5, "int32": 6, "int64": 7, "bool": 9, "float16": 10,
    "float64": 11, "uint32": 12, "uint64": 13,
}  # fmt: skip
_FLOAT, _INT, _STRING, _TENSOR, _GRAPH, _FLOATS, _INTS, _STRINGS = range(1, 9)  # The types of an AttributeProto.


@dataclass(frozen=True)
class Subgraph:
    """An encoded GraphProto, as the value of an attribute."""

    message: Message


def data_type(dtype: DType) -> int:
    return _DATA_TYPES[np.dtype(dtype).name]


def tensor(data: Array, name: str = "") -> Message:
    """Encode a TensorProto: dims, data_type, name and raw_data."""
    raw = piece_of(data.astype(data.dtype.newbyteorder("<"), copy=False))
    return (
        integers(1, *data.shape) + integers(2, data_type(data.dtype)) + _optional_string(8, name) + messages(9, [raw])
    )


def _optional_string(field: int, name: str) -> Message:
    return strings(field, name) if name else []


def _attribute(name: str, value: Any) -> Message:
    if isinstance(value, np.ndarray | LazyArray):
        kind, content = _TENSOR, messages(5, tensor(cast(Array, value)))
    elif isinstance(value, Subgraph):
        kind, content = _GRAPH, messages(6, value.message)
    elif isinstance(value, str):
        kind, content = _STRING, strings(4, value)
    elif isinstance(value, int | np.integer):
        kind, content = _INT, integers(3, int(value))
    elif isinstance(value, float | np.floating):
        kind, content = _FLOAT, floats(2, float(value))
    elif all(isinstance(item, int | np.integer) for item in value):
        kind, content = _INTS, integers(8, *value)
    elif all(isinstance(item, str) for item in value):
        kind, content = _STRINGS, strings(9, *value)
    else:
        kind, content = _FLOATS, floats(7, *value)
    return strings(1, name) + content + integers(20, kind)


def node(op: str, inputs: Sequence[str], outputs: Sequence[str], name: str, attrs: Mapping[str, Any]) -> Message:
    """Encode a NodeProto: input, output, name, op_type and attribute."""
    attributes = [_attribute(key, attrs[key]) for key in sorted(attrs) if attrs[key] is not None]
    return (
        strings(1, *inputs)
        + strings(2, *outputs)
        + _optional_string(3, name)
        + strings(4, op)
        + messages(5, *attributes)
    )


def value_info(name: str, dtype: DType, shape: Sequence[int | str]) -> Message:
    """Encode a ValueInfoProto. A string in `shape` names a dynamic dimension."""
    dimensions = [strings(2, size) if isinstance(size, str) else integers(1, size) for size in shape]
    tensor_type = integers(1, data_type(dtype)) + messages(2, messages(1, *dimensions))
    return strings(1, name) + messages(2, messages(1, tensor_type))


def graph(
    name: str,
    nodes: Sequence[Message],
    initializers: Sequence[Message],
    inputs: Sequence[Message],
    outputs: Sequence[Message],
) -> Message:
    """Encode a GraphProto."""
    interface = messages(11, *inputs) + messages(12, *outputs)
    return messages(1, *nodes) + strings(2, name) + messages(5, *initializers) + interface


def model(body: Message, ir_version: int, opset: int, producer: str, metadata: Mapping[str, str]) -> Message:
    """Encode a ModelProto around the graph `body`."""
    opset_import = messages(8, strings(1, "") + integers(2, opset))
    return integers(1, ir_version) + strings(2, producer) + messages(7, body) + opset_import + _metadata(metadata)


def completed_model(
    header: bytes, body: bytes, initializers: Sequence[Message], metadata: Mapping[str, str]
) -> Message:
    """Encode a ModelProto. `header` is one without its graph, and `body` the graph without those initializers."""
    return [header, *messages(7, completed_graph(body, initializers)), *_metadata(metadata)]


def completed_graph(body: bytes, initializers: Sequence[Message]) -> Message:
    """Encode a GraphProto. `body` is one without those initializers."""
    return [body, *messages(5, *initializers)]


def _metadata(metadata: Mapping[str, str]) -> Message:
    return messages(14, *(strings(1, key) + strings(2, value) for key, value in metadata.items()))
