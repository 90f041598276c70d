"""Rewrites that remove transposes and reshapes, which cost time and compute nothing.

Convolutions here have their channels last, so a source that has them first puts two transposes around each. The main
pass moves transposes toward the outputs: `relu(transpose(x))` becomes `transpose(relu(x))`. They then meet their
inverses at the next convolution, and vanish.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Op, Shape, Value, rebuild, rewrite
from mslite_train.compiler.ir.sizes import example_of

_LAST_AXIS_ONLY = (ops.softmax, ops.log_softmax)  # Their kernels are slow along any other axis.
_MAX_DENSE_RANK = 4


def without_transposes(graph: Graph, last_axis_only: Container[Op] = _LAST_AXIS_ONLY) -> Graph:
    """Move transposes toward the outputs. They pass an operator in `last_axis_only` only if it gets the last axis."""
    return rewrite(graph, functools.partial(_sink_transpose, last_axis_only))


def _sink_transpose(last_axis_only: Container[Op], y: Value, inputs: tuple[Value, ...]) -> Value | None:
    """Return `transpose(y(x))` for `y(transpose(x))`, or None if the two cannot swap. The largest input decides."""
    assert y.op
    data_inputs = inputs[:1] if y.op in (ops.take, ops.segment_sum) else inputs  # The others are indices.
    largest = max(
        (x for x in data_inputs if x.depends_on_inputs), key=lambda x: (x.rank, example_of(x.size)), default=None
    )
    if largest is None or largest.op is not ops.transpose:
        return None
    order: Shape = largest.attrs["order"]
    if y.op is ops.reshape:
        return _sink_through_reshape(y, largest.inputs[0], order)
    is_detach = y.op is ops.straight_through and len(inputs) == 1
    if largest.rank != y.rank or not (y.op.elementwise or "axes" in y.attrs or y.op is ops.broadcast or is_detach):
        return None
    attrs = {}
    if "axes" in y.attrs:
        attrs["axes"] = tuple(order[axis] for axis in y.attrs["axes"])
    if "shape" in y.attrs:
        attrs["shape"] = tuple(y.shape[axis] for axis in ops.inverse_permutation(order))
    if y.op in last_axis_only and attrs["axes"] != (y.rank - 1,):
        return None
    broadcasts = y.op.elementwise or y.op is ops.norm
    untransposed = [_untranspose(x, order, broadcasts=broadcasts) if ops.if_given(x) else x for x in data_inputs]
    return ops.permute(rebuild(y, [*untransposed, *inputs[len(data_inputs) :]], **attrs), order)


def _moves_only_unit_axes(shape: Shape, order: Shape) -> bool:
    """Whether transposing by `order` leaves the elements in their sequence, as a reshape does."""
    long_axes = [axis for axis in order if shape[axis] not in (0, 1)]
    return long_axes == sorted(long_axes)


def _untranspose(x: Value, order: Shape, *, broadcasts: bool) -> Value:
    """Return what gives `x` when it is transposed by `order`. A constant that `broadcasts` loses its leading ones."""
    full_rank = ops.with_rank(x, len(order))
    inverse = ops.inverse_permutation(order)
    if x.depends_on_inputs or not _moves_only_unit_axes(full_rank.shape, inverse):
        return ops.permute(full_rank, inverse)
    shape = [full_rank.shape[axis] for axis in inverse]
    if broadcasts:
        shape = list(itertools.dropwhile(lambda size: size in (0, 1), shape))
    return ops.view(x, *shape)


def _sink_through_reshape(y: Value, x: Value, order: Shape) -> Value | None:
    """Swap `y = reshape(transpose(x, order))`, if the reshape adds or removes axes of size 1, or flattens an image."""
    assert y.op
    destinations = [
        y.op.axis(y, 0, axis) for axis in ops.inverse_permutation(order)
    ]  # For each axis of `x`, its axis in `y`.
    if added := y.attrs.get("added"):
        for axis in added:
            destinations.insert(axis, axis)
        x = ops.unsqueeze(x, *added)
    elif removed := y.attrs.get("removed"):
        x = ops.squeeze(x, *(order[axis] for axis in removed))
    else:
        return _sink_through_flattened_pixels(y, x, order)
    return ops.permute(x, ops.inverse_permutation([axis for axis in destinations if axis is not None]))


def _sink_through_flattened_pixels(y: Value, x: Value, order: Shape) -> Value | None:
    """Handle (batch, height, width, channels) that becomes (batch, channels, pixels), as before a Transformer."""
    channels_first = (0, x.rank - 1, *range(1, x.rank - 1))
    if order != channels_first or y.rank != 3 or x.rank <= 3:
        return None
    batch_size, channels, pixels = y.shape
    if (batch_size, channels) != (x.shape[0], x.shape[-1]):
        return None
    swap = (0, 2, 1)
    inferred = y.attrs.get("inferred")
    hint = {} if inferred is None else {"inferred": swap[inferred]}
    return ops.permute(ops.reshape(x, shape=(batch_size, pixels, channels), **hint), swap)


def with_reshapes_merged(graph: Graph) -> Graph:
    """Turn a transpose that only moves axes of size 1 into a reshape, and merge two reshapes into one.

    The reshapes lose their hints, such as which size is inferred.
    """

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        acts_as_reshape = y.op is ops.transpose and _moves_only_unit_axes(y.inputs[0].shape, y.attrs["order"])
        if y.op is not ops.reshape and not acts_as_reshape:
            return None
        x = inputs[0]
        return ops.reshape(x.inputs[0] if x.op is ops.reshape else x, shape=y.shape)

    return rewrite(graph, rule)


def without_transpose_before_dense(graph: Graph) -> Graph:
    """Drop the transpose in `dense(flatten(transpose(image)))`, by reordering the dense layer's weights instead."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.matmul or y.rank != 2 or y.attrs["flips"][0]:
            return None
        flat, weights = inputs
        if weights.depends_on_inputs or flat.op is not ops.reshape or flat.inputs[0].op is not ops.transpose:
            return None
        transposed = flat.inputs[0]
        image, order = transposed.inputs[0], transposed.attrs["order"]
        if order[0] != 0 or transposed.shape[0] != flat.shape[0]:
            return None
        by_unit = weights if y.attrs["flips"][1] else ops.permute(weights, (1, 0))
        reordered = ops.permute(ops.view(by_unit, -1, *transposed.shape[1:]), ops.inverse_permutation(order))
        return ops.numpy_matmul(ops.view(image, *flat.shape), ops.view(reordered, -1, flat.shape[1]), flip_b=True)

    return rewrite(graph, rule)


