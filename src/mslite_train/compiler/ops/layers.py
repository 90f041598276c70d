"""The primitive operators behind common layers and losses: matmul, batch norm, dropout and cross-entropy.

Where MindSpore Lite has a kernel for a gradient, that gradient is an operator of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mslite_train.compiler.ir import Array, Bounds, DType, Op, Shape, Value, require
from mslite_train.compiler.ir.bounds import largest_count
from mslite_train.compiler.ir.sizes import are_equal
from mslite_train.compiler.ops.movement import sum_to, transpose, view
from mslite_train.compiler.ops.pointwise import aligned_axis, broadcast_shape, common_dtype, elementwise, sigmoid, sqrt
from mslite_train.errors import ModelError

_CROSS_ENTROPY_BLOCK = 2**18  # How many logits the NumPy definition copies to float64 at a time.


def _matrix_shape(x: Value, transposed: bool) -> tuple[int, int]:
    rows, columns = x.shape[-2:]
    return (columns, rows) if transposed else (rows, columns)


def _infer_matmul(a: Value, b: Value, flips: tuple[bool, bool]) -> tuple[Shape, DType]:
    if min(a.rank, b.rank) >= 2:
        rows, depth_of_a = _matrix_shape(a, flips[0])
        depth_of_b, columns = _matrix_shape(b, flips[1])
        if are_equal([depth_of_a], [depth_of_b]):
            return (*broadcast_shape(a.shape[:-2], b.shape[:-2]), rows, columns), common_dtype(a, b)
    raise ModelError(f"it cannot multiply the shapes {a.shape} and {b.shape}")


def is_matrix_transpose(x: Value) -> bool:
    return x.op is transpose and x.attrs["order"] == (*range(x.rank - 2), x.rank - 1, x.rank - 2)


def _simplify_matmul(a: Value, b: Value, flips: tuple[bool, bool]) -> Value | None:
    """Fold a transpose of an operand's last two axes into `flips`."""
    a_is_transposed = is_matrix_transpose(a)
    b_is_transposed = is_matrix_transpose(b)
    if not (a_is_transposed or b_is_transposed):
        return None
    return matmul(
        a.inputs[0] if a_is_transposed else a,
        b.inputs[0] if b_is_transposed else b,
        flips=(flips[0] != a_is_transposed, flips[1] != b_is_transposed),
    )


def _matmul_gradient(dy: Value, y: Value, a: Value, b: Value, flips: tuple[bool, bool]) -> tuple[Value, Value]:
    flip_a, flip_b = flips
    da = matmul(b, dy, flips=(flip_b, True)) if flip_a else matmul(dy, b, flips=(False, not flip_b))
    left = a
    if b.rank == 2 and not flip_a:
        # All samples share `b`, so one large matmul replaces a matmul for each sample and their sum.
        left = view(a, -1, a.shape[-1])
        dy = view(dy, -1, dy.shape[-1])
    db = matmul(dy, left, flips=(True, flip_a)) if flip_b else matmul(left, dy, flips=(not flip_a, False))
    return sum_to(da, a.shape), sum_to(db, b.shape)


def _matmul_axis(y: Value, position: int, axis: int) -> int | None:
    """Batch axes, the rows of the first operand and the columns of the second survive. The depth is summed over."""
    axis = aligned_axis(y, position, axis)
    row_axis, column_axis = y.rank - 2, y.rank - 1
    if axis < row_axis:
        return axis
    if y.attrs["flips"][position]:
        axis = row_axis if axis == column_axis else column_axis
    surviving_axis = row_axis if position == 0 else column_axis
    return axis if axis == surviving_axis else None


def _matmul_bounds(y: Value, a: Bounds, b: Bounds) -> Bounds:
    _, depth = _matrix_shape(y.inputs[0], y.attrs["flips"][0])
    magnitude = a.magnitude * b.magnitude * largest_count(depth) if a.magnitude and b.magnitude else 0
    return Bounds(0 if min(a.low, b.low) >= 0 else -magnitude, magnitude)


# A batched matmul. `flips` says for each operand whether its last two axes are transposed first.
matmul = Op(
    "matmul",
    _infer_matmul,
    compute=lambda a, b, flips: (a.swapaxes(-1, -2) if flips[0] else a) @ (b.swapaxes(-1, -2) if flips[1] else b),
    gradient=_matmul_gradient,
    axis=_matmul_axis,
    bounds=_matmul_bounds,
    simplify=_simplify_matmul,
)


def _infer_batch_norm(x: Value, *per_channel: Value, **_: object) -> tuple[Shape, DType]:
    fits = x.rank == 4 and all(vector.shape == x.shape[3:] for vector in per_channel)
    require(fits, "it needs one value for each channel")
    return x.shape, x.dtype


def _batch_norm(x: Array, scale: Array, shift: Array, *running: Array, epsilon: float, **attrs: Any) -> Any:
    mean, variance = (x.mean((0, 1, 2)), x.var((0, 1, 2))) if attrs["training"] else running
    return (x - mean) / np.sqrt(variance + epsilon) * scale + shift


