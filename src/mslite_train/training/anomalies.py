"""Sets the threshold of an anomaly detector at the end of `fit`, from the scores of the validation samples."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mslite_train.errors import InputError, Option
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.data import Arrays, Data
from mslite_train.training.evaluation import Evaluation
from mslite_train.training.metrics import Metrics

_MIN_SAMPLES = 10
_PERCENTILE = 99
# The threshold lies beyond that percentile by this share of its distance from the median, and further with few samples.
_MARGIN = 0.5


def check_held_out_samples(trainer: Trainer, validation: Data | None) -> None:
    """Raise if the model is an anomaly detector, and `validation` cannot give it a threshold."""
    if not trainer.file.manifest.trains_anomaly_score:
        return
    if not isinstance(validation, Arrays):
        raise InputError(
            "An anomaly detector gets its threshold from normal samples that it has not trained on. "
            f"Pass {Option.VALIDATION_SPLIT}, or {Option.VALIDATION_DATA} with a dataset or an array."
        )
    if len(validation.indices) < _MIN_SAMPLES:
        raise InputError(
            f"An anomaly detector needs at least {_MIN_SAMPLES} held-out samples for its threshold, and has "
            f"{len(validation.indices)}. Record more, or hold more out with {Option.VALIDATION_SPLIT}."
        )


@contextlib.contextmanager
def renewing_threshold(trainer: Trainer, validation: Data | None) -> Iterator[None]:
    """Wrap a run. An earlier threshold does not fit the new weights, so a run that fails leaves none."""
    if not trainer.file.manifest.trains_anomaly_score:
        yield
        return
    assert validation
    _store(trainer, None)
    yield
    _store(trainer, _threshold_of(_scores_of(trainer, validation)))


def _scores_of(trainer: Trainer, data: Data) -> Array:
    batches = []

    def collect(_: object, scores: Array) -> Array:
        batches.append(scores.ravel())
        return scores

    Evaluation(trainer, data, collect, Metrics(trainer, None)).run()
    return np.concatenate(batches)


def _threshold_of(scores: Array) -> float:
    median, high = np.percentile(scores, [50, _PERCENTILE])
    margin = _MARGIN + _MIN_SAMPLES / len(scores)
    return float(np.float32(high + margin * (high - median)))


def _store(trainer: Trainer, threshold: float | None) -> None:
    with trainer.locked():
        trainer.file.set_metadata(replace(trainer.file.manifest.metadata, threshold=threshold))
