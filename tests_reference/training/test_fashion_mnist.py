"""Needs Debian's package dataset-fashion-mnist."""

import gzip
from pathlib import Path

import numpy as np
from support import open_model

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
