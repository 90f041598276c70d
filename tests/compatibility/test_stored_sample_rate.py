"""`sample_rate_1` has a model that was trained on sound at 8 kHz. Run as a program, this writes it."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile

import mslite_train as mt
from mslite_train import layers

PATH = Path(__file__).parent / "sample_rate_1" / "sound.ms"


def test_recordings_are_resampled_to_its_rate(tmp_path):
    def hum(rate):
        time = np.arange(rate // 100) / rate
        return np.sin(2 * np.pi * 500 * time) * np.sin(np.pi * 100 * time) ** 2

    soundfile.write(tmp_path / "a.wav", hum(48000), 48000, "FLOAT")
    with mt.TrainModel(PATH, threads=1) as model:
        expected = model.predict(np.float32([hum(8000)]))
        np.testing.assert_allclose(model.predict(mt.data.audio(tmp_path)), expected, atol=1e-3)


if __name__ == "__main__":
    net = layers.Sequential([layers.Input((80,)), layers.Dense(2)], seed=0)
    with tempfile.TemporaryDirectory() as folder, mt.TrainModel(mt.make_trainable(net, batch_size=2)) as model:
        for name, level in {"above": 0.5, "below": -0.5}.items():
            Path(folder, name).mkdir()
            soundfile.write(Path(folder, name, "a.wav"), np.full(80, level), 8000)
        model.fit(mt.data.audio(folder, sample_rate=8000))
        PATH.parent.mkdir(exist_ok=True)
        model.save(PATH)
