"""Rules for the layers that draw random numbers in training: dropouts and noise. `augmentation.py` has the rest.

Dropout is the only source of random numbers that the runtime has. Its draws are all 1 in eval mode.
"""

from __future__ import annotations

import math

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.call import Call, Rule, float_rule
from mslite_train.compiler.ir import FLOAT, Shape, Value, literal

_SELU_SATURATION = -1.7580993408473766
_BITS = 10  # The random bits of each normal number. With ten, it reaches 3.2 standard deviations.
_UNIFORM_BITS = 16
_TUKEY_LAMBDA = 0.135  # With this lambda, Tukey's distribution is closest to the normal one.


def is_augmentation(layer_kind: str) -> bool:
    """Whether `augment=False` leaves layers of that kind out."""
    return layer_kind.startswith("Random") or layer_kind in ("AugMix", "RandAugment")


def _noise_shape(call: Call, x: Value) -> tuple[int, ...]:
    """Return the shape of the dropout mask. A spatial dropout draws once for each sample and channel."""
    if call.layer.kind.startswith("Spatial"):
        call.ignore("noise_shape")
        channel_axis = 1 if call.channels_first else x.rank - 1
        return tuple(size if axis in (0, channel_axis) else 1 for axis, size in enumerate(x.shape))
    noise_shape = call.get("noise_shape", x.shape)
    return tuple(size or input_size for size, input_size in zip(noise_shape, x.shape[-len(noise_shape) :], strict=True))


def _dropout(call: Call, x: Value) -> Value:
    return call.dropout(x, call.get("rate"), _noise_shape(call, x))


def _alpha_dropout(call: Call, x: Value) -> Value:
    rate = call.get("rate")
    draws = call.dropout(ops.full(_noise_shape(call, x), 1, FLOAT), rate)
    factor = (1 - rate) ** -0.5
    factor /= math.sqrt(1 + rate * _SELU_SATURATION**2)
    noisy = (ops.where(draws > 0, x, _SELU_SATURATION) - _SELU_SATURATION * rate) * factor
    if draws.fill_value == 1:  # The layer never drops anything.
        return x
    return ops.where(ops.equal(draws, 1), x, noisy)  # The draws are 1 only in eval mode.


def random_signs(call: Call, ones: Value) -> Value:
    """Return 1 or -1 with equal probabilities, and 0 in eval mode."""
    return call.dropout(ones, 0.5) - 1


def random_uniform(call: Call, count: int) -> Value:
    """Return a column of that many uniform numbers between 0 and 1, each made of random bits."""
    signs = random_signs(call, ops.full((count, _UNIFORM_BITS), 1, FLOAT))
    return ops.reduce(ops.reduce_sum, signs * literal(0.5 ** np.arange(2, _UNIFORM_BITS + 2), FLOAT), [1]) + 0.5


def _random_normal(call: Call, shape: Shape, deviation: float) -> Value:
    """Return normal numbers, and 0 in eval mode.

    Random bits make a uniform number between -1 and 1. The quantile function of Tukey's distribution makes it normal.
    """
    ones = ops.full(shape, 1, FLOAT)
    uniform = random_signs(call, ones) * 0.5
    for bit in range(2, _BITS + 1):
        uniform = uniform + random_signs(call, ones) * 0.5**bit
    levels = (np.arange(2**_BITS) + 0.5) / 2 ** (_BITS - 1)
    scale = deviation / float(np.std(levels**_TUKEY_LAMBDA - (2 - levels) ** _TUKEY_LAMBDA))
    return (ops.exp(ops.log(uniform + 1) * _TUKEY_LAMBDA) - ops.exp(ops.log(1 - uniform) * _TUKEY_LAMBDA)) * scale


def _gaussian_noise(call: Call, x: Value) -> Value:
    deviation = call.get("stddev")
    return x + _random_normal(call, x.shape, deviation) if deviation and not call.is_inference else x


def _gaussian_dropout(call: Call, x: Value) -> Value:
    rate = call.get("rate")
    return (
        x * (_random_normal(call, x.shape, math.sqrt(rate / (1 - rate))) + 1) if rate and not call.is_inference else x
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("Dropout", *(f"SpatialDropout{rank}D" for rank in (1, 2, 3))), float_rule(_dropout, keeps_mask=True)
    ),
    "AlphaDropout": float_rule(_alpha_dropout, keeps_mask=True),
    "GaussianNoise": float_rule(_gaussian_noise, keeps_mask=True),
    "GaussianDropout": float_rule(_gaussian_dropout, keeps_mask=True),
}
