"""For each of the compiler's operators, an emitter that writes the C loops for it. `builder.py` says how one is called.

A node's `op` is the body of a C function, whose input arrays are a, b, c and so on, and whose result is y. A second
output is scratch memory. In an element-wise formula, p, q and r are the present elements of a, b and c.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import loops
from mslite_train.compiler.backends.builder import Builder, Emitter, compact_operand
from mslite_train.compiler.backends.c import fixed_point, layers, spectrograms
from mslite_train.compiler.backends.c.formulas import FORMULAS, formula, formula_of
from mslite_train.compiler.backends.c.ports import with_int8_ports
from mslite_train.compiler.backends.c.status import checked_index
from mslite_train.compiler.backends.c.text import TYPES, block, loop, loop_nest, number, strides_of
from mslite_train.compiler.backends.program import Program, Tensor, constant_tensor
from mslite_train.compiler.ir import FLOAT, INT, Graph, Op, Shape, Value
from mslite_train.compiler.passes.composites import decomposition
from mslite_train.compiler.passes.layer_fusion import fuse_layers
from mslite_train.compiler.passes.state import state_inputs

VIEW = "view"  # The node whose result is its input's memory.

_REDUCED_BY = {
    ops.reduce_sum: ops.add,
    ops.reduce_mean: ops.add,
    ops.reduce_prod: ops.multiply,
    ops.reduce_max: ops.maximum,
    ops.reduce_min: ops.minimum,
}


class _Builder(Builder):
    format_name = "the C backend"

    def type_of(self, x: Value) -> str:
        return TYPES[self.stored_dtype(x)]

    def copy(self, x: Tensor) -> Tensor:
        return self.node(VIEW, x, like=x)


def _for_each_element(builder: _Builder, y: Value, result: str, *more: Tensor, first: str = "") -> Tensor:
    """Add a loop that stores the expression `result`, after the statement `first`. `more` are further input arrays.

    The node may write over an input of its own shape.
    """
    inputs = [compact_operand(x, y) for x in y.inputs]

    def body(index: str, *indices: str) -> str:
        lines = [
            f"const {builder.type_of(x)} {element} = {array}[{source_index}];"
            for x, element, array, source_index in zip(inputs, "pqr", "abc", indices, strict=False)
        ]
        if first:
            lines.append(first)
        return "\n".join([*lines, f"y[{index}] = {result};"])

    strides = [strides_of(x.shape, y.rank) for x in (y, *inputs)]
    return builder.node(loop_nest(y.shape, strides, body), *inputs, *more, in_place=True, converts=y.op is ops.convert)


def _elementwise(builder: _Builder, y: Value, *inputs: Value) -> Tensor:
    assert y.op
    if builder.result.quant_params:
        return _int8_elementwise(builder, y, *inputs)
    text = formula_of(y)
    if activation := builder.layer.activation:
        result = layers.ACTIVATION_TEMPLATES[activation].format("sum")
        return _for_each_element(builder, y, result, first=f"const float sum = {text};")
    return _for_each_element(builder, y, text)


def _int8_elementwise(builder: _Builder, y: Value, *inputs: Value) -> Tensor:
    output_params = builder.result.quant_params
    input_params, *other_params = [x.quant_params for x in inputs if x.quant_params]
    assert output_params
    assert y.op
    centred_input = fixed_point.centred("p", input_params)
    ratio = input_params.scale / output_params.scale
    activation = None
    if other_params:
        centred = fixed_point.binary_operation(y.op, input_params, other_params[0], output_params)
        activation = builder.layer.activation
    elif y.op is ops.convert:
        centred = fixed_point.rescaled(centred_input, ratio)
    elif y.op in (ops.relu, ops.relu6):
        centred = fixed_point.rescaled(centred_input, ratio)
        activation = y.op
    elif y.op is ops.leaky_relu:
        positive, negative = (fixed_point.rescaled(centred_input, ratio * slope) for slope in (1, y.attrs["alpha"]))
        centred = f"({centred_input} < 0 ? {negative} : {positive})"
    elif input_params.bits == 16:  # A table would be too large.
        real = formula(y.op, FLOAT)
        first = f"const float real = {fixed_point.dequantized('p', input_params)};"
        result = fixed_point.quantized(re.sub(r"\bp\b", "real", real), output_params)
        return _for_each_element(builder, y, result, first=first)
    else:  # Any other function of one int8 is a table of its 256 results.
        assert y.op.compute
        table = output_params.quantize(y.op.compute(input_params.dequantize(np.arange(-128, 128)).astype(float)))
        return _for_each_element(builder, y, "b[p + 128]", constant_tensor(table))
    return _for_each_element(builder, y, fixed_point.saturated(centred, output_params, activation))


def _convert(builder: _Builder, y: Value, x: Value) -> Tensor:
    """Dequantize, requantize or quantize."""
    if x.quant_params and not y.quant_params:
        return _for_each_element(builder, y, fixed_point.dequantized("p", x.quant_params))
    if x.quant_params:
        return _int8_elementwise(builder, y, x)
    assert y.quant_params
    return _for_each_element(builder, y, fixed_point.quantized("p", y.quant_params))


def _cast(builder: _Builder, y: Value, x: Value) -> Tensor:
    if builder.stored_dtype(x) == builder.stored_dtype(y):
        return builder[x]
    if x.dtype.kind == "f":  # C leaves the cast of a float past int32 undefined.
        return _for_each_element(builder, y, "fabsf(p) < 2147483648.0f ? (int32_t)p : 0")
    return _for_each_element(builder, y, f"({builder.type_of(y)})p")


def _reduce(builder: _Builder, y: Value, x: Value) -> Tensor:
    """In the C code, p is the result so far, and q the next element."""
    assert y.op
    c_type = "float" if builder.stored_dtype(x) == FLOAT else "int32_t"
    strides = strides_of(x.shape)
    reduced_shape = tuple(size if axis in y.attrs["axes"] else 1 for axis, size in enumerate(x.shape))
    least, most = (-math.inf, math.inf) if c_type == "float" else (-(2**31), 2**31 - 1)
    start = {ops.reduce_prod: 1, ops.reduce_max: least, ops.reduce_min: most}.get(y.op, 0)
    step = formula(_REDUCED_BY[y.op], FLOAT if c_type == "float" else INT)
    result = f"({builder.type_of(y)})p"
    count = math.prod(reduced_shape)
    if y.op is ops.reduce_mean and x.quant_params and y.quant_params:
        if x.quant_params.bits == 16:
            c_type, step = "int64_t", "p + q"
        total = f"p - {x.quant_params.zero_point} * {count}".replace("- -", "+ ")
        result = fixed_point.saturated(
            fixed_point.mean_of(total, count, x.quant_params, y.quant_params), y.quant_params
        )
    elif y.op is ops.reduce_mean:
        result = f"p / {number(float(count))}"

    def body(index: str, base: str) -> str:
        inner = loop_nest(
            reduced_shape,
            [strides],
            lambda offset: f"const {c_type} q = a[{base} + {offset}];\np = {step};",
            "j",
        )
        return "\n".join([f"{c_type} p = {number(start)};", inner, f"y[{index}] = {result};"])

    return builder.node(loop_nest(y.shape, [strides_of(y.shape), strides], body), x)


def _for_each_line(y: Value, *lines: str) -> str:
    """Run the C code `lines` for each one-dimensional slice along the operator's axis.

    In that code, <x:k> and <y:k> stand for the index of the slice's k-th entry in the input and in the result. The C
    variables m and t may be used like k.
    """
    (axis,) = y.attrs["axes"]
    x = y.inputs[0]
    after = math.prod(x.shape[axis + 1 :])
    body = "\n".join(lines)
    for name, value in (("x", x), ("y", y)):
        for index in "kmt":
            body = body.replace(f"<{name}:{index}>", f"(i * {value.shape[axis]} + {index}) * {after} + j")
    return loop("i", math.prod(x.shape[:axis]), loop("j", after, body))


def _axis_length(x: Value, y: Value) -> int:
    """Return the size of `x` along the axis on which `y`'s operator works."""
    length: int = x.shape[y.attrs["axes"][0]]
    return length


