"""Run examples/federated with 50 clients in Flower's simulation engine, and print each round's time and bytes.

Needs: pip install '.[flower,examples]' 'flwr[simulation]'
"""

import argparse
import os
import re
import site
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples" / "federated"))

from fleet import APP, Fleet, format_settings
from task import prepare

import mslite_train as mt
from mslite_train import federated


def keep_ray_local(folder):
    """By default Ray listens on the network, reports usage, and asks cloud metadata services where it runs."""
    # Only a cluster file in the home folder stops the requests to metadata services.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ |= {"PYTHONUSERBASE": site.getuserbase(), "HOME": str(folder), "RAY_TMPDIR": str(folder)}
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


def simulate(folder, clients, rounds):
    prepare(folder, clients)
    keep_ray_local(folder)
    with mt.TrainModel(folder / "net_train.ms") as model:
        message_bytes = federated.get_arrays(model).count_bytes()
    print(f"{clients} clients, {message_bytes} bytes of arrays in each message")
    print("round  seconds  trained  bytes down  bytes up  accuracy")
    config = {"folder": str(folder), "clients": clients, "rounds": rounds}
    federation = {"num-supernodes": clients, "client-resources-num-cpus": 1}
    start = round_start = time.monotonic()
    with Fleet(folder) as fleet:
        fleet.start(0, "--simulation")
        for line in fleet.run(APP, config, "--federation-config", format_settings(federation)):
            if match := re.search(r"configure_train: Sampled (\d+)", line):
                requests = int(match[1])
            elif match := re.search(r"aggregate_train: Received (\d+)", line):
                replies = int(match[1])
            elif match := re.match(r"Round (\d+): accuracy (\S+)", line):
                seconds = time.monotonic() - round_start
                round_start = time.monotonic()
                round_number = int(match[1])
                if round_number > 0:  # Round 0 only tests the initial weights.
                    bytes_down = requests * message_bytes
                    bytes_up = replies * message_bytes
                    print(f"{round_number:5} {seconds:8.1f} {replies:8} {bytes_down:11} {bytes_up:9} {match[2]:>9}")
    if not (folder / "net.ms").exists():
        sys.exit(f"The run failed:\n{fleet.log('flwr').read_text()}")
    print(f"{time.monotonic() - start:.0f} s in all, with starting and stopping")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        simulate(Path(folder), options.clients, options.rounds)


if __name__ == "__main__":
    main()
