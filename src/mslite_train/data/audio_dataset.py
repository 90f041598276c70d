"""The dataset of a folder of sound recordings.

All recordings are decoded before the first step, since where their sound lies decides which clips they give.
"""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias, get_args

import numpy as np

from mslite_train.arguments import check_flag, check_integer, check_non_negative
from mslite_train.data import audio_files, splits
from mslite_train.data.audio_augmentation import ClipAugmenter
from mslite_train.data.audio_clips import MAX_EVENT_SECONDS, Clip, Envelope
from mslite_train.data.audio_files import SOUND_FILES
from mslite_train.data.audio_split import split_clips
from mslite_train.data.audio_store import Recording, RecordingStore
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import Augmentation, Dataset, Samples
from mslite_train.data.folder_dataset import FolderDataset, paths_of, samples_of_files
from mslite_train.data.folders import ClassFolder
from mslite_train.errors import InputError, Option
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.system.files import PathLike, path_of
from mslite_train.system.lazy_samples import lazy_samples

LongClips: TypeAlias = Literal["refuse", "loudest", "split"]
DEFAULT_RATE = 16000
_MIN_CLIP_SECONDS, _MAX_CLIP_SECONDS = 0.1, 60
_CLIP_SECONDS_STEP = 0.25  # The natural length of a clip is a multiple of this, and at least a second.


def audio(
    path: PathLike | Sequence[PathLike],
    *,
    sample_rate: int | None = None,
    seconds: float | None = None,
    long_clips: LongClips = "refuse",
    augment: bool = False,
    noise: PathLike | None = None,
) -> Dataset:
    """Return the recordings in a folder that has a subfolder for each class. For `predict`, it may be any files.

    A sample is a clip of one channel from -1 to 1, as long as the model's input. `sample_rate` defaults to the rate
    that the model has stored, or else to 16000. For a new net, `sample_shape` has `seconds` of sound, or by default
    enough for the longest word or event.

    A short recording is padded with silence, and a long one loses its quiet beginning and end. If its sound still does
    not fit, `long_clips` decides: "refuse" it, keep its "loudest" part, or "split" it into several samples.

    `augment=True` shifts the clips that train, changes their gain, and mixes in noise. That is synthetic, or
    from the subfolder `_background_noise_`. `noise` names another file or folder for it, and implies `augment`.
    """
    return AudioDataset(paths_of(path), AudioOptions(sample_rate, seconds, long_clips, augment, noise))


@dataclass(frozen=True)
class AudioOptions:
    """The arguments of `audio`."""

    sample_rate: int | None = None
    seconds: float | None = None
    long_clips: LongClips = "refuse"
    augment: bool = False
    noise: PathLike | None = None

    def __post_init__(self) -> None:
        if self.sample_rate is not None:
            check_integer(str(Option.SAMPLE_RATE), self.sample_rate, audio_files.MIN_RATE, audio_files.MAX_RATE)
        if self.seconds is not None:
            seconds = check_non_negative(str(Option.SECONDS), self.seconds)
            if not _MIN_CLIP_SECONDS <= seconds <= _MAX_CLIP_SECONDS:
                raise InputError(
                    f"{Option.SECONDS} must be from {_MIN_CLIP_SECONDS} to {_MAX_CLIP_SECONDS}, got {seconds:g}."
                )
        if self.long_clips not in get_args(LongClips):
            raise InputError(f"long_clips must be one of {get_args(LongClips)}, got {self.long_clips!r}.")
        check_flag("augment", self.augment)


