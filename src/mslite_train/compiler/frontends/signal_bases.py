"""Recognizes the constants of signal processing by their values: Fourier bases, mel filter banks and windows.

Audio models compute their spectrograms with ordinary convolutions and matmuls, so in a file these constants look like
weights. Training must not change them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mslite_train.compiler.ir import Array

# The test for sinusoids looks at no more of a matrix than this.
_SAMPLED_ROWS = 48
_SAMPLED_COLUMNS = 24
_MIN_FITTING_SHARE = 0.4  # Of the pairs of neighbouring rows.
_NOISE = 1e-6


class _Window(NamedTuple):
    """A window function: the sum of `coefficients[k] * cos(k * angle)`, raised to `power`."""

    coefficients: tuple[float, ...]
    power: float = 1.0


_HANN = (0.5, -0.5)
_HAMMING = (0.54, -0.46)
_BLACKMAN = (0.42, -0.5, 0.08)
_WINDOWS = (_Window(_HANN), _Window(_HANN, 0.5), _Window(_HANN, 0.85), _Window(_HAMMING), _Window(_BLACKMAN))


def is_signal_basis(array: Array, tolerance: float) -> bool:
    """Whether `array` is a Fourier or cosine basis, a filter bank or a window, up to that relative error."""
    array = np.squeeze(array)
    if array.ndim < 2:
        return _is_window(array, tolerance)
    # Every second row is tried too, since a basis may interleave its cosines and sines.
    return any(
        _has_sinusoids(matrix, tolerance) or _has_sinusoids(matrix[::2], tolerance) or _is_filter_bank(matrix)
        for matrix in _matrix_views(array)
    )


def _matrix_views(array: Array) -> Iterator[Array]:
    """Yield the ways to read `array` as a matrix. Formats and layers differ on which end has the frequencies."""
    first_axis_apart = (len(array), array.size // len(array))
    last_axis_apart = (array.size // array.shape[-1], array.shape[-1])
    for shape in dict.fromkeys([first_axis_apart, last_axis_apart]):
        matrix = array.reshape(shape)
        yield matrix
        yield matrix.T


def _has_sinusoids(matrix: Array, tolerance: float) -> bool:
    """Whether the rows are sinusoids of evenly spaced frequencies, under any window.

    Each column r then has r[k - 1] + r[k + 1] = 2 cos(a) r[k], with an angle a of its own. That fails for the few rows
    where cosines end and sines begin, or that have another scale.
    """
    height, width = matrix.shape
    if height < 5 or width < 4:
        return False
    column_count = min(width, _SAMPLED_COLUMNS)
    columns = np.arange(column_count) * (width - 1) // (column_count - 1)
    sample = matrix[:_SAMPLED_ROWS, columns].astype(np.float64)
    middle = sample[1:-1]
    neighbour_sum = sample[:-2] + sample[2:]

    # Two rows in turn give the same cosines if these cross products are equal.
    errors = np.abs(neighbour_sum[:-1] * middle[1:] - neighbour_sum[1:] * middle[:-1]).sum(1)
    row_energy = np.square(sample).sum(1)
    fits = errors < tolerance * (row_energy[1:-2] + row_energy[2:-1])
    if fits.sum() < max(_MIN_FITTING_SHARE * len(fits), 2):
        return False

    # Estimate cos(a) by least squares, in the columns that the window has not faded out.
    middle = middle[:-1][fits]
    neighbour_sum = neighbour_sum[:-1][fits]
    column_energy = np.square(middle).sum(0)
    is_strong = column_energy > 0.01 * column_energy.max()
    cosines = (middle * neighbour_sum).sum(0)[is_strong] / (2 * column_energy[is_strong])
    # Constant and smooth weights also fit, but with one angle for all columns.
    return bool(is_strong.any() and np.ptp(cosines) > 0.25 and np.abs(cosines).max() < 1.1)


def _is_filter_bank(bands: Array) -> bool:
    """Whether the rows are overlapping triangles, as on the mel scale: each bin feeds two neighbours at most."""
    bin_count = bands.shape[1]
    if not 3 <= len(bands) <= bin_count:
        return False
    middle_bin = bands[:, bin_count // 2]  # One column rules out most weights cheaply.
    if middle_bin.min() < -_NOISE or np.count_nonzero(middle_bin > _NOISE) > 2:
        return False
    noise = _NOISE * bands.max()
    if bands.min() < -noise:
        return False
    is_used = bands > noise
    bands_per_bin = is_used.sum(0)
    feeds_neighbours = (is_used[1:] & is_used[:-1]).any(0)
    if bands_per_bin.max() > 2 or not np.array_equal(feeds_neighbours, bands_per_bin == 2):
        return False
    # The bands rise with the bins. They start again if the matrix also adds the squares of real and imaginary parts.
    lowest_band = is_used.argmax(0)[bands_per_bin > 0]
    restarts = np.count_nonzero(np.diff(lowest_band) < 0)
    return bool(restarts <= 1 and feeds_neighbours.sum() >= max(np.count_nonzero(bands_per_bin) / 3, 4))


def _is_window(vector: Array, tolerance: float) -> bool:
    size = vector.size
    # All these windows start near 0 and are near 1 in the middle.
    if size < 8 or not -_NOISE <= vector[0] < 0.1 or not 0.85 < vector[size // 2] < 1.01:
        return False
    for period in (size, size - 1):  # A window is periodic or symmetric.
        angles = 2 * np.pi * np.arange(size) / period
        for coefficients, power in _WINDOWS:
            window = np.cos(np.outer(angles, range(len(coefficients)))) @ coefficients
            if np.allclose(vector, np.abs(window) ** power, rtol=0, atol=tolerance):
                return True
    return False
