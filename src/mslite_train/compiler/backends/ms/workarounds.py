"""Rewrites each operator whose kernel is missing, or wrong for the numbers that it may get.

A guard takes the value, its new inputs and their bounds. It gives None where the kernel will do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import compositions
from mslite_train.compiler.backends.ms import scatters
from mslite_train.compiler.ir import FLOAT, Bounds, Graph, Op, Phase, Value, bounds_of, literal, rebuilt, rewrite
from mslite_train.compiler.passes.pools import keeping_infinity
from mslite_train.compiler.passes.tanh import SATURATION, tanh_by_halving
from mslite_train.formats.msfile.faults import has_long_row, needs_explicit_padding

Workarounds: TypeAlias = Callable[..., Value | None]

_TINY, _LARGEST = 1.1754944e-38, 3.4028234e38
_WHOLE = 2.0**23  # From here on, every float32 is a whole number.


def _exp(y: Value, known: Bounds, x: Value) -> Value | None:
    """The kernel stops at 88."""
    return ops.square(ops.exp(x * 0.5)) if known.high > 88 else None


def _log(y: Value, known: Bounds, x: Value) -> Value | None:
    """The kernel fails, or gives a finite number, at zero, below it and at infinity."""
    if known.within(_TINY, _LARGEST):
        return None
    usual = ops.minimum(x > 0, x < math.inf)
    return ops.where(usual, ops.log(ops.where(usual, x, 1)), _at_the_edge(x, 0))


def _at_the_edge(x: Value, pole: float) -> Value:
    return ops.where(x > pole, x, ops.where(x >= pole, -math.inf, literal(math.nan, FLOAT)))


def _log1p(y: Value, known: Bounds, x: Value) -> Value | None:
    return None if known.low > -1 else ops.where(x > -1, ops.log1p(ops.where(x > -1, x, 0)), _at_the_edge(x, -1))


def _sqrt(y: Value, known: Bounds, x: Value) -> Value | None:
    """The kernel fails below zero."""
    return None if known.low >= 0 else ops.where(x >= 0, ops.sqrt(ops.absolute(x)), math.nan)


def _tanh(y: Value, known: Bounds, x: Value) -> Value:
    """The kernel's polynomials overflow, and are rough. Rounding to int8 hides the second."""
    clipped = x if known.size <= 1e4 else ops.clip(x, -SATURATION, SATURATION)
    return ops.tanh(clipped) if x.op is ops.convert else tanh_by_halving(clipped)


def _rint(y: Value, known: Bounds, x: Value) -> Value:
    """The kernel rounds halves away from zero. A sum rounds them to even."""
    shift = ops.where(x < 0, -_WHOLE, literal(_WHOLE, FLOAT))
    return ops.where(ops.absolute(x) < _WHOLE, ops.floor((x + shift) - shift), ops.floor(x))


def _power(y: Value, known: Bounds, x: Value, exponent: Value) -> Value:
    """The kernel drops signs, and takes no exponent that is computed."""
    size = ops.absolute(x)
    logarithm = _log(y, Bounds(), size)
    assert logarithm
    result = ops.square(ops.exp(logarithm * exponent * 0.5))
    if known.low < 0:
        whole, even = (ops.equal(ops.floor(part), part) for part in (exponent, exponent * 0.5))
        result = ops.where(x < 0, ops.where(even, result, ops.where(whole, -result, math.nan)), result)
    return ops.where(ops.equal(exponent, 0), 1, result)


def _reduce_max(y: Value, known: Bounds, x: Value) -> Value | None:
    """The kernel never finds a negative maximum, and that of the minimum takes infinity for the largest number."""
    if x.dtype.kind in "iu":
        return None
    factor = -0.5 if y.op is ops.reduce_max else 0.5
    return ops.cast(ops.reduce_min(ops.as_float(x) * factor, **y.attrs) * (1 / factor), dtype=y.dtype)


