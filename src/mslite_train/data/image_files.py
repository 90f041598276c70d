"""Reads image files with Pillow into the array that a model's input takes.

Each image is turned upright, put on a background if it has transparent parts, resized, and normalized.
"""

from __future__ import annotations

import importlib.util
import os
import tempfile
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from mslite_train.data.folders import FileKind
from mslite_train.errors import InputError, Option, UnsupportedError
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.system import mapped
from mslite_train.system.files import folder_on_disk

if TYPE_CHECKING:
    from PIL import Image, ImageFile

# Pillow's name for the format of each suffix.
FORMATS = {
    ".bmp": "BMP", ".gif": "GIF", ".jfif": "JPEG", ".jpeg": "JPEG", ".jpg": "JPEG", ".pbm": "PPM", ".pgm": "PPM",
    ".png": "PNG", ".pnm": "PPM", ".ppm": "PPM", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
IMAGE_FILES = FileKind(
    "image", tuple(FORMATS), (".avif", ".dcm", ".heic", ".heif", ".j2k", ".jp2", ".jxl", ".tga"), "JPEG or PNG"
)
_MODES = {1: "L", 3: "RGB"}  # Pillow's mode for each number of channels.
_BYTE_RANGES = ((0, 255), (-128, 127))
_WHITE, _GRAY, _BLACK = 1.0, 0.5, 0.0
_MIN_CONTRAST = 0.2  # A color that is closer than this to the background vanishes on it.
_MAX_VANISHING_SHARE = 0.02  # This much of a picture's outline may vanish.
_WHITE_BY_PNG_MODE = {"1": 1, "L;2": 3, "L;4": 15}  # For gray pixels of 1, 2 and 4 bits, by Pillow's name for them.
_EXIF_ORIENTATION = 274
_TIFF_BITS_PER_SAMPLE = 258
_TIFF_PHOTOMETRIC = 262
_WHITE_IS_ZERO = 0  # A value of the photometric tag.


def _channel_axis(slot: InputSpec) -> int | None:
    """Return the channel axis within one sample, or None for a gray image that has none. Refuses other inputs."""
    info = slot.info
    sample_shape = info.shape[1:]
    if info.dtype.kind == "f" or slot.bounds in _BYTE_RANGES:
        if len(sample_shape) == 2:
            return None
        if len(sample_shape) == 3:
            candidates = [axis for axis in (0, 2) if sample_shape[axis] in _MODES]
            if len(candidates) == 1:
                return candidates[0]
    raise InputError(
        f"The input {info.name!r} is {info.dtype}{list(info.shape)}, and an image needs floats or bytes with a "
        "height, a width, and 1 or 3 channels before or after them. Pass arrays instead."
    )


def _choose_background(colors: Array, opacity: Array) -> float:
    """Return white, or black if the picture's outline would vanish on white, or gray if it would vanish on both."""
    # The outline is the pixels that are not fully opaque, and their four neighbors. Each counts by its opacity.
    clear = np.pad(opacity < 1, 1)
    is_outline = clear[1:-1, 1:-1] | clear[:-2, 1:-1] | clear[2:, 1:-1] | clear[1:-1, :-2] | clear[1:-1, 2:]
    outline_colors = colors[is_outline]
    weights = opacity[is_outline]
    tolerance = _MAX_VANISHING_SHARE * weights.sum()
    if weights[outline_colors.min(1) > 1 - _MIN_CONTRAST].sum() <= tolerance:
        return _WHITE
    if weights[outline_colors.max(1) < _MIN_CONTRAST].sum() <= tolerance:
        return _BLACK
    return _GRAY


def _blend_with_background(colors: Array, opacity: Array) -> Array:
    """Return the colors with their transparency filled in. All values are from 0 to 1, and channels come last."""
    if not opacity.any() and np.ptp(colors, axis=(0, 1)).any():
        return colors  # Some programs leave the alpha channel at 0, and mean no transparency.
    background = _choose_background(colors, opacity)
    blended: Array = (colors - background) * opacity[..., None] + background
    return blended


def _decode(file: BinaryIO, mode: str) -> tuple[Image.Image, int]:
    """Return the image upright and without transparency, and the value that white has in it."""
    from PIL import Image, ImageOps

    stored = Image.open(file, formats=sorted(set(FORMATS.values())))
    _scale_transparent_color(stored)
    tiff_tags: Any = getattr(stored, "tag_v2", {})
    is_16_bit_gray = stored.mode.startswith("I;16") or (stored.mode == "I" and stored.format != "TIFF")
    if stored.mode in ("I", "F") and not is_16_bit_gray:
        raise ValueError("it has signed or 32-bit pixels, whose range is unknown")
    stored.load()
    is_upright = stored.getexif().get(_EXIF_ORIENTATION, 1) == 1
    upright = stored if is_upright else ImageOps.exif_transpose(stored)  # A copy takes nearly as long as decoding.
    if is_16_bit_gray:
        return _to_float_gray(upright, tiff_tags), 1
    return _to_opaque_bytes(upright, mode), 255


def _to_float_gray(image: Image.Image, tiff_tags: Any) -> Image.Image:
    """Scale a gray image of up to 16 bits to floats from 0 to 1. Pillow's own conversion would clip it to 8 bits."""
    from PIL import Image

    values = np.asarray(image, np.float32)
    bits = tiff_tags.get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
    gray = values / (2**bits - 1)
    if tiff_tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
        gray = 1 - gray
    if "transparency" in image.info:
        opacity = (values != image.info["transparency"]).astype(np.float32)
        gray = _blend_with_background(gray[..., None], opacity)[..., 0]
    return Image.fromarray(gray)


def _to_opaque_bytes(image: Image.Image, mode: str) -> Image.Image:
    from PIL import Image

    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    if alpha.getextrema()[0] == 255:  # No pixel is transparent after all.
        return image.convert(mode)
    colors = np.atleast_3d(np.asarray(image.convert(mode), np.float32)) / 255
    opacity = np.asarray(alpha, np.float32) / 255
    pixels = np.rint(255 * _blend_with_background(colors, opacity)).astype(np.uint8)
    return Image.fromarray(pixels if mode == "RGB" else pixels[..., 0])


def _scale_transparent_color(image: ImageFile.ImageFile) -> None:
    """Scale the color that stands for transparency in a PNG to 8 bits. Pillow does that only for the pixels."""
    if image.format != "PNG" or "transparency" not in image.info or not image.tile:
        return
    color = image.info["transparency"]
    _, _, _, stored_mode = image.tile[0]
    if stored_mode == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in color)
    elif stored_mode in _WHITE_BY_PNG_MODE and color <= _WHITE_BY_PNG_MODE[stored_mode]:
        image.info["transparency"] = color * 255 // _WHITE_BY_PNG_MODE[stored_mode]


