"""Resizing and sampling at computed places, as look-ups with weights."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from mslite_train.compiler.ir import INT, Array, Operand, Shape, Value, literal, require
from mslite_train.compiler.ops.functions import clip, modulo
from mslite_train.compiler.ops.indexing import gather_at
from mslite_train.compiler.ops.movement import expand, select, take_along, unsqueeze, view
from mslite_train.compiler.ops.pointwise import absolute, cast, floor, minimum, rint, where
from mslite_train.limits import MAX_TENSOR_BYTES


def _cubic(near: Any, far: Any, a: float) -> tuple[Any, Any]:
    """Keys's kernel, at a distance up to 1 and at one from 1 to 2."""
    return ((a + 2) * near - (a + 3)) * near * near + 1, (((far - 5) * far + 8) * far - 4) * a


def interpolate(x: Value, axis: int, places: Array, *, cubic: float | None, width: float, inside_only: bool) -> Value:
    """`x` at those fractional places along an axis, by a linear filter or a cubic one with that coefficient.

    A `width` above 1 stretches the filter, against aliasing. Taps past an end read the end, or with `inside_only` are
    left out.
    """
    reach, size = math.ceil((1 if cubic is None else 2) * width), x.shape[axis]
    taps = np.floor(places).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(taps - places[:, None]) / width
    if cubic is None:
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.select([distance <= 1, distance < 2], _cubic(distance, distance, cubic))
    weights *= (taps >= 0) & (taps < size) if inside_only else 1
    weights /= np.where((total := weights.sum(1, keepdims=True)) == 0, 1, total)
    shape = (-1, *[1] * (x.rank - axis - 1))
    terms = [
        gather_at(x, axis, column.clip(0, size - 1)) * literal(share.reshape(shape), x.dtype)
        for column, share in zip(taps.T, weights.T, strict=True)
        if share.any()
    ]
    return sum(terms[1:], terms[0])


def resized(x: Value, sizes: Shape, *, linear: bool, half_pixels: bool, corners: bool = False) -> Value:
    """As TensorFlow resizes an image whose channels are last."""
    for axis, size in enumerate(sizes, 1):
        require(0 < size <= MAX_TENSOR_BYTES // 64, f"it cannot resize to {sizes}")
        length = x.shape[axis]
        scale = np.float32(length - 1) / (size - 1) if corners and size > 1 else np.float32(length) / size
        places = (np.arange(size, dtype=np.float32) + np.float32(0.5 * half_pixels)) * np.float32(scale)
        if linear:
            x = interpolate(x, axis, places - 0.5 * half_pixels, cubic=None, width=1, inside_only=False)
        else:
            x = gather_at(x, axis, np.floor(places + 0.5 * corners).clip(0, length - 1))
    return x


def _inside(place: Value, size: int, padding: str, corners: bool) -> Value:
    """Where a place outside the image reads."""
    if padding == "zeros":
        return place
    if padding == "reflection":
        low, span = (0.0, size - 1.0) if corners else (-0.5, float(size))
        place = (span + low) - absolute(modulo(place - low, literal(2 * span or 1, place.dtype)) - span)
    return clip(place, 0, size - 1)


def _grid_taps(unit: Value, size: int, mode: str, padding: str, corners: bool) -> list[tuple[Value, Operand]]:
    """The whole places that a coordinate from -1 to 1 reads along an axis, and their weights."""
    place = (unit + 1) * ((size - 1) / 2) if corners else ((unit + 1) * size - 1) * 0.5
    place = place if mode == "cubic" else _inside(place, size, padding, corners)
    below = floor(place)
    share = place - below
    taps: list[tuple[Value, Operand]] = [(rint(place), 1.0)]
    if mode == "linear":
        taps = [(below, 1 - share), (below + 1, share)]
    elif mode == "cubic":
        (second, first), (third, fourth) = _cubic(share, share + 1, -0.75), _cubic(1 - share, 2 - share, -0.75)
        taps = [
            (_inside(below + n, size, padding, corners), w) for n, w in enumerate((first, second, third, fourth), -1)
        ]
    if padding == "zeros":
        taps = [(at, where(minimum(at > -0.5, at < size - 0.5), weight, 0.0)) for at, weight in taps]
    return [(cast(clip(at, 0, size - 1), dtype=INT), weight) for at, weight in taps]


def grid_sample(x: Value, grid: Value, mode: str, padding: str, *, corners: bool) -> Value:
    """As PyTorch's, with channels last. The grid's last axis lists the coordinates from the last axis to the first."""
    rows, *image, channels = x.shape
    pixels = view(x, rows, -1, channels)
    axes = [_grid_taps(select(grid, -1, len(image) - 1 - at), n, mode, padding, corners) for at, n in enumerate(image)]
    terms = []
    for taps in itertools.product(*axes):
        places, weight = literal(0, INT), literal(1, x.dtype)
        for size, (place, share) in zip(image, taps, strict=True):
            places, weight = places * size + place, weight * share
        each = expand(view(places, rows, -1, 1), (rows, places.size // rows, channels))
        terms.append(view(take_along(pixels, each, axes=(1,)), *places.shape, channels) * unsqueeze(weight, -1))
    return sum(terms[1:], terms[0])
