"""Tells when a run has diverged although its numbers are still finite, as a cross-entropy is at weights of any size."""

from __future__ import annotations

import math

import numpy as np

from mslite_train.errors import DivergenceError
from mslite_train.formats.checkpoint.records import EpochLog
from mslite_train.formats.msfile.manifest import BINARY_LOSSES, Manifest
from mslite_train.runtime.trainer import Trainer

# A run has diverged when an epoch's loss and the norm of the weights are more than these multiples of their references.
_MAX_LOSS_GROWTH = 1e4
_MAX_NORM_GROWTH = 3
# A step's loss is ordinary up to this multiple of the reference.
_ORDINARY_LOSS_GROWTH = 10


class RunDivergedError(DivergenceError):
    """The loop's own run has diverged, as opposed to that of a callback which trains another model."""


class DivergenceDetector:
    """Compares each epoch's loss with the run's first, and the norm of the weights with an earlier one.

    A loss also leaps at an outlier, or while batch norms settle, so the weights have to have grown with it. Their
    reference is their norm at the start of the last epoch in which a step had an ordinary loss.
    """

    def __init__(self, trainer: Trainer, history: EpochLog) -> None:
        self._trainer = trainer
        file = trainer.file
        self._trainable_names = [file.graph.tensors[index].name for index in file.roles.trainable]
        self._reference_losses = {name: column[0] for name, column in history.columns.items() if column}
        self._reference_norm = math.nan
        self._norm_at_epoch_start = math.nan
        # A classifier's reference is the loss of its first step. One batch says little about a regression's loss, whose
        # targets may be of any size, so that waits for its first epoch.
        loss_kinds = {term.kind for term in file.manifest.terms}
        self._awaits_first_step = bool(loss_kinds) and loss_kinds <= {"cross_entropy", *BINARY_LOSSES}

    def start_epoch(self) -> None:
        self._norm_at_epoch_start = self._weight_norm()
        if math.isnan(self._reference_norm):
            self._reference_norm = self._norm_at_epoch_start

    def observe(self, loss: float) -> None:
        """Take note of the loss of a step in which a label counted."""
        if self._awaits_first_step:
            self._awaits_first_step = False
            self._reference_losses.setdefault("loss", loss)
        is_reference_older = self._reference_norm != self._norm_at_epoch_start
        if is_reference_older and loss <= _ORDINARY_LOSS_GROWTH * self._loss_scale("loss"):
            self._reference_norm = self._norm_at_epoch_start

    def check_epoch_loss(self, name: str, loss: float) -> None:
        """Raise RunDivergedError if an epoch's "loss" or "val_loss" shows that the run has diverged."""
        reference = self._reference_losses.get(name, math.nan)
        if math.isfinite(reference):
            if loss <= _MAX_LOSS_GROWTH * self._loss_scale(name):
                return
            if self._weight_norm() > _MAX_NORM_GROWTH * self._reference_norm:
                raise RunDivergedError(f"The {name} had gone from {reference:.3g} to {loss:.3g}")
        # There was no reference yet, or the loss has leapt for another reason.
        self._reference_losses[name] = loss

    def _loss_scale(self, name: str) -> float:
        return max(abs(self._reference_losses.get(name, 0)), 1)

    def _weight_norm(self) -> float:
        with self._trainer.lock:
            self._trainer.check_open()
            session = self._trainer.session
            weights = [session.constant(name) for name in self._trainable_names if name in session.constant_names]
            return math.sqrt(sum(float(np.vdot(array, array)) for array in weights))


def explain_divergence(manifest: Manifest, event: str, outcome: str, learning_rate: float | None) -> str:
    """Return the message for a run that has diverged: what happened, what to try, and what became of the model."""
    present = "" if learning_rate is None else f" (now {learning_rate:g})"
    advice = f"Lower the learning rate{present}, warm it up, or scale the inputs and targets to about 1."
    sentences = [event, advice, outcome]
    if any(term.kind == "function" for term in manifest.terms):
        sentences.append("In your own loss, np.sqrt and np.log have no slope at 0: add 1e-12, or use np.linalg.norm.")
    return " ".join(sentences)
