"""Int8 activations in a .ms export, in two steps around the lowering.

First each quantized value is *fake-quantized*, by a cast to int8 and a cast back to float. In the lowered graph, a node
between two such pairs is then connected to the int8 tensors directly, if MindSpore Lite has an int8 kernel for it.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ir, ops
from mslite_train.compiler.backends.ms.writer import Writer, quantization_entries
from mslite_train.compiler.ir import QuantParams, Role, Value, rebuild, rewrite
from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.edits import prune
from mslite_train.formats.msfile.enums import FLOAT32, TYPE_CODES, Quantization

_CAST, _INT8 = "QuantDTypeCast", TYPE_CODES[np.dtype(np.int8)]
_LAYERS = ("Conv2DFusion", "MatMulFusion")
_SAME_SCALE_OPS = ("Reshape", "Transpose", "MaxPoolFusion", "AvgPoolFusion")


def with_fake_quantization(graph: ir.Graph) -> ir.Graph:
    """Mark each quantized activation with `ops.convert`. Of the constants, only layers' weights stay quantized."""

    def fake_quantize(x: Value, quant_params: QuantParams | None) -> Value:
        return ops.convert(x, onto=quant_params) if quant_params else x

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        inputs = tuple(fake_quantize(x, x.quant_params) if x.role is Role.INPUT else x for x in inputs)
        is_only_rounding = y.op is ops.convert or _is_implied_by_quantization(y)
        return fake_quantize(inputs[0] if is_only_rounding else rebuild(y, inputs), y.quant_params)

    as_floats = {}
    for x in graph.values():
        if x.data is not None and x.quant_params and (x.quant_params.bits == 32 or x.quant_params.axis is None):
            as_floats[x] = replace(x, quant_params=None)
    return rewrite(graph, rule, as_floats)


def _is_implied_by_quantization(y: Value) -> bool:
    """Whether `y` is a ReLU or ReLU6 whose int8 range ends where it clips, so that quantizing does its work."""
    if y.op not in (ops.relu, ops.relu6) or not y.quant_params or y.quant_params.zero_point != -128:
        return False
    return y.op is ops.relu or 254.5 * y.quant_params.scale <= 6  # Then 6 rounds to the largest of the 256 values.


def emit_fake_quantization(writer: Writer, y: Value, x: Value) -> int:
    quantized = Tensor("", y.shape, _INT8, quantization=quantization_entries(y.attrs["onto"]))
    inputs = writer.multi_output_node(_CAST, [writer[x]], [quantized], src_t=FLOAT32, dst_t=_INT8)
    return writer.multi_output_node(_CAST, inputs, [Tensor("", y.shape)], src_t=_INT8, dst_t=FLOAT32)[0]


def _has_int8_kernel(node: Node, inputs: list[Tensor], result: Tensor) -> bool:
    x, *others = inputs
    if x.is_constant or x.type != _INT8 or not 0 < len(x.shape) <= 4 or not 0 < len(result.shape) <= 4:
        return False
    if node.op in _SAME_SCALE_OPS:
        return x.quantization == result.quantization
    if node.op == "AddFusion":
        return others[0].type == _INT8 and others[0].shape == x.shape
    if node.op not in _LAYERS or others[0].type != _INT8 or not all(other.is_constant for other in others):
        return False
    if node.op == "MatMulFusion":
        return len(x.shape) == len(others[0].shape) == 2 and not node.attrs["transpose_a"]
    return bool(node.attrs["group"] == 1 or node.attrs["group"] == x.shape[3] == result.shape[3])


def _int32_bias(x: Tensor, weights: Tensor, bias: Tensor | None, name: str, count: int) -> Tensor:
    """Return the bias of a layer with `count` channels, in the scales of its int32 sums. Without a bias, it is zero."""
    assert x.quantization
    assert weights.quantization
    scales = np.array([entry["scale"] for entry in weights.quantization], np.float32) * x.quantization[0]["scale"]
    quant_params = QuantParams(tuple(scales.tolist()), axis=0, bits=32)
    quantized = quant_params.quantize(bias.array() if bias else np.zeros(count, np.float32))
    return replace(Tensor(f"{name}/bias").with_value(quantized), quantization=quantization_entries(quant_params))


def with_int8_kernels(graph: Graph) -> Graph:
    """Connect each node that has an int8 kernel to the int8 tensors, and drop the casts that are then unused."""
    tensors = list(graph.tensors)
    casts = [node for node in graph.nodes if node.op == _CAST]
    reader_counts = Counter([*graph.outputs, *(index for node in graph.nodes for index in node.inputs)])
    int8_before = {node.outputs[0]: node.inputs[0] for node in casts if node.attrs["src_t"] == _INT8}
    int8_after = {node.inputs[0]: node.outputs[0] for node in casts if node.attrs["dst_t"] == _INT8}
    nodes: dict[int, Node] = {}  # By their first output.
    # The indices of int8 layers' weights and biases. The steps of a recurrent layer share theirs.
    layer_constants: dict[object, tuple[int, int]] = {}
    for node in graph.nodes:
        if node.outputs[0] in nodes:  # It is a cast to int8, whose output an int8 node now writes.
            continue
        inputs = [int8_before.get(index, index) for index in node.inputs]
        result = int8_after.get(node.outputs[0])
        input_tensors = [tensors[index] for index in inputs]
        if node.op == _CAST:
            node = replace(node, quantization=Quantization.ALL)
        elif result and reader_counts[node.outputs[0]] == 1 and _has_int8_kernel(node, input_tensors, tensors[result]):
            if node.op in _LAYERS:
                x, weights = input_tensors[:2]
                key = *inputs[1:], str(x.quantization)
                if key not in layer_constants:
                    bias = input_tensors[2] if len(input_tensors) > 2 else None
                    layer_constants[key] = len(tensors) + 1, len(tensors)
                    tensors.append(_int32_bias(x, weights, bias, node.name, tensors[result].shape[-1]))
                    # The weights are copied: a float node may read them too, and would have them dequantized in place.
                    tensors.append(replace(weights, name=f"{node.name}/weights"))
                inputs[1:] = layer_constants[key]
            node = replace(node, inputs=tuple(inputs), outputs=(result,), quantization=Quantization.ALL)
        nodes[node.outputs[0]] = node
    return prune(graph.edited(tensors, nodes.values()), ())
