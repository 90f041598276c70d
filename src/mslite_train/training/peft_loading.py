"""What the tensors of peft's folder mean for the model. Faults raise ValueError with a clause, and change nothing.

The caller holds the lock.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from mslite_train.arguments import listing
from mslite_train.compiler.lora import DOWN, UP
from mslite_train.formats.msfile.manifest import Adapters
from mslite_train.formats.tensor_files import TensorFile
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training import peft_config
from mslite_train.training.peft_saving import PREFIX, bypassed_layers, module_of

# With bias="all", peft also writes the biases inside of its wrappers for modules_to_save, and reads neither back.
_INSIDE_A_WRAPPER = re.compile(r"\.(original_module|modules_to_save)\.")


def _name_of(key: str, adapters: Adapters, held: Collection[str]) -> str:
    name = key.removeprefix(PREFIX)
    if name in held:
        return name
    layer, _, own = name.rpartition(".base_layer.")
    if own == "weight" and adapters.layers.get(layer) in adapters.tied:  # The exporter chose one of its two names.
        return adapters.layers[layer]
    return f"{layer}.{own}" if layer else name


def _idle_layers(file: TensorFile, keys: Mapping[str, str], adapters: Adapters) -> list[str]:
    """The file's further layers. They must add nothing, as those do whose module peft never calls."""
    found = [name.removesuffix(UP) for name in keys if name.endswith(UP) and name.removesuffix(UP) + DOWN in keys]
    further = [layer for layer in found if layer not in adapters.layers]
    if active := [layer for layer in further if file.read(keys[layer + UP]).any()]:
        raise ValueError(
            f"it has adapters on {listing(active, 3)}, and the model has none there. "
            'Make the model with targets that include them, as "*" does for every dense layer'
        )
    return further


def read_weights(trainer: Trainer, adapters: Adapters, file: TensorFile) -> dict[str, Array]:
    """By the model's names."""
    if foreign := [key for key in file.shapes if not key.startswith(PREFIX)]:
        raise ValueError(f"peft would pass over its tensors {listing(foreign, 3)}, which do not start with {PREFIX!r}")
    held = set(weights.settable_names(trainer))
    keys = {_name_of(key, adapters, held): key for key in file.shapes}
    if missing := [layer for layer in adapters.layers if not {layer + DOWN, layer + UP} <= keys.keys()]:
        has = [name.removesuffix(DOWN) for name in keys if name.endswith(DOWN)]
        raise ValueError(f"it lacks the layers {listing(missing, 3)}, and has {listing(has, 3) or 'none'}")
    unknown = {name for name in keys.keys() - held if not _INSIDE_A_WRAPPER.search(name)}
    idle = _idle_layers(file, {name: keys[name] for name in unknown}, adapters)
    unknown -= {layer + end for layer in idle for end in (DOWN, UP)}
    if unknown := {name for name in unknown if not weights.is_batch_counter(name)}:
        raise ValueError(f"it has {listing(sorted(unknown), 3)}, which the model has not")
    return {name: file.read(key) for name, key in keys.items() if name in held}


def changed_names(trainer: Trainer, adapters: Adapters, values: Mapping[str, Array]) -> list[str]:
    """The weights besides the adapters that would change. `set_weights` sees to it that no int8 weight does."""
    own = {layer + end for layer in adapters.layers for end in (DOWN, UP)}
    others = (name for name in values if name not in own and name not in trainer.file.manifest.scales)
    return [name for name in others if not np.array_equal(values[name], weights.view_of(trainer, name))]


def check_means_the_same(
    trainer: Trainer, adapters: Adapters, config: Mapping[str, Any], given: Collection[str], changed: Collection[str]
) -> None:
    """That peft would compute with the `given` weights what the model will."""
    held, copied = set(weights.names_of(trainer)), config.get("modules_to_save") or []
    for layer in adapters.layers:
        if not peft_config.is_targeted(config, layer) or peft_config.is_inside(layer, copied):
            raise ValueError(f"its config does not target {layer!r}, so peft would pass over that layer's adapter")
    if bypassed := bypassed_layers(adapters, held):
        raise ValueError(
            f"peft adapts the calls of one linear module, and the weight of {listing(bypassed, 3)} is shared, "
            "or is read by another kind of module"
        )
    in_copies = {name for name in held if peft_config.is_inside(module_of(name), copied)}
    if lacking := sorted(in_copies.difference(given)):
        raise ValueError(f"its modules_to_save include {listing(lacking, 3)}, which it lacks")
    if shared := sorted(in_copies.intersection(changed, {*adapters.tied, *adapters.shared})):
        raise ValueError(
            f"its modules_to_save give one layer a copy of {listing(shared, 3)}, which serves two layers here. "
            "Export the model with those weights untied"
        )
    if folded := sorted(set(given).intersection(adapters.folded)):
        raise ValueError(
            f"it has {listing(folded, 3)}, into which the model's exporter has folded a batch norm. "
            "Export the model with optimize=False"
        )
