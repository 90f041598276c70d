"""Reads and sets the learning rate of a training run. The caller holds the model's lock.

The C API cannot set the learning rate of every optimizer. A model with such an optimizer is rebuilt for each new one.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from mslite_train.errors import UnsupportedError
from mslite_train.formats.msfile import Node, Tensor, edits
from mslite_train.formats.msfile.roles import OPTIMIZERS

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer


def current_learning_rate(trainer: Trainer) -> float:
    scheduled = trainer.state.scheduled_learning_rate
    return unscheduled_learning_rate(trainer) if scheduled is None else scheduled


def unscheduled_learning_rate(trainer: Trainer) -> float:
    """Return the learning rate that holds without a schedule: the chosen one, or else the first optimizer node's."""
    if trainer.state.chosen_learning_rate is not None:
        return trainer.state.chosen_learning_rate
    optimizers = trainer.file.roles.optimizers
    if not optimizers:
        raise UnsupportedError("This model updates its weights with plain operators, so it has no learning rate.")
    stored = _stored_learning_rate(trainer, optimizers[0])
    return trainer.session.native.learning_rate if math.isnan(stored) else stored


def has_one_learning_rate(trainer: Trainer) -> bool:
    """Whether the unscheduled learning rate holds for every optimizer node and every step."""
    if trainer.state.chosen_learning_rate is not None:
        return True
    stored = [_stored_learning_rate(trainer, node) for node in trainer.file.roles.optimizers]
    return all(learning_rate == stored[0] for learning_rate in stored)


def set_learning_rate(trainer: Trainer, learning_rate: float) -> None:
    """Choose a learning rate. While a schedule runs, it holds only until the schedule's next one."""
    state = trainer.state
    if state.scheduled_learning_rate is not None:
        set_scheduled_learning_rate(trainer, learning_rate)
    elif not current_learning_rate(trainer) == state.chosen_learning_rate == learning_rate:
        if trainer.file.has_settable_learning_rate:
            trainer.session.native.learning_rate = learning_rate
        else:
            trainer.rebuild(edits.with_learning_rate(trainer.snapshot(), learning_rate))
        state.chosen_learning_rate = learning_rate


def set_scheduled_learning_rate(trainer: Trainer, learning_rate: float) -> None:
    """Use that learning rate until the next call, or until `end_schedule`."""
    state, file = trainer.state, trainer.file
    if current_learning_rate(trainer) == state.scheduled_learning_rate == learning_rate:
        return
    if state.scheduled_learning_rate is None and not file.has_settable_learning_rate:
        tensors = [_learning_rate_tensor(trainer, node) for node in file.roles.optimizers]
        state.replaced_learning_rates = {
            tensor.name: trainer.session.constant(tensor.name).copy() for tensor in tensors if tensor.is_constant
        }
    state.scheduled_learning_rate = learning_rate
    if file.has_settable_learning_rate:
        trainer.session.native.learning_rate = learning_rate
    else:
        trainer.rebuild(trainer.snapshot())


def end_schedule(trainer: Trainer) -> None:
    state = trainer.state
    if state.scheduled_learning_rate is None:
        return
    state.scheduled_learning_rate = None
    if trainer.file.has_settable_learning_rate and has_one_learning_rate(trainer):
        trainer.session.native.learning_rate = unscheduled_learning_rate(trainer)
    else:  # Only a new build reads the file's learning rates again.
        trainer.rebuild(trainer.snapshot())
    state.replaced_learning_rates = {}


def _learning_rate_tensor(trainer: Trainer, optimizer: Node) -> Tensor:
    return trainer.file.graph.tensors[optimizer.inputs[OPTIMIZERS[optimizer.op].learning_rate]]


def _stored_learning_rate(trainer: Trainer, optimizer: Node) -> float:
    """Return the file's learning rate for that node, or NaN if the graph computes it."""
    tensor = _learning_rate_tensor(trainer, optimizer)
    if not tensor.is_constant:
        return math.nan
    replaced = trainer.state.replaced_learning_rates.get(tensor.name)
    array = trainer.session.fixed_size_constant(tensor.name) if replaced is None else replaced
    # Going through text gives 0.1 for the float32 that is nearest to it, and not 0.10000000149.
    return float(str(array.flat[0]))
