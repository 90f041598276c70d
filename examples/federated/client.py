"""What runs on each device."""

from pathlib import Path

import numpy as np

import mslite_train as mt
from mslite_train import federated


def open_model(context):
    return mt.TrainModel(Path(context.run_config["folder"], "net_train.ms"))


def load_samples(context):
    with np.load(Path(context.run_config["folder"], f"client-{context.node_config['partition-id']}.npz")) as samples:
        return samples["x"], samples["y"]


app = federated.client_app(open_model, load_samples, seed=0)
