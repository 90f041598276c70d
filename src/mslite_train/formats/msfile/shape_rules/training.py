"""Losses, gradients other than those of windows, and optimizers."""

from __future__ import annotations

from mslite_train.formats.msfile.enums import INT32
from mslite_train.formats.msfile.shape_rules.rule import Rule, Value, require, same_size
from mslite_train.formats.msfile.structure import Node

_ONE = Value((1,))


def _elementwise(node: Node, first: Value, *others: Value) -> Value:
    same_size(first, *others)
    return first.shaped(first.dims)


def _sparse_cross_entropy(node: Node, logits: Value, labels: Value) -> Value:
    require(len(logits.dims) == 2 and labels.size == logits.dims[0], "needs rows of logits and a label for each")
    require(labels.type in (None, INT32), "needs int32 labels")
    return logits.shaped(logits.dims) if node.attrs["is_grad"] else _ONE


def _cross_entropy(node: Node, logits: Value, labels: Value) -> list[Value]:
    require(len(logits.dims) == 2 and labels.dims == logits.dims, "needs rows of logits and of labels")
    return [logits.shaped((logits.dims[0], 1)), logits.shaped(logits.dims)]


def _bias_gradient(node: Node, dy: Value) -> Value:
    require(1 <= len(dy.dims) <= 4, "needs one to four axes")
    return dy.shaped(dy.dims[-1:])


def _batch_norm_gradient(node: Node, dy: Value, x: Value, *channels: Value) -> list[Value]:
    require(len(x.dims) in (2, 4) and dy.dims == x.dims, "needs a gradient of its input's shape, with two or four axes")
    same_size(x.shaped(x.dims[-1:]), *channels[:3])
    require(all(value.data is None for value in channels[2:3]), "would overwrite the constant variance that it reads")
    return [x.shaped(x.dims), channels[0].shaped(channels[0].dims), channels[0].shaped(channels[0].dims)]


def _layer_norm_gradient(node: Node, x: Value, dy: Value, variance: Value, mean: Value, scale: Value) -> list[Value]:
    same_size(x, dy)
    same_size(variance, mean, x.shaped(x.dims[: node.attrs["begin_norm_axis"]]))
    same_size(scale, x.shaped(x.dims[node.attrs["begin_params_axis"] :]))
    return [x.shaped(x.dims), scale.shaped(scale.dims), scale.shaped(scale.dims)]


def _optimizer(inputs: int, like_weight: tuple[int, ...], state: tuple[int, ...]) -> Rule:
    def shapes(node: Node, *values: Value) -> Value:
        same_size(*(values[position] for position in like_weight))
        settings = (value for position, value in enumerate(values) if position not in like_weight + state)
        require(all(value.size == 1 for value in settings), "needs single numbers as hyper-parameters")
        require(all(values[position].size for position in state), "has an empty state")
        require(
            len({node.inputs[position] for position in state}) == len(state),
            "uses one tensor for two parts of its state",
        )
        return _ONE

    return Rule(shapes, (inputs, inputs), (1, 3), range(inputs))


def _assign(node: Node, target: Value, source: Value) -> Value:
    same_size(target, source)
    return _ONE


RULES = {
    "SparseSoftmaxCrossEntropyWithLogits": Rule(_sparse_cross_entropy, (2, 2), floats=(0,)),
    "SoftmaxCrossEntropyWithLogits": Rule(_cross_entropy, (2, 2), (1, 2), (0, 1)),
    **dict.fromkeys(
        ("DropoutGrad", "AbsGrad", "LogGrad", "SqrtGrad", "RsqrtGrad", "SmoothL1Loss"),
        Rule(_elementwise, (2, 2), floats=(0, 1)),
    ),
    # For GELU, MindSpore passes the layer's output too. The kernel does not read it.
    "ActivationGrad": Rule(_elementwise, (2, 3), floats=range(3)),
    "SigmoidCrossEntropyWithLogits": Rule(_elementwise, (2, 2), floats=(0, 1)),
    **dict.fromkeys(
        ("SigmoidCrossEntropyWithLogitsGrad", "SmoothL1LossGrad"), Rule(_elementwise, (3, 3), floats=range(3))
    ),
    "BiasAddGrad": Rule(_bias_gradient, floats=(0,)),
    "BatchNormGrad": Rule(_batch_norm_gradient, (6, 6), (3, 3), range(5)),
    "LayerNormGrad": Rule(_layer_norm_gradient, (5, 5), (3, 3), range(5)),
    "SGD": _optimizer(6, like_weight=(0, 1, 3), state=(0, 3, 5)),
    "ApplyMomentum": _optimizer(5, like_weight=(0, 1, 3), state=(0, 1)),
    "Adam": _optimizer(10, like_weight=(0, 1, 2, 9), state=(0, 1, 2)),
    "AdamWeightDecay": _optimizer(9, like_weight=(0, 1, 2, 8), state=(0, 1, 2)),
    "Assign": Rule(_assign, (2, 2)),
}
