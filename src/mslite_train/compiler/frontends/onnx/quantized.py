"""Rewrites a quantized graph as a float32 one, whether it has pairs of casts, integer operators or dynamic scales."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mslite_train.compiler.frontends.onnx.call import Ends, array_of
from mslite_train.compiler.frontends.onnx.constants import graphs_in
from mslite_train.compiler.frontends.onnx.schemes import NeedsIntegers, Scheme
from mslite_train.compiler.frontends.ranges import integer_ends, rescaling
from mslite_train.compiler.ir import FLOAT, Array
from mslite_train.formats.msfile.manifest import Quantized

_MOVING = {
    "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice", "Split", "MaxPool", "Identity",
    "Resize", "DepthToSpace", "SpaceToDepth", "Expand", "Tile", "GatherElements", "GatherND", "ReduceMax", "ReduceMin",
}  # fmt: skip
# ONNX Runtime's own take a scale and a zero point after each input, and then those of the result.
_BY_TRIPLES = {
    "QLinearAdd": 2, "QLinearMul": 2, "QLinearSigmoid": 1, "QLinearLeakyRelu": 1, "QLinearSoftmax": 1,
    "QLinearAveragePool": 1, "QLinearGlobalAveragePool": 1,
}  # fmt: skip
_INTEGER_PRODUCTS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}
_MOST_INPUTS = 18
_PREFIXES = ("QuantizeLinear", "DequantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QEmbed", "QAttention")


@dataclass
class Dequantized:
    """`ranges` has the ends of each value that was quantized, by name."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    arrays: dict[str, Array] = field(default_factory=dict)
    ranges: dict[str, Ends] = field(default_factory=dict)
    inputs: dict[str, Quantized] = field(default_factory=dict)


