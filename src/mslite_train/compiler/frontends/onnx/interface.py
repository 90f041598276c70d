"""Makes the `SourceInterface` of an ONNX file, with the template to which an export adds the trained weights.

The template is the graph after `parameters.classify_constants`, which has made an initializer of each weight.
`backends/onnx/template.py` fills it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mslite_train.compiler.frontends.onnx.constants import Constants, graphs_in, nodes_in
from mslite_train.compiler.frontends.onnx.standard import opset_of
from mslite_train.compiler.ir import FLOAT
from mslite_train.formats.msfile.manifest import METADATA_KEY, InputQuantization, compress_field
from mslite_train.formats.source_interface import Initializer, Port, SourceInterface

_HALF_FLOATS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_IR_VERSION_WITH_PLAIN_INITIALIZERS = 4  # Before it, each initializer had to be an input too.
_RANDOM_OPERATORS = ("Random", "Bernoulli", "Multinomial")


class InterfaceReader:
    """Notes what the file declares, before the frontend edits its graph."""

    def __init__(self, model: onnx.ModelProto, *, has_lost_cache: bool) -> None:
        graph = model.graph
        initializers = {tensor.name for tensor in graph.initializer}
        opset = opset_of(model.opset_import)
        self._model = model
        self._results = {name for node in graph.node for name in node.output}
        self._matmul_results = {node.output[0] for node in graph.node if node.op_type == "MatMul"}
        self._interface = SourceInterface(
            "onnx",
            tuple(_port(x) for x in graph.input if x.name not in initializers),
            tuple(map(_port, graph.output)),
            operators={str(node.op_type): opset for node in nodes_in(graph)},
            properties={
                entry.key: entry.value
                for entry in model.metadata_props
                if entry.key != METADATA_KEY and isinstance(entry.key, str) and isinstance(entry.value, str)
            },
            why_no_template="its key-value cache was taken out" if has_lost_cache else _find_obstacle(model),
        )

    def note_quantization(self, inputs: Mapping[str, InputQuantization]) -> None:
        """Note that the file is quantized, and which of its inputs are."""
        ports = [
            replace(port, scale=inputs[port.name].scale, zero_point=inputs[port.name].zero)
            if port.name in inputs
            else port
            for port in self._interface.inputs
        ]
        self._interface = replace(self._interface, inputs=tuple(ports), why_no_template="it is quantized")

    def read(
        self, constants: Constants, layouts: Mapping[str, int], stored_weights: Collection[str]
    ) -> SourceInterface:
        """`layouts` has the number of spatial axes of each filter. The template lacks the `stored_weights`."""
        if self._interface.why_no_template:
            return self._interface
        if any(constants.arrays[name].dtype != FLOAT for name in stored_weights if name in constants.arrays):
            return replace(self._interface, why_no_template="its weights are not float32")
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph = model.graph
        transposed = _restore_matmuls(graph, self._matmul_results)
        repeated = _remove_added_nodes(graph, constants, self._results)
        for owner in graphs_in(graph):
            _keep_only(owner.node, [any(node.output) for node in owner.node])
        read_names = {name for node in nodes_in(graph) for name in node.input}
        read_names.update(y.name for owner in graphs_in(graph) for y in owner.output)
        initializers = []
        for name, source_name in ({name: name for name in constants.arrays} | transposed | repeated).items():
            if name not in read_names:
                continue
            array = constants.arrays[source_name].T if name in transposed else constants.arrays[source_name]
            if name in repeated:
                array = np.broadcast_to(array, constants.arrays[f"{name}:shape"])
            if source_name not in stored_weights:
                graph.initializer.append(numpy_helper.from_array(array, name))
            elif source_name in layouts:
                rank = max(layouts[source_name], 2) + 2
                initializers.append(Initializer(source_name, name, array.shape, (0, rank - 1, *range(1, rank - 1))))
            else:
                initializers.append(Initializer(source_name, name, array.shape, (1, 0) if name in transposed else ()))
        fed = {port.name for port in self._interface.inputs} | (read_names & constants.arrays.keys())
        _keep_only(graph.input, [x.name in fed for x in graph.input])
        for owner in graphs_in(graph):
            _keep_only(owner.value_info, [x.name not in constants.arrays for x in owner.value_info])
        if len(graph.input) - len(self._interface.inputs) < len(graph.initializer) + len(initializers):
            model.ir_version = max(model.ir_version, _IR_VERSION_WITH_PLAIN_INITIALIZERS)
        template = compress_field(graph.SerializeToString())
        model.ClearField("graph")
        model.ClearField("metadata_props")
        header = compress_field(model.SerializeToString())
        return replace(self._interface, template=template, header=header, initializers=tuple(initializers))


def _port(x: onnx.ValueInfoProto) -> Port:
    tensor_type = x.type.tensor_type
    is_known = tensor_type.elem_type in helper.get_all_tensor_dtypes()
    dtype = helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name if is_known else ""
    return Port(x.name, dtype, tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in tensor_type.shape.dim))


def _find_obstacle(model: onnx.ModelProto) -> str:
    """Return a clause that says why the file's own graph cannot be an export, or nothing."""
    if model.functions:
        return "it defines functions"
    if not all(y.type.tensor_type.HasField("shape") for y in model.graph.output):
        return "an output has no shape, which ONNX requires"
    nodes = list(nodes_in(model.graph))
    tensors = [tensor for graph in graphs_in(model.graph) for tensor in graph.initializer]
    tensors += [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]
    if any(tensor.data_type in _HALF_FLOATS for tensor in tensors):
        return "it computes in half precision"
    for node in nodes:
        has_mode = node.op_type == "Dropout" and len(node.input) > 2
        updates_statistics = node.op_type == "BatchNormalization" and len(node.output) > 1
        is_training = any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)
        if has_mode or updates_statistics or is_training or node.op_type.startswith(_RANDOM_OPERATORS):
            return "it may be in training mode"
        if node.op_type == "Erfc":
            return "it has an operator that ONNX lacks"
    return ""


