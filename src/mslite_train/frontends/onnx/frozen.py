"""What an ONNX file's parameters keep fixed in training, where no exporter's note says so."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mslite_train.frontends.fixed import frozen_by_default, padding_row
from mslite_train.frontends.onnx.constants import FOLDED, PRODUCTS, Constants, kind_of
from mslite_train.ir import Array, Role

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
            row = padding_row(constants.arrays[name]) if constants.roles.get(name) is Role.PARAMETER else None
            if row is not None:
                rows[position] = row
        table = constants.source_of(node.input[0], "Transpose")
        if "lora_" in labels.get(table, table):  # An embedding's adapter starts as zeros, and has its base's padding.
            rows = by_indices.get(node.input[1], {})
        if rows:
            by_indices[node.input[1]] = rows
            constants.notes[node.output[0]] = replace(constants.notes_of(node), padding_rows=rows)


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
