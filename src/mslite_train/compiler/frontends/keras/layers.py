"""The rules for Keras's dense layers, embeddings, normalizations, merges and reshaping layers.

A rule takes the `Call` of `call.py` and the layer's arguments, and builds the layer from the compiler's operators.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.activations import activation_of, apply_relu_layer
from mslite_train.compiler.frontends.keras.call import Call, MaskedValue, Rule, float_rule, require_axes
from mslite_train.compiler.frontends.keras.layer_tree import zero_weights_around
from mslite_train.compiler.ir import FLOAT, INT, Value, literal, require
from mslite_train.errors import Option

MASKED_LOGIT = -1e9  # What Keras puts in the place of a masked logit, before a softmax.


def _dense(call: Call, x: Value) -> Value:
    require(x.rank > 1, "its input needs an axis of features, behind the batch")
    activation = activation_of(call)
    kernel = call.weight("kernel", (x.shape[-1], call.get("units")))
    return activation(call.add_bias(ops.numpy_matmul(x, kernel)))


def _einsum_dense(call: Call, x: Value) -> Value:
    call.ignore("output_shape")
    equation = call.get("equation")
    bias_axes = call.get("bias_axes", "")
    kernel_letters, output_letters = equation.split(",")[1].split("->")
    y = ops.einsum(equation, x, call.weight("kernel", [None] * len(kernel_letters)))
    if bias_axes:
        # A dot stands for each axis that the ellipsis covers.
        letters = output_letters.replace("...", "." * (y.rank - len(output_letters) + 3))
        shape = [size if letter in bias_axes else 1 for letter, size in zip(letters, y.shape, strict=True)]
        y = y + call.weight("bias", shape[min(map(letters.index, bias_axes)) :])
    return activation_of(call)(y)


def _embedding(call: Call, x: MaskedValue) -> MaskedValue:
    call.ignore("input_length")
    table = call.weight("embeddings", (call.get("input_dim"), call.get("output_dim")))
    embeddings = ops.gather(table, ops.cast(x.value, dtype=INT), 0)
    return MaskedValue(embeddings, ops.not_equal(x.value, 0) if call.get("mask_zero") else None)


def _masking(call: Call, x: MaskedValue) -> MaskedValue:
    value = ops.as_float(x.value)
    is_kept = ops.reduce(ops.reduce_max, ops.not_equal(value, float(call.get("mask_value", 0))), [-1])
    return MaskedValue(ops.where(is_kept, value, 0), ops.squeeze(is_kept, -1))


def _softmax(call: Call, x: MaskedValue, mask: MaskedValue | None = None) -> MaskedValue:
    axes = _axes(call, x.value)
    is_kept = as_boolean(mask.value) if mask else x.mask
    require(len(axes) == 1, "it works along several axes")
    y = ops.softmax(ops.where(is_kept, x.value, MASKED_LOGIT) if is_kept else x.value, axes=(axes[0],))
    return MaskedValue(ops.where(is_kept, y, 0) if is_kept and not call.is_keras_2 else y, x.mask)


def as_boolean(x: Value) -> Value:
    return x if x.dtype.kind == "b" else ops.not_equal(x, 0)


def _prelu(call: Call, x: Value) -> Value:
    shared_axes = np.ravel(call.get("shared_axes", ())).tolist()
    shape = [1 if axis in shared_axes else x.shape[axis] for axis in range(1, x.rank)]
    return ops.prelu(x, call.weight("alpha", shape))


def _axes(call: Call, x: Value, default: object = -1) -> list[int]:
    """Return the layer's option `axis` as a sorted list of non-negative axes."""
    return sorted(ops.normalize_axis(axis, x.rank) for axis in np.ravel(call.get("axis", default)).tolist())


def _weight_along(call: Call, name: str, x: Value, axes: Sequence[int], **attrs: Any) -> Value:
    """Return a weight that has a number for each entry along `axes`, in a shape that broadcasts with `x`."""
    weight = call.weight(name, [x.shape[axis] for axis in axes], **attrs)
    return ops.view(weight, *(x.shape[axis] if axis in axes else 1 for axis in range(min(axes, default=0), x.rank)))


def _scale_and_shift(call: Call, x: Value, axes: Sequence[int]) -> list[Value | None]:
    call.ignore("scale", "center")
    return [_weight_along(call, name, x, axes) if name in call.layer.weights else None for name in ("gamma", "beta")]