def _restore_matmuls(graph: onnx.GraphProto, matmul_results: Collection[str]) -> dict[str, str]:
    """Undo `Constants.untranspose_weight`, since a Gemm takes only matrices. Return each transposed weight's origin."""
    transposed = {}
    for node in graph.node:
        if node.op_type == "Gemm" and node.output[0] in matmul_results:
            name = f"{node.input[1]}/transposed"
            transposed[name] = node.input[1]
            node.op_type = "MatMul"
            node.input[1] = name
            node.ClearField("attribute")
    return transposed


def _remove_added_nodes(graph: onnx.GraphProto, constants: Constants, own_results: Collection[str]) -> dict[str, str]:
    """Remove the nodes that the frontend has added only for their gradients, since the source may lack the operators.

    Return, for each constant that repeats a weight for each sample, that weight.
    """
    repeated = {}
    unchanged = {}  # A Where between a weight and its detached self gives that weight.
    is_kept = []
    for node in graph.node:
        name = node.output[0]
        is_added = name not in own_results
        if is_added and node.op_type == "Expand" and node.input[1] == f"{name}:shape":
            repeated[name] = node.input[0]
        elif is_added and constants.hints_of(node).detached:
            unchanged[name] = node.input[0]
        elif is_added and node.op_type == "Where" and unchanged.get(node.input[2]) == node.input[1]:
            unchanged[name] = node.input[1]
        is_kept.append(name not in repeated and name not in unchanged)
        node.input[:] = [unchanged.get(x, x) for x in node.input]
    _keep_only(graph.node, is_kept)
    return repeated


def _keep_only(repeated_field: Any, flags: Iterable[bool]) -> None:
    for index, is_kept in reversed(list(enumerate(flags))):
        if not is_kept:
            del repeated_field[index]
