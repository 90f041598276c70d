"""Adapters in peft's folder: a config, and safetensors with the adapters and each other layer that trains."""

from __future__ import annotations

import json
import re
from pathlib import Path

from mslite_train.arguments import listing
from mslite_train.errors import InputError, UnsupportedError
from mslite_train.files import PathLike, path_of, write_atomically
from mslite_train.lora import DOWN, UP
from mslite_train.msfile.manifest import Adapters
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import tensor_files

_CONFIG, _WEIGHTS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
_NUMBERED = re.compile(r"^(onnx::|val_\d+$|\d+$|Attention_\d+_qkv)")
_LONGEST_CONFIG = 2**24
# Each of these changes what an adapter computes.
_VARIANTS = (
    "use_dora",
    "use_rslora",
    "use_qalora",
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "alora_invocation_tokens",
)
# These take the adapter's start out of the base's weights.
_CHANGING_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"


def _adapters_of(trainer: Trainer) -> Adapters:
    if not trainer.manifest.adapters:
        raise UnsupportedError("The model has no adapters. Make it with make_trainable(lora=mt.LoRA(...)).")
    return trainer.manifest.adapters


def _module(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"))] if "." in name or "/" in name else name


def save_adapter(trainer: Trainer, folder: PathLike) -> None:
    """peft keeps a layer that trains beside the adapters whole."""
    adapters, path = _adapters_of(trainer), Path(path_of(folder))
    with trainer.held(reads_base=False):
        own = [layer + end for layer in adapters.layers for end in (DOWN, UP)]
        others = [name for name in weights.names_of(trainer) if not name.endswith((DOWN, UP))]
        trained = [name for name in others if weights.is_trainable(trainer, name)]
        modules = {_module(name) for name in trained}
        if both := modules & adapters.layers.keys():
            raise UnsupportedError(
                f"peft has no place for a layer that has an adapter and trains too, as {listing(sorted(both))} "
                "does. Use save_weights(trainable=True)."
            )
        if tied := [name for name in trained if name in adapters.tied]:
            raise UnsupportedError(
                f"{listing(tied)} trains and serves two layers, of which peft would change one. "
                "Use save_weights(trainable=True)."
            )
        if unnamed := [name for name in (*adapters.layers, *trained) if _NUMBERED.search(name)]:
            raise UnsupportedError(
                f"peft would pass over {listing(unnamed, 3)}, whose name an exporter has made up. "
                "Use save_weights(trainable=True), or an export that is not optimized."
            )
        saved = [*own, *(name for name in others if _module(name) in modules)]
        config = {"peft_type": "LORA", "r": adapters.rank, "lora_alpha": adapters.alpha, "bias": "none"}
        config |= {"lora_dropout": adapters.dropout, "target_modules": [*adapters.layers]}
        path.mkdir(parents=True, exist_ok=True)
        tensors = {_PREFIX + name: weights.view_of(trainer, name) for name in saved}
        tensor_files.write(path / _WEIGHTS, tensors, {"format": "pt"})
        text = json.dumps(config | {"modules_to_save": sorted(modules) or None}, indent=2)
        write_atomically(path / _CONFIG, [text.encode()])


def _check_config(config: object, adapters: Adapters) -> None:
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise ValueError("it is no LoRA adapter")
    variants = [key for key in _VARIANTS if config.get(key)]
    variants += ["init_lora_weights"] * str(config.get("init_lora_weights")).lower().startswith(_CHANGING_THE_BASE)
    if variants:
        raise ValueError(f"it has {listing(variants)}, and only plain LoRA is supported")
    if (config.get("r"), config.get("lora_alpha")) != (adapters.rank, adapters.alpha):
        raise ValueError(
            f"it needs LoRA(rank={config.get('r')}, alpha={config.get('lora_alpha')}), "
            f"and the model has rank={adapters.rank} and alpha={adapters.alpha:g}"
        )


def load_adapter(trainer: Trainer, folder: PathLike) -> None:
    adapters, path = _adapters_of(trainer), Path(path_of(folder))
    with trainer.held(), open(path / _CONFIG, "rb") as config, open(path / _WEIGHTS, "rb") as stream:
        try:
            _check_config(json.loads(config.read(_LONGEST_CONFIG)), adapters)
            file = tensor_files.TensorFile(stream)
            names = {name.removeprefix(_PREFIX): name for name in file.shapes}
            if missing := [layer for layer in adapters.layers if not {layer + DOWN, layer + UP} <= names.keys()]:
                has = [name.removesuffix(DOWN) for name in names if name.endswith(DOWN)]
                raise ValueError(f"it lacks the layers {listing(missing, 3)}, and has {listing(has, 3) or 'none'}")
            weights.set_weights(trainer, {name: file.read(stored) for name, stored in names.items()}, strict=True)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be loaded as an adapter: {str(error).rstrip('.')}.") from None
