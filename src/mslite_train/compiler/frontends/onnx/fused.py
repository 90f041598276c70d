"""ONNX Runtime's own operators, as its optimizer and its model builder write them into published Transformers."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import onnx

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx import optimized
from mslite_train.compiler.frontends.onnx.call import Call, Rule, Term
from mslite_train.compiler.frontends.onnx.constants import Constants
from mslite_train.compiler.ir import Shape, Value, literal, require
from mslite_train.errors import ModelError

DOMAIN, BUILDER = "com.microsoft", "onnxruntime-genai"
_DENSE = ".MatMul.weight"
_HIDDEN = -1e30  # Added to a score. A row that is hidden throughout stays finite.
_TABLES = {"RotaryEmbedding": slice(2, 4), "GroupQueryAttention": slice(7, 9)}  # Of cosines and sines.


def has_rule(node: onnx.NodeProto) -> bool:
    """ONNX Runtime has put one of them into the standard's domain."""
    return node.op_type in RULES and node.domain == ("" if node.op_type == "SimplifiedLayerNormalization" else DOMAIN)


def tables_of(constants: Constants) -> set[str]:
    return {name for node in constants.graph.node for name in node.input[_TABLES.get(node.op_type, slice(0))]}


def restore_names(constants: Constants) -> None:
    """The builder's dense layers get the names and layouts of the Hugging Face model, which peft's adapters have."""
    readers = defaultdict[str, list[onnx.NodeProto]](list)
    for node in constants.graph.node:
        for name in node.input:
            readers[name].append(node)
    for old in [name for name in constants.arrays if name.endswith(_DENSE) and constants.arrays[name].ndim == 2]:
        new = old.removesuffix(_DENSE).replace(".attn.", ".self_attn.") + ".weight"
        products = [node for node in readers[old] if node.op_type == "MatMul" and node.input[0] != old]
        tied = [n for n in readers[old] if n.op_type == "Transpose" and all(a.ints == [1, 0] for a in n.attribute)]
        if new in constants.arrays or not products or len(products) + len(tied) < len(readers[old]):
            continue
        for node in products:
            constants.untranspose(node, new)
        for turned in (node.output[0] for node in tied):  # An embedding that shares the last layer's weight.
            for node in readers[turned]:
                node.input[:] = [new if name == turned else name for name in node.input]


def _plus(x: Value, bias: Value | None) -> Value:
    return x + bias if bias else x


def _rms_norm(call: Call, x: Value, scale: Value) -> Value:
    call.ignore("stash_type")
    return ops.normalized(x, range(call.axis(x, -1), x.rank), call.get("epsilon", 1e-5), centre=False) * scale


def _skip_norm(call: Call, x: Value, skip: Value, scale: Value, *others: Value | None) -> tuple[Term, ...]:
    centre = call.node.op_type == "SkipLayerNormalization"
    shift, bias = (*[None] * (not centre), *others, None, None)[:2]
    total = _plus(x + skip, bias)
    y = ops.normalized(total, [x.rank - 1], call.get("epsilon", 1e-12), centre=centre) * scale
    return _plus(y, shift), [], [], total


def _heads(x: Value, count: int) -> Value:
    """To (batch, head, time, width)."""
    require(x.rank == 3, f"it has an input of the shape {x.shape}, and needs three axes")
    return ops.move_axis(ops.view(x, *x.shape[:2], count, -1), 2, 1)


def _joined(x: Value) -> Value:
    return ops.view(ops.move_axis(x, 1, 2), x.shape[0], x.shape[2], -1)


