"""Checks that each engine's losses agree with PyTorch's, which shows that the timed work is the same training."""

import math

from comparison.engines import OURS, PYTORCH
from comparison.results import matching

# Momentum first shows in the second update, so in the third loss.
STEPS_BEFORE_MOMENTUM = 2


def difference(run, runs):
    """Return the largest relative difference from PyTorch's losses in `runs`, or None if either run has failed."""
    references = matching(runs, PYTORCH, run.net, method="fit" if run.method else None)
    reference = next((other for other in references if not other.failure), None)
    if run.failure or not reference:
        return None
    pairs = list(zip(run.losses, reference.losses, strict=True))
    if run.lacks_momentum:
        pairs = pairs[:STEPS_BEFORE_MOMENTUM]
    if not all(math.isfinite(loss + expected) for loss, expected in pairs):
        return math.inf
    return max(abs(loss - expected) / expected for loss, expected in pairs)


def differs(run, runs):
    """Whether the run's losses are further from PyTorch's than its net's tolerance allows."""
    largest = difference(run, runs)
    return largest is not None and largest > run.net.tolerance


def errors(results):
    """Yield a message for each problem that fails the benchmark.

    A peer's failure is not one, unless it leaves our losses unchecked.
    """
    for runs in (results.steps, results.fits, results.busy):
        for run in runs:
            if run.engine.distribution != OURS.distribution:
                continue
            if run.failure:
                yield f"{run.net.title}: {run.title} failed: {run.failure}"
            elif runs is results.steps and PYTORCH in results.engines and difference(run, runs) is None:
                yield f"{run.net.title}: PyTorch failed, so the losses of {run.title} are not checked."
            elif differs(run, runs):
                yield f"{run.net.title}: the losses of {run.title} are {difference(run, runs):.1%} from PyTorch's."
