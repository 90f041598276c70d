"""The reverse pass. It knows no operator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce

from mslite_train.arguments import listing
from mslite_train.authoring.gradients import RULES, NoRule
from mslite_train.authoring.parameters import DETACHED, patterns_for
from mslite_train.errors import UnsupportedError
from mslite_train.msfile import Node
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import DTYPES
from mslite_train.msfile.roles import BACKWARD_NAME

_NOT_REAL = {code for code, dtype in DTYPES.items() if dtype.kind == "b" or dtype.name in ("int32", "int64")}


def influenced(b: Builder, parameters: set[int]) -> set[int]:
    """The parameters and the tensors of real numbers that depend on them."""
    found = set(parameters)
    for node in b.nodes:
        if not found.isdisjoint(node.inputs) and f"{DETACHED}/" not in node.name:
            found.update(index for index in node.outputs if b.values[index].type not in _NOT_REAL)
    return found


def add_gradients(
    b: Builder, start: int, gradient: int, trainable: set[int], parameters: Mapping[str, int]
) -> dict[int, int]:
    """The gradient of each trainable parameter that has one, given that of `start`."""
    active, blocked = influenced(b, trainable), {}
    terms = defaultdict(list, {start: [gradient]})
    for node in reversed(b.graph().ancestors([start])):
        wanted = [position for position, index in enumerate(node.inputs) if index in active]
        if not wanted or terms.keys().isdisjoint(node.outputs):
            continue
        b.scope = f"{BACKWARD_NAME}/{node.name.rpartition('/')[0] or 'Default'}/grad{node.op}"
        try:
            if node.op not in RULES or node.quantization or not terms.keys().isdisjoint(node.outputs[1:]):
                raise NoRule("with quantized weights" if node.quantization else "")
            dy = reduce(b.add, terms.pop(node.outputs[0]))
            for position in wanted:
                terms[node.inputs[position]].append(RULES[node.op](b, node, dy, position))
        except NoRule as reason:
            blocked[f"{node} {reason}".strip()] = node
    if blocked:
        raise _refusal(b, blocked, parameters)
    return {index: reduce(b.add, terms[index]) for index in sorted(trainable) if index in terms}


def _refusal(b: Builder, blocked: dict[str, Node], parameters: Mapping[str, int]) -> UnsupportedError:
    before = b.graph().ancestors(index for node in blocked.values() for index in node.outputs)
    read = {index for node in before for index in node.inputs}
    free = [name for name, index in parameters.items() if index not in read]
    patterns = patterns_for(free, parameters.keys() - set(free))
    advice = f"Freeze what comes before it: trainable={patterns!r}." if free else "No parameter comes after it."
    others = f" (nor for {listing({node.op for node in list(blocked.values())[1:]})})" if len(blocked) > 1 else ""
    return UnsupportedError(f"There is no gradient rule for the {next(iter(blocked))}{others}. {advice}")
