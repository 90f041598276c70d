"""The constants of an ONNX graph, and the edits that give them their names and layouts back."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper

from mslite_train.compiler.frontends.onnx.call import Notes
from mslite_train.compiler.ir import Array, Role

# What exporters and optimizers call the constants that they make.
FOLDED = re.compile(r"onnx::.*|val_\d+|\d+|.*_output_\d+|.*_token_\d+|const_fold_opt.*|_v_\d+")
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_LAYERS = (*PRODUCTS[:3], "PRelu", "LSTM", "GRU", "RNN")


def kind_of(node: onnx.NodeProto) -> str:
    """The operator of a layer, whether or not ONNX Runtime has fused it with its neighbours."""
    return "MatMul" if node.op_type == "TransposeMatMul" else str(node.op_type).removeprefix("Fused")


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph itself, and then its branches and the bodies of its loops."""
    yield graph
    for node in graph.node:
        if node.op_type in ("If", "Loop", "Scan"):
            yield from (inner for a in node.attribute if a.HasField("g") for inner in graphs_in(a.g))


def metadata_of(item: Any) -> dict[str, str]:
    return {entry.key.rpartition(".")[2]: entry.value for entry in getattr(item, "metadata_props", ())}


def is_mask(array: Array) -> bool:
    """Whether it is one that is added to attention's scores."""
    return bool(array.min(initial=0) <= -1e4 and np.isin(array, (0, array.min())).all())


@dataclass
class Constants:
    """The initializers by name. Those without a role are literals. The methods edit the graph's nodes."""

    graph: onnx.GraphProto
    arrays: dict[str, Array]
    roles: dict[str, Role] = field(default_factory=dict)
    notes: dict[str, Notes] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    inline: set[str] = field(default_factory=set)  # Those that stood in Constant nodes, branches, loops or functions.
    origins: dict[str, str] = field(default_factory=dict)  # The parameters that an exporter made a constant from.
    lost: set[str] = field(default_factory=set)  # The parameters that such constants cannot stand in for in training.

    def __post_init__(self) -> None:
        self.producers = {name: node for node in self.nodes() for name in node.output}

    def nodes(self) -> Iterator[onnx.NodeProto]:
        return (node for graph in graphs_in(self.graph) for node in graph.node)

    def notes_of(self, node: onnx.NodeProto) -> Notes:
        return self.notes.get(node.output[0], Notes())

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

    def transposed_twin(self, name: str) -> str | None:
        """The named matrix of which this constant is a transposed copy. Those of one value are equal by chance."""
        array = self.arrays[name]
        if array.ndim != 2 or not array.size or array.min() == array.max():
            return None
        named = (other for other in self.arrays if not FOLDED.fullmatch(other))
        return next((other for other in named if np.array_equal(self.arrays[other], array.T)), None)

    def product_before(self, node: onnx.NodeProto) -> tuple[onnx.NodeProto, int] | None:
        """For an Add of a bias: the product that it completes, and the bias's position."""
        for position in (0, 1) if node.op_type == "Add" and len(node.input) == 2 else ():
            product = self.producers.get(node.input[1 - position])
            if node.input[position] in self.arrays and product and len(product.input) == 2:
                return product, position
        return None

    def source_of(self, name: str, *through: str) -> str:
        for _ in range(4):
            if name in self.arrays or name not in self.producers or self.producers[name].op_type not in through:
                break
            name = self.producers[name].input[0]
        return name

    def of_layers(self) -> set[str]:
        """The constants that stand where a layer has its parameters."""
        found = set()
        for node in self.nodes():
            kind = kind_of(node)
            if kind in _LAYERS or kind.endswith("Normalization"):
                found.update(node.input[1 : 4 if kind in ("LSTM", "GRU", "RNN") else 3])
            elif kind in ("MatMul", "Gather"):
                name = self.source_of(node.input[kind == "MatMul"], "Transpose")
                if np.ndim(self.arrays.get(name, 0)) == 2:
                    found.add(name)
            elif kind in ("Add", "Mul") and self._follows_a_layer(node):
                operands = (self.source_of(name, "Reshape", "Unsqueeze") for name in node.input)
                found.update(
                    name for name in operands if np.ndim(self.arrays.get(name, 0)) and _is_line(self.arrays[name])
                )
        return found

    def _follows_a_layer(self, node: onnx.NodeProto) -> bool:
        """As a bias does, and the scale and shift of a group norm, which PyTorch writes as an instance norm."""
        for name in node.input:
            before = self.producers.get(name)
            if node.op_type == "Add" and before and kind_of(before) in PRODUCTS:
                return any(self.source_of(factor, "Transpose") in self.arrays for factor in before.input)
            norm = self.producers.get(self.source_of(name, "Mul", "Reshape"))
            if before and norm and norm is not before and norm.op_type == "InstanceNormalization":
                return True
        return False


def _is_line(array: Array) -> bool:
    return bool(array.size == max(array.shape))
