"""Decodes image files with Pillow. Each is turned upright, put on a background if it is transparent, and resized."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mslite_train.data.folders import FileKind
from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array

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
# Pillow tries these in turn, and loads all its plugins at the first that is not one of its five commonest.
_FORMAT_NAMES = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
MODES = {1: "L", 3: "RGB"}  # Pillow's mode for each number of channels.
WHITE = 255
# A JPEG is decoded at a half, a quarter or an eighth of its size, as long as that is this many times the wanted one.
_MIN_DRAFT_RATIO = 2
_WHITE, _GRAY, _BLACK = 1.0, 0.5, 0.0
_MIN_CONTRAST = 0.2  # A color that is closer than this to the background vanishes on it.
_MAX_VANISHING_SHARE = 0.02  # This much of a picture's outline may vanish.
_WHITE_BY_PNG_MODE = {"1": 1, "L;2": 3, "L;4": 15}  # For gray pixels of 1, 2 and 4 bits, by Pillow's name for them.
_EXIF_ORIENTATION = 274
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
_TIFF_BITS_PER_SAMPLE = 258
_TIFF_PHOTOMETRIC = 262
_WHITE_IS_ZERO = 0  # A value of the photometric tag.


class ImageShape(NamedTuple):
    height: int
    width: int
    channels: int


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


def _is_sideways(image: Image.Image) -> bool:
    """Whether turning a JPEG upright swaps its sides. Another format may have to be decoded to tell."""
    return image.format in ("JPEG", "MPO") and image.getexif().get(_EXIF_ORIENTATION) in _SIDEWAYS_ORIENTATIONS


def _shrink_while_decoding(stored: Image.Image, shape: ImageShape) -> Image.Image:
    """Return a large JPEG at the wanted size, which takes a fraction of the time and memory, and any other as it is."""
    from PIL import Image

    width, height = (shape.height, shape.width) if _is_sideways(stored) else (shape.width, shape.height)
    full_size = stored.size
    draft = stored.draft(None, (_MIN_DRAFT_RATIO * width, _MIN_DRAFT_RATIO * height))
    if draft is None or stored.size == full_size:
        return stored
    _, box = draft  # The last row and column may be only partly inside the picture.
    return stored.resize((width, height), Image.Resampling.BILINEAR, box)


def _decode(stored: ImageFile.ImageFile, shape: ImageShape, *, in_full: bool) -> Image.Image:
    """Return the image upright and without transparency."""
    from PIL import ImageOps

    _scale_transparent_color(stored)
    tiff_tags: Any = getattr(stored, "tag_v2", {})
    is_16_bit_gray = stored.mode.startswith("I")
    image = stored if in_full else _shrink_while_decoding(stored, shape)
    image.load()
    is_upright = image.getexif().get(_EXIF_ORIENTATION, 1) == 1
    upright = image if is_upright else ImageOps.exif_transpose(image)  # A copy takes nearly as long as decoding.
    if is_16_bit_gray:
        return _to_float_gray(upright, tiff_tags)
    return _to_opaque_bytes(upright, MODES[shape.channels])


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


@contextlib.contextmanager
def _open(path: str) -> Iterator[ImageFile.ImageFile]:
    """Read an image's header, and report what goes wrong in the block as a fault of that file."""
    from PIL import Image, UnidentifiedImageError

    if not os.path.isfile(path) and os.path.exists(path):
        raise InputError(f"{path} is not a regular file.")
    with open(path, "rb") as file:
        try:
            stored = Image.open(file, formats=_FORMAT_NAMES)
            if stored.mode == "F" or (stored.mode == "I" and stored.format == "TIFF"):
                raise ValueError("it has signed or 32-bit pixels, whose range is unknown")
            yield stored
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = "it is damaged or of another format" if isinstance(error, UnidentifiedImageError) else error
            raise InputError(f"{path} cannot be read as an image: {reason}.") from None


def read_shape(path: str) -> ImageShape:
    """Return the shape of the upright image, from its header alone."""
    from PIL import Image

    with _open(path) as stored:
        height, width = stored.size if _is_sideways(stored) else stored.size[::-1]
        is_gray = Image.getmodebase(stored.mode) == "L"
        return ImageShape(height, width, 1 if is_gray else 3)


def read_pixels(path: str, shape: ImageShape, *, in_full: bool = False) -> Array:
    """Return an image in that shape: as bytes, or as floats from 0 to 1 if it is gray and has more than 8 bits.

    With `in_full`, even a large JPEG is decoded whole before it is resized.
    """
    from PIL import Image

    with _open(path) as stored:
        image = _decode(stored, shape, in_full=in_full)
        pixels = np.atleast_3d(np.asarray(image.resize((shape.width, shape.height), Image.Resampling.BILINEAR)))
    return pixels if pixels.shape == shape else pixels.repeat(shape.channels, -1)
