"""The `metrics=` of `fit` and `evaluate`: functions of all the labels and outputs of some data that return a number.

A built-in one is computed from a *tally*, a small array to which each batch can add. Only the confusion matrix is no
number. Labels and outputs have their batch axis first here. A float label that a Keras mask leaves out is NaN.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.errors import InputError, InputTypeError, python_only
from mslite_train.formats.msfile.manifest import Classifier, Manifest
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.feeds import BINARY_KERNEL, Feed, feeds_of
from mslite_train.training.callbacks import unwrap_scalar

Metric: TypeAlias = Callable[[Any, Any], Any]
MetricsLike: TypeAlias = str | Metric | Iterable[str | Metric] | Mapping[str, str | Metric]
# A metric that takes a list of all the model's labels, and one of all its outputs.
BoundMetric: TypeAlias = Callable[[Sequence[Array], Sequence[Array]], Any]

CONFUSION_MATRIX = "confusion_matrix"
MAX_CONFUSION_CLASSES = 2048  # Their matrix takes 32 MiB.


# Reading scores as classes


@dataclass(frozen=True)
class ClassReader:
    """Reads one output's scores and its labels as classes. Labels that equal `ignored` do not count.

    A classifier without a class axis has yes-or-no scores, each of which stands for two classes.
    """

    classifier: Classifier
    ignored: int | None = None

    def classes(self, labels: Array, outputs: Array) -> tuple[Array, Array]:
        """Return the true and the predicted class of each label that counts."""
        axis = self.classifier.axis
        if axis is None:
            labels, outputs = _drop_masked(labels, outputs)
            return labels > 0.5, outputs > self.classifier.threshold
        is_one_hot = labels.shape == outputs.shape
        true = (labels.argmax(axis) if is_one_hot else labels).ravel()
        is_kept = true != self.ignored
        return true[is_kept], outputs.argmax(axis).ravel()[is_kept]

    def class_count(self, outputs: Array) -> int:
        return 2 if self.classifier.axis is None else int(outputs.shape[self.classifier.axis])

    def margins(self, labels: Array, outputs: Array) -> Array:
        """Return for each label that counts a number that grows with the probability of the second of two classes."""
        axis = self.classifier.axis
        if axis is None:
            _, outputs = _drop_masked(labels, outputs)
            return outputs
        _check_two_classes(outputs.shape[axis])
        margins = np.diff(outputs.astype(float), axis=axis).ravel()
        return margins if labels.shape == outputs.shape else margins[labels.ravel() != self.ignored]


def _drop_masked(labels: Array, outputs: Array) -> tuple[Array, Array]:
    """Return both flat. If there is a label for each output, leave out the time steps whose labels are NaN."""
    labels, outputs = labels.ravel(), outputs.ravel()
    if len(labels) != len(outputs):
        return labels, outputs
    is_unmasked = ~np.isnan(labels)
    return labels[is_unmasked], outputs[is_unmasked]


def probabilities_of(scores: Array, classifier: Classifier) -> Array:
    """Return the scores as probabilities, with the classes along the last axis. One yes-or-no score gives two."""
    if classifier.axis is not None:
        scores = np.moveaxis(scores, classifier.axis, -1)
        if classifier.has_probabilities:
            return scores
        return np.asarray(np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True)))
    if not classifier.has_probabilities:
        log_probabilities = scores if classifier.has_log_probabilities else -np.logaddexp(0, -scores)
        scores = np.exp(log_probabilities)
    positive = scores.reshape(len(scores), 1) if scores.ndim == 1 else scores
    return np.concatenate([1 - positive, positive], -1) if positive.shape[-1] == 1 else positive


# The built-in metrics


def _count_classes(reader: ClassReader, labels: Array, outputs: Array) -> Array:
    """Return a row for each class: how often it was predicted correctly, was the label, and was predicted."""
    true, predicted = reader.classes(labels, outputs)
    size = reader.class_count(outputs)

    def count(classes: Array) -> Array:
        return np.bincount(classes[(classes >= 0) & (classes < size)].astype(int), minlength=size)

    return np.stack([count(predicted[true == predicted]), count(true), count(predicted)], 1)


def _count_confusions(reader: ClassReader, labels: Array, outputs: Array) -> Array:
    """Return how often a label of the row's class was given the column's class."""
    size = reader.class_count(outputs)
    if size > MAX_CONFUSION_CLASSES:
        raise InputError(f"A confusion matrix has at most {MAX_CONFUSION_CLASSES} classes, and the model has {size}.")
    true, predicted = (classes.astype(np.int64) for classes in reader.classes(labels, outputs))
    is_class = (true >= 0) & (true < size)
    return np.bincount((true * size + predicted)[is_class], minlength=size * size).reshape(size, size)


def _ratio(total: float, count: float) -> float:
    return float(total / count) if count else math.nan


def _mean(values: Array) -> float:
    return _ratio(values.sum(dtype=np.float64), values.size)


def _accuracy(counts: Array) -> float:
    correct, _, predicted = counts.sum(0)
    return _ratio(correct, predicted)


def _balanced_accuracy(counts: Array) -> float:
    correct, true, _ = counts.T
    return _mean(correct[true > 0] / true[true > 0])


def _f1(counts: Array) -> float:
    """Return the F1 score of class 1 if there are two classes, and else the mean over the classes that occur."""
    correct, true, predicted = counts.T
    occurrences = true + predicted
    scores = 2 * correct / np.maximum(occurrences, 1)
    return float(scores[1]) if len(scores) == 2 else _mean(scores[occurrences > 0])


def _list_margins(reader: ClassReader, labels: Array, outputs: Array) -> Array:
    """Return a row for each label that counts: its margin, and whether it is positive."""
    margins = reader.margins(labels, outputs)
    true, _ = reader.classes(labels, outputs)
    if len(margins) != len(true):
        raise InputError(f"The metric 'auc' needs a label for each score, got {labels.shape} for {outputs.shape}.")
    return np.stack([margins, true == 1], 1)


def _auc(rows: Array) -> float:
    """Return the probability that a positive sample scores above a negative one. A tie counts half."""
    margins, is_positive = rows.T
    positives = margins[is_positive == 1]
    negatives = np.sort(margins[is_positive != 1])
    if not len(negatives):
        return math.nan
    below = np.searchsorted(negatives, positives, "left")
    below_or_tied = np.searchsorted(negatives, positives, "right")
    return _mean(below + below_or_tied) / 2 / len(negatives)


def _check_two_classes(count: int) -> None:
    if count != 2:
        raise InputError(f"The metric 'auc' is for two classes, and the model has {count}.")


def _sum_errors(labels: Array, outputs: Array) -> Array:
    """Return one row: the number of errors, the sum of their magnitudes, and that of their squares."""
    if (*labels.shape, 1) == outputs.shape:
        labels = labels[..., None]
    if labels.shape != outputs.shape:
        raise InputError(f"An error metric needs labels of the output's shape {outputs.shape}, got {labels.shape}.")
    labels, outputs = _drop_masked(labels, outputs)
    errors = outputs.astype(float) - labels
    return np.array([[errors.size, np.abs(errors).sum(), np.square(errors).sum()]])


class _Definition(NamedTuple):
    tally: str  # Checkpoints store it under this name.
    score: Callable[[Array], Any]


_CLASS_TALLIES = {"classes": _count_classes, "confusions": _count_confusions, "margins": _list_margins}
CLASSIFICATION_METRICS = {
    "accuracy": _Definition("classes", _accuracy),
    "balanced_accuracy": _Definition("classes", _balanced_accuracy),
    "f1": _Definition("classes", _f1),
    "auc": _Definition("margins", _auc),
    CONFUSION_MATRIX: _Definition("confusions", np.copy),
}
_REGRESSION_METRICS = {
    "mae": _Definition("errors", lambda sums: _ratio(sums[0, 1], sums[0, 0])),
    "mse": _Definition("errors", lambda sums: _ratio(sums[0, 2], sums[0, 0])),
    "rmse": _Definition("errors", lambda sums: math.sqrt(_ratio(sums[0, 2], sums[0, 0]))),
}
BUILT_IN_METRICS = (*CLASSIFICATION_METRICS, *_REGRESSION_METRICS)


# Which labels belong to which output


@dataclass(frozen=True)
class LabelledOutput:
    """An output and the labels that the loss compares it with."""

    # What goes before the names of its metrics, if the model has several losses.
    prefix: str
    # Their positions among the model's label inputs and among its outputs.
    label: int
    output: int
    # This is None unless the labels are classes.
    class_reader: ClassReader | None
    # Whether its loss is the user's function, which does not say what the output's numbers mean.
    has_custom_loss: bool = False

    def class_reader_for(self, metric: str) -> ClassReader | None:
        if not self.class_reader and self.has_custom_loss and metric == "auc":
            # The area under the curve is the same for logits and for probabilities.
            return ClassReader(Classifier(None, has_probabilities=False))
        return self.class_reader


def labelled_outputs_of(file: ModelFile) -> list[LabelledOutput]:
    """Pair an output with its labels, for each term of the loss that has one output and one input of labels."""
    manifest, interface = file.manifest, file.interface
    terms = manifest.terms
    label_feeds = [feed for feed in feeds_of(file) if feed.is_label]
    label_names = [feed.slot.info.name for feed in label_feeds]
    output_names = [output.name for output in interface.outputs]

    def make_pair(label_name: str, output_name: str, ignored: int | None) -> LabelledOutput:
        label, output = label_names.index(label_name), output_names.index(output_name)
        feed, output_shape = label_feeds[label], interface.outputs[output].shape
        has_custom_loss = any(term.kind == "function" and term.outputs == (output_name,) for term in terms)
        classifier = classifier_of(manifest, interface, output)
        # With a custom loss, integer labels of the output's own shape are quantities to predict, and not classes.
        if not classifier and not (has_custom_loss and feed.slot.info.shape == output_shape):
            classifier = _infer_classifier(feed, output_shape)
        prefix = f"{output_name}_" if len(terms) > 1 else ""
        return LabelledOutput(
            prefix, label, output, ClassReader(classifier, ignored) if classifier else None, has_custom_loss
        )

    if not terms and len(label_names) == len(output_names) == 1:  # The file does not describe its loss.
        return [make_pair(label_names[0], output_names[0], ignored=None)]
    simple_terms = [term for term in terms if len(term.labels) == len(term.outputs) == 1]
    return [make_pair(term.labels[0], term.outputs[0], term.ignored) for term in simple_terms]


def classifier_of(manifest: Manifest, interface: Interface, output: int) -> Classifier | None:
    """Return what the manifest says of that output's classes, for the output with its batch axis moved first."""
    classifier = manifest.classifiers.get(interface.outputs[output].name)
    if classifier and classifier.axis is not None and classifier.axis < interface.output_batch_axes[output]:
        return replace(classifier, axis=classifier.axis + 1)
    return classifier