def _rotated(x: Value, places: Value | None, tables: tuple[Value, Value], interleaved: bool) -> Value:
    """`x` has heads. Without `places`, they count from 0."""
    length, half = x.shape[2], tables[0].shape[1]
    require(
        places or length <= tables[0].shape[0], f"it has {tables[0].shape[0]} positions, and the length is {length}"
    )
    cos, sin = (ops.unsqueeze(ops.gather(t, places, 0), 1) if places else ops.narrow(t, 0, 0, length) for t in tables)
    turned = ops.narrow(x, 3, 0, 2 * half)
    if interleaved:
        a, b = (ops.select(ops.view(turned, *x.shape[:3], half, 2), 4, at) for at in (0, 1))
        parts = [ops.view(ops.stack([a * cos - b * sin, b * cos + a * sin], 4), *turned.shape)]
    else:
        a, b = ops.split(turned, 3, [half, half])
        parts = [a * cos - b * sin, b * cos + a * sin]
    return ops.join([*parts, *([ops.narrow(x, 3, 2 * half, rest)] if (rest := x.shape[3] - 2 * half) else ())], 3)


def _rotary(call: Call, x: Value, places: Value, cos: Value, sin: Value) -> Value:
    require(
        call.get("scale", 1) == 1 and not call.get("is_packed_batching"), "scales and packed rows are not supported"
    )
    require(call.get("rotary_embedding_dim", 0) in (0, 2 * cos.shape[1]), "its tables do not fit rotary_embedding_dim")
    if places.rank < 2:  # The first position.
        places = ops.view(places, 1, 1) + literal(np.arange(x.shape[-2])[None], places.dtype)
    count = call.get("num_heads") or x.shape[-1] // (2 * cos.shape[1])
    y = _rotated(x if x.rank == 4 else _heads(x, count), places, (cos, sin), call.get("interleaved"))
    return y if x.rank == 4 else _joined(y)


def _scores(call: Call, queries: Value, keys: Value) -> Value:
    return ops.numpy_matmul(queries * (call.get("scale") or queries.shape[3] ** -0.5), keys, flip_b=True)


def _check_is_plain(past: Value | None, others: tuple[Value | None, ...]) -> None:
    require(not (past and past.size), "its cache is not empty. Leave the past keys and values out of input_shapes")
    require(not any(others), "it has optional inputs that are not supported")


def _mask_behind(counts: Value, shape: Shape, less: int = 0) -> Value | None:
    """The mask of that shape whose ones `counts` has counted in each sample, and then taken `less` from.

    A count stands for the mask only if the padding is on the right. The mask itself is right wherever that is.
    """
    x = counts
    while x.op in (ops.cast, ops.reshape) or (x.op in (ops.add, ops.subtract) and x.inputs[1].fill_value is not None):
        if x.op in (ops.add, ops.subtract):
            less += int(x.inputs[1].fill_value or 0) * (1 if x.op is ops.add else -1)
        x = x.inputs[0]
    is_count = x.op is ops.reduce_sum and x.attrs["axes"] == (1,) and x.inputs[0].shape == shape and not less
    return x.inputs[0] if is_count else None


def _key_mask(mask: Value, shape: Shape) -> Value:
    """Which keys count, for scores of that shape. `mask` has a number for each, or the ends and starts of the text."""
    rows, _, queries, keys = shape
    if mask.shape == (rows,):
        mask = _mask_behind(mask, (rows, keys)) or literal(np.arange(keys), mask.dtype) < ops.view(mask, -1, 1)
    elif mask.shape == (2 * rows,):
        steps = literal(np.arange(keys), mask.dtype)
        ends, starts = ops.split(ops.view(mask, -1, 1), 0, [rows, rows])
        mask = ops.minimum(steps < ends, steps >= starts)
    fits = mask.shape in ((rows, keys), (1, keys), (rows, 1), (1, 1), (rows, queries, keys))
    require(fits, f"its mask has the shape {mask.shape}, and needs one number for each key")
    mask = mask if mask.dtype.kind == "b" else mask > 0
    return ops.unsqueeze(mask, 1) if mask.rank == 3 else ops.unsqueeze(mask, 1, 2)


