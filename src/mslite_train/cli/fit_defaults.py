"""How long `fit` trains, on which samples and along which schedule, where the user does not say."""

from __future__ import annotations

import argparse
import math
from dataclasses import dataclass

from mslite_train.api.train_model import TrainModel
from mslite_train.arguments import check_integer
from mslite_train.data.dataset import Samples
from mslite_train.training import schedules

_HELD_OUT_SHARE = 0.2
_MIN_EPOCHS = 8
_MIN_PATIENCE = 5
_WARMUP_SHARE = 0.05  # Of the steps.
# After fewer steps, the weights have moved too fast at the end for the batch norms' running statistics to follow.
_SHORT_RUN_STEPS = 300


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A run of a source or of `auto` has about so many `steps`, in whole epochs."""

    steps: int
    max_epochs: int
    patience_share: float = 0.25  # Of the epochs.
    has_new_norms: bool = False  # Whether the net has batch norms of `auto`.


def _steps_per_epoch(options: argparse.Namespace, model: TrainModel, samples: Samples) -> int:
    sample_count = max(len(array) if array.ndim else 1 for array in samples.arrays)
    validation_share = min(1, max(0, options.validation_split))  # `fit` refuses a value outside this range later.
    return math.ceil(int(sample_count * (1 - validation_share)) / model.batch_size)


def has_lagging_norms(options: argparse.Namespace, budget: Budget | None, model: TrainModel, samples: Samples) -> bool:
    """Whether the run is too short for its batch norms. Its validation then misleads, and it needs `settle_norms`."""
    step_count = options.epochs * _steps_per_epoch(options, model, samples)
    return bool(budget and budget.has_new_norms and 0 < step_count < _SHORT_RUN_STEPS)


def fill_in(
    options: argparse.Namespace, budget: Budget | None, model: TrainModel, samples: Samples, *, has_validation: bool
) -> None:
    """Give values to the options of the run that have none. `has_validation` says that it has other data for that."""
    if options.validation_split is None:
        options.validation_split = _HELD_OUT_SHARE if budget and not has_validation else 0.0
    if budget is None:
        options.epochs = 1 if options.epochs is None else options.epochs
        return
    steps_per_epoch = max(_steps_per_epoch(options, model, samples), 1)
    if options.epochs is None:
        options.epochs = min(max(round(budget.steps / steps_per_epoch), _MIN_EPOCHS), budget.max_epochs)
    is_validated = has_validation or options.validation_split
    can_stop_early = is_validated and not has_lagging_norms(options, budget, model, samples)
    if options.patience is None and (can_stop_early or options.monitor):
        options.patience = max(int(options.epochs * budget.patience_share), _MIN_PATIENCE)
    if options.cosine is None:
        options.cosine = True
    if options.cosine and options.warmup is None:
        options.warmup = max(int(options.epochs * steps_per_epoch * _WARMUP_SHARE), 0)
    if options.seed is None:
        options.seed = 0


def schedule_of(peak_rate: float, steps: int, warmup_steps: int, *, decays: bool) -> schedules.Schedule | float:
    """Return the schedule of a run of so many steps that warms up and then, if it `decays`, follows a cosine."""
    after_warmup = schedules.cosine(peak_rate, steps=max(steps - warmup_steps, 1)) if decays else peak_rate
    return schedules.warmup(after_warmup, steps=warmup_steps) if warmup_steps else after_warmup


class RunSchedule:
    """The schedule of --warmup and --cosine, which rises to the model's learning rate and falls from it.

    The length of an epoch may be corrected before the first step, since a replay memory makes an epoch longer.
    """

    def __init__(self, options: argparse.Namespace, model: TrainModel, samples: Samples) -> None:
        self._options = options
        self._peak_rate = model.learning_rate
        self._warmup_steps = check_integer("--warmup", options.warmup or 0, 0)
        self.set_steps_per_epoch(_steps_per_epoch(options, model, samples))

    def set_steps_per_epoch(self, steps: int) -> None:
        total_steps = self._options.epochs * steps
        schedule = schedule_of(self._peak_rate, total_steps, self._warmup_steps, decays=bool(self._options.cosine))
        self._schedule = schedules.as_schedule("--warmup", schedule)

    def __call__(self, step: int) -> float:
        return self._schedule(step)
