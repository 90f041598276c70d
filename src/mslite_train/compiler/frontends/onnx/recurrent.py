"""The rules for ONNX's RNN, GRU and LSTM, which are unrolled over time.

The first axis of each weight is the direction, of which a bidirectional layer has two.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import add_bias, optional_inputs
from mslite_train.compiler.frontends.onnx.call import Call, Rule
from mslite_train.compiler.ir import Value, require

_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}  # For each direction.
# The functions that a recurrent layer may name, with the defaults of their alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (ops.relu, ()),
    "tanh": (ops.tanh, ()),
    "sigmoid": (ops.sigmoid, ()),
    "softplus": (ops.softplus, ()),
    "softsign": (lambda x: x / (ops.absolute(x) + 1), ()),
    "leakyrelu": (lambda alpha, x: ops.leaky_relu(x, alpha=alpha), (0.01,)),
    "elu": (lambda alpha, x: ops.elu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (lambda alpha, beta, x: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
    "affine": (lambda alpha, beta, x: x * alpha + beta, (1.0, 0.0)),
}


def _activations(call: Call, default_names: list[str]) -> list[ops.Function]:
    """Return the layer's activations. Each takes the next alpha and beta of the node's lists, if it needs them."""
    alphas = iter(call.get("activation_alpha", ()))
    betas = iter(call.get("activation_beta", ()))
    functions: list[ops.Function] = []
    for name in call.get("activations", default_names):
        require(name.lower() in _ACTIVATIONS, f"its activation {name!r} is not supported")
        function, defaults = _ACTIVATIONS[name.lower()]
        settings = [next(listed, default) for listed, default in zip((alphas, betas), defaults, strict=False)]
        functions.append(functools.partial(function, *settings))
    return functions


def _recurrent(step: Callable[..., list[Value]], default_activations: list[str], *, state_count: int) -> Rule:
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
        step_count, batch_size = x.shape[:2]
        if lengths and lengths.fill_value == step_count:  # No sample is padded.
            lengths = None

        results_by_direction = []
        for direction, reverse in enumerate(runs_backwards):
            projected = ops.numpy_matmul(x, ops.select(input_weights, 0, direction), flip_b=True)
            input_bias = recurrent_bias = None
            if bias:
                input_bias, recurrent_bias = ops.split(ops.select(bias, 0, direction), 0, [gate_units] * 2)
            cell = ops.Cell(
                ops.select(recurrent_weights, 0, direction),
                recurrent_bias,
                activations[direction * activation_count : (direction + 1) * activation_count],
                ops.select(peepholes, 0, direction) if peepholes else None,
                reset_after=bool(call.get("linear_before_reset")),
            )
            direction_axis = 1 if batch_first else 0
            states = [
                ops.select(state, direction_axis, direction)
                if state
                else ops.full((batch_size, hidden_size), 0, x.dtype)
                for state in initial_states
            ]
            projected = add_bias(projected, input_bias)
            results_by_direction.append(ops.unroll(step, cell, projected, states, lengths, reverse=reverse))

        sequences, *final_states = zip(*results_by_direction, strict=True)
        sequence = ops.stack(sequences, 1)  # (time, direction, batch, hidden)
        last_states = [ops.stack(state, 0) for state in final_states]  # (direction, batch, hidden)
        if batch_first:
            return ops.move_axis(sequence, 2, 0), *(ops.move_axis(state, 1, 0) for state in last_states)
        return sequence, *last_states

    return rule


RULES: dict[str, Rule] = {
    "RNN": _recurrent(ops.simple_step, ["Tanh"], state_count=1),
    "GRU": _recurrent(ops.gru_step, ["Sigmoid", "Tanh"], state_count=1),
    "LSTM": _recurrent(ops.lstm_step, ["Sigmoid", "Tanh", "Tanh"], state_count=2),
}
