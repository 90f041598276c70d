"""Whether a call of `fit` goes on with the run in its checkpoint, starts another, or is refused."""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.errors import CheckpointError, Error
from mslite_train.runtime import class_names
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.learning_rate import current_learning_rate, set_learning_rate
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import check_writable
from mslite_train.training import bases, checkpoint, identity, old_state, probes, state
from mslite_train.training.checkpoint import Checkpoint
from mslite_train.training.checkpoint_lock import locked
from mslite_train.training.data import Data, Stream
from mslite_train.training.fingerprint import (
    OtherSamplesError,
    TalliedStream,
    Tally,
    compared,
    fingerprint,
    is_loader,
    is_split,
    validation_fingerprint,
)
from mslite_train.training.plan import Plan
from mslite_train.training.record import Origin, Record
from mslite_train.training.schedules import rate_at

_NEW_RUN = 'Pass resume="weights" to start a new run from its weights, or resume=False to start over.'
_MOST_STARTS = 32
# For each model: digests of the weights that its last checkpoint began from, and of those that the call left it with.
_last_calls = weakref.WeakKeyDictionary[Trainer, tuple[str | None, str]]()


def _last_epoch(record: Record, plan: Plan) -> int:
    stopping = plan.hooks.early_stopping
    last = plan.epochs
    if stopping and record.best_epoch is not None and record.monitor == stopping.monitor:
        last = min(last, record.best_epoch + 1 + max(stopping.patience, 1))
    return last


def is_finished(record: Record, plan: Plan) -> bool:
    return len(record.history) >= _last_epoch(record, plan)


def _is_past(record: Record, plan: Plan) -> bool:
    """Whether the run has gone beyond the call's epochs, as for the first stage of a script that is run again."""
    return (len(record.history), record.position) > (_last_epoch(record, plan), 0)


@dataclass(frozen=True)
class Start:
    """A run that is about to begin or to go on. `record` is that of `saved` if it goes on."""

    trainer: Trainer
    plan: Plan
    record: Record
    saved: Checkpoint | None = None

    def apply(self) -> tuple[Record, dict[str, Array], list[Array]]:
        """Changes the model. Gives the record, the best weights and what the metrics have seen."""
        trainer, plan, record, saved = self.trainer, self.plan, self.record, self.saved
        best, seen = dict[str, Array](), list[Array]()
        given_names = class_names.given_names(trainer)
        if saved and record is saved.record:
            plan.hooks.restore(record.callbacks)
            if plan.hooks.early_stopping and plan.hooks.early_stopping.monitor == record.monitor:
                best = saved.best()
            else:
                record.best_epoch = record.monitor = None
            seen = [] if _has_other_batch_size(record, trainer) else saved.seen()
            saved.restore()
            _move_to_batch_size(record, trainer)
        elif saved:
            saved.restore_weights()
        if saved:
            saved.close()
        with trainer.locked():
            class_names.set_names(trainer, given_names)
            if record.rate is not None and record.rate != current_learning_rate(trainer):
                set_learning_rate(trainer, record.rate)
            trainer.seed_dropout(trainer.state.mask_key if plan.seed is None else MaskKey(record.seed, record.steps))
        return record, best, seen


def _has_other_batch_size(record: Record, trainer: Trainer) -> bool:
    return bool(record.position) and record.batch_size not in (None, trainer.file.interface.batch_size)


def _move_to_batch_size(record: Record, trainer: Trainer) -> None:
    """The epoch goes on at the same sample, or just before it."""
    if record.batch_size and _has_other_batch_size(record, trainer):
        position = record.position * record.batch_size // trainer.file.interface.batch_size
        record.term_sums = {name: total / record.position * position for name, total in record.term_sums.items()}
        record.term_counts = record.term_counts if position else {}
        record.position, record.loss_sum = position, record.loss_sum / record.position * position


@contextlib.contextmanager
def claimed(trainer: Trainer, plan: Plan) -> Iterator[Start]:
    """Holds the checkpoint for one call of `fit`. Nothing is changed before `Start.apply`."""
    with trainer.locked():
        rate = current_learning_rate(trainer) if trainer.file.roles.optimizers else None
    fresh, path = Record(_seed(trainer, plan), given_rate=rate, rate=rate), plan.checkpoint
    if path is None:
        yield Start(trainer, plan, fresh)
        return
    with locked(path), contextlib.ExitStack() as files:
        fresh.origin = _origin(trainer, plan)
        if plan.resume and os.path.exists(path):
            start = _decided(Start(trainer, plan, fresh), files.enter_context(checkpoint.opened(path, trainer)), path)
        else:
            start = Start(trainer, plan, fresh)
        if not is_finished(start.record, plan):
            check_writable(path)
        try:
            yield replace(start, plan=_tallied(start.plan, start.record.origin))
        except OtherSamplesError:
            raise CheckpointError(
                f"The checkpoint {path} is of a run on other data: the generator does not begin with the samples "
                "that the run has had. The model has the run's weights now. To train on, pass resume='weights'."
            ) from None
        finally:
            _note_call(start)


