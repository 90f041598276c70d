"""The rule for Keras's MultiHeadAttention. `call.py` explains rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.call import Call, MaskedValue, Rule
from mslite_train.compiler.frontends.keras.layers import MASKED_LOGIT, as_boolean
from mslite_train.compiler.ir import Value, require


def _attention(
    call: Call,
    query: MaskedValue,
    value: MaskedValue,
    key: MaskedValue | None = None,
    *,
    attention_mask: MaskedValue | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    **masks: MaskedValue | None,
) -> Any:
    call.ignore("use_bias", "flash_attention", "query_shape", "key_shape", "value_shape", "output_shape")
    key_dim = call.get("key_dim")
    dropout_rate = call.get("dropout")
    rank = query.value.rank
    axes = [axis % (rank + 1) for axis in np.ravel(call.get("attention_axes", range(1, rank - 1))).tolist()]
    require(axes == list(range(1, rank - 1)), f"it attends along the axes {axes} alone")
    query, value, key = _take_masks(call, {"query": query, "value": value, "key": key or value}, masks)
    # In Keras 3 each of the four dense layers has the activity penalty, and in Keras 2 the layer as a whole.
    penalty = (0.0, 0.0) if call.is_keras_2 else call.penalty("activity_regularizer")

    q = _project_to_heads(call, "query", query.value, key_dim, penalty)
    k = _project_to_heads(call, "key", key.value, key_dim, penalty)
    v = _project_to_heads(call, "value", value.value, call.get("value_dim", key_dim), penalty)
    allowed = _combine_masks(query, value, key, attention_mask, is_causal=use_causal_mask)
    require(not allowed or rank == 3, "it has a mask, and more than one axis of steps")
    inputs = ops.AttentionInputs(q, k, v, mask=allowed)
    scale = 1 / math.sqrt(key_dim)
    # Keras 3 has two implementations, and the one for these cases also zeroes the masked probabilities.
    zeroes_masked = (dropout_rate or return_attention_scores) and not call.is_keras_2
    if return_attention_scores:
        probabilities = ops.attention_weights(inputs, scale, MASKED_LOGIT)
        if allowed and zeroes_masked:
            probabilities = ops.where(allowed, probabilities, 0)
        context = ops.numpy_matmul(call.dropout(probabilities, dropout_rate), v)
    else:
        context = ops.attend(inputs, scale, masked_score=MASKED_LOGIT, keep=_keep_probability(call, dropout_rate))
        if allowed and zeroes_masked:  # That changes only the queries whose keys are all masked.
            context = context * ops.reduce(ops.reduce_max, ops.as_float(allowed), [-1])
    y = _project_output(call, context, query.value)
    call.penalize(y, *penalty)
    output = MaskedValue(y, query.mask)
    if not return_attention_scores:
        return output
    shape = (*probabilities.shape[:2], *query.value.shape[1:-1], *key.value.shape[1:-1])
    return [output, MaskedValue(ops.view(probabilities, *shape))]


def _keep_probability(call: Call, dropout_rate: float) -> float:
    if call.is_inference or not dropout_rate:
        return 1.0
    call.check_training_is_not_forced("draws random numbers")
    return 1 - dropout_rate


def _take_masks(
    call: Call, inputs: Mapping[str, MaskedValue], keywords: dict[str, MaskedValue | None]
) -> list[MaskedValue]:
    """Return the inputs, each with the mask of its keyword argument, such as query_mask, or else with its own."""
    masked = []
    for name, x in inputs.items():
        mask = keywords.pop(f"{name}_mask", None)
        masked.append(MaskedValue(x.value, as_boolean(mask.value) if mask else x.mask))
    if call.is_since(3, 8):  # Keras removes the masks from the tensors themselves, so later layers get none either.
        for x in inputs.values():
            x.mask = None
    require(not keywords, f"it is called with {list(keywords)}")
    return masked


def _combine_masks(
    query: MaskedValue, value: MaskedValue, key: MaskedValue, attention_mask: MaskedValue | None, *, is_causal: bool
) -> Value | None:
    """Return which keys each query may attend to, in a shape that broadcasts to (batch, heads, queries, keys)."""
    masks = [ops.unsqueeze(x.mask, 1) for x in (value, key) if x.mask]
    if query.mask:
        masks.append(ops.unsqueeze(query.mask, 2))
    if is_causal:
        query_positions = ops.view(ops.arange(query.value.shape[1]), 1, -1, 1)
        masks.append(ops.arange(value.value.shape[1]) <= query_positions)
    if attention_mask:
        masks.append(as_boolean(attention_mask.value))
    masks = [ops.unsqueeze(mask, -3) if mask.rank == 3 else mask for mask in dict.fromkeys(masks)]
    return functools.reduce(ops.minimum, masks) if masks else None


def _project_to_heads(call: Call, part: str, x: Value, head_size: int, penalty: tuple[float, float]) -> Value:
    """Apply the dense layer for the query, the key or the value. Return (batch, heads, steps, head_size)."""
    heads = call.get("num_heads")
    features = x.shape[-1]
    kernel = call.weight(f"{part}/kernel", (features, heads, head_size))
    y = ops.numpy_matmul(ops.view(ops.as_float(x), x.shape[0], -1, features), ops.view(kernel, features, -1))
    if f"{part}/bias" in call.layer.weights:
        y = y + ops.view(call.weight(f"{part}/bias", (heads, head_size)), -1)
    call.penalize(y, *penalty)
    return ops.move_axis(ops.view(y, *y.shape[:2], heads, head_size), 2, 1)


def _project_output(call: Call, context: Value, query: Value) -> Value:
    """Join the heads of `context`, which is (batch, heads, steps, head_size), and apply the last dense layer."""
    joined = ops.view(ops.move_axis(context, 1, 2), *query.shape[:-1], -1)
    sizes = np.ravel(call.layer.config.get("output_shape") or query.shape[-1]).tolist()
    kernel = call.weight("attention_output/kernel", (call.get("num_heads"), context.shape[-1], *sizes))
    y = ops.view(ops.numpy_matmul(joined, ops.view(kernel, joined.shape[-1], -1)), *joined.shape[:-1], *sizes)
    if "attention_output/bias" in call.layer.weights:
        y = y + call.weight("attention_output/bias", sizes)
    return y


RULES: dict[str, Rule] = {"MultiHeadAttention": _attention}
