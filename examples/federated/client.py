"""The Flower client that runs on each device. It trains the shared model on the device's own samples."""

from pathlib import Path

import numpy as np

import mslite_train as mt
from mslite_train import federated


def open_model(context):
    return mt.TrainModel(Path(context.run_config["folder"], "net_train.ms"))


def load_samples(context):
    client = context.node_config["partition-id"]
    with np.load(Path(context.run_config["folder"], f"client-{client}.npz")) as samples:
        return samples["x"], samples["y"]


app = federated.client_app(open_model, load_samples, seed=0)
