"""TFLite's fused LSTM as a node of the graph, for an export that is compiled anew from a source with that operator.

Firmware for such a source has no other way to run the layer, and a streaming app relies on its variables, which keep
the states from call to call. The node gives what a first call does.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import DType, Graph, QuantParams, Shape, Value
from mslite_train.compiler.passes.composites import decomposition, expand_composites

# What the int8 kernel is given for its two states. It needs a power of two for the cell's scale.
HIDDEN_PARAMS = QuantParams((2**-7,))
CELL_PARAMS = QuantParams((2**-11,), bits=16)
_LARGEST_CELL_STATE = 16
_GATES = 4


class Gates(NamedTuple):
    """The weights of `fused_lstm`, which follow its sequence. Each list has the input, forget, cell and output gate."""

    input_weights: Sequence[Value]
    recurrent_weights: Sequence[Value]
    biases: Sequence[Value]

    @staticmethod
    def of(weights: Sequence[Value]) -> Gates:
        return Gates(*(weights[start : start + _GATES] for start in range(0, len(weights), _GATES)))


def _infer(x: Value, *weights: Value, cell: ops.Cell, time_first: bool) -> tuple[Shape, DType]:
    return (*x.shape[:2], weights[0].shape[0]), x.dtype


def _decompose(x: Value, *weights: Value, cell: ops.Cell, time_first: bool) -> list[Value]:
    joined = (ops.join(gates, 0) for gates in Gates.of(weights))
    y, *_ = ops.recurrent_layer(cell, ops.RecurrentInputs(x if time_first else ops.move_axis(x, 0, 1), *joined))
    y, *_ = decomposition(y, y.inputs)
    return [y if time_first else ops.move_axis(y, 0, 1)]


fused_lstm = ops.composite("fused_lstm", _infer, _decompose)


def with_fused_lstms(graph: Graph) -> Graph:
    """Replace each recurrent layer, all of which must have been read from TFLite's operator, by `fused_lstm`."""

    def expand(y: Value, values: Sequence[Value]) -> Sequence[Value] | None:
        if y.op is not ops.recurrent:
            return None
        inputs = ops.RecurrentInputs.of(values)
        assert inputs.bias
        stacked = inputs.input_weights, inputs.recurrent_weights, inputs.bias
        weights = [gate for x in stacked for gate in ops.split(x, 0, [inputs.units] * _GATES)]
        time_first = inputs.x.op is not ops.transpose
        x = inputs.x if time_first else ops.move_axis(inputs.x, 0, 1)
        sequence = fused_lstm(x, *weights, cell=ops.cell_of(y), time_first=time_first)
        last_step = ops.select(sequence, 0, x.shape[0] - 1) if time_first else ops.select(sequence, 1, x.shape[1] - 1)
        return [sequence if time_first else ops.move_axis(sequence, 0, 1), last_step]

    return expand_composites(graph, expand)


def has_int8_kernel(y: Value) -> bool:
    """Whether `y` is a fused LSTM whose states stay within `HIDDEN_PARAMS` and `CELL_PARAMS`."""
    if y.op is not fused_lstm or any(x.data is None for x in y.inputs[1:]):
        return False
    cell: ops.Cell = y.attrs["cell"]
    return cell.activations[-1] == ("tanh",) and 0 < cell.cell_clip <= _LARGEST_CELL_STATE


def matrix_params(weights: Value) -> QuantParams:
    """The kernel has one scale for each matrix."""
    return QuantParams((float(np.float32(max(np.abs(np.asarray(weights.data)).max() / 127, 1e-6))),))
