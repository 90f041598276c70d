"""How the arrays that users pass become each input of a training graph, class labels included."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.errors import InputError, UnsupportedError
from mslite_train.formats.msfile.manifest import BINARY
from mslite_train.runtime.arrays import Array, Slot, check_finite, class_indices, converted, shaped
from mslite_train.runtime.interface import Interface, batch_first, batch_restored
from mslite_train.runtime.trainer import Trainer

Rows: TypeAlias = "range | Array"
RowsT = TypeVar("RowsT", bound=Rows)

BINARY_KERNEL = "SigmoidCrossEntropyWithLogits"
_TAKE_PROBABILITIES = (BINARY_KERNEL, "SoftmaxCrossEntropyWithLogits")
_ROUNDING = 1e-6
_BLOCK_BYTES = 1 << 18


@dataclass(frozen=True)
class Feed:
    """Arrays have their rows first from `accept` on, as `slot` has. `axis` is where the model has them.

    An input without one goes to every step in whole. `loss` is the operator that a label is for, or acts as.
    Labels that are `exact` are never turned from class numbers into one-hot rows, or back.
    """

    slot: Slot
    axis: int | None
    is_label: bool
    loss: str | None = None
    exact: bool = False

    @property
    def batched(self) -> bool:
        return self.axis is not None

    def accept(self, value: object) -> Array:
        """`value` as an array, if its shape will do. Nothing is read or copied yet."""
        array = as_array(value, self.slot)
        array = batch_first(array, self.axis) if array.ndim > (self.axis or 0) else array
        if self._is_one_hot(array) or self._is_indices(array) or self._is_two_classes(array):
            return array
        return shaped(array, self.slot, any_rows=self.batched)

    def convert(self, array: Array, rows: Rows | None) -> Array:
        """Some rows of an accepted array, ready for the model. Messages call them by the numbers in `rows`."""
        check_finite(array, self.slot, rows)
        if self._is_one_hot(array) or self._is_two_classes(array):
            array = class_indices(array, self.slot, rows).reshape(-1, *self.slot.info.shape[1:])
        elif self._is_indices(array):
            array = self._to_one_hot(array, rows)
        elif self.loss in _TAKE_PROBABILITIES:
            self._check_probabilities(array, rows)
        return converted(array, self.slot, rows)

    def _check_probabilities(self, array: Array, rows: Rows | None) -> None:
        """Labels such as -1 and 1, or a mask of 0 and 255, would train without a sign of trouble."""
        if (outside := (array < -_ROUNDING) | (array > 1 + _ROUNDING)).any():
            at = tuple(np.argwhere(np.atleast_1d(outside))[0])
            raise InputError(
                f"{self.slot} has {np.atleast_1d(array)[at]} in row {at[0] if rows is None else rows[at[0]]}, but "
                "a cross-entropy takes labels from 0 to 1. Scale them to that range."
            )

    def _is_two_classes(self, array: Array) -> bool:
        return self.loss == BINARY_KERNEL and self.slot.info.shape[1:] in ((), (1,)) and array.shape[1:] == (2,)

    def _is_one_hot(self, array: Array) -> bool:
        classes, shape = self.slot.limit or 0, self.slot.info.shape
        positions = () if shape[1:] == (1,) else shape[1:]
        return self.is_label and not self.exact and classes > 1 and array.shape[1:] == (*positions, classes)

    def _is_indices(self, array: Array) -> bool:
        shape = self.slot.info.shape
        if not self.is_label or self.exact or self.slot.limit or len(shape) < 2 or shape[-1] < 2 or not array.ndim:
            return False
        return array.shape[1:] in (shape[1:-1], (*shape[1:-1], 1))

    def _to_one_hot(self, array: Array, rows: Rows | None) -> Array:
        info = self.slot.info
        try:
            indices = converted(array, Slot(replace(info, dtype=np.dtype(np.int64)), info.shape[-1]), rows)
        except InputError as error:
            raise InputError(f"{error} Pass class indices, or {info.shape[-1]} values for each sample.") from None
        return np.equal(indices.reshape(-1, *info.shape[1:-1], 1), np.arange(info.shape[-1])).astype(info.dtype)


def blocks_of(array: Array, rows: RowsT) -> Iterator[RowsT]:
    """The rows in parts that take little memory, so that a memory-mapped array is never copied whole."""
    step = max(_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
    for start in range(0, len(rows), step):
        yield rows[start : start + step]  # type: ignore[misc]


def rows_of(array: Array, rows: Rows) -> Array:
    return array[rows.start : rows.stop] if isinstance(rows, range) else array[rows]


def _rows_first(slot: Slot) -> Slot:
    if not slot.axis:
        return slot
    rows, others = slot.info.shape[slot.axis], slot.info.shape[: slot.axis] + slot.info.shape[slot.axis + 1 :]
    info = replace(slot.info, shape=(rows, *others))
    return replace(slot, info=info, axis=0)


def in_model_layout(feeds: Sequence[Feed], arrays: Sequence[Array]) -> list[Array]:
    return [batch_restored(array, feed.axis) for feed, array in zip(feeds, arrays, strict=True)]


def feeds_of(trainer: Trainer, interface: Interface | None = None) -> list[Feed]:
    graph, interface = trainer.file.graph, interface or trainer.file.interface
    losses = {graph.tensors[node.inputs[1]].name: node.op for node in graph.nodes if node.op in _TAKE_PROBABILITIES}
    kinds = {name: term.kind for term in trainer.file.manifest.terms for name in term.labels}
    losses |= {name: BINARY_KERNEL for name, kind in kinds.items() if kind in BINARY}
    feeds = [
        Feed(
            _rows_first(slot),
            slot.axis,
            position not in interface.features,
            losses.get(slot.info.name),
            kinds.get(slot.info.name) in ("function", "huber"),
        )
        for position, slot in enumerate(interface.slots)
    ]
    for feed in feeds:
        if not feed.batched and ((feed.is_label and feed.slot.info.shape) or not any(f.batched for f in feeds)):
            raise UnsupportedError(
                f"{feed.slot} has the shape {feed.slot.info.shape}, not one row for each of the batch's "
                f"{trainer.file.interface.batch_size} samples, so data cannot be split into batches for it. "
                "Call step in your own loop."
            )
    return feeds
