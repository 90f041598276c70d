"""Moves transposes toward the outputs, where they meet their inverses and vanish.

Convolutions have their channels last, so a source that has them first puts two transposes around each.
"""

from __future__ import annotations

from mslite_train import ops
from mslite_train.ir import Graph, Shape, Value, rebuilt, rewrite

_LAST_AXIS_ONLY = (ops.softmax, ops.log_softmax)  # Their kernels are slow along any other.


def without_transposes(graph: Graph) -> Graph:
    return rewrite(graph, _sunk)


def _before(x: Value, order: Shape, *, broadcast: bool) -> Value:
    """What gives `x` when it is transposed by `order`."""
    whole, back = ops.with_rank(x, len(order)), ops.inverse(order)
    long = [axis for axis in back if whole.shape[axis] > 1]
    if x.varies or long != sorted(long):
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
        return None
    return ops.permute(x, ops.inverse([axis for axis in stored if axis is not None]))


def _sunk(y: Value, inputs: tuple[Value, ...]) -> Value | None:
    assert y.op
    data = inputs[:1] if y.op in (ops.take, ops.segment_sum) else inputs
    leader = max((x for x in data if x.varies), key=lambda x: (x.rank, x.size), default=None)
    if leader is None or leader.op is not ops.transpose:
        return None
    order: Shape = leader.attrs["order"]
    if y.op is ops.reshape:
        return _reshaped(y, leader.inputs[0], order)
    detaches = y.op is ops.stand_in and len(inputs) == 1
    if leader.rank != y.rank or not (y.op.elementwise or "axes" in y.attrs or y.op is ops.broadcast or detaches):
        return None
    attrs = {}
    if "axes" in y.attrs:
        attrs["axes"] = tuple(order[axis] for axis in y.attrs["axes"])
    if "shape" in y.attrs:
        attrs["shape"] = tuple(y.shape[axis] for axis in ops.inverse(order))
    if y.op in _LAST_AXIS_ONLY and attrs["axes"] != (y.rank - 1,):
        return None
    moved = [_before(x, order, broadcast=y.op.elementwise) for x in data]
    return ops.permute(rebuilt(y, [*moved, *inputs[len(data) :]], **attrs), order)
