"""The reverse pass. Each operator's entry has its own gradient."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping

from mslite_train import ops
from mslite_train.arguments import listing
from mslite_train.errors import UnsupportedError
from mslite_train.ir import Phase, Role, Value, ancestors, scope
from mslite_train.passes.parameters import influenced, patterns_for


def gradients_of(loss: Value, trainable: set[Value]) -> dict[Value, Value]:
    """For each trainable parameter that the loss depends on."""
    order = ancestors([loss])
    active, blocked = influenced(order, trainable), []
    terms = defaultdict(list, {loss: [ops.full(loss.shape, 1, loss.dtype)]})
    for y in reversed(order):
        if not y.op or y not in terms or y not in active:
            continue
        if not y.op.gradient:
            blocked.append(y)
            continue
        with scope(y.layer, Phase.BACKWARD):
            found = y.op.gradient(_total(terms.pop(y)), y, *y.inputs, **y.attrs)
            for x, dx in zip(y.inputs, found, strict=True):
                if dx and x in active:
                    terms[x].append(ops.sum_to(dx, x.shape) if y.op.elementwise else dx)
    if blocked:
        raise _refusal(blocked, {x.name: x for x in order if x.role is Role.PARAMETER})
    reached = dict.fromkeys(x for y in order for x in y.inputs if x in trainable and x in terms)
    with scope("parameters", Phase.BACKWARD):
        return {x: _total(terms[x]) for x in reached}


def _total(terms: list[Value]) -> Value:
    return _joined(terms) or functools.reduce(ops.add, terms)


def _joined(terms: list[Value]) -> Value | None:
    """The gradients of a value's slices, such as its time steps, need not each be padded to its size."""
    first = terms[0]
    if len(terms) < 2 or any(x.op is not ops.pad or x.attrs["axes"] != first.attrs["axes"][:1] for x in terms):
        return None
    (axis,), parts, end = first.attrs["axes"], [], 0
    for x in sorted(terms, key=lambda x: x.attrs["before"]):
        if x.attrs["before"] != (end,) or x.attrs["fill"]:
            return None
        parts.append(x.inputs[0])
        end += parts[-1].shape[axis]
    return ops.padded(ops.join(parts, axis), {axis: (0, first.shape[axis] - end)})


def _refusal(blocked: list[Value], parameters: Mapping[str, Value]) -> UnsupportedError:
    before = set(ancestors(blocked))
    free = [name for name, x in parameters.items() if x not in before]
    patterns = patterns_for(free, parameters.keys() - set(free))
    advice = f"Freeze what comes before it: trainable={patterns!r}." if free else "No parameter comes after it."
    first, *others = (y.attrs["node"].op if y.op is ops.native else y.op and y.op.name for y in blocked)
    also = f" (nor for {listing(dict.fromkeys(others))})" if others else ""
    return UnsupportedError(f"There is no gradient rule for the {first} node {blocked[0].layer!r}{also}. {advice}")