def _batch_norm(call: Call, masked: MaskedValue, mask: MaskedValue | None = None) -> MaskedValue:
    call.ignore("scale", "center", "synchronized", "renorm_momentum", "renorm_clipping", "fused")
    axes = _axes(call, masked.value)
    require(len(axes) == 1, "it works along several axes")
    x = ops.move_axis(ops.as_float(masked.value), axes[0], -1)
    # With `fixed`, it uses its running statistics in training too.
    fixed = call.is_inference or not (call.layer.trainable or call.layer.weights.keys() & {"gamma", "beta"})
    if call.layer.trainable:
        call.check_training_is_not_forced("uses the statistics of the batch")
    if (mask or masked.mask) and call.is_since(2, 12) and not fixed:
        reason = "gets a mask, and statistics that leave out the masked steps are not supported"
        call.refuse_training(f"{reason}. Pass {Option.FREEZE_STATISTICS}, or use LayerNormalization", "moving_mean")
    defaults = {"gamma": 1, "beta": 0, "moving_mean": 0, "moving_variance": 0}
    weights = [
        call.weight(name, x.shape[-1:]) if name in call.layer.weights else ops.full(x.shape[-1:], default, FLOAT)
        for name, default in defaults.items()
    ]
    # The running variance is the biased one, except in Keras 2's fused kernel.
    biased = not (call.is_keras_2 and x.rank in (4, 5) and axes[0] in (1, x.rank - 1))
    options = {"epsilon": call.get("epsilon"), "momentum": 1 - call.get("momentum"), "biased": biased, "fixed": fixed}
    return MaskedValue(ops.move_axis(ops.batch_normalization(x, *weights, **options), -1, axes[0]), masked.mask)


def _layer_norm(call: Call, x: Value) -> Value:
    axes = _axes(call, x)
    epsilon = call.get("epsilon")
    if call.get("rms_scaling"):  # In spite of its name, it divides by the deviation.
        variance = ops.reduce(ops.reduce_mean, ops.square(x - ops.reduce(ops.reduce_mean, x, axes)), axes)
        return ops.scale_and_shift(x / ops.sqrt(variance + epsilon), *_scale_and_shift(call, x, axes))
    return ops.normalize(x, axes, epsilon, *_scale_and_shift(call, x, axes))


def _rms_norm(call: Call, x: Value) -> Value:
    axes = _axes(call, x)
    return ops.normalize(x, axes, call.get("epsilon"), _weight_along(call, "scale", x, axes), centre=False)


def _group_norm(call: Call, masked: MaskedValue) -> MaskedValue:
    require(not masked.mask, "it gets a mask, which is not supported")
    (axis,) = _axes(call, masked.value)
    x = ops.move_axis(ops.as_float(masked.value), axis, -1)
    groups = call.get("groups") if call.get("groups") > 0 else x.shape[-1]
    weights = _scale_and_shift(call, x, [x.rank - 1])
    if groups == x.shape[-1] and x.rank > 2:  # Each channel is a group, so it is an instance norm.
        y = ops.normalize(x, range(1, x.rank - 1), call.get("epsilon"), *weights)
    else:
        y = ops.normalize(x, range(1, x.rank), call.get("epsilon"), *weights, groups=groups)
    return MaskedValue(ops.move_axis(y, -1, axis))


def _l2_normalize(x: Value, axes: Sequence[int]) -> Value:
    return x / ops.sqrt(ops.maximum(ops.reduce(ops.reduce_sum, ops.square(x), axes), 1e-24))


def _array_option(item: Any) -> Value:
    """Return a number or a list from a config as a literal. Keras 3 serializes an array as an object."""
    return literal(item["config"]["value"] if isinstance(item, dict) else item, FLOAT)


def _adapting_attributes(call: Call) -> dict[str, Any]:
    """Return what marks the mean of a Normalization that was never adapted. The manifest's `Constant` describes it.

    The statistics of a layer that inverts are not those of its input, so `fit` cannot adapt that one.
    """
    mean, variance = (call.state.archive.arrays.get(call.layer.weights[name].path) for name in ("mean", "variance"))
    if call.get("invert") or mean is None or np.asarray(mean).any() or (np.asarray(variance) != 1).any():
        return {}
    return {"adapts": tuple(x.name for x in (call.layer.weights["variance"], *zero_weights_around(call.layer)))}


def _normalization(call: Call, x: Value) -> Value:
    axes = _axes(call, x, np.zeros(0, int))
    if call.layer.weights:
        mean = _weight_along(call, "mean", x, axes, **_adapting_attributes(call))
        variance = _weight_along(call, "variance", x, axes)
    else:
        shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        sizes = tuple(x.shape[axis] for axis in axes)

        def statistic(name: str) -> Value:
            value = _array_option(call.get(name))
            return ops.view(value if value.size > 1 else ops.expand(ops.view(value), sizes), *shape)

        mean = statistic("mean")
        variance = statistic("variance")
    deviation = ops.maximum(ops.sqrt(ops.absolute(variance)), 1e-7)
    return x * deviation + mean if call.get("invert") else (x - mean) / deviation


def _rescaling(call: Call, x: Value) -> Value:
    return x * _array_option(call.get("scale")) + _array_option(call.get("offset", 0))


def _activity_regularization(call: Call, x: Value) -> Value:
    """The importer adds its penalty, as it does any other layer's."""
    call.ignore("l1", "l2")
    return x


def _with_equal_ranks(parts: Sequence[MaskedValue]) -> list[Value]:
    """Return the values with the axes that they lack added after the batch axis, as Keras does."""
    rank = max(x.value.rank for x in parts)
    return [ops.unsqueeze(ops.as_float(x.value), *range(1, 1 + rank - x.value.rank)) for x in parts]


