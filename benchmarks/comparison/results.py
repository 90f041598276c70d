"""What a run measured."""

import statistics
from dataclasses import dataclass, field

from comparison.catalog import Net
from comparison.engines import PEERS, Engine


@dataclass
class Run:
    """`times` are those of steps, or of whole fits if `method` names one."""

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
    shares_of_peak: dict[str, float] = field(default_factory=dict)
    peak_rate: float = 0
    installs: dict[str, dict] = field(default_factory=dict)


def matching(runs, engine, net, threads=1, method=None):
    return [run for run in runs if (run.engine, run.net, run.threads, run.method) == (engine, net, threads, method)]


def best(runs, engine, net, threads=1, method=None, figure="seconds"):
    """The engine's run with the lowest figure. Each figure is judged apart, so a peer gets its best in all."""
    finished = [run for run in matching(runs, engine, net, threads, method) if not run.failure]
    return min(finished, key=lambda run: getattr(run, figure), default=None)


def fastest_peer(runs, net, threads):
    finished = filter(None, (best(runs, peer, net, threads) for peer in PEERS))
    return min(finished, key=lambda run: run.seconds, default=None)
