"""What a checkpoint or a client's state knows of its model and its objective. The caller holds the lock.

None of it depends on the nodes or on the file's layouts, so a better gradient or a fusion strands no run.
"""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import bases, probes, state


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def optimizer_kinds(trainer: Trainer) -> defaultdict[str, list[tuple[str, int]]]:
    """For each weight: the operators that update it, and how many tensors of state each has."""
    state, kinds = set(trainer.file.roles.optimizer_state.values()), defaultdict[str, list[tuple[str, int]]](list)
    for node in trainer.file.roles.optimizers:
        kinds[trainer.file.graph.tensors[node.inputs[0]].name].append((node.op, len(state.intersection(node.inputs))))
    return kinds


def network_identity(trainer: Trainer) -> dict[str, str]:
    """A digest of each thing that gives the weights their meaning, under the words that say that it differs."""
    adapters = trainer.file.manifest.adapters
    return {
        "other weights": digest_of({name: weights.shape_of(trainer, name) for name in weights.names_of(trainer)}),
        "another rank or alpha": digest_of(adapters and [adapters.rank, float(adapters.alpha)]),
    }


def training_identity(trainer: Trainer) -> dict[str, str]:
    """The same for what the optimizer's state belongs to."""
    return {
        "other frozen weights": digest_of(sorted(weights.changing_names(trainer))),
        "other int8 weights": digest_of(sorted(trainer.file.manifest.scales)),
        "another kind of optimizer": digest_of({name: sorted(own) for name, own in optimizer_kinds(trainer).items()}),
    }


def settings_identity(trainer: Trainer) -> dict[str, str]:
    """The same for the numbers that steer a step. Those of the optimizer are not in a file of an earlier release."""
    manifest = trainer.file.manifest
    settings = {name: [f"{value:.6g}" for value in values] for name, values in manifest.optimizer_settings.items()}
    return {
        **{f"another {name}": digest_of(values) for name, values in settings.items()},
        "another clip_norm": digest_of(manifest.clip_norm),
        "another dropout of its adapters": digest_of(manifest.adapters and float(manifest.adapters.dropout)),
    }


def first_difference(stored: Mapping[str, str], present: Mapping[str, str]) -> str | None:
    return next((words for words, digest in present.items() if stored.get(words, digest) != digest), None)


def weights_digest(trainer: Trainer) -> str:
    """Of the weights and buffers that a checkpoint stores."""
    names = (name for name in state.state_names(trainer) if name in trainer.file.manifest.constants)
    return digest_of({name: bases.checksum_of(weights.view_of(trainer, name)) for name in names})


@dataclass(frozen=True)
class Objective:
    """Each of `terms` has a loss's kind, factor and options. A file of an earlier release may lack either or both."""

    terms: list[list[Any]]
    probe: probes.Probe
    penalties: str
    class_weight: str

    def difference(self, other: Objective) -> str | None:
        """The words for what differs."""
        if _terms_differ(self.terms, other.terms) or probes.differ(self.probe, other.probe, probes.LOSS_TOLERANCE):
            return "another loss"
        if self.penalties != other.penalties:
            return "other regularizers"
        return "another class_weight" if self.class_weight != other.class_weight else None


def _terms_differ(first: list[list[Any]], second: list[list[Any]]) -> bool:
    if not (first and second):
        return False
    if len(first) != len(second):
        return True
    facts = (pair for terms in zip(first, second, strict=True) for pair in zip(*terms, strict=True))
    return any(one != other and None not in (one, other) for one, other in facts)


def _plain(class_weight: object) -> object:
    """Equal for 2 and 2.0, and for NumPy's numbers and Python's."""
    if isinstance(class_weight, Mapping):
        return {str(key): _plain(value) for key, value in class_weight.items()}
    try:
        return float(class_weight)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return str(class_weight)


def objective_of(trainer: Trainer, class_weight: object) -> Objective:
    constants = trainer.file.manifest.constants
    return Objective(
        terms=[[term.kind, term.factor, term.options] for term in trainer.file.manifest.terms],
        probe=probes.loss_probe(trainer),
        penalties=digest_of({name: [*map(float, entry.penalty)] for name, entry in constants.items() if entry.penalty}),
        class_weight=digest_of(_plain(class_weight)),
    )
