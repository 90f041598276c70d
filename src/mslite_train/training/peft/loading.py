"""Matches the tensors of peft's folder with the model's weights, and checks that peft would use them the same way.

Faults raise ValueError with a clause. Nothing here changes the model. The caller holds the model's lock.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.formats.msfile.manifest import Adapters
from mslite_train.formats.tensor_files import TensorFile
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.peft.config import is_targeted
from mslite_train.training.peft.names import KEY_PREFIX, bypassed_layers, is_inside, matrix_names, module_of

# With bias="all", peft also writes the biases inside of its wrappers for modules_to_save, and reads neither back.
_INSIDE_A_WRAPPER = re.compile(r"\.(original_module|modules_to_save)\.")


def read_weights(trainer: Trainer, adapters: Adapters, file: TensorFile) -> dict[str, Array]:
    """Return the file's tensors under the model's names."""
    if unprefixed := [key for key in file.shapes if not key.startswith(KEY_PREFIX)]:
        raise ValueError(
            f"peft would pass over its tensors {format_items(unprefixed, 3)}, which do not start with {KEY_PREFIX!r}"
        )
    model_names = set(weights.settable_names(trainer))
    keys_by_name = {_weight_name(key, adapters, model_names): key for key in file.shapes}
    if missing := [
        layer for layer in adapters.layers if not {layer + LORA_A_SUFFIX, layer + LORA_B_SUFFIX} <= keys_by_name.keys()
    ]:
        present = [name.removesuffix(LORA_A_SUFFIX) for name in keys_by_name if name.endswith(LORA_A_SUFFIX)]
        raise ValueError(
            f"it lacks the layers {format_items(missing, 3)}, and has {format_items(present, 3) or 'none'}"
        )
    extra_keys = {
        name: key for name, key in keys_by_name.items() if not (name in model_names or _INSIDE_A_WRAPPER.search(name))
    }
    _check_extra_tensors(file, extra_keys, adapters)
    return {name: file.read(key) for name, key in keys_by_name.items() if name in model_names}


def _weight_name(key: str, adapters: Adapters, model_names: Collection[str]) -> str:
    """Return the model's name for a key of the file. peft moves an adapted module to `base_layer`, in its wrapper."""
    name = key.removeprefix(KEY_PREFIX)
    if name in model_names:
        return name
    layer, _, parameter = name.rpartition(".base_layer.")
    if parameter == "weight" and adapters.layers.get(layer) in adapters.tied:
        return adapters.layers[layer]  # The exporter chose one of the tied weight's two names.
    return f"{layer}.{parameter}" if layer else name


def _check_extra_tensors(file: TensorFile, keys_by_name: Mapping[str, str], adapters: Adapters) -> None:
    """Raise unless the tensors that the model has no weight for are without effect."""
    layers = [name.removesuffix(LORA_B_SUFFIX) for name in keys_by_name if name.endswith(LORA_B_SUFFIX)]
    extra_layers = [layer for layer in layers if layer + LORA_A_SUFFIX in keys_by_name and layer not in adapters.layers]
    # An adapter whose module peft never calls has kept its initial zeros, and adds nothing.
    if trained := [layer for layer in extra_layers if file.read(keys_by_name[layer + LORA_B_SUFFIX]).any()]:
        raise ValueError(
            f"it has adapters on {format_items(trained, 3)}, and the model has none there. "
            'Make the model with targets that include them, as "*" does for every dense layer'
        )
    others = keys_by_name.keys() - set(matrix_names(extra_layers))
    if unknown := sorted(name for name in others if not weights.is_batch_counter(name)):
        raise ValueError(f"it has {format_items(unknown, 3)}, which the model has not")


def changed_base_names(trainer: Trainer, adapters: Adapters, values: Mapping[str, Array]) -> list[str]:
    """Return the weights besides the adapters that `values` would change. `set_weights` lets no int8 weight change."""
    skipped = {*matrix_names(adapters.layers), *trainer.file.manifest.scales}
    return [
        name
        for name, array in values.items()
        if name not in skipped and not np.array_equal(array, weights.view_of(trainer, name))
    ]


def check_peft_would_agree(
    trainer: Trainer,
    adapters: Adapters,
    config: Mapping[str, Any],
    loaded_names: Collection[str],
    changed_names: Collection[str],
) -> None:
    """Raise unless peft would compute with this config and these weights what the model will."""
    model_names = set(weights.names_of(trainer))
    copied_modules = config.get("modules_to_save") or []
    for layer in adapters.layers:
        if not is_targeted(config, layer) or is_inside(layer, copied_modules):
            raise ValueError(f"its config does not target {layer!r}, so peft would pass over that layer's adapter")
    if bypassed := bypassed_layers(adapters, model_names):
        raise ValueError(
            f"peft adapts the calls of one linear module, and the weight of {format_items(bypassed, 3)} is shared, "
            "or is read by another kind of module"
        )
    copied_names = {name for name in model_names if is_inside(module_of(name), copied_modules)}
    if lacking := sorted(copied_names.difference(loaded_names)):
        raise ValueError(f"its modules_to_save include {format_items(lacking, 3)}, which it lacks")
    if shared := sorted(copied_names.intersection(changed_names, {*adapters.tied, *adapters.shared})):
        raise ValueError(
            f"its modules_to_save give one layer a copy of {format_items(shared, 3)}, which serves two layers here. "
            "Export the model with those weights untied"
        )
    if folded := sorted(set(loaded_names).intersection(adapters.folded)):
        raise ValueError(
            f"it has {format_items(folded, 3)}, into which the model's exporter has folded a batch norm. "
            "Export the model with optimize=False"
        )