def _read_pixels(path: str, height: int, width: int, channels: int) -> Array:
    """Return one image as an array of the shape (height, width, channels), with values from 0 to 1."""
    from PIL import Image, UnidentifiedImageError

    if not os.path.isfile(path) and os.path.exists(path):
        raise InputError(f"{path} is not a regular file.")
    with open(path, "rb") as file:
        try:
            image, white = _decode(file, _MODES[channels])
            pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR), np.float32)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "it is damaged or of another format" if isinstance(error, UnidentifiedImageError) else error
            raise InputError(f"{path} cannot be read as an image: {reason}.") from None
    return np.broadcast_to(np.atleast_3d(pixels / white), (height, width, channels))


def _check_normalization(mean: Sequence[float], std: Sequence[float], channels: int) -> None:
    for flag, numbers in ((Option.MEAN, mean), (Option.STD, std)):
        if len(numbers) not in (0, 1, channels) or not np.isfinite(numbers).all() or min(std, default=1) <= 0:
            raise InputError(
                f"{flag} takes one number, or one for each of the {channels} channel(s), and {Option.STD} must be "
                f"above 0. Got {list(numbers)}."
            )


def read_images(paths: Sequence[str], slot: InputSpec, mean: Sequence[float], std: Sequence[float]) -> Array:
    """Return the images as one array for the input `slot`, stretched to its size and in its layout.

    A float input gets values from 0 to 1, less `mean` and divided by `std`. An integer input gets the pixels' bytes.
    The array is mapped from a temporary file, so it may be larger than memory.
    """
    if not importlib.util.find_spec("PIL"):
        raise UnsupportedError("Reading images needs Pillow: pip install 'mslite-train[images]'.")
    channel_axis = _channel_axis(slot)
    sample_shape = slot.info.shape[1:]
    height, width = (size for axis, size in enumerate(sample_shape) if axis != channel_axis)
    channels = 1 if channel_axis is None else sample_shape[channel_axis]
    _check_normalization(mean, std, channels)
    byte_range = None if slot.info.dtype.kind == "f" else slot.bounds
    if byte_range and (mean or std):
        raise InputError(
            f"The input {slot.info.name!r} takes the pixels' bytes. Leave out {Option.MEAN} and {Option.STD}."
        )
    dtype = np.int32 if byte_range else np.float32
    with tempfile.TemporaryFile(dir=folder_on_disk()) as file:
        for path in paths:
            pixels = _read_pixels(path, height, width, channels)
            values = np.rint(255 * pixels) + byte_range[0] if byte_range else (pixels - (mean or 0)) / (std or 1)
            file.write(np.moveaxis(values, -1, channel_axis or 0).astype(dtype).tobytes())
        file.flush()
        array = np.memmap(file, dtype, "r", shape=(len(paths), *sample_shape))
    mapped.release_as_read(array)
    return array
