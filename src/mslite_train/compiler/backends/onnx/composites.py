"""Says which composites an ONNX export keeps whole, and turns them into ONNX's operators.

`RMSNormalization` and `Attention` need a newer opset than the export has otherwise. They are only written for a source
that had such an opset itself, so that the runtime which loaded the source also loads the export.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.onnx import forms
from mslite_train.compiler.ir import FLOAT, Graph, Op, Shape, Value, empty, literal, rebuild, rewrite
from mslite_train.compiler.ir.sizes import exact_quotient, is_dynamic
from mslite_train.compiler.passes.cleanup import without_common_subexpressions
from mslite_train.compiler.passes.layout import with_reshapes_merged, without_transposes

_MAX_ONES = 2**14  # The largest scale of ones that a norm without a scale is given.
_MAX_RESIZED_RANK = 5
_LOWEST = float(np.finfo(FLOAT).min)
_NEXT_LOWEST = float(np.nextafter(np.float32(_LOWEST), np.float32(0)))
# With a scale above 1 and below this, a short axis keeps its size, and ONNX Runtime then copies it.
_LEAST_DYNAMIC_GROWTH = 1.5


def keeps(y: Value, quantize: object) -> bool:
    """Whether the composite `y` stays one node, given the export's option `quantize`."""
    if not y.depends_on_inputs or y.dtype.kind != "f":
        return False
    if y.op is ops.spectrogram:
        return ops.has_fixed_filters(y)
    has_newer_opset = y.attrs.get("onnx_opset", 0) >= ops.FIRST_OPSET_WITH_ATTENTION
    if y.op is ops.norm:
        return bool(y.attrs["centre"] or (has_newer_opset and _fits_layer_norm(y)))
    if y.op is ops.attention:
        return bool(has_newer_opset and _fits_attention(y))
    return y.op is ops.resize and _fits_resize(y) and _resize_method(y) is not None


def with_onnx_operators(graph: Graph) -> Graph:
    """Replace each kept composite by ONNX's operator, between the transposes that this needs."""
    if not any(y.op in _CONVERTERS for y in graph.values()):
        return graph

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        return _CONVERTERS[y.op](rebuild(y, inputs)) if y.op in _CONVERTERS else None

    graph = with_reshapes_merged(without_transposes(rewrite(graph, rule), last_axis_only=()))
    return without_common_subexpressions(graph)


def _operator(kind: str, *inputs: Value, result: Shape | None = None, **settings: Any) -> Value:
    return forms.layer(*inputs, kind=kind, settings=settings, result=result or inputs[0].shape)


def _weight_along(weight: Value, x: Value, axes: Shape) -> Value | None:
    """Return a scale or a shift in the shape of those sorted axes of `x`, or None unless it has exactly these."""
    shape = tuple(x.shape[axis] for axis in axes)
    if (1,) * (x.rank - weight.rank) + weight.shape != ops.with_sizes((1,) * x.rank, axes, shape):
        return None
    return ops.view(weight, *shape)


def _fits_layer_norm(y: Value) -> bool:
    """Whether the norm has a scale for each normalized element, or can be given one of ones at little cost."""
    x, scale, _ = y.inputs
    axes = tuple(sorted(y.attrs["axes"]))
    size = math.prod(x.shape[axis] for axis in axes)
    if y.attrs["groups"] > 1 or is_dynamic(size):
        return False
    return bool(ops.if_given(scale) and _weight_along(scale, x, axes)) or (len(axes) == 1 and size <= _MAX_ONES)


