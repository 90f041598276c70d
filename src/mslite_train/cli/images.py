"""Reading images with Pillow, into the layout that a model takes."""

from __future__ import annotations

import importlib.util
import os
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from mslite_train.errors import InputError, UnsupportedError
from mslite_train.runtime.arrays import Array, Slot

if TYPE_CHECKING:
    from PIL import Image, ImageFile

FORMATS = {
    ".bmp": "BMP", ".gif": "GIF", ".jfif": "JPEG", ".jpeg": "JPEG", ".jpg": "JPEG", ".pbm": "PPM", ".pgm": "PPM",
    ".png": "PNG", ".pnm": "PPM", ".ppm": "PPM", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
_MODES = {1: "L", 3: "RGB"}
_BYTE_RANGES = ((0, 255), (-128, 127))
_LEAST_CONTRAST, _NEGLIGIBLE_SHARE = 0.2, 0.02
_LARGEST_GRAY = {"1": 1, "L;2": 3, "L;4": 15}  # By the name that Pillow has for a PNG's stored pixels.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # Two tags of TIFF, and a value of the second.


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in FORMATS


def _channel_axis(slot: Slot) -> int | None:
    """Within one sample. None for a gray image without one."""
    info, sizes = slot.info, slot.info.shape[1:]
    found = [axis for axis in (0, 2) if len(sizes) == 3 and sizes[axis] in _MODES]
    takes_pixels = info.dtype.kind == "f" or slot.bounds in _BYTE_RANGES
    if not takes_pixels or not (len(sizes) == 2 or len(found) == 1):
        raise InputError(
            f"The input {info.name!r} is {info.dtype}{list(info.shape)}, and an image needs floats or bytes with a "
            "height, a width, and 1 or 3 channels before or after them. Pass arrays instead."
        )
    return found[0] if found else None


def _background(colors: Array, opacity: Array) -> float:
    """White, unless the picture's outline would vanish on it. Then it is black, or gray if that would hide some too."""
    clear = np.pad(opacity < 1, 1)
    beside_clear = clear[1:-1, 1:-1] | clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:]
    outline, weights = colors[beside_clear], opacity[beside_clear]
    negligible = _NEGLIGIBLE_SHARE * weights.sum()
    if weights[outline.min(1) > 1 - _LEAST_CONTRAST].sum() <= negligible:
        return 1.0
    return 0.0 if weights[outline.max(1) < _LEAST_CONTRAST].sum() <= negligible else 0.5


def _flattened(colors: Array, opacity: Array) -> Array:
    """Both are from 0 to 1. `colors` has the channels last."""
    if not opacity.any() and np.ptp(colors, axis=(0, 1)).any():
        return colors  # Some programs leave the fourth channel at 0, and mean no transparency.
    background = _background(colors, opacity)
    flat: Array = (colors - background) * opacity[..., None] + background
    return flat


def _decoded(file: BinaryIO, mode: str) -> tuple[Image.Image, int]:
    """Upright and opaque, and the value of white in it."""
    from PIL import Image, ImageOps

    opened = Image.open(file, formats=sorted(set(FORMATS.values())))
    _scale_color_key(opened)
    tags: Any = getattr(opened, "tag_v2", {})
    is_deep = opened.mode.startswith("I;16") or (opened.mode == "I" and opened.format != "TIFF")
    if opened.mode in ("I", "F") and not is_deep:
        raise ValueError("it has signed or 32-bit pixels, whose range is unknown")
    image = ImageOps.exif_transpose(opened)
    if is_deep:  # Pillow would clip 16 bits to 8.
        values = np.asarray(image, np.float32)
        gray = values / (2 ** tags.get(_BITS_PER_SAMPLE, (16,))[0] - 1)
        if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
            gray = 1 - gray
        if "transparency" in image.info:
            gray = _flattened(gray[..., None], (values != image.info["transparency"]).astype(np.float32))[..., 0]
        return Image.fromarray(gray), 1
    if not image.has_transparency_data:
        return image.convert(mode), 255
    image = image.convert("RGBA")
    if image.getchannel("A").getextrema()[0] == 255:
        return image.convert(mode), 255
    colors = np.atleast_3d(np.asarray(image.convert(mode), np.float32)) / 255
    flat = np.rint(255 * _flattened(colors, np.asarray(image.getchannel("A"), np.float32) / 255)).astype(np.uint8)
    return Image.fromarray(flat if mode == "RGB" else flat[..., 0]), 255


def _scale_color_key(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's pixels to 8 bits, but not the color that stands for transparency."""
    if image.format != "PNG" or "transparency" not in image.info or not image.tile:
        return
    key, stored_mode = image.info["transparency"], image.tile[0][3]
    if stored_mode == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in key)
    elif stored_mode in _LARGEST_GRAY and key <= _LARGEST_GRAY[stored_mode]:
        image.info["transparency"] = key * 255 // _LARGEST_GRAY[stored_mode]


def _pixels(path: str, size: tuple[int, int], channels: int) -> Array:
    """From 0 to 1, with the channels last."""
    from PIL import Image, UnidentifiedImageError

    if not os.path.isfile(path) and os.path.exists(path):
        raise InputError(f"{path} is not a regular file.")
    with open(path, "rb") as file:
        try:
            image, white = _decoded(file, _MODES[channels])
            pixels = np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR), np.float32)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            why = "it is damaged or of another format" if isinstance(error, UnidentifiedImageError) else error
            raise InputError(f"{path} cannot be read as an image: {why}.") from None
    return np.broadcast_to(np.atleast_3d(pixels / white), (*size, channels))


def read_images(paths: Sequence[str], slot: Slot, mean: Sequence[float], std: Sequence[float]) -> Array:
    """Stretched to the input's size. They are mapped from a temporary file, so they may be larger than memory."""
    if not importlib.util.find_spec("PIL"):
        raise UnsupportedError("Reading images needs Pillow: pip install 'mslite-train[images]'.")
    axis, sample = _channel_axis(slot), slot.info.shape[1:]
    height, width = (size for at, size in enumerate(sample) if at != axis)
    channels = 1 if axis is None else sample[axis]
    for flag, numbers in (("--mean", mean), ("--std", std)):
        if len(numbers) not in (0, 1, channels) or not np.isfinite(numbers).all() or min(std, default=1) <= 0:
            raise InputError(
                f"{flag} takes one number, or one for each of the {channels} channel(s), and --std must be above 0. "
                f"Got {list(numbers)}."
            )
    byte_range = None if slot.info.dtype.kind == "f" else slot.bounds
    if byte_range and (mean or std):
        raise InputError(f"The input {slot.info.name!r} takes the pixels' bytes. Leave out --mean and --std.")
    dtype = np.int32 if byte_range else np.float32
    with tempfile.TemporaryFile() as file:
        for path in paths:
            pixels = _pixels(path, (height, width), channels)
            values = np.rint(255 * pixels) + byte_range[0] if byte_range else (pixels - (mean or 0)) / (std or 1)
            file.write(np.moveaxis(values, 2, axis or 0).astype(dtype).tobytes())
        file.flush()
        return np.memmap(file, dtype, "r", shape=(len(paths), *sample))
