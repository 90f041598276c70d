"""For each operator, the loops that compute it. A node's `op` is their text."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import compositions
from mslite_train.compiler.backends.c import fixed_point, layers
from mslite_train.compiler.backends.c.text import TYPES, block, loop, nest, number, strides_of
from mslite_train.compiler.backends.program import Builder, Kernel, Program, Sizes, Tensor, compact, holding
from mslite_train.compiler.ir import BOOL, FLOAT, INT, DType, Graph, Op, Value

VIEW = "view"  # The node whose result is its input's memory.

_FORMULAS = {
    ops.add: "p + q", ops.subtract: "p - q", ops.multiply: "p * q", ops.divide: "p / q", ops.remainder: "fmodf(p, q)",
    ops.power: "powf(p, q)", ops.maximum: "p > q || p != p ? p : q", ops.minimum: "p < q || p != p ? p : q",
    ops.negative: "-p", ops.absolute: "fabsf(p)", ops.square: "p * p", ops.sqrt: "sqrtf(p)", ops.exp: "expf(p)",
    ops.log: "logf(p)", ops.log1p: "log1pf(p)", ops.sin: "sinf(p)", ops.cos: "cosf(p)", ops.arctan: "atanf(p)",
    ops.erf: "erff(p)", ops.floor: "floorf(p)", ops.rint: "rintf(p)", ops.tanh: "tanhf(p)", ops.equal: "p == q",
    ops.not_equal: "p != q", ops.less: "p < q", ops.less_equal: "p <= q", ops.where: "p ? q : r",
    ops.relu: layers.RECTIFIED[ops.relu].format("p"),
    ops.relu6: layers.RECTIFIED[ops.relu6].format("p"),
    ops.sigmoid: "1.0f / (1.0f + expf(-p))",
    ops.hard_sigmoid: "p < -3.0f ? 0.0f : p > 3.0f ? 1.0f : p / 6.0f + 0.5f",
    ops.hard_swish: "p < -3.0f ? 0.0f : p > 3.0f ? p : p * (p / 6.0f + 0.5f)",
    ops.gelu: "0.5f * p * (1.0f + erff(p * 0.70710678f))",
    ops.leaky_relu: "p > 0.0f ? p : p * {alpha}",
    ops.elu: "p > 0.0f ? p : {alpha} * expm1f(p)",
    ops.softplus: "(p > 0.0f ? p : 0.0f) + log1pf(expf(-fabsf(p)))",
    ops.clamp: "p < {low} ? {low} : p > {high} ? {high} : p",
}  # fmt: skip
# Unsigned numbers wrap around, where signed ones have no defined result.
_FOR_INTEGERS = {
    **{
        op: f"(int32_t)((uint32_t)p {sign} (uint32_t)q)"
        for op, sign in ((ops.add, "+"), (ops.subtract, "-"), (ops.multiply, "*"))
    },
    ops.divide: "q == 0 ? 0 : q == -1 ? (int32_t)-(uint32_t)p : p / q",
    ops.remainder: "q == 0 || q == -1 ? 0 : p % q",
    ops.negative: "(int32_t)-(uint32_t)p",
    ops.absolute: "p < 0 ? (int32_t)-(uint32_t)p : p",
    ops.maximum: "p > q ? p : q",
    ops.minimum: "p < q ? p : q",
}
_REDUCED_BY = {
    ops.reduce_sum: ops.add,
    ops.reduce_mean: ops.add,
    ops.reduce_prod: ops.multiply,
    ops.reduce_max: ops.maximum,
    ops.reduce_min: ops.minimum,
}


class _Builder(Builder):
    format_name = "the C backend"

    def stored_dtype(self, x: Value) -> DType:
        return x.quant_params.dtype if x.quant_params else {"f": FLOAT, "b": BOOL}.get(x.dtype.kind, INT)

    def type_of(self, x: Value) -> str:
        return TYPES[self.stored_dtype(x)]

    def copy(self, x: Tensor) -> Tensor:
        return self.node(VIEW, x, like=x)

    def composed(self, y: Value) -> Value | None:
        return compositions.through_reals(y) if y.op is ops.matmul and y.dtype.kind != "f" else None


def _formula(op: Op, dtype: DType) -> str:
    return _FOR_INTEGERS[op] if dtype.kind != "f" and op in _FOR_INTEGERS else _FORMULAS[op]


def _each(b: _Builder, y: Value, result: str, *more: Tensor, first: str = "") -> Tensor:
    """`result` is in terms of p, q and r. It may be written over an input of its own shape."""
    inputs = [compact(x, y) for x in y.inputs]

    def body(place: str, *places: str) -> str:
        rows = zip(inputs, "pqr", "abc", places, strict=False)
        reads = (f"const {b.type_of(x)} {name} = {array}[{at}];" for x, name, array, at in rows)
        return "\n".join([*reads, *filter(None, [first]), f"y[{place}] = {result};"])

    return b.node(
        nest(y.shape, [strides_of(x.shape, y.rank) for x in (y, *inputs)], body), *inputs, *more, in_place=True
    )


def _elementwise(b: _Builder, y: Value, *inputs: Value) -> Tensor:
    assert y.op
    if b.result.quant_params:
        return _on_grids(b, y, *inputs)
    text = _formula(y.op, inputs[-1].dtype).format(**{name: number(float(item)) for name, item in y.attrs.items()})
    if activation := b.layer.activation:
        return _each(b, y, layers.RECTIFIED[activation].format("sum"), first=f"const float sum = {text};")
    return _each(b, y, text)


def _on_grids(b: _Builder, y: Value, *inputs: Value) -> Tensor:
    result, (own, *others) = b.result.quant_params, [x.quant_params for x in inputs if x.quant_params]
    assert result
    assert y.op
    if others:
        return _each(
            b, y, fixed_point.stored(fixed_point.combined(y.op, own, others[0], result), result, b.layer.activation)
        )
    steps, ratio = fixed_point.centred("p", own), own.scale / result.scale
    if y.op in (ops.convert, ops.relu, ops.relu6):
        return _each(
            b, y, fixed_point.stored(fixed_point.rescaled(steps, ratio), result, None if y.op is ops.convert else y.op)
        )
    if y.op is ops.leaky_relu:
        above, below = (fixed_point.rescaled(steps, ratio * slope) for slope in (1, y.attrs["alpha"]))
        return _each(b, y, fixed_point.stored(f"({steps} < 0 ? {below} : {above})", result))
    assert y.op.compute
    table = result.quantize(y.op.compute(own.dequantize(np.arange(-128, 128)).astype(float)))
    return _each(b, y, "b[p + 128]", holding(table))


def _convert(b: _Builder, y: Value, x: Value) -> Tensor:
    if x.quant_params and not y.quant_params:
        return _each(b, y, fixed_point.real_of("p", x.quant_params))
    assert y.quant_params
    return _on_grids(b, y, x) if x.quant_params else _each(b, y, fixed_point.whole_of("p", y.quant_params))


def _cast(b: _Builder, y: Value, x: Value) -> Tensor:
    if b.stored_dtype(x) == b.stored_dtype(y):
        return b[x]
    return _each(b, y, "fabsf(p) < 2147483648.0f ? (int32_t)p : 0" if x.dtype.kind == "f" else f"({b.type_of(y)})p")


def _reduce(b: _Builder, y: Value, x: Value) -> Tensor:
    assert y.op
    kind, steps = "float" if b.stored_dtype(x) == FLOAT else "int32_t", strides_of(x.shape)
    span = tuple(size if axis in y.attrs["axes"] else 1 for axis, size in enumerate(x.shape))
    least, most = (-math.inf, math.inf) if kind == "float" else (-(2**31), 2**31 - 1)
    start = {ops.reduce_prod: 1, ops.reduce_max: least, ops.reduce_min: most}.get(y.op, 0)
    step, result = _formula(_REDUCED_BY[y.op], FLOAT if kind == "float" else INT), f"({b.type_of(y)})p"
    if y.op is ops.reduce_mean and x.quant_params and y.quant_params:
        total, count = f"p - {x.quant_params.zero_point} * {math.prod(span)}".replace("- -", "+ "), math.prod(span)
        result = fixed_point.stored(fixed_point.mean_of(total, count, x.quant_params, y.quant_params), y.quant_params)
    elif y.op is ops.reduce_mean:
        result = f"p / {number(float(math.prod(span)))}"

    def body(place: str, base: str) -> str:
        inner = nest(span, [steps], lambda at: f"const {kind} q = a[{base} + {at}];\np = {step};", "j")
        return "\n".join([f"{kind} p = {number(start)};", inner, f"y[{place}] = {result};"])

    return b.node(nest(y.shape, [strides_of(y.shape), steps], body), x)


def _lines(y: Value, *lines: str) -> str:
    """For each line along the operator's axis. In `lines`, <x:k> and <y:k> are the places of its k-th entry."""
    (axis,), x = y.attrs["axes"], y.inputs[0]
    after = math.prod(x.shape[axis + 1 :])
    body = "\n".join(lines)
    for name, value in (("x", x), ("y", y)):
        for index in "kmt":
            body = body.replace(f"<{name}:{index}>", f"(i * {value.shape[axis]} + {index}) * {after} + j")
    return loop("i", math.prod(x.shape[:axis]), loop("j", after, body))


