"""Gives a network a head for other classes: in place of its last layer, or on top of an encoder that has none."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mslite_train import ops
from mslite_train.errors import ModelError
from mslite_train.ir import (
    FLOAT,
    Array,
    Graph,
    Role,
    Value,
    ancestors,
    constant,
    literal,
    need,
    rebuilt,
    rewrite,
    scope,
)
from mslite_train.passes.classes import SOFTMAXES, feature_axes, own_features
from mslite_train.passes.parameters import influenced

_MASKED = -50.0  # A term below this takes a token out of a softmax.


def with_new_head(graph: Graph, name: str, classes: int, *, keep: bool, loss: str = "") -> tuple[Graph, set[str]]:
    """For the output of that name. Also gives the names of the head's parameters."""
    tail = _tail(graph.outputs[name])
    first = tail[0]
    is_layer = first.op in (ops.matmul, ops.conv) and first.attrs.get("groups", 1) == 1
    normalizes = any(y.op is ops.batch_norm for y in tail)
    if is_layer and first.inputs[1].role is Role.PARAMETER and not normalizes:
        return _replaced(graph, name, tail, classes, keep)
    if keep or any(y.op in SOFTMAXES for y in tail):
        last = next((y for y in tail if y.op is ops.batch_norm), first)
        option = "keep_head" if keep else "num_classes"
        raise ModelError(f"{option} needs a dense layer or a convolution at the end, and there is the {last}")
    with scope("head"):
        return _added(graph, name, classes)


def _tail(output: Value) -> list[Value]:
    """The last layer's product and the values after it, or as many as lie on one path."""
    tail = [output]
    while own_features(first := tail[0]) is None or first.op in SOFTMAXES:
        if len(sources := {x for x in first.inputs if x.varies}) != 1:
            break
        tail.insert(0, sources.pop())
    return tail


def _drawn(random: np.random.Generator, like: Value, features: int) -> Array:
    """As PyTorch draws a new layer. A Value has checked its size."""
    return random.uniform(-1 / math.sqrt(features), 1 / math.sqrt(features), like.shape)


