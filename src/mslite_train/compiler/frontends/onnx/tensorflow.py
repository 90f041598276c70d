"""Undoes what tf2onnx does to a Keras model."""

from __future__ import annotations

import numpy as np
import onnx
from onnx import helper

from mslite_train.compiler.frontends.onnx.call import Notes
from mslite_train.compiler.frontends.onnx.constants import FOLDED, PRODUCTS, Constants
from mslite_train.compiler.frontends.source import PREPROCESSING, RESTORED
from mslite_train.compiler.ir import FLOAT, Role

_VIEWS = ("Squeeze", "Transpose", "Reshape", "Mul")


def mend(constants: Constants) -> None:
    nodes: list[onnx.NodeProto] = []
    lacking = _without_biases(constants)
    for node in constants.graph.node:
        if node.op_type in ("Add", "Sub", "Mul", "Div"):
            _classify_operands(constants, node)
        nodes += _with_one_bias(constants, node) if node.op_type in ("LSTM", "GRU", "RNN") else ()
        nodes += _erfc(constants, node) if node.op_type == "Erfc" else [node]
        nodes += _with_bias(constants, node) if node.output[0] in lacking else ()
    del constants.graph.node[:]
    constants.graph.node.extend(nodes)


def _without_biases(constants: Constants) -> set[str]:
    """The results of the layers that have none. Before a layer that has been trained, one was built that way."""
    arrays, found, followed = constants.arrays, set[str](), set[str]()
    for node in (node for node in reversed(constants.graph.node) if not PREPROCESSING.search(node.name)):
        places = {"Add": node.input, "LSTM": node.input[3:4], "BatchNormalization": node.input[2:3]}
        biases = places.get(node.op_type, node.input[2:3] if node.op_type in PRODUCTS else ())
        known = [arrays[name] for name in biases if name in arrays and arrays[name].dtype.kind == "f"]
        if any(len(np.unique(bias)) > 2 for bias in known):
            break
        if node.op_type == "Add" and any(bias.ndim for bias in known):
            followed.update(constants.source_of(name, *_VIEWS) for name in node.input)
        is_layer = node.op_type in PRODUCTS and len(node.input) == 2
        if is_layer and constants.roles.get(node.input[1]) is Role.PARAMETER and arrays[node.input[1]].ndim > 1:
            found.add(node.output[0])
    return found - followed


def _with_bias(constants: Constants, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Gives the node a bias of zeros, or returns the node that adds one."""
    shape, name = constants.arrays[node.input[1]].shape, node.input[1] + RESTORED
    settings = {attribute.name: attribute.i for attribute in node.attribute}
    widths = {"Conv": shape[0], "ConvTranspose": shape[1] * settings.get("group", 1)}
    width = widths.get(node.op_type) or shape[0 if settings.get("transB") else -1]
    constants.arrays[name], constants.roles[name] = np.zeros(width, FLOAT), Role.PARAMETER
    if node.op_type != "MatMul":
        node.input.append(name)
        return []
    result, node.output[0] = node.output[0], f"{node.output[0]}/product"
    constants.producers[node.output[0]] = node
    return [helper.make_node("Add", [node.output[0], name], [result], node.name)]


def _classify_operands(constants: Constants, node: onnx.NodeProto) -> None:
    """A bias or a scale that it has given another layout has lost its name."""
    sources = (constants.producers.get(constants.source_of(name, *_VIEWS)) for name in node.input)
    is_bias = node.op_type == "Add" and any(_lacks_one_bias(constants, source) for source in sources if source)
    for name in node.input:
        array = constants.arrays.get(name)
        if array is None or array.dtype.kind != "f" or not array.ndim:
            continue
        if PREPROCESSING.search(node.name):
            constants.roles[name] = Role.BUFFER
        elif FOLDED.fullmatch(name) and np.abs(array).max(initial=0) < 1e4:
            constants.roles[name] = Role.PARAMETER if array.size > 1 or is_bias else Role.BUFFER


def _lacks_one_bias(constants: Constants, node: onnx.NodeProto) -> bool:
    """Whether it is a convolution with one filter, and no bias."""
    if node.op_type not in PRODUCTS[:2] or len(node.input) != 2 or node.input[1] not in constants.arrays:
        return False
    return bool(constants.arrays[node.input[1]].shape[node.op_type == "ConvTranspose"] == 1)


def _with_one_bias(constants: Constants, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """ONNX has two, and the second is zeros where Keras has one. If both trained, the rate would double."""
    name = [*node.input, ""][min(3, len(node.input))]
    has_two = any(attribute.name == "linear_before_reset" and attribute.i for attribute in node.attribute)
    if has_two or (bias := constants.arrays.get(name)) is None or bias.ndim != 2:
        return []
    own = np.arange(bias.shape[1]) < bias.shape[1] // 2
    if bias[:, ~own].any():
        return []
    mask, fixed, both = (f"{node.output[0]}/{name}/{part}" for part in ("own", "fixed", "both"))
    constants.arrays[mask], constants.notes[fixed], node.input[3] = own, Notes(detached=True), both
    return [helper.make_node("Identity", [name], [fixed]), helper.make_node("Where", [mask, name, fixed], [both])]


def _erfc(constants: Constants, node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Keras's GELU has it, and ONNX has not."""
    one, erf = (f"{node.output[0]}/{part}" for part in ("one", "erf"))
    constants.arrays[one] = np.ones((), FLOAT)
    return [helper.make_node("Erf", node.input, [erf], node.name), helper.make_node("Sub", [one, erf], node.output)]