def _note_call(start: Start) -> None:
    """After a stage that the run has left behind, the script has not seen the run's last learning rate."""
    trainer = start.trainer
    _last_calls.pop(trainer, None)
    if not _is_past(start.record, start.plan):
        with contextlib.suppress(Error), trainer.locked():  # A callback may have closed the model.
            _last_calls[trainer] = start.record.origin.first_start, identity.weights_digest(trainer)


def _seed(trainer: Trainer, plan: Plan) -> int:
    if plan.seed is None and trainer.state.seed is not None:  # Each call of fit gets an order of its own.
        return int(np.random.SeedSequence([trainer.state.seed, trainer.state.mask_key.steps]).generate_state(1)[0])
    return int(np.random.randint(2**31) if plan.seed is None else plan.seed)


def _origin(trainer: Trainer, plan: Plan) -> Origin:
    data, validation = fingerprint(plan.data), validation_fingerprint(plan.data, plan.validation)
    with trainer.locked():
        return Origin(
            data=data,
            validation=validation,
            network=identity.network_identity(trainer),
            training=identity.training_identity(trainer),
            settings=identity.settings_identity(trainer),
            base=bases.base_record(trainer, set(state.state_names(trainer))),
            objective=identity.objective_of(trainer, plan.class_weight),
            starts={identity.weights_digest(trainer): probes.network_probe(trainer)},
        )


def _tallied(plan: Plan, origin: Origin) -> Plan:
    def tallied(data: Data, tally: Tally) -> Data:
        return TalliedStream(**vars(data), tally=tally) if is_loader(data) else data

    validation = plan.validation and tallied(plan.validation, origin.validation_tally)
    return replace(plan, data=tallied(plan.data, origin.tally), validation=validation)


def _decided(new: Start, saved: Checkpoint, path: str) -> Start:
    """`new` is the run that the call would be without a checkpoint."""
    trainer, plan, fresh, record = new.trainer, new.plan, new.record, saved.record
    is_same_object = _last_calls.get(trainer) == (record.origin.first_start, fresh.origin.first_start)
    if not (record.origin.is_old or is_same_object):
        _check_is_its_model(fresh.origin, saved, path)
    starts = [*(record.origin.starts | fresh.origin.starts).items()]
    fresh.origin.starts = dict(starts[:1] + starts[1:][1 - _MOST_STARTS :])
    finished = is_finished(record, plan)
    # A generator would show that it is of another run only when its first samples are gone.
    is_generator = isinstance(plan.data, Stream) and plan.data.one_shot
    if plan.resume == "weights" and (finished or is_generator):
        return replace(new, saved=saved)
    own_plan, origin = _with_its_split(plan, fresh.origin, record.origin)
    difference = saved.other_training or _other_run(own_plan, origin, record.origin, finished=finished)
    if difference and plan.resume == "weights":
        return replace(new, saved=saved)
    if difference:
        raise CheckpointError(f"The checkpoint {path} is of a run with {difference}. {_NEW_RUN}")
    if finished and not _is_past(record, plan):
        _check_has_its_settings(new, record, path)
    _choose_rate(record, new, path, is_same_object=is_same_object)
    record.origin = replace(origin, tally=record.origin.tally, validation_tally=record.origin.validation_tally)
    record.seed = record.seed if plan.seed is None else fresh.seed
    return Start(trainer, own_plan, record, saved)


def _check_is_its_model(present: Origin, saved: Checkpoint, path: str) -> None:
    """The model must have weights from which the run began or was resumed, or those that the run has reached."""
    ((digest, probe),), starts = present.starts.items(), saved.record.origin.starts
    if digest in starts:
        if not probes.differ(probe, starts[digest], probes.NETWORK_TOLERANCE):
            return
        difference = "with the same starting weights and other layers"
    elif any(digest == saved.weights_digest(best=best) for best in (False, True)):
        return
    else:
        difference = "which started from other weights"
    raise CheckpointError(
        f"The checkpoint {path} belongs to another model, {difference}. It is untouched. Name another file, or pass "
        "resume=False to replace it. To give this model's weights up for the checkpoint's, call load_weights first."
    )


