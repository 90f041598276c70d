"""The measurements of a benchmark, and queries on them."""

import statistics
from dataclasses import dataclass, field

from comparison.catalog import Net
from comparison.engines import PEERS, Engine


@dataclass
class Run:
    """One engine on one net. `times` has the seconds of each step, or of each whole fit if `method` is set."""

    engine: Engine
    net: Net
    threads: int = 1
    image_format: str | None = None
    method: str | None = None
    losses: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    failure: str | None = None

    @property
    def seconds(self):
        return statistics.median(self.times)

    @property
    def mean_seconds(self):
        return statistics.fmean(self.times)

    @property
    def start_seconds(self):
        return statistics.median(self.starts)

    @property
    def lacks_momentum(self):
        return bool(self.net.optimizer.momentum) and not self.engine.has_momentum

    @property
    def title(self):
        details = self.image_format, self.method, f"{self.threads} threads" if self.threads > 1 else None
        return ", ".join([self.engine.title, *filter(None, details)])


@dataclass
class Results:
    nets: list[Net]
    engines: list[Engine]
    steps: list[Run] = field(default_factory=list)
    fits: list[Run] = field(default_factory=list)
    busy: list[Run] = field(default_factory=list)
    installs: dict[str, dict] = field(default_factory=dict)


def matching(runs, engine, net, threads=1, method=None):
    return [run for run in runs if (run.engine, run.net, run.threads, run.method) == (engine, net, threads, method)]


def best(runs, engine, net, threads=1, method=None, figure="seconds"):
    """Return the engine's run with the lowest `figure`. A peer's best time and best memory may be of two runs."""
    finished = [run for run in matching(runs, engine, net, threads, method) if not run.failure]
    return min(finished, key=lambda run: getattr(run, figure), default=None)


def ratio(run, other, figure="seconds"):
    return getattr(run, figure) / getattr(other, figure) if run and other else None


def fastest_peer(runs, net, threads):
    finished = filter(None, (best(runs, peer, net, threads) for peer in PEERS))
    return min(finished, key=lambda run: run.seconds, default=None)
