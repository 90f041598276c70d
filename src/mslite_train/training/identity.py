"""Which model a checkpoint or a client's state belongs to: one with its weights and its kind of optimizer."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping

from mslite_train.frontends.ms.names import LITERAL
from mslite_train.frontends.source import RESTORED
from mslite_train.msfile.structure import Shape
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer

_STATE_OF_A_WEIGHT = re.compile(r"(moment[12]|accum|stat)\.(.*)", re.DOTALL)


def model_id(trainer: Trainer) -> str:
    """It does not depend on the nodes, so a better gradient or a fusion strands no checkpoint."""
    graph, state, updates = trainer.graph, set(trainer.roles.optimizer_state.values()), defaultdict(list)
    for node in trainer.roles.optimizers:
        updates[graph.tensors[node.inputs[0]].name].append([node.op, len(state.intersection(node.inputs))])
    entries = [
        [name, weights.shape_of(trainer, name), weights.is_trainable(trainer, name), sorted(updates[name])]
        for name in sorted(weights.names_of(trainer))
    ]
    digest, kept = hashlib.sha256(json.dumps(entries).encode()), set(kept_names(trainer))
    for name in sorted(set(weights.names_of(trainer)) - kept):
        for part in weights.stored_parts(trainer, name):
            digest.update(part.data)
    return digest.hexdigest()


def kept_names(trainer: Trainer, *roles: str) -> list[str]:
    """The weights that a run stores. The frozen base of a model that has one is part of its identity instead."""
    return weights.changing_names(trainer) if trainer.manifest.has_a_base else weights.names_of(trainer, *roles)


def state_names(trainer: Trainer) -> list[str]:
    """All that training changes, or that a user can set."""
    optimizer = (name for name in trainer.roles.optimizer_state if name in trainer.session.constant_names)
    return [*kept_names(trainer, "parameter", "statistic", "buffer"), *optimizer]


def stored_names(trainer: Trainer, stored: Mapping[str, Shape], needed: list[str]) -> dict[str, str] | None:
    """For each name of the model's state that was stored, the stored name. None if that was another model.

    Names and shapes decide, which is all that there is for version 1. That held every float32 constant, and a hash of
    the nodes that no later graph has. A parameter of one value was a literal then, and so may be missing. So may
    a bias that has been restored since.
    """
    own = {name: trainer.session.constant(name).shape for name in trainer.session.constant_names}
    parts = {name: found.groups() if (found := _STATE_OF_A_WEIGHT.fullmatch(name)) else (None, name) for name in stored}
    now = weights.present_names({name for _, name in parts.values()}, trainer.manifest.constants)
    sources = {f"{kind}.{now[name]}" if kind else now[name]: old for old, (kind, name) in parts.items()}
    state = set(state_names(trainer))
    for name, old in sources.items():
        size, found = math.prod(stored[old]), _STATE_OF_A_WEIGHT.fullmatch(name)
        is_buffers = found and found[2] in trainer.manifest.constants and found[2] not in trainer.roles.weights
        unimportant = size == 1 or LITERAL.search(name) or name.startswith("scratch.") or is_buffers
        if own.get(name, stored[old]) != stored[old] if name in state else not (name in own or unimportant):
            return None
    required = (name for name in needed if name in trainer.roles.weights or name in trainer.roles.optimizer_state)
    if any(name not in sources and math.prod(own[name]) > 1 and not name.endswith(RESTORED) for name in required):
        return None
    return {name: old for name, old in sources.items() if name in state}
