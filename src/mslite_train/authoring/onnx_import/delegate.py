"""Has MindSpore Lite's converter rewrite one node, and splices the result into the graph."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from mslite_train.authoring.converter import run_converter
from mslite_train.authoring.onnx_import.values import REAL, Call, Placed, Term, Weight, place, stored_type
from mslite_train.errors import ModelError


def alone(call: Call) -> onnx.ModelProto:
    """A model of just this node."""
    inputs, constants = [], []
    for name, term in dict(zip(call.node.input, call.inputs, strict=True)).items():
        if isinstance(term, Placed):
            kind = helper.np_dtype_to_tensor_dtype(REAL if term.dtype.kind == "f" else term.dtype)
            inputs.append(helper.make_tensor_value_info(name, kind, term.shape))
        elif term is not None:
            constants.append(numpy_helper.from_array(term.array if isinstance(term, Weight) else term, name))
    outputs = [helper.make_empty_tensor_value_info(name) for name in call.node.output if name]
    graph = helper.make_graph([call.node], "node", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", call.opset)], ir_version=8)


def delegate(call: Call) -> list[Term]:
    b, model = call.b, shape_inference.infer_shapes(alone(call), strict_mode=True)
    kinds = [value.type.tensor_type for value in model.graph.output]
    if not all(kind.HasField("shape") and all(dim.dim_value for dim in kind.shape.dim) for kind in kinds):
        raise ModelError("the operator is unknown, or the shape of its output depends on the data")
    part = run_converter("onnx", model.SerializeToString())
    given = dict(zip(call.node.input, call.inputs, strict=True))
    moved = {}
    for index, value in zip(part.inputs, model.graph.input, strict=True):
        moved[index] = b.cast(place(b, given[value.name]), part.tensors[index].type)  # type: ignore[arg-type]
    weights = [term for term in call.terms if isinstance(term, Weight)]
    for index, tensor in enumerate(part.tensors):
        named = tensor.constant and any(tensor.name == weight.name for weight in weights)
        name = tensor.name if named else f"{b.scope}/{'data' if tensor.constant else 'part'}-{len(b.tensors)}"
        moved.setdefault(index, b.tensor(replace(tensor, name=name)))
    results = dict(zip(part.outputs, kinds, strict=True))
    for index, kind in results.items():
        shape = tuple(dim.dim_value for dim in kind.shape.dim)
        b.tensors[moved[index]] = replace(b.tensors[moved[index]], shape=shape)
    for node in part.nodes:
        inputs, outputs = (tuple(moved[index] for index in side) for side in (node.inputs, node.outputs))
        b.append(replace(node, name=f"{b.scope}/{node.op}-op{outputs[0]}", inputs=inputs, outputs=outputs))
    terms: list[Term] = []
    for index, kind in results.items():
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if b.shape(moved[index]) != tuple(dim.dim_value for dim in kind.shape.dim):
            raise ModelError(f"MindSpore Lite's converter gave its output the wrong shape {b.shape(moved[index])}")
        terms.append(Placed.plain(b, b.cast(moved[index], stored_type(dtype)), dtype))
    found = iter(terms)
    return [next(found) if name else np.empty(0) for name in call.node.output]
