"""Undoes what the tf2onnx converter does to a Keras model, so that the ONNX file trains as that model would.

The converter drops biases that are zero, renames the weights whose layout it changes, gives recurrent layers a second
bias, and writes one operator that ONNX lacks.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from mslite_train.compiler.frontends.common import MASK_MAGNITUDE
from mslite_train.compiler.frontends.onnx.call import Hints, int_attribute
from mslite_train.compiler.frontends.onnx.constants import GENERATED_NAME, LINEAR_LAYERS, RECURRENT_LAYERS, Constants
from mslite_train.compiler.frontends.source import PREPROCESSING_NAME, RESTORED_BIAS_SUFFIX
from mslite_train.compiler.ir import FLOAT, Role

_BETWEEN_LAYER_AND_BIAS = ("Squeeze", "Transpose", "Reshape", "Mul")


def restore_keras_model(constants: Constants) -> None:
    """Edit the graph's nodes and the roles of its constants."""
    lacking_bias = _layers_with_dropped_bias(constants)
    nodes: list[onnx.NodeProto] = []
    for node in constants.graph.node:
        if node.op_type in ("Add", "Sub", "Mul", "Div"):
            _classify_operands(constants, node)
        if node.op_type in RECURRENT_LAYERS:
            nodes += _freeze_second_bias(constants, node)
        nodes += _decompose_erfc(constants, node) if node.op_type == "Erfc" else [node]
        if node.output[0] in lacking_bias:
            nodes += _restore_bias(constants, node)
    del constants.graph.node[:]
    constants.graph.node.extend(nodes)


def _bias_inputs(node: onnx.NodeProto) -> Sequence[str]:
    """Return the inputs of the node that may be a bias."""
    if node.op_type == "Add":
        return node.input
    if node.op_type == "LSTM":
        return node.input[3:4]
    if node.op_type == "BatchNormalization" or node.op_type in LINEAR_LAYERS:
        return node.input[2:3]
    return ()


def _layers_with_dropped_bias(constants: Constants) -> set[str]:
    """Return the outputs of the layers whose bias was dropped because it still was zeros.

    The search goes back from the end, up to the first trained bias. Before that, a layer without one was built so.
    """
    arrays = constants.arrays
    without_bias_input = set[str]()
    followed_by_bias = set[str]()
    for node in reversed(constants.graph.node):
        if PREPROCESSING_NAME.search(node.name):
            continue
        biases = [arrays[name] for name in _bias_inputs(node) if name in arrays and arrays[name].dtype.kind == "f"]
        if any(len(np.unique(bias)) > 2 for bias in biases):  # Fresh biases are zeros, or in an LSTM zeros and ones.
            break
        if node.op_type == "Add" and any(bias.ndim for bias in biases):
            followed_by_bias.update(constants.trace_back(name, *_BETWEEN_LAYER_AND_BIAS) for name in node.input)
        if node.op_type in LINEAR_LAYERS and len(node.input) == 2:
            weight = node.input[1]
            if constants.roles.get(weight) is Role.PARAMETER and arrays[weight].ndim > 1:
                without_bias_input.add(node.output[0])
    return without_bias_input - followed_by_bias


def _output_channels(layer: onnx.NodeProto, weight_shape: Sequence[int]) -> int:
    if layer.op_type == "ConvTranspose":
        return weight_shape[1] * int_attribute(layer, "group", default=1)
    if layer.op_type == "Conv" or int_attribute(layer, "transB"):
        return weight_shape[0]
    return weight_shape[-1]


def _restore_bias(constants: Constants, layer: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Give the layer a bias of zeros. Return the nodes that have to follow it, which for a MatMul is an Add."""
    weight = layer.input[1]
    bias = weight + RESTORED_BIAS_SUFFIX
    constants.arrays[bias] = np.zeros(_output_channels(layer, constants.arrays[weight].shape), FLOAT)
    constants.roles[bias] = Role.PARAMETER
    if layer.op_type != "MatMul":
        layer.input.append(bias)
        return []
    output = layer.output[0]
    layer.output[0] = f"{output}/product"
    constants.producers[layer.output[0]] = layer
    return [helper.make_node("Add", [layer.output[0], bias], [output], layer.name)]


def _classify_operands(constants: Constants, node: onnx.NodeProto) -> None:
    """Give roles to the constants of an element-wise node. A bias or a scale that got another layout lost its name."""
    producers = (constants.producers.get(constants.trace_back(name, *_BETWEEN_LAYER_AND_BIAS)) for name in node.input)
    adds_single_bias = node.op_type == "Add" and any(
        _is_single_filter_without_bias(constants, producer) for producer in producers if producer
    )
    for name in node.input:
        array = constants.arrays.get(name)
        if array is None or array.dtype.kind != "f" or not array.ndim:
            continue
        if PREPROCESSING_NAME.search(node.name):
            constants.roles[name] = Role.BUFFER
        elif GENERATED_NAME.fullmatch(name) and np.abs(array).max(initial=0) < MASK_MAGNITUDE:
            constants.roles[name] = Role.PARAMETER if array.size > 1 or adds_single_bias else Role.BUFFER


def _is_single_filter_without_bias(constants: Constants, node: onnx.NodeProto) -> bool:
    if node.op_type not in ("Conv", "ConvTranspose") or len(node.input) != 2 or node.input[1] not in constants.arrays:
        return False
    filter_axis = 1 if node.op_type == "ConvTranspose" else 0
    return bool(constants.arrays[node.input[1]].shape[filter_axis] == 1)


def _freeze_second_bias(constants: Constants, layer: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Stop the gradient of the second half of a recurrent layer's bias. Return the nodes that have to precede it.

    ONNX adds two biases, and the second is zeros where Keras has one. If both trained, the learning rate would double.
    """
    name = layer.input[3] if len(layer.input) > 3 else ""
    bias = constants.arrays.get(name)
    keras_has_two = int_attribute(layer, "linear_before_reset")
    if keras_has_two or bias is None or bias.ndim != 2:
        return []
    is_first_half = np.arange(bias.shape[1]) < bias.shape[1] // 2
    if bias[:, ~is_first_half].any():
        return []
    mask, detached, combined = (f"{layer.output[0]}/{name}/{part}" for part in ("own", "fixed", "both"))
    constants.arrays[mask] = is_first_half
    constants.hints[detached] = Hints(detached=True)
    layer.input[3] = combined
    return [
        helper.make_node("Identity", [name], [detached]),
        helper.make_node("Where", [mask, name, detached], [combined]),
    ]


def _decompose_erfc(constants: Constants, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return nodes for `1 - erf(x)`. Keras's GELU has Erfc, and ONNX has not."""
    one = f"{node.output[0]}/one"
    erf = f"{node.output[0]}/erf"
    constants.arrays[one] = np.ones((), FLOAT)
    return [helper.make_node("Erf", node.input, [erf], node.name), helper.make_node("Sub", [one, erf], node.output)]
