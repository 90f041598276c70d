"""The `class_weight=` of `fit`, which becomes sample weights that are looked up from each batch's labels."""

from __future__ import annotations

import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

import numpy as np

from mslite_train.arguments import check_non_negative, format_items
from mslite_train.errors import InputError, InputTypeError, Option, python_only
from mslite_train.formats.msfile.manifest import BINARY_LOSSES, Term
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.weighting import weight_feeds

# Yields all the training labels in blocks, each as a list by the model's inputs.
LabelReader: TypeAlias = Callable[[], Iterable[list[Array]]]

_ANY_CLASS_COUNT = 2**31  # A user's loss does not say how many classes it has.
_BEYOND_EVERY_CLASS = 2**40


class ClassWeigher:
    """Gives a batch the sample weights for its classes. `read_labels` is None if they cannot be read beforehand."""

    def __init__(self, trainer: Trainer, class_weight: object, read_labels: LabelReader | None) -> None:
        self._trainer = trainer
        terms = trainer.file.manifest.terms
        input_names = [info.name for info in trainer.file.interface.inputs]
        self._input_count = len(input_names)
        self._weight_shapes = [feed.slot.info.shape for feed in weight_feeds(trainer.file)]
        class_counts = {term.outputs[0]: _class_count(trainer.file, term) for term in terms}
        class_counts = {output: count for output, count in class_counts.items() if count}
        settings = _settings_by_output(class_weight, class_counts, has_several_terms=len(terms) > 1)

        self._tables: dict[int, _WeightTable] = {}  # By the index of their term.
        for index, term in enumerate(terms):
            output = term.outputs[0]
            if output not in settings:
                continue
            label_position = input_names.index(term.labels[0])
            loss_rank = len(self._weight_shapes[index])
            class_sizes = None
            if read_labels:
                blocks = (_classes_of(term, arrays[label_position], loss_rank) for arrays in read_labels())
                class_sizes = _count_classes(blocks)
            weights = _weights_by_class(trainer.file, term, settings[output], class_counts[output], class_sizes)
            self._tables[index] = _WeightTable(term, label_position, loss_rank, weights)

    def __call__(self, arrays: list[Array], interface: Interface) -> list[Array]:
        """Return a batch's inputs and then each term's weights, which include any sample weights that it came with."""
        inputs, weights = arrays[: self._input_count], arrays[self._input_count :]
        if not weights:
            shapes = self._weight_shapes
            if interface.sized:
                shapes = [feed.slot.info.shape for feed in weight_feeds(self._trainer.file, interface)]
            weights = [np.ones(shape, np.float32) for shape in shapes]
        for index, table in self._tables.items():
            weights[index] = weights[index] * table.look_up(inputs)
        return inputs + weights


class _WeightTable:
    """The weights of one term's classes. A class that it does not list has the weight 1."""

    def __init__(self, term: Term, label_position: int, loss_rank: int, weights: Mapping[int, float]) -> None:
        self._term, self._label_position, self._loss_rank = term, label_position, loss_rank
        classes = sorted(weights)
        # The last entry keeps every search within the arrays.
        self._classes = np.array([*classes, _BEYOND_EVERY_CLASS])
        self._weights = np.array([*(weights[number] for number in classes), 1], np.float32)

    def look_up(self, inputs: list[Array]) -> Array:
        classes = _classes_of(self._term, inputs[self._label_position], self._loss_rank)
        entries = np.searchsorted(self._classes, classes)
        return np.where(self._classes[entries] == classes, self._weights[entries], np.float32(1))


def _settings_by_output(
    class_weight: object, class_counts: Mapping[str, int], *, has_several_terms: bool
) -> Mapping[str, object]:
    """Return the user's `class_weight` for each output that it applies to."""
    by_output = class_weight if has_several_terms and isinstance(class_weight, Mapping) else {}
    if by_output and by_output.keys() <= class_counts.keys():
        return by_output
    if len(class_counts) != 1:
        advice = f" Use {Option.SAMPLE_WEIGHT}."
        if class_counts:
            advice = python_only(f" Pass a dict by output name, for some of {format_items(class_counts)}.")
        raise InputError(
            f"{Option.CLASS_WEIGHT} needs one output whose labels are classes, and there are {len(class_counts)}."
            + advice
        )
    return dict.fromkeys(class_counts, class_weight)


