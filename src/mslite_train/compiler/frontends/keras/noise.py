"""Rules for the layers that draw random numbers in training: dropouts, noise and augmentation.

Dropout is the only source of random numbers that the runtime has. Its draws are all 1 in eval mode.
"""

from __future__ import annotations

import math

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.call import Call, Rule, plain
from mslite_train.compiler.ir import FLOAT, Shape, Value

_ALPHA_DROPOUT = -1.7580993408473766  # Where SELU saturates.
_BITS = 10  # Of each normal number. They reach 3.2 deviations.
_TUKEY = 0.135  # With this lambda, Tukey's distribution is closest to the normal one.
_AUGMENTATIONS = (
    "Brightness ColorDegeneration ColorJitter Contrast ElasticTransform Erasing GaussianBlur Grayscale Hue Invert "
    "Perspective Posterization Rotation Saturation Sharpness Shear Translation Zoom"
)


def _noise_shape(call: Call, x: Value) -> tuple[int, ...]:
    if call.layer.kind.startswith("Spatial"):
        call.ignore("noise_shape")
        channels = 1 if call.channels_first else x.rank - 1
        return tuple(size if axis in (0, channels) else 1 for axis, size in enumerate(x.shape))
    given = call.get("noise_shape", x.shape)
    return tuple(size or own for size, own in zip(given, x.shape[-len(given) :], strict=True))


def _dropout(call: Call, x: Value) -> Value:
    return call.dropped(x, call.get("rate"), _noise_shape(call, x))


def _alpha_dropout(call: Call, x: Value) -> Value:
    rate = call.get("rate")
    draws, factor = call.dropped(ops.full(_noise_shape(call, x), 1, FLOAT), rate), (1 - rate) ** -0.5
    factor /= math.sqrt(1 + rate * _ALPHA_DROPOUT**2)
    noisy = (ops.where(draws > 0, x, _ALPHA_DROPOUT) - _ALPHA_DROPOUT * rate) * factor
    return (
        x if draws.literal_data is not None else ops.where(ops.equal(draws, 1), x, noisy)
    )  # They are 1 only in eval mode.


def _signs(call: Call, ones: Value) -> Value:
    """1 or -1 with equal probabilities, and 0 in eval mode."""
    return call.dropped(ones, 0.5) - 1


def _normal(call: Call, shape: Shape, deviation: float) -> Value:
    """Random bits make a uniform number, and a quantile function makes that a normal one. It is 0 in eval mode."""
    ones = ops.full(shape, 1, FLOAT)
    uniform = _signs(call, ones) * 0.5
    for bit in range(2, _BITS + 1):
        uniform = uniform + _signs(call, ones) * 0.5**bit
    levels = (np.arange(2**_BITS) + 0.5) / 2 ** (_BITS - 1)
    scale = deviation / float(np.std(levels**_TUKEY - (2 - levels) ** _TUKEY))
    return (ops.exp(ops.log(uniform + 1) * _TUKEY) - ops.exp(ops.log(1 - uniform) * _TUKEY)) * scale


def _gaussian_noise(call: Call, x: Value) -> Value:
    deviation = call.get("stddev")
    return x + _normal(call, x.shape, deviation) if deviation and not call.infers else x


def _gaussian_dropout(call: Call, x: Value) -> Value:
    rate = call.get("rate")
    return x * (_normal(call, x.shape, math.sqrt(rate / (1 - rate))) + 1) if rate and not call.infers else x


def _flip(call: Call, x: Value) -> Value:
    """Keras 3 draws once for both axes, and Keras 2 for each."""
    mode, height = call.get("mode"), x.rank - (2 if call.channels_first else 3)
    if call.infers or not call.state.augments:
        return x
    ones = ops.full((x.shape[0], *[1] * (x.rank - 1)), 1, FLOAT)
    flipped = _signs(call, ones) > 0
    for word, axis in (("horizontal", height + 1), ("vertical", height)):
        if word in mode:
            x = ops.where(flipped, ops.sliced(x, axis, slice(None, None, -1)), x)
            flipped = _signs(call, ones) > 0 if call.is_keras_2 else flipped
    return x


def _unsupported_augmentation(call: Call, x: Value) -> Value:
    """It does nothing in eval mode."""
    call.ignore(*call.layer.config)
    if call.state.augments and not call.infers:
        call.check_is_not_forced("changes its input at random")
        call.obstruct("is not supported in training. Pass augment=False, and augment the batches that fit gets")
    return x


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Dropout", *(f"SpatialDropout{rank}D" for rank in (1, 2, 3))), plain(_dropout, masks=True)),
    "AlphaDropout": plain(_alpha_dropout, masks=True),
    "GaussianNoise": plain(_gaussian_noise, masks=True),
    "GaussianDropout": plain(_gaussian_dropout, masks=True),
    "RandomFlip": plain(_flip),
    **{f"Random{name}": plain(_unsupported_augmentation) for name in _AUGMENTATIONS.split()},
    **dict.fromkeys(("AugMix", "RandAugment"), plain(_unsupported_augmentation)),
}
