"""Chooses the batch size at which a model runs fewer samples than its `batch_size`, and weighs any filling.

A model whose batch is a dynamic dimension runs such a short batch as it is. Where it cannot, the batch is filled up to
a size that it can take. The filling gets the sample weight 0, if the loss takes weights. The caller holds the lock.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.interface import Interface, batch_first
from mslite_train.runtime.trainer import Trainer

# Resizing a node and back takes about as long as computing this many numbers of a forward pass.
_RESIZE_COST_PER_NODE = 4096


def interface_for_training(trainer: Trainer, interface: Interface, sample_count: int) -> Interface:
    """Return `interface` at the smallest batch size at which the next step can train that many samples."""
    if sample_count == 1 and lacks_statistics_for_one_sample(trainer, interface):
        sample_count = 2
    return interface.for_samples(sample_count)


def interface_for_eval(trainer: Trainer, interface: Interface, sample_count: int) -> Interface:
    """Return `interface` at the batch size at which eval mode should run that many samples."""
    if interface.is_batch_independent and not trainer.extensions.can_resize_training:
        return interface  # Padding changes no result, and costs less than a rebuild.
    return interface.for_samples(sample_count)


def is_padding_cheaper(trainer: Trainer, interface: Interface, sample_count: int) -> bool:
    """Whether eval mode should pad a last batch after full ones, since two resizes would cost more than they save."""
    file = trainer.file
    saved_numbers = file.forward_size * (interface.batch_size - sample_count) / interface.batch_size
    return interface.is_batch_independent and saved_numbers < _RESIZE_COST_PER_NODE * len(file.graph.nodes)


def shorten_last_prediction(trainer: Trainer, interface: Interface, sample_count: int) -> int:
    """Resize a model that has predicted full batches for a last one, if that pays. Return its batch size."""
    can_shorten = trainer.extensions.can_resize_training and trainer.file.manifest.batch_independent
    if not can_shorten or is_padding_cheaper(trainer, interface, sample_count):
        return interface.batch_size
    last = interface.for_samples(sample_count)
    if not last.takes_same_samples(interface):
        return interface.batch_size
    trainer.resize(last.sized)
    return last.batch_size


def lacks_statistics_for_one_sample(trainer: Trainer, interface: Interface) -> bool:
    """Whether a batch norm would take its statistics from one value per channel, if a short batch had one sample."""
    if not trainer.file.has_training_norms or trainer.state.has_too_few_samples:
        return False
    return trainer.file.has_single_value_norms(interface.for_samples(1).sized)


def filling_random(trainer: Trainer) -> random.Random:
    """Return the generator for the next step's filling. Like dropout, it depends on the run's seed and steps alone."""
    key = trainer.state.mask_key
    return random.Random(f"{key.seed} {key.steps}")


def draw_evenly(generator: random.Random, population: int, count: int) -> list[int]:
    """Return `count` random numbers below `population`, of which none comes twice before all have come once."""
    rounds, rest = divmod(count, population)
    whole_rounds = list(range(population)) * rounds if rounds else []
    return whole_rounds + generator.sample(range(population), rest)


def with_weightless_filling(
    trainer: Trainer, batch: Sequence[Array], interface: Interface, sample_count: int
) -> list[Array]:
    """Return a filled batch with sample weights that give it the loss of its first `sample_count` samples alone.

    `batch` has the graph's inputs, and may go on with each loss term's weights. The session gets inputs for those.
    """
    trainer.enable_sample_weights()
    file, input_count = trainer.file, len(interface.inputs)
    inputs = batch[:input_count]
    shapes = file.sample_weight_shapes(interface.sized)
    weights = [np.array(array) for array in batch[input_count:]] or [np.ones(shape, np.float32) for shape in shapes]
    divisors = trainer.loss_counts.for_batch(inputs, interface.sized)
    real_counts = trainer.loss_counts.for_batch(inputs, interface.sized, sample_count)
    for term, array, divisor, real_count in zip(file.manifest.terms, weights, divisors, real_counts, strict=True):
        by_sample = batch_first(array, term.batch_axis)
        by_sample[len(by_sample) * sample_count // interface.batch_size :] = 0
        if real_count:  # The graph divides by a count that includes the filling.
            by_sample *= divisor / real_count
    return [*inputs, *weights]


class ReadyBatch(NamedTuple):
    """A batch that has the shapes of `interface`. If its filling weighs nothing, `weighed_count` samples precede it."""

    arrays: list[Array]
    interface: Interface
    weighed_count: int | None = None


@contextlib.contextmanager
def ready_for_step(
    trainer: Trainer, batch: list[Array], interface: Interface, sample_count: int
) -> Iterator[ReadyBatch]:
    """Yield a short batch of `step` or `gradients` as the model can train it. It has no samples but its own to fill it.

    Copies of one sample have no variance. So the batch norms use their running statistics for it, if one needs more.
    """
    needs_running_statistics = sample_count == 1 and lacks_statistics_for_one_sample(trainer, interface)
    if not needs_running_statistics:
        yield _filled_from_itself(trainer, batch, interface, sample_count)
        return
    if trainer.state.virtual_batch:
        raise InputError(
            "A batch norm of this model needs more than one value per channel, so a step of a virtual batch takes "
            "at least 2 samples, got 1. Leave this sample out, add it to another batch, or use fit."
        )
    trainer.set_sample_count(1)
    try:
        yield _filled_from_itself(trainer, batch, interface, sample_count)
    finally:
        if not trainer.closed and not trainer.session.damaged_weights:
            trainer.set_sample_count(None)


def _filled_from_itself(trainer: Trainer, batch: list[Array], interface: Interface, sample_count: int) -> ReadyBatch:
    interface = interface_for_training(trainer, interface, sample_count)
    if interface.batch_size == sample_count:
        return ReadyBatch(batch, interface)
    filling = draw_evenly(filling_random(trainer), sample_count, interface.batch_size - sample_count)
    indices = [*range(sample_count), *filling]
    axes = [slot.batch_axis for slot in interface.input_specs]
    axes += [term.batch_axis for term in trainer.file.manifest.terms]
    filled = [array if axis is None else array.take(indices, axis) for array, axis in zip(batch, axes, strict=False)]
    for array, slot in zip(filled, interface.input_specs, strict=False):
        if array.shape != slot.info.shape:
            raise InputError(
                f"This step has to be filled up to {interface.batch_size} samples, and {slot} has not one entry for "
                f"each sample to fill it with. Pass {interface.batch_size} samples."
            )
    if not trainer.file.takes_sample_weights:
        return ReadyBatch(filled, interface)
    return ReadyBatch(with_weightless_filling(trainer, filled, interface, sample_count), interface, sample_count)
