"""Times `mt.data.table` against `numpy.loadtxt`, and measures the memory that reading takes."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import mslite_train as mt
from mslite_train import layers
from mslite_train.api.train_model import trainer_of
from mslite_train.data import splits
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import read_samples
from mslite_train.training.batching.reading import targets_of_training_model


def write_log(path, row_count):
    random = np.random.default_rng(0)
    values = [",".join(f"{x:.4f}" for x in row) for row in random.normal(size=(20_000, 6)).tolist()]
    times = (np.datetime64("2026-03-01T00:00:00.000") + 10 * np.arange(row_count)).astype(str).tolist()
    states = ("idle", "running", "worn")
    with path.open("w") as file:
        file.write("time,ax,ay,az,gx,gy,gz,state\n")
        file.writelines(f"{at},{values[row % 20_000]},{states[row // 5000 % 3]}\n" for row, at in enumerate(times))


def write_pixels(path):
    rows = np.c_[np.random.default_rng(0).integers(256, size=(3000, 784)), np.arange(3000) % 3]
    np.savetxt(path, rows, "%d", ",", header=",".join([*(f"p{n}" for n in range(784)), "label"]), comments="")


def least_time(call):
    times = []
    for _ in range(3):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def compare(path, columns, **options):
    dataset = mt.data.table(path, **options)
    net = layers.Sequential([layers.Input(dataset.sample_shape), layers.Flatten(), layers.Dense(3)])
    file = trainer_of(mt.TrainModel(mt.make_trainable(net), threads=1)).file

    def read():
        binding = Binding(file.manifest, file.interface, targets_of_training_model(file), None)
        return read_samples(dataset, binding, splits.FOR_TRAINING)

    ours = least_time(read)
    peer = least_time(lambda: np.loadtxt(path, delimiter=",", skiprows=1, usecols=columns))
    print(f"{path.name}, {path.stat().st_size / 1e6:.0f} MB: {ours:.2f} s, {ours / peer:.2f} of numpy.loadtxt's time")
    tracemalloc.start()
    read()
    print(f"  at most {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB allocated")
    tracemalloc.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_330_000, help="of the log")
    row_count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        write_pixels(Path(folder, "pixels.csv"))
        compare(Path(folder, "pixels.csv"), range(785))
        write_log(Path(folder, "log.csv"), row_count)
        compare(Path(folder, "log.csv"), range(1, 7), window=64, stride=16)
