"""Follows the batch axis through a graph, to prove that samples are independent and to change the batch size.

Each operator says which axis of its result an axis of an input becomes. If that carries the batch from the inputs to
the outputs, no sample affects another. The graph can then be rebuilt for any batch size, even if its exporter wrote the
old size into reshapes and constants.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Array, Graph, Role, Shape, Value, ancestors, evaluate, rebuild, rewrite, scope
from mslite_train.compiler.ir.sizes import Size, exact_quotient, is_dynamic
from mslite_train.compiler.passes.patterns import are_equivalent
from mslite_train.errors import ModelError

_MAX_AXIS_COMBINATIONS = 64
_MAX_REBUILT_VALUES = 100  # This bounds the depth of a recursion.


class SampleMixingError(ModelError):
    """The node `y` combines different samples of a batch, or treats them differently."""

    def __init__(self, y: Value) -> None:
        super().__init__(f"its rows get mixed, or are not all treated alike, at the {y}")


@dataclass(frozen=True)
class BatchLayout:
    """Where the samples lie in a tensor: its `axis` is (repeats, batch size, `width`), flattened.

    Reshaping (batch, heads, ...) to (batch * heads, ...) gives a `width` of `heads`. Reshaping (time, batch, ...) to
    (time * batch, ...) gives a `width` of 1, and one repeat for each time step.
    """

    axis: int
    width: int = 1


def batch_size_of(graph: Graph) -> int:
    """Return the size of the inputs' batch axis, or 1 if they have none."""
    return next((x.shape[graph.batch_axes[x.name]] for x in graph.inputs if x.name in graph.batch_axes), 1)


def batch_layout_of(y: Value, layouts: Mapping[Value, BatchLayout], batch_size: int) -> BatchLayout:
    """Return the layout of `y` from those of its inputs, of which at least one has one. May raise SampleMixingError."""
    assert y.op
    candidates = set()
    for position, x in enumerate(y.inputs):
        if layout := layouts.get(x):
            axis = y.op.axis(y, position, layout.axis)
            if axis is None and y.op is ops.reshape:
                return _layout_after_reshape(y, layout, batch_size)
            if axis is None or y.shape[axis] != x.shape[layout.axis]:
                raise SampleMixingError(y)
            candidates.add(BatchLayout(axis, layout.width))
    if len(candidates) > 1:
        raise SampleMixingError(y)
    return candidates.pop()


def _layouts_after_reshape(shape: Shape, layout: BatchLayout, new_shape: Shape, batch_size: int) -> list[BatchLayout]:
    """Return the layouts that a tensor may have once it is reshaped. Only a batch of one has several."""
    sample_stride = layout.width * math.prod(shape[layout.axis + 1 :])
    candidates = []
    for axis, size in enumerate(new_shape):
        width = exact_quotient(sample_stride, math.prod(new_shape[axis + 1 :]))
        if width is not None and width != 0 and exact_quotient(size, width * batch_size) is not None:
            candidates.append(BatchLayout(axis, width))
    return candidates


def _layout_after_reshape(y: Value, layout: BatchLayout, batch_size: int) -> BatchLayout:
    """Return the layout of a reshape that splits the batch axis, or merges it with another."""
    candidates = _layouts_after_reshape(y.inputs[0].shape, layout, y.shape, batch_size)
    if not candidates:
        raise SampleMixingError(y)

    # A batch of one fits several axes, and any is right if the later nodes agree. Most likely are an axis of its own,
    # the one that the source gave as -1, and one of heads or positions.
    def likelihood(candidate: BatchLayout) -> tuple[bool, bool, bool, int]:
        axis = candidate.axis
        has_own_axis = y.shape[axis] == batch_size
        return has_own_axis, axis == y.attrs.get("inferred"), axis < y.rank - 1, -axis if has_own_axis else axis

    return max(candidates, key=likelihood)


def _is_random(x: Value) -> bool:
    return any(value.op and value.op.random for value in ancestors([x]))


