"""Rewrites each operator whose MindSpore Lite kernel is missing, or is wrong for the numbers that it may get.

A workaround is called as `workaround(y, bounds, *inputs)`: the value to replace, the bounds of its first input, and its
inputs as rewritten so far. It returns an equal value that avoids the fault, or None where the kernel is safe.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import decompositions
from mslite_train.compiler.backends.ms import scatters
from mslite_train.compiler.ir import FLOAT, Bounds, Graph, Op, Phase, Shape, Value, bounds_of, literal, rebuild, rewrite
from mslite_train.compiler.ir.bounds import sizes_up_to
from mslite_train.compiler.ir.sizes import (
    exact_quotient,
    examples_of,
    is_dynamic,
    is_equal,
    lower_bound,
    upper_bound,
)
from mslite_train.compiler.passes.pool_workaround import pool_keeping_infinity
from mslite_train.compiler.passes.tanh_workaround import TANH_SATURATION, tanh_by_halving
from mslite_train.formats.msfile.faults import hits_long_row_fault, needs_explicit_padding

Workaround: TypeAlias = Callable[..., Value | None]

_SMALLEST_NORMAL = 1.1754944e-38
_LARGEST = 3.4028234e38
_INTEGRAL_FROM = 2.0**23  # From here on, every float32 is an integer.
_EXP_LIMIT = 88  # ExpFusion and Softplus clip their input here.
_TANH_LIMIT = 1e4  # Up to here, Tanh does not overflow.
_LONGEST_AXIS = 2**31 - 1
_MAX_PAD_RANK = 6
_MAX_SLICE_RANK = 7
_MAX_MERGED_CHANNELS = 16  # Narrower groups would leave most of a matmul's tile empty.


def _exp(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """ExpFusion clips its input, so it gets half, and its result is squared."""
    return ops.square(ops.exp(x * 0.5)) if bounds.high > _EXP_LIMIT else None


def _softplus(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """Softplus clips its input, so it only gets numbers up to zero."""
    return ops.maximum(x, 0) + ops.softplus(-ops.absolute(x)) if bounds.high > _EXP_LIMIT else None


def _log(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """Log fails, or gives a finite number, at zero, below it and at infinity."""
    if bounds.within(_SMALLEST_NORMAL, _LARGEST):
        return None
    is_in_domain = ops.minimum(x > 0, x < math.inf)
    return ops.where(is_in_domain, ops.log(ops.where(is_in_domain, x, 1)), _log_outside_domain(x, 0))


def _log_outside_domain(x: Value, pole: float) -> Value:
    """Return infinity for an infinite `x`, minus infinity at `pole`, and NaN below it."""
    return ops.where(x > pole, x, ops.where(x >= pole, -math.inf, literal(math.nan, FLOAT)))


def _log1p(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """Log1p has the faults of Log, at -1 and below."""
    if bounds.low > -1:
        return None
    return ops.where(x > -1, ops.log1p(ops.where(x > -1, x, 0)), _log_outside_domain(x, -1))


def _sqrt(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """Sqrt fails below zero, where the result should be NaN."""
    return None if bounds.low >= 0 else ops.where(x >= 0, ops.sqrt(ops.absolute(x)), math.nan)


def _tanh(y: Value, bounds: Bounds, x: Value) -> Value:
    """Tanh's polynomials overflow, and are imprecise. The second does not matter for an input that is int8."""
    clipped = x if bounds.magnitude <= _TANH_LIMIT else ops.clip(x, -TANH_SATURATION, TANH_SATURATION)
    return ops.tanh(clipped) if x.op is ops.convert else tanh_by_halving(clipped)


def _rint(y: Value, bounds: Bounds, x: Value) -> Value:
    """Round takes halves away from zero. Adding and subtracting a large number rounds them to even."""
    if bounds.magnitude < _INTEGRAL_FROM / 2:  # One shift then suits both signs.
        return (x + 1.5 * _INTEGRAL_FROM) - 1.5 * _INTEGRAL_FROM
    shift = ops.where(x < 0, -_INTEGRAL_FROM, literal(_INTEGRAL_FROM, FLOAT))
    return ops.where(ops.absolute(x) < _INTEGRAL_FROM, ops.floor((x + shift) - shift), ops.floor(x))


