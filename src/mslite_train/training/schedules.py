"""Learning-rate schedules: functions from the number of steps taken so far to a rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from mslite_train.arguments import non_negative, whole_number
from mslite_train.training.callbacks import scalar

__all__ = ["Schedule", "cosine", "step_decay", "warmup"]

Schedule: TypeAlias = Callable[[int], float]


def step_decay(rate: float, *, every: int, factor: float = 0.1) -> Schedule:
    """`rate`, multiplied by `factor` after every `every` steps."""
    rate, every, factor = non_negative("rate", rate), whole_number("every", every, 1), non_negative("factor", factor)
    return lambda step: rate * factor ** (step // every)


def cosine(rate: float, *, steps: int, final: float = 0.0) -> Schedule:
    """Half a cosine from `rate` down to `final` in `steps` steps, and `final` from then on."""
    rate, steps, final = non_negative("rate", rate), whole_number("steps", steps, 1), non_negative("final", final)
    return lambda step: final + (rate - final) * (1 + math.cos(math.pi * min(step / steps, 1))) / 2


def warmup(then: float | Schedule, *, steps: int) -> Schedule:
    """A straight rise in `steps` steps to a rate, or to the start of a schedule, which then begins."""
    after, steps = as_schedule("then", then), whole_number("steps", steps, 1)
    return lambda step: after(0) * (step + 1) / steps if step < steps else after(step - steps)


def rate_at(schedule: Schedule, step: int) -> float:
    return non_negative(f"The schedule's rate at step {step}", scalar(schedule(step)))


def as_schedule(name: str, value: float | Schedule) -> Schedule:
    if callable(value):
        return value
    rate = non_negative(name, value)
    return lambda _: rate
