"""Sets up one call of `fit`: locks its checkpoint, describes its run, and puts a resumed run's state into the model.

`decision.py` says whether the call goes on with the run in the checkpoint.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mslite_train.errors import CheckpointError, Error, Option
from mslite_train.formats.checkpoint.file import StoredEpoch
from mslite_train.formats.checkpoint.records import RunIdentity, RunRecord
from mslite_train.runtime import class_names
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.learning_rate import current_learning_rate, set_learning_rate
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import check_writable
from mslite_train.training.plan import Plan
from mslite_train.training.resuming import decision, fingerprint
from mslite_train.training.resuming.lock import lock_file
from mslite_train.training.storage import checkpoint, frozen_base, identity, probes, state
from mslite_train.training.storage.checkpoint import Checkpoint

_REPLAY_SETTING = "another use of a replay memory"


class _LastCall(NamedTuple):
    """Digests of the weights that a checkpoint's run began from, and of those that a call of `fit` ended with."""

    first_weights: str | None
    last_weights: str | None


# By these, a later call of fit knows that it has the very model that trained the checkpoint's run.
_last_calls = weakref.WeakKeyDictionary[Trainer, _LastCall]()


@dataclass
class RestoredArrays:
    """What a resumed run has besides the model's state. `CheckpointWriter.write` takes the same."""

    best_weights: dict[str, Array] = field(default_factory=dict)
    epoch: StoredEpoch = field(default_factory=StoredEpoch)


@dataclass(frozen=True)
class Start:
    """A run that is about to begin or to go on.

    It goes on if `record` is that of `saved`. With `saved` and another record, a new run begins from its weights.
    """

    trainer: Trainer
    plan: Plan
    record: RunRecord
    saved: Checkpoint | None = None

    def apply(self) -> RestoredArrays:
        """Put the model and the callbacks into the state that the run starts from."""
        trainer, record, saved = self.trainer, self.record, self.saved
        restored = RestoredArrays()
        script_class_names = class_names.user_class_names(trainer)
        if saved:
            if record is saved.record:
                restored = self._resume(saved)
            else:
                saved.restore_weights()
            saved.close()
        with trainer.locked():
            if self.plan.metadata:  # It has what the checkpoint says, and what the data has added.
                trainer.file.set_metadata(self.plan.metadata)
            class_names.store_class_names(trainer, script_class_names)
            if record.learning_rate is not None and record.learning_rate != current_learning_rate(trainer):
                set_learning_rate(trainer, record.learning_rate)
            if self.plan.seed is None:
                trainer.seed_dropout(trainer.state.mask_key)
            else:
                trainer.seed_dropout(MaskKey(record.shuffle_seed, record.steps))
        return restored

    def _resume(self, saved: Checkpoint) -> RestoredArrays:
        record, hooks = self.record, self.plan.hooks
        restored = RestoredArrays()
        hooks.load_states(record.callback_states)
        if hooks.early_stopping and hooks.early_stopping.monitor == record.monitor:
            restored.best_weights = saved.read_best_weights()
        else:
            record.best_epoch = record.monitor = record.start_score = None
        batch_size = self.trainer.file.interface.batch_size
        changes_batch_size = record.epoch_steps > 0 and record.batch_size not in (None, batch_size)
        if not changes_batch_size:
            restored.epoch = saved.read_epoch()
        saved.restore()
        if changes_batch_size and record.batch_size:
            _move_to_step(record, record.epoch_steps * record.batch_size // batch_size)
        return restored


def _move_to_step(record: RunRecord, epoch_steps: int) -> None:
    """Let the epoch under way go on after that many steps, with the same mean losses so far."""
    record.loss_sum = record.loss_sum / record.epoch_steps * epoch_steps
    record.term_sums = {name: total / record.epoch_steps * epoch_steps for name, total in record.term_sums.items()}
    if not epoch_steps:
        record.term_counts = {}
    record.epoch_steps = epoch_steps


@contextlib.contextmanager
def prepare_run(trainer: Trainer, plan: Plan) -> Iterator[Start]:
    """Yield how the run starts, and hold its checkpoint for this call. Nothing is changed before `Start.apply`."""
    with trainer.locked():
        learning_rate = current_learning_rate(trainer) if trainer.file.roles.optimizers else None
    new_record = RunRecord(_choose_seed(trainer, plan), script_learning_rate=learning_rate, learning_rate=learning_rate)
    start = Start(trainer, plan, new_record)
    path = plan.checkpoint
    if path is None:
        yield start
        return
    with lock_file(path, "checkpoint"), contextlib.ExitStack() as open_files:
        new_record.identity = _identify_run(trainer, plan)
        if plan.resume and os.path.exists(path):
            saved = open_files.enter_context(checkpoint.open_checkpoint(path, trainer, new_record.identity.base))
            call = _LastCall(saved.record.identity.first_weights_digest, new_record.identity.first_weights_digest)
            is_same_object = _last_calls.get(trainer) == call
            chosen_plan, record = decision.choose_run(trainer, plan, new_record, saved, is_same_object=is_same_object)
            start = Start(trainer, chosen_plan, record, saved)
        if not start.plan.is_finished(start.record):
            check_writable(path)
        try:
            yield replace(start, plan=_with_loader_checksums(start.plan, start.record.identity))
        except fingerprint.OtherSamplesError:
            raise CheckpointError(
                f"The checkpoint {path} is of a run on other data: the generator does not begin with the samples "
                f"that the run has had. The model has the run's weights now. To train on, pass {Option.RESUME_WEIGHTS}."
            ) from None
        finally:
            _remember_call(start)


def _remember_call(start: Start) -> None:
    trainer = start.trainer
    _last_calls.pop(trainer, None)
    # After a stage that the run has left behind, the script has not seen the run's last learning rate.
    if not start.plan.is_surpassed(start.record):
        with contextlib.suppress(Error), trainer.locked():  # A callback may have closed the model.
            first_weights = start.record.identity.first_weights_digest
            _last_calls[trainer] = _LastCall(first_weights, identity.weights_digest(trainer))


def _choose_seed(trainer: Trainer, plan: Plan) -> int:
    """Return the seed for shuffling: that of the call, else one that follows from the model's, else a random one."""
    if plan.seed is not None:
        return int(plan.seed)
    if trainer.state.seed is None:
        return int(np.random.randint(2**31))
    # The step count gives each call of fit an order of its own.
    entropy = [trainer.state.seed, trainer.state.mask_key.steps]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def _identify_run(trainer: Trainer, plan: Plan) -> RunIdentity:
    data_fingerprint = fingerprint.of_data(plan.data)
    validation_fingerprint = fingerprint.of_validation_data(plan.data, plan.validation)
    with trainer.locked():
        return RunIdentity(
            data_fingerprint=data_fingerprint,
            validation_fingerprint=validation_fingerprint,
            network=identity.network_digests(trainer),
            training=identity.training_digests(trainer),
            settings=identity.settings_digests(trainer.file.manifest) | {_REPLAY_SETTING: str(plan.replay is not None)},
            base=frozen_base.describe_base(trainer, set(state.state_names(trainer))),
            objective=identity.objective_of(trainer, plan.class_weight),
            starts={identity.weights_digest(trainer): probes.probe_network(trainer)},
        )


def _with_loader_checksums(plan: Plan, run: RunIdentity) -> Plan:
    """Return the plan with loaders that fill in the run's checksums as they are read."""
    validation = fingerprint.with_checksum(plan.validation, run.validation_checksum) if plan.validation else None
    return replace(plan, data=fingerprint.with_checksum(plan.data, run.data_checksum), validation=validation)
