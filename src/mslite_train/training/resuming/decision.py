"""Decides whether a call of `fit` goes on with the run in its checkpoint, starts a new one, or is refused.

docs/reference/checkpoints.md has these rules as tables. In this module `stored` is what the checkpoint says, and
`present` or `new_record` what the call would record without a checkpoint.
"""

from __future__ import annotations

import math

from msgspec.structs import replace

from mslite_train.errors import CheckpointError, Option
from mslite_train.formats.checkpoint.records import LoaderChecksum, RunIdentity, RunRecord
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.batching.data import Data, Stream
from mslite_train.training.plan import Plan
from mslite_train.training.resuming import fingerprint
from mslite_train.training.schedules import learning_rate_at
from mslite_train.training.storage import identity, probes
from mslite_train.training.storage.checkpoint import Checkpoint

_RECENT_STARTS = 31  # A record keeps the starting weights of its first call of fit, and of this many recent ones.


def choose_run(
    trainer: Trainer, plan: Plan, new_record: RunRecord, saved: Checkpoint, *, is_same_object: bool
) -> tuple[Plan, RunRecord]:
    """Return the plan and the record to train with, or raise CheckpointError.

    The record is the checkpoint's if its run goes on, and `new_record` if a new run starts from its weights.
    `is_same_object` says that this very model has trained that run, and still has the weights that it ended with.
    """
    record, stored = saved.record, saved.record.identity
    if stored.starts and not is_same_object:
        _check_starting_weights(plan, new_record.identity, saved)
    first_start, *later_starts = (stored.starts | new_record.identity.starts).items()
    new_record.identity.starts = dict([first_start, *later_starts[-_RECENT_STARTS:]])

    is_finished = plan.is_finished(record)
    # A generator would show that it is of another run only when its first samples are gone.
    is_generator = isinstance(plan.data, Stream) and plan.data.is_one_shot
    if plan.resume == "weights" and (is_finished or is_generator):
        return plan, new_record
    resumed_plan, present = _with_stored_reader(trainer, plan, new_record.identity, stored)
    resumed_plan, present = _with_stored_split(resumed_plan, present, stored)
    difference = saved.optimizer_difference or _run_difference(resumed_plan, present, stored, is_finished=is_finished)
    difference = difference or _missing_start(plan, record)
    if difference and plan.resume == "weights":
        return plan, new_record
    if difference:
        raise CheckpointError(f"The checkpoint {plan.checkpoint} is of a run with {difference}. {_new_run_advice()}")

    if is_finished and not plan.is_surpassed(record):
        _check_settings_of_finished_run(trainer, plan, record, present)
    _choose_learning_rate(plan, record, new_record.learning_rate, is_same_object=is_same_object)
    record.identity = replace(
        present, data_checksum=stored.data_checksum, validation_checksum=stored.validation_checksum
    )
    if plan.seed is not None:
        record.shuffle_seed = new_record.shuffle_seed
    return resumed_plan, record


def _new_run_advice() -> str:
    return f"Pass {Option.RESUME_WEIGHTS} to start a new run from its weights, or {Option.RESUME_NEVER} to start over."


# The model and the data


def _check_starting_weights(plan: Plan, present: RunIdentity, saved: Checkpoint) -> None:
    """Raise unless the model has weights from which the run began or was resumed, or those that it has reached."""
    ((digest, probe),) = present.starts.items()
    stored_starts = saved.record.identity.starts
    if digest in stored_starts:
        if not probes.differ(probe, stored_starts[digest], probes.NETWORK_TOLERANCE):
            return
        difference = "with the same starting weights and other layers"
    elif digest == saved.weights_digest(prefer_best=False) or digest == saved.weights_digest(prefer_best=True):
        return
    else:
        difference = "which started from other weights"
    raise CheckpointError(
        f"The checkpoint {plan.checkpoint} belongs to another model, {difference}. It is untouched. "
        f"Name another file, or pass {Option.RESUME_NEVER} to replace it. "
        f"To give this model's weights up for the checkpoint's, load it with {Option.LOAD_WEIGHTS} first."
    )


def _with_stored_reader(
    trainer: Trainer, plan: Plan, present: RunIdentity, stored: RunIdentity
) -> tuple[Plan, RunIdentity]:
    """Return the call's plan and identity, changed so that images are decoded and split as the run has had them."""
    if not fingerprint.is_of_earlier_reader(stored.data_fingerprint, present.data_fingerprint):
        return plan, present
    return _with_fingerprints(plan.as_read_earlier(trainer), present)


def _with_fingerprints(plan: Plan, present: RunIdentity) -> tuple[Plan, RunIdentity]:
    return plan, replace(
        present,
        validation_fingerprint=fingerprint.of_validation_data(plan.data, plan.validation),
        data_fingerprint=fingerprint.of_data(plan.data),
    )


def _with_stored_split(plan: Plan, present: RunIdentity, stored: RunIdentity) -> tuple[Plan, RunIdentity]:
    """Return the call's plan and identity, changed so that `validation_split` holds out what it has so far."""
    if not (stored.holds_out_last_samples and fingerprint.is_split(plan.data, plan.validation)):
        return plan, present
    return _with_fingerprints(plan.with_last_samples_held_out(), replace(present, holds_out_last_samples=True))


