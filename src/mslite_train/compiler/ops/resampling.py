"""Sampling along an axis and on a grid, as weighted sums of gathers. A tap is one of the pixels that a sample reads."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mslite_train.compiler.ir import INT, Array, Operand, Value, literal, require
from mslite_train.compiler.ir.sizes import exact_quotient, is_dynamic, larger
from mslite_train.compiler.ops.functions import clip
from mslite_train.compiler.ops.indexing import gather_at
from mslite_train.compiler.ops.lookups import take, take_along
from mslite_train.compiler.ops.movement import expand, select, unsqueeze, view
from mslite_train.compiler.ops.pointwise import absolute, cast, floor, maximum, minimum, rint, where
from mslite_train.compiler.ops.reductions import shape_along
from mslite_train.compiler.ops.sizes import arange

_PYTORCH_CUBIC_COEFFICIENT = -0.75


def _cubic_weights(near: Any, far: Any, a: float) -> tuple[Any, Any]:
    """Evaluate Keys's cubic kernel at a distance up to 1 and at one from 1 to 2. They may be arrays or Values."""
    return ((a + 2) * near - (a + 3)) * near * near + 1, (((far - 5) * far + 8) * far - 4) * a


def interpolate(
    x: Value, axis: int, positions: Array, *, cubic: float | None, width: float, inside_only: bool
) -> Value:
    """Sample `x` at constant, fractional positions along an axis.

    The filter is linear, or cubic with the coefficient `cubic`. A `width` above 1 stretches it, for antialiasing.
    A tap outside the axis reads the nearest end, or with `inside_only` gets no weight.
    """
    size = x.shape[axis]
    radius = math.ceil((1 if cubic is None else 2) * width)
    taps = np.floor(positions).astype(int)[:, None] + np.arange(1 - radius, radius + 1)
    distance = np.abs(taps - positions[:, None]) / width
    if cubic is None:
        weights = np.maximum(1 - distance, 0)
    else:
        weights = np.select([distance <= 1, distance < 2], _cubic_weights(distance, distance, cubic))
    if inside_only:
        weights *= (taps >= 0) & (taps < size)
    totals = weights.sum(1, keepdims=True)
    weights /= np.where(totals == 0, 1, totals)
    terms = [
        gather_at(x, axis, indices.clip(0, size - 1)) * literal(tap_weights.reshape(shape_along(axis, x.rank)), x.dtype)
        for indices, tap_weights in zip(taps.T, weights.T, strict=True)
        if tap_weights.any()
    ]
    return sum(terms[1:], terms[0])


class Positions(NamedTuple):
    """Where each of `count` outputs reads an axis: output i at `(slope * i + offset) / denominator`.

    All four may be dynamic sizes. Integer arithmetic finds the same pixels at every size, in every runtime.
    """

    count: int  # type: ignore[assignment]
    slope: int
    offset: int
    denominator: int

    @staticmethod
    def for_scale(count: int, outputs: int, inputs: int, *, half_pixels: bool) -> Positions:
        """The scale is `outputs / inputs`. With `half_pixels`, it applies to the pixels' centres."""
        if (factor := exact_quotient(outputs, inputs)) is not None:
            outputs, inputs = factor, 1
        elif (factor := exact_quotient(inputs, outputs)) is not None:
            outputs, inputs = 1, factor
        if half_pixels:
            return Positions(count, 2 * inputs, inputs - outputs, 2 * outputs)
        return Positions(count, inputs, 0, outputs)

    @staticmethod
    def for_corners(count: int, length: int) -> Positions:
        """The first and the last output lie on the first and the last pixel."""
        return Positions(count, length - 1, 0, larger(count - 1, 1))

    def shifted(self, halves: int, *, exclusive: bool = False) -> Positions:
        """Return the positions plus `halves / 2`. With `exclusive`, one that is then an integer lies just below it."""
        offset = 2 * self.offset + halves * self.denominator - int(exclusive)
        return Positions(self.count, 2 * self.slope, offset, 2 * self.denominator)

    def numerators(self) -> Value:
        if is_dynamic(self.slope):
            require(self.slope * self.count < 2**30, "its positions do not fit 32-bit integers")
        return arange(self.count) * self.slope + self.offset


def sample_nearest(x: Value, axis: int, positions: Positions) -> Value:
    """Read `x` along an axis at the positions, rounded down. One outside the axis reads the nearest end."""
    indices = minimum(maximum(positions.numerators(), 0) / positions.denominator, x.shape[axis] - 1)
    return take(x, indices, axes=(axis,), frozen=None)


