"""The composite for scaled dot-product attention.

It computes `dropout(softmax(where(mask, scale * queries @ keys.T + bias, masked_score))) @ values`. Its attributes:

- `scale`.
- `masked_score`: a finite number. A mask of minus infinity is part of the bias, and `passes/masked_softmax.py` sees to
  the rows that it covers entirely.
- `keep`: the probability that dropout keeps an attention weight.
- `onnx_opset`, which may be missing: that of the source. It tells an ONNX export which operators it may use.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mslite_train.compiler.ir import BOOL, DType, Shape, Value, require
from mslite_train.compiler.ir.sizes import are_equal, example_of
from mslite_train.compiler.ops.composites import composite, if_given, or_empty
from mslite_train.compiler.ops.layers import dropout, matmul
from mslite_train.compiler.ops.pointwise import aligned_axis, broadcast_shape, common_dtype, where
from mslite_train.compiler.ops.reductions import softmax

FIRST_OPSET_WITH_ATTENTION = 23  # Of ONNX. It has also brought the RMS norm.


class AttentionInputs(NamedTuple):
    """The inputs of `attention`. Their leading axes, such as the batch and the heads, broadcast."""

    queries: Value  # (..., queries, head size)
    keys: Value  # (..., keys, head size)
    values: Value  # (..., keys, size of a value)
    bias: Value | None = None  # Floats that broadcast to the scores, which are (..., queries, keys).
    mask: Value | None = None  # Booleans that do so. They are true where a query may attend to a key.

    @staticmethod
    def of(inputs: Sequence[Value]) -> AttentionInputs:
        queries, keys, values, bias, mask = inputs
        return AttentionInputs(queries, keys, values, if_given(bias), if_given(mask))

    @property
    def scores_shape(self) -> Shape:
        leading = broadcast_shape(self.queries.shape[:-2], self.keys.shape[:-2])
        return (*leading, self.queries.shape[-2], self.keys.shape[-2])


def attention_weights(inputs: AttentionInputs, scale: float, masked_score: float = 0.0) -> Value:
    """Return the probabilities with which each query attends to the keys, before dropout."""
    queries, keys = inputs.queries, inputs.keys
    if example_of(keys.shape[-1]) <= example_of(keys.shape[-2]):  # The smaller tensor is scaled.
        scores = matmul(queries * scale, keys, flips=(False, True))
    else:
        scores = matmul(queries, keys, flips=(False, True)) * scale
    if inputs.bias:
        scores = scores + inputs.bias
    if inputs.mask:
        scores = where(inputs.mask, scores, masked_score)
    return softmax(scores, axes=(scores.rank - 1,))


def _decompose_attention(
    *operands: Value, scale: float, masked_score: float, keep: float, onnx_opset: int = 0
) -> list[Value]:
    inputs = AttentionInputs.of(operands)
    weights = dropout(attention_weights(inputs, scale, masked_score), keep=keep)
    return [matmul(weights, inputs.values, flips=(False, False))]


def _infer_attention(*operands: Value, masked_score: float, **_: object) -> tuple[Shape, DType]:
    inputs = AttentionInputs.of(operands)
    queries, keys, values, bias, mask = inputs
    fits = min(queries.rank, keys.rank, values.rank) >= 2 and are_equal(
        keys.shape[-2:], (values.shape[-2], queries.shape[-1])
    )
    require(fits, f"its queries {queries.shape}, keys {keys.shape} and values {values.shape} do not fit each other")
    scores_shape = inputs.scores_shape
    for x in filter(None, (bias, mask)):
        fits = are_equal(broadcast_shape(scores_shape, x.shape), scores_shape)
        require(fits, f"its mask {x.shape} does not fit its scores {scores_shape}")
    dtype = common_dtype(*filter(None, (queries, keys, values, bias)))
    require(dtype.kind == "f", f"it needs floats, not {dtype}")
    require(not mask or (mask.dtype == BOOL and math.isfinite(masked_score)), "its mask is damaged")
    leading = broadcast_shape(scores_shape[:-2], values.shape[:-2])
    return (*leading, queries.shape[-2], values.shape[-1]), dtype


def _attention_axis(y: Value, position: int, axis: int) -> int | None:
    """The leading axes, the queries' rows and the values' columns survive."""
    name = AttentionInputs._fields[position]
    if not if_given(y.inputs[position]):
        return None
    axis = aligned_axis(y, position, axis)
    surviving_axis = {"keys": None, "values": y.rank - 1}.get(name, y.rank - 2)
    return axis if axis < y.rank - 2 or axis == surviving_axis else None


def _simplify_attention(*operands: Value, **attrs: object) -> Value | None:
    """Leave out a bias of zeros, and a mask that lets everything through."""
    *projections, bias, mask = operands
    if bias.fill_value == 0:
        return attention(*projections, or_empty(None), mask, **attrs)
    return attention(*projections, bias, or_empty(None), **attrs) if mask.fill_value == 1 else None


attention = composite(
    "attention", _infer_attention, _decompose_attention, axis=_attention_axis, simplify=_simplify_attention
)


def attend(inputs: AttentionInputs, scale: float, *, masked_score: float = 0.0, keep: float = 1.0) -> Value:
    """Return the `attention` of those inputs."""
    return attention(*map(or_empty, inputs), scale=float(scale), masked_score=float(masked_score), keep=float(keep))
