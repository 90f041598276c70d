"""Metrics: functions of all the labels and outputs of some data, which return a number."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import listing
from mslite_train.errors import InputError, InputTypeError
from mslite_train.formats.msfile.manifest import Classifier, Manifest
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.callbacks import scalar
from mslite_train.training.feeds import BINARY_KERNEL, feeds_of

Metric: TypeAlias = Callable[[Any, Any], Any]
MetricsLike: TypeAlias = str | Metric | Iterable[str | Metric] | Mapping[str, str | Metric]


@dataclass(frozen=True)
class Judge:
    """How an output's scores, with their rows first, are read as classes."""

    classifier: Classifier
    ignored: int | None = None

    def classes(self, labels: Array, outputs: Array) -> tuple[Array, Array]:
        """The true and the predicted class of each label that counts."""
        if (axis := self.classifier.axis) is None:
            labels, outputs = _unmasked(labels, outputs)
            return labels > 0.5, outputs > self.classifier.threshold
        true = (labels.argmax(axis) if labels.shape == outputs.shape else labels).ravel()
        return true[true != self.ignored], outputs.argmax(axis).ravel()[true != self.ignored]

    def margins(self, labels: Array, outputs: Array) -> Array:
        """For two classes: a number that grows with the chance of the second."""
        if (axis := self.classifier.axis) is None:
            return _unmasked(labels, outputs)[1]
        _check_two_classes(outputs.shape[axis])
        margins = np.diff(outputs.astype(float), axis=axis).ravel()
        return margins if labels.shape == outputs.shape else margins[labels.ravel() != self.ignored]


def _unmasked(labels: Array, outputs: Array) -> tuple[Array, Array]:
    """Both flat, and without the masked steps, whose labels are NaN."""
    labels, outputs = labels.ravel(), outputs.ravel()
    kept = ~np.isnan(labels)
    return (labels[kept], outputs[kept]) if len(labels) == len(outputs) else (labels, outputs)


def _as_masked_array(labels: Array) -> Array:
    """NumPy leaves its masked steps out of what a user's function computes from it."""
    if labels.dtype.kind != "f" or not np.isnan(labels).any():
        return labels
    return np.ma.masked_array(np.nan_to_num(labels), np.isnan(labels))


def probabilities_of(scores: Array, classifier: Classifier) -> Array:
    """With the classes along the last axis. One yes-or-no score stands for two classes."""
    if classifier.axis is not None:
        scores = np.moveaxis(scores, classifier.axis, -1)
        return (
            scores if classifier.has_probabilities else np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
        )
    if not classifier.has_probabilities:
        scores = np.exp(scores if classifier.has_log_probabilities else -np.logaddexp(0, -scores))
    yes = scores.reshape(len(scores), 1) if scores.ndim == 1 else scores
    return np.concatenate([1 - yes, yes], -1) if yes.shape[-1] == 1 else yes


def _check_two_classes(count: int) -> None:
    if count != 2:
        raise InputError(f"The metric 'auc' is for two classes, and the model has {count}.")


def _mean(values: Array) -> float:
    return float(values.mean(dtype=np.float64)) if values.size else math.nan


def _counts(judge: Judge, labels: Array, outputs: Array) -> tuple[Array, Array, Array]:
    """For each class: the right predictions, the labels and the predictions."""
    true, predicted = judge.classes(labels, outputs)
    size = 2 if judge.classifier.axis is None else outputs.shape[judge.classifier.axis]
    right, real, said = (
        np.bincount(x[(x >= 0) & (x < size)].astype(int), minlength=size)
        for x in (true[true == predicted], true, predicted)
    )
    return right, real, said


def _balanced_accuracy(judge: Judge, labels: Array, outputs: Array) -> float:
    right, real, _ = _counts(judge, labels, outputs)
    return _mean(right[real > 0] / real[real > 0])


def _f1(judge: Judge, labels: Array, outputs: Array) -> float:
    """That of class 1 if there are two, and else the mean over the classes that occur."""
    right, real, said = _counts(judge, labels, outputs)
    scores = 2 * right / np.maximum(real + said, 1)
    return float(scores[1]) if len(scores) == 2 else _mean(scores[real + said > 0])


def _auc(judge: Judge, labels: Array, outputs: Array) -> float:
    """The chance that a positive sample scores above a negative one. A tie counts half."""
    margins, positive = judge.margins(labels, outputs), judge.classes(labels, outputs)[0] == 1
    if len(margins) != len(positive):
        raise InputError(f"The metric 'auc' needs a label for each score, got {labels.shape} for {outputs.shape}.")
    others = np.sort(margins[~positive])
    below = np.searchsorted(others, margins[positive], "left") + np.searchsorted(others, margins[positive], "right")
    return _mean(below) / 2 / len(others) if len(others) else math.nan


