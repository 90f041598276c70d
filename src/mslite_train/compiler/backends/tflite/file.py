"""Serializes a `Program` of TFLite nodes as a .tflite flatbuffer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from mslite_train.compiler.backends.program import Node, Program, Tensor, merge_equal_constants, unique_names
from mslite_train.compiler.backends.tflite.recurrent import subgraphs_of
from mslite_train.compiler.backends.tflite.sharing import with_safe_memory_sharing
from mslite_train.compiler.ir import INT, require
from mslite_train.formats.flatbuffer import Table, Writer
from mslite_train.formats.msfile.manifest import METADATA_KEY, Manifest, Metadata
from mslite_train.formats.tflite_schema import IDENTIFIER, OPERATORS, OPTIONS, SCHEMA, TYPES, VERSION
from mslite_train.limits import MAX_FILE_BYTES

# The version of an operator that has every feature used here: (for floats, for int8). An older runtime then refuses the
# file, rather than take one scale for all channels.
_VERSIONS = {
    "CONV_2D": (1, 3), "DEPTHWISE_CONV_2D": (2, 3), "TRANSPOSE_CONV": (4, 4), "FULLY_CONNECTED": (5, 12),
    "DEQUANTIZE": (1, 5), "BROADCAST_TO": (2, 3), "QUANTIZE": (2, 2), "RESHAPE": (1, 1), "SHAPE": (1, 1),
    "HARD_SWISH": (1, 1), "CAST": (1, 1), "WHILE": (1, 1), "DYNAMIC_UPDATE_SLICE": (1, 1),
    "RESIZE_BILINEAR": (3, 3), "RESIZE_NEAREST_NEIGHBOR": (3, 3),
}  # fmt: skip
_DEFAULT_VERSIONS = (1, 2)
_GROUPED_CONV_VERSION = 6
_INTEGER_ABS_VERSION = 5
_BYTES_PER_TENSOR = 256  # An estimate of what a tensor's name, shape and node take.
_MAX_SHORT_NUMBER = 127  # The schema's older field for an operator's number has one byte.


def _version(node: Node) -> int:
    first, *others = node.inputs
    if node.op == "CONV_2D" and first.shape[3] != others[0].shape[3]:
        return _GROUPED_CONV_VERSION
    if node.op == "ABS" and first.dtype == INT:
        return _INTEGER_ABS_VERSION
    for_floats, for_int8 = _VERSIONS.get(node.op, _DEFAULT_VERSIONS)
    return for_int8 if any(x.dtype == np.int8 for x in node.inputs) else for_floats


def _tensor(x: Tensor, name: str, buffer: int) -> Table:
    table = {"shape": x.shape, "type": TYPES[x.dtype], "buffer": buffer, "name": name, "has_rank": True}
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
    index_of = {x: index for index, x in enumerate(program.tensors())}

    def indices(item: Program | Node) -> Table:
        return {"inputs": [index_of[x] for x in item.inputs], "outputs": [index_of[x] for x in item.outputs]}

    operators = []
    for node in program.nodes:
        operator: Table = {"code": operator_codes.setdefault((node.op, _version(node)), len(operator_codes))}
        if node.op in OPTIONS and node.op != "RESHAPE":  # A reshape has its shape as an input.
            operator |= {"options_kind": OPTIONS[node.op][0], "options": node.attrs}
        operators.append(operator | indices(node))
    return {"tensors": [tensors[x] for x in index_of], "operators": operators, "name": name} | indices(program)


def write(program: Program, trained: Manifest, name: str) -> list[bytes]:
    """Return the file's bytes. `trained` is the training model's manifest. This format has no use for `name`."""
    programs = subgraphs_of(merge_equal_constants(with_safe_memory_sharing(program)))
    names = unique_names((x, x.name or "t") for part in programs for x in part.tensors())
    buffers: list[Table] = [{}]  # Every computed tensor refers to this empty one.
    tensors = {}
    for x, tensor_name in names.items():
        if x.data is None:
            tensors[x] = _tensor(x, tensor_name, buffer=0)
        else:
            tensors[x] = _tensor(x, tensor_name, buffer=len(buffers))
            buffers.append({"data": np.ascontiguousarray(x.data).reshape(-1).view(np.uint8).data})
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
        "codes": [
            {"short_number": min(OPERATORS[op], _MAX_SHORT_NUMBER), "number": OPERATORS[op], "version": version}
            for op, version in operator_codes
        ],
        "subgraphs": subgraphs,
        "description": "mslite-train",
        "buffers": buffers,
        "signatures": [signature | {"key": "serving_default"}],
    }
    if trained.metadata != Metadata():
        model["metadata"] = [{"name": METADATA_KEY, "buffer": len(buffers)}]
        buffers.append({"data": json.dumps(asdict(trained.metadata)).encode()})
    return [b"".join(Writer(SCHEMA).root("Model", model, IDENTIFIER))]
