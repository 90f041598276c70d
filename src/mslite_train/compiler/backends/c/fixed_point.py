"""C expressions for int8 and int16 arithmetic, which round as TensorFlow Lite Micro's reference kernels do.

The functions take and return C source text. A *centred* value is a quantized value minus its zero point.
"""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.backends.c.text import number
from mslite_train.compiler.ir import Op, QuantParams

# By their bits: how far the operands of a sum are scaled up, so that rescaling them loses no precision.
_HEADROOM = {8: 2**20, 16: 2**15}

# The C functions that the expressions call, by name.
HELPERS = {
    "rescale": """\
/* C99 leaves these to the compiler: a right shift keeps the sign, and a narrowing cast drops the upper bits. */
typedef char needs_twos_complement[-2 >> 1 == -1 && (int8_t)255 == -1 ? 1 : -1];

/* x * factor * 2^(shift - 31). The product is rounded with ties up, and then the shift with ties away from zero. */
static inline int32_t rescale(int32_t x, int32_t factor, int shift) {
  int64_t wide = (int64_t)x * factor;
  if (shift > 0) {
    const int64_t most = INT64_C(1) << (61 - shift);
    wide = (wide > most ? most : wide < -most ? -most : wide) * (INT64_C(1) << shift);
  }
  const int32_t high = (int32_t)((wide + (INT32_C(1) << 30)) >> 31);
  return shift >= 0 ? high : (((high - (high < 0)) >> (-shift - 1)) + 1) >> 1;
}""",
    "saturate": """\
static inline int8_t saturate(int32_t x, int32_t low, int32_t high) {
  return (int8_t)(x < low ? low : x > high ? high : x);
}""",
    "quantize": """\
static int8_t quantize(float x, float scale, int32_t zero) {
  const float steps = roundf(x / scale) + (float)zero;
  return (int8_t)(steps > 127.0f ? 127.0f : steps > -128.0f ? steps : -128.0f);
}""",
    "rescale_wide": """\
/* The same for a sum of up to 48 bits, with a factor of 16 bits. */
static int32_t rescale_wide(int64_t x, int32_t factor, int shift) {
  const int64_t wide = x * (((int64_t)factor + (1 << 15)) >> 16);
  const int bits = shift < 14 ? 15 - shift : 1;
  const int64_t size = ((wide < 0 ? -wide : wide) + (INT64_C(1) << (bits - 1))) >> bits;
  const int32_t limited = (int32_t)(size > 65536 ? 65536 : size);
  return wide < 0 ? -limited : limited;
}""",
    "saturate16": """\
static int16_t saturate16(int32_t x, int32_t low, int32_t high) {
  return (int16_t)(x < low ? low : x > high ? high : x);
}""",
    "quantize16": """\
static int16_t quantize16(float x, float scale) {
  const float steps = roundf(x / scale);
  return (int16_t)(steps > 32767.0f ? 32767.0f : steps > -32768.0f ? steps : -32768.0f);
}""",
}


def to_fixed_point(multiplier: float) -> tuple[int, int]:
    """Return the arguments `factor` and `shift` with which C's `rescale` multiplies by `multiplier`."""
    fraction, shift = math.frexp(multiplier)
    factor = math.floor(fraction * 2**31 + 0.5)
    if factor == 2**31:  # Rounding has carried it out of int32.
        factor //= 2
        shift += 1
    return (0, 0) if shift < -31 else (factor, min(shift, 30))


def rescaled(x: str, multiplier: float) -> str:
    return "rescale({}, {}, {})".format(x, *to_fixed_point(multiplier))


def centred(x: str, quant_params: QuantParams) -> str:
    zero_point = quant_params.zero_point
    if not zero_point:
        return x
    return f"({x} - {zero_point})" if zero_point > 0 else f"({x} + {-zero_point})"


def output_range(quant_params: QuantParams, activation: Op | None) -> tuple[int, int]:
    """Return the least and the greatest quantized value: those of the type, or of a fused ReLU."""
    high = (1 << quant_params.bits - 1) - 1
    if activation is ops.relu6:
        high = min(quant_params.zero_point + math.floor(6 / quant_params.scale + 0.5), high)
    low = quant_params.zero_point if activation else -(1 << quant_params.bits - 1)
    return low, high


def saturated(centred_value: str, quant_params: QuantParams, activation: Op | None = None) -> str:
    """Return the quantized value for a centred value, clipped to the `output_range`."""
    low, high = output_range(quant_params, activation)
    function = "saturate" if quant_params.bits == 8 else "saturate16"
    return f"{function}({centred_value} + {quant_params.zero_point}, {low}, {high})".replace("+ -", "- ")


def dequantized(x: str, quant_params: QuantParams) -> str:
    return f"{number(quant_params.scale)} * (float){centred(x, quant_params)}"


def quantized(x: str, quant_params: QuantParams) -> str:
    if quant_params.bits == 16:
        return f"quantize16({x}, {number(quant_params.scale)})"
    return f"quantize({x}, {number(quant_params.scale)}, {quant_params.zero_point})"


def binary_operation(op: Op, a: QuantParams, b: QuantParams, result: QuantParams) -> str:
    """Return the centred sum, difference or product of the C variables p and q, which are quantized by `a` and `b`."""
    p, q = centred("p", a), centred("q", b)
    if op is ops.multiply:
        return rescaled(f"{p} * {q}", a.scale * b.scale / result.scale)
    headroom = _HEADROOM[result.bits]
    common_scale = 2 * max(a.scale, b.scale)
    p, q = (rescaled(f"{x} * {headroom}", quant_params.scale / common_scale) for x, quant_params in ((p, a), (q, b)))
    return rescaled(f"{p} {'+' if op is ops.add else '-'} {q}", common_scale / (headroom * result.scale))


def mean_of(total: str, count: int, source: QuantParams, result: QuantParams) -> str:
    """Return the centred mean, given the sum of `count` centred values. The division is folded into the rescaling."""
    if source.bits == 16:
        return "rescale_wide({}, {}, {})".format(total, *to_fixed_point(source.scale / result.scale / count))
    factor, shift = to_fixed_point(source.scale / result.scale)
    extra_bits = min(count.bit_length() - 1, 31 + shift)
    return f"rescale({total}, {(factor << extra_bits) // count}, {shift - extra_bits})"
