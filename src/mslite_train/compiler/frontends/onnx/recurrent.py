"""The rules for ONNX's RNN, GRU and LSTM.

The first axis of each weight is the direction, of which a bidirectional layer has two.
"""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import optional_inputs
from mslite_train.compiler.frontends.onnx.call import Call, Rule
from mslite_train.compiler.ir import Value, require

_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # For each direction.
# The functions that a recurrent layer may name: the compiler's name for each, and the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, ops.NamedActivation] = {
    "relu": ("relu",),
    "tanh": ("tanh",),
    "sigmoid": ("sigmoid",),
    "softplus": ("softplus",),
    "softsign": ("softsign",),
    "leakyrelu": ("leaky_relu", 0.01),
    "elu": ("elu", 1.0),
    "hardsigmoid": ("hard_sigmoid", 0.2, 0.5),
    "affine": ("affine", 1.0, 0.0),
}


def _activations(call: Call, default_names: list[str]) -> tuple[ops.NamedActivation, ...]:
    """Return the layer's activations. Each takes the next alpha and beta of the node's lists, if it needs them."""
    alphas = iter(call.get("activation_alpha", ()))
    betas = iter(call.get("activation_beta", ()))
    activations = []
    for onnx_name in call.get("activations", default_names):
        require(onnx_name.lower() in _ACTIVATIONS, f"its activation {onnx_name!r} is not supported")
        name, *defaults = _ACTIVATIONS[onnx_name.lower()]
        settings = [next(listed, default) for listed, default in zip((alphas, betas), defaults, strict=False)]
        activations.append((name, *settings))
    require(len(activations) >= len(default_names), f"it needs {len(default_names)} activations")
    return tuple(activations)


def _recurrent(kind: str, default_activations: list[str], *, state_count: int) -> Rule:
    """Return the rule for a layer with that cell. Its outputs are all hidden states, and the last of each state."""
    activation_count = len(default_activations)

    def rule(
        call: Call, x: Value, input_weights: Value, recurrent_weights: Value, *others: Value | None
    ) -> tuple[Value, ...]:
        bias, lengths, *initial_states, peepholes = optional_inputs(others, 3 + state_count)
        runs_backwards = _RUNS_BACKWARDS[call.get("direction", "forward")]
        batch_first = bool(call.get("layout"))
        direction_count, gate_units, hidden_size = recurrent_weights.shape
        require(
            call.get("hidden_size", hidden_size) == hidden_size and direction_count == len(runs_backwards),
            "its weights do not fit its attributes",
        )
        activations = _activations(call, default_activations * direction_count)
        if batch_first:
            x = ops.move_axis(x, 1, 0)
        direction_axis = 1 if batch_first else 0

        results_by_direction = []
        for direction, reverse in enumerate(runs_backwards):
            cell = ops.Cell(
                kind,
                activations[direction * activation_count : (direction + 1) * activation_count],
                reverse=reverse,
                reset_after=bool(call.get("linear_before_reset")),
            )
            biases = ops.split(ops.select(bias, 0, direction), 0, [gate_units] * 2) if bias else [None, None]
            states = [state and ops.select(state, direction_axis, direction) for state in initial_states]
            inputs = ops.RecurrentInputs(
                x,
                ops.select(input_weights, 0, direction),
                ops.select(recurrent_weights, 0, direction),
                bias=biases[0],
                recurrent_bias=biases[1],
                hidden=states[0],
                cell_state=states[1] if kind == "lstm" else None,
                peepholes=peepholes and ops.select(peepholes, 0, direction),
                lengths=lengths,
            )
            results_by_direction.append(ops.recurrent_layer(cell, inputs))

        sequences, *final_states = zip(*results_by_direction, strict=True)
        sequence = ops.stack(sequences, 1)  # (time, direction, batch, hidden)
        last_states = [ops.stack(state, 0) for state in final_states]  # (direction, batch, hidden)
        if batch_first:
            return ops.move_axis(sequence, 2, 0), *(ops.move_axis(state, 1, 0) for state in last_states)
        return sequence, *last_states

    return rule


RULES: dict[str, Rule] = {
    "RNN": _recurrent("rnn", ["Tanh"], state_count=1),
    "GRU": _recurrent("gru", ["Sigmoid", "Tanh"], state_count=1),
    "LSTM": _recurrent("lstm", ["Sigmoid", "Tanh", "Tanh"], state_count=2),
}
