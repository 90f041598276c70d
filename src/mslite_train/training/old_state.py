"""Reads the checkpoints and the client state of versions 1 and 2.

Those have each tensor under its name and in its layout in the .ms file that the run used, and say little of that file.
The caller holds the lock.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from mslite_train.compiler.frontends.ms.names import LITERAL
from mslite_train.compiler.frontends.source import RESTORED
from mslite_train.compiler.lora import DOWN, UP
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import identity, old_filters, state
from mslite_train.training.fingerprint import Tally
from mslite_train.training.history import Figures
from mslite_train.training.record import Origin, Record

FINGERPRINT_BYTES = 256 << 20  # Of a larger array, they read only this much.
_DEFAULT_ADAM = [("Adam", 5)]  # As identity.optimizer_kinds describes it.
_STATE_OF_A_WEIGHT = re.compile(r"(moment[12]|accum|stat)\.(.*)", re.DOTALL)
_LOOKUP = re.compile(r"embedding(_\d+)?")


class OldState:
    """The stored tensors as the model's own. Raises ValueError with a clause if they are another model's.

    `sources` has the stored name for each of the model's. Of `needed`, only what the old file could not have may lack.
    """

    def __init__(
        self,
        trainer: Trainer,
        version: int,
        shapes: Mapping[str, Shape],
        read: Callable[[str], Array],
        needed: Collection[str],
    ) -> None:
        self._trainer, self._layouts = trainer, state.Layouts(trainer)
        sources, own = _present_names(trainer, shapes), set(state.state_names(trainer))
        self.sources = {name: old for name, old in sources.items() if name in own}
        strays = [old for name, old in sources.items() if _is_stray(trainer, name, shapes[old])]
        strays = [name for name in strays if not _was_a_constant_lookup(trainer, name, shapes)]
        missing = [name for name in needed if name not in sources and not self._may_be_missing(name)]
        for name in (*strays, *missing):
            if not (_STATE_OF_A_WEIGHT.fullmatch(name) or name in trainer.file.roles.optimizer_state):
                raise ValueError(f"it belongs to another model: only one of the two has {name!r}")
        self.has_other_optimizer = bool(strays or missing)
        own_shapes = {name: shapes[old] for name, old in self.sources.items()}
        self._last = old_filters.channels_last(trainer, version, own_shapes, lambda name: read(self.sources[name]))
        for name, old in self.sources.items():
            if not self._fits(name, shapes[old]):
                raise ValueError(f"it belongs to another model: its {old!r} has another shape")

    def _may_be_missing(self, name: str) -> bool:
        owner = self._layouts.owner_of(name)
        if self._trainer.session.constant(name).size == 1:
            return True
        return owner is not None and could_be_missing(self._trainer, owner)

    def _fits(self, name: str, shape: Shape) -> bool:
        owner = self._layouts.owner_of(name)
        if owner in self._last:
            return shape == old_filters.stored_shape(self._layouts.user_shape(name), last=self._last[owner])
        return shape == self._trainer.session.constant(name).shape

    def user_array(self, name: str, stored: Array) -> Array:
        """`stored` is the tensor of `sources[name]`, or another in its layout."""
        owner = self._layouts.owner_of(name)
        if owner not in self._last:
            return self._layouts.user_view(name, stored)
        return old_filters.user_filter(stored, self._layouts.user_shape(name), last=self._last[owner])


def _present_names(trainer: Trainer, stored: Collection[str]) -> dict[str, str]:
    """The stored name for what each tensor is called now."""
    parts = {name: found.groups() if (found := _STATE_OF_A_WEIGHT.fullmatch(name)) else (None, name) for name in stored}
    now = weights.present_names({name for _, name in parts.values()}, trainer.file.manifest.constants)
    return {f"{kind}.{now[name]}" if kind else now[name]: old for old, (kind, name) in parts.items()}


def _is_stray(trainer: Trainer, name: str, shape: Shape) -> bool:
    """Version 1 has every float32 constant, and both trained some weights that no longer do by default."""
    if name in trainer.session.constant_names or math.prod(shape) == 1:
        return False
    found = _STATE_OF_A_WEIGHT.fullmatch(name)
    if found and found[2] in trainer.file.manifest.constants:
        return weights.is_trainable(trainer, found[2])
    return not (LITERAL.search(name) or name.startswith("scratch."))


def _was_a_constant_lookup(trainer: Trainer, name: str, stored: Collection[str]) -> bool:
    """Whether it was an embedding's result at constant indices, and did not train. The model has its table instead."""
    has_table = any(own.endswith(":rows") for own in trainer.file.manifest.constants)
    trained = any(f"{kind}.{name}" in stored for kind in ("moment1", "stat"))
    return bool(has_table and _LOOKUP.fullmatch(name) and not trained)


def could_be_missing(trainer: Trainer, name: str) -> bool:
    """Whether an earlier release may have had no such weight: a restored bias, or what it took for a literal."""
    return trainer.file.manifest.constants[name].role == "buffer" or _is_new(trainer, name) or name.endswith(RESTORED)


def _is_new(trainer: Trainer, name: str) -> bool:
    """Whether it is a weight that version 2 took for a literal, or an adapter on one."""
    adapters = trainer.file.manifest.adapters
    if adapters and name.endswith((DOWN, UP)):
        name = adapters.layers.get(name.removesuffix(DOWN).removesuffix(UP), name)
    return trainer.file.manifest.constants[name].inline


def model_ids(trainer: Trainer) -> Iterator[str]:
    """What version 2 may have known the model by. It is all that tells one frozen base from another there.

    The optimizer is a part of it, and the default was Adam even for a Keras file that names another.
    """
    names = sorted(name for name in weights.names_of(trainer) if not _is_new(trainer, name))
    kinds, kept = identity.optimizer_kinds(trainer), set(state.kept_names(trainer))
    facts = {name: (name, weights.shape_of(trainer, name), weights.is_trainable(trainer, name)) for name in names}
    for optimizers in (kinds, dict.fromkeys(kinds, _DEFAULT_ADAM)):
        entries = [[*facts[name], sorted(optimizers.get(name, ()))] for name in names]
        digest = hashlib.sha256(json.dumps(entries).encode())
        for name in (name for name in names if name not in kept):
            for part in weights.stored_parts(trainer, name):
                digest.update(part.data)
        yield digest.hexdigest()


def record_from(fields: dict[str, Any], history: Figures) -> Record:
    """The script's own learning rate was not recorded. That of the first epoch is the nearest to it."""
    fields = dict(fields)
    fields.pop("one_rate", None)
    sample_sum = fields.pop("sample_sum")
    tally = Tally() if sample_sum is None else Tally(0, sample_sum, None, complete=True)
    origin = Origin(fields.pop("data"), tally, holds_out_last_rows=True)
    given_rate = next(iter(history.columns.get("learning_rate", ())), fields["rate"])
    fields.update(origin=origin, given_rate=given_rate, last_rate=fields["rate"], history=history)
    return Record(**fields)