def _infer_classifier(labels: Feed, output_shape: tuple[int, ...]) -> Classifier | None:
    """Return how to read an output that the manifest says nothing of, if its labels are classes."""
    if labels.loss == BINARY_KERNEL:
        return Classifier(None, has_probabilities=False)
    has_cross_entropy = bool(labels.loss)  # A feed names no other kind of loss.
    takes_classes = has_cross_entropy or labels.slot.info.dtype.kind == "i"
    if not takes_classes or len(output_shape) < 2 or output_shape[-1] == 1:
        return None
    # The class axis is the one that the labels lack. The last is the usual one.
    for axis in reversed(range(1, len(output_shape))):
        if output_shape[:axis] + output_shape[axis + 1 :] == labels.slot.info.shape:
            return Classifier(axis, has_probabilities=False)
    return Classifier(-1, has_probabilities=False)


class BuiltIn:
    """The built-in metric `kind` of one output. Those with the same `tally_key` can share a tally."""

    def __init__(self, kind: str, pair: LabelledOutput) -> None:
        self.is_number = kind != CONFUSION_MATRIX
        self._pair = pair
        self._reader = pair.class_reader_for(kind)
        self._tally_name, self.score = (CLASSIFICATION_METRICS | _REGRESSION_METRICS)[kind]
        self.tally_key = f"{self._tally_name}/{pair.label}/{pair.output}"

    def __call__(self, labels: Sequence[Array], outputs: Sequence[Array]) -> Any:
        return self.score(self._tally(labels, outputs))

    def _tally(self, labels: Sequence[Array], outputs: Sequence[Array]) -> Array:
        arrays = labels[self._pair.label], outputs[self._pair.output]
        if not self._reader:
            return _sum_errors(*arrays)
        return _CLASS_TALLIES[self._tally_name](self._reader, *arrays)

    def added_to(self, parts: list[Array], labels: Sequence[Array], outputs: Sequence[Array]) -> list[Array]:
        """Return a tally with those samples too. It is given and returned as a list of its rows, in parts."""
        new = self._tally(labels, outputs)
        if self._tally_name == "margins" or not parts:
            return [*parts, new]
        # There may be a class for each position of a sequence, and so another number of them in each batch.
        shorter, longer = sorted([*parts, new], key=len)
        return [longer + np.pad(shorter, [(0, missing) for missing in np.subtract(longer.shape, shorter.shape)])]


