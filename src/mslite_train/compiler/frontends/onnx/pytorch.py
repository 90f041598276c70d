"""What PyTorch's newer exporter notes: the parameters' names, and on each node the call that it came from."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np
import onnx

from mslite_train.arguments import listing
from mslite_train.compiler.frontends.onnx.call import Notes
from mslite_train.compiler.frontends.onnx.constants import PRODUCTS, Constants, metadata_of
from mslite_train.compiler.frontends.onnx.folded import sort_folded

_SIGNATURE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='(.*)'", re.MULTILINE)
# An argument that is neither a constant of the module nor a part of one.
_COMPUTED = re.compile(r"%(?![pbc]_|_?(view|reshape|permute|transpose|t|split|getitem|slice|select|chunk)(_\w+)?$).*")
_FX_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+).*?args = (.*)", re.DOTALL)


def signature_of(graph: onnx.GraphProto) -> list[tuple[str, str, str]]:
    """For each constant of the module: its argument, its kind and its name."""
    return _SIGNATURE.findall(metadata_of(graph).get("graph_signature", ""))


def from_metadata(constants: Constants, signature: list[tuple[str, str, str]]) -> tuple[set[str], set[str]]:
    """The parameters, and what was folded from some and is none."""
    targets = {f"%{argument}": name for argument, _, name in signature}
    declared = {name for _, kind, name in signature if kind == "PARAMETER"}
    parameters, readers = set(declared), Counter(name for node in constants.graph.node for name in node.input)
    computed: set[str] = set()  # A layer's weights that are a function of parameters, such as a masked one.
    for node in constants.graph.node:
        if call := _FX_CALL.search(metadata_of(node).get("fx_node", "")):
            constants.notes[node.output[0]] = _notes(node, call[1], call[2])
            arguments = re.findall(r"%\w+|None", call[2])
            if (
                node.op_type in PRODUCTS
                and "batch_norm" not in call[1]
                and arguments[1:]
                and _COMPUTED.fullmatch(arguments[1])
            ):
                computed.update(node.input[1:2])
            parameters |= _restore(constants, node, call[1], arguments, targets, readers)
    constants.lost |= _merged_split_biases(constants, declared)
    # The body of such a block is traced apart, and so has no line of the user's.
    blocks = (
        n for n in constants.graph.node if metadata_of(n).get("stack_trace", "").startswith('File "<eval_with_key>')
    )
    if inside := sorted(declared.intersection(name for node in blocks for name in node.input)):
        constants.cautions.append(
            f"{listing(inside, 3)} may be read under torch.no_grad(), which the file does not record. "
            "They train unless trainable= leaves them out."
        )
    kept, folded = sort_folded(constants, declared, computed)
    return parameters | kept, folded - parameters


def _merged_split_biases(constants: Constants, declared: set[str]) -> set[str]:
    """Cross-attention splits its weight and its bias at nodes without notes, and equal biases are stored once."""
    split = {node.input[0] for node in constants.graph.node if node.op_type == "Split" and node.input} & declared
    biases = {name.removesuffix("weight") + "bias" for name in split if name.endswith("weight")}
    return (biases & declared) - split


def _restore(
    constants: Constants,
    node: onnx.NodeProto,
    function: str,
    arguments: list[str],
    targets: dict[str, str],
    readers: Counter[str],
) -> set[str]:
    """Gives the node's constants their names back. Returns those that are parameters now, and were none."""
    given = [targets.get(argument) for argument in arguments]
    if function == "addmm":  # It takes the bias first.
        given = [*given[1:3], *given[:1]]
    if node.op_type.endswith("Normalization"):
        # A norm that has no scale or shift of its own gets ones and zeros, which may be stored as another's.
        for position, argument in enumerate([*arguments, "None", "None"][1 : min(len(node.input), 3)], 1):
            if argument == "None" or "group_norm" in function:
                constants.rename(node, position, f"{node.output[0]}:{position}")
    weight, bias = [*given, None, None, None][1:3]
    if "batch_norm" in function and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
        # The norm is folded into this layer, which so has a bias whether or not it had one.
        own = len(node.input) > 2 and readers[node.input[2]] == 1
        _set_bias(constants, node, node.input[2] if own else node.input[1].removesuffix("weight") + "bias")
        return set(node.input[1:])
    if function == "prelu" and node.op_type == "PRelu" and weight:
        constants.rename(node, 1, weight)
    elif function == "linear" and (found := constants.product_before(node)) and bias:
        constants.rename(node, found[1], bias)
        if weight:
            constants.untranspose(found[0], weight)
    elif function == "linear" and node.op_type == "MatMul" and weight:
        constants.untranspose(node, weight)
    else:
        for position, name in enumerate(given[: len(node.input)]):
            if name and node.input[position] in targets.values():
                constants.rename(node, position, name)
        if bias and node.op_type in ("Conv", "ConvTranspose", "Gemm") and len(node.input) == 2:
            _set_bias(constants, node, bias)
    return set()


def _number(arguments: str, position: int, keyword: str) -> float | None:
    """An argument of a call that is printed as `(%a, None, 0.5), kwargs = {name: 1})`."""
    listed, _, named = arguments.partition("), kwargs = ")
    given = re.findall(rf"\b{keyword}: ([^,}}]+)", named) or listed.split(", ")[position:]
    return float(given[0]) if given and re.fullmatch(r"[\d.]+(e-?\d+)?", given[0]) else None


def _notes(node: onnx.NodeProto, function: str, arguments: str) -> Notes:
    if (function, node.op_type) == ("embedding", "Gather"):
        row = _number(arguments, 2, "padding_idx")
        return Notes(padding_rows={} if row is None else {0: int(row)})
    if node.op_type == "BatchNormalization":
        return Notes(training="batch_norm" in function and "True" in arguments.split(", "))
    if function == "scaled_dot_product_attention" and node.op_type in ("Dropout", "Attention"):
        return Notes(dropout=_number(arguments, 4, "dropout_p") or 0.0)
    if (function, node.op_type) == ("scaled_dot_product_attention", "Where"):
        return Notes(attention=True)
    return Notes(detached=(function, node.op_type) == ("detach", "Identity"))


def _set_bias(constants: Constants, node: onnx.NodeProto, name: str) -> None:
    if len(node.input) > 2:
        constants.rename(node, 2, name)
    elif (weight := constants.arrays.get(node.input[1])) is not None and node.op_type != "ConvTranspose":
        by_column = node.op_type == "Gemm" and not any(a.name == "transB" and a.i for a in node.attribute)
        constants.arrays.setdefault(name, np.zeros(weight.shape[by_column], np.float32))
        node.input.append(name)
