"""The rules for ONNX's matmuls, norms, softmax and random operators. `call.py` says what a rule is."""

from __future__ import annotations

import math

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Call, Rule, channels_first, channels_last, dtype_of
from mslite_train.compiler.ir import BOOL, FLOAT, Op, Value, require


def gemm(call: Call, a: Value, b: Value, bias: Value | None = None) -> Value:
    call.ignore("broadcast")
    y = ops.numpy_matmul(a, b, flip_a=bool(call.get("transA")), flip_b=bool(call.get("transB")))
    y = _scale_by(y, call.get("alpha", 1))
    beta = call.get("beta", 1)
    return y + _scale_by(bias, beta) if bias and beta else y


def _scale_by(x: Value, factor: float) -> Value:
    """Multiply by a float attribute. One that has no fraction also suits an integer `x`."""
    return x * (int(factor) if float(factor).is_integer() else factor)


def _batch_norm(call: Call, x: Value, *weights: Value) -> Value:
    # Which statistics it uses depends on what trains. Its further outputs are refused where they are read.
    call.ignore("training_mode", "is_test")
    # ONNX's momentum is the weight of the old statistics, and the compiler's that of the new.
    attrs = {"epsilon": call.get("epsilon", 1e-5), "momentum": 1 - call.get("momentum", 0.9)}
    is_inference = len(call.node.output) == 1 and not call.get("training_mode")
    if is_inference and all(statistic.depends_on_inputs for statistic in weights[2:]):
        # The graph computes the statistics itself. tf2onnx writes a layer norm of Keras 2 so.
        scale, shift, mean, variance = (ops.unsqueeze(weight, *range(1, x.rank - 1)) for weight in weights)
        return (x - mean) / ops.sqrt(variance + attrs["epsilon"]) * scale + shift
    if call.hints.fixed_statistics:
        attrs["fixed"] = True
    require(
        all(weight.data is not None for weight in weights),
        "its scale, shift and statistics have to be constants, as with track_running_stats=True",
    )
    return channels_first(ops.batch_normalization(channels_last(x), *weights, **attrs))


def _norm_settings(call: Call, x: Value) -> tuple[range, float]:
    """Return the axes and the epsilon of a layer norm or an RMS norm."""
    call.ignore("stash_type")
    return range(call.axis(x, default=-1), x.rank), call.get("epsilon", 1e-5)


def _layer_norm(call: Call, x: Value, scale: Value, shift: Value | None = None) -> tuple[Value, ...]:
    axes, epsilon = _norm_settings(call, x)
    y = ops.normalize(x, axes, epsilon, scale, shift)
    mean = ops.reduce(ops.reduce_mean, x, axes)
    deviation = ops.sqrt(ops.reduce(ops.reduce_mean, ops.square(x - mean), axes) + epsilon)
    return y, mean, 1 / deviation


def rms_norm(call: Call, x: Value, scale: Value) -> Value:
    axes, epsilon = _norm_settings(call, x)
    return ops.normalize(x, axes, epsilon, scale, centre=False)


def _instance_norm(call: Call, x: Value, scale: Value, shift: Value) -> Value:
    y = ops.normalize(channels_last(x), range(1, x.rank - 1), call.get("epsilon", 1e-5), scale, shift)
    return channels_first(y)


def _group_norm(call: Call, x: Value, scale: Value, shift: Value) -> Value:
    call.ignore("stash_type")
    group_count = call.get("num_groups")
    channels = x.shape[1]
    require(0 < group_count <= channels and channels % group_count == 0, f"it cannot make {group_count} equal groups")

    def per_channel(weight: Value) -> Value:
        """Before opset 21, the scale and the shift have an entry for each group."""
        by_group = ops.view(weight, group_count, -1)
        return ops.view(ops.expand(by_group, (group_count, channels // group_count)), channels)

    weights = per_channel(scale), per_channel(shift)
    y = ops.normalize(channels_last(x), range(1, x.rank), call.get("epsilon", 1e-5), *weights, groups=group_count)
    return channels_first(y)


def _lp_normalization(call: Call, x: Value) -> Value:
    axes = [call.axis(x, default=-1)]
    order = call.get("p", 2)
    require(order in (1, 2), f"its p={order} is not supported")
    norm = ops.l2_norm(x, axes) if order == 2 else ops.reduce(ops.reduce_sum, ops.absolute(x), axes)
    return x / ops.where(ops.equal(norm, 0), 1, norm)


def _softmax(op: Op) -> Rule:
    def rule(call: Call, x: Value) -> Value:
        axis = call.axis(x, default=-1 if call.opset >= 13 else 1)
        logits = x
        if call.opset < 13 and math.prod(x.shape[axis + 1 :]) != 1:  # The older opsets take all later axes as one.
            logits = ops.view(x, *x.shape[:axis], -1)
        y = op(logits, axes=(axis,))
        if call.hints.in_attention:  # A query whose keys are all masked gets zeros.
            y = ops.where(ops.is_nan(y), 0, y)
        return ops.dropout(ops.view(y, *x.shape), keep=1 - call.hints.dropout_rate)

    return rule


def _dropout(
    call: Call, x: Value, rate_input: Value | None = None, training_input: Value | None = None
) -> tuple[Value, ...]:
    """The second output, the mask, is supported only where nothing is dropped."""
    call.ignore("seed")
    (rate,) = call.numbers(rate_input, "ratio", [0.5])
    (training,) = call.numbers(training_input, default=[call.opset < 12])
    if rate and not call.get("is_test") and (training or call.hints.dropout_rate):
        return (ops.dropout(x, keep=1 - rate),)
    return x, ops.full(x.shape, True, BOOL if call.opset >= 10 else x.dtype)


def _random_uniform(call: Call, like: Value | None = None) -> Value:
    call.ignore("seed")
    dtype = like.dtype if like else FLOAT
    if type_code := call.get("dtype"):
        dtype = dtype_of(type_code)
    return ops.uniform(shape=like.shape if like else tuple(call.get("shape")), dtype=dtype)


RULES: dict[str, Rule] = {
    "MatMul": lambda call, a, b: ops.numpy_matmul(a, b),
    "Gemm": gemm,
    "Einsum": lambda call, *operands: ops.einsum(call.get("equation"), *operands),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": rms_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LpNormalization": _lp_normalization,
    "Softmax": _softmax(ops.softmax),
    "LogSoftmax": _softmax(ops.log_softmax),
    "Dropout": _dropout,
    "RandomUniform": _random_uniform,
    "RandomUniformLike": _random_uniform,
}
