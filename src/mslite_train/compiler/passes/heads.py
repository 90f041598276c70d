"""Gives a network a head for other classes: in place of its last layer, or on top of an encoder that has none."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Graph, Role, Value, ancestors, constant, literal, require, scope
from mslite_train.compiler.passes.classes import SOFTMAXES, feature_axes, own_features
from mslite_train.compiler.passes.last_layers import Head, Replacement, drawn, is_replaceable, width_of
from mslite_train.compiler.passes.meaning import MOVES, POOLS, Kind, in_order, meaning_of, with_plain_ending
from mslite_train.compiler.passes.parameters import influenced
from mslite_train.errors import ModelError
from mslite_train.formats.msfile.enums import Activation
from mslite_train.formats.msfile.manifest import BINARY

_MASKED = -50.0  # A term below this takes a token out of a softmax.
_JOINS = (ops.add, ops.concat)
_QUANTIZED_MOVES = ("QuantDTypeCast", "Reshape", "Transpose")
_LINEAR = (ops.add, *MOVES, *POOLS, ops.multiply, ops.divide, ops.reduce_sum, ops.pad, ops.dropout)


def with_new_head(
    graph: Graph, name: str, classes: int, *, keep: bool, loss: str, has_class_names: bool
) -> tuple[Graph, set[str]]:
    """For the output of that name, which trains by that kind of loss. Also gives the names of the head's parameters."""
    graph = with_plain_ending(graph, name)
    output = graph.outputs[name]
    meaning = meaning_of(output)
    has_probabilities = meaning.kind is not Kind.LOGITS
    is_a_map = _is_upsampled(output, graph.batch_axes.get(name, 0)) or _is_normalized_at_full_size(output, graph)
    ends, tail = _last_layers(meaning.sources or [output], is_a_head=has_probabilities or is_a_map)
    obstacle = _obstacle(ends, tail)
    if obstacle is None:
        if loss == "cross_entropy" or loss in BINARY:
            head = Head(classes, keep, exclusive=loss == "cross_entropy", classifies=True)
        else:
            exclusive = meaning.axis is not None and classes > 1
            head = Head(classes, keep, exclusive, classifies=has_probabilities or has_class_names)
        replacement = Replacement(graph, name, ends, meaning, head)
        return replacement.graph(), replacement.fresh
    require(
        not _joins_heads(ends, tail),
        f"num_classes cannot replace the {len(ends)} last layers of {name!r}, which lie side by side "
        "as a detector's do. Put the new head on before exporting the model",
    )
    if keep or has_probabilities or is_a_map:
        option = "keep_head" if keep else "num_classes"
        raise ModelError(
            f"{option} needs a dense layer or a convolution at the end, and there is the {obstacle}. "
            "Put the new head on before exporting the model"
        )
    require(
        not _is_quantized_classifier(output),
        "num_classes cannot replace its last layer, which has int8 activations. Start from a float32 export",
    )
    with scope("head"):
        return _added(graph, name, classes)


def _is_upsampled(output: Value, batch_axis: int) -> bool:
    """Whether it has more pixels than a convolution before it, as a segmenter's has and an encoder's has not."""
    if output.rank < 3:
        return False
    rows, features = output.shape[batch_axis], feature_axes(output)[output]
    pixels = math.prod(size for axis, size in enumerate(output.shape) if axis not in features) // rows
    for y in ancestors([output]):
        if y.op in (ops.conv, ops.conv_transpose) and y.depends_on_inputs:
            image = y if y.op is ops.conv else y.inputs[0]
            # A gate, as in squeeze-and-excitation, convolves a map that is pooled along one side or both.
            is_whole = min(image.shape[1:3]) > 1 if output.rank > 3 else image.shape[1] == 1 < image.shape[2]
            if is_whole and 2 * math.prod(image.shape[:3]) // rows <= pixels:
                return True
    return False


def _is_normalized_at_full_size(output: Value, graph: Graph) -> bool:
    """Whether it is a batch norm of as many pixels as an input has. An encoder shrinks its image."""
    y = output
    while y.op in (ops.transpose, ops.reshape, ops.cast):
        y = y.inputs[0]
    if y.op is not ops.batch_norm or output.rank != 4 or min(y.shape[1:3]) == 1:
        return False
    return any(y.shape[1:3] in (x.shape[1:3], x.shape[2:]) for x in graph.inputs if x.rank == 4)


def _joins_heads(ends: Sequence[Value], tail: set[Value]) -> bool:
    """Whether it lists the results of several layers, each for its own places. Their mean would be no feature."""
    is_joined = any(y.op is ops.concat and all(x.depends_on_inputs for x in y.inputs) for y in tail)
    return is_joined and len(ends) > 1 and all(is_replaceable(y) for y in ends)


def _is_quantized_classifier(output: Value) -> bool:
    """A .ms file's int8 nodes stay as they are, so the other rules do not see a head among them."""
    y, is_quantized = output, False
    while y.op in MOVES or (y.op is ops.native and y.attrs["node"].op in _QUANTIZED_MOVES):
        is_quantized |= y.op is ops.native
        y = y.inputs[0]
    if y.op is not ops.native:
        return is_quantized and meaning_of(y).kind is not Kind.LOGITS
    node = y.attrs["node"]
    activation = node.attrs.get("activation_type", Activation.NONE)
    # An exporter drops a ReLU where the range starts at zero.
    has_negatives = any(entry["zero_point"] > -127 for entry in y.attrs["tensors"][-1].quantization or ())
    is_dense = node.op in ("MatMulFusion", "FullConnection") and activation == Activation.NONE and has_negatives
    return is_quantized and (is_dense or node.op == "Softmax" or activation == Activation.SIGMOID)