def _merge(function: Callable[[Value, Value], Value], neutral: float | None = None) -> Rule:
    """Return the rule of a layer that combines its inputs element by element.

    From Keras 3.4 on, a masked step of an input counts as the `neutral` number, if the layer has one, and the result
    is masked only where all inputs are. Before, it is masked where any is.
    """

    def rule(call: Call, parts: Sequence[MaskedValue]) -> MaskedValue:
        values = _with_equal_ranks(parts)
        masks = [x.mask for x in parts if x.mask]
        mask = functools.reduce(ops.maximum, masks) if len(masks) == len(parts) else None
        if masks and neutral is not None and call.is_since(3, 4):
            require(neutral == 1, "it gets a mask, which is not supported")
            for position, x in enumerate(parts):
                if x.mask:
                    values[position] = ops.where(ops.unsqueeze(x.mask, -1), values[position], neutral)
            if mask:
                values[0] = ops.where(ops.unsqueeze(mask, -1), values[0], 0)
        y = functools.reduce(function, values)
        if masks and not call.is_since(3, 4):
            mask = functools.reduce(ops.minimum, masks)
        return MaskedValue(y / float(len(values)) if call.layer.kind == "Average" else y, mask)

    return rule


def _concatenate(call: Call, parts: Sequence[MaskedValue]) -> MaskedValue:
    axis = ops.normalize_axis(call.get("axis"), parts[0].value.rank)
    y = ops.join([ops.as_float(x.value) for x in parts], axis)
    if not any(x.mask for x in parts):
        return MaskedValue(y)
    masks = [x.mask or ops.full(x.value.shape[:-1], True, np.dtype(bool)) for x in parts]
    combine = ops.maximum if call.is_since(3, 4) else ops.minimum
    return MaskedValue(y, functools.reduce(combine, masks) if axis == y.rank - 1 else ops.join(masks, axis))


def _dot(call: Call, parts: Sequence[MaskedValue]) -> MaskedValue:
    a, b = (
        ops.move_axis(ops.as_float(x.value), axis, -1) for x, axis in zip(parts, call.sizes("axes", 2), strict=True)
    )
    if call.get("normalize"):
        a, b = (_l2_normalize(x, [-1]) for x in (a, b))
    y = ops.numpy_matmul(*(ops.view(x, x.shape[0], -1, x.shape[-1]) for x in (a, b)), flip_b=True)
    free_sizes = (*a.shape[1:-1], *b.shape[1:-1])
    return MaskedValue(ops.view(y, y.shape[0], *(free_sizes or (1,))))


def _flatten(call: Call, x: Value) -> Value:
    return ops.view(ops.move_axis(x, 1, -1) if call.channels_first and x.rank > 1 else x, x.shape[0], -1)


def _reshaping_rule(function: Callable[[Call, Value], Value]) -> Rule:
    """Return the rule of a layer that keeps its input's type, and drops its mask."""
    return lambda call, x: MaskedValue(function(call, x.value))


def _repeat(call: Call, x: Value) -> Value:
    require_axes(x, "features")
    return ops.expand(ops.unsqueeze(x, 1), (x.shape[0], call.get("n"), x.shape[1]))


_MASK_PRESERVING: dict[str, Callable[[Call, Value], Value]] = {
    "Dense": _dense,
    "Activation": lambda call, x: activation_of(call)(x),
    **dict.fromkeys(("ReLU", "LeakyReLU"), lambda call, x: apply_relu_layer(x, call)),
    "ELU": lambda call, x: ops.elu(x, alpha=call.get("alpha")),
    "ThresholdedReLU": lambda call, x: ops.where(x > call.get("theta"), x, 0),
    "PReLU": _prelu,
    "LayerNormalization": _layer_norm,
    "UnitNormalization": lambda call, x: _l2_normalize(x, _axes(call, x)),
    "Normalization": _normalization,
    "Rescaling": _rescaling,
    "ActivityRegularization": _activity_regularization,
}

RULES: dict[str, Rule] = {
    **{kind: float_rule(function, keeps_mask=True) for kind, function in _MASK_PRESERVING.items()},
    "Identity": lambda call, x: x,
    "EinsumDense": float_rule(_einsum_dense),
    "Embedding": _embedding,
    "Masking": _masking,
    "Softmax": _softmax,
    "BatchNormalization": _batch_norm,
    "RMSNormalization": float_rule(_rms_norm),
    "GroupNormalization": _group_norm,
    **dict.fromkeys(("Add", "Average"), _merge(ops.add)),
    "Subtract": _merge(ops.subtract),
    "Multiply": _merge(ops.multiply, 1),
    "Maximum": _merge(ops.maximum, -math.inf),
    "Minimum": _merge(ops.minimum, math.inf),
    "Concatenate": _concatenate,
    "Dot": _dot,
    "Flatten": _reshaping_rule(_flatten),
    "Reshape": _reshaping_rule(lambda call, x: ops.view(x, x.shape[0], *call.get("target_shape"))),
    "Permute": _reshaping_rule(lambda call, x: ops.permute(x, (0, *call.get("dims")))),
    "RepeatVector": _reshaping_rule(_repeat),
}
