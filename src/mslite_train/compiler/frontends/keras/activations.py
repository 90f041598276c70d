"""Keras's activation functions in the compiler's operators, by their names in a layer's config."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.call import Call
from mslite_train.compiler.frontends.keras.layer_tree import is_builtin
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
_RECURRENT_ACTIVATIONS: dict[str, ops.NamedActivation] = {
    **{name: (name,) for name in ("sigmoid", "tanh", "relu", "softplus", "softsign", "gelu", "swish")},
    "silu": ("swish",),
    "linear": ("affine", 1.0, 0.0),
    "relu6": ("clip", 0.0, 6.0),
    "hard_tanh": ("clip", -1.0, 1.0),
    "leaky_relu": ("leaky_relu", 0.2),
    "elu": ("elu", 1.0),
}
# A Keras 2 file has only the name of a custom activation, and these names do not settle what it computes.
_UNKNOWN_TO_KERAS_2 = ("celu", "hard_tanh")


def apply_relu_layer(x: Value, options: Any) -> Value:
    """Apply the layer ReLU or LeakyReLU. `options` is a `Call` or a config: anything that has `get`."""
    max_value = options.get("max_value")
    threshold = options.get("threshold")
    slope = options.get("negative_slope") or options.get("alpha")
    if slope:
        y = ops.where(x > threshold, x, (x - threshold) * slope) if threshold else ops.leaky_relu(x, alpha=slope)
        return y if max_value is None else ops.minimum(y, float(max_value))
    y = ops.where(x > threshold, x, 0) if threshold else x
    if max_value is not None:
        return ops.clip(y, 0, float(max_value))
    return ops.clip(y, -math.inf if threshold else 0, math.inf)


def activation_of(call: Call, option: str = "activation") -> Callable[[Value], Value]:
    """Return the function that the layer's `option` names, or serializes as an object."""
    entry = call.get(option, "linear")
    if isinstance(entry, dict) and is_builtin(entry) and entry["class_name"] in ("ReLU", "LeakyReLU"):
        return lambda x: apply_relu_layer(x, entry["config"])
    name = _activation_name(call, entry)
    if name == "hard_sigmoid" and call.is_keras_2:  # Keras 3 changed the slope to 1/6.
        return lambda x: ops.clip(x * 0.2 + 0.5, 0, 1)
    require(name in ACTIVATIONS, f"its {option} {name!r} is not supported. Export the model as TFLite or ONNX")
    return ACTIVATIONS[name]


def recurrent_activation_of(call: Call, option: str) -> ops.NamedActivation | Callable[[Value], Value]:
    """Return the same by the name under which a loop can hold it, if it has one."""
    name = _activation_name(call, call.get(option, "linear"))
    if name == "hard_sigmoid":
        return "hard_sigmoid", 0.2 if call.is_keras_2 else 1 / 6, 0.5
    return _RECURRENT_ACTIVATIONS.get(name) or activation_of(call, option)


def _activation_name(call: Call, entry: Any) -> str:
    if not isinstance(entry, dict):
        name = entry
    elif is_builtin(entry) and entry["class_name"] == "function":
        name = entry["config"]
    else:
        name = entry.get("registered_name") or entry["class_name"]
        if not is_builtin(entry):
            name = f"custom {name}"
    if call.is_keras_2 and (name in _UNKNOWN_TO_KERAS_2 or (name == "gelu" and not call.is_since(2, 4))):
        name = f"custom {name}"
    return str(name)
