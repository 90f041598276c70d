"""Folders of sound. A net that returns its input shows which samples a dataset gives."""

import json
import wave
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy import signal

import mslite_train as mt
from mslite_train import layers
from mslite_train.cli import main
from mslite_train.cli.auto import sound
from mslite_train.cli.auto.design import Task
from mslite_train.data import splits
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import read_samples
from mslite_train.data.labels import Target
from mslite_train.runtime.open_model import manifest_and_interface_of

RATE = 16000


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tone(seconds, hertz=440, rate=RATE, amplitude=0.5):
    return amplitude * np.cos(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def room(seconds, *events):
    """Faint noise, with each (second, samples) of `events` in it."""
    samples = np.random.default_rng(0).normal(0, 0.001, round(seconds * RATE))
    for second, event in events:
        start = round(second * RATE)
        samples[start : start + len(event)] += event
    return samples


def write(path, samples, rate=RATE, subtype=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype)
    return path


def clips_of(data, shape=(RATE,)):
    with mt.Model(layers.Sequential([layers.Input(shape), layers.Rescaling(1.0)])) as model:
        return model.predict(data)


def classifier(classes=2, rate=RATE):
    spectrogram = layers.MelSpectrogram(fft_length=64, sequence_stride=400, num_mel_bins=4, sampling_rate=rate)
    net = [layers.Input((rate,)), spectrogram, layers.Rescaling(0.02), layers.Flatten(), layers.Dense(classes)]
    return mt.TrainModel(mt.make_trainable(layers.Sequential(net, seed=0), batch_size=4), threads=1)


def training_samples(data, classes=2):
    with classifier(classes) as model:
        manifest, interface = manifest_and_interface_of(model)
    target = Target("labels", interface.outputs[0].name, classes=classes)
    return read_samples(data, Binding(manifest, interface, [target], None), splits.FOR_TRAINING)


def augmented(samples, position, count=40):
    return samples.augmentation.read(np.full(count, position), [np.random.default_rng(seed) for seed in range(count)])


def two_classes(count=5):
    for number in range(count):
        write(f"sounds/low/{number}.wav", tone(0.3, 300 + number))
        write(f"sounds/high/{number}.wav", tone(0.3, 3000 + number))
    return "sounds"


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "tolerance"),
    [
        ("a.wav", "PCM_U8", 8000, 1, 0.02),  # A step of 8 bits is 0.008.
        ("a.WAV", "PCM_16", 16000, 2, 1e-4),
        ("a.wav", "PCM_24", 44100, 2, 2e-3),  # SciPy's filter has a ripple of about 0.1%.
        ("a.wav", "FLOAT", 96000, 6, 2e-3),
        ("a.flac", "PCM_24", 22050, 1, 2e-3),
        ("a.ogg", "VORBIS", 48000, 2, 0.03),  # These two are lossy.
        ("a.mp3", None, 44100, 2, 0.03),
    ],
)
def test_every_format_gives_what_scipy_does(name, subtype, rate, channels, tolerance):
    tracks = np.stack([tone(1, 300 * (channel + 1), rate) for channel in range(channels)], 1)
    if rate > 2 * RATE:
        tracks += tone(1, 11000, rate, 0.2)[:, None]  # Without a filter, this would come back at 5 kHz.
    tracks *= signal.windows.tukey(rate, 0.1)[:, None]
    (clip,) = clips_of(mt.data.audio(write(name, tracks, rate, subtype)))
    np.testing.assert_allclose(clip, signal.resample_poly(tracks.mean(1), RATE, rate), atol=tolerance)


def test_integers_are_divided_by_32768_and_a_short_clip_is_centered():
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.array([-32768, 16384], "<i2").tobytes())
    for shape in (6,), (6, 1), (1, 6):
        assert clips_of(mt.data.audio("a.wav"), shape).ravel().tolist() == [0, 0, -1, 0.5, 0, 0]


@pytest.mark.parametrize("second", [0, 1.7, 29.2])
def test_a_word_anywhere_in_a_long_recording_stays_whole(second):
    word = np.concatenate([tone(0.2, 5000, amplitude=0.02), tone(0.6)])
    (clip,) = clips_of(mt.data.audio(write("a.wav", room(30, (second, word)) + 0.1)))
    start = signal.correlate(clip - 0.1, word, "valid").argmax()
    np.testing.assert_allclose(clip[start : start + len(word)] - 0.1, word, atol=0.006)