class AudioDataset(FolderDataset):
    def __init__(self, paths: Sequence[str], options: AudioOptions) -> None:
        audio_files.check_libraries()
        super().__init__(paths, SOUND_FILES)
        self._options = options
        self._store_at = functools.cache(RecordingStore)

    @property
    def sample_rate(self) -> int:
        """The rate of `sample_shape`, and of a model that has stored none."""
        return int(self._options.sample_rate or DEFAULT_RATE)

    @property
    def sample_shape(self) -> tuple[int, ...]:
        if self._options.seconds:
            return (round(self._options.seconds * self.sample_rate),)
        store = self._store_at(self.sample_rate)
        durations = [store.load(file).envelope.sound().length / store.rate for file in self._unlabelled_files(None, ())]
        longest = max([1, *(seconds for seconds in durations if seconds <= MAX_EVENT_SECONDS)])
        return (math.ceil(math.ceil(longest / _CLIP_SECONDS_STEP) * _CLIP_SECONDS_STEP * store.rate),)

    def _read(self, binding: Binding, purpose: splits.Purpose) -> Samples:
        slot = binding.single_input("Sound")
        store = self._store_at(self._bind_rate(binding))
        clip_length = _clip_length(slot)
        if self._options.seconds and round(self._options.seconds * store.rate) != clip_length:
            raise InputError(f"The model takes {clip_length / store.rate:g} s of sound. Leave {Option.SECONDS} out.")
        files, file_labels = self._files_and_labels(binding, purpose)
        recordings = [store.load(file) for file in files]
        clips: list[Clip] = []
        file_numbers: list[int] = []  # For each clip.
        for number, file in enumerate(files):
            file_clips = self._clips_of(file, recordings[number].envelope, clip_length)
            clips += file_clips
            file_numbers += [number] * len(file_clips)

        def read(positions: Array) -> Array:
            return np.stack([store.read(recordings[file_numbers[i]], clips[i].start, clip_length) for i in positions])

        features = lazy_samples(read, (len(clips), *slot.info.shape[1:]), np.float32, is_slow=False)
        labels = [array[file_numbers] for array in file_labels]
        samples = samples_of_files(binding, [files[number] for number in file_numbers], features, labels)
        classes = file_labels[0].ravel() if file_labels else np.zeros(len(files))
        samples.split = functools.partial(split_clips, files, classes, np.array(file_numbers), clips, clip_length)
        if len(clips) > len(files):
            samples.extra_columns.append(("start", [f"{max(clip.start, 0) / store.rate:.2f}" for clip in clips]))
        if (self._options.augment or self._options.noise is not None) and purpose == splits.FOR_TRAINING:
            noises = [store.load(file) for file in self._noise_files(binding)]
            sources = [recordings[number] for number in file_numbers]
            samples.augmentation = _augmentation(store, noises, sources, clips, slot.info.shape[1:])
        return samples

    def _bind_rate(self, binding: Binding) -> int:
        stored = binding.metadata.sample_rate
        asked = self._options.sample_rate
        if stored and asked and stored != asked:
            raise InputError(
                f"The model takes sound at {stored} Hz, and {Option.SAMPLE_RATE} is {asked}. Leave it out: recordings "
                "of any rate are resampled."
            )
        rate = check_integer("The model's rate", stored or self.sample_rate, audio_files.MIN_RATE, audio_files.MAX_RATE)
        binding.update_metadata(sample_rate=rate)
        return rate

    def _clips_of(self, file: str, envelope: Envelope, clip_length: int) -> list[Clip]:
        sound = envelope.sound()
        if sound.length <= clip_length:
            return [envelope.clip_around(sound, clip_length)]
        if self._options.long_clips == "loudest":
            return [envelope.loudest_clip(clip_length)]
        if self._options.long_clips == "split" or envelope.is_long_and_steady():
            return envelope.all_clips(clip_length)
        rate = envelope.rate
        split, loudest = (Option.LONG_CLIPS.spell(choice) for choice in ("split", "loudest"))
        raise InputError(
            f"{file} has sound from {sound.start / rate:.2f} to {sound.stop / rate:.2f} s, and the model takes "
            f"{clip_length / rate:g} s at {rate} Hz. Pass {split} to make several samples of such a recording, or "
            f"{loudest} to keep its loudest part. Or give a new net a longer input, with {Option.SECONDS}."
        )

    def _noise_files(self, binding: Binding) -> list[str]:
        if self._options.noise is not None:
            path = path_of(self._options.noise)
            any_sounds = replace(SOUND_FILES, reserved_folder=None)
            return ClassFolder(path, any_sounds).files(splits.FOR_TRAINING) if os.path.isdir(path) else [path]
        return self._open_folder(self._paths[0], binding).reserved_files() if self._is_one_folder else []


def _clip_length(slot: InputSpec) -> int:
    info = slot.info
    length = math.prod(info.shape[1:])
    if info.dtype.kind != "f" or length not in info.shape[1:]:
        raise InputError(
            f"The input {info.name!r} is {info.dtype}{list(info.shape)}, and sound needs floats along one axis of "
            "time. If the net takes a spectrogram, begin it with a MelSpectrogram layer, or pass arrays."
        )
    return length


def _augmentation(
    store: RecordingStore,
    noises: Sequence[Recording],
    sources: Sequence[Recording],
    clips: Sequence[Clip],
    sample_shape: tuple[int, ...],
) -> Augmentation:
    """`sources` has the recording of each clip."""
    augmenter = ClipAugmenter(store, noises, math.prod(sample_shape))

    def read(positions: Array, generators: Sequence[np.random.Generator]) -> Array:
        batch = [augmenter.read(sources[i], clips[i], random) for i, random in zip(positions, generators, strict=True)]
        return np.reshape(batch, (len(batch), *sample_shape))

    def change(batch: Array, generators: Sequence[np.random.Generator]) -> Array:
        return np.reshape(list(map(augmenter.change, batch.reshape(len(batch), -1), generators)), batch.shape)

    noise_length = sum(noise.envelope.length for noise in noises)
    return Augmentation(
        read, change, f"shifts, gain, and {len(noises)} recordings of noise with {noise_length} samples"
    )
