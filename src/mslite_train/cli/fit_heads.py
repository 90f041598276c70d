"""Decides from the classes of the data whether `fit` gives its model a new head, and what then trains."""

from __future__ import annotations

import argparse
import math
import warnings
from collections.abc import Sequence
from typing import Any

from mslite_train.arguments import format_items
from mslite_train.compiler.survey import Survey
from mslite_train.data.labels import ClassLookup
from mslite_train.data.text import parse_number
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import BINARY_LOSSES, placeholder_class_name


def takes_classes(options: argparse.Namespace) -> bool:
    """Whether the labels can be classes, as far as --loss tells."""
    return all(text.rpartition("=")[2] in ("cross_entropy", *BINARY_LOSSES) for text in options.loss or ())


def check_has_several(classes: Sequence[str], advice: str = "") -> None:
    if len(classes) < 2:
        raise InputError(
            f"The data has only the class {format_items(classes)}, and a classifier needs two. "
            f"Add samples of everything else as another class{advice}."
        )


def _score_count(survey: Survey) -> int | None:
    """Return how many scores the output has for a sample, or None if it is a map or a sequence."""
    shape = survey.sample_shape
    if shape is None or math.prod(shape) != max(shape, default=1):
        return None
    return math.prod(shape)


def _class_number(label: str) -> int | None:
    number = parse_number(label, ".")
    return int(number) if number is not None and number >= 0 and number % 1 == 0 else None


def _unnamed_classes(survey: Survey, classes: Sequence[str]) -> list[str]:
    """Return the classes that are none of the model's names, and that cannot be read as its class numbers."""
    lookup = ClassLookup(survey.class_names)
    unnamed = [name for name in classes if lookup.find(name) is None]
    return [name for name in unnamed if not lookup.accepts_class_numbers or _class_number(name) is None]


def _vacant_count(survey: Survey) -> int:
    """Return how many classes were added to the model and still wait for a name."""
    return sum(name == placeholder_class_name(number) for number, name in enumerate(survey.class_names))


def brings_new_classes(survey: Survey, classes: Sequence[str]) -> bool:
    """Whether the model has named classes, and the data has others.

    A name that differs from a known one only by case is a slip, which reading the data goes on to report.
    """
    known_names = {name.casefold() for name in survey.class_names}
    unnamed = _unnamed_classes(survey, classes)
    has_slip = any(name.casefold() in known_names for name in unnamed)
    return bool(known_names) and len(unnamed) > _vacant_count(survey) and not has_slip


def _fits_head(survey: Survey, classes: Sequence[str]) -> bool:
    """Whether the head has just those classes. One with more would forget those that the data lacks."""
    score_count = _score_count(survey)
    return score_count is not None and len(classes) == max(score_count, 2) and not brings_new_classes(survey, classes)


def _grown_head(survey: Survey, classes: Sequence[str], *, lists_all: bool) -> dict[str, Any]:
    """Return the arguments for --keep-head: the old classes, and after them those that the data adds."""
    score_count = _score_count(survey)
    if score_count is None:
        raise InputError("--keep-head needs an output with a score for each class, or else --num-classes.")
    old_count = max(score_count, 2)
    unnamed = _unnamed_classes(survey, classes)
    if survey.class_names:
        count = old_count + max(len(unnamed) - _vacant_count(survey), 0)
    elif lists_all:
        count = len(classes)
    elif unnamed and len(classes) != old_count:
        raise InputError(
            f"--keep-head keeps {old_count} classes that have no names, so nothing tells which of "
            f"{format_items(classes)} are new. List all with --class-names, the old ones first and in their order."
        )
    else:
        count = old_count
    if not unnamed and ClassLookup(survey.class_names).accepts_class_numbers:
        count = max(count, *((_class_number(name) or 0) + 1 for name in classes))
    return {"keep_head": False} if count == old_count else {"num_classes": count}


def _check_forgets_no_class(survey: Survey, classes: Sequence[str]) -> None:
    """Refuse a new head for data that goes on with only some of the model's classes, as one day's samples do."""
    unnamed = _unnamed_classes(survey, classes)
    known_count = len(classes) - len(unnamed)
    named_count = len(survey.class_names) - _vacant_count(survey)
    if 0 < known_count < named_count:
        raise InputError(
            f"The data has {known_count} of the model's {named_count} classes, and also {format_items(unnamed)}. "
            f"If that is no misspelling, pass --keep-head to add to the model's classes, "
            f"or --num-classes {len(classes)} for a new head with only the data's."
        )


def check_old_classes_train(options: argparse.Namespace, survey: Survey, classes: Sequence[str] | None) -> None:
    """--keep-head keeps the old classes' places, but only their samples keep the model knowing them."""
    if not options.keep_head or options.replay or options.epochs == 0 or not classes:
        return
    lookup = ClassLookup(survey.class_names)
    present = {lookup.find(name) for name in classes}
    missing = [
        name
        for number, name in enumerate(survey.class_names)
        if number not in present and name != placeholder_class_name(number)
    ]
    are_numbers = lookup.accepts_class_numbers and all(map(str.isdecimal, classes))
    if not missing or are_numbers:
        return
    problem = (
        f"The data has no samples of {format_items(missing)}, so the model would forget those classes, and its "
        "held-out samples cannot show that. Add some of them, or keep some with --replay."
    )
    if present == {None}:
        raise InputError(problem)
    warnings.warn(problem, stacklevel=1)  # A user may well tune a model on the classes that matter most.


def head_arguments(
    options: argparse.Namespace, survey: Survey, classes: Sequence[str] | None, *, is_prepared: bool
) -> dict[str, Any]:
    """Return what to add to the arguments of `make_trainable`, for data with those classes.

    A model that `is_prepared` has the number of classes that its user chose, so only new names change its head.
    """
    if options.num_classes or not classes or survey.sample_shape is None:
        return {} if options.num_classes else {"keep_head": False}
    if options.keep_head:
        return _grown_head(survey, classes, lists_all=bool(options.class_names))
    if is_prepared and not brings_new_classes(survey, classes):
        return {}
    if is_prepared:
        _check_forgets_no_class(survey, classes)
    has_one_score = _score_count(survey) == 1
    if _fits_head(survey, classes):
        lacks_loss = not (options.loss or survey.has_loss)
        return {"loss": "binary_cross_entropy"} if has_one_score and lacks_loss else {}
    if has_one_score and not options.loss and all(parse_number(name, ".") is not None for name in classes):
        raise InputError(
            f"The model gives one number, and the labels are {len(classes)} different integers. "
            f"Pass --loss mse if they are quantities, or --num-classes {len(classes)} if they are classes."
        )
    check_has_several(classes, ", or pass --keep-head to keep the model's classes beside it")
    return {"num_classes": len(classes)}
