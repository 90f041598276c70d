"""Convolutions, products and pools: for real numbers, for int8 weights, and for int8 throughout."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.c import fixed_point
from mslite_train.compiler.backends.c.text import block, loop, nest, strides_of, total
from mslite_train.compiler.backends.program import Builder, Tensor, holding
from mslite_train.compiler.ir import FLOAT, INT, Op, Value
from mslite_train.compiler.passes.folding import channel_axis, is_weighted

RECTIFIED: dict[Op | None, str] = {
    None: "{0}",
    ops.relu: "{0} < 0.0f ? 0.0f : {0}",
    ops.relu6: "{0} < 0.0f ? 0.0f : {0} > 6.0f ? 6.0f : {0}",
}


def _weighted(b: Builder, x: Value, weights: Value, loops: Callable[[Callable[..., str]], str]) -> Tensor:
    """`loops` gets a function of the place in y, and of the loops that add to the sum for the channel o."""
    bias, activation, quant_params = b.layer.bias, b.layer.activation, b.result.quant_params
    inputs = [b[x], b[weights], *[b[term] for term in filter(None, [bias])]]
    first, second = ("d", "e") if bias else ("c", "d")
    if x.quant_params and weights.quant_params and quant_params:
        factors, shifts = np.transpose(
            [fixed_point.factor_of(x.quant_params.scale * s / quant_params.scale) for s in weights.quant_params.scales]
        )
        inputs += holding(factors, INT), holding(shifts, np.int8)
        start, term = (
            f"int32_t sum = {'c[o]' if bias else 0};",
            f"sum += {fixed_point.centred('p[k]', x.quant_params)} * q[k];",
        )
        end, result = "", fixed_point.stored(f"rescale(sum, {first}[o], {second}[o])", quant_params, activation)
    else:
        inputs += [holding(weights.quant_params.scales, FLOAT)] if weights.quant_params else []
        start, term = "float sum = 0.0f;", f"sum += p[k] * {'(float)' * bool(weights.quant_params)}q[k];"
        steps = f" * {first}[o]" * bool(weights.quant_params) + " + c[o]" * bool(bias)
        end, result = f"sum = sum{steps};" * bool(steps), RECTIFIED[activation].format("sum")
    kinds = ["int8_t" if value.quant_params else "float" for value in (x, weights)]

    def body(place: str, taps: Callable[[Callable[[str, str, int], str]], str]) -> str:
        def dot(at: str, weight: str, depth: int) -> str:
            return "\n".join(
                [f"const {kinds[0]} *p = a + {at};", f"const {kinds[1]} *q = b + {weight};", loop("k", depth, term)]
            )

        return "\n".join(filter(None, [start, taps(dot), end, f"y[{place}] = {result};"]))

    return b.node(loops(body), *inputs)


def _pixels(y: Value, *lines: str) -> str:
    return loop("n", y.shape[0], loop("h", y.shape[1], loop("w", y.shape[2], loop("o", y.shape[3], *lines))))


def _place(x: Value, *names: str) -> str:
    return total(zip(names, strides_of(x.shape), strict=False))


def _taps(y: Value, x: Value, inner: str) -> str:
    """Over the taps i and j that meet the pixels at row and column."""
    window: ops.Window = y.attrs["window"]
    for axis, (tap, place, at) in reversed(list(enumerate([("i", "row", "h"), ("j", "column", "w")]))):
        stride, gap, length = window.strides[axis], window.dilations[axis], x.shape[axis + 1]
        if y.op is ops.conv_transpose:
            found, outside = (
                f"({at} - {tap}) / {stride}",
                f"{at} < {tap} || ({at} - {tap}) % {stride} || {place} >= {length}",
            )
        else:
            found = total([(at, stride), (tap, gap)], -window.pads[axis][0])
            outside = f"{place} < 0 || {place} >= {length}" * any(window.pads[axis])
        skip = outside and block(f"if ({outside})", "continue;")
        inner = loop(
            tap, window.size[axis], *[f"const int32_t {place} = {found};"] * bool(length > 1 or outside), skip, inner
        )
    return inner


def conv(b: Builder, y: Value, x: Value, filters: Value) -> Tensor:
    filters = b.transposed(filters, (3, 1, 2, 0)) if y.op is ops.conv_transpose else filters
    depth, groups = filters.shape[3], y.attrs["groups"]
    group = "o" if groups == y.shape[3] else f"o / {y.shape[3] // groups}"
    at = total([*zip(("n", "row", "column"), strides_of(x.shape), strict=False), (group, depth * (groups > 1))])

    def loops(body: Callable[..., str]) -> str:
        return _pixels(y, body(_place(y, *"nhwo"), lambda dot: _taps(y, x, dot(at, _place(filters, *"oij"), depth))))

    return _weighted(b, x, filters, loops)


def pool(b: Builder, y: Value, x: Value) -> Tensor:
    kind, read = "int32_t" if x.quant_params else "float", f"a[{_place(x, 'n', 'row', 'column', 'o')}]"
    if y.op is ops.max_pool:
        start, result = f"{kind} best = {-128 if x.quant_params else '-INFINITY'};", "best"
        step = f"const {kind} p = {read};\nbest = p > best{' || p != p' * (not x.quant_params)} ? p : best;"
    else:
        start, step = f"{kind} sum = 0, count = 0;", f"sum += {read};\ncount += 1;"
        result = "(sum + (sum > 0 ? count : -count) / 2) / count" if x.quant_params else "sum / count"
    store = f"y[{_place(y, *'nhwo')}] = {f'(int8_t)({result})' if x.quant_params else result};"
    return b.node(_pixels(y, start, _taps(y, x, step), store), x)


def matmul(b: Builder, y: Value, x: Value, other: Value) -> Tensor:
    if is_weighted(y):
        depth, count = x.shape[-1], y.shape[-1]

        def loops(body: Callable[..., str]) -> str:
            inner = body(f"n * {count} + o", lambda dot: dot(f"n * {depth}", f"o * {depth}", depth))
            return loop("n", y.size // count, loop("o", count, inner))

        return _weighted(b, x, b.transposed(other, (1, 0)) if channel_axis(y) else other, loops)
    steps = [strides_of(factor.shape, y.rank) for factor in (x, other)]
    (rows, across), (down, columns) = (s[-2:][:: -1 if f else 1] for s, f in zip(steps, y.attrs["flips"], strict=True))

    def entry(place: str, left: str, right: str) -> str:
        term = f"sum += a[{left} + k * {across}] * b[{right} + k * {down}];"
        return "\n".join(
            ["float sum = 0.0f;", loop("k", x.shape[-2 if y.attrs["flips"][0] else -1], term), f"y[{place}] = sum;"]
        )

    return b.node(
        nest(y.shape, [strides_of(y.shape), [*steps[0][:-2], rows, 0], [*steps[1][:-2], 0, columns]], entry), x, other
    )
