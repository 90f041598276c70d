"""The learning rate of a training run. The caller holds the lock."""

from __future__ import annotations

import math
import weakref
from typing import TYPE_CHECKING

from mslite_train.errors import UnsupportedError
from mslite_train.formats.msfile import Tensor, edits
from mslite_train.formats.msfile.roles import OPTIMIZERS
from mslite_train.runtime.arrays import Array

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer


class Rates:
    """`chosen` is None until a rate is set, since a file may have several rates, or compute its own.

    `scheduled` overrides the optimizer's own rate while a schedule runs, and is no part of the model's state.
    The C API cannot set the rate of an optimizer that is not `steerable`, so such a model is built anew with each.
    `displaced` then has the constants that the schedule's rate has replaced.
    """

    def __init__(self, trainer: Trainer) -> None:
        # A cycle would keep a model's native memory until the garbage collector runs.
        self._trainer: Trainer = weakref.proxy(trainer)
        self.steerable = all(OPTIMIZERS[node.op].steerable for node in trainer.roles.optimizers)
        self.chosen: float | None = None
        self.scheduled: float | None = None
        self.displaced: dict[str, Array] = {}

    def _tensors(self) -> list[Tensor]:
        graph, optimizers = self._trainer.graph, self._trainer.roles.optimizers
        return [graph.tensors[node.inputs[OPTIMIZERS[node.op].rate]] for node in optimizers]

    def _stored(self) -> list[float]:
        """NaN stands for one that the graph computes."""
        tensors, session = self._tensors(), self._trainer.session
        arrays = {t.name: self.displaced.get(t.name, session.constant(t.name)) for t in tensors if t.constant}
        return [float(str(arrays[t.name].flat[0])) if t.constant else math.nan for t in tensors]

    @property
    def are_one(self) -> bool:
        """Whether `own` holds for every optimizer node and every step."""
        rates = [] if self.chosen is not None else self._stored()
        return all(rate == rates[0] for rate in rates)

    @property
    def own(self) -> float:
        """The rate that holds without a schedule."""
        if self.chosen is not None:
            return self.chosen
        if not self._trainer.roles.optimizers:
            raise UnsupportedError("This model updates its weights with plain operators, so it has no learning rate.")
        first = self._stored()[0]
        return self._trainer.session.native.learning_rate if math.isnan(first) else first

    @property
    def current(self) -> float:
        return self.own if self.scheduled is None else self.scheduled

    def choose(self, rate: float) -> None:
        """While a schedule runs, it holds only until the schedule's next rate."""
        trainer = self._trainer
        if self.scheduled is not None:
            self.follow_schedule(rate)
        elif not self.current == self.chosen == rate:
            if self.steerable:
                trainer.session.native.learning_rate = rate
            else:  # The C function would skip this optimizer and report success.
                trainer.restart(edits.with_rate(trainer.snapshot(), rate), 1)
            self.chosen = rate

    def follow_schedule(self, rate: float) -> None:
        """Use that rate until `end_schedule`."""
        if self.current == self.scheduled == rate:
            return
        trainer = self._trainer
        if self.scheduled is None and not self.steerable:
            self.displaced = {t.name: trainer.session.constant(t.name).copy() for t in self._tensors() if t.constant}
        self.scheduled = rate
        if self.steerable:
            trainer.session.native.learning_rate = rate
        else:
            trainer.restart(trainer.snapshot(), 1)

    def end_schedule(self) -> None:
        if self.scheduled is None:
            return
        trainer, self.scheduled = self._trainer, None
        if self.steerable and self.are_one:
            trainer.session.native.learning_rate = self.own
        else:  # Only a new build reads the file's rates again.
            trainer.restart(trainer.snapshot(), trainer.virtual_batch)
        self.displaced = {}
