"""Follows the guide."""

from pathlib import Path

import keras
import numpy as np
import pytest
from export.runners import in_litert
from guides import follow


def test_its_code_runs_and_the_exports_have_learned(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    with pytest.warns(UserWarning, match="quantized"):
        names = follow("docs/from-keras.md")
    x, y, tuned = np.float32(names["x"]), names["y"], keras.models.load_model("tuned.keras")
    assert np.mean(np.argmax(tuned(x), 1) == y) > 0.9
    probability = float(capfd.readouterr().out.partition("the probability ")[2][:4])
    assert probability == pytest.approx(float(tuned(0 * x[:1])[0, 0]), abs=0.03)
    for name, labels in ("deployed.tflite", y), ("tuned.tflite", y % 3):
        scores = [in_litert(Path(name).read_bytes(), row[None])[0][0] for row in x[:40]]
        assert np.mean(np.argmax(scores, 1) == labels[:40]) > 0.85
