"""Selects the parameters that train by patterns of their names, and puts the batch norms into the matching mode."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

from mslite_train.arguments import format_items
from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, rebuild, rewrite
from mslite_train.compiler.optimizers import Optimizer
from mslite_train.compiler.passes.patterns import skip_layout_changes
from mslite_train.errors import InputError

MAX_LISTED_NAMES = 1000  # In an error message.


def matching_parameters(parameters: Mapping[str, Value], pattern: str) -> set[Value]:
    """Return the parameters whose name is `pattern`, or matches it as a glob such as "fc.*"."""
    return {x for name, x in parameters.items() if name == pattern or fnmatchcase(name, pattern)}


def select_parameters(parameters: Mapping[str, Value], patterns: Iterable[str]) -> set[Value]:
    """Return the parameters that the argument `trainable` names. Each of its patterns must match one."""
    selected = set()
    for pattern in patterns:
        matches = matching_parameters(parameters, pattern)
        if not matches:
            names = format_items(parameters, MAX_LISTED_NAMES)
            raise InputError(f"The pattern {pattern!r} in trainable matches no parameter. The names are {names}.")
        selected |= matches
    return selected


def group_by_optimizer(
    parameters: Mapping[str, Value], trainable: set[Value], optimizers: Mapping[str, Optimizer]
) -> list[tuple[Optimizer, set[Value]]]:
    """Assign each trainable parameter to the optimizer of the first pattern that matches it."""
    unassigned = set(trainable)
    groups = []
    for pattern, optimizer in optimizers.items():
        matches = matching_parameters(parameters, pattern) & unassigned
        if not matches:
            names = (
                format_items((name for name, x in parameters.items() if x in unassigned), MAX_LISTED_NAMES) or "none"
            )
            raise InputError(
                f"The pattern {pattern!r} in optimizer matches no trainable parameter that the patterns before it "
                f"leave. Those are {names}."
            )
        groups.append((optimizer, matches))
        unassigned -= matches
    if unassigned:
        raise InputError(
            f"No pattern in optimizer matches {format_items(sorted(x.name for x in unassigned))}. "
            "Add '*' for the rest, or freeze them with trainable=."
        )
    return groups


def patterns_for(included: Iterable[str], excluded: Iterable[str]) -> list[str]:
    """Return short patterns, such as "head.*", that match all names in `included` and none in `excluded`."""
    excluded_names = list(excluded)

    def shortest_pattern(name: str) -> str:
        # A bracket would have a special meaning in a pattern, so a prefix ends before the first.
        for separator in re.finditer(r"[./]", name.partition("[")[0]):
            prefix = name[: separator.end()]
            if not any(other.startswith(prefix) for other in excluded_names):
                return f"{prefix}*"
        return name

    return list(dict.fromkeys(map(shortest_pattern, included)))


def values_requiring_gradient(order: Iterable[Value], parameters: set[Value]) -> set[Value]:
    """Return `parameters`, and each float value in `order` through which a gradient could flow back to one."""
    values = set(parameters)
    for y in order:
        gradient_inputs = y.inputs[1:] if y.op is ops.straight_through else y.inputs
        if y.dtype.kind == "f" and not values.isdisjoint(gradient_inputs):
            values.add(y)
    return values


def learned_values(order: Sequence[Value]) -> set[Value]:
    """Return the values in `order` that would require a gradient if every parameter trained. A mask is none of them."""
    return values_requiring_gradient(order, {x for x in order if x.role is Role.PARAMETER})


def in_training_mode(graph: Graph, trainable: set[Value], *, freeze_statistics: bool = False) -> Graph:
    """Make each batch norm use and track the batch's statistics, unless those or its parameters are frozen."""
    requires_gradient = values_requiring_gradient(graph.values(), trainable)
    trains_everything = trainable.issuperset(graph.constants(Role.PARAMETER).values())

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.batch_norm:
            return None
        x, scale, shift, *_ = y.inputs
        trains_parameters = scale in requires_gradient or shift in requires_gradient
        has_one_value_per_channel = y.size == y.shape[3]  # It then has no variance.
        if freeze_statistics or y.attrs.get("fixed", False) or has_one_value_per_channel:
            return _with_separate_affine(y, inputs) if trains_parameters else rebuild(y, inputs, training=False)
        # A norm without parameters is frozen only if something is, and nothing before it trains.
        trains_without_parameters = scale.role is Role.LITERAL and (trains_everything or x in requires_gradient)
        return rebuild(y, inputs, training=trains_parameters or trains_without_parameters)

    return rewrite(graph, rule)


def _with_separate_affine(norm: Value, inputs: tuple[Value, ...]) -> Value:
    """Apply the scale and shift outside of a frozen batch norm, whose kernel would keep their first values."""
    x, scale, shift, mean, variance = inputs
    ones = ops.full(scale.shape, 1, scale.dtype)
    zeros = ops.full(scale.shape, 0, scale.dtype)
    return rebuild(norm, (x, ones, zeros, mean, variance)) * scale + shift


def looks_untrained(graph: Graph) -> bool:
    """Whether the graph has convolutions but no batch norms, and most of their biases are still zero."""
    values = graph.values()
    if any(y.op is ops.batch_norm for y in values):
        return False
    bias_adds = [y for y in values if y.op is ops.add and any(map(_is_nonzero_constant, y.inputs))]
    with_bias = {x for y in bias_adds for x in y.inputs}
    # A reshape or a transpose may lie between a convolution and its bias.
    with_bias |= {y.inputs[0] for y in with_bias if y.op in (ops.reshape, ops.transpose)}
    convolutions = [y for y in values if y.op is ops.conv]
    return sum(y not in with_bias for y in convolutions) > len(convolutions) / 2


def _is_nonzero_constant(x: Value) -> bool:
    data = skip_layout_changes(x).data
    return data is not None and bool(data.any())
