"""Binds the datasets that a model's methods are given to that model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from mslite_train.data.labels import Target
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.model_file import ModelFile


def targets_of_inference_model(manifest: Manifest, interface: Interface, metrics: Sequence[str]) -> list[Target]:
    """Such a model has no label inputs. Its outputs are taken for classes, unless it or the metrics say otherwise."""
    from mslite_train.training.metrics import CLASSIFICATION_METRICS

    wants_errors = not CLASSIFICATION_METRICS.keys() >= set(metrics)
    targets = []
    for output in interface.outputs:
        name = "labels" if len(interface.outputs) == 1 else f"{output.name}_labels"
        classifier = manifest.classifiers.get(output.name)
        holds_numbers = not classifier and (wants_errors or output.name in manifest.regressions)
        is_multi_label = classifier and classifier.axis is None and math.prod(output.shape[1:]) > 1
        if holds_numbers or is_multi_label or len(output.shape) > 2:
            targets.append(Target(name, output.name, output.shape[1:]))
        else:
            targets.append(Target(name, output.name, classes=class_count(manifest, output)))
    return targets


def targets_of_training_model(file: ModelFile) -> list[Target]:
    """Describe the labels that the model takes."""
    from mslite_train.training.batching.feeds import BINARY_KERNEL, feeds_of
    from mslite_train.training.metrics import labelled_outputs_of

    outputs = file.interface.outputs
    pairs = {pair.label: pair for pair in labelled_outputs_of(file)}  # Each has the output of a label input.
    label_feeds = [feed for feed in feeds_of(file) if feed.is_label]
    targets = []
    for position, feed in enumerate(label_feeds):
        info = feed.slot.info
        pair = pairs.get(position)
        output = outputs[pair.output if pair else 0]
        target = Target(info.name, output.name, info.shape[1:], feed.axis or 0, ignored=feed.slot.ignored_label)
        is_classifier = pair and pair.class_reader
        # One class can stand for a label that is a single number, or a one-hot vector.
        takes_one_class = target.size == 1 or (feed.loss and len(target.shape) == 1)
        if is_classifier and takes_one_class:
            target = replace(target, classes=class_count(file.manifest, output), is_binary=feed.loss == BINARY_KERNEL)
        targets.append(target)
    return targets
