"""Finds the parameters of a file from PyTorch's newer exporter, and gives them their names back, by its metadata.

The graph's signature lists the module's parameters and buffers. Each node has the call of the FX graph that it came
from, as text: `... target=torch.ops.aten.linear.default](args = (%x, %p_fc_weight, %p_fc_bias), kwargs = {})`.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import onnx

from mslite_train.arguments import format_items
from mslite_train.compiler.frontends.onnx.call import Hints, int_attribute
from mslite_train.compiler.frontends.onnx.constants import (
    LAYERS_WITH_BIAS_INPUT,
    LINEAR_LAYERS,
    Constants,
    metadata_of,
)
from mslite_train.compiler.frontends.onnx.pytorch_folding import classify_folded
from mslite_train.errors import Option

_SIGNATURE_LINE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*)'", re.MULTILINE)
# An argument that is neither a constant of the module nor a part of one.
_COMPUTED_ARGUMENT = re.compile(
    r"%(?![pbc]_|_?(view|reshape|permute|transpose|t|split|getitem|slice|select|chunk)(_\w+)?$).*"
)
_FX_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+).*?args = (.*)", re.DOTALL)


class SignatureEntry(NamedTuple):
    """One constant of the PyTorch module."""

    placeholder: str  # Its name in the FX graph, such as "p_fc_weight".
    kind: str
    name: str  # Its name in the module, such as "fc.weight".


class _FxCall(NamedTuple):
    function: str
    argument_text: str  # Such as `(%a, None, 0.5), kwargs = {name: 1})`.

    def tensor_arguments(self) -> list[str]:
        """Return the arguments that are tensors or None. In a layer's call those are the input, weight and bias."""
        return re.findall(r"%\w+|None", self.argument_text)

    def number_argument(self, position: int, keyword: str) -> float | None:
        """Return an argument that is given by position or by keyword, if it is a number that is not negative."""
        positional, _, keywords = self.argument_text.partition("), kwargs = ")
        texts = re.findall(rf"\b{keyword}: ([^,}}]+)", keywords) or positional.split(", ")[position:]
        return float(texts[0]) if texts and re.fullmatch(r"[\d.]+(e-?\d+)?", texts[0]) else None


def signature_of(graph: onnx.GraphProto) -> list[SignatureEntry]:
    """Return the module's constants. The list is empty for a file from any other exporter."""
    text = metadata_of(graph).get("graph_signature", "")
    return [SignatureEntry(*fields) for fields in _SIGNATURE_LINE.findall(text)]


def declared_parameters(signature: list[SignatureEntry]) -> set[str]:
    return {entry.name for entry in signature if entry.kind == "PARAMETER"}


def find_parameters(constants: Constants, signature: list[SignatureEntry]) -> tuple[set[str], set[str]]:
    """Return the parameters, and the constants that were folded from some and cannot train.

    On the way it restores the names of weights, and adds each node's hints.
    """
    names_by_argument = {f"%{entry.placeholder}": entry.name for entry in signature}
    declared = declared_parameters(signature)
    parameters = set(declared)
    read_counts = Counter(name for node in constants.graph.node for name in node.input)
    computed_weights: set[str] = set()  # A layer's weights that are a function of parameters, such as a masked one.
    for node in constants.graph.node:
        match = _FX_CALL.search(metadata_of(node).get("fx_node", ""))
        if not match:
            continue
        call = _FxCall(match[1], match[2])
        constants.hints[node.output[0]] = _hints_from(node, call)
        if "batch_norm" in call.function and node.op_type in LAYERS_WITH_BIAS_INPUT:
            _name_bias_of_folded_norm(constants, node, read_counts)
            parameters.update(node.input[1:])
            continue
        if _has_computed_weight(node, call):
            computed_weights.update(node.input[1:2])
        if node.op_type.endswith("Normalization"):
            _separate_default_affine(constants, node, call)
        _restore_names(constants, node, call, names_by_argument)
    constants.lost_parameters |= _merged_split_biases(constants, declared)
    _warn_of_no_grad_blocks(constants, declared)
    trainable, fixed = classify_folded(constants, declared, computed_weights)
    return parameters | trainable, fixed - parameters


def _hints_from(node: onnx.NodeProto, call: _FxCall) -> Hints:
    if call.function == "embedding" and node.op_type == "Gather":
        row = call.number_argument(2, "padding_idx")
        return Hints(padding_rows={} if row is None else {0: int(row)})
    if node.op_type == "BatchNormalization":
        return Hints(training="batch_norm" in call.function and "True" in call.argument_text.split(", "))
    if call.function == "scaled_dot_product_attention" and node.op_type in ("Dropout", "Attention"):
        return Hints(dropout_rate=call.number_argument(4, "dropout_p") or 0.0)
    if call.function == "scaled_dot_product_attention" and node.op_type == "Where":
        return Hints(in_attention=True)
    return Hints(detached=call.function == "detach" and node.op_type == "Identity")