def _batch_sized_operands(
    y: Value, layouts: Mapping[Value, BatchLayout], batch_size: int
) -> Iterator[tuple[int, BatchLayout]]:
    """Yield the position and layout of each input of `y` that depends on no sample, yet has a part for each.

    Examples are a recurrent layer's initial state, a class token that is tiled over the batch, and a random mask.
    """
    assert y.op
    broadcasts = y.op.elementwise or y.op in (ops.matmul, ops.attention)
    for position, x in enumerate(y.inputs):
        if x in layouts:
            continue
        for axis in range(x.rank):
            if y.op.axis(y, position, axis) != layouts[y].axis:
                continue
            is_broadcast = broadcasts and x.shape[axis] in (0, 1)
            if not is_broadcast or (batch_size == 1 and not x.depends_on_inputs and _is_random(x)):
                yield position, BatchLayout(axis, layouts[y].width)


def _unflatten_batch_axis(x: Value, layout: BatchLayout, batch_size: int) -> Value:
    """Reshape the layout's axis into three: the repeats, the samples and the width."""
    return ops.view(x, *x.shape[: layout.axis], -1, batch_size, layout.width, *x.shape[layout.axis + 1 :])


class _Parts(NamedTuple):
    """A value that has a `number` of parts, which lie in it as the samples of a batch would."""

    value: Value
    layout: BatchLayout
    number: int


def _is_same_for_all_samples(x: Value, layout: BatchLayout, batch_size: int) -> bool:
    """Whether every sample gets the same part of `x`, whatever the parameters and the dynamic sizes are.

    The axis is followed backwards. Each path has to end at a broadcast, or at a constant whose parts are equal.
    """
    if x.depends_on_inputs:
        return False
    pending = [_Parts(x, layout, batch_size)]
    visited = set()
    while pending:
        parts = pending.pop()
        is_trivial = parts.number == 1 or 0 in parts.value.shape or parts.value.fill_value is not None
        if is_trivial or parts in visited:
            continue
        visited.add(parts)
        conditions = _conditions_for_equal_parts(parts)
        if conditions is None:
            return False
        pending += conditions
    return True


def _conditions_for_equal_parts(parts: _Parts) -> list[_Parts] | None:
    """Return what has to have equal parts among the value's inputs for its own to be equal. None if nothing will do."""
    y, layout, count = parts
    axis = layout.axis
    if not y.op or y.op is ops.size_list:
        return [] if _has_equal_parts(parts) else None
    if y.op is ops.reshape:
        (x,) = y.inputs
        layouts = _layouts_after_reshape(y.shape, layout, x.shape, count)
        return [_Parts(x, layouts[0], count)] if layouts else None
    if y.op is ops.broadcast and y.inputs[0].shape[axis] == 1:
        return []
    if y.op in (ops.concat, ops.crop) and axis in y.attrs["axes"]:
        return _conditions_along_cut_axis(parts)
    conditions = [
        _Parts(x, BatchLayout(input_axis, layout.width), count)
        for position, x in enumerate(y.inputs)
        for input_axis, size in enumerate(x.shape)
        if size == y.shape[axis] and y.op.axis(y, position, input_axis) == axis
    ]
    return conditions or None


def _conditions_along_cut_axis(parts: _Parts) -> list[_Parts] | None:
    """Return `_conditions_for_equal_parts` for a concat or a crop that works along the axis of the parts."""
    y, layout, count = parts
    axis, first = layout.axis, y.inputs[0]
    cuts = [x.shape[axis] for x in y.inputs]
    if y.op is ops.crop:
        cuts.append(y.attrs["starts"][y.attrs["axes"].index(axis)])
    if all(exact_quotient(cut, count * layout.width) is not None for cut in cuts):  # They lie between repeats.
        return [_Parts(x, layout, count) for x in y.inputs]
    if not all(are_equivalent(x, first) for x in y.inputs):
        return None
    is_one_part_each = y.op is ops.concat and first.shape[axis] == layout.width
    return [] if is_one_part_each else [_Parts(first, BatchLayout(axis), first.shape[axis])]


def _has_equal_parts(parts: _Parts) -> bool:
    """Whether the stored numbers of a constant are the same in each part. Training would change a parameter's."""
    x, layout, count = parts
    data = x.size_entries if x.op else x.data
    if data is None or x.role is Role.PARAMETER or is_dynamic([count, layout.width]):
        return False
    by_part = data.reshape(-1, count, layout.width * math.prod(data.shape[layout.axis + 1 :]))
    if x.op:
        return bool((by_part == by_part[:, :1]).all())
    return bool(np.allclose(by_part, by_part[:, :1], rtol=1e-5, atol=0, equal_nan=True))


