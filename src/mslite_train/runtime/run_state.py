"""The state of a training run that is neither in the model's file nor in the native model's memory.

A `Trainer` changes it, and sets each session that it builds up from it.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mslite_train.errors import InputError
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.virtual_batch import VirtualBatch


@dataclass(slots=True)
class RunState:
    # The seed that the model was opened with, if any.
    seed: int | None
    # The seed and the step count that the next dropout masks depend on.
    mask_key: MaskKey
    # Until this is set, the library draws its own sequence of masks, and `mask_key` only counts the steps.
    is_dropout_seeded: bool = False

    # This is None until a learning rate is set, since a file may have several, or compute its own.
    chosen_learning_rate: float | None = None
    # This overrides the other while a schedule runs, and is never saved with the model.
    scheduled_learning_rate: float | None = None
    # The file's learning rate constants, by name, while a session is built with a scheduled rate in their place.
    replaced_learning_rates: dict[str, Array] = field(default_factory=dict)

    # This is None while every step makes an update.
    virtual_batch: VirtualBatch | None = None

    # Whether the session has inputs for sample weights, which it gets when the first are given.
    uses_sample_weights: bool = False
    # Whether the data is too little for batch norms to estimate statistics, so that they use their running ones.
    has_too_few_samples: bool = False
    feature_cache_bytes: int = 0
    has_checked_first_batch: bool = False
    # Whether `fit` may adapt Normalization layers. A federated client's would then differ from all others'.
    adapts_normalizations: bool = True
    # Whether a step has left NaN or infinity in the weights or in the optimizer's state.
    has_diverged: bool = False
    # The outputs whose class names come from `set_class_names`, and not from a file.
    outputs_named_by_user: set[str] = field(default_factory=set)

    @property
    def virtual_batch_size(self) -> int:
        """The number of steps that make one update."""
        return self.virtual_batch.size if self.virtual_batch else 1

    @property
    def pending_steps(self) -> int:
        """The number of steps of a virtual batch whose update is still to come."""
        return self.virtual_batch.pending_steps if self.virtual_batch else 0

    def check_no_steps_are_pending(self, call: str) -> None:
        if self.pending_steps:
            size = self.virtual_batch_size
            raise InputError(
                f"{call} would lose the gradients of {self.pending_steps} of the {size} steps of a virtual "
                f"batch. Call it after the last, or apply them first with set_virtual_batch({size})."
            )
