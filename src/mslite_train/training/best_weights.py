"""Keeps the weights of the best epoch for `EarlyStopping`."""

from __future__ import annotations

from collections.abc import Mapping

from mslite_train.formats.checkpoint.records import RunRecord
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.callbacks import EarlyStopping
from mslite_train.training.storage.state import stored_weight_names


class BestWeights:
    """Tracks which epoch is the best and, with `restore_best_weights`, keeps a copy of its weights.

    `arrays` has that copy by name, in the model file's layout: every weight but those of a frozen base. A resumed run
    begins with the arrays of its checkpoint.
    """

    def __init__(self, trainer: Trainer, early_stopping: EarlyStopping | None, arrays: dict[str, Array]) -> None:
        self._trainer = trainer
        self._early_stopping = early_stopping
        self.arrays = arrays

    def update(self, record: RunRecord, logs: Mapping[str, float]) -> None:
        """If the last epoch of `record.history`, with these logs, is the best so far, record it and its weights."""
        early_stopping, trainer = self._early_stopping, self._trainer
        if early_stopping is None or early_stopping.monitor not in logs:
            return
        monitor = early_stopping.monitor
        best_value = None if record.best_epoch is None else record.history.columns[monitor][record.best_epoch]
        if early_stopping.improves(logs[monitor], best_value):
            record.best_epoch = len(record.history) - 1
            record.monitor = monitor
            with trainer.lock:
                names = stored_weight_names(trainer) if early_stopping.restore_best_weights else []
                self.arrays = {name: trainer.session.constant(name).copy() for name in names}

    def restore(self) -> bool:
        """Give the model the best weights if there are any and they are wanted. Return whether it got them."""
        if not (self.arrays and self._early_stopping and self._early_stopping.restore_best_weights):
            return False
        with self._trainer.lock:
            self._trainer.set_constants(self.arrays)
        return True
