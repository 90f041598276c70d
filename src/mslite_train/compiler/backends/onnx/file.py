"""Serializes a `Program` of ONNX nodes as an .onnx file."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mslite_train.compiler.backends.onnx import opsets, records, recurrent
from mslite_train.compiler.backends.onnx.protobuf import Message
from mslite_train.compiler.backends.onnx.template import properties_of
from mslite_train.compiler.backends.program import (
    ABSENT,
    Node,
    Program,
    Tensor,
    merge_equal_constants,
    unique_names,
    with_ports_cast,
)
from mslite_train.compiler.ir import FLOAT, Role, require
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.limits import MAX_FILE_BYTES

_OTHER_FLOATS = ("float16", "float64")
_BYTES_PER_TENSOR = 256  # An estimate of what a tensor's name, shape and node take.


def _is_weight(x: Tensor) -> bool:
    """Whether `x` becomes an initializer. Other constants become nodes, so that nobody takes them for parameters."""
    return bool(x.value and x.value.role is Role.PARAMETER)


def _valid_utf8(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _value_info(x: Tensor, name: str) -> Message:
    shape = [label or size for label, size in zip(x.labels or [None] * len(x.shape), x.shape, strict=True)]
    return records.value_info(name, x.dtype, shape)


class _Encoder:
    """Encodes the model's graph, and the bodies of its Scan nodes. Names are unique across all of them."""

    def __init__(self, program: Program) -> None:
        programs = [program, *(node.attrs["body"] for node in program.nodes if node.op == "Scan")]
        nodes = [node for part in programs for node in part.nodes]
        self.tensors = [*dict.fromkeys(x for part in programs for x in part.tensors() if x is not ABSENT)]
        by_priority = (*program.inputs, *program.outputs, *filter(_is_weight, self.tensors), *self.tensors)
        self._names = unique_names(
            (x, _valid_utf8(x.name) or ("value" if x.data is None else "Constant")) for x in by_priority
        )
        self._node_names = unique_names((node, _valid_utf8(f"{node.name}/{node.op}".lstrip("/"))) for node in nodes)
        # An optional input or output is left out by an empty name. A runtime then need not store a layer's sequence.
        read = {*program.outputs, *(x for node in nodes for x in node.inputs)}
        unread = [y for node in nodes if node.op in recurrent.OPERATORS for y in node.outputs if y not in read]
        self._names |= dict.fromkeys([ABSENT, *unread], "")

    def graph(self, program: Program, name: str, constants: Iterable[Tensor] = ()) -> Message:
        nodes, weights = [], []
        for x in constants:
            assert x.data is not None
            if _is_weight(x):
                weights.append(records.tensor(x.data, self._names[x]))
            else:
                nodes.append(
                    records.node(
                        "Constant", [], [self._names[x]], "", {"value": x.data if x.shape else np.asarray(x.data)}
                    )
                )
        nodes += map(self._node, program.nodes)
        inputs, outputs = ([_value_info(x, self._names[x]) for x in side] for side in (program.inputs, program.outputs))
        return records.graph(name, nodes, weights, inputs, outputs)

    def _node(self, node: Node) -> Message:
        name = self._node_names[node]
        attrs = dict(node.attrs)
        if node.op == "Scan":
            attrs["body"] = records.Subgraph(self.graph(attrs["body"], f"{name}/body"))
        input_names, output_names = ([self._names[x] for x in side] for side in (node.inputs, node.outputs))
        return records.node(node.op, input_names, output_names, name, attrs)


def _with_float_types_of(source: SourceInterface, program: Program) -> Program:
    """Give each input and output of floats its precision in the source. The nodes compute in float32."""
    dtypes = {port.name: port.dtype for port in (*source.inputs, *source.outputs) if port.dtype in _OTHER_FLOATS}
    return with_ports_cast(
        program, FLOAT, dtypes, lambda x, y: Node("Cast", [x], [y], {"to": records.data_type(y.dtype)})
    )


def write(program: Program, trained: Manifest, name: str) -> list[Message]:
    """Return the file's pieces. `trained` is the training model's manifest. This format has no use for `name`."""
    if trained.source:
        program = _with_float_types_of(trained.source, program)
    opset = opsets.choose_opset(program, trained.source)
    program = recurrent.with_scans(merge_equal_constants(opsets.in_opset(program, opset)))
    encoder = _Encoder(program)
    size = sum(x.data.nbytes for x in encoder.tensors if x.data is not None) + _BYTES_PER_TENSOR * len(encoder.tensors)
    require(size <= MAX_FILE_BYTES, f"it takes {size} bytes, and an ONNX file holds {MAX_FILE_BYTES}")
    graph = encoder.graph(program, "net", [x for x in encoder.tensors if x.data is not None])
    properties = properties_of(trained.source, trained.metadata)
    return [records.model(graph, opsets.ir_version_of(opset), opset, "mslite-train", properties)]


def operator_versions(program: Program, source: SourceInterface) -> dict[str, int]:
    """Return the opset for each operator that the file will have."""
    opset = opsets.choose_opset(program, source)
    return {node.op: opset for node in recurrent.with_scans(opsets.in_opset(program, opset)).nodes}
