"""Times the engines on one net. They take turns, so that a slow spell of the machine affects all alike.

`steps`, `busy_steps` and `fits` each return a list of `Run` records, one for each configuration of an engine.
"""

import sys
import time
from contextlib import ExitStack, contextmanager

from comparison import cache
from comparison.engines import OURS, PYTORCH, UNTUNED
from comparison.processes import Worker, WorkerError, busy_cores
from comparison.results import Run, best

CHECKED_STEPS = 4  # The losses of this many first steps are compared with PyTorch's.
TURN_SECONDS = 0.1
BUSY_TURN_SECONDS = 0.3
# An engine takes no more turns once it has used this much time for each round. That keeps a whole run to minutes.
SECONDS_PER_ROUND = 0.5
FIT_ROUNDS = 3
FIT_SECONDS = 6  # An engine starts no further fit once its fits have taken this long.
# Start-up time is measured on this net, with this many more starts.
START_NET = "lenet"
START_ROUNDS = 4
# The engines whose whole fit is timed, each with the method of its Trainer.
FITS = (OURS, "fit"), (UNTUNED, "fit"), (PYTORCH, "fit"), (PYTORCH, "fit_cached")


def log(text):
    print(text, file=sys.stderr, flush=True)


@contextmanager
def recording_failure(run):
    try:
        yield
    except WorkerError as error:
        run.failure = str(error)


def without_failures(runs):
    return [run for run in runs if not run.failure]


def worker_for(setup, run):
    return Worker(setup, run.engine, run.net, run.threads, run.image_format)


def first_step(worker, run):
    """Record the time from the worker's start to the end of its first step. Return a list of that step's loss."""
    losses = worker.ask("losses", 1)
    run.starts.append(time.perf_counter() - worker.started)
    return losses


def launch(setup, runs, stack):
    """Start a worker for each run, and return (worker, run) for those that work. `stack` stops them.

    They start one after the other, so that each start is timed alone. The checked steps are also the warm-up.
    """
    workers = []
    for run in runs:
        with recording_failure(run):
            if run.engine.prepares:
                cache.prepare_engine(setup, run.engine, run.net)
            worker = stack.enter_context(worker_for(setup, run))
            run.losses = first_step(worker, run) + worker.ask("losses", CHECKED_STEPS - 1)
            workers.append((worker, run))
    return workers


def take_turns(workers, rounds, seconds):
    for _ in range(rounds):
        for worker, run in workers:
            if not run.failure and sum(run.times) < rounds * SECONDS_PER_ROUND:
                with recording_failure(run):
                    run.times += worker.ask("steps", seconds)
                    run.peak_bytes = worker.ask("peak_bytes")


def time_more_starts(setup, runs):
    for _ in range(START_ROUNDS):
        for run in without_failures(runs):
            with recording_failure(run), worker_for(setup, run) as worker:
                first_step(worker, run)


def log_times(runs, metric="seconds"):
    for run in runs:
        outcome = run.failure or f"{getattr(run, metric) * 1e3:10.2f} ms"
        log(f"  {run.title:<46}{outcome}")


def steps(setup, net, engines):
    """Time training steps for each engine, with each of its image formats and thread counts."""
    log(f"{net.title}: steps")
    runs = []
    for engine in engines:
        image_formats = engine.image_formats if engine.image_formats and net.takes_images else [None]
        for image_format in image_formats:
            runs += [Run(engine, net, threads, image_format) for threads in engine.threads]
    with ExitStack() as stack:
        take_turns(launch(setup, runs, stack), setup.rounds, TURN_SECONDS)
    if net.name == START_NET:
        time_more_starts(setup, [run for run in runs if run.threads == 1])
    log_times(runs)
    return runs


def busy_steps(setup, net):
    """Time our training steps while other processes keep every core busy."""
    log(f"{net.title}: steps while the cores are busy")
    runs = [Run(OURS, net, threads) for threads in OURS.threads]
    with ExitStack() as stack:
        workers = launch(setup, runs, stack)
        with busy_cores():
            take_turns(workers, setup.rounds, BUSY_TURN_SECONDS)
    log_times(runs, "mean_seconds")
    return runs


def fits(setup, net, step_runs):
    """Time whole fits on one thread, each engine with the image format that was fastest in `step_runs`."""
    log(f"{net.title}: fine-tuning")
    fastest = [(best(step_runs, engine, net), method) for engine, method in FITS]
    runs = [Run(run.engine, net, 1, run.image_format, method) for run, method in fastest if run]
    for _ in range(min(FIT_ROUNDS, setup.rounds)):
        for run in without_failures(runs):
            if sum(run.times) < FIT_SECONDS:
                fit_once(setup, run)
    log_times(runs)
    return runs


def fit_once(setup, run):
    with recording_failure(run), worker_for(setup, run) as worker:
        seconds, loss = worker.ask("fit", run.method)
        run.times.append(seconds)
        run.losses = [loss]
