"""Writes a recurrent layer as ONNX's LSTM, GRU or RNN, or else as a loop, which becomes a Scan node.

`with_recurrent_layers` chooses between the two before constants are folded. After quantizing, `in_onnx_layout` gives a
layer the inputs that ONNX's operators take. Each direction of a bidirectional layer is a node of its own.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends import loops
from mslite_train.compiler.backends.builder import Builder, Emitter
from mslite_train.compiler.backends.program import ABSENT, Node, Program, Tensor
from mslite_train.compiler.ir import FLOAT, INT, DType, Graph, Op, Role, Shape, Value, constant
from mslite_train.compiler.passes.folding import unfolded_constant_of
from mslite_train.compiler.passes.loops import recurrent_loop, with_recurrent_loops
from mslite_train.system import lazy

OPERATORS = ("RNN", "GRU", "LSTM")
# The format names more activations, but most runtimes have only these.
_ACTIVATIONS: dict[object, str] = {("sigmoid",): "Sigmoid", ("tanh",): "Tanh", ("relu",): "Relu"}
_GATE_ORDER = "iofc"


def with_recurrent_layers(graph: Graph) -> Graph:
    """Return the graph with only such recurrent layers as ONNX has an operator for, and with loops for the others."""
    return with_recurrent_loops(graph, _layer_or_loop)


def _layer_or_loop(cell: ops.Cell, inputs: ops.RecurrentInputs) -> list[Value]:
    has_plain_activations = all(activation in _ACTIVATIONS for activation in cell.activations)
    if inputs.mask or inputs.dropout_mask or cell.cell_clip or cell.hidden_rounding or not has_plain_activations:
        return recurrent_loop(cell, inputs)
    inputs = _with_biases_apart(inputs)
    if cell.kind == "lstm" and cell.gate_order != _GATE_ORDER:
        inputs = _with_gates_reordered(inputs, cell.gate_order)
        cell = replace(cell, gate_order=_GATE_ORDER)
    operands = list(map(ops.or_empty, inputs))
    sequence, *states = (ops.recurrent(*operands, of=n, **cell.attributes) for n in range(1 + cell.state_count))
    if inputs.lengths:  # For a sample without any step, ONNX Runtime gives zeros and not the initial states.
        has_steps = ops.unsqueeze(inputs.lengths > 0, 1)
        pairs = zip(states, (inputs.hidden, inputs.cell_state), strict=False)
        states = [ops.where(has_steps, final, initial) if initial else final for final, initial in pairs]
    return [sequence, *states]


def _with_biases_apart(inputs: ops.RecurrentInputs) -> ops.RecurrentInputs:
    """Undo the sum of the two biases, so that the file has them as the source had."""
    total = inputs.bias
    if inputs.recurrent_bias or not total or total.op is not ops.add:
        return inputs
    bias, recurrent_bias = total.inputs
    return inputs._replace(bias=bias, recurrent_bias=recurrent_bias) if bias.shape == recurrent_bias.shape else inputs


def _with_gates_reordered(inputs: ops.RecurrentInputs, gate_order: str) -> ops.RecurrentInputs:
    def reordered(x: Value) -> Value:
        gates = ops.split(x, 0, [inputs.units] * len(gate_order))
        return ops.join([gates[gate_order.index(gate)] for gate in _GATE_ORDER], 0)

    names = "input_weights", "recurrent_weights", "bias", "recurrent_bias"
    changes: dict[str, Any] = {name: reordered(getattr(inputs, name)) for name in names if getattr(inputs, name)}
    return inputs._replace(**changes)


def _result_shapes(x: Value, cell: ops.Cell, units: int) -> list[Shape]:
    time_steps, batch_size, _ = x.shape
    return [(time_steps, 1, batch_size, units), *[(1, batch_size, units)] * cell.state_count]


def _infer_layer(x: Value, *_: Value, cell: ops.Cell, units: int, of: int) -> tuple[Shape, DType]:
    return _result_shapes(x, cell, units)[of], x.dtype


# It has the inputs and the results of ONNX's operators, with their axis for the direction.
_layer = Op("onnx_recurrent", _infer_layer, None)


def in_onnx_layout(cell: ops.Cell, inputs: ops.RecurrentInputs) -> list[Value]:
    """Return the results of a layer that `with_recurrent_layers` has kept, computed by ONNX's operator."""
    weights = [_with_direction_axis(x) for x in (inputs.input_weights, inputs.recurrent_weights, _both_biases(inputs))]
    lengths = inputs.lengths and ops.cast(inputs.lengths, dtype=INT)
    others = [_with_direction_axis(x) for x in (inputs.hidden, inputs.cell_state, inputs.peepholes)]
    operands = list(map(ops.or_empty, [inputs.x, *weights, lengths, *others]))
    sequence, *states = (_layer(*operands, cell=cell, units=inputs.units, of=n) for n in range(1 + cell.state_count))
    return [ops.squeeze(sequence, 1), *(ops.squeeze(state, 0) for state in states)]


