"""Writes a Hugging Face folder with the adapters merged into its weights.

The weights are float32, whatever the base's are. bfloat16 has 8 bits of precision, and would round away much of a small
change.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mslite_train.compiler.frontends.huggingface.config import CONFIG_NAME, read_json
from mslite_train.compiler.frontends.huggingface.folder import HEAD, WEIGHTS_NAME, Folder
from mslite_train.errors import InputError
from mslite_train.formats import tensor_files
from mslite_train.language.merging import Changes, merged_tensors
from mslite_train.language.tokenizer import Tokenizer
from mslite_train.system.files import Bytes, write_together

_GENERATION_NAME = "generation_config.json"
_TOKENIZER_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_MARK_KEY = "mslite-train merged"  # In the weights' header, it tells a folder that a later export may replace.
_MARK_VERSION = "1"


def check_replaceable(path: Path) -> None:
    """Refuse a folder that has files, unless it is an earlier export."""
    if path.is_dir() and any(not file.name.startswith(".") for file in path.iterdir()) and not _is_export(path):
        raise InputError(f"{path} has files that are not those of an earlier export. Choose a new or an empty folder.")


def _is_export(path: Path) -> bool:
    if not (path / WEIGHTS_NAME).is_file():
        return False
    with open(path / WEIGHTS_NAME, "rb") as file:
        try:
            return _MARK_KEY in tensor_files.TensorFile(file).metadata
        except ValueError:
            return False


def write_folder(path: Path, base: Folder, changes: Changes) -> None:
    tensors = merged_tensors(base, changes)
    config = read_json(base.path / CONFIG_NAME, dict[str, Any])
    config["dtype"] = config["torch_dtype"] = "float32"  # The second is the key of transformers 4.
    config["tie_word_embeddings"] = HEAD not in tensors

    files: dict[str, Iterable[Bytes]] = {
        WEIGHTS_NAME: tensor_files.chunks(tensors, {"format": "pt", _MARK_KEY: _MARK_VERSION}),
        **{name: [(base.path / name).read_bytes()] for name in _TOKENIZER_NAMES if (base.path / name).is_file()},
        _GENERATION_NAME: [json.dumps(_generation_config(base), indent=2).encode()],
        CONFIG_NAME: [json.dumps(config, indent=2).encode()],  # The folder does not load until this last one is there.
    }
    path.mkdir(parents=True, exist_ok=True)
    write_together((path / name, chunks) for name, chunks in files.items())
    for name in set(_TOKENIZER_NAMES).difference(files):  # An earlier export of another base has left them.
        (path / name).unlink(missing_ok=True)


def _generation_config(base: Folder) -> dict[str, Any]:
    """Return the base's, made to stop also at the end of turn that training has taught."""
    path = base.path / _GENERATION_NAME
    ids = {"bos_token_id": base.config.bos_token_id, "pad_token_id": base.config.pad_token_id}
    config = read_json(path, dict[str, Any]) if path.is_file() else ids
    config.pop("_from_model_config", None)  # With that, transformers may prefer the ids in config.json.
    return config | {"eos_token_id": Tokenizer(base.path).stop_ids() or None}
