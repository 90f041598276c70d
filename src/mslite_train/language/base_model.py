"""Finds the folder of a base model, given its path or its name on the Hugging Face hub."""

from __future__ import annotations

import importlib.util
import os
import re
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from mslite_train.api.sources import explain_errors
from mslite_train.compiler.frontends.huggingface.config import CONFIG_NAME, read_config
from mslite_train.compiler.frontends.huggingface.folder import (
    INDEX_NAME,
    WEIGHTS_NAME,
    Folder,
    open_folder,
    shard_names,
)
from mslite_train.errors import InputError, ModelError, UnsupportedError
from mslite_train.language.tokenizer_config import read_tokenizer_config
from mslite_train.system.files import PathLike, path_of

_EXTRA_MODULES = "gguf", "huggingface_hub", "jinja2", "tokenizers"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_OPTIONAL_FILES = "tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "generation_config.json"


@dataclass(frozen=True)
class BaseModel:
    """The model that adapters are trained on. `name` is its name on the hub, or else its folder's absolute path."""

    name: str
    folder: Path
    contents: Folder  # As it was found. Reading a tensor fails once its file has changed.


def find_model(name_or_folder: PathLike) -> BaseModel:
    """Return the model in that folder. If there is none, download what the hub's cache lacks of the one so named."""
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES)):
        raise UnsupportedError("Language models need the extra language: pip install 'mslite-train[language]'.")
    name = path_of(name_or_folder)
    if os.path.isdir(name):
        folder = os.path.abspath(name)
        return _open_model(folder, Path(folder))
    if not isinstance(name_or_folder, str) or os.path.exists(name) or not _HUB_NAME.fullmatch(name):
        raise InputError(
            f"{name} is neither a folder with config.json and safetensors, nor a name on the Hugging Face hub, "
            "such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    return _open_model(name, _download_model(name))


def _open_model(name: str, folder: Path) -> BaseModel:
    with explain_errors(name, "made trainable"):
        return BaseModel(name, folder, open_folder(folder))


def _download_model(name: str) -> Path:
    repository = _Repository(name)
    folder = repository.require(CONFIG_NAME).parent
    with explain_errors(name, "made trainable"):  # An unknown architecture is refused before the large download.
        read_config(folder)
    repository.require("tokenizer.json")
    # The weights come last. So a download that has them has not been cut off before one of these.
    has_weights = (folder / WEIGHTS_NAME).exists() or (folder / INDEX_NAME).exists()
    if not (has_weights and read_tokenizer_config(folder).chat_template):
        for file_name in _OPTIONAL_FILES:
            repository.fetch(file_name)
    if not (folder / INDEX_NAME).exists() and not repository.fetch(WEIGHTS_NAME):
        repository.require(INDEX_NAME, f"{WEIGHTS_NAME} or {INDEX_NAME}")
    if not (folder / WEIGHTS_NAME).exists():
        with explain_errors(name, "made trainable"):
            shards = shard_names(folder / INDEX_NAME)
        for shard in shards:
            repository.require(shard)
    return folder


class _Repository:
    """One revision of a model on the hub: the cached one if there is one, so that a later run needs no network."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._revision: str | None = None
        self._failure: Exception | None = None  # Why the hub does not serve this model. It is then not asked again.

    def fetch(self, file_name: str) -> Path | None:
        """Return the file's path in the cache, or None if the model has no such file or the hub is out of reach."""
        import huggingface_hub
        from huggingface_hub import errors

        try:
            # Besides a path or None, this may return a mark for a file that the hub is known not to have.
            path = huggingface_hub.try_to_load_from_cache(self._name, file_name, revision=self._revision)
            if path is None and not self._failure:
                path = huggingface_hub.hf_hub_download(self._name, file_name, revision=self._revision)
        except (errors.LocalEntryNotFoundError, errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            # The client also reports a mirror's plain 404 in this way.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if status != HTTPStatus.NOT_FOUND or self._revision is None:
                self._failure = error
            return None
        except errors.EntryNotFoundError:
            return None
        except MemoryError:
            raise
        except Exception as error:  # The client passes on the errors of its HTTP library, which differs by version.
            raise InputError(f"{file_name} of {self._name} could not be downloaded: {error}") from None
        if not isinstance(path, str):
            return None
        self._revision = Path(path).parent.name
        return Path(path)

    def require(self, file_name: str, description: str = "") -> Path:
        path = self.fetch(file_name)
        if path:
            return path
        if self._failure:
            raise InputError(
                f"There is no folder {self._name}, and {file_name} could not be downloaded from a model of that name. "
                "Check the name and the network. A gated model needs `hf auth login`. "
                f"The hub's client says: {' '.join(str(self._failure).split())}"
            )
        raise ModelError(f"{self._name} has no {description or file_name} on the hub, which a language model needs.")
