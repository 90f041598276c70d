"""What the readers of old state, `old_state.py` and `old_filters.py`, need to know of the model that is to take it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import Roles
from mslite_train.formats.msfile.structure import Graph


@dataclass(frozen=True, kw_only=True)
class CurrentModel:
    """An open training model, as records and arrays. The user's layout of a weight is that of `get_weights`."""

    graph: Graph
    roles: Roles
    manifest: Manifest
    # The names of all its float32 constants.
    constant_names: Collection[str]
    # The tensors that a checkpoint stores today, in the layouts of the model's file.
    state: Mapping[str, NDArray[Any]]
    # For a weight, and for what an optimizer keeps for each of its values: the name of that weight.
    weight_of: Mapping[str, str]
    # Takes a tensor's name and an array in the file's layout, and returns a view in the user's layout.
    to_user_layout: Callable[[str, NDArray[Any]], NDArray[Any]]
    # Whether an earlier release may have had no weight of that name.
    may_be_new: Callable[[str], bool]
    # Takes the stored names of weights, and returns what each is called now.
    current_names: Callable[[Collection[str]], Mapping[str, str]]

    def user_view(self, name: str) -> NDArray[Any]:
        """Return the model's own value of a tensor of `state`, in the user's layout."""
        return self.to_user_layout(name, self.state[name])
