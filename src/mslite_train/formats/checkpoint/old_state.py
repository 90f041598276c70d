"""Translates the tensors of a checkpoint or a federated client's state of version 1 or 2 for today's model.

Those versions stored each tensor under the name and in the layout that it had in the run's .ms file, and said little
of that file. The same source may give a file with other names and layouts today.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from numpy.typing import NDArray

from mslite_train.formats.checkpoint import old_filters
from mslite_train.formats.checkpoint.current_model import CurrentModel
from mslite_train.formats.checkpoint.file import CheckpointFile
from mslite_train.formats.msfile.structure import Shape

# What an optimizer keeps for each value of a weight is named after that weight.
_OPTIMIZER_STATE = re.compile(r"(?P<kind>moment[12]|accum|stat)\.(?P<weight>.*)", re.DOTALL)
# Version 1 stored every float32 constant, also the converter's literals and the kernels' scratch memory.
_NOT_STATE = re.compile(r"(^|/)data-\d+$|^scratch\.")
_EMBEDDING_RESULT = re.compile(r"embedding(_\d+)?")


class OldState:
    """Old tensors, matched with the model's. Raises ValueError with a clause if they belong to another model.

    `shapes` and `read` give the stored tensors by their stored names. Each of the model's tensors `required` must be
    among them, unless an old file could not have had it.
    """

    def __init__(
        self,
        model: CurrentModel,
        version: int,
        shapes: Mapping[str, Shape],
        read: Callable[[str], NDArray[Any]],
        required: Collection[str],
    ) -> None:
        self._model = model
        all_stored_names = _match_names(model, shapes)
        # For each of the model's tensors that is stored: the name that it is stored under.
        self.stored_names = {name: stored for name, stored in all_stored_names.items() if name in model.state}

        unexpected = [
            stored
            for name, stored in all_stored_names.items()
            if _is_unexpected(model, name, shapes[stored]) and not _was_folded_embedding(model, stored, shapes)
        ]
        missing = [name for name in required if name not in all_stored_names and not _may_be_missing(model, name)]
        for name in (*unexpected, *missing):
            if not (_OPTIMIZER_STATE.fullmatch(name) or name in model.roles.optimizer_state):
                raise ValueError(f"it belongs to another model: only one of the two has {name!r}")
        self.has_other_optimizer = bool(unexpected or missing)

        stored_shapes = {name: shapes[stored] for name, stored in self.stored_names.items()}
        self._is_channels_last = old_filters.find_channel_orders(
            model, version, stored_shapes, lambda name: read(self.stored_names[name])
        )
        for name, stored in self.stored_names.items():
            if shapes[stored] != self._expected_shape(name):
                raise ValueError(f"it belongs to another model: its {stored!r} has another shape")

    def _expected_shape(self, name: str) -> Shape:
        weight = self._model.weight_of.get(name)
        if weight not in self._is_channels_last:
            return self._model.state[name].shape
        user_shape = self._model.user_view(name).shape
        return old_filters.channels_last_shape(user_shape) if self._is_channels_last[weight] else user_shape

    def to_user_layout(self, name: str, stored: NDArray[Any]) -> NDArray[Any]:
        """Return what was stored for the model's tensor `name`, in the layout of `get_weights`."""
        weight = self._model.weight_of.get(name)
        if weight not in self._is_channels_last:
            return self._model.to_user_layout(name, stored)
        if self._is_channels_last[weight]:
            return old_filters.to_channels_first(stored, self._model.user_view(name).shape)
        return stored


def match_checkpoint(model: CurrentModel, file: CheckpointFile, version_2_hashes: Iterable[str]) -> OldState:
    """Match an old checkpoint with the model, whose hashes are read only if it has a frozen base."""
    old_state = OldState(model, file.version, file.state_shapes, file.read_state, required=model.state)
    if model.manifest.has_frozen_base and file.model_hash not in version_2_hashes:
        raise ValueError("it belongs to another model, with another base or other adapters")
    return old_state


def _match_names(model: CurrentModel, stored_names: Collection[str]) -> dict[str, str]:
    """Return the stored names, each under the name that its tensor has today."""
    prefixes_and_weights = {}
    for stored in stored_names:
        match = _OPTIMIZER_STATE.fullmatch(stored)
        prefixes_and_weights[stored] = (f"{match['kind']}.", match["weight"]) if match else ("", stored)
    current_names = model.current_names({weight for _, weight in prefixes_and_weights.values()})
    return {prefix + current_names[weight]: stored for stored, (prefix, weight) in prefixes_and_weights.items()}


def _is_unexpected(model: CurrentModel, name: str, shape: Shape) -> bool:
    """Whether a stored tensor shows that the old run had weights or an optimizer that the model has not."""
    if name in model.constant_names or math.prod(shape) == 1:
        return False
    match = _OPTIMIZER_STATE.fullmatch(name)
    if match and match["weight"] in model.manifest.constants:
        # Both versions trained some weights that are frozen by default today. Their optimizer state is dropped.
        return model.roles.weights.get(match["weight"]) in model.roles.trainable
    return not _NOT_STATE.search(name)


def _was_folded_embedding(model: CurrentModel, stored: str, stored_names: Collection[str]) -> bool:
    """Whether it was an embedding's result at constant indices, and did not train. The model has its table instead."""
    has_table = any(name.endswith(":rows") for name in model.manifest.constants)
    was_trained = any(f"{kind}.{stored}" in stored_names for kind in ("moment1", "stat"))
    return bool(has_table and _EMBEDDING_RESULT.fullmatch(stored) and not was_trained)


def _may_be_missing(model: CurrentModel, name: str) -> bool:
    if model.state[name].size == 1:
        return True
    return name in model.weight_of and model.may_be_new(model.weight_of[name])
