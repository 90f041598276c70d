"""Train `auto`'s net on eight synthetic words, and measure its int8 C on an emulated Cortex-M4.

It needs the `test` extra, Debian's espeak-ng, and what microcontroller.py needs. The test clips are spoken by voices
that training never hears, at any moment of a second, and half of them over noise. The exit status is 1 if a figure
misses its target.
"""

import argparse
import io
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr
from microcontroller import COMPILE, LINUX_CALLS, build, count_instructions, run

# The net and its training were chosen on the first set alone, which shares no word and no voice with the second.
WORDS = {
    "tuning": ["zero", "one", "two", "three", "four", "five", "six", "nine"],
    "report": ["yes", "no", "up", "down", "left", "right", "stop", "go"],
}
ACCENTS = ["en-us", "en", "en-gb-scotland", "en-gb-x-rp", "en-gb-x-gbclan", "en-029"]
TRAINING_TAKES, TEST_TAKES = 2, 5  # Of each word by each voice.
RATE = 16000
COMMAND = "mslite-train fit auto sounds --export net.c --quantize full"
MIN_ACCURACY = 0.95
MAX_FLASH = 64_000
MAX_RAM = 24_000
# A Linux program for qemu-arm, which turns each clip on its standard input into the output.
MAIN = f"""
{LINUX_CALLS}
void _start(void) {{
  static float clip[NET_INPUT_SIZE], output[NET_OUTPUT_SIZE];
  while (call_linux(0, clip, sizeof clip, READ) > 0) {{
    net_predict(clip, output);
    call_linux(1, output, sizeof output, WRITE);
  }}
  call_linux(0, 0, 0, EXIT);
}}
"""


def voices_of(word_set):
    """Return the voices to train and to test on. Those of a family, such as klatt2 and klatt3, stay together."""
    listing = subprocess.check_output(["espeak-ng", "--voices=variant"], text=True)
    families = {}
    for voice in sorted(re.findall(r"!v/(\S+)", listing), key=str.lower):
        if voice not in ("Mr", "fast"):  # One name is cut at its space, and the other is no voice of its own.
            families.setdefault(re.sub(r"(\d|Robot|f)$", "", voice), []).append(voice)
    half = list(families.values())[list(WORDS).index(word_set) :: 2]
    test = [voice for family in half[::3] for voice in family]
    return [voice for family in half for voice in family if voice not in test], test


def speak(word, voice, random):
    """Return the samples and their rate, in a random accent, speed and pitch."""
    options = f"-v {random.choice(ACCENTS)}+{voice} -s {random.integers(130, 200)} -p {random.integers(30, 70)}"
    return soundfile.read(io.BytesIO(subprocess.check_output(["espeak-ng", *options.split(), "--stdout", word])))


def as_heard(samples, rate, random):
    """Return a second with the word anywhere in it, its peak from -30 to 0 dB, and perhaps noise 15 to 30 dB below."""
    word = soxr.resample(samples, rate, RATE)
    word = word[: np.flatnonzero(np.abs(word) > 1e-3)[-1]][:RATE]
    word *= 10 ** random.uniform(-1.5, 0) / np.abs(word).max()
    before = random.integers(RATE - len(word) + 1)
    clip = np.pad(word, (before, RATE - len(word) - before))
    if random.random() < 0.5:
        clip += random.normal(0, word.std() * 10 ** random.uniform(-1.5, -0.75), RATE)
    return np.rint(clip.clip(-1, 1) * 32767) / 32768


def make_clips(folder, word_set):
    """Write the training clips into sounds/ as espeak-ng speaks them, and the test clips into test.npz."""
    random = np.random.default_rng(0)
    training_voices, test_voices = voices_of(word_set)
    clips, labels = [], []
    for label, word in enumerate(sorted(WORDS[word_set])):
        (folder / "sounds" / word).mkdir(parents=True)
        for take in range(TRAINING_TAKES):
            for voice in training_voices:
                soundfile.write(folder / "sounds" / word / f"{voice}_{take}.wav", *speak(word, voice, random))
        for _ in range(TEST_TAKES):
            clips += [as_heard(*speak(word, voice, random), random) for voice in test_voices]
            labels += [label] * len(test_voices)
    np.savez(folder / "test.npz", x=np.float32(clips), y=labels)
    print(f"{len(training_voices)} voices to train on, and {len(test_voices)} to test on")


def linked_sizes(folder):
    """Return the flash and the static RAM of net_predict, with all that it needs of libm and the C library."""
    link = "-nostartfiles -Wl,--gc-sections,--entry=net_predict net.o -lm -o alone"
    subprocess.run([*COMPILE.split(), *link.split()], cwd=folder, check=True)
    listing = subprocess.check_output(["arm-none-eabi-size", "alone"], cwd=folder, text=True)
    text, data, bss = map(int, listing.splitlines()[1].split()[:3])
    return text + data, data + bss


def measure(folder):
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "mslite_train", *COMMAND.split()[1:]], cwd=folder, check=True)
    seconds = time.perf_counter() - started
    stack = build(folder, main=MAIN)["stack"]
    flash, static_ram = linked_sizes(folder)
    with np.load(folder / "test.npz") as test:
        clips, labels = test["x"], test["y"]
    # A net for longer words takes more than a second.
    length = int(re.search(r"NET_INPUT_SIZE (\d+)", (folder / "net.h").read_text())[1])
    clips = np.pad(clips, ((0, 0), (0, length - RATE)))
    outputs = run(folder, clips).view(np.float32).reshape(len(clips), -1)
    return {
        "accuracy": round(float((outputs.argmax(1) == labels).mean()), 4),
        "test clips": len(clips),
        "flash": flash,
        "ram with the stack": static_ram + stack,
        "instructions": count_instructions(folder, clips[0]),
        "seconds of the command": round(seconds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", choices=WORDS, default="report", help="the set of words and voices")
    parser.add_argument("--folder", type=Path, help="keep the clips and the C here, and use its clips again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        if not (folder / "test.npz").exists():
            make_clips(folder, options.words)
        results = measure(folder)
    print(", ".join(f"{key} {value:,}" for key, value in results.items()))
    if results["accuracy"] < MIN_ACCURACY or results["flash"] > MAX_FLASH or results["ram with the stack"] > MAX_RAM:
        sys.exit(f"The targets are an accuracy of {MIN_ACCURACY}, {MAX_FLASH:,} bytes of flash and {MAX_RAM:,} of RAM.")


if __name__ == "__main__":
    main()
