"""`Constants`, in which the steps before the import collect what they find out about an ONNX graph's constants.

It also has the queries and graph edits that those steps share. `parameters.py` creates it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from mslite_train.compiler.frontends.onnx.call import Hints, array_of
from mslite_train.compiler.ir import Array, Role

# It matches what exporters and optimizers call the constants that they compute, such as a transposed weight.
GENERATED_NAME = re.compile(r"onnx::.*|val_\d+|\d+|.*_output_\d+|.*_token_\d+|const_fold_opt.*|_v_\d+")
LAYERS_WITH_BIAS_INPUT = ("Conv", "ConvTranspose", "Gemm")
LINEAR_LAYERS = (*LAYERS_WITH_BIAS_INPUT, "MatMul")
RECURRENT_LAYERS = ("LSTM", "GRU", "RNN")
_MAX_NODES_TO_TRACE = 4


def layer_type(node: onnx.NodeProto) -> str:
    """Return the operator of a layer, whether or not ONNX Runtime has fused it with its neighbours."""
    return "MatMul" if node.op_type == "TransposeMatMul" else str(node.op_type).removeprefix("Fused")


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph itself, and then its branches and the bodies of its loops, at any depth."""
    yield graph
    for node in graph.node:
        if node.op_type in ("If", "Loop", "Scan"):
            for subgraph in subgraphs_of(node):
                yield from graphs_in(subgraph)


