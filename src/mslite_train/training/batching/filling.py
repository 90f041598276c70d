"""Brings a short batch of `fit` or `evaluate` to a size that the model takes, with other samples of its data if needed.

`runtime/short_batches.py` chooses that size. For training, the caller holds the model's lock.
"""

from __future__ import annotations

import random

import numpy as np

from mslite_train.runtime import short_batches
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.data import Arrays, Batch, Data


def needs_weights_from_the_start(trainer: Trainer, data: Data) -> bool:
    """Whether to give the model inputs for sample weights before the first step, for the sake of a batch's filling."""
    if not trainer.file.takes_sample_weights or not isinstance(data, Arrays):
        return False
    interface = data.interface
    sample_count = len(data.indices) % interface.batch_size
    return sample_count > 0 and _training_interface(trainer, interface, sample_count).batch_size > sample_count


def _training_interface(trainer: Trainer, interface: Interface, sample_count: int) -> Interface:
    resized = short_batches.interface_for_training(trainer, interface, sample_count)
    return resized if resized.takes_same_samples(interface) else interface


def for_training(trainer: Trainer, batch: Batch) -> Batch:
    """Return a short batch as the next step takes it. Filling that has a weight is drawn from all samples alike."""
    interface = _training_interface(trainer, batch.interface, batch.sample_count)
    if interface.batch_size == batch.sample_count:
        return batch._replace(interface=interface)
    generator = short_batches.filling_random(trainer)
    return _filled(batch, interface, generator, avoids_copies=trainer.file.takes_sample_weights)


def for_evaluation(trainer: Trainer, batch: Batch) -> Batch:
    """Return a batch as eval mode takes it. The caller leaves the filling out of the scores."""
    if not batch.pool:
        return batch
    interface = _evaluation_interface(trainer, batch.interface, batch.sample_count, follows_others=batch.pool.size > 0)
    if not interface.takes_same_samples(batch.interface):
        interface = batch.interface
    return _filled(batch, interface, random.Random(0), avoids_copies=True)


def _evaluation_interface(
    trainer: Trainer, interface: Interface, sample_count: int, *, follows_others: bool
) -> Interface:
    terms = trainer.file.manifest.terms
    if any(term.kind == "function" for term in terms):  # It may look across the batch, and would see the filling.
        return interface.for_samples(sample_count)
    if follows_others and short_batches.is_padding_cheaper(trainer, interface, sample_count):
        return interface
    if follows_others and interface.is_batch_independent and any(term.activity for term in terms):
        return interface  # With activity penalties, each size takes a native model of its own.
    return short_batches.interface_for_eval(trainer, interface, sample_count)


def _filled(batch: Batch, interface: Interface, generator: random.Random, *, avoids_copies: bool) -> Batch:
    """Fill the batch up to the size of `interface`. With `avoids_copies`, its own samples come after all others."""
    missing = interface.batch_size - batch.sample_count
    if not missing:
        return batch._replace(interface=interface)
    assert batch.pool
    earlier_count, take_earlier = batch.pool
    if avoids_copies:
        positions = generator.sample(range(earlier_count), min(missing, earlier_count))
        positions += short_batches.draw_evenly(generator, earlier_count + batch.sample_count, missing - len(positions))
    else:
        positions = short_batches.draw_evenly(generator, earlier_count + batch.sample_count, missing)
    earlier = [position for position in positions if position < earlier_count]
    own = [
        *range(batch.sample_count),
        *(position - earlier_count for position in positions if position >= earlier_count),
    ]
    earlier_arrays = take_earlier(earlier, generator) if earlier else []

    # Each array has its batch axis first. Those after the model's inputs are sample weights.
    unbatched = [position for position, slot in enumerate(interface.input_specs) if slot.batch_axis is None]
    arrays = []
    for position, array in enumerate(batch.arrays):
        if position not in unbatched:
            array = np.concatenate([array[own], earlier_arrays[position]]) if earlier else array[own]
        arrays.append(array)
    return batch._replace(arrays=arrays, interface=interface)
