"""Rules for dense layers, normalizations, dropouts, merges and reshaping."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.activations import activation_of, rectified
from mslite_train.compiler.frontends.keras.call import Call, Rule, Tensor, plain
from mslite_train.compiler.ir import FLOAT, INT, Value, literal, require

MASKED = -1e9


def _dense(call: Call, x: Value) -> Value:
    return activation_of(call)(
        call.biased(ops.numpy_matmul(x, call.weight("kernel", (x.shape[-1], call.get("units")))))
    )


def _einsum_dense(call: Call, x: Value) -> Value:
    call.ignore("output_shape")
    equation, axes = call.get("equation"), call.get("bias_axes", "")
    kernel, result = equation.split(",")[1].split("->")
    y = ops.einsum(equation, x, call.weight("kernel", [None] * len(kernel)))
    if axes:
        letters = result.replace("...", "." * (y.rank - len(result) + 3))
        shape = [size if letter in axes else 1 for letter, size in zip(letters, y.shape, strict=True)]
        y = y + call.weight("bias", shape[min(map(letters.index, axes)) :])
    return activation_of(call)(y)


def _embedding(call: Call, x: Tensor) -> Tensor:
    call.ignore("input_length")
    table = call.weight("embeddings", (call.get("input_dim"), call.get("output_dim")))
    rows = ops.gather(table, ops.cast(x.value, dtype=INT), 0)
    return Tensor(rows, ops.not_equal(x.value, 0) if call.get("mask_zero") else None)


def _masking(call: Call, x: Tensor) -> Tensor:
    value = ops.as_float(x.value)
    kept = ops.reduce(ops.reduce_max, ops.not_equal(value, float(call.get("mask_value", 0))), [-1])
    return Tensor(ops.where(kept, value, 0), ops.squeeze(kept, -1))


def _softmax(call: Call, x: Tensor, mask: Tensor | None = None) -> Tensor:
    axes, kept = _axes(call, x.value), truth(mask.value) if mask else x.mask
    require(len(axes) == 1, "it works along several axes")
    y = ops.softmax(ops.where(kept, x.value, MASKED) if kept else x.value, axes=(axes[0],))
    return Tensor(ops.where(kept, y, 0) if kept and not call.is_keras_2 else y, x.mask)


def truth(x: Value) -> Value:
    return x if x.dtype.kind == "b" else ops.not_equal(x, 0)


def _prelu(call: Call, x: Value) -> Value:
    call.ignore("shared_axes")
    return ops.prelu(x, call.weight("alpha", [None] * (x.rank - 1)))


def _axes(call: Call, x: Value, default: object = -1) -> list[int]:
    return sorted(ops.axis_of(axis, x.rank) for axis in np.ravel(call.get("axis", default)).tolist())


def _along(call: Call, own: str, x: Value, axes: Sequence[int]) -> Value:
    """A weight with a number for each entry along those axes."""
    weight = call.weight(own, [x.shape[axis] for axis in axes])
    return ops.view(weight, *(x.shape[axis] if axis in axes else 1 for axis in range(min(axes, default=0), x.rank)))


def _affine(call: Call, x: Value, axes: Sequence[int]) -> Value:
    call.ignore("scale", "center")
    x = x * _along(call, "gamma", x, axes) if "gamma" in call.layer.weights else x
    return x + _along(call, "beta", x, axes) if "beta" in call.layer.weights else x


def _batch_norm(call: Call, given: Tensor, mask: Tensor | None = None) -> Tensor:
    call.ignore("scale", "center", "synchronized", "renorm_momentum", "renorm_clipping", "fused")
    axes, own = _axes(call, given.value), call.layer.weights
    require(len(axes) == 1, "it works along several axes")
    x = ops.move_axis(ops.as_float(given.value), axes[0], -1)
    channels = (
        call.weight(name, x.shape[-1:]) if name in own else ops.full(x.shape[-1:], name == "gamma", FLOAT)
        for name in ("gamma", "beta", "moving_mean", "moving_variance")
    )
    fixed = call.infers or not (call.layer.trainable or own.keys() & {"gamma", "beta"})
    if call.layer.trainable:
        call.check_is_not_forced("uses the statistics of the batch")
    if (mask or given.mask) and call.is_since(2, 12) and not fixed:
        why = "gets a mask, and statistics that leave out the masked steps are not supported"
        call.obstruct(f"{why}. Pass freeze_statistics=True, or use LayerNormalization", "moving_mean")
    biased = not (call.is_keras_2 and x.rank in (4, 5) and axes[0] in (1, x.rank - 1))  # Those are fused in Keras 2.
    options = {"epsilon": call.get("epsilon"), "momentum": 1 - call.get("momentum"), "biased": biased, "fixed": fixed}
    return Tensor(ops.move_axis(ops.batch_normalization(x, *channels, **options), -1, axes[0]), given.mask)


def _layer_norm(call: Call, x: Value) -> Value:
    axes, epsilon = _axes(call, x), call.get("epsilon")
    if call.get("rms_scaling"):  # In spite of its name, it divides by the deviation.
        spread = ops.reduce(ops.reduce_mean, ops.square(x - ops.reduce(ops.reduce_mean, x, axes)), axes)
        return _affine(call, x / ops.sqrt(spread + epsilon), axes)
    return _affine(call, ops.normalized(x, axes, epsilon), axes)


def _rms_norm(call: Call, x: Value) -> Value:
    axes = _axes(call, x)
    return ops.normalized(x, axes, call.get("epsilon"), centre=False) * _along(call, "scale", x, axes)


def _group_norm(call: Call, given: Tensor) -> Tensor:
    require(not given.mask, "it gets a mask, which is not supported")
    (axis,) = _axes(call, given.value)
    x, groups = ops.move_axis(ops.as_float(given.value), axis, -1), call.get("groups")
    grouped = ops.view(x, x.shape[0], -1, groups, x.shape[-1] // groups) if groups > 0 else None
    grouped = grouped or ops.view(x, x.shape[0], -1, x.shape[-1], 1)
    y = ops.view(ops.normalized(grouped, [1, 3], call.get("epsilon")), *x.shape)
    return Tensor(ops.move_axis(_affine(call, y, [y.rank - 1]), -1, axis))


def _unit(x: Value, axes: Sequence[int]) -> Value:
    return x / ops.sqrt(ops.maximum(ops.reduce(ops.reduce_sum, ops.square(x), axes), 1e-24))


def _numbers(item: Any) -> Value:
    """Keras 3 wraps an array."""
    return literal(item["config"]["value"] if isinstance(item, dict) else item, FLOAT)


def _normalization(call: Call, x: Value) -> Value:
    axes = _axes(call, x, np.zeros(0, int))
    if call.layer.weights:
        mean, variance = (_along(call, own, x, axes) for own in ("mean", "variance"))
    else:
        shape, sizes = [n if at in axes else 1 for at, n in enumerate(x.shape)], tuple(x.shape[at] for at in axes)
        given = (_numbers(call.get(own)) for own in ("mean", "variance"))
        mean, variance = (ops.view(v if v.size > 1 else ops.expand(ops.view(v), sizes), *shape) for v in given)
    spread = ops.maximum(ops.sqrt(ops.absolute(variance)), 1e-7)
    return x * spread + mean if call.get("invert") else (x - mean) / spread


def _rescaling(call: Call, x: Value) -> Value:
    return x * _numbers(call.get("scale")) + _numbers(call.get("offset", 0))


def _penalized(call: Call, x: Value) -> Value:
    """The importer adds its penalty, as it does any other layer's."""
    call.ignore("l1", "l2")
    return x


