"""Tells two networks, or two loss functions, apart by what they give for fixed inputs.

Unlike a hash of their nodes, that stays the same when a later release builds the nodes differently. The caller holds
the lock.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from mslite_train.errors import Error
from mslite_train.runtime.arrays import Array, Slot
from mslite_train.runtime.interface import batch_first, batch_restored
from mslite_train.runtime.loss_function import LossFunction, LossNodes
from mslite_train.runtime.trainer import Trainer

# Some results, under a key that says for which shapes they hold.
Probe: TypeAlias = dict[str, list[float]]

_VALUES = 16
_GOLDEN_RATIO = 0.6180339887
# A loss function may expect probabilities, or change its form where errors are large.
_LOSS_RANGES = (0.05, 0.95), (-3.0, 3.0), (-30.0, 30.0)
# Runtimes and processors differ by far less, also with int8 weights.
NETWORK_TOLERANCE, LOSS_TOLERANCE = 2e-2, 1e-4


def differ(first: Probe, second: Probe, tolerance: float) -> bool:
    """Only results for the same shapes are compared. `tolerance` is relative to the largest of them."""
    for key in first.keys() & second.keys():
        pair = np.array([first[key], second[key]])
        pair = pair[:, np.isfinite(pair).all(axis=0)]
        if pair.size and np.abs(pair[0] - pair[1]).max() > tolerance * np.abs(pair).max() + 1e-5:
            return True
    return False


def _sample_shape(slot: Slot) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(slot.info.shape) if axis != slot.axis)


def _pattern(slot: Slot, low: float, high: float, start: int = 0) -> Array:
    """An array for the slot whose first sample is the same at every batch size."""
    shape = batch_first(np.broadcast_to(0, slot.info.shape), slot.axis).shape
    if slot.info.dtype.kind == "f" and slot.limit is None:
        fractions = (np.arange(start, start + 1021) + 1) * _GOLDEN_RATIO % 1
        values = low + (high - low) * fractions
    else:
        values = np.array([1, 1, 0]) % (slot.limit or 2)
    values = values.clip(*slot.bounds) if slot.bounds else values
    return batch_restored(np.resize(values.astype(slot.info.dtype), shape), slot.axis)


def _first_sample(array: Array, axis: int | None, batch_size: int) -> list[float]:
    rows = np.atleast_1d(batch_first(array, axis))
    sample = rows[: max(len(rows) // batch_size, 1)]
    return [float(value) for value in sample.flat[np.linspace(0, sample.size - 1, _VALUES, dtype=np.int64)]]


def network_probe(trainer: Trainer) -> Probe:
    """Some outputs in eval mode, at the present weights."""
    interface = trainer.file.interface
    slots = [interface.slots[position] for position in interface.features]
    shapes = [_sample_shape(slot) for slot in slots], trainer.file.manifest.batch_independent or interface.batch_size
    try:
        with trainer.eval_session() as session:
            for position, slot in zip(interface.features, slots, strict=True):
                session.inputs[position][...] = _pattern(slot, 0.05, 0.95)
            session.native.run_step()
            outputs = zip(session.predictions, interface.output_axes, strict=True)
            return {f"{y.name} {shapes}": _first_sample(y.view(), axis, interface.batch_size) for y, axis in outputs}
    except MemoryError:
        raise
    except Error:  # The model does not take these inputs.
        return {}


def loss_probe(trainer: Trainer) -> Probe:
    """Some values of each loss that the manifest cannot name: a NumPy function, or that of a file from elsewhere."""
    terms = trainer.file.manifest.terms
    if terms and all(term.kind != "function" for term in terms):
        return {}
    try:
        with np.errstate(all="ignore"):
            return dict(_losses(trainer))
    except MemoryError:
        raise
    except (Error, IndexError):  # The loss has no NumPy definition, or does not take these inputs.
        return {}


def _losses(trainer: Trainer) -> Iterator[tuple[str, list[float]]]:
    interface, terms = trainer.file.interface, trainer.file.manifest.terms
    outputs = zip(interface.outputs, interface.output_axes, strict=True)
    slots = [*interface.slots, *(Slot(info, axis=axis) for info, axis in outputs)]
    shapes, size = [_sample_shape(slot) for slot in slots], interface.batch_size
    loss = (LossNodes if terms else LossFunction)(
        trainer.snapshot(), trainer.file.manifest, trainer.file.roles, interface
    )
    if any(trainer.file.roles.trainable.intersection(node.inputs) for node in loss.nodes):
        return  # Its values would change as it trains.
    for low, high in _LOSS_RANGES:
        arrays = [_pattern(slot, low, high, start=7 * number**2) for number, slot in enumerate(slots)]
        if isinstance(loss, LossFunction):
            yield f"{high} {shapes} {size}", [loss.means(arrays)["loss"]]
            continue
        parts = loss.parts(arrays, interface)
        for number, term in enumerate(terms):
            yield f"{number} {high} {shapes} {size}", [float(parts[term.value].item())]
            if term.losses:  # This one also holds at another batch size, unless the loss looks across the batch.
                yield f"{number} {high} {shapes}", _first_sample(parts[term.losses], term.batch_axis, size)[:1]
