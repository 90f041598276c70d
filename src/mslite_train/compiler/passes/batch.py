"""Finds the axis that holds the batch, follows it through the graph, and gives it another size."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, ancestors, evaluate, rebuilt, rewrite
from mslite_train.errors import ModelError

_MOST_TRIALS = 64


class MixesSamples(ModelError):
    def __init__(self, y: Value) -> None:
        super().__init__(f"its rows get mixed, or are not all treated alike, at the {y}")


@dataclass(frozen=True)
class BatchLayout:
    """Along `axis`, each row has `width` entries side by side. The rows may then repeat, once for each step."""

    axis: int
    width: int = 1


def batch_layout_of(y: Value, stripes: Mapping[Value, BatchLayout], rows: int) -> BatchLayout:
    """For a value of which an input has one. Raises Mixed."""
    assert y.op
    found = set()
    for position, x in enumerate(y.inputs):
        if stripe := stripes.get(x):
            axis = y.op.axis(y, position, stripe.axis)
            if axis is None and y.op is ops.reshape:
                return _reshaped(y, stripe, rows)
            found.add(
                None if axis is None or y.shape[axis] != x.shape[stripe.axis] else BatchLayout(axis, stripe.width)
            )
    if len(found) > 1 or not (result := found.pop()):
        raise MixesSamples(y)
    return result


def _reshaped(y: Value, stripe: BatchLayout, rows: int) -> BatchLayout:
    run = stripe.width * math.prod(y.inputs[0].shape[stripe.axis + 1 :])
    shares = (divmod(run, math.prod(y.shape[axis + 1 :])) for axis in range(y.rank))
    fits = [
        BatchLayout(axis, n)
        for axis, (n, rest) in enumerate(shares)
        if n and not rest and not y.shape[axis] % (n * rows)
    ]
    if not fits:
        raise MixesSamples(y)

    # A batch of one fits several axes, and any is right if the later nodes agree. Most likely are an axis of its own,
    # the inferred one, and one of heads or positions.
    def likelihood(fit: BatchLayout) -> tuple[bool, bool, bool, int]:
        own = y.shape[fit.axis] == rows
        return own, fit.axis == y.attrs.get("inferred"), fit.axis < y.rank - 1, -fit.axis if own else fit.axis

    return max(fits, key=likelihood)


def _is_random(x: Value) -> bool:
    return any(value.op and value.op.random for value in ancestors([x]))


def _companions(y: Value, stripes: Mapping[Value, BatchLayout], rows: int) -> Iterator[tuple[int, BatchLayout]]:
    """The inputs that depend on no sample and yet have a part for each row, by position."""
    assert y.op
    broadcasts = y.op.elementwise or y.op is ops.matmul
    for position, x in enumerate(y.inputs):
        for axis in () if x in stripes else range(x.rank):
            if y.op.axis(y, position, axis) != stripes[y].axis:
                continue
            if x.shape[axis] > 1 or not broadcasts or (rows == 1 and not x.depends_on_inputs and _is_random(x)):
                yield position, BatchLayout(axis, stripes[y].width)


def _by_row(x: Value, stripe: BatchLayout, rows: int) -> Value:
    """With the stripe's axis as three: the repeats, the rows and the width."""
    return ops.view(x, *x.shape[: stripe.axis], -1, rows, stripe.width, *x.shape[stripe.axis + 1 :])


def _is_alike_in_each_row(x: Value, stripe: BatchLayout, rows: int) -> bool:
    """Whatever the parameters become."""
    if x.depends_on_inputs or rows == 1:
        return not x.depends_on_inputs
    sources = ancestors([x])
    if any(value.op and not value.op.compute for value in sources):
        return False
    random = np.random.default_rng(0)
    given = {value: random.random(value.shape, np.float32) for value in sources if value.role is Role.PARAMETER}
    (data,) = evaluate([_by_row(x, stripe, rows)], given)
    return bool(np.allclose(data, data.take([0], stripe.axis + 1), 1e-5, 0, equal_nan=True))


def batch_size_of(graph: Graph) -> int:
    return next((x.shape[graph.batch_axes[x.name]] for x in graph.inputs if x.name in graph.batch_axes), 1)


def follow(graph: Graph, *, alike: bool = True) -> dict[Value, BatchLayout]:
    """Where the rows lie in each value. Raises Mixed unless the graph treats each alone, and all `alike`."""
    stripes = {x: BatchLayout(graph.batch_axes[x.name]) for x in graph.inputs if x.name in graph.batch_axes}
    rows = batch_size_of(graph)
    for y in graph.values():
        if any(x in stripes for x in y.inputs):
            stripes[y] = batch_layout_of(y, stripes, rows)
            companions = _companions(y, stripes, rows) if alike else ()
            if not all(_is_alike_in_each_row(y.inputs[at], part, rows) for at, part in companions):
                raise MixesSamples(y)
    return stripes


def mixes_rows(graph: Graph) -> bool:
    """If not, a graph that `follow` refuses only has constants of its own for each row."""
    with contextlib.suppress(MixesSamples):
        follow(graph, alike=False)
        return False
    return True


