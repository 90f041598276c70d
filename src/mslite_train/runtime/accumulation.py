"""Switches virtual batches on and off: gradient accumulation, in which several steps make one update.

`virtual_batch.py` has the arithmetic. The caller holds the model's lock.
"""

from __future__ import annotations

from mslite_train.arguments import format_items
from mslite_train.errors import Option, UnsupportedError
from mslite_train.formats.msfile.roles import OPTIMIZERS
from mslite_train.runtime.learning_rate import has_one_learning_rate
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer


def set_virtual_batch_size(trainer: Trainer, size: int) -> None:
    """Make one update every `size` steps. Gradients that are pending are applied first."""
    file, state = trainer.file, trainer.state
    if size > 1:
        check_can_accumulate(trainer)
    trainer.finish_virtual_batch()
    if size == state.virtual_batch_size:
        return
    # One weight for each step cannot suit a loss of several means whose counts vary in different ways.
    state.keeps_steps = (
        size > 1 and trainer.loss_counts.can_vary and (len(file.manifest.terms) > 1 or file.has_activity_penalty)
    )
    state.uses_sample_weights |= state.keeps_steps or (size > 1 and _may_need_weightless_filling(trainer))
    trainer.rebuild(trainer.snapshot(), size)


def _may_need_weightless_filling(trainer: Trainer) -> bool:
    """Whether a short step may have to be filled up. Within a virtual batch it is too late to add weights."""
    interface = trainer.file.interface
    if not (interface.has_dynamic_batch and trainer.file.takes_sample_weights):
        return False
    return not trainer.extensions.can_resize_training or interface.for_samples(1).batch_size > 1


def check_can_accumulate(trainer: Trainer) -> None:
    _check_optimizers_can_accumulate(trainer.file)
    if not has_one_learning_rate(trainer):
        raise UnsupportedError(
            "This model has several learning rates or computes its own, and a virtual batch has one for all "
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
            "MindSpore Lite has virtual batches only for SGD, Momentum and Adam, "
            f"and {file.graph.tensors[unsupported[0]].name!r} has another optimizer."
        )
