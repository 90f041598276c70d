"""The composite for a short-time Fourier transform, with its magnitudes and their bands, such as mel bands.

Its inputs are the signals, with time along their last axis, the window, and an optional matrix of the shape
(bins, bands). A frame is as long as the window. The signals are not padded. Its attributes:

- `length`: that of the transform. Zeros are appended to a shorter frame. There are `length // 2 + 1` bins.
- `stride`: the distance between two frames.
- `power`: the exponent of the magnitudes. The result has the shape (..., frames, bins or bands). With 0 it is the
  complex numbers themselves, in the shape (..., frames, bins, 2).
"""

from __future__ import annotations

import math

import numpy as np

from mslite_train.compiler.ir import FLOAT, Array, DType, Shape, Value, literal, require
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.ops.composites import composite, if_given, or_empty
from mslite_train.compiler.ops.contractions import numpy_matmul
from mslite_train.compiler.ops.functions import constant_power, reduce
from mslite_train.compiler.ops.indexing import gather_at
from mslite_train.compiler.ops.lookups import take
from mslite_train.compiler.ops.movement import move_axis, narrow, pad_or_crop, permute, unsqueeze, view
from mslite_train.compiler.ops.pointwise import square
from mslite_train.compiler.ops.reductions import reduce_sum
from mslite_train.compiler.ops.sizes import arange
from mslite_train.limits import MAX_FOURIER_BASIS_ELEMENTS

_MIN_BLOCK = 16  # Copying fewer samples at a time is slow, and takes a large table of indices.
_MAX_LENGTH_IN_ONE_STAGE = 64


