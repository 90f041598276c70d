"""What quantized sources have in common. They become float32 models that keep their activations' ranges."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mslite_train import ops
from mslite_train.ir import DType, Graph, Value, rebuilt

NOTICE = "The model is quantized, and becomes a float32 one with the same ranges, which takes and gives real values."
_WITHIN = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max, ops.pad)
_BOUNDED = (ops.softmax, ops.log_softmax, ops.sigmoid, ops.tanh)


def ends_of(dtype: DType, scale: float, zero: int) -> tuple[float, float]:
    return float((np.iinfo(dtype).min - zero) * scale), float((np.iinfo(dtype).max - zero) * scale)


def with_free_outputs(graph: Graph) -> Graph:
    """Training has to reach targets that the old model never gave. A range from 0 to 6 may stand for ReLU6."""

    def freed(y: Value, depth: int = 4) -> Value:
        if y.op in (ops.reshape, ops.transpose) and depth and (x := freed(y.inputs[0], depth - 1)) is not y.inputs[0]:
            return rebuilt(y, [x])
        is_relu6 = y.attrs.get("low") == 0 and abs(y.attrs["high"] - 6) < 0.05
        return y.inputs[0] if y.attrs.get("of_range") and not is_relu6 else y

    return replace(graph, outputs={name: freed(y) for name, y in graph.outputs.items()})


def in_range(x: Value, low: float, high: float) -> Value:
    """A converter drops a ReLU where the grid starts at zero, so the range is part of what the model computes."""
    source, slack = x, (high - low) / 255
    while source.op in _WITHIN:
        source = source.inputs[0]
    own = (0, 6) if source.op is ops.relu6 else (source.attrs.get("low", -np.inf), source.attrs.get("high", np.inf))
    if source.op in _BOUNDED or "quantized" in source.attrs or (low - slack <= own[0] and own[1] <= high + slack):
        return x
    x = ops.relu(x) if low == 0 and source.op not in (ops.relu, ops.relu6) else x
    return ops.clamp(x, low=low, high=high, of_range=True)
