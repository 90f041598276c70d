"""What quantized sources have in common. They become float32 models that keep their activations' ranges."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import DType, Graph, Op, Value, rebuilt
from mslite_train.formats.msfile.manifest import Quantized

_BITS = (2, 4, 8, 16, 32, 64)
_INTEGERS = {f"int{n}": (-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in _BITS} | {f"uint{n}": (0, 2**n - 1) for n in _BITS}
NOTICE = "The model is quantized, and becomes a float32 one with the same ranges, which takes and gives real values."
_WITHIN = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max, ops.pad)
_HARD_SIGMOID_SLOPES = (0.2, 1 / 6)  # ONNX's and Keras 2's, and PyTorch's and Keras 3's.
_BOUNDED = {ops.softmax: (0, 1), ops.sigmoid: (0, 1), ops.tanh: (-1, 1), ops.relu: (0, np.inf), ops.relu6: (0, 6)}


def integer_ends(dtype: DType | str) -> tuple[int, int]:
    """By the type's name, since NumPy does not know those of fewer than 8 bits. Raises KeyError for other types."""
    return _INTEGERS[str(dtype)]


def ends_of(dtype: DType | str, scale: float, zero: int) -> tuple[float, float]:
    low, high = integer_ends(dtype)
    return float((low - zero) * scale), float((high - zero) * scale)


def rescaling(old: Quantized, new: Quantized) -> tuple[float, float]:
    """The factor and the shift for real values whose integers are written with `old`, and read with `new`."""
    return new.scale / old.scale, (old.zero - new.zero) * new.scale


def with_free_outputs(graph: Graph) -> Graph:
    """Training has to reach targets that the old model never gave. A range from 0 to 6 may stand for ReLU6."""

    def freed(y: Value, depth: int = 4) -> Value:
        if y.op in (ops.reshape, ops.transpose) and depth and (x := freed(y.inputs[0], depth - 1)) is not y.inputs[0]:
            return rebuilt(y, [x])
        if y.attrs.get("of_range") and y.attrs["high"] < 1.01 and _is_hard_sigmoid_without_top(y.inputs[0]):
            return ops.clamp(y.inputs[0].inputs[0], low=0.0, high=1.0)
        is_relu6 = y.attrs.get("low") == 0 and abs(y.attrs["high"] - 6) < 0.05
        return freed(y.inputs[0], depth) if y.attrs.get("of_range") and not is_relu6 else y

    return replace(graph, outputs={name: freed(y) for name, y in graph.outputs.items()})


def _is_hard_sigmoid_without_top(y: Value) -> bool:
    """Whether it is `relu(slope * x + 0.5)`, which is all that a converter keeps if the range ends at 1 or below."""
    if y.op is not ops.relu:
        return False
    scaled = _operand_beside(y.inputs[0], ops.add, [0.5])
    return scaled is not None and _operand_beside(scaled, ops.multiply, _HARD_SIGMOID_SLOPES) is not None


def _operand_beside(y: Value, op: Op, numbers: Sequence[float]) -> Value | None:
    """The other input, if `y` is that operator on one of these numbers, as closely as 8 bits give it."""
    while y.attrs.get("of_range"):
        y = y.inputs[0]
    if y.op is not op:
        return None
    for x, other in (y.inputs, y.inputs[::-1]):
        if x.fill_value is not None and np.isclose(x.fill_value, numbers, rtol=0.01).any():
            return other
    return None


def in_range(x: Value, low: float, high: float) -> Value:
    """A converter drops a ReLU where the grid starts at zero, so the range is part of what the model computes."""
    source, slack = x, (high - low) / 255
    while source.op in _WITHIN:
        source = source.inputs[0]
    own_low, own_high = _own_range(source)
    if low - slack <= own_low and own_high <= high + slack:
        return x
    x = ops.relu(x) if low == 0 and own_low < 0 else x
    return ops.clamp(x, low=low, high=high, of_range=True)


def _own_range(x: Value) -> tuple[float, float]:
    if "quantized" in x.attrs:
        return ends_of(*x.attrs["quantized"])
    if x.op in _BOUNDED:
        return _BOUNDED[x.op]
    return x.attrs.get("low", -np.inf), x.attrs.get("high", np.inf)
