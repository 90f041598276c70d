"""`TrainModel.save_adapter` and `load_adapter`, which write and read the folder of Hugging Face's peft library.

That folder has a JSON config, and a safetensors file with the LoRA matrices and each other weight that has changed.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mslite_train.arguments import format_items
from mslite_train.errors import InputError, UnsupportedError
from mslite_train.formats import tensor_files
from mslite_train.formats.checkpoint import adapter_record
from mslite_train.formats.checkpoint.base_record import BASE_KEY
from mslite_train.formats.msfile.manifest import Adapters, Manifest
from mslite_train.formats.tensor_files import TensorFile
from mslite_train.runtime import class_names, weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import PathLike, path_of, write_together
from mslite_train.training.peft import config as peft_config
from mslite_train.training.peft import loading, saving
from mslite_train.training.storage import weight_metadata
from mslite_train.training.storage.replaced_heads import forget_names_of_replaced_heads

_CONFIG_FILE = "adapter_config.json"
_WEIGHTS_FILE = "adapter_model.safetensors"
_PICKLE_FILE = "adapter_model.bin"
_MAX_CONFIG_BYTES = 2**24


def save_adapter(trainer: Trainer, folder: PathLike, description: Mapping[str, str] | None = None) -> None:
    """`description` has the config's entries on the base model and the task. By default they are the loaded ones."""
    path = Path(path_of(folder))
    with trainer.locked(reads_base=False):
        adapters = adapters_of(trainer.file.manifest)
        contents = saving.folder_contents(trainer, replace(adapters, config=description or adapters.config))
        weights.check_finite_weights(trainer)
        metadata = {"format": "pt"} | adapter_record.encode_config_copy(contents.config)
        metadata |= weight_metadata.encode_header(trainer, contents.weight_names)
        config_bytes = json.dumps(contents.config, indent=2).encode()
        path.mkdir(parents=True, exist_ok=True)
        weights_chunks = tensor_files.chunks(contents.tensors, metadata)
        write_together([(path / _WEIGHTS_FILE, weights_chunks), (path / _CONFIG_FILE, [config_bytes])])


def load_adapter(trainer: Trainer, folder: PathLike) -> None:
    path = Path(path_of(folder))
    with trainer.locked():
        adapters = adapters_of(trainer.file.manifest)
        try:
            if (path / _PICKLE_FILE).exists() and not (path / _WEIGHTS_FILE).exists():
                raise ValueError(f"its {_PICKLE_FILE} is a pickle, which is never opened. Save it as safetensors")
            with open(path / _WEIGHTS_FILE, "rb") as stream:
                file = TensorFile(stream)
                _apply_adapter(trainer, adapters, _read_config(path, file, adapters), file)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be loaded as an adapter: {str(error).rstrip('.')}.") from None


def adapters_of(manifest: Manifest) -> Adapters:
    if not manifest.adapters:
        raise UnsupportedError("The model has no adapters. Make it with make_trainable(lora=mt.LoRA(...)).")
    return manifest.adapters


def _read_config(folder: Path, file: TensorFile, adapters: Adapters) -> dict[str, Any]:
    """Return the folder's config. Raises ValueError with a clause unless it fits both the weights and the model."""
    copy = adapter_record.decode_config_copy(file.metadata)
    if copy is not None and not (folder / _CONFIG_FILE).exists():  # A save that is killed can leave it so.
        return peft_config.checked_config(copy, adapters)
    with open(folder / _CONFIG_FILE, "rb") as stream:
        config = peft_config.checked_config(json.loads(stream.read(_MAX_CONFIG_BYTES)), adapters)
    if copy is not None and peft_config.rank_and_alpha(copy) != peft_config.rank_and_alpha(config):
        rank, alpha = peft_config.rank_and_alpha(copy)
        raise ValueError(
            f"its weights were saved with rank={rank} and alpha={alpha}, so its {_CONFIG_FILE} is not theirs"
        )
    return config


def _apply_adapter(trainer: Trainer, adapters: Adapters, config: dict[str, Any], file: TensorFile) -> None:
    """Give the model the folder's weights, or raise ValueError with a clause and change nothing."""
    values = loading.read_weights(trainer, adapters, file)
    changed_names = loading.changed_base_names(trainer, adapters, values)
    follows_peft = adapter_record.follows_peft(config, file.metadata)
    if follows_peft:
        loading.check_peft_would_agree(trainer, adapters, config, values.keys(), changed_names)
    header = weight_metadata.decode_header(trainer, file.metadata)
    # An earlier adapter has set these base weights. A record of the base has just shown that they are right again.
    left_over = [name for name in adapters.loaded if name not in values]
    if left_over and BASE_KEY not in file.metadata:
        raise ValueError(
            f"it needs the base's {format_items(left_over, 3)}, and the model has those of an adapter that was loaded "
            "before. Load it into a model that has had none"
        )
    weights.set_weights(trainer, header.buffers | values, strict=True)

    forget_names_of_replaced_heads(trainer, changed_names)
    class_names.adopt_metadata(trainer, header.metadata)
    # `save_adapter` needs these to write the adapter back in full.
    adapters = replace(
        adapters,
        loaded=tuple(sorted({*adapters.loaded, *changed_names}.difference(left_over))),
        modules_to_save=tuple(config.get("modules_to_save") or ()) if follows_peft else (),
        config={key: config[key] for key in peft_config.DESCRIPTIVE_KEYS if config.get(key) is not None},
    )
    trainer.file.set_manifest(replace(trainer.file.manifest, adapters=adapters))
