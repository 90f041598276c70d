"""Matrix products, batch norm, dropout and the cross-entropies."""

from __future__ import annotations

from typing import Any

import numpy as np

from mslite_train.compiler.ir import Array, Bounds, DType, Op, Shape, Value, require
from mslite_train.compiler.ops.movement import sum_to, transpose, view
from mslite_train.compiler.ops.pointwise import aligned_axis, broadcast_shape, common_dtype, elementwise, sigmoid, sqrt


def _infer_matmul(a: Value, b: Value, flips: tuple[bool, bool]) -> tuple[Shape, DType]:
    require(min(a.rank, b.rank) >= 2, f"it cannot multiply the shapes {a.shape} and {b.shape}")
    (rows, depth), (other, columns) = (x.shape[-2:][:: -1 if f else 1] for x, f in zip((a, b), flips, strict=True))
    require(depth == other, f"it cannot multiply the shapes {a.shape} and {b.shape}")
    return (*broadcast_shape(a.shape[:-2], b.shape[:-2]), rows, columns), common_dtype(a, b)


def _simplify_matmul(*factors: Value, flips: tuple[bool, bool]) -> Value | None:
    """Takes a transpose of the last two axes into the product."""
    turned = [x.op is transpose and x.attrs["order"] == (*range(x.rank - 2), x.rank - 1, x.rank - 2) for x in factors]
    if not any(turned):
        return None
    inner = (x.inputs[0] if turn else x for x, turn in zip(factors, turned, strict=True))
    return matmul(*inner, flips=(flips[0] != turned[0], flips[1] != turned[1]))


def _matmul_gradient(dy: Value, y: Value, a: Value, b: Value, flips: tuple[bool, bool]) -> tuple[Value, Value]:
    flip_a, flip_b = flips
    da = matmul(b, dy, flips=(flip_b, True)) if flip_a else matmul(dy, b, flips=(False, not flip_b))
    left = a
    if b.rank == 2 and not flip_a:  # One product over all rows, in place of one for each sample and their sum.
        left, dy = view(a, -1, a.shape[-1]), view(dy, -1, dy.shape[-1])
    db = matmul(dy, left, flips=(True, flip_a)) if flip_b else matmul(left, dy, flips=(not flip_a, False))
    return sum_to(da, a.shape), sum_to(db, b.shape)


def _matmul_axis(y: Value, position: int, axis: int) -> int | None:
    if (axis := aligned_axis(y, position, axis)) < y.rank - 2:
        return axis
    is_depth = ((axis == y.rank - 1) != y.attrs["flips"][position]) == (position == 0)
    return None if is_depth else y.rank - 2 + position


def _matmul_bounds(y: Value, a: Bounds, b: Bounds) -> Bounds:
    size = a.size * b.size * y.inputs[0].shape[-2 if y.attrs["flips"][0] else -1] if a.size and b.size else 0
    return Bounds(0 if min(a.low, b.low) >= 0 else -size, size)


# `flips` says for each factor whether its last two axes are swapped first.
matmul = Op(
    "matmul",
    _infer_matmul,
    lambda a, b, flips: (a.swapaxes(-1, -2) if flips[0] else a) @ (b.swapaxes(-1, -2) if flips[1] else b),
    _matmul_gradient,
    _matmul_axis,
    _matmul_bounds,
    _simplify_matmul,
)


def _infer_batch_norm(x: Value, *channels: Value, **_: object) -> tuple[Shape, DType]:
    require(x.rank == 4 and all(c.shape == x.shape[3:] for c in channels), "it needs one value for each channel")
    return x.shape, x.dtype


def _batch_norm(x: Array, scale: Array, shift: Array, *moments: Array, epsilon: float, **attrs: Any) -> Any:
    mean, variance = (x.mean((0, 1, 2)), x.var((0, 1, 2))) if attrs["training"] else moments
    return (x - mean) / np.sqrt(variance + epsilon) * scale + shift


def _through_batch_norm(dy: Value, y: Value, x: Value, scale: Value, *others: Value, **attrs: Any) -> list[Any]:
    if attrs["training"]:
        return [batch_norm_gradient(dy, x, scale, y, epsilon=attrs["epsilon"], of=at) for at in range(3)] + [None] * 2
    _, mean, variance = others
    spread = sqrt(variance + attrs["epsilon"])
    return [dy * (scale / spread), sum_to(dy * (x - mean), scale.shape) / spread, sum_to(dy, scale.shape), None, None]