def _aligned(parts: Sequence[Tensor]) -> list[Value]:
    """Keras adds the axes that are missing after the batch's."""
    rank = max(x.value.rank for x in parts)
    return [ops.unsqueeze(ops.as_float(x.value), *range(1, 1 + rank - x.value.rank)) for x in parts]


def _merge(function: Callable[[Value, Value], Value], neutral: float | None = None) -> Rule:
    """A masked step of an operand counts as the `neutral` number, if there is one."""

    def rule(call: Call, parts: Sequence[Tensor]) -> Tensor:
        values, masks = _aligned(parts), [x.mask for x in parts if x.mask]
        either = functools.reduce(ops.maximum, masks) if len(masks) == len(parts) else None
        if masks and neutral is not None and call.is_since(3, 4):
            require(neutral == 1, "it gets a mask, which is not supported")
            pairs = zip(values, parts, strict=True)
            values = [ops.where(ops.unsqueeze(x.mask, -1), v, neutral) if x.mask else v for v, x in pairs]
            values[0] = ops.where(ops.unsqueeze(either, -1), values[0], 0) if either else values[0]
        y = functools.reduce(function, values)
        mask = functools.reduce(ops.minimum, masks) if masks and not call.is_since(3, 4) else either
        return Tensor(y / float(len(values)) if call.layer.kind == "Average" else y, mask)

    return rule


