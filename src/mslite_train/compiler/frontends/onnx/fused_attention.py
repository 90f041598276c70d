"""The rules for ONNX Runtime's attention operators and rotary embeddings.

The operators take and give (batch, time, features). In between, tensors are (batch, head, time, head size). A key-value
cache has to be empty.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.attention_heads import merge_heads, repeat_heads, rotated_halves, split_heads
from mslite_train.compiler.frontends.common import add_bias, optional_inputs
from mslite_train.compiler.frontends.onnx.call import Call, Rule
from mslite_train.compiler.ir import Shape, Value, literal, require
from mslite_train.compiler.ir.sizes import are_equal
from mslite_train.errors import ModelError, Option

_MASKED_SCORE = -1e30  # It is finite, so that a query whose keys are all masked gets no NaN.
_ROTARY_TABLE_INPUTS = {"RotaryEmbedding": slice(2, 4), "GroupQueryAttention": slice(7, 9)}


def find_rotary_tables(graph: onnx.GraphProto) -> set[str]:
    """Return the names of the tables of cosines and sines, which look like parameters but must not train."""
    readers = (node for node in graph.node if node.op_type in _ROTARY_TABLE_INPUTS)
    return {name for node in readers for name in node.input[_ROTARY_TABLE_INPUTS[node.op_type]]}


def _rotate(x: Value, positions: Value | None, cos_table: Value, sin_table: Value, *, interleaved: bool) -> Value:
    """Apply a rotary embedding to the first features of each head. Without `positions`, they count from 0.

    The tables have a row for each position, and a column for each pair of features. The two features of a pair are
    neighbours if `interleaved`, and otherwise lie in two halves.
    """
    length = x.shape[2]
    max_length, pair_count = cos_table.shape[:2]
    if positions:
        cos, sin = (ops.unsqueeze(ops.gather(table, positions, 0), 1) for table in (cos_table, sin_table))
    else:
        require(length <= max_length, f"it has {max_length} positions, and the length is {length}")
        cos, sin = (ops.narrow(table, 0, 0, length) for table in (cos_table, sin_table))
    rotated_size = 2 * pair_count
    features = ops.narrow(x, 3, 0, rotated_size)
    if interleaved:
        a, b = (ops.select(ops.view(features, *x.shape[:3], pair_count, 2), 4, index) for index in (0, 1))
        parts = [ops.view(ops.stack([a * cos - b * sin, b * cos + a * sin], 4), *features.shape)]
    else:
        parts = rotated_halves(features, cos, sin)
    if x.shape[3] != rotated_size:
        parts.append(ops.narrow(x, 3, rotated_size, x.shape[3] - rotated_size))
    return ops.join(parts, 3)


def _rotary_embedding(call: Call, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    is_plain = call.get("scale", 1) == 1 and not call.get("is_packed_batching")
    require(is_plain, "scales and packed rows are not supported")
    rotated_size = 2 * cos.shape[1]
    require(call.get("rotary_embedding_dim", 0) in (0, rotated_size), "its tables do not fit rotary_embedding_dim")
    if positions.rank < 2:  # It is only the first position.
        positions = ops.view(positions, 1, 1) + ops.unsqueeze(ops.arange(x.shape[-2], positions.dtype), 0)
    head_count = call.get("num_heads") or x.shape[-1] // rotated_size
    has_heads = x.rank == 4
    heads = x if has_heads else split_heads(x, head_count)
    y = _rotate(heads, positions, cos, sin, interleaved=bool(call.get("interleaved")))
    return y if has_heads else merge_heads(y)


def _scale_of(call: Call, queries: Value) -> float:
    return float(call.get("scale") or queries.shape[3] ** -0.5)


def _check_supported(past: Value | None, further_inputs: Sequence[Value | None]) -> None:
    require(
        not (past and past.size), f"its cache is not empty. Leave the past keys and values out of {Option.INPUT_SHAPES}"
    )
    require(not any(further_inputs), "it has optional inputs that are not supported")


def _find_counted_mask(counts: Value, mask_shape: Shape, minus: int = 0) -> Value | None:
    """Return `mask` if the graph computes `counts` as `mask.sum(axis=1) - minus`, for a mask of that shape.

    A count stands for the mask only if the padding is on the right. The mask itself is right wherever the padding is.
    """
    x = counts
    added = 0
    while True:
        if x.op in (ops.add, ops.subtract) and x.inputs[1].fill_value is not None:
            term = int(x.inputs[1].fill_value)
            added += term if x.op is ops.add else -term
        elif x.op not in (ops.cast, ops.reshape):
            break
        x = x.inputs[0]
    is_count = x.op is ops.reduce_sum and x.attrs["axes"] == (1,) and are_equal(x.inputs[0].shape, mask_shape)
    return x.inputs[0] if is_count and added == -minus else None


def _key_mask(mask: Value, scores_shape: Shape) -> Value:
    """Return booleans that broadcast to the scores, and are true for the keys that count.

    `mask` has a number for each key, or each sample's length, or the ends of all samples and then their starts.
    """
    batch_size, _, query_count, key_count = scores_shape
    if are_equal(mask.shape, [batch_size]):
        if counted_mask := _find_counted_mask(mask, (batch_size, key_count)):
            mask = counted_mask
        else:
            mask = ops.arange(key_count, mask.dtype) < ops.view(mask, -1, 1)
    elif are_equal(mask.shape, [2 * batch_size]):
        positions = ops.arange(key_count, mask.dtype)
        ends, starts = ops.split(ops.view(mask, -1, 1), 0, [batch_size, batch_size])
        mask = ops.minimum(positions < ends, positions >= starts)
    shapes = ((batch_size, key_count), (1, key_count), (batch_size, 1), (1, 1), (batch_size, query_count, key_count))
    require(
        mask.shape in shapes or any(are_equal(mask.shape, shape) for shape in shapes),
        f"its mask has the shape {mask.shape}, and needs one number for each key",
    )
    if mask.dtype.kind != "b":
        mask = mask > 0
    return ops.unsqueeze(mask, 1) if mask.rank == 3 else ops.unsqueeze(mask, 1, 2)


def _future_or_padding(last_positions: Value, batch_size: int, length: int) -> Value:
    """Return booleans that are true for the keys that lie after their query, or that are padding."""
    positions = ops.arange(length, last_positions.dtype)
    if padding_mask := _find_counted_mask(last_positions, (batch_size, length), minus=1):
        return ops.maximum(positions > ops.view(positions, -1, 1), ops.unsqueeze(padding_mask, 1, 2) <= 0)
    return positions > ops.minimum(ops.view(positions, -1, 1), ops.view(last_positions, -1, 1, 1, 1))


def _group_query_attention(call: Call, query: Value, *others: Value | None) -> tuple[Value, ...]:
    """Causal attention in which several query heads share each head of keys and values.

    In place of a mask, it has the position of each sample's last token.
    """
    key, value, past_key, _, last_positions, _, cos, sin, positions, score_bias = optional_inputs(others, 10)
    _check_supported(past_key, others[10:])
    head_count = call.get("num_heads")
    kv_head_count = call.get("kv_num_heads")
    batch_size, length = query.shape[:2]
    if key and value:
        queries = split_heads(query, head_count)
        keys = split_heads(key, kv_head_count)
        values = split_heads(value, kv_head_count)
    else:  # The first input has all three.
        heads = split_heads(query, head_count + 2 * kv_head_count)
        queries, keys, values = ops.split(heads, 1, [head_count, kv_head_count, kv_head_count])
    interleaved = bool(call.get("rotary_interleaved"))
    if call.get("do_rotary"):
        if not (cos and sin):
            raise ModelError("it lacks its tables of cosines and sines")
        queries = _rotate(queries, positions, cos, sin, interleaved=interleaved)
        keys = _rotate(keys, positions, cos, sin, interleaved=interleaved)
    window = call.get("local_window_size", -1)
    require(window < 0 or length <= window, f"its window of {window} tokens is less than the length, {length}")
    is_plain = call.get("causal", 1) == 1 and call.get("smooth_softmax", 0) < 1
    require(is_plain, "only plain causal attention is supported")

    repeats = head_count // kv_head_count
    all_keys, all_values = (repeat_heads(x, repeats) for x in (keys, values))
    assert last_positions
    mask = ops.where(_future_or_padding(last_positions, batch_size, length), _MASKED_SCORE, literal(0, query.dtype))
    bias = add_bias(mask, score_bias)
    scale = _scale_of(call, queries)
    if cap := call.get("softcap"):
        scores = ops.tanh(ops.numpy_matmul(queries * scale, all_keys, flip_b=True) / cap) * cap
        y = ops.numpy_matmul(ops.softmax(scores + bias, axes=(3,)), all_values)
    else:
        y = ops.attend(ops.AttentionInputs(queries, all_keys, all_values, bias), scale)
    return merge_heads(y), keys, values


def _multi_head_attention(
    call: Call, query: Value, key: Value, value: Value, *others: Value | None
) -> tuple[Value, ...]:
    bias, padding_mask, score_bias, past_key, _ = optional_inputs(others, 5)
    _check_supported(past_key, others[5:])
    head_count = call.get("num_heads")
    projections = [query, key, value]
    if bias:
        require(key.rank == 3, "a bias for keys that are split into heads is not supported")
        biases = ops.split(bias, 0, [x.shape[-1] for x in projections])
        projections = [x + part for x, part in zip(projections, biases, strict=True)]
    queries, keys, values = (x if x.rank == 4 else split_heads(x, head_count) for x in projections)
    inputs = ops.AttentionInputs(queries, keys, values)
    zero = literal(0, queries.dtype)
    total_bias = score_bias or zero
    padding_score = call.get("mask_filter_value", -10000.0)
    if padding_mask:
        total_bias += ops.where(_key_mask(padding_mask, inputs.scores_shape), zero, padding_score)
    if call.get("unidirectional"):
        require(are_equal(queries.shape[2:3], keys.shape[2:3]), "causal attention needs as many keys as queries")
        positions = ops.arange(keys.shape[2])
        total_bias += ops.where(positions > ops.unsqueeze(positions, 1), _MASKED_SCORE, zero)
    return merge_heads(ops.attend(inputs._replace(bias=total_bias), _scale_of(call, queries))), keys, values


def _self_attention(call: Call, x: Value, weights: Value, bias: Value | None = None, *others: Value | None) -> Value:
    """Attention that projects `x` to its queries, keys and values itself, with one matrix."""
    padding_mask, past, score_bias = optional_inputs(others, 3)
    _check_supported(past, others[3:])
    sizes = call.get("qkv_hidden_sizes", [weights.shape[1] // 3] * 3)
    query, key, value = ops.split(add_bias(ops.numpy_matmul(x, weights), bias), 2, sizes)
    return _multi_head_attention(call, query, key, value, None, padding_mask, score_bias)[0]


RULES: dict[str, Rule] = {
    "RotaryEmbedding": _rotary_embedding,
    "GroupQueryAttention": _group_query_attention,
    "Attention": _self_attention,
    "MultiHeadAttention": _multi_head_attention,
}
