"""Rewrites a quantized graph as a float32 one, whether it has pairs of casts, integer operators or dynamic scales."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper

from mslite_train.frontends.onnx.call import array_of
from mslite_train.frontends.ranges import ends_of
from mslite_train.ir import FLOAT, Array
from mslite_train.msfile.manifest import Quantized

_MOVING = {
    "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice", "Split", "MaxPool", "Identity",
    "Resize", "DepthToSpace", "Expand", "Tile",
}  # fmt: skip
# ONNX Runtime's own take a scale and a zero point after each input, and then those of the result.
_BY_TRIPLES = {
    "QLinearMatMul": 2, "QLinearAdd": 2, "QLinearMul": 2, "QLinearSigmoid": 1, "QLinearLeakyRelu": 1,
    "QLinearSoftmax": 1, "QLinearAveragePool": 1, "QLinearGlobalAveragePool": 1,
}  # fmt: skip
_INTEGER_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


class _Unknown(Exception):
    """The graph computes with the integers themselves, and so has to stay as it is."""


@dataclass
class Dequantized:
    """`ranges` has the ends of each value that was quantized, by name."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    inputs: dict[str, Quantized] = field(default_factory=dict)


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto, arrays: dict[str, Array]) -> None:
        self._graph, self.found = graph, Dequantized()
        listed = (node for node in graph.node if node.op_type == "Constant" and node.attribute[0].HasField("t"))
        self._arrays = {node.output[0]: array_of(node.attribute[0].t) for node in listed} | arrays
        self._inputs = {x.name: x.type.tensor_type.elem_type for x in graph.input if x.name not in arrays}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._readers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in node.input:
                self._readers.setdefault(name, []).append(node)
        self._whole, self._gone = set[str](), set[str]()  # What was integers and is real now, and what is no more.
        self._copies: dict[str, onnx.NodeProto] = {}

    def _setting(self, name: str) -> Array:
        if name and name not in self._arrays:
            raise _Unknown
        return self._arrays[name] if name else np.zeros((), np.uint8)

    def _real(self, name: str, scale: Array, zero: Array, axis: int = 0, block: int = 0) -> str:
        """The name under which those integers are real numbers."""
        if name in self._arrays:
            array, label = self._arrays[name], name.removesuffix("_quantized")
            scale, zero = (_along(np.asarray(part, np.float64), array, axis, block) for part in (scale, zero))
            data = np.asarray((array.astype(np.float64) - zero) * scale, FLOAT)
            while not np.array_equal(self.found.arrays.setdefault(label, data), data):
                label += "_"
            return label
        if name in self._inputs and scale.size == 1:
            dtype = helper.tensor_dtype_to_np_dtype(self._inputs[name])
            self.found.inputs[name] = Quantized(dtype.name, scale.item(), int(zero.item()))
        elif name not in self._whole:
            if name not in self._copies or self._makers[name].op_type not in _MOVING or scale.size > 1:
                raise _Unknown
            self._copies[name].input[0] = self._real(self._makers[name].input[0], scale, zero)
        return name

    def _triple(self, names: Sequence[str], axis: int = 0) -> str:
        return self._real(names[0], self._setting(names[1]), self._setting([*names, ""][2]), axis)

    def _emit(self, like: onnx.NodeProto, op: str, inputs: Sequence[str], output: str, *, plain: bool = False) -> None:
        node = helper.make_node(op, inputs, [output], like.name)
        for attribute in () if plain else like.attribute:
            if attribute.name == "channels_last" and attribute.i:
                raise _Unknown
            node.attribute.extend([attribute] * (attribute.name not in ("channels_last", "opset")))
        self.found.nodes.append(node)

    def _rounded(self, like: onnx.NodeProto, x: str, scale: str, zero: str = "") -> None:
        steps, start = self._setting(scale), self._setting(zero)
        dtype = helper.tensor_dtype_to_np_dtype(code) if (code := _attribute(like, "output_dtype", 0)) else start.dtype
        self._emit(like, "Identity", [x], result := like.output[0], plain=True)
        self._whole.add(result)
        if x not in self._arrays:
            if steps.size > 1 or dtype.kind not in "iu":
                raise _Unknown
            self.found.ranges[result] = ends_of(dtype, steps.item(), int(start.item()))

    def _layer(self, node: onnx.NodeProto, op: str, inputs: Sequence[str], grid: Sequence[str]) -> None:
        self._emit(node, op, inputs, inner := f"{node.output[0]}/real" if any(grid) else node.output[0])
        if any(grid):
            self._rounded(node, inner, *grid)

    def _bias(self, names: Sequence[str], at: int) -> list[str]:
        if not any(names[at:][:1]):
            return []
        return [self._real(names[at], self._setting(names[1]) * self._setting(names[4]), np.zeros(()))]

    def _only_reader(self, name: str, op: str) -> onnx.NodeProto:
        if [node.op_type for node in self._readers.get(name, ())] != [op]:
            raise _Unknown
        return self._readers[name][0]

    def _dynamic(self, node: onnx.NodeProto) -> None:
        """The product is cast, and multiplied by the product of its input's scale and its weights'."""
        x, weights, _, zero = [*node.input, "", ""][:4]
        cast = self._only_reader(node.output[0], "Cast")
        last = self._only_reader(cast.output[0], "Mul")
        scales = self._makers[next(name for name in last.input if name != cast.output[0])]
        source = self._makers[x]
        if source.op_type != "DynamicQuantizeLinear" or scales.op_type != "Mul" or source.output[1] not in scales.input:
            raise _Unknown
        scale = self._setting(next(name for name in scales.input if name != source.output[1]))
        real = self._real(weights, scale, self._setting(zero), -1 if node.op_type == "MatMulInteger" else 0)
        self._emit(node, _INTEGER_PRODUCTS[node.op_type], [source.input[0], real], last.output[0])
        self._gone.update((*node.output, *cast.output, *last.output, *scales.output))

    def add(self, node: onnx.NodeProto) -> None:
        op, names = node.op_type, list(node.input)
        if op == "DynamicQuantizeLinear" or node.output[0] in self._gone:
            return
        if op == "QuantizeLinear":
            self._rounded(node, *names)
        elif op == "DequantizeLinear":
            where = _attribute(node, "axis", 1), _attribute(node, "block_size", 0)
            grid = () if names[0] in self._whole else (self._setting(names[1]), self._setting([*names, ""][2]))
            real = self._real(names[0], *grid, *where) if grid else names[0]
            self._emit(node, "Identity", [real], node.output[0], plain=True)
        elif op == "QLinearConv":
            self._layer(node, "Conv", [self._triple(names), self._triple(names[3:]), *self._bias(names, 8)], names[6:8])
        elif op == "QGemm":
            weights = self._triple(names[3:], 1 - _attribute(node, "transB", 0))
            self._layer(node, "Gemm", [self._triple(names), weights, *self._bias(names, 6)], names[7:])
        elif op == "QLinearConcat":
            self._layer(node, "Concat", [self._triple(names[at:]) for at in range(2, len(names), 3)], names[:2])
        elif count := _BY_TRIPLES.get(op):
            inputs = [self._triple(names[3 * at :], -1) for at in range(count)]
            self._layer(node, op.removeprefix("QLinear"), inputs, names[3 * count :])
        elif op in _INTEGER_PRODUCTS:
            self._dynamic(node)
        else:
            if self._whole.intersection(names) and op != "Shape":
                if op not in _MOVING or names[0] not in self._whole:
                    raise _Unknown
                self._whole.update(node.output)
            self.found.nodes.append(copy := onnx.NodeProto())
            copy.CopyFrom(node)
            self._copies |= dict.fromkeys(node.output, copy)

    def result(self) -> Dequantized:
        """A layer reads its weights directly, as in a float model."""
        nodes, found = self.found.nodes, self.found
        stored = {*found.arrays, *self._arrays}
        aliases: dict[str, str] = {}
        for node in nodes:
            node.input[:] = [aliases.get(name, name) for name in node.input]
            if node.op_type == "Identity" and node.input[0] in stored:
                aliases[node.output[0]] = node.input[0]
        outputs = {y.name for y in self._graph.output}
        found.nodes = [node for node in nodes if node.output[0] not in aliases or node.output[0] in outputs]
        read = {name for node in found.nodes for name in node.input}
        dynamic = (name for node in self._graph.node if node.op_type == "DynamicQuantizeLinear" for name in node.output)
        left = set(dynamic) - {
            name for node in found.nodes if node.output[0] not in read | outputs for name in node.input
        }
        has_weights = any(array.ndim > 1 for array in found.arrays.values()) or self._whole.intersection(aliases)
        if not has_weights or outputs & self._whole or left & (read | outputs):
            raise _Unknown
        return found


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _along(part: Array, array: Array, axis: int, block: int) -> Array:
    if block and part.ndim == array.ndim:
        return np.repeat(part, block, axis).take(range(array.shape[axis]), axis)
    if part.size == 1:
        return part.reshape(())
    return part.reshape([-1 if at == axis % array.ndim else 1 for at in range(array.ndim)])


def dequantized(graph: onnx.GraphProto, arrays: dict[str, Array]) -> Dequantized | None:
    """None for a graph that has no quantized weights, or that gives or reads their integers."""
    if not any("QuantizeLinear" in node.op_type or "quantizeLinear" in node.op_type for node in graph.node):
        return None
    with contextlib.suppress(_Unknown, StopIteration, LookupError):
        rewriter = _Rewriter(graph, arrays)
        for node in graph.node:
            rewriter.add(node)
        return rewriter.result()
    return None
