"""Guesses what an ONNX model keeps fixed in training, where no metadata of an exporter says so.

That is whole parameters, the padding rows of embeddings, and the running statistics of batch norms in eval mode.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import onnx

from mslite_train.compiler.frontends.frozen_weights import find_padding_row, frozen_by_default
from mslite_train.compiler.frontends.onnx.call import int_attribute
from mslite_train.compiler.frontends.onnx.constants import (
    GENERATED_NAME,
    LINEAR_LAYERS,
    Constants,
    constant_node_data,
    layer_type,
)
from mslite_train.compiler.ir import Array, Role

_TABLE_POSITIONS = {"Gather": (0,), "EmbedLayerNormalization": (2, 3, 4)}  # The inputs that may be embedding tables.
_BASE_LAYER = "/base_layer"  # In a node's name, peft's wrapper around a layer that has an adapter.


def find_frozen_parameters(constants: Constants, *, quantized: bool) -> frozenset[str]:
    """Return the names of the parameters that train only if the user asks for them."""
    parameters = {name: constants.arrays[name] for name, role in constants.roles.items() if role is Role.PARAMETER}
    masks = {name for name, array in parameters.items() if _is_causal_mask(array)}
    if masks:
        masks -= constants.find_layer_weights()
    biases = _weights_and_biases(constants)
    original_names = _guess_original_names(constants)
    windows = {name for node in constants.nodes() if node.op_type == "STFT" for name in node.input[2:3]}
    fixed = masks | windows.intersection(parameters)
    return frozen_by_default(parameters, quantized=quantized, biases=biases, original_names=original_names) | fixed


def mark_padding_rows(constants: Constants) -> None:
    """Add a hint to each embedding lookup whose table has a padding row.

    It leaves the lookups for which PyTorch's newer exporter has said which row it is, or that there is none.
    """
    lookups = [
        node
        for node in constants.nodes()
        if node.op_type in _TABLE_POSITIONS
        and constants.hints_of(node).padding_rows is None
        and not int_attribute(node, "axis")
    ]
    if not lookups:
        return
    original_names = _guess_original_names(constants)
    rows_by_indices: dict[str, dict[int, int]] = {}
    for node in lookups:
        rows = _padding_rows_of(constants, node)
        table = constants.trace_back(node.input[0], "Transpose")
        if "lora_" in original_names.get(table, table):
            # An embedding's adapter starts as zeros. It has the padding row of its base, which reads the same indices.
            rows = rows_by_indices.get(node.input[1], {})
        if rows:
            rows_by_indices[node.input[1]] = rows
            constants.add_hints(node, padding_rows=rows)


def _padding_rows_of(constants: Constants, lookup: onnx.NodeProto) -> dict[int, int]:
    rows = {}
    for position in _TABLE_POSITIONS[lookup.op_type]:
        if position >= len(lookup.input):
            continue
        name = constants.trace_back(lookup.input[position], "Identity", "Cast")
        if constants.roles.get(name) is Role.PARAMETER:
            row = find_padding_row(constants.arrays[name], lookup.name)
            if row is not None:
                rows[position] = row
    return rows


def mark_fixed_statistics(constants: Constants) -> None:
    """Add a hint to each batch norm that is in eval mode while the rest of its PyTorch model is in training mode.

    That was done on purpose. A model that is in eval mode throughout was only exported so, and trains as it would
    after `train()`.
    """
    norms = [node for node in constants.nodes() if node.op_type == "BatchNormalization"]
    eval_norms = [node for node in norms if not _uses_batch_statistics(constants, node)]
    if len(eval_norms) < len(norms) or any(_is_active_dropout(constants, node) for node in constants.nodes()):
        for node in eval_norms:
            constants.add_hints(node, fixed_statistics=True)


def _uses_batch_statistics(constants: Constants, norm: onnx.NodeProto) -> bool:
    # Before opset 14, only its further outputs tell. PyTorch's newer exporter tells only in its metadata.
    return bool(int_attribute(norm, "training_mode")) or len(norm.output) > 1 or constants.hints_of(norm).training


def _is_active_dropout(constants: Constants, node: onnx.NodeProto) -> bool:
    if node.op_type != "Dropout" or len(node.input) < 3:
        return False
    mode_name = constants.trace_back(node.input[2], "Identity", "Cast")
    training_mode = constant_node_data(constants.producers.get(mode_name))
    if training_mode is None:
        training_mode = constants.arrays.get(mode_name)
    return training_mode is not None and bool(training_mode.any())


def _weights_and_biases(constants: Constants) -> Iterator[tuple[str, str]]:
    for node in constants.nodes():
        if layer_type(node) in LINEAR_LAYERS and len(node.input) > 2:
            yield node.input[1], node.input[2]
        elif bias_add := constants.match_bias_add(node):
            yield bias_add.layer.input[1], node.input[bias_add.bias_position]


def _is_causal_mask(array: Array) -> bool:
    """Whether it is a square matrix with ones in one triangle and zeros in the other."""
    matrix = np.squeeze(array)
    if matrix.ndim != 2 or not matrix.shape[0] == matrix.shape[1] > 2 or matrix[0, -1] + matrix[-1, 0] != 1:
        return False
    lower = np.tri(len(matrix), dtype=bool)
    return any(np.array_equal(matrix, mask) for mask in (lower, ~lower, lower.T, ~lower.T))


def _guess_original_names(constants: Constants) -> dict[str, str]:
    """Return, for each weight that an exporter has renamed, a name that tells whether it is one of peft's adapters."""
    return _guess_adapter_names(constants) | constants.folded_from


def _guess_adapter_names(constants: Constants) -> dict[str, str]:
    """Find the adapters' weights that PyTorch's older exporter has numbered, by the names of the nodes that read them.

    That exporter names a node by its modules, but leaves out dicts such as `lora_A` and `modules_to_save`. Their
    entries remain, which are named after the adapter: "/fc/default/MatMul" stands beside "/fc/base_layer/MatMul".
    """
    nodes = list(constants.nodes())
    wrappers = tuple({node.name.partition(_BASE_LAYER)[0] + "/" for node in nodes if _BASE_LAYER in node.name} - {"/"})
    if not wrappers:
        return {}
    adapter_nodes = {node.name for node in nodes if node.name.startswith(wrappers) and _BASE_LAYER not in node.name}
    adapter_names = {"default"}
    for node_name in adapter_nodes:
        wrapper = next(wrapper for wrapper in wrappers if node_name.startswith(wrapper))
        adapter_names.update(_modules_in(node_name.removeprefix(wrapper))[:1])
    guesses = {}
    for node in nodes:
        for name in node.input:
            if name not in constants.arrays or not GENERATED_NAME.fullmatch(name):
                continue
            if node.name in adapter_nodes:
                guesses[name] = "lora_A"
            elif adapter_names.intersection(_modules_in(node.name)):
                guesses[name] = f"modules_to_save.{name}"
    return guesses


def _modules_in(node_name: str) -> list[str]:
    """Return the modules in a node's name, without the numbers that tell the calls of one module apart."""
    return [re.sub(r"_\d+$", "", part) for part in node_name.split("/")[:-1]]
