"""Finds and translates the state that a federated client of version 1 or 2 kept between rounds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from mslite_train.formats.checkpoint.current_model import CurrentModel
from mslite_train.formats.checkpoint.old_state import OldState

_VERSION_1_KEY = re.compile(r"mslite-train\.[0-9a-f]{64}")


def candidate_keys(stored_keys: Sequence[str], version_2_hashes: Iterable[str]) -> dict[str, int]:
    """Return the version of each key that may hold the model's state, the likeliest first.

    `stored_keys` are the keys of all that the client has kept, the oldest first.
    """
    version_2_keys = [f"mslite-train.2.{model_hash}" for model_hash in version_2_hashes]
    versions = {key: 2 for key in version_2_keys if key in stored_keys}
    # A key of version 1 tells nothing of its model, so the newest state that fits is taken.
    return versions | {key: 1 for key in reversed(stored_keys) if _VERSION_1_KEY.fullmatch(key)}


def translate(
    model: CurrentModel, version: int, stored: Mapping[str, NDArray[Any]], groups: Iterable[Sequence[str]]
) -> dict[str, NDArray[Any]]:
    """Return old state under today's names and in today's layouts, or nothing if it does not fit the model.

    Of each of the `groups` of tensor names, such as the optimizer's state, a client kept all or none.
    """
    required: list[str] = []
    for names in groups:
        if not stored.keys().isdisjoint(names):
            required += names
    shapes = {name: array.shape for name, array in stored.items()}
    try:
        old_state = OldState(model, version, shapes, stored.__getitem__, required)
    except ValueError:
        return {}
    if old_state.has_other_optimizer:
        return {}
    return {name: old_state.to_user_layout(name, stored[old_name]) for name, old_name in old_state.stored_names.items()}
