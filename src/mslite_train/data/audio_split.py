"""Chooses the clips of sound to validate on, so that none of their sound also trains."""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from mslite_train.data.audio_clips import Clip
from mslite_train.data.copies import held_out_files
from mslite_train.runtime.arrays import Array

_SPEAKER_END = "_nohash_"  # In Speech Commands, what comes before this in a file's name stands for the speaker.


def _held_out_recordings(files: Sequence[str], classes: Array, share: float) -> Array:
    """Return for each file whether it is held out. Speakers stay together, if every class then still trains."""
    by_class = held_out_files(files, classes, share)
    names = [os.path.basename(file) for file in files]
    speakers = [name.partition(_SPEAKER_END)[0] for name in names if _SPEAKER_END in name]
    distinct_speakers = list(dict.fromkeys(speakers))
    held_out_speakers = distinct_speakers[round(len(distinct_speakers) * (1 - share)) :]
    if not held_out_speakers:
        return by_class
    by_speaker = by_class.copy()
    by_speaker[[_SPEAKER_END in name for name in names]] = np.isin(speakers, held_out_speakers)
    return by_speaker if set(classes[~by_speaker]) == set(classes) else by_class


def split_clips(
    files: Sequence[str], classes: Array, file_numbers: Array, clips: Sequence[Clip], clip_length: int, share: float
) -> tuple[Array, Array]:
    """Return the positions of the clips to train on, and of those to validate on. `classes` has each file's.

    Whole files are held out. A class with too few files for that gives the end of its longest recording instead.
    """
    is_held_out = _held_out_recordings(files, classes, share)[file_numbers]
    is_training = ~is_held_out
    clip_classes = classes[file_numbers]
    for lacking_class in set(classes) - set(clip_classes[is_held_out]):
        longest_file = np.bincount(file_numbers[clip_classes == lacking_class]).argmax()
        positions = np.flatnonzero(file_numbers == longest_file)
        ending = positions[round(len(positions) * (1 - share)) :]
        if not len(ending):
            continue
        # No shift of a clip that trains may reach into that end.
        boundary = clips[ending[0]].start
        reaches_ending = np.array([clips[i].latest + clip_length > boundary for i in positions.tolist()])
        if not reaches_ending.all():
            is_held_out[ending] = True
            is_training[positions[reaches_ending]] = False
    return np.flatnonzero(is_training), np.flatnonzero(is_held_out)