def _trace_batch_layouts(graph: Graph, *, check_constants: bool = True) -> dict[Value, BatchLayout]:
    """Return the layout of each value that depends on the samples.

    Raise SampleMixingError if a node combines samples, or with `check_constants` if a constant differs between them.
    """
    layouts = {x: BatchLayout(graph.batch_axes[x.name]) for x in graph.inputs if x.name in graph.batch_axes}
    batch_size = batch_size_of(graph)
    for y in graph.values():
        if not any(x in layouts for x in y.inputs):
            continue
        layouts[y] = batch_layout_of(y, layouts, batch_size)
        if check_constants:
            for position, layout in _batch_sized_operands(y, layouts, batch_size):
                if not _is_same_for_all_samples(y.inputs[position], layout, batch_size):
                    raise SampleMixingError(y)
    return layouts


def mixes_samples(graph: Graph) -> bool:
    """Whether a node combines samples. Constants that differ from sample to sample do not count."""
    try:
        _trace_batch_layouts(graph, check_constants=False)
    except SampleMixingError:
        return True
    return False


def computes_with_batch_size(graph: Graph, batch: str) -> bool:
    """Whether a float is computed from the size of the dynamic dimension `batch`, as for a division by it."""
    floats = [y for y in graph.values() if y.is_size_constant and y.dtype.kind == "f"]
    entries = (entry for y in ancestors(floats) if y.op is ops.size_list for entry in y.attrs["entries"])
    return any(isinstance(entry, Size) and batch in entry.names for entry in entries)


def with_batch_axes(graph: Graph, axis: int, known_axes: Mapping[str, int] | None = None) -> Graph:
    """Return the graph with `batch_axes` and `batch_independent` filled in.

    The batch lies along `axis` of the first input that is no scalar. The batch axes of the other inputs are taken from
    `known_axes`, or else searched for. If every choice mixes samples, `batch_independent` is None.
    """
    inputs = [x for x in graph.inputs if x.rank]
    if not inputs:
        return graph
    batch_size = inputs[0].shape[axis]

    def candidate_axes(x: Value) -> list[int | None]:
        """List the likeliest first. None means no batch, which is likely if the first size is not the batch size."""
        if x is inputs[0]:
            return [axis]
        if known_axes and x.name in known_axes:
            return [known_axes[x.name]]
        matching = [i for i, size in enumerate(x.shape) if size == batch_size]
        matching.sort(key=lambda i: i != axis)
        return [*matching, None] if axis or x.shape[0] == batch_size else [None, *matching]

    combinations = itertools.islice(itertools.product(*map(candidate_axes, inputs)), _MAX_AXIS_COMBINATIONS)
    choices = [{x.name: i for x, i in zip(inputs, axes, strict=True) if i is not None} for axes in combinations]
    for input_axes in choices:
        try:
            return _with_output_batch_axes(replace(graph, batch_axes=input_axes))
        except SampleMixingError:
            continue
    return replace(graph, batch_axes=choices[0], batch_independent=None)


def _with_output_batch_axes(graph: Graph) -> Graph:
    """Trace the inputs' batch axes to the outputs. Independence needs each output to hold each sample in one piece."""
    layouts = _trace_batch_layouts(graph)
    batch_size = batch_size_of(graph)
    output_axes = {name: layouts[y].axis for name, y in graph.outputs.items() if y in layouts}
    is_independent = all(
        y in layouts and y.shape[layouts[y].axis] == batch_size * layouts[y].width for y in graph.outputs.values()
    )
    return replace(graph, batch_axes={**graph.batch_axes, **output_axes}, batch_independent=is_independent)