def _length(x: Value, y: Value) -> int:
    length: int = x.shape[y.attrs["axes"][0]]
    return length


def _softmax(b: _Builder, y: Value, x: Value) -> Tensor:
    count, read = _length(x, y), fixed_point.real_of("a[<x:k>]", x.quant_params) if x.quant_params else "a[<x:k>]"
    result = f"expf({read} - top) / sum" if y.op is ops.softmax else f"{read} - top - logf(sum)"
    text = _lines(
        y,
        "float top = -INFINITY, sum = 0.0f;",
        loop("k", count, f"top = {read} > top ? {read} : top;"),
        loop("k", count, f"sum += expf({read} - top);"),
        loop("k", count, f"y[<y:k>] = {fixed_point.whole_of(result, y.quant_params) if y.quant_params else result};"),
    )
    return b.node(text, x, in_place=True)


def _cumsum(b: _Builder, y: Value, x: Value) -> Tensor:
    place = f"const int32_t m = {_length(x, y) - 1} - k;" if y.attrs["reverse"] else "const int32_t m = k;"
    step = f"const {b.type_of(x)} q = a[<x:m>];\ny[<y:m>] = p = {_formula(ops.add, x.dtype)};"
    return b.node(_lines(y, f"{b.type_of(x)} p = 0;", loop("k", _length(x, y), place, step)), x, in_place=True)


