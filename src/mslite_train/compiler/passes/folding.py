"""Constant folding and batch-norm folding for exports: computes ahead of time whatever no input changes.

For example, `transpose(W)` becomes a constant of its own, and `batch_norm(conv(x, W))` becomes `conv(x, W2) + b2`. The
predicates that recognize a layer's weights and bias are here too, and other passes and the backends share them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Graph, Role, Value, constant, evaluate, literal, rebuild, rewrite
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.passes.patterns import ARITHMETIC_OPS, LINEAR_LAYER_OPS, count_readers
from mslite_train.system import lazy

# The constants that a pass has made, so that layers which share weights also share what is made of those.
ConstantCache: TypeAlias = dict[Hashable, Value]

_REARRANGING_OPS = (ops.reshape, ops.transpose, ops.broadcast, ops.crop, ops.concat)
FOLDED_SUFFIX = "_folded"
_SMALL_LITERAL_SIZE = 99  # Below this, a literal in a cache key is compared by its contents.


def cached_constant(cache: ConstantCache, key: tuple[object, ...], compute: Callable[[], Value]) -> Value:
    """Return the constant that `cache` has for `key`, and call `compute` for it the first time."""

    def comparable(item: object) -> object:
        if not isinstance(item, Value):
            return item
        data = item.literal_data if item.size < _SMALL_LITERAL_SIZE else None
        return item if data is None else (data.tobytes(), item.shape, item.dtype)

    full_key = tuple(map(comparable, key))
    if full_key not in cache:
        cache[full_key] = compute()
    return cache[full_key]


def unfolded_constant_of(x: Value) -> Value:
    """Return the constant of which `x` is a folded view or slice, or else `x` itself."""
    unfolded: Value = x.attrs.get("origin", x)
    return unfolded


def is_weighted_layer(y: Value) -> bool:
    """Whether `y` is a convolution or a dense layer whose weights, its second input, are a constant."""
    if y.op not in LINEAR_LAYER_OPS or y.dtype.kind != "f" or y.inputs[1].data is None:
        return False
    return y.op is not ops.matmul or (y.inputs[1].rank == 2 and not y.attrs["flips"][0])


def channel_axis(y: Value) -> int:
    """Return the axis of the layer's weights along which its output channels lie."""
    if y.op is ops.conv_transpose:
        return 3
    return 1 if y.op is ops.matmul and not y.attrs["flips"][1] else 0


def keeps_channels(y: Value) -> bool:
    """Whether `y` is a reshape or a slice that leaves the last axis as it is."""
    return y.op in (ops.reshape, ops.crop) and y.rank > 0 and y.shape[-1:] == y.inputs[0].shape[-1:]


def match_bias_add(y: Value, inputs: tuple[Value, ...]) -> tuple[Value, Value] | None:
    """Return `x` and `bias` if `y` adds `inputs` that are a computed `x` and a constant for each channel."""
    if y.op is not ops.add:
        return None
    x, bias = sorted(inputs, key=lambda operand: operand.data is not None)
    is_per_channel = x.shape[-1:] == bias.shape[-1:] == (bias.size,)
    return (x, bias) if bias.data is not None and x.op and x.shape == y.shape and is_per_channel else None


def with_constants_folded(graph: Graph) -> Graph:
    """Replace each node whose inputs are all constants with its result.

    A view or slice of a parameter is a parameter again, and can go on training. Other results of weights are buffers.
    """
    cache: ConstantCache = {}

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not (y.op and y.op.compute) or any(x.data is None for x in inputs):
            return None
        if is_dynamic([y.shape, *y.attrs.values()]):
            return None
        key = y.op, *inputs, *y.attrs.items()
        return cached_constant(cache, key, lambda: _as_constant(rebuild(y, inputs)))

    return rewrite(graph, rule)


def evaluate_lazily(y: Value) -> Array:
    """Return the numbers of a value that is computed from constants alone. Those of a large float32 one are lazy."""
    is_large = y.dtype == FLOAT and not is_dynamic(y.shape) and y.size >= lazy.MIN_LAZY_SIZE
    if is_large and y.data is not None:
        return y.data
    if not (is_large and y.op and y.op.compute) or is_dynamic(list(y.attrs.values())):
        return evaluate([y], {})[0]
    operands = [evaluate_lazily(x) for x in y.inputs]
    if y.op is ops.transpose:
        return operands[0].transpose(y.attrs["order"])
    if y.op is ops.reshape:
        return lazy.reshape(operands[0], y.shape)
    compute = functools.partial(y.op.compute, **y.attrs)
    if y.op in ARITHMETIC_OPS:
        return lazy.elementwise(compute, *operands, dtype=FLOAT)
    return lazy.computed(compute, *operands, shape=y.shape, dtype=FLOAT)


