"""`images_1` has checkpoints of the command on a folder, from before and after images were decoded by the batch.

Run as a program with a checkpoint's name, this writes that with the version that is installed.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper, parser
from PIL import Image

import mslite_train as mt
from mslite_train.cli import main

FOLDER = Path(__file__).parent / "images_1"


def fit(folder, checkpoint, epochs):
    """Return the weights after that many epochs."""
    random = np.random.RandomState(0)
    for index in range(24):
        path = Path(folder, "photos", "abc"[index % 3], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.randint(0, 256, (4, 4, 3), np.uint8)).save(path)
    trained = Path(folder, "trained.ms")
    files = [FOLDER / "net.ms", Path(folder, "photos"), "--checkpoint", checkpoint, "-o", trained]
    options = f"--epochs {epochs} --seed 1 --validation-split 0.3 --mean 0.4 0.5 0.6 --std 0.3"
    assert main(["fit", *map(str, files), *options.split()]) == 0
    return mt.TrainModel(trained).get_weights()["w"]


@pytest.mark.parametrize("name", ["whole", "by_batch"])
def test_it_goes_on_as_its_release_did(tmp_path, name):
    checkpoint = shutil.copy(FOLDER / f"{name}.ckpt", tmp_path)
    fit(tmp_path, checkpoint, 2)
    np.testing.assert_allclose(fit(tmp_path, checkpoint, 3), np.load(FOLDER / f"{name}.npy"), atol=1e-5)


if __name__ == "__main__":
    if not (FOLDER / "net.ms").exists():
        FOLDER.mkdir()
        net = parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
            net (float[N, 3, 4, 4] x) => (float[N, 3] y) { f = Flatten (x) y = MatMul (f, w) }""")
        net.graph.initializer.append(numpy_helper.from_array(np.zeros((48, 3), np.float32), "w"))
        (FOLDER / "net.ms").write_bytes(mt.make_trainable(net.SerializeToString(), batch_size=4, optimizer=mt.SGD(0.1)))
    with tempfile.TemporaryDirectory() as scratch:
        fit(scratch, Path(scratch, "first.ckpt"), 1)
        shutil.copy(Path(scratch, "first.ckpt"), FOLDER / f"{sys.argv[1]}.ckpt")
        np.save(FOLDER / f"{sys.argv[1]}.npy", fit(scratch, Path(scratch, "unbroken.ckpt"), 3))
