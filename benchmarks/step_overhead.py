"""What `TrainModel.step` costs over a C loop on the same library, in turns in one process."""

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
STEPS, ROUNDS = 500, 40


def compile_loop():
    with tempfile.TemporaryDirectory() as folder:
        output, headers = Path(folder) / "loop.so", Path(mt.capi.__file__).parent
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
    x, y = rng.random((32, 8), np.float32), rng.random((32, 1), np.float32)
    loop, model = compile_loop(), mt.TrainModel(MODEL)
    native = mt.capi.Model(MODEL, train=mt.capi.TrainConfig())
    native.train_mode = True
    handle = ctypes.c_void_p(int(ffi.cast("uintptr_t", native.pointer)))
    batch = (ctypes.c_void_p * 2)(x.ctypes.data, y.ctypes.data)
    in_c, in_python = [], []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        c_loss = loop(handle, batch, STEPS)
        middle = time.perf_counter()
        for _ in range(STEPS):
            loss = model.step(x, y)
        in_python.append((time.perf_counter() - middle) / STEPS * 1e6)
        in_c.append((middle - start) / STEPS * 1e6)
        if loss != c_loss:
            raise SystemExit(f"The two loops disagree: {loss} and {c_loss}.")
    c, python = statistics.median(in_c), statistics.median(in_python)
    print(f"C loop {c:.1f} µs, step {python:.1f} µs, overhead {python - c:.1f} µs (medians of {ROUNDS} rounds)")


if __name__ == "__main__":
    main()
