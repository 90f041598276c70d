"""Moves transposes toward the outputs, where they meet their inverses and vanish.

Convolutions have their channels last, so a source that has them first puts two transposes around each.
"""

from __future__ import annotations

import functools
from collections.abc import Container

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Op, Shape, Value, rebuilt, rewrite

_LAST_AXIS_ONLY = (ops.softmax, ops.log_softmax)  # Their kernels are slow along any other.


def without_transposes(graph: Graph, last_axis_only: Container[Op] = _LAST_AXIS_ONLY) -> Graph:
    return rewrite(graph, functools.partial(_sunk, last_axis_only))


def with_few_moves(graph: Graph) -> Graph:
    """A transpose that moves only axes of size one is a reshape, and two reshapes are one. This drops their hints."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        x, long = inputs[0], [axis for axis in y.attrs.get("order", ()) if y.inputs[0].shape[axis] > 1]
        if y.op is not ops.reshape and (y.op is not ops.transpose or long != sorted(long)):
            return None
        return ops.reshape(x.inputs[0] if x.op is ops.reshape else x, shape=y.shape)

    return rewrite(graph, rule)


def with_flattening_in_place(graph: Graph) -> Graph:
    """A dense layer that reads a transposed and flattened image gets its weights in the image's order instead."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        flat = inputs[0]
        if y.op is not ops.matmul or y.rank != 2 or y.attrs["flips"][0] or inputs[1].depends_on_inputs:
            return None
        if flat.op is not ops.reshape or (image := flat.inputs[0]).op is not ops.transpose:
            return None
        if image.attrs["order"][0] or image.shape[0] != flat.shape[0]:
            return None
        rows = inputs[1] if y.attrs["flips"][1] else ops.permute(inputs[1], (1, 0))
        rows = ops.permute(ops.view(rows, -1, *image.shape[1:]), ops.inverse(image.attrs["order"]))
        return ops.numpy_matmul(ops.view(image.inputs[0], *flat.shape), ops.view(rows, -1, flat.shape[1]), flip_b=True)

    return rewrite(graph, rule)


def with_dense_rows(graph: Graph) -> Graph:
    """A dense layer gets four axes at most."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.matmul or y.rank <= 4 or y.attrs["flips"][0] or inputs[1].rank != 2:
            return None
        return ops.view(rebuilt(y, [ops.view(inputs[0], -1, inputs[0].shape[-1]), inputs[1]]), *y.shape)

    return rewrite(graph, rule)


def _before(x: Value, order: Shape, *, broadcast: bool) -> Value:
    """What gives `x` when it is transposed by `order`."""
    whole, back = ops.with_rank(x, len(order)), ops.inverse(order)
    long = [axis for axis in back if whole.shape[axis] > 1]
    if x.depends_on_inputs or long != sorted(long):
        return ops.permute(whole, back)
    shape = tuple(whole.shape[axis] for axis in back)
    return ops.view(x, *shape[next((at for at, n in enumerate(shape) if n > 1), len(shape)) if broadcast else 0 :])


def _reshaped(y: Value, x: Value, order: Shape) -> Value | None:
    assert y.op
    stored = [y.op.axis(y, 0, axis) for axis in ops.inverse(order)]  # Where each axis of `x` ends up.
    if added := y.attrs.get("added"):
        for axis in added:
            stored.insert(axis, axis)
        x = ops.unsqueeze(x, *added)
    elif removed := y.attrs.get("removed"):
        x = ops.squeeze(x, *(order[axis] for axis in removed))
    else:
        return _as_tokens(y, x, order)
    return ops.permute(x, ops.inverse([axis for axis in stored if axis is not None]))


def _as_tokens(y: Value, x: Value, order: Shape) -> Value | None:
    """An image whose sides become one axis, as in front of a Transformer."""
    if order != (0, x.rank - 1, *range(1, x.rank - 1)) or not 3 == y.rank < x.rank:
        return None
    if y.shape[:2] != (x.shape[0], x.shape[-1]):
        return None
    hint = {"inferred": (0, 2, 1)[y.attrs["inferred"]]} if y.attrs.get("inferred") is not None else {}
    return ops.permute(ops.reshape(x, shape=(y.shape[0], y.shape[2], y.shape[1]), **hint), (0, 2, 1))


def _sunk(last_axis_only: Container[Op], y: Value, inputs: tuple[Value, ...]) -> Value | None:
    assert y.op
    data = inputs[:1] if y.op in (ops.take, ops.segment_sum) else inputs
    leader = max((x for x in data if x.depends_on_inputs), key=lambda x: (x.rank, x.size), default=None)
    if leader is None or leader.op is not ops.transpose:
        return None
    order: Shape = leader.attrs["order"]
    if y.op is ops.reshape:
        return _reshaped(y, leader.inputs[0], order)
    detaches = y.op is ops.straight_through and len(inputs) == 1
    if leader.rank != y.rank or not (y.op.elementwise or "axes" in y.attrs or y.op is ops.broadcast or detaches):
        return None
    attrs = {}
    if "axes" in y.attrs:
        attrs["axes"] = tuple(order[axis] for axis in y.attrs["axes"])
    if "shape" in y.attrs:
        attrs["shape"] = tuple(y.shape[axis] for axis in ops.inverse(order))
    if y.op in last_axis_only and attrs["axes"] != (y.rank - 1,):
        return None
    moved = [_before(x, order, broadcast=y.op.elementwise) for x in data]
    return ops.permute(rebuilt(y, [*moved, *inputs[len(data) :]], **attrs), order)
