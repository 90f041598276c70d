"""Collects the labels and outputs of an epoch or an evaluation, since metrics are computed on all of them at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import batch_first
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.data import Batch


def output_views(file: ModelFile, session: Session) -> list[Array]:
    """Return views of the outputs of the session's last step, with the batch axis first."""
    outputs = zip(session.predictions, file.interface.output_batch_axes, strict=True)
    return [batch_first(output.view(allocate=False), axis) for output, axis in outputs]


class EpochOutputs:
    """The labels and outputs of the batches so far, with the batch axis first.

    `stored` is what `arrays` returned before a checkpoint, which has turned its integers into floats.
    """

    def __init__(self, trainer: Trainer, stored: Sequence[Array] = ()) -> None:
        self._interface = interface = trainer.file.interface
        self._label_positions = [
            index for index in range(len(interface.inputs)) if index not in interface.feature_positions
        ]
        # For each batch: an array for each label input, and then one for each output.
        self._batches: list[list[Array]] = []
        if stored:
            infos = [*(interface.inputs[position] for position in self._label_positions), *interface.outputs]
            self._batches.append([array.astype(info.dtype) for array, info in zip(stored, infos, strict=True)])

    def without_padding(
        self, inputs: Sequence[Array], outputs: Sequence[Array], batch: Batch
    ) -> tuple[list[Array], list[Array]]:
        """Return the labels and the outputs of that batch without its filling."""

        def trim(array: Array) -> Array:
            # A sequence model may fold its time steps into the batch axis, so that a sample has several rows.
            return array[: len(array) * batch.sample_count // batch.interface.batch_size] if array.ndim else array

        return [trim(inputs[position]) for position in self._label_positions], [trim(output) for output in outputs]

    def add_batch(self, inputs: Sequence[Array], outputs: Sequence[Array], batch: Batch) -> None:
        labels, outputs = self.without_padding(inputs, outputs, batch)
        self._batches.append([np.array(array, ndmin=1) for array in (*labels, *outputs)])

    def arrays(self) -> list[Array]:
        """Return all the labels and then all the outputs, as one array for each."""
        if not self._batches:
            return []
        pad_values = [self._interface.input_specs[position].ignored_label for position in self._label_positions]
        pad_values += [0] * len(self._interface.outputs)
        parts_by_array = zip(*self._batches, strict=True)
        joined = [_concatenate(parts, value) for parts, value in zip(parts_by_array, pad_values, strict=True)]
        self._batches = [joined]
        return joined

    def labels_and_outputs(self) -> tuple[list[Array], list[Array]]:
        arrays = self.arrays()
        return arrays[: len(self._label_positions)], arrays[len(self._label_positions) :]


def _concatenate(batches: Sequence[Array], pad_value: int | None) -> Array:
    """Join batches. Those of several sequence lengths are padded to the longest, with a label that does not count."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return np.concatenate(batches)
    if pad_value is None:
        raise InputError("Metrics need labels of one length, unless the loss is a cross-entropy with an ignore_index.")
    largest_shape = np.max([batch.shape for batch in batches], axis=0)
    padded = []
    for batch in batches:
        widths = [(0, missing) for missing in (largest_shape - batch.shape)[1:]]
        padded.append(np.pad(batch, [(0, 0), *widths], constant_values=pad_value))
    return np.concatenate(padded)