def _concatenate(call: Call, parts: Sequence[Tensor]) -> Tensor:
    y = ops.join([ops.as_float(x.value) for x in parts], axis := ops.axis_of(call.get("axis"), parts[0].value.rank))
    if not any(x.mask for x in parts):
        return Tensor(y)
    masks = [x.mask or ops.full(x.value.shape[:-1], True, np.dtype(bool)) for x in parts]
    both = ops.maximum if call.is_since(3, 4) else ops.minimum
    return Tensor(y, functools.reduce(both, masks) if axis == y.rank - 1 else ops.join(masks, axis))


def _dot(call: Call, parts: Sequence[Tensor]) -> Tensor:
    a, b = (
        ops.move_axis(ops.as_float(x.value), axis, -1) for x, axis in zip(parts, call.sizes("axes", 2), strict=True)
    )
    a, b = (_unit(x, [-1]) for x in (a, b)) if call.get("normalize") else (a, b)
    y = ops.numpy_matmul(*(ops.view(x, x.shape[0], -1, x.shape[-1]) for x in (a, b)), flip_b=True)
    return Tensor(ops.view(y, y.shape[0], *((*a.shape[1:-1], *b.shape[1:-1]) or (1,))))


def _flatten(call: Call, x: Value) -> Value:
    return ops.view(ops.move_axis(x, 1, -1) if call.channels_first and x.rank > 1 else x, x.shape[0], -1)


def _moving(function: Callable[[Call, Value], Value]) -> Rule:
    return lambda call, x: Tensor(function(call, x.value))


def _repeat(call: Call, x: Value) -> Value:
    return ops.expand(ops.unsqueeze(x, 1), (x.shape[0], call.get("n"), x.shape[1]))


_KEEPING_MASKS: dict[str, Callable[[Call, Value], Value]] = {
    "Dense": _dense,
    "Activation": lambda call, x: activation_of(call)(x),
    **dict.fromkeys(("ReLU", "LeakyReLU"), lambda call, x: rectified(x, call)),
    "ELU": lambda call, x: ops.elu(x, alpha=call.get("alpha")),
    "ThresholdedReLU": lambda call, x: ops.where(x > call.get("theta"), x, 0),
    "PReLU": _prelu,
    "LayerNormalization": _layer_norm,
    "UnitNormalization": lambda call, x: _unit(x, _axes(call, x)),
    "Normalization": _normalization,
    "Rescaling": _rescaling,
    "ActivityRegularization": _penalized,
}

RULES: dict[str, Rule] = {
    **{kind: plain(function, masks=True) for kind, function in _KEEPING_MASKS.items()},
    "Identity": lambda call, x: x,
    "EinsumDense": plain(_einsum_dense),
    "Embedding": _embedding,
    "Masking": _masking,
    "Softmax": _softmax,
    "BatchNormalization": _batch_norm,
    "RMSNormalization": plain(_rms_norm),
    "GroupNormalization": _group_norm,
    **dict.fromkeys(("Add", "Average"), _merge(ops.add)),
    "Subtract": _merge(ops.subtract),
    "Multiply": _merge(ops.multiply, 1),
    "Maximum": _merge(ops.maximum, -math.inf),
    "Minimum": _merge(ops.minimum, math.inf),
    "Concatenate": _concatenate,
    "Dot": _dot,
    "Flatten": _moving(_flatten),
    "Reshape": _moving(lambda call, x: ops.view(x, x.shape[0], *call.get("target_shape"))),
    "Permute": _moving(lambda call, x: ops.permute(x, (0, *call.get("dims")))),
    "RepeatVector": _moving(_repeat),
}
