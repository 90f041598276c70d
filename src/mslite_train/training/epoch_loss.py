"""The training loss of an epoch: for each term of the loss, its mean over all the labels that counted."""

from __future__ import annotations

from collections.abc import Sequence

from mslite_train.formats.checkpoint.records import RunRecord
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime.trainer import Trainer


def loss_names(manifest: Manifest) -> list[str]:
    """Return the name in the logs of each term of the loss. A single term is the "loss" itself."""
    terms = manifest.terms
    return [f"{term.outputs[0]}_loss" if len(terms) > 1 else "loss" for term in terms]


class EpochLoss:
    """Keeps running means in the run's record, so that a checkpoint has them.

    The record has each mean multiplied by the epoch's steps, and how many labels of each term have counted.
    """

    def __init__(self, trainer: Trainer, record: RunRecord) -> None:
        self._trainer = trainer
        self._record = record
        self._names = loss_names(trainer.file.manifest)
        # The terms that are logged beside the loss, which `read_terms` has to read after each step.
        self.terms = trainer.file.manifest.terms if len(self._names) > 1 else ()
        self._term_values: list[float] = []

    def read_terms(self) -> None:
        """Read each term's value. Call it while the session has a step's results."""
        if self.terms:
            outputs = self._trainer.session.train_outputs
            self._term_values = [outputs[term.value].read().item() for term in self.terms]

    def add_step(self, loss: float, label_counts: Sequence[float]) -> None:
        """Count one more step of the epoch. `label_counts` has what each term has divided its sum by."""
        record = self._record
        if self.terms:
            # `loss` is the regularizers' penalties, which weigh the same in every step, plus each term times its
            # factor. Add all of it, and then exchange each term's plain value for its count-weighted share.
            record.loss_sum += loss
            for term, name, value, count in zip(self.terms, self._names, self._term_values, label_counts, strict=True):
                previous_sum = record.term_sums.get(name, 0.0)
                record.term_sums[name] = self._next_sum(name, previous_sum, value, count)
                weighted_value = record.term_sums[name] - previous_sum
                record.loss_sum += term.factor * (weighted_value - value)
        else:
            record.loss_sum = self._next_sum("loss", record.loss_sum, loss, label_counts[0])
        record.epoch_steps += 1

    def _next_sum(self, name: str, previous_sum: float, value: float, count: float) -> float:
        """Add a step's `value`, which is a mean over `count` labels, and return the new mean times the new steps."""
        steps, term_counts = self._record.epoch_steps, self._record.term_counts
        # A checkpoint without counts stands for steps that each counted as much as this one.
        total_count = term_counts.get(name, steps * count) + count
        term_counts[name] = total_count
        mean = previous_sum / steps if steps else 0.0
        share = count / total_count if total_count else 1 / (steps + 1)
        return (mean + share * (value - mean)) * (steps + 1)

    def means(self) -> dict[str, float]:
        record = self._record
        sums = {"loss": record.loss_sum, **record.term_sums}
        return {name: total / record.epoch_steps for name, total in sums.items()}

    def reset(self) -> None:
        record = self._record
        record.epoch_steps = 0
        record.loss_sum = 0.0
        record.term_sums = {}
        record.term_counts = {}