def _class_count(file: ModelFile, term: Term) -> int:
    """Return how many classes the term's labels have, or 0 if they are not classes."""
    slot = next((slot for slot in file.interface.input_specs if term.labels == (slot.info.name,)), None)
    if slot is None:
        return 0
    if term.kind == "cross_entropy":
        return slot.index_limit or 0
    shape = slot.info.shape
    if term.kind in BINARY_LOSSES:
        return 2 if slot.batch_axis == len(shape) - 1 else max(shape[-1], 2)
    is_one_integer_per_sample = slot.info.dtype.kind != "f" and shape[1:] in ((), (1,))
    return _ANY_CLASS_COUNT if term.kind == "function" and is_one_integer_per_sample else 0


def _classes_of(term: Term, labels: Array, loss_rank: int) -> Array:
    """Return the class of each of the term's losses, which have the first `loss_rank` axes of the labels."""
    if labels.ndim == loss_rank or labels.shape[loss_rank:] == (1,):
        return np.rint(labels).astype(np.int64).reshape(labels.shape[:loss_rank])
    if not (np.count_nonzero(labels, axis=-1) == 1).all():
        raise InputError(
            f"{Option.CLASS_WEIGHT} needs one class for each sample, and one in {term.labels[0]!r} has none or "
            f"several. Use {Option.SAMPLE_WEIGHT}, or {Option.POS_WEIGHT}."
        )
    return np.asarray(labels.argmax(-1))


def _count_classes(blocks: Iterable[Array]) -> Counter[int]:
    sizes = Counter[int]()
    for block in blocks:
        classes, counts = np.unique(block, return_counts=True)
        sizes.update(dict(zip(classes.tolist(), counts.tolist(), strict=True)))
    return sizes


def _weights_by_class(
    file: ModelFile, term: Term, setting: object, class_count: int, class_sizes: Counter[int] | None
) -> dict[int, float]:
    """Check one output's `class_weight`, and return it by class index. `class_sizes` counts the labels, if known."""
    if isinstance(setting, str) and setting == "balanced":
        if class_sizes is None:
            raise InputError("class_weight='balanced' has to count the labels, and needs arrays. Pass a dict.")
        sizes = {number: size for number, size in class_sizes.items() if number != term.ignored}
        mean_size = sum(sizes.values()) / max(len(sizes), 1)
        return {number: mean_size / size for number, size in sizes.items()}
    if not isinstance(setting, Mapping):
        raise InputTypeError(f"class_weight must be a dict such as {{0: 1, 1: 9}}, or 'balanced'. Got {setting!r}.")
    class_names = file.manifest.metadata.class_names.get(term.outputs[0], ())
    weights = {}
    for key, weight in setting.items():
        weights[_class_index(key, class_names, class_count)] = check_non_negative(
            f"The weight of class {key!r}", weight
        )
    if term.kind == "function" and class_sizes is not None:
        _check_keys_are_classes(file, term, weights, sorted(class_sizes))
    return weights


def _class_index(key: object, class_names: tuple[str, ...], class_count: int) -> int:
    number = class_names.index(key) if isinstance(key, str) and key in class_names else key
    if isinstance(number, numbers.Real | np.bool_) and float(number).is_integer() and 0 <= float(number) < class_count:
        return int(float(number))
    alternative = f", or {format_items(class_names)}" if class_names else ""
    raise InputError(
        f"{Option.CLASS_WEIGHT} has the key {key!r}, and the classes are 0 to {class_count - 1}{alternative}."
    )


def _check_keys_are_classes(file: ModelFile, term: Term, keys: Iterable[int], labels: list[int]) -> None:
    """Check the keys for a user's loss against its sorted `labels`, which are all that is known of its classes."""
    outputs = [output for output in file.interface.outputs if output.name in term.outputs]
    score_count = max(max(output.shape[1:], default=1) for output in outputs)
    for key in keys:
        # A class that the output has a score for may be absent from today's data. Labels such as -1 are no indices.
        if key not in labels and (key >= max(score_count, 2) or labels[0] < 0):
            raise InputError(f"{Option.CLASS_WEIGHT} has the key {key}, and the labels are {format_items(labels)}.")
