"""Whether each engine's losses follow PyTorch's."""

import math

from comparison.engines import OURS, PYTORCH
from comparison.results import matching

# Momentum first shows in the second update, so in the third loss.
STEPS_BEFORE_MOMENTUM = 2


def difference(run, runs):
    """The largest relative difference, or None if there is nothing to compare."""
    references = matching(runs, PYTORCH, run.net, method=run.method and "fit")
    reference = next((other for other in references if not other.failure), None)
    if run.failure or not reference:
        return None
    pairs = list(zip(run.losses, reference.losses, strict=True))[
        : STEPS_BEFORE_MOMENTUM if run.lacks_momentum else None
    ]
    return max(abs(loss - wanted) / wanted if math.isfinite(loss + wanted) else math.inf for loss, wanted in pairs)


def differs(run, runs):
    return (difference(run, runs) or 0) > run.net.tolerance


def errors(results):
    """What makes the command fail. A peer's trouble is only reported, unless it leaves our losses unchecked."""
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
