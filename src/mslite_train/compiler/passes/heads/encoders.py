"""Puts a classification head on an encoder: the mean of its features over tokens or pixels, then a dense layer.

Padding tokens must not count in the mean. A Keras model states its mask. For any other, the padding is read from the
mask of the first masked attention.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Graph, Role, Value, ancestors, constant, literal, require
from mslite_train.compiler.ir.sizes import are_equal, exact_quotient, example_of
from mslite_train.compiler.passes.axes import feature_axes
from mslite_train.compiler.passes.heads.class_layers import initial_weights
from mslite_train.compiler.passes.parameters import learned_values
from mslite_train.errors import ModelError, Option

_MASKED_SCORE = -50.0  # A term below this takes a token out of a softmax.


def with_pooled_head(graph: Graph, output_name: str, num_classes: int) -> tuple[Graph, set[str]]:
    """Return the graph with logits in place of that output's features, and the names of the head's parameters."""
    batch_axis = graph.batch_axes.get(output_name, 0)
    features = _mean_pool(graph.outputs[output_name], batch_axis, graph.masks.get(output_name))
    taken_names = graph.constants(Role.PARAMETER, Role.STATISTIC, Role.BUFFER)
    prefix = "head"
    while f"{prefix}.weight" in taken_names or f"{prefix}.bias" in taken_names:
        prefix += "_"
    random = np.random.default_rng(0)
    fan_in = features.shape[1]
    weight = constant(f"{prefix}.weight", initial_weights(random, (num_classes, fan_in), fan_in), Role.PARAMETER)
    bias = constant(f"{prefix}.bias", initial_weights(random, (num_classes,), fan_in), Role.PARAMETER)
    outputs = {**graph.outputs, output_name: ops.numpy_matmul(features, weight, flip_b=True) + bias}
    return replace(graph, outputs=outputs, batch_axes={**graph.batch_axes, output_name: 0}), {weight.name, bias.name}


def _mean_pool(output: Value, batch_axis: int, keras_mask: Value | None) -> Value:
    """Return each sample's mean over its tokens or pixels, in the shape (batch, features)."""
    require(
        output.rank >= 2,
        f"{Option.NUM_CLASSES} needs features to put a head on, and the output has the shape {output.shape}",
    )
    other_axes = [axis for axis in range(output.rank) if axis != batch_axis]
    long_axes = [axis for axis in other_axes if example_of(output.shape[axis]) > 1]
    candidates = sorted(feature_axes(output).intersection(long_axes)) or long_axes or other_axes[-1:]
    require(
        len(candidates) == 1,
        f"{Option.NUM_CLASSES} cannot tell which axis of its output {output.shape} holds the features",
    )
    (feature_axis,) = candidates
    x = ops.permute(output, [batch_axis, *(axis for axis in other_axes if axis != feature_axis), feature_axis])

    token_mask = None
    if x.rank == 3 and keras_mask and are_equal(keras_mask.shape, x.shape[:2]):
        token_mask = ops.unsqueeze(ops.as_float(keras_mask), 2)
    elif x.rank == 3:
        token_mask = _token_mask_from_attention(output, *x.shape[:2])
    if not token_mask:
        return ops.reduce(ops.reduce_mean, x, range(1, x.rank - 1), keep=False)
    total = ops.reduce(ops.reduce_sum, ops.where(token_mask > 0, x, 0), [1], keep=False)
    count = ops.reduce(ops.reduce_sum, token_mask, [1], keep=False)
    return total / ops.maximum(count, 1)


