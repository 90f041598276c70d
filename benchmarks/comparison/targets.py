"""The project's performance targets, each as a ratio of two figures of one run."""

from dataclasses import dataclass

from comparison.engines import OURS, PYTORCH, UNTUNED
from comparison.measure import START_NET
from comparison.results import best

AGAINST_PEERS = {"mlp": 0.8, "lstm": 1, "gru": 1, "long_lstm": 1, "head": None}  # And for the other nets:
USUALLY = 0.7
AGAINST_UNTUNED = {"lenet": 0.55, "mobile": 0.55}
SECOND_THREAD_GAIN = {"mobilenet_v2": 1.4, "resnet18": 1.4}
SECOND_THREAD_COST, FINE_TUNING_GAIN, MEMORY_SHARE, START_SHARE = 1.1, 5, 0.5, 0.25


@dataclass(frozen=True)
class Target:
    """A `ratio` of None was not measured, and a `limit` of None is only reported."""

    figure: str
    net: str
    ratio: float | None
    limit: float | None
    at_least: bool = False

    @property
    def met(self):
        return self.ratio >= self.limit if self.at_least else self.ratio <= self.limit


def ratio(above, below, figure="seconds"):
    return getattr(above, figure) / getattr(below, figure) if above and below else None


def against_untuned(results, net):
    if limit := AGAINST_UNTUNED.get(net.name):
        share = ratio(best(results.steps, OURS, net), best(results.steps, UNTUNED, net))
        yield Target("Step time over that with tuning off", net.title, share, limit)


def second_thread_gain(results, net):
    if limit := SECOND_THREAD_GAIN.get(net.name):
        gain = ratio(best(results.steps, OURS, net), best(results.steps, OURS, net, threads=2))
        yield Target("Speed-up from a second thread", net.title, gain, limit, at_least=True)


def second_thread_cost(results, net):
    cost = ratio(best(results.steps, OURS, net, threads=2), best(results.steps, OURS, net))
    yield Target("Step time on two threads over one", net.title, cost, SECOND_THREAD_COST)


def fine_tuning(results, net):
    if net.head_only:
        ours = best(results.fits, OURS, net, method="fit")
        plain, cached = (ratio(best(results.fits, PYTORCH, net, method=name), ours) for name in ("fit", "fit_cached"))
        yield Target("Fine-tuning speed-up over PyTorch's plain loop", net.title, plain, FINE_TUNING_GAIN, True)
        yield Target("Fine-tuning speed-up over PyTorch with cached features", net.title, cached, None)


def share_of_pytorch(results, net, figure):
    return ratio(*(best(results.steps, engine, net, figure=figure) for engine in (OURS, PYTORCH)), figure)


def memory(results, net):
    yield Target("Peak memory over PyTorch's", net.title, share_of_pytorch(results, net, "peak_bytes"), MEMORY_SHARE)


def start(results, net):
    if net.name == START_NET:
        share = share_of_pytorch(results, net, "start_seconds")
        yield Target("Start to first step over PyTorch's", net.title, share, START_SHARE)


def targets(results):
    kinds = against_untuned, second_thread_gain, second_thread_cost, fine_tuning, memory, start
    return [target for kind in kinds for net in results.nets for target in kind(results, net)]
