"""Describes an open model to `formats/checkpoint`, which translates the state of earlier releases for it.

The caller holds the model's lock.
"""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Iterator

from mslite_train.compiler.frontends.source import RESTORED_BIAS_SUFFIX
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.formats.checkpoint.current_model import CurrentModel
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage import identity, state

_DEFAULT_ADAM = [("Adam", 5)]  # As `identity.optimizer_kinds` describes it.


def describe_model(trainer: Trainer) -> CurrentModel:
    file, layouts = trainer.file, state.Layouts(trainer)
    return CurrentModel(
        graph=file.graph,
        roles=file.roles,
        manifest=file.manifest,
        constant_names=trainer.session.constant_names,
        state={name: trainer.session.constant(name) for name in state.state_names(trainer)},
        weight_of=layouts.weight_of,
        to_user_layout=layouts.to_user_layout,
        may_be_new=functools.partial(may_be_new, trainer),
        current_names=lambda stored_names: weights.match_stored_names(stored_names, file.manifest.constants),
    )


def may_be_new(trainer: Trainer, name: str) -> bool:
    """Whether an earlier release may have had no such weight, as with a bias that its converter had dropped."""
    is_buffer = trainer.file.manifest.constants[name].role == "buffer"
    return is_buffer or _was_literal(trainer, name) or name.endswith(RESTORED_BIAS_SUFFIX)


def _was_literal(trainer: Trainer, name: str) -> bool:
    """Whether it is a weight that version 2 took for a literal, or an adapter on one."""
    adapters = trainer.file.manifest.adapters
    if adapters and name.endswith((LORA_A_SUFFIX, LORA_B_SUFFIX)):
        name = adapters.layers.get(name.removesuffix(LORA_A_SUFFIX).removesuffix(LORA_B_SUFFIX), name)
    return trainer.file.manifest.constants[name].inline


def version_2_model_hashes(trainer: Trainer) -> Iterator[str]:
    """Yield the hashes by which version 2 may have known this model. Nothing else tells its frozen bases apart.

    There are two, because the hash covers the optimizer, which was Adam even for a Keras file that names another.
    """
    names = sorted(name for name in weights.names_of(trainer) if not _was_literal(trainer, name))
    stored_names = set(state.stored_weight_names(trainer))
    base_names = [name for name in names if name not in stored_names]
    present_kinds = identity.optimizer_kinds(trainer)
    for kinds in (present_kinds, dict.fromkeys(present_kinds, _DEFAULT_ADAM)):
        entries = [
            [name, weights.shape_of(trainer, name), weights.is_trainable(trainer, name), sorted(kinds.get(name, ()))]
            for name in names
        ]
        digest = hashlib.sha256(json.dumps(entries).encode())
        for name in base_names:
            for part in weights.stored_parts(trainer, name):
                digest.update(part.data)
        yield digest.hexdigest()