def _last_layers(starts: Collection[Value], *, is_a_head: bool) -> tuple[list[Value], set[Value]]:
    """Where the paths back from those values end, and all that is on them.

    Unless the values are known to be a head's, a path goes on through several inputs only if they are added or joined.
    """
    order = ancestors(starts)
    learnt = influenced(order, {x for x in order if x.role is Role.PARAMETER})
    ends: list[Value] = []
    tail = {y for y in starts if y.depends_on_inputs and y in learnt} or set(starts)
    for y in reversed(order):
        if y not in tail:
            continue
        sources = {x for x in y.inputs if x.depends_on_inputs and (x in learnt or not is_a_head)}
        is_layer = own_features(y) is not None and y.op not in SOFTMAXES
        if is_layer or not sources or not (is_a_head or len(sources) == 1 or y.op in _JOINS):
            ends.insert(0, y)
        else:
            tail |= sources
    if not is_a_head and any(y.op in _JOINS and all(x.depends_on_inputs for x in y.inputs) for y in tail):
        of_features = [y for y in order if y in tail and y not in ends and _makes_features(y)]
        return of_features[-1:] or ends, tail
    return ends, tail


def _makes_features(y: Value) -> bool:
    """The branches of a head are only scaled, moved and added. An encoder's have activations, or lie side by side."""
    if y.op is ops.concat:
        return y.attrs["axes"][0] in feature_axes(y)[y]
    return y.op not in _LINEAR and not y.attrs.get("of_range")


def _obstacle(ends: Sequence[Value], tail: set[Value]) -> Value | None:
    """What shows that the paths do not end in layers that give the classes."""
    for y in reversed(in_order(tail)):
        if y.op is ops.batch_norm:
            return y
        if y in ends and not (is_replaceable(y) and width_of(y) == width_of(ends[-1])):
            return y
    # In a residual block, one of the layers reads another.
    before = set(ancestors(x for y in ends for x in y.inputs)) if len(ends) > 1 else set()
    return next((y for y in ends if y in before), None)


def _added(graph: Graph, name: str, classes: int) -> tuple[Graph, set[str]]:
    pooled = _pooled(graph.outputs[name], graph.batch_axes.get(name, 0), graph.masks.get(name))
    random = np.random.default_rng(0)
    taken, prefix = graph.constants(Role.PARAMETER, Role.STATISTIC, Role.BUFFER), "head"
    while f"{prefix}.weight" in taken or f"{prefix}.bias" in taken:
        prefix += "_"
    weight, bias = (
        constant(
            f"{prefix}.{part}", drawn(random, Value(shape, FLOAT, Role.PARAMETER), pooled.shape[1]), Role.PARAMETER
        )
        for part, shape in (("weight", (classes, pooled.shape[1])), ("bias", (classes,)))
    )
    outputs = {**graph.outputs, name: ops.numpy_matmul(pooled, weight, flip_b=True) + bias}
    return replace(graph, outputs=outputs, batch_axes={**graph.batch_axes, name: 0}), {weight.name, bias.name}


def _pooled(output: Value, batch_axis: int, mask: Value | None) -> Value:
    """The features of each row, as their mean over its tokens or pixels. `mask` is Keras's, of the steps."""
    require(
        output.rank >= 2, f"num_classes needs features to put a head on, and the output has the shape {output.shape}"
    )
    others = [axis for axis in range(output.rank) if axis != batch_axis]
    made = [axis for axis in others if axis in feature_axes(output)[output] and output.shape[axis] > 1]
    fitting = made or [axis for axis in others if output.shape[axis] > 1] or others[-1:]
    require(len(fitting) == 1, f"num_classes cannot tell which axis of its output {output.shape} holds the features")
    x = ops.permute(output, [batch_axis, *(axis for axis in others if axis != fitting[0]), *fitting])
    kept = None
    if x.rank == 3 and mask and mask.shape == x.shape[:2]:
        kept = ops.unsqueeze(ops.as_float(mask), 2)
    elif x.rank == 3:
        kept = _kept_tokens(output, *x.shape[:2])
    if not kept:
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
        for mask in (ops.with_rank(ops.as_float(mask), attention.rank) for mask in masks):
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
        inputs = scores.inputs[1:] if scores.op is ops.straight_through else scores.inputs
        if not (onward := [x for x in inputs if x in learnt and x.depends_on_inputs]):
            break
        given = [x for x in inputs if x.depends_on_inputs and x not in learnt]
        if scores.op is ops.add:
            found += [x > _MASKED for x in given]
        elif scores.op is ops.subtract:
            found += [x < -_MASKED for x in given]
        elif scores.op is ops.where and inputs[0].depends_on_inputs:
            condition, yes, no = inputs
            if any(x.fill_value is not None and x.fill_value < _MASKED for x in (yes, no)):
                found.append(condition if yes in learnt else ops.logical_not(condition))
        scores = max(onward, key=lambda x: x.size)
    return found
