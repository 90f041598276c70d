"""The names of a data set's training, validation and test splits, and which split each purpose reads."""

from __future__ import annotations

import re
from typing import TypeAlias

import numpy as np

from mslite_train.runtime.arrays import Array

TRAIN, VAL, TEST = "train", "val", "test"
# What users call each split, in the names of folders and arrays.
ALIASES = {
    TRAIN: ("train", "training"),
    VAL: ("val", "valid", "validation", "dev", "eval", "holdout"),
    TEST: ("test", "testing"),
}
# The splits that can serve each purpose. The first one that the data has is read.
Purpose: TypeAlias = tuple[str, ...]
FOR_TRAINING = (TRAIN,)
FOR_VALIDATION = (VAL, TEST)
FOR_TESTING = (TEST, VAL)


def split_named(name: str) -> str | None:
    """Return the split for which `name` is an alias, ignoring case."""
    for split, aliases in ALIASES.items():
        if name.casefold() in aliases:
            return split
    return None


def split_mentioned(name: str) -> str | None:
    """Return the split that a word in `name` stands for, as in seg_train or val2017, if there is exactly one."""
    words = re.findall("[a-z]+", name.casefold())
    splits = {split_named(word) for word in words} - {None}
    return splits.pop() if len(splits) == 1 else None


def last_of_each_class(classes: Array, share: float) -> Array:
    """Return for each sample whether it is among the last `share` of its class."""
    _, classes, class_sizes = np.unique(classes, return_inverse=True, return_counts=True)
    # Rounding the running total keeps the sum what the share asks for.
    quotas = np.diff(np.rint(np.cumsum(class_sizes) * share), prepend=0)
    # A class that is due half a sample gives one, and every class keeps one to train on.
    quotas = np.clip(quotas, np.where(class_sizes * share >= 0.5, 1, 0), class_sizes - 1)
    by_class = np.argsort(classes, kind="stable")
    rank_from_end = np.empty(len(classes), np.int64)  # The last sample of each class has 1.
    rank_from_end[by_class] = np.repeat(np.cumsum(class_sizes), class_sizes) - np.arange(len(classes))
    return np.asarray(rank_from_end <= quotas[classes])
