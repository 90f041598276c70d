"""Multiplies the weights of two dense layers first, where nothing but a scale and an offset lies between them.

A Transformer on a few features widens them with a dense layer, adds positions, and projects the result to queries, keys
and values. `(x @ V + P) @ W` equals `x @ (V @ W) + P @ W`, which costs far less if `x` is narrow and has many rows.
Both weights stay parameters of their own, and get the same gradients.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, ancestors, rewrite
from mslite_train.compiler.ir.sizes import example_of

_MIN_SAVED_PRODUCTS = 2**18  # A smaller saving would not pay for the added nodes.


class _Affine(NamedTuple):
    """`x @ weights + offset`. Only `x` depends on the model's inputs."""

    x: Value
    weights: Value
    offset: Value | None = None


def with_dense_layers_merged(graph: Graph, trainable: Container[Value]) -> Graph:
    """Only layers that train are merged. Frozen weights may be int8, or belong to the frozen prefix."""
    merged: set[Value] = set()  # The sums of a merged matmul and its offset.

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is ops.add and (total := next((x for x in inputs if x in merged), None)):
            bias = inputs[1] if inputs[0] is total else inputs[0]
            product, offset = total.inputs
            return None if bias.depends_on_inputs else product + (offset + bias)
        first = _as_affine(inputs[0], trainable) if y.op is ops.matmul else None
        weights = _trained_weights(y, inputs[1], trainable) if first else None
        if not (first and weights and _is_cheaper_merged(first, weights)):
            return None
        product = ops.numpy_matmul(first.x, ops.numpy_matmul(first.weights, weights))
        if not first.offset:
            return product
        total = product + ops.numpy_matmul(first.offset, weights)
        if total.op is ops.add:
            merged.add(total)
        return total

    has_candidates = any(y.op is ops.matmul and _as_affine(y.inputs[0], trainable) for y in graph.values())
    return rewrite(graph, rule) if has_candidates else graph


def _trained_weights(y: Value, weights: Value, trainable: Container[Value]) -> Value | None:
    """Return the second operand of the matmul `y` as inputs by outputs, if `y` is a dense layer that trains."""
    if weights.rank != 2 or weights.depends_on_inputs or y.attrs["flips"][0]:
        return None
    if not all(x.op or x in trainable for x in ancestors([weights])):
        return None
    return ops.permute(weights, (1, 0)) if y.attrs["flips"][1] else weights


def _as_affine(y: Value, trainable: Container[Value]) -> _Affine | None:
    """Return `y` as a dense layer's result, if at most scales, offsets and transposes have followed that."""
    data = [x for x in y.inputs if x.depends_on_inputs]
    if len(data) != 1:
        return None
    if y.op is ops.matmul:
        weights = _trained_weights(y, y.inputs[1], trainable)
        return _Affine(y.inputs[0], weights) if weights else None
    keeps_last_axis = y.op is ops.transpose and y.attrs["order"][-1] == y.rank - 1
    is_arithmetic = y.op in (ops.add, ops.multiply) and data[0].shape == y.shape
    inner = _as_affine(data[0], trainable) if keeps_last_axis or is_arithmetic else None
    if not inner:
        return None
    x, weights, offset = inner
    if keeps_last_axis:
        if offset and offset.rank > 1:
            offset = ops.permute(ops.with_rank(offset, y.rank), y.attrs["order"])
        return _Affine(ops.permute(x, y.attrs["order"]), weights, offset)
    (constant,) = (x for x in y.inputs if not x.depends_on_inputs)
    if y.op is ops.multiply:
        return None if constant.rank > 1 else _Affine(x, weights * constant, offset * constant if offset else None)
    if constant.shape[-1:] != y.shape[-1:]:
        return None
    return _Affine(x, weights, offset + constant if offset else constant)


def _is_cheaper_merged(first: _Affine, weights: Value) -> bool:
    """Whether merging saves at least twice the multiplications that it adds."""
    narrow, wide = map(example_of, first.weights.shape)
    rows = example_of(first.x.size) // narrow
    added_rows = narrow + (example_of(first.offset.size) // wide if first.offset else 0)
    saved = rows * (wide - narrow)
    return saved >= 2 * added_rows * wide and saved * example_of(weights.shape[1]) >= _MIN_SAVED_PRODUCTS