def _softmax(builder: _Builder, y: Value, x: Value) -> Tensor:
    count = _axis_length(x, y)
    logit = fixed_point.dequantized("a[<x:k>]", x.quant_params) if x.quant_params else "a[<x:k>]"
    result = f"expf({logit} - top) / sum" if y.op is ops.softmax else f"{logit} - top - logf(sum)"
    text = _for_each_line(
        y,
        "float top = -INFINITY, sum = 0.0f;",
        loop("k", count, f"top = {logit} > top ? {logit} : top;"),
        loop("k", count, f"sum += expf({logit} - top);"),
        loop("k", count, f"y[<y:k>] = {fixed_point.quantized(result, y.quant_params) if y.quant_params else result};"),
    )
    return builder.node(text, x, in_place=True)


def _cumsum(builder: _Builder, y: Value, x: Value) -> Tensor:
    position = f"const int32_t m = {_axis_length(x, y) - 1} - k;" if y.attrs["reverse"] else "const int32_t m = k;"
    step = f"const {builder.type_of(x)} q = a[<x:m>];\ny[<y:m>] = p = {formula(ops.add, x.dtype)};"
    return builder.node(
        _for_each_line(y, f"{builder.type_of(x)} p = 0;", loop("k", _axis_length(x, y), position, step)),
        x,
        in_place=True,
    )


