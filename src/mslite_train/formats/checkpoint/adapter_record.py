"""The copy of its config that an adapter's weights file holds, and how to tell a folder from before that copy."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

_CONFIG_COPY_KEY = "mslite-train adapter"
_VERSION = 1
# Before the copy, this package wrote a config with just these keys.
_OLD_CONFIG_KEYS = {"peft_type", "r", "lora_alpha", "bias", "lora_dropout", "target_modules", "modules_to_save"}


def encode_config_copy(config: Mapping[str, Any]) -> dict[str, str]:
    """Return the entry to add to the weights file's metadata."""
    return {_CONFIG_COPY_KEY: json.dumps({"version": _VERSION, "config": config})}


def decode_config_copy(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """Return the config that was saved with the weights, or None if their metadata has none."""
    if _CONFIG_COPY_KEY not in metadata:
        return None
    match json.loads(metadata[_CONFIG_COPY_KEY]):
        case {"version": int(version)} if version > _VERSION:
            raise ValueError(f"it has the newer version {version}, and this is {_VERSION}. Upgrade mslite-train")
        case {"version": int(), "config": dict(config)}:
            return config
    raise ValueError("its metadata is damaged")


def follows_peft(config: Mapping[str, Any], metadata: Mapping[str, str]) -> bool:
    """Whether the folder means what peft makes of it. One from before the copy means what it meant to this package."""
    return config.keys() != _OLD_CONFIG_KEYS or _CONFIG_COPY_KEY in metadata
