"""What training has changed in a language model, and its folder's own float weights with those changes in them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mslite_train.compiler.frontends.huggingface.folder import EMBEDDING, HEAD, Folder
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.system import lazy
from mslite_train.system.lazy import Array
from mslite_train.training.peft.adapters import adapters_of
from mslite_train.training.peft.saving import tuned_base_names


@dataclass(frozen=True)
class Changes:
    """An adapted weight W becomes `W + alpha / rank * B @ A`. The keys are the names of the folder's tensors."""

    rank: int
    alpha: float
    matrices: Mapping[str, tuple[Array, Array]]  # A and B.
    replaced: Mapping[str, Array]  # The weights that train in full, or that a loaded adapter has brought.


def changes_of(trainer: Trainer) -> Changes:
    """Return a copy of what the model has learned. Weights that have diverged are refused."""
    with trainer.locked(reads_base=False):
        adapters = adapters_of(trainer.file.manifest)
        weights.check_finite_weights(trainer)

        def copy_of(name: str) -> Array:
            return weights.view_of(trainer, name).copy()

        matrices = {
            f"{layer}.weight": (copy_of(layer + LORA_A_SUFFIX), copy_of(layer + LORA_B_SUFFIX))
            for layer in adapters.layers
        }
        replaced = {name: copy_of(name) for name in tuned_base_names(trainer, adapters)}
    return Changes(adapters.rank, float(adapters.alpha), matrices, replaced)


def merged_tensors(folder: Folder, changes: Changes) -> dict[str, Array]:
    """Return lazy float32 arrays by name. A tied head that has an adapter becomes a tensor of its own."""
    tensors = {name: tensor.lazy() for name, tensor in folder.tensors.items()} | dict(changes.replaced)
    if HEAD in changes.matrices:
        tensors.setdefault(HEAD, tensors[EMBEDDING])
    for name, (a, b) in changes.matrices.items():
        tensors[name] = _plus_matmul(tensors[name], b, a * np.float32(changes.alpha / changes.rank))
    return tensors


def _plus_matmul(weight: Array, left: Array, right: Array) -> Array:
    return lazy.by_rows(lambda rows: weight[rows] + left[rows] @ right, shape=weight.shape, dtype=np.float32)
