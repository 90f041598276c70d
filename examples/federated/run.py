"""Train one model on three clients that keep their data, with real Flower processes on this machine.

The server is a Flower SuperLink, and each client a SuperNode. For comparison, each client first trains alone.
Needs the extras: pip install '.[flower,examples]'
"""

import argparse
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
from fleet import APP, Fleet
from task import prepare

import mslite_train as mt

CLIENTS = 3
ROUNDS = 5
LOCAL_EPOCHS = 5


def accuracy(model, folder):
    with np.load(folder / "test.npz") as test:
        return np.mean(model.predict(test["x"]).argmax(axis=1) == test["y"])


def train_alone(folder, client):
    """Train on one client's samples for as many epochs as the federation does, and print the best test accuracy."""
    with np.load(folder / "test.npz") as test:
        test_data = test["x"], test["y"]
    with np.load(folder / f"client-{client}.npz") as samples:
        x, y = samples["x"], samples["y"]
    with mt.TrainModel(folder / "net_train.ms") as model:
        history = model.fit(x, y, epochs=ROUNDS * LOCAL_EPOCHS, validation_data=test_data, seed=0, verbose=0)
    best = max(history["val_accuracy"])
    samples_per_digit = np.bincount(y, minlength=10).tolist()
    print(f"Client {client} alone: accuracy {best:.3f}, from {len(y)} samples {samples_per_digit}", flush=True)


def train_together(folder):
    config = {"folder": str(folder), "clients": CLIENTS, "rounds": ROUNDS, "local-epochs": LOCAL_EPOCHS}
    with Fleet(folder) as fleet:
        fleet.start(CLIENTS)
        for line in fleet.run(APP, config):
            if re.match(r"Round \d", line):
                print(line, flush=True)
    if not (folder / "net.ms").exists():
        sys.exit(f"The run failed:\n{fleet.log('flwr').read_text()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", nargs="?", type=Path, default=Path("digits.ms"), help="default: %(default)s")
    output = parser.parse_args().output
    if output.is_dir() or not output.parent.is_dir():
        parser.error(f"{output} must name a file in a folder that exists")
    # Turn these signals into SystemExit, so that leaving the `with` blocks stops Flower's processes.
    for signal_number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        prepare(folder, CLIENTS)
        for client in range(CLIENTS):
            train_alone(folder, client)
        train_together(folder)
        with mt.Model(folder / "net.ms") as model:
            score = accuracy(model, folder)
            shutil.move(folder / "net.ms", output)
    print(f"Exported {output}: accuracy {score:.3f}")


if __name__ == "__main__":
    main()
