"""`mslite-train evaluate`: measures a model on labelled data.

A training model evaluates itself. An inference model has no loss, so only a classifier can be scored, from its
predictions.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.cli import common, data_options, splits
from mslite_train.cli.samples import SampleReader
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Classifier
from mslite_train.runtime.arrays import Array, InputSpec, TensorInfo
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.model import Model
from mslite_train.runtime.open_model import manifest_and_interface_of


def register(commands: common.Commands) -> None:
    add_arguments(common.add_command(commands, "evaluate", _evaluate))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `evaluate`, all of which `fit` has too."""
    common.add_model_arguments(parser, weights=True, threads=True)
    data_options.add_arguments(parser, labelled=True)
    parser.add_argument(
        "--metrics", nargs="+", action="extend", metavar="NAME",
        help="the metrics to report: accuracy, balanced_accuracy, f1, auc, mae, mse or rmse",
    )  # fmt: skip
    common.add_json_flag(parser)


def _check_is_classifier(model: Model) -> None:
    """Refuse an inference model unless its only output has a score for each class, or a single yes-or-no score."""
    manifest, _ = manifest_and_interface_of(model)
    output = model.outputs[0]
    classifier = manifest.classifiers.get(output.name)
    is_binary = classifier and classifier.axis is None
    has_one_score = output.shape[1:] in ((), (1,))
    has_class_scores = len(output.shape) == 2 and not has_one_score
    has_fitting_shape = has_one_score if is_binary else has_class_scores
    if len(model.outputs) > 1 or not has_fitting_shape or manifest.regressions:
        raise InputError("An inference model has no loss, and this one is not a classifier. Use the training model.")


def _score_classifier(model: Model, arrays: Sequence[Array], metrics: Sequence[str]) -> dict[str, float]:
    """Return the accuracy and those metrics for an inference model. The last of `arrays` has the labels."""
    from mslite_train.training.batching.feeds import Feed
    from mslite_train.training.metrics import CLASSIFICATION_METRICS, ClassReader

    for name in metrics:
        if name not in CLASSIFICATION_METRICS:
            raise InputError(
                f"An exported classifier has the metrics {format_items(CLASSIFICATION_METRICS)}, got {name!r}."
            )
    manifest, _ = manifest_and_interface_of(model)
    *features, labels = arrays
    (output,) = model.outputs
    # The labels are checked and converted as for the label input of a training model.
    label_info = TensorInfo("labels", output.shape[:1], np.dtype(np.int64))
    feed = Feed(InputSpec(label_info, class_count(manifest, output)), axis=0, is_label=True)
    labels = feed.accept(labels)
    lengths = [len(np.atleast_1d(array)) for array in (*features, labels)]
    if not len(labels) or lengths[0] != len(labels):
        raise InputError(f"evaluate needs at least one sample, and a label for each. Got arrays of {lengths} samples.")
    labels = feed.convert(labels, None)
    scores = np.asarray(model.predict(*features))
    classifier = manifest.classifiers.get(output.name, Classifier(axis=1, has_probabilities=False))
    return {
        name: CLASSIFICATION_METRICS[name](ClassReader(classifier), labels, scores) for name in ("accuracy", *metrics)
    }


def _evaluate(options: argparse.Namespace) -> None:
    """Measure the loss and accuracy of a training model, or the accuracy of an exported classifier."""
    with common.open_model(options) as model:
        if isinstance(model, Model):
            _check_is_classifier(model)
            if options.sample_weight:
                raise InputError("--sample-weight weighs the loss, and an inference model has none.")
        reader = SampleReader(options, model, labelled=True)
        data = reader.read(options.data, splits.FOR_TESTING)
        reader.check_options_were_used()
        reader.classes.warn_if_order_was_guessed()
        if isinstance(model, Model):
            results = _score_classifier(model, data.arrays, options.metrics or ())
        else:
            results = model.evaluate(*data.arrays, sample_weight=data.weights, metrics=options.metrics)
    if options.json:
        common.print_json(results)
    else:
        common.print_table([(name, f"{value:.6g}") for name, value in results.items()])
