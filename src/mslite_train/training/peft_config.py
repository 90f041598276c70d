"""peft's adapter_config.json: which settings are plain LoRA, and which modules its lists of names stand for."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from mslite_train.arguments import listing
from mslite_train.formats.msfile.manifest import Adapters

# peft's Auto classes and other runtimes find the base by these.
DESCRIPTIVE_KEYS = "base_model_name_or_path", "revision", "task_type", "auto_mapping"
_CHECKED_KEYS = "peft_type", "r", "lora_alpha", "init_lora_weights", "bias"
_LIST_KEYS = "target_modules", "exclude_modules", "modules_to_save"
# What these decide shows in the tensors, or matters only to training, or only under another key that is refused.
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


def scaling_of(config: Mapping[str, Any]) -> tuple[object, object]:
    """The rank and alpha."""
    return config.get("r", _DEFAULT_RANK), config.get("lora_alpha", _DEFAULT_ALPHA)


def _is_set(value: object) -> bool:
    return value is not None and value is not False and value not in ({}, [])


def _check_is_plain(config: Mapping[str, Any]) -> None:
    known = {*DESCRIPTIVE_KEYS, *_CHECKED_KEYS, *_LIST_KEYS, *_HARMLESS_KEYS}
    others = [key for key, value in config.items() if key not in known and _is_set(value)]
    start = config.get("init_lora_weights") or False
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_INITIALIZATIONS:
        others.append(f"init_lora_weights={start}")
    if config.get("bias", "none") not in ("none", "all", "lora_only"):
        others.append(f"bias={config['bias']}")
    if others:
        raise ValueError(
            f"its config sets {listing(others)}, and only plain LoRA is supported. "
            "Merge it into its base with peft, and export that"
        )


def checked(config: object, adapters: Adapters) -> dict[str, Any]:
    """Raises ValueError with a clause unless it is the config of such adapters."""
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ValueError("it is no LoRA adapter")
    _check_is_plain(config)
    for key in _LIST_KEYS:
        value = config.get(key) or []
        is_pattern = isinstance(value, str) and key != "modules_to_save"
        if not (is_pattern or (isinstance(value, list) and all(isinstance(name, str) for name in value))):
            raise ValueError(f"its {key} is no list of names")
    rank, alpha = scaling_of(config)
    if (rank, alpha) != (adapters.rank, adapters.alpha):
        raise ValueError(
            f"it needs LoRA(rank={rank}, alpha={alpha}), "
            f"and the model has rank={adapters.rank} and alpha={adapters.alpha:g}"
        )
    return config


def is_named(module: str, names: Iterable[str]) -> bool:
    """To peft, a name stands for each module whose path ends in it."""
    return any(f".{module}".endswith(f".{name}") for name in names)


def is_inside(path: str, names: Iterable[str]) -> bool:
    """Whether it is a module that one of the names stands for, or a part of one."""
    return any(f".{name}." in f".{path}." for name in names)


def is_targeted(config: Mapping[str, Any], layer: str) -> bool:
    """A regular expression from a file could run for ever, so under one the tensors alone say what is adapted."""
    targets, excluded = config.get("target_modules"), config.get("exclude_modules")
    if isinstance(excluded, list) and is_named(layer, excluded):
        return False
    return is_named(layer, targets) if isinstance(targets, list) else True


def _target_modules(layers: Collection[str], modules: Collection[str]) -> list[str] | str:
    """A regular expression where a list could stand for other modules too, as "0" does in nested Sequentials."""
    is_ambiguous = any(layer.partition(".")[0].isdigit() for layer in layers)
    is_ambiguous |= any(is_named(module, layers) for module in modules if module not in layers)
    return "|".join(map(re.escape, layers)) if is_ambiguous else list(layers)


def config_for(adapters: Adapters, modules: Collection[str], modules_to_save: list[str], bias: str) -> dict[str, Any]:
    """`modules` has the path of each known module of the source."""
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
