"""Computes ahead of time what no input changes, for a graph that only predicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, Role, Value, constant, evaluate, literal, rebuilt, rewrite

# The constants that were made so far. The graphs of one model for several sizes share it, and so those constants.
Memo: TypeAlias = dict[Hashable, Value]

_PARTS = (ops.reshape, ops.transpose, ops.broadcast, ops.crop, ops.concat)
_SUFFIX = "_folded"


def remembered(memo: Memo, key: tuple[object, ...], make: Callable[[], Value]) -> Value:
    small = (
        x.literal_data.tobytes() if isinstance(x, Value) and x.literal_data is not None and x.size < 99 else x
        for x in key
    )
    whole = (*small, *((x.shape, x.dtype) for x in key if isinstance(x, Value)))
    if whole not in memo:
        memo[whole] = make()
    return memo[whole]


def origin_of(x: Value) -> Value:
    """The constant of which `x` is a view or a part, or else `x`."""
    origin: Value = x.attrs.get("origin", x)
    return origin


def _renamed(x: Value) -> str:
    return x.name.removesuffix(_SUFFIX) + _SUFFIX


def _computed(y: Value) -> Value:
    (data,) = evaluate([y], {})
    named = [x for x in y.inputs if x.role is not Role.LITERAL]
    if data.dtype.kind != "f" or not named:
        return literal(data)
    if y.op not in _PARTS or len({x.role for x in named}) > 1:
        return constant(_renamed(named[0]), data, Role.BUFFER)
    origin = {} if y.op is ops.concat else {"origin": origin_of(named[0])}
    return constant(_renamed(named[0]), data, named[0].role, **origin)


def with_constants_folded(graph: Graph, memo: Memo) -> Graph:
    """A part of a parameter is a parameter, and can go on training. Other results are buffers."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not (y.op and y.op.compute) or any(x.data is None for x in inputs):
            return None
        key = y.op, *inputs, *y.attrs.items()
        return remembered(memo, key, lambda: _computed(z) if (z := rebuilt(y, inputs)).op else z)

    return rewrite(graph, rule)


def is_weighted(y: Value) -> bool:
    """Whether it is a convolution or a dense layer whose weights are a constant."""
    if y.op not in (ops.conv, ops.conv_transpose, ops.matmul) or y.dtype.kind != "f" or y.inputs[1].data is None:
        return False
    return y.op is not ops.matmul or (y.inputs[1].rank == 2 and not y.attrs["flips"][0])


def channel_axis(y: Value) -> int:
    """The axis of a layer's weights along which its output channels lie."""
    return 3 if y.op is ops.conv_transpose else int(y.op is ops.matmul and not y.attrs["flips"][1])


def keeps_channels(y: Value) -> bool:
    """Whether it only moves numbers, and leaves each at its place along the last axis."""
    return y.op in (ops.reshape, ops.crop) and y.rank > 0 and y.shape[-1:] == y.inputs[0].shape[-1:]


def bias_of(y: Value, inputs: tuple[Value, ...]) -> tuple[Value, Value] | None:
    """For the sum of a computed value and a constant for each channel, those two."""
    if y.op is not ops.add:
        return None
    x, bias = sorted(inputs, key=lambda x: x.data is not None)
    fits = bias.data is not None and x.op and x.shape == y.shape and x.shape[-1:] == bias.shape[-1:] == (bias.size,)
    return (x, bias) if fits else None


def _numbers(x: Value) -> Array:
    return np.asarray(x.data, np.float64).ravel()


def _into_layer(norm: Value, x: Value, moments: tuple[Value, ...], shared: set[Value], memo: Memo) -> Value | None:
    """The layer before a batch norm, with weights that do the norm's work. None if others read that layer too."""
    moves, biases = list[Value](), list[Value]()
    while x not in shared and not is_weighted(x):
        if pair := bias_of(x, x.inputs):
            x, bias = pair
            biases.append(bias)
        elif keeps_channels(x):
            moves.append(x)
            x = x.inputs[0]
        else:
            return None
    if x in shared:
        return None
    weights, (scale, shift, mean, variance) = x.inputs[1], map(_numbers, moments)
    factor = scale / np.sqrt(variance + norm.attrs["epsilon"])
    spread = factor.reshape([-1 if axis == channel_axis(x) else 1 for axis in range(weights.rank)])

    def made(old: Value, data: Callable[[], Array]) -> Value:
        key = old, *moments, *biases, norm.attrs["epsilon"], channel_axis(x)
        name, rank = _renamed(old), old.attrs.get("filter_rank", 0)
        return remembered(memo, key, lambda: constant(name, data(), Role.PARAMETER, filter_rank=rank))

    y = rebuilt(x, [x.inputs[0], made(weights, lambda: spread * weights.data)])
    y = y + made([*biases, moments[1]][0], lambda: (sum(map(_numbers, biases)) - mean) * factor + shift)
    for move in reversed(moves):
        y = rebuilt(move, [y])
    return y


def with_norms_folded(graph: Graph, memo: Memo) -> Graph:
    """A batch norm that follows no layer becomes a product and a sum."""
    readers = Counter([*graph.outputs.values(), *(x for y in graph.values() for x in y.inputs)])
    shared: set[Value] = set()

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        x, *moments = inputs
        result = None
        if y.op is ops.batch_norm and all(moment.data is not None for moment in moments):
            result = _into_layer(y, x, tuple(moments), shared, memo)
        if y.op is ops.batch_norm and not result:
            scale, shift, mean, variance = moments
            factor = scale / ops.sqrt(variance + y.attrs["epsilon"])
            result = x * factor + (shift - mean * factor)
        result = result or rebuilt(y, inputs)
        shared.update([result] * (readers[y] > 1))
        return result

    return rewrite(graph, rule)


def without_detaches(graph: Graph) -> Graph:
    return rewrite(graph, lambda y, inputs: inputs[0] if y.op is ops.straight_through else None)


def as_floats(graph: Graph) -> Graph:
    """A run has all real numbers as float32, whatever the source said."""
    real = {x: replace(x, dtype=np.dtype(np.float32)) for x in graph.inputs if x.dtype.kind == "f"}

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        return inputs[0] if y.op is ops.cast and y.dtype.kind == inputs[0].dtype.kind == "f" else None

    return rewrite(graph, rule, real)