def _with_its_split(plan: Plan, present: Origin, stored: Origin) -> tuple[Plan, Origin]:
    """A run that an earlier release began keeps the rows that it has held out so far."""
    if not (stored.holds_out_last_rows and is_split(plan.data, plan.validation)):
        return plan, present
    plan = plan.with_last_rows_held_out()
    validation = validation_fingerprint(plan.data, plan.validation)
    return plan, replace(present, data=fingerprint(plan.data), validation=validation, holds_out_last_rows=True)


def _other_run(plan: Plan, present: Origin, stored: Origin, *, finished: bool) -> str | None:
    """The words for what tells the stored run from the present one."""
    if stored.objective and present.objective and (difference := stored.objective.difference(present.objective)):
        return difference
    data = fingerprint(plan.data, old_state.FINGERPRINT_BYTES) if stored.is_old else present.data
    if stored.data != data:
        return f"other data: that was {stored.data}, and this is {data}"
    if stored.validation not in (None, present.validation):
        return f"other validation data: that was {stored.validation}, and this is {present.validation}"
    return _other_samples("data", plan.data, stored.tally, finished=finished) or _other_samples(
        "validation data", None if stored.is_old else plan.validation, stored.validation_tally, finished=finished
    )


def _other_samples(name: str, data: Data | None, stored: Tally, *, finished: bool) -> str | None:
    """A finished run would train nothing, so there the samples have to be the same for certain."""
    if not (isinstance(data, Stream) and is_loader(data)):
        return None
    if data.one_shot and not finished:  # It is compared as its batches are skipped.
        return None
    is_same = compared(data, stored)
    if is_same is False:
        return f"other {name}: this loader gives other samples"
    if is_same is None and finished:
        return (
            f"{name} that cannot be confirmed, since this loader's samples change from one epoch to the next. "
            "The run is finished, and load_weights takes its result"
        )
    return None


def _check_has_its_settings(new: Start, record: Record, path: str) -> None:
    """A finished run would train nothing, so it must not pass for one with other settings."""
    difference = identity.first_difference(record.origin.settings, new.record.origin.settings)
    if not difference and _had_another_schedule(new, record):
        difference = "another schedule"
    if difference:
        raise CheckpointError(
            f"The run in {path} is finished, with {difference}, so nothing would be trained. "
            f"Pass more epochs to go on with this call's settings. {_NEW_RUN}"
        )


def _had_another_schedule(new: Start, record: Record) -> bool:
    """The last rate of the run tells, unless a callback or the schedule's own state may have had a say in it."""
    plan, used = new.plan, record.history.columns.get("learning_rate")
    if not (plan.schedule and used) or record.origin.is_old or record.callbacks or any(plan.hooks.at.values()):
        return False
    last_update = range(max(record.steps - (plan.accumulate or new.trainer.state.virtual_batch_size), 0), record.steps)
    return not any(_is_same_rate(rate_at(plan.schedule, step), used[-1]) for step in last_update)


def _choose_rate(record: Record, new: Start, path: str, *, is_same_object: bool) -> None:
    """What callbacks have made of the script's learning rate holds, unless the script has changed it since."""
    rate = new.record.rate
    if rate is None or _is_same_rate(rate, record.rate):
        record.rate = rate
        return
    # An earlier release stored a schedule's last rate in place of the model's own.
    was_scheduled = record.origin.is_old and new.plan.schedule is not None
    if _is_same_rate(rate, record.given_rate) and not (is_same_object or was_scheduled):
        return
    if is_finished(record, new.plan) and not (record.origin.is_old or _is_earlier_stage(record, new.plan, rate)):
        raise CheckpointError(
            f"The run in {path} is finished, at the learning rate {record.given_rate:g}, so nothing would be trained "
            f"at {rate:g}. Pass more epochs to go on at that rate. {_NEW_RUN}"
        )
    record.given_rate = record.rate = rate


def _is_earlier_stage(record: Record, plan: Plan, rate: float) -> bool:
    """Whether the run has had the call's epochs at this rate, before the script gave it another."""
    used = record.history.columns.get("learning_rate", ())[: plan.epochs]
    return _is_past(record, plan) and (plan.schedule is not None or any(_is_same_rate(rate, each) for each in used))


def _is_same_rate(rate: float, other: float | None) -> bool:
    """A saved model has its rate as float32."""
    return other is not None and math.isclose(rate, other, rel_tol=1e-6)
