"""`mslite-train profile`."""

from __future__ import annotations

import argparse
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from mslite_train.api.train_model import TrainModel
from mslite_train.arguments import whole_number
from mslite_train.capi import NodeCall
from mslite_train.cli.common import Commands, add_command, add_json, add_model, open_either, print_json, print_table
from mslite_train.formats.msfile.roles import layer_of
from mslite_train.runtime.arrays import Array, TensorInfo
from mslite_train.runtime.base import native_of

Timings = list[tuple[str, str, float]]


def register(commands: Commands) -> None:
    parser = add_command(commands, "profile", _profile)
    add_model(parser, threads=True)
    parser.add_argument("--steps", type=int, default=20, metavar="N", help="the runs to time (default: 20)")
    add_json(parser)


def _made_up(info: TensorInfo) -> Array:
    """Zero is a valid label or index in any model."""
    shape = [abs(size) for size in info.shape]
    return (np.random.default_rng(0).random(shape) if info.dtype.kind == "f" else np.zeros(shape)).astype(info.dtype)


def _step_ms(run: Callable[..., object], steps: int) -> float:
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _by_callbacks(run: Callable[..., object]) -> Timings:
    started: dict[str, float] = {}
    timings = []

    def before(node: NodeCall) -> None:
        started[node.name] = time.perf_counter()

    def after(node: NodeCall) -> None:
        timings.append((node.name, node.type, time.perf_counter() - started[node.name]))

    run(before=before, after=after)
    return timings


def _nodes(measure: Callable[[], Timings], steps: int) -> list[dict[str, Any]]:
    times: dict[tuple[str, str, int], list[float]] = defaultdict(list)
    for _ in range(steps):
        seen = Counter[str]()  # Nodes may share a name.
        for name, kind, seconds in measure():
            times[name, kind, seen[name]].append(seconds)
            seen[name] += 1
    medians = {key: 1000 * statistics.median(values) for key, values in times.items()}
    total = sum(medians.values())
    ranked = sorted(medians.items(), key=lambda item: -item[1])
    return [{"name": name, "type": kind, "ms": ms, "share": ms / total} for (name, kind, _), ms in ranked]


def _totals(nodes: list[dict[str, Any]], name_of: Callable[[dict[str, Any]], str]) -> list[dict[str, Any]]:
    groups = defaultdict[str, list[dict[str, Any]]](list)
    for node in nodes:
        groups[name_of(node)].append(node)
    sums = {name: {key: sum(node[key] for node in group) for key in ("ms", "share")} for name, group in groups.items()}
    return [{"name": name, **sums[name]} for name in sorted(sums, key=lambda name: -sums[name]["ms"])]


def _profile(options: argparse.Namespace) -> None:
    """Time each node of a training step, or of a prediction, on made-up data."""
    steps = whole_number("--steps", options.steps, 1)
    with open_either(options) as model:
        arrays = [_made_up(info) for info in model.inputs]

        def run(**callbacks: Any) -> object:
            return (model.step if isinstance(model, TrainModel) else model.predict)(*arrays, **callbacks)

        run()
        # Callbacks would see the file's nodes, and not the steps of the tuned plan.
        native = native_of(model)
        measure = native.profile if native.can_profile else _by_callbacks
        step_ms, nodes = _step_ms(run, steps), _nodes(lambda: measure(run), steps)
    operators, layers = _totals(nodes, lambda node: node["type"]), _totals(nodes, lambda node: layer_of(node["name"]))
    if options.json:
        print_json({"step_ms": step_ms, "nodes": nodes, "operators": operators, "layers": layers})
        return
    rows = [(f"{node['ms']:8.3f}", f"{node['share']:6.1%}", node["type"], node["name"]) for node in nodes]
    for title, totals in ("operator", operators), ("layer", layers):
        print_table(
            [("      ms", " share", title), *((f"{x['ms']:8.3f}", f"{x['share']:6.1%}", x["name"]) for x in totals)]
        )
        print()
    print_table([("      ms", " share", "type", "node"), *rows])
    print(f"\nA whole run takes {step_ms:.3f} ms (the median of {steps}).")
