"""Teaches a net of eight Fashion-MNIST classes a ninth, from five samples a day for a week.

    python benchmarks/day_to_day.py [--new bag ankle_boot trouser shirt] [--seeds 3] [--epochs 1] [--per-class 20]

Each day opens the saved model and the replay memory, trains, and saves. Both accuracies are measured on the test set.
It needs Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import tempfile
import time
from pathlib import Path

import numpy as np

import mslite_train as mt
from mslite_train import layers as L

FOLDER = Path("/usr/share/datasets/fashion-mnist")
NAMES = np.array(["t_shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle_boot"])
DAYS = 7
SAMPLES_A_DAY = 5
FIRST_SAMPLES = 20_000


def read(part):
    images, labels = (
        np.frombuffer(gzip.decompress((FOLDER / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=offset)
        for name, offset in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 28, 28, 1), NAMES[labels]


def small_net(seed):
    layers = [L.Input((28, 28, 1)), L.Rescaling(1 / 255)]
    for filters in (16, 32):
        layers += [L.Conv2D(filters, 3, strides=2), L.BatchNormalization(momentum=0.9), L.ReLU()]
    return L.Sequential([*layers, L.Flatten(), L.Dropout(0.25), L.Dense(64, activation="relu"), L.Dense(8)], seed=seed)


def week(folder, new, seed, options, train, test):
    """Return the old classes' accuracy before and after, the new class's, and the CPU time of a day."""
    (x, y), (x_test, y_test) = train, test
    old = [name for name in NAMES if name != new][:8]
    random = np.random.default_rng(seed)
    path = folder / "trained.ms"
    replay = mt.Replay(folder / "memory.npz", per_class=options.per_class)
    is_old = np.isin(y_test, old)

    first = random.choice(np.flatnonzero(np.isin(y, old)), FIRST_SAMPLES, replace=False)
    with mt.TrainModel(mt.make_trainable(small_net(seed)), seed=seed, threads=1) as model:
        model.fit(x[first], y[first], epochs=3, replay=replay)
        before = model.evaluate(x_test[is_old], y_test[is_old])["accuracy"]
        model.save(path)
    path.write_bytes(mt.make_trainable(path, num_classes=9, keep_head=True))

    start = time.process_time()
    for day, few in enumerate(random.choice(np.flatnonzero(y == new), (DAYS, SAMPLES_A_DAY), replace=False)):
        with mt.TrainModel(path, seed=seed * DAYS + day, threads=1) as model:
            model.fit(x[few], y[few], epochs=options.epochs, replay=replay)
            model.save(path)
    seconds = (time.process_time() - start) / DAYS
    with mt.TrainModel(path, threads=1) as model:
        after, learned = (model.evaluate(x_test[rows], y_test[rows])["accuracy"] for rows in (is_old, y_test == new))
    return before, after, learned, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--new", nargs="+", choices=NAMES.tolist(), default=["bag", "ankle_boot", "trouser", "shirt"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--per-class", type=int)
    options = parser.parse_args()
    train, test = read("train"), read("t10k")
    print(
        "| New class | Seed | Its accuracy | Old classes before | After | CPU time a day |\n|---|---|---|---|---|---|"
    )
    for new in options.new:
        for seed in range(options.seeds):
            with tempfile.TemporaryDirectory() as folder:
                before, after, learned, seconds = week(Path(folder), new, seed, options, train, test)
            print(f"| {new} | {seed} | {learned:.1%} | {before:.1%} | {after:.1%} | {seconds:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
