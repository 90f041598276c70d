"""Finds the axis of an output that holds the classes, and gives a network a head for other classes."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mslite_train import ops
from mslite_train.errors import ModelError
from mslite_train.ir import Graph, Role, Value, ancestors, constant, rebuilt, rewrite

_SOFTMAXES = (ops.softmax, ops.log_softmax)


def _carried(y: Value, position: int, axis: int) -> set[int]:
    """The axes of `y` that consist of that axis of an input, or of a part of it."""
    assert y.op
    x = y.inputs[position]
    if axis in y.attrs.get("axes", ()) and not (position and y.op is ops.take):
        return {axis}
    if (same := y.op.axis(y, position, axis)) is not None or y.op is not ops.reshape:
        return set() if same is None else {same}
    low, high = math.prod(x.shape[axis + 1 :]), math.prod(x.shape[axis:])
    return {at for at in range(y.rank) if low <= math.prod(y.shape[at + 1 :]) < math.prod(y.shape[at:]) <= high}


def _has_weights(x: Value) -> bool:
    return not x.varies and any(source.role is Role.PARAMETER for source in ancestors([x]))


def _own_features(y: Value) -> set[int] | None:
    """For a layer that makes features."""
    if y.op in (ops.conv, ops.conv_transpose):
        return {3}
    if y.op in _SOFTMAXES:
        return set(y.attrs["axes"])
    if y.op is ops.take and _has_weights(y.inputs[0]):
        return {y.rank - 1}
    if y.op is ops.matmul and (_has_weights(y.inputs[1]) or _has_weights(y.inputs[0])):
        return {y.rank - 1 if _has_weights(y.inputs[1]) else y.rank - 2}
    return None


def feature_axes(output: Value, *, any_layer: bool = False) -> dict[Value, set[int]]:
    """For each value on the way, the axes that its last layer made, as opposed to those of rows, time or space."""
    found: dict[Value, set[int]] = {}
    for y in ancestors([output]):
        inputs = enumerate(y.inputs)
        own = _own_features(y) if y.varies else set()
        carried = {to for at, x in inputs for axis in found[x] for to in _carried(y, at, axis)}
        found[y] = carried.union(own or ()) if any_layer else own or carried
    return found


def class_axis(output: Value, batch_axis: int) -> int:
    others = [axis for axis in range(output.rank) if axis != batch_axis]
    features = feature_axes(output)[output]
    long = [axis for axis in others if output.shape[axis] > 1]
    if len(fitting := [axis for axis in others if axis in features] or long or others[-1:]) > 1:
        fitting = [axis for axis in fitting if axis in long] or fitting[-1:]
    # A layer that mixes positions may follow the one for the classes, and with equal sizes no label would show it.
    last = output.rank - 1
    if fitting and last in others and output.shape[last] == output.shape[fitting[0]]:
        fitting = sorted({*fitting, *feature_axes(output, any_layer=True)[output] & {last}})
    if len(fitting) != 1:
        raise ModelError(
            f"its output has the shape {output.shape}, and the graph does not tell which axis holds the classes. "
            "Pass loss=mt.losses.CrossEntropy(axis=...)"
        )
    return fitting[0]


def _tail(output: Value) -> list[Value]:
    """The last layer's product and the values after it."""
    tail = [output]
    while _own_features(first := tail[0]) is None or first.op in _SOFTMAXES:
        if len(sources := {x for x in first.inputs if x.varies}) != 1:
            break
        tail.insert(0, sources.pop())
    first = tail[0]
    is_layer = first.op in (ops.matmul, ops.conv) and first.attrs.get("groups", 1) == 1
    if not is_layer or first.inputs[1].role is not Role.PARAMETER:
        raise ModelError(f"num_classes needs a dense layer or a convolution at the end, and there is the {first}")
    return tail


def with_new_head(graph: Graph, classes: int) -> tuple[Graph, set[str]]:
    """The graph, and the names of the fresh parameters: those of the old ones, unless other layers share these."""
    (output,) = graph.outputs.values()
    tail, features, random = _tail(output), feature_axes(output), np.random.default_rng(0)
    product, weight, fresh = tail[0], tail[0].inputs[1], set()
    axis = weight.rank - 1 if product.op is ops.matmul and not product.attrs["flips"][1] else 0
    old, bound = weight.shape[axis], 1 / math.sqrt(weight.size / weight.shape[axis])
    shared = {x for y in graph.values() if y not in tail for x in y.inputs}

    def renewed(x: Value, axis: int) -> Value:
        blank = replace(x, shape=ops.with_sizes(x.shape, [axis], [classes]))  # It checks the size first.
        fresh.add(name := x.name + "_head" * (x in shared))
        return constant(name, random.uniform(-bound, bound, blank.shape), Role.PARAMETER, **x.attrs)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y is product:
            return rebuilt(y, (inputs[0], renewed(weight, axis)))
        if y not in tail:
            return None
        along = [at for at in features[y] if y.shape[at] == old] or [y.rank - 1] * (y.shape[-1:] == (old,) == (1,))
        if len(along) != 1:
            raise ModelError(f"num_classes cannot tell which axis holds the {old} classes at the {y}")
        if y.op is ops.add:
            at = along[0] - y.rank
            is_bias = [x.role is Role.PARAMETER and x.shape[at:][:1] == (old,) and x.rank >= -at for x in inputs]
            inputs = tuple(renewed(x, x.rank + at) if bias else x for x, bias in zip(inputs, is_bias, strict=True))
        return rebuilt(y, inputs, **{"shape": ops.with_sizes(y.shape, along, [classes])} if "shape" in y.attrs else {})

    return rewrite(graph, rule), fresh