def _top_indices(builder: _Builder, y: Value, x: Value) -> Tensor:
    """Each round k finds the largest entry that ranks below entry t, which the round before has found."""
    comes_after_previous = "t < 0 || a[<x:m>] < a[<x:t>] || (a[<x:m>] == a[<x:t>] && m > t)"
    better = block(f"if (({comes_after_previous}) && (best < 0 || a[<x:m>] > top))", "best = m;", "top = a[<x:m>];")
    rounds = (
        "int32_t best = -1;",
        "float top = 0.0f;",
        loop("m", _axis_length(x, y), better),
        "y[<y:k>] = t = best < 0 ? 0 : best;",
    )
    return builder.node(_for_each_line(y, "int32_t t = -1;", loop("k", y.attrs["count"], *rounds)), x)


def _take(builder: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    index = checked_index("b[k]" if y.op is ops.take else "b[<y:k>]", _axis_length(x, y))
    step = "y[<y:k>] = a[<x:m>];"
    scales = []
    if x.quant_params and not y.quant_params:  # An int8 embedding table has a scale for each row.
        scales.append(constant_tensor(x.quant_params.scales, FLOAT))
        step = "y[<y:k>] = c[m] * (float)a[<x:m>];"
    return builder.node(_for_each_line(y, loop("k", _axis_length(y, y), index, step)), x, indices, *scales)


def _segment_sum(builder: _Builder, y: Value, x: Value, indices: Value) -> Tensor:
    step = f"const {builder.type_of(x)} p = y[<y:m>], q = a[<x:k>];\ny[<y:m>] = {formula(ops.add, x.dtype)};"
    adding = loop("k", indices.size, checked_index("b[k]", _axis_length(y, y)), step)
    return builder.node(_for_each_line(y, loop("k", _axis_length(y, y), "y[<y:k>] = 0;"), adding), x, indices)


def _last_positions(builder: _Builder, y: Value, indices: Value) -> Tensor:
    clear = loop("k", y.size, "y[k] = -1;")
    scatter = loop("k", indices.size, checked_index("a[k]", y.size), "y[m] = k;")
    return builder.node(f"{clear}\n{scatter}", indices)


def _copy(
    shape: Shape, y_strides: Sequence[int], a_strides: Sequence[int], *, y_offset: int = 0, a_offset: int = 0
) -> str:
    """Return the loops that copy a block of that shape from a to y."""
    y_shift, a_shift = (f" + {offset}" if offset else "" for offset in (y_offset, a_offset))
    return loop_nest(shape, [y_strides, a_strides], lambda to, source: f"y[{to}{y_shift}] = a[{source}{a_shift}];")


def _offset(x: Value, axes: Any, indices: Any) -> int:
    return sum(index * math.prod(x.shape[axis + 1 :]) for axis, index in zip(axes, indices, strict=True))


def _transpose(builder: _Builder, y: Value, x: Value) -> Tensor:
    return builder.node(
        _copy(y.shape, strides_of(y.shape), [strides_of(x.shape)[axis] for axis in y.attrs["order"]]), x
    )


def _crop(builder: _Builder, y: Value, x: Value) -> Tensor:
    """Emit a crop, or a broadcast, which is a copy with strides of 0 and no offset."""
    start = _offset(x, y.attrs.get("axes", ()), y.attrs.get("starts", ()))
    return builder.node(_copy(y.shape, strides_of(y.shape), strides_of(x.shape), a_offset=start), x)


def _pad(builder: _Builder, y: Value, x: Value) -> Tensor:
    if y.quant_params:
        fill: Any = y.quant_params.zero_point
    else:
        fill = np.array(y.attrs["fill"]).astype(builder.stored_dtype(y))[()]
    inner = _copy(
        x.shape, strides_of(y.shape), strides_of(x.shape), y_offset=_offset(y, y.attrs["axes"], y.attrs["before"])
    )
    return builder.node(loop("i", y.size, f"y[i] = {number(fill)};") + "\n" + inner, x)


def _concat(builder: _Builder, y: Value, *parts: Value) -> Tensor:
    """Each part is a node that writes to the same memory, since a function takes only so many arguments."""
    (axis,) = y.attrs["axes"]
    start = 0
    previous: list[Tensor] = []  # The result so far, which the next node continues to fill.
    for x in parts:
        text = _copy(x.shape, strides_of(y.shape), strides_of(x.shape), y_offset=_offset(y, [axis], [start]))
        previous = [builder.node(text, x, *previous, continues=bool(previous))]
        start += x.shape[axis]
    return previous[0]


_EMITTERS: dict[Op, Emitter] = {
    **dict.fromkeys(FORMULAS, _elementwise),
    **dict.fromkeys(_REDUCED_BY, _reduce),
    **dict.fromkeys((ops.softmax, ops.log_softmax), _softmax),
    **dict.fromkeys((ops.take, ops.take_along), _take),
    **dict.fromkeys((ops.crop, ops.broadcast), _crop),
    **dict.fromkeys((ops.conv, ops.conv_transpose), layers.conv),
    **dict.fromkeys((ops.max_pool, ops.average_pool), layers.pool),
    ops.norm: lambda builder, y, *inputs: decomposition(y, inputs)[0],
    ops.spectrogram: spectrograms.emit,
    ops.convert: _convert,
    ops.cast: _cast,
    ops.cumsum: _cumsum,
    ops.top_indices: _top_indices,
    ops.segment_sum: _segment_sum,
    ops.last_positions: _last_positions,
    ops.reshape: lambda builder, y, x: builder.node(VIEW, x),
    ops.transpose: _transpose,
    ops.pad: _pad,
    ops.concat: _concat,
    ops.matmul: layers.matmul,
}
_Builder.emitters = _EMITTERS | loops.EMITTERS


def keeps(y: Value, quantize: object) -> bool:
    """A norm stays whole until it is emitted, so that it is computed in floats as in the other formats."""
    return ops.has_fixed_filters(y) or (y.op is ops.norm and y.depends_on_inputs and quantize == "full")


def emit(graph: Graph) -> Program:
    """The program's `backend_data` has the range of each integer input, by name."""
    ranges = {x.name: x.attrs["range"] for x in graph.inputs if "range" in x.attrs}
    program = _Builder(graph).build(spectrograms.with_steps_fused(graph, fuse_layers(graph)))
    program = with_int8_ports(program, len(state_inputs(graph)))
    return replace(program, backend_data=ranges)
