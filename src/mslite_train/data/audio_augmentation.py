"""Random changes to a clip of sound: a shift in time, background noise, and gain."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mslite_train.data.audio_clips import Clip, Envelope, frame_powers
from mslite_train.data.audio_store import Recording, RecordingStore
from mslite_train.runtime.arrays import Array

_NOISY_SHARE = 0.75  # The other clips stay clean.
_RECORDED_NOISE_SHARE = 0.75  # Of the noisy clips, if there are recordings of noise. The others get synthetic noise.
_NOISE_DB = (-45, -12)  # The noise's power, relative to that of the recording's loudest moment.
_MIN_REFERENCE_POWER = 1e-6  # So that silent clips get faint noise too.
_GAIN_DB = (-18, 6)
_SYNTHETIC_SAMPLES = 2**17
_SPECTRAL_SLOPES = (0, 1, 2)  # White, pink and brown noise, whose power falls with this power of the frequency.
_FLAT_BELOW_HZ = 100  # Otherwise nearly all of brown noise would be too low to hear.


def _synthetic_noises(store: RecordingStore) -> list[Recording]:
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(_SYNTHETIC_SAMPLES))
    frequencies = np.fft.rfftfreq(_SYNTHETIC_SAMPLES, 1 / store.rate).clip(_FLAT_BELOW_HZ)
    return [store.add([np.fft.irfft(spectrum / frequencies ** (slope / 2))]) for slope in _SPECTRAL_SLOPES]


class ClipAugmenter:
    def __init__(self, store: RecordingStore, noises: Sequence[Recording], clip_length: int) -> None:
        self._store = store
        self._recorded_noises = noises
        self._synthetic_noises = _synthetic_noises(store)
        self._clip_length = clip_length

    def read(self, recording: Recording, clip: Clip, random: np.random.Generator) -> Array:
        start = int(random.integers(clip.earliest, clip.latest, endpoint=True))
        samples = self._store.read(recording, start, self._clip_length)
        return self._add_noise_and_gain(samples, recording.envelope, random)

    def change(self, samples: Array, random: np.random.Generator) -> Array:
        """Change a clip whose recording is not at hand. Silence takes the place of what a shift would bring in."""
        length, rate = self._clip_length, self._store.rate
        envelope = Envelope(frame_powers(samples, rate), length, rate)
        clip = envelope.clip_around(envelope.sound(), length)
        start = length + int(random.integers(clip.earliest, clip.latest, endpoint=True))
        return self._add_noise_and_gain(np.pad(samples, length)[start : start + length], envelope, random)

    def _add_noise_and_gain(self, samples: Array, envelope: Envelope, random: np.random.Generator) -> Array:
        if random.random() < _NOISY_SHARE:
            reference_power = max(float(envelope.powers.max()), _MIN_REFERENCE_POWER)
            samples += self._draw_noise(random, reference_power * 10 ** (random.uniform(*_NOISE_DB) / 10))
        samples *= 10 ** (random.uniform(*_GAIN_DB) / 20)
        return samples.clip(-1, 1, out=samples)

    def _draw_noise(self, random: np.random.Generator, power: float) -> Array:
        is_recorded = self._recorded_noises and random.random() < _RECORDED_NOISE_SHARE
        noises = self._recorded_noises if is_recorded else self._synthetic_noises
        noise = noises[int(random.integers(len(noises)))]
        length = min(noise.envelope.length, self._clip_length)
        start = int(random.integers(noise.envelope.length - length, endpoint=True))
        samples = np.resize(self._store.read(noise, start, length), self._clip_length)  # A short noise repeats.
        samples -= samples.mean()
        present_power = float(samples @ samples) / len(samples)
        return samples * math.sqrt(power / present_power) if present_power else samples
