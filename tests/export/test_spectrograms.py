"""Fourier transforms and spectrograms, in training and in each format's runtime, against NumPy's FFT."""

import re

import numpy as np
import pytest
from compiler.onnx_text import source, weights
from export.runners import RUNNERS, Compiled, Micro

import mslite_train as mt
from mslite_train import layers

SAMPLES = 1200
BANDS = 12
# Noise whose loudness differs by 60 dB between the samples.
SOUNDS = (np.random.default_rng(0).normal(size=(16, SAMPLES)) * np.geomspace(0.3, 3e-4, 16)[:, None]).astype(np.float32)
CENTRED = 'p = Pad <mode = "reflect"> (x, pads) s = Unsqueeze (p, two) z = STFT (s, stride, window)'
POWERS = "m = ReduceL2 <keepdims = 0> (z, three) q = Mul (m, m)"
HEAD = "b = MatMul (q, bands) e = Add (b, floor) l = Log (e) h = MatMul (l, w) r = Relu (h) y = MatMul (r, v)"


def constants(length, stride):
    centres = np.linspace(0, length // 2, BANDS + 2)
    bands = np.maximum(1 - abs(np.arange(length // 2 + 1)[:, None] - centres[1:-1]) / centres[1], 0)
    signal = {"stride": stride, "window": np.kaiser(length, 6), "bands": bands, "floor": 1e-10}
    sizes = {"pads": [0, length // 2] * 2, "two": [2], "three": [3]}
    return signal | sizes | weights(w=(BANDS, 8), v=(8, 3))


def spectra(x, window, stride):
    return np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, len(window), -1)[:, ::stride] * window)


def scores(x, known, *, centred=True):
    padded = np.pad(x, [(0, 0), known["pads"][1::2]], "reflect") if centred else x
    features = np.log(abs(spectra(padded, known["window"], known["stride"])) ** 2 @ known["bands"] + 1e-10)
    return np.maximum(features @ known["w"], 0) @ known["v"]


def keyword_net(known, front=CENTRED, samples=SAMPLES):
    return source(f"float[N, {samples}] x", f"{front} {POWERS} {HEAD}", known)


def run(model, format, x, **options):
    data = model.export_bytes(format=format, **options)
    if format != "c":
        return RUNNERS[format](data, x)[0]
    compiled = Compiled(data, "-O0")
    return np.concatenate([compiled(sample[None])[0] for sample in x])


def arena_bytes(model, **options):
    return int(re.search(rb"ARENA_BYTES (\d+)", model.export_bytes(format="c", **options))[1])


def assert_close(found, wanted, tolerance=1e-4):
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * abs(wanted).max())


@pytest.mark.parametrize(("length", "stride"), [(1, 400), (2, 301), (67, 80), (90, 33), (105, 35), (256, 96)])
def test_a_transform_of_any_length_is_right_in_every_format(length, stride):
    known = constants(length, stride) if length > 2 else {"stride": stride, "window": np.ones(length), "two": [2]}
    model = mt.Model(source(f"float[N, {SAMPLES}] x", "s = Unsqueeze (x, two) y = STFT (s, stride, window)", known))
    wanted = spectra(SOUNDS[:2], known["window"], stride)
    wanted = np.stack([wanted.real, wanted.imag], -1)
    assert_close(model.predict(SOUNDS[:2]), wanted)
    for format in ("onnx", "tflite", "c"):
        assert_close(run(model, format, SOUNDS[:2]), wanted)


@pytest.mark.parametrize("length", [6, 11, 14])
@pytest.mark.parametrize(
    ("attributes", "function"),
    [("inverse = 0", np.fft.fft), ("inverse = 1", np.fft.ifft), ("inverse = 1, onesided = 1", np.fft.irfft)],
)
def test_a_complex_signal_is_transformed_along_any_axis(attributes, function, length):
    x = SOUNDS[0, :96].reshape(2, 8, 3, 2)
    net = source("float[N, 8, 3, 2] x", f"y = DFT <{attributes}> (x, length, axis)", {"length": length, "axis": 1})
    wanted = function(x[..., 0] + 1j * x[..., 1], length, 1)
    wanted = np.stack([wanted.real, wanted.imag], -1) if np.iscomplexobj(wanted) else wanted[..., None]
    assert_close(mt.Model(net).predict(x), wanted)


def test_each_format_has_its_own_transform_and_micro_needs_none():
    known = constants(128, 48)
    model = mt.Model(keyword_net(known))
    assert b"STFT" in model.export_bytes(format="onnx", in_place=False)
    tflite = model.export_bytes(format="tflite")
    assert len(tflite) < 12_000  # The matrices of the decomposition alone take more.
    assert_close(mt.Model(tflite).predict(SOUNDS), scores(SOUNDS, known))
    assert_close(Micro(model.export_bytes(format="tflite", batch_size=1))(SOUNDS[:1])[0], scores(SOUNDS[:1], known))


def test_c_holds_one_frame_at_a_time_whichever_way_the_source_cuts_them():
    known = constants(128, 48)
    frame_count = SAMPLES // 48 + 1
    model = mt.Model(keyword_net(known))
    for each in (model, mt.Model(model.export_bytes(format="tflite"))):
        assert_close(run(each, "c", SOUNDS), scores(SOUNDS, known))
        assert arena_bytes(each, quantize="full", calibration=SOUNDS) <= 8 * 128 + frame_count * BANDS


@pytest.mark.parametrize("keep_float", [None, []])
@pytest.mark.parametrize("format", ["ms", "onnx", "tflite", "c"])
def test_int8_begins_after_the_logarithm(format, keep_float):
    known = constants(128, 48)
    model = mt.Model(keyword_net(known))
    found = run(model, format, SOUNDS, quantize="full", calibration=SOUNDS, keep_float=keep_float)
    wanted = scores(SOUNDS, known)
    assert_close(found, wanted, 0.03)  # A few steps of int8.
    assert abs(found - wanted).max() > 1e-3 * abs(wanted).max()


def test_a_spectrogram_without_centring_streams():
    known = constants(96, 48)
    model = mt.Model(keyword_net(known, "s = Unsqueeze (x, two) z = STFT (s, stride, window)"))
    data = model.export_bytes(format="tflite", streaming=True)
    state = np.zeros((1, 48), np.float32)
    found = []
    for samples in SOUNDS[0].reshape(-1, 1, 48):
        y, state = RUNNERS["tflite"](data, samples, state)
        found.append(y)
    assert_close(np.concatenate(found[1:], 1), scores(SOUNDS[:1], known, centred=False))


def mel_net():
    mel = layers.MelSpectrogram(128, 64, num_mel_bins=BANDS, name="mel")
    return layers.Sequential([layers.Input((SAMPLES,)), mel, layers.Flatten(), layers.Dense(3)], seed=0)


@pytest.mark.parametrize("factor", [0.05, -0.05])
def test_c_applies_the_floor_of_top_db_to_the_stored_frames(factor):
    x = SOUNDS * (np.arange(SAMPLES) > 400)
    mel = layers.MelSpectrogram(128, 16, num_mel_bins=BANDS, top_db=30.0)
    scaling = layers.Rescaling(factor, 1.0)
    body = [scaling, layers.Permute((2, 1)), layers.Dense(8)]
    model = mt.Model(layers.Sequential([layers.Input((SAMPLES,)), mel, *body], seed=0))
    int8 = {"quantize": "full", "calibration": x, "keep_float": []}
    wanted = run(model, "onnx", x)
    assert_close(run(model, "c", x), wanted)
    assert_close(run(model, "c", x, **int8), wanted, 0.03)  # A few steps of int8.
    if factor > 0:
        assert arena_bytes(model, **int8) <= 8 * 128 + (SAMPLES // 16 + 1) * BANDS


def test_centred_frames_are_refused_by_name_in_a_stream():
    with pytest.raises(mt.UnsupportedError, match="'mel' is not causal"):
        mt.Model(mel_net()).export_bytes(format="c", streaming=True)


def test_a_transform_past_the_limit_is_refused():
    with pytest.raises(mt.ModelError, match="10007 points"):
        mt.Model(source("float[1, 10007, 1] x", "y = DFT <onesided = 1> (x)", {}))
