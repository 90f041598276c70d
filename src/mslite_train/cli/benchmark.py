"""`mslite-train benchmark`: times a training step and the prediction of one sample on this machine.

It times the nets of `benchmark_nets.py` and then the user's own model, all on random data, in this one process.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from mslite_train import __version__
from mslite_train.api.model import Model
from mslite_train.api.sources import is_ms_file
from mslite_train.api.train_model import TrainModel
from mslite_train.arguments import check_integer, check_non_negative
from mslite_train.capi.runtime import runtime
from mslite_train.capi.settings import MAX_THREADS
from mslite_train.cli import common
from mslite_train.cli.profile import dummy_input
from mslite_train.errors import Error
from mslite_train.formats import msfile
from mslite_train.formats.msfile.roles import is_training_graph
from mslite_train.system.cores import default_threads, usable_cores

_MIN_RUNS = 3
_Result = dict[str, Any]  # A line of the report. Its keys are "name" and those of `_COLUMNS`.
# By key, each column's heading and the format of its numbers.
_COLUMNS = {
    "batch_size": ("batch", "d"),
    "step_ms": ("step, ms", ".2f"),
    "peak_mib": ("peak, MiB", ".0f"),
    "sample_ms": ("sample, ms", ".3f"),
}


def register(commands: common.Commands) -> None:
    parser = common.add_command(commands, "benchmark", _benchmark)
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a model to time too: a .ms, Keras, ONNX, TFLite or MindIR file")
    common.add_shape_arguments(parser)
    add(
        "--batch-size", type=int, default=16, metavar="N",
        help="the samples in a step, unless MODEL is a training model (default: 16)",
    )  # fmt: skip
    common.add_threads_argument(parser)
    add("--seconds", type=float, default=2, metavar="S", help="how long each measurement lasts (default: 2)")
    common.add_json_flag(parser)


def _read_fields(path: str) -> dict[str, str]:
    """Return the "name: value" lines of a file in /proc."""
    lines = (line.partition(":") for line in Path(path).read_text(errors="replace").splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}


def _describe_machine(threads: int) -> dict[str, Any]:
    cpu = _read_fields("/proc/cpuinfo")
    # On Arm, Linux names the board at best, and otherwise has only the number of the core's design.
    cpu_name = cpu.get("Model") or cpu.get("model name") or f"CPU part {cpu.get('CPU part', 'unknown')}"
    return {
        "mslite-train": __version__,
        "cpu": f"{cpu_name} ({platform.machine()})",
        "cores": usable_cores(),
        "threads": threads,
    }


def _reset_peak_memory() -> None:
    """Where Linux does not allow it, a peak includes the earlier ones."""
    gc.collect()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def _median_ms(run: Callable[[], object], seconds: float) -> float:
    run()  # The first run does one-time work, and is not timed.
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < _MIN_RUNS:
        run()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _time_step(source: str | bytes, options: argparse.Namespace) -> _Result:
    _reset_peak_memory()
    with TrainModel(source, threads=options.threads) as model:
        step_ms = _median_ms(partial(model.step, *map(dummy_input, model.inputs)), options.seconds)
        peak_kib = int(_read_fields("/proc/self/status")["VmHWM"].split()[0])
        return {"batch_size": model.batch_size, "step_ms": step_ms, "peak_mib": peak_kib / 1024}


def _time_sample(source: str | bytes, options: argparse.Namespace, **sizes: Any) -> _Result:
    with Model(source, threads=options.threads, **sizes) as model:
        model.resize(1)
        return {"sample_ms": _median_ms(partial(model.predict, *map(dummy_input, model.inputs)), options.seconds)}


def _time_own_model(options: argparse.Namespace) -> _Result:
    """A source that does not train with the default options still gets its time for one sample."""
    from mslite_train.api.authoring import make_trainable

    path = options.model
    sizes: dict[str, Any] = {"input_shapes": dict(options.input_shape), "batch_axis": options.batch_axis}
    if is_ms_file(path) and is_training_graph(msfile.load(path)[0]):
        return _time_step(path, options) | _time_sample(path, options, **sizes)
    result = _time_sample(path, options, **sizes)
    try:
        return _time_step(make_trainable(path, batch_size=options.batch_size, **sizes), options) | result
    except Error as error:
        common.print_diagnostic("note", f"No step was timed. {error} You can also name a file of the prepare command.")
        return dict.fromkeys(_COLUMNS) | result


def _results(options: argparse.Namespace) -> Iterator[_Result]:
    from mslite_train.cli import benchmark_nets

    for title in benchmark_nets.NETS:
        step = _time_step(benchmark_nets.training_file(title, options.batch_size), options)
        yield {"name": title, **step, **_time_sample(benchmark_nets.inference_file(title), options)}
    if options.model:
        yield {"name": options.model, **_time_own_model(options)}


def _print_row(cells: list[str], name: str) -> None:
    print(*(f"{cell:>10}" for cell in cells), name, sep="  ", flush=True)


def _benchmark(options: argparse.Namespace) -> None:
    """Time a training step and one sample's prediction on this machine, for four small nets and for your own."""
    check_integer("--batch-size", options.batch_size, 1)
    check_non_negative("--seconds", options.seconds)
    if options.threads is not None:
        check_integer("--threads", options.threads, 1, MAX_THREADS)
    if options.model:
        os.stat(options.model)  # A wrong name fails now, and not after the other nets.
    machine = _describe_machine(options.threads or default_threads(is_tuned=runtime().extensions.can_tune))
    if options.json:
        common.print_json({**machine, "nets": list(_results(options))})
        return
    common.print_table(list(machine.items()))
    print()
    _print_row([heading for heading, _ in _COLUMNS.values()], "net")
    for result in _results(options):  # A slow board shows each line as soon as it is known.
        cells = ["-" if result[key] is None else format(result[key], spec) for key, (_, spec) in _COLUMNS.items()]
        _print_row(cells, result["name"])