def with_resizes_of_images(graph: Graph) -> Graph:
    """Make each resize work on the height and width of (batch, height, width, channels). It must have room for that."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.resize or (y.rank == 4 and {1, 2}.issuperset(y.attrs["axes"])):
            return None
        axes = y.attrs["axes"]
        batch_axis, channel_axis, *other_axes = (axis for axis in range(y.rank) if axis not in axes)
        order = (batch_axis, *sorted([*axes, *other_axes]), channel_axis)
        added = (1,) if y.rank == 3 else ()  # A sequence is an image of one row.
        images = ops.unsqueeze(ops.permute(inputs[0], order), *added)
        resized = rebuild(y, [images], axes=tuple(order.index(axis) + len(added) for axis in axes))
        return ops.permute(ops.squeeze(resized, *added), ops.inverse_permutation(order))

    return rewrite(graph, rule)


def with_dense_inputs_flattened(graph: Graph) -> Graph:
    """Flatten the input of a dense layer to a matrix if it has more than four axes."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.matmul or y.rank <= _MAX_DENSE_RANK or y.attrs["flips"][0] or inputs[1].rank != 2:
            return None
        x, weights = inputs
        return ops.view(rebuild(y, [ops.view(x, -1, x.shape[-1]), weights]), *y.shape)

    return rewrite(graph, rule)