def _token_mask_from_attention(output: Value, batch_size: int, tokens: int) -> Value | None:
    """Return 1 for each real token and 0 for padding, in the shape (batch, tokens, 1), or None if nothing is masked.

    A token is real if it may attend to itself. That holds for padding masks and causal masks in any form.
    """
    order = ancestors([output])
    learned = learned_values(order)
    for attention in order:
        if attention.op not in (ops.softmax, ops.attention) or attention not in learned:
            continue
        if attention.op is ops.softmax:
            shape, masks = attention.shape, _attention_masks(attention.inputs[0], learned)
        else:
            shape, masks = ops.AttentionInputs.of(attention.inputs).scores_shape, _composite_masks(attention, learned)
        if not masks:
            continue
        is_square = len(shape) >= 3 and are_equal(shape[-2:], (tokens, tokens))
        if not is_square or exact_quotient(shape[0], batch_size) is None:
            raise ModelError(
                f"{Option.NUM_CLASSES} cannot tell which of the {tokens} tokens the mask of the {attention} keeps"
            )
        is_real = literal(1, FLOAT)
        for mask in masks:
            is_real = is_real * _diagonal(ops.with_rank(ops.as_float(mask), len(shape)), batch_size, tokens)
        return ops.unsqueeze(ops.expand(is_real, (batch_size, tokens)), 2)
    return None


def _diagonal(mask: Value, batch_size: int, tokens: int) -> Value:
    """Reduce a mask that broadcasts to (batch, heads..., queries, keys) to its diagonal, for any of the heads."""
    mask = ops.reduce(ops.reduce_max, mask, range(1, mask.rank - 2), keep=False)
    if 1 not in mask.shape[1:]:
        positions = ops.arange(tokens)
        mask = mask * ops.as_float(ops.equal(ops.view(positions, -1, 1), positions))
    mask = ops.reduce(ops.reduce_max, mask, [1 if mask.shape[2] != 1 else 2], keep=False)
    if mask.shape[0] not in (1, batch_size):  # The heads lie along the first axis too.
        mask = ops.reduce(ops.reduce_max, ops.view(mask, batch_size, -1, mask.shape[1]), [1], keep=False)
    return mask


def _composite_masks(attention: Value, learned: set[Value]) -> list[Value]:
    """Like `_attention_masks`, for the composite. Its bias may be the sum of masks and of learned terms."""
    inputs = ops.AttentionInputs.of(attention.inputs)
    masks = []
    if inputs.mask and inputs.mask.depends_on_inputs and attention.attrs["masked_score"] < _MASKED_SCORE:
        masks.append(inputs.mask)
    terms = [inputs.bias] if inputs.bias else []
    while terms:
        term = terms.pop()
        if not term.depends_on_inputs:
            continue
        if term.op is ops.straight_through:  # It hides the fully masked rows from the kernel.
            terms += term.inputs[-1:]
        elif term not in learned:
            masks.append(term > _MASKED_SCORE)
        elif term.op in (ops.add, ops.broadcast):
            terms += term.inputs
    return masks


def _attention_masks(scores: Value, learned: set[Value]) -> list[Value]:
    """Walk from an attention's `scores` back to its matmul, and return each mask on the way that depends on an input.

    Each is returned as booleans that are true where a score is let through.
    """
    masks = []
    while scores.op and scores.op is not ops.matmul:
        inputs = scores.inputs[1:] if scores.op is ops.straight_through else scores.inputs
        earlier_scores = [x for x in inputs if x.depends_on_inputs and x in learned]
        if not earlier_scores:
            break
        mask_terms = [x for x in inputs if x.depends_on_inputs and x not in learned]
        if scores.op is ops.add:
            masks += [x > _MASKED_SCORE for x in mask_terms]
        elif scores.op is ops.subtract:
            masks += [x < -_MASKED_SCORE for x in mask_terms]
        elif scores.op is ops.where and inputs[0].depends_on_inputs:
            condition, if_true, if_false = inputs
            if any(x.fill_value is not None and x.fill_value < _MASKED_SCORE for x in (if_true, if_false)):
                masks.append(condition if if_true in learned else ops.logical_not(condition))
        scores = max(earlier_scores, key=lambda x: example_of(x.size))
    return masks
