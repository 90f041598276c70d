"""What an ONNX file's parameters keep fixed in training, where no exporter's note says so."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from mslite_train.compiler.frontends.fixed import frozen_by_default, padding_row
from mslite_train.compiler.frontends.onnx.call import array_of
from mslite_train.compiler.frontends.onnx.constants import FOLDED, PRODUCTS, Constants, kind_of
from mslite_train.compiler.ir import Array, Role

_TABLES = {"Gather": (0,), "EmbedLayerNormalization": (2, 3, 4)}
_BASE = "/base_layer"


def frozen_of(constants: Constants, *, quantized: bool) -> frozenset[str]:
    parameters = {name: constants.arrays[name] for name, role in constants.roles.items() if role is Role.PARAMETER}
    masks = {name for name, array in parameters.items() if _is_causal_mask(array)}
    masks -= constants.of_layers() if masks else set()
    biases, labels = _biases(constants), _lost_names(constants)
    return frozen_by_default(parameters, quantized=quantized, biases=biases, labels=labels) | masks


def mark_padding_rows(constants: Constants) -> None:
    """The newer exporter's notes say which row it is, or that there is none."""
    lookups = [
        node
        for node in constants.nodes()
        if node.op_type in _TABLES
        and constants.notes_of(node).padding_rows is None
        and not any(attribute.name == "axis" and attribute.i for attribute in node.attribute)
    ]
    labels, by_indices = _lost_names(constants) if lookups else {}, dict[str, dict[int, int]]()
    for node in lookups:
        rows = {}
        for position in (at for at in _TABLES[node.op_type] if at < len(node.input)):
            name = constants.source_of(node.input[position], "Identity", "Cast")
            is_parameter = constants.roles.get(name) is Role.PARAMETER
            row = padding_row(constants.arrays[name], node.name) if is_parameter else None
            if row is not None:
                rows[position] = row
        table = constants.source_of(node.input[0], "Transpose")
        if "lora_" in labels.get(table, table):  # An embedding's adapter starts as zeros, and has its base's padding.
            rows = by_indices.get(node.input[1], {})
        if rows:
            by_indices[node.input[1]] = rows
            constants.notes[node.output[0]] = replace(constants.notes_of(node), padding_rows=rows)


def mark_held_norms(constants: Constants) -> None:
    """A batch norm in eval mode was held so on purpose if the rest of its PyTorch net is in training mode.

    A net that is in eval mode throughout was only exported so, and trains as it would after `train()`.
    """
    norms = [node for node in constants.nodes() if node.op_type == "BatchNormalization"]
    held = [node for node in norms if not _uses_batch_statistics(constants, node)]
    if len(held) < len(norms) or any(_drops_values(constants, node) for node in constants.nodes()):
        for node in held:
            constants.notes[node.output[0]] = replace(constants.notes_of(node), fixed_statistics=True)


def _uses_batch_statistics(constants: Constants, norm: onnx.NodeProto) -> bool:
    """Before opset 14, only its further outputs tell. The newer exporter tells only in its notes."""
    is_set = any(attribute.name == "training_mode" and attribute.i for attribute in norm.attribute)
    return is_set or len(norm.output) > 1 or constants.notes_of(norm).training


def _drops_values(constants: Constants, node: onnx.NodeProto) -> bool:
    if node.op_type != "Dropout" or len(node.input) < 3:
        return False
    mode = constants.source_of(node.input[2], "Identity", "Cast")
    source = constants.producers.get(mode)
    if source and source.op_type == "Constant" and source.attribute[0].HasField("t"):
        return bool(array_of(source.attribute[0].t).any())
    return bool(np.any(constants.arrays.get(mode, False)))


def _biases(constants: Constants) -> Iterator[tuple[str, str]]:
    for node in constants.nodes():
        if kind_of(node) in PRODUCTS and len(node.input) > 2:
            yield node.input[1], node.input[2]
        elif found := constants.product_before(node):
            product, position = found
            yield product.input[1], node.input[position]


def _is_causal_mask(array: Array) -> bool:
    square = np.squeeze(array)
    if square.ndim != 2 or not square.shape[0] == square.shape[1] > 2 or square[0, -1] + square[-1, 0] != 1:
        return False
    lower = np.tri(len(square), dtype=bool)
    return any(np.array_equal(square, mask) for mask in (lower, ~lower, lower.T, ~lower.T))


def _lost_names(constants: Constants) -> dict[str, str]:
    """For the weights of peft's that an exporter has numbered, a name like the one that they had.

    The older exporter names a node by its modules, but leaves out dicts such as `lora_A` and `modules_to_save`. Their
    entries remain, which are named after the adapter.
    """
    nodes = [*constants.nodes()]
    adapted = tuple({node.name.partition(_BASE)[0] + "/" for node in nodes if _BASE in node.name} - {"/"})
    adapter_names, labels = {"default"}, {}
    inside = {node.name for node in nodes if node.name.startswith(adapted) and _BASE not in node.name}
    for name in inside:
        scope = next(scope for scope in adapted if name.startswith(scope))
        adapter_names.update(_modules_in(name.removeprefix(scope))[:1])
    for node in nodes if adapted else ():
        for name in (name for name in node.input if name in constants.arrays and FOLDED.fullmatch(name)):
            if node.name in inside:
                labels[name] = "lora_A"
            elif adapter_names.intersection(_modules_in(node.name)):
                labels[name] = f"modules_to_save.{name}"
    return labels | constants.origins


def _modules_in(node_name: str) -> list[str]:
    """Without the numbers that tell the calls of one module apart."""
    return [re.sub(r"_\d+$", "", part) for part in node_name.split("/")[:-1]]
