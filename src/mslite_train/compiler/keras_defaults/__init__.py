"""Turns the settings of Keras's `model.compile()`, which a Keras file stores, into the defaults of `make_trainable`.

They apply where the user passes no `loss` or no `optimizer`. For any other source, the defaults are cross-entropy and
Adam.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mslite_train.compiler.frontends.source import CompiledLoss, Source
from mslite_train.compiler.ir import Graph, require
from mslite_train.compiler.keras_defaults.losses import fits_new_head, is_categorical, translate_loss
from mslite_train.compiler.objective import LossSpec, parse_losses
from mslite_train.compiler.optimizers import Adam, KerasOptimizer, LearningRateOverride, Optimizer
from mslite_train.compiler.outputs import parse_num_classes
from mslite_train.errors import Option


def default_optimizer(
    source: Source, override: LearningRateOverride | None, clip_norm: float | None
) -> tuple[Optimizer, float | None]:
    """Return the source's optimizer, and the limit on the global gradient norm.

    `override` may change the learning rate. The user's `clip_norm` replaces any clipping that Keras was set to.
    """
    optimizer: Optimizer = Adam()
    if keras_optimizer := source.optimizer():
        if clip_norm is None:
            optimizer = keras_optimizer
            clip_norm = keras_optimizer.options["global_clipnorm"] or None
        else:
            optimizer = without_keras_clipping(keras_optimizer)
    if override:
        optimizer = replace(optimizer, learning_rate=override.learning_rate)
    return optimizer, clip_norm


def without_keras_clipping(optimizer: Optimizer) -> Optimizer:
    if not isinstance(optimizer, KerasOptimizer):
        return optimizer
    return replace(optimizer, options={**optimizer.options, "clipnorm": 0, "clipvalue": 0})


def read_keras_losses(source: Source, output_names: Sequence[str] | None) -> dict[str, CompiledLoss]:
    """Return the losses that the source has for those outputs, or for all if there are no names."""
    return {name: loss for name, loss in source.losses().items() if output_names is None or name in output_names}


def translate_keras_losses(
    keras_losses: Mapping[str, CompiledLoss],
    source: Source,
    graph: Graph,
    num_classes: object,
    loss_weights: object,
    labels: object,
) -> tuple[list[LossSpec], dict[str, int]]:
    """Return our losses for Keras's, and the number of classes of each new head, on which the losses depend.

    The last three arguments are those of `make_trainable`.
    """
    # To find the output that `num_classes` means, it only matters which losses are categorical.
    rough_losses = {name: "cross_entropy" if is_categorical(loss) else "mse" for name, loss in keras_losses.items()}
    head_classes = parse_num_classes(num_classes, graph, parse_losses(rough_losses, None, None))
    losses = {
        name: translate_loss(loss, graph.outputs[name], head_classes.get(name)) for name, loss in keras_losses.items()
    }
    if loss_weights is None:
        loss_weights = {name: loss.weight for name, loss in keras_losses.items()}
    if labels is not None and not isinstance(labels, Mapping):
        labels = dict.fromkeys(keras_losses, labels)
    specs = parse_losses(losses, loss_weights, labels)
    for index, (name, loss) in enumerate(keras_losses.items()):
        if loss.options.get("reduction") == "sum":  # Our losses are means.
            count = _losses_per_batch(loss, source, graph, name)
            specs[index] = replace(specs[index], factor=specs[index].factor * count, sums_over_batch=True)
    return specs, head_classes


def keeps_keras_losses(keras_losses: Mapping[str, CompiledLoss], graph: Graph, head_classes: Mapping[str, int]) -> bool:
    """Whether Keras's losses are still the ones that train, once the source's graph has its new heads."""
    return bool(keras_losses) and all(
        fits_new_head(keras_losses[name], graph.outputs[name], classes) for name, classes in head_classes.items()
    )


def _losses_per_batch(loss: CompiledLoss, source: Source, graph: Graph, output_name: str) -> int:
    """Return how many losses Keras adds up in one batch with reduction='sum'."""
    shape = graph.outputs[output_name].shape
    has_dynamic_length = len(shape) > 2 and any(-1 in declared[1:] for declared in source.shapes.values())
    require(
        not (has_dynamic_length or output_name in graph.masks or loss.options.get("ignore_class") is not None),
        f"it was compiled with the loss {loss.name} and reduction='sum', which is not supported where the number of "
        f"labels that count varies. Pass {Option.LOSS}",
    )
    if len(shape) <= 1:
        return shape[0]
    reduced_axis: int = loss.options.get("axis", -1)
    return math.prod(shape) // shape[reduced_axis]
