"""Any number of rows through a graph with one batch size."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array, Slot, as_array, converted, shaped


def batch_size(slots: Sequence[Slot]) -> int:
    """The first size of the first input that has axes."""
    return next((slot.info.shape[0] for slot in slots if slot.info.shape), 1)


def predict_rows(
    given: Sequence[object], slots: Sequence[Slot], run: Callable[[list[Array]], list[Array]]
) -> Array | tuple[Array, ...]:
    """Call `run` on full batches and join what it returns. An input without the batch axis goes to each in whole."""
    size = batch_size(slots)
    batched = [slot.info.shape[:1] == (size,) for slot in slots]
    arrays = [
        shaped(as_array(value, slot), slot, any_rows=rows)
        for value, slot, rows in zip(given, slots, batched, strict=True)
    ]
    counts = [len(array) for array, rows in zip(arrays, batched, strict=True) if rows] or [size]
    if len(set(counts)) > 1:
        raise InputError(f"The inputs have different numbers of rows: {counts}.")
    count = counts[0]

    def run_from(start: int) -> list[Array]:
        rows = range(start, min(start + size, count))
        return run([
            _padded(converted(array[start : start + size], slot, rows), size) if has_rows else converted(array, slot)
            for array, slot, has_rows in zip(arrays, slots, batched, strict=True)
        ])  # fmt: skip

    first = run_from(0)
    if count == size:
        return first[0] if len(first) == 1 else tuple(first)
    if any(not output.ndim or len(output) % size for output in first):
        shapes = [output.shape for output in first]
        raise InputError(
            f"The outputs {shapes} are not one for each row, so the model takes exactly {size} rows, got {count}."
        )
    # A sequence model may fold its positions into the first axis.
    results = [np.empty((len(output) // size * count, *output.shape[1:]), output.dtype) for output in first]
    for start in range(0, count, size):
        for result, output in zip(results, run_from(start) if start else first, strict=True):
            part = result[len(output) // size * start :][: len(output)]
            part[...] = output[: len(part)]
    return results[0] if len(results) == 1 else tuple(results)


def _padded(batch: Array, size: int) -> Array:
    """Rows repeat, because zeros need not be valid input."""
    return batch if len(batch) == size else np.resize(batch, (size, *batch.shape[1:]))
