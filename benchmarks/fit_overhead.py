"""What `fit` costs over a bare loop of `step` on LeNet, and how it grows with the data. In turns in one process."""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import mslite_train as mt

MODEL = Path(__file__).parent.parent / "tests" / "models" / "lenet_adam.ms"
ROWS, ROUNDS = 1600, 15


def mapped_data(folder, rows):
    rng = np.random.default_rng(0)
    np.save(path := Path(folder, f"{rows}.npy"), rng.random((rows, 28, 28, 1), np.float32))
    return np.load(path, mmap_mode="r"), rng.integers(10, size=rows, dtype=np.int32)


def bare_loop(model, x, y):
    """It does not even shuffle."""
    for start in range(0, len(x), model.batch_size):
        model.step(x[start : start + model.batch_size], y[start : start + model.batch_size])


def fit(model, x, y):
    model.fit(x, y, seed=0, verbose=0)


def seconds(loop, x, y):
    """CPU time, which other processes disturb less than the clock's."""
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
        small, large = mapped_data(folder, ROWS), mapped_data(folder, 10 * ROWS)
        x, y = map(np.array, small)
        seconds(fit, x, y)
        rounds = [(seconds(bare_loop, x, y), seconds(fit, x, y)) for _ in range(ROUNDS)]
        bare, fitted = map(statistics.median, zip(*rounds, strict=True))
        extra = statistics.median(second / first for first, second in rounds) - 1
        print(f"{ROWS} samples: step loop {bare:.3f} s, fit {fitted:.3f} s, median difference {extra:+.1%}")
        growth = statistics.median(seconds(fit, *large) / seconds(fit, *small) for _ in range(3))
        print(f"Ten times the data: {growth:.1f} times the time")
        print(f"Peak allocation in Python and NumPy: {peak_bytes(*small):,} and {peak_bytes(*large):,} bytes")


if __name__ == "__main__":
    main()