def test_sound_that_does_not_fit_is_refused_kept_in_part_or_split():
    words = [(1, tone(0.5, 400, amplitude=0.2)), (3, tone(0.5, 800)), (5, tone(1.5, 1200, amplitude=0.1))]
    write("a.wav", room(8, *words))
    with pytest.raises(mt.InputError, match=r"a.wav has sound from 0.94 to 6.56 s.* takes 1 s.*long_clips='split'"):
        clips_of(mt.data.audio("a.wav"))
    for long_clips, pitches in ("loudest", [800]), ("split", [400, 800, 1200, 1200]):
        clips = clips_of(mt.data.audio("a.wav", long_clips=long_clips))
        assert np.abs(np.fft.rfft(clips)).argmax(1).tolist() == pitches


def test_the_natural_length_holds_the_longest_word():
    assert mt.data.audio(two_classes()).sample_shape == (RATE,)
    write("sounds/low/late.wav", room(4, (2, tone(1.3))))
    write("sounds/low/hum.wav", tone(12))
    data = mt.data.audio("sounds", sample_rate=8000)
    assert (data.sample_shape, data.class_names) == ((12000,), ["high", "low"])
    assert mt.data.audio("sounds", seconds=0.5).sample_shape == (8000,)
    with pytest.raises(mt.InputError, match=r"takes 1 s of sound. Leave seconds out"):
        clips_of(mt.data.audio("sounds", seconds=0.5))


def test_a_steady_recording_is_split_and_stays_on_one_side():
    for number in range(5):
        write(f"sounds/fan/{number}.wav", tone(6, 100))
        write(f"sounds/pump/{number}.wav", tone(7.5, 200))
    samples = training_samples(mt.data.audio("sounds"))
    files = np.array(dict(samples.extra_columns)["file"])
    training, held_out = samples.split(0.2)
    assert (len(training), len(held_out)) == (4 * 14, 14)
    assert not set(files[training]) & set(files[held_out])


def test_a_class_of_one_recording_gives_its_end_and_no_shift_reaches_that():
    write("sounds/fan/all.wav", np.concatenate([tone(7.6, 100), tone(1.9, 5000)]))
    write("sounds/pump/short.wav", tone(0.5))
    samples = training_samples(mt.data.audio("sounds", augment=True, noise=write("none.wav", np.zeros(9))))
    training, held_out = samples.split(0.2)
    assert (len(training), len(held_out)) == (8, 2)

    def share_of_the_ending(clips):
        powers = np.abs(np.fft.rfft(clips)) ** 2
        return powers[:, 4990:5010].sum(1) / powers.sum(1)

    assert share_of_the_ending(samples.arrays[0][held_out]).min() > 0.9
    assert max(share_of_the_ending(augmented(samples, position)).max() for position in training) < 0.002


def test_speakers_stay_on_one_side():
    for word in "no", "yes":
        for speaker in "abcde":
            for take in range(2):
                write(f"sounds/{word}/{speaker}_nohash_{take}.wav", tone(0.1))
    samples = training_samples(mt.data.audio("sounds"))
    speakers = np.array([Path(file).name[0] for file in dict(samples.extra_columns)["file"]])
    training, held_out = (set(speakers[positions]) for positions in samples.split(0.2))
    assert (len(training), len(held_out), training & held_out) == (4, 1, set())


def test_augmentation_shifts_the_whole_word_and_mixes_in_the_noise_folder():
    write(f"{two_classes(1)}/_background_noise_/whistle.wav", tone(0.5, 6000))
    data = mt.data.audio("sounds", augment=True)
    assert data.class_names == ["high", "low"]
    samples = training_samples(data)
    clips = augmented(samples, dict(samples.extra_columns)["file"].index("sounds/low/0.wav"))
    word = tone(0.3, 300)
    matches = np.array([signal.correlate(clip, word, "valid") for clip in clips])
    cosines = matches.max(1) / np.linalg.norm(clips, axis=1) / np.linalg.norm(word)
    assert 0.85 < cosines.min() < cosines.max() == pytest.approx(1, abs=1e-4)
    assert np.ptp(matches.argmax(1)) > 0.5 * RATE
    assert matches.max(1).max() > 5 * matches.max(1).min()
    whistling = np.abs(np.fft.rfft(clips))[:, 5000:].argmax(1) == 1000
    assert 0.3 < whistling.mean() < 0.8
    assert np.abs(clips).max() <= 1


def test_a_checkpoint_resumes_an_augmented_run_exactly():
    data = mt.data.audio(two_classes(), augment=True)
    weights = []
    for checkpoint, stages in ("whole.ckpt", [3]), ("parts.ckpt", [1, 3]):
        for epochs in stages:
            with classifier() as model:
                model.fit(data, epochs=epochs, seed=1, checkpoint=checkpoint, verbose=0)
                last = model.get_weights()
        weights.append(last)
    np.testing.assert_equal(*weights)


