"""Which parameters train, and what that means for the layers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from mslite_train.arguments import listing
from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, rebuilt, rewrite
from mslite_train.compiler.optimizers import Optimizer
from mslite_train.errors import InputError


def matching(parameters: Mapping[str, Value], pattern: str) -> set[Value]:
    return {x for name, x in parameters.items() if name == pattern or fnmatchcase(name, pattern)}


def select(parameters: Mapping[str, Value], patterns: Iterable[str]) -> set[Value]:
    chosen = set()
    for pattern in patterns:
        found = matching(parameters, pattern)
        if not found:
            raise InputError(
                f"The pattern {pattern!r} in trainable matches no parameter. The names are {listing(parameters, 1000)}."
            )
        chosen |= found
    return chosen


def grouped(
    parameters: Mapping[str, Value], trainable: set[Value], optimizers: Mapping[str, Optimizer]
) -> list[tuple[Optimizer, set[Value]]]:
    """Each trainable parameter goes to the optimizer of the first pattern that matches it."""
    left, groups = set(trainable), []
    for pattern, optimizer in optimizers.items():
        if not (own := matching(parameters, pattern) & left):
            free = listing((name for name, x in parameters.items() if x in left), 1000) or "none"
            raise InputError(
                f"The pattern {pattern!r} in optimizer matches no trainable parameter that the patterns before it "
                f"leave. Those are {free}."
            )
        groups.append((optimizer, own))
        left -= own
    if left:
        raise InputError(
            f"No pattern in optimizer matches {listing(sorted(x.name for x in left))}. "
            "Add '*' for the rest, or freeze them with trainable=."
        )
    return groups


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
        if y.dtype.kind == "f" and not found.isdisjoint(y.inputs[1:] if y.op is ops.straight_through else y.inputs):
            found.add(y)
    return found


def in_training_mode(graph: Graph, trainable: set[Value], *, freeze_statistics: bool = False) -> Graph:
    """Batch norms use the batch's statistics, unless those or their parameters are frozen."""
    active = influenced(graph.values(), trainable)
    everything = trainable.issuperset(graph.constants(Role.PARAMETER).values())

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.batch_norm:
            return None
        x, scale, shift, *_ = y.inputs
        frozen = freeze_statistics or y.attrs.get("fixed", False) or y.size == y.shape[3]  # One value has no variance.
        if frozen and (scale in active or shift in active):  # The kernel would keep their first values.
            plain = (ops.full(scale.shape, number, scale.dtype) for number in (1, 0))
            return rebuilt(y, (inputs[0], *plain, *inputs[3:])) * inputs[1] + inputs[2]
        # One without parameters is frozen only if something is, and nothing before it trains.
        follows = scale.role is Role.LITERAL and (everything or x in active)
        return rebuilt(y, inputs, training=(follows and not frozen) or scale in active or shift in active)

    return rewrite(graph, rule)


def _is_nonzero_constant(x: Value) -> bool:
    while x.op in (ops.reshape, ops.transpose):
        x = x.inputs[0]
    return x.data is not None and bool(x.data.any())


def looks_untrained(graph: Graph) -> bool:
    """Whether it has convolutions but no batch norms, and most of their biases are still zero."""
    values = graph.values()
    sums = (y.inputs for y in values if y.op is ops.add)
    moved = {x for inputs in sums if any(map(_is_nonzero_constant, inputs)) for x in inputs}
    moved |= {x for y in values[::-1] if y in moved and y.op in (ops.reshape, ops.transpose) for x in y.inputs}
    layers = [y not in moved for y in values if y.op is ops.conv]
    return all(y.op is not ops.batch_norm for y in values) and sum(layers) > len(layers) / 2