def _power(y: Value, bounds: Bounds, x: Value, exponent: Value) -> Value:
    """PowFusion drops signs, and takes no computed exponent. This is exp(log|x| * exponent), with the sign restored."""
    magnitude = ops.absolute(x)
    logarithm = _log(y, Bounds(), magnitude)
    assert logarithm
    result = ops.square(ops.exp(logarithm * exponent * 0.5))
    if bounds.low < 0:
        is_integer, is_even = (ops.equal(ops.floor(part), part) for part in (exponent, exponent * 0.5))
        result = ops.where(x < 0, ops.where(is_even, result, ops.where(is_integer, -result, math.nan)), result)
    return ops.where(ops.equal(exponent, 0), 1, result)


def _reduce_max_or_min(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """ReduceFusion never finds a negative maximum, and its minimum turns infinity into the largest float.

    So a maximum becomes a minimum of the negated input. Halving before and doubling after keeps infinity.
    """
    if x.dtype.kind in "iu":
        return None
    factor = -0.5 if y.op is ops.reduce_max else 0.5
    return ops.cast(ops.reduce_min(ops.as_float(x) * factor, **y.attrs) * (1 / factor), dtype=y.dtype)


def _remainder(y: Value, bounds: Bounds, a: Value, b: Value) -> Value | None:
    """Mod would end the process on the least integer's remainder by -1."""
    return ops.remainder(a, ops.absolute(b)) if y.dtype.kind != "f" else None


def _divide(y: Value, bounds: Bounds, a: Value, b: Value) -> Value | None:
    """DivFusion divides integers in float32, which is inexact. Two corrections by what is left over make it exact."""
    if y.dtype.kind == "f":
        return None
    multiple = a - ops.remainder(a, ops.absolute(b))
    quotient = ops.cast(ops.clip(ops.as_float(multiple) / ops.as_float(b), -2e9, 2e9), dtype=y.dtype)
    for _ in range(2):
        quotient = quotient + ops.cast(
            ops.floor(ops.as_float(multiple - quotient * b) / ops.as_float(b) + 0.5), dtype=y.dtype
        )
    return quotient


def _pad(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """PadFusion takes only floats, with few axes. Anything else is padded by concatenation."""
    if x.dtype.kind == "f" and x.rank <= _MAX_PAD_RANK:
        return None
    for axis, *widths in zip(y.attrs["axes"], y.attrs["before"], y.attrs["after"], strict=True):
        before, after = (ops.full(ops.with_sizes(x.shape, [axis], [n]), y.attrs["fill"], x.dtype) for n in widths)
        x = ops.join([before, x, after], axis)
    return x


def _crop(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """SliceFusion takes only so many axes."""
    return decompositions.with_few_axes(rebuild(y, [x])) if x.rank > _MAX_SLICE_RANK else None


def _cross_entropy(y: Value, bounds: Bounds, logits: Value, labels: Value) -> Value:
    """SparseSoftmaxCrossEntropyWithLogits gives only the mean, and infinity once a probability underflows."""
    flat_indices = labels + ops.arange(logits.shape[0], labels.dtype) * logits.shape[1]
    return -ops.take(ops.view(ops.log_softmax(logits, axes=(1,)), -1), flat_indices, axes=(0,))


def _matmul(y: Value, bounds: Bounds, a: Value, b: Value) -> Value | None:
    """MatMulFusion takes no integers, and sums the wrong terms for a single long row. That row is given twice.

    This covers the file's own sizes. For smaller ones, there is `formats/msfile/long_rows.py`.
    """
    if y.dtype.kind != "f":
        return ops.cast(rebuild(y, [ops.as_float(a), ops.as_float(b)]), dtype=y.dtype)
    rows, columns = y.shape[-2:]
    if not hits_long_row_fault(*examples_of((rows, _depth_of(y), columns))) or not is_equal(rows, 1):
        return None
    return _with_first_row_twice(y, a, b)


def _depth_of(matmul: Value) -> int:
    return matmul.inputs[0].shape[-2 if matmul.attrs["flips"][0] else -1]


def _with_first_row_twice(y: Value, a: Value, b: Value) -> Value:
    row_axis = a.rank - 1 if y.attrs["flips"][0] else a.rank - 2
    rows = a.shape[row_axis]
    if rows == 1:
        return ops.narrow(rebuild(y, [ops.broadcast(a, shape=ops.with_sizes(a.shape, [row_axis], [2])), b]), -2, 0, 1)
    return ops.narrow(rebuild(y, [ops.join([ops.narrow(a, row_axis, 0, 1), a], row_axis), b]), -2, 1, rows)


def _with_channel_doubled(filters: Value) -> Value:
    if not filters.quant_params:
        return ops.join([filters, filters], 3)
    data = np.repeat(np.asarray(filters.data), 2, 3)
    quant_params = replace(filters.quant_params, scales=filters.quant_params.scales * 2)
    return replace(filters, shape=data.shape, data=data, quant_params=quant_params)


def _convolution(y: Value, bounds: Bounds, *inputs: Value) -> Value | None:
    """Conv2DFusion and its gradients are wrong, or corrupt memory, on an input narrower than its padding.

    Such an input is padded by a node of its own.
    """
    window: ops.Window = y.attrs["window"]
    image_position = 1 if y.op is ops.filter_gradient else 0
    image = y.attrs.get("image") or inputs[image_position].shape[1:3]
    if y.op is ops.conv_transpose and y.phase is Phase.FORWARD and inputs[1].shape[::3] == (1, 1):
        # From one channel to one, the official library picks a kernel that neither trains nor dilates.
        wider = rebuild(y, [inputs[0], _with_channel_doubled(inputs[1])])
        return ops.narrow(_convolution(wider, bounds, *wider.inputs) or wider, 3, 0, 1)
    if not any(map(needs_explicit_padding, image, window.size, window.strides, window.dilations, window.pads)):
        return None
    if y.op is ops.conv_transpose:
        return window.unpad(rebuild(y, inputs, window=window.unpadded(), image=window.padded_size(image)), image)
    padded = [window.pad(x) if position == image_position else x for position, x in enumerate(inputs)]
    return rebuild(y, padded, window=window.unpadded())


def _may_need_explicit_padding(window: ops.Window, image: Shape) -> bool:
    """Whether `_convolution` would pad an image by a node of its own, at any of the sizes that it may have."""
    for axis, length in enumerate(image):
        stride, span = window.strides[axis], window.spans[axis]
        safe_length = span * (stride + 2)  # From here on, pads that fit the window also fit the input and result.
        for n in range(1, safe_length + 1) if is_dynamic(length) else [length]:
            pads = (window.with_same_pads((n, n)) if is_dynamic(window.pads) else window).pads[axis]
            is_possible = n >= lower_bound(length) and n + sum(pads) >= span
            if is_possible and needs_explicit_padding(n, window.size[axis], stride, window.dilations[axis], pads):
                return True
    return False


def _convolution_at_any_size(y: Value, bounds: Bounds, x: Value, filters: Value) -> Value | None:
    """Pad by a node of its own if any size needs that, where `_convolution` would add a guard against such sizes."""
    if not is_dynamic(x.shape[1:3]):
        return _convolution(y, bounds, x, filters)
    needs_node = _may_need_explicit_padding(y.attrs["window"], x.shape[1:3])
    return decompositions.conv_of_padded(y, x, filters) if needs_node else None


def _matmul_at_any_size(y: Value, bounds: Bounds, a: Value, b: Value) -> Value | None:
    """Give the first row twice if it is the only one, and long, at any size. A constant matrix is safe here."""
    rows, columns = y.shape[-2:]
    depth = _depth_of(y)
    if y.dtype.kind != "f" or not is_dynamic([rows, depth, columns]):
        return _matmul(y, bounds, a, b)
    # In self-attention the depth is the number of rows, and so one row is short.
    ratio = exact_quotient(depth, rows)
    depth_of_one_row = depth if ratio is None else ratio
    fewest_columns = int(max(lower_bound(columns), 2)) if is_dynamic(columns) else columns
    longest = int(min(upper_bound(depth_of_one_row), _LONGEST_AXIS))
    if b.data is not None or not hits_long_row_fault(int(max(lower_bound(rows), 1)), longest, fewest_columns):
        return None
    return _with_first_row_twice(y, a, b)


def _pool(y: Value, bounds: Bounds, x: Value) -> Value | None:
    """The pools' kernels turn infinity into the largest float. An input that is int8 is finite."""
    return None if bounds.magnitude < math.inf or x.op is ops.convert else pool_keeping_infinity(y, x)


_WORKAROUNDS: dict[Op, Workaround] = {
    ops.exp: _exp,
    ops.log: _log,
    ops.log1p: _log1p,
    ops.sqrt: _sqrt,
    ops.tanh: _tanh,
    ops.rint: _rint,
    ops.cos: lambda y, bounds, x: decompositions.cos_by_sine(x),  # Cos is an imprecise polynomial.
    # kernels.py has no node for arctan and take_along.
    ops.arctan: lambda y, bounds, x: decompositions.arctan(y, x),
    ops.power: _power,
    ops.softplus: _softplus,
    ops.reduce_max: _reduce_max_or_min,
    ops.reduce_min: _reduce_max_or_min,
    ops.remainder: _remainder,
    ops.divide: _divide,
    ops.pad: _pad,
    ops.crop: _crop,
    ops.take_along: lambda y, bounds, *inputs: decompositions.take_along(y, *inputs),
    ops.segment_sum: scatters.segment_sum,
    ops.last_positions: scatters.last_positions,
    ops.matmul: _matmul,
    **dict.fromkeys((ops.max_pool, ops.average_pool), _pool),
    ops.cross_entropy: _cross_entropy,
    **dict.fromkeys((ops.conv, ops.conv_transpose, ops.filter_gradient), _convolution),
}
_ANY_SIZE_WORKAROUNDS = _WORKAROUNDS | {ops.conv: _convolution_at_any_size, ops.matmul: _matmul_at_any_size}


def _along_axes(y: Value, nans: Value) -> Value:
    return ops.reduce_sum(nans, axes=y.attrs["axes"])


def _through_windows(y: Value, nans: Value) -> Value:
    """Return NaN for each window that has one. No pool's kernel keeps a NaN, so they are counted instead."""
    nan_fraction = ops.average_pool(ops.cast(ops.is_nan(nans), dtype=y.dtype), **y.attrs)
    return ops.where(nan_fraction > 0, math.nan, literal(0, y.dtype))


# The operators whose kernels may turn NaN into a number. Each function gets a tensor that is NaN where an input is, and
# 0 elsewhere. It returns NaN where the result should be, and is added to the result.
_NAN_PROPAGATION: dict[Op, Callable[[Value, Value], Any]] = {
    **dict.fromkeys(
        (
            *(ops.relu, ops.relu6, ops.clamp, ops.maximum, ops.minimum, ops.exp, ops.power, ops.sigmoid, ops.tanh),
            *(ops.hard_sigmoid, ops.elu, ops.softplus),
        ),
        lambda y, nans: nans,
    ),
    **dict.fromkeys((ops.reduce_max, ops.reduce_min, ops.softmax, ops.log_softmax), _along_axes),
    **dict.fromkeys((ops.max_pool, ops.average_pool), _through_windows),
}


def split_grouped_convolutions(graph: Graph, *, training: bool) -> Graph:
    """Split each grouped convolution that Conv2DFusion cannot run into one convolution for each group.

    Unless each group has one channel, that kernel crashes in training, needs filters that are constants, and corrupts
    memory once its input has been resized. The official library's is also wrong for more than one image.
    """
    split_filters = functools.cache(_split_filters)  # Layers may share their filters.

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.conv:
            return None
        x, filters = inputs
        groups = y.attrs["groups"]
        is_one_image = x.shape[0] == 1 and not is_dynamic(x.shape)
        if groups == 1 or filters.shape[3] == 1 or not (training or filters.op or not is_one_image):
            return None
        if training and not filters.quant_params:
            filters, groups = _with_narrow_groups_merged(filters, groups)
        x_parts = ops.split(x, 3, [x.shape[3] // groups] * groups)
        filter_parts = split_filters(filters, groups)
        return ops.join([rebuild(y, pair, groups=1) for pair in zip(x_parts, filter_parts, strict=True)], 3)

    return rewrite(graph, rule)


def _with_narrow_groups_merged(filters: Value, groups: int) -> tuple[Value, int]:
    """Return equivalent filters for fewer and wider groups, and their number. Zeros keep the old groups apart."""
    count, _, _, channels = filters.shape
    group_size = count // groups
    most = max(_MAX_MERGED_CHANNELS // group_size, 1)
    merged = max(n for n in range(1, most + 1) if groups % n == 0)
    if merged == 1:
        return filters, groups
    is_own_group = np.eye(merged)[np.arange(count) // group_size % merged]
    mask = literal(is_own_group.repeat(channels, 1).reshape(count, 1, 1, -1), filters.dtype)
    repeated = ops.gather_at(filters, 3, np.arange(merged * channels) % channels)
    return repeated * mask, groups // merged


def _split_filters(filters: Value, groups: int) -> list[Value]:
    """Nodes split float filters, which so keep their name. Only a layer can read int8 ones, so those are cut up."""
    count = filters.shape[0] // groups
    quant_params = filters.quant_params
    if not quant_params or filters.data is None:
        return ops.split(filters, 0, [count] * groups)
    parts = []
    for group, data in enumerate(np.split(filters.data, groups)):
        scales = quant_params.scales if quant_params.axis is None else quant_params.scales[group * count :][:count]
        name = f"{filters.name}/group_{group}"
        parts.append(
            replace(filters, name=name, shape=data.shape, data=data, quant_params=replace(quant_params, scales=scales))
        )
    return parts


def with_dynamic_padding_apart(graph: Graph) -> Graph:
    """Give padding a node of its own where it would otherwise keep a training file from taking some sizes.

    A node's pads are attributes, and cannot follow a dynamic size. A convolution's may also be wider than a short
    input, for which its kernel is wrong.
    """

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op not in (ops.conv, ops.max_pool, ops.average_pool):
            return None
        window: ops.Window = y.attrs["window"]
        x, *filters = inputs
        image = x.shape[1:3]
        may_be_too_short = y.op is ops.conv and is_dynamic(image) and _may_need_explicit_padding(window, image)
        if not (is_dynamic(window.pads) or may_be_too_short):
            return None
        if y.op is ops.conv:
            return rebuild(y, [window.pad(x), *filters], window=window.unpadded())
        return ops.pool_of_padded(y.op, x, window)

    has_dynamic_images = any(is_dynamic(y.shape[1:3]) for y in graph.values() if "window" in y.attrs)
    return rewrite(graph, rule) if has_dynamic_images else graph


def apply_workarounds(graph: Graph, ranges: Mapping[Value, Bounds], *, any_size: bool = False) -> Graph:
    """Return the graph with every workaround that it needs, if its inputs stay within `ranges`.

    With `any_size`, it is an export: its dimensions may pass their examples, and kernels compute its size constants.
    """
    workarounds = _ANY_SIZE_WORKAROUNDS if any_size else _WORKAROUNDS
    with sizes_up_to(None) if any_size else contextlib.nullcontext():
        bounds = bounds_of(graph.values(), ranges)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.is_size_constant and not any_size:  # No kernel computes it.
            return None
        result = None
        if y.op and y.op in workarounds and inputs:
            result = workarounds[y.op](y, bounds[y.inputs[0]], *inputs)
        if result is None:
            result = rebuild(y, inputs)
        if y.op in _NAN_PROPAGATION and y.phase is Phase.FORWARD:
            for x, original in zip(inputs, y.inputs, strict=True):
                if bounds[original].nan:
                    result = result + _NAN_PROPAGATION[y.op](y, ops.where(ops.is_nan(x), x, 0))
        return result

    return rewrite(graph, rule)
