"""Weights that a model keeps fixed, in formats that do not mark them. Their values or their names tell."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from mslite_train.compiler.ir import Array

_LORA = re.compile(r"(^|[./_])lora_(embedding_)?[AB]($|[./_])")
# The parts of names that peft gives to what it trains.
_ADAPTER = re.compile(r"(^|[./_])(lora_|(ia3|hada|lokr|b?oft|vera|trainable_tokens)_|modules_to_save[./])")
_WRAPPED = re.compile(r"(^|[./])base_layer[./]")
# How TensorFlow names the lookup of a Keras layer. A converter from PyTorch makes a layer of `tf.gather` itself.
_KERAS_LOOKUP = re.compile(r"(?!.*tf\.(compat\.v1\.)?gather).*/(embedding_lookup|GatherV2)[\d_:;]*(/Identity.*)?")

# The relative errors that float16 and 8-bit integers leave in a basis. Trained weights are off by about 1.
_TOLERANCE, _QUANTIZED_TOLERANCE = 2e-3, 3e-2
_SAMPLE_ROWS, _SAMPLE_COLUMNS = 48, 24
# Hann, Hamming and Blackman windows as sums of cosines, and the powers of Hann's that audio models use.
_WINDOWS = (
    ((0.5, -0.5), 1.0),
    ((0.5, -0.5), 0.5),
    ((0.5, -0.5), 0.85),
    ((0.54, -0.46), 1.0),
    ((0.42, -0.5, 0.08), 1.0),
)


def frozen_by_default(
    parameters: Mapping[str, Array],
    *,
    quantized: bool = False,
    biases: Iterable[tuple[str, str]] = (),
    labels: Mapping[str, str] | None = None,
) -> frozenset[str]:
    """The names of fixed bases, and of the base under adapters.

    `biases` pairs the names of each layer's weight and bias. `labels` has the names that an exporter replaced.
    """
    tolerance = _QUANTIZED_TOLERANCE if quantized else _TOLERANCE
    with np.errstate(all="ignore"):  # A weight may be huge or infinite.
        bases = {name for name, array in parameters.items() if _is_basis(array, tolerance)}
    # A converter gives such a layer a bias of zeros, or of the small number that comes before a logarithm.
    offsets = {
        bias for weight, bias in biases if weight in bases and bias in parameters and not np.ptp(parameters[bias])
    }
    adapted = _under_adapters({name: (labels or {}).get(name, name) for name in parameters})
    return frozenset(bases | offsets | adapted)


def padding_row(table: Array, node_name: str) -> int | None:
    """An embedding's padding row starts as zeros and gets no gradient, so it is the table's only row of zeros.

    Keras has no such row. It trains the zeros that a table of pretrained word vectors has for padding.
    """
    if table.ndim != 2 or len(table) < 2 or not table.size or _KERAS_LOOKUP.fullmatch(node_name):
        return None
    candidates = np.flatnonzero(table[:, 0] == 0)
    rows = [row for row in candidates if not table[row].any()]
    return int(rows[0]) if len(rows) == 1 else None


def _under_adapters(labels: Mapping[str, str]) -> set[str]:
    adapters = {name for name, label in labels.items() if _ADAPTER.search(label)}
    is_adapted = any(_LORA.search(label) or _WRAPPED.search(label) for label in labels.values())
    return labels.keys() - adapters if adapters and is_adapted else set()


def _is_basis(array: Array, tolerance: float) -> bool:
    array = np.squeeze(array)
    if array.ndim < 2:
        return _is_window(array, tolerance)
    return any(
        _has_sinusoids(rows, tolerance) or _has_sinusoids(rows[::2], tolerance) or _is_filter_bank(rows)
        for rows in _matrices(array)
    )


def _matrices(array: Array) -> Iterator[Array]:
    """Formats and layers differ on which end of a weight has its frequencies."""
    for shape in dict.fromkeys(
        [(len(array), array.size // len(array)), (array.size // array.shape[-1], array.shape[-1])]
    ):
        matrix = array.reshape(shape)
        yield matrix
        yield matrix.T


def _has_sinusoids(rows: Array, tolerance: float) -> bool:
    """Whether the rows are sinusoids of evenly spaced frequencies, under any window.

    Each column then has r[k - 1] + r[k + 1] = 2 cos(a) r[k], with an angle a of its own. That fails for the few rows
    where cosines end and sines begin, or that have another scale.
    """
    count, width = rows.shape
    if count < 5 or width < 4:
        return False
    taken = min(width, _SAMPLE_COLUMNS)
    columns = np.arange(taken) * (width - 1) // (taken - 1)
    sample = rows[:_SAMPLE_ROWS, columns].astype(np.float64)
    middle, around = sample[1:-1], sample[:-2] + sample[2:]
    # Two rows in turn have the same cosines if these products are equal.
    errors = np.abs(around[:-1] * middle[1:] - around[1:] * middle[:-1]).sum(1)
    sizes = np.square(sample).sum(1)
    fits = errors < tolerance * (sizes[1:-2] + sizes[2:-1])
    if fits.sum() < max(0.4 * len(fits), 2):
        return False
    middle, around = middle[:-1][fits], around[:-1][fits]
    energy = np.square(middle).sum(0)
    strong = energy > 0.01 * energy.max()
    cosines = (middle * around).sum(0)[strong] / (2 * energy[strong])
    # Constant and smooth weights also fit, but with one angle for all columns.
    return bool(strong.any() and np.ptp(cosines) > 0.25 and np.abs(cosines).max() < 1.1)


def _is_filter_bank(bands: Array) -> bool:
    """Whether the rows are overlapping triangles, as on the mel scale: each bin feeds two neighbours at most."""
    if not 3 <= len(bands) <= bands.shape[1]:
        return False
    first = bands[:, bands.shape[1] // 2]
    if first.min() < -1e-6 or np.count_nonzero(first > 1e-6) > 2:
        return False
    noise = 1e-6 * bands.max()
    if bands.min() < -noise:
        return False
    used = bands > noise
    counts, pairs = used.sum(0), (used[1:] & used[:-1]).any(0)
    if counts.max() > 2 or not np.array_equal(pairs, counts == 2):
        return False
    # The bands rise with the bins. They start again if the matrix also adds the squares of real and imaginary parts.
    restarts = np.count_nonzero(np.diff(used.argmax(0)[counts > 0]) < 0)
    return bool(restarts <= 1 and pairs.sum() >= max(np.count_nonzero(counts) / 3, 4))


def _is_window(line: Array, tolerance: float) -> bool:
    if line.size < 8 or not -1e-6 <= line[0] < 0.1 or not 0.85 < line[line.size // 2] < 1.01:
        return False
    for period in (line.size, line.size - 1):
        angles = 2 * np.pi * np.arange(line.size) / period
        for factors, power in _WINDOWS:
            window = np.cos(np.outer(angles, range(len(factors)))) @ factors
            if np.allclose(line, np.abs(window) ** power, rtol=0, atol=tolerance):
                return True
    return False
