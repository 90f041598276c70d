"""The net of `auto` for sound: a log-mel spectrogram and a few convolutions, which fit a microcontroller.

It measures each band against the clip's loudest one. So quiet and loud recordings look alike, and what int8 has to hold
is always from 0 to 1, whatever the calibration has heard.
"""

from __future__ import annotations

import math
from typing import Any, cast

from mslite_train.api import layers
from mslite_train.api.layers.layer import Tensor
from mslite_train.cli.auto.design import Design, Task, conv_norm
from mslite_train.data.audio_dataset import AudioDataset
from mslite_train.errors import InputError

_BANDS = 32
_FRAME_SECONDS = 0.032  # It is rounded to a power of two, for the FFT.
_FRAMES_PER_SECOND = 50
_MIN_FREQUENCY = 60
_RANGE_DB = 50  # What lies further below the clip's peak counts as silence.
_MIN_PEAK_DB = -20  # A quieter clip is not amplified any more. A sine at full scale has about 42 dB.
_NO_TOP_DB = 1000.0  # The layer then leaves that step out.


def _relative_spectrogram(sound: Tensor, rate: int) -> Any:
    """Return (bands, frames, 1), from 0 for silence to 1 for the clip's peak."""
    decibels = layers.MelSpectrogram(
        fft_length=2 ** round(math.log2(rate * _FRAME_SECONDS)),
        sequence_stride=rate // _FRAMES_PER_SECOND,
        sampling_rate=rate,
        num_mel_bins=_BANDS,
        min_freq=_MIN_FREQUENCY,
        top_db=_NO_TOP_DB,
    )(sound)
    levels = layers.Rescaling(1 / _RANGE_DB, offset=1 - _MIN_PEAK_DB / _RANGE_DB)(decibels)
    levels = layers.Reshape((_BANDS, -1, 1))(levels)
    excess = layers.ReLU()(layers.GlobalMaxPooling2D(keepdims=True)(levels) - 1)
    return layers.ReLU()(levels - excess)


def _convolve(x: Tensor, filters: int, kernel: tuple[int, int], strides: tuple[int, int]) -> Any:
    x = layers.Conv2D(filters, kernel, strides=strides, padding="same", use_bias=False)(x)
    return layers.ReLU()(conv_norm()(x))


def design(task: Task) -> Design:
    if not task.class_count:
        raise InputError("auto learns the classes of sounds. Put the recordings of each in a subfolder named for it.")
    sound = layers.Input(task.sample_shape, name="sound")
    x = _relative_spectrogram(sound, cast(AudioDataset, task.data).sample_rate)
    x = _convolve(x, 16, (3, 3), (2, 2))
    x = _convolve(x, 24, (3, 3), (2, 1))
    x = _convolve(x, 32, (3, 3), (2, 2))
    # The bands become channels, so that the net knows a pattern's pitch and not its time.
    x = layers.Reshape((1, -1, 4 * 32))(layers.Permute((2, 1, 3))(x))
    x = _convolve(x, 32, (1, 3), (1, 1))
    x = _convolve(x, 40, (1, 5), (1, 1))
    x = layers.Dropout(0.2)(layers.GlobalMaxPooling2D()(x))
    net = layers.Model(sound, task.head(x), seed=task.seed)
    return Design(net=net, learning_rate=0.005, weight_decay=0.5, steps=800, max_epochs=400)
