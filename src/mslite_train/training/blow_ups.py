"""Tells when a run has diverged although its numbers are finite, as a cross-entropy is under weights of any size."""

from __future__ import annotations

import math

import numpy as np

from mslite_train.formats.msfile.manifest import BINARY
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.history import Figures

_MOST_LOSS_GROWTH = 1e4
_USUAL_LOSS_GROWTH = 10
_MOST_WEIGHT_GROWTH = 3


class BlowUps:
    """A loss also leaps at an outlier, or while batch norms settle. So the weights have to have grown with it.

    They are compared with those at the start of the last epoch in which a step had a usual loss.
    """

    def __init__(self, trainer: Trainer, history: Figures) -> None:
        self._trainer = trainer
        self._names = [trainer.file.graph.tensors[index].name for index in trainer.file.roles.trainable]
        self._usual_losses = {name: column[0] for name, column in history.columns.items() if column}
        self._usual_norm = self._epoch_norm = math.nan
        # One batch says little about a regression's loss, since its targets may be of any size.
        kinds = {term.kind for term in trainer.file.manifest.terms}
        self._wants_first_loss = bool(kinds) and kinds <= {"cross_entropy", *BINARY}

    def start_epoch(self) -> None:
        self._epoch_norm = self._norm()
        if math.isnan(self._usual_norm):
            self._usual_norm = self._epoch_norm

    def observe(self, loss: float) -> None:
        """Call with the loss of each step in which a label counted. The first is that of the run's first weights."""
        if self._wants_first_loss:
            self._wants_first_loss = False
            self._usual_losses.setdefault("loss", loss)
        if self._usual_norm != self._epoch_norm and loss <= _USUAL_LOSS_GROWTH * self._level("loss"):
            self._usual_norm = self._epoch_norm

    def complaint(self, name: str, loss: float) -> str | None:
        """For an epoch's `loss` or `val_loss`: what has happened to it, if the run has blown up."""
        usual = self._usual_losses.get(name, math.nan)
        if math.isfinite(usual):
            if loss <= _MOST_LOSS_GROWTH * self._level(name):
                return None
            if self._norm() > _MOST_WEIGHT_GROWTH * self._usual_norm:
                return f"The {name} had gone from {usual:.3g} to {loss:.3g}"
        self._usual_losses[name] = loss
        return None

    def _level(self, name: str) -> float:
        return max(abs(self._usual_losses.get(name, 0)), 1)

    def _norm(self) -> float:
        with self._trainer.lock:
            self._trainer.check_open()
            session = self._trainer.session
            weights = (session.constant(name) for name in self._names if name in session.constant_names)
            return math.sqrt(sum(float(np.vdot(array, array)) for array in weights))
