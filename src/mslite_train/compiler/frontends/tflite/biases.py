"""Gives back the biases that TensorFlow's converter drops because they are zeros, as those of an untrained layer are.

Without them the model would not train as its source does.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from mslite_train.compiler.frontends.source import RESTORED_BIAS_SUFFIX
from mslite_train.compiler.frontends.tflite.file import BIAS_POSITIONS, File, Operator
from mslite_train.compiler.frontends.tflite.tensors import Tensor
from mslite_train.compiler.ir import FLOAT

# These pass the numbers of their input on, in another shape or type.
VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BATCH_TO_SPACE_ND", "CAST", "QUANTIZE", "DEQUANTIZE")
_MAX_OPERATORS_TO_FOLLOW = 4


class _Sum(NamedTuple):
    add: Operator
    other_operand: Tensor


class Wiring:
    """Which operator writes and which ones read each tensor, over all subgraphs."""

    def __init__(self, file: File) -> None:
        self.operators = [operator for subgraph in file.subgraphs for operator in subgraph.operators]
        self.producers = {y: operator for operator in self.operators for y in operator.outputs}
        self._readers: dict[Tensor | None, list[Operator]] = {}
        for operator in self.operators:
            for x in operator.inputs:
                self._readers.setdefault(x, []).append(operator)

    def sum_after(self, operator: Operator) -> _Sum | None:
        """Return the ADD that alone reads the operator's result, with only views and no activation in between."""
        for _ in range(_MAX_OPERATORS_TO_FOLLOW):
            y = operator.outputs[0]
            readers = self._readers.get(y, [])
            if len(readers) != 1 or operator.options.get("activation"):
                return None
            operator = readers[0]
            if operator.kind not in VIEWS:
                other = next((x for x in operator.inputs if x is not y), None)
                return _Sum(operator, other) if operator.kind == "ADD" and other else None
        return None

    def is_followed_by_bias(self, operator: Operator) -> bool:
        """Whether a separate ADD adds a constant that is no scalar to the operator's result."""
        total = self.sum_after(operator)
        return total is not None and total.other_operand.data is not None and total.other_operand.data.ndim > 0


def restore_biases(file: File, wiring: Wiring) -> None:
    """Give a bias of zeros to each layer that lacks one, from the end back to the last layer that has been trained.

    Before that layer, one without a bias was built that way. If any layer has been trained, so may one in a loop be.
    """
    is_partly_trained = any(_has_trained_bias(operator) for operator in wiring.operators)
    subgraphs = file.subgraphs[:1] if is_partly_trained else file.subgraphs
    bias_by_weights: dict[Tensor, Tensor] = {}  # A layer that is used twice gets one bias.
    for subgraph in subgraphs:
        for layer in reversed(subgraph.operators):
            if _has_trained_bias(layer):
                break
            if layer.kind not in BIAS_POSITIONS or not _lacks_bias(layer, wiring):
                continue
            weights = layer.inputs[1]
            assert weights
            bias = bias_by_weights.setdefault(weights, _zero_bias(layer, weights))
            layer.inputs[BIAS_POSITIONS[layer.kind] :] = [bias]


def _has_trained_bias(operator: Operator) -> bool:
    if operator.kind in BIAS_POSITIONS:
        biases = operator.inputs[BIAS_POSITIONS[operator.kind] :]
    elif operator.kind == "ADD":
        biases = operator.inputs
    else:
        return False
    # Fresh biases are zeros, or in an LSTM zeros and ones.
    return any(x and x.data is not None and x.dtype == FLOAT and len(np.unique(x.data)) > 2 for x in biases)


def _lacks_bias(layer: Operator, wiring: Wiring) -> bool:
    """Whether the layer has constant weights, and no bias in it or after it."""
    weights = layer.inputs[1]
    has_bias_input = any(layer.inputs[BIAS_POSITIONS[layer.kind] :])
    if has_bias_input or not weights or weights.data is None or wiring.is_followed_by_bias(layer):
        return False
    total = wiring.sum_after(layer)
    if not total:
        return True
    other_layer = wiring.producers.get(total.other_operand)
    if not other_layer or other_layer.kind != "FULLY_CONNECTED":
        return True
    # Two matmuls that are added, as in a recurrent cell, have one bias between them, which goes to the first.
    is_first = total.add.inputs[1] is total.other_operand
    return is_first and not any(other_layer.inputs[2:]) and not wiring.is_followed_by_bias(total.add)


def _zero_bias(layer: Operator, weights: Tensor) -> Tensor:
    output_axis = -1 if layer.kind in ("CONV_3D", "DEPTHWISE_CONV_2D") else 0
    shape = (weights.shape[output_axis],)
    return Tensor(weights.name + RESTORED_BIAS_SUFFIX, shape, shape, FLOAT, np.zeros(shape, FLOAT))
