"""Chooses the samples of one class that a replay memory keeps.

A few random samples stand badly for a class, and training on them over and over moves its borders. So the memory keeps
medoids: samples that the model gets right, and to one of which every other sample of the class is near.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mslite_train.formats.msfile.manifest import Classifier
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching import filling
from mslite_train.training.batching.data import Arrays
from mslite_train.training.batching.feeds import in_model_layout
from mslite_train.training.epoch_outputs import output_views

_RENEWED_SHARE = 0.25  # Of a full class, new samples replace up to this share in one call.
_MAX_CANDIDATES = 256  # Medoids are looked for among this many random samples.
_MAX_MEDOIDS = 64  # Any further samples are random ones, which stand well enough for a class in such numbers.
_MAX_COMPARED_VALUES = 1024  # Of each input of a sample.
_MIN_PROBABILITY = 1e-12


class Descriptions(NamedTuple):
    """A row in each array for some samples of one class."""

    inputs: Array  # Some of their values.
    scores: Array  # The model's logits.
    is_right: Array


Describe: TypeAlias = Callable[[Sequence[int]], Descriptions]  # It takes the samples' digests.


def choose_samples(kept: Collection[int], offered: Collection[int], per_class: int, describe: Describe) -> list[int]:
    """Return the samples to keep, of those that the memory has and those that a run offers.

    Each is given by the digest of its features, which is as good as a random number. Offering the same samples again
    changes nothing.
    """
    earlier = [digest for digest in kept if digest not in offered]
    room = max(per_class - len(earlier), math.ceil(per_class * _RENEWED_SHARE))
    chosen = _most_typical([digest for digest in kept if digest in offered], per_class, describe)
    chosen += _most_typical([digest for digest in offered if digest not in kept], room - len(chosen), describe)
    chosen += _most_typical(earlier, per_class - len(chosen), describe)
    return sorted(chosen)


def _most_typical(digests: list[int], count: int, describe: Describe) -> list[int]:
    if count <= 0 or count >= len(digests):
        return digests[: max(count, 0)]
    # With their own order, the same samples would be the last to go in every call.
    salt = sum(digests)
    shuffled = sorted(digests, key=lambda digest: digest ^ salt)
    candidates = shuffled[:_MAX_CANDIDATES]
    inputs, scores, is_right = describe(candidates)
    medoid_count = min(count, _MAX_MEDOIDS)
    # A model that gets most of a class wrong has not learned it, and so says nothing about single samples.
    is_useful = is_right.sum() >= max(medoid_count, len(candidates) / 2)
    rows = np.flatnonzero(is_right) if is_useful else np.arange(len(candidates))
    distances = _relative_distances(inputs[rows]) + _relative_distances(scores[rows])
    medoids = [candidates[row] for row in rows[_greedy_medoids(distances, medoid_count)]]
    return list(dict.fromkeys([*medoids, *shuffled]))[:count]


def _relative_distances(points: Array) -> Array:
    """Return the squared distance of each pair of rows, as a multiple of the mean one."""
    centred = points - points.mean(0)
    norms = (centred**2).sum(1)
    return np.asarray((norms[:, None] + norms - 2 * centred @ centred.T) / (2 * norms.mean() or 1))


def _greedy_medoids(distances: Array, count: int) -> list[int]:
    """Add one row at a time: the one that most lowers the sum of all rows' distances to their nearest medoid."""
    medoids: list[int] = []
    nearest = np.full(len(distances), np.inf)
    for _ in range(count):
        sums = np.minimum(distances, nearest).sum(1)
        sums[medoids] = np.inf
        medoids.append(int(sums.argmin()))
        nearest = np.minimum(nearest, distances[medoids[-1]])
    return medoids


def describe_samples(trainer: Trainer, data: Arrays, output_name: str, class_number: int | None) -> Descriptions:
    """Run the model on samples of that class. None stands for a class that it lacks."""
    interface = trainer.file.interface
    output = [info.name for info in interface.outputs].index(output_name)
    input_blocks, score_blocks = [], []
    for batch in data.batches():
        count = batch.sample_count
        input_blocks.append(
            np.hstack([_some_values(batch.arrays[position]) for position in interface.feature_positions])
        )
        filled = filling.for_evaluation(trainer, batch)
        with trainer.locked(), trainer.eval_session(filled.interface.sized) as session:
            inputs = in_model_layout(data.feeds, filled.arrays)
            for position in interface.feature_positions:
                session.inputs[position][...] = inputs[position]
            session.compute_predictions()
            score_blocks.append(output_views(trainer.file, session)[output][:count].reshape(count, -1).astype(float))
    scores = np.nan_to_num(np.concatenate(score_blocks), posinf=0, neginf=0)
    classifier = trainer.file.manifest.classifiers.get(output_name, Classifier(None, has_probabilities=False))
    answers = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0] > classifier.threshold
    if classifier.has_probabilities:
        scores = np.log(np.maximum(scores, _MIN_PROBABILITY))
    return Descriptions(np.concatenate(input_blocks), scores, answers == (-1 if class_number is None else class_number))


def _some_values(samples: Array) -> Array:
    """Return the same random values of each sample. Evenly spaced ones could all be of one channel or column."""
    rows = samples.reshape(len(samples), -1)
    if rows.shape[1] > _MAX_COMPARED_VALUES:
        rows = rows[:, np.random.RandomState(0).randint(rows.shape[1], size=_MAX_COMPARED_VALUES)]
    return rows.astype(float)
