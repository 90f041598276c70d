"""The names of a data set's training, validation and test splits, and which split each subcommand reads."""

from __future__ import annotations

import re

TRAIN, VAL, TEST = "train", "val", "test"
# What users call each split, in the names of folders and arrays.
ALIASES = {
    TRAIN: ("train", "training"),
    VAL: ("val", "valid", "validation", "dev", "eval", "holdout"),
    TEST: ("test", "testing"),
}
# The splits that can serve each purpose. The first one that the data has is read.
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
