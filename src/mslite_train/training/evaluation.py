"""Loss and accuracy in eval mode, with each sample counted once."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable

from mslite_train.errors import InputTypeError, UnsupportedError
from mslite_train.runtime.stepper import Stepper
from mslite_train.training.data import Arrays, Batch, Data
from mslite_train.training.losses import GraphLoss, LossFunction, Scores, given_loss
from mslite_train.training.progress import Display, Verbosity


def own_loss(model: Stepper, given: LossFunction | None) -> GraphLoss | None:
    """None if the graph's loss is unknown and `given` stands in for it."""
    if given is not None and not callable(given):
        raise InputTypeError(f"loss must be a function of (labels, outputs), got {given!r}.")
    with model._lock:
        model._check_open()
        try:
            return GraphLoss(model)
        except UnsupportedError:
            if given is None:
                raise
            return None


def evaluate(model: Stepper, data: Data, loss: LossFunction | None, verbose: Verbosity = 0) -> Scores:
    with contextlib.closing(Display(verbose)) as display:
        display.start("Evaluation", 0, data.steps)
        scores = _scores(model, data, loss, display)
        display.finish(scores)
    return scores


def _scores(model: Stepper, data: Data, loss: LossFunction | None, display: Display) -> Scores:
    own = own_loss(model, loss)
    totals, count = defaultdict[str, float](float), 0
    # A loader may use the model from a thread of its own, so it is never waited for under the lock.
    groups: Iterable[Iterable[Batch]] = [data.batches()] if isinstance(data, Arrays) else zip(data.batches())
    for group in groups:
        with model._lock:
            model._check_open()
            with model._trainer.bystander(exporting=False) as session:
                for batch in group:
                    for target, array in zip(session.inputs, batch.arrays, strict=True):
                        target[...] = array
                    session.native.run_step()
                    outputs = [tensor.read() for tensor in session.predictions]
                    sums = own(batch, outputs) if own else {}
                    if loss:
                        sums["loss"] = given_loss(model, loss, batch, outputs)
                    count += batch.count
                    for name, value in sums.items():
                        totals[name] += value
                    display.step(totals["loss"] / count)
    return {name: total / count for name, total in totals.items()}
