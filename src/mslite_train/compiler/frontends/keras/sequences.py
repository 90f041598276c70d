"""Rules for recurrent layers, their wrappers, and attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.keras.activations import activation_of
from mslite_train.compiler.frontends.keras.call import Call, Rule, Tensor
from mslite_train.compiler.frontends.keras.layers import MASKED, truth
from mslite_train.compiler.frontends.keras.tree import MODELS, RECURRENT
from mslite_train.compiler.ir import FLOAT, Value, literal, require
from mslite_train.limits import MAX_NODES

Step = Callable[..., list[Value]]  # Takes a step of the fed inputs and the states, and gives the new states.
_GATES, _NODES_PER_GATE = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}, 5


def _cell(call: Call, x: Value) -> tuple[Value, Step]:
    """What the inputs feed to the gates at all times, and the step. A row has one dropout mask for all times."""
    call.ignore("unroll", "implementation", "unit_forget_bias", "use_bias", "use_cudnn")
    kind, units, rows = call.layer.kind, call.get("units"), x.shape[0]
    width, reset_after = _GATES[kind] * units, kind == "GRU" and call.get("reset_after")
    x = call.dropped(x, call.get("dropout"), (rows, 1, x.shape[2]))
    fed, loop = (
        ops.numpy_matmul(x, call.weight("kernel", (x.shape[2], width))),
        call.weight("recurrent_kernel", (units, width)),
    )
    bias = call.weight("bias", (2, width) if reset_after else (width,)) if "bias" in call.layer.weights else None
    first, second = (ops.select(bias, 0, 0), ops.select(bias, 0, 1)) if bias and reset_after else (bias, None)
    noise = call.dropped(ops.full((rows, units), 1, FLOAT), call.get("recurrent_dropout"))
    squash, gate = activation_of(call), activation_of(call, "recurrent_activation")
    parts = ops.split(loop, 1, [2 * units, units]) if kind == "GRU" and not reset_after else [loop]

    def recurred(hidden: Value, part: int = 0) -> Value:
        y = ops.numpy_matmul(hidden if noise.literal_data is not None else hidden * noise, parts[part])
        return y + second if second else y

    def gates(y: Value) -> list[Value]:
        return ops.split(y, 1, [units] * (y.shape[1] // units))

    def gru(fed: Value, hidden: Value) -> list[Value]:
        (*inner, new), old = gates(fed), gates(recurred(hidden))
        keep, reset = (gate(a + b) for a, b in zip(inner, old, strict=False))
        candidate = squash(new + (reset * old[2] if reset_after else recurred(reset * hidden, 1)))
        return [candidate + keep * (hidden - candidate)]

    def lstm(fed: Value, hidden: Value, memory: Value) -> list[Value]:
        let_in, keep, candidate, let_out = gates(fed + recurred(hidden))
        memory = gate(keep) * memory + gate(let_in) * squash(candidate)
        return [gate(let_out) * squash(memory), memory]

    steps: dict[str, Step] = {"GRU": gru, "LSTM": lstm, "SimpleRNN": lambda fed, h: [squash(fed + recurred(h))]}
    return fed + first if first else fed, steps[kind]


def _recurrent(call: Call, x: Any, initial_state: Any = None, mask: Tensor | None = None) -> Any:
    if isinstance(x, list):  # Keras 2 lists the states with the input.
        x, *initial_state = x
    require(not call.get("stateful"), "it is stateful, and no state is kept between batches. Pass that as an input")
    if call.get("cell_activity_regularizer"):
        call.obstruct("has a cell with an activity_regularizer, which is not supported. Give it to the layer instead")
    (rows, length, _), kept = x.value.shape, truth(mask.value) if mask else x.mask
    nodes = length * _GATES[call.layer.kind] * _NODES_PER_GATE
    require(nodes <= MAX_NODES, f"its {length} steps unroll to {nodes} nodes, and the limit is {MAX_NODES}")
    fed, step = _cell(call, ops.as_float(x.value))
    zeros, outputs = ops.full((rows, call.get("units")), 0, FLOAT), list[Value]()
    given = [initial_state] if isinstance(initial_state, Tensor) else initial_state or ()
    states = [state.value for state in given] or [zeros] * (1 + (call.layer.kind == "LSTM"))
    repeats = not call.get("zero_output_for_mask")
    for time in range(length)[:: -1 if call.get("go_backwards") else 1]:
        new = step(ops.select(fed, 1, time), *states)
        going = kept and ops.narrow(kept, 1, time, 1)
        outputs.append(ops.where(going, new[0], outputs[-1] if outputs and repeats else zeros) if going else new[0])
        states = [ops.where(going, a, b) for a, b in zip(new, states, strict=True)] if going else new
    passed = None if call.is_since(3, 16) else kept  # From that version on, the next layer gets no mask.
    y = Tensor(ops.stack(outputs, 1), passed) if call.get("return_sequences") else Tensor(outputs[-1])
    return [y, *map(Tensor, states)] if call.get("return_state") else y


def _bidirectional(call: Call, x: Any, initial_state: Sequence[Tensor] | None = None, mask: Any = None) -> Any:
    call.ignore("layer", "backward_layer")
    x, *states = x if isinstance(x, list) else (x, *(initial_state or ()))
    results, halves = [], (states[: len(states) // 2], states[len(states) // 2 :])
    for layer, half in zip(call.layer.wrapped.values(), halves, strict=True):
        layer.config["zero_output_for_mask"] = layer.config["return_sequences"]
        found = call.state.run(layer, [x], {"initial_state": half, "mask": mask}, call.training)
        results.append(found if isinstance(found, list) else [found])
    (ahead, *first), (back, *second) = results
    a, b = ahead.value, ops.sliced(back.value, 1, slice(None, None, -1)) if back.value.rank == 3 else back.value
    merges: dict[str | None, Callable[[], list[Value]]] = {
        "concat": lambda: [ops.join([a, b], -1)],
        "sum": lambda: [a + b],
        "ave": lambda: [(a + b) * 0.5],
        "mul": lambda: [a * b],
        None: lambda: [a, b],
    }
    merged = merges[call.get("merge_mode")]()
    outputs = [*(Tensor(y, ahead.mask) for y in merged), *first, *second]
    return outputs if outputs[1:] else outputs[0]


def _time_distributed(call: Call, x: Tensor) -> Tensor:
    """The steps become rows. Keras 3 calls the layer for each step, which only a batch norm in training can tell."""
    call.ignore("layer")
    layer, (rows, length, *rest) = call.layer.wrapped["layer"], x.value.shape
    if not call.is_keras_2:  # It passes by the code that adds the penalty of the layer's own result.
        layer.has_activity_penalty = False
    inner = x.mask if x.mask and x.mask.rank > 2 else None
    has_norms = any(member.kind == "BatchNormalization" and member.trainable for member in layer.family())
    if has_norms and not (call.is_keras_2 or call.infers):
        steps = (Tensor(ops.select(x.value, 1, at), inner and ops.select(inner, 1, at)) for at in range(length))
        results = [call.state.run(layer, [step], {}, call.training) for step in steps]
        y = ops.stack([result.value for result in results], 1)
        mask = ops.stack([result.mask for result in results], 1) if results[0].mask else None
    else:
        before, merged = len(call.state.activities), inner and ops.view(inner, rows * length, *inner.shape[2:])
        result = call.state.run(layer, [Tensor(ops.view(x.value, rows * length, *rest), merged)], {}, call.training)
        factor = length if call.is_since(3, 14) else 1
        if call.is_keras_2 and layer.kind in MODELS:  # It runs a model a second time for the mask, with its penalties.
            factor = 2
        call.state.activities[before:] = [(v, a * factor, b * factor) for v, a, b in call.state.activities[before:]]
        y = ops.view(result.value, rows, length, *result.value.shape[1:])
        mask = result.mask and ops.view(result.mask, rows, length, *result.mask.shape[1:])
    return Tensor(y, None if call.is_since(3, 16) else mask or (None if inner else x.mask))


def _allowed(query: Tensor, sources: Sequence[Tensor], given: Tensor | None, causal: bool) -> Value | None:
    """Which keys each query may attend to, as (rows, heads, queries, keys)."""
    masks = [ops.unsqueeze(x.mask, 1) for x in sources if x.mask]
    masks += [ops.unsqueeze(query.mask, 2)] if query.mask else []
    masks += [literal(np.tri(query.value.shape[1], sources[0].value.shape[1], dtype=bool)[None])] if causal else []
    masks += [truth(given.value)] if given else []
    masks = [ops.unsqueeze(mask, -3) if mask.rank == 3 else mask for mask in dict.fromkeys(masks)]
    return functools.reduce(ops.minimum, masks) if masks else None


def _attention(
    call: Call,
    query: Tensor,
    value: Tensor,
    key: Tensor | None = None,
    *,
    attention_mask: Tensor | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    **masks: Tensor | None,
) -> Any:
    call.ignore("use_bias", "flash_attention", "query_shape", "key_shape", "value_shape", "output_shape")
    heads, depth, rank, key = call.get("num_heads"), call.get("key_dim"), query.value.rank, key or value
    axes = [axis % (rank + 1) for axis in np.ravel(call.get("attention_axes", range(1, rank - 1))).tolist()]
    require(axes == list(range(1, rank - 1)), f"it attends along the axes {axes} alone")
    given = {"query": query, "value": value, "key": key}
    query, value, key = (
        Tensor(x.value, truth(mask.value) if (mask := masks.pop(f"{name}_mask", None)) else x.mask)
        for name, x in given.items()
    )
    for x in given.values() if call.is_since(3, 8) else ():  # Keras takes them off, for the layers that run later too.
        x.mask = None
    require(not masks, f"it is called with {list(masks)}")

    # In Keras 3 each of its four dense layers has the penalty, and in Keras 2 the layer itself.
    penalty = (0.0, 0.0) if call.is_keras_2 else call.penalty("activity_regularizer")

    def projected(part: str, x: Value, size: int) -> Value:
        kernel = call.weight(f"{part}/kernel", (x.shape[-1], heads, size))
        y = ops.numpy_matmul(ops.view(ops.as_float(x), x.shape[0], -1, x.shape[-1]), ops.view(kernel, x.shape[-1], -1))
        y = y + ops.view(call.weight(f"{part}/bias", (heads, size)), -1) if f"{part}/bias" in call.layer.weights else y
        call.penalize(y, *penalty)
        return ops.move_axis(ops.view(y, *y.shape[:2], heads, size), 2, 1)

    q, k = (projected(part, x.value, depth) for part, x in (("query", query), ("key", key)))
    v, rate = projected("value", value.value, call.get("value_dim", depth)), call.get("dropout")
    scores = ops.numpy_matmul(q * (1 / math.sqrt(depth)), k, flip_b=True)
    if allowed := _allowed(query, [value, key], attention_mask, use_causal_mask):
        require(rank == 3, "it has a mask, and more than one axis of steps")
        scores = ops.where(allowed, scores, MASKED)
    chances = ops.softmax(scores, axes=(3,))
    if allowed and (rate or return_attention_scores) and not call.is_keras_2:  # Keras 3's two ways differ here.
        chances = ops.where(allowed, chances, 0)
    mixed = ops.view(ops.move_axis(ops.numpy_matmul(call.dropped(chances, rate), v), 1, 2), *query.value.shape[:-1], -1)
    sizes = np.ravel(call.layer.config.get("output_shape") or query.value.shape[-1]).tolist()
    kernel = call.weight("attention_output/kernel", (heads, v.shape[-1], *sizes))
    y = ops.view(ops.numpy_matmul(mixed, ops.view(kernel, mixed.shape[-1], -1)), *mixed.shape[:-1], *sizes)
    y = y + call.weight("attention_output/bias", sizes) if "attention_output/bias" in call.layer.weights else y
    call.penalize(y, *penalty)
    steps = (*chances.shape[:2], *query.value.shape[1:-1], *key.value.shape[1:-1])
    return (
        [Tensor(y, query.mask), Tensor(ops.view(chances, *steps))] if return_attention_scores else Tensor(y, query.mask)
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(RECURRENT, _recurrent),
    "Bidirectional": _bidirectional,
    "TimeDistributed": _time_distributed,
    "MultiHeadAttention": _attention,
}
