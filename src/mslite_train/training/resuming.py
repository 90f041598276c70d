"""Whether a call of `fit` goes on with the run in its checkpoint, or starts another."""

from __future__ import annotations

import os
import warnings

import numpy as np

from mslite_train.errors import CheckpointError
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import checkpoint
from mslite_train.training.checkpoint import Record
from mslite_train.training.data import Stream
from mslite_train.training.fingerprint import epoch_sum, fingerprint, is_complete
from mslite_train.training.plan import Plan, check_writable

_NEW_RUN = 'Pass resume="weights" to start a new run from its weights, or resume=False to start over.'


def is_finished(record: Record, plan: Plan) -> bool:
    stopping = plan.hooks.early_stopping
    last = plan.epochs
    if stopping and record.best_epoch is not None and record.monitor == stopping.monitor:
        last = min(last, record.best_epoch + 1 + max(stopping.patience, 1))
    return len(record.history) >= last


def _seed(trainer: Trainer, plan: Plan) -> int:
    if plan.seed is None and trainer.seed is not None:  # Each call of fit gets an order of its own.
        return int(np.random.SeedSequence([trainer.seed, trainer.mask_key.steps]).generate_state(1)[0])
    return int(np.random.randint(2**31) if plan.seed is None else plan.seed)


def starting_point(trainer: Trainer, plan: Plan) -> tuple[Record, dict[str, Array], list[Array]]:
    """The record, the best weights and what the metrics have seen. The model is changed only if nothing is refused."""
    path = plan.checkpoint
    record = Record(data=fingerprint(plan.data) if path else "", seed=_seed(trainer, plan))
    best, seen = dict[str, Array](), list[Array]()
    if path and plan.resume and os.path.exists(path):
        with checkpoint.opened(path, trainer) as saved:
            record, best = _resumed(saved, plan, path, record)
            seen = saved.seen() if record is saved.record else []
    elif path:
        check_writable(path)
    size = trainer.interface.batch_size
    if record.position and record.batch_size not in (None, size):  # It goes on at the same sample, or just before.
        position = record.position * (record.batch_size or size) // size
        record.term_sums = {name: total / record.position * position for name, total in record.term_sums.items()}
        record.position, record.loss_sum = position, record.loss_sum / record.position * position
        seen = []
    with trainer.held():
        trainer.seed_masks(trainer.mask_key if plan.seed is None else MaskKey(record.seed, record.steps))
    return record, best, seen


def _resumed(saved: checkpoint.Checkpoint, plan: Plan, path: str, fresh: Record) -> tuple[Record, dict[str, Array]]:
    record, finished = saved.record, is_finished(saved.record, plan)
    if plan.resume == "weights" and (finished or record.data != fresh.data):
        check_writable(path)
        saved.restore_weights()
        return fresh, {}
    if record.data != fresh.data:
        raise _other_data(path, f"{record.data}, and this is {fresh.data}")
    if finished:
        _check_nothing_is_new(plan, path, record)
    else:
        check_writable(path)
    plan.hooks.restore(record.callbacks)
    saved.restore()
    if plan.seed is not None:
        record.seed = fresh.seed
    if plan.hooks.early_stopping and plan.hooks.early_stopping.monitor == record.monitor:
        return record, saved.best()
    record.best_epoch = record.monitor = None
    return record, {}


def _other_data(path: str, detail: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint {path} is of a run on other data: that was {detail}. {_NEW_RUN}")


def _check_nothing_is_new(plan: Plan, path: str, record: Record) -> None:
    """Nothing is about to be trained, so a fingerprint that may have missed something is not enough."""
    data = plan.data
    if is_complete(data):
        return
    if isinstance(data, Stream) and record.sample_sum is not None:
        if (found := epoch_sum(data)) == record.sample_sum:
            return
        # A loader that augments, or drops a last batch, never gives the same samples twice.
        if data.one_shot or epoch_sum(data) == found:
            raise _other_data(path, f"{record.data} too, but with other samples")
    _warn_of_no_training(path, depth=8)


def may_be_new(plan: Plan, record: Record) -> bool:
    """Whether a loader that has just been read to its end may hold other samples than the run's."""
    data = plan.data
    if not isinstance(data, Stream) or is_complete(data):
        return False
    if data.one_shot:  # It cannot be read again, to compare or to train.
        _warn_of_no_training(plan.checkpoint, depth=6)
        return False
    return record.sample_sum is None or epoch_sum(data) != record.sample_sum


def _warn_of_no_training(path: str | None, *, depth: int) -> None:
    warnings.warn(
        f"The run in {path} is finished, so nothing was trained. Whether the data is new could not be checked in "
        f"full. {_NEW_RUN}",
        stacklevel=depth,
    )