def _has_computed_weight(node: onnx.NodeProto, call: _FxCall) -> bool:
    if node.op_type not in LINEAR_LAYERS or "batch_norm" in call.function:
        return False
    arguments = call.tensor_arguments()
    return len(arguments) > 1 and bool(_COMPUTED_ARGUMENT.fullmatch(arguments[1]))


def _name_bias_of_folded_norm(constants: Constants, layer: onnx.NodeProto, read_counts: Counter[str]) -> None:
    """Give a layer into which a batch norm was folded a bias of its own, whether or not it had one."""
    has_own_bias = len(layer.input) > 2 and read_counts[layer.input[2]] == 1
    _set_bias(constants, layer, layer.input[2] if has_own_bias else layer.input[1].removesuffix("weight") + "bias")


def _separate_default_affine(constants: Constants, norm: onnx.NodeProto, call: _FxCall) -> None:
    """Rename the ones and zeros of a norm that has no scale or shift. They may be stored as another norm's weights.

    A group norm is exported as such an instance norm, with its own scale and shift after it.
    """
    arguments = call.tensor_arguments()
    for position in range(1, min(len(norm.input), 3)):
        is_absent = position >= len(arguments) or arguments[position] == "None"
        if is_absent or "group_norm" in call.function:
            constants.rename_input(norm, position, f"{norm.output[0]}:{position}")


def _restore_names(
    constants: Constants, node: onnx.NodeProto, call: _FxCall, names_by_argument: dict[str, str]
) -> None:
    """Make the node read its constants under the names that the call has, and give it back a bias that was dropped."""
    names = [names_by_argument.get(argument) for argument in call.tensor_arguments()]
    if call.function == "addmm":  # It takes the bias first.
        names = [*names[1:3], *names[:1]]
    weight = names[1] if len(names) > 1 else None
    bias = names[2] if len(names) > 2 else None
    bias_add = constants.match_bias_add(node) if call.function == "linear" else None
    if call.function == "prelu" and node.op_type == "PRelu" and weight:
        constants.rename_input(node, 1, weight)
    elif bias_add and bias:
        constants.rename_input(node, bias_add.bias_position, bias)
        if weight:
            constants.untranspose_weight(bias_add.layer, weight)
    elif call.function == "linear" and node.op_type == "MatMul" and weight:
        constants.untranspose_weight(node, weight)
    else:
        for position, name in enumerate(names[: len(node.input)]):
            if name and node.input[position] in names_by_argument.values():  # It may read an equal one in its place.
                constants.rename_input(node, position, name)
        if bias and node.op_type in LAYERS_WITH_BIAS_INPUT and len(node.input) == 2:
            _set_bias(constants, node, bias)


def _set_bias(constants: Constants, layer: onnx.NodeProto, name: str) -> None:
    """Rename the layer's bias, or give it one of zeros under that name."""
    if len(layer.input) > 2:
        constants.rename_input(layer, 2, name)
        return
    weight = constants.arrays.get(layer.input[1])
    if weight is not None and layer.op_type != "ConvTranspose":
        output_axis = 1 if layer.op_type == "Gemm" and not int_attribute(layer, "transB") else 0
        constants.arrays.setdefault(name, np.zeros(weight.shape[output_axis], np.float32))
        layer.input.append(name)


def _merged_split_biases(constants: Constants, declared: set[str]) -> set[str]:
    """Return the biases of cross-attention that were merged with an equal one, and cannot be restored.

    It splits its weight and its bias at nodes that have no metadata. A bias that no Split reads was merged.
    """
    split = {node.input[0] for node in constants.graph.node if node.op_type == "Split" and node.input} & declared
    biases = {name.removesuffix("weight") + "bias" for name in split if name.endswith("weight")}
    return (biases & declared) - split


def _warn_of_no_grad_blocks(constants: Constants, declared: set[str]) -> None:
    # The body of such a block is traced apart, so its stack trace has no line of the user's.
    nodes_in_blocks = [
        node
        for node in constants.graph.node
        if metadata_of(node).get("stack_trace", "").startswith('File "<eval_with_key>')
    ]
    if parameters := sorted(declared.intersection(name for node in nodes_in_blocks for name in node.input)):
        constants.cautions.append(
            f"{format_items(parameters, 3)} may be read under torch.no_grad(), which the file does not record. "
            f"They train unless {Option.TRAINABLE} leaves them out."
        )
