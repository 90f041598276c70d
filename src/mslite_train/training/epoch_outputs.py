"""Collects what the metrics need of the labels and outputs of an epoch or an evaluation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mslite_train.errors import InputError
from mslite_train.formats.checkpoint.file import StoredEpoch
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import Interface, batch_first
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.session import Session
from mslite_train.training.batching.data import Batch
from mslite_train.training.metrics import BoundMetric, BuiltIn, measure

_MAX_WAITING_BYTES = 2**20  # Small batches are tallied together, since each call of NumPy costs as much as their step.


def output_views(file: ModelFile, session: Session) -> list[Array]:
    """Return views of the outputs of the session's last step, with the batch axis first."""
    outputs = zip(session.predictions, file.interface.output_batch_axes, strict=True)
    return [batch_first(output.view(allocate=False), axis) for output, axis in outputs]


def without_padding(inputs: Sequence[Array], outputs: Sequence[Array], batch: Batch) -> tuple[list[Array], list[Array]]:
    """Return the labels and the outputs of that batch without its filling."""

    def trim(array: Array) -> Array:
        # A sequence model may fold its time steps into the batch axis, so that a sample has several rows.
        return array[: len(array) * batch.sample_count // batch.interface.batch_size] if array.ndim else array

    labels = [inputs[position] for position in _label_positions(batch.interface)]
    if batch.sample_count == batch.interface.batch_size:
        return labels, list(outputs)
    return list(map(trim, labels)), list(map(trim, outputs))


def _label_positions(interface: Interface) -> list[int]:
    return [index for index in range(len(interface.inputs)) if index not in interface.feature_positions]


class EpochOutputs:
    """Takes labels and outputs batch by batch, with the batch axis first, and gives the `metrics` of them all.

    A user's function needs all of them at once. Without one, they go into the tallies of the built-in metrics.
    `interface` is the model's. Only a training model's has the labels, which padding and `restore` need.
    """

    def __init__(self, interface: Interface, metrics: Mapping[str, BoundMetric]) -> None:
        self._interface = interface
        self._metrics = metrics
        self._built_ins = {metric.tally_key: metric for metric in metrics.values() if isinstance(metric, BuiltIn)}
        self._keeps_all = not all(isinstance(metric, BuiltIn) for metric in metrics.values())
        # For each batch that is in no tally: an array for each label input, and then one for each output.
        self._batches: list[list[Array]] = []
        self._sample_shapes: list[tuple[int, ...]] = []
        self._waiting_bytes = 0
        self._tallies: dict[str, list[Array]] = {}  # The parts of each, by its key.

    def add_batch(self, labels: Sequence[Array], outputs: Sequence[Array]) -> None:
        """The arrays may be views of memory that the next step overwrites."""
        arrays = [array if array.ndim else array[None] for array in (*labels, *outputs)]
        if not self._keeps_all:
            # Sequences of another length are tallied apart, so that they need no padding.
            sample_shapes = [array.shape[1:] for array in arrays]
            if sample_shapes != self._sample_shapes:
                self._tally_batches()
                self._sample_shapes = sample_shapes
            for array in arrays:
                self._waiting_bytes += array.nbytes
        if self._waiting_bytes < _MAX_WAITING_BYTES:
            self._batches.append([array.copy() for array in arrays])
        else:
            self._batches.append(arrays)
            self._tally_batches()

    def measure(self) -> dict[str, float]:
        if self._keeps_all:
            return measure(self._metrics, *self._labels_and_outputs())
        self._tally_batches()
        scores = dict.fromkeys(self._metrics, math.nan)
        for name, metric in self._metrics.items():
            if isinstance(metric, BuiltIn) and metric.tally_key in self._tallies:
                scores[name] = metric.score(np.concatenate(self._tallies[metric.tally_key]))
        return scores

    def stored(self) -> StoredEpoch:
        """Return what a checkpoint keeps of the epoch so far."""
        if not (self._keeps_all or self._built_ins):  # All metrics are unknown in this epoch.
            return StoredEpoch()
        return StoredEpoch(self._joined(), {key: np.concatenate(parts) for key, parts in self._tallies.items()})

    def unknown_metrics(self) -> list[str]:
        """Return the names of the metrics for which `restore` got too little. They are NaN in this epoch."""
        if self._keeps_all:
            return []
        return [
            name
            for name, metric in self._metrics.items()
            if not (isinstance(metric, BuiltIn) and metric.tally_key in self._built_ins)
        ]

    def restore(self, stored: StoredEpoch) -> None:
        """Go on from a checkpoint that was written within an epoch."""
        if stored.tallies or not stored.arrays:
            self._keeps_all = False
            self._built_ins = {key: metric for key, metric in self._built_ins.items() if key in stored.tallies}
            self._tallies = {key: [stored.tallies[key]] for key in self._built_ins}
        if stored.arrays:  # The checkpoint has turned integers into floats.
            interface = self._interface
            infos = [*(interface.inputs[position] for position in _label_positions(interface)), *interface.outputs]
            self.add_batch([], [array.astype(info.dtype) for array, info in zip(stored.arrays, infos, strict=True)])

    def _tally_batches(self) -> None:
        if not self._batches:
            return
        labels, outputs = self._labels_and_outputs()
        for key, metric in self._built_ins.items():
            self._tallies[key] = metric.added_to(self._tallies.get(key, []), labels, outputs)
        self._batches = []
        self._waiting_bytes = 0

    def _joined(self) -> list[Array]:
        """Return the labels and then the outputs of the kept batches, as one array for each."""
        if len(self._batches) > 1:
            interface = self._interface
            labels = [interface.input_specs[position] for position in _label_positions(interface)]
            pad_values = {index: spec.ignored_label for index, spec in enumerate(labels)}
            parts_by_array = enumerate(zip(*self._batches, strict=True))
            self._batches = [[_concatenate(parts, pad_values.get(index, 0)) for index, parts in parts_by_array]]
        return self._batches[0] if self._batches else []

    def _labels_and_outputs(self) -> tuple[list[Array], list[Array]]:
        arrays = self._joined()
        label_count = len(arrays) - len(self._interface.outputs)
        return arrays[:label_count], arrays[label_count:]


def _concatenate(batches: Sequence[Array], pad_value: int | None) -> Array:
    """Join batches. Those of several sequence lengths are padded to the longest, with a label that does not count."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return np.concatenate(batches)
    if pad_value is None:
        raise InputError(
            "Metrics that are functions need labels of one length, unless the loss is a cross-entropy with an "
            "ignore_index."
        )
    largest_shape = np.max([batch.shape for batch in batches], axis=0)
    padded = []
    for batch in batches:
        widths = [(0, missing) for missing in (largest_shape - batch.shape)[1:]]
        padded.append(np.pad(batch, [(0, 0), *widths], constant_values=pad_value))
    return np.concatenate(padded)