# The argument


class Metrics:
    """The `metrics=` argument, checked. `functions` has each metric under its name in the logs."""

    def __init__(self, trainer: Trainer, argument: object) -> None:
        self.functions: dict[str, BoundMetric] = {}
        terms = trainer.file.manifest.terms
        reserved_names = {"loss", "learning_rate", *(f"{term.outputs[0]}_loss" for term in terms)}
        for name, metric in parse_metrics(argument).items():
            if name in reserved_names or name.startswith("val_"):
                raise InputError(f"The name {name!r} is kept for the run's own logs. Give the metric another.")
            if isinstance(metric, str):
                self._add_built_in(trainer.file, name, metric)
            else:
                self.functions[name] = bind_user_metric(metric)

    def _add_built_in(self, file: ModelFile, name: str, kind: str) -> None:
        """Add the built-in metric `kind` for each output that it applies to."""
        needs_classes = kind in CLASSIFICATION_METRICS
        pairs = [pair for pair in labelled_outputs_of(file) if bool(pair.class_reader_for(kind)) == needs_classes]
        if not pairs:
            needed = "classes" if needs_classes else "numbers"
            others = _REGRESSION_METRICS if needs_classes else CLASSIFICATION_METRICS
            raise InputError(
                f"The metric {kind!r} is for an output of {needed}, and the model has none. "
                f"Choose from {format_items(others)}{python_only(', or pass a function')}."
            )
        for pair in pairs:
            if kind == "auc" and pair.class_reader and pair.class_reader.classifier.axis is not None:
                _check_two_classes(class_count(file.manifest, file.interface.outputs[pair.output]))
            self.functions[pair.prefix + name] = BuiltIn(kind, pair)

    def check_are_numbers(self) -> None:
        """Refuse a metric that an epoch's logs cannot hold."""
        if any(isinstance(metric, BuiltIn) and not metric.is_number for metric in self.functions.values()):
            raise InputError(f"fit logs numbers, and {CONFUSION_MATRIX!r} is a table. Ask evaluate for it.")

    def measure(self, labels: Sequence[Array], outputs: Sequence[Array]) -> dict[str, float]:
        return measure(self.functions, labels, outputs)


