"""Rules for Keras's layers that change images at random in training. `call.py` explains rules.

Each sample gets its own random numbers, from `noise.py`. A layer's result is chosen by a value that is constant in
eval mode, so an export has nothing left of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.call import Call, Rule, float_rule, require_axes
from mslite_train.compiler.frontends.keras.layer_tree import MODELS, Layer
from mslite_train.compiler.frontends.keras.noise import is_augmentation, random_signs, random_uniform
from mslite_train.compiler.frontends.keras.references import references
from mslite_train.compiler.frontends.keras.spatial import centre_crop
from mslite_train.compiler.ir import FLOAT, Operand, Value, literal, require
from mslite_train.errors import Option
from mslite_train.formats.msfile.manifest import Metadata

_PADDINGS = {"reflect": "reflection", "nearest": "border", "constant": "zeros", "wrap": "wrap"}
_INTERPOLATIONS = {"bilinear": "linear", "nearest": "nearest"}
_GRAY_WEIGHTS = (0.2989, 0.5870, 0.1140)
_UNSUPPORTED = "ColorJitter ElasticTransform Erasing GaussianBlur Hue Perspective Posterization Saturation Sharpness"

_ImageFunction = Callable[[Call, Value], Value]  # It takes and returns images with their channels last.


def _acts(call: Call) -> bool:
    """Whether the layer changes its input in training."""
    return call.state.augment and not call.is_inference


def _signs(call: Call, x: Value) -> Value:
    """Return 1 or -1 for each sample, and 0 in eval mode, in a shape that broadcasts with `x`."""
    return random_signs(call, ops.full((x.shape[0], *[1] * (x.rank - 1)), 1, FLOAT))


def _in_training(call: Call, changed: Value, unchanged: Value) -> Value:
    is_training = ops.not_equal(_signs(call, changed), 0)
    return _choose(is_training, changed, unchanged)


def _choose(condition: Value, a: Value, b: Value) -> Value:
    """Return `where` for a condition that has one entry for each sample. The kernels spread that faster over a row."""
    rows = (ops.view(x, x.shape[0], -1) for x in (condition, ops.expand(a, b.shape), b))
    return ops.view(ops.where(*rows), *b.shape)


def _with_channels_last(call: Call, x: Value, function: _ImageFunction) -> Value:
    require_axes(x, *(("channels", "height", "width") if call.channels_first else ("height", "width", "channels")))
    if not call.channels_first:
        return function(call, x)
    return ops.move_axis(function(call, ops.move_axis(x, 1, -1)), -1, 1)


def _augmentation(function: _ImageFunction) -> Rule:
    def rule(call: Call, x: Value) -> Value:
        call.ignore(*call.layer.config)
        return _in_training(call, _with_channels_last(call, x, function), x) if _acts(call) else x

    return float_rule(rule)


def _bounds(call: Call, option: str = "factor", *, lowest: float = -1, highest: float = 1) -> tuple[float, float]:
    """Return the range of a factor. One number stands for the range from its negative, or from `lowest`, up to it."""
    factor: Any = references(call.get(option, 0))
    low, high = sorted(factor) if isinstance(factor, list) else (max(-abs(factor), lowest), abs(factor))
    require(lowest <= low <= high <= highest, f"its {option} must lie from {lowest} to {highest}, and is {factor}")
    return float(low), float(high)


def _draw(call: Call, x: Value, low: float, high: float) -> Value:
    """Return a uniform number for each sample, in the shape (batch, 1, 1)."""
    return ops.view(random_uniform(call, x.shape[0]), -1, 1, 1) * (high - low) + low


# Geometry


def _pixel_positions(height: int, width: int) -> tuple[Value, Value]:
    """Return the row and the column of each pixel, in shapes that broadcast to (batch, height, width)."""
    rows = ops.view(ops.arange(int(height), FLOAT), 1, -1, 1)
    return rows, ops.view(ops.arange(int(width), FLOAT), 1, 1, -1)


def _centre(x: Value) -> tuple[float, float]:
    return (int(x.shape[1]) - 1) / 2, (int(x.shape[2]) - 1) / 2


def _read_at(call: Call, x: Value, rows: Value, columns: Value) -> Value:
    """Return the images whose pixels are those of `x` at these fractional positions."""
    fill_mode, interpolation = call.get("fill_mode", "reflect"), call.get("interpolation", "bilinear")
    require(fill_mode in _PADDINGS, f"its fill_mode {fill_mode!r} is not supported")
    require(interpolation in _INTERPOLATIONS, f"its interpolation {interpolation!r} is not supported")
    fill = float(call.get("fill_value", 0)) if fill_mode == "constant" else 0.0

    def spread(weights: Value) -> Value:
        """The kernel that would broadcast over a few channels is slow, and keeps 24 bytes for each pixel."""
        is_needed = weights.rank == x.rank and x.shape[-1] > 1
        return ops.numpy_matmul(weights, ops.full((1, x.shape[-1]), 1, FLOAT)) if is_needed else weights

    modes = _INTERPOLATIONS[interpolation], _PADDINGS[fill_mode]
    return ops.sample_pixels(x - fill, [rows, columns], *modes, spread=spread) + fill


def _rotation(call: Call, x: Value) -> Value:
    angle = _draw(call, x, *_bounds(call, lowest=-math.inf, highest=math.inf)) * (2 * math.pi)
    cosine, sine = ops.cos(angle), ops.sin(angle)
    rows, columns = _pixel_positions(*x.shape[1:3])
    centre_row, centre_column = _centre(x)
    down, right = rows - centre_row, columns - centre_column
    return _read_at(
        call, x, sine * right + (cosine * down + centre_row), cosine * right + (centre_column - sine * down)
    )


def _zoom(call: Call, x: Value) -> Value:
    height_scale = width_scale = _draw(call, x, *_bounds(call, "height_factor")) + 1
    if call.get("width_factor") is not None:
        width_scale = _draw(call, x, *_bounds(call, "width_factor")) + 1
    rows, columns = _pixel_positions(*x.shape[1:3])
    centre_row, centre_column = _centre(x)
    zoomed_rows = (rows - centre_row) * height_scale + centre_row
    return _read_at(call, x, zoomed_rows, (columns - centre_column) * width_scale + centre_column)


def _translation(call: Call, x: Value) -> Value:
    rows, columns = _pixel_positions(*x.shape[1:3])
    down = _draw(call, x, *_bounds(call, "height_factor")) * float(rows.size)
    right = _draw(call, x, *_bounds(call, "width_factor")) * float(columns.size)
    return _read_at(call, x, rows - down, columns - right)


def _shear(call: Call, x: Value) -> Value:
    """Keras shears about the top left corner, and flips the signs of both factors for half of the samples."""
    rows, columns = _pixel_positions(*x.shape[1:3])
    signs = ops.view(_signs(call, x), -1, 1, 1)
    y_factor, x_factor = (_draw(call, x, *_bounds(call, name)) * signs for name in ("y_factor", "x_factor"))
    return _read_at(call, x, rows + y_factor * columns, columns + x_factor * rows)


def _flip(call: Call, x: Value) -> Value:
    """Keras 3 draws once for both axes, and Keras 2 for each."""
    mode = call.get("mode")
    height_axis = x.rank - (2 if call.channels_first else 3)
    if not _acts(call):
        return x
    is_flipped = _signs(call, x) > 0
    for word, axis in (("horizontal", height_axis + 1), ("vertical", height_axis)):
        if word in mode:
            x = ops.where(is_flipped, ops.slice_axis(x, axis, slice(None, None, -1)), x)
            if call.is_keras_2:
                is_flipped = _signs(call, x) > 0
    return x


def _random_window(call: Call, x: Value) -> Value:
    """Return a random window of each image in training, and its centre in eval mode."""
    sizes = call.get("height"), call.get("width")
    margins = [int(available) - size for available, size in zip(x.shape[1:3], sizes, strict=True)]
    if not (_acts(call) and any(margins)):
        return centre_crop(call, x)
    require(min(margins) > 0, f"its images must be higher and wider than {sizes}")
    starts = [ops.floor(_draw(call, x, 0, margin + 1)) for margin in margins]
    positions = [start + offsets for start, offsets in zip(starts, _pixel_positions(*sizes), strict=True)]
    return _in_training(call, ops.sample_pixels(x, positions, "nearest", "border"), centre_crop(call, x))


def _is_before_centre_crop(call: Call) -> bool:
    model = call.layer.parents[-1] if call.layer.parents else None
    layers = model.children() if model and model.kind == "Sequential" else [call.layer]
    following = layers[layers.index(call.layer) + 1 :][:1]
    return any(
        layer.kind == "CenterCrop" and all(layer.config[key] == call.get(key) for key in ("height", "width"))
        for layer in following
    )


def _crop(call: Call, x: Value) -> Value:
    """Keras crops only in training, and predicts on whole images. A graph has one shape for both.

    So it trains only where the centre can stand in for the whole image: if a CenterCrop follows, or if the net takes
    no whole images at all.
    """
    call.ignore(*call.layer.config)
    require(call.is_since(3, 8), "it predicts differently in each Keras before 3.8. Save the model with a later one")
    if call.state.crops_in_prediction or _is_before_centre_crop(call):
        return _with_channels_last(call, x, _random_window)
    if _acts(call):
        call.refuse_training(
            "gives smaller images in training than in a prediction. Put it in a Sequential, right before a CenterCrop "
            f"of the same size, or pass {Option.NO_AUGMENT}"
        )
    return x


# Colours


def _draw_for_pixels(call: Call, x: Value, low: float, high: float) -> Value:
    return ops.unsqueeze(_draw(call, x, low, high), -1)


def _value_range(config: Mapping[str, Any]) -> tuple[float, float]:
    low, high = sorted(references(config.get("value_range") or [0, 255]))
    require(low < high, "its value_range is empty")
    return float(low), float(high)


def _gray(x: Value) -> Value:
    require(x.shape[-1] in (1, 3), "its images must have 1 or 3 channels")
    return x if x.shape[-1] == 1 else ops.reduce(ops.reduce_sum, x * literal(_GRAY_WEIGHTS, FLOAT), [-1])


def _with_probability(call: Call, probability: Operand, changed: Value, x: Value) -> Value:
    return _choose(ops.less(_draw(call, x, 0, 1), probability), changed, x)


def _brightness(call: Call, x: Value) -> Value:
    low, high = _value_range(call.layer.config)
    return ops.clip(x + _draw_for_pixels(call, x, *_bounds(call)) * (high - low), low, high)


def _contrast(call: Call, x: Value) -> Value:
    """From Keras 3.6 on, a factor that is one number only raises the contrast. Before, it also lowered it."""
    less, more = _bounds(call, lowest=0, highest=math.inf)
    if not call.is_since(3, 6):
        factor = references(call.get("factor"))
        less, more = factor if isinstance(factor, list) else (factor, factor)
    mean = ops.reduce(ops.reduce_mean, x, [1, 2])
    return ops.clip(
        (x - mean) * _draw_for_pixels(call, x, 1.0 - less, 1.0 + more) + mean, *_value_range(call.layer.config)
    )


def _grayscale(call: Call, x: Value) -> Value:
    return _with_probability(call, _bounds(call, lowest=0)[1], _gray(x), x)


def _inversion(call: Call, x: Value) -> Value:
    return _with_probability(call, sum(_bounds(call, lowest=0)) / 2, _value_range(call.layer.config)[1] - x, x)


def _colour_degeneration(call: Call, x: Value) -> Value:
    return ops.clip(x + _draw_for_pixels(call, x, *_bounds(call)) * (_gray(x) - x), *_value_range(call.layer.config))


def with_stated_pixel_range(metadata: Metadata, model: Layer) -> Metadata:
    """Add the range of a model's pixels, if a layer whose result depends on that range gets them unscaled."""
    if metadata.mean or metadata.std:
        return metadata
    for layer in model.walk():
        if layer.kind in ("RandomBrightness", "RandomInvert"):
            low, high = _value_range(layer.config)
            return replace(metadata, mean=(-low / (high - low),) if low else (), std=(1 / (high - low),))
        if not (is_augmentation(layer.kind) or layer.kind in (*MODELS, "InputLayer", "Resizing", "CenterCrop")):
            break
    return metadata


def _unsupported(call: Call, x: Value) -> Value:
    """Pass the input on, which is right in eval mode, and refuse training if the layer would act in it."""
    call.ignore(*call.layer.config)
    if _acts(call):
        call.check_training_is_not_forced("changes its input at random")
        call.refuse_training(
            f"is not supported in training. Pass {Option.NO_AUGMENT}, and augment the batches that fit gets"
        )
    return x


RULES: dict[str, Rule] = {
    "RandomFlip": float_rule(_flip),
    "RandomCrop": float_rule(_crop),
    "RandomRotation": _augmentation(_rotation),
    "RandomZoom": _augmentation(_zoom),
    "RandomTranslation": _augmentation(_translation),
    "RandomShear": _augmentation(_shear),
    "RandomBrightness": _augmentation(_brightness),
    "RandomContrast": _augmentation(_contrast),
    "RandomGrayscale": _augmentation(_grayscale),
    "RandomInvert": _augmentation(_inversion),
    "RandomColorDegeneration": _augmentation(_colour_degeneration),
    **{f"Random{name}": float_rule(_unsupported) for name in _UNSUPPORTED.split()},
    **dict.fromkeys(("AugMix", "RandAugment"), float_rule(_unsupported)),
}
