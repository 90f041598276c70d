"""Chooses the config and the tensors with which peft computes what the model does. The caller holds the model's lock.

Besides the LoRA matrices, a folder can bring base weights in two ways. peft trains and saves a copy of each module in
`modules_to_save`, and needs all of that module's state for it. It sets any other tensor of the file in the base itself,
which serves for the weights whose module cannot be given whole.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.errors import UnsupportedError
from mslite_train.formats.msfile.manifest import Adapters
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.peft.config import make_config
from mslite_train.training.peft.names import KEY_PREFIX, bypassed_layers, is_inside, is_named, matrix_names, module_of

# The names that exporters make up for weights, which PyTorch's model does not have.
_GENERATED_NAME = re.compile(r"onnx::.*|val_\d+|\d+|Attention_\d+_qkv.*|.*\.(weight|bias)_(\d+|head)")
_ADDED_HEAD = re.compile(r"head_*\.(weight|bias)")  # The weights of a head that make_trainable has added.
_BATCH_COUNTER = "num_batches_tracked"
_PLAIN_MODULE_STATE = {"weight", "bias", "running_mean", "running_var", _BATCH_COUNTER}


@dataclass(frozen=True)
class FolderContents:
    config: dict[str, Any]
    # The tensors under peft's keys, and the model's own names for those that are its weights.
    tensors: dict[str, Array]
    weight_names: list[str]


def folder_contents(trainer: Trainer, adapters: Adapters) -> FolderContents:
    """Return what to write. Raises UnsupportedError if peft cannot compute the same as the model."""
    adapter_names = matrix_names(adapters.layers)
    base_names = set(weights.settable_names(trainer)).difference(adapter_names)
    changed_names = tuned_base_names(trainer, adapters)
    _check_peft_can_apply(trainer, adapters, changed_names)

    source = _SourceModel(adapters, base_names)
    copied_modules = list(adapters.modules_to_save)
    for module in sorted({module_of(name) for name in changed_names}):
        if not is_inside(module, copied_modules) and source.can_copy(module):
            copied_modules.append(module)
    copied_keys = {key for key in source.state_keys if is_inside(module_of(key), copied_modules)}
    saved_base_names = sorted({*changed_names, *(copied_keys & base_names)})

    tensors = {KEY_PREFIX + name: weights.view_of(trainer, name) for name in adapter_names}
    tensors |= {_key_of_base_weight(name, adapters): weights.view_of(trainer, name) for name in saved_base_names}
    for key in sorted(copied_keys):
        if weights.is_batch_counter(key):  # The model does not count batches. peft needs the key, and casts the value.
            tensors[KEY_PREFIX + key] = np.zeros((), np.float32)
    bias = _bias_setting(adapters, set(saved_base_names) - copied_keys)
    config = make_config(adapters, source.modules, copied_modules, bias)
    return FolderContents(config, tensors, [*adapter_names, *saved_base_names])


def tuned_base_names(trainer: Trainer, adapters: Adapters) -> list[str]:
    """Return the weights besides the LoRA matrices that train, or that a loaded adapter has set."""
    base_names = set(weights.settable_names(trainer)).difference(matrix_names(adapters.layers))
    return sorted(base_names.intersection([*weights.changing_names(trainer), *adapters.loaded]))


class _SourceModel:
    """What is known of the PyTorch model that peft will load the folder into. `base_names` are our weights of it."""

    def __init__(self, adapters: Adapters, base_names: Collection[str]) -> None:
        self._adapters = adapters
        self._base_names = base_names
        # The keys of its state_dict. If its export lists none, they are our weights and a counter for each batch norm.
        if adapters.state_keys:
            self.state_keys = {*adapters.state_keys, *filter(_ADDED_HEAD.fullmatch, base_names)}
        else:
            batch_norms = [module_of(name) for name in base_names if name.endswith(".running_mean")]
            self.state_keys = {*base_names, *(f"{module}.{_BATCH_COUNTER}" for module in batch_norms)}
        # The paths of its modules, and of all that contain those.
        self.modules: set[str] = set()
        for path in {*adapters.modules, *adapters.layers, *map(module_of, self.state_keys)}:
            while path:
                self.modules.add(path)
                path = module_of(path)

    def can_copy(self, module: str) -> bool:
        """Whether naming it in `modules_to_save` makes peft copy it alone, and we have all that the copy needs."""
        adapters = self._adapters
        if not re.fullmatch(r"[\w.]+", module) or module[0].isdigit():  # peft reads the name as a regular expression.
            return False
        if any(other != module and is_named(other, [module]) for other in self.modules):
            return False
        if any(is_inside(layer, [module]) for layer in adapters.layers):
            return False
        keys = {key for key in self.state_keys if key.startswith(f"{module}.")}
        is_plain = {key.removeprefix(f"{module}.") for key in keys} <= _PLAIN_MODULE_STATE
        has_all_state = all(key in self._base_names or weights.is_batch_counter(key) for key in keys)
        return is_plain and has_all_state and keys.isdisjoint({*adapters.tied, *adapters.shared})


def _check_peft_can_apply(trainer: Trainer, adapters: Adapters, changed_names: Collection[str]) -> None:
    export_advice = ", or an export that is not optimized"
    folded = [name for name in (*adapters.layers.values(), *changed_names) if name in adapters.folded]
    _refuse_any(folded, "the exporter has folded a batch norm into that weight", export_advice)

    # A layer is called by its weight's name where the export tells no module for it.
    unnamed_layers = [layer for layer, weight in adapters.layers.items() if layer == weight]
    generated = [layer for layer in unnamed_layers if _GENERATED_NAME.fullmatch(layer)]
    generated += [name for name in changed_names if _has_generated_name(name, adapters)]
    _refuse_any(generated, "an exporter has made up that name, so peft would pass over it", export_advice)

    _refuse_any(
        bypassed_layers(adapters, set(weights.names_of(trainer))),
        "peft adapts the calls of one linear module, and that weight is shared, or is read by another kind of module",
        ", or other targets",
    )

    shared_and_copied = [name for name in adapters.shared if is_inside(module_of(name), adapters.modules_to_save)]
    tied = [name for name in (*adapters.tied, *shared_and_copied) if weights.is_trainable(trainer, name)]
    _refuse_any(tied, "it trains and serves two layers, of which peft would train one")


def _refuse_any(names: Collection[str], cause: str, advice: str = "") -> None:
    if names:
        raise UnsupportedError(
            f"peft's folder cannot hold {format_items(names, 3)}: {cause}. Use save_weights(trainable=True){advice}."
        )


def _has_generated_name(weight_name: str, adapters: Adapters) -> bool:
    if adapters.state_keys:
        return weight_name not in adapters.state_keys and not _ADDED_HEAD.fullmatch(weight_name)
    return bool(_GENERATED_NAME.fullmatch(weight_name))


def _key_of_base_weight(name: str, adapters: Adapters) -> str:
    """Return its key in the file. peft moves an adapted module to `base_layer`, inside of its wrapper."""
    module, _, parameter = name.rpartition(".")
    return f"{KEY_PREFIX}{module}.base_layer.{parameter}" if module in adapters.layers else KEY_PREFIX + name


def _bias_setting(adapters: Adapters, uncopied_names: Iterable[str]) -> str:
    """Return the config's `bias` under which peft goes on to train and save the biases among those base weights."""
    modules = {module_of(name) for name in uncopied_names if name.rpartition(".")[2] == "bias"}
    if not modules:
        return "none"
    return "lora_only" if modules <= adapters.layers.keys() else "all"
