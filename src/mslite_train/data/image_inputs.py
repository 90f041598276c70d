"""Turns pixels into what a model's input takes: its layout, and its range of values."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from mslite_train.data.image_files import MODES, WHITE, ImageShape
from mslite_train.errors import InputError, Option
from mslite_train.runtime.arrays import Array, InputSpec

_BYTE_RANGES = ((0, 255), (-128, 127))
_BLOCK_SIZE = 2**16  # So many values stay in the CPU's cache from one step to the next.


class ImageInput:
    """The input `slot`, whose batch axis is first.

    A float input gets values from 0 to 1, less `mean` and divided by `std`. An integer input gets the pixels' bytes.
    """

    def __init__(self, slot: InputSpec, mean: Sequence[float], std: Sequence[float]) -> None:
        self.sample_shape = slot.info.shape[1:]
        self._channel_axis = _channel_axis(slot)
        height, width = (size for axis, size in enumerate(self.sample_shape) if axis != self._channel_axis)
        channels = 1 if self._channel_axis is None else self.sample_shape[self._channel_axis]
        self.image_shape = ImageShape(height, width, channels)
        _check_normalization(mean, std, channels)
        self._mean = mean
        self._std = std
        self._byte_range = None if slot.info.dtype.kind == "f" else slot.bounds
        if self._byte_range and (mean or std):
            raise InputError(
                f"The input {slot.info.name!r} takes the pixels' bytes. Leave out {Option.MEAN} and {Option.STD}."
            )
        self.dtype = np.int32 if self._byte_range else np.float32
        self._center = self._for_each_value(mean or (0,))
        self._spread = self._for_each_value(std or (1,))

    def _for_each_value(self, by_channel: Sequence[float]) -> Array:
        """Return the numbers in pixels, as one scalar or a whole sample. NumPy is slow to broadcast three channels."""
        pixels = (WHITE * np.array(by_channel, float)).astype(np.float32)
        if len(set(by_channel)) == 1:
            return np.asarray(pixels[0])
        return np.ascontiguousarray(self._in_layout(np.broadcast_to(pixels, (1, *self.image_shape))))

    def _in_layout(self, images: Array) -> Array:
        if self._channel_axis is None:
            return images[..., 0]
        return images.transpose(0, 3, 1, 2) if self._channel_axis == 0 else images

    def convert(self, read: Callable[[slice], Array], count: int) -> Array:
        """Return a batch of that many samples. `read` gives some of its images, from 0 to 255 with channels last."""
        batch = np.empty((count, *self.sample_shape), self.dtype)
        block_rows = max(_BLOCK_SIZE // math.prod(self.sample_shape), 1)
        for start in range(0, count, block_rows):
            rows = slice(start, start + block_rows)
            pixels = self._in_layout(read(rows))
            block = batch[rows]
            if self._byte_range:
                block[...] = np.rint(pixels, dtype=np.float32) + self._byte_range[0]
                continue
            block[...] = pixels
            if self._mean:
                block -= self._center
            np.divide(block, self._spread, out=block)
        return batch

    def to_pixels(self, batch: Array) -> Array:
        """Undo `convert`: return the images as floats from 0 to 255, with channels last."""
        values = batch - self._byte_range[0] if self._byte_range else batch * self._spread + self._center
        pixels = values.astype(np.float32, copy=False)
        return pixels[..., None] if self._channel_axis is None else np.moveaxis(pixels, 1 + self._channel_axis, -1)

    def convert_as_earlier(self, pixels: Array) -> Array:
        """Return a sample for what `read_pixels` gave, rounded as the checksums of earlier checkpoints have it."""
        values = pixels if pixels.dtype.kind == "f" else pixels.astype(np.float32) / WHITE
        if self._byte_range:
            values = np.rint(WHITE * values) + self._byte_range[0]
        else:
            values = (values - (self._mean or 0)) / (self._std or 1)
        return np.asarray(self._in_layout(values[None])[0], self.dtype)


def _channel_axis(slot: InputSpec) -> int | None:
    """Return the channel axis within one sample, or None for a gray image that has none. Refuses other inputs."""
    info = slot.info
    sample_shape = info.shape[1:]
    if info.dtype.kind == "f" or slot.bounds in _BYTE_RANGES:
        if len(sample_shape) == 2:
            return None
        if len(sample_shape) == 3:
            candidates = [axis for axis in (0, 2) if sample_shape[axis] in MODES]
            if len(candidates) == 1:
                return candidates[0]
    raise InputError(
        f"The input {info.name!r} is {info.dtype}{list(info.shape)}, and an image needs floats or bytes with a "
        "height, a width, and 1 or 3 channels before or after them. Pass arrays instead."
    )


def _check_normalization(mean: Sequence[float], std: Sequence[float], channels: int) -> None:
    for flag, numbers in ((Option.MEAN, mean), (Option.STD, std)):
        if len(numbers) not in (0, 1, channels) or not np.isfinite(numbers).all() or min(std, default=1) <= 0:
            raise InputError(
                f"{flag} takes one number, or one for each of the {channels} channel(s), and {Option.STD} must be "
                f"above 0. Got {list(numbers)}."
            )
