"""Turns the nodes of a .ms graph into values."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.ms.rules import RULES, Unusual, activated
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Array, DType, Role, Shape, Value, constant, literal, scope
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.enums import DTYPES, Quantization
from mslite_train.formats.msfile.manifest import PREFIX, Manifest
from mslite_train.formats.msfile.roles import NETWORK_SCOPE

# For a node that has no rule: the shape and dtype of each output, given the inputs as values or else as tensors.
Measure = Callable[[msfile.Node, Sequence[Value | None]], list[tuple[Shape, DType]]]


_LAYERS = ("MatMulFusion", "FullConnection", "Conv2DFusion", "Conv2dTransposeFusion")


def _dequantized(tensor: msfile.Tensor, node: msfile.Node, *, own: bool) -> Array | None:
    """In our `own` files, a table with several scales has one for each row."""
    entries = tensor.quantization or ()
    if any((entry["variance_correction"], entry["mean_correction"]) != (1, 0) for entry in entries) or tensor.clusters:
        return None
    by_column = node.op == "Conv2dTransposeFusion" or (node.op == "MatMulFusion" and not node.attrs["transpose_b"])
    shape = [1] * len(tensor.shape)
    if len(entries) > 1:
        if node.op not in (*_LAYERS, *["Gather"] * own) or tensor.shape[-by_column] != len(entries):
            return None
        shape[-by_column] = -1
    scale, zero = (np.reshape([entry[key] for entry in entries], shape) for key in ("scale", "zero_point"))
    return np.asarray((tensor.array() - zero) * scale, FLOAT)


class Lifter:
    """`values` has a Value for each tensor so far, by index. Start it with those that the nodes are to begin at."""

    def __init__(self, graph: msfile.Graph, manifest: Manifest, values: dict[int, Value], measure: Measure) -> None:
        self.graph, self.manifest, self.values, self._measure = graph, manifest, values, measure
        self._needed = set(graph.outputs)

    def lift(self, nodes: Sequence[msfile.Node]) -> None:
        self._needed.update(index for node in nodes for index in node.inputs)
        for node in nodes:
            with scope(node.name.removeprefix(NETWORK_SCOPE)):
                try:
                    results = self._by_rule(node) or self._native(node)
                except ModelError as error:
                    raise ModelError(f"at its {node}, {error}") from None
                except (TypeError, ValueError, LookupError, ArithmeticError) as error:
                    raise ModelError(f"its {node} is not valid ({error})") from None
                for index, y in zip(node.outputs, results, strict=False):
                    name = self.graph.tensors[index].name
                    self.values[index] = y = ops.straight_through(y) if name in self.manifest.detached else y
                    y.name = y.name or name * bool(y.op)

    def _input(self, index: int, node: msfile.Node) -> Value | None:
        """None for a constant that only the runtime can decode."""
        tensor = self.graph.tensors[index]
        if index in self.values:
            return self.values[index]
        if not tensor.constant:
            return literal(np.empty(0, INT)) if 0 in tensor.shape else None
        if tensor.packed:
            return None
        data: Array | None = tensor.array()
        if tensor.quantization and DTYPES[tensor.type].kind != "f":
            own = self.graph.name.startswith(PREFIX)
            data = _dequantized(tensor, node, own=own) if node.quantization == Quantization.WEIGHTS else None
        if data is None:
            return None
        if (entry := self.manifest.constants.get(tensor.name)) and data.dtype.kind == "f":
            attrs = {key: value for key in ("filter_rank", "layout", "penalty") if (value := getattr(entry, key))}
            self.values[index] = constant(tensor.name, data, Role[entry.role.upper()], **attrs)
        else:
            self.values[index] = literal(data, FLOAT if data.dtype.kind == "f" else None)
        return self.values[index]

    def _by_rule(self, node: msfile.Node) -> Sequence[Value] | None:
        if node.op not in RULES or node.quantization not in (Quantization.NONE, Quantization.WEIGHTS):
            return None
        inputs = [self._input(index, node) for index in node.inputs]
        if not all(x and (x.dtype in (FLOAT, INT, BOOL) or x.literal_data is not None) for x in inputs):
            return None
        frozen = self.manifest.frozen_rows.get(self.graph.tensors[node.outputs[0]].name)
        with contextlib.suppress(Unusual):
            found = RULES[node.op](node, *inputs, *[frozen] * (node.op == "Gather"))
            results = [activated(node, found)] if isinstance(found, Value) else found
            return results if self._needed.isdisjoint(node.outputs[len(results) :]) else None
        return None

    def _native(self, node: msfile.Node) -> list[Value]:
        tensors = [self.graph.tensors[index] for index in node.inputs + node.outputs]
        # Only weights and what is computed need to be values. The other constants stay as the file has them.
        inputs = [
            self._input(index, node) if not t.constant or (DTYPES.get(t.type) == FLOAT and not t.packed) else None
            for index, t in zip(node.inputs, tensors, strict=False)
        ]
        results = self._measure(node, inputs)
        if node.op == "Reshape" and (shape := results[0][0]):  # So that it holds for another batch size.
            tensors[1], inputs[1] = msfile.Tensor(tensors[1].name).holding(np.array([-1, *shape[1:]], INT)), None
        given = {position: x for position, x in enumerate(inputs) if x and x.size}
        codes = {dtype: code for code, dtype in DTYPES.items()}
        for at, (shape, dtype) in enumerate(results, len(inputs)):
            tensors[at] = replace(tensors[at], shape=shape, type=codes[dtype])
        attrs = {"node": node, "tensors": tensors, "positions": tuple(given)}
        return [ops.native(*given.values(), output=at, shape=s, dtype=d, **attrs) for at, (s, d) in enumerate(results)]
