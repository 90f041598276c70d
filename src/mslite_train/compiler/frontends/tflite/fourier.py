"""The rules for TFLite's Fourier transform, as `tf.signal.stft` and `tf.signal.rfft` are converted."""

from __future__ import annotations

from typing import NamedTuple

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.tflite.file import Operator
from mslite_train.compiler.frontends.tflite.layers import Rule, constant_list
from mslite_train.compiler.ir import FLOAT, Value, require

# The operators that may rearrange complex numbers. Their rules are applied to both parts.
MOVES_COMPLEX_NUMBERS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE")


class Complex(NamedTuple):
    real: Value
    imaginary: Value


def _rfft_2d(op: Operator, x: Value, lengths: Value) -> list[Complex]:
    height, length = constant_list(lengths)
    require(height == 1, "it transforms two axes, and only a transform of the last is supported")
    frames = ops.narrow(ops.narrow(x, -2, 0, 1), -1, 0, min(int(x.shape[-1]), length))
    pairs = ops.squeeze(ops.stft(frames, ops.full(frames.shape[-1:], 1, FLOAT), length, length), -3)
    return [Complex(ops.select(pairs, -1, 0), ops.select(pairs, -1, 1))]


RULES: dict[str, Rule] = {
    "RFFT2D": _rfft_2d,
    "REAL": lambda op, z: z.real,
    "IMAG": lambda op, z: z.imaginary,
    "COMPLEX_ABS": lambda op, z: ops.safe_sqrt(ops.square(z.real) + ops.square(z.imaginary)),
}
