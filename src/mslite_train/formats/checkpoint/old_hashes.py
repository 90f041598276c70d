"""The hashes by which version 2 knew a model, in its checkpoints and in a federated client's state."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from mslite_train.formats.msfile.structure import Shape

_DEFAULT_ADAM = [("Adam", 5)]  # The operator, and its number of state tensors.


class HashedWeight(NamedTuple):
    name: str
    shape: Shape  # In the layout of `get_weights`.
    is_trainable: bool
    is_in_base: bool  # Whether it is part of the frozen base, which a checkpoint does not store.


def version_2_model_hashes(
    weights: Iterable[HashedWeight],
    optimizer_kinds: Mapping[str, Sequence[tuple[str, int]]],
    read_parts: Callable[[str], Iterable[NDArray[Any]]],
) -> Iterator[str]:
    """Yield the hashes that version 2 may have given this model. Nothing else tells its frozen bases apart.

    There are two, because the hash covers the optimizer, which was Adam even for a Keras file that names another.
    `optimizer_kinds` has the operators that update each weight, each with its number of state tensors. `read_parts`
    returns the arrays in which the model's file stores a weight of the base.
    """
    by_name = sorted(weights)
    for kinds in (optimizer_kinds, dict.fromkeys(optimizer_kinds, _DEFAULT_ADAM)):
        entries = [
            [weight.name, weight.shape, weight.is_trainable, sorted(kinds.get(weight.name, ()))] for weight in by_name
        ]
        digest = hashlib.sha256(json.dumps(entries).encode())
        for weight in by_name:
            if weight.is_in_base:
                for part in read_parts(weight.name):
                    digest.update(part.data)
        yield digest.hexdigest()
