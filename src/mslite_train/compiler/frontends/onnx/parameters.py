"""Tells the parameters of an ONNX graph from its other constants, and undoes what exporters do to them.

ONNX itself does not mark parameters. Exporters store equal ones once, transpose dense weights under a new name, drop
biases that are zero, and fold what is computed from constants. PyTorch's newer exporter leaves metadata that lists the
parameters. For any other file they are guessed here, from names, values and the nodes that read them.
"""

from __future__ import annotations

import re
from collections import Counter

import numpy as np
import onnx

from mslite_train.arguments import format_items
from mslite_train.compiler.frontends.common import is_additive_mask
from mslite_train.compiler.frontends.merged_weights import NodeInputs, find_needed_copies
from mslite_train.compiler.frontends.onnx import fused, genai_builder, hoisting, pytorch_metadata, tf2onnx
from mslite_train.compiler.frontends.onnx.constants import GENERATED_NAME, Constants, constant_node_data
from mslite_train.compiler.frontends.onnx.fused_attention import find_rotary_tables
from mslite_train.compiler.ir import Array, Role

_BUFFER_NAME = re.compile(r"(.*[._])?(mean|std|var|mask|pe|eps|inv_freq)")
# PyTorch's newer exporter names a constant that it has folded after the function that gave it.
_FUNCTION_NAME = re.compile(
    r"_?(add|sub|mul|div|neg|exp|log|pow|sqrt|rsqrt|sin|cos|cat|stack|embedding|expand|repeat|view|reshape|permute|t"
    r"|transpose|unsqueeze|squeeze|slice|select|index|clone|to_copy|where|masked_fill|tri[lu]|full|ones|zeros|arange"
    r"|matmul|linear|sigmoid|softmax|upsample_\w+?)(_\d+)?"
)


def classify_constants(model: onnx.ModelProto, arrays: dict[str, Array]) -> Constants:
    """Give each constant its role. `arrays` has the initializers, and it and the model's nodes are edited in place."""
    producer = model.producer_name
    signature = pytorch_metadata.signature_of(model.graph)
    initializers = set(arrays)
    hoisted, roles_in_functions = _hoist_weights(model, arrays, signature)
    constants = Constants(model.graph, arrays, inline=arrays.keys() - initializers)
    # PyTorch's older exporter traces the model, and names each node by the path of its module.
    is_traced = producer == "pytorch" and any(node.name.startswith("/") for node in model.graph.node)

    if producer == genai_builder.PRODUCER_NAME:
        genai_builder.restore_weight_names(constants)
    if signature:
        parameters, buffers = pytorch_metadata.find_parameters(constants, signature)
    else:
        _restore_merged_names(constants, is_traced=is_traced)
        _untranspose_weights(constants, is_traced=is_traced)
        parameters, buffers = _guess_parameters(constants, is_traced=is_traced, from_pytorch=producer == "pytorch")
        parameters |= hoisted & constants.find_layer_weights()
        # Stored files of earlier releases lack a numbered bias that its layer reads through a reshape.
        reshaped = {node.input[0] for node in constants.nodes() if node.op_type in ("Reshape", "Unsqueeze")}
        constants.inline |= {name for name in reshaped & parameters if GENERATED_NAME.fullmatch(name)}

    constants.roles = dict.fromkeys(buffers, Role.BUFFER)
    constants.roles |= dict.fromkeys(parameters - find_rotary_tables(model.graph), Role.PARAMETER)
    if producer == "tf2onnx":
        tf2onnx.restore_keras_model(constants)
    _mark_statistics(constants)
    constants.roles |= roles_in_functions
    constants.roles = {
        name: role
        for name, role in constants.roles.items()
        if name in arrays and arrays[name].dtype.kind == "f" and arrays[name].size
    }

    # Both of PyTorch's exporters tell merged weights from shared ones. ONNX Runtime's optimizer, which lists its own
    # domains in the file, drops the nodes by which the older one does.
    is_optimized = is_traced and any(entry.domain == fused.DOMAIN for entry in model.opset_import)
    if is_optimized or not (signature or is_traced):
        _separate_merged_weights(constants)
    if is_optimized:
        _warn_of_shared_parameters(constants, parameters)
    return constants


def _hoist_weights(
    model: onnx.ModelProto, arrays: dict[str, Array], signature: list[pytorch_metadata.SignatureEntry]
) -> tuple[set[str], dict[str, Role]]:
    """Move all weights into `arrays`. Return those from Constant nodes, and the roles of those from functions."""
    if model.producer_name == "mslite-train":  # This package's exports have only literals in Constant nodes.
        return set(), {}
    hoisting.hoist_subgraph_initializers(model.graph, arrays)
    if signature:
        return hoisting.hoist_constant_nodes(model, arrays, pytorch_metadata.declared_parameters(signature)), {}
    hoisted = hoisting.hoist_constant_nodes(model, arrays, declared=None)
    return hoisted, hoisting.hoist_from_functions(model, arrays)


