"""The rules for Keras's spectrogram layers. A rule takes the `Call` of `call.py` and the layer's input."""

from __future__ import annotations

import math

import numpy as np

from mslite_train.arguments import FLOAT32_MAX
from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import mirror_pad
from mslite_train.compiler.frontends.keras.call import Call, Rule, float_rule
from mslite_train.compiler.ir import FLOAT, Array, Value, literal, require

WINDOW_MEANS = {"hann": 0.5, "hamming": 0.54, None: 1.0}  # Each is `mean - (1 - mean) * cos(angle)`.
_DECIBELS_PER_NEPER = 10 / math.log(10)
_EPSILON = 1e-7  # Keras's default.
_KERNEL_TOLERANCE = 1e-6  # For each tap of a kernel, since Keras computes the angles in float32.


def _centred_window(call: Call, length: int) -> Value:
    name = call.get("window")
    size = call.get("sequence_length") or length
    require(isinstance(name, str | None) and name in WINDOW_MEANS, "its window is not 'hann', 'hamming' or None")
    require(0 < size <= length, f"its sequence_length of {size} does not fit its fft_length of {length}")
    mean = WINDOW_MEANS[name] if size > 1 else 1.0
    window = mean - (1 - mean) * np.cos(2 * np.pi * np.arange(size) / size)
    before = (length - size) // 2
    return literal(np.pad(window, (before, length - size - before)), FLOAT)


def _mel_bands(call: Call, bins: int) -> Value:
    """Return triangles of height 1, evenly spaced on the mel scale. The constant bin is in none of them."""
    rate, count = call.get("sampling_rate"), call.get("num_mel_bins")
    low, high = call.get("min_freq"), call.get("max_freq") or int(rate / 2)
    require(count > 0 and rate > 0 and 0 <= low < high, f"it cannot make {count} mel bands from {low} to {high} Hz")

    def pitch(hertz: Array | float) -> Array:
        return np.asarray(np.log1p(hertz / 700))

    spacing = (pitch(high) - pitch(low)) / (count + 1)
    positions = (pitch(np.linspace(0, rate / 2, bins)) - pitch(low)) / spacing
    weights = np.maximum(1 - abs(positions[:, None] - np.arange(1, count + 1)), 0)
    weights[0] = 0
    return literal(weights, FLOAT)


def _in_decibels(call: Call, x: Value) -> Value:
    """`top_db` counts down from each sample's maximum, which is what Keras gives for a batch of one, as on a device.

    In larger batches Keras takes the maximum of all samples. A floor that no float32 can reach is left out.
    """
    least, top = float(call.get("min_power")), call.get("top_db", math.inf)
    require(least > 0, f"its min_power is {least}, and has to be above 0")
    reference = max(abs(call.get("ref_power")), least)
    decibels = ops.log(ops.maximum(x, least)) * _DECIBELS_PER_NEPER - 10 * math.log10(reference)
    if top >= 10 * math.log10(FLOAT32_MAX / least):
        return decibels
    return ops.maximum(decibels, ops.reduce(ops.reduce_max, decibels, range(1, x.rank)) - float(top))


