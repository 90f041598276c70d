"""Learning-rate schedules: functions from the number of steps taken so far to a learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from mslite_train.arguments import check_integer, check_non_negative
from mslite_train.training.callbacks import unwrap_scalar

__all__ = ["Schedule", "cosine", "step_decay", "warmup"]

Schedule: TypeAlias = Callable[[int], float]


def step_decay(rate: float, *, every: int, factor: float = 0.1) -> Schedule:
    """`rate`, multiplied by `factor` after every `every` steps."""
    rate = check_non_negative("rate", rate)
    every = check_integer("every", every, 1)
    factor = check_non_negative("factor", factor)
    return lambda step: rate * factor ** (step // every)


def cosine(rate: float, *, steps: int, final: float = 0.0) -> Schedule:
    """Half a cosine from `rate` down to `final` in `steps` steps, and `final` from then on."""
    rate = check_non_negative("rate", rate)
    steps = check_integer("steps", steps, 1)
    final = check_non_negative("final", final)
    return lambda step: final + (rate - final) * (1 + math.cos(math.pi * min(step / steps, 1))) / 2


def warmup(then: float | Schedule, *, steps: int) -> Schedule:
    """A linear rise in `steps` steps to a learning rate, or to the start of a schedule, which then begins."""
    after = as_schedule("then", then)
    steps = check_integer("steps", steps, 1)
    return lambda step: after(0) * (step + 1) / steps if step < steps else after(step - steps)


def learning_rate_at(schedule: Schedule, step: int) -> float:
    """Call a user's schedule, and check what it returns."""
    return check_non_negative(f"The schedule's rate at step {step}", unwrap_scalar(schedule(step)))


def as_schedule(argument: str, value: float | Schedule) -> Schedule:
    """Return a schedule as it is, and a number as a constant schedule. `argument` is what a message calls it."""
    if callable(value):
        return value
    rate = check_non_negative(argument, value)
    return lambda _: rate
