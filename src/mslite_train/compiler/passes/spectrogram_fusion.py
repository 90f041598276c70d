"""Moves the steps that a source has around a Fourier transform into its spectrogram: frames, magnitudes and mel bands.

C then computes them frame by frame, and never holds all frames or the whole spectrum. Exporters arrange these steps in
many ways. So the pass follows where each element comes from, in arrays of indices. That needs static shapes and folded
constants.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Array, Graph, Value, evaluate, literal, rebuild, rewrite
from mslite_train.compiler.passes.patterns import MOVEMENT_OPS, constant_scalar


@dataclass(frozen=True)
class _Spectrum:
    """What a value holds: the parts or the magnitudes of `gain * transform`, raised to `power`, or bands of those."""

    transform: Value
    indices: Array  # For each element, its position in the result of a spectrogram that gives such numbers.
    has_parts: bool = True  # Whether the elements are real and imaginary parts.
    power: float = 1.0
    gain: float = 1.0
    bands: Array | None = None


def with_spectrograms_fused(graph: Graph) -> Graph:
    if not any(map(ops.has_fixed_filters, graph.values())):
        return graph
    spectra: dict[Value, _Spectrum] = {}
    signals: dict[Value, Value] = {}  # The rewritten input of each transform.

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if ops.has_fixed_filters(y) and not y.attrs["power"]:
            signals[y] = inputs[0]
            spectra[y] = _Spectrum(y, element_indices(y))
        elif y.dtype.kind == "f" and y.depends_on_inputs and (spectrum := _follow(y, spectra)):
            spectra[y] = spectrum
            if not spectrum.has_parts:
                return _as_spectrogram(spectrum, signals[spectrum.transform])
        return None

    return rewrite(rewrite(graph, _with_framing_inside), rule)


def _framing_gather(frames: Value) -> Value | None:
    """Return the gather that `frames` may come from, through a window and through zeros at their ends."""
    while frames.op in (ops.reshape, ops.crop, ops.multiply) or (frames.op is ops.pad and not frames.attrs["fill"]):
        frames, *others = (x for x in frames.inputs if x.depends_on_inputs)
        if others:
            return None
    return frames if frames.op is ops.take and not frames.inputs[1].depends_on_inputs else None


def _with_framing_inside(y: Value, inputs: tuple[Value, ...]) -> Value | None:
    """Rewrite a transform of frames that were cut out of signals at equal distances, as a spectrogram of those."""
    if not ops.has_fixed_filters(y) or inputs[0].shape[-1] != inputs[1].size:
        return None
    frames, window, bands = inputs
    if not (gather := _framing_gather(frames)):
        return None
    source = gather.inputs[0]
    rows = math.prod(source.shape[: gather.attrs["axes"][0]])
    count, rest = divmod(frames.size // window.size, rows)
    if count < 2 or rest:
        return None
    positions = element_indices(source).reshape(rows, -1).astype(float)
    gains, weighted_positions = (
        evaluate([frames * window], {source: array.reshape(source.shape)})[0].reshape(rows, count, -1)
        for array in (np.ones_like(positions), positions)
    )
    taps = np.trim_zeros(gains[0, 0], "b")
    if not taps.size or not np.isfinite(taps).all() or (gains != gains[0, 0]).any():
        return None
    last = len(taps) - 1
    stride = round((weighted_positions[0, 1, last] - weighted_positions[0, 0, last]) / taps[last])
    samples = (count - 1) * stride + len(taps)
    expected = (positions[:, :1, None] + stride * np.arange(count)[:, None] + np.arange(len(taps))) * taps
    is_regular = np.allclose(weighted_positions[..., : len(taps)], expected, rtol=1e-12, atol=0)
    if not is_regular or stride < 1 or samples > positions.shape[1]:
        return None
    signals = ops.narrow(ops.view(source, rows, -1), 1, 0, samples)
    return ops.view(rebuild(y, [signals, literal(taps, FLOAT), bands], stride=stride), *y.shape)


def element_indices(x: Value) -> Array:
    return np.arange(x.size).reshape(x.shape)


def moved_indices(y: Value, indices: Array) -> Array:
    """Return what the node `y`, which only moves the elements of its first input, makes of an array of that shape."""
    return evaluate([y], {y.inputs[0]: indices.astype(float)})[0].astype(int)


def strides_in(indices: Array) -> list[int] | None:
    """Return the step along each axis, if the indices start at 0 and change by the same step everywhere."""
    strides = [int(indices.take(min(size - 1, 1), axis).flat[0]) for axis, size in enumerate(indices.shape)]
    regular = np.tensordot(strides, np.indices(indices.shape), 1)
    return strides if np.array_equal(indices, regular) else None


def _as_spectrogram(spectrum: _Spectrum, signal: Value) -> Value | None:
    """Return None unless the value has each of that spectrogram's numbers once, with its axes in any order."""
    _, window, bands = spectrum.transform.inputs
    bands = bands if spectrum.bands is None else literal(spectrum.bands, FLOAT)
    scaled_window = literal(evaluate([window], {})[0] * spectrum.gain, FLOAT)
    y = rebuild(spectrum.transform, [signal, scaled_window, bands], power=spectrum.power)
    shape = spectrum.indices.shape
    strides = strides_in(spectrum.indices)
    if strides is None or spectrum.indices.size != y.size:
        return None
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    if not np.array_equal(spectrum.indices.transpose(order).ravel(), np.arange(y.size)):
        return None
    return ops.permute(ops.view(y, *(shape[axis] for axis in order)), ops.inverse_permutation(order))