def _errors(labels: Array, outputs: Array) -> Array:
    labels = labels[..., None] if (*labels.shape, 1) == outputs.shape else labels
    if labels.shape != outputs.shape:
        raise InputError(f"An error metric needs labels of the output's shape {outputs.shape}, got {labels.shape}.")
    labels, outputs = _unmasked(labels, outputs)
    return np.asarray(outputs.astype(float) - labels)


OF_CLASSES: dict[str, Callable[[Judge, Array, Array], float]] = {
    "accuracy": lambda judge, labels, outputs: _mean(np.equal(*judge.classes(labels, outputs))),
    "balanced_accuracy": _balanced_accuracy,
    "f1": _f1,
    "auc": _auc,
}
_OF_NUMBERS: dict[str, Callable[[Array, Array], float]] = {
    "mae": lambda labels, outputs: _mean(np.abs(_errors(labels, outputs))),
    "mse": lambda labels, outputs: _mean(_errors(labels, outputs) ** 2),
    "rmse": lambda labels, outputs: math.sqrt(_mean(_errors(labels, outputs) ** 2)),
}


@dataclass(frozen=True)
class Pair:
    """An output and its labels, by their positions among those. `prefix` goes before the names of its figures."""

    prefix: str
    label: int
    output: int
    judge: Judge | None
    by_function: bool = False  # Its loss is the user's, and does not say what the numbers mean.

    def judge_for(self, metric: str) -> Judge | None:
        """The area under the curve is the same for logits and for chances."""
        return self.judge or (
            Judge(Classifier(None, has_probabilities=False)) if self.by_function and metric == "auc" else None
        )


def classifier_of(manifest: Manifest, interface: Interface, output: int) -> Classifier | None:
    """For the output with its rows first."""
    found = manifest.classifiers.get(interface.outputs[output].name)
    if found and found.axis is not None:
        return replace(found, axis=found.axis + (found.axis < interface.output_axes[output]))
    return found


def _class_axis(output: tuple[int, ...], labels: tuple[int, ...]) -> int:
    """The axis that the labels lack. The last is the usual one."""
    lacking = (at for at in range(len(output) - 1, 0, -1) if output[:at] + output[at + 1 :] == labels)
    return next(lacking, -1)


def pairs_of(trainer: Trainer) -> list[Pair]:
    interface, terms = trainer.file.interface, trainer.file.manifest.terms
    feeds, outputs = [feed for feed in feeds_of(trainer) if feed.is_label], [y.name for y in interface.outputs]
    names = [feed.slot.info.name for feed in feeds]
    found = [(t.labels[0], t.outputs[0], t.ignored) for t in terms if len(t.labels) == len(t.outputs) == 1]
    found += [(names[0], outputs[0], None)] if not terms and len(names) == len(outputs) == 1 else []
    pairs = []
    for label, name, ignored in found:
        feed, output = feeds[names.index(label)], outputs.index(name)
        classifier = classifier_of(trainer.file.manifest, interface, output)
        by_function = any(term.kind == "function" and term.outputs == (name,) for term in terms)
        counts = by_function and feed.slot.info.shape == interface.outputs[output].shape
        if not classifier and not counts and (feed.loss or feed.slot.info.dtype.kind == "i"):
            is_yes_or_no = feed.loss == BINARY_KERNEL
            axis = None if is_yes_or_no else _class_axis(interface.outputs[output].shape, feed.slot.info.shape)
            classifier = Classifier(axis, has_probabilities=False)
            if not is_yes_or_no and interface.outputs[output].shape[1:][-1:] in ((), (1,)):
                classifier = None
        judge = Judge(classifier, ignored) if classifier else None
        pairs.append(Pair(f"{name}_" * (len(terms) > 1), names.index(label), output, judge, by_function))
    return pairs


