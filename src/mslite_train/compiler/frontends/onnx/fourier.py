"""The rules for ONNX's Fourier transforms, which are built of the composite `spectrogram`.

A tensor's last axis has the real and the imaginary part, or only the real one. `call.py` says what a rule is.
"""

from __future__ import annotations

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Call, Rule
from mslite_train.compiler.ir import FLOAT, Value, literal, require

_FIRST_OPSET_WITH_AXIS_INPUT = 20


def _conjugate(x: Value) -> Value:
    return x * literal([1, -1], FLOAT) if x.shape[-1] == 2 else x


def _with_upper_half(spectrum: Value, length: int) -> Value:
    """Return all bins of a real signal's transform, of which the upper ones are the conjugates of the lower."""
    upper = ops.gather_at(spectrum, -2, np.arange((length - 1) // 2, 0, -1))
    return ops.join([spectrum, _conjugate(upper)], -2)


def _transform(x: Value, window: Value, length: int, stride: int, *, onesided: bool) -> Value:
    """Return the transforms of signals of the shape (..., samples, parts), in the shape (..., frames, bins, 2)."""
    require(x.shape[-1] in (1, 2), f"its input {x.shape} has neither real nor complex numbers along its last axis")
    require(x.shape[-1] == 1 or not onesided, "a complex signal has no one-sided transform")
    spectra = [ops.stft(ops.select(x, -1, part), window, length, stride) for part in range(x.shape[-1])]
    if onesided:
        return spectra[0]
    result = _with_upper_half(spectra[0], length)
    if len(spectra) == 2:  # The imaginary part's transform is multiplied by i.
        result = result + ops.gather_at(_conjugate(_with_upper_half(spectra[1], length)), -1, [1, 0])
    return result


def _stft(call: Call, x: Value, stride: Value, window: Value | None = None, length_input: Value | None = None) -> Value:
    if x.rank == 2:  # PyTorch's older exporter leaves out the axis of the parts.
        x = ops.unsqueeze(x, 2)
    require(x.rank == 3, f"it needs a batch of signals, and its input has the shape {x.shape}")
    length = int(call.numbers(length_input, default=[window.size if window else x.shape[1]])[0])
    require(length > 0 and (not window or window.shape == (length,)), f"its window does not fit frames of {length}")
    window = window or ops.full((length,), 1, FLOAT)
    return _transform(x, window, length, call.numbers(stride)[0], onesided=bool(call.get("onesided", 1)))


def _dft(call: Call, x: Value, length_input: Value | None = None, axis_input: Value | None = None) -> Value:
    default_axis = -2 if call.opset >= _FIRST_OPSET_WITH_AXIS_INPUT else 1
    axis = ops.normalize_axis(call.numbers(axis_input, "axis", [default_axis])[0], x.rank)
    require(axis < x.rank - 1, "its axis is that of the real and imaginary parts")
    inverse, onesided = bool(call.get("inverse")), bool(call.get("onesided"))
    gives_real_signal = inverse and onesided
    x = ops.move_axis(x, axis, -2)
    length = int(call.numbers(length_input, default=[2 * (x.shape[-2] - 1) if gives_real_signal else x.shape[-2]])[0])
    require(length > 0, f"it has the length {length}")
    call.depends_on_sizes = not length_input

    def cut_or_filled(size: int) -> Value:
        return ops.pad_or_crop(x, {x.rank - 2: (0, size - x.shape[-2])})

    x = _with_upper_half(cut_or_filled(length // 2 + 1), length) if gives_real_signal else cut_or_filled(length)
    window = ops.full((length,), 1 / length if inverse else 1, FLOAT)
    y = _transform(_conjugate(x) if inverse else x, window, length, length, onesided=onesided and not inverse)
    y = ops.squeeze(y, -3)
    if inverse:
        y = ops.narrow(y, -1, 0, 1) if gives_real_signal else _conjugate(y)
    return ops.move_axis(y, -2, axis)


RULES: dict[str, Rule] = {"STFT": _stft, "DFT": _dft}