def _differentiate_batch_norm(
    dy: Value, y: Value, x: Value, scale: Value, shift: Value, mean: Value, variance: Value, **attrs: Any
) -> list[Value | None]:
    epsilon = attrs["epsilon"]
    if attrs["training"]:
        dx, dscale, dshift = (batch_norm_gradient(dy, x, scale, y, epsilon=epsilon, of=which) for which in range(3))
    else:
        std = sqrt(variance + epsilon)
        dx = dy * (scale / std)
        dscale = sum_to(dy * (x - mean), scale.shape) / std
        dshift = sum_to(dy, scale.shape)
    return [dx, dscale, dshift, None, None]


def _batch_norm_gradient(dy: Array, x: Array, scale: Array, y: Array, epsilon: float, of: int) -> Any:
    axes = (0, 1, 2)
    std = np.sqrt(x.var(axes) + epsilon)
    normalized = (x - x.mean(axes)) / std
    dx = scale / std * (dy - dy.mean(axes) - normalized * (dy * normalized).mean(axes))
    gradients = dx, (dy * normalized).sum(axes), dy.sum(axes)
    return gradients[of]


# Inputs: NHWC images, scale, shift, running mean and running variance. Attributes, besides `epsilon`:
#   training  normalize by the batch's statistics, and move the running ones toward them by `momentum`
#   biased    the running variance follows the batch's biased variance, and not the unbiased one
#   fixed     no pass may set `training`
# The `axis` rule describes eval mode, in which samples are independent whatever `training` says.
batch_norm = Op(
    "batch_norm",
    _infer_batch_norm,
    compute=_batch_norm,
    gradient=_differentiate_batch_norm,
    axis=lambda y, position, axis: axis if position == 0 else 3,
)
# A gradient of the training batch norm `y`. `of` is 0 for that of its input, 1 for its scale and 2 for its shift.
batch_norm_gradient = Op(
    "batch_norm_gradient",
    lambda dy, x, scale, y, epsilon, of: (x.shape if of == 0 else scale.shape, x.dtype),
    compute=_batch_norm_gradient,
)


def _infer_dropout(x: Value, keep: float) -> tuple[Shape, DType]:
    require(0 < keep <= 1 and x.dtype.kind == "f", f"it cannot keep a share of {keep} of {x.dtype} values")
    return x.shape, x.dtype


# `keep` is the probability of keeping an element. The NumPy definitions are those of eval mode.
dropout = Op(
    "dropout",
    _infer_dropout,
    compute=lambda x, keep: x,
    gradient=lambda dy, y, x, keep: [dropout_gradient(dy, y, keep=keep)],
    axis=aligned_axis,
    bounds=lambda y, x: Bounds(min(x.low, 0) / y.attrs["keep"], max(x.high, 0) / y.attrs["keep"]),
    simplify=lambda x, keep: x if keep == 1 else None,
    elementwise=True,
    random=True,
)
# Applies the mask that the dropout `y` drew to `dy`.
dropout_gradient: Op = Op("dropout_gradient", lambda dy, y, keep: (dy.shape, dy.dtype), compute=lambda dy, y, keep: dy)
# Uniform random numbers from 0 to 1. No backend can draw them, but a pass turns a comparison with them into dropout.
uniform = Op("uniform", lambda shape, dtype: (shape, dtype), compute=None, random=True)


def _infer_cross_entropy(logits: Value, labels: Value) -> tuple[Shape, DType]:
    require(logits.rank == 2 and labels.shape == logits.shape[:1], "it needs rows of logits, and a label for each")
    return labels.shape, logits.dtype


def _cross_entropy(logits: Array, labels: Array) -> Array:
    losses = np.empty(len(logits))
    block_rows = max(_CROSS_ENTROPY_BLOCK // logits.shape[1], 1)
    for start in range(0, len(logits), block_rows):
        rows = slice(start, start + block_rows)
        block = logits[rows].astype(np.float64)
        block -= block.max(1, keepdims=True)
        label_logits = block[np.arange(len(block)), labels[rows]]
        losses[rows] = np.log(np.exp(block).sum(1)) - label_logits
    return losses


def _cross_entropy_gradient(logits: Array, labels: Array) -> Any:
    probabilities = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
    one_hot = labels.reshape(-1, 1) == np.arange(logits.shape[1])
    return (probabilities - one_hot) / len(logits)


# The softmax cross-entropy of each sample, from logits and integer labels.
cross_entropy = Op(
    "cross_entropy",
    _infer_cross_entropy,
    compute=_cross_entropy,
    # The factor `dy.size` undoes the mean in `cross_entropy_gradient`.
    gradient=lambda dy, y, logits, labels: (cross_entropy_gradient(logits, labels) * view(dy * dy.size, -1, 1), None),
    axis=lambda y, position, axis: 0 if axis == 0 else None,
)
# The gradient of the batch's mean cross-entropy with respect to the logits.
cross_entropy_gradient: Op = Op(
    "cross_entropy_gradient", lambda logits, labels: (logits.shape, logits.dtype), compute=_cross_entropy_gradient
)
binary_cross_entropy = elementwise(
    "binary_cross_entropy",
    lambda logits, labels: np.logaddexp(0, logits) - logits * labels,
    gradient=lambda dy, y, logits, labels: ((sigmoid(logits) - labels) * dy, -(logits * dy)),
)
