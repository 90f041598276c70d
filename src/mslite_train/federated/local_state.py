"""What a client keeps between rounds. Flower may start a new process for each message, so it lives in the Context."""

from __future__ import annotations

import re

from flwr.app import Context

from mslite_train.federated.records import from_record, to_record
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import identity

_VERSION_1 = re.compile(r"mslite-train\.[0-9a-f]{64}")


def key_of(trainer: Trainer) -> str:
    """A device whose model is replaced must not take over the old one's state."""
    with trainer.held():
        return f"mslite-train.2.{identity.model_id(trainer)}"


def keep(trainer: Trainer, context: Context, key: str, *, optimizer: bool, statistics: bool) -> None:
    with trainer.held():
        state = trainer.state()
        names = [
            *(weights.statistic_names(trainer) if statistics else ()),
            *(trainer.roles.optimizer_state if optimizer else ()),
        ]
        if names:
            context.state[key] = to_record({name: state[name] for name in names})


def restore(trainer: Trainer, context: Context, key: str) -> None:
    """A key of version 1 tells nothing of its model, so the newest state that fits is taken, and moved to `key`."""
    records = context.state.array_records
    for found in [key] if key in records else filter(_VERSION_1.fullmatch, reversed(list(records))):
        stored = from_record(records[found])
        with trainer.held():
            groups = weights.statistic_names(trainer), trainer.roles.optimizer_state
            needed = [name for group in groups if not stored.keys().isdisjoint(group) for name in group]
            if sources := identity.stored_names(trainer, {name: array.shape for name, array in stored.items()}, needed):
                trainer.update({name: stored[old] for name, old in sources.items()})
                context.state[key] = context.state.pop(found)
                return
