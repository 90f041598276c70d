"""What a client keeps to itself between rounds: its optimizer's state, and batch norm's statistics.

Flower may start a new process for each message, so that state lives in Flower's Context.
"""

from __future__ import annotations

import re

import numpy as np
from flwr.app import Context

from mslite_train.federated.records import from_record, to_record
from mslite_train.formats.checkpoint.old_state import OldState
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage import identity, migration, state
from mslite_train.training.storage.checksums import digest_of

_VERSION_1_KEY = re.compile(r"mslite-train\.[0-9a-f]{64}")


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
    versions = {f"mslite-train.2.{model_hash}": 2 for model_hash in migration.version_2_model_hashes(trainer)}
    # A key of version 1 tells nothing of its model, so the newest state that fits is taken.
    versions |= {old_key: 1 for old_key in reversed(list(records)) if _VERSION_1_KEY.fullmatch(old_key)}
    for old_key, version in versions.items():
        if old_key not in records:
            continue
        if arrays := _translate(trainer, version, from_record(records[old_key])):
            context.state[key] = to_record(arrays)
            del context.state[old_key]
            return


def _translate(trainer: Trainer, version: int, stored: dict[str, Array]) -> dict[str, Array]:
    """Return old state under today's names and in today's layouts, or nothing if it does not fit the model."""
    # A client kept all of its statistics or none, and likewise its optimizer's state.
    required = []
    for names in weights.statistic_names(trainer), state.optimizer_state_names(trainer):
        if not stored.keys().isdisjoint(names):
            required += names
    shapes = {name: array.shape for name, array in stored.items()}
    try:
        old_state = OldState(migration.describe_model(trainer), version, shapes, stored.__getitem__, required)
    except ValueError:
        return {}
    if old_state.has_other_optimizer:
        return {}
    return {name: old_state.to_user_layout(name, stored[old_name]) for name, old_name in old_state.stored_names.items()}
