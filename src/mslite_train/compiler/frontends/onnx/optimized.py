"""The layers that ONNX Runtime's optimizers fuse, other than attention and its norms."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import helper

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx import arithmetic, layers, windows
from mslite_train.compiler.frontends.onnx.call import Call, Rule
from mslite_train.compiler.ir import INT, Value, literal, require
from mslite_train.errors import ModelError

# The activations that a layer may take in, with the attributes that its parameters stand for.
_ACTIVATIONS = {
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


def _activated(call: Call, x: Value, settings: dict[str, float]) -> Value:
    name = call.get("activation")
    if name == "Softsign":
        return x / (ops.absolute(x) + 1)
    if name == "ThresholdedRelu":
        return ops.where(x > settings.get("alpha", 1.0), x, 0)
    require(name in _ACTIVATIONS, f"its activation {name!r} is not supported")
    attributes = {key: helper.make_attribute(key, value) for key, value in settings.items()}
    y = arithmetic.RULES[name](replace(call, attributes=attributes, read=set()), x)
    assert isinstance(y, Value)
    return y


def _convolution(call: Call, x: Value, filters: Value, bias: Value | None = None, skip: Value | None = None) -> Value:
    y = windows.RULES["Conv"](call, x, filters, bias)
    assert isinstance(y, Value)
    y = y + skip if skip else y
    if not call.get("activation"):
        return y
    names = _ACTIVATIONS.get(call.get("activation"), ())
    return _activated(call, y, dict(zip(names, call.get("activation_params", ()), strict=False)))


def _gemm(call: Call, *inputs: Value) -> Value:
    y = layers.RULES["Gemm"](call, *inputs)
    assert isinstance(y, Value)
    given = {name: call.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")}
    return _activated(call, y, {name: value for name, value in given.items() if value is not None})


def _matmul(call: Call, a: Value, b: Value) -> Value:
    if call.get("transBatchA"):
        a = ops.move_axis(a, 0, -2)
    if call.get("transBatchB"):
        b = ops.move_axis(b, 0, -2)
    flip_a, flip_b = bool(call.get("transA")) and a.rank > 1, bool(call.get("transB")) and b.rank > 1
    return ops.numpy_matmul(a, b, flip_a=flip_a, flip_b=flip_b) * float(call.get("alpha", 1.0))


def _embeddings(call: Call, tokens: Value, *others: Value | None) -> tuple[Value, ...]:
    """Also gives the number of tokens in each sample, which is attention's mask, and the sum before the norm."""
    segments, words, positions, kinds, scale, shift, mask, places = (*others, None, None)[:8]
    if not (words and positions and scale and shift):
        raise ModelError("it lacks a table, its scale or its shift")
    call.ignore("mask_index_type")
    rows, length = tokens.shape
    require(
        places or length <= positions.shape[0], f"it has {positions.shape[0]} positions, and the length is {length}"
    )
    total = ops.gather(words, tokens, 0, call.notes.padding_row(2))
    if places:
        total += ops.gather(positions, places, 0, call.notes.padding_row(3))
    else:
        total += ops.narrow(positions, 0, 0, length)
    if segments and kinds:
        total += ops.gather(kinds, segments, 0, call.notes.padding_row(4))
    y = ops.normalized(total, [2], call.get("epsilon", 1e-12)) * scale + shift
    if not mask:
        return y, literal(np.zeros(rows, INT)), total
    return y, ops.reduce(ops.reduce_sum, ops.cast(ops.equal(mask, 1), dtype=INT), [1], keep=False), total


RULES: dict[str, Rule] = {
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "TransposeMatMul": _matmul,
    "EmbedLayerNormalization": _embeddings,
}
