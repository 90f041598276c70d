"""Finds the PyTorch module behind each node: in the newer exporter's metadata, or in the older one's node names."""

from __future__ import annotations

import re

import onnx

from mslite_train.compiler.lora import Modules, module_of_trace

_STATE_KEY = re.compile(r"^\w+: (?:PARAMETER|BUFFER) target='(.*)'(?: persistent=True)?$", re.MULTILINE)
_BATCH_NORM = re.compile(r"target=torch\.ops\.aten\.\w*batch_norm")
_LINEAR_CLASS = re.compile(r"Linear|Conv1D")
_FUSION_SUFFIX = re.compile(r"(/(?:MatMul|Gemm)(?:_\d+)?)/.*")  # ONNX Runtime's optimizer appends its rule's name.
# A linear module's call becomes a matmul, its bias, and whatever computes the shapes around them.
_LINEAR_OPERATORS = frozenset(
    {"MatMul", "Gemm", "Add", "Mul", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape", "Gather"}
    | {"Slice", "Concat", "Constant", "Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}
)


def _metadata(item: onnx.GraphProto | onnx.NodeProto, key: str) -> str:
    entries = getattr(item, "metadata_props", ())
    return next((str(entry.value) for entry in entries if entry.key.endswith(f".{key}")), "")


def _enclosing(node: onnx.NodeProto, key: str) -> list[str]:
    """The exporter's list has an entry for each module from the model inwards, and then one for the operator."""
    return re.findall(r"'([^']*)'", _metadata(node, key))[:-1]


def _module_path(node: onnx.NodeProto, producer: str) -> str | None:
    scopes = _enclosing(node, "name_scopes")
    if scopes[:1] == [""]:  # That is the model. A node that the exporter added by itself has a placeholder there.
        return scopes[-1].partition("@")[0]  # A module's second call is "name@1".
    if producer == "pytorch" and node.name.startswith("/"):
        return module_of_trace(_FUSION_SUFFIX.sub(r"\1", node.name).strip("/"))
    return None


def _could_be_in_a_linear_module(node: onnx.NodeProto) -> bool:
    if node.domain:  # An optimizer names a fused node after any of its parts.
        return True
    classes = _enclosing(node, "class_hierarchy")
    if classes and node.op_type in ("MatMul", "Gemm"):
        inherits_forward = "modules/linear.py" in _metadata(node, "stack_trace")
        return inherits_forward or bool(_LINEAR_CLASS.search(classes[-1].rpartition(".")[2]))
    return node.op_type in _LINEAR_OPERATORS


def modules_of(model: onnx.ModelProto) -> Modules:
    """Call after the constants have got their names back."""
    paths, not_linear, folded, model_class = {}, set(), set[str](), ""
    for node in model.graph.node:
        path = _module_path(node, model.producer_name)
        if path is None:
            continue
        paths[node.name.strip("/")] = path
        if not _could_be_in_a_linear_module(node):
            not_linear.add(path)
        if node.op_type in ("Conv", "ConvTranspose", "Gemm") and _BATCH_NORM.search(_metadata(node, "fx_node")):
            folded.update(node.input[1:])
        model_class = model_class or next(iter(_enclosing(node, "class_hierarchy")), "")
    state_keys = _STATE_KEY.findall(_metadata(model.graph, "graph_signature"))
    return Modules(paths, frozenset(not_linear), tuple(state_keys), tuple(sorted(folded)), model_class)
