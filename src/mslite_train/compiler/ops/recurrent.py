"""RNN, GRU and LSTM layers, unrolled over time. Gates are in ONNX's order.

The caller multiplies all time steps by the input weights in one matmul. A step function gets its slice of that as
`projected`, adds the recurrent part, and returns the new states, the hidden state first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mslite_train.compiler.ir import Value, ancestors, require
from mslite_train.compiler.ir.scopes import current_layer
from mslite_train.compiler.ir.sizes import Size, StaticSizeError
from mslite_train.compiler.ops.contractions import numpy_matmul
from mslite_train.compiler.ops.movement import narrow, select, split, stack, unsqueeze
from mslite_train.compiler.ops.pointwise import where
from mslite_train.limits import MAX_NODES

Function: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True)
class Cell:
    """The recurrent weights and the activations of one direction of a layer."""

    recurrent_weights: Value  # Of shape (gates * units, units).
    bias: Value | None  # The recurrent bias, of shape (gates * units,).
    activations: Sequence[Function]
    peepholes: Value | None = None
    reset_after: bool = True  # Whether a GRU applies its reset gate after the recurrent matmul.

    def project_state(self, state: Value, first_gate: int = 0, gates: int | None = None) -> Value:
        """Multiply the state by the recurrent weights of some gates, by default all, and add their bias."""
        units = self.recurrent_weights.shape[1]
        start = first_gate * units
        size = gates * units if gates else self.recurrent_weights.shape[0]
        y = numpy_matmul(state, narrow(self.recurrent_weights, 0, start, size), flip_b=True)
        return y if self.bias is None else y + narrow(self.bias, 0, start, size)


def _split_gates(x: Value, count: int) -> list[Value]:
    return split(x, -1, [x.shape[-1] // count] * count)


def simple_step(cell: Cell, projected: Value, hidden: Value) -> list[Value]:
    return [cell.activations[0](projected + cell.project_state(hidden))]


def gru_step(cell: Cell, projected: Value, hidden: Value) -> list[Value]:
    gate_activation, candidate_activation = cell.activations
    from_input = _split_gates(projected, 3)
    if cell.reset_after:
        from_state = _split_gates(cell.project_state(hidden), 3)
    else:
        from_state = _split_gates(cell.project_state(hidden, first_gate=0, gates=2), 2)
    update = gate_activation(from_input[0] + from_state[0])
    reset = gate_activation(from_input[1] + from_state[1])
    recurrent = reset * from_state[2] if cell.reset_after else cell.project_state(reset * hidden, first_gate=2, gates=1)
    candidate = candidate_activation(from_input[2] + recurrent)
    return [candidate + update * (hidden - candidate)]


def lstm_step(cell: Cell, projected: Value, hidden: Value, cell_state: Value) -> list[Value]:
    gate_activation, candidate_activation, output_activation = cell.activations
    input_gate, output_gate, forget_gate, candidate = _split_gates(projected + cell.project_state(hidden), 4)
    if cell.peepholes:
        input_peephole, output_peephole, forget_peephole = _split_gates(cell.peepholes, 3)
        input_gate = input_gate + input_peephole * cell_state
        forget_gate = forget_gate + forget_peephole * cell_state
    retained = gate_activation(forget_gate) * cell_state
    cell_state = retained + gate_activation(input_gate) * candidate_activation(candidate)
    if cell.peepholes:
        output_gate = output_gate + output_peephole * cell_state
    return [gate_activation(output_gate) * output_activation(cell_state), cell_state]


def unroll(
    step: Callable[..., list[Value]],
    cell: Cell,
    projected: Value,
    states: list[Value],
    lengths: Value | None,
    *,
    reverse: bool,
) -> list[Value]:
    """Run `step` over the first axis of `projected`. Return all hidden states, time first, and then the final states.

    Past its entry in `lengths`, a sample keeps its states and outputs zeros.
    """
    time_steps = projected.shape[0]
    if isinstance(time_steps, Size):
        raise StaticSizeError(time_steps.names, f"its recurrent layer {current_layer()!r} is unrolled for one length")
    outputs: dict[int, Value] = {}
    for time in reversed(range(time_steps)) if reverse else range(time_steps):
        new_states = step(cell, select(projected, 0, time), *states)
        if len(outputs) == 1:  # The second step is measured, since a zero state simplifies the first one.
            _check_unrolled_size(cell, [projected, *states], new_states, time_steps)
        outputs[time] = new_states[0]
        if lengths:
            is_running = unsqueeze(lengths > time, 1)
            outputs[time] = where(is_running, new_states[0], 0)
            new_states = [where(is_running, new, old) for new, old in zip(new_states, states, strict=True)]
        states = new_states
    return [stack([outputs[time] for time in range(time_steps)], 0), *states]


def _check_unrolled_size(cell: Cell, step_inputs: list[Value], step_outputs: list[Value], time_steps: int) -> None:
    """Refuse a sequence that is too long before building it, by counting the nodes of one step."""
    outside = {*step_inputs, *filter(None, (cell.recurrent_weights, cell.bias, cell.peepholes))}
    nodes = time_steps * len(set(ancestors(step_outputs, stop=outside)) - outside)
    require(nodes <= MAX_NODES, f"its {time_steps} steps unroll to {nodes} nodes, and the limit is {MAX_NODES}")
