"""Runs any number of samples through a graph of some batch size, for the `predict` of both kinds of model.

The samples are split into batches, the last batch is shortened or padded, and the outputs are joined or handed on in
parts. Within this module, arrays have their batch axis first.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mslite_train.arguments import as_array
from mslite_train.errors import InputError, RangeError
from mslite_train.formats.msfile.faults import node_that_drops_nan
from mslite_train.runtime.arrays import Array, InputSpec, to_input_dtype, to_input_shape
from mslite_train.runtime.interface import Interface, batch_first, batch_restored
from mslite_train.system import mapped

# A function from one full batch of the features to copies of the outputs.
RunBatch: TypeAlias = Callable[[list[Array]], list[Array]]
# The same for a batch that has not been checked. It returns None if the batch needs the checks.
TryBatch: TypeAlias = Callable[[list[Array]], list[Array] | None]

_PART_SIZE = 2**16  # In numbers.
_MIN_BATCH_COST = 64  # A batch's Python objects take as much memory as so many numbers.


class Part(NamedTuple):
    """The outputs for some of the samples."""

    samples: range
    outputs: list[Array]


class Prediction(NamedTuple):
    """A call of `predict` whose batches run as they are read. They can be read once, while the model is locked."""

    batches: Iterator[Part]
    sample_count: int
    # An array of each whole output's shape and dtype. With one batch it is that output, and otherwise it is a dummy.
    like: list[Array]
    batch_axes: Sequence[int]

    def joined(self) -> list[Array]:
        """Return the outputs of all samples."""
        results: list[Array] = []
        for samples, outputs in self.batches:
            if outputs is self.like or not samples:
                return outputs
            results = results or [np.empty(array.shape, array.dtype) for array in self.like]
            for result, output in zip(results, outputs, strict=True):
                start = samples.start * len(result) // self.sample_count
                result[start : start + len(output)] = output
        return results

    def result(self) -> Array | tuple[Array, ...]:
        """Return what `predict` does, with the batch axes where the model has them."""
        results = list(map(batch_restored, self.joined(), self.batch_axes))
        return results[0] if len(results) == 1 else tuple(results)

    def parts(self) -> Iterator[Part]:
        """Yield the outputs in parts of a batch or more, which are worth a call of NumPy and yet take little memory."""
        for first in self.batches:
            batch_count = _PART_SIZE // max(sum(output.size for output in first.outputs), _MIN_BATCH_COST)
            others = list(itertools.islice(self.batches, batch_count))
            if not others:
                yield first
                continue
            by_output = zip(first.outputs, *(batch.outputs for batch in others), strict=True)
            yield Part(range(first.samples.start, others[-1].samples.stop), [np.concatenate(y) for y in by_output])


def predict_in_batches(
    interface: Interface,
    features: Sequence[object],
    run: RunBatch,
    shorten: Callable[[int], int] | None = None,
    try_run: TryBatch | None = None,
) -> Prediction:
    """Check the features, and call `run` on full batches of them. Each gets all of an input that has no batch axis.

    `shorten` resizes the model for a last batch of that many samples after full ones, and returns its new batch size.
    `try_run` is offered each later batch first.
    """
    batch_size = interface.batch_size
    slots = [interface.input_specs[position] for position in interface.feature_positions]
    arrays = []
    for value, slot in zip(features, slots, strict=True):
        array = to_input_shape(as_array(value, slot), slot, any_batch_size=True)
        arrays.append(batch_first(array, slot.batch_axis))
    sample_count = _count_samples(arrays, slots, batch_size)
    mapped_arrays = list(filter(mapped.mapping_of, arrays))

    def batch_at(start: int) -> list[Array]:
        rows = range(start, min(start + batch_size, sample_count))
        is_short_tail = start > 0 and start + batch_size > sample_count
        size = shorten(len(rows)) if shorten and is_short_tail else batch_size
        batch = []
        for array, slot in zip(arrays, slots, strict=True):
            if slot.batch_axis is None:
                batch.append(to_input_dtype(array, slot))
            else:
                batch.append(_pad(to_input_dtype(array[start : start + batch_size], slot, rows), size))
        for array in mapped_arrays:
            mapped.note_read(array, batch_size)
        return batch

    def outputs_for(batch: list[Array]) -> list[Array]:
        _check_nan_would_show(interface, batch)
        outputs = run([batch_restored(array, slot.batch_axis) for array, slot in zip(batch, slots, strict=True)])
        return list(map(batch_first, outputs, interface.output_batch_axes))

    first_batch = batch_at(0)
    results = outputs_for(first_batch)
    if sample_count == batch_size:
        return Prediction(iter([Part(range(batch_size), results)]), batch_size, results, interface.output_batch_axes)
    can_split = all(output.ndim and len(output) % batch_size == 0 for output in results)
    if not can_split or (sample_count and not _is_batch_independent(interface, first_batch, results, outputs_for)):
        raise InputError(
            f"The outputs {[output.shape for output in results]} are not one for each sample, or depend on the "
            f"other samples, so the model takes exactly {batch_size} samples, got {sample_count}."
        )
    # A sequence model may fold its positions into the first axis.
    rows_per_sample = [len(output) // batch_size for output in results]
    has_batch_axes_first = all(slot.batch_axis == 0 for slot in slots) and not any(interface.output_batch_axes)

    def part_at(start: int) -> Part:
        samples = range(start, min(start + batch_size, sample_count))
        outputs = None if start else results
        if start and try_run and has_batch_axes_first:
            outputs = try_run([array[start : samples.stop] for array in arrays])
        if outputs is None:
            outputs = outputs_for(batch_at(start))
        if len(samples) < batch_size:  # This leaves out the padding.
            outputs = [y[: rows * len(samples)] for y, rows in zip(outputs, rows_per_sample, strict=True)]
        return Part(samples, outputs)

    like = [
        np.broadcast_to(y.dtype.type(), (rows * sample_count, *y.shape[1:]))
        for y, rows in zip(results, rows_per_sample, strict=True)
    ]
    batches = map(part_at, range(0, max(sample_count, 1), batch_size))
    return Prediction(batches, sample_count, like, interface.output_batch_axes)


def _count_samples(arrays: Sequence[Array], slots: Sequence[InputSpec], batch_size: int) -> int:
    counts = [len(array) for array, slot in zip(arrays, slots, strict=True) if slot.batch_axis is not None]
    if len(set(counts)) > 1:
        raise InputError(f"The inputs have different numbers of samples: {counts}.")
    return counts[0] if counts else batch_size


def _pad(batch: Array, batch_size: int) -> Array:
    """Fill a batch up by repeating its samples, because zeros need not be valid input."""
    if len(batch) == batch_size:
        return batch
    if len(batch) == 0:
        return np.zeros((batch_size, *batch.shape[1:]), batch.dtype)
    return batch[np.arange(batch_size) % len(batch)]


def _check_nan_would_show(interface: Interface, batch: list[Array]) -> None:
    """Refuse NaN in an input if a kernel would turn it into a number, so that the output would look valid."""
    for position, array in zip(interface.feature_positions, batch, strict=True):
        if array.dtype.kind != "f" or not math.isnan(np.vdot(array, array)):
            continue
        if node := node_that_drops_nan(interface.graph, interface.graph.inputs[position]):
            raise RangeError(
                f"{interface.input_specs[position]} has NaN, of which the {node} would make a number. Fill it first."
            )


def _is_batch_independent(interface: Interface, batch: list[Array], outputs: list[Array], run: RunBatch) -> bool:
    """Whether each sample's outputs depend on that sample alone. `outputs` are those of `batch`.

    Unless the graph proves it, the first sample is run again at the end of a batch of other samples.
    """
    batch_size = interface.batch_size
    if interface.is_batch_independent or batch_size == 1:
        return True
    other_batch = [
        array if interface.input_specs[position].batch_axis is None else _with_first_sample_last(array, batch_size)
        for position, array in zip(interface.feature_positions, batch, strict=True)
    ]
    for output, other_output in zip(outputs, run(other_batch), strict=True):
        rows_per_sample = len(output) // batch_size
        as_first = output[:rows_per_sample].astype(float)
        as_last = other_output[-rows_per_sample:].astype(float)
        magnitude = np.abs(as_first[np.isfinite(as_first)]).max(initial=0)
        if not np.allclose(as_last, as_first, rtol=1e-3, atol=1e-4 * magnitude, equal_nan=True):
            return False
    interface.is_batch_independent = True
    return True


def _with_first_sample_last(array: Array, batch_size: int) -> Array:
    """Return a batch of copies of a made-up sample, which is valid and unlike the others, and then the first sample."""
    made_up = array[-1:].ravel()[::-1].reshape(1, *array.shape[1:])
    if array.dtype.kind == "f":
        made_up = made_up / 2 + 0.25
    copies = [made_up] * (batch_size - 1)
    return np.concatenate([*copies, array[:1]], dtype=array.dtype)
