"""The rules for the layers that ONNX Runtime's optimizers fuse with their neighbours, other than attention."""

from __future__ import annotations

from dataclasses import replace

from onnx import helper

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import add_bias, optional_inputs
from mslite_train.compiler.frontends.onnx import arithmetic, convolutions, layers
from mslite_train.compiler.frontends.onnx.call import Call, OnnxValue, Rule
from mslite_train.compiler.ir import INT, Value, require
from mslite_train.errors import ModelError

# The activations that can be fused into a layer, each with the attributes that its `activation_params` stand for.
_ACTIVATION_ATTRIBUTES = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softplus": (),
    "HardSwish": (),
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _apply_activation(call: Call, x: Value, settings: dict[str, float]) -> Value:
    """Apply the node's fused activation, by the rule of that operator with `settings` as its attributes."""
    name = call.get("activation")
    if name == "Softsign":
        return x / (ops.absolute(x) + 1)
    if name == "ThresholdedRelu":
        return ops.where(x > settings.get("alpha", 1.0), x, 0)
    require(name in _ACTIVATION_ATTRIBUTES, f"its activation {name!r} is not supported")
    attributes = {key: helper.make_attribute(key, value) for key, value in settings.items()}
    y = arithmetic.RULES[name](replace(call, attributes=attributes, read_attributes=set()), x)
    assert isinstance(y, Value)
    return y


def _convolution(call: Call, x: Value, filters: Value, bias: Value | None = None, skip: Value | None = None) -> Value:
    y = convolutions.convolution(call, x, filters, bias)
    if skip:
        y = y + skip
    activation = call.get("activation")
    if not activation:
        return y
    names = _ACTIVATION_ATTRIBUTES.get(activation, ())
    return _apply_activation(call, y, dict(zip(names, call.get("activation_params", ()), strict=False)))


def _gemm(call: Call, *inputs: Value) -> Value:
    y = layers.gemm(call, *inputs)
    settings = {name: call.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return _apply_activation(call, y, {name: value for name, value in settings.items() if value is not None})


def _matmul(call: Call, a: Value, b: Value) -> Value:
    if call.get("transBatchA"):
        a = ops.move_axis(a, 0, -2)
    if call.get("transBatchB"):
        b = ops.move_axis(b, 0, -2)
    flip_a = bool(call.get("transA")) and a.rank > 1
    flip_b = bool(call.get("transB")) and b.rank > 1
    return ops.numpy_matmul(a, b, flip_a=flip_a, flip_b=flip_b) * float(call.get("alpha", 1.0))


def _skip_norm(
    call: Call, x: Value, skip: Value, scale: Value, shift: Value | None, bias: Value | None, *, centre: bool
) -> tuple[OnnxValue, ...]:
    """Normalize `x + skip + bias`. The outputs are the result, two statistics that are not computed, and that sum."""
    total = add_bias(x + skip, bias)
    y = ops.normalize(total, [x.rank - 1], call.get("epsilon", 1e-12), scale, shift, centre=centre)
    return y, [], [], total


def _skip_layer_norm(call: Call, x: Value, skip: Value, scale: Value, *others: Value | None) -> tuple[OnnxValue, ...]:
    shift, bias = optional_inputs(others, 2)
    return _skip_norm(call, x, skip, scale, shift, bias, centre=True)


def _skip_rms_norm(call: Call, x: Value, skip: Value, scale: Value, *others: Value | None) -> tuple[OnnxValue, ...]:
    (bias,) = optional_inputs(others, 1)
    return _skip_norm(call, x, skip, scale, None, bias, centre=False)


def _embed_layer_norm(call: Call, token_ids: Value, *others: Value | None) -> tuple[Value, ...]:
    """BERT's first layer: the sum of the embeddings of tokens, positions and segments, and a layer norm.

    It also returns the number of tokens in each sample, which attention takes as its mask, and the sum before the norm.
    """
    segment_ids, word_table, position_table, segment_table, scale, shift, mask, positions = optional_inputs(others, 8)
    if not (word_table and position_table and scale and shift):
        raise ModelError("it lacks a table, its scale or its shift")
    call.ignore("mask_index_type")
    batch_size, length = token_ids.shape
    max_length = position_table.shape[0]
    require(positions or length <= max_length, f"it has {max_length} positions, and the length is {length}")
    # The tables are the node's inputs 2, 3 and 4.
    total = ops.gather(word_table, token_ids, 0, call.hints.padding_row(2))
    if positions:
        total += ops.gather(position_table, positions, 0, call.hints.padding_row(3))
    else:
        total += ops.narrow(position_table, 0, 0, length)
    if segment_ids and segment_table:
        total += ops.gather(segment_table, segment_ids, 0, call.hints.padding_row(4))
    y = ops.normalize(total, [2], call.get("epsilon", 1e-12), scale, shift)
    if not mask:
        return y, ops.full((batch_size,), 0, INT), total
    token_counts = ops.reduce(ops.reduce_sum, ops.cast(ops.equal(mask, 1), dtype=INT), [1], keep=False)
    return y, token_counts, total


RULES: dict[str, Rule] = {
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "TransposeMatMul": _matmul,
    "EmbedLayerNormalization": _embed_layer_norm,
    "SimplifiedLayerNormalization": layers.rms_norm,
    "SkipLayerNormalization": _skip_layer_norm,
    "SkipSimplifiedLayerNormalization": _skip_rms_norm,
    "Gelu": lambda call, x: ops.gelu(x),
    "BiasGelu": lambda call, x, bias: ops.gelu(x + bias),
    "FastGelu": lambda call, x, bias=None: ops.tanh_gelu(add_bias(x, bias)),
    "QuickGelu": lambda call, x: x * ops.sigmoid(x * call.get("alpha", 1.702)),
}
