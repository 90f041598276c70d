"""Scores an inference model, which has no loss, from its predictions. This is `Model.evaluate`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.errors import InputError, InputTypeError, Option
from mslite_train.formats.msfile.manifest import Classifier
from mslite_train.runtime.arrays import Array, InputSpec, TensorInfo, check_finite
from mslite_train.runtime.interface import batch_first
from mslite_train.runtime.model import InferenceModel
from mslite_train.runtime.open_model import manifest_and_interface_of, prediction_of
from mslite_train.training import metrics
from mslite_train.training.batching.feeds import BINARY_KERNEL, Feed
from mslite_train.training.epoch_outputs import EpochOutputs
from mslite_train.training.evaluation import SampleLoss, Scores, sum_user_loss

# Returns how to read the named output as yes-or-no scores, or None if the network does not show that it holds any.
FindBinaryClassifier = Callable[[str], Classifier | None]


def evaluate(
    model: InferenceModel,
    arrays: Sequence[object],
    loss: SampleLoss | None,
    metrics_argument: object,
    find_binary_classifier: FindBinaryClassifier,
) -> Scores:
    """Return the scores on `arrays`, which are one for each input, and then the labels of each output."""
    named_metrics = metrics.parse_metrics(metrics_argument)
    if loss is not None and not callable(loss):
        raise InputTypeError(f"loss must be a function of (labels, outputs), got {loss!r}.")
    input_count, output_count = len(model.inputs), len(model.outputs)
    if len(arrays) != input_count + output_count:
        raise InputError(
            f"evaluate takes an array for each of {input_count} input(s), and then labels for each of "
            f"{output_count} output(s). Got {len(arrays)} array(s)."
        )
    scores: Scores = {}
    with prediction_of(model, arrays[:input_count]) as prediction:
        like = [np.atleast_1d(output) for output in prediction.like]
        labels = list(map(_labels_for, arrays[input_count:], like, prediction.batch_axes))
        parts: Iterable[list[Array]] = (part.outputs for part in prediction.parts())
        if loss:  # It gets all samples at once.
            outputs = [np.atleast_1d(output) for output in prediction.joined()]
            losses = loss(*(metrics.as_user_argument([np.copy(x) for x in side]) for side in (labels, outputs)))
            scores["loss"] = sum_user_loss(losses, [], len(labels[0])) / len(labels[0])
            parts = [outputs]
        functions, labels = _metrics_and_labels(model, named_metrics, labels, like, find_binary_classifier)
        if not functions and not scores:
            raise InputError(
                "An inference model has no loss, and this one is not a classifier. "
                f"Pass {Option.METRIC_CALLED.spell('mse')}, or use the training model."
            )
        collected = EpochOutputs(manifest_and_interface_of(model)[1], functions)
        for outputs in parts:
            counts = [len(np.atleast_1d(output)) for output in outputs]
            collected.add_batch([array[:count] for array, count in zip(labels, counts, strict=True)], outputs)
            labels = [array[count:] for array, count in zip(labels, counts, strict=True)]
    return scores | collected.measure()


def _metrics_and_labels(
    model: InferenceModel,
    named_metrics: Mapping[str, str | metrics.Metric],
    labels: Sequence[Array],
    outputs: Sequence[Array],
    find_binary_classifier: FindBinaryClassifier,
) -> tuple[dict[str, metrics.BoundMetric], list[Array]]:
    """Return the metrics by their names, and the labels as they take them. Only the shapes of `outputs` count."""
    kinds = {metric for metric in named_metrics.values() if isinstance(metric, str)}
    wants_errors = not kinds.issubset(metrics.CLASSIFICATION_METRICS)
    labels = list(labels)
    functions: dict[str, metrics.BoundMetric] = {}
    pairs = []
    manifest, interface = manifest_and_interface_of(model)
    for position, info in enumerate(model.outputs):
        classifier = metrics.classifier_of(manifest, interface, position)
        if not classifier and not wants_errors and info.name not in manifest.regressions:
            classifier = _likely_classifier(labels[position], outputs[position]) or find_binary_classifier(info.name)
        prefix = f"{info.name}_" if len(outputs) > 1 else ""
        reader = metrics.ClassReader(classifier) if classifier else None
        pairs.append(metrics.LabelledOutput(prefix, position, position, reader))
        if classifier:
            labels[position] = _checked_classes(labels[position], outputs[position], classifier)
            functions[f"{prefix}accuracy"] = metrics.BuiltIn("accuracy", pairs[-1])
    for name, metric in named_metrics.items():
        functions |= _bind(name, metric, pairs)
    return functions, labels


def _labels_for(value: object, output: Array, batch_axis: int) -> Array:
    """Check the user's labels for one output, and return them with their batch axis first."""
    array = np.atleast_1d(as_array(value, "The labels"))
    array = batch_first(array, batch_axis) if array.ndim > batch_axis else array
    if not len(array) or len(array) != len(output):
        raise InputError(
            "evaluate needs at least one sample, and a label for each. "
            f"Got arrays of {[len(output), len(array)]} samples."
        )
    check_finite(array, InputSpec(TensorInfo("labels", array.shape, array.dtype)))
    return array


def _likely_classifier(labels: Array, output: Array) -> Classifier | None:
    """Take several scores for those of classes, if each sample's label is one number, or is one-hot."""
    if output.ndim != 2 or output.shape[1] < 2:
        return None
    is_one_hot = labels.shape == output.shape and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
    return Classifier(axis=1, has_probabilities=False) if is_one_hot or labels.size == len(labels) else None


def _checked_classes(labels: Array, output: Array, classifier: Classifier) -> Array:
    """Check and convert the labels as for the label input of a training model."""
    if classifier.axis is None:
        feed = Feed(InputSpec(TensorInfo("labels", output.shape, output.dtype)), 0, is_label=True, loss=BINARY_KERNEL)
        if output.size != len(output):  # Each score is a class of its own, so a number does not stand for a vector.
            feed = replace(feed, keeps_label_format=True)
    else:
        shape = tuple(size for axis, size in enumerate(output.shape) if axis != classifier.axis)
        spec = InputSpec(TensorInfo("labels", shape, np.dtype(np.int64)), output.shape[classifier.axis])
        feed = Feed(spec, 0, is_label=True)
    return feed.convert(feed.accept(labels), None)


def _bind(
    name: str, metric: str | metrics.Metric, pairs: Sequence[metrics.LabelledOutput]
) -> dict[str, metrics.BoundMetric]:
    """Return the user's function, or the built-in metric for each output that it applies to."""
    if not isinstance(metric, str):
        return {name: metrics.bind_user_metric(metric)}
    needs_classes = metric in metrics.CLASSIFICATION_METRICS
    fitting = [pair for pair in pairs if bool(pair.class_reader) == needs_classes]
    if not fitting:
        needed = "classes" if needs_classes else "numbers"
        raise InputError(f"The metric {metric!r} is for an output of {needed}, and the model has none.")
    return {pair.prefix + name: metrics.BuiltIn(metric, pair) for pair in fitting}