def with_batch_size(graph: Graph, new_size: int) -> Graph:
    """Rebuild the graph for another batch size, which each reshape then infers. May raise SampleMixingError."""
    layouts = _trace_batch_layouts(graph)
    old_size = batch_size_of(graph)

    resize_operand = _OperandResizer(old_size, new_size).resize

    def new_shape(y: Value) -> tuple[int, ...]:
        axis = layouts[y].axis
        return ops.with_sizes(y.shape, [axis], [y.shape[axis] // old_size * new_size])

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y not in layouts:
            return None
        operands = list(inputs)
        if new_size != old_size:
            for position, layout in _batch_sized_operands(y, layouts, old_size):
                operands[position] = resize_operand(inputs[position], layout)
        if y.op is ops.reshape and y.op.axis(y, 0, layouts[y.inputs[0]].axis) is None:
            return ops.reshape(*operands, shape=new_shape(y), inferred=layouts[y].axis)
        if "shape" in y.attrs:
            return rebuild(y, operands, shape=new_shape(y))
        return rebuild(y, operands)

    return rewrite(graph, rule, {x: replace(x, shape=new_shape(x)) for x in graph.inputs if x in layouts})


class _OperandResizer:
    """Gives the `_batch_sized_operands` the new batch size. Each sample gets what the first one had."""

    def __init__(self, old_size: int, new_size: int) -> None:
        self._old_size = old_size
        self._new_size = new_size
        self._resized: dict[tuple[Value, BatchLayout], Value] = {}

    def resize(self, x: Value, layout: BatchLayout) -> Value:
        if (x, layout) not in self._resized:
            with scope(x.layer, x.phase):
                self._resized[x, layout] = self._resize(x, layout)
        return self._resized[x, layout]

    def _resize(self, x: Value, layout: BatchLayout) -> Value:
        axis, old_size = layout.axis, self._old_size
        if _is_random(x):  # Each sample must draw numbers of its own.
            if not (x.op and x.op.elementwise):
                raise SampleMixingError(x)
            return rebuild(x, [self.resize(ops.expand(y, x.shape), layout) for y in x.inputs])
        shape = ops.with_sizes(x.shape, [axis], [x.shape[axis] // old_size * self._new_size])
        if x.shape[axis] != old_size:
            first_sample = ops.narrow(_unflatten_batch_axis(x, layout, old_size), axis + 1, 0, 1)
            return ops.view(
                ops.expand(first_sample, ops.with_sizes(first_sample.shape, [axis + 1], [self._new_size])), *shape
            )
        if x.op is ops.broadcast and x.inputs[0].shape[axis] == 1:
            return ops.broadcast(x.inputs[0], shape=shape)
        return self._with_resized_inputs(x, axis, shape) or ops.expand(ops.narrow(x, axis, 0, 1), shape)

    def _with_resized_inputs(self, y: Value, axis: int, shape: Shape) -> Value | None:
        """Compute `y` for the new size from its own inputs, which adds no node. None unless the axis leads to them."""
        if not y.op or y.is_size_constant or self._old_size == 1 or len(ancestors([y])) > _MAX_REBUILT_VALUES:
            return None
        inputs = list(y.inputs)
        for position, x in enumerate(y.inputs):
            for input_axis, size in enumerate(x.shape):
                if size == self._old_size and y.op.axis(y, position, input_axis) == axis:
                    inputs[position] = self.resize(x, BatchLayout(input_axis))
        if inputs == list(y.inputs):
            return None
        return rebuild(y, inputs, shape=shape) if "shape" in y.attrs else rebuild(y, inputs)


def agree_per_sample(single: Graph, batched: Graph) -> bool:
    """Whether running `single` on each sample gives what `batched` gives for all, on random inputs in NumPy.

    This is the last resort where the batch axis cannot be followed, as through a gather with computed offsets.
    """
    random = np.random.default_rng(0)
    axes = batched.batch_axes
    arrays = [
        np.asarray(random.random(x.shape) if x.dtype.kind == "f" else random.integers(2, size=x.shape), x.dtype)
        for x in batched.inputs
    ]

    def run_single(index: int) -> list[Array]:
        feeds = {}
        for x, array in zip(single.inputs, arrays, strict=True):
            # An input that has kept a batch of 1 is broadcast, so all samples share it.
            is_per_sample = x.name in axes and array.shape[axes[x.name]] > 1
            feeds[x] = array.take([index], axes[x.name]) if is_per_sample else array
        return evaluate(list(single.outputs.values()), feeds)

    batched_results = evaluate(list(batched.outputs.values()), dict(zip(batched.inputs, arrays, strict=True)))
    single_results = [run_single(index) for index in range(batch_size_of(batched))]
    for name, expected, *samples in zip(batched.outputs, batched_results, *single_results, strict=True):
        if not expected.ndim or samples[0].ndim != expected.ndim:
            return False
        actual = np.concatenate(samples, axes.get(name, 0))
        tolerance = 1e-4 * np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=0)
        if actual.shape != expected.shape:
            return False
        if not np.allclose(actual, expected, rtol=1e-3, atol=tolerance, equal_nan=True):
            return False
    return True
