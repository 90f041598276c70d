"""The rules for Keras's recurrent layers, which are unrolled over time, and for Bidirectional and TimeDistributed.

A rule takes the `Call` of `call.py` and the layer's arguments, and builds the layer from the compiler's operators.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.activations import activation_of
from mslite_train.compiler.frontends.keras.call import Call, MaskedValue, Rule
from mslite_train.compiler.frontends.keras.layer_tree import MODELS, RECURRENT, Layer
from mslite_train.compiler.frontends.keras.layers import as_boolean
from mslite_train.compiler.ir import FLOAT, Value, require
from mslite_train.limits import MAX_NODES

Step = Callable[..., list[Value]]  # Takes one time step of the projected input and the states, and returns new states.
_GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}
_NODES_PER_GATE = 5  # An estimate for one time step, to refuse a long sequence before it is unrolled.


def _cell(call: Call, x: Value) -> tuple[Value, Step]:
    """Return the input's projection onto the gates at all time steps, and the function for one step.

    Each sample has one dropout mask for all time steps.
    """
    call.ignore("unroll", "implementation", "unit_forget_bias", "use_bias", "use_cudnn")
    kind = call.layer.kind
    units = call.get("units")
    batch_size, _, features = x.shape
    width = _GATES[kind] * units
    # Such a GRU applies its reset gate after the recurrent matmul, which then has a bias of its own.
    reset_after = kind == "GRU" and call.get("reset_after")
    x = call.dropout(x, call.get("dropout"), (batch_size, 1, features))
    projected = ops.numpy_matmul(x, call.weight("kernel", (features, width)))
    recurrent_kernel = call.weight("recurrent_kernel", (units, width))
    input_bias = recurrent_bias = None
    if "bias" in call.layer.weights:
        input_bias = call.weight("bias", (2, width) if reset_after else (width,))
        if reset_after:
            input_bias, recurrent_bias = (ops.select(input_bias, 0, row) for row in (0, 1))
    dropout_mask = call.dropout(ops.full((batch_size, units), 1, FLOAT), call.get("recurrent_dropout"))
    activation = activation_of(call)
    gate_activation = activation_of(call, "recurrent_activation")
    kernels = [recurrent_kernel]
    if kind == "GRU" and not reset_after:  # The candidate's part multiplies the state only after the reset.
        kernels = ops.split(recurrent_kernel, 1, [2 * units, units])

    def project_state(hidden: Value, kernel: Value = kernels[0]) -> Value:
        if dropout_mask.fill_value != 1:
            hidden = hidden * dropout_mask
        y = ops.numpy_matmul(hidden, kernel)
        return y + recurrent_bias if recurrent_bias else y

    def split_gates(y: Value) -> list[Value]:
        return ops.split(y, 1, [units] * (y.shape[1] // units))

    def simple_rnn(step: Value, hidden: Value) -> list[Value]:
        return [activation(step + project_state(hidden))]

    def gru(step: Value, hidden: Value) -> list[Value]:
        from_input = split_gates(step)
        from_state = split_gates(project_state(hidden))
        update = gate_activation(from_input[0] + from_state[0])
        reset = gate_activation(from_input[1] + from_state[1])
        after_reset = reset * from_state[2] if reset_after else project_state(reset * hidden, kernels[1])
        candidate = activation(from_input[2] + after_reset)
        return [candidate + update * (hidden - candidate)]

    def lstm(step: Value, hidden: Value, cell: Value) -> list[Value]:
        input_gate, forget_gate, candidate, output_gate = split_gates(step + project_state(hidden))
        cell = gate_activation(forget_gate) * cell + gate_activation(input_gate) * activation(candidate)
        return [gate_activation(output_gate) * activation(cell), cell]

    steps: dict[str, Step] = {"SimpleRNN": simple_rnn, "GRU": gru, "LSTM": lstm}
    return projected + input_bias if input_bias else projected, steps[kind]


def _recurrent(call: Call, x: Any, initial_state: Any = None, mask: MaskedValue | None = None) -> Any:
    if isinstance(x, list):  # Keras 2 lists the states with the input.
        x, *initial_state = x
    require(not call.get("stateful"), "it is stateful, and no state is kept between batches. Pass that as an input")
    if call.get("cell_activity_regularizer"):
        call.refuse_training(
            "has a cell with an activity_regularizer, which is not supported. Give it to the layer instead"
        )
    batch_size, steps, _ = x.value.shape
    length = int(steps)  # Unrolling makes a dynamic length static.
    step_mask = as_boolean(mask.value) if mask else x.mask
    nodes = length * _GATES[call.layer.kind] * _NODES_PER_GATE
    require(nodes <= MAX_NODES, f"its {length} steps unroll to {nodes} nodes, and the limit is {MAX_NODES}")
    projected, step = _cell(call, ops.as_float(x.value))
    zeros = ops.full((batch_size, call.get("units")), 0, FLOAT)
    if isinstance(initial_state, MaskedValue):
        initial_state = [initial_state]
    if initial_state:
        states = [state.value for state in initial_state]
    else:
        states = [zeros, zeros] if call.layer.kind == "LSTM" else [zeros]
    repeats_output = not call.get("zero_output_for_mask")
    outputs: list[Value] = []
    for time in reversed(range(length)) if call.get("go_backwards") else range(length):
        new_states = step(ops.select(projected, 1, time), *states)
        if step_mask:  # A masked step keeps the states, and gives the last output again or zeros.
            is_kept = ops.narrow(step_mask, 1, time, 1)
            outputs.append(ops.where(is_kept, new_states[0], outputs[-1] if outputs and repeats_output else zeros))
            states = [ops.where(is_kept, new, old) for new, old in zip(new_states, states, strict=True)]
        else:
            outputs.append(new_states[0])
            states = new_states
    if call.get("return_sequences"):
        # From Keras 3.16 on, the next layer gets no mask.
        y = MaskedValue(ops.stack(outputs, 1), None if call.is_since(3, 16) else step_mask)
    else:
        y = MaskedValue(outputs[-1])
    return [y, *(MaskedValue(state) for state in states)] if call.get("return_state") else y


_MERGE_MODES: dict[str | None, Callable[[Value, Value], list[Value]]] = {
    "concat": lambda a, b: [ops.join([a, b], -1)],
    "sum": lambda a, b: [a + b],
    "ave": lambda a, b: [(a + b) * 0.5],
    "mul": lambda a, b: [a * b],
    None: lambda a, b: [a, b],
}


def _bidirectional(call: Call, x: Any, initial_state: Sequence[MaskedValue] | None = None, mask: Any = None) -> Any:
    call.ignore("layer", "backward_layer")
    if isinstance(x, list):  # Keras 2 lists the states with the input.
        x, *initial_state = x
    states = list(initial_state or ())
    half = len(states) // 2
    results = []
    for layer, layer_states in zip(call.layer.wrapped.values(), (states[:half], states[half:]), strict=True):
        layer.config["zero_output_for_mask"] = layer.config["return_sequences"]
        result = call.state.run(layer, [x], {"initial_state": layer_states, "mask": mask}, call.training)
        results.append(result if isinstance(result, list) else [result])
    forward, *forward_states = results[0]
    backward, *backward_states = results[1]
    backward_value = backward.value
    if backward_value.rank == 3:  # A sequence is put back in the order of time.
        backward_value = ops.slice_axis(backward_value, 1, slice(None, None, -1))
    merged = _MERGE_MODES[call.get("merge_mode")](forward.value, backward_value)
    outputs = [*(MaskedValue(y, forward.mask) for y in merged), *forward_states, *backward_states]
    return outputs if len(outputs) > 1 else outputs[0]


def _time_distributed(call: Call, x: MaskedValue) -> MaskedValue:
    """Keras 3 calls the layer for each time step. Only a batch norm in training can tell that from one large batch."""
    call.ignore("layer")
    layer = call.layer.wrapped["layer"]
    if not call.is_keras_2:  # Keras 3 bypasses the code that adds the penalty of the layer's own result.
        layer.has_activity_penalty = False
    # A mask with more axes than batch and time goes into the layer. Any other passes by it.
    has_inner_mask = x.mask is not None and x.mask.rank > 2
    inner = x if has_inner_mask else MaskedValue(x.value)
    has_batch_norms = any(member.kind == "BatchNormalization" and member.trainable for member in layer.walk())
    if has_batch_norms and not (call.is_keras_2 or call.is_inference):
        y = _step_by_step(call, layer, inner)
    else:
        y = _steps_as_samples(call, layer, inner)
    if call.is_since(3, 16):
        return MaskedValue(y.value)
    return y if y.mask or has_inner_mask else MaskedValue(y.value, x.mask)


def _step_by_step(call: Call, layer: Layer, x: MaskedValue) -> MaskedValue:
    results = []
    for time in range(x.value.shape[1]):
        step = MaskedValue(ops.select(x.value, 1, time), ops.select(x.mask, 1, time) if x.mask else None)
        results.append(call.state.run(layer, [step], {}, call.training))
    y = ops.stack([result.value for result in results], 1)
    mask = ops.stack([result.mask for result in results], 1) if results[0].mask else None
    return MaskedValue(y, mask)


def _steps_as_samples(call: Call, layer: Layer, x: MaskedValue) -> MaskedValue:
    """Call the layer once, with the time axis merged into the batch."""
    batch_size, length, *_ = x.value.shape

    def merge_axes(value: Value) -> Value:
        return ops.view(value, batch_size * length, *value.shape[2:])

    def split_axes(value: Value) -> Value:
        return ops.view(value, batch_size, length, *value.shape[1:])

    activities = call.state.activities
    first_new = len(activities)
    mask = merge_axes(x.mask) if x.mask else None
    result = call.state.run(layer, [MaskedValue(merge_axes(x.value), mask)], {}, call.training)
    # The loss divides these penalties by the merged batch size, where Keras since 3.14 divides by the real one.
    factor = length if call.is_since(3, 14) else 1
    if call.is_keras_2 and layer.kind in MODELS:  # It runs a model a second time for the mask, with its penalties.
        factor = 2
    activities[first_new:] = [(value, l1 * factor, l2 * factor) for value, l1, l2 in activities[first_new:]]
    return MaskedValue(split_axes(result.value), split_axes(result.mask) if result.mask else None)


RULES: dict[str, Rule] = {
    **dict.fromkeys(RECURRENT, _recurrent),
    "Bidirectional": _bidirectional,
    "TimeDistributed": _time_distributed,
}
