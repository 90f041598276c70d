"""Decodes sound files with `soundfile`, and resamples them with `soxr`.

A recording comes out as one channel of floats from -1 to 1, a block at a time, so its size does not matter to memory.
"""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mslite_train.data.folders import FileKind
from mslite_train.errors import InputError, UnsupportedError
from mslite_train.runtime.arrays import Array

SOUND_FILES = FileKind(
    noun="recording",
    suffixes=(".aif", ".aiff", ".au", ".caf", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".w64", ".wav", ".wave"),
    unsupported_suffixes=(".3gp", ".aac", ".amr", ".m4a", ".mp4", ".pcm", ".raw", ".webm", ".wma"),
    usual_formats="WAV or FLAC",
    reserved_folder="_background_noise_",
)
MIN_RATE, MAX_RATE = 1000, 768_000
MAX_SECONDS = 3600
_BLOCK_VALUES = 2**18
_UNKNOWN_LENGTH = 2**63 - 1
_MAX_PEAK = 16  # Floats may overshoot 1 a little. Far above that, they are on an integer's scale.
# libsndfile reads what there is of a truncated file, and only its log has the size that the header gives.
_SIZE_MISMATCH = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_MIN_PLACEHOLDER_BYTES = 0x7F000000  # A program that records into a pipe gives such a size, since it knows none.


def check_libraries() -> None:
    try:
        for name in ("soundfile", "soxr"):
            importlib.import_module(name)
    except ImportError:
        raise UnsupportedError("Reading sound needs soundfile and soxr: pip install 'mslite-train[audio]'.") from None


def decode(path: str, rate: int) -> Iterator[Array]:
    """Yield the recording at `rate` in blocks, as the mean of its channels."""
    import soundfile
    import soxr

    if not os.path.isfile(path) and os.path.exists(path):
        raise InputError(f"{path} is not a regular file.")
    if not os.path.getsize(path):
        raise InputError(f"{path} is empty. Remove it.")
    try:
        # Given a name, libsndfile would take any bytes in a .au file for sound. It closes the descriptor.
        with soundfile.SoundFile(os.open(path, os.O_RDONLY)) as file:
            _check_header(path, file)
            resampler = soxr.ResampleStream(file.samplerate, rate, 1) if file.samplerate != rate else None
            for block in _read_blocks(path, file):
                yield resampler.resample_chunk(block) if resampler else block
            if resampler:
                yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path} cannot be read as sound: it is damaged or of another format. libsndfile says: {error.error_string}"
        ) from None


def _check_header(path: str, file: Any) -> None:
    if not MIN_RATE <= file.samplerate <= MAX_RATE:
        raise InputError(f"{path} has a rate of {file.samplerate:,} Hz. Expected {MIN_RATE:,} to {MAX_RATE:,} Hz.")
    if file.frames == _UNKNOWN_LENGTH:
        raise InputError(f"{path} does not say how long it is, so it is cut short or unfinished. Convert it to WAV.")
    seconds = file.frames / file.samplerate
    if seconds > MAX_SECONDS:
        raise InputError(f"{path} lasts {seconds:,.0f} s, and the limit is {MAX_SECONDS:,} s. Cut it into parts.")
    for declared, present in _SIZE_MISMATCH.findall(file.extra_info):
        if int(present) < int(declared) < _MIN_PLACEHOLDER_BYTES:
            raise InputError(
                f"{path} is cut short: it has {int(present):,} of {int(declared):,} bytes of sound. Copy it again, or "
                "remove it."
            )


def _read_blocks(path: str, file: Any) -> Iterator[Array]:
    block_frames = _BLOCK_VALUES // file.channels
    has_samples = False
    while len(block := file.read(block_frames, "float32", always_2d=True)):
        peak = np.abs(block).max()
        if not peak <= _MAX_PEAK:
            raise InputError(f"{path} has a sample of {peak:g}, and sound is from -1 to 1. Scale it, or remove it.")
        has_samples = True
        yield block.mean(1)
    if not has_samples:
        raise InputError(f"{path} has no sound, by its header. It may be unfinished. Repair it, or remove it.")
