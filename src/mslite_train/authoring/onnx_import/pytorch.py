"""Tells parameters from other constants, and undoes what PyTorch's exporters do to them.

They store equal parameters once, transpose dense weights under a new name, and drop biases that are zero.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from mslite_train.authoring.onnx_import.values import Term, Weight
from mslite_train.authoring.parameters import DETACHED, PADDING_ROW
from mslite_train.errors import ModelError

_SIGNATURE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", re.MULTILINE)
_FX_CALL = re.compile(r"target=torch\.ops\.aten\.(\w+).*?args = (.*)", re.DOTALL)
_ANONYMOUS = re.compile(r"onnx::.*|val_\d+|\d+")
_BUFFER = re.compile(r"(.*[._])?(mean|std|var|mask|pe|eps|inv_freq)")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "BatchNormalization", "LayerNormalization", "PRelu")


@dataclass
class _Constants:
    graph: onnx.GraphProto
    arrays: dict[str, NDArray[Any]]
    producers: dict[str, onnx.NodeProto]

    def rename(self, node: onnx.NodeProto, position: int, name: str) -> None:
        old = node.input[position]
        if old in self.arrays and np.array_equal(self.arrays.setdefault(name, self.arrays[old]), self.arrays[old]):
            node.input[position] = name

    def untranspose(self, node: onnx.NodeProto, name: str) -> None:
        """Gives a MatMul's constant its name and PyTorch's layout back, by making a Gemm of the node."""
        array = self.arrays.get(node.input[1])
        fits = node.op_type == "MatMul" and array is not None and array.ndim == 2
        if fits and array is not None and np.array_equal(self.arrays.setdefault(name, array.T), array.T):
            node.op_type, node.input[1] = "Gemm", name
            node.attribute.append(helper.make_attribute("transB", 1))

    def unexpand(self, name: str, origin: str) -> str:
        """A class token may be stored once for each row of the batch. Returns the name of the one that they share."""
        array = self.arrays[name]
        if origin in self.arrays or len(array) < 2 or (array != array[0]).any():
            return name
        self.arrays[origin], self.arrays[f"{name}:shape"] = self.arrays.pop(name)[:1], np.array(array.shape)
        self.graph.node.insert(0, helper.make_node("Expand", [origin, f"{name}:shape"], [name], name))
        return origin

    def transposed_twin(self, name: str) -> str | None:
        """The named matrix of which this constant is a transposed copy. Those of one value are equal by chance."""
        array = self.arrays[name]
        if array.ndim != 2 or not array.size or array.min() == array.max():
            return None
        named = (other for other in self.arrays if not _ANONYMOUS.fullmatch(other))
        return next((other for other in named if np.array_equal(self.arrays[other], array.T)), None)

    def product_before(self, node: onnx.NodeProto) -> tuple[onnx.NodeProto, int] | None:
        """For an Add of a bias: the product that it completes, and the bias's position."""
        for position in (0, 1) if node.op_type == "Add" and len(node.input) == 2 else ():
            product = self.producers.get(node.input[1 - position])
            if node.input[position] in self.arrays and product and len(product.input) == 2:
                return product, position
        return None


def _metadata(item: Any) -> dict[str, str]:
    return {entry.key.rpartition(".")[2]: entry.value for entry in getattr(item, "metadata_props", ())}


