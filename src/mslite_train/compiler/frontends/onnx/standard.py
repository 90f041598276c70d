"""What the ONNX standard says of its operators, as the onnx package has it: opsets, schemas and definitions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import onnx
from onnx import defs, helper

from mslite_train.compiler.frontends.onnx.call import Call, OnnxValue
from mslite_train.compiler.ir import Value, require
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.errors import ModelError

Attributes: TypeAlias = Mapping[str, onnx.AttributeProto]
Schema: TypeAlias = Any  # It is an OpSchema, whose type stubs lack half of it.

DOMAINS = ("", "ai.onnx")
NEWEST_OPSET = 29  # The rules were checked against the standard up to this one.


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = 0) -> int:
    """Return the opset of the standard's operators in a model or a function. Raises ModelError if it is unknown."""
    opset = max((entry.version for entry in imports if entry.domain in DOMAINS), default=default)
    require(opset, "it has none of ONNX's own operators")
    newest = min(NEWEST_OPSET, defs.onnx_opset_version())
    advice = "" if newest == NEWEST_OPSET else ", or a newer onnx package"
    require(1 <= opset <= newest, f"it has opset {opset}, and needs one from 1 to {newest}{advice}")
    return opset


@cache
def schema_of(op_type: str, opset: int) -> Schema:
    try:
        return defs.get_schema(op_type, opset)
    except defs.SchemaError:
        raise ModelError(f"opset {opset} has no such operator") from None


@cache
def default_attributes(op_type: str, opset: int) -> dict[str, onnx.AttributeProto]:
    attributes = schema_of(op_type, opset).attributes
    return {name: attribute.default_value for name, attribute in attributes.items() if attribute.default_value.type}


def check_node(schema: Schema, node: onnx.NodeProto, attributes: Attributes) -> None:
    """Raise ModelError unless the node has the inputs, outputs and attributes that its schema allows."""
    fits = schema.min_input <= len(node.input) <= schema.max_input and len(node.output) <= schema.max_output
    require(fits, f"it has {len(node.input)} inputs and {len(node.output)} outputs")
    declared = schema.attributes
    for name, attribute in attributes.items():
        require(name in declared, f"it has the unknown attribute {name!r}")
        require(attribute.type == declared[name].type.value, f"its attribute {name!r} has the wrong type")
    for name, declaration in declared.items():
        require(name in attributes or not declaration.required, f"it lacks the attribute {name!r}")


def function_body(schema: Schema, call: Call, inputs: Sequence[OnnxValue | None]) -> onnx.FunctionProto:
    """Return the function by which the standard defines the operator in terms of others. It may depend on the call."""
    body = onnx.FunctionProto()
    if schema.has_function:
        version = _closest_version(schema.function_opset_versions, call.opset)
        body.ParseFromString(schema.get_function_with_opset_version(version))
        return body
    require(schema.has_context_dependent_function, "the operator is not supported")
    node = helper.make_node(call.node.op_type, call.node.input, call.node.output)
    for name, attribute in call.attributes.items():
        node.attribute.add().CopyFrom(attribute)
        node.attribute[-1].name = name  # An attribute that refers to the caller's has the caller's name for it.
    version = _closest_version(schema.context_dependent_function_opset_versions, call.opset)
    input_types = [_type_proto(x).SerializeToString() for x in inputs]
    body.ParseFromString(
        schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), input_types)
    )
    require(body.node, "the standard does not define it for these inputs")
    return body


def _closest_version(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type_proto(x: OnnxValue | None) -> onnx.TypeProto:
    if isinstance(x, Value):
        shape = [None if is_dynamic(size) else size for size in x.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
    return onnx.TypeProto()
