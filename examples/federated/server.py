"""The Flower server. It averages the clients' weights with FedAvg, tests them after each round, and exports them."""

import time
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import mslite_train as mt
from mslite_train import federated

app = ServerApp()


def wait_for_clients(grid, count, timeout):
    """Wait until `count` clients have connected, or for `timeout` seconds.

    FedAvg can wait for a minimum of clients too, but it does so in every round: one lost device would stop the run.
    """
    deadline = time.monotonic() + timeout
    while len(list(grid.get_node_ids())) < count and time.monotonic() < deadline:
        time.sleep(0.5)


@app.main()
def main(grid, context):
    config = context.run_config
    folder = Path(config["folder"])
    wait_for_clients(grid, config["clients"], config["round-timeout"])

    with mt.TrainModel(folder / "net_train.ms") as model, np.load(folder / "test.npz") as samples:

        def test(round_number, arrays):
            federated.set_arrays(model, arrays)
            scores = model.evaluate(samples["x"], samples["y"], verbose=0)
            print(f"Round {round_number}: accuracy {scores['accuracy']:.3f}", flush=True)
            return MetricRecord(scores)

        result = FedAvg(fraction_evaluate=0.0).start(
            grid,
            federated.get_arrays(model),
            num_rounds=config["rounds"],
            timeout=config["round-timeout"],
            train_config=ConfigRecord({"local-epochs": config["local-epochs"]}),
            evaluate_fn=test,
        )
        federated.set_arrays(model, result.arrays)
        model.export(folder / "net.ms")
