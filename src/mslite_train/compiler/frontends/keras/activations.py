"""Activations, by their names in a config."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.call import Call
from mslite_train.compiler.frontends.keras.tree import is_from_keras
from mslite_train.compiler.ir import Value, require

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "linear": lambda x: x,
    "relu": ops.relu,
    "relu6": ops.relu6,
    "leaky_relu": lambda x: ops.leaky_relu(x, alpha=0.2),
    "elu": lambda x: ops.elu(x, alpha=1.0),
    "celu": lambda x: ops.elu(x, alpha=1.0),
    "selu": lambda x: ops.elu(x, alpha=1.6732632423543772) * 1.0507009873554805,
    "gelu": ops.gelu,
    "sigmoid": ops.sigmoid,
    "hard_sigmoid": ops.hard_sigmoid,
    "log_sigmoid": lambda x: -ops.softplus(-x),
    "tanh": ops.tanh,
    "hard_tanh": lambda x: ops.clip(x, -1, 1),
    "softplus": ops.softplus,
    "softsign": lambda x: x / (ops.absolute(x) + 1),
    "exponential": ops.exp,
    "mish": lambda x: x * ops.tanh(ops.softplus(x)),
    "softmax": lambda x: ops.softmax(x, axes=(x.rank - 1,)),
    "log_softmax": lambda x: ops.log_softmax(x, axes=(x.rank - 1,)),
    **dict.fromkeys(("silu", "swish"), ops.swish),
    **dict.fromkeys(("hard_silu", "hard_swish"), ops.hard_swish),
}
# A Keras 2 file has only the name of a custom activation, and these names do not settle what it computes.
_UNKNOWN_TO_KERAS_2 = ("celu", "hard_tanh")


def rectified(x: Value, options: Any) -> Value:
    """The layers ReLU and LeakyReLU. `options` has `get`, as a call or a config does."""
    slope, top, threshold = (options.get(name) for name in ("negative_slope", "max_value", "threshold"))
    if slope := slope or options.get("alpha"):
        y = ops.leaky_relu(x, alpha=slope) if not threshold else ops.where(x > threshold, x, (x - threshold) * slope)
        return y if top is None else ops.minimum(y, float(top))
    y = ops.where(x > threshold, x, 0) if threshold else x
    return ops.clip(y, 0 if not threshold or top is not None else float("-inf"), float("inf" if top is None else top))


def activation_of(call: Call, option: str = "activation") -> Callable[[Value], Value]:
    name = found = call.get(option, "linear")
    if isinstance(found, dict):
        name, is_own = found["class_name"], is_from_keras(found)
        if is_own and name in ("ReLU", "LeakyReLU"):
            return lambda x: rectified(x, found["config"])
        name = found["config"] if is_own and name == "function" else found.get("registered_name") or name
        name = name if is_own else f"custom {name}"
    if call.is_keras_2 and (name in _UNKNOWN_TO_KERAS_2 or (name == "gelu" and not call.is_since(2, 4))):
        name = f"custom {name}"
    if name == "hard_sigmoid" and call.is_keras_2:
        return lambda x: ops.clip(x * 0.2 + 0.5, 0, 1)
    require(name in ACTIVATIONS, f"its {option} {name!r} is not supported. Export the model as TFLite or ONNX")
    return ACTIVATIONS[name]
