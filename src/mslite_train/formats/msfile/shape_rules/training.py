"""Shape rules for losses, optimizers and gradients. The gradients of convolution and pooling are in `windows.py`.

Each function checks one kind of node against its inputs, and returns what is known of its outputs: see `rule.py`.
`dy` is the gradient of the loss with respect to the output of the forward operator.
"""

from __future__ import annotations

from mslite_train.formats.msfile.enums import INT32
from mslite_train.formats.msfile.shape_rules.rule import Rule, Value, require, require_same_size
from mslite_train.formats.msfile.structure import Node

_SINGLE_FLOAT = Value((1,))


def _elementwise(node: Node, first: Value, *others: Value) -> Value:
    require_same_size(first, *others)
    return first.with_shape(first.dims)


def _sparse_cross_entropy(node: Node, logits: Value, labels: Value) -> Value:
    """The output is the mean loss or, with `is_grad`, its gradient."""
    require(len(logits.dims) == 2 and labels.size == logits.dims[0], "needs rows of logits and a label for each")
    require(labels.type in (None, INT32), "needs int32 labels")
    return logits.with_shape(logits.dims) if node.attrs["is_grad"] else _SINGLE_FLOAT


def _cross_entropy(node: Node, logits: Value, labels: Value) -> list[Value]:
    """The outputs are the loss of each sample, and its gradient."""
    require(len(logits.dims) == 2 and labels.dims == logits.dims, "needs rows of logits and of labels")
    return [logits.with_shape((logits.dims[0], 1)), logits.with_shape(logits.dims)]


def _bias_gradient(node: Node, dy: Value) -> Value:
    require(1 <= len(dy.dims) <= 4, "needs one to four axes")
    return dy.with_shape(dy.dims[-1:])


def _batch_norm_gradient(node: Node, dy: Value, x: Value, *per_channel: Value) -> list[Value]:
    """The outputs are the gradients of the input, the scale and the shift."""
    scale, mean, variance, _ = per_channel
    require(len(x.dims) in (2, 4) and dy.dims == x.dims, "needs a gradient of its input's shape, with two or four axes")
    require_same_size(x.with_shape(x.dims[-1:]), scale, mean, variance)
    require(variance.data is None, "would overwrite the constant variance that it reads")
    return [x.with_shape(x.dims), scale.with_shape(scale.dims), scale.with_shape(scale.dims)]


def _layer_norm_gradient(node: Node, x: Value, dy: Value, variance: Value, mean: Value, scale: Value) -> list[Value]:
    """The outputs are the gradients of the input, the scale and the shift."""
    require_same_size(x, dy)
    require_same_size(variance, mean, x.with_shape(x.dims[: node.attrs["begin_norm_axis"]]))
    require_same_size(scale, x.with_shape(x.dims[node.attrs["begin_params_axis"] :]))
    return [x.with_shape(x.dims), scale.with_shape(scale.dims), scale.with_shape(scale.dims)]


def _optimizer_rule(inputs: int, weight_sized: tuple[int, ...], updated: tuple[int, ...]) -> Rule:
    """Return the rule of an optimizer with that many inputs.

    `weight_sized` has the positions of the inputs with one value for each of the weight's, and `updated` of those that
    the kernel overwrites. Any other input is a hyper-parameter.
    """

    def infer(node: Node, *values: Value) -> Value:
        require_same_size(*(values[position] for position in weight_sized))
        settings = (value for position, value in enumerate(values) if position not in weight_sized + updated)
        require(all(value.size == 1 for value in settings), "needs single numbers as hyper-parameters")
        require(all(values[position].size for position in updated), "has an empty state")
        updated_tensors = {node.inputs[position] for position in updated}
        require(len(updated_tensors) == len(updated), "uses one tensor for two parts of its state")
        return _SINGLE_FLOAT

    return Rule(infer, inputs=(inputs, inputs), outputs=(1, 3), floats=range(inputs), reads_indices=True)


def _assign(node: Node, target: Value, source: Value) -> Value:
    require_same_size(target, source)
    return _SINGLE_FLOAT


RULES = {
    "SparseSoftmaxCrossEntropyWithLogits": Rule(_sparse_cross_entropy, inputs=(2, 2), floats=(0,)),
    "SoftmaxCrossEntropyWithLogits": Rule(_cross_entropy, inputs=(2, 2), outputs=(1, 2), floats=(0, 1)),
    **dict.fromkeys(
        ("DropoutGrad", "AbsGrad", "LogGrad", "SqrtGrad", "RsqrtGrad", "SmoothL1Loss"),
        Rule(_elementwise, inputs=(2, 2), floats=(0, 1)),
    ),
    # For GELU, MindSpore passes the layer's output too. The kernel does not read it.
    "ActivationGrad": Rule(_elementwise, inputs=(2, 3), floats=range(3)),
    "SigmoidCrossEntropyWithLogits": Rule(_elementwise, inputs=(2, 2), floats=(0, 1)),
    **dict.fromkeys(
        ("SigmoidCrossEntropyWithLogitsGrad", "SmoothL1LossGrad"), Rule(_elementwise, inputs=(3, 3), floats=range(3))
    ),
    "BiasAddGrad": Rule(_bias_gradient, floats=(0,)),
    "BatchNormGrad": Rule(_batch_norm_gradient, inputs=(6, 6), outputs=(3, 3), floats=range(5)),
    "LayerNormGrad": Rule(_layer_norm_gradient, inputs=(5, 5), outputs=(3, 3), floats=range(5)),
    "SGD": _optimizer_rule(inputs=6, weight_sized=(0, 1, 3), updated=(0, 3, 5)),
    "ApplyMomentum": _optimizer_rule(inputs=5, weight_sized=(0, 1, 3), updated=(0, 1)),
    "Adam": _optimizer_rule(inputs=10, weight_sized=(0, 1, 2, 9), updated=(0, 1, 2)),
    "AdamWeightDecay": _optimizer_rule(inputs=9, weight_sized=(0, 1, 2, 8), updated=(0, 1, 2)),
    "Assign": Rule(_assign, inputs=(2, 2)),
}
