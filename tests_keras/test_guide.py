"""Runs the guide's Python and its commands, with the files that it takes for granted."""

import re
import shlex
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from exporting.runners import in_litert
from keras import layers
from test_converted_files import WHOLE, as_tflite

from mslite_train.cli import main

GUIDE = (Path(__file__).parents[1] / "docs" / "from-keras.md").read_text()


def samples(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", GUIDE, re.DOTALL | re.MULTILINE)


def test_its_code_runs_and_the_exports_have_learned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    y = np.arange(960) % 4
    x = np.float32(np.random.default_rng(0).normal(size=(960, 8, 8, 4)) + np.eye(4)[y, None, None])
    body = layers.Conv2D(16, 3, activation="relu"), layers.Flatten(), layers.Dense(4, "softmax", name="dense")
    net = keras.Sequential([keras.Input(x.shape[1:]), *body])
    net.save("net.keras")
    Path("net_int8.tflite").write_bytes(as_tflite(net, x[:99], **WHOLE, inference_input_type=tf.int8))
    np.savez("train.npz", x=x, y=y)

    def accuracy(scores, labels):
        return np.mean(np.argmax(scores, 1) == labels)

    with pytest.warns(UserWarning, match="quantized"):
        exec("".join(samples("python")), {"x": x, "y": y})
    assert accuracy(keras.models.load_model("tuned.keras")(x), y) > 0.95
    for name, labels in ("tuned.tflite", y), ("tuned_int8.tflite", y % 3):
        assert accuracy([in_litert(Path(name).read_bytes(), row[None])[0][0] for row in x[:40]], labels[:40]) > 0.9
    Path("tuned.keras").unlink()
    for command in "".join(samples("sh")).splitlines():
        assert main(shlex.split(command)[1:]) == 0
    assert accuracy(keras.models.load_model("tuned.keras")(x), y) > 0.95
