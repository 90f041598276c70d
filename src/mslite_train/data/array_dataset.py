"""The dataset of one .npz file, or of a .npy file for each input. `array_files.py` finds and reads the arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mslite_train.data import array_files, splits
from mslite_train.data.binding import Binding
from mslite_train.data.dataset import Dataset, Samples
from mslite_train.data.labels import sorted_class_names
from mslite_train.errors import InputError, Option
from mslite_train.runtime.arrays import Array


class ArrayDataset(Dataset):
    """`sample_weight` names an array of the .npz file, or a .npy file. Validation data may lack it."""

    def __init__(self, paths: Sequence[str], sample_weight: str | None = None) -> None:
        self._paths = paths
        self._sample_weight = sample_weight

    def _features_and_labels(self) -> list[Array]:
        """Without a model to name them, these are the arrays with the usual names."""
        return array_files.read_inputs(self._paths, ["x", "y"], splits.FOR_TRAINING, self._sample_weight).arrays

    @property
    def class_names(self) -> list[str] | None:
        labels = np.atleast_1d(self._features_and_labels()[1])
        if labels.dtype.kind not in "USiu" or labels.size != len(labels):
            return None
        return sorted_class_names(np.unique(labels).astype(str).tolist())

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return self._features_and_labels()[0].shape[1:]

    def _read(self, binding: Binding, purpose: splits.Purpose) -> Samples:
        feature_names = [slot.info.name for slot in binding.features]
        input_names = binding.in_input_order(feature_names, [target.name for target in binding.targets])
        weights_name = self._sample_weight
        data = array_files.read_inputs(self._paths, input_names, purpose, weights_name)
        weights = data.weights
        if weights_name and weights is None and purpose != splits.FOR_VALIDATION:
            if not weights_name.endswith(".npy"):
                raise InputError(
                    f"{self._paths[0]} has no array {weights_name!r} for these samples, "
                    f"which {Option.SAMPLE_WEIGHT} names."
                )
            weights = array_files.read_npy(weights_name)
        arrays = list(data.arrays)
        for target in binding.targets:
            position = input_names.index(target.name)
            arrays[position] = binding.labels_from_array(arrays[position], target)
        source = " and ".join(data.sources[input_names.index(name)] for name in feature_names)
        return Samples(arrays, {source}, weights)
