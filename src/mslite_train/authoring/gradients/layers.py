"""Matrix products, norms, softmax, reductions and dropout."""

from __future__ import annotations

import math

from mslite_train.authoring.gradients.rule import NoRule, Rule, known, sum_to
from mslite_train.msfile import Node
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import ReduceMode


def _matmul(b: Builder, node: Node, dy: int, position: int) -> int:
    left, right = node.inputs
    flip_left, flip_right = node.attrs["transpose_a"], node.attrs["transpose_b"]
    if min(len(b.shape(left)), len(b.shape(right))) < 2:
        raise NoRule("of a vector")
    if position and len(b.shape(right)) == 2 and not flip_left:
        # One product over all rows, in place of one for each sample and their sum.
        left, dy = (b.reshape(x, (math.prod(b.shape(x)[:-1]), b.shape(x)[-1])) for x in (left, dy))
    if position:
        factors = (dy, left, True, flip_left) if flip_right else (left, dy, not flip_left, False)
    else:
        factors = (right, dy, flip_right, True) if flip_left else (dy, right, False, not flip_right)
    product = b.emit("MatMulFusion", *factors[:2], transpose_a=factors[2], transpose_b=factors[3])
    return sum_to(b, product, b.shape(node.inputs[position]))


def _batch_norm(b: Builder, node: Node, dy: int, position: int) -> int:
    x, scale, _, _, variance = node.inputs
    epsilon = float(node.attrs["epsilon"])
    if position > 2:
        raise NoRule("with trainable statistics")
    if not node.attrs["mode"]:
        return b.mul(dy, b.div(scale, b.emit("Sqrt", b.add(variance, epsilon))))
    _, _, shift, mean, batch_variance = node.outputs
    inputs = dy, x, scale, mean, batch_variance, shift
    return b.emit_several(3, "BatchNormGrad", *inputs, epsilon=epsilon, is_training=True)[position]


def _softmax(b: Builder, node: Node, dy: int, position: int) -> int:
    y, axis = node.outputs[0], node.attrs["axis"][0] % len(b.shape(dy))
    return b.mul(y, b.sub(dy, b.reduce(b.mul(dy, y), [axis])))


def _log_softmax(b: Builder, node: Node, dy: int, position: int) -> int:
    total = b.reduce(dy, [node.attrs["axis"] % len(b.shape(dy))])
    return b.sub(dy, b.mul(b.emit("ExpFusion", node.outputs[0]), total))


def _reduce(b: Builder, node: Node, dy: int, position: int) -> int:
    listed = known(b, node.inputs[1]) if len(node.inputs) > 1 and b.values[node.inputs[1]].size else []
    rank = len(b.shape(node.inputs[0]))
    axes = [axis % rank for axis in listed] or list(range(rank))
    if node.attrs["coeff"] not in (0, 1):
        raise NoRule("with a coefficient")
    return spread_back(
        b, node, dy, list(range(axes[0], rank)) if node.attrs["reduce_to_end"] else axes, node.attrs["mode"]
    )


def spread_back(b: Builder, node: Node, dy: int, axes: list[int], mode: int) -> int:
    """The gradient of a reduction over those axes. Equal extremes share theirs."""
    x = node.inputs[0]
    kept = [1 if axis in axes else size for axis, size in enumerate(b.shape(x))]
    repeats = [size // one for size, one in zip(b.shape(x), kept, strict=True)]
    dy = b.reshape(dy, kept)
    if mode in (ReduceMode.MAX, ReduceMode.MIN):
        # Equal allows for rounding, so near ties would count.
        op = "GreaterEqual" if mode == ReduceMode.MAX else "LessEqual"
        hits = b.compare(op, x, b.reshape(node.outputs[0], kept))
        return b.mul(hits, b.div(dy, b.reduce(hits, axes)))
    if mode not in (ReduceMode.SUM, ReduceMode.MEAN):
        raise NoRule(f"in mode {ReduceMode(mode).name.lower()}")
    return b.tile(b.mul(dy, 1 / math.prod(repeats)) if mode == ReduceMode.MEAN else dy, repeats)


def _dropout(b: Builder, node: Node, dy: int, position: int) -> int:
    return b.emit("DropoutGrad", dy, node.outputs[1], keep_prob=node.attrs["keep_prob"])


RULES: dict[str, Rule] = {
    "MatMulFusion": _matmul,
    "FusedBatchNorm": _batch_norm,
    "Softmax": _softmax,
    "LogSoftmax": _log_softmax,
    "ReduceFusion": _reduce,
    "Dropout": _dropout,
}
