"""What the parts of a data set are called, and which of them each command reads."""

from __future__ import annotations

import re

TRAIN, VAL, TEST = "train", "val", "test"
SPELLINGS = {
    TRAIN: ("train", "training"),
    VAL: ("val", "valid", "validation", "dev", "eval", "holdout"),
    TEST: ("test", "testing"),
}
# The splits that serve a purpose, the best first.
FOR_TRAINING, FOR_VALIDATION, FOR_TESTING = (TRAIN,), (VAL, TEST), (TEST, VAL)


def split_named(name: str) -> str | None:
    """The split that is called exactly that, in any case."""
    return next((split for split, spellings in SPELLINGS.items() if name.casefold() in spellings), None)


def split_mentioned(name: str) -> str | None:
    """The one split that is a word of the name, as in seg_train, test_set or val2017."""
    found = {split_named(word) for word in re.findall("[a-z]+", name.casefold())} - {None}
    return found.pop() if len(found) == 1 else None
