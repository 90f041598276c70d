"""Rewrites a graph's layers into the forms that ONNX has, before `kernels.py` emits them.

The compiler's graph has channels last, and adds a bias with an operator of its own. ONNX's layers have channels first
and take the bias as an input. A quantized value becomes a float that is explicitly rounded to int8 and back.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.backends.onnx import recurrent
from mslite_train.compiler.ir import Graph, Op, Value, rebuild, rewrite
from mslite_train.compiler.ops.pointwise import elementwise
from mslite_train.compiler.passes.cleanup import without_common_subexpressions
from mslite_train.compiler.passes.folding import is_weighted_layer
from mslite_train.compiler.passes.layer_fusion import FusedLayer, fuse_layers
from mslite_train.compiler.passes.layout import with_reshapes_merged, without_transposes

# A convolution, a pool or a Gemm. The attribute `kind` is ONNX's operator, and `settings` has its attributes.
layer = Op("onnx_layer", lambda x, *_, result, **__: (result, x.dtype), None)
fake_quantize = elementwise("onnx_rounded", lambda x, quant_params: quant_params.dequantize(quant_params.quantize(x)))

_ONNX_OPERATORS = {
    ops.conv: "Conv",
    ops.conv_transpose: "ConvTranspose",
    ops.max_pool: "MaxPool",
    ops.average_pool: "AveragePool",
}


def _onnx_attributes(y: Value, *, is_1d: bool) -> dict[str, Any]:
    window: ops.Window = y.attrs["window"]
    axes = slice(1 if is_1d else 0, None)
    attrs: dict[str, Any] = {"kernel_shape": window.size[axes], "strides": window.strides[axes]}
    if "groups" in y.attrs:
        attrs |= {"dilations": window.dilations[axes], "group": y.attrs["groups"]}
    # ONNX Runtime takes auto_pad only without dilation. With strides of 1, explicit pads hold for any size.
    has_pads = window.pads != window.unpadded().pads
    if window.same and has_pads and max(window.dilations) == 1 and max(window.strides) > 1:
        return attrs | {"auto_pad": "SAME_UPPER"}
    return attrs | {"pads": tuple(pair[side] for side in range(2) for pair in window.pads[axes])}


def _conv_or_pool(y: Value, x: Value, *weights: Value) -> Value:
    """Return the layer with channels first, between two transposes. On an image of one row, it is the 1D layer."""
    assert y.op
    window: ops.Window = y.attrs["window"]
    may_be_1d = not weights or weights[0].attrs.get("filter_rank") != 2
    is_1d = may_be_1d and x.shape[1] == y.shape[1] == window.size[0] == 1 and window.pads[0] == (0, 0)
    shape = y.shape
    if is_1d:
        x = ops.squeeze(x, 1)
        shape = (shape[0], *shape[2:])
    channels_first_shape = (shape[0], shape[-1], *shape[1:-1])
    y = layer(
        ops.move_axis(x, -1, 1),
        *weights,
        kind=_ONNX_OPERATORS[y.op],
        settings=_onnx_attributes(y, is_1d=is_1d),
        result=channels_first_shape,
    )
    return ops.unsqueeze(ops.move_axis(y, 1, -1), 1) if is_1d else ops.move_axis(y, 1, -1)


def _dense(y: Value, x: Value, weights: Value, *bias: Value) -> Value:
    """Prefer Gemm, which takes weights in PyTorch's layout as they are, but only a matrix as its input."""
    if x.rank > 2 and not y.attrs["flips"][1]:
        return sum(bias, rebuild(y, [x, weights]))
    rows = ops.view(x, -1, x.shape[-1])
    settings = {"transB": int(y.attrs["flips"][1])}
    result = layer(rows, weights, *bias, kind="Gemm", settings=settings, result=(rows.shape[0], y.shape[-1]))
    return ops.view(result, *y.shape)


def _rebuilt_before_reshapes(y: Value, inputs: list[Value]) -> Value:
    """Apply `y`'s operator to `inputs`. A unary one goes before a reshape, which may then cancel with the next."""
    if y.op and y.op.elementwise and len(inputs) == 1 and inputs[0].op is ops.reshape:
        return rebuild(inputs[0], [_rebuilt_before_reshapes(y, [inputs[0].inputs[0]])])
    return rebuild(y, inputs)


def with_onnx_layers(graph: Graph) -> Graph:
    """Return the graph with ONNX's layers, and without the transposes between them that cancel."""
    layers = fuse_layers(graph)
    replacements = {x: fake_quantize(x, quant_params=x.quant_params) for x in graph.inputs if x.quant_params}
    recurrent_results: dict[Hashable, list[Value]] = {}

    def rule(y: Value, _: tuple[Value, ...]) -> Value | None:
        if y not in layers:
            return None
        core = layers[y].core
        inputs = [replacements.get(x, x) for x in core.inputs]
        if bias := layers[y].bias:
            inputs.append(bias)
        if core.op in _ONNX_OPERATORS:
            result = _conv_or_pool(core, *inputs)
        elif is_weighted_layer(core):
            result = _dense(core, *inputs)
        elif core.op is ops.recurrent:
            key = ops.node_key(core, inputs)
            if key not in recurrent_results:
                recurrent_results[key] = recurrent.in_onnx_layout(ops.cell_of(core), ops.RecurrentInputs.of(inputs))
            result = recurrent_results[key][core.attrs["of"]]
        elif core.op is ops.convert:
            result = inputs[0]
        else:
            result = _rebuilt_before_reshapes(core, inputs)
        if layers[y].activation:
            result = _rebuilt_before_reshapes(y, [result])
        if y.quant_params:
            result = _rebuilt_before_reshapes(fake_quantize(result, quant_params=y.quant_params), [result])
        replacements[y] = result
        return result

    graph = with_reshapes_merged(without_transposes(rewrite(graph, rule), last_axis_only=()))
    return without_common_subexpressions(graph)


def unfused_layers(graph: Graph) -> dict[Value, FusedLayer]:
    """Return each computed value as a layer of its own, since ONNX fuses no activations."""
    return {y: FusedLayer(y) for y in graph.values() if y.op and y.depends_on_inputs}
