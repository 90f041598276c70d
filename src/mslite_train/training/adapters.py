"""Adapters in peft's folder: a config, and safetensors with the adapters and each other weight that has changed."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mslite_train.arguments import listing
from mslite_train.errors import InputError, UnsupportedError
from mslite_train.formats import tensor_files
from mslite_train.formats.msfile.manifest import Adapters
from mslite_train.runtime import class_names, weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.system.files import PathLike, path_of, write_together
from mslite_train.training import bases, peft_config, peft_loading, peft_saving, weight_metadata
from mslite_train.training.replaced_heads import forget_names_of_replaced_heads

_CONFIG, _WEIGHTS, _PICKLED_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_LONGEST_CONFIG = 2**24
_KEY, _VERSION = "mslite-train adapter", 1  # The weights' metadata has a copy of the config that was saved with them.
# Before that copy, the config had just these keys. Such a folder means what it meant here, whatever peft makes of it.
_FIRST_KEYS = {"peft_type", "r", "lora_alpha", "bias", "lora_dropout", "target_modules", "modules_to_save"}


def _adapters_of(trainer: Trainer) -> Adapters:
    if not trainer.file.manifest.adapters:
        raise UnsupportedError("The model has no adapters. Make it with make_trainable(lora=mt.LoRA(...)).")
    return trainer.file.manifest.adapters


def save_adapter(trainer: Trainer, folder: PathLike) -> None:
    path = Path(path_of(folder))
    with trainer.locked(reads_base=False):
        contents = peft_saving.contents_of(trainer, _adapters_of(trainer))
        weights.check_finite_weights(trainer)
        metadata = {"format": "pt", _KEY: json.dumps({"version": _VERSION, "config": contents.config})}
        metadata |= weight_metadata.metadata_for(trainer, contents.names)
        config = json.dumps(contents.config, indent=2).encode()
        path.mkdir(parents=True, exist_ok=True)
        write_together([(path / _WEIGHTS, tensor_files.chunks(contents.tensors, metadata)), (path / _CONFIG, [config])])


def load_adapter(trainer: Trainer, folder: PathLike) -> None:
    path = Path(path_of(folder))
    with trainer.locked():
        adapters = _adapters_of(trainer)
        try:
            if (path / _PICKLED_WEIGHTS).exists() and not (path / _WEIGHTS).exists():
                raise ValueError(f"its {_PICKLED_WEIGHTS} is a pickle, which is never opened. Save it as safetensors")
            with open(path / _WEIGHTS, "rb") as stream:
                file = tensor_files.TensorFile(stream)
                _load(trainer, adapters, _config_of(path, file, adapters), file)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be loaded as an adapter: {str(error).rstrip('.')}.") from None


def _saved_config(metadata: Mapping[str, str]) -> dict[str, Any] | None:
    if _KEY not in metadata:
        return None
    match json.loads(metadata[_KEY]):
        case {"version": int(version)} if version > _VERSION:
            raise ValueError(f"it has the newer version {version}, and this is {_VERSION}. Upgrade mslite-train")
        case {"version": int(), "config": dict(config)}:
            return config
    raise ValueError("its metadata is damaged")


def _config_of(folder: Path, file: tensor_files.TensorFile, adapters: Adapters) -> dict[str, Any]:
    """A save that is killed can leave the weights without a config. Their own copy serves then."""
    saved = _saved_config(file.metadata)
    if saved is not None and not (folder / _CONFIG).exists():
        return peft_config.checked(saved, adapters)
    with open(folder / _CONFIG, "rb") as stream:
        config = peft_config.checked(json.loads(stream.read(_LONGEST_CONFIG)), adapters)
    if saved is not None and peft_config.scaling_of(saved) != peft_config.scaling_of(config):
        rank, alpha = peft_config.scaling_of(saved)
        raise ValueError(f"its weights were saved with rank={rank} and alpha={alpha}, so its {_CONFIG} is not theirs")
    return config


def _load(trainer: Trainer, adapters: Adapters, config: dict[str, Any], file: tensor_files.TensorFile) -> None:
    values = peft_loading.read_weights(trainer, adapters, file)
    changed = peft_loading.changed_names(trainer, adapters, values)
    is_first_format = config.keys() == _FIRST_KEYS and _KEY not in file.metadata
    if not is_first_format:
        peft_loading.check_means_the_same(trainer, adapters, config, values.keys(), changed)
    stored = weight_metadata.checked_metadata(trainer, file.metadata)
    left_over = [name for name in adapters.loaded if name not in values]
    if left_over and bases.KEY not in file.metadata:
        raise ValueError(
            f"it needs the base's {listing(left_over, 3)}, and the model has those of an adapter that was loaded "
            "before. Load it into a model that has had none"
        )
    weights.set_weights(trainer, stored.buffers | values, strict=True)

    forget_names_of_replaced_heads(trainer, changed)
    class_names.adopt(trainer, stored.metadata)
    adapters = replace(
        adapters,
        loaded=tuple(sorted({*adapters.loaded, *changed}.difference(left_over))),
        modules_to_save=() if is_first_format else tuple(config.get("modules_to_save") or ()),
        config={key: config[key] for key in peft_config.DESCRIPTIVE_KEYS if config.get(key) is not None},
    )
    trainer.file.set_manifest(replace(trainer.file.manifest, adapters=adapters))