def _remainder(y: Value, known: Bounds, a: Value, b: Value) -> Value | None:
    """The least integer's remainder by -1 would end the process."""
    return ops.remainder(a, ops.absolute(b)) if y.dtype.kind != "f" else None


def _divide(y: Value, known: Bounds, a: Value, b: Value) -> Value | None:
    """The kernel for integers goes through float32. Doing so again for what is left makes it exact."""
    if y.dtype.kind == "f":
        return None
    whole = a - ops.remainder(a, ops.absolute(b))
    guess = ops.cast(ops.clip(ops.as_float(whole) / ops.as_float(b), -2e9, 2e9), dtype=y.dtype)
    for _ in range(2):
        guess = guess + ops.cast(ops.floor(ops.as_float(whole - guess * b) / ops.as_float(b) + 0.5), dtype=y.dtype)
    return guess


def _pad(y: Value, known: Bounds, x: Value) -> Value | None:
    """The kernel takes real numbers, with six axes at most."""
    if x.dtype.kind == "f" and x.rank <= 6:
        return None
    for axis, *widths in zip(y.attrs["axes"], y.attrs["before"], y.attrs["after"], strict=True):
        before, after = (ops.full(ops.with_sizes(x.shape, [axis], [n]), y.attrs["fill"], x.dtype) for n in widths)
        x = ops.join([before, x, after], axis)
    return x


def _cross_entropy(y: Value, known: Bounds, logits: Value, labels: Value) -> Value:
    """The kernel gives only the mean, and infinity once a chance underflows."""
    places = labels + np.arange(0, logits.size, logits.shape[1], dtype=labels.dtype)
    return -ops.take(ops.view(ops.log_softmax(logits, axes=(1,)), -1), places, axes=(0,))


