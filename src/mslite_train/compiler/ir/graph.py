"""The graph, and the traversals that passes are written with.

A graph holds only its roots: inputs, outputs, loss and updates. The values between are found through each value's
`inputs`. A pass does not edit a graph, but builds a new one with `rewrite`.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mslite_train.compiler.ir.bounds import Bounds
from mslite_train.compiler.ir.scopes import scope
from mslite_train.compiler.ir.sizes import Binding, Dimensions, bind, is_dynamic, map_sizes
from mslite_train.compiler.ir.value import Array, Role, Value
from mslite_train.errors import UnsupportedError

# A rewrite rule gets a computed value and its rewritten inputs, and returns the replacement. If it returns None, the
# value's own operator and attributes are applied to the rewritten inputs.
Rule: TypeAlias = Callable[[Value, tuple[Value, ...]], Value | None]


@dataclass(frozen=True)
class Classifier:
    """What a classifier's output holds: logits, unless one of the flags is set."""

    axis: int | None  # The class axis. None means that each score is a binary decision of its own.
    has_probabilities: bool
    has_log_probabilities: bool = False


@dataclass(frozen=True)
class Term:
    """One term of the training loss, which adds `factor * value` to the total.

    Most terms are a mean: `value = sum(losses * weights) / sum(counts)`, or over the number of losses if there are no
    counts. A term that is no such mean has no `losses`, `weights` or `counts`.
    """

    kind: str
    factor: float
    value: Value
    outputs: tuple[str, ...]
    labels: tuple[Value, ...]
    losses: Value | None = None
    counts: Value | None = None
    weights: Value | None = None
    batch_axis: int = 0  # Of `losses`, `counts` and `weights`.
    ignored: int | None = None  # The label that does not count.
    classifier: Classifier | None = None
    # On the first term only: each sample's activity regularization penalty. The total loss includes their mean.
    activity: Value | None = None

    @property
    def parts(self) -> dict[str, Value]:
        """The term's computed values, by the name of their field."""
        fields = {
            "value": self.value,
            "losses": self.losses,
            "counts": self.counts,
            "weights": self.weights,
            "activity": self.activity,
        }
        return {name: x for name, x in fields.items() if x}


class ActivityPenalty(NamedTuple):
    """An activity regularizer of Keras. It adds `(l1 * sum(abs(value)) + l2 * sum(value ** 2)) / divisor` to a loss."""

    value: Value
    l1: float
    l2: float
    divisor: int  # A size, which may be dynamic.


@dataclass(frozen=True)
class Graph:
    """A model. A value that no output, loss or update depends on is not part of it."""

    inputs: tuple[Value, ...]
    outputs: Mapping[str, Value]
    loss: Value | None = None
    terms: tuple[Term, ...] = ()
    updates: tuple[Value, ...] = ()
    clip_norm: float | None = None
    # The batch axis of each input and output that has one, by name.
    batch_axes: Mapping[str, int] = field(default_factory=dict)
    # Whether no sample's result depends on another sample. None if the graph alone does not tell.
    batch_independent: bool | None = None
    # Whether a dimension other than the batch has been folded into a literal, where resizing would not update it.
    has_baked_sizes: bool = False
    activity_regularizers: tuple[ActivityPenalty, ...] = ()
    # Keras's masks, by output: which time steps count in the loss.
    masks: Mapping[str, Value] = field(default_factory=dict)
    # Whether the loss's mean divides by the number of all time steps, masked ones included.
    divides_by_all_steps: bool = False
    # The dynamic dimensions that the shapes are expressions of, with the guards under which the graph is right.
    dimensions: Dimensions = field(default_factory=Dimensions)

    def values(self) -> list[Value]:
        """Return all values, in topological order."""
        roots = [*self.inputs, *self.outputs.values(), *self.updates]
        if self.loss:
            roots.append(self.loss)
        for term in self.terms:
            roots.extend(term.parts.values())
        return ancestors(roots)

    def constants(self, *roles: Role) -> dict[str, Value]:
        """Return the constants of those roles by name, in the order of their first use."""
        return {x.name: x for y in self.values() for x in y.inputs if x.role in roles}


