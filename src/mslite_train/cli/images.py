"""Reading images with Pillow, into the layout that a model takes."""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from mslite_train.arguments import listing
from mslite_train.errors import InputError, UnsupportedError
from mslite_train.runtime.arrays import Array, TensorInfo

_FORMATS = {
    ".bmp": "BMP", ".gif": "GIF", ".jfif": "JPEG", ".jpeg": "JPEG", ".jpg": "JPEG", ".pbm": "PPM", ".pgm": "PPM",
    ".png": "PNG", ".ppm": "PPM", ".tif": "TIFF", ".tiff": "TIFF", ".webp": "WEBP",
}  # fmt: skip
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_MODES = {1: "L", 3: "RGB"}


def is_image(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _FORMATS


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _CLUTTER


def _refuse(error: OSError) -> None:
    raise error


def images_in(folder: str) -> list[str]:
    """At any depth, in the order of their paths."""
    files, seen = list[str](), set[str]()
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            raise InputError(f"{parent} is a link to {real}, which was read already. Remove the link.")
        seen.add(real)
        folders[:] = filter(_is_shown, folders)
        files += [os.path.join(parent, name) for name in names if _is_shown(name)]
    if not (images := sorted(filter(is_image, files))):
        raise InputError(f"{folder} has no images. Their names end in {', '.join(_FORMATS)}.")
    if others := sorted(set(files) - set(images)):
        warnings.warn(f"{len(others)} file(s) are left out, as they are no images: {listing(others, 3)}.", stacklevel=1)
    return images


def labelled_images(folder: str) -> tuple[list[str], list[str]]:
    """The files and their subfolders' names. The order is mixed, so that its last part has every class."""
    files = images_in(folder)
    parts = [os.path.relpath(path, folder).split(os.sep) for path in files]
    if loose := [path for path, part in zip(files, parts, strict=True) if len(part) == 1]:
        raise InputError(f"{loose[0]} has no class. Put each image of {folder} in a subfolder named for its class.")
    order = np.random.RandomState(0).permutation(len(files))
    return [files[at] for at in order], [parts[at][0] for at in order]


def _channel_axis(info: TensorInfo) -> int | None:
    """Within one sample. None for a gray image without one."""
    sizes = info.shape[1:]
    found = [axis for axis in (0, 2) if len(sizes) == 3 and sizes[axis] in _MODES]
    if info.dtype.kind != "f" or not (len(sizes) == 2 or len(found) == 1):
        raise InputError(
            f"The input {info.name!r} is {info.dtype}{list(info.shape)}, and an image needs floats with a height, "
            "a width, and 1 or 3 channels before or after them. Pass arrays instead."
        )
    return found[0] if found else None


def _pixels(pillow: ModuleType, path: str, size: tuple[int, int], channels: int) -> Array:
    """From 0 to 1, with the channels last."""
    from PIL import ImageOps

    if not os.path.isfile(path) and os.path.exists(path):
        raise InputError(f"{path} is not a regular file.")
    with open(path, "rb") as file:
        try:
            image = ImageOps.exif_transpose(pillow.open(file, formats=sorted(set(_FORMATS.values()))))
            deep = image.mode.startswith("I;16") or (image.mode == "I" and not path.lower().endswith((".tif", ".tiff")))
            if image.mode in ("I", "F") and not deep:
                raise ValueError("it has 32 bits a pixel, whose range is unknown")
            if deep:  # Pillow would clip 16 bits to 8.
                image = pillow.fromarray(np.asarray(image, np.float32))
            else:
                image = (image.convert("RGBA") if image.mode == "P" else image).convert(_MODES[channels])
            pixels = np.asarray(image.resize(size[::-1], pillow.Resampling.BILINEAR), np.float32)
        except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
            why = "it is damaged or of another format" if isinstance(error, pillow.UnidentifiedImageError) else error
            raise InputError(f"{path} cannot be read as an image: {why}.") from None
    return np.broadcast_to(np.atleast_3d(pixels / (65535 if deep else 255)), (*size, channels))


def read_images(paths: Sequence[str], info: TensorInfo, mean: Sequence[float], std: Sequence[float]) -> Array:
    """Stretched to the input's size. They are mapped from a temporary file, so they may be larger than memory."""
    try:
        from PIL import Image
    except ImportError:
        raise UnsupportedError("Reading images needs Pillow: pip install 'mslite-train[images]'.") from None
    axis, sample = _channel_axis(info), info.shape[1:]
    height, width = (size for at, size in enumerate(sample) if at != axis)
    channels = 1 if axis is None else sample[axis]
    for flag, numbers in (("--mean", mean), ("--std", std)):
        if len(numbers) not in (0, 1, channels) or not np.isfinite(numbers).all() or min(std, default=1) <= 0:
            raise InputError(
                f"{flag} takes one number, or one for each of the {channels} channel(s), and --std must be above 0. "
                f"Got {list(numbers)}."
            )
    with tempfile.TemporaryFile() as file:
        for path in paths:
            pixels = (_pixels(Image, path, (height, width), channels) - (mean or 0)) / (std or 1)
            file.write(np.moveaxis(pixels, 2, axis or 0).astype(np.float32).tobytes())
        file.flush()
        return np.memmap(file, np.float32, "r", shape=(len(paths), *sample))
