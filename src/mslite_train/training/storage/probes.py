"""Tells two networks, or two loss functions, apart by their results for fixed inputs. Such results are a `Probe`.

Unlike a hash of their nodes, a probe stays the same when a later release builds the nodes differently. Checkpoints
store probes, so their inputs and keys must never change. The caller holds the model's lock.
"""

from __future__ import annotations

import numpy as np

from mslite_train.errors import Error
from mslite_train.formats.checkpoint.records import Probe
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.runtime.interface import batch_first, batch_restored
from mslite_train.runtime.loss_function import LossFunction, LossNodes
from mslite_train.runtime.trainer import Trainer

# Runtimes and processors differ by far less than these, also with int8 weights.
NETWORK_TOLERANCE = 2e-2
LOSS_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-5

_SAMPLED_VALUES = 16
# The multiples of this number spread evenly over 0 to 1, modulo 1. An input repeats a prime number of them.
_GOLDEN_RATIO = 0.6180339887
_PERIOD = 1021
_PROBABILITY_RANGE = (0.05, 0.95)
# A loss function may expect probabilities, or change its form where errors are large.
_LOSS_RANGES = _PROBABILITY_RANGE, (-3.0, 3.0), (-30.0, 30.0)


def differ(first: Probe, second: Probe, tolerance: float) -> bool:
    """Whether finite results under the same key differ by more than `tolerance` times the largest of them."""
    for key in first.keys() & second.keys():
        pair = np.array([first[key], second[key]])
        pair = pair[:, np.isfinite(pair).all(axis=0)]
        if pair.size and np.abs(pair[0] - pair[1]).max() > tolerance * np.abs(pair).max() + _ABSOLUTE_TOLERANCE:
            return True
    return False


def probe_network(trainer: Trainer) -> Probe:
    """Return some values of each output in eval mode, at the present weights."""
    interface = trainer.file.interface
    slots = [interface.input_specs[position] for position in interface.feature_positions]
    # The batch size is part of the key only if it can change a sample's outputs.
    batch_key = True if trainer.file.manifest.batch_independent else interface.batch_size
    shapes = [_sample_shape(slot) for slot in slots], batch_key
    try:
        with trainer.eval_session() as session:
            for position, slot in zip(interface.feature_positions, slots, strict=True):
                session.inputs[position][...] = _fixed_input(slot, *_PROBABILITY_RANGE)
            session.compute_predictions()
            return {
                f"{output.name} {shapes}": _values_of_first_sample(output.view(), axis, interface.batch_size)
                for output, axis in zip(session.predictions, interface.output_batch_axes, strict=True)
            }
    except MemoryError:  # This is an Error too, but says nothing about the model.
        raise
    except Error:  # The model does not take these inputs.
        return {}


def probe_loss(trainer: Trainer) -> Probe:
    """Return some values of a loss that the manifest cannot name: a NumPy function, or that of a foreign file."""
    terms = trainer.file.manifest.terms
    if terms and all(term.kind != "function" for term in terms):
        return {}
    try:
        with np.errstate(all="ignore"):
            return _loss_values(trainer)
    except MemoryError:
        raise
    except (Error, IndexError):  # The loss has no NumPy definition, or does not take these inputs.
        return {}


def _loss_values(trainer: Trainer) -> Probe:
    file = trainer.file
    interface, terms = file.interface, file.manifest.terms
    outputs = zip(interface.outputs, interface.output_batch_axes, strict=True)
    slots = [*interface.input_specs, *(InputSpec(info, batch_axis=axis) for info, axis in outputs)]
    shapes = [_sample_shape(slot) for slot in slots]
    batch_size = interface.batch_size
    loss_class = LossNodes if terms else LossFunction
    loss = loss_class(trainer.snapshot(), file.manifest, file.roles, interface)
    if any(file.roles.trainable.intersection(node.inputs) for node in loss.nodes):
        return {}  # Its values would change as it trains.
    probe = {}
    for low, high in _LOSS_RANGES:
        # Each array starts elsewhere in the sequence, so that labels and outputs differ.
        arrays = [_fixed_input(slot, low, high, offset=7 * index**2) for index, slot in enumerate(slots)]
        if isinstance(loss, LossFunction):
            probe[f"{high} {shapes} {batch_size}"] = [loss.compute_metrics(arrays)["loss"]]
            continue
        tensors = loss.compute_terms(arrays, interface)
        for index, term in enumerate(terms):
            probe[f"{index} {high} {shapes} {batch_size}"] = [float(tensors[term.value].item())]
            if term.losses:  # One sample's loss also holds at another batch size, unless it looks across the batch.
                sample_losses = _values_of_first_sample(tensors[term.losses], term.batch_axis, batch_size)
                probe[f"{index} {high} {shapes}"] = sample_losses[:1]
    return probe


def _sample_shape(slot: InputSpec) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(slot.info.shape) if axis != slot.batch_axis)


def _fixed_input(slot: InputSpec, low: float, high: float, offset: int = 0) -> Array:
    """Return an array for that input whose first sample is the same at every batch size."""
    if slot.info.dtype.kind == "f" and slot.index_limit is None:
        fractions = (np.arange(offset, offset + _PERIOD) + 1) * _GOLDEN_RATIO % 1
        values = low + (high - low) * fractions
    else:  # It takes class labels, indices or a mask.
        values = np.array([1, 1, 0]) % (slot.index_limit or 2)
    if slot.bounds:
        values = values.clip(*slot.bounds)
    batch_first_shape = batch_first(np.broadcast_to(0, slot.info.shape), slot.batch_axis).shape
    return batch_restored(np.resize(values.astype(slot.info.dtype), batch_first_shape), slot.batch_axis)


def _values_of_first_sample(array: Array, batch_axis: int | None, batch_size: int) -> list[float]:
    """Return evenly spaced values of the first sample, which has several rows if a model folds time into the batch."""
    rows = np.atleast_1d(batch_first(array, batch_axis))
    sample = rows[: max(len(rows) // batch_size, 1)]
    indices = np.linspace(0, sample.size - 1, _SAMPLED_VALUES, dtype=np.int64)
    return [float(value) for value in sample.flat[indices]]
