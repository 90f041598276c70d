"""The activation ranges of quantized ONNX and TFLite models, which are imported as float32 ones.

Quantizing an activation clips it to the range that its integers cover, and converters rely on that: they drop a ReLU
where the range starts at zero. So the float32 model clips too, with clamps that have the attribute `of_range`.
That suits training in float32. A source from `with_rounding` has `ops.fake_quantize` there, and so computes what the
file's own runtime does.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Array, DType, Graph, Op, QuantParams, Shape, Value, rebuild, rewrite
from mslite_train.compiler.passes.patterns import is_range_clamp
from mslite_train.compiler.passes.rounding import find_rounding
from mslite_train.formats.msfile.manifest import InputQuantization

DEQUANTIZED_NOTICE = (
    "The model is quantized, and becomes a float32 one with the same ranges, which takes and gives real values."
)

_ROUNDING_NOTICE = "The model is quantized. It rounds as the file does, but takes and gives real values."
# The end of the name of the scales by which an ONNX export multiplies the int8 weights of a float layer.
WEIGHT_SCALES_SUFFIX = "/int8_scales"

_BIT_WIDTHS = (2, 4, 8, 16, 32, 64)
_INTEGER_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in _BIT_WIDTHS},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in _BIT_WIDTHS},
}
# The results of these operators stay within the range of their first input.
_KEEP_RANGE = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max, ops.pad)
_OP_RANGES = {ops.softmax: (0, 1), ops.sigmoid: (0, 1), ops.tanh: (-1, 1), ops.relu: (0, np.inf), ops.relu6: (0, 6)}
_HARD_SIGMOID_SLOPES = (0.2, 1 / 6)  # ONNX's and Keras 2's, and PyTorch's and Keras 3's.
_MAX_VIEWS_AFTER_CLAMP = 4
_MAX_ROUNDED_STEPS = 2**16  # Finer steps than those of 16 bits are lost in float32's own rounding.

_is_rounding = ContextVar("is_rounding", default=False)  # Whether a source from `with_rounding` is being built.


def with_rounding(source: Source) -> Source:
    """Return a source whose graphs round their inputs and activations wherever the file has integers."""

    def build(shapes: Mapping[str, Shape]) -> Graph:
        token = _is_rounding.set(True)
        try:
            return _with_inputs_rounded(source.build(shapes))
        finally:
            _is_rounding.reset(token)

    return replace(source, build=build, warning=source.warning.replace(DEQUANTIZED_NOTICE, _ROUNDING_NOTICE))


def _with_inputs_rounded(graph: Graph) -> Graph:
    rounded = {x: as_quantized(x, *x.attrs["quantized"]) for x in graph.inputs if "quantized" in x.attrs}
    return replace(rewrite(graph, given=rounded), inputs=graph.inputs) if rounded else graph


def integer_range(dtype: DType | str) -> tuple[int, int]:
    """Return the least and the greatest value of an integer type. Raises KeyError for other types.

    It goes by the type's name, since NumPy does not know those of fewer than 8 bits.
    """
    return _INTEGER_RANGES[str(dtype)]


def float_range(dtype: DType | str, scale: float, zero_point: int) -> tuple[float, float]:
    """Return the least and the greatest float that those quantization parameters can stand for."""
    low, high = integer_range(dtype)
    return float((low - zero_point) * scale), float((high - zero_point) * scale)


def params_for_range(dtype: DType, low: float, high: float) -> tuple[float, int]:
    """Return the scale and the zero point with which an integer type of 8 or 16 bits covers that range."""
    params = QuantParams.for_range(low, high, 8 * dtype.itemsize)
    unsigned_offset = 2 ** (params.bits - 1) if dtype.kind == "u" else 0
    return params.scale, params.zero_point + unsigned_offset


def rescaling(written: InputQuantization, read: InputQuantization) -> tuple[float, float]:
    """Return the factor and the shift that floats undergo if they are quantized one way and dequantized another."""
    return read.scale / written.scale, (written.zero - read.zero) * read.scale


def as_quantized(x: Value, dtype: DType | str, scale: float, zero_point: int) -> Value:
    """Return what stands for `x` where the file stores it with those quantization parameters."""
    return clip_to_range(x, *float_range(dtype, scale, zero_point), scale)


def dequantized_samples(x: Value, samples: Array) -> Array:
    """Return samples for the input `x` as floats, if they are the integers that its source took."""
    if "quantized" not in x.attrs:
        return samples
    dtype, scale, zero_point = x.attrs["quantized"]
    if samples.dtype.name != dtype:
        return samples
    return np.asarray((samples.astype(np.float32) - zero_point) * scale)


def clip_to_range(x: Value, low: float, high: float, scale: float = 0) -> Value:
    """Clip `x` as quantizing it to that range would, unless it is known to lie within one quantization step of it.

    In a source from `with_rounding`, also round it to multiples of `scale`, if that is given.
    """
    if _is_rounding.get() and 0 < high - low < _MAX_ROUNDED_STEPS * scale:
        return _rounded(x, {"scale": float(scale), "low": low, "high": high})
    step = (high - low) / 255
    known_low, known_high = _known_range(x)
    if low - step <= known_low and known_high <= high + step:
        return x
    if low == 0 and known_low < 0:
        x = ops.relu(x)  # The converter dropped it, and it has to stay if the clamp is removed.
    return ops.clamp(x, low=low, high=high, of_range=True)


def _rounded(x: Value, attrs: Mapping[str, float]) -> Value:
    earlier = find_rounding(x)
    if earlier and earlier.attrs == attrs:
        return x
    if attrs["low"] == 0 and _known_range(x)[0] < 0:
        x = ops.relu(x)  # As above.
    return ops.fake_quantize(x, **attrs)


def rounding_of(dtype: DType | str, scale: float, zero_point: int) -> tuple[float, ...]:
    """Return the scale and the range to which a source from `with_rounding` rounds such a tensor, or else nothing."""
    low, high = float_range(dtype, scale, zero_point)
    return (float(scale), low, high) if _is_rounding.get() and 0 < high - low < _MAX_ROUNDED_STEPS * scale else ()


def round_per_axis(x: Value, scales: Value) -> Value:
    """In a source from `with_rounding`, round `x` to multiples of the `scales`, which broadcast to it."""
    if not _is_rounding.get():
        return x
    return ops.straight_through(ops.rint(x / ops.where(scales > 0, scales, 1)) * scales, x)


def _known_range(x: Value) -> tuple[float, float]:
    while x.op in _KEEP_RANGE or ops.is_averaging_resize(x):
        x = x.inputs[0]
    if "quantized" in x.attrs:  # It is an input that the source took as integers.
        return float_range(*x.attrs["quantized"])
    if x.op in _OP_RANGES:
        return _OP_RANGES[x.op]
    return x.attrs.get("low", -np.inf), x.attrs.get("high", np.inf)


def without_output_clamps(graph: Graph) -> Graph:
    """Remove the range clamps from the outputs, since training has to reach targets that the old model never gave."""
    outputs = {name: _without_range_clamp(y, _MAX_VIEWS_AFTER_CLAMP) for name, y in graph.outputs.items()}
    return replace(graph, outputs=outputs)


def _without_range_clamp(y: Value, max_views: int) -> Value:
    """Return `y` unclamped, looking through up to `max_views` reshapes and transposes. Activations are kept."""
    if y.op in (ops.reshape, ops.transpose) and max_views:
        x = _without_range_clamp(y.inputs[0], max_views - 1)
        if x is not y.inputs[0]:
            return rebuild(y, [x])
    if not is_range_clamp(y):
        return y
    x = y.inputs[0]
    is_rounding = y.op is ops.fake_quantize
    if y.attrs["high"] < 1.01 and _is_hard_sigmoid_without_top(x):
        probabilities = ops.clamp(x.inputs[0], low=0.0, high=1.0)
        return rebuild(y, [probabilities]) if is_rounding else probabilities
    may_be_relu6 = y.attrs["low"] == 0 and abs(y.attrs["high"] - 6) < 0.05
    return y if is_rounding or may_be_relu6 else _without_range_clamp(x, max_views)


def _is_hard_sigmoid_without_top(y: Value) -> bool:
    """Whether `y` is `relu(slope * x + 0.5)`, which is all that a converter keeps if the range ends at 1 or below."""
    if y.op is not ops.relu:
        return False
    scaled = _other_operand(y.inputs[0], ops.add, [0.5])
    return scaled is not None and _other_operand(scaled, ops.multiply, _HARD_SIGMOID_SLOPES) is not None


def _other_operand(y: Value, op: Op, numbers: Sequence[float]) -> Value | None:
    """Return `x` if `y` is `op` of `x` and one of these numbers, as closely as 8 bits give it."""
    while is_range_clamp(y):
        y = y.inputs[0]
    if y.op is not op:
        return None
    for operand, other in (y.inputs, y.inputs[::-1]):
        if operand.fill_value is not None and np.isclose(operand.fill_value, numbers, rtol=0.01).any():
            return other
    return None
