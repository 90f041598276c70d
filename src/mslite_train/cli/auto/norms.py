"""Mends the batch norms of a net of `auto` after a run that was too short for their running statistics."""

from __future__ import annotations

import itertools

import numpy as np

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.cli.auto.design import NORM_MOMENTUM
from mslite_train.training.batching.data import Arrays

_SETTLING_STEPS = 20


def settle_norms(model: TrainModel, training: Arrays, seed: int) -> None:
    """Measure the running statistics of a net of `auto` anew, by steps that move no parameter."""
    names = trainer_of(model).file.running_statistic_names()
    all_batches = (training.augmented(seed, epoch).batches(epoch, seed) for epoch in itertools.count())
    fullest = min(len(training.indices), model.batch_size)  # The statistics of a short last batch would be noisy.
    batches = (batch for batch in itertools.chain.from_iterable(all_batches) if batch.sample_count == fullest)
    statistics = {name: array for name, array in model.get_weights().items() if name in names}
    learning_rate = model.learning_rate
    model.learning_rate = 0
    try:
        # A moving average that starts at 0 falls short by a known share, and keeps nothing of the old values.
        model.set_weights({name: np.zeros_like(array) for name, array in statistics.items()})
        for batch in itertools.islice(batches, _SETTLING_STEPS):
            model.step(*batch.arrays[: len(model.inputs)])
        averages = model.get_weights()
        statistics = {name: averages[name] / (1 - NORM_MOMENTUM**_SETTLING_STEPS) for name in statistics}
    finally:
        model.set_weights(statistics)
        model.learning_rate = learning_rate
