"""A Program as an ONNX file."""

from __future__ import annotations

import json
from dataclasses import asdict

import numpy as np

from mslite_train.compiler.backends.onnx import records
from mslite_train.compiler.backends.onnx.protobuf import Message
from mslite_train.compiler.backends.program import Program, Tensor, constants_once, unique_names
from mslite_train.compiler.ir import Role, require
from mslite_train.formats.msfile.manifest import METADATA_KEY, Manifest, Metadata
from mslite_train.limits import MAX_FILE_BYTES

_OPSET, _IR_VERSION = 18, 8


def _is_weight(x: Tensor) -> bool:
    """The other constants are nodes, so that nobody takes them for parameters."""
    return bool(x.value and x.value.role is Role.PARAMETER)


def _text(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def write(program: Program, trained: Manifest, name: str) -> list[bytes]:
    program = constants_once(program)
    tensors = program.tensors()
    size = sum(x.data.nbytes for x in tensors if x.data is not None) + 256 * len(tensors)
    require(size <= MAX_FILE_BYTES, f"it takes {size} bytes, and an ONNX file holds {MAX_FILE_BYTES}")
    ends = (*program.inputs, *program.outputs)
    wishes = (*ends, *filter(_is_weight, tensors), *tensors)
    names = unique_names((x, _text(x.name) or ("value" if x.data is None else "Constant")) for x in wishes)
    labels = unique_names((node, _text(f"{node.name}/{node.op}".lstrip("/"))) for node in program.nodes)

    def described(x: Tensor) -> Message:
        shape = [label or size for label, size in zip(x.labels or [None] * len(x.shape), x.shape, strict=True)]
        return records.value_info(names[x], x.dtype, shape)

    nodes, weights = [], []
    for x in (x for x in tensors if x.data is not None):
        assert x.data is not None
        if _is_weight(x):
            weights.append(records.tensor(x.data, names[x]))
        else:
            nodes.append(records.node("Constant", [], [names[x]], "", {"value": np.asarray(x.data)}))
    for node in program.nodes:
        read, made = ([names[x] for x in side] for side in (node.inputs, node.outputs))
        nodes.append(records.node(node.op, read, made, labels[node], node.attrs))
    inputs, outputs = ([*map(described, side)] for side in (program.inputs, program.outputs))
    properties = {} if trained.metadata == Metadata() else {METADATA_KEY: json.dumps(asdict(trained.metadata))}
    graph = records.graph("net", nodes, weights, inputs, outputs)
    return [b"".join(records.model(graph, _IR_VERSION, _OPSET, "mslite-train", properties))]
