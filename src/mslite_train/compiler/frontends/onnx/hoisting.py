"""Finds the weights that an ONNX file has outside its initializers: in Constant nodes, branches, loops and functions.

To hoist one is to take it out of the graph and put it into `arrays`, the initializers by name, where it can train.
"""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
import onnx

from mslite_train.compiler.frontends.common import is_additive_mask
from mslite_train.compiler.frontends.onnx.call import array_of
from mslite_train.compiler.frontends.onnx.constants import GENERATED_NAME, Constants, graphs_in, nodes_in
from mslite_train.compiler.ir import FLOAT, Array, Role

_FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
# How PyTorch, Keras and Paddle end the names of parameters.
_WEIGHT_NAME = re.compile(r"(.*[./])?(weight|bias|kernel|gamma|beta)(_\w+|:0)?|.*\.[wb]_\d+.*")
# What exporters call the Constant nodes that are no weights.
_LITERAL_NAME = re.compile(r"(?i).*const.*|p2o\..*|helper\..*|auto[._].*|full\w*[._]\d+.*")


class _ConstantNode(NamedTuple):
    graph: onnx.GraphProto  # The graph or subgraph in which it stands.
    node: onnx.NodeProto
    array: Array


def hoist_subgraph_initializers(graph: onnx.GraphProto, arrays: dict[str, Array]) -> None:
    """Hoist the float initializers of branches and loops."""
    _, *subgraphs = graphs_in(graph)
    for subgraph in subgraphs:
        for index in reversed(range(len(subgraph.initializer))):
            tensor = subgraph.initializer[index]
            name = tensor.name
            if not _is_inline_float(tensor) or any(x.name == name for x in (*subgraph.input, *subgraph.output)):
                continue
            array = array_of(tensor)
            del subgraph.initializer[index]
            arrays[_make_name_unique(graph, subgraph, name, arrays)] = array


def hoist_constant_nodes(model: onnx.ModelProto, arrays: dict[str, Array], declared: Container[str] | None) -> set[str]:
    """Hoist the Constant nodes that are weights, and return their names.

    `declared` has the parameters if the file lists them. Otherwise they are guessed.
    """
    graph = model.graph
    constant_nodes = list(_float_constant_nodes(graph))
    candidates = {entry.node.output[0]: entry.array for entry in constant_nodes}
    if declared is not None:
        weights = {name for name in candidates if name in declared}
    else:
        weights = _guess_weights(graph, model.producer_name, arrays, candidates)
    hoisted = set()
    for owner, node, array in constant_nodes:
        name = node.output[0]
        if name not in weights or any(y.name == name for y in owner.output):
            continue
        owner.node.remove(node)
        if owner is not graph:
            name = _make_name_unique(graph, owner, name, arrays)
        arrays[name] = array
        hoisted.add(name)
    return hoisted


def hoist_from_functions(model: onnx.ModelProto, arrays: dict[str, Array]) -> dict[str, Role]:
    """Hoist the weights in the Constant nodes of functions, and return their roles. All calls share them."""
    roles = {}
    for function in model.functions:
        outputs = [onnx.ValueInfoProto(name=name) for name in function.output]
        body = onnx.GraphProto(node=function.node, output=outputs)
        candidates = {node.output[0]: array for owner, node, array in _float_constant_nodes(body) if owner is body}
        weights = _guess_weights(body, model.producer_name, arrays, candidates) - set(function.output)
        if not weights:
            continue
        norms = [node for node in body.node if node.op_type == "BatchNormalization"]
        statistics = {name for node in norms for name in node.input[3:]}
        constant_nodes = [node for node in body.node if node.output and node.output[0] in candidates]
        for node in constant_nodes:
            name = node.output[0]
            if name in weights or name in statistics:
                new_name = _unused_name(model.graph, f"{function.name}.{name}", arrays)
                arrays[new_name] = candidates[name]
                roles[new_name] = Role.STATISTIC if name in statistics else Role.PARAMETER
                body.node.remove(node)
                _rename_input(body, name, new_name)
        del function.node[:]
        function.node.extend(body.node)
    return roles


def _guess_weights(
    graph: onnx.GraphProto, producer: str, arrays: dict[str, Array], candidates: dict[str, Array]
) -> set[str]:
    """Return the candidates that are weights, by their names, their values and the nodes that read them."""
    candidates = {
        name: x for name, x in candidates.items() if x.size and np.isfinite(x).all() and not is_additive_mask(x)
    }
    if not candidates:
        return set()
    non_scalars = {name for name, array in candidates.items() if array.ndim}
    named_as_weights = {name for name in non_scalars if _WEIGHT_NAME.fullmatch(name)}
    layer_weights = Constants(graph, arrays | candidates).find_layer_weights() & non_scalars
    if producer == "pytorch" or any("Constant_output_" in name for name in candidates):
        # PyTorch's exporters make initializers of all parameters, unless the module was frozen.
        if any(array.dtype.kind == "f" and array.ndim for array in arrays.values()):
            return named_as_weights
        # They give ones and zeros to a norm that has no parameters.
        return named_as_weights | {name for name in layer_weights if np.ptp(candidates[name])}
    if not layer_weights:
        return named_as_weights
    # This exporter keeps weights in Constant nodes, so any varied tensor with a name of the model's is one.
    varied = {name for name, array in candidates.items() if array.size > 1 and np.ptp(array)}
    others = {name for name in varied if not (GENERATED_NAME.fullmatch(name) or _LITERAL_NAME.fullmatch(name))}
    return named_as_weights | layer_weights | others


def _is_inline_float(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type in _FLOAT_TYPES and tensor.data_location != onnx.TensorProto.EXTERNAL


def _float_constant_nodes(graph: onnx.GraphProto) -> Iterator[_ConstantNode]:
    for owner in graphs_in(graph):
        for node in owner.node:
            if node.op_type != "Constant" or len(node.attribute) != 1:
                continue
            (attribute,) = node.attribute
            if attribute.name == "value" and _is_inline_float(attribute.t):
                yield _ConstantNode(owner, node, array_of(attribute.t))
            elif attribute.name == "value_floats":
                yield _ConstantNode(owner, node, np.array(attribute.floats, FLOAT))


def _make_name_unique(graph: onnx.GraphProto, subgraph: onnx.GraphProto, name: str, arrays: Container[str]) -> str:
    """Return a name for a tensor of `subgraph` that is free in the whole graph, and make the subgraph read it so.

    Two branches may have one name for different tensors.
    """
    new_name = _unused_name(graph, name, arrays)
    if new_name != name:
        _rename_input(subgraph, name, new_name)
    return new_name


def _unused_name(graph: onnx.GraphProto, name: str, arrays: Container[str]) -> str:
    taken = {output for node in nodes_in(graph) for output in node.output}
    while name in arrays or name in taken:
        name += "_"
    return name


def _rename_input(graph: onnx.GraphProto, old_name: str, new_name: str) -> None:
    for node in nodes_in(graph):
        node.input[:] = [new_name if name == old_name else name for name in node.input]