def _grouped_attention(call: Call, query: Value, *others: Value | None) -> tuple[Value, ...]:
    """Its mask is the place of each sample's last token."""
    key, value, past, _, last, _, cos, sin, places, bias = (*others, *[None] * 10)[:10]
    _check_is_plain(past, others[10:])
    count, groups, length = call.get("num_heads"), call.get("kv_num_heads"), query.shape[1]
    if key and value:
        queries, keys, values = _heads(query, count), _heads(key, groups), _heads(value, groups)
    else:
        queries, keys, values = ops.split(_heads(query, count + 2 * groups), 1, [count, groups, groups])
    interleaved, window = call.get("rotary_interleaved"), call.get("local_window_size", -1)
    if call.get("do_rotary"):
        if not (cos and sin):
            raise ModelError("it lacks its tables of cosines and sines")
        queries, keys = (_rotated(x, places, (cos, sin), interleaved) for x in (queries, keys))
    require(window < 0 or length <= window, f"its window of {window} tokens is less than the length, {length}")
    require(
        call.get("causal", 1) == 1 and call.get("smooth_softmax", 0) < 1, "only plain causal attention is supported"
    )

    def shared(x: Value) -> Value:
        return ops.view(ops.tile(ops.unsqueeze(x, 2), (1, 1, count // groups, 1, 1)), *queries.shape)

    scores = _scores(call, queries, shared(keys))
    scores = ops.tanh(scores / cap) * cap if (cap := call.get("softcap")) else scores
    assert last
    steps = literal(np.arange(length), last.dtype)
    if padding := _mask_behind(last, query.shape[:2], less=1):
        beyond = ops.maximum(steps > ops.view(steps, -1, 1), ops.unsqueeze(padding, 1, 2) <= 0)
    else:
        beyond = steps > ops.minimum(ops.view(steps, -1, 1), ops.view(last, -1, 1, 1, 1))
    mask = _plus(ops.where(beyond, _HIDDEN, literal(0, scores.dtype)), bias)
    return _joined(ops.numpy_matmul(ops.softmax(scores + mask, axes=(3,)), shared(values))), keys, values


def _attention(call: Call, query: Value, key: Value, value: Value, *others: Value | None) -> tuple[Value, ...]:
    bias, padding, extra, past, _ = (*others, *[None] * 5)[:5]
    _check_is_plain(past, others[5:])
    parts, count = [query, key, value], call.get("num_heads")
    require(not bias or key.rank == 3, "a bias for keys that are split into heads is not supported")
    parts = [*map(_plus, parts, ops.split(bias, 0, [x.shape[-1] for x in parts]))] if bias else parts
    queries, keys, values = (x if x.rank == 4 else _heads(x, count) for x in parts)
    scores, hidden = _plus(_scores(call, queries, keys), extra), call.get("mask_filter_value", -10000.0)
    if padding:
        scores += ops.where(_key_mask(padding, scores.shape), literal(0, scores.dtype), hidden)
    if call.get("unidirectional"):
        require(queries.shape[2] == keys.shape[2], "causal attention needs as many keys as queries")
        scores += literal(np.triu(np.full(scores.shape[2:], _HIDDEN, scores.dtype), 1))
    return _joined(ops.numpy_matmul(ops.softmax(scores, axes=(3,)), values)), keys, values


def _self_attention(call: Call, x: Value, weights: Value, bias: Value | None = None, *others: Value | None) -> Value:
    padding, past, extra = (*others, None, None, None)[:3]
    _check_is_plain(past, others[3:])
    sizes = call.get("qkv_hidden_sizes", [weights.shape[1] // 3] * 3)
    query, key, value = ops.split(_plus(ops.numpy_matmul(x, weights), bias), 2, sizes)
    return _attention(call, query, key, value, None, padding, extra)[0]


RULES: dict[str, Rule] = {
    "SimplifiedLayerNormalization": _rms_norm,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "RotaryEmbedding": _rotary,
    "GroupQueryAttention": _grouped_attention,
    "Attention": _self_attention,
    "MultiHeadAttention": _attention,
    "Gelu": lambda call, x: ops.gelu(x),
    "BiasGelu": lambda call, x, bias: ops.gelu(x + bias),
    "FastGelu": lambda call, x, bias=None: ops.tanh_gelu(_plus(x, bias)),
    "QuickGelu": lambda call, x: x * ops.sigmoid(x * call.get("alpha", 1.702)),
}
RULES.update(optimized.RULES)
