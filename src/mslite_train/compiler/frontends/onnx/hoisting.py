"""Finds the weights that a file has outside its initializers: in Constant nodes, branches, loops and functions."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator

import numpy as np
import onnx

from mslite_train.compiler.frontends.onnx.call import array_of
from mslite_train.compiler.frontends.onnx.constants import FOLDED, Constants, graphs_in, is_mask
from mslite_train.compiler.ir import FLOAT, Array, Role

_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16, onnx.TensorProto.DOUBLE)
# How PyTorch, Keras and Paddle end the names of parameters.
_WEIGHT = re.compile(r"(.*[./])?(weight|bias|kernel|gamma|beta)(_\w+|:0)?|.*\.[wb]_\d+.*")
_GENERATED = re.compile(r"(?i).*const.*|p2o\..*|helper\..*|auto[._].*|full\w*[._]\d+.*")


def hoist_inner_initializers(graph: onnx.GraphProto, arrays: dict[str, Array]) -> None:
    """Moves those of branches and loops to `arrays`. Two branches may have one name for different tensors."""
    _, *inner_graphs = graphs_in(graph)
    for inner in inner_graphs:
        for at in reversed(range(len(inner.initializer))):
            tensor = inner.initializer[at]
            if not _is_float(tensor) or any(x.name == tensor.name for x in (*inner.input, *inner.output)):
                continue
            name, array = tensor.name, array_of(tensor)
            del inner.initializer[at]
            arrays[_unique_name(graph, inner, name, arrays)] = array


def hoist_constant_nodes(model: onnx.ModelProto, arrays: dict[str, Array], declared: Container[str] | None) -> set[str]:
    """Moves the weights among them to `arrays`, and gives their names. A file may have `declared` its parameters."""
    graph = model.graph
    candidates = {node.output[0]: array for _, node, array in _float_constants(graph)}
    if declared is not None:
        chosen = {name for name in candidates if name in declared}
    else:
        chosen = _weights_among(graph, model.producer_name, arrays, candidates)
    hoisted = set()
    for inner, node, array in [*_float_constants(graph)] if chosen else ():
        if (name := node.output[0]) in chosen and all(y.name != name for y in inner.output):
            inner.node.remove(node)
            name = name if inner is graph else _unique_name(graph, inner, name, arrays)
            arrays[name] = array
            hoisted.add(name)
    return hoisted


def hoist_from_functions(model: onnx.ModelProto, arrays: dict[str, Array]) -> dict[str, Role]:
    """Moves the weights in the Constant nodes of functions to `arrays`. All calls of a function share them."""
    roles = {}
    for function in model.functions:
        outputs = [onnx.ValueInfoProto(name=name) for name in function.output]
        body = onnx.GraphProto(node=function.node, output=outputs)
        candidates = {node.output[0]: x for inner, node, x in _float_constants(body) if inner is body}
        chosen = _weights_among(body, model.producer_name, arrays, candidates) - set(function.output)
        if not chosen:
            continue
        statistics = {name for node in body.node if node.op_type == "BatchNormalization" for name in node.input[3:]}
        for node in [node for node in body.node if node.output and node.output[0] in candidates]:
            name = node.output[0]
            if name in chosen or name in statistics:
                new = _free_name(model.graph, f"{function.name}.{name}", arrays)
                arrays[new], roles[new] = candidates[name], Role.STATISTIC if name in statistics else Role.PARAMETER
                body.node.remove(node)
                _rename_input(body, name, new)
        del function.node[:]
        function.node.extend(body.node)
    return roles


def _weights_among(
    graph: onnx.GraphProto, producer: str, arrays: dict[str, Array], candidates: dict[str, Array]
) -> set[str]:
    candidates = {name: x for name, x in candidates.items() if x.size and np.isfinite(x).all() and not is_mask(x)}
    if not candidates:
        return set()
    named = {name for name in candidates if _WEIGHT.fullmatch(name) and candidates[name].ndim}
    layered = Constants(graph, arrays | candidates).of_layers() & candidates.keys()
    layered = {name for name in layered if candidates[name].ndim}
    if producer == "pytorch" or any("Constant_output_" in name for name in candidates):
        # PyTorch's exporters make initializers of all parameters, unless the module was frozen.
        if any(array.dtype.kind == "f" and array.ndim for array in arrays.values()):
            return named
        # They give ones and zeros to a norm that has no parameters.
        return named | {name for name in layered if np.ptp(candidates[name])}
    if not layered:
        return named
    others = {name for name, array in candidates.items() if array.size > 1 and np.ptp(array)}
    return named | layered | {name for name in others if not (FOLDED.fullmatch(name) or _GENERATED.fullmatch(name))}


def _is_float(tensor: onnx.TensorProto) -> bool:
    return tensor.data_type in _FLOATS and tensor.data_location != onnx.TensorProto.EXTERNAL


def _float_constants(graph: onnx.GraphProto) -> Iterator[tuple[onnx.GraphProto, onnx.NodeProto, Array]]:
    for inner in graphs_in(graph):
        for node in inner.node:
            if node.op_type != "Constant" or len(node.attribute) != 1:
                continue
            (attribute,) = node.attribute
            if attribute.name == "value" and _is_float(attribute.t):
                yield inner, node, array_of(attribute.t)
            elif attribute.name == "value_floats":
                yield inner, node, np.array(attribute.floats, FLOAT)


def _unique_name(graph: onnx.GraphProto, inner: onnx.GraphProto, name: str, arrays: Container[str]) -> str:
    """A name under which the whole graph can have that tensor of `inner`, whose nodes then read it so."""
    new = _free_name(graph, name, arrays)
    if new != name:
        _rename_input(inner, name, new)
    return new


def _free_name(graph: onnx.GraphProto, name: str, arrays: Container[str]) -> str:
    taken = {output for part in graphs_in(graph) for node in part.node for output in node.output}
    while name in arrays or name in taken:
        name += "_"
    return name


def _rename_input(graph: onnx.GraphProto, old: str, new: str) -> None:
    for part in graphs_in(graph):
        for node in part.node:
            node.input[:] = [new if given == old else given for given in node.input]
