"""`mslite-train profile`: times each node of a model on random inputs, and adds the times up by operator and by layer.

Each time is the median over several runs, and is reported in milliseconds and as a share of all nodes' times.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.api.train_model import TrainModel
from mslite_train.arguments import check_integer
from mslite_train.capi import NodeCall
from mslite_train.cli import common
from mslite_train.formats.msfile.roles import layer_of
from mslite_train.runtime.arrays import Array, TensorInfo
from mslite_train.runtime.open_model import native_of

# The name, the operator and the seconds of each node in one run, in the form in which the bridge reports them.
_Timings = list[tuple[str, str, float]]
_Entry = dict[str, Any]  # A line of the report, with the keys "name", "ms" and "share", and for a node also "type".


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "profile", _profile)
    common.add_model_arguments(parser, threads=True)
    common.add_memory_argument(parser)
    parser.add_argument("--steps", type=int, default=20, metavar="N", help="the number of runs to time (default: 20)")
    common.add_json_flag(parser)


def dummy_input(info: TensorInfo) -> Array:
    """Return random floats, or zeros for an integer input, since zero is a valid label or index in any model."""
    shape = [abs(size) for size in info.shape]  # A dynamic dimension, -1, becomes 1.
    values = np.random.default_rng(0).random(shape) if info.dtype.kind == "f" else np.zeros(shape)
    return values.astype(info.dtype)


def _median_run_ms(run: Callable[..., object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


def _time_with_callbacks(run: Callable[..., object]) -> _Timings:
    start_times: dict[str, float] = {}
    timings = []

    def before(node: NodeCall) -> None:
        start_times[node.name] = time.perf_counter()

    def after(node: NodeCall) -> None:
        timings.append((node.name, node.type, time.perf_counter() - start_times[node.name]))

    run(before=before, after=after)
    return timings


def _rank_nodes(runs: list[_Timings]) -> list[_Entry]:
    """Return an entry for each node, with its median time over the runs. The slowest comes first."""
    seconds_by_node: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    for timings in runs:
        occurrences = Counter[str]()  # Nodes may share a name, and are then told apart by their order.
        for name, operator, seconds in timings:
            seconds_by_node[name, operator, occurrences[name]].append(seconds)
            occurrences[name] += 1
    medians = {node: 1000 * statistics.median(seconds) for node, seconds in seconds_by_node.items()}
    total_ms = sum(medians.values())
    entries: list[_Entry] = [
        {"name": name, "type": operator, "ms": ms, "share": ms / total_ms}
        for (name, operator, _), ms in medians.items()
    ]
    return sorted(entries, key=lambda entry: -entry["ms"])


def _rank_groups(nodes: list[_Entry], group_of: Callable[[_Entry], str]) -> list[_Entry]:
    """Return an entry for each group of nodes, with their total time. The slowest comes first."""
    totals: dict[str, _Entry] = {}
    for node in nodes:
        name = group_of(node)
        total = totals.setdefault(name, {"name": name, "ms": 0.0, "share": 0.0})
        total["ms"] += node["ms"]
        total["share"] += node["share"]
    return sorted(totals.values(), key=lambda entry: -entry["ms"])


def _print_entries(entries: list[_Entry], headings: dict[str, str]) -> None:
    """Print a table of times and shares. `headings` has the heading of each further column, by the entries' key."""
    rows = [(f"{'ms':>8}", f"{'share':>6}", *headings.values())]
    for entry in entries:
        rows.append((f"{entry['ms']:8.3f}", f"{entry['share']:6.1%}", *(entry[key] for key in headings)))
    common.print_table(rows)
    print()


def _profile(options: argparse.Namespace) -> None:
    """Time each node of a training step, or of a prediction, on random data."""
    repeats = check_integer("--steps", options.steps, 1)
    with common.open_model(options) as model:
        arrays = [dummy_input(info) for info in model.inputs]
        step = model.step if isinstance(model, TrainModel) else model.predict

        def run(**callbacks: Any) -> object:
            return step(*arrays, **callbacks)

        run()  # The first run does one-time work, and is not timed.
        # The bridge's own profiler is preferred: callbacks would see the file's nodes, and not the tuned plan's steps.
        native = native_of(model)
        time_nodes = native.profile if native.can_profile else _time_with_callbacks
        step_ms = _median_run_ms(run, repeats)
        nodes = _rank_nodes([time_nodes(run) for _ in range(repeats)])
    operators = _rank_groups(nodes, lambda node: node["type"])
    layers = _rank_groups(nodes, lambda node: layer_of(node["name"]))
    if options.json:
        common.print_json({"step_ms": step_ms, "nodes": nodes, "operators": operators, "layers": layers})
        return
    _print_entries(operators, {"name": "operator"})
    _print_entries(layers, {"name": "layer"})
    _print_entries(nodes, {"type": "type", "name": "node"})
    print(f"A whole run takes {step_ms:.3f} ms (the median of {repeats}).")
