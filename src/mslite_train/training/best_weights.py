"""Keeps the weights of the best epoch for `EarlyStopping`."""

from __future__ import annotations

from collections.abc import Mapping

from mslite_train.formats.checkpoint.records import START_EPOCH, RunRecord
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.callbacks import EarlyStopping
from mslite_train.training.evaluation import Evaluation
from mslite_train.training.storage.state import optimizer_state_names, stored_weight_names


class BestWeights:
    """Tracks which epoch is the best and, with `restore_best_weights`, keeps a copy of its weights.

    `arrays` has that copy by name, in the model file's layout: every weight but those of a frozen base, and with
    `include_start` the optimizer's state too. A resumed run begins with the arrays of its checkpoint.
    """

    def __init__(self, trainer: Trainer, early_stopping: EarlyStopping | None, arrays: dict[str, Array]) -> None:
        self._trainer = trainer
        self._early_stopping = early_stopping
        self.arrays = arrays

    def consider_start(self, record: RunRecord, evaluation: Evaluation | None) -> None:
        """Make the present state the best so far, if it is a candidate and the run is new."""
        early_stopping = self._early_stopping
        if not (early_stopping and early_stopping.include_start and evaluation) or record.start_score is not None:
            return
        record.start_score = evaluation.run()[early_stopping.monitor.removeprefix("val_")]
        self._keep(record, START_EPOCH, early_stopping)

    def update(self, record: RunRecord, logs: Mapping[str, float]) -> None:
        """If the last epoch of `record.history`, with these logs, is the best so far, record it and its weights."""
        early_stopping = self._early_stopping
        if early_stopping is None or early_stopping.monitor not in logs:
            return
        best_value = record.start_score
        if record.best_epoch is not None and record.best_epoch != START_EPOCH:
            best_value = record.history.columns[early_stopping.monitor][record.best_epoch]
        if early_stopping.improves(logs[early_stopping.monitor], best_value):
            self._keep(record, len(record.history) - 1, early_stopping)

    def _keep(self, record: RunRecord, epoch: int, early_stopping: EarlyStopping) -> None:
        trainer = self._trainer
        record.best_epoch = epoch
        record.monitor = early_stopping.monitor
        with trainer.lock:
            names = stored_weight_names(trainer) if early_stopping.restore_best_weights else []
            if early_stopping.include_start:
                names = [*names, *optimizer_state_names(trainer)]
            self.arrays = {name: trainer.session.constant(name).copy() for name in names}

    def restore(self) -> bool:
        """Give the model the best weights if there are any and they are wanted. Return whether it got them."""
        if not (self.arrays and self._early_stopping and self._early_stopping.restore_best_weights):
            return False
        with self._trainer.lock:
            self._trainer.set_constants(self.arrays)
        return True
