"""A Program as a .tflite file."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict

import numpy as np

from mslite_train.compiler.backends.program import Node, Program, Tensor, constants_once, unique_names
from mslite_train.compiler.backends.tflite.sharing import safely_shared
from mslite_train.compiler.ir import INT, require
from mslite_train.formats.flatbuffer import Table, Writer
from mslite_train.formats.msfile.manifest import METADATA_KEY, Manifest, Metadata
from mslite_train.formats.tflite_schema import IDENTIFIER, OPERATORS, OPTIONS, SCHEMA, TYPES, VERSION
from mslite_train.limits import MAX_FILE_BYTES

# The version of an operator that has all that is used here, for real numbers and for int8. An older runtime then
# refuses the file, where it would take one scale for all channels.
_VERSIONS = {
    "CONV_2D": (1, 3), "DEPTHWISE_CONV_2D": (2, 3), "TRANSPOSE_CONV": (4, 4), "FULLY_CONNECTED": (5, 12),
    "DEQUANTIZE": (1, 5), "BROADCAST_TO": (2, 3), "QUANTIZE": (2, 2), "RESHAPE": (1, 1), "SHAPE": (1, 1),
    "HARD_SWISH": (1, 1), "CAST": (1, 1),
}  # fmt: skip
_GROUPED_CONV, _ABS_OF_INTEGERS = 6, 5


def _version(node: Node) -> int:
    first, *others = node.inputs
    if node.op == "CONV_2D" and first.shape[3] != others[0].shape[3]:
        return _GROUPED_CONV
    if node.op == "ABS" and first.dtype == INT:
        return _ABS_OF_INTEGERS
    return _VERSIONS.get(node.op, (1, 2))[any(x.dtype == np.int8 for x in node.inputs)]


def _tensor(x: Tensor, name: str, buffer: int) -> Table:
    table = {"shape": x.shape, "type": TYPES[x.dtype], "buffer": buffer, "name": name, "has_rank": True}
    if any(x.labels):
        table["signature"] = [-1 if label else size for label, size in zip(x.labels, x.shape, strict=True)]
    if quant_params := x.quant_params:
        scales = (
            quant_params.scales if len(set(quant_params.scales)) > 1 else quant_params.scales[:1]
        )  # Each takes room in Micro's arena.
        table["quantization"] = {
            "scales": scales,
            "zeros": [quant_params.zero_point] * len(scales),
            "axis": quant_params.axis or 0,
        }
    return table


def write(program: Program, trained: Manifest, name: str) -> list[bytes]:
    program = constants_once(safely_shared(program))
    places = {x: at for at, x in enumerate(program.tensors())}
    names = unique_names((x, x.name or "t") for x in places)
    buffers, tensors, codes, operators = list[Table]([{}]), [], dict[tuple[str, int], int](), []
    for x in places:
        tensors.append(_tensor(x, names[x], 0 if x.data is None else len(buffers)))
        buffers += [] if x.data is None else [{"data": np.ascontiguousarray(x.data).reshape(-1).view(np.uint8).data}]
    size = sum(len(buffer.get("data", b"")) for buffer in buffers) + 256 * len(tensors)
    require(size <= MAX_FILE_BYTES, f"it takes {size} bytes, and a .tflite file holds {MAX_FILE_BYTES}")

    def listed(side: Iterable[Tensor]) -> list[int]:
        return [places[x] for x in side]

    for node in program.nodes:
        operator = {"code": codes.setdefault((node.op, _version(node)), len(codes))}
        options = (
            {"options_kind": OPTIONS[node.op][0], "options": node.attrs}
            if node.op in OPTIONS.keys() - {"RESHAPE"}
            else {}
        )
        operators.append(operator | options | {"inputs": listed(node.inputs), "outputs": listed(node.outputs)})
    ends = {"inputs": program.inputs, "outputs": program.outputs}
    entries = {key: [{"name": names[x], "tensor": places[x]} for x in side] for key, side in ends.items()}
    subgraph = {"tensors": tensors, "operators": operators, "name": "main"}
    model = {
        "version": VERSION,
        "codes": [{"short_number": min(OPERATORS[op], 127), "number": OPERATORS[op], "version": n} for op, n in codes],
        "subgraphs": [subgraph | {key: listed(side) for key, side in ends.items()}],
        "description": "mslite-train",
        "buffers": buffers,
        "signatures": [entries | {"key": "serving_default"}],
    }
    if trained.metadata != Metadata():
        model["metadata"] = [{"name": METADATA_KEY, "buffer": len(buffers)}]
        buffers.append({"data": json.dumps(asdict(trained.metadata)).encode()})
    return [b"".join(Writer(SCHEMA).root("Model", model, IDENTIFIER))]