def nodes_in(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yield all nodes, with those of branches and loops."""
    return (node for owner in graphs_in(graph) for node in owner.node)


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def readers_by_name(graph: onnx.GraphProto) -> defaultdict[str, list[onnx.NodeProto]]:
    """Return the nodes that read each value, not counting subgraphs. A node is listed once for each of its inputs."""
    readers = defaultdict[str, list[onnx.NodeProto]](list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    return readers


def metadata_of(item: Any) -> dict[str, str]:
    """Return the metadata of a graph, node or value, by the last part of each dotted key. An old onnx has none."""
    return {entry.key.rpartition(".")[2]: entry.value for entry in getattr(item, "metadata_props", ())}


def constant_node_data(node: onnx.NodeProto | None) -> Array | None:
    """Return the tensor of a Constant node, or None for any other node."""
    if node and node.op_type == "Constant" and node.attribute[0].HasField("t"):
        return array_of(node.attribute[0].t)
    return None


class BiasAdd(NamedTuple):
    """What an Add node is if it adds a constant to the result of a layer that has no bias input."""

    layer: onnx.NodeProto
    bias_position: int  # Among the inputs of the Add.


@dataclass
class Constants:
    """An ONNX graph with its constants, by name. The graph's nodes are edited in place."""

    graph: onnx.GraphProto
    arrays: dict[str, Array]
    roles: dict[str, Role] = field(default_factory=dict)  # A constant that has no role here is a literal.
    hints: dict[str, Hints] = field(default_factory=dict)  # By the name of a node's first output.
    cautions: list[str] = field(default_factory=list)  # Warnings for somebody who trains the model.
    # The weights that earlier releases took for literals, so that the files which those stored lack them. Most stood
    # in Constant nodes, branches, loops or functions.
    inline: set[str] = field(default_factory=set)
    # For each constant that an exporter computed from parameters, their names, joined by slashes.
    folded_from: dict[str, str] = field(default_factory=dict)
    # The parameters that cannot train, because they were folded into constants with other gradients than theirs.
    lost_parameters: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.producers = {name: node for node in self.nodes() for name in node.output}

    def nodes(self) -> Iterator[onnx.NodeProto]:
        return nodes_in(self.graph)

    def hints_of(self, node: onnx.NodeProto) -> Hints:
        return self.hints.get(node.output[0], Hints())

    def add_hints(self, node: onnx.NodeProto, **hints: Any) -> None:
        self.hints[node.output[0]] = replace(self.hints_of(node), **hints)

    def _store_as(self, name: str, array: Array) -> bool:
        """Store `array` under `name` if that is free. Return whether the name now stands for those numbers."""
        return np.array_equal(self.arrays.setdefault(name, array), array)

    def rename_input(self, node: onnx.NodeProto, position: int, name: str) -> None:
        """Make the node read its constant at `position` under `name`, unless another constant has that name."""
        old_name = node.input[position]
        if old_name in self.arrays and self._store_as(name, self.arrays[old_name]):
            node.input[position] = name

    def untranspose_weight(self, node: onnx.NodeProto, name: str) -> None:
        """Give a MatMul's constant its name and PyTorch's layout back, by making a Gemm of the node."""
        array = self.arrays.get(node.input[1])
        if node.op_type != "MatMul" or array is None or array.ndim != 2:
            return
        if self._store_as(name, array.T):
            node.op_type = "Gemm"
            node.input[1] = name
            node.attribute.append(helper.make_attribute("transB", 1))

    def find_untransposed(self, name: str) -> str | None:
        """Return the name of the model's matrix of which this constant is a transposed copy, if there is one."""
        array = self.arrays[name]
        # Matrices that are filled with one value are equal by chance.
        if array.ndim != 2 or not array.size or array.min() == array.max():
            return None
        candidates = (other for other in self.arrays if not GENERATED_NAME.fullmatch(other))
        return next((other for other in candidates if np.array_equal(self.arrays[other], array.T)), None)

    def match_bias_add(self, node: onnx.NodeProto) -> BiasAdd | None:
        if node.op_type != "Add" or len(node.input) != 2:
            return None
        for position in (0, 1):
            layer = self.producers.get(node.input[1 - position])
            if node.input[position] in self.arrays and layer and len(layer.input) == 2:
                return BiasAdd(layer, position)
        return None

    def trace_back(self, name: str, *op_types: str) -> str:
        """Return the value that `name` comes from through the first inputs of a few nodes of those types."""
        for _ in range(_MAX_NODES_TO_TRACE):
            if name in self.arrays or name not in self.producers or self.producers[name].op_type not in op_types:
                break
            name = self.producers[name].input[0]
        return name

    def find_layer_weights(self) -> set[str]:
        """Return the names of the values that stand where a layer has its weight, bias, scale or shift."""
        weights = set()
        for node in self.nodes():
            op_type = layer_type(node)
            if op_type in RECURRENT_LAYERS:
                weights.update(node.input[1:4])
            elif op_type in LAYERS_WITH_BIAS_INPUT or op_type == "PRelu" or op_type.endswith("Normalization"):
                weights.update(node.input[1:3])
            elif op_type in ("MatMul", "Gather"):
                name = self.trace_back(node.input[1 if op_type == "MatMul" else 0], "Transpose")
                if name in self.arrays and self.arrays[name].ndim == 2:
                    weights.add(name)
            elif op_type in ("Add", "Mul") and self._follows_a_layer(node):
                operands = (self.trace_back(name, "Reshape", "Unsqueeze") for name in node.input)
                weights.update(name for name in operands if name in self.arrays and _is_vector(self.arrays[name]))
        return weights

    def _follows_a_layer(self, node: onnx.NodeProto) -> bool:
        """Whether an Add or a Mul applies a layer's bias, or the scale or shift of a group norm.

        PyTorch writes a group norm as an instance norm between reshapes.
        """
        for name in node.input:
            producer = self.producers.get(name)
            if node.op_type == "Add" and producer and layer_type(producer) in LINEAR_LAYERS:
                return any(self.trace_back(operand, "Transpose") in self.arrays for operand in producer.input)
            norm = self.producers.get(self.trace_back(name, "Mul", "Reshape"))
            if producer and norm and norm is not producer and norm.op_type == "InstanceNormalization":
                return True
        return False


def _is_vector(array: Array) -> bool:
    """Whether it has one or more axes, and all its entries lie along one of them."""
    return array.ndim > 0 and array.size == max(array.shape)