class _Rewriter:
    def __init__(self, graph: onnx.GraphProto, arrays: dict[str, Array], opset: int) -> None:
        self._graph, self._opset, self.found = graph, opset, Dequantized()
        listed = (node for node in graph.node if node.op_type == "Constant" and node.attribute[0].HasField("t"))
        self._arrays = {node.output[0]: array_of(node.attribute[0].t) for node in listed} | arrays
        self._inputs = {x.name: x.type.tensor_type.elem_type for x in graph.input if x.name not in arrays}
        self._makers = {name: node for node in graph.node for name in node.output}
        self._readers = defaultdict[str, list[onnx.NodeProto]](list)
        for node in graph.node:
            for name in node.input:
                self._readers[name].append(node)
        self._schemes: dict[str, Scheme] = {}  # Of the values that were integers, and are real now.
        self._gone = set[str]()
        self._copies: dict[str, onnx.NodeProto] = {}  # The nodes that stay, by their outputs.
        self._labels: dict[str, str] = {}  # For the integers of float weights, the names of those weights.

    def _setting(self, name: str) -> Array:
        """A constant. PyTorch's exporter casts its zero points, and stores equal ones once."""
        if not name or name in self._arrays:
            return self._arrays[name] if name else np.zeros((), np.uint8)
        maker = self._makers.get(name)
        if maker is None or maker.op_type not in ("Cast", "Identity"):
            raise NeedsIntegers
        array, code = self._setting(maker.input[0]), _attribute(maker, "to", 0)
        return array.astype(helper.tensor_dtype_to_np_dtype(code)) if code else array

    def _scheme(self, names: Sequence[str], axis: int = 0, block: int = 0) -> Scheme:
        """From the names of a scale and, if there is one, of a zero point."""
        scale, zero = (self._setting(name) for name in [*names, ""][:2])
        return Scheme(scale.astype(np.float64), zero.astype(np.float64), zero.dtype.name, axis, block)

    def _scheme_of_cast(self, node: onnx.NodeProto) -> Scheme:
        scheme = self._scheme(node.input[1:], _attribute(node, "axis", 1), _attribute(node, "block_size", 0))
        code = _attribute(node, "output_dtype", 0) if node.op_type == "QuantizeLinear" else 0
        return replace(scheme, dtype=helper.tensor_dtype_to_np_dtype(code).name) if code else scheme

    def _real(self, name: str, scheme: Scheme) -> str:
        """The name under which those integers are real numbers."""
        if name in self._arrays:
            return self._weight(name, scheme.real(self._arrays[name]), float(scheme.scale.max()))
        if name not in self._schemes:
            self._trace_back(name, scheme)
        if self._schemes[name].equals(scheme):
            return name
        factor, shift = rescaling(self._schemes[name].single(), scheme.single())
        rescaled = f"{name}/rescaled_{len(self.found.nodes)}"
        self._add_plain("Mul", [name, self._literal(factor)], f"{rescaled}/scaled")
        self._add_plain("Add", [f"{rescaled}/scaled", self._literal(shift)], rescaled)
        return rescaled

    def _weight(self, name: str, data: Array, step: float) -> str:
        """It gets the name that it had as a float weight, unless that names something else."""

        def is_free(label: str) -> bool:
            if label in self.found.arrays:
                return np.array_equal(self.found.arrays[label], data)
            if label not in self._arrays:
                maker = self._makers.get(label)
                return label not in self._inputs and (maker is None or maker.input[:1] == [name])
            if label in (name, self._labels.get(name)):
                return True
            # ONNX Runtime keeps the float weight for the layers that it has not quantized.
            other = self._arrays[label]
            return not self._readers[label] or (other.shape == data.shape and np.allclose(other, data, 0, step))

        label = self._labels.get(name, name.removesuffix("_quantized"))
        while not is_free(label):
            label += "_"
        self.found.arrays[label] = data
        return label

    def _trace_back(self, name: str, scheme: Scheme) -> None:
        """Integers that no node has quantized are an input's or a constant's, which may have been moved."""
        if name in self._inputs:
            scheme = replace(scheme, dtype=helper.tensor_dtype_to_np_dtype(self._inputs[name]).name)
            self.found.inputs[name] = scheme.single()
            self._schemes[name] = scheme
            return
        if name not in self._copies or self._makers[name].op_type not in _MOVING or not scheme.is_single:
            raise NeedsIntegers
        copy = self._copies[name]
        source = copy.input[0]
        if source in self._arrays:
            copy.input[0] = self._real(source, scheme)
        elif source not in self._schemes:
            self._trace_back(source, scheme)
        self._schemes |= dict.fromkeys(_moved(copy), self._schemes.get(source, scheme))

    def _triple(self, names: Sequence[str], axis: int = 0) -> str:
        return self._real(names[0], self._scheme(names[1:3], axis))

    def _literal(self, number: float) -> str:
        name = f"quantization/Constant_output_{len(self.found.nodes)}"
        value = numpy_helper.from_array(np.array(number, FLOAT))
        self.found.nodes.append(helper.make_node("Constant", [], [name], value=value))
        return name

    def _add_plain(self, op: str, inputs: Sequence[str], output: str, name: str = "") -> None:
        self.found.nodes.append(helper.make_node(op, inputs, [output], name))

    def _emit(self, like: onnx.NodeProto, op: str, inputs: Sequence[str], *outputs: str) -> onnx.NodeProto:
        """With the attributes of `like`."""
        if _attribute(like, "channels_last", 0):
            raise NeedsIntegers
        node = helper.make_node(op, inputs, outputs, like.name)
        node.attribute.extend(a for a in like.attribute if a.name not in ("channels_last", "opset"))
        self.found.nodes.append(node)
        return node

    def _clipped(self, like: onnx.NodeProto, x: str, scheme: Scheme) -> None:
        result = like.output[0]
        self._add_plain("Identity", [x], result, like.name)
        self._schemes[result], self.found.ranges[result] = scheme, scheme.ends()

    def _quantize(self, node: onnx.NodeProto) -> None:
        """A weight that is only read as integers has their values. Any other tensor is clipped to their range."""
        x, scheme = node.input[0], self._scheme_of_cast(node)
        is_alone = x in self._arrays and all(
            reader.op_type == "QuantizeLinear" and self._scheme_of_cast(reader).equals(scheme)
            for reader in self._readers[x]
        )
        if is_alone and all(reader.op_type == "DequantizeLinear" for reader in self._readers[node.output[0]]):
            self._arrays[node.output[0]], self._labels[node.output[0]] = scheme.integers(self._arrays[x]), x
        else:
            self._clipped(node, x, scheme)

    def _layer(self, node: onnx.NodeProto, op: str, inputs: Sequence[str], result: Sequence[str]) -> onnx.NodeProto:
        """`result` names the scale and the zero point of its result, unless that is float."""
        if not any(result):
            return self._emit(node, op, inputs, node.output[0])
        layer, scheme = self._emit(node, op, inputs, f"{node.output[0]}/real"), self._scheme(result)
        if not any(result[1:]):  # It then has the type of the first input.
            first = node.input[0]
            scheme = replace(
                scheme, dtype=self._schemes[first].dtype if first in self._schemes else self._arrays[first].dtype.name
            )
        self._clipped(node, layer.output[0], scheme)
        return layer

    def _bias(self, names: Sequence[str], at: int) -> list[str]:
        if not any(names[at:][:1]):
            return []
        scale = self._setting(names[1]) * self._setting(names[4])
        return [self._real(names[at], Scheme(scale.astype(np.float64), np.zeros(()), axis=-1))]

    def _only_reader(self, name: str, op: str) -> onnx.NodeProto:
        if [node.op_type for node in self._readers[name]] != [op]:
            raise NeedsIntegers
        return self._readers[name][0]

    def _before_dynamic(self, x: str, scale: str, zero: str) -> str:
        """The real values behind integers with that scale and zero point, which a run may have found."""
        source = self._makers.get(x)
        if not source or source.op_type != "DynamicQuantizeLinear":
            return self._triple([x, scale, zero])
        if list(source.output) != [x, scale, zero]:
            raise NeedsIntegers
        return str(source.input[0])

    def _integer_product(self, node: onnx.NodeProto) -> None:
        """The product is cast, and multiplied by the product of its input's scale and its weights'."""
        x, weights, x_zero, zero = [*node.input, "", ""][:4]
        cast = self._only_reader(node.output[0], "Cast")
        last = self._only_reader(cast.output[0], "Mul")
        scales = self._makers[next(name for name in last.input if name != cast.output[0])]
        x_scale = self._makers[x].output[1]
        if scales.op_type != "Mul" or x_scale not in scales.input:
            raise NeedsIntegers
        scale = next(name for name in scales.input if name != x_scale)
        scheme = self._scheme([scale, zero], -1 if node.op_type == "MatMulInteger" else 0)
        real = self._real(weights, replace(scheme, scale=scheme.scale.ravel()))
        self._emit(
            node, _INTEGER_PRODUCTS[node.op_type], [self._before_dynamic(x, x_scale, x_zero), real], last.output[0]
        )
        self._gone.update((*node.output, *cast.output, *last.output, *scales.output))

    def _dense(self, node: onnx.NodeProto, x: str, weights: Sequence[str], bias: str) -> None:
        product = f"{node.output[0]}/product" if bias else node.output[0]
        self._emit(node, "MatMul", [x, self._triple(weights, -1)], product)
        if bias:
            self._add_plain("Add", [product, bias], node.output[0], node.name)

    def _lstm(self, node: onnx.NodeProto) -> None:
        """Its weights are transposed, with a scale for each direction or for each of their columns."""
        names = list(node.input)
        for at, settings in ((1, names[8:10]), (2, names[10:12])):
            scheme, stored = self._scheme(settings), self._arrays[names[at]]
            scale, zero = (part.reshape(len(stored), 1, -1) for part in (scheme.scale, scheme.zero))
            data = np.ascontiguousarray(replace(scheme, scale=scale, zero=zero).real(stored).swapaxes(1, 2))
            names[at] = self._weight(names[at], data, float(scale.max()))
        self._emit(node, "LSTM", names[:8], *node.output)

    def _set_softmax_axis(self, node: onnx.NodeProto, softmax: onnx.NodeProto) -> None:
        """The node has an opset of its own. Before opset 13, a softmax takes all later axes as one."""
        axis = _attribute(node, "axis", -1)
        if axis != -1 and (_attribute(node, "opset", self._opset) < 13) != (self._opset < 13):
            raise NeedsIntegers
        del softmax.attribute[:]
        softmax.attribute.append(helper.make_attribute("axis", axis))

    def _with_real_bounds(self, node: onnx.NodeProto) -> None:
        """For a Pad, a Clip or a Relu of integers, whose constants are integers too."""
        x, scheme = node.input[0], self._schemes[node.input[0]]
        settings = [*node.input, "", ""][1:3]

        def real(integer: float) -> str:
            single = scheme.single()
            return self._literal((integer - single.zero) * single.scale)

        if node.op_type == "Pad":
            is_computed = settings[1] in self._schemes
            fill = self._real(settings[1], scheme) if is_computed else real(float(self._setting(settings[1]).item()))
            self._emit(node, "Pad", [x, settings[0], fill, *node.input[3:]], node.output[0])
            self._schemes[node.output[0]] = scheme
            return
        ends = integer_ends(scheme.dtype)
        low, high = (self._setting(name).item() if name else end for name, end in zip(settings, ends, strict=True))
        low = max(low, 0) if node.op_type == "Relu" else low
        self._add_plain("Identity", [x], node.output[0], node.name)
        self._schemes[node.output[0]] = scheme
        self.found.ranges[node.output[0]] = replace(
            scheme.ends(), low=(low - scheme.zero) * scheme.scale, high=(high - scheme.zero) * scheme.scale
        )

    def _keep(self, node: onnx.NodeProto) -> None:
        copy = onnx.NodeProto()
        copy.CopyFrom(node)
        self.found.nodes.append(copy)
        self._copies |= dict.fromkeys(node.output, copy)
        scheme = self._schemes.get(node.input[0]) if node.op_type in _MOVING else None
        if scheme:
            scheme.single()  # Moving would take the entries away from their scales.
            self._schemes |= dict.fromkeys(_moved(node), scheme)

    def add(self, node: onnx.NodeProto) -> None:
        op, names = node.op_type, [*node.input, *[""] * _MOST_INPUTS]  # An input that is left out has no name.
        if op == "DynamicQuantizeLinear" or node.output[0] in self._gone:
            return
        if op == "QuantizeLinear":
            self._quantize(node)
        elif op == "DequantizeLinear":
            self._add_plain("Identity", [self._real(names[0], self._scheme_of_cast(node))], node.output[0], node.name)
        elif op == "QLinearConv":
            self._layer(node, "Conv", [self._triple(names), self._triple(names[3:]), *self._bias(names, 8)], names[6:8])
        elif op == "QGemm":
            weights = self._triple(names[3:], 1 - _attribute(node, "transB", 0))
            layer = self._layer(node, "Gemm", [self._triple(names), weights, *self._bias(names, 6)], names[7:9])
            # The bias is added before alpha applies.
            layer.attribute.extend([helper.make_attribute("beta", a.f) for a in node.attribute if a.name == "alpha"])
        elif op == "QLinearMatMul":
            self._layer(node, "MatMul", [self._triple(names, -2), self._triple(names[3:], -1)], names[6:8])
        elif op == "QLinearConcat":
            parts = [self._triple(names[at:]) for at in range(2, len(node.input), 3)]
            self._layer(node, "Concat", parts, names[:2])
        elif op == "QLinearWhere":
            self._layer(node, "Where", [names[0], self._triple(names[1:]), self._triple(names[4:])], names[7:9])
        elif count := _BY_TRIPLES.get(op):
            inputs = [self._triple(names[3 * at :], -1) for at in range(count)]
            layer = self._layer(node, op.removeprefix("QLinear"), inputs, names[3 * count :][:2])
            if op == "QLinearSoftmax":
                self._set_softmax_axis(node, layer)
        elif op in _INTEGER_PRODUCTS:
            self._integer_product(node)
        elif op == "DynamicQuantizeMatMul":
            self._dense(node, names[0], names[1:4], names[4])
        elif op == "MatMulIntegerToFloat":
            x = self._before_dynamic(names[0], names[2], names[4])
            self._dense(node, x, [names[1], names[3], names[5]], names[6])
        elif op == "DynamicQuantizeLSTM":
            self._lstm(node)
        elif op == "QAttention":
            x, weights = (
                self._before_dynamic(names[0], names[3], names[6]),
                self._triple([names[1], names[4], names[7]], -1),
            )
            self._emit(node, "Attention", [x, weights, names[2], names[5], names[8]], *node.output).domain = node.domain
        elif op == "QEmbedLayerNormalization":
            tables = [names[at] and self._triple([names[at], names[at + 6], names[at + 11]]) for at in range(2, 7)]
            layer = self._emit(node, "EmbedLayerNormalization", [*names[:2], *tables, names[7]], *node.output)
            layer.domain = node.domain
        elif op in ("Pad", "Clip", "Relu") and names[0] in self._schemes:
            self._with_real_bounds(node)
        else:
            self._keep(node)

    def _reads_integers(self, node: onnx.NodeProto) -> bool:
        """Whether a node that stays as it was would get real values in their place."""
        names = list(node.input)
        is_moved = node.op_type in _MOVING and node.output[0] in self._schemes
        is_ranked = node.op_type in ("ArgMax", "ArgMin") and names[0] in self._schemes
        if is_moved or node.op_type in ("Shape", "Size") or (is_ranked and self._schemes[names[0]].is_single):
            del names[0]
        branches = (graph for a in node.attribute if a.HasField("g") for graph in graphs_in(a.g))
        names += [name for graph in branches for inner in graph.node for name in inner.input]
        # A constant may keep its name as it becomes real.
        replaced = (self._arrays[name] for name in names if name in self._arrays and name in self.found.arrays)
        return any(name in self._schemes for name in names) or any(array.dtype.kind != "f" for array in replaced)

    def result(self, *, for_training: bool) -> Dequantized:
        """A layer reads its weights directly, as in a float model."""
        found, outputs = self.found, {y.name for y in self._graph.output}
        if any(map(self._reads_integers, self._copies.values())):
            raise NeedsIntegers
        stored = {*found.arrays, *self._arrays}
        aliases: dict[str, str] = {}
        for node in found.nodes:
            node.input[:] = [aliases.get(name, name) for name in node.input]
            if node.op_type == "Identity" and node.input[0] in stored and node.output[0] not in found.ranges:
                aliases[node.output[0]] = node.input[0]
        dropped = (aliases.keys() - outputs) | {name for name in found.arrays if name in self._copies}
        found.nodes = [node for node in found.nodes if node.output[0] not in dropped]
        read = {name for node in found.nodes for name in node.input}
        dynamic = (name for node in self._graph.node if node.op_type == "DynamicQuantizeLinear" for name in node.output)
        left = set(dynamic) - {
            name for node in found.nodes if node.output[0] not in read | outputs for name in node.input
        }
        clips_weights = any(node.output[0] in found.ranges and node.input[0] in stored for node in found.nodes)
        has_weights = clips_weights or any(array.ndim > 1 for array in found.arrays.values())
        gives_integers = outputs & (self._schemes.keys() | self._labels.keys()) or left & (read | outputs)
        if not (has_weights or for_training) or gives_integers:
            raise NeedsIntegers
        return found


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def _moved(node: onnx.NodeProto) -> Sequence[str]:
    """The second output of a pool has indices."""
    return node.output[:1] if node.op_type == "MaxPool" else node.output


def dequantized(
    graph: onnx.GraphProto, arrays: dict[str, Array], opset: int, *, for_training: bool
) -> Dequantized | None:
    """None for a graph that gives or reads its integers. One without quantized weights predicts best as it is."""
    if not any(node.op_type.startswith(_PREFIXES) for node in graph.node):
        return None
    with contextlib.suppress(NeedsIntegers, StopIteration, LookupError):
        rewriter = _Rewriter(graph, arrays, opset)
        for node in graph.node:
            rewriter.add(node)
        return rewriter.result(for_training=for_training)
    return None