def test_the_rate_goes_with_the_model():
    net = layers.Sequential([layers.Input((4000,)), layers.Dense(2)], seed=0)
    with mt.TrainModel(mt.make_trainable(net)) as model:
        model.fit(mt.data.audio(two_classes(), sample_rate=8000), verbose=0)
        model.export("net.c")
        model.export("net.tflite")
    assert "#define NET_INPUT_SAMPLE_RATE 8000" in Path("net.h").read_text()
    with mt.Model("net.tflite") as model:
        expected = model.predict(np.float32([tone(0.5, rate=8000) * np.hanning(4000)]))
        write("a.wav", tone(0.5) * np.hanning(8000))
        np.testing.assert_allclose(model.predict(mt.data.audio("a.wav")), expected, atol=0.01)
        with pytest.raises(mt.InputError, match="takes sound at 8000 Hz, and sample_rate is 16000"):
            model.predict(mt.data.audio("a.wav", sample_rate=RATE))


def test_a_spectrogram_layer_tells_the_rate():
    with classifier(rate=8000) as model:
        expected = model.predict(np.float32([tone(1, rate=8000)]))
        np.testing.assert_array_equal(
            model.predict(mt.data.audio(write("a.wav", tone(1, rate=8000), 8000, "FLOAT"))), expected
        )


@pytest.mark.parametrize("suffix", ["wav", "aiff", "flac", "ogg"])
def test_a_truncated_file_is_refused(suffix):
    path = Path(write(f"a.{suffix}", 200 * room(1)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 5])
    with pytest.raises(mt.InputError, match=f"a.{suffix} .*(cut short|damaged|no sound)"):
        clips_of(mt.data.audio(path))


def test_a_file_that_was_recorded_into_a_pipe_has_no_true_size():
    data = Path(write("a.wav", tone(1))).read_bytes()
    Path("a.wav").write_bytes(data[:40] + b"\xff" * 4 + data[44:])
    np.testing.assert_allclose(clips_of(mt.data.audio("a.wav"))[0], tone(1), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Path("a.wav").touch(), "is empty"),
        (lambda: Path("a.wav").write_text("Not found"), "damaged or of another format"),
        (lambda: write("a.wav", []), "no sound"),
        (lambda: write("a.wav", [0, np.nan], subtype="FLOAT"), "a sample of nan"),
        (lambda: write("a.wav", [0, 9000.0], subtype="FLOAT"), "a sample of 9000"),
        (lambda: write("a.wav", [0.0], 1), "a rate of 1 Hz"),
        (lambda: write("a.wav", np.zeros(3_601_000, np.int16), 1000, "PCM_U8"), "3,601 s, and the limit is 3,600"),
    ],
)
def test_a_bad_file_is_named(make, message):
    make()
    with pytest.raises(mt.InputError, match=f"a.wav .*{message}"):
        clips_of(mt.data.audio("a.wav"))


def test_other_mistakes():
    with pytest.raises(mt.InputError, match="begin it with a MelSpectrogram"):
        clips_of(mt.data.audio(two_classes()), (49, 40, 1))
    with pytest.raises(FileNotFoundError, match=r"street.wav"):
        training_samples(mt.data.audio("sounds", noise="street.wav"))
    Path("sounds/low/memo.m4a").touch()
    with pytest.raises(mt.InputError, match=r"memo.m4a.*Convert them to WAV"):
        clips_of(mt.data.audio("sounds"))


def test_autos_net_hears_quiet_and_loud_recordings_alike():
    net = sound.design(Task(data=mt.data.audio(two_classes(1)), sample_shape=(RATE,), class_count=2)).net
    clip = np.pad(tone(0.5) * np.hanning(RATE // 2), RATE // 4)
    with mt.Model(net) as model:
        loud, quiet, silent = model.predict(np.float32([clip, clip / 300, 0 * clip]))
    np.testing.assert_allclose(quiet, loud, atol=1e-5)
    assert abs(silent - loud).max() > 1e-3


def test_the_command_predicts_each_part_of_a_recording(capsys):
    with classifier() as model:
        model.fit(mt.data.audio(two_classes(), augment=True), epochs=40, seed=0, verbose=0)
        model.save("net.ms")
    write("talk.flac", room(4, (0.5, tone(0.3, 3000)), (2.5, tone(0.3, 300))))
    assert main(["predict", "net.ms", "talk.flac"]) == 1
    assert "--long-clips split" in capsys.readouterr().err
    assert main(["predict", "net.ms", "talk.flac", "--long-clips", "split", "-o", "answers.json"]) == 0
    rows = json.loads(Path("answers.json").read_text())
    assert [(row["start"], row["prediction"]) for row in rows] == [("0.15", "high"), ("2.15", "low")]