def _with_direction_axis(x: Value | None) -> Value | None:
    """A constant stays a constant, with its quantization parameters."""
    if x is None or x.data is None:
        return x and ops.unsqueeze(x, 0)
    quant_params = x.quant_params and replace(x.quant_params, axis=1)
    return replace(x, shape=(1, *x.shape), data=lazy.reshape(x.data, (1, *x.shape)), quant_params=quant_params)


def _both_biases(inputs: ops.RecurrentInputs) -> Value | None:
    """Return the two biases in one vector. That is a parameter if one of them is."""
    given = [x for x in (inputs.bias, inputs.recurrent_bias) if x]
    if not given:
        return None
    zeros = ops.full(given[0].shape, 0, FLOAT)
    halves = [inputs.bias or zeros, inputs.recurrent_bias or zeros]
    if any(x.data is None for x in given) or all(x.role is not Role.PARAMETER for x in given):
        return ops.join(halves, 0)
    data = np.concatenate([np.asarray(x.data) for x in halves])
    origin = unfolded_constant_of(given[0])
    return constant(f"{origin.name}_folded", data, Role.PARAMETER, origin=origin)


def _emit_layer(builder: Builder, y: Value, *inputs: Value) -> Tensor:
    cell: ops.Cell = y.attrs["cell"]
    units = y.attrs["units"]

    def emit_node() -> list[Tensor]:
        tensors = [builder[x] if ops.if_given(x) else ABSENT for x in inputs]
        while tensors[-1] is ABSENT:
            tensors.pop()
        return builder.multi_output_node(
            cell.kind.upper(),
            tensors,
            [Tensor(shape, FLOAT) for shape in _result_shapes(inputs[0], cell, units)],
            hidden_size=units,
            direction="reverse" if cell.reverse else "forward",
            activations=[_ACTIVATIONS[activation] for activation in cell.activations],
            linear_before_reset=int(cell.reset_after) if cell.kind == "gru" else None,
        )

    return builder.result_of_node(y, emit_node)


EMITTERS: dict[Op, Emitter] = loops.EMITTERS | {_layer: _emit_layer}


def with_scans(program: Program) -> Program:
    """Return the program with a Scan node for each loop. Its attribute `body` is a `Program`."""
    items = loops.group_loops(program.nodes)
    return replace(program, nodes=[item if isinstance(item, Node) else _scan_node(item) for item in items])


def _scan_node(loop: loops.LoopNodes) -> Node:
    """The body reads all other tensors by their names in the outer graph."""
    # A step's result may be a state too, and each output of a graph needs a name of its own.
    copies = [Node("Identity", [x], [replace(x, name="")], name=loop.name) for x in loop.step_results]
    body_outputs = [*loop.new_states, *(node.outputs[0] for node in copies)]
    attrs = {
        "body": Program([*loop.states, *loop.slices], body_outputs, [*loop.body, *copies]),
        "num_scan_inputs": len(loop.sequences),
    }
    if loop.reverse:
        attrs["scan_input_directions"] = [1] * len(loop.sequences)
        attrs["scan_output_directions"] = [1] * len(loop.step_results) or None
    inputs = [*loop.initial_states, *loop.sequences]
    return Node("Scan", inputs, [*loop.final_states, *loop.result_sequences], attrs, loop.name)