def _ranking(b: _Builder, y: Value, x: Value) -> Tensor:
    """Each round finds the largest that comes after the last one."""
    later = "t < 0 || a[<x:m>] < a[<x:t>] || (a[<x:m>] == a[<x:t>] && m > t)"
    better = block(f"if (({later}) && (best < 0 || a[<x:m>] > top))", "best = m;", "top = a[<x:m>];")
    rounds = (
        "int32_t best = -1;",
        "float top = 0.0f;",
        loop("m", _length(x, y), better),
        "y[<y:k>] = t = best < 0 ? 0 : best;",
    )
    return b.node(_lines(y, "int32_t t = -1;", loop("k", y.attrs["count"], *rounds)), x)


def _index(text: str, size: int) -> str:
    return f"const int32_t m = {text} < 0 ? 0 : {text} >= {size} ? {size - 1} : {text};"


def _take(b: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    place = _index("b[k]" if y.op is ops.take else "b[<y:k>]", _length(x, y))
    scales = [holding(x.quant_params.scales, FLOAT)] if x.quant_params and not y.quant_params else []
    step = f"y[<y:k>] = {'c[m] * (float)' * len(scales)}a[<x:m>];"
    return b.node(_lines(y, loop("k", _length(y, y), place, step)), x, indices, *scales)


def _segment_sum(b: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    step = f"const {b.type_of(x)} p = y[<y:m>], q = a[<x:k>];\ny[<y:m>] = {_formula(ops.add, x.dtype)};"
    adding = loop("k", indices.size, _index("b[k]", _length(y, y)), step)
    return b.node(_lines(y, loop("k", _length(y, y), "y[<y:k>] = 0;"), adding), x, indices)


def _last_places(b: _Builder, y: Value, indices: Value) -> Tensor:
    return b.node(
        loop("k", y.size, "y[k] = -1;") + "\n" + loop("k", indices.size, _index("a[k]", y.size), "y[m] = k;"), indices
    )


def _copy(shape: Any, target: Any, source: Any, array: str = "a", starts: tuple[int, int] = (0, 0)) -> str:
    ahead = [f" + {start}" * bool(start) for start in starts]
    return nest(shape, [target, source], lambda to, at: f"y[{to}{ahead[0]}] = {array}[{at}{ahead[1]}];")


def _offset(x: Value, axes: Any, places: Any) -> int:
    return sum(place * math.prod(x.shape[axis + 1 :]) for axis, place in zip(axes, places, strict=True))


def _transpose(b: _Builder, y: Value, x: Value) -> Tensor:
    return b.node(_copy(y.shape, strides_of(y.shape), [strides_of(x.shape)[axis] for axis in y.attrs["order"]]), x)


def _crop(b: _Builder, y: Value, x: Value) -> Tensor:
    start = _offset(x, y.attrs.get("axes", ()), y.attrs.get("starts", ()))
    return b.node(_copy(y.shape, strides_of(y.shape), strides_of(x.shape), starts=(0, start)), x)


def _pad(b: _Builder, y: Value, x: Value) -> Tensor:
    fill = y.quant_params.zero_point if y.quant_params else np.array(y.attrs["fill"]).astype(b.stored_dtype(y))[()]
    inner = _copy(
        x.shape, strides_of(y.shape), strides_of(x.shape), starts=(_offset(y, y.attrs["axes"], y.attrs["before"]), 0)
    )
    return b.node(loop("i", y.size, f"y[i] = {number(fill)};") + "\n" + inner, x)


def _concat(b: _Builder, y: Value, *parts: Value) -> Tensor:
    """Each part is a node that writes to the same memory, since a function takes only so many arguments."""
    (axis,), start, result = y.attrs["axes"], 0, list[Tensor]()
    for x in parts:
        text = _copy(x.shape, strides_of(y.shape), strides_of(x.shape), starts=(_offset(y, [axis], [start]), 0))
        start, result = start + x.shape[axis], [b.node(text, x, *result, continues=bool(result))]
    return result[0]


_KERNELS: dict[Op, Kernel] = {
    **dict.fromkeys(_FORMULAS, _elementwise),
    **dict.fromkeys(_REDUCED_BY, _reduce),
    **dict.fromkeys((ops.softmax, ops.log_softmax), _softmax),
    **dict.fromkeys((ops.take, ops.take_along), _take),
    **dict.fromkeys((ops.crop, ops.broadcast), _crop),
    **dict.fromkeys((ops.conv, ops.conv_transpose), layers.conv),
    **dict.fromkeys((ops.max_pool, ops.average_pool), layers.pool),
    ops.convert: _convert,
    ops.cast: _cast,
    ops.cumsum: _cumsum,
    ops.top_indices: _ranking,
    ops.segment_sum: _segment_sum,
    ops.last_positions: _last_places,
    ops.reshape: lambda b, y, x: b.node(VIEW, x),
    ops.transpose: _transpose,
    ops.pad: _pad,
    ops.concat: _concat,
    ops.matmul: layers.matmul,
}
_Builder.kernels = _KERNELS


def emit(graph: Graph, sizes: Sizes) -> Program:
    return _Builder(graph, sizes).build()
