"""The training loss of an epoch: for each term, the mean over all that counted."""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.runtime.trainer import Trainer
from mslite_train.training.evaluation import loss_names
from mslite_train.training.record import Record


class EpochLoss:
    """The record has each mean so far, multiplied by its position, and what each term has counted so far."""

    def __init__(self, trainer: Trainer, record: Record) -> None:
        self._trainer, self._record = trainer, record
        self._names = loss_names(trainer) or ["loss"]
        self._terms = trainer.file.manifest.terms if len(self._names) > 1 else ()
        self._values: list[float] = []

    def read_terms(self) -> None:
        """Call while the session has a step's results."""
        if self._terms:
            self._values = [self._trainer.session.train_outputs[term.value].read().item() for term in self._terms]

    def add(self, loss: float, counts: Sequence[float]) -> None:
        """Call before the record's position moves on."""
        record = self._record
        if not self._terms:
            record.loss_sum = self._next_sum("loss", record.loss_sum, loss, counts[0])
            return
        # Penalties weigh the same in every step, and each term's part of the step's loss is replaced.
        record.loss_sum += loss
        for term, name, value, count in zip(self._terms, self._names, self._values, counts, strict=True):
            before = record.term_sums.get(name, 0.0)
            record.term_sums[name] = self._next_sum(name, before, value, count)
            record.loss_sum += term.factor * (record.term_sums[name] - before - value)

    def _next_sum(self, name: str, total: float, value: float, count: float) -> float:
        steps, counts = self._record.position, self._record.term_counts
        # A checkpoint without counts stands for steps that each counted as much as this one.
        counts[name] = counted = counts.get(name, steps * count) + count
        mean = total / steps if steps else 0.0
        share = count / counted if counted else 1 / (steps + 1)
        return (mean + share * (value - mean)) * (steps + 1)

    def means(self) -> dict[str, float]:
        record = self._record
        return {name: total / record.position for name, total in {"loss": record.loss_sum, **record.term_sums}.items()}

    def reset(self) -> None:
        record = self._record
        record.position, record.loss_sum, record.term_sums, record.term_counts = 0, 0.0, {}, {}
