"""How peft names tensors, and which modules the names in its config stand for.

A module is known by its path in the PyTorch model, such as "encoder.0.query". A weight's name goes on from there.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable

from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.compiler.passes.adapter_targets import is_in_multihead_attention
from mslite_train.formats.msfile.manifest import Adapters

KEY_PREFIX = "base_model.model."  # Every tensor's key in peft's file starts with this.


def module_of(weight_name: str) -> str:
    return weight_name.rpartition(".")[0]


def matrix_names(layers: Iterable[str]) -> list[str]:
    """Return the names of the two LoRA matrices of each layer."""
    return [layer + suffix for layer in layers for suffix in (LORA_A_SUFFIX, LORA_B_SUFFIX)]


def is_named(module: str, names: Iterable[str]) -> bool:
    """Whether one of the names stands for that module. To peft, a name stands for each path that ends in it."""
    return any(f".{module}".endswith(f".{name}") for name in names)


def is_inside(module: str, names: Iterable[str]) -> bool:
    """Whether one of the names stands for that module, or for one that contains it."""
    return any(f".{name}." in f".{module}." for name in names)


def bypassed_layers(adapters: Adapters, weight_names: Collection[str]) -> list[str]:
    """Return the adapted layers whose weight PyTorch also reads without calling their module, and so peft's adapter."""
    in_attention = {layer for layer in adapters.layers if is_in_multihead_attention(layer, weight_names)}
    return sorted({*adapters.bypassed, *in_attention})
