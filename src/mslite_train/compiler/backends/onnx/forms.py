"""Layers as ONNX has them: with channels first and a bias of their own, and with each rounding to int8 spelled out."""

from __future__ import annotations

from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Op, Value, rebuilt, rewrite
from mslite_train.compiler.ops.pointwise import elementwise
from mslite_train.compiler.passes.cleanup import without_common_subexpressions
from mslite_train.compiler.passes.folding import is_weighted
from mslite_train.compiler.passes.layers import Layer, layers_of
from mslite_train.compiler.passes.layout import with_few_moves, without_transposes

# The attribute `kind` is ONNX's operator, and `settings` has its attributes.
layer = Op("onnx_layer", lambda x, *_, result, **__: (result, x.dtype), None)
rounded = elementwise("onnx_rounded", lambda x, quant_params: quant_params.dequantize(quant_params.quantize(x)))

_KINDS = {
    ops.conv: "Conv",
    ops.conv_transpose: "ConvTranspose",
    ops.max_pool: "MaxPool",
    ops.average_pool: "AveragePool",
}


def _settings(y: Value, flat: bool) -> dict[str, Any]:
    window: ops.Window = y.attrs["window"]
    found: dict[str, Any] = {"kernel_shape": window.size[flat:], "strides": window.strides[flat:]}
    if "groups" in y.attrs:
        found |= {"dilations": window.dilations[flat:], "group": y.attrs["groups"]}
    # ONNX Runtime takes the rule only without dilation.
    if window.same and any(map(any, window.pads)) and max(window.dilations) == 1 < max(window.strides):
        return found | {"auto_pad": "SAME_UPPER"}
    return found | {"pads": tuple(pair[side] for side in range(2) for pair in window.pads[flat:])}


def _spatial(y: Value, x: Value, *weights: Value) -> Value:
    """An image of one row is a signal."""
    assert y.op
    window: ops.Window = y.attrs["window"]
    is_signal = not weights or weights[0].attrs.get("filter_rank") != 2
    flat = is_signal and x.shape[1] == y.shape[1] == window.size[0] == 1 and not any(window.pads[0])
    x, shape = (ops.squeeze(x, 1), (y.shape[0], *y.shape[2:])) if flat else (x, y.shape)
    result = (shape[0], shape[-1], *shape[1:-1])
    y = layer(ops.move_axis(x, -1, 1), *weights, kind=_KINDS[y.op], settings=_settings(y, flat), result=result)
    return ops.unsqueeze(ops.move_axis(y, 1, -1), 1) if flat else ops.move_axis(y, 1, -1)


def _dense(y: Value, x: Value, weights: Value, *bias: Value) -> Value:
    """Only Gemm takes PyTorch's weights as they are, and only for rows."""
    if x.rank > 2 and not y.attrs["flips"][1]:
        return sum(bias, rebuilt(y, [x, weights]))
    rows, settings = ops.view(x, -1, x.shape[-1]), {"transB": int(y.attrs["flips"][1])}
    result = layer(rows, weights, *bias, kind="Gemm", settings=settings, result=(rows.shape[0], y.shape[-1]))
    return ops.view(result, *y.shape)


def _rebuilt(y: Value, inputs: list[Value]) -> Value:
    """A function of each number goes before a reshape, which may then meet its inverse."""
    if y.op and y.op.elementwise and len(inputs) == 1 and inputs[0].op is ops.reshape:
        return rebuilt(inputs[0], [_rebuilt(y, [inputs[0].inputs[0]])])
    return rebuilt(y, inputs)


def in_onnx_forms(graph: Graph) -> Graph:
    layers = layers_of(graph)
    made = {x: rounded(x, quant_params=x.quant_params) for x in graph.inputs if x.quant_params}

    def rule(y: Value, _: tuple[Value, ...]) -> Value | None:
        if y not in layers:
            return None
        core, bias, activation = vars(layers[y]).values()
        inputs = [*(made.get(x, x) for x in core.inputs), *filter(None, [bias])]
        if core.op in _KINDS or is_weighted(core):
            result = (_spatial if core.op in _KINDS else _dense)(core, *inputs)
        else:
            result = inputs[0] if core.op is ops.convert else _rebuilt(core, inputs)
        result = _rebuilt(y, [result]) if activation else result
        made[y] = _rebuilt(rounded(result, quant_params=y.quant_params), [result]) if y.quant_params else result
        return made[y]

    graph = with_few_moves(without_transposes(rewrite(graph, rule), last_axis_only=()))
    return without_common_subexpressions(graph)


def each_alone(graph: Graph) -> dict[Value, Layer]:
    return {y: Layer(y) for y in graph.values() if y.op and y.depends_on_inputs}
