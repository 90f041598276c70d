"""Reads a .tflite file into subgraphs of operators, each with its constants as its kernel in LiteRT reads them.

Quantized and sparse constants become dense floats here, so the operators that only unpack a constant are dropped. A
`Table` is one record of the flatbuffer, with the fields that `formats/tflite_schema.py` names.
"""

from __future__ import annotations

import contextlib
import json
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mslite_train.compiler.frontends.tflite.tensors import Tensor, has_scales, read_stored_data, read_tensor
from mslite_train.compiler.ir import FLOAT, require
from mslite_train.formats.flatbuffer import Reader, Table, layout
from mslite_train.formats.msfile.manifest import METADATA_KEY, Metadata, decode_metadata
from mslite_train.formats.tflite_file import operator_kind
from mslite_train.formats.tflite_normalization import METADATA_NAME, read_normalization
from mslite_train.formats.tflite_schema import OPTIONS, SCHEMA, TYPES
from mslite_train.limits import MAX_FILE_BYTES

MEDIAPIPE_TRANSPOSED_CONV = "custom Convolution2DTransposeBias"
# Where each layer has its bias among its inputs. All have their weights at position 1.
BIAS_POSITIONS = {
    "FULLY_CONNECTED": 2, "CONV_2D": 2, "DEPTHWISE_CONV_2D": 2, "CONV_3D": 2, "TRANSPOSE_CONV": 3,
    MEDIAPIPE_TRANSPOSED_CONV: 2,
}  # fmt: skip
# With quantized weights and a float result, these run as what LiteRT calls hybrid kernels.
_MAY_BE_HYBRID = (*BIAS_POSITIONS, "BATCH_MATMUL", "EMBEDDING_LOOKUP", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")
# Tensors may share a buffer, but a damaged file must not unpack to many times its size.
_MAX_BUFFER_REUSE = 64
_FREELY_REUSED_BYTES = 2**24


@dataclass(eq=False)
class Operator:
    kind: str  # Such as "CONV_2D".
    inputs: list[Tensor | None]  # It has None for an optional input that is left out.
    outputs: list[Tensor]
    options: Table
    padding_row: int | None = None  # Of the embedding table that it reads.
    version: int = 1
    index: int = 0  # Its position among the operators that the file has in its subgraph.
    custom_options: bytes = b""  # Each custom operator encodes these in a way of its own.

    @property
    def name(self) -> str:
        """The first name in that of its output, where a converter lists the nodes that it has fused."""
        return self.outputs[0].name.partition(";")[0] if self.outputs else ""

    def __str__(self) -> str:
        return f"{self.kind} operator {self.name!r}"


@dataclass
class Subgraph:
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass
class File:
    subgraphs: list[Subgraph]  # The first is the model, and the others are bodies of loops and branches.
    is_quantized: bool  # It has quantized or float16 tensors.
    is_written_by_us: bool
    metadata: Metadata


def data_position(layer: Operator) -> int:
    """Return which input of a layer is the data that it works on."""
    return 2 if layer.kind == "TRANSPOSE_CONV" else 0


def read_file(data: bytes) -> File:
    """Raises ModelError with a clause. A damaged index raises LookupError, TypeError or ValueError."""
    view = memoryview(data)
    model = Reader(view, SCHEMA).root("Model")
    buffers = [_buffer_bytes(table, view) for table in model["buffers"] or ()]
    kinds = [operator_kind(table) for table in model["codes"] or ()]
    versions = [table["version"] for table in model["codes"] or ()]
    tensor_tables = [table for subgraph in model["subgraphs"] for table in subgraph["tensors"]]
    sparse_tables = [table for table in tensor_tables if table["sparsity"] is not None]
    size = sum(FLOAT.itemsize * math.prod(table["shape"] or ()) for table in sparse_tables)
    require(size <= MAX_FILE_BYTES, f"its sparse weights unpack to {size} bytes, and the limit is {MAX_FILE_BYTES}")
    with np.errstate(all="ignore"):
        subgraphs = [_read_subgraph(table, kinds, versions, buffers) for table in model["subgraphs"]]
    metadata = Metadata()
    for entry in model["metadata"] or ():
        if entry["name"] == METADATA_KEY:
            with contextlib.suppress(RecursionError):
                metadata = decode_metadata(json.loads(bytes(buffers[entry["buffer"]])))
    for entry in model["metadata"] or ():
        if entry["name"] == METADATA_NAME and not (metadata.mean or metadata.std):
            metadata = _with_normalization(metadata, memoryview(buffers[entry["buffer"]] or b""), subgraphs[0].inputs)
    return File(
        subgraphs,
        is_quantized=any(_has_reduced_precision(table) for table in tensor_tables),
        is_written_by_us=model["description"] == "mslite-train",
        metadata=metadata,
    )


def _with_normalization(metadata: Metadata, entry: memoryview, inputs: list[Tensor]) -> Metadata:
    """Add the mean and deviation that an app applies to a float image. A quantized one gets its pixels as they are."""
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or inputs[0].dtype != FLOAT or inputs[0].scale_count:
        return metadata
    normalization = read_normalization(entry, inputs[0].shape[3])
    if normalization is None:
        return metadata
    mean, std = (tuple(number / 255 for number in numbers) for numbers in normalization)
    return replace(metadata, mean=mean, std=std)


def _buffer_bytes(table: Table, file: memoryview) -> Any:
    """Return a buffer's bytes, or None for an empty one. A large file has them behind the flatbuffer, at an offset."""
    if table["offset"] > 1:
        return file[table["offset"] : table["offset"] + table["size"]]
    return table["data"]


def _has_reduced_precision(table: Table) -> bool:
    if table["type"] == TYPES[np.dtype(np.float16)]:
        return True
    return table["type"] != TYPES[FLOAT] and has_scales(table)


def _read_subgraph(table: Table, kinds: list[str], versions: list[int], buffers: list[memoryview | None]) -> Subgraph:
    tensors = _read_tensors(table, kinds, buffers)
    operators = []
    signed_versions: dict[Tensor, Tensor] = {}
    for index, operator_table in enumerate(table["operators"] or ()):
        operator = _read_operator(operator_table, kinds, tensors)
        operator.index = index
        operator.version = versions[operator_table["code"]]
        source = operator.inputs[0] if operator.kind == "DEQUANTIZE" else None
        if source and source.data is not None:  # The constant is floats already.
            operator.outputs[0].data = source.data
            operator.outputs[0].name = source.name
            operator.outputs[0].dequantized_integers = source.integers
        elif operator.kind != "DENSIFY":
            operators.append(operator)
        if operator.kind in _MAY_BE_HYBRID and operator.outputs[0].dtype == FLOAT and not operator.outputs[0].quantized:
            _read_weights_as_hybrid(operator, signed_versions)
        elif operator.kind in BIAS_POSITIONS:
            _correct_bias_scale(operator)
    inputs = [tensors[index] for index in table["inputs"] or ()]
    outputs = [tensors[index] for index in table["outputs"] or ()]
    return Subgraph(inputs, outputs, operators)


def _read_tensors(subgraph: Table, kinds: list[str], buffers: list[memoryview | None]) -> list[Tensor]:
    tables = list(subgraph["tensors"])
    tensor_bytes = [buffers[table["buffer"]] if table["buffer"] else None for table in tables]
    limit = _MAX_BUFFER_REUSE * sum(len(buffer or b"") for buffer in buffers) + _FREELY_REUSED_BYTES
    require(sum(len(buffer or b"") for buffer in tensor_bytes) <= limit, "it is damaged: its tensors overlap")
    stored = [read_stored_data(table, buffer) for table, buffer in zip(tables, tensor_bytes, strict=True)]
    for operator in subgraph["operators"] or ():
        if kinds[operator["code"]] != "DENSIFY":
            continue
        # Its result becomes the constant that it reads. The layer behind it goes by the result's scales, if it has any.
        (source,) = operator["inputs"]
        (result,) = operator["outputs"]
        require(stored[source] is not None, "it is damaged: a DENSIFY operator reads no constant")
        quantization = tables[result if has_scales(tables[result]) else source]["quantization"]
        stored[result] = stored[source]
        tables[result] = tables[source] | {"quantization": quantization}
    return [read_tensor(table, data, stored) for table, data in zip(tables, stored, strict=True)]


def _read_operator(table: Table, kinds: list[str], tensors: list[Tensor]) -> Operator:
    kind = kinds[table["code"]]
    inputs = [None if index == -1 else tensors[index] for index in table["inputs"] or ()]
    outputs = [tensors[index] for index in table["outputs"] or ()]
    options_kind, fields = OPTIONS.get(kind, (0, ""))
    options = table["options"] if table["options_kind"] == options_kind else None
    if not options:
        options = {field.name: field.default for field in layout(fields)}
    return Operator(kind, inputs, outputs, options, custom_options=bytes(table["custom_options"] or b""))


def _read_weights_as_hybrid(operator: Operator, signed_versions: dict[Tensor, Tensor]) -> None:
    """Make the operator's weights signed and symmetric, as hybrid kernels read them.

    Early converters labelled those weights as unsigned. Operators share the corrected ones through `signed_versions`.
    """
    for position, x in enumerate(operator.inputs):
        if not x or x.data is None:
            continue
        if position == 0 and operator.kind != "BATCH_MATMUL":  # A constant there is indices, or a shape.
            continue
        require(x.dtype == FLOAT, f"at its {operator}, the integer weights {x.name!r} have no scale")
        if not x.integers:
            continue
        require(
            not x.integers.zero_points.any(),
            f"at its {operator}, the weights {x.name!r} have a zero point, which LiteRT only takes with integers. "
            "Convert the model again",
        )
        if x.integers.values.dtype == np.uint8 and x not in signed_versions:
            signed_versions[x] = x.with_integers(replace(x.integers, values=x.integers.values.view(np.int8)))
        operator.inputs[position] = signed_versions.get(x, x)


def _correct_bias_scale(layer: Operator) -> None:
    """Give the bias the scale of the layer's sums. An integer kernel adds it to those, whatever scale it states."""
    position = BIAS_POSITIONS[layer.kind]
    x = layer.inputs[data_position(layer)]
    weights = layer.inputs[1]
    bias = layer.inputs[position] if len(layer.inputs) > position else None
    if not (x and x.quantized and weights and weights.integers and bias and bias.integers):
        return
    corrected = bias.with_integers(replace(bias.integers, scales=x.quantized.scale * weights.integers.scales.ravel()))
    if not np.allclose(np.asarray(corrected.data), np.asarray(bias.data), rtol=1e-3, atol=0):
        layer.inputs[position] = corrected
