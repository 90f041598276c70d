"""Switches virtual batches on and off: gradient accumulation, in which several steps make one update.

`accumulating_graph.py` has the arithmetic. The caller holds the model's lock.
"""

from __future__ import annotations

from mslite_train.arguments import format_items
from mslite_train.errors import Option, UnsupportedError
from mslite_train.formats.msfile.roles import OPTIMIZERS
from mslite_train.runtime.learning_rate import has_one_learning_rate
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer
from mslite_train.runtime.virtual_batch import VirtualBatch


def set_virtual_batch_size(trainer: Trainer, size: int) -> None:
    """Make one update every `size` steps. Gradients that are pending are applied first."""
    state = trainer.state
    if size > 1:
        check_can_accumulate(trainer)
    trainer.finish_virtual_batch()
    if size == state.virtual_batch_size:
        return
    if state.virtual_batch and size > 1:  # The graph is the same for any number of steps.
        state.virtual_batch.size = size
        return
    old_settings = state.virtual_batch, state.uses_sample_weights
    state.virtual_batch = None
    if size > 1:
        state.virtual_batch = VirtualBatch(size, keeps_all_steps=_may_have_to_repeat_steps(trainer))
        state.uses_sample_weights |= state.virtual_batch.keeps_all_steps
    try:
        trainer.rebuild(trainer.snapshot())
    except BaseException:
        state.virtual_batch, state.uses_sample_weights = old_settings
        raise


def _may_have_to_repeat_steps(trainer: Trainer) -> bool:
    """One weight for each step cannot suit a loss of several means whose counts vary in different ways."""
    file = trainer.file
    return trainer.loss_counts.can_vary and (len(file.manifest.terms) > 1 or file.has_activity_penalty)


def check_can_accumulate(trainer: Trainer) -> None:
    _check_optimizers_can_accumulate(trainer.file)
    if not has_one_learning_rate(trainer):
        raise UnsupportedError(
            "This model has several learning rates or computes its own, and virtual batches need one for all "
            f"parameters. Set {Option.SET_LEARNING_RATE} first."
        )
    if outputs := trainer.loss_counts.unknown_outputs:
        raise UnsupportedError(
            f"The mask of {format_items(outputs)} depends on what trains, so steps cannot be weighed as one "
            "batch would. Mask the model's inputs, or use a larger batch size in place of accumulation."
        )


def _check_optimizers_can_accumulate(file: ModelFile) -> None:
    supported = {node.inputs[0] for node in file.roles.optimizers if OPTIMIZERS[node.op].obeys_c_api}
    if unsupported := sorted(file.roles.trainable - supported):
        raise UnsupportedError(
            "There are virtual batches only for SGD, Momentum and Adam, "
            f"and {file.graph.tensors[unsupported[0]].name!r} has another optimizer."
        )