def measure(
    functions: Mapping[str, BoundMetric], labels: Sequence[Array], outputs: Sequence[Array]
) -> dict[str, float]:
    values = {}
    for name, function in functions.items():
        value = unwrap_scalar(function(labels, outputs))
        if isinstance(function, BuiltIn):
            values[name] = value
            continue
        if not isinstance(value, numbers.Real):
            got = f"the shape {value.shape}" if hasattr(value, "shape") else repr(value)
            raise InputTypeError(f"The metric {name!r} must return one number for all the data, got {got}.")
        values[name] = float(value)
    return values


def parse_metrics(argument: object) -> Mapping[str, str | Metric]:
    """Check `metrics=`, and return each function or name of a built-in metric under its name in the results."""
    named = _by_name(argument)
    for name, metric in named.items():
        if not isinstance(name, str) or not (isinstance(metric, str) or callable(metric)):
            raise InputTypeError(f"A metric is a name or a function of (labels, outputs), got {name!r}: {metric!r}.")
        if isinstance(metric, str) and metric not in BUILT_IN_METRICS:
            known = format_items(BUILT_IN_METRICS)
            raise InputError(
                f"There is no metric {metric!r}. Choose from {known}{python_only(', or pass a function')}."
            )
    return named


def _by_name(argument: object) -> Mapping[Any, Any]:
    """Return `metrics=` as a dict. A function in a list goes by its own name."""
    if argument is None:
        return {}
    if isinstance(argument, Mapping):
        return argument
    metrics = list(argument) if isinstance(argument, Iterable) and not isinstance(argument, str) else [argument]
    named = {metric if isinstance(metric, str) else getattr(metric, "__name__", None): metric for metric in metrics}
    if len(named) < len(metrics) or not all(str(name).isidentifier() for name in named):
        raise InputError("Each metric needs a name of its own. Pass a dict, as in metrics={'mae': function}.")
    return named


def bind_user_metric(metric: Metric) -> BoundMetric:
    return functools.partial(_call_user_metric, metric)


def _call_user_metric(metric: Metric, labels: Sequence[Array], outputs: Sequence[Array]) -> Any:
    """It gets copies, since it may write to its arguments."""
    labels = [_mask_nan(np.copy(array)) for array in labels]
    return metric(as_user_argument(labels), as_user_argument([np.copy(array) for array in outputs]))


def as_user_argument(arrays: Sequence[Array]) -> Array | tuple[Array, ...]:
    """Return labels or outputs as a user's function gets them: one array by itself, and several as a tuple."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def _mask_nan(labels: Array) -> Array:
    """Return labels with NaN as a masked array, so that NumPy leaves those out of what a user's function computes."""
    if labels.dtype.kind != "f" or not np.isnan(labels).any():
        return labels
    return np.ma.masked_array(np.nan_to_num(labels), np.isnan(labels))
