"""Train one model on three clients that keep their data, with a real SuperLink and three SuperNodes on loopback.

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

CLIENTS, ROUNDS, LOCAL_EPOCHS = 3, 5, 5


def accuracy(model, folder):
    with np.load(folder / "test.npz") as test:
        return np.mean(model.predict(test["x"]).argmax(axis=1) == test["y"])


def train_alone(folder, client):
    """Report the best test accuracy that a client has after any of as many epochs as the federation trains."""
    with mt.TrainModel(folder / "net_train.ms") as model, np.load(folder / f"client-{client}.npz") as own:
        with np.load(folder / "test.npz") as test:
            options = {"epochs": ROUNDS * LOCAL_EPOCHS, "validation_data": (test["x"], test["y"])}
        best = max(model.fit(own["x"], own["y"], seed=0, verbose=0, **options)["val_accuracy"])
        digits = np.bincount(own["y"], minlength=10)
    print(f"Client {client} alone: accuracy {best:.3f}, from {digits.sum()} samples {digits.tolist()}", flush=True)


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
    for number in signal.SIGTERM, signal.SIGHUP:  # Unwinding stops the processes.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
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
