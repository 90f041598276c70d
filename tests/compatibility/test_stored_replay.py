"""`replay_1` has a replay memory, and a checkpoint whose best weights are its start. As a program, this writes them."""

import shutil
from pathlib import Path

import numpy as np
from compiler.onnx_text import MLP
from support import assert_same_weights

import mslite_train as mt

FOLDER = Path(__file__).parent / "replay_1"
Y = np.arange(24) % 3
X = (3 * np.eye(4)[Y] + np.sin(np.arange(96)).round(2).reshape(24, 4) / 4).astype(np.float32)
NAMES = np.array(["ant", "bee", "cat"])


def train_on_wrong_labels(model, checkpoint, epochs):
    stopping = mt.EarlyStopping(patience=5, include_start=True)
    return model.fit(X, (Y + 1) % 3, epochs=epochs, validation_data=(X, Y), callbacks=[stopping], checkpoint=checkpoint)


def test_the_memory_teaches_its_classes_in_another_order(tmp_path):
    model = mt.TrainModel(mt.make_trainable(MLP, batch_size=4, optimizer=mt.Adam(0.05)), seed=0)
    model.set_class_names(["cat", "ant", "bee"])
    model.fit(X[:1] + 0.1, ["ant"], epochs=20, replay=mt.Replay(shutil.copy(FOLDER / "memory.npz", tmp_path)))
    assert model.evaluate(X, NAMES[Y])["accuracy"] == 1


def test_the_run_goes_on_and_ends_at_its_start(tmp_path):
    model = mt.TrainModel(FOLDER / "net.ms")
    start = model.get_weights()
    history = train_on_wrong_labels(model, shutil.copy(FOLDER / "run.ckpt", tmp_path), epochs=2)
    assert history.kept_start
    assert_same_weights(model.get_weights(), start)


if __name__ == "__main__":
    FOLDER.mkdir()
    trained = mt.TrainModel(mt.make_trainable(MLP, batch_size=8, optimizer=mt.Adam(0.05)), seed=0)
    trained.fit(X, NAMES[Y], epochs=20, replay=mt.Replay(FOLDER / "memory.npz", per_class=4))
    trained.save(FOLDER / "net.ms")
    train_on_wrong_labels(trained, FOLDER / "run.ckpt", epochs=1)
