"""Checks the arrays that users pass, and converts them for the inputs of a training graph. Each input has a `Feed`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, TypeVar

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.errors import InputError, UnsupportedError, python_only
from mslite_train.formats.msfile.manifest import BINARY_LOSSES
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime.arrays import Array, InputSpec, check_finite, class_indices, to_input_dtype, to_input_shape
from mslite_train.runtime.interface import Interface, batch_first, batch_restored
from mslite_train.runtime.model_file import ModelFile
from mslite_train.system import mapped

# The positions of some samples in the user's arrays.
Indices: TypeAlias = "range | Array"
_IndicesT = TypeVar("_IndicesT", bound=Indices)

BINARY_KERNEL = "SigmoidCrossEntropyWithLogits"
_LOSSES_ON_PROBABILITIES = BINARY_KERNEL, "SoftmaxCrossEntropyWithLogits"
_PROBABILITY_TOLERANCE = 1e-6
_BLOCK_BYTES = 1 << 18  # Stored fingerprints of data depend on this.


@dataclass(frozen=True)
class Feed:
    """Prepares the user's array for one input. Class labels may be indices or one-hot, whatever the model takes."""

    # The input with its batch axis moved first, which is how `accept` and `convert` return arrays.
    slot: InputSpec
    # Where the model has the batch axis. An input without one goes to every step whole.
    axis: int | None
    is_label: bool
    # For labels that are probabilities: the name of the runtime's cross-entropy operator for that kind of loss, binary
    # or softmax. The graph may compute the same loss from other operators.
    loss: str | None = None
    # Whether the loss gets the labels as the user gave them. Otherwise `convert` turns class indices into one-hot
    # vectors, or the reverse, to match the input.
    keeps_label_format: bool = False

    @cached_property
    def is_batched(self) -> bool:
        return self.axis is not None

    @cached_property
    def _one_hot_shapes(self) -> list[Shape]:
        """The shapes of one sample that mean one-hot labels, where the model takes class indices."""
        sample_shape = self.slot.info.shape[1:]
        class_count = self.slot.index_limit or 0
        shapes: list[Shape] = []
        if self.is_label and not self.keeps_label_format and class_count > 1:
            shapes.append((class_count,) if sample_shape == (1,) else (*sample_shape, class_count))
        if self.loss == BINARY_KERNEL and sample_shape in ((), (1,)):
            shapes.append((2,))
        return shapes

    @cached_property
    def _index_shapes(self) -> list[Shape]:
        """The shapes of one sample that mean class indices, where the model takes one-hot labels."""
        shape = self.slot.info.shape
        if not self.is_label or self.keeps_label_format or self.slot.index_limit or len(shape) < 2 or shape[-1] < 2:
            return []
        return [shape[1:-1], (*shape[1:-1], 1)]

    def accept(self, value: object) -> Array:
        """Return all the user's data for this input as an array, if its shape will do. Nothing is read or copied."""
        array = as_array(value, self.slot)
        if array.ndim > (self.axis or 0):
            array = batch_first(array, self.axis)
        if array.ndim and array.shape[1:] in (*self._one_hot_shapes, *self._index_shapes):
            return array
        return to_input_shape(array, self.slot, any_batch_size=self.is_batched)

    def convert(self, array: Array, indices: Indices | None) -> Array:
        """Check some samples of an accepted array, and return them as the model takes them.

        Error messages call the samples by their `indices`.
        """
        check_finite(array, self.slot, indices)
        if array.shape[1:] in self._one_hot_shapes:
            array = class_indices(array, self.slot, indices).reshape(-1, *self.slot.info.shape[1:])
        elif array.ndim and array.shape[1:] in self._index_shapes:
            array = self._to_one_hot(array, indices)
        elif self.loss in _LOSSES_ON_PROBABILITIES:
            self._check_probabilities(array, indices)
        return to_input_dtype(array, self.slot, indices)

    def _check_probabilities(self, array: Array, indices: Indices | None) -> None:
        """Refuse labels such as -1 and 1, or a mask of 0 and 255, which would train without a sign of trouble."""
        is_outside = (array < -_PROBABILITY_TOLERANCE) | (array > 1 + _PROBABILITY_TOLERANCE)
        if is_outside.any():
            position = tuple(np.argwhere(np.atleast_1d(is_outside))[0])
            sample = position[0] if indices is None else indices[position[0]]
            raise InputError(
                f"{self.slot} has {np.atleast_1d(array)[position]} in sample {sample}, but "
                "a cross-entropy takes labels from 0 to 1. Scale them to that range."
            )

    def _to_one_hot(self, array: Array, indices: Indices | None) -> Array:
        info = self.slot.info
        class_count = info.shape[-1]
        try:
            classes = to_input_dtype(
                array, InputSpec(replace(info, dtype=np.dtype(np.int64)), index_limit=class_count), indices
            )
        except InputError as error:
            raise InputError(f"{error} Pass class indices, or {class_count} values for each sample.") from None
        return np.equal(classes.reshape(-1, *info.shape[1:-1], 1), np.arange(class_count)).astype(info.dtype)


