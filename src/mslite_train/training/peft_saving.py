"""The config and the tensors under which peft computes what the model does. The caller holds the lock.

peft trains and saves a copy of each module in `modules_to_save`, and needs all of that module's state for it. It sets
any other tensor of the file in the base itself, which serves for the weights whose module cannot be given whole.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mslite_train.arguments import listing
from mslite_train.compiler.lora import DOWN, UP
from mslite_train.compiler.passes.adapter_targets import is_in_multihead_attention
from mslite_train.errors import UnsupportedError
from mslite_train.formats.msfile.manifest import Adapters
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import peft_config

PREFIX = "base_model.model."
_MADE_UP = re.compile(r"onnx::.*|val_\d+|\d+|Attention_\d+_qkv.*|.*\.(weight|bias)_(\d+|head)")
_ADDED_HEAD = re.compile(r"head_*\.(weight|bias)")
_COUNTER = "num_batches_tracked"
_STANDARD_STATE = {"weight", "bias", "running_mean", "running_var", _COUNTER}


@dataclass(frozen=True)
class Contents:
    """`tensors` are under peft's keys, and `names` are those of the model's weights among them."""

    config: dict[str, Any]
    tensors: dict[str, Array]
    names: list[str]


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def bypassed_layers(adapters: Adapters, weight_names: Collection[str]) -> list[str]:
    """The adapted layers for which peft's adapter would compute something else."""
    by_name = {layer for layer in adapters.layers if is_in_multihead_attention(layer, weight_names)}
    return sorted({*adapters.bypassed, *by_name})


def _refuse(names: Collection[str], cause: str, advice: str = "") -> None:
    if names:
        raise UnsupportedError(
            f"peft's folder cannot hold {listing(names, 3)}: {cause}. Use save_weights(trainable=True){advice}."
        )


def _check_peft_can_apply(trainer: Trainer, adapters: Adapters, changed: Collection[str]) -> None:
    export_again = ", or an export that is not optimized"
    folded = [name for name in (*adapters.layers.values(), *changed) if name in adapters.folded]
    _refuse(folded, "the exporter has folded a batch norm into that weight", export_again)
    unnamed = [layer for layer, weight in adapters.layers.items() if layer == weight and _MADE_UP.fullmatch(layer)]
    unnamed += [name for name in changed if _is_made_up(name, adapters)]
    _refuse(unnamed, "an exporter has made up that name, so peft would pass over it", export_again)
    _refuse(
        bypassed_layers(adapters, set(weights.names_of(trainer))),
        "peft adapts the calls of one linear module, and that weight is shared, or is read by another kind of module",
        ", or other targets",
    )
    copied = [name for name in adapters.shared if peft_config.is_inside(module_of(name), adapters.modules_to_save)]
    tied = [name for name in (*adapters.tied, *copied) if weights.is_trainable(trainer, name)]
    _refuse(tied, "it trains and serves two layers, of which peft would train one")


def _is_made_up(name: str, adapters: Adapters) -> bool:
    if adapters.state_keys:
        return name not in adapters.state_keys and not _ADDED_HEAD.fullmatch(name)
    return bool(_MADE_UP.fullmatch(name))


def _state_keys(adapters: Adapters, held: Collection[str]) -> set[str]:
    """Where the source lists none, they are the model's weights, and a counter for each batch norm."""
    if adapters.state_keys:
        return {*adapters.state_keys, *filter(_ADDED_HEAD.fullmatch, held)}
    return {*held, *(f"{module_of(name)}.{_COUNTER}" for name in held if name.endswith(".running_mean"))}


def _modules(adapters: Adapters, state_keys: Iterable[str]) -> set[str]:
    paths = {*adapters.modules, *adapters.layers, *map(module_of, state_keys)}
    return {".".join(path.split(".")[: last + 1]) for path in paths if path for last in range(path.count(".") + 1)}


def _can_be_copied(module: str, adapters: Adapters, held: Collection[str], state: set[str], modules: set[str]) -> bool:
    """Whether naming it in `modules_to_save` makes peft copy it alone, and the model has all that the copy needs."""
    if not re.fullmatch(r"[\w.]+", module) or module[0].isdigit():  # peft reads the name as a regular expression.
        return False
    if any(other != module and peft_config.is_named(other, [module]) for other in modules):
        return False
    if any(peft_config.is_inside(layer, [module]) for layer in adapters.layers):
        return False
    keys = {key for key in state if key.startswith(f"{module}.")}
    is_standard = {key.removeprefix(f"{module}.") for key in keys} <= _STANDARD_STATE
    is_held = all(key in held or weights.is_batch_counter(key) for key in keys)
    return is_standard and is_held and keys.isdisjoint({*adapters.tied, *adapters.shared})


def _key_of(name: str, adapters: Adapters) -> str:
    """peft moves an adapted module to `base_layer`, inside of its wrapper."""
    module, _, own = name.rpartition(".")
    return f"{PREFIX}{module}.base_layer.{own}" if module in adapters.layers else PREFIX + name


def _bias_setting(adapters: Adapters, in_the_base: Iterable[str]) -> str:
    """The one under which peft goes on to train and save the biases among those weights."""
    modules = {module_of(name) for name in in_the_base if name.rpartition(".")[2] == "bias"}
    if not modules:
        return "none"
    return "lora_only" if modules <= adapters.layers.keys() else "all"


def contents_of(trainer: Trainer, adapters: Adapters) -> Contents:
    """Raises UnsupportedError if peft cannot compute the same."""
    own = [layer + end for layer in adapters.layers for end in (DOWN, UP)]
    held = set(weights.settable_names(trainer)).difference(own)
    changed = sorted(held.intersection([*weights.changing_names(trainer), *adapters.loaded]))
    _check_peft_can_apply(trainer, adapters, changed)

    state = _state_keys(adapters, held)
    modules, copied = _modules(adapters, state), list(adapters.modules_to_save)
    for module in sorted(set(map(module_of, changed))):
        if not peft_config.is_inside(module, copied) and _can_be_copied(module, adapters, held, state, modules):
            copied.append(module)
    in_copies = {key for key in state if peft_config.is_inside(module_of(key), copied)}
    others = sorted({*changed, *(in_copies & held)})

    tensors = {PREFIX + name: weights.view_of(trainer, name) for name in own}
    tensors |= {_key_of(name, adapters): weights.view_of(trainer, name) for name in others}
    # The count of batches is not kept here. peft needs the key, and casts the value.
    tensors |= {PREFIX + key: np.zeros((), np.float32) for key in sorted(in_copies) if weights.is_batch_counter(key)}
    bias = _bias_setting(adapters, set(others) - in_copies)
    return Contents(peft_config.config_for(adapters, modules, copied, bias), tensors, [*own, *others])
