"""What a client keeps to itself between rounds: its optimizer's state, and batch norm's statistics.

Flower may start a new process for each message, so that state lives in Flower's Context.
"""

from __future__ import annotations

import numpy as np
from flwr.app import Context

from mslite_train.federated.records import from_record, to_record
from mslite_train.formats.checkpoint import old_client_state
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage import identity, migration, state
from mslite_train.training.storage.checksums import digest_of


def state_key(trainer: Trainer, base_digest: str | None) -> str:
    """Return the key of this model's state in the Context. A model that replaces it on the device gets another."""
    with trainer.locked():
        digests = identity.network_digests(trainer), identity.training_digests(trainer), base_digest
    return f"mslite-train.3.{digest_of(digests)}"


def save(trainer: Trainer, context: Context, key: str, *, optimizer: bool, statistics: bool) -> None:
    with trainer.locked():
        names = []
        if statistics:
            names += weights.statistic_names(trainer)
        if optimizer:
            names += state.optimizer_state_names(trainer)
        if names:
            context.state[key] = to_record(state.read_state(trainer, names))


def restore(trainer: Trainer, context: Context, key: str) -> None:
    with trainer.locked():
        if key not in context.state:
            _migrate(trainer, context, key)
        if key in context.state:
            stored = from_record(context.state.array_records[key])
            state.write_state(trainer, stored, lambda name, target: np.copyto(target, stored[name]))


def _migrate(trainer: Trainer, context: Context, key: str) -> None:
    """Move the state that an earlier release kept for this model, if there is any, to `key`."""
    records = context.state.array_records
    if not records:
        return
    versions = old_client_state.candidate_keys(list(records), migration.version_2_model_hashes(trainer))
    for old_key, version in versions.items():
        model = migration.describe_model(trainer)
        groups = weights.statistic_names(trainer), state.optimizer_state_names(trainer)
        if arrays := old_client_state.translate(model, version, from_record(records[old_key]), groups):
            context.state[key] = to_record(arrays)
            del context.state[old_key]
            return