def feeds_of(file: ModelFile, interface: Interface | None = None) -> list[Feed]:
    """Return a feed for each of the model's inputs. `interface` gives its dynamic dimensions other sizes."""
    graph = file.graph
    interface = interface or file.interface
    loss_ops = {
        graph.tensors[node.inputs[1]].name: node.op for node in graph.nodes if node.op in _LOSSES_ON_PROBABILITIES
    }
    loss_kinds = {label: term.kind for term in file.manifest.terms for label in term.labels}
    loss_ops |= {label: BINARY_KERNEL for label, kind in loss_kinds.items() if kind in BINARY_LOSSES}
    feeds = [
        Feed(
            _with_batch_axis_first(slot),
            slot.batch_axis,
            is_label=position not in interface.feature_positions,
            loss=loss_ops.get(slot.info.name),
            keeps_label_format=loss_kinds.get(slot.info.name) in ("function", "huber"),
        )
        for position, slot in enumerate(interface.input_specs)
    ]
    has_batched_input = any(feed.is_batched for feed in feeds)
    for feed in feeds:
        needs_batch_axis = not has_batched_input or (feed.is_label and feed.slot.info.shape != ())
        if needs_batch_axis and not feed.is_batched:
            raise UnsupportedError(
                f"{feed.slot} has the shape {feed.slot.info.shape}, not one entry for each of the batch's "
                f"{file.interface.batch_size} samples, so data cannot be split into batches for it."
                + python_only(" Call step in your own loop.")
            )
    return feeds


def _with_batch_axis_first(slot: InputSpec) -> InputSpec:
    if not slot.batch_axis:
        return slot
    shape = slot.info.shape
    moved_shape = (shape[slot.batch_axis], *shape[: slot.batch_axis], *shape[slot.batch_axis + 1 :])
    return replace(slot, info=replace(slot.info, shape=moved_shape), batch_axis=0)


def in_model_layout(feeds: Sequence[Feed], arrays: Sequence[Array]) -> list[Array]:
    """Return views of a batch's arrays with each batch axis back where the model has it."""
    return [batch_restored(array, feed.axis) for feed, array in zip(feeds, arrays, strict=True)]


def take_samples(array: Array, indices: Indices) -> Array:
    samples = array[indices.start : indices.stop] if isinstance(indices, range) else array[indices]
    mapped.note_read(array, len(indices), is_scattered=not isinstance(indices, range))
    return samples


def rows_per_block(array: Array) -> int:
    """Return how many rows of a large array to handle at a time, so that a memory-mapped one is never copied whole."""
    return max(_BLOCK_BYTES // max(array.nbytes // max(len(array), 1), 1), 1)


def blocks_of(array: Array, indices: _IndicesT) -> Iterator[_IndicesT]:
    """Yield `indices` in parts whose samples of `array` take little memory."""
    size = rows_per_block(array)
    for start in range(0, len(indices), size):
        yield indices[start : start + size]  # type: ignore[misc]
