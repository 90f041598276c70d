"""Serializes a `Program` of ONNX nodes as an .onnx file."""

from __future__ import annotations

import json
from dataclasses import asdict

import numpy as np

from mslite_train.compiler.backends.onnx import records
from mslite_train.compiler.backends.onnx.protobuf import Message
from mslite_train.compiler.backends.program import Program, Tensor, merge_equal_constants, unique_names
from mslite_train.compiler.ir import Role, require
from mslite_train.formats.msfile.manifest import METADATA_KEY, Manifest, Metadata
from mslite_train.limits import MAX_FILE_BYTES

_OPSET = 18
_IR_VERSION = 8
_BYTES_PER_TENSOR = 256  # An estimate of what a tensor's name, shape and node take.


def _is_weight(x: Tensor) -> bool:
    """Whether `x` becomes an initializer. Other constants become nodes, so that nobody takes them for parameters."""
    return bool(x.value and x.value.role is Role.PARAMETER)


def _valid_utf8(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def write(program: Program, trained: Manifest, name: str) -> list[bytes]:
    """Return the file's bytes. `trained` is the training model's manifest. This format has no use for `name`."""
    program = merge_equal_constants(program)
    tensors = program.tensors()
    size = sum(x.data.nbytes for x in tensors if x.data is not None) + _BYTES_PER_TENSOR * len(tensors)
    require(size <= MAX_FILE_BYTES, f"it takes {size} bytes, and an ONNX file holds {MAX_FILE_BYTES}")
    by_priority = (*program.inputs, *program.outputs, *filter(_is_weight, tensors), *tensors)
    names = unique_names((x, _valid_utf8(x.name) or ("value" if x.data is None else "Constant")) for x in by_priority)
    node_names = unique_names((node, _valid_utf8(f"{node.name}/{node.op}".lstrip("/"))) for node in program.nodes)

    def value_info_of(x: Tensor) -> Message:
        shape = [label or size for label, size in zip(x.labels or [None] * len(x.shape), x.shape, strict=True)]
        return records.value_info(names[x], x.dtype, shape)

    nodes, weights = [], []
    for x in tensors:
        if x.data is None:
            continue
        if _is_weight(x):
            weights.append(records.tensor(x.data, names[x]))
        else:
            nodes.append(records.node("Constant", [], [names[x]], "", {"value": np.asarray(x.data)}))
    for node in program.nodes:
        input_names, output_names = ([names[x] for x in side] for side in (node.inputs, node.outputs))
        nodes.append(records.node(node.op, input_names, output_names, node_names[node], node.attrs))
    inputs, outputs = ([value_info_of(x) for x in side] for side in (program.inputs, program.outputs))
    properties = {} if trained.metadata == Metadata() else {METADATA_KEY: json.dumps(asdict(trained.metadata))}
    graph = records.graph("net", nodes, weights, inputs, outputs)
    return [b"".join(records.model(graph, _IR_VERSION, _OPSET, "mslite-train", properties))]
