"""Measure what `fit` costs over a bare loop of `step` on LeNet, and how its time and memory grow with the data.

The two take turns in one process.
"""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import mslite_train as mt

MODEL = Path(__file__).parent.parent / "tests" / "models" / "lenet_adam.ms"
SAMPLES = 1600
ROUNDS = 15


def mapped_data(folder, count):
    """Return random images, memory-mapped from a file in `folder`, and random labels."""
    rng = np.random.default_rng(0)
    path = Path(folder, f"{count}.npy")
    np.save(path, rng.random((count, 28, 28, 1), np.float32))
    return np.load(path, mmap_mode="r"), rng.integers(10, size=count, dtype=np.int32)


def bare_loop(model, x, y):
    """Train for one epoch with the least possible work, which leaves out even the shuffle."""
    for start in range(0, len(x), model.batch_size):
        model.step(x[start : start + model.batch_size], y[start : start + model.batch_size])


def fit(model, x, y):
    model.fit(x, y, seed=0, verbose=0)


def cpu_seconds(loop, x, y):
    """Return the CPU time of `loop` on a new model. Other processes disturb that less than wall-clock time."""
    with mt.TrainModel(MODEL, threads=1) as model:
        start = time.process_time()
        loop(model, x, y)
        return time.process_time() - start


def peak_bytes(x, y):
    with mt.TrainModel(MODEL, threads=1) as model:
        tracemalloc.start()
        fit(model, x, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def main():
    with tempfile.TemporaryDirectory() as folder:
        small = mapped_data(folder, SAMPLES)
        large = mapped_data(folder, 10 * SAMPLES)
        x, y = map(np.array, small)
        cpu_seconds(fit, x, y)  # Warm up.
        rounds = [(cpu_seconds(bare_loop, x, y), cpu_seconds(fit, x, y)) for _ in range(ROUNDS)]
        bare_median = statistics.median(bare_time for bare_time, _ in rounds)
        fit_median = statistics.median(fit_time for _, fit_time in rounds)
        overhead = statistics.median(fit_time / bare_time for bare_time, fit_time in rounds) - 1
        print(
            f"{SAMPLES} samples: step loop {bare_median:.3f} s, fit {fit_median:.3f} s, "
            f"median difference {overhead:+.1%}"
        )
        growth = statistics.median(cpu_seconds(fit, *large) / cpu_seconds(fit, *small) for _ in range(3))
        print(f"Ten times the data: {growth:.1f} times the time")
        print(f"Peak allocation in Python and NumPy: {peak_bytes(*small):,} and {peak_bytes(*large):,} bytes")


if __name__ == "__main__":
    main()
