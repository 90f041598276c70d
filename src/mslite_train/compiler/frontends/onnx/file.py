"""Reads an ONNX file and its external data, and leaves the large weights memory-mapped.

Protobuf's parser would copy each weight twice. So this module walks the wire format down to the weights' bytes, and
gives the parser everything else.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from mslite_train.compiler.frontends.onnx.call import array_of, widen_half_floats
from mslite_train.compiler.ir import FLOAT, Array, require
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_FILE_BYTES, MAX_TABLES
from mslite_train.system.mapped import MappedFileReader

_GRAPH_FIELD = 7  # Of a ModelProto.
_INITIALIZER_FIELD = 5  # Of a GraphProto.
_RAW_DATA_FIELD = 9  # Of a TensorProto.

# A field's tag has its number, and its wire type in the lowest bits.
_WIRE_TYPE_BITS = 3
_VARINT = 0
_LENGTH_PREFIXED = 2
_BYTES_OF_FIXED_WIRE_TYPES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10

_LARGE_BYTES = 4096
_MAX_FIELDS = 2 * MAX_TABLES


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """Return the model, and by name the bytes of its large float32 initializers, which the model then lacks."""
    model = onnx.ModelProto()
    large_weights = {}
    try:
        for graph_bytes in _parse_all_but_large(model, data, _GRAPH_FIELD):
            for tensor_bytes in _parse_all_but_large(model.graph, graph_bytes, _INITIALIZER_FIELD):
                tensor = model.graph.initializer.add()
                raw_fields = list(_parse_all_but_large(tensor, tensor_bytes, _RAW_DATA_FIELD))
                if not raw_fields:
                    continue
                raw_data = raw_fields[-1]  # If a field stands twice, the last one counts.
                if tensor.data_type == onnx.TensorProto.FLOAT:
                    large_weights[tensor.name] = raw_data
                else:
                    tensor.raw_data = bytes(raw_data)
    except DecodeError as error:
        raise ModelError(f"it is cut short, damaged or no ONNX file ({error})") from None
    return model, large_weights


def _parse_all_but_large(message: Any, data: memoryview, field_number: int) -> Iterator[memoryview]:
    """Parse `data` into `message`, in order, but yield the content of each large field of that number instead."""
    offset = 0
    parsed_up_to = 0
    for _ in range(_MAX_FIELDS):
        if offset == len(data):
            message.MergeFromString(bytes(data[parsed_up_to:]))
            return
        field_start = offset
        tag, offset = _read_varint(data, offset)
        number, wire_type = divmod(tag, 1 << _WIRE_TYPE_BITS)
        if wire_type == _LENGTH_PREFIXED:
            length, offset = _read_varint(data, offset)
        elif wire_type == _VARINT:
            _, offset = _read_varint(data, offset)
            length = 0
        else:
            length = _BYTES_OF_FIXED_WIRE_TYPES.get(wire_type, 0)
        offset += length
        if offset > len(data) or not number:
            raise DecodeError("a field has no number or no end")
        if number == field_number and length >= _LARGE_BYTES:
            message.MergeFromString(bytes(data[parsed_up_to:field_start]))
            parsed_up_to = offset
            yield data[offset - length : offset]
    raise ModelError(f"it has more than {_MAX_FIELDS} parts")


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """Return the number at `offset`, and the offset after it. Each byte has 7 bits, and a top bit if more follow."""
    number = 0
    for index, byte in enumerate(data[offset : offset + _MAX_VARINT_BYTES]):
        number |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return number, offset + index + 1
    raise DecodeError("a number has no end")


def load_initializers(
    graph: onnx.GraphProto, large_weights: Mapping[str, memoryview], model_path: Path | None, files: MappedFileReader
) -> dict[str, Array]:
    """Return each initializer's array, be it in the graph, among `large_weights` or in an external file."""
    external = [tensor for tensor in graph.initializer if tensor.data_location == onnx.TensorProto.EXTERNAL]
    size = sum(FLOAT.itemsize * np.prod(tensor.dims, dtype=float) for tensor in external)
    require(size <= MAX_FILE_BYTES, f"its weights take {size:.0f} bytes, and the limit is {MAX_FILE_BYTES}")
    read_file = functools.cache(files.read)

    def load(tensor: onnx.TensorProto) -> Array:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            data = read_file(_find_external_file(entries["location"], model_path))
            return _external_array(tensor, entries, memoryview(data))
        if tensor.name in large_weights:
            return np.frombuffer(large_weights[tensor.name], np.float32).reshape(tensor.dims)
        return array_of(tensor)

    return {tensor.name: load(tensor) for tensor in graph.initializer}


def _find_external_file(name: str, model_path: Path | None) -> Path:
    """The file has to lie beside the model, or beside what the model's path links to, as in a download cache."""
    if model_path is None:
        raise ModelError("it keeps its weights in a file beside it, so pass its path and not its bytes")
    path = Path(os.path.realpath(model_path.parent / name))
    allowed_folders = os.path.realpath(model_path.parent), os.path.dirname(os.path.realpath(model_path))
    is_allowed = any(path.is_relative_to(folder) for folder in allowed_folders)
    require(is_allowed, f"its external data {name!r} lies outside the model's folder")
    require(path.is_file(), f"its external data {name!r} is missing")
    return path


def _external_array(tensor: onnx.TensorProto, entries: Mapping[str, str], data: memoryview) -> Array:
    subject = f"its external data {entries['location']!r}"
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    start = int(entries.get("offset", 0))
    size = math.prod(tensor.dims) * dtype.itemsize
    require(int(entries.get("length", size)) == size and min(start, size) >= 0, f"{subject} is packed or damaged")
    require(start + size <= len(data), f"{subject} is cut short")
    return widen_half_floats(np.frombuffer(data[start : start + size], dtype).reshape(tensor.dims))
