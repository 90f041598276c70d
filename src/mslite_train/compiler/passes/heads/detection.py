"""Decides whether an output comes from a head that can be replaced, or holds an encoder's features.

A model file does not say which, so this walks back from the output. A head ends in dense layers or convolutions of one
width, whose results are only scaled, moved, pooled or added. An encoder ends in a norm, an activation or a residual
block. A `tail` here is the set of values from the last layers to the output.

A dynamic size counts as its example, so that a model gets the same head as with static sizes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Value, ancestors
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.passes.axes import created_feature_axes, feature_axes
from mslite_train.compiler.passes.heads.class_layers import class_count, is_replaceable
from mslite_train.compiler.passes.output_kinds import OutputKind, analyze_output
from mslite_train.compiler.passes.parameters import learned_values
from mslite_train.compiler.passes.patterns import (
    MOVEMENT_OPS,
    POOLING_OPS,
    SOFTMAX_OPS,
    in_creation_order,
    is_range_clamp,
)
from mslite_train.formats.msfile.enums import Activation

FEATURE_COMPOSITES = (ops.norm, ops.attention)  # They make features, unless the output is known to hold scores.
_MERGING_OPS = (ops.add, ops.concat)
_HEAD_BRANCH_OPS = (
    *MOVEMENT_OPS,
    *POOLING_OPS,
    *(ops.add, ops.multiply, ops.divide, ops.reduce_sum, ops.pad, ops.dropout, ops.resize),
)
_NATIVE_MOVEMENT_OPS = ("QuantDTypeCast", "Reshape", "Transpose")


def find_last_layers(scores: Collection[Value], *, is_known_head: bool) -> tuple[list[Value], set[Value]]:
    """Walk back from `scores`, and return the values at which the paths stop, and the tail that the paths cover.

    A path stops at a layer. Unless `is_known_head`, it also stops at a node with several computed inputs, except where
    they are added or concatenated, and at a norm.
    """
    order = ancestors(scores)
    learned = learned_values(order)
    last_layers: list[Value] = []
    tail = {y for y in scores if y.depends_on_inputs and y in learned} or set(scores)
    for y in reversed(order):
        if y not in tail:
            continue
        branches = {x for x in y.inputs if x.depends_on_inputs and (x in learned or not is_known_head)}
        is_layer = created_feature_axes(y) is not None and y.op not in SOFTMAX_OPS
        can_follow = is_known_head or (len(branches) == 1 and y.op not in FEATURE_COMPOSITES) or y.op in _MERGING_OPS
        if is_layer or not branches or not can_follow:
            last_layers.insert(0, y)
        else:
            tail |= branches
    if not is_known_head and any(y.op in _MERGING_OPS and _has_only_computed_inputs(y) for y in tail):
        # The merged branches are an encoder's if one of them makes features. The paths then stop there.
        for y in reversed(order):
            if y in tail and y not in last_layers and _makes_features(y):
                return [y], tail
    return last_layers, tail


def _has_only_computed_inputs(y: Value) -> bool:
    return all(x.depends_on_inputs for x in y.inputs)


def _makes_features(y: Value) -> bool:
    """Whether `y` is typical of an encoder's branches: an activation, or a concatenation along the features."""
    if y.op is ops.concat:
        return y.attrs["axes"][0] in feature_axes(y)
    return y.op not in _HEAD_BRANCH_OPS and not is_range_clamp(y)


def find_obstacle(last_layers: Sequence[Value], tail: set[Value]) -> Value | None:
    """Return a node which shows that `last_layers` are no replaceable head, or None if they are one."""
    for y in reversed(in_creation_order(tail)):
        if y.op is ops.batch_norm:
            return y
        if y in last_layers and not (is_replaceable(y) and class_count(y) == class_count(last_layers[-1])):
            return y
    if len(last_layers) <= 1:
        return None
    # In a residual block, one of the layers reads another.
    upstream = set(ancestors(x for y in last_layers for x in y.inputs))
    return next((y for y in last_layers if y in upstream), None)


def concatenates_heads(last_layers: Sequence[Value], tail: set[Value]) -> bool:
    """Whether the output joins several heads, such as a detector's for each scale. Their mean would be no feature."""
    is_concatenated = any(y.op is ops.concat and _has_only_computed_inputs(y) for y in tail)
    return is_concatenated and len(last_layers) > 1 and all(is_replaceable(y) for y in last_layers)


def is_segmentation_map(graph: Graph, output_name: str) -> bool:
    """Whether the output has scores for each pixel or time step. An encoder shrinks its image instead."""
    output = graph.outputs[output_name]
    return _is_upsampled(output, graph.batch_axes.get(output_name, 0)) or _is_full_size_batch_norm(output, graph)


def _is_upsampled(output: Value, batch_axis: int) -> bool:
    """Whether `output` has at least twice as many pixels as some convolution before it."""
    if output.rank < 3:
        return False
    shape = examples_of(output.shape)
    batch_size = shape[batch_axis]
    features = feature_axes(output)
    pixels = math.prod(size for axis, size in enumerate(shape) if axis not in features) // batch_size
    for y in ancestors([output]):
        if y.op in (ops.conv, ops.conv_transpose) and y.depends_on_inputs:
            image = y if y.op is ops.conv else y.inputs[0]
            count, height, width, _ = examples_of(image.shape)
            # A gate, as in squeeze-and-excitation, convolves a map that is pooled along one side or both.
            is_unpooled = min(height, width) > 1 if output.rank > 3 else height == 1 < width
            if is_unpooled and 2 * count * height * width // batch_size <= pixels:
                return True
    return False


def _is_full_size_batch_norm(output: Value, graph: Graph) -> bool:
    """Whether `output` is a batch norm with the height and width of an input image."""
    y = output
    while y.op in (ops.transpose, ops.reshape, ops.cast):
        y = y.inputs[0]
    image_size = examples_of(y.shape[1:3])
    if y.op is not ops.batch_norm or output.rank != 4 or min(image_size) == 1:
        return False
    input_shapes = [examples_of(x.shape) for x in graph.inputs if x.rank == 4]
    return any(image_size in (shape[1:3], shape[2:]) for shape in input_shapes)


def is_quantized_classifier(output: Value) -> bool:
    """Whether `output` ends in an int8 head of a .ms file. Its nodes stay native, which the other rules cannot read."""
    y = output
    is_quantized = False
    while y.op in MOVEMENT_OPS or (y.op is ops.native and y.attrs["node"].op in _NATIVE_MOVEMENT_OPS):
        is_quantized |= y.op is ops.native
        y = y.inputs[0]
    if not is_quantized:
        return False
    if y.op is not ops.native:
        return analyze_output(y).kind is not OutputKind.LOGITS
    node = y.attrs["node"]
    activation = node.attrs.get("activation_type", Activation.NONE)
    # An exporter drops a ReLU where the range starts at zero.
    has_negatives = any(entry["zero_point"] > -127 for entry in y.attrs["tensors"][-1].quantization or ())
    gives_logits = node.op in ("MatMulFusion", "FullConnection") and activation == Activation.NONE and has_negatives
    return gives_logits or node.op == "Softmax" or activation == Activation.SIGMOID
