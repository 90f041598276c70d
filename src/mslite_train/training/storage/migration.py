"""Describes an open model to `formats/checkpoint`, which translates the state of earlier releases for it.

The caller holds the model's lock.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from mslite_train.compiler.frontends.source import RESTORED_BIAS_SUFFIX
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.formats.checkpoint import old_hashes
from mslite_train.formats.checkpoint.current_model import CurrentModel
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.storage import identity, state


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
        may_be_new=functools.partial(may_be_new, file.manifest),
        current_names=lambda stored_names: weights.match_stored_names(stored_names, file.manifest.constants),
    )


def may_be_new(manifest: Manifest, name: str) -> bool:
    """Whether an earlier release may have had no such weight, as with a bias that its converter had dropped."""
    is_buffer = manifest.constants[name].role == "buffer"
    return is_buffer or _was_literal(manifest, name) or name.endswith(RESTORED_BIAS_SUFFIX)


def _was_literal(manifest: Manifest, name: str) -> bool:
    """Whether it is a weight that version 2 took for a literal, or an adapter on one."""
    adapters = manifest.adapters
    if adapters and name.endswith((LORA_A_SUFFIX, LORA_B_SUFFIX)):
        name = adapters.layers.get(name.removesuffix(LORA_A_SUFFIX).removesuffix(LORA_B_SUFFIX), name)
    return manifest.constants[name].inline


def version_2_model_hashes(trainer: Trainer) -> Iterator[str]:
    """Yield the hashes by which version 2 may have known this model."""
    stored_names = set(state.stored_weight_names(trainer))
    hashed_weights = [
        old_hashes.HashedWeight(
            name,
            weights.shape_of(trainer, name),
            is_trainable=weights.is_trainable(trainer, name),
            is_in_base=name not in stored_names,
        )
        for name in weights.names_of(trainer)
        if not _was_literal(trainer.file.manifest, name)
    ]
    read_parts = functools.partial(weights.stored_parts, trainer)
    yield from old_hashes.version_2_model_hashes(hashed_weights, identity.optimizer_kinds(trainer.file), read_parts)