def _run_difference(plan: Plan, present: RunIdentity, stored: RunIdentity, *, is_finished: bool) -> str | None:
    """Return the words for how the stored run's objective or data differs from the call's, if it does."""
    if stored.objective and present.objective:
        difference = identity.objective_difference(stored.objective, present.objective)
        if difference:
            return difference
    data_fingerprint = present.data_fingerprint
    if stored.fingerprint_limit:
        data_fingerprint = fingerprint.of_data(plan.data, stored.fingerprint_limit)
    if stored.data_fingerprint != data_fingerprint:
        return f"other data: that was {stored.data_fingerprint}, and this is {data_fingerprint}"
    if stored.validation_fingerprint not in (None, present.validation_fingerprint):
        return (
            f"other validation data: that was {stored.validation_fingerprint}, "
            f"and this is {present.validation_fingerprint}"
        )
    difference = _loader_difference("data", plan.data, stored.data_checksum, is_finished=is_finished)
    if difference or stored.validation_fingerprint is None:
        return difference
    return _loader_difference("validation data", plan.validation, stored.validation_checksum, is_finished=is_finished)


def _missing_start(plan: Plan, record: RunRecord) -> str | None:
    """Return the words for it if early stopping is to count the starting weights, and the run has not kept them."""
    stopping = plan.hooks.early_stopping
    if stopping and stopping.include_start and (record.start_score is None or record.monitor != stopping.monitor):
        return f"no {stopping.monitor} of its starting weights, which {Option.INCLUDE_START} needs"
    return None


def _loader_difference(name: str, data: Data | None, stored: LoaderChecksum, *, is_finished: bool) -> str | None:
    """Return the words for why a loader is not the run's, if it is not."""
    if not (isinstance(data, Stream) and data.is_loader):
        return None
    if data.is_one_shot and not is_finished:  # It is compared as its batches are skipped.
        return None
    is_same = fingerprint.has_same_samples(data, stored)
    if is_same is False:
        return f"other {name}: this loader gives other samples"
    # A finished run would train nothing, so there the samples have to be the same for certain.
    if is_same is None and is_finished:
        return (
            f"{name} that cannot be confirmed, since this loader's samples change from one epoch to the next. "
            "The run is finished, and load_weights takes its result"
        )
    return None


# Settings that may change while a run has steps left


def _check_settings_of_finished_run(trainer: Trainer, plan: Plan, record: RunRecord, present: RunIdentity) -> None:
    """Raise if the call has other settings. It would train nothing, and the old result would pass for theirs."""
    difference = identity.first_difference(record.identity.settings, present.settings)
    if not difference and _had_another_schedule(trainer, plan, record):
        difference = "another schedule"
    if difference:
        raise CheckpointError(
            f"The run in {plan.checkpoint} is finished, with {difference}, so nothing would be trained. "
            f"Pass more epochs to go on with this call's settings. {_new_run_advice()}"
        )


def _had_another_schedule(trainer: Trainer, plan: Plan, record: RunRecord) -> bool:
    """Whether the call's schedule would not have given the run's last learning rate."""
    learning_rates = record.history.columns.get("learning_rate")
    if not (plan.schedule and learning_rates) or not record.identity.knows_own_learning_rate:
        return False
    if record.callback_states or plan.hooks.may_change_model:  # These may have changed the learning rate.
        return False
    if plan.replay is not None:  # A schedule may go by the length of an epoch, which the run's end has changed.
        return False
    steps_per_update = plan.accumulate or trainer.state.virtual_batch_size
    last_update = range(max(record.steps - steps_per_update, 0), record.steps)
    return not any(_is_close(learning_rate_at(plan.schedule, step), learning_rates[-1]) for step in last_update)


def _choose_learning_rate(plan: Plan, record: RunRecord, model_rate: float | None, *, is_same_object: bool) -> None:
    """Set the record's learning rate by one rule: the run's holds, unless the script has chosen another since.

    A script that is merely run again gives a new model the learning rate that it gave before, which is no new choice.
    """
    if model_rate is None or _is_close(model_rate, record.learning_rate):
        record.learning_rate = model_rate
        return
    knows_own_rate = record.identity.knows_own_learning_rate
    has_own_rate = knows_own_rate or plan.schedule is None  # Without a schedule, the last one was the run's own.
    is_script_run_again = not is_same_object and _is_close(model_rate, record.script_learning_rate)
    if is_script_run_again and has_own_rate:
        return
    if plan.is_finished(record) and knows_own_rate and not _is_earlier_stage(plan, record, model_rate):
        raise CheckpointError(
            f"The run in {plan.checkpoint} is finished, at the learning rate {record.script_learning_rate:g}, so "
            f"nothing would be trained at {model_rate:g}. Pass more epochs to go on at that rate. {_new_run_advice()}"
        )
    record.script_learning_rate = record.learning_rate = model_rate


def _is_earlier_stage(plan: Plan, record: RunRecord, learning_rate: float) -> bool:
    """Whether the run has had the call's epochs at this learning rate, before a later call gave it another."""
    if not plan.is_surpassed(record):
        return False
    used_rates = record.history.columns.get("learning_rate", ())[: plan.epochs]
    return plan.schedule is not None or any(_is_close(learning_rate, used) for used in used_rates)


def _is_close(learning_rate: float, other: float | None) -> bool:
    """Whether two learning rates are equal as float32, which is how a saved model has its own."""
    return other is not None and math.isclose(learning_rate, other, rel_tol=1e-6)