def _follow(y: Value, spectra: Mapping[Value, _Spectrum]) -> _Spectrum | None:
    """Return what `y` holds, if that follows from what its inputs hold."""
    if root := _match_safe_root(y):
        return _raised(spectra[root], 0.5) if root in spectra else None
    computed = [x for x in y.inputs if x.depends_on_inputs]
    if not all(x in spectra for x in computed):
        return None
    spectrum = spectra[computed[0]]
    if y.op in MOVEMENT_OPS and computed == [y.inputs[0]]:
        return replace(spectrum, indices=moved_indices(y, spectrum.indices))
    if spectrum.bands is not None:
        return None
    if y.op is ops.concat and len(computed) == len(y.inputs):
        return _joined([spectra[x] for x in computed], y.attrs["axes"][0])
    if y.op is ops.square or (y.op is ops.multiply and y.inputs[0] is y.inputs[1]):
        return _raised(spectrum, 2)
    if y.op is ops.sqrt:
        return _raised(spectrum, 0.5)
    if y.op is ops.power and y.shape == y.inputs[0].shape:
        return _raised(spectrum, constant_scalar(y.inputs[1]) or 0)
    if y.op is ops.reduce_sum and y.inputs[0].size == 2 * y.size:
        axes = y.attrs["axes"]
        low, high = spectrum.indices.min(axes, keepdims=True), spectrum.indices.max(axes, keepdims=True)
        return _sum_of_squares(replace(spectrum, indices=low), replace(spectrum, indices=high))
    if y.op is ops.add and len(computed) == 2:
        return _sum_of_squares(spectrum, spectra[computed[1]])
    if y.op is ops.matmul and len(computed) == 1:
        return _in_bands(y, spectrum)
    if y.op in (ops.multiply, ops.divide) and len(computed) == 1 and y.shape == computed[0].shape:
        return _scaled(y, spectrum)
    return None


def _joined(parts: Sequence[_Spectrum], axis: int) -> _Spectrum | None:
    if len({(part.transform, part.has_parts, part.power, part.gain, part.bands is None) for part in parts}) > 1:
        return None
    return replace(parts[0], indices=np.concatenate([part.indices for part in parts], axis))


def _scaled(y: Value, spectrum: _Spectrum) -> _Spectrum | None:
    """Follow a product or a quotient with one positive number, such as that which normalizes a transform."""
    position = int(y.inputs[1].depends_on_inputs)
    number = constant_scalar(y.inputs[1 - position]) or 0
    if not 0 < number < math.inf or (y.op is ops.divide and position):
        return None
    factor = 1 / number if y.op is ops.divide else number
    return replace(spectrum, gain=spectrum.gain * factor ** (1 / spectrum.power))


def _match_safe_root(y: Value) -> Value | None:
    """Return `x` if `y` is its `ops.safe_sqrt`: `where(x == 0, 0, sqrt(where(x == 0, 1, x)))`."""
    if y.op is not ops.where or y.inputs[0].op is not ops.equal or y.inputs[2].op is not ops.sqrt:
        return None
    is_zero, result_at_zero, root = y.inputs
    (x, zero), (argument,) = is_zero.inputs, root.inputs
    is_guarded = argument.op is ops.where and argument.inputs[0] is is_zero and argument.inputs[2] is x
    return x if is_guarded and zero.fill_value == result_at_zero.fill_value == 0 and x.shape == y.shape else None


def _raised(spectrum: _Spectrum, exponent: float) -> _Spectrum | None:
    is_valid = (spectrum.power, exponent) == (1, 2) if spectrum.has_parts else exponent > 0
    return replace(spectrum, power=spectrum.power * exponent) if is_valid and spectrum.bands is None else None


def _sum_of_squares(a: _Spectrum, b: _Spectrum) -> _Spectrum | None:
    """Return the squared magnitudes, if one operand has the squared real parts and the other the imaginary ones."""
    are_squares = all(x.has_parts and x.power == 2 for x in (a, b))
    are_pairs = a.transform is b.transform and a.gain == b.gain and np.array_equal(a.indices ^ 1, b.indices)
    return replace(a, indices=a.indices // 2, has_parts=False) if are_squares and are_pairs else None


def _in_bands(y: Value, spectrum: _Spectrum) -> _Spectrum | None:
    """Follow a matmul that sums over all bins of a frame. Weights below zero are a layer's, which may be quantized."""
    position = int(y.inputs[1].depends_on_inputs)
    matrix = y.inputs[1 - position]
    if spectrum.has_parts or matrix.data is None or matrix.rank != 2 or not np.asarray(matrix.data).min() >= 0:
        return None
    flips = y.attrs["flips"]
    indices = spectrum.indices.swapaxes(-1, -2) if flips[position] != position else spectrum.indices
    bands = np.asarray(matrix.data).T if flips[1 - position] != position else np.asarray(matrix.data)
    bins = spectrum.transform.shape[-2]
    frames = indices[..., :1] // bins
    if not np.array_equal(indices, frames * bins + np.arange(bins)):
        return None
    indices = frames * bands.shape[1] + np.arange(bands.shape[1])
    return replace(spectrum, indices=indices.swapaxes(-1, -2) if position else indices, bands=bands)
