"""Int8 convolutions and dense layers, as calls of the kernels in the C files beside this module.

It packs each layer's weights and its table of biases and multipliers, in the layouts that those files describe.
"""

from __future__ import annotations

import math
from importlib import resources
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.builder import Builder
from mslite_train.compiler.backends.c import fixed_point
from mslite_train.compiler.backends.c.overlap import window_lead
from mslite_train.compiler.backends.c.text import block, loop
from mslite_train.compiler.backends.ports import INT8
from mslite_train.compiler.backends.program import Tensor, constant_tensor
from mslite_train.compiler.ir import INT, Array, Shape, Value
from mslite_train.system import lazy

# The files that each kernel needs, each after those that it uses.
_FILES = {
    "conv": ("layer.h", "window.h", "filter_pairs.h", "conv.h"),
    "dense": ("layer.h", "filter_pairs.h", "dense.h"),
    "depthwise": ("layer.h", "window.h", "depthwise.h"),
}
_ONE_PIXEL = ops.Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)))
_MAX_DEPTHWISE_TAPS = 511  # That kernel scales some sums by 256, and more taps could overflow them.
_MAX_DEPTH = 2**15  # A longer sum, with the bias, could overflow the 64 bits of `requantize`.
_MIN_SHIFT, _MAX_SHIFT = 2, 23  # The right shifts for which `requantize` has room in the upper word.


class _Table(NamedTuple):
    """A layer's biases and multipliers, and the fields of its C `struct layer` that say how to read them."""

    words: Array  # Only the lower 32 bits of each count.
    has_large_multiplier: bool = False
    shared_factor: int = 0
    shared_shift: int = 0


def files_for(code: str) -> list[str]:
    """Return the names of the C files that have the kernels which `code` calls."""
    needed = (name for kernel, names in _FILES.items() if f"{kernel}(&layer," in code for name in names)
    return list(dict.fromkeys(needed))


