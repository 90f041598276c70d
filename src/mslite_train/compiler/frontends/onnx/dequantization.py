"""Rewrites a quantized ONNX graph as a float32 one that can train, before the graph is imported.

It covers pairs of QuantizeLinear and DequantizeLinear, integer operators such as QLinearConv, and dynamic quantization.
Weights are dequantized, and each quantized activation is marked, for `quantized_ranges.py` to clip or round. This
module knows each operator's inputs, and `float_graph.py` keeps the books.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper

from mslite_train.compiler.frontends.onnx.call import int_attribute
from mslite_train.compiler.frontends.onnx.float_graph import FloatGraph, FloatGraphBuilder
from mslite_train.compiler.frontends.onnx.quant_params import NeedsIntegers, OnnxQuantParams
from mslite_train.compiler.frontends.quantized_ranges import WEIGHT_SCALES_SUFFIX, integer_range
from mslite_train.compiler.ir import FLOAT, Array

_QUANTIZED_PREFIXES = (
    "QuantizeLinear", "DequantizeLinear", "DynamicQuantize", "QLinear", "QGemm", "QEmbed", "QAttention",
)  # fmt: skip
# For ONNX Runtime's operators that take only operands and then the parameters of the result, how many operands.
_OPERAND_COUNTS = {
    "QLinearAdd": 2, "QLinearMul": 2, "QLinearSigmoid": 1, "QLinearLeakyRelu": 1, "QLinearSoftmax": 1,
    "QLinearAveragePool": 1, "QLinearGlobalAveragePool": 1,
}  # fmt: skip
_INTEGER_LAYERS = {"MatMulInteger": "MatMul", "ConvInteger": "Conv"}


def dequantize_graph(
    graph: onnx.GraphProto, initializers: dict[str, Array], opset: int, *, for_training: bool
) -> FloatGraph | None:
    """Return the float32 version of the graph, or None if the graph is to be imported as it is.

    That is so if it is not quantized, or if it gives or computes with its integers. For inference it is also so without
    quantized weights, since such a graph predicts best as it is.
    """
    if not any(node.op_type.startswith(_QUANTIZED_PREFIXES) or _scales_weight(node) for node in graph.node):
        return None
    try:
        builder = FloatGraphBuilder(graph, initializers)
        rewriter = _Rewriter(builder, opset)
        for node in graph.node:
            rewriter.rewrite(node)
        float_graph = builder.finish()
        return float_graph if for_training or builder.has_quantized_weights() else None
    except (NeedsIntegers, StopIteration, LookupError):  # The last two mean that a pattern is not as expected.
        return None


def _scales_weight(node: onnx.NodeProto) -> bool:
    """Whether `node` is the Mul with which an export of ours dequantizes a weight, after a Cast."""
    return node.op_type == "Mul" and len(node.input) == 2 and WEIGHT_SCALES_SUFFIX in node.input[1]


class _Operand(NamedTuple):
    """The names of a quantized tensor and its parameters."""

    integers: str
    scale: str
    zero_point: str


def _input_names(node: onnx.NodeProto, count: int, start: int = 0) -> list[str]:
    """Return `count` inputs from `start` on. One that is left out has an empty name."""
    names = list(node.input[start : start + count])
    return names + [""] * (count - len(names))


def _operand_at(node: onnx.NodeProto, start: int) -> _Operand:
    return _Operand(*_input_names(node, 3, start))


class _Rewriter:
    """Has a method for each kind of quantized node, which adds the float nodes that replace it."""

    def __init__(self, builder: FloatGraphBuilder, opset: int) -> None:
        self._builder = builder
        self._opset = opset
        self._absorbed: set[str] = set()  # The outputs of the nodes that an earlier node's rewrite has covered.
        self._methods: dict[str, Callable[[onnx.NodeProto], None]] = {
            "QuantizeLinear": self._quantize,
            "DequantizeLinear": self._dequantize,
            "QLinearConv": self._convolution,
            "QGemm": self._gemm,
            "QLinearMatMul": self._matmul,
            "QLinearConcat": self._concat,
            "QLinearWhere": self._where,
            **dict.fromkeys(_OPERAND_COUNTS, self._simple_operator),
            **dict.fromkeys(_INTEGER_LAYERS, self._integer_layer),
            "DynamicQuantizeMatMul": self._dynamic_matmul,
            "MatMulIntegerToFloat": self._matmul_to_float,
            "DynamicQuantizeLSTM": self._lstm,
            "QAttention": self._attention,
            "QEmbedLayerNormalization": self._embed_layer_norm,
        }

    def rewrite(self, node: onnx.NodeProto) -> None:
        op_type = node.op_type
        # The layers behind a DynamicQuantizeLinear read its input in place of its results.
        if op_type == "DynamicQuantizeLinear" or node.output[0] in self._absorbed:
            return
        reads_former_integers = bool(node.input) and node.input[0] in self._builder.params_of
        if op_type in self._methods:
            self._methods[op_type](node)
        elif op_type == "Pad" and reads_former_integers:
            self._pad(node)
        elif op_type in ("Clip", "Relu") and reads_former_integers:
            self._clip(node)
        elif op_type == "Cast" and any(map(_scales_weight, self._builder.readers[node.output[0]])):
            self._cast_and_scale(node)
        else:
            self._builder.keep(node)

    def _floats(self, operand: _Operand, axis: int = 0) -> str:
        """Return the name of the operand's floats. If it has several scales, they lie along `axis`."""
        params = self._builder.read_params(operand.scale, operand.zero_point, axis)
        return self._builder.as_floats(operand.integers, params)

    def _dynamic_floats(self, operand: _Operand) -> str:
        """Return the name of the floats of an operand that may be quantized during a run."""
        producer = self._builder.producers.get(operand.integers)
        if not producer or producer.op_type != "DynamicQuantizeLinear":
            return self._floats(operand)
        if list(producer.output) != list(operand):
            raise NeedsIntegers
        return str(producer.input[0])

    def _bias_floats(self, bias: str, x: _Operand, weights: _Operand) -> list[str]:
        """Return a list with the name of the floats of an int32 bias, which is empty if there is no bias."""
        if not bias:
            return []
        scale = self._builder.constant(x.scale) * self._builder.constant(weights.scale)
        return [self._builder.as_floats(bias, OnnxQuantParams(scale.astype(np.float64), np.zeros(()), axis=-1))]

    def _add_layer(self, node: onnx.NodeProto, op_type: str, inputs: Sequence[str], params_at: int) -> onnx.NodeProto:
        """Add and return the float version of `node`, and clip its result if that was quantized.

        The scale and the zero point of the result are the node's inputs from `params_at` on.
        """
        builder = self._builder
        scale, zero_point = _input_names(node, 2, params_at)
        if not (scale or zero_point):
            return builder.add_node_like(node, op_type, inputs, node.output[:1])
        layer = builder.add_node_like(node, op_type, inputs, [f"{node.output[0]}/real"])
        params = builder.read_params(scale, zero_point)
        if not zero_point:  # The result then has the type of the first input.
            x = node.input[0]
            dtype = builder.params_of[x].dtype if x in builder.params_of else builder.constants[x].dtype.name
            params = replace(params, dtype=dtype)
        builder.add_clip(node, layer.output[0], params)
        return layer

    def _stated_params(self, node: onnx.NodeProto) -> OnnxQuantParams:
        """Return the parameters of a QuantizeLinear or a DequantizeLinear."""
        zero_point = node.input[2] if len(node.input) > 2 else ""
        axis = int_attribute(node, "axis", default=1)
        params = self._builder.read_params(node.input[1], zero_point, axis, int_attribute(node, "block_size"))
        type_code = int_attribute(node, "output_dtype")
        if type_code and node.op_type == "QuantizeLinear":
            return replace(params, dtype=helper.tensor_dtype_to_np_dtype(type_code).name)
        return params

    def _quantize(self, node: onnx.NodeProto) -> None:
        """A weight that is only read as these integers takes their values. Any other tensor is clipped."""
        builder = self._builder
        x = node.input[0]
        params = self._stated_params(node)
        is_only_quantized = x in builder.constants and all(
            reader.op_type == "QuantizeLinear" and self._stated_params(reader).equals(params)
            for reader in builder.readers[x]
        )
        is_only_dequantized = all(reader.op_type == "DequantizeLinear" for reader in builder.readers[node.output[0]])
        if is_only_quantized and is_only_dequantized:
            builder.quantize_weight(x, params, node.output[0])
        else:
            builder.add_clip(node, x, params)

    def _dequantize(self, node: onnx.NodeProto) -> None:
        floats = self._builder.as_floats(node.input[0], self._stated_params(node))
        self._builder.add_node("Identity", [floats], node.output[0], node.name)

    def _cast_and_scale(self, cast: onnx.NodeProto) -> None:
        builder = self._builder
        scaling = self._only_reader(cast, "Mul")
        scales = builder.constants[scaling.input[1]]
        floats = np.asarray(builder.constants[cast.input[0]] * scales, FLOAT)
        name = builder.add_weight(cast.input[0], floats, float(scales.max()))
        builder.add_node("Identity", [name], scaling.output[0], scaling.name)
        self._absorbed.update(scaling.output)

    def _convolution(self, node: onnx.NodeProto) -> None:
        x = _operand_at(node, 0)
        filters = _operand_at(node, 3)
        (bias,) = _input_names(node, 1, start=8)
        inputs = [self._floats(x), self._floats(filters), *self._bias_floats(bias, x, filters)]
        self._add_layer(node, "Conv", inputs, params_at=6)

    def _gemm(self, node: onnx.NodeProto) -> None:
        x = _operand_at(node, 0)
        weights = _operand_at(node, 3)
        (bias,) = _input_names(node, 1, start=6)
        float_weights = self._floats(weights, axis=0 if int_attribute(node, "transB") else 1)
        inputs = [self._floats(x), float_weights, *self._bias_floats(bias, x, weights)]
        layer = self._add_layer(node, "Gemm", inputs, params_at=7)
        for attribute in node.attribute:
            if attribute.name == "alpha":  # QGemm adds its bias before alpha applies.
                layer.attribute.append(helper.make_attribute("beta", attribute.f))

    def _matmul(self, node: onnx.NodeProto) -> None:
        inputs = [self._floats(_operand_at(node, 0), axis=-2), self._floats(_operand_at(node, 3), axis=-1)]
        self._add_layer(node, "MatMul", inputs, params_at=6)

    def _concat(self, node: onnx.NodeProto) -> None:
        parts = [self._floats(_operand_at(node, start)) for start in range(2, len(node.input), 3)]
        self._add_layer(node, "Concat", parts, params_at=0)

    def _where(self, node: onnx.NodeProto) -> None:
        inputs = [node.input[0], self._floats(_operand_at(node, 1)), self._floats(_operand_at(node, 4))]
        self._add_layer(node, "Where", inputs, params_at=7)

    def _simple_operator(self, node: onnx.NodeProto) -> None:
        count = _OPERAND_COUNTS[node.op_type]
        inputs = [self._floats(_operand_at(node, 3 * index), axis=-1) for index in range(count)]
        layer = self._add_layer(node, node.op_type.removeprefix("QLinear"), inputs, params_at=3 * count)
        if node.op_type == "QLinearSoftmax":
            self._set_softmax_axis(node, layer)

    def _set_softmax_axis(self, node: onnx.NodeProto, softmax: onnx.NodeProto) -> None:
        # QLinearSoftmax has an opset of its own. Before opset 13, a softmax takes all later axes as one.
        axis = int_attribute(node, "axis", default=-1)
        node_merges_axes = int_attribute(node, "opset", default=self._opset) < 13
        graph_merges_axes = self._opset < 13
        if axis != -1 and node_merges_axes != graph_merges_axes:
            raise NeedsIntegers
        del softmax.attribute[:]
        softmax.attribute.append(helper.make_attribute("axis", axis))

    def _only_reader(self, node: onnx.NodeProto, op_type: str) -> onnx.NodeProto:
        readers = self._builder.readers[node.output[0]]
        if len(readers) != 1 or readers[0].op_type != op_type:
            raise NeedsIntegers
        return readers[0]

    def _integer_layer(self, node: onnx.NodeProto) -> None:
        """Rewrite all of `Cast(layer(x, weights)) * (x_scale * weight_scale)`, where x is quantized during a run."""
        builder = self._builder
        x, weights, x_zero_point, weight_zero_point = _input_names(node, 4)
        cast = self._only_reader(node, "Cast")
        scaling = self._only_reader(cast, "Mul")
        scale_product = builder.producers[next(name for name in scaling.input if name != cast.output[0])]
        x_scale = builder.producers[x].output[1]
        if scale_product.op_type != "Mul" or x_scale not in scale_product.input:
            raise NeedsIntegers
        weight_scale = next(name for name in scale_product.input if name != x_scale)
        params = builder.read_params(weight_scale, weight_zero_point, -1 if node.op_type == "MatMulInteger" else 0)
        float_weights = builder.as_floats(weights, replace(params, scale=params.scale.ravel()))
        float_x = self._dynamic_floats(_Operand(x, x_scale, x_zero_point))
        builder.add_node_like(node, _INTEGER_LAYERS[node.op_type], [float_x, float_weights], scaling.output[:1])
        self._absorbed.update((*node.output, *cast.output, *scaling.output, *scale_product.output))

    def _add_dense(self, node: onnx.NodeProto, float_x: str, weights: _Operand, float_bias: str) -> None:
        output = node.output[0]
        matmul_output = f"{output}/product" if float_bias else output
        self._builder.add_node_like(node, "MatMul", [float_x, self._floats(weights, axis=-1)], [matmul_output])
        if float_bias:
            self._builder.add_node("Add", [matmul_output, float_bias], output, node.name)

    def _dynamic_matmul(self, node: onnx.NodeProto) -> None:
        x, weights, scale, zero_point, bias = _input_names(node, 5)
        self._add_dense(node, x, _Operand(weights, scale, zero_point), bias)

    def _matmul_to_float(self, node: onnx.NodeProto) -> None:
        x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias = _input_names(node, 7)
        float_x = self._dynamic_floats(_Operand(x, x_scale, x_zero_point))
        self._add_dense(node, float_x, _Operand(weights, weight_scale, weight_zero_point), bias)

    def _lstm(self, node: onnx.NodeProto) -> None:
        """It has the eight inputs of an LSTM, and then the parameters of its input weights and recurrent weights."""
        inputs = list(node.input[:8])
        inputs[1] = self._lstm_weights(_Operand(inputs[1], *_input_names(node, 2, start=8)))
        inputs[2] = self._lstm_weights(_Operand(inputs[2], *_input_names(node, 2, start=10)))
        self._builder.add_node_like(node, "LSTM", inputs, node.output)

    def _lstm_weights(self, weights: _Operand) -> str:
        """They are stored transposed, with a scale for each direction or for each of its columns."""
        params = self._builder.read_params(weights.scale, weights.zero_point)
        integers = self._builder.constants[weights.integers]
        shape = (len(integers), 1, -1)
        params = replace(params, scale=params.scale.reshape(shape), zero_point=params.zero_point.reshape(shape))
        floats = np.ascontiguousarray(params.dequantize(integers).swapaxes(1, 2))
        return self._builder.add_weight(weights.integers, floats, float(params.scale.max()))

    def _attention(self, node: onnx.NodeProto) -> None:
        x, weights, bias, x_scale, weight_scale, mask, x_zero_point, weight_zero_point, past = _input_names(node, 9)
        float_x = self._dynamic_floats(_Operand(x, x_scale, x_zero_point))
        float_weights = self._floats(_Operand(weights, weight_scale, weight_zero_point), axis=-1)
        layer = self._builder.add_node_like(node, "Attention", [float_x, float_weights, bias, mask, past], node.output)
        layer.domain = node.domain

    def _embed_layer_norm(self, node: onnx.NodeProto) -> None:
        """Its five weights are three tables, a scale and a shift. Their parameters follow the mask."""
        token_ids, segment_ids, *weights, mask = _input_names(node, 8)
        scales = _input_names(node, 5, start=8)
        zero_points = _input_names(node, 5, start=13)
        operands = map(_Operand, weights, scales, zero_points)
        float_weights = [self._floats(operand) if operand.integers else "" for operand in operands]
        inputs = [token_ids, segment_ids, *float_weights, mask]
        layer = self._builder.add_node_like(node, "EmbedLayerNormalization", inputs, node.output)
        layer.domain = node.domain

    def _pad(self, node: onnx.NodeProto) -> None:
        """A Pad of integers has an integer as its fill."""
        builder = self._builder
        x, pads, fill = _input_names(node, 3)
        params = builder.params_of[x]
        if fill in builder.params_of:
            float_fill = builder.as_floats(fill, params)
        else:
            integer = float(builder.constant(fill).item())
            per_tensor = params.per_tensor()
            float_fill = builder.add_literal((integer - per_tensor.zero) * per_tensor.scale)
        builder.add_node_like(node, "Pad", [x, pads, float_fill, *node.input[3:]], node.output[:1])
        builder.params_of[node.output[0]] = params

    def _clip(self, node: onnx.NodeProto) -> None:
        """A Clip or a Relu of integers has integers as its bounds."""
        builder = self._builder
        x, low_name, high_name = _input_names(node, 3)
        params = builder.params_of[x]
        low, high = integer_range(params.dtype)
        if low_name:
            low = builder.constant(low_name).item()
        if high_name:
            high = builder.constant(high_name).item()
        if node.op_type == "Relu":
            low = max(low, 0)
        builder.add_clip(node, x, params, params.float_range(low, high))