def _norm(y: Value) -> Value:
    x, scale, _ = y.inputs
    other_axes = [axis for axis in range(y.rank) if axis not in y.attrs["axes"]]
    may_be_instance_norm = y.attrs["centre"] and y.attrs["groups"] == 1 and len(other_axes) == 2
    if may_be_instance_norm and not is_dynamic(x.shape[other_axes[1]]):
        has_scale_per_channel = scale.size > 1 and _weight_along(scale, x, (other_axes[1],))
        if has_scale_per_channel or not _fits_layer_norm(y):
            return _with_weights(y, "InstanceNormalization", (other_axes[1],), other_axes)
    if _fits_layer_norm(y) or not y.attrs["centre"]:
        kind = "LayerNormalization" if y.attrs["centre"] else "RMSNormalization"
        return _with_weights(y, kind, tuple(sorted(y.attrs["axes"])), other_axes, axis=-len(y.attrs["axes"]))
    return _group_norm(y, other_axes)


def _with_weights(y: Value, kind: str, weight_axes: Shape, other_axes: list[int], **settings: Any) -> Value:
    """Return the norm as that operator, whose weights lie along `weight_axes`. Any others are applied after it."""
    x = y.inputs[0]
    scale, shift = map(ops.if_given, y.inputs[1:])
    own_scale, own_shift = (weight and _weight_along(weight, x, weight_axes) for weight in (scale, shift))
    if (scale and not own_scale) or kind == "RMSNormalization":
        own_shift = None
    shape = tuple(x.shape[axis] for axis in weight_axes)
    weights = [own_scale or ops.full(shape, 1, FLOAT)]
    if own_shift or kind == "InstanceNormalization":
        weights.append(own_shift or ops.full(shape, 0, FLOAT))
    order = (*other_axes, *sorted(y.attrs["axes"]))
    result = _operator(kind, ops.permute(x, order), *weights, epsilon=y.attrs["epsilon"], **settings)
    result = ops.permute(result, ops.inverse_permutation(order))
    return ops.scale_and_shift(result, None if own_scale else scale, None if own_shift else shift)


def _group_norm(y: Value, other_axes: list[int]) -> Value:
    """Write any centred norm as PyTorch writes a group norm: as an instance norm, with a channel for each group."""
    *image_axes, channel_axis = y.attrs["axes"]
    groups = y.attrs["groups"]
    order = (*other_axes, *(sorted(y.attrs["axes"]) if groups == 1 else (channel_axis, *sorted(image_axes))))
    x = ops.permute(y.inputs[0], order)
    grouped = ops.view(x, math.prod(x.shape[: len(other_axes)]), groups, -1)
    weights = ops.full((groups,), 1, FLOAT), ops.full((groups,), 0, FLOAT)
    normalized = _operator("InstanceNormalization", grouped, *weights, epsilon=y.attrs["epsilon"])
    result = ops.permute(ops.view(normalized, *x.shape), ops.inverse_permutation(order))
    return ops.scale_and_shift(result, *map(ops.if_given, y.inputs[1:]))


def _fits_attention(y: Value) -> bool:
    """ONNX's operator takes (batch, heads, steps, features). Its boolean mask has no finite score for what it hides."""
    inputs = ops.AttentionInputs.of(y.inputs)
    has_heads = all(x.rank == 4 and x.shape[:2] == y.shape[:2] for x in inputs[:3])
    return bool(has_heads and not inputs.mask and y.attrs["scale"] > 0)


def _attention(y: Value) -> Value:
    inputs = ops.AttentionInputs.of(y.inputs)
    operands = [inputs.queries, inputs.keys, inputs.values]
    if inputs.bias:
        # ONNX Runtime takes the lowest float for minus infinity, and broadcasts only over the batch and the heads.
        bias = ops.with_rank(ops.where(ops.equal(inputs.bias, _LOWEST), _NEXT_LOWEST, inputs.bias), 4)
        operands.append(ops.expand(bias, (*bias.shape[:2], *inputs.scores_shape[2:])))
    return _operator("Attention", *operands, result=y.shape, scale=y.attrs["scale"])


