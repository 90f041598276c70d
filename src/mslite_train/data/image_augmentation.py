"""Random changes to a photo that keep its class: a mirror image, another crop, a small rotation, and other light."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np

from mslite_train.arguments import check_flag, check_non_negative, suggest_names
from mslite_train.data.image_files import WHITE
from mslite_train.errors import InputError, InputTypeError
from mslite_train.runtime.arrays import Array

_MAX_AMOUNTS = {"shift": 0.5, "zoom": 0.5, "rotation": 180, "brightness": 1, "contrast": 1}


@dataclass(frozen=True)
class ImageChanges:
    """The largest change of each kind. An image gets one that is drawn evenly between that and its opposite."""

    flip: bool = True  # Left and right, for half of the images.
    vertical_flip: bool = False
    shift: float = 0.1  # This and `zoom` are shares of a side.
    zoom: float = 0.15
    rotation: float = 10.0  # In degrees.
    brightness: float = 0.2  # The pixels are multiplied by 1 plus this.
    contrast: float = 0.2  # So is their distance from their mean.

    def apply(self, pixels: Array, generator: np.random.Generator) -> Array:
        """Return the changed image as floats. Both are from 0 to 255, with channels last."""
        draws = (2 * generator.random(8) - 1).tolist()
        flip, vertical_flip, shift_x, shift_y, zoom, rotation, brightness, contrast = draws
        if self.shift or self.zoom or self.rotation:
            shift = self.shift * shift_x, self.shift * shift_y
            pixels = _warp(pixels, shift, 1 + self.zoom * zoom, math.radians(self.rotation * rotation))
        if self.flip and flip < 0:
            pixels = pixels[:, ::-1]
        if self.vertical_flip and vertical_flip < 0:
            pixels = pixels[::-1]
        return _relight(pixels, 1 + self.brightness * brightness, 1 + self.contrast * contrast)


def parse_changes(augment: object) -> ImageChanges | None:
    """Return the changes for the argument `augment`: a flag, or a dict of the amounts that differ from the usual."""
    if isinstance(augment, bool):
        return ImageChanges() if augment else None
    if not isinstance(augment, Mapping):
        raise InputTypeError(f"augment must be True, False, or a dict such as {{'flip': False}}. Got {augment!r}.")
    names = [field.name for field in fields(ImageChanges)]
    amounts = dict(augment)
    for name, amount in augment.items():
        if name not in names:
            raise InputError(f"Images have no augmentation {name!r}. {suggest_names(name, names)}")
        if name not in _MAX_AMOUNTS:
            amounts[name] = bool(amount) if isinstance(amount, int | float) and amount in (0, 1) else amount
            check_flag(f"The augmentation {name!r}", amounts[name])
            continue
        amounts[name] = 0.0 if amount is False else check_non_negative(f"The augmentation {name!r}", amount)
        if amounts[name] > _MAX_AMOUNTS[name]:
            raise InputError(f"The augmentation {name!r} must be from 0 to {_MAX_AMOUNTS[name]}, got {amount}.")
    return ImageChanges(**amounts)


def _warp(pixels: Array, shift: tuple[float, float], scale: float, angle: float) -> Array:
    """Return the view through a window that is shifted, scaled and turned. Beyond its edges, the image is mirrored."""
    from PIL import Image

    height, width, channels = pixels.shape
    cos, sin = scale * math.cos(angle), scale * math.sin(angle)
    center_x, center_y = width * (0.5 + shift[0]), height * (0.5 + shift[1])
    reach_x = (abs(cos) * width + abs(sin) * height) / 2
    reach_y = (abs(sin) * width + abs(cos) * height) / 2
    left, right = math.floor(center_x - reach_x) - 1, math.ceil(center_x + reach_x) + 1
    top, bottom = math.floor(center_y - reach_y) - 1, math.ceil(center_y + reach_y) + 1
    window = pixels.take(_mirrored(top, bottom, height), 0).take(_mirrored(left, right, width), 1)
    # For each pixel of the result, this gives its position in the window.
    matrix = (
        *(cos, -sin, center_x - left - (cos * width - sin * height) / 2),
        *(sin, cos, center_y - top - (sin * width + cos * height) / 2),
    )

    def transform(array: Array) -> Array:
        image = Image.fromarray(array)
        return np.asarray(image.transform((width, height), Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR))

    if channels > 1 and pixels.dtype == np.uint8:
        return transform(window)
    return np.stack([transform(window[..., channel]) for channel in range(channels)], -1)  # Floats have no RGB mode.


def _mirrored(start: int, stop: int, size: int) -> Array:
    """Return for each position from `start` to `stop` the one inside an axis of that size which it reflects."""
    positions = np.arange(start, stop) % (2 * size)
    return np.asarray(np.minimum(positions, 2 * size - 1 - positions))


def _relight(pixels: Array, brightness: float, contrast: float) -> Array:
    values = pixels.astype(np.float32)
    mean = float(values.mean())
    values *= brightness * contrast
    values += brightness * (1 - contrast) * mean
    return np.asarray(values.clip(0, WHITE, out=values))
