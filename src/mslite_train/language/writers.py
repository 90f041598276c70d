"""`LanguageModel.save_adapter` and `export`: chooses the format by the path, and guards what must not be written over.

The two checks need no model, so the command runs them before it trains.
"""

from __future__ import annotations

import os
from pathlib import Path

from huggingface_hub import constants as hub_constants

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.compiler.frontends.huggingface.config import CONFIG_NAME
from mslite_train.errors import InputError
from mslite_train.language import merged_folder
from mslite_train.language.base_model import BaseModel
from mslite_train.language.llama_cpp import files as gguf_files
from mslite_train.language.llama_cpp.architecture import check_architecture
from mslite_train.language.merging import changes_of
from mslite_train.system.files import PathLike, check_writable, path_of, suffix_of
from mslite_train.training.peft import adapters as peft_adapters


def check_adapter(base: BaseModel, path: PathLike) -> None:
    _check_destination(base, path)
    if _is_gguf(path):
        check_architecture(base.contents.config)
    elif Path(path_of(path), CONFIG_NAME).exists():
        raise InputError(
            f"{path_of(path)} holds a model, which transformers would no longer load with an adapter beside it. "
            "Choose another folder."
        )


def save_adapter(model: TrainModel, base: BaseModel, path: PathLike) -> None:
    check_adapter(base, path)
    if _is_gguf(path):
        gguf_files.write_adapter(path, base.contents.config, changes_of(trainer_of(model)))
    else:
        description = {"base_model_name_or_path": base.name, "task_type": "CAUSAL_LM"}
        peft_adapters.save_adapter(trainer_of(model), path, description)


def check_export(base: BaseModel, path: PathLike) -> None:
    _check_export_path(base, path)
    if _is_gguf(path):
        gguf_files.check_model(base.contents)


def export(model: TrainModel, base: BaseModel, path: PathLike) -> None:
    _check_export_path(base, path)
    trainer = trainer_of(model)
    with trainer.locked(reads_base=False):
        trainer.release_activations()  # A large vocabulary needs their room.
    changes = changes_of(trainer)
    if _is_gguf(path):
        gguf_files.write_model(path, base.contents, changes)
    else:
        merged_folder.write_folder(Path(path_of(path)), base.contents, changes)


def _is_gguf(path: PathLike) -> bool:
    return suffix_of(path) == "gguf"


def _check_export_path(base: BaseModel, path: PathLike) -> None:
    _check_destination(base, path)
    if _is_gguf(path):
        return
    merged_folder.check_replaceable(Path(path_of(path)))


def _check_destination(base: BaseModel, path: PathLike) -> None:
    """Refuse a path that cannot be written, or that would change the base model. A GGUF file beside it does not."""
    if not path_of(path):
        raise InputError("The path is empty.")
    target = Path(os.path.realpath(path_of(path)))
    if target.is_relative_to(os.path.realpath(hub_constants.HF_HUB_CACHE)):
        raise InputError(f"{path_of(path)} is in the Hugging Face hub's cache. Choose a place outside of it.")
    if _is_gguf(path):
        check_writable(path)
        return
    if suffix_of(path)[:1].isalpha() and not os.path.lexists(path):  # A name such as qwen2.5-tuned has no suffix.
        raise InputError(
            f"{path_of(path)} ends in .{suffix_of(path)}, and a language model or its adapter is written as .gguf, "
            "or as a folder under a name with no suffix."
        )
    if target.is_relative_to(os.path.realpath(base.folder)):
        raise InputError(f"{path_of(path)} is the base model's folder, or inside it. Choose a place outside of it.")
    existing = next(folder for folder in (target, *target.parents) if folder.exists())
    if not existing.is_dir():
        raise InputError(f"{path_of(path)} cannot become a folder, since {existing} is a file.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{path_of(path)} cannot be written, since {existing} is read-only.")
