"""Decodes each of a list of images once, and keeps its pixels in a temporary file for later epochs."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from mslite_train.data.image_files import WHITE, ImageShape, read_pixels
from mslite_train.runtime.arrays import Array
from mslite_train.system.files import folder_on_disk


class ImageCache:
    """The pixels of `files` at one size. Without `keeps_pixels`, each read decodes them again.

    An image has a fixed place in the file, and is marked once it is all there. So threads and forked processes need no
    lock: at worst, two of them write the same bytes.
    """

    def __init__(self, files: Sequence[str], shape: ImageShape, *, keeps_pixels: bool) -> None:
        self._files = files
        self._shape = shape
        self._size = math.prod(shape)
        self._dtypes: list[np.dtype[np.generic] | None] = [None] * len(files)  # None until the image is in the file.
        self._descriptor = None
        if keeps_pixels:
            with tempfile.TemporaryFile(dir=folder_on_disk()) as file:
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)

    def read(self, positions: Array) -> Array:
        """Return those images with channels last, from 0 to 255. They are bytes, unless one has more than 8 bits."""
        images = np.empty((len(positions), *self._shape), np.uint8)
        for row, position in enumerate(positions.tolist()):
            pixels = self._pixels(position)
            if pixels.itemsize > images.itemsize:
                images = images.astype(pixels.dtype)
            images[row] = pixels
        return images

    def _offset(self, position: int, itemsize: int) -> int:
        """The few images that are floats lie behind all those that are bytes. The holes take no room."""
        start = 0 if itemsize == 1 else len(self._files) * self._size
        return start + position * self._size * itemsize

    def _pixels(self, position: int) -> Array:
        dtype = self._dtypes[position]
        if self._descriptor is not None and dtype is not None:
            data = os.pread(self._descriptor, self._size * dtype.itemsize, self._offset(position, dtype.itemsize))
            return np.ndarray(self._shape, dtype, data)
        pixels = read_pixels(self._files[position], self._shape)
        if pixels.dtype.kind == "f":
            pixels = pixels * WHITE
        if self._descriptor is not None:
            with contextlib.suppress(OSError):  # On a full disk, the image is decoded again in each epoch.
                offset = self._offset(position, pixels.itemsize)
                if os.pwrite(self._descriptor, pixels.tobytes(), offset) == pixels.nbytes:
                    self._dtypes[position] = pixels.dtype
        return pixels