def _mel_spectrogram(call: Call, x: Value) -> Value:
    call.ignore("min_power", "top_db", "ref_power")
    length, power = call.get("fft_length"), call.get("mag_exp")
    require(power > 0, f"its mag_exp is {power}, and has to be above 0")
    require(x.rank > 1, "it needs a batch of signals")
    require(
        x.shape[-1] > length // 2,
        f"its input has {x.shape[-1]} samples along its last axis, and an fft_length of {length} needs more than half",
    )
    padded = mirror_pad(x, x.rank - 1, length // 2, length // 2, "reflect")
    window, bands = _centred_window(call, length), _mel_bands(call, length // 2 + 1)
    y = ops.stft(padded, window, length, call.get("sequence_stride"), power=power, bands=bands)
    return ops.move_axis(_in_decibels(call, y) if call.get("power_to_db") else y, -1, -2)


def _fourier_window(call: Call, length: int) -> Value | None:
    """Return the window of an STFTSpectrogram whose kernels are frozen, and still are a Fourier basis under it."""
    if call.layer.trainable or len(call.layer.weights) < 2:
        return None
    real, imaginary = (np.asarray(call.state.archive.arrays[x.path])[:, 0] for x in call.layer.weights.values())
    window = real[:, :1]
    phases = np.exp(-2j * np.pi * np.outer(np.arange(len(real)), np.arange(real.shape[1])) / length)
    error = abs(real + 1j * imaginary - window * phases).max()
    return literal(window[:, 0], FLOAT) if error <= _KERNEL_TOLERANCE * len(real) * abs(window).max() else None


def _stft_spectrogram(call: Call, x: Value) -> Value:
    """Keras's layer is two convolutions, whose kernels train unless it is frozen. Only then is it a `spectrogram`."""
    call.ignore("window", "periodic", "scaling")  # They are in the kernels.
    require(x.rank == 3, f"it needs signals with an axis of channels, and its input has the shape {x.shape}")
    size, mode = call.get("frame_length"), call.get("mode")
    stride = call.get("frame_step") or size // 2
    bins = (call.get("fft_length") or 1 << (size - 1).bit_length()) // 2 + 1
    kernels = [call.weight(name, (size, 1, bins), (bins, size, 1), (2, 0, 1)) for name in call.layer.weights]
    signals = x if call.channels_first else ops.move_axis(x, 1, 2)
    batch_size, channels, samples = signals.shape
    taps = ops.Window((size,), (stride,), (1,), ((0, 0),))
    if call.get("padding") == "same":
        taps = taps.with_same_pads((samples,))

    # Each part has the shape (batch, channels, frames, bins).
    length = 2 * (bins - 1)
    # The sign of the last bin's angle comes from the rounding errors in its kernel.
    if length >= size and mode != "angle" and (window := _fourier_window(call, length)):
        signals = ops.pad_or_crop(signals, {2: taps.pads[0]})
        pairs = ops.stft(signals, window, length, stride)
        parts = [ops.select(pairs, -1, index) for index in range(2)]
        squares = ops.stft(signals, window, length, stride, power=2)
    else:
        rows = ops.view(signals, batch_size * channels, samples, 1)
        parts = [ops.view(ops.convolution(rows, kernel, taps), batch_size, channels, -1, bins) for kernel in kernels]
        squares = ops.square(parts[0]) + ops.square(parts[-1])
    y = _in_mode(mode, parts, squares)

    if call.get("expand_dims"):
        return y if call.channels_first else ops.move_axis(y, 1, 3)
    y = ops.view(ops.move_axis(y, 1, 2), batch_size, y.shape[2], channels * y.shape[3])
    return ops.move_axis(y, 1, 2) if call.channels_first else y


def _in_mode(mode: str, parts: list[Value], squares: Value) -> Value:
    """Return an STFTSpectrogram's result. `parts` are the real and imaginary ones, of which a mode may need one."""
    if mode in ("real", "imag", "stft"):
        return ops.join(parts, -1)
    if mode == "angle":
        real, imaginary = parts
        turn = ops.where(real < 0, ops.where(imaginary < 0, -math.pi, literal(math.pi, FLOAT)), 0)
        on_axis = ops.equal(real, 0)
        angle = ops.arctan(imaginary / ops.where(on_axis, 1, real)) + turn
        return ops.where(on_axis, ops.sign(imaginary) * (math.pi / 2), angle)
    if mode == "psd":
        return squares * literal(np.pad(np.full(squares.shape[-1] - 2, 2), 1, constant_values=1), FLOAT)
    require(mode in ("magnitude", "log"), f"its mode {mode!r} is not supported")
    magnitudes = ops.sqrt(ops.maximum(squares, _EPSILON))
    return ops.log(magnitudes) if mode == "log" else magnitudes


RULES: dict[str, Rule] = {
    "MelSpectrogram": float_rule(_mel_spectrogram),
    "STFTSpectrogram": float_rule(_stft_spectrogram),
}