def read_file(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text().rstrip()


def has_kernel(builder: Builder, x: Value, weights: Value) -> bool:
    """Whether the layer being emitted is int8 throughout, with constant weights whose first axis is the filters."""
    bias = builder.layer.bias
    is_constant = weights.data is not None and not (bias and bias.depends_on_inputs)
    is_int8 = all(builder.stored_dtype(value) == INT8 for value in (x, weights, builder.result))
    return is_constant and is_int8 and math.prod(weights.shape[1:]) <= _MAX_DEPTH


def conv(builder: Builder, y: Value, x: Value, filters: Value) -> Tensor:
    return _emit(builder, x, filters, y.attrs["window"], x.shape, y.shape, groups=y.attrs["groups"])


def dense(builder: Builder, y: Value, x: Value, weights: Value) -> Tensor:
    """A dense layer is a 1x1 convolution of an image with a pixel for each row of `x`."""
    units, depth = weights.shape
    rows = y.size // units
    return _emit(builder, x, weights, _ONE_PIXEL, (1, rows, 1, depth), (1, rows, 1, units), groups=1)


def _emit(
    builder: Builder, x: Value, weights: Value, window: ops.Window, x_shape: Shape, y_shape: Shape, *, groups: int
) -> Tensor:
    assert x.quant_params
    assert weights.quant_params
    assert builder.result.quant_params
    assert weights.data is not None
    quantized = weights.quant_params.quantize(weights.data)
    kernel = _kernel_name(window, x_shape, y_shape, groups)
    has_plain_weights = kernel != "depthwise" and bool(lazy.extremes(quantized)[0] == -128)
    if kernel == "depthwise":
        words = _depthwise_words(np.asarray(quantized))
    else:
        words = _filter_pair_words(quantized, groups, plain=has_plain_weights)
    packed = builder.shared((weights, kernel, groups), Tensor(words.shape, INT, weights.name or "weights", words))
    table = _channel_table(builder, x, weights, quantized, may_share=kernel == "dense")

    low, high = fixed_point.output_range(builder.result.quant_params, builder.layer.activation)
    fields = [
        f".rows = {_axis(window, 0, x_shape, y_shape)},",
        f".columns = {_axis(window, 1, x_shape, y_shape)},",
        f".channels = {x_shape[3]}, .filters = {y_shape[3]}, .groups = {groups},",
        f".input_zero = {x.quant_params.zero_point}, .output_zero = {builder.result.quant_params.zero_point},",
        f".low = {low}, .high = {high},",
        f".has_large_multiplier = {table.has_large_multiplier:d}, .has_plain_weights = {has_plain_weights:d},",
        f".shared_factor = {table.shared_factor}, .shared_shift = {table.shared_shift},",
    ]
    description = block("static const struct layer layer =", *fields) + ";"

    outputs: list[Tensor | Value] = [builder.result]
    arguments = "b, c"
    if kernel != "dense":
        outputs.append(Tensor((_scratch_bytes(kernel, window, weights.shape),), INT8))
        arguments += ", scratch"
    call = f"{kernel}(&layer, a, {arguments}, y);"
    if x_shape[0] > 1:
        x_size, y_size = math.prod(x_shape[1:]), math.prod(y_shape[1:])
        call = loop("n", x_shape[0], f"{kernel}(&layer, a + n * {x_size}, {arguments}, y + n * {y_size});")
    lead = window_lead(window, x_shape, y_shape, pixels_at_once=2 if kernel == "conv" else 1)
    inputs: list[Tensor | Value] = [x, packed, constant_tensor(table.words.astype(INT))]
    return builder.multi_output_node(f"{description}\n{call}", inputs, outputs, lead=lead)[0]


def _kernel_name(window: ops.Window, x_shape: Shape, y_shape: Shape, groups: int) -> str:
    if 1 < groups == x_shape[3] == y_shape[3] and math.prod(window.size) <= _MAX_DEPTHWISE_TAPS:
        return "depthwise"
    if groups == 1 and x_shape[1:3] == y_shape[1:3] == tuple(window.size) == (1, 1) and not _is_padded(window):
        return "dense"
    return "conv"


def _is_padded(window: ops.Window) -> bool:
    return any(any(pair) for pair in window.pads)


def _axis(window: ops.Window, axis: int, x_shape: Shape, y_shape: Shape) -> str:
    """Return the initializer of a C `struct axis`."""
    return (
        f"{{.inputs = {x_shape[axis + 1]}, .outputs = {y_shape[axis + 1]}, .taps = {window.size[axis]}, "
        f".stride = {window.strides[axis]}, .dilation = {window.dilations[axis]}, .padding = {window.pads[axis][0]}}}"
    )


def _scratch_bytes(kernel: str, window: ops.Window, filters_shape: Shape) -> int:
    depth = math.prod(filters_shape[1:])
    if kernel == "depthwise":  # The copy of a window at the border. Without padding it is unused, but not empty.
        return math.prod(filters_shape) if _is_padded(window) else 1
    tile_bytes = 16 * math.ceil(depth / 4)  # Two windows in int16.
    is_read_in_place = math.prod(window.size) == 1 and not _is_padded(window)
    return tile_bytes if is_read_in_place else tile_bytes + depth


def _padded(array: Array, *multiples: int) -> Array:
    """Return the array with zeros at the end of each axis, up to a multiple of that axis's number."""
    return np.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def _words(halves: Array) -> Array:
    """Return two words for each four int16 of the last axis: those of the entries 0 and 2, and of 1 and 3."""
    ordered = halves.reshape(-1, 2, 2).swapaxes(1, 2)
    return np.ascontiguousarray(ordered, "<i2").reshape(-1).view("<i4")


def _filter_pair_words(filters: Array, groups: int, *, plain: bool) -> Array:
    """Return the layout of filter_pairs.h. A large result is lazy, so that an export holds only one layer's."""
    count, depth = len(filters) // groups, math.prod(filters.shape[1:])
    shape = (groups, math.ceil(count / 2), 2 * math.ceil(depth / 4))

    def pack(array: Array) -> Array:
        by_group = array.reshape(groups, count, depth)
        words = np.empty(shape, INT)
        for pair in range(shape[1]):
            first, second = _padded(by_group[:, 2 * pair : 2 * pair + 2], 1, 2, 4).swapaxes(0, 1)
            halves = second.astype(np.int16) * 256 + (first.view(np.uint8) if plain else first)
            words[:, pair] = _words(halves).reshape(groups, -1)
        return words

    return lazy.computed(pack, filters, shape=shape, dtype=INT)


def _depthwise_words(filters: Array) -> Array:
    """Return the layout of depthwise.h."""
    taps = math.prod(filters.shape[1:])
    return _words(_padded(filters.reshape(-1, taps), 4, 1).reshape(-1, 4, taps).swapaxes(1, 2))


def _channel_table(builder: Builder, x: Value, weights: Value, filters: Array, *, may_share: bool) -> _Table:
    """Return the table that C's `requantize` reads, or with `may_share` the one for `dense_output`."""
    input_params, weight_params, output_params = x.quant_params, weights.quant_params, builder.result.quant_params
    assert input_params
    assert weight_params
    assert output_params
    multipliers = [input_params.scale * scale / output_params.scale for scale in weight_params.scales]
    factors, shifts = np.array([fixed_point.to_fixed_point(multiplier) for multiplier in multipliers], np.int64).T
    biases = -input_params.zero_point * np.asarray(filters).reshape(len(filters), -1).sum(axis=1, dtype=np.int64)
    if builder.layer.bias:
        biases += np.asarray(builder[builder.layer.bias].data)
    if may_share and len(set(multipliers)) == 1 and factors[0]:
        return _Table(biases, shared_factor=factors[0], shared_shift=shifts[0])
    right_shifts = np.where(factors == 0, _MAX_SHIFT, -shifts)
    if right_shifts.min() < _MIN_SHIFT:
        return _Table(_rows(biases, factors, shifts), has_large_multiplier=True)
    # A tiny multiplier loses its last bits, which moves a result by less than 2^-22 of a step.
    factors >>= (right_shifts - _MAX_SHIFT).clip(min=0)
    right_shifts = right_shifts.clip(max=_MAX_SHIFT)
    half_step = 1 << (30 + right_shifts)
    offsets = biases * factors + 2**30 + (2 * output_params.zero_point + 1) * half_step
    return _Table(_rows(offsets, factors, right_shifts - 1))  # Taking the upper word shifts by 32, and not by 31.


def _rows(offsets: Array, factors: Array, shifts: Array) -> Array:
    """Return the words of a C `struct channel` for each channel."""
    return np.stack(np.broadcast_arrays(offsets, offsets >> 32, factors, shifts), axis=1)