def _replaced(graph: Graph, name: str, tail: list[Value], classes: int, keep: bool) -> tuple[Graph, set[str]]:
    """The fresh parameters have the names of the old ones, unless other layers share these."""
    features, random = feature_axes(graph.outputs[name]), np.random.default_rng(0)
    product, weight, fresh = tail[0], tail[0].inputs[1], set()
    axis = weight.rank - 1 if product.op is ops.matmul and not product.attrs["flips"][1] else 0
    old, others = weight.shape[axis], {x for y in graph.values() if y not in tail for x in y.inputs}
    need(not keep or classes >= old, f"keep_head keeps its {old} classes, so num_classes cannot be {classes}")
    others.update(y for other, y in graph.outputs.items() if other != name)
    need(others.isdisjoint(tail), f"another output is computed from the last layer of {name!r}")

    def renewed(x: Value, axis: int) -> Value:
        data = _drawn(random, replace(x, shape=ops.with_sizes(x.shape, [axis], [classes])), weight.size // old)
        if keep:
            np.moveaxis(data, axis, 0)[:old] = np.moveaxis(np.asarray(x.data), axis, 0)
        fresh.add(label := x.name + "_head" * (x in others))
        return constant(label, data, Role.PARAMETER, **x.attrs)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y is product:
            return rebuilt(y, (inputs[0], renewed(weight, axis)))
        if y not in tail:
            return None
        if y.attrs.get("of_range"):
            return inputs[0]
        along = [at for at in features[y] if y.shape[at] == old] or [y.rank - 1] * (y.shape[-1:] == (old,) == (1,))
        if len(along) != 1:
            raise ModelError(f"num_classes cannot tell which axis holds the {old} classes at the {y}")
        if y.op is ops.add:
            at = along[0] - y.rank
            is_bias = [x.role is Role.PARAMETER and x.shape[at:][:1] == (old,) and x.rank >= -at for x in inputs]
            inputs = tuple(renewed(x, x.rank + at) if bias else x for x, bias in zip(inputs, is_bias, strict=True))
        return rebuilt(y, inputs, **{"shape": ops.with_sizes(y.shape, along, [classes])} if "shape" in y.attrs else {})

    return rewrite(graph, rule), fresh


def _added(graph: Graph, name: str, classes: int) -> tuple[Graph, set[str]]:
    pooled, random = _pooled(graph.outputs[name], graph.batch_axes.get(name, 0)), np.random.default_rng(0)
    taken, prefix = graph.constants(Role.PARAMETER, Role.STATISTIC, Role.BUFFER), "head"
    while f"{prefix}.weight" in taken or f"{prefix}.bias" in taken:
        prefix += "_"
    weight, bias = (
        constant(
            f"{prefix}.{part}", _drawn(random, Value(shape, FLOAT, Role.PARAMETER), pooled.shape[1]), Role.PARAMETER
        )
        for part, shape in (("weight", (classes, pooled.shape[1])), ("bias", (classes,)))
    )
    outputs = {**graph.outputs, name: ops.product(pooled, weight, flip_b=True) + bias}
    return replace(graph, outputs=outputs, batch_axes={**graph.batch_axes, name: 0}), {weight.name, bias.name}


def _pooled(output: Value, batch_axis: int) -> Value:
    """The features of each row, as their mean over its tokens or pixels."""
    need(output.rank >= 2, f"num_classes needs features to put a head on, and the output has the shape {output.shape}")
    others = [axis for axis in range(output.rank) if axis != batch_axis]
    made = [axis for axis in others if axis in feature_axes(output)[output] and output.shape[axis] > 1]
    fitting = made or [axis for axis in others if output.shape[axis] > 1] or others[-1:]
    need(len(fitting) == 1, f"num_classes cannot tell which axis of its output {output.shape} holds the features")
    x = ops.permute(output, [batch_axis, *(axis for axis in others if axis != fitting[0]), *fitting])
    if x.rank != 3 or not (kept := _kept_tokens(output, *x.shape[:2])):
        return ops.reduce(ops.reduce_mean, x, range(1, x.rank - 1), keep=False)
    total, count = (ops.reduce(ops.reduce_sum, y, [1], keep=False) for y in (ops.where(kept > 0, x, 0), kept))
    return total / ops.maximum(count, 1)


def _kept_tokens(output: Value, rows: int, tokens: int) -> Value | None:
    """1 for each token that may attend to itself, and 0 for padding. That holds however the mask is spelled."""
    order = ancestors([output])
    learnt = influenced(order, {x for x in order if x.role is Role.PARAMETER})
    for attention in (y for y in order if y.op is ops.softmax and y in learnt):
        if not (masks := _masks(attention.inputs[0], learnt)):
            continue
        shape = attention.shape
        if attention.rank < 3 or shape[-2:] != (tokens, tokens) or shape[0] % rows:
            raise ModelError(f"num_classes cannot tell which of the {tokens} tokens the mask of the {attention} keeps")
        kept = literal(1, FLOAT)
        for mask in (ops.with_rank(ops.real(mask), attention.rank) for mask in masks):
            mask = ops.reduce(ops.reduce_max, mask, range(1, mask.rank - 2), keep=False)
            mask = mask * np.eye(tokens, dtype=FLOAT) if min(mask.shape[1:]) > 1 else mask
            mask = ops.reduce(ops.reduce_max, mask, [1 if mask.shape[2] > 1 else 2], keep=False)
            if mask.shape[0] > rows:  # The heads lie along the first axis too.
                mask = ops.reduce(ops.reduce_max, ops.view(mask, rows, -1, mask.shape[1]), [1], keep=False)
            kept = kept * mask
        return ops.unsqueeze(ops.expand(kept, (rows, tokens)), 2)
    return None


def _masks(scores: Value, learnt: set[Value]) -> list[Value]:
    """Where the scores of an attention are let through, for each mask on their way that depends on the inputs."""
    found = []
    while scores.op and scores.op is not ops.matmul:
        inputs = scores.inputs[1:] if scores.op is ops.stand_in else scores.inputs
        if not (onward := [x for x in inputs if x in learnt and x.varies]):
            break
        given = [x for x in inputs if x.varies and x not in learnt]
        if scores.op is ops.add:
            found += [x > _MASKED for x in given]
        elif scores.op is ops.subtract:
            found += [x < -_MASKED for x in given]
        elif scores.op is ops.where and inputs[0].varies:
            condition, yes, no = inputs
            if any(x.number is not None and x.number < _MASKED for x in (yes, no)):
                found.append(condition if yes in learnt else ops.logical_not(condition))
        scores = max(onward, key=lambda x: x.size)
    return found
