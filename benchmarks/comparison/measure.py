"""Runs the engines in turns, so that a slow spell of the machine falls on all alike."""

import sys
import time
from contextlib import ExitStack, contextmanager

from comparison import cache
from comparison.engines import OURS, PYTORCH, UNTUNED
from comparison.processes import Worker, WorkerError, busy_cores
from comparison.results import Run, best

CHECKED_STEPS = 4
TURN_SECONDS, BUSY_TURN_SECONDS = 0.1, 0.3
# A slow engine leaves the rounds after this long, which keeps the whole run to minutes.
SECONDS_PER_ROUND = 0.5
FIT_ROUNDS, FIT_SECONDS = 3, 6
START_NET, START_ROUNDS = "lenet", 4
FITS = (OURS, "fit"), (UNTUNED, "fit"), (PYTORCH, "fit"), (PYTORCH, "fit_cached")


def say(text):
    print(text, file=sys.stderr, flush=True)


@contextmanager
def recording_failure(run):
    try:
        yield
    except WorkerError as error:
        run.failure = str(error)


def working(runs):
    return [run for run in runs if not run.failure]


def worker_for(setup, run):
    return Worker(setup, run.engine, run.net, run.threads, run.image_format)


def first_step(worker, run):
    losses = worker.ask("losses", 1)
    run.starts.append(time.perf_counter() - worker.started)
    return losses


def launch(setup, runs, stack):
    """One after the other, so that each start is timed alone. The checked steps are also the warm-up."""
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


def restart(setup, runs):
    for _ in range(START_ROUNDS):
        for run in working(runs):
            with recording_failure(run), worker_for(setup, run) as worker:
                first_step(worker, run)


def announce(runs, figure="seconds"):
    for run in runs:
        say(f"  {run.title:<46}{run.failure or f'{getattr(run, figure) * 1e3:10.2f} ms'}")
    return runs


def steps(setup, net, engines):
    say(f"{net.title}: steps")
    runs = [
        Run(engine, net, threads, image_format)
        for engine in engines
        for image_format in (engine.image_formats if engine.image_formats and net.takes_images else [None])
        for threads in engine.threads
    ]
    with ExitStack() as stack:
        take_turns(launch(setup, runs, stack), setup.rounds, TURN_SECONDS)
    if net.name == START_NET:
        restart(setup, [run for run in runs if run.threads == 1])
    return announce(runs)


def busy_steps(setup, net):
    say(f"{net.title}: steps while the cores are busy")
    runs = [Run(OURS, net, threads) for threads in OURS.threads]
    with ExitStack() as stack:
        workers = launch(setup, runs, stack)
        with busy_cores():
            take_turns(workers, setup.rounds, BUSY_TURN_SECONDS)
    return announce(runs, "mean_seconds")


def fits(setup, net, step_runs):
    say(f"{net.title}: fine-tuning")
    fastest = [(best(step_runs, engine, net), method) for engine, method in FITS]
    runs = [Run(run.engine, net, 1, run.image_format, method) for run, method in fastest if run]
    for _ in range(min(FIT_ROUNDS, setup.rounds)):
        for run in working(runs):
            if sum(run.times) < FIT_SECONDS:
                fit_once(setup, run)
    return announce(runs)


def fit_once(setup, run):
    with recording_failure(run), worker_for(setup, run) as worker:
        seconds, loss = worker.ask("fit", run.method)
        run.times.append(seconds)
        run.losses = [loss]
