"""Chooses the samples that `validation_split` holds out.

They are the last ones, as in Keras. But data that is sorted by class would lose whole classes so, and there the last
samples of each class are held out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mslite_train.data.splits import last_of_each_class
from mslite_train.runtime.arrays import Array
from mslite_train.training.batching.feeds import Feed, Indices, blocks_of, take_samples

# Data counts as grouped by class with this many runs of each class, as when two sorted sets were joined.
_RUNS_PER_CLASS = 2
# It also does if, without this share of a class's samples at either end, the rest fills this share of its span.
_OUTLIER_SHARE = 0.1
_MIN_DENSITY = 0.75
# A class is starved if less than this share of its due would be left to train on.
_STARVED_SHARE = 0.25


def split_off_last(count: int, share: float) -> tuple[range, range]:
    training_count = int(count * (1 - share))
    return range(training_count), range(training_count, count)


def split_samples(feeds: Sequence[Feed], arrays: Sequence[Array], count: int, share: float) -> tuple[Indices, Indices]:
    """Return the indices of the samples to train on, and of the `share` of all `count` to hold out."""
    training, last_samples = split_off_last(count, share)
    if not training or not last_samples:
        return training, last_samples
    for feed, array in zip(feeds, arrays, strict=True):
        classes = _classes_of(feed, array) if feed.is_label and feed.is_batched else None
        if classes is None:
            continue
        is_held_out = _hold_out_by_class(classes, len(training))
        held_out = np.flatnonzero(is_held_out)
        if len(held_out) and not np.array_equal(held_out, np.arange(last_samples.start, last_samples.stop)):
            return np.flatnonzero(~is_held_out), held_out
    return training, last_samples


def _classes_of(feed: Feed, labels: Array) -> Array | None:
    """Return each sample's class, numbered from 0 without gaps, or None if the labels are not one class for each."""
    info = feed.slot.info
    values_per_sample = labels[0].size
    takes_integers = info.dtype.kind != "f"
    takes_several_values = math.prod(info.shape[1:]) > 1
    takes_classes = takes_integers or bool(feed.loss) or (takes_several_values and values_per_sample == 1)
    is_sequence = takes_integers and takes_several_values
    if is_sequence or (values_per_sample > 1 and labels.ndim > 2):
        return None
    classes = []
    for indices in blocks_of(labels, range(len(labels))):
        block = np.asarray(take_samples(labels, indices)).reshape(len(indices), values_per_sample)
        is_binary = ((block == 0) | (block == 1)).all()
        if not (is_binary or takes_classes):
            return None
        if values_per_sample == 1:
            classes.append(np.rint(block[:, 0].astype(np.float64)))
        elif np.allclose(block.sum(axis=1), 1, atol=1e-3):
            classes.append(block.argmax(axis=1))
        else:  # A sample may have several classes, or none.
            return None
    _, renumbered = np.unique(np.concatenate(classes), return_inverse=True)
    return renumbered


def _hold_out_by_class(classes: Array, training_count: int) -> Array:
    """Return for each sample whether it is held out."""
    class_sizes = np.bincount(classes)
    share = 1 - training_count / len(classes)
    is_last_of_class = last_of_each_class(classes, share)
    run_count = 1 + np.count_nonzero(np.diff(classes))
    if run_count <= _RUNS_PER_CLASS * len(class_sizes) or _is_mostly_grouped(classes, class_sizes):
        return is_last_of_class
    # The data is mixed, so its last samples serve. But a class that lies almost wholly there gives up only its share.
    left_to_train_on = np.bincount(classes[:training_count], minlength=len(class_sizes))
    is_starved = left_to_train_on < class_sizes * (1 - share) * _STARVED_SHARE
    is_last = np.arange(len(classes)) >= training_count
    is_held_out = np.where(is_starved[classes], is_last_of_class, is_last)
    holds_out_enough = 2 * is_held_out.sum() >= is_last.sum()
    return is_held_out if holds_out_enough else is_last_of_class


def _is_mostly_grouped(classes: Array, class_sizes: Array) -> bool:
    """Whether most of each class lies together, as in sorted data where some labels were corrected afterwards."""
    by_class = np.argsort(classes, kind="stable")
    class_stops = np.cumsum(class_sizes)
    outliers = (class_sizes * _OUTLIER_SHARE).astype(int)
    first_samples = by_class[class_stops - class_sizes + outliers]
    last_samples = by_class[class_stops - 1 - outliers]
    return bool((class_sizes - 2 * outliers >= _MIN_DENSITY * (last_samples - first_samples + 1)).all())
