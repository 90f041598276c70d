"""Products, norms, softmax, dropout and recurrent layers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Call, Rule, channels_first, channels_last, dtype_of
from mslite_train.compiler.ir import BOOL, FLOAT, Op, Value, require


def _gemm(call: Call, a: Value, b: Value, bias: Value | None = None) -> Value:
    call.ignore("broadcast")
    y = _scaled(
        ops.numpy_matmul(a, b, flip_a=bool(call.get("transA")), flip_b=bool(call.get("transB"))), call.get("alpha", 1)
    )
    beta = call.get("beta", 1)
    return y + _scaled(bias, beta) if bias and beta else y


def _scaled(x: Value, factor: float) -> Value:
    return x * (int(factor) if float(factor).is_integer() else factor)


def _batch_norm(call: Call, x: Value, *channels: Value) -> Value:
    call.ignore("training_mode", "is_test")  # That depends on what trains. Its further outputs are refused.
    attrs = {"epsilon": call.get("epsilon", 1e-5), "momentum": 1 - call.get("momentum", 0.9)}
    if call.notes.fixed_statistics:
        attrs["fixed"] = True
    require(
        all(value.data is not None for value in channels),
        "its scale, shift and statistics have to be constants, as with track_running_stats=True",
    )
    return channels_first(ops.batch_normalization(channels_last(x), *channels, **attrs))


def _layer_norm(call: Call, x: Value, scale: Value, shift: Value | None = None) -> tuple[Value, ...]:
    call.ignore("stash_type")
    axes, epsilon = range(call.axis(x, -1), x.rank), call.get("epsilon", 1e-5)
    y = ops.normalized(x, axes, epsilon, centre=call.node.op_type != "RMSNormalization") * scale
    mean = ops.reduce(ops.reduce_mean, x, axes)
    spread = ops.sqrt(ops.reduce(ops.reduce_mean, ops.square(x - mean), axes) + epsilon)
    return y + shift if shift else y, mean, 1 / spread


def _instance_norm(call: Call, x: Value, scale: Value, shift: Value) -> Value:
    return channels_first(
        ops.normalized(channels_last(x), range(1, x.rank - 1), call.get("epsilon", 1e-5)) * scale + shift
    )


def _group_norm(call: Call, x: Value, *affine: Value) -> Value:
    call.ignore("stash_type")
    count, last = call.get("num_groups"), channels_last(x)
    groups = ops.normalized(
        ops.view(last, x.shape[0], -1, count, x.shape[1] // count), (1, 3), call.get("epsilon", 1e-5)
    )
    # Before opset 21, the scale and the shift are for each group.
    scale, shift = (ops.view(term, count, -1) for term in affine)
    return channels_first(ops.view(groups * scale + shift, *last.shape))


def _lp_normalization(call: Call, x: Value) -> Value:
    axes = [call.axis(x, -1)]
    require((order := call.get("p", 2)) in (1, 2), f"its p={order} is not supported")
    size = ops.l2_norm(x, axes) if order == 2 else ops.reduce(ops.reduce_sum, ops.absolute(x), axes)
    return x / ops.where(ops.equal(size, 0), 1, size)


def _softmax(op: Op) -> Rule:
    def rule(call: Call, x: Value) -> Value:
        axis = call.axis(x, -1 if call.opset >= 13 else 1)
        # The older opsets take all later axes as one.
        rows = ops.view(x, *x.shape[:axis], -1) if call.opset < 13 and math.prod(x.shape[axis + 1 :]) > 1 else x
        y = op(rows, axes=(axis,))
        y = ops.where(ops.is_nan(y), 0, y) if call.notes.attention else y  # For rows that are masked throughout.
        return ops.dropout(ops.view(y, *x.shape), keep=1 - call.notes.dropout)

    return rule


def _dropout(call: Call, x: Value, share: Value | None = None, mode: Value | None = None) -> tuple[Value, ...]:
    call.ignore("seed")
    (ratio,), (training,) = call.numbers(share, "ratio", [0.5]), call.numbers(mode, default=[call.opset < 12])
    if ratio and not call.get("is_test") and (training or call.notes.dropout):
        return (ops.dropout(x, keep=1 - ratio),)
    return x, ops.full(x.shape, True, BOOL if call.opset >= 10 else x.dtype)


def _uniform(call: Call, like: Value | None = None) -> Value:
    call.ignore("seed")
    dtype = dtype_of(code) if (code := call.get("dtype")) else like.dtype if like else FLOAT
    return ops.uniform(shape=like.shape if like else tuple(call.get("shape")), dtype=dtype)


# The functions that a recurrent layer may name, with the defaults of their alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (lambda x: x / (ops.absolute(x) + 1), ()),
    "leakyrelu": (lambda alpha, x: ops.leaky_relu(x, alpha=alpha), (0.01,)),
    "elu": (lambda alpha, x: ops.elu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda alpha, beta, x: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1.0, 0.0)),
}


def _activations(call: Call, names: list[str]) -> Iterator[ops.Function]:
    settings = [iter(call.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    for name in names:
        require(name.lower() in _ACTIVATIONS, f"its activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        yield functools.partial(function, *map(next, settings, defaults))


def _recurrent(step: Callable[..., list[Value]], usual: list[str], state_count: int) -> Rule:
    def rule(call: Call, x: Value, weights: Value, loop: Value, *optional: Value | None) -> tuple[Value, ...]:
        bias, lengths, *starts, peepholes = (*optional, *[None] * 5)[: 3 + state_count]
        sides = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
            call.get("direction", "forward")
        ]
        batch_first, (_, size, width) = call.get("layout"), loop.shape
        require(
            call.get("hidden_size", width) == width and loop.shape[0] == len(sides),
            "its weights do not fit its attributes",
        )
        functions, runs = list(_activations(call, call.get("activations", usual * len(sides)))), []
        x = ops.move_axis(x, 1, 0) if batch_first else x
        lengths = None if lengths and lengths.fill_value == x.shape[0] else lengths
        for side, reverse in enumerate(sides):
            fed = ops.numpy_matmul(x, ops.select(weights, 0, side), flip_b=True)
            biases = ops.split(ops.select(bias, 0, side), 0, [size] * 2) if bias else None
            cell = ops.Cell(
                ops.select(loop, 0, side),
                biases[1] if biases else None,
                functions[side * len(usual) :][: len(usual)],
                peepholes and ops.select(peepholes, 0, side),
                reset_after=bool(call.get("linear_before_reset")),
            )
            states = [
                ops.select(s, int(bool(batch_first)), side) if s else ops.full((x.shape[1], width), 0, x.dtype)
                for s in starts
            ]
            runs.append(ops.unroll(step, cell, fed + biases[0] if biases else fed, states, lengths, reverse=reverse))
        hidden, *last = (ops.stack(parts, int(not at)) for at, parts in enumerate(zip(*runs, strict=True)))
        return (
            (ops.move_axis(hidden, 2, 0), *(ops.move_axis(s, 1, 0) for s in last)) if batch_first else (hidden, *last)
        )

    return rule


RULES: dict[str, Rule] = {
    "MatMul": lambda call, a, b: ops.numpy_matmul(a, b),
    "Gemm": _gemm,
    "Einsum": lambda call, *operands: ops.einsum(call.get("equation"), *operands),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LpNormalization": _lp_normalization,
    "Softmax": _softmax(ops.softmax),
    "LogSoftmax": _softmax(ops.log_softmax),
    "Dropout": _dropout,
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "RNN": _recurrent(ops.simple_step, ["Tanh"], 1),
    "GRU": _recurrent(ops.gru_step, ["Sigmoid", "Tanh"], 1),
    "LSTM": _recurrent(ops.lstm_step, ["Sigmoid", "Tanh", "Tanh"], 2),
}
