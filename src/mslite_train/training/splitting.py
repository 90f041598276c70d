"""Which samples `validation_split` holds out."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mslite_train.runtime.arrays import Array
from mslite_train.training.feeds import Feed, Rows, blocks_of, rows_of

# Two sets that are each stored class by class, and were joined, still count as grouped.
_RUNS_PER_CLASS = 2
_STRAY_SHARE = 0.1  # Of a class's samples, on each side of its group.
_LEAST_DENSITY = 0.75  # The share of a group's rows that are of its class.


def last_rows(count: int, share: float) -> tuple[range, range]:
    at = int(count * (1 - share))
    return range(at), range(at, count)


def split_rows(feeds: Sequence[Feed], arrays: Sequence[Array], count: int, share: float) -> tuple[Rows, Rows]:
    """The samples to train on and those to hold out: the last ones, of each class if the data is grouped by class."""
    training, held_out = last_rows(count, share)
    if not training or not held_out:
        return training, held_out
    for feed, array in zip(feeds, arrays, strict=True):
        classes = _classes_of(feed, array) if feed.is_label and feed.batched else None
        if classes is None:
            continue
        is_held_out = _held_out_by_class(classes, len(training))
        chosen = np.flatnonzero(is_held_out)
        if len(chosen) and not np.array_equal(chosen, np.arange(held_out.start, held_out.stop)):
            return np.flatnonzero(~is_held_out), chosen
    return training, held_out


def _classes_of(feed: Feed, labels: Array) -> Array | None:
    """Each sample's class, numbered from 0 without gaps. None if the labels are not one class for each sample."""
    info, width = feed.slot.info, labels[0].size
    takes_integers, takes_several = info.dtype.kind != "f", math.prod(info.shape[1:]) > 1
    takes_classes = takes_integers or bool(feed.loss) or (takes_several and width == 1)
    is_sequence = takes_integers and takes_several
    if is_sequence or (width > 1 and labels.ndim > 2):
        return None
    parts = []
    for rows in blocks_of(labels, range(len(labels))):
        block = np.asarray(rows_of(labels, rows)).reshape(len(rows), width)
        is_binary = ((block == 0) | (block == 1)).all()
        if width > 1:
            if not ((is_binary or takes_classes) and np.allclose(block.sum(axis=1), 1, atol=1e-3)):
                return None
            parts.append(block.argmax(axis=1))
        elif is_binary or takes_classes:
            parts.append(np.rint(block[:, 0].astype(np.float64)))
        else:
            return None
    return np.unique(np.concatenate(parts), return_inverse=True)[1]


def _is_grouped_but_for_strays(classes: Array, sizes: Array) -> bool:
    """Whether most of each class lies together, as in sorted data where some labels were corrected afterwards."""
    rows, ends = np.argsort(classes, kind="stable"), np.cumsum(sizes)
    strays = (sizes * _STRAY_SHARE).astype(int)
    spans = rows[ends - 1 - strays] - rows[ends - sizes + strays] + 1
    return bool((sizes - 2 * strays >= _LEAST_DENSITY * spans).all())


def _held_out_by_class(classes: Array, training_count: int) -> Array:
    """For each sample, whether it is held out."""
    sizes = np.bincount(classes)
    share = 1 - training_count / len(classes)
    # Rounding the running total keeps the sum what the share asks for.
    quotas = np.diff(np.rint(np.cumsum(sizes) * share), prepend=0)
    quotas = np.clip(quotas, sizes * share >= 0.5, sizes - 1)
    later_in_class = np.empty(len(classes), np.int64)
    later_in_class[np.argsort(classes, kind="stable")] = np.repeat(np.cumsum(sizes), sizes) - np.arange(len(classes))
    last_of_each_class: Array = later_in_class <= quotas[classes]
    runs = 1 + np.count_nonzero(np.diff(classes))
    if runs <= _RUNS_PER_CLASS * len(sizes) or _is_grouped_but_for_strays(classes, sizes):
        return last_of_each_class
    # A class that lies almost wholly in the last rows gives up only its own share.
    is_starved = np.bincount(classes[:training_count], minlength=len(sizes)) < sizes * (1 - share) / 4
    is_last = np.arange(len(classes)) >= training_count
    held_out = np.where(is_starved[classes], last_of_each_class, is_last)
    return held_out if 2 * held_out.sum() >= is_last.sum() else last_of_each_class
