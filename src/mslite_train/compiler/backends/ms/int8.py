"""Int8 activations. Each is rounded by a pair of casts, and a node between two pairs then works on the integers."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ir, ops
from mslite_train.compiler.backends.ms.writer import Writer, entries_of
from mslite_train.compiler.ir import QuantParams, Role, Value, rebuilt, rewrite
from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.edits import pruned
from mslite_train.formats.msfile.enums import FLOAT32, TYPE_CODES, Quantization

_CAST, _INT8 = "QuantDTypeCast", TYPE_CODES[np.dtype(np.int8)]
_LAYERS = ("Conv2DFusion", "MatMulFusion")
_KEEPING = ("Reshape", "Transpose", "MaxPoolFusion", "AvgPoolFusion")


def with_roundings(graph: ir.Graph) -> ir.Graph:
    """Of the constants, only a layer's weights stay on their grids."""

    def rounded(x: Value, quant_params: QuantParams | None) -> Value:
        return ops.convert(x, onto=quant_params) if quant_params else x

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        inputs = tuple(rounded(x, x.quant_params) if x.role is Role.INPUT else x for x in inputs)
        # Such a grid ends where the activation does.
        clips = y.op in (ops.relu, ops.relu6) and y.quant_params and y.quant_params.zero_point == -128
        clips = clips and y.quant_params and (y.op is ops.relu or 254.5 * y.quant_params.scale <= 6)
        return rounded(inputs[0] if clips or y.op is ops.convert else rebuilt(y, inputs), y.quant_params)

    others = (
        x
        for x in graph.values()
        if x.data is not None and x.quant_params and (x.quant_params.is_int32 or x.quant_params.axis is None)
    )
    return rewrite(graph, rule, {x: replace(x, quant_params=None) for x in others})


def rounding(w: Writer, y: Value, x: Value) -> int:
    whole = Tensor("", y.shape, _INT8, quantization=entries_of(y.attrs["onto"]))
    inputs = w.several(_CAST, [w[x]], [whole], src_t=FLOAT32, dst_t=_INT8)
    return w.several(_CAST, inputs, [Tensor("", y.shape)], src_t=_INT8, dst_t=FLOAT32)[0]


def _has_a_kernel(node: Node, inputs: list[Tensor], result: Tensor) -> bool:
    x, *others = inputs
    if x.constant or x.type != _INT8 or not 0 < len(x.shape) <= 4 or not 0 < len(result.shape) <= 4:
        return False
    if node.op in _KEEPING:
        return x.quantization == result.quantization
    if node.op == "AddFusion":
        return others[0].type == _INT8 and others[0].shape == x.shape
    if node.op not in _LAYERS or others[0].type != _INT8 or not all(other.constant for other in others):
        return False
    if node.op == "MatMulFusion":
        return len(x.shape) == len(others[0].shape) == 2 and not node.attrs["transpose_a"]
    return bool(node.attrs["group"] == 1 or node.attrs["group"] == x.shape[3] == result.shape[3])


def _whole_bias(x: Tensor, weights: Tensor, bias: Tensor | None, name: str, count: int) -> Tensor:
    assert x.quantization
    assert weights.quantization
    scales = np.array([entry["scale"] for entry in weights.quantization], np.float32) * x.quantization[0]["scale"]
    quant_params = QuantParams(tuple(scales.tolist()), 0, 0, True)
    whole = quant_params.quantize(bias.array() if bias else np.zeros(count, np.float32))
    return replace(Tensor(f"{name}/bias").holding(whole), quantization=entries_of(quant_params))


def with_int8_kernels(graph: Graph) -> Graph:
    tensors, casts = list(graph.tensors), [node for node in graph.nodes if node.op == _CAST]
    readers = Counter([*graph.outputs, *(at for node in graph.nodes for at in node.inputs)])
    sources = {node.outputs[0]: node.inputs[0] for node in casts if node.attrs["src_t"] == _INT8}
    targets = {node.inputs[0]: node.outputs[0] for node in casts if node.attrs["dst_t"] == _INT8}
    nodes: dict[int, Node] = {}  # By their first output.
    for node in (node for node in graph.nodes if node.outputs[0] not in nodes):
        inputs, result = [sources.get(at, at) for at in node.inputs], targets.get(node.outputs[0])
        given = [tensors[at] for at in inputs]
        if node.op == _CAST:
            node = replace(node, quantization=Quantization.ALL)
        elif result and readers[node.outputs[0]] == 1 and _has_a_kernel(node, given, tensors[result]):
            if node.op in _LAYERS:
                bias = given[2] if given[2:] else None
                tensors.append(_whole_bias(given[0], given[1], bias, node.name, tensors[result].shape[-1]))
                # A float node may read the same weights, and would have them decoded in place.
                tensors.append(replace(given[1], name=f"{node.name}/weights"))
                inputs[1:] = len(tensors) - 1, len(tensors) - 2
            node = replace(node, inputs=tuple(inputs), outputs=(result,), quantization=Quantization.ALL)
        nodes[node.outputs[0]] = node
    return pruned(graph.edited(tensors, nodes.values()), ())