def together(arrays: Sequence[Array]) -> Array | tuple[Array, ...]:
    """As a user's function gets them."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _call_users_metric(metric: Metric, labels: Sequence[Array], outputs: Sequence[Array]) -> Any:
    return metric(together([*map(_as_masked_array, labels)]), together(outputs))


class Metrics:
    """What `metrics=` asked for. Each function takes a list of all the labels and one of all the outputs."""

    def __init__(self, trainer: Trainer, given: object) -> None:
        self.functions: dict[str, Callable[[Sequence[Array], Sequence[Array]], Any]] = {}
        if not isinstance(given, Mapping):
            several = isinstance(given, Iterable) and not isinstance(given, str)
            items = [] if given is None else list(given) if several else [given]  # type: ignore[call-overload]
            given = {item if isinstance(item, str) else getattr(item, "__name__", None): item for item in items}
            if len(given) < len(items) or not all(str(name).isidentifier() for name in given):
                raise InputError("Each metric needs a name of its own. Pass a dict, as in metrics={'mae': function}.")
        for name, metric in given.items():
            if not isinstance(name, str) or not (isinstance(metric, str) or callable(metric)):
                raise InputTypeError(
                    f"A metric is a name or a function of (labels, outputs), got {name!r}: {metric!r}."
                )
            own = {"loss", "learning_rate", *(f"{term.outputs[0]}_loss" for term in trainer.file.manifest.terms)}
            if name in own or name.startswith("val_"):
                raise InputError(f"The name {name!r} is kept for the run's own figures. Give the metric another.")
            if isinstance(metric, str):
                self._add_built_in(name, metric, trainer)
            else:
                self.functions[name] = functools.partial(_call_users_metric, metric)

    def _add_built_in(self, name: str, kind: str, trainer: Trainer) -> None:
        if kind not in OF_CLASSES and kind not in _OF_NUMBERS:
            known = listing([*OF_CLASSES, *_OF_NUMBERS])
            raise InputError(f"There is no metric {kind!r}. Choose from {known}, or pass a function.")
        fitting = [pair for pair in pairs_of(trainer) if bool(pair.judge_for(kind)) == (kind in OF_CLASSES)]
        if not fitting:
            what = "classes" if kind in OF_CLASSES else "numbers"
            raise InputError(
                f"The metric {kind!r} is for an output of {what}, and the model has none. Pass a function."
            )
        for pair in fitting:
            if kind == "auc" and pair.judge and pair.judge.classifier.axis is not None:
                _check_two_classes(class_count(trainer.file.manifest, trainer.file.interface.outputs[pair.output]))

        def bound(pair: Pair) -> Callable[[Sequence[Array], Sequence[Array]], float]:
            if judge := pair.judge_for(kind):
                return lambda labels, outputs: OF_CLASSES[kind](judge, labels[pair.label], outputs[pair.output])
            return lambda labels, outputs: _OF_NUMBERS[kind](labels[pair.label], outputs[pair.output])

        self.functions |= {pair.prefix + name: bound(pair) for pair in fitting}

    def measure(self, labels: Sequence[Array], outputs: Sequence[Array]) -> dict[str, float]:
        figures = {}
        for name, function in self.functions.items():
            value = scalar(function([*map(np.copy, labels)], [*map(np.copy, outputs)]))
            if not isinstance(value, numbers.Real):
                got = f"the shape {value.shape}" if hasattr(value, "shape") else repr(value)
                raise InputTypeError(f"The metric {name!r} must return one number for all the data, got {got}.")
            figures[name] = float(value)
        return figures


def _joined(parts: Sequence[Array], fill: int | None) -> Array:
    """Batches of several lengths are filled up to the longest, with labels that do not count."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    if fill is None:
        raise InputError("Metrics need labels of one length, unless the loss is a cross-entropy with an ignore_index.")
    sizes = np.max([part.shape for part in parts], 0)
    widths = ([(0, 0), *((0, n) for n in (sizes - part.shape)[1:])] for part in parts)
    return np.concatenate([np.pad(x, pads, constant_values=fill) for x, pads in zip(parts, widths, strict=True)])


class Seen:
    """The labels and then the outputs of the batches so far, with their rows first."""

    def __init__(self, trainer: Trainer) -> None:
        self._interface, self._parts = trainer.file.interface, list[list[Array]]()
        self._labels = [
            at for at in range(len(trainer.file.interface.inputs)) if at not in trainer.file.interface.features
        ]

    def real(self, arrays: Sequence[Array], outputs: Sequence[Array], count: int) -> tuple[list[Array], list[Array]]:
        """The labels and outputs of a batch's first `count` rows. A sequence model may fold its positions into them."""

        def cut(array: Array) -> Array:
            return array[: len(array) * count // self._interface.batch_size] if array.ndim else array

        return [cut(arrays[at]) for at in self._labels], [*map(cut, outputs)]

    def add(self, arrays: Sequence[Array], outputs: Sequence[Array], count: int) -> None:
        labels, outputs = self.real(arrays, outputs, count)
        self._parts.append([np.array(array, ndmin=1) for array in (*labels, *outputs)])

    def arrays(self) -> list[Array]:
        fills = [*(self._interface.slots[at].ignored for at in self._labels), *[0] * len(self._interface.outputs)]
        self._parts = [[*map(_joined, zip(*self._parts, strict=True), fills)]] if self._parts else []
        return self._parts[0] if self._parts else []

    def adopt(self, arrays: Sequence[Array]) -> None:
        """What `arrays` gave, as a checkpoint has it."""
        infos = [*(self._interface.inputs[at] for at in self._labels), *self._interface.outputs]
        self._parts = [[a.astype(info.dtype) for a, info in zip(arrays, infos, strict=True)]] if arrays else []

    def measured(self, metrics: Metrics) -> dict[str, float]:
        arrays = self.arrays()
        return metrics.measure(arrays[: len(self._labels)], arrays[len(self._labels) :])
