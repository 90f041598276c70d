"""Measures a training step's memory and time at several budgets, and checks that its results stay the same.

    python benchmarks/memory_budget.py                      # EfficientNet-B0 on 32 images of 224x224. It needs PyTorch.
    python benchmarks/memory_budget.py net_train.ms --budgets 100 50

Each budget gets a process of its own. The time is the least CPU time of a step, on one thread.
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import mslite_train as mt


def write_efficientnet(folder):
    """Write a training model with Adam, whose batch norms are in training mode, and return its path."""
    import torch
    from comparison import catalog, prepare, torch_models

    net = catalog.Net("efficientnet", "EfficientNet-B0", (3, 224, 224), catalog.Optimizer("Adam", 1e-5))
    torch.manual_seed(0)
    prepare.export_for_training(net, torch_models.build(net), folder / "net.onnx")
    (folder / "net.ms").write_bytes(prepare.make_training_model(net, folder / "net.onnx"))
    return folder / "net.ms"


def status_mib(name):
    return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1024


def measure(path, budget, steps):
    """Print one row of the table."""
    model = mt.TrainModel(path, threads=1, seed=0, memory_mb=budget)
    rng = np.random.default_rng(0)
    batch = [
        rng.random(x.shape, np.float32) if x.dtype.kind == "f" else rng.integers(2, size=x.shape, dtype=x.dtype)
        for x in model.inputs
    ]
    peak_of_opening = status_mib("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = status_mib("VmRSS")
    seconds = []
    for _ in range(steps):
        start = time.thread_time()
        model.step(*batch)
        seconds.append(time.thread_time() - start)
    peak = status_mib("VmHWM")
    digest = hashlib.sha256(b"".join(array.tobytes() for array in model.get_weights().values())).hexdigest()
    sizes = " | ".join(f"{size:.0f}" for size in (model.memory_mb, peak - before, max(peak, peak_of_opening)))
    print(f"| {budget or 'Default'} | {sizes} | {min(seconds):.2f} | {digest[:8]} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, help="a training model")
    parser.add_argument("--budgets", nargs="+", type=int, default=[500, 300], help="in MiB, besides the default")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--only", type=int, help="measure this budget in this process, or with 0 the default")
    options = parser.parse_args()
    if options.only is not None:
        measure(options.model, options.only or None, options.steps)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = options.model or write_efficientnet(Path(folder))
        print("| `memory_mb` | Expected MiB | Added MiB | Process's peak MiB | Seconds | Hash of the weights |")
        print("|---|---|---|---|---|---|", flush=True)
        for budget in (0, *options.budgets):
            command = [sys.executable, __file__, path, f"--only={budget}", f"--steps={options.steps}"]
            subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
