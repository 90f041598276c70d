"""Finds the Keras Normalization layers that were never adapted, and computes what they get for a batch.

Such a layer has the mean 0 and the variance 1. No flag says so, which is why every way to store or load weights keeps
the state. `training/adapting.py` adapts them. The caller holds the model's lock.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mslite_train.errors import InputError, python_only
from mslite_train.runtime.arrays import Array

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer

_MAX_NORMALIZED_VALUE = 16  # Values beyond this have clearly not been normalized by the user.


class Normalization(NamedTuple):
    """The names of a layer's constants, and of the weights around it that are zero until the net trains."""

    mean: str
    variance: str
    zero_weights: tuple[str, ...]

    @property
    def statistics(self) -> tuple[str, str]:
        return self.mean, self.variance

    def __str__(self) -> str:
        return f"Normalization layer {self.mean.rpartition('/')[0]!r}"


def normalizations_of(trainer: Trainer) -> list[Normalization]:
    """Return the layers that the source left unadapted. A frozen base is trained, and its layers stay as they are."""
    manifest = trainer.file.manifest
    if manifest.has_frozen_base or not manifest.network:
        return []
    known = trainer.session.constant_names
    layers = []
    for mean, constant in manifest.constants.items():
        if constant.adapts and mean in known and constant.adapts[0] in known:
            variance, *zero_weights = constant.adapts
            layers.append(Normalization(mean, variance, tuple(name for name in zero_weights if name in known)))
    return layers


def adaptable_names(trainer: Trainer) -> list[str]:
    """Return the buffers that `fit` may set, and that therefore have to travel with the weights."""
    return [name for layer in normalizations_of(trainer) for name in layer.statistics]


def is_adapted(trainer: Trainer, layer: Normalization) -> bool:
    return bool(trainer.session.constant(layer.mean).any() or (trainer.session.constant(layer.variance) != 1).any())


def awaits_adapting(trainer: Trainer, layer: Normalization) -> bool:
    """Whether it is unadapted in an untrained net. Weights that have learned without it would no longer fit."""
    if trainer.state.mask_key.steps or is_adapted(trainer, layer):
        return False
    return not any(trainer.session.constant(name).any() for name in layer.zero_weights)


class LayerInputs:
    """Computes what those `layers` get that have none of the others before them. There is at least one such.

    It runs the stored network in NumPy as far as they are, in eval mode and with the present weights.
    """

    def __init__(self, trainer: Trainer, layers: Sequence[Normalization]) -> None:
        # Start-up time counts on a device, and few models need these.
        from mslite_train.compiler import ops
        from mslite_train.compiler.frontends.stored_network import decode_network
        from mslite_train.compiler.ir import Role, ancestors

        self._graph = decode_network(trainer.file.manifest.network, trainer.snapshot()).for_inference().graph
        self._input_names = [info.name for info in trainer.file.interface.inputs]
        by_mean = {layer.mean: layer for layer in layers}
        self._calls = []  # For each call of a layer: the layer, its input, and the shape in which it has its mean.
        for y in self._graph.values():
            if y.op is not ops.subtract:
                continue
            x, mean = y.inputs
            stored_mean = mean.inputs[0] if mean.op is ops.reshape else mean
            if stored_mean.role is not Role.BUFFER or stored_mean.name not in by_mean:
                continue
            if not any(value.role is Role.BUFFER and value.name in by_mean for value in ancestors([x])):
                self._calls.append((by_mean[stored_mean.name], x, (1,) * (x.rank - mean.rank) + mean.shape))

    def compute(self, batch: Sequence[Array]) -> dict[Normalization, list[Array]]:
        """Return for each layer a matrix for each of its calls, with a column for each entry of its mean."""
        from mslite_train.compiler.ir import evaluate
        from mslite_train.compiler.ir.sizes import Size

        by_name = dict(zip(self._input_names, batch, strict=False))
        given = {x: by_name[x.name] for x in self._graph.inputs if x.name in by_name}
        sizes = dict(self._graph.dimensions.examples)
        for x, array in given.items():
            sizes |= {str(size): n for size, n in zip(x.shape, array.shape, strict=False) if isinstance(size, Size)}
        arrays = evaluate([x for _, x, _ in self._calls], given, sizes)
        matrices = defaultdict[Normalization, list[Array]](list)
        for (layer, _, mean_shape), array in zip(self._calls, arrays, strict=True):
            pooled_axes = [axis for axis, size in enumerate(mean_shape) if size == 1]
            moved = np.moveaxis(array, pooled_axes, range(len(pooled_axes)))
            matrices[layer].append(moved.reshape(-1, np.prod(mean_shape)))
        return matrices


def check_unadapted_layers(trainer: Trainer, batch: Sequence[Array]) -> None:
    """Call before a model's first step. An unadapted layer passes its input on, which suits only normalized values."""
    layers = [layer for layer in normalizations_of(trainer) if not is_adapted(trainer, layer)]
    if waiting := [layer for layer in layers if awaits_adapting(trainer, layer)]:
        for layer, matrices in LayerInputs(trainer, waiting).compute(batch).items():
            largest = max(float(np.abs(matrix).max()) for matrix in matrices)
            if largest > _MAX_NORMALIZED_VALUE:
                raise InputError(
                    f"The {layer} was never adapted, and gets values up to {largest:.3g}. Adapt it first, with "
                    "model.fit(x, y, epochs=0). Federated clients all need that one model, saved after it."
                )
    for layer in layers:
        advice = python_only(f" To normalize, adapt it before any training, or give set_weights its {layer.mean!r}.")
        warnings.warn(f"The {layer} was never adapted, so the net trains without it.{advice}", stacklevel=5)
