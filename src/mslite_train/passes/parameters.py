"""Which parameters train, and what that means for the layers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from mslite_train import ops
from mslite_train.arguments import listing
from mslite_train.errors import InputError
from mslite_train.ir import Graph, Role, Value, rebuilt, rewrite


def select(parameters: Mapping[str, Value], patterns: Iterable[str]) -> set[Value]:
    chosen = set()
    for pattern in patterns:
        found = {x for name, x in parameters.items() if name == pattern or fnmatchcase(name, pattern)}
        if not found:
            raise InputError(
                f"The pattern {pattern!r} in trainable matches no parameter. The names are {listing(parameters, 1000)}."
            )
        chosen |= found
    return chosen


def patterns_for(wanted: Iterable[str], avoided: Iterable[str]) -> list[str]:
    """Short patterns that match all of `wanted` and none of `avoided`."""
    others = list(avoided)

    def shortest(name: str) -> str:
        prefixes = (name[: found.end()] for found in re.finditer(r"[./]", name.partition("[")[0]))
        return next((f"{start}*" for start in prefixes if not any(other.startswith(start) for other in others)), name)

    return list(dict.fromkeys(map(shortest, wanted)))


def influenced(order: Iterable[Value], parameters: set[Value]) -> set[Value]:
    """The parameters, and the values of real numbers that a gradient could reach them from."""
    found = set(parameters)
    for y in order:
        if y.dtype.kind == "f" and not found.isdisjoint(y.inputs[1:] if y.op is ops.stand_in else y.inputs):
            found.add(y)
    return found


def in_training_mode(graph: Graph, trainable: set[Value]) -> Graph:
    """Batch norms use the batch's statistics, unless their parameters are frozen."""
    active = influenced(graph.values(), trainable)
    everything = trainable.issuperset(graph.constants(Role.PARAMETER).values())

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.batch_norm:
            return None
        x, scale, shift, *_ = y.inputs
        # One without parameters is frozen only if something is, and nothing before it trains.
        follows = scale.role is Role.LITERAL and (everything or x in active)
        return rebuilt(y, inputs, training=follows or scale in active or shift in active)

    return rewrite(graph, rule)
