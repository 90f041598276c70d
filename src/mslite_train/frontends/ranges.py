"""What quantized sources have in common. They become float32 models that keep their activations' ranges."""

from __future__ import annotations

import numpy as np

from mslite_train import ops
from mslite_train.ir import DType, Value

NOTICE = "The model is quantized, and becomes a float32 one with the same ranges, which takes and gives real values."
_WITHIN = (ops.reshape, ops.transpose, ops.crop, ops.take, ops.broadcast, ops.max_pool, ops.reduce_max, ops.pad)
_BOUNDED = (ops.softmax, ops.log_softmax, ops.sigmoid, ops.tanh)


def ends_of(dtype: DType, scale: float, zero: int) -> tuple[float, float]:
    return float((np.iinfo(dtype).min - zero) * scale), float((np.iinfo(dtype).max - zero) * scale)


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