def _batch_norm_gradient(dy: Array, x: Array, scale: Array, y: Array, epsilon: float, of: int) -> Any:
    axes = (0, 1, 2)
    spread = np.sqrt(x.var(axes) + epsilon)
    unit = (x - x.mean(axes)) / spread
    dx = scale / spread * (dy - dy.mean(axes) - unit * (dy * unit).mean(axes))
    return (dx, (dy * unit).sum(axes), dy.sum(axes))[of]


# It takes NHWC images, a scale, a shift, and a running mean and variance. In `training` it uses the batch's moments
# instead, and moves the running ones toward them by `momentum`. In eval mode, rows stay apart either way.
# The running variance is the unbiased one unless the norm is `biased`. One that is `fixed` is never in training.
batch_norm = Op(
    "batch_norm",
    _infer_batch_norm,
    _batch_norm,
    _through_batch_norm,
    lambda y, position, axis: 3 if position else axis,
)
# `of` is the input of the norm `y` whose gradient this is.
batch_norm_gradient = Op(
    "batch_norm_gradient",
    lambda dy, x, scale, y, epsilon, of: ((scale if of else x).shape, x.dtype),
    _batch_norm_gradient,
)


def _infer_dropout(x: Value, keep: float) -> tuple[Shape, DType]:
    require(0 < keep <= 1 and x.dtype.kind == "f", f"it cannot keep a share of {keep} of {x.dtype} values")
    return x.shape, x.dtype


# The NumPy definitions are those of eval mode. The gradient uses the mask of the layer `y`.
dropout = Op(
    "dropout",
    _infer_dropout,
    lambda x, keep: x,
    lambda dy, y, x, keep: [dropout_gradient(dy, y, keep=keep)],
    aligned_axis,
    lambda y, x: Bounds(min(x.low, 0) / y.attrs["keep"], max(x.high, 0) / y.attrs["keep"]),
    lambda x, keep: x if keep == 1 else None,
    elementwise=True,
    random=True,
)
dropout_gradient: Op = Op("dropout_gradient", lambda dy, y, keep: (dy.shape, dy.dtype), lambda dy, y, keep: dy)
# Numbers from 0 to 1. No backend draws them, but a comparison with them can become a dropout mask.
uniform = Op("uniform", lambda shape, dtype: (shape, dtype), None, random=True)


def _infer_cross_entropy(logits: Value, labels: Value) -> tuple[Shape, DType]:
    require(logits.rank == 2 and labels.shape == logits.shape[:1], "it needs rows of logits, and a label for each")
    return labels.shape, logits.dtype


def _log_chances(logits: Array) -> Any:
    return logits - np.logaddexp.reduce(logits, 1, keepdims=True)


def _cross_entropy(logits: Array, labels: Array) -> Array:
    """In float64, a few rows at a time."""
    losses, step = np.empty(len(logits)), max(2**18 // logits.shape[1], 1)
    for start in range(0, len(logits), step):
        part = logits[start : start + step].astype(np.float64)
        part -= part.max(1, keepdims=True)
        picked = part[np.arange(len(part)), labels[start : start + step]]
        losses[start : start + step] = np.log(np.exp(part).sum(1)) - picked
    return losses


# The loss of each row, for class numbers.
cross_entropy = Op(
    "cross_entropy",
    _infer_cross_entropy,
    _cross_entropy,
    lambda dy, y, logits, labels: (cross_entropy_gradient(logits, labels) * view(dy * dy.size, -1, 1), None),
    lambda y, position, axis: None if axis else 0,
)
# That of the mean over the rows.
cross_entropy_gradient: Op = Op(
    "cross_entropy_gradient",
    lambda logits, labels: (logits.shape, logits.dtype),
    lambda z, labels: (np.exp(_log_chances(z)) - (labels.reshape(-1, 1) == np.arange(z.shape[1]))) / len(z),
)
binary_cross_entropy = elementwise(
    "binary_cross_entropy",
    lambda logits, labels: np.logaddexp(0, logits) - logits * labels,
    lambda dy, y, logits, labels: ((sigmoid(logits) - labels) * dy, -(logits * dy)),
)
