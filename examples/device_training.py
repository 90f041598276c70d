"""Train on a device that may be switched off at any moment, then export. A second run resumes the first.

python device_training.py net_train.ms samples.npz out    # as a service would; the arrays are x and y
python device_training.py --demo                          # with a made-up task and a power cut; needs onnx
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mslite_train as mt

EPOCHS = 20
VALIDATION_SPLIT = 0.1


def train(model_path, data_path, folder):
    folder.mkdir(parents=True, exist_ok=True)
    with np.load(data_path) as data, mt.TrainModel(model_path) as model:
        x, y = data["x"], data["y"]
        steps_per_epoch = math.ceil((1 - VALIDATION_SPLIT) * len(x) / model.batch_size)
        history = model.fit(
            x,
            y,
            epochs=EPOCHS,
            validation_split=VALIDATION_SPLIT,
            schedule=mt.schedules.cosine(model.learning_rate, steps=EPOCHS * steps_per_epoch),
            callbacks=[mt.EarlyStopping(patience=5)],
            checkpoint=folder / "run.ckpt",
            checkpoint_every=200,
            # Continue an unfinished run on these samples. Otherwise start a new run from the last run's weights.
            resume="weights",
            verbose=2,
        )
        model.export(folder / "net.ms", quantize=True)
    history.to_csv(folder / "history.csv")
    print(f"Exported {folder / 'net.ms'}, with the validation loss {min(history['val_loss']):.3f}.")


def write_demo_task(folder):
    """Write a small training model, and made-up readings of 16 sensors that are labelled with one of 4 states."""
    from onnx import numpy_helper, parser

    rng = np.random.default_rng(0)
    net = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 13]>
        net (float[1, 16] x) => (float[1, 4] scores) {
            hidden = MatMul(x, first)
            active = Relu(hidden)
            scores = MatMul(active, second)
        }
    """)
    for name, shape in (("first", (16, 64)), ("second", (64, 4))):
        weight = rng.normal(0, 0.2, shape).astype(np.float32)
        net.graph.initializer.append(numpy_helper.from_array(weight, name))
    training_model = mt.make_trainable(net.SerializeToString(), optimizer=mt.Adam(1e-3))
    (folder / "net_train.ms").write_bytes(training_model)
    x = rng.normal(size=(40_000, 16))
    y = np.abs(x[:, :4]).argmax(axis=1)  # The state is the strongest of the first four sensors.
    np.savez(folder / "samples.npz", x=x, y=y)


def demo(folder):
    """Train in a child process, kill it soon after its first checkpoint, and start it again."""
    write_demo_task(folder)
    command = [sys.executable, __file__, folder / "net_train.ms", folder / "samples.npz", folder]
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (folder / "run.ckpt").exists():
            time.sleep(0.01)
        time.sleep(0.3)
        process.kill()
    print("The power is cut. And it is back:", flush=True)
    subprocess.run(command, check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, metavar="MODEL DATA FOLDER")
    parser.add_argument("--demo", action="store_true", help="the default without paths")
    options = parser.parse_args()
    if options.demo or not options.paths:
        with tempfile.TemporaryDirectory() as folder:
            demo(Path(folder))
    elif len(options.paths) == 3:
        train(*options.paths)
    else:
        parser.error("give a model, a .npz file and a folder")


if __name__ == "__main__":
    main()
