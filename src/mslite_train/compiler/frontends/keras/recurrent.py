"""The rules for Keras's recurrent layers, and for Bidirectional and TimeDistributed.

A rule takes the `Call` of `call.py` and the layer's arguments, and builds the layer from the compiler's operators.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.activations import recurrent_activation_of
from mslite_train.compiler.frontends.keras.call import Call, MaskedValue, Rule, require_axes
from mslite_train.compiler.frontends.keras.layer_tree import MODELS, RECURRENT, Layer
from mslite_train.compiler.frontends.keras.layers import as_boolean
from mslite_train.compiler.ir import FLOAT, Value, require

_KINDS = {"SimpleRNN": "rnn", "GRU": "gru", "LSTM": "lstm"}


def _cell(call: Call) -> ops.Cell:
    call.ignore("unroll", "implementation", "unit_forget_bias", "use_bias", "use_cudnn")
    kind = _KINDS[call.layer.kind]
    activation = recurrent_activation_of(call, "activation")
    gate_activation = recurrent_activation_of(call, "recurrent_activation")
    activations = {
        "rnn": (activation,),
        "gru": (gate_activation, activation),
        "lstm": (gate_activation, activation, activation),
    }
    return ops.Cell(
        kind,
        activations[kind],
        reverse=bool(call.get("go_backwards")),
        gate_order="ifco",
        reset_after=kind == "gru" and bool(call.get("reset_after")),
    )


def _inputs(call: Call, cell: ops.Cell, x: Value) -> ops.RecurrentInputs:
    """Return the layer's input and weights. Each sample has one dropout mask for all time steps."""
    units = call.get("units")
    batch_size, _, features = x.shape
    width = ops.GATE_COUNTS[cell.kind] * units
    x = call.dropout(x, call.get("dropout"), (batch_size, 1, features))
    kernel = ops.permute(call.weight("kernel", (features, width)), (1, 0))
    recurrent_kernel = ops.permute(call.weight("recurrent_kernel", (units, width)), (1, 0))
    bias = recurrent_bias = None
    if "bias" in call.layer.weights:
        # A GRU that resets after the recurrent matmul has a second bias for that.
        bias = call.weight("bias", (2, width) if cell.reset_after else (width,))
        if cell.reset_after:
            bias, recurrent_bias = (ops.select(bias, 0, row) for row in (0, 1))
    dropout_mask = call.dropout(ops.full((batch_size, units), 1, FLOAT), call.get("recurrent_dropout"))
    time_first = ops.move_axis(x, 1, 0)
    return ops.RecurrentInputs(time_first, kernel, recurrent_kernel, bias, recurrent_bias, dropout_mask=dropout_mask)


def _recurrent(
    call: Call, x: Any, initial_state: Any = None, mask: MaskedValue | None = None, keeps_time_order: bool = False
) -> Any:
    """A layer that goes backwards lists its outputs as it computes them, unless it is to keep the order of time."""
    if isinstance(x, list):  # Keras 2 lists the states with the input.
        x, *initial_state = x
    require_axes(x.value, "time", "features")
    require(not call.get("stateful"), "it is stateful, and no state is kept between batches. Pass that as an input")
    if call.get("cell_activity_regularizer"):
        call.refuse_training(
            "has a cell with an activity_regularizer, which is not supported. Give it to the layer instead"
        )
    step_mask = as_boolean(mask.value) if mask else x.mask
    cell = _cell(call)
    inputs = _inputs(call, cell, ops.as_float(x.value))
    # Keras 3 hands its input's mask only to a layer that gets one tensor. The mask still goes on to the next layer.
    if step_mask and (mask or call.is_keras_2 or not initial_state):
        inputs = inputs._replace(mask=ops.move_axis(step_mask, 1, 0))
    if isinstance(initial_state, MaskedValue):
        initial_state = [initial_state]
    if initial_state:
        require(len(initial_state) == cell.state_count, f"it needs {cell.state_count} initial states")
        cell_state = initial_state[1].value if cell.kind == "lstm" else None
        inputs = inputs._replace(hidden=initial_state[0].value, cell_state=cell_state)
    sequence, *states = ops.recurrent_layer(cell, inputs)
    has_output = _steps_with_output(call, cell, inputs)
    if call.get("return_sequences"):
        if has_output:
            sequence = ops.where(has_output, sequence, 0)
        if cell.reverse and not keeps_time_order:
            sequence = ops.slice_axis(sequence, 0, slice(None, None, -1))
        # From Keras 3.16 on, the next layer gets no mask.
        y = MaskedValue(ops.move_axis(sequence, 0, 1), None if call.is_since(3, 16) else step_mask)
    elif has_output:
        last_step = 0 if cell.reverse else sequence.shape[0] - 1
        y = MaskedValue(ops.where(ops.select(has_output, 0, last_step), states[0], 0))
    else:
        y = MaskedValue(states[0])
    return [y, *(MaskedValue(state) for state in states)] if call.get("return_state") else y


def _steps_with_output(call: Call, cell: ops.Cell, inputs: ops.RecurrentInputs) -> Value | None:
    """Return where the output is the hidden state and not zero, in the shape (time, batch, 1). None means everywhere.

    A masked step gives zeros, or the last output again, which before the first unmasked step is zeros too.
    """
    zeroes_masked_steps = call.get("zero_output_for_mask")
    if not inputs.mask or not (zeroes_masked_steps or inputs.hidden):
        return None
    mask = ops.unsqueeze(inputs.mask, 2)
    return mask if zeroes_masked_steps else ops.cumsum(ops.as_float(mask), axes=(0,), reverse=cell.reverse) > 0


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
    forward_layer, backward_layer = call.layer.wrapped.values()
    goes_backwards = bool(backward_layer.config.get("go_backwards"))
    results = []
    for layer, layer_states in (forward_layer, states[:half]), (backward_layer, states[half:]):
        layer.config["zero_output_for_mask"] = layer.config["return_sequences"]
        options = {"initial_state": layer_states, "mask": mask, "keeps_time_order": layer is backward_layer}
        result = call.state.run(layer, [x], options, call.training)
        results.append(result if isinstance(result, list) else [result])
    forward, *forward_states = results[0]
    backward, *backward_states = results[1]
    backward_value = backward.value
    if backward_value.rank == 3 and not goes_backwards:  # Keras reverses that layer's sequence, whichever way it ran.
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
    for position, penalty in enumerate(activities[first_new:], first_new):
        if call.is_since(3, 14):  # It divides by the real batch size, and not by the merged one.
            activities[position] = penalty._replace(divisor=penalty.divisor // length)
        elif call.is_keras_2 and layer.kind in MODELS:  # It runs a model again for the mask, with its penalties.
            activities[position] = penalty._replace(l1=2 * penalty.l1, l2=2 * penalty.l2)
    return MaskedValue(split_axes(result.value), split_axes(result.mask) if result.mask else None)


RULES: dict[str, Rule] = {
    **dict.fromkeys(RECURRENT, _recurrent),
    "Bidirectional": _bidirectional,
    "TimeDistributed": _time_distributed,
}
