"""Serializes a `Program` of TFLite nodes as a .tflite flatbuffer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from mslite_train.compiler.backends.program import (
    ABSENT,
    Node,
    Program,
    Tensor,
    merge_equal_constants,
    unique_names,
    with_ports_cast,
)
from mslite_train.compiler.backends.tflite.mediapipe import with_transposed_convolutions_of
from mslite_train.compiler.backends.tflite.recurrent import subgraphs_of
from mslite_train.compiler.backends.tflite.sharing import with_safe_memory_sharing
from mslite_train.compiler.backends.tflite.state import RESOURCE, with_variables
from mslite_train.compiler.ir import INT, require
from mslite_train.formats.flatbuffer import Table, Writer
from mslite_train.formats.msfile.manifest import METADATA_KEY, Manifest, Metadata
from mslite_train.formats.pieces import Piece, joined, piece_of
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.formats.tflite_file import EditableFile, read_editable
from mslite_train.formats.tflite_schema import (
    COMPLEX_TYPE,
    IDENTIFIER,
    OPERATORS,
    OPTIONS,
    RESOURCE_TYPE,
    SCHEMA,
    TYPES,
    VERSION,
)
from mslite_train.limits import MAX_FILE_BYTES

# The first version of an operator for floats, and that for int8. `_feature_version` has what needs a later one.
_VERSIONS = {
    "CONV_2D": (1, 3), "DEPTHWISE_CONV_2D": (1, 3), "TRANSPOSE_CONV": (3, 3), "FULLY_CONNECTED": (1, 4),
    "BROADCAST_TO": (2, 3), "QUANTIZE": (1, 1), "RESHAPE": (1, 1), "SHAPE": (1, 1),
    "HARD_SWISH": (1, 1), "CAST": (1, 1), "WHILE": (1, 1), "DYNAMIC_UPDATE_SLICE": (1, 1),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (1, 1),
}  # fmt: skip
_DEFAULT_VERSIONS = (1, 2)
_INT16_VERSIONS = {
    "CONV_2D": 4, "DEPTHWISE_CONV_2D": 5, "FULLY_CONNECTED": 7, "ADD": 3, "SUB": 5, "MUL": 4, "SLICE": 4,
    "TRANSPOSE": 5, "LEAKY_RELU": 2, "QUANTIZE": 1, "RESHAPE": 1, "SHAPE": 1, "WHILE": 1,
}  # fmt: skip
_DEFAULT_INT16_VERSION = 3
_TYPE_CODES = TYPES | {RESOURCE: RESOURCE_TYPE, np.dtype(np.complex64): COMPLEX_TYPE}
_INTEGER_TYPES = ("int8", "uint8", "int16", "int64")
_BYTES_PER_TENSOR = 256  # An estimate of what a tensor's name, shape and node take.
_MAX_SHORT_NUMBER = 127  # The schema's older field for an operator's number has one byte.


def _version(node: Node) -> int:
    """Return the oldest version that has what the node uses, as TensorFlow's converter does."""
    if any(x.dtype == np.int16 and x.quant_params for x in node.inputs):
        return max(_INT16_VERSIONS.get(node.op, _DEFAULT_INT16_VERSION), _feature_version(node))
    for_floats, for_int8 = _VERSIONS.get(node.op, _DEFAULT_VERSIONS)
    return max(for_int8 if any(x.dtype == np.int8 for x in node.inputs) else for_floats, _feature_version(node))


def _feature_version(node: Node) -> int:
    """Return the version that brought an option or a kind of input which the node has, or else 1."""
    attrs, inputs = node.attrs, node.inputs
    match node.op:
        case "CONV_2D" if inputs[0].shape[3] != inputs[1].shape[3]:  # It has groups.
            return 6
        case "DEPTHWISE_CONV_2D" if max(attrs["gap_h"], attrs["gap_w"]) > 1:
            return 2
        case "TRANSPOSE_CONV" if attrs["activation"]:
            return 4
        case "FULLY_CONNECTED" if attrs["keep_axes"]:
            return 5
        case "DEQUANTIZE" if inputs[0].quant_params and len(set(inputs[0].quant_params.scales)) > 1:
            return 5
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if attrs["half_pixels"] or attrs["corners"]:
            return 3
        case "ABS" if inputs[0].dtype == INT:
            return 5
    return 1


def _with_integer_types_of(source: SourceInterface, program: Program) -> Program:
    """Give each input and output of plain integers its type in the source. The nodes compute in int32."""
    ports = (*source.inputs, *source.outputs)
    dtypes = {port.name: port.dtype for port in ports if port.dtype in _INTEGER_TYPES and not port.scale}
    return with_ports_cast(program, INT, dtypes, lambda x, y: Node("CAST", [x], [y]))


