"""Reads what a Hugging Face folder says about its tokenizer, besides tokenizer.json."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mslite_train.errors import ModelError
from mslite_train.limits import MAX_CONFIG_BYTES


@dataclass(frozen=True)
class TokenizerConfig:
    chat_template: str | None
    special_tokens: dict[str, str]  # Their texts, by keys such as "bos_token". A template has these as variables.
    stop_ids: tuple[int, ...]  # The tokens at which the model's configs end an answer.
    raw: dict[str, Any]  # All of tokenizer_config.json.


def read_tokenizer_config(folder: Path) -> TokenizerConfig:
    raw = _read_object(folder / "tokenizer_config.json")
    # As in transformers, the older file counts only for a config that does not list the added tokens itself.
    entries = raw if "added_tokens_decoder" in raw else raw | _read_object(folder / "special_tokens_map.json")
    if isinstance(extra_tokens := entries.get("extra_special_tokens"), dict):
        entries = entries | extra_tokens
    special_tokens = {}
    for key, entry in entries.items():
        text = entry.get("content") if isinstance(entry, dict) else entry
        if key.endswith("_token") and isinstance(text, str):
            special_tokens[key] = text
    return TokenizerConfig(_chat_template(folder, raw), special_tokens, _stop_ids(folder), raw)


def _chat_template(folder: Path, raw: dict[str, Any]) -> str | None:
    template = _read_text(folder / "chat_template.jinja") or raw.get("chat_template")
    if isinstance(template, list):  # The others are for tools and documents.
        defaults = [entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default"]
        template = defaults[0].get("template") if defaults else template
    if not isinstance(template, str | None):
        raise ModelError(f"The chat_template in {folder} is neither text, nor a list with one that is named 'default'.")
    return template or None


def _stop_ids(folder: Path) -> tuple[int, ...]:
    ids: list[object] = []
    for name in "generation_config.json", "config.json":
        entry = _read_object(folder / name).get("eos_token_id")
        ids += entry if isinstance(entry, list) else [entry]
    return tuple(dict.fromkeys(token for token in ids if isinstance(token, int) and token >= 0))


def _read_text(path: Path) -> str | None:
    if not path.is_file():
        return None
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ModelError(f"{path} has more than the {MAX_CONFIG_BYTES >> 20} MiB that a config may have.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8: {error}.") from None


def _read_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file, or an empty one if there is no such file."""
    text = _read_text(path)
    try:
        value = {} if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object, and holds a {type(value).__name__}.")
    return value
