"""The guide to a wake word, which needs Debian's espeak-ng and sox."""

import re
import subprocess
from pathlib import Path

import numpy as np
import soundfile
from guides import follow

GAINS = 0.01, 4  # The first leaves a few hundred of 32,768 steps, and the second clips.


def moments_heard(samples):
    pcm = (samples.clip(-1, 1) * 32767).astype("<i2").tobytes()
    return [float(time) for time in re.findall(rb"at (\S+) s", subprocess.check_output(["./listen"], input=pcm))]


def test_the_int8_c_hears_its_word_once_at_any_loudness_and_not_in_silence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow("docs/wake-word.md")
    assert re.fullmatch(r"Marvin at 2\.\d s\n", Path("heard.txt").read_text())
    subprocess.run(["sox", "-R", "test.wav", "-r", "16000", "resampled.wav"], check=True)
    samples, _ = soundfile.read("resampled.wav")
    for gain in GAINS:
        assert [int(moment) for moment in moments_heard(gain * samples)] == [2]
    assert not moments_heard(np.zeros(48000))
