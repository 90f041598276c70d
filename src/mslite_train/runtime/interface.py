"""A model's inputs and outputs, and any number of rows through a graph with one batch size."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from mslite_train import capi
from mslite_train.arguments import as_array
from mslite_train.errors import InputError, ModelError, RangeError
from mslite_train.formats.msfile import Graph
from mslite_train.formats.msfile.faults import node_that_drops_nan
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import index_limits
from mslite_train.formats.msfile.sizes import Sized, Sizes
from mslite_train.runtime.arrays import Array, Slot, TensorInfo, converted, shaped

Run = Callable[[list[Array]], list[Array]]
_INT32 = -(2**31), 2**31 - 1


def describe(tensors: Iterable[capi.Tensor]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(tensor.name, tensor.shape, tensor.dtype) for tensor in tensors)


def batch_first(array: Array, axis: int | None) -> Array:
    return np.moveaxis(array, axis, 0) if axis else array


def batch_restored(array: Array, axis: int | None) -> Array:
    return np.moveaxis(array, 0, axis) if axis else array


class Interface:
    """`features` are the positions of the inputs that the outputs need. The others are labels.

    `at` gives the same for the sizes of some data, with `sized` set if those are not the file's.
    """

    def __init__(
        self,
        graph: Graph,
        manifest: Manifest,
        inputs: tuple[TensorInfo, ...],
        outputs: tuple[TensorInfo, ...],
        features: Sequence[int],
        sizes: Sizes | None = None,
    ) -> None:
        self.sizes = sizes
        self.sized: Sized | None = None
        self.inputs, self.outputs, self.features = inputs, outputs, features
        self._graph, self._rows_apart = graph, manifest.batch_independent
        axes, limits = manifest.batch_axes, index_limits(graph)
        self.batch_size = next((info.shape[axes[info.name]] for info in inputs if info.name in axes), 1)
        self.output_axes = [axes.get(info.name, 0) for info in outputs]

        def slot(info: TensorInfo, limit: int | None) -> Slot:
            axis, bounds = axes.get(info.name), manifest.ranges.get(info.name, _INT32)
            implied = bounds == _INT32 or (limit is not None and bounds[0] <= 0 and bounds[1] >= limit - 1)
            fits = axis is not None and info.shape[axis] == self.batch_size
            found = Slot(
                info,
                limit,
                None if implied else bounds,
                axis if fits else None,
                quantized=manifest.quantized.get(info.name),
            )
            term = next((term for term in manifest.terms if term.labels == (info.name,)), None)
            if term and (classifier := manifest.classifiers.get(term.outputs[0])) and classifier.axis is not None:
                classes = next(y.shape[classifier.axis] for y in outputs if y.name == term.outputs[0])
                found = replace(found, limit=classes, bounds=None, ignored=term.ignored)
            return replace(found, alias=term.outputs[0]) if term and len(term.outputs) == 1 else found

        self.slots = [slot(info, limits.get(index)) for info, index in zip(inputs, graph.inputs, strict=True)]

    def at(self, features: Sequence[object]) -> Interface:
        if not self.sizes:
            return self
        found: dict[str, tuple[int, Slot]] = {}
        for value, slot in zip(features, (self.slots[at] for at in self.features), strict=True):
            if len(shape := as_array(value, slot).shape) != len(slot.info.shape):
                return self
            for axis, label in self.sizes.axes.get(slot.info.name, {}).items():
                size, first = found.setdefault(label, (shape[axis], slot))
                _check_size(self.sizes, label, shape[axis], f"{slot} got the shape {shape}, and along axis {axis} it")
                if size != shape[axis]:
                    raise InputError(f"{slot} has {shape[axis]} along axis {axis}, and {first.info.name!r} has {size}.")
        sizes = {label: size for label, (size, _) in found.items()}
        try:
            if (sized := self.sizes.at(self.sizes.largest | sizes)) is self.sizes.full:
                return self
        except ModelError as error:
            raise InputError(f"The model cannot take the sizes {sizes}: {error}.") from None
        other = copy.copy(self)
        other.inputs, other.outputs = (
            tuple(replace(info, shape=sized.shapes[info.name]) for info in side) for side in (self.inputs, self.outputs)
        )
        other.slots = [replace(slot, info=info) for slot, info in zip(self.slots, other.inputs, strict=True)]
        other.sized = sized
        return other

    def predict(self, given: Sequence[object], run: Run) -> Array | tuple[Array, ...]:
        """Call `run` on full batches and join what it returns. Each gets all of an input without a batch axis."""
        size, slots = self.batch_size, [self.slots[position] for position in self.features]
        arrays = [
            batch_first(shaped(as_array(x, slot), slot, any_rows=True), slot.axis)
            for x, slot in zip(given, slots, strict=True)
        ]
        counts = [len(array) for array, slot in zip(arrays, slots, strict=True) if slot.axis is not None] or [size]
        if len(set(counts)) > 1:
            raise InputError(f"The inputs have different numbers of rows: {counts}.")
        count = counts[0]

        def batch_from(start: int) -> list[Array]:
            rows = range(start, min(start + size, count))
            return [
                converted(array, slot)
                if slot.axis is None
                else _padded(converted(array[start : start + size], slot, rows), size)
                for array, slot in zip(arrays, slots, strict=True)
            ]

        def outputs_of(batch: list[Array]) -> list[Array]:
            self._check_for_nan(batch)
            outputs = run([batch_restored(array, slot.axis) for array, slot in zip(batch, slots, strict=True)])
            return list(map(batch_first, outputs, self.output_axes))

        results = first = outputs_of(batch := batch_from(0))
        if count != size:
            by_row = all(y.ndim and not len(y) % size for y in first)
            if not (by_row and (not count or self._keeps_rows_apart(batch, first, outputs_of))):
                raise InputError(
                    f"The outputs {[y.shape for y in first]} are not one for each row, or depend on the other rows, "
                    f"so the model takes exactly {size} rows, got {count}."
                )
            # A sequence model may fold its positions into the first axis.
            results = [np.empty((len(y) // size * count, *y.shape[1:]), y.dtype) for y in first]
            for start in range(0, count, size):
                for result, y in zip(results, outputs_of(batch_from(start)) if start else first, strict=True):
                    part = result[len(y) // size * start :][: len(y)]
                    part[...] = y[: len(part)]
        results = list(map(batch_restored, results, self.output_axes))
        return results[0] if len(results) == 1 else tuple(results)

    def _check_for_nan(self, batch: list[Array]) -> None:
        for position, array in zip(self.features, batch, strict=True):
            has_nan = array.dtype.kind == "f" and math.isnan(np.vdot(array, array))
            if has_nan and (node := node_that_drops_nan(self._graph, self._graph.inputs[position])):
                raise RangeError(
                    f"{self.slots[position]} has NaN, of which the {node} would make a number. Fill it first."
                )

    def _keeps_rows_apart(self, batch: list[Array], outputs: list[Array], run: Run) -> bool:
        """Where the graph does not prove it: whether the first row gives the same at the end, among other rows."""
        if self._rows_apart or (size := self.batch_size) == 1:
            return True
        others = []
        for position, array in zip(self.features, batch, strict=True):
            if self.slots[position].axis is not None:
                other = array[-1:].ravel()[::-1].reshape(1, *array.shape[1:])
                other = other / 2 + 0.25 if array.dtype.kind == "f" else other
                array = np.concatenate([*[other] * (size - 1), array[:1]], dtype=array.dtype)
            others.append(array)
        for y, again in zip(outputs, run(others), strict=True):
            own, moved = y[: len(y) // size].astype(float), again[-(len(y) // size) :].astype(float)
            if not np.allclose(moved, own, 1e-3, 1e-4 * np.abs(own[np.isfinite(own)]).max(initial=0), equal_nan=True):
                return False
        self._rows_apart = True
        return True


def _check_size(sizes: Sizes, label: str, size: int, subject: str) -> None:
    if size == (largest := sizes.largest[label]):
        return
    if sizes.closed:
        raise InputError(f"{subject} takes only {largest}: {sizes.closed}.")
    if not sizes.least[label] <= size <= largest:
        advice = "For more, give make_trainable larger input_shapes" if size > largest else "Pad it"
        raise InputError(f"{subject} takes from {sizes.least[label]} to {largest}. {advice}.")
    if size % sizes.unit:
        raise InputError(f"{subject} takes only multiples of {sizes.unit}, since its source fits no others.")


def _padded(batch: Array, size: int) -> Array:
    """Rows repeat, because zeros need not be valid input."""
    return batch if len(batch) == size else np.resize(batch, (size, *batch.shape[1:]))
