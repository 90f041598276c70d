"""What runs on the server: Flower's FedAvg, a test after each round, and the export."""

import time
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, MetricRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

import mslite_train as mt
from mslite_train import federated

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    folder = Path(config["folder"])
    # The strategy's own minimum would hold in every round, so that one lost device would stop the run.
    deadline = time.monotonic() + config["round-timeout"]
    while len(list(grid.get_node_ids())) < config["clients"] and time.monotonic() < deadline:
        time.sleep(0.5)

    with mt.TrainModel(folder / "net_train.ms") as model, np.load(folder / "test.npz") as samples:

        def test(number, arrays):
            federated.set_arrays(model, arrays)
            scores = model.evaluate(samples["x"], samples["y"], verbose=0)
            print(f"Round {number}: accuracy {scores['accuracy']:.3f}", flush=True)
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
