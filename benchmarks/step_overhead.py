"""Measure what `TrainModel.step` costs over a C loop on the same library. The two take turns in one process."""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import mslite_train as mt
from mslite_train.capi._ffi import ffi

HERE = Path(__file__).parent
MODEL = HERE.parent / "tests" / "models" / "regressor_mse_adam.ms"
STEPS = 500
ROUNDS = 40


def compile_loop():
    """Compile step_loop.c against the loaded runtime, and return its function."""
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "loop.so"
        headers = Path(mt.capi.__file__).parent
        flags = ["-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{headers}"]
        subprocess.run(
            [os.environ.get("CC", "cc"), *flags, HERE / "step_loop.c", mt.runtime_info().library, "-o", output],
            check=True,
        )
        loop = ctypes.CDLL(output).step_loop
    loop.restype = ctypes.c_float
    return loop


def main():
    rng = np.random.default_rng(0)
    x = rng.random((32, 8), np.float32)
    y = rng.random((32, 1), np.float32)
    loop = compile_loop()
    model = mt.TrainModel(MODEL)
    # The C loop trains a second copy of the model, so both must reach the same loss in each round.
    native = mt.capi.Model(MODEL, train=mt.capi.TrainConfig())
    native.train_mode = True
    handle = ctypes.c_void_p(int(ffi.cast("uintptr_t", native.pointer)))
    batch = (ctypes.c_void_p * 2)(x.ctypes.data, y.ctypes.data)
    c_microseconds = []
    python_microseconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        c_loss = loop(handle, batch, STEPS)
        middle = time.perf_counter()
        for _ in range(STEPS):
            loss = model.step(x, y)
        python_microseconds.append((time.perf_counter() - middle) / STEPS * 1e6)
        c_microseconds.append((middle - start) / STEPS * 1e6)
        if loss != c_loss:
            raise SystemExit(f"The two loops disagree: {loss} and {c_loss}.")
    c = statistics.median(c_microseconds)
    python = statistics.median(python_microseconds)
    print(f"C loop {c:.1f} µs, step {python:.1f} µs, overhead {python - c:.1f} µs (medians of {ROUNDS} rounds)")


if __name__ == "__main__":
    main()