def _folded_name(x: Value) -> str:
    return x.name.removesuffix(FOLDED_SUFFIX) + FOLDED_SUFFIX


def _as_constant(y: Value) -> Value:
    if not y.op:
        return y
    data = evaluate_lazily(y)
    weights = [x for x in y.inputs if x.role is not Role.LITERAL]
    if data.dtype.kind != "f" or not weights:
        return literal(data)
    first = weights[0]
    if y.op not in _REARRANGING_OPS or len({x.role for x in weights}) > 1:
        return constant(_folded_name(first), data, Role.BUFFER)
    if y.op is ops.concat:
        return constant(_folded_name(first), data, first.role)
    return constant(_folded_name(first), data, first.role, origin=unfolded_constant_of(first))


def with_norms_folded(graph: Graph) -> Graph:
    """Fold each batch norm into the layer before it. Where that is not possible, it becomes a multiply and an add."""
    cache: ConstantCache = {}
    readers = count_readers(graph)
    shared: set[Value] = set()  # The new values that have several readers, and so must keep their numbers.

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        if y.op is ops.batch_norm:
            result = _fold_into_layer(y, inputs, shared, cache) or _as_multiply_add(y, inputs)
        else:
            result = rebuild(y, inputs)
        if readers[y] > 1:
            shared.add(result)
        return result

    return rewrite(graph, rule)


def _as_multiply_add(norm: Value, inputs: tuple[Value, ...]) -> Value:
    x, scale, shift, mean, variance = inputs
    factor = scale / ops.sqrt(variance + norm.attrs["epsilon"])
    return x * factor + (shift - mean * factor)


def _as_float64_vector(x: Value) -> Array:
    return np.asarray(x.data, np.float64).ravel()


def _fold_into_layer(norm: Value, inputs: tuple[Value, ...], shared: set[Value], cache: ConstantCache) -> Value | None:
    """Return the layer before `norm` with weights and a bias that do its work, or None if others read that layer too.

    Biases, reshapes and slices may lie between the two.
    """
    layer, *norm_weights = inputs
    if any(x.data is None for x in norm_weights):
        return None
    reshapes: list[Value] = []
    biases: list[Value] = []
    while layer not in shared and not is_weighted_layer(layer):
        if bias_add := match_bias_add(layer, layer.inputs):
            layer, bias = bias_add
            biases.append(bias)
        elif keeps_channels(layer):
            reshapes.append(layer)
            layer = layer.inputs[0]
        else:
            return None
    if layer in shared:
        return None

    x, weights = layer.inputs
    epsilon, axis = norm.attrs["epsilon"], channel_axis(layer)
    scale, shift, mean, variance = map(_as_float64_vector, norm_weights)
    factor = scale / np.sqrt(variance + epsilon)
    factor_per_weight = factor.reshape([-1 if i == axis else 1 for i in range(weights.rank)])

    def folded_parameter(old: Value, compute: Callable[[], Array]) -> Value:
        key = old, *norm_weights, *biases, epsilon, axis
        name, filter_rank = _folded_name(old), old.attrs.get("filter_rank", 0)
        return cached_constant(cache, key, lambda: constant(name, compute(), Role.PARAMETER, filter_rank=filter_rank))

    def scaled_weights() -> Array:
        assert weights.data is not None
        return lazy.elementwise(np.multiply, weights.data, factor_per_weight, dtype=FLOAT)

    y = rebuild(layer, [x, folded_parameter(weights, scaled_weights)])
    old_bias = biases[0] if biases else norm_weights[1]  # The new bias is named after it.
    y = y + folded_parameter(old_bias, lambda: (sum(map(_as_float64_vector, biases)) - mean) * factor + shift)
    for reshape in reversed(reshapes):
        y = rebuild(reshape, [y])
    return y


def without_detaches(graph: Graph) -> Graph:
    """Remove the nodes that only stop or redirect a gradient."""
    return rewrite(graph, lambda y, inputs: inputs[0] if y.op is ops.straight_through else None)


def with_float32(graph: Graph) -> Graph:
    """Make all float inputs float32 and drop casts between float types, as a run does whatever the source said."""
    float32_inputs = {x: replace(x, dtype=np.dtype(np.float32)) for x in graph.inputs if x.dtype.kind == "f"}

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        return inputs[0] if y.op is ops.cast and y.dtype.kind == inputs[0].dtype.kind == "f" else None

    return rewrite(graph, rule, float32_inputs)
