"""Reads an ONNX file, and leaves its large weights where they lie. Protobuf's parser would copy them twice."""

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

from mslite_train.compiler.frontends.onnx.call import array_of, widened
from mslite_train.compiler.ir import Array, require
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_FILE_BYTES, MAX_TABLES
from mslite_train.system.mapped import Mappings

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # The numbers of those fields.
_VARINT, _SIZED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # Protobuf's wire types.
_LARGE = 4096


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    number = 0
    for place, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return number, at + place + 1
    raise DecodeError("a number has no end")


def _large_fields(message: Any, data: memoryview, number: int) -> Iterator[memoryview]:
    """Gives the content of each large field of that number, and merges all others into `message`, in order."""
    merged = at = 0
    for _ in range(2 * MAX_TABLES):
        if at == len(data):
            message.MergeFromString(bytes(data[merged:]))
            return
        tag, content = _varint(data, start := at)
        size, content = _varint(data, content) if tag & 7 in (_VARINT, _SIZED) else (0, content)
        at = content + (size if tag & 7 == _SIZED else _FIXED_BYTES.get(tag & 7, 0))
        if at > len(data) or tag < 8:
            raise DecodeError("a field has no number or no end")
        if tag == number << 3 | _SIZED and size >= _LARGE:
            message.MergeFromString(bytes(data[merged:start]))
            merged = at
            yield data[content:at]
    raise ModelError(f"it has more than {2 * MAX_TABLES} parts")


def parsed(data: memoryview) -> tuple[onnx.ModelProto, dict[str, memoryview]]:
    """Also gives the bytes of each large float32 weight by name, which the model then lacks."""
    model, payloads = onnx.ModelProto(), {}
    try:
        for graph in _large_fields(model, data, _GRAPH):
            for stored in _large_fields(model.graph, graph, _INITIALIZER):
                tensor = model.graph.initializer.add()
                for raw in [*_large_fields(tensor, stored, _RAW_DATA)][-1:]:
                    if tensor.data_type == onnx.TensorProto.FLOAT:
                        payloads[tensor.name] = raw
                    else:
                        tensor.raw_data = bytes(raw)
    except DecodeError as error:
        raise ModelError(f"it is cut short, damaged or no ONNX file ({error})") from None
    return model, payloads


def weights_of(
    graph: onnx.GraphProto, payloads: Mapping[str, memoryview], path: Path | None, files: Mappings
) -> dict[str, Array]:
    outside = [tensor for tensor in graph.initializer if tensor.data_location == onnx.TensorProto.EXTERNAL]
    size = sum(4 * np.prod(tensor.dims, dtype=float) for tensor in outside)
    require(size <= MAX_FILE_BYTES, f"its weights take {size:.0f} bytes, and the limit is {MAX_FILE_BYTES}")
    read = functools.cache(files.read)

    def array(tensor: onnx.TensorProto) -> Array:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            return _external(tensor, entries, memoryview(read(_located(entries["location"], path))))
        if tensor.name in payloads:
            return np.frombuffer(payloads[tensor.name], np.float32).reshape(tensor.dims)
        return array_of(tensor)

    return {tensor.name: array(tensor) for tensor in graph.initializer}


def _located(name: str, path: Path | None) -> Path:
    """The data has to lie beside the model, or beside what the model's path links to, as in a download cache."""
    if path is None:
        raise ModelError("it keeps its weights in a file beside it, so pass its path and not its bytes")
    location = Path(os.path.realpath(path.parent / name))
    folders = os.path.realpath(path.parent), os.path.dirname(os.path.realpath(path))
    require(any(map(location.is_relative_to, folders)), f"its external data {name!r} lies outside the model's folder")
    require(location.is_file(), f"its external data {name!r} is missing")
    return location


def _external(tensor: onnx.TensorProto, entries: Mapping[str, str], data: memoryview) -> Array:
    fault, dtype = f"its external data {entries['location']!r}", onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    start, size = int(entries.get("offset", 0)), math.prod(tensor.dims) * dtype.itemsize
    require(int(entries.get("length", size)) == size and min(start, size) >= 0, f"{fault} is packed or damaged")
    require(start + size <= len(data), f"{fault} is cut short")
    return widened(np.frombuffer(data[start : start + size], dtype).reshape(tensor.dims))
