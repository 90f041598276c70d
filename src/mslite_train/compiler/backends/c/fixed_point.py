"""Arithmetic on int8, which rounds as TensorFlow Lite Micro's reference kernels do."""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.backends.c.text import number
from mslite_train.compiler.ir import Op, QuantParams

HELPERS = {
    "rescale": """\
/* x * factor * 2^(shift - 31) */
static int32_t rescale(int32_t x, int32_t factor, int shift) {
  int64_t wide = (int64_t)x * factor;
  if (shift > 0) {
    const int64_t most = INT64_C(1) << (61 - shift);
    wide = (wide > most ? most : wide < -most ? -most : wide) * (INT64_C(1) << shift);
  }
  const int32_t high = (int32_t)((wide + (wide < 0 ? 1 - (1 << 30) : 1 << 30)) / (INT64_C(1) << 31));
  if (shift >= 0) {
    return high;
  }
  const uint32_t size = ((uint32_t)(high < 0 ? -high : high) + (UINT32_C(1) << (-shift - 1))) >> -shift;
  return high < 0 ? -(int32_t)size : (int32_t)size;
}""",
    "saturate": """\
static int8_t saturate(int32_t x, int32_t low, int32_t high) {
  return (int8_t)(x < low ? low : x > high ? high : x);
}""",
    "quantize": """\
static int8_t quantize(float x, float scale, int32_t zero) {
  const float steps = roundf(x / scale) + (float)zero;
  return (int8_t)(steps > 127.0f ? 127.0f : steps > -128.0f ? steps : -128.0f);
}""",
}


def factor_of(real: float) -> tuple[int, int]:
    """The arguments of `rescale`."""
    fraction, shift = math.frexp(real)
    factor = math.floor(fraction * 2**31 + 0.5)
    factor, shift = (factor // 2, shift + 1) if factor == 2**31 else (factor, shift)
    return (0, 0) if shift < -31 else (factor, min(shift, 30))


def rescaled(x: str, real: float) -> str:
    return "rescale({}, {}, {})".format(x, *factor_of(real))


def centred(x: str, quant_params: QuantParams) -> str:
    return f"({x} {'-+'[quant_params.zero_point < 0]} {abs(quant_params.zero_point)})" if quant_params.zero_point else x


def stored(steps: str, quant_params: QuantParams, activation: Op | None = None) -> str:
    """The int8 for that many steps from zero."""
    high = (
        min(quant_params.zero_point + math.floor(6 / quant_params.scale + 0.5), 127) if activation is ops.relu6 else 127
    )
    low = quant_params.zero_point if activation else -128
    return f"saturate({steps} + {quant_params.zero_point}, {low}, {high})".replace("+ -", "- ")


def real_of(x: str, quant_params: QuantParams) -> str:
    return f"{number(quant_params.scale)} * (float){centred(x, quant_params)}"


def whole_of(x: str, quant_params: QuantParams) -> str:
    return f"quantize({x}, {number(quant_params.scale)}, {quant_params.zero_point})"


def combined(op: Op, a: QuantParams, b: QuantParams, result: QuantParams) -> str:
    """The steps of a sum, a difference or a product of p and q."""
    p, q = centred("p", a), centred("q", b)
    if op is ops.multiply:
        return rescaled(f"{p} * {q}", a.scale * b.scale / result.scale)
    unit = 2 * max(a.scale, b.scale)
    p, q = (rescaled(f"{x} * {2**20}", quant_params.scale / unit) for x, quant_params in ((p, a), (q, b)))
    return rescaled(f"{p} {'+' if op is ops.add else '-'} {q}", unit / (2**20 * result.scale))


def mean_of(total: str, count: int, source: QuantParams, result: QuantParams) -> str:
    """The steps of a mean, for a sum of the steps."""
    factor, shift = factor_of(source.scale / result.scale)
    room = min(count.bit_length() - 1, 31 + shift)
    return f"rescale({total}, {(factor << room) // count}, {shift - room})"
