"""What a client keeps between rounds. Flower may start a new process for each message, so it lives in the Context."""

from __future__ import annotations

import re

import numpy as np
from flwr.app import Context

from mslite_train.federated.records import from_record, to_record
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import bases, identity, old_state, state

_VERSION_1 = re.compile(r"mslite-train\.[0-9a-f]{64}")


def key_of(trainer: Trainer) -> str:
    """A device whose model is replaced must not take over the old one's state."""
    with trainer.locked():
        facts = identity.network_identity(trainer), identity.training_identity(trainer), bases.base_digest(trainer)
        return f"mslite-train.3.{identity.digest_of(facts)}"


def keep(trainer: Trainer, context: Context, key: str, *, optimizer: bool, statistics: bool) -> None:
    with trainer.locked():
        names = [
            *(weights.statistic_names(trainer) if statistics else ()),
            *(state.optimizer_names(trainer) if optimizer else ()),
        ]
        if names:
            context.state[key] = to_record(state.state_of(trainer, names))


def restore(trainer: Trainer, context: Context, key: str) -> None:
    with trainer.locked():
        if key not in context.state:
            _migrate(trainer, context, key)
        if key in context.state:
            stored = from_record(context.state.array_records[key])
            state.restore(trainer, stored, lambda name, target: np.copyto(target, stored[name]))


def _migrate(trainer: Trainer, context: Context, key: str) -> None:
    """Moves the state of an earlier release to `key`.

    A key of version 1 tells nothing of its model, so the newest state that fits is taken.
    """
    records = context.state.array_records
    if not records:
        return
    versions = {f"mslite-train.2.{model_id}": 2 for model_id in old_state.model_ids(trainer)}
    versions |= dict.fromkeys(filter(_VERSION_1.fullmatch, reversed(list(records))), 1)
    for old_key, version in versions.items():
        if old_key in records and (found := _fitting(trainer, version, from_record(records[old_key]))):
            context.state[key] = to_record(found)
            del context.state[old_key]
            return


def _fitting(trainer: Trainer, version: int, stored: dict[str, Array]) -> dict[str, Array]:
    groups = weights.statistic_names(trainer), state.optimizer_names(trainer)
    needed = [name for group in groups if not stored.keys().isdisjoint(group) for name in group]
    shapes = {name: array.shape for name, array in stored.items()}
    try:
        old = old_state.OldState(trainer, version, shapes, stored.__getitem__, needed)
    except ValueError:
        return {}
    if old.has_other_optimizer:
        return {}
    return {name: old.user_array(name, stored[source]) for name, source in old.sources.items()}