def _matmul(y: Value, known: Bounds, a: Value, b: Value) -> Value | None:
    if y.dtype.kind != "f":
        return ops.cast(rebuilt(y, [ops.as_float(a), ops.as_float(b)]), dtype=y.dtype)
    rows = a.rank - 1 - (not y.attrs["flips"][0])
    if not has_long_row(a.shape[rows], a.size // math.prod(a.shape[:-2]), y.shape[-1]):
        return None
    return ops.narrow(rebuilt(y, [ops.broadcast(a, shape=ops.with_sizes(a.shape, [rows], [2])), b]), -2, 0, 1)


def _twice(filters: Value) -> Value:
    if not filters.quant_params:
        return ops.join([filters, filters], 3)
    data, quant_params = (
        np.repeat(np.asarray(filters.data), 2, 3),
        replace(filters.quant_params, scales=filters.quant_params.scales * 2),
    )
    return replace(filters, shape=data.shape, data=data, quant_params=quant_params)


def _convolution(y: Value, known: Bounds, *inputs: Value) -> Value | None:
    window: ops.Window = y.attrs["window"]
    image = y.attrs.get("image") or inputs[y.op is ops.filter_gradient].shape[1:3]
    if y.op is ops.conv_transpose and y.phase is Phase.FORWARD and inputs[1].shape[::3] == (1, 1):
        # From one channel to one, the official library picks a kernel that neither trains nor dilates.
        wider = rebuilt(y, [inputs[0], _twice(inputs[1])])
        return ops.narrow(_convolution(wider, known, *wider.inputs) or wider, 3, 0, 1)
    if not any(map(needs_explicit_padding, image, window.size, window.strides, window.dilations, window.pads)):
        return None
    if y.op is ops.conv_transpose:
        return window.unpad(rebuilt(y, inputs, window=window.unpadded(), image=window.padded(image)))
    padded = [window.pad(x) if at == (y.op is ops.filter_gradient) else x for at, x in enumerate(inputs)]
    return rebuilt(y, padded, window=window.unpadded())


def _pool(y: Value, known: Bounds, x: Value) -> Value | None:
    """What has been rounded to int8 is finite."""
    return None if known.size < math.inf or x.op is ops.convert else keeping_infinity(y, x)


_GUARDS: dict[Op, Workarounds] = {
    ops.exp: _exp,
    ops.log: _log,
    ops.log1p: _log1p,
    ops.sqrt: _sqrt,
    ops.tanh: _tanh,
    ops.rint: _rint,
    ops.cos: lambda y, known, x: compositions.cos_by_sine(x),  # The kernel is a rough polynomial.
    ops.arctan: lambda y, known, x: compositions.arctan(y, x),
    ops.power: _power,
    # The kernel stops at 88.
    ops.softplus: lambda y, known, x: ops.maximum(x, 0) + ops.softplus(-ops.absolute(x)) if known.high > 88 else None,
    ops.reduce_max: _reduce_max,
    ops.reduce_min: _reduce_max,
    ops.remainder: _remainder,
    ops.divide: _divide,
    ops.pad: _pad,
    ops.crop: lambda y, known, x: compositions.with_few_axes(rebuilt(y, [x])) if x.rank > 7 else None,
    ops.take_along: lambda y, known, *inputs: compositions.take_along(y, *inputs),
    ops.segment_sum: scatters.segment_sum,
    ops.last_positions: scatters.last_places,
    ops.matmul: _matmul,
    **dict.fromkeys((ops.max_pool, ops.average_pool), _pool),
    ops.cross_entropy: _cross_entropy,
    **dict.fromkeys((ops.conv, ops.conv_transpose, ops.filter_gradient), _convolution),
}


def _along_axes(y: Value, poison: Value) -> Value:
    return ops.reduce_sum(poison, axes=y.attrs["axes"])


def _through_windows(y: Value, poison: Value) -> Value:
    """No pool keeps a NaN, so this one counts them."""
    share = ops.average_pool(ops.cast(ops.is_nan(poison), dtype=y.dtype), **y.attrs)
    return ops.where(share > 0, math.nan, literal(0, y.dtype))


# The kernels that may turn NaN into a number, and how it should have spread.
_NAN_SPREADS: dict[Op, Callable[[Value, Value], Any]] = {
    **dict.fromkeys(
        (
            *(ops.relu, ops.relu6, ops.clamp, ops.maximum, ops.minimum, ops.exp, ops.power, ops.sigmoid, ops.tanh),
            *(ops.hard_sigmoid, ops.elu, ops.softplus),
        ),
        lambda y, poison: poison,
    ),
    **dict.fromkeys((ops.reduce_max, ops.reduce_min, ops.softmax, ops.log_softmax), _along_axes),
    **dict.fromkeys((ops.max_pool, ops.average_pool), _through_windows),
}


def without_groups(graph: Graph, *, training: bool) -> Graph:
    """Unless each group has one channel, their kernel crashes in training, and needs filters that are constants."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.conv or (groups := y.attrs["groups"]) == 1 or inputs[1].shape[3] == 1:
            return None
        if not (training or inputs[1].op):
            return None
        x, filters = (
            ops.split(x, axis, [x.shape[axis] // groups] * groups) for x, axis in zip(inputs, (3, 0), strict=True)
        )
        return ops.join([rebuilt(y, pair, groups=1) for pair in zip(x, filters, strict=True)], 3)

    return rewrite(graph, rule)


def guarded(graph: Graph, ranges: Mapping[Value, Bounds]) -> Graph:
    bounds = bounds_of(graph.values(), ranges)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        guard = _GUARDS.get(y.op) if y.op and inputs else None
        result = (guard and guard(y, bounds[y.inputs[0]], *inputs)) or rebuilt(y, inputs)
        if y.op in _NAN_SPREADS and y.phase is Phase.FORWARD:
            for x in (x for x, old in zip(inputs, y.inputs, strict=True) if bounds[old].nan):
                result = result + _NAN_SPREADS[y.op](y, ops.where(ops.is_nan(x), x, 0))
        return result

    return rewrite(graph, rule)
