"""A model as its ends, and the walks over the values between them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TypeAlias

import numpy as np

from mslite_train.compiler.ir.bounds import Bounds
from mslite_train.compiler.ir.value import Array, Role, Value, scope
from mslite_train.errors import UnsupportedError

# Gets a computed value and what its inputs have become. None keeps its operator and attributes.
Rule: TypeAlias = Callable[[Value, tuple[Value, ...]], Value | None]


@dataclass(frozen=True)
class Classifier:
    """An output with the classes along `axis`, or a yes or a no in each score. By default it has logits."""

    axis: int | None
    has_probabilities: bool
    has_log_probabilities: bool = False


@dataclass(frozen=True)
class Term:
    """One loss, of which the graph's has `factor` times the `value`.

    That is the sum of `losses` times `weights`, over the sum of `counts` or else over their number. They have the rows
    along `batch_axis`. A loss that is no such mean has none of the three. `ignored` is the label that does not count.
    The first term's `activity` has the penalty of each row's activities, whose mean the graph's loss also has.
    """

    kind: str
    factor: float
    value: Value
    outputs: tuple[str, ...]
    labels: tuple[Value, ...]
    losses: Value | None = None
    counts: Value | None = None
    weights: Value | None = None
    batch_axis: int = 0
    ignored: int | None = None
    classifier: Classifier | None = None
    activity: Value | None = None

    @property
    def parts(self) -> dict[str, Value]:
        found = {"value": self.value, "losses": self.losses, "counts": self.counts, "weights": self.weights}
        return {name: x for name, x in (found | {"activity": self.activity}).items() if x}


@dataclass(frozen=True)
class Graph:
    """What no output, loss or update needs is not part of it.

    `batch_axes` has the inputs and outputs that hold a row for each sample, by name. `batch_independent` says that
    no row's result depends on another row, and is None where the graph alone does not tell.
    `sized` says that a size
    besides the batch's has gone into a number, where no operator shows it. `activities` are the values that a loss is
    to penalize, with the factors of their L1 and L2 terms. `masks` says, by output, which steps count in a loss.
    With `divides_by_all_steps`, the others still count in the number by which it is divided.
    """

    inputs: tuple[Value, ...]
    outputs: Mapping[str, Value]
    loss: Value | None = None
    terms: tuple[Term, ...] = ()
    updates: tuple[Value, ...] = ()
    clip_norm: float | None = None
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    batch_independent: bool | None = None
    sized: bool = False
    activities: tuple[tuple[Value, float, float], ...] = ()
    masks: Mapping[str, Value] = field(default_factory=dict)
    divides_by_all_steps: bool = False

    def values(self) -> list[Value]:
        """All of them, in an order in which they can be computed."""
        losses = [*filter(None, [self.loss]), *(x for term in self.terms for x in term.parts.values())]
        return ancestors([*self.inputs, *self.outputs.values(), *losses, *self.updates])

    def constants(self, *roles: Role) -> dict[str, Value]:
        """By name, in the order of their first use."""
        return {x.name: x for y in self.values() for x in y.inputs if x.role in roles}


def ancestors(values: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """The values and all that they read, oldest first. What those in `stop` read is left out."""
    found, waiting = set(), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting.extend(() if value in stop else value.inputs)
    return sorted(found, key=attrgetter("serial"))


def _infers_alike(new: Value, old: Value) -> bool:
    return new is old or (new.data is None and new.shape == old.shape and new.dtype == old.dtype)


def rebuilt(y: Value, inputs: Sequence[Value], **attrs: object) -> Value:
    """The same operator on other inputs, with any of its attributes changed."""
    assert y.op
    if not attrs and len(inputs) == len(y.inputs) and all(map(_infers_alike, inputs, y.inputs)):
        return y.op.applied(tuple(inputs), y.attrs, y.shape, y.dtype)
    return y.op(*inputs, **{**y.attrs, **attrs})


def rewrite(graph: Graph, rule: Rule = lambda y, inputs: None, given: Mapping[Value, Value] | None = None) -> Graph:
    """The graph with `rule` applied to each computed value in turn, and with the replacements in `given`."""
    new = dict(given or {})
    for y in graph.values():
        if y in new or not y.op:
            new.setdefault(y, y)
            continue
        inputs = tuple(map(new.__getitem__, y.inputs))
        with scope(y.layer, y.phase):
            new[y] = result = rule(y, inputs) or rebuilt(y, inputs)
        if result.op and not result.name:
            result.name = y.name
    masks = copied([*graph.masks.values()], new)
    return replace(
        graph,
        inputs=tuple(new[x] for x in graph.inputs),
        outputs={name: new[y] for name, y in graph.outputs.items()},
        loss=graph.loss and new[graph.loss],
        terms=tuple(replace(term, **{name: new[x] for name, x in term.parts.items()}) for term in graph.terms),  # type: ignore[arg-type]
        updates=tuple(new[y] for y in graph.updates),
        activities=tuple((new[y], l1, l2) for y, l1, l2 in graph.activities if y in new),
        masks=dict(zip(graph.masks, masks, strict=True)),
    )


def copied(values: Sequence[Value], given: Mapping[Value, Value]) -> list[Value]:
    """The values computed anew in the present scope, from the graph's inputs and the replacements in `given`."""
    new: dict[Value, Value] = {}
    for y in ancestors(values, given):
        if y in given or not y.op:
            new[y] = given.get(y, y)
        else:
            new[y] = rebuilt(y, [new[x] for x in y.inputs])
    return [new[y] for y in values]


def evaluate(wanted: Sequence[Value], given: Mapping[Value, Array]) -> list[Array]:
    """By the operators' NumPy definitions. Real numbers are as precise as those that they are computed from."""
    order = ancestors(wanted, given)
    readers = Counter([*wanted, *(x for y in order if y not in given for x in y.inputs)])
    arrays = {}
    for y in order:
        if y in given or y.data is not None:
            arrays[y] = np.asarray(given.get(y, y.data))
            continue
        if not (y.op and y.op.compute):
            raise UnsupportedError(f"{y} cannot be computed without the runtime.")
        with np.errstate(all="ignore"):
            result = np.asarray(y.op.compute(*(arrays[x] for x in y.inputs), **y.attrs))
        arrays[y] = result if result.dtype.kind == y.dtype.kind == "f" else result.astype(y.dtype, copy=False)
        for x in y.inputs:
            readers[x] -= 1
            if not readers[x]:
                del arrays[x]
    return [arrays[y] for y in wanted]


def bounds_of(order: Iterable[Value], given: Mapping[Value, Bounds] | None = None) -> dict[Value, Bounds]:
    """For values in the order of `ancestors`. Integers do not overflow here, so that a caller sees if they would."""
    found = dict(given or {})
    for y in (y for y in order if y not in found):
        inputs = [found[x] for x in y.inputs]
        if y.dtype.kind == "b":
            found[y] = Bounds(0, 1)
        elif (data := y.literal_data) is not None and data.size:
            found[y] = Bounds.around((data.min(), data.max()))._replace(nan=bool(np.isnan(data.min())))
        else:
            with np.errstate(all="ignore"):
                own = y.op.bounds(y, *inputs) if y.op and y.op.bounds else Bounds()
            found[y] = own._replace(nan=y.dtype.kind == "f" and (own.nan or any(x.nan for x in inputs)))
    return found