def _proven(graph: Graph, axes: Mapping[str, int]) -> Graph | None:
    graph = replace(graph, batch_axes=axes)
    with contextlib.suppress(MixesSamples):
        stripes, rows = follow(graph), batch_size_of(graph)
        ends = {name: stripes[y] for name, y in graph.outputs.items() if y in stripes}
        apart = len(ends) == len(graph.outputs) and all(
            graph.outputs[name].shape[end.axis] == rows * end.width for name, end in ends.items()
        )
        return replace(
            graph, batch_axes={**axes, **{name: end.axis for name, end in ends.items()}}, batch_independent=apart
        )
    return None


def batched_along(graph: Graph, axis: int, others: Mapping[str, int] | None = None) -> Graph:
    """With the batch along that axis of the first input that has axes. The other inputs' is given, or found."""
    inputs, others = [x for x in graph.inputs if x.rank], others or {}
    if not inputs:
        return graph
    rows = inputs[0].shape[axis]

    def choices(x: Value) -> list[int | None]:
        """An input whose first size is another one may well have no batch."""
        if x is inputs[0] or x.name in others:
            return [axis if x is inputs[0] else others[x.name]]
        found = sorted((at for at, size in enumerate(x.shape) if size == rows), key=lambda at: at != axis)
        return [*found, None] if axis or x.shape[0] == rows else [None, *found]

    trials = (
        {x.name: at for x, at in zip(inputs, chosen, strict=True) if at is not None}
        for chosen in itertools.islice(itertools.product(*map(choices, inputs)), _MOST_TRIALS)
    )
    first = next(trials)
    proofs = (_proven(graph, axes) for axes in itertools.chain([first], trials))
    return next(filter(None, proofs), replace(graph, batch_axes=first, batch_independent=None))


def _grown(x: Value, stripe: BatchLayout, old: int, new: int) -> Value:
    """A companion for `new` rows."""
    shape = ops.with_sizes(x.shape, [stripe.axis], [x.shape[stripe.axis] // old * new])
    if _is_random(x):  # Each row draws numbers of its own.
        if not (x.op and x.op.elementwise):
            raise MixesSamples(x)
        inputs = (ops.expand(y, x.shape) for y in x.inputs)
        return rebuilt(x, [_grown(y, stripe, old, new) for y in inputs])
    if x.shape[stripe.axis] == old:
        return ops.expand(ops.narrow(x, stripe.axis, 0, 1), shape)
    one = ops.narrow(_by_row(x, stripe, old), stripe.axis + 1, 0, 1)
    return ops.view(ops.expand(one, ops.with_sizes(one.shape, [stripe.axis + 1], [new])), *shape)


def with_batch_size(graph: Graph, new: int) -> Graph:
    """The graph for another batch size, with that size inferred in each reshape. Raises Mixed."""
    stripes, old = follow(graph), batch_size_of(graph)

    def scaled(y: Value) -> tuple[int, ...]:
        return ops.with_sizes(y.shape, [stripes[y].axis], [y.shape[stripes[y].axis] // old * new])

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y not in stripes:
            return None
        grown = {at: _grown(inputs[at], part, old, new) for at, part in _companions(y, stripes, old) if new != old}
        inputs = tuple(grown.get(at, x) for at, x in enumerate(inputs))
        if y.op is ops.reshape and y.op.axis(y, 0, stripes[y.inputs[0]].axis) is None:
            return ops.reshape(*inputs, shape=scaled(y), inferred=stripes[y].axis)
        return rebuilt(y, inputs, **{"shape": scaled(y)} if "shape" in y.attrs else {})

    return rewrite(graph, rule, {x: replace(x, shape=scaled(x)) for x in graph.inputs if x in stripes})


def agree_row_by_row(one: Graph, several: Graph) -> bool:
    """Whether a graph for one row gives what each row of a graph for several does, on a trial in NumPy."""
    random, rows, axes = np.random.default_rng(0), batch_size_of(several), several.batch_axes
    arrays = [
        np.asarray(random.random(x.shape) if x.dtype.kind == "f" else random.integers(2, size=x.shape), x.dtype)
        for x in several.inputs
    ]
    wanted = evaluate([*several.outputs.values()], dict(zip(several.inputs, arrays, strict=True)))
    parts = []
    for row in range(rows):
        given = {
            x: a.take([row], axes[x.name]) if x.name in axes else a for x, a in zip(one.inputs, arrays, strict=True)
        }
        parts.append(evaluate([*one.outputs.values()], given))
    for name, whole, *pieces in zip(several.outputs, wanted, *parts, strict=True):
        if not (whole.ndim and pieces[0].ndim == whole.ndim):
            return False
        joined = np.concatenate(pieces, axes.get(name, 0))
        margin = 1e-4 * np.abs(whole[np.isfinite(whole)], dtype=float).max(initial=0)
        if joined.shape != whole.shape or not np.allclose(joined, whole, 1e-3, margin, equal_nan=True):
            return False
    return True