def restore_parameters(model: onnx.ModelProto) -> tuple[dict[str, Term], bool]:
    """Edits the nodes. Returns the initializers by name, and whether those that are still shared truly are."""
    graph = model.graph
    try:
        arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"one of its weights is damaged ({error})") from None
    constants = _Constants(graph, arrays, {name: node for node in graph.node for name in node.output})
    signature = _SIGNATURE.findall(_metadata(graph).get("graph_signature", ""))
    traced = model.producer_name == "pytorch" and any(node.name.startswith("/") for node in graph.node)
    parameters = _from_metadata(constants, signature) if signature else _from_names(constants, traced=traced)
    statistics = {name for node in graph.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
    return {
        name: Weight(name, array.astype(np.float32, copy=False))
        if array.dtype.kind == "f" and array.size and (name in parameters or name in statistics)
        else array
        for name, array in arrays.items()
    }, bool(signature) or traced


def _from_names(constants: _Constants, *, traced: bool) -> set[str]:
    """The older exporter stands an Identity, under the parameter's own name, for each one that it merged."""
    graph, arrays = constants.graph, constants.arrays
    for position, node in reversed(list(enumerate(graph.node))):
        array = arrays.get(node.input[0]) if node.op_type == "Identity" and node.input and node.output else None
        if array is not None and (traced or len(np.unique(array)) == 1):
            arrays[node.output[0]] = array
            del graph.node[position]
    for node in graph.node:
        copied = traced and node.op_type == "MatMul" and node.input[-1] in arrays
        if copied and _ANONYMOUS.fullmatch(node.input[-1]) and (twin := constants.transposed_twin(node.input[-1])):
            constants.untranspose(node, twin)
    biases = set()
    for node in graph.node:
        if (found := constants.product_before(node)) and found[0].op_type == "MatMul" and found[0].input[1] in arrays:
            product, bias = found[0], node.input[found[1]]
            biases.add(bias)
            if bias.endswith("bias") and _ANONYMOUS.fullmatch(product.input[1]):
                constants.untranspose(product, bias.removesuffix("bias") + "weight")
    layered = {name for node in graph.node if node.op_type in _LAYERS for name in node.input[1:]}

    def is_parameter(name: str, array: NDArray[Any]) -> bool:
        named = array.size > 1 or (traced and not _ANONYMOUS.fullmatch(name))
        return name in layered or (name in biases and array.ndim > 0) or (named and not _BUFFER.fullmatch(name))

    return {
        name
        for name, array in arrays.items()
        if array.dtype.kind == "f" and is_parameter(name, array) and np.isfinite(array).all()
    }


def _from_metadata(constants: _Constants, signature: list[tuple[str, str, str]]) -> set[str]:
    """The newer exporter notes on each node which call it came from, with the parameters among the arguments."""
    graph, arrays = constants.graph, constants.arrays
    targets = {f"%{argument}": name for argument, _, name in signature}
    parameters = {name for _, kind, name in signature if kind == "PARAMETER"}
    readers = Counter(name for node in graph.node for name in node.input)
    for value in (*graph.initializer, *graph.value_info):
        origins = re.findall(r"'([^']*)'", _metadata(value).get("folded_from", ""))
        if parameters.intersection(origins) and np.size(arrays.get(value.name, 0)) > 1:
            parameters.add(value.name)
            if value.name.startswith(("expand", "repeat")):
                parameters.add(constants.unexpand(value.name, min(parameters.intersection(origins))))
    for node in graph.node:
        if not (call := _FX_CALL.search(_metadata(node).get("fx_node", ""))):
            continue
        arguments = re.findall(r"%\w+|None", call[2])
        given = [targets.get(argument) for argument in arguments]
        _mark_stopped_gradients(node, call[1], call[2])
        if node.op_type.endswith("Normalization"):
            # A norm that has no scale or shift of its own gets ones and zeros, which may be stored as another's.
            for position, argument in enumerate([*arguments, "None", "None"][1 : min(len(node.input), 3)], 1):
                if argument == "None" or "group_norm" in call[1]:
                    constants.rename(node, position, f"{node.output[0]}:{position}")
        weight, bias = [*given, None, None, None][1:3]
        if "batch_norm" in call[1] and node.op_type in ("Conv", "ConvTranspose", "Gemm"):
            # The norm is folded into this layer, which so has a bias whether or not it had one.
            own = len(node.input) > 2 and readers[node.input[2]] == 1
            _set_bias(constants, node, node.input[2] if own else node.input[1].removesuffix("weight") + "bias")
            parameters.update(node.input[1:])
        elif call[1] == "prelu" and node.op_type == "PRelu" and weight:
            constants.rename(node, 1, weight)
        elif call[1] == "linear" and (found := constants.product_before(node)) and bias:
            constants.rename(node, found[1], bias)
            if weight:
                constants.untranspose(found[0], weight)
        elif call[1] == "linear" and node.op_type == "MatMul" and weight:
            constants.untranspose(node, weight)
        else:
            for position, name in enumerate(given[: len(node.input)]):
                if name and node.input[position] in targets.values():
                    constants.rename(node, position, name)
            if bias and node.op_type in ("Conv", "ConvTranspose", "Gemm") and len(node.input) == 2:
                _set_bias(constants, node, bias)
    return parameters


def _mark_stopped_gradients(node: onnx.NodeProto, function: str, arguments: str) -> None:
    if (function, node.op_type) == ("detach", "Identity"):
        node.name += DETACHED
    elif (function, node.op_type) == ("embedding", "Gather") and (row := re.match(r"\(%\w+, %\w+, (\d+)", arguments)):
        node.name += PADDING_ROW + row[1]


def _set_bias(constants: _Constants, node: onnx.NodeProto, name: str) -> None:
    if len(node.input) > 2:
        constants.rename(node, 2, name)
    elif (weight := constants.arrays.get(node.input[1])) is not None and node.op_type != "ConvTranspose":
        by_column = node.op_type == "Gemm" and not any(a.name == "transB" and a.i for a in node.attribute)
        constants.arrays.setdefault(name, np.zeros(weight.shape[by_column], np.float32))
        node.input.append(name)