def _fits_resize(y: Value) -> bool:
    """Whether ONNX Runtime has a kernel for the resize. Its kernels leave the first two axes as they are."""
    if y.rank > _MAX_RESIZED_RANK or y.rank - len(y.attrs["axes"]) < 2 or y.shape == y.inputs[0].shape:
        return False
    for along in ops.axis_resizes_of(y).values():
        if along.is_dynamic and 1 < (along.scale or 1) < _LEAST_DYNAMIC_GROWTH:
            return False
    return bool(y.attrs["mode"] != "cubic" or y.rank == 4)


def _resize_method(y: Value) -> tuple[str, str] | None:
    """Return the coordinates and the rounding with which ONNX's Resize gives the numbers of `y`, if there are any.

    Every accelerator has the first pair, which suits any nearest resize by an integer factor.
    """
    resizes = ops.axis_resizes_of(y).values()
    own_method = next(iter(resizes)).onnx_coordinates, y.attrs["rounding"]
    for coordinates, rounding in (("asymmetric", "floor"), own_method):
        written = [replace(along, coordinates=coordinates, rounding=rounding) for along in resizes]
        if all(a.agrees_with(b) and a.agrees_with(_in_float32(b)) for a, b in zip(resizes, written, strict=True)):
            return coordinates, rounding
    return None


def _in_float32(along: ops.AxisResize) -> ops.AxisResize:
    """Return the resize with the scale that ONNX Runtime works out from static sizes."""
    if along.scale or along.is_dynamic:
        return along
    return replace(along, scale=float(np.float32(along.size / along.length)))


def _constant_scale(along: ops.AxisResize) -> float | None:
    """Return a scale that gives the axis its size, if there is one. Runtimes and accelerators prefer that to a size."""
    if along.scale:
        return along.scale
    factor = exact_quotient(along.size, along.length)
    return None if factor is None or is_dynamic(factor) else float(factor)


def _resize(y: Value) -> Value:
    method = _resize_method(y)
    assert method
    by_axis = ops.axis_resizes_of(y)
    order = list(range(y.rank))
    if min(by_axis) < 2:
        order.sort(key=lambda axis: axis in by_axis)
    shape = tuple(y.shape[axis] for axis in order)
    scales = [_constant_scale(by_axis[axis]) if axis in by_axis else 1.0 for axis in order]
    omitted = empty((0,), FLOAT)
    target = [omitted, literal(shape, np.int64)] if None in scales else [literal(np.array(scales, FLOAT))]
    settings = {"mode": y.attrs["mode"], "coordinate_transformation_mode": method[0]}
    if y.attrs["mode"] == "nearest":
        settings["nearest_mode"] = method[1]
    if y.attrs["mode"] == "cubic":
        settings["cubic_coeff_a"] = y.attrs["cubic"]
    result = _operator("Resize", ops.permute(y.inputs[0], order), omitted, *target, result=shape, **settings)
    return ops.permute(result, ops.inverse_permutation(order))


def _spectrogram(y: Value) -> Value:
    """ONNX's window is as long as the transform. A shorter one gets zeros, and so does the signal."""
    x, window, bands = y.inputs
    length, power = y.attrs["length"], y.attrs["power"]
    extension = 0, length - window.size
    signals = ops.pad_or_crop(x, {x.rank - 1: extension})
    signals = ops.view(signals, math.prod(x.shape[:-1]), signals.shape[-1], 1)
    settings = literal(y.attrs["stride"], np.int64), ops.pad_or_crop(window, {0: extension}), literal(length, np.int64)
    shape = signals.shape[0], y.shape[x.rank - 1], length // 2 + 1, 2
    result = _operator("STFT", signals, *settings, result=shape)
    if power:
        squares = ops.reduce(ops.reduce_sum, ops.square(result), [-1], keep=False)
        result = ops.in_bands(ops.constant_power(squares, power / 2), bands)
    return ops.view(result, *y.shape)


_CONVERTERS: dict[Op | None, Callable[[Value], Value]] = {
    ops.norm: _norm,
    ops.attention: _attention,
    ops.resize: _resize,
    ops.spectrogram: _spectrogram,
}