def sample_smoothly(x: Value, axis: int, positions: Positions, *, cubic: float | None) -> Value:
    """Like `interpolate`, without antialiasing, for positions that depend on dynamic sizes. None is below -1."""
    numerators = positions.numerators() + positions.denominator  # Now they are positive, and division rounds down.
    above = numerators / positions.denominator
    fraction = cast(numerators - above * positions.denominator, dtype=x.dtype) / positions.denominator
    if cubic is None:
        weights = {-1: 1 - fraction, 0: fraction}
    else:
        second, first = _cubic_weights(fraction, fraction + 1, cubic)
        third, fourth = _cubic_weights(1 - fraction, 2 - fraction, cubic)
        weights = {-2: first, -1: second, 0: third, 1: fourth}
    terms = []
    for shift, weight in weights.items():
        indices = minimum(maximum(above + shift, 0), x.shape[axis] - 1)
        terms.append(take(x, indices, axes=(axis,), frozen=None) * view(weight, *shape_along(axis, x.rank)))
    return sum(terms[1:], terms[0])


def _wrap(position: Value, period: float) -> Value:
    """Return `position % period`. The kernels of these operators are far faster than that of a remainder."""
    return position - floor(position / period) * period


def _apply_padding_mode(position: Value, size: int, padding: str, corners: bool) -> Value:
    """Move a position outside the image to where the padding mode reads. "zeros" and "wrap" go by each tap."""
    if padding in ("zeros", "wrap"):
        return position
    if padding == "reflection":
        low, span = (0.0, size - 1.0) if corners else (-0.5, float(size))
        shifted = position - low
        position = (span + low) - absolute(_wrap(shifted, 2 * span if span else 1.0) - span)
    return clip(position, 0, size - 1)


def _grid_taps(position: Value, size: int, mode: str, padding: str, corners: bool) -> list[tuple[Value, Operand]]:
    """Return the index and the weight of each tap along one axis."""
    if mode != "cubic":  # The cubic mode pads each tap instead.
        position = _apply_padding_mode(position, size, padding, corners)
    below = floor(position)
    fraction = position - below
    taps: list[tuple[Value, Operand]]
    if mode == "linear":
        taps = [(below, 1 - fraction), (below + 1, fraction)]
    elif mode == "cubic":
        second, first = _cubic_weights(fraction, fraction + 1, _PYTORCH_CUBIC_COEFFICIENT)
        third, fourth = _cubic_weights(1 - fraction, 2 - fraction, _PYTORCH_CUBIC_COEFFICIENT)
        taps = [
            (_apply_padding_mode(below + offset, size, padding, corners), weight)
            for offset, weight in enumerate((first, second, third, fourth), start=-1)
        ]
    else:
        taps = [(rint(position), 1.0)]
    if padding == "zeros":
        taps = [(tap, where(minimum(tap > -0.5, tap < size - 0.5), weight, 0.0)) for tap, weight in taps]
    if padding == "wrap":  # The half keeps the division's rounding away from the period's ends.
        taps = [(_wrap(tap + 0.5, float(size)) - 0.5, weight) for tap, weight in taps]
    return [(cast(clip(tap, 0, size - 1), dtype=INT), weight) for tap, weight in taps]


def grid_sample(x: Value, grid: Value, mode: str, padding: str, *, corners: bool) -> Value:
    """PyTorch's `grid_sample`, with channels last. The grid lists its coordinates from the last axis to the first."""
    positions = []
    for axis, size in enumerate(x.shape[1:-1]):
        shifted = select(grid, -1, x.rank - 3 - axis) + 1
        positions.append(shifted * ((size - 1) / 2) if corners else (shifted * size - 1) * 0.5)
    return sample_pixels(x, positions, mode, padding, corners=corners)


def sample_pixels(
    x: Value,
    positions: Sequence[Value],
    mode: str,
    padding: str,
    *,
    corners: bool = False,
    spread: Callable[[Value], Value] = lambda weights: weights,
) -> Value:
    """Read images with their channels last at fractional positions, which are in pixels.

    `positions` has those along each axis, in shapes that broadcast to the result's without its channels. `mode` and
    `padding` are as in `grid_sample`, and the padding may also be "wrap". `spread` may repeat the weights of a
    tap for each channel, where that is faster than broadcasting them.
    """
    batch_size, *image, channels = x.shape
    pixels = view(x, batch_size, -1, channels)
    taps_by_axis = [
        _grid_taps(position, size, mode, padding, corners) for position, size in zip(positions, image, strict=True)
    ]
    terms = []
    for taps in itertools.product(*taps_by_axis):
        offsets = literal(0, INT)
        weight = literal(1, x.dtype)
        for size, (index, axis_weight) in zip(image, taps, strict=True):
            offsets = offsets * size + index
            weight = weight * axis_weight
        indices = expand(view(offsets, batch_size, -1, 1), (batch_size, offsets.size // batch_size, channels))
        sampled = view(take_along(pixels, indices, axes=(1,)), *offsets.shape, channels)
        terms.append(sampled * spread(unsqueeze(weight, -1)))
    return sum(terms[1:], terms[0])
