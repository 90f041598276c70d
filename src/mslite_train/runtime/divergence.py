"""What a training run does about a loss that is NaN or infinite. The caller holds the model's lock."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from mslite_train.arguments import FLOAT32_MAX
from mslite_train.errors import DivergenceError, UnsupportedError
from mslite_train.formats.msfile.roles import changing_weights
from mslite_train.runtime.arrays import is_finite

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer


def handle_non_finite_loss(trainer: Trainer, loss: float) -> float:
    """Return the loss to report for the step just taken, or raise DivergenceError if that step has done harm."""
    file = trainer.file
    if loss == math.inf and not file.manifest.terms:
        loss = _recompute_loss(trainer)
    if math.isfinite(loss):
        return loss
    trainer.discard_virtual_batch()
    if not _are_finite(trainer, file.updated_names() | file.running_statistic_names()):
        trainer.state.has_diverged = True
        raise DivergenceError(
            f"The loss became {loss}, and this step has spoilt the weights. Open the model again, and lower the "
            "learning rate or scale the inputs and targets to about 1. fit goes back to good weights by itself."
        )
    if trainer.state.virtual_batch:  # Its graph makes no update from such a step.
        raise DivergenceError(
            f"The loss became {loss}. The gradients of this virtual batch were dropped, and the weights are those "
            "of the last update. Lower the learning rate, or scale the inputs and targets to about 1."
        )
    return loss


def check_has_not_diverged(trainer: Trainer, *, for_training: bool) -> None:
    """After a divergence, finite weights let the model predict again. To train, it needs a finite optimizer too."""
    state = trainer.state
    if not state.has_diverged:
        return
    if not _are_finite(trainer, changing_weights(trainer.file.roles)):
        raise DivergenceError(
            "A step has left NaN or infinity in this model's weights. Open the model again, or load good weights."
        )
    state.has_diverged = not _are_finite(trainer, trainer.file.updated_names())
    if state.has_diverged and for_training:
        raise DivergenceError(
            "A step has left NaN or infinity in the optimizer's state, which loading weights does not replace. "
            "Open the model again, and load the weights into that."
        )


def _are_finite(trainer: Trainer, names: Iterable[str]) -> bool:
    session = trainer.session
    return all(is_finite(session.constant(name)) for name in names if name in session.constant_names)


def _recompute_loss(trainer: Trainer) -> float:
    """Compute the last step's loss in NumPy, or return infinity if that is not possible.

    The sparse cross-entropy kernel takes the log of a probability that may have underflowed. Its gradient is right.
    """
    from mslite_train.runtime.loss_function import LossFunction

    file, session = trainer.file, trainer.session
    try:
        function = LossFunction(trainer.snapshot(), file.manifest, file.roles, file.interface)
    except UnsupportedError:
        return math.inf
    outputs = [tensor.read() for tensor in session.predictions]
    loss = function.compute_metrics([*session.inputs[: len(file.graph.inputs)], *outputs])["loss"]
    return loss if abs(loss) <= FLOAT32_MAX else math.inf