def split_into_frames(x: Value, size: int, stride: int) -> Value:
    """Return the frames of signals, in the shape (..., frames, size). They are gathered in blocks of samples."""
    *leading, samples = x.shape
    count = (samples - size) // stride + 1
    x = narrow(x, -1, 0, (count - 1) * stride + size)
    if count == 1:
        return unsqueeze(x, -2)
    common = math.gcd(size, stride)
    block = common if common >= _MIN_BLOCK else stride
    blocks_per_frame = -(-size // block)
    x = pad_or_crop(x, {x.rank - 1: (0, blocks_per_frame * block - size)})
    blocks = view(x, *leading, (count - 1) * (stride // block) + blocks_per_frame, block)
    indices = unsqueeze(arange(count) * (stride // block), 1) + arange(blocks_per_frame)
    frames = view(take(blocks, view(indices, -1), axes=(len(leading),)), *leading, count, blocks_per_frame * block)
    return narrow(frames, -1, 0, size)


def windowed_frames(x: Value, window: Value, length: int, stride: int) -> Value:
    """Return what a spectrogram transforms, in the shape (..., frames, length)."""
    frames = split_into_frames(x, window.size, stride) * window
    return pad_or_crop(frames, {frames.rank - 1: (0, length - window.size)})


def in_bands(magnitudes: Value, bands: Value) -> Value:
    """Apply a spectrogram's optional bands to magnitudes that have the bins along their last axis."""
    return numpy_matmul(magnitudes, bands) if if_given(bands) else magnitudes


def _basis_elements(rows: int, columns: int) -> int:
    """Return how many numbers the matrices of both stages have."""
    return (rows + 2) * (rows + 2 * columns**2)


def _grid_of(length: int) -> tuple[int, int]:
    """Return the rows and columns in which a frame is laid out, so that the two stages multiply the least."""
    divisors = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
    columns = min(divisors, key=lambda n: length // n + 2 * n) if length > _MAX_LENGTH_IN_ONE_STAGE else 1
    return length // columns, columns


def _phases(products: Array, length: int) -> Array:
    return np.asarray(np.exp(-2j * np.pi * (products % length) / length))


def _transform(frames: Value) -> tuple[Value, Array]:
    """Return the Fourier transforms of the columns of `frames`, by one step of Cooley and Tukey's algorithm.

    With a frame laid out in rows and columns, the first stage transforms the columns, and the second the rows. Half of
    the rows suffice, since a real signal's other bins are conjugates. The result has the shape (rows that are kept,
    2, columns, frames), and comes with the position of each bin among those rows and columns.
    """
    length, count = frames.shape
    rows, columns = _grid_of(length)
    kept = np.arange(rows // 2 + 1)
    first = _phases(np.outer(kept, np.arange(rows)), rows)
    first_basis = np.stack([first.real, first.imag], 1).reshape(-1, rows)
    result = numpy_matmul(literal(first_basis, FLOAT), view(frames, rows, columns * count))
    if columns > 1:
        frequencies = (kept[:, None] + rows * np.arange(columns))[..., None]
        second = _phases(frequencies * np.arange(columns), length).astype(np.complex64)
        signs = np.where(frequencies > length // 2, -1, 1).astype(FLOAT)  # These bins stand for their conjugates.
        second_basis = np.block([[second.real, -second.imag], [signs * second.imag, signs * second.real]])
        result = numpy_matmul(literal(second_basis, FLOAT), view(result, len(kept), 2 * columns, count))
    bins = np.arange(length // 2 + 1)
    bins = np.where(bins % rows < len(kept), bins, length - bins)
    return view(result, len(kept), 2, columns, count), bins % rows * columns + bins // rows


def _decompose(x: Value, window: Value, bands: Value, *, length: int, stride: int, power: float) -> list[Value]:
    frames = windowed_frames(x, window, length, stride)
    leading = frames.shape[:-1]
    count = math.prod(leading)
    parts, positions = _transform(move_axis(view(frames, count, length), 0, 1))
    computed_bins = parts.shape[0] * parts.shape[2]
    if not power:
        pairs = gather_at(view(permute(parts, (0, 2, 1, 3)), computed_bins, 2 * count), 0, positions)
        return [view(move_axis(view(pairs, 2 * len(positions), count), 0, 1), *leading, len(positions), 2)]
    squares = view(reduce(reduce_sum, square(parts), [1]), computed_bins, count)
    if if_given(bands):  # The matrix is put in the order of the bins, which is less work than sorting those.
        sources = np.full(computed_bins, len(positions))
        sources[positions] = np.arange(len(positions))
        bands = gather_at(pad_or_crop(bands, {0: (0, 1)}), 0, sources)
    else:
        squares = gather_at(squares, 0, positions)
    result = in_bands(move_axis(constant_power(squares, power / 2), 0, 1), bands)
    return [view(result, *leading, result.shape[-1])]


def _infer(x: Value, window: Value, bands: Value, *, length: int, stride: int, power: float) -> tuple[Shape, DType]:
    require(x.rank and x.dtype.kind == window.dtype.kind == "f", "it needs a signal and a window of floats")
    require(not is_dynamic([length, stride, window.shape]), "the length of its Fourier transform has to be fixed")
    require(window.rank == 1 and 0 < window.size <= length, f"its window {window.shape} does not fit {length} points")
    require(stride > 0 and power >= 0, f"it has the stride {stride} and the power {power}")
    require(
        length <= MAX_FOURIER_BASIS_ELEMENTS and _basis_elements(*_grid_of(length)) <= MAX_FOURIER_BASIS_ELEMENTS,
        f"its Fourier transform of {length} points needs matrices past the limit of {MAX_FOURIER_BASIS_ELEMENTS} "
        "numbers. Choose a shorter one, or a length with small factors",
    )
    require(x.shape[-1] >= window.size, f"its frames of {window.size} are longer than its signal of {x.shape[-1]}")
    bins = length // 2 + 1
    features: Shape = (bins,) if power else (bins, 2)
    if if_given(bands):
        require(power and bands.rank == 2 and bands.shape[0] == bins, f"its bands {bands.shape} do not fit {bins} bins")
        features = bands.shape[1:]
    return (*x.shape[:-1], (x.shape[-1] - window.size) // stride + 1, *features), x.dtype


def _axis(y: Value, position: int, axis: int) -> int | None:
    return axis if position == 0 and axis < y.inputs[0].rank - 1 else None


spectrogram = composite("spectrogram", _infer, _decompose, axis=_axis)


def stft(x: Value, window: Value, length: int, stride: int, *, power: float = 0, bands: Value | None = None) -> Value:
    """Return the `spectrogram` of `x`. A dynamic length or stride becomes static."""
    return spectrogram(x, window, or_empty(bands), length=int(length), stride=int(stride), power=float(power))


def has_fixed_filters(y: Value) -> bool:
    """Whether `y` is a spectrogram of the inputs whose window and bands are constants, as a format's FFT needs."""
    return y.op is spectrogram and y.depends_on_inputs and not any(x.depends_on_inputs for x in y.inputs[1:])
