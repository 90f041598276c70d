"""Binds a dataset to a model for `predict`, `calibration=` and `Model.evaluate`. `fit` has a `DataReader` for that.

`mt.data` is imported only when a dataset comes, so that a script with arrays starts sooner.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mslite_train.arguments import check_numbers
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.class_names import class_count
from mslite_train.runtime.interface import Interface, batch_first, batch_restored
from mslite_train.runtime.open_model import OpenModel, manifest_and_interface_of
from mslite_train.system.lazy_samples import LazySamples, select_samples

if TYPE_CHECKING:
    from mslite_train.data.binding import Binding
    from mslite_train.data.labels import Target

# An export runs its calibration samples several times. A dataset gives as many as have this many values, within these
# bounds.
_CALIBRATION_VALUES = 2**23
_MIN_CALIBRATION_SAMPLES = 200
_MAX_CALIBRATION_SAMPLES = 2048
_DEFAULT_SCALING = (), (1.0,)  # The mean and std of images for a model that has none.


def is_dataset(value: object) -> bool:
    """Whether it is a `Dataset`, or the `Samples` of one that is bound already."""
    module = sys.modules.get("mslite_train.data.dataset")
    return module is not None and isinstance(value, (module.Dataset, module.Samples))


def _bind(model: OpenModel, targets: Sequence[Target] = ()) -> Binding:
    from mslite_train.data.binding import Binding

    return Binding(*manifest_and_interface_of(model), targets, None)


def _read(dataset: Any, binding: Binding, *, for_training: bool = False) -> list[Array]:
    """Return the dataset's arrays for the binding's features, and then for its targets."""
    from mslite_train.data import splits
    from mslite_train.data.dataset import Samples, read_samples

    if isinstance(dataset, Samples):  # These have been bound with their labels.
        return dataset.arrays if binding.targets else binding.features_among(dataset.arrays)
    return read_samples(dataset, binding, splits.FOR_TRAINING if for_training else splits.FOR_TESTING).arrays


def features_of(model: OpenModel, inputs: Sequence[object]) -> Sequence[object]:
    """Return the arguments of `predict`, with a dataset replaced by its features."""
    if len(inputs) == 1 and is_dataset(inputs[0]):
        return _read(inputs[0], _bind(model))
    return inputs


def labelled_arrays(model: OpenModel, values: Sequence[object], metrics: object) -> Sequence[object]:
    """Return the arguments of an inference model's `evaluate`, with a dataset read and class names as numbers."""
    from mslite_train.data.labels import as_text_array
    from mslite_train.training.metrics import parse_metrics

    built_in_metrics = [metric for metric in parse_metrics(metrics).values() if isinstance(metric, str)]
    binding = _bind(model, targets_of_inference_model(*manifest_and_interface_of(model), built_in_metrics))
    if len(values) == 1 and is_dataset(values[0]):
        arrays = _read(values[0], binding)
        binding.classes.warn_if_order_was_guessed()
        return arrays
    encoded = list(values)
    for position, target in zip(range(len(model.inputs), len(values)), binding.targets, strict=False):
        texts = as_text_array(values[position])
        if texts is not None:
            encoded[position] = binding.class_numbers(texts, target, names_classes=False)
    return encoded


class ExportCalibration(NamedTuple):
    """The arguments `calibration`, `mean` and `std` of an export."""

    samples: object
    mean: float | Sequence[float] | None
    std: float | Sequence[float] | None


def export_calibration(
    model: OpenModel,
    calibration: object,
    mean: float | Sequence[float] | None,
    std: float | Sequence[float] | None,
    io: str | None,
) -> ExportCalibration:
    """Return those arguments with arrays in place of a dataset, and with the scaling that its images have got."""
    if not is_dataset(calibration):
        return ExportCalibration(spread_subset(calibration), mean, std)
    binding = _bind(model)
    stored = binding.metadata
    asked_mean, asked_std = check_numbers("mean", mean), check_numbers("std", std)
    binding.update_metadata(mean=asked_mean or stored.mean, std=asked_std or stored.std)
    samples = spread_subset(tuple(_read(calibration, binding, for_training=True)))
    used = binding.metadata
    if asked_mean not in ((), used.mean) or asked_std not in ((), used.std):
        raise InputError(f"The calibration data has another {Option.MEAN} or {Option.STD} than the export. Pass one.")
    scaling = used.mean, used.std
    if scaling == (stored.mean, stored.std) or (scaling == _DEFAULT_SCALING and io != "uint8"):
        return ExportCalibration(samples, mean, std)
    return ExportCalibration(samples, used.mean or None, used.std or None)


def spread_subset(calibration: object) -> object:
    """Return evenly spaced samples if `calibration` has those of a dataset, and otherwise that as it is."""
    arrays: Any = calibration if isinstance(calibration, tuple) else ()
    lazy_arrays = [array for array in arrays if isinstance(array, LazySamples)]
    if not lazy_arrays:
        return calibration
    total = lazy_arrays[0].shape[lazy_arrays[0].batch_axis]
    value_count = max(sum(array.size for array in lazy_arrays), 1)
    wanted_count = max(_CALIBRATION_VALUES * total // value_count, _MIN_CALIBRATION_SAMPLES)
    count = min(wanted_count, _MAX_CALIBRATION_SAMPLES, total)
    positions = np.arange(count) * total // max(count, 1)

    def subset_of(array: Any) -> Any:
        return batch_restored(select_samples(batch_first(array, array.batch_axis), positions), array.batch_axis)

    return tuple(subset_of(array) if isinstance(array, LazySamples) else array for array in arrays)


def targets_of_inference_model(manifest: Manifest, interface: Interface, metrics: Sequence[str]) -> list[Target]:
    """Such a model has no label inputs. Its outputs are taken for classes, unless it or the metrics say otherwise."""
    from mslite_train.data.labels import Target
    from mslite_train.training.metrics import CLASSIFICATION_METRICS

    if manifest.metadata.threshold is not None:
        raise InputError(
            "This model is an anomaly detector, which has no labels to be measured against. Use predict, which gives "
            "each sample's score."
        )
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
