"""Finds the PyTorch module that each ONNX node came from, so that LoRA's targets can name modules as peft's do.

PyTorch's newer exporter says so in each node's metadata, and the older one in the node's name.
"""

from __future__ import annotations

import re

import onnx

from mslite_train.compiler.frontends.onnx.constants import LAYERS_WITH_BIAS_INPUT
from mslite_train.compiler.lora import TorchModules, module_path_of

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


def _enclosing_modules(node: onnx.NodeProto, key: str) -> list[str]:
    """Return the paths or the classes of the modules around the node, from the model inwards."""
    return re.findall(r"'([^']*)'", _metadata(node, key))[:-1]  # The last entry of the list is the operator.


def _module_path(node: onnx.NodeProto, producer: str) -> str | None:
    """Return the dotted path of the innermost module around the node, or None if the file does not tell."""
    scopes = _enclosing_modules(node, "name_scopes")
    # The model itself has the empty path. A node that the exporter added by itself has a placeholder there.
    if scopes and scopes[0] == "":
        return scopes[-1].partition("@")[0]  # A module's second call is "name@1".
    if producer == "pytorch" and node.name.startswith("/"):
        return module_path_of(_FUSION_SUFFIX.sub(r"\1", node.name).strip("/"))
    return None


def _could_be_in_a_linear_module(node: onnx.NodeProto) -> bool:
    if node.domain:  # An optimizer names a fused node after any of its parts.
        return True
    classes = _enclosing_modules(node, "class_hierarchy")
    if classes and node.op_type in ("MatMul", "Gemm"):
        inherits_forward = "modules/linear.py" in _metadata(node, "stack_trace")
        return inherits_forward or bool(_LINEAR_CLASS.search(classes[-1].rpartition(".")[2]))
    return node.op_type in _LINEAR_OPERATORS


def modules_of(model: onnx.ModelProto) -> TorchModules:
    """Return what the file says of its modules. The constants must have got their names back by now."""
    paths = {}
    not_linear = set()
    weights_with_folded_norm = set[str]()
    model_class = ""
    for node in model.graph.node:
        path = _module_path(node, model.producer_name)
        if path is None:
            continue
        paths[node.name.strip("/")] = path
        if not _could_be_in_a_linear_module(node):
            not_linear.add(path)
        if node.op_type in LAYERS_WITH_BIAS_INPUT and _BATCH_NORM.search(_metadata(node, "fx_node")):
            weights_with_folded_norm.update(node.input[1:])
        if not model_class:
            classes = _enclosing_modules(node, "class_hierarchy")
            model_class = classes[0] if classes else ""
    state_keys = _STATE_KEY.findall(_metadata(model.graph, "graph_signature"))
    return TorchModules(
        paths, frozenset(not_linear), tuple(state_keys), tuple(sorted(weights_with_folded_norm)), model_class
    )