def _tensor(x: Tensor, name: str, buffer: int) -> Table:
    code = _TYPE_CODES[x.dtype]
    table = {"shape": x.shape, "type": code, "buffer": buffer, "name": name, "has_rank": True}
    if x.is_variable:
        table["variable"] = True
    if any(x.labels):
        table["signature"] = [-1 if label else size for label, size in zip(x.labels, x.shape, strict=True)]
    if quant_params := x.quant_params:
        scales = quant_params.scales
        if len(set(scales)) == 1:  # Each scale takes room in TFLite Micro's arena.
            scales = scales[:1]
        table["quantization"] = {
            "scales": scales,
            "zeros": [quant_params.zero_point] * len(scales),
            "axis": quant_params.axis or 0,
        }
    return table


def _subgraph(
    program: Program, tensors: Mapping[Tensor, Table], operator_codes: dict[tuple[str, int], int], name: str
) -> Table:
    """Return the table of a subgraph. `operator_codes` numbers each pair of an operator and its version."""
    present = [x for x in program.tensors() if x is not ABSENT]
    index_of = {x: index for index, x in enumerate(present)} | {ABSENT: -1}

    def indices(item: Program | Node) -> Table:
        return {"inputs": [index_of[x] for x in item.inputs], "outputs": [index_of[x] for x in item.outputs]}

    operators = []
    for node in program.nodes:
        operator: Table = {"code": operator_codes.setdefault((node.op, _version(node)), len(operator_codes))}
        if node.op in OPTIONS and node.op != "RESHAPE":  # A reshape has its shape as an input.
            operator |= {"options_kind": OPTIONS[node.op][0], "options": node.attrs}
        if node.intermediates:
            operator["intermediates"] = [index_of[x] for x in node.intermediates]
        if "custom_options" in node.attrs:
            operator["custom_options"] = node.attrs["custom_options"]
        operators.append(operator | indices(node))
    return {"tensors": [tensors[x] for x in present], "operators": operators, "name": name} | indices(program)


def _operator_code(op: str, version: int) -> Table:
    if op.startswith("custom "):
        return _operator_code("CUSTOM", version) | {"custom": op.removeprefix("custom ")}
    return {"short_number": min(OPERATORS[op], _MAX_SHORT_NUMBER), "number": OPERATORS[op], "version": version}


def write(program: Program, trained: Manifest, name: str) -> list[list[Piece]]:
    """Return the file's pieces. `trained` is the training model's manifest. This format has no use for `name`."""
    return [Writer(SCHEMA).pieces("Model", _model(program, trained), IDENTIFIER)]


def editable_file(program: Program, trained: Manifest) -> EditableFile:
    """Return the file of `write` for further edits. Its weights are not read."""
    model = _model(program, trained)
    without_data: Table = model | {"buffers": [{} for _ in model["buffers"]]}
    file = read_editable(joined(Writer(SCHEMA).root("Model", without_data, IDENTIFIER)))
    file.model["buffers"] = model["buffers"]
    return file


def _model(program: Program, trained: Manifest) -> Table:
    if trained.source:
        program = _with_integer_types_of(trained.source, program)
        program = with_transposed_convolutions_of(trained.source, program)
    programs = with_variables(subgraphs_of(merge_equal_constants(with_safe_memory_sharing(program))))
    program = programs[0]
    names = unique_names((x, x.name or "t") for part in programs for x in part.tensors())
    buffers: list[Table] = [{}]  # Every computed tensor refers to this empty one.
    tensors = {}
    for x, tensor_name in names.items():
        if x.data is None:
            tensors[x] = _tensor(x, tensor_name, buffer=0)
        else:
            tensors[x] = _tensor(x, tensor_name, buffer=len(buffers))
            buffers.append({"data": piece_of(x.data)})
    size = sum(len(buffer.get("data", b"")) for buffer in buffers) + _BYTES_PER_TENSOR * len(tensors)
    require(size <= MAX_FILE_BYTES, f"it takes {size} bytes, and a .tflite file holds {MAX_FILE_BYTES}")

    operator_codes: dict[tuple[str, int], int] = {}
    subgraphs = [
        _subgraph(part, tensors, operator_codes, f"subgraph_{index}" if index else "main")
        for index, part in enumerate(programs)
    ]
    signature = {
        key: [{"name": names[x], "tensor": index} for x, index in zip(side, subgraphs[0][key], strict=True)]
        for key, side in (("inputs", program.inputs), ("outputs", program.outputs))
    }
    model = {
        "version": VERSION,
        "codes": [_operator_code(op, version) for op, version in operator_codes],
        "subgraphs": subgraphs,
        "description": "mslite-train",
        "buffers": buffers,
        "signatures": [signature | {"key": "serving_default"}],
    }
    if trained.metadata != Metadata():
        model["metadata"] = [{"name": METADATA_KEY, "buffer": len(buffers)}]
        buffers.append({"data": json.dumps(asdict(trained.metadata)).encode()})
    return model
