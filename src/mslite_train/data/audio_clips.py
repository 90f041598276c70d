"""Finds the sound within a recording, and chooses the clips of a model's input length that hold it.

Positions and lengths are in samples. A clip may begin before the recording or end after it: the rest is silence.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mslite_train.runtime.arrays import Array

MAX_EVENT_SECONDS = 5  # A longer sound is not taken for one word or event.
_FRAME_SECONDS = 0.02
_MIN_SHARE_OF_PEAK = 1e-3  # A frame with less of the loudest one's power is quiet: -30 dB.
_MIN_GAIN_OVER_BACKGROUND = 6  # So is one that does not have this many times the background's power: 8 dB.
_BACKGROUND_PERCENTILE = 10
_MARGIN_FRAMES = 3  # A word begins and ends more softly than those thresholds.
_MIN_PAUSE_FRAMES = 15  # A shorter pause lies within a word.


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Clip(NamedTuple):
    """Where a clip begins, and the range within which a random shift may move that."""

    start: int
    earliest: int
    latest: int


def frame_length(rate: int) -> int:
    return round(rate * _FRAME_SECONDS)


def frame_powers(samples: Array, rate: int) -> Array:
    """Return the power of each frame, without a microphone's constant offset."""
    frame = frame_length(rate)
    whole_frames, rest = np.split(samples, [len(samples) // frame * frame])
    powers: Array = whole_frames.reshape(-1, frame).var(1)
    return np.append(powers, rest.var()) if len(rest) else powers


@dataclass(frozen=True)
class Envelope:
    """How loud a recording of `length` samples is over time."""

    powers: Array
    length: int
    rate: int

    def events(self) -> list[Span]:
        """Return the stretches that stand out from the background, between pauses. A steady sound has none."""
        background = np.percentile(self.powers, _BACKGROUND_PERCENTILE)
        threshold = max(_MIN_GAIN_OVER_BACKGROUND * background, _MIN_SHARE_OF_PEAK * self.powers.max())
        loud_frames = np.flatnonzero(self.powers > threshold)
        if not len(loud_frames):
            return []
        runs = np.split(loud_frames, np.flatnonzero(np.diff(loud_frames) > _MIN_PAUSE_FRAMES) + 1)
        frame = frame_length(self.rate)
        events = []
        for run in runs:
            start = int(run[0] - _MARGIN_FRAMES) * frame
            stop = int(run[-1] + 1 + _MARGIN_FRAMES) * frame
            events.append(Span(max(start, 0), min(stop, self.length)))
        return events

    def sound(self) -> Span:
        """Return all but the quiet beginning and end."""
        events = self.events()
        return Span(events[0].start, events[-1].stop) if events else Span(0, self.length)

    def is_long_and_steady(self) -> bool:
        return self.length > MAX_EVENT_SECONDS * self.rate and not self.events()

    def clip_around(self, sound: Span, clip_length: int) -> Clip:
        """Return a clip with all of `sound`, which has to fit. It has no more padding than the recording needs."""
        spare = self.length - clip_length
        centered = (sound.start + sound.stop - clip_length) // 2
        start = spare // 2 if spare <= 0 else min(max(centered, 0), spare)
        return Clip(start, earliest=sound.stop - clip_length, latest=sound.start)

    def loudest_clip(self, clip_length: int) -> Clip:
        """Return a clip with the event that has the most energy, or with its loudest part if it does not fit."""
        frame = frame_length(self.rate)
        events = self.events() or [self.sound()]
        event = max(events, key=lambda span: self.powers[span.start // frame : span.stop // frame].sum())
        if event.length <= clip_length:
            return self.clip_around(event, clip_length)
        energy_before = np.concatenate([[0], np.cumsum(self.powers, dtype=np.float64)])
        starts = np.arange(event.start, event.stop - clip_length + 1, frame)
        energies = energy_before[(starts + clip_length) // frame] - energy_before[starts // frame]
        start = int(starts[energies.argmax()])
        return Clip(start, start, start)

    def all_clips(self, clip_length: int) -> list[Clip]:
        """Return a clip for each event that fits, and as many as it takes to cover each other one."""
        clips = []
        for event in self.events() or [self.sound()]:
            if event.length <= clip_length:
                clips.append(self.clip_around(event, clip_length))
                continue
            last_start = event.stop - clip_length
            reach = clip_length // 2
            for start in np.linspace(event.start, last_start, math.ceil(event.length / clip_length), dtype=np.int64):
                clips.append(Clip(start, max(start - reach, event.start), min(start + reach, last_start)))
        return clips
