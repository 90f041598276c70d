"""Checks and writes peft's adapter_config.json. Of all that it can describe, only plain LoRA is supported."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from mslite_train.arguments import format_items
from mslite_train.formats.msfile.manifest import Adapters
from mslite_train.training.peft.names import is_named

# peft's Auto classes and other runtimes find the base model by these, so a loaded config's are written back.
DESCRIPTIVE_KEYS = "base_model_name_or_path", "revision", "task_type", "auto_mapping"
_CHECKED_KEYS = "peft_type", "r", "lora_alpha", "init_lora_weights", "bias"
_MODULE_LIST_KEYS = "target_modules", "exclude_modules", "modules_to_save"
# These may have any value. What they decide shows in the tensors, or matters only to training, or only under
# another key that is refused.
_HARMLESS_KEYS = (
    "peft_version",
    "inference_mode",
    "runtime_config",
    "lora_dropout",
    "fan_in_fan_out",
    "layers_to_transform",
    "layers_pattern",
    "ensure_weight_tying",
    "eva_config",
    "corda_config",
    "astra_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_core",
    "qalora_group_size",
)
# The other initializations take the adapter's first value out of the base's weights.
_PLAIN_INITIALIZATIONS = True, False, "gaussian", "eva", "orthogonal", "nora", "mica"
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


def rank_and_alpha(config: Mapping[str, Any]) -> tuple[object, object]:
    return config.get("r", _DEFAULT_RANK), config.get("lora_alpha", _DEFAULT_ALPHA)


def _is_set(value: object) -> bool:
    return value is not None and value is not False and value not in ({}, [])


def _check_is_plain_lora(config: Mapping[str, Any]) -> None:
    known_keys = {*DESCRIPTIVE_KEYS, *_CHECKED_KEYS, *_MODULE_LIST_KEYS, *_HARMLESS_KEYS}
    unsupported = [key for key, value in config.items() if key not in known_keys and _is_set(value)]
    initialization = config.get("init_lora_weights") or False
    lower_case = initialization.lower() if isinstance(initialization, str) else initialization
    if lower_case not in _PLAIN_INITIALIZATIONS:
        unsupported.append(f"init_lora_weights={initialization}")
    if config.get("bias", "none") not in ("none", "all", "lora_only"):
        unsupported.append(f"bias={config['bias']}")
    if unsupported:
        raise ValueError(
            f"its config sets {format_items(unsupported)}, and only plain LoRA is supported. "
            "Merge it into its base with peft, and export that"
        )


def checked_config(config: object, adapters: Adapters) -> dict[str, Any]:
    """Return the parsed JSON if it describes the model's adapters, or raise ValueError with a clause."""
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ValueError("it is no LoRA adapter")
    _check_is_plain_lora(config)
    for key in _MODULE_LIST_KEYS:
        value = config.get(key) or []
        is_pattern = isinstance(value, str) and key != "modules_to_save"
        is_list_of_names = isinstance(value, list) and all(isinstance(name, str) for name in value)
        if not (is_pattern or is_list_of_names):
            raise ValueError(f"its {key} is no list of names")
    rank, alpha = rank_and_alpha(config)
    if (rank, alpha) != (adapters.rank, adapters.alpha):
        raise ValueError(
            f"it needs LoRA(rank={rank}, alpha={alpha}), "
            f"and the model has rank={adapters.rank} and alpha={adapters.alpha:g}"
        )
    return config


def is_targeted(config: Mapping[str, Any], layer: str) -> bool:
    """Whether peft would put an adapter on that layer.

    A regular expression from a file could run for ever, so under one the tensors alone say what is adapted.
    """
    targets = config.get("target_modules")
    excluded = config.get("exclude_modules")
    if isinstance(excluded, list) and is_named(layer, excluded):
        return False
    return is_named(layer, targets) if isinstance(targets, list) else True


def _target_modules(layers: Collection[str], modules: Collection[str]) -> list[str] | str:
    """Return the layers as a list, or as a regular expression where their names would stand for other modules too."""
    # A name such as "0" is in every nested Sequential, whose modules may not all be known.
    is_ambiguous = any(layer.partition(".")[0].isdigit() for layer in layers)
    is_ambiguous |= any(is_named(module, layers) for module in modules if module not in layers)
    return "|".join(map(re.escape, layers)) if is_ambiguous else list(layers)


def make_config(adapters: Adapters, modules: Collection[str], modules_to_save: list[str], bias: str) -> dict[str, Any]:
    """Return the config for those adapters. `modules` has the path of each known module of the source."""
    return {
        "peft_type": "LORA",
        **{key: adapters.config.get(key) for key in DESCRIPTIVE_KEYS},
        "r": adapters.rank,
        "lora_alpha": adapters.alpha,
        "lora_dropout": adapters.dropout,
        "fan_in_fan_out": adapters.fan_in_fan_out,
        "bias": bias,
        "target_modules": _target_modules(adapters.layers, modules),
        "modules_to_save": modules_to_save or None,
    }
