"""Needs Debian's package dataset-fashion-mnist."""

import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from export.runners import RUNNERS
from support import open_model
from torch import nn

import mslite_train as mt

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(part):
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28, 1) / np.float32(255), labels


def test_lenet_reaches_85_percent_and_keeps_it_in_int8():
    model, (x, y) = open_model("lenet_adam"), read("t10k")
    model.fit(*read("train"), epochs=2, seed=0)
    exports = [model.export_bytes(), model.export_bytes(quantize=True)]
    plain, small = (np.mean(mt.Model(export).predict(x).argmax(1) == y) for export in exports)
    print(f"float32: {plain:.2%}, {len(exports[0])} bytes. int8: {small:.2%}, {len(exports[1])} bytes.")
    assert abs(model.evaluate(x, y)["accuracy"] - plain) <= 0.0002
    assert plain >= 0.85
    assert abs(plain - small) <= 0.005
    assert len(exports[1]) < 0.3 * len(exports[0])


def depthwise_net(folder):
    def block(before, after, size, stride=1, groups=1):
        layer = nn.Conv2d(before, after, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(layer, nn.BatchNorm2d(after), nn.ReLU6())

    torch.manual_seed(0)
    body = block(1, 16, 3, 2), block(16, 16, 3, 1, 16), block(16, 32, 1), block(32, 32, 3, 2, 32), block(32, 64, 1)
    net = nn.Sequential(*body, block(64, 64, 3, 1, 64), block(64, 64, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    options = {"dynamo": False, "do_constant_folding": False}
    torch.onnx.export(net.append(nn.Linear(64, 10)), (torch.zeros(32, 1, 28, 28),), folder / "net.onnx", **options)
    return mt.TrainModel(mt.make_trainable(folder / "net.onnx", optimizer=mt.Adam(0.003)))


@pytest.mark.parametrize("name", ["lenet", "depthwise"])
def test_full_int8_costs_half_a_point_at_most(name, tmp_path):
    model = open_model("lenet_adam") if name == "lenet" else depthwise_net(tmp_path)
    assert (name == "depthwise") == any("running_mean" in key for key in model.get_weights())
    (x, y), (x_test, y_test) = read("train"), read("t10k")
    x, x_test = (images.reshape(-1, *model.inputs[0].shape[1:]) for images in (x, x_test))
    model.fit(x, y, epochs=2, seed=0, schedule=mt.schedules.cosine(model.learning_rate * 2, steps=len(x) // 16))
    found = {"float32": model.evaluate(x_test, y_test)["accuracy"]}
    for kind in "tflite", "onnx", "ms":
        data = model.export_bytes(format=kind, quantize="full", calibration=x[:200], in_place=False)
        scores = np.concatenate([RUNNERS[kind](data, part)[0] for part in np.split(x_test, 10)])
        found[kind] = np.mean(scores.argmax(1) == y_test)
    print(name, found)
    assert found["float32"] >= 0.8
    assert min(found.values()) >= found["float32"] - 0.005