def ancestors(values: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """Return the values and all that they depend on, in topological order.

    The search includes a value in `stop`, but does not go on to its inputs.
    """
    visited = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value in visited:
            continue
        visited.add(value)
        if value not in stop:
            pending.extend(value.inputs)
    return sorted(visited, key=attrgetter("serial"))


def _keeps_inferred_type(new: Value, old: Value) -> bool:
    """Whether replacing the input `old` cannot change what `infer` says. It may check the data of a constant."""
    return new is old or (new.data is None and new.shape == old.shape and new.dtype == old.dtype)


def rebuild(y: Value, inputs: Sequence[Value], **attrs: object) -> Value:
    """Apply the operator of `y` to other inputs. Keywords replace its attributes."""
    assert y.op
    if not attrs and len(inputs) == len(y.inputs) and all(map(_keeps_inferred_type, inputs, y.inputs)):
        return y.op.apply_unchecked(tuple(inputs), y.attrs, y.shape, y.dtype)
    return y.op(*inputs, **{**y.attrs, **attrs})


def rewrite(
    graph: Graph,
    rule: Rule = lambda y, inputs: None,
    given: Mapping[Value, Value] | None = None,
    *,
    rewrites_masks: bool = False,
) -> Graph:
    """Return a new graph, built by applying `rule` to each computed value in topological order.

    `given` maps values to replacements that are known in advance. The rule is not called for those. Keras's masks
    are no roots of the graph, so it is called for their own nodes only with `rewrites_masks`.
    """
    replacements = dict(given or {})
    for y in ancestors([*graph.values(), *graph.masks.values()]) if rewrites_masks else graph.values():
        if y in replacements or not y.op:
            replacements.setdefault(y, y)
            continue
        inputs = tuple(map(replacements.__getitem__, y.inputs))
        with scope(y.layer, y.phase):
            result = rule(y, inputs) or rebuild(y, inputs)
        if result.op and not result.name:
            result.name = y.name
        replacements[y] = result

    def rewritten_term(term: Term) -> Term:
        parts: dict[str, Any] = {name: replacements[x] for name, x in term.parts.items()}
        return replace(term, **parts)

    masks = copy_values(list(graph.masks.values()), replacements)
    return replace(
        graph,
        inputs=tuple(replacements[x] for x in graph.inputs),
        outputs={name: replacements[y] for name, y in graph.outputs.items()},
        loss=replacements[graph.loss] if graph.loss else None,
        terms=tuple(map(rewritten_term, graph.terms)),
        updates=tuple(replacements[y] for y in graph.updates),
        activity_regularizers=tuple(
            penalty._replace(value=replacements[penalty.value])
            for penalty in graph.activity_regularizers
            if penalty.value in replacements
        ),
        masks=dict(zip(graph.masks, masks, strict=True)),
    )


def copy_values(values: Sequence[Value], given: Mapping[Value, Value]) -> list[Value]:
    """Build the computation of the values again, in the current scope, with the replacements in `given`."""
    copies: dict[Value, Value] = {}
    for y in ancestors(values, stop=given):
        if y in given or not y.op:
            copies[y] = given.get(y, y)
        else:
            copies[y] = rebuild(y, [copies[x] for x in y.inputs])
    return [copies[y] for y in values]


def evaluate(wanted: Sequence[Value], given: Mapping[Value, Array], sizes: Binding | None = None) -> list[Array]:
    """Compute values with the operators' NumPy definitions, from the arrays in `given`.

    Floats keep the precision of their inputs, so float64 arrays give float64 results. `sizes` has the dynamic
    dimensions. Without it, the results are taken to hold at all sizes, and so those that they read become static.
    """
    return evaluator(wanted, given, sizes)(given)


def evaluator(
    wanted: Sequence[Value], arguments: Container[Value], sizes: Binding | None = None
) -> Callable[[Mapping[Value, Array]], list[Array]]:
    """Return a function that does what `evaluate` does, given the arrays of `arguments`. It serves for many calls."""

    def to_int(size: int) -> int:
        return int(size if sizes is None else bind(size, sizes))

    order = ancestors(wanted, stop=arguments)
    last_readers: dict[Value, Value | None] = {x: y for y in order if y not in arguments for x in y.inputs}
    last_readers.update(dict.fromkeys(wanted))
    static_attrs = {}
    for y in order:
        if y not in arguments and y.data is None:
            is_sized = is_dynamic(list(y.attrs.values()))
            static_attrs[y] = {name: map_sizes(to_int, item) for name, item in y.attrs.items()} if is_sized else y.attrs

    def compute(y: Value, arrays: Mapping[Value, Array]) -> Array:
        if y.data is not None:  # A lazy constant is computed only when it is read.
            return y.data if y.data.size else np.empty(map_sizes(to_int, y.shape), y.dtype)
        if not (y.op and y.op.compute):
            raise UnsupportedError(f"{y} cannot be computed without the runtime.")
        result = np.asarray(y.op.compute(*[np.asarray(arrays[x]) for x in y.inputs], **static_attrs[y]))
        is_float = result.dtype.kind == y.dtype.kind == "f"
        return result if is_float else result.astype(y.dtype, copy=False)

    def run(given: Mapping[Value, Array]) -> list[Array]:
        arrays: dict[Value, Array] = {}
        with np.errstate(all="ignore"):
            for y in order:
                arrays[y] = np.asarray(given[y]) if y in given else compute(y, arrays)
                for x in y.inputs:
                    if last_readers.get(x) is y:
                        arrays.pop(x, None)  # A node may read it twice.
        return [np.asarray(arrays[y]) for y in wanted]

    return run


def bounds_of(order: Iterable[Value], given: Mapping[Value, Bounds] | None = None) -> dict[Value, Bounds]:
    """Propagate intervals through values in topological order, starting from those in `given`.

    The bounds of integers do not wrap around, so that a caller can see whether a value would overflow.
    """
    bounds = dict(given or {})
    for y in order:
        if y not in bounds:
            bounds[y] = _infer_bounds(y, [bounds[x] for x in y.inputs])
    return bounds


def _infer_bounds(y: Value, inputs: Sequence[Bounds]) -> Bounds:
    if y.dtype.kind == "b":
        return Bounds(0, 1)
    data = y.literal_data
    if data is not None and data.size:
        return Bounds.enclosing((data.min(), data.max()))._replace(nan=bool(np.isnan(data.min())))
    with np.errstate(all="ignore"):
        bounds = y.op.bounds(y, *inputs) if y.op and y.op.bounds else Bounds()
    may_be_nan = bounds.nan or any(x.nan for x in inputs)
    return bounds._replace(nan=y.dtype.kind == "f" and may_be_nan)