def _restore_merged_names(constants: Constants, *, is_traced: bool) -> None:
    """Make a constant of each Identity that stands for a merged parameter.

    PyTorch's older exporter stores equal parameters once, and gives each other one an Identity under its own name.
    """
    nodes = constants.graph.node
    for index, node in reversed(list(enumerate(nodes))):
        if node.op_type != "Identity" or not node.input:
            continue
        array = constants.arrays.get(node.input[0])
        if array is not None and (is_traced or len(np.unique(array)) == 1):
            constants.arrays[node.output[0]] = array
            del nodes[index]


def _untranspose_weights(constants: Constants, *, is_traced: bool) -> None:
    """Give the weights of MatMul nodes their names back, where a tied weight or the layer's bias tells them."""
    arrays = constants.arrays
    for node in constants.graph.node:
        if node.op_type != "MatMul":
            continue
        weight = node.input[-1]
        if is_traced and weight in arrays and GENERATED_NAME.fullmatch(weight):
            original = constants.find_untransposed(weight)
            if original:
                constants.untranspose_weight(node, original)
        match = re.search(r"(.+)_transposed$", weight)  # Optimum names a tied head so.
        if match and match[1] in arrays:
            constants.untranspose_weight(node, match[1])
    for node in constants.graph.node:
        bias_add = constants.match_bias_add(node)
        if not bias_add or bias_add.layer.op_type != "MatMul":
            continue
        weight = bias_add.layer.input[1]
        bias = node.input[bias_add.bias_position]
        if weight in arrays and bias.endswith("bias") and GENERATED_NAME.fullmatch(weight):
            constants.untranspose_weight(bias_add.layer, bias.removesuffix("bias") + "weight")


def _guess_parameters(constants: Constants, *, is_traced: bool, from_pytorch: bool) -> tuple[set[str], set[str]]:
    """Return the parameters, and the constants that may have been folded from some, which become buffers."""
    arrays = constants.arrays
    floats = {name for name, array in arrays.items() if array.dtype.kind == "f" and np.isfinite(array).all()}
    layer_weights = {name for name in floats & constants.find_layer_weights() if "Constant_" not in name}
    generated = {name for name in floats if GENERATED_NAME.fullmatch(name)}
    if from_pytorch and not is_traced:
        generated |= {name for name in floats if _FUNCTION_NAME.fullmatch(name)}
    named_by_author = {
        name
        for name in floats - generated
        if (arrays[name].ndim or is_traced) and not _BUFFER_NAME.fullmatch(name) and not is_additive_mask(arrays[name])
    }
    return layer_weights | named_by_author, {name for name in generated if arrays[name].size > 1}


def _mark_statistics(constants: Constants) -> None:
    """Mark the running statistics of batch norms. Training writes to them, so they must not be shared literals."""
    for node in constants.nodes():
        if node.op_type != "BatchNormalization":
            continue
        for name in node.input[3:]:
            constants.roles[name] = Role.STATISTIC
            if name in constants.arrays or name not in constants.producers:
                continue
            producer = constants.producers[name]
            array = constant_node_data(producer)
            if array is not None:
                constants.arrays[name] = array
                producer.output[0] = ""  # The importer skips a node whose output nobody reads.


def _separate_merged_weights(constants: Constants) -> None:
    """Give each layer its own copy of the equal weights that an exporter stored once."""
    nodes = constants.graph.node
    arrays = constants.arrays
    readers = []
    for node in nodes:
        bias_add = constants.match_bias_add(node)
        layer = bias_add.layer if bias_add else node
        readers.append(NodeInputs(list(node.input), list(layer.input)))
    # One number that several nodes share is meant to be shared, unless it is a layer's.
    layer_weights = constants.find_layer_weights()
    weights = {
        name: arrays[name]
        for name, role in constants.roles.items()
        if role is not Role.BUFFER and (arrays[name].size > 1 or name in layer_weights)
    }
    for copy in find_needed_copies(readers, weights):
        node = nodes[copy.node_index]
        original = node.input[copy.position]
        name = f"{original}_{copy.number + 1}"
        while name in constants.producers or (name in arrays and arrays[name] is not arrays[original]):
            name += "0"
        arrays[name] = arrays[original]
        constants.roles[name] = constants.roles[original]
        node.input[copy.position] = name


def _warn_of_shared_parameters(constants: Constants, parameters: set[str]) -> None:
    read_counts = Counter(name for node in constants.graph.node for name in node.input)
    if shared := [name for name in sorted(parameters) if read_counts[name] > 1]:
        constants.cautions.append(
            f"Several layers read {format_items(shared, 3)}, which an optimizer may have merged because they were "
            "equal. They train as one. Start from the file as it was exported."
        )
