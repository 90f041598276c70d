"""The C loops for convolutions, matmuls and pools: in floats, in floats with int8 weights, and in integers.

Most int8 convolutions and dense layers go to the faster kernels of `int8`.

The C code calls the inputs a, b, c and so on, and the result y. It counts samples by n, the output's rows, columns and
channels by h, w and o, a window's rows and columns by i and j, and the terms of a dot product by k.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.builder import Builder
from mslite_train.compiler.backends.c import fixed_point, int8
from mslite_train.compiler.backends.c.overlap import window_lead
from mslite_train.compiler.backends.c.text import TYPES, block, linear_sum, loop, loop_nest, strides_of
from mslite_train.compiler.backends.program import Tensor, constant_tensor
from mslite_train.compiler.ir import FLOAT, INT, Op, Value
from mslite_train.compiler.passes.folding import channel_axis, is_weighted_layer

ACTIVATION_TEMPLATES: dict[Op | None, str] = {
    None: "{0}",
    ops.relu: "{0} < 0.0f ? 0.0f : {0}",
    ops.relu6: "{0} < 0.0f ? 0.0f : {0} > 6.0f ? 6.0f : {0}",
}


class _WeightedLayer:
    """The pieces of C that sum inputs times weights, and then apply the scales, the bias and the activation."""

    def __init__(self, builder: Builder, x: Value, weights: Value) -> None:
        bias = builder.layer.bias
        activation = builder.layer.activation
        output_params = builder.result.quant_params
        self.inputs = [builder[x], builder[weights]]
        if bias:
            self.inputs.append(builder[bias])
        scales, shifts = ("d", "e") if bias else ("c", "d")  # The names of the inputs that are added below.
        self._input_type, self._weight_type = (TYPES[tensor.dtype] for tensor in self.inputs[:2])
        self._scale_and_bias = ""
        if x.quant_params and weights.quant_params and output_params:
            multipliers = [x.quant_params.scale * scale / output_params.scale for scale in weights.quant_params.scales]
            factors, exponents = np.transpose([fixed_point.to_fixed_point(multiplier) for multiplier in multipliers])
            self.inputs += [constant_tensor(factors, INT), constant_tensor(exponents, np.int8)]
            sum_type, rescale = ("int32_t", "rescale") if output_params.bits == 8 else ("int64_t", "rescale_wide")
            self._start = f"{sum_type} sum = {'c[o]' if bias else 0};"
            self._term = f"sum += {fixed_point.centred('p[k]', x.quant_params)} * q[k];"
            self._result = fixed_point.saturated(f"{rescale}(sum, {scales}[o], {shifts}[o])", output_params, activation)
            return
        self._start = "float sum = 0.0f;"
        self._term = "sum += p[k] * q[k];"
        self._result = ACTIVATION_TEMPLATES[activation].format("sum")
        total = "sum"
        if weights.quant_params:
            self.inputs.append(constant_tensor(weights.quant_params.scales, FLOAT))
            self._term = "sum += p[k] * (float)q[k];"
            total += f" * {scales}[o]"
        if bias:
            total += " + c[o]"
        if total != "sum":
            self._scale_and_bias = f"sum = {total};"

    def dot(self, input_index: str, weight_index: str, length: int) -> str:
        """Return the code that adds a dot product to the sum."""
        lines = [
            f"const {self._input_type} *p = a + {input_index};",
            f"const {self._weight_type} *q = b + {weight_index};",
            loop("k", length, self._term),
        ]
        return "\n".join(lines)

    def output(self, index: str, accumulation: str) -> str:
        """Return the code for `y[index]`, around the `accumulation` of its sum."""
        lines = [self._start, accumulation, self._scale_and_bias, f"y[{index}] = {self._result};"]
        return "\n".join(line for line in lines if line)


def _for_each_output(y: Value, *lines: str) -> str:
    return loop("n", y.shape[0], loop("h", y.shape[1], loop("w", y.shape[2], loop("o", y.shape[3], *lines))))


def _index(x: Value, *names: str) -> str:
    """Return the index into `x`, given a C variable for each of its leading axes."""
    return linear_sum(zip(names, strides_of(x.shape), strict=False))


def _for_each_tap(y: Value, x: Value, inner: str) -> str:
    """Loop over the window, and run `inner` for each tap that meets the input, at the pixel `row` and `column`."""
    window: ops.Window = y.attrs["window"]
    for axis, tap, pixel, output in ((1, "j", "column", "w"), (0, "i", "row", "h")):  # From the inner loop outwards.
        stride = window.strides[axis]
        length = x.shape[axis + 1]
        if y.op is ops.conv_transpose:
            position = f"({output} - {tap}) / {stride}"
            is_outside = f"{output} < {tap} || ({output} - {tap}) % {stride} || {pixel} >= {length}"
        else:
            position = linear_sum([(output, stride), (tap, window.dilations[axis])], -window.pads[axis][0])
            is_outside = f"{pixel} < 0 || {pixel} >= {length}" if any(window.pads[axis]) else ""
        lines = []
        if length > 1 or is_outside:  # Else the variable would be unused.
            lines.append(f"const int32_t {pixel} = {position};")
        if is_outside:
            lines.append(block(f"if ({is_outside})", "continue;"))
        inner = loop(tap, window.size[axis], *lines, inner)
    return inner


def conv(builder: Builder, y: Value, x: Value, filters: Value) -> Tensor:
    attrs: dict[str, Any] = {}
    if y.op is ops.conv_transpose:
        filters = builder.transposed(filters, (3, 1, 2, 0))
    elif int8.has_kernel(builder, x, filters):
        return int8.conv(builder, y, x, filters)
    else:
        attrs["lead"] = window_lead(y.attrs["window"], x.shape, y.shape) * builder.stored_dtype(x).itemsize
    group_channels = filters.shape[3]
    groups = y.attrs["groups"]
    terms = list(zip(("n", "row", "column"), strides_of(x.shape), strict=False))
    if groups > 1:
        group = "o" if groups == y.shape[3] else f"o / {y.shape[3] // groups}"
        terms.append((group, group_channels))
    layer = _WeightedLayer(builder, x, filters)
    accumulation = _for_each_tap(y, x, layer.dot(linear_sum(terms), _index(filters, *"oij"), group_channels))
    return builder.node(_for_each_output(y, layer.output(_index(y, *"nhwo"), accumulation)), *layer.inputs, **attrs)


def pool(builder: Builder, y: Value, x: Value) -> Tensor:
    bits = x.quant_params.bits if x.quant_params else 0
    c_type = {0: "float", 8: "int32_t", 16: "int64_t"}[bits]
    pixel = f"a[{_index(x, 'n', 'row', 'column', 'o')}]"
    if y.op is ops.max_pool:
        start = f"{c_type} best = {-(1 << bits - 1) if bits else '-INFINITY'};"
        is_better = "p > best" if x.quant_params else "p > best || p != p"  # A NaN wins.
        step = f"const {c_type} p = {pixel};\nbest = {is_better} ? p : best;"
        result = "best"
    else:
        start = f"{c_type} sum = 0, count = 0;"
        step = f"sum += {pixel};\ncount += 1;"
        result = "(sum + (sum > 0 ? count : -count) / 2) / count" if x.quant_params else "sum / count"
    if x.quant_params:
        result = f"(int{bits}_t)({result})"
    text = _for_each_output(y, start, _for_each_tap(y, x, step), f"y[{_index(y, *'nhwo')}] = {result};")
    lead = window_lead(y.attrs["window"], x.shape, y.shape) * builder.stored_dtype(x).itemsize
    return builder.node(text, x, lead=lead)


def _dense(builder: Builder, y: Value, x: Value, weights: Value) -> Tensor:
    depth = x.shape[-1]
    units = y.shape[-1]
    if channel_axis(y):  # Each unit's weights are to be a row.
        weights = builder.transposed(weights, (1, 0))
    if int8.has_kernel(builder, x, weights):
        return int8.dense(builder, y, x, weights)
    layer = _WeightedLayer(builder, x, weights)
    body = layer.output(f"n * {units} + o", layer.dot(f"n * {depth}", f"o * {depth}", depth))
    return builder.node(loop("n", y.size // units, loop("o", units, body)), *layer.inputs)


def matmul(builder: Builder, y: Value, x: Value, other: Value) -> Tensor:
    if is_weighted_layer(y):
        return _dense(builder, y, x, other)
    *a_batch, a_row, a_column = strides_of(x.shape, y.rank)
    *b_batch, b_row, b_column = strides_of(other.shape, y.rank)
    transpose_a, transpose_b = y.attrs["flips"]
    if transpose_a:
        a_row, a_column = a_column, a_row
    if transpose_b:
        b_row, b_column = b_column, b_row
    depth = x.shape[-2 if transpose_a else -1]

    def entry(y_index: str, a_index: str, b_index: str) -> str:
        term = f"sum += a[{a_index} + k * {a_column}] * b[{b_index} + k * {b_row}];"
        return "\n".join(["float sum = 0.0f;", loop("k", depth, term), f"y[{y_index}] = sum;"])

    strides = [strides_of(y.shape), [*a_batch, a_row, 0], [*b_batch, 0, b_column]]
    return builder.node(loop_nest(y.shape, strides, entry), x, other)
