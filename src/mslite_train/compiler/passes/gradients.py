"""The reverse pass. Each operator's entry has its own gradient."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping

from mslite_train.arguments import listing
from mslite_train.compiler import ops
from mslite_train.compiler.ir import Phase, Role, Value, ancestors, rebuilt, scope
from mslite_train.compiler.passes.parameters import influenced, patterns_for
from mslite_train.errors import UnsupportedError

_MANY = 4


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
    kinds, alike = [*map(_kind_of, terms)], defaultdict[object, list[Value]](list)
    for x, kind in zip(terms, kinds, strict=True):
        alike[kind].append(x)
    many = {kind: _at_once(group) for kind, group in alike.items() if kind and len(group) >= _MANY}
    rest = [x for x, kind in zip(terms, kinds, strict=True) if kind not in many]
    joined = _joined(rest) if rest else None
    return functools.reduce(ops.add, [*many.values(), *([joined] if joined else rest)])


def _sum_in(x: Value) -> Value:
    return x.inputs[0] if x.op is ops.reshape else x


def _kind_of(x: Value) -> object:
    """Equal for the terms that are sums over rows, and so could be one sum over all their rows. Otherwise None."""
    core = _sum_in(x)
    multiplies = core.op is ops.matmul and core.attrs["flips"] == (True, False)
    over_rows = multiplies or (core.op is ops.reduce_sum and core.attrs["axes"] == (0,))
    return (core.op, *(y.shape for y in core.inputs)) if over_rows and {y.rank for y in core.inputs} == {2} else None


def _at_once(terms: list[Value]) -> Value:
    """Such as a recurrent weight's. The steps are stacked in their forward order, as those of the layer's input are."""
    cores = [*map(_sum_in, reversed(terms))]
    lists = zip(*(core.inputs for core in cores), strict=True)
    stacks = (ops.join([ops.reshape(x, shape=(1, *x.shape)) for x in steps], 0) for steps in lists)
    whole = rebuilt(cores[0], [ops.view(x, -1, x.shape[-1]) for x in stacks])
    return ops.reshape(whole, shape=terms[0].shape)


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
