"""The defaults of `make_trainable`, where a source says how it was trained."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from mslite_train.compiler.compiled.losses import is_categorical, loss_for, stays
from mslite_train.compiler.frontends.source import CompiledLoss, Source
from mslite_train.compiler.ir import Graph, require
from mslite_train.compiler.objective import Goal, goals_of
from mslite_train.compiler.optimizers import Adam, AtRate, Optimizer
from mslite_train.compiler.outputs import new_heads


def default_optimizer(source: Source, given: object, clip_norm: float | None) -> tuple[Optimizer, float | None]:
    """Also gives the limit of the norm of all gradients. A `clip_norm` replaces any clipping that was compiled."""
    optimizer: Optimizer = Adam()
    if compiled := source.optimizer():
        if clip_norm is None:
            optimizer, clip_norm = compiled, compiled.options["global_clipnorm"] or None
        else:
            optimizer = replace(compiled, options={**compiled.options, "clipnorm": 0, "clipvalue": 0})
    if isinstance(given, AtRate):
        optimizer = replace(optimizer, learning_rate=given.learning_rate)
    return optimizer, clip_norm


def compiled_losses(source: Source, wanted: Sequence[str] | None) -> dict[str, CompiledLoss]:
    """Those of the `wanted` outputs, or of all."""
    return {name: loss for name, loss in source.losses().items() if wanted is None or name in wanted}


def compiled_goals(
    compiled: Mapping[str, CompiledLoss],
    source: Source,
    graph: Graph,
    num_classes: object,
    loss_weights: object,
    labels: object,
) -> tuple[list[Goal], dict[str, int]]:
    """Also gives the number of classes of each new head, on which the losses depend."""
    kinds = {name: "cross_entropy" if is_categorical(loss) else "mse" for name, loss in compiled.items()}
    heads = new_heads(num_classes, graph, goals_of(kinds, None, None))
    losses = {name: loss_for(loss, graph.outputs[name], heads.get(name)) for name, loss in compiled.items()}
    if loss_weights is None:
        loss_weights = {name: loss.weight for name, loss in compiled.items()}
    if labels is not None and not isinstance(labels, Mapping):
        labels = dict.fromkeys(compiled, labels)
    goals = goals_of(losses, loss_weights, labels)
    for at, (name, loss) in enumerate(compiled.items()):
        if loss.options.get("reduction") == "sum":
            goals[at] = replace(goals[at], factor=goals[at].factor * _count_of_losses(loss, source, graph, name))
    return goals, heads


def keeps_losses(compiled: Mapping[str, CompiledLoss], graph: Graph, heads: Mapping[str, int]) -> bool:
    """Whether the compiled losses are still the ones that train, once the source's graph has those new heads."""
    return bool(compiled) and all(stays(compiled[name], graph.outputs[name], count) for name, count in heads.items())


def _count_of_losses(loss: CompiledLoss, source: Source, graph: Graph, output: str) -> int:
    """What turns the mean over a batch into a sum."""
    shape = list(graph.outputs[output].shape)
    has_lengths = len(shape) > 2 and any(-1 in declared[1:] for declared in source.shapes.values())
    require(
        not (has_lengths or output in graph.masks or loss.options.get("ignore_class") is not None),
        f"it was compiled with the loss {loss.name} and reduction='sum', which is not supported where the number of "
        "labels that count varies. Pass loss=",
    )
    return math.prod(shape) // shape[loss.options.get("axis", -1)] if shape[1:] else shape[0]
