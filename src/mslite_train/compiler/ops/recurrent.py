"""The composite for one direction of an RNN, GRU or LSTM layer: a loop over time, whose body is `recurrent_step`.

Its results are the hidden state after each step, of shape (time, batch, units), the last hidden state, and an LSTM's
last cell state. A layer that runs in reverse also lists the steps in the order of its input. Its decomposition unrolls
the loop, up to the largest length if that is dynamic.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from mslite_train.compiler.ir import FLOAT, DType, Shape, Value, ancestors, require
from mslite_train.compiler.ir.scopes import current_layer
from mslite_train.compiler.ir.sizes import Size, StaticSizeError, are_equal, example_of
from mslite_train.compiler.ops.composites import composite, if_given, node_attributes, or_empty, unfolded
from mslite_train.compiler.ops.contractions import numpy_matmul
from mslite_train.compiler.ops.functions import as_float, clip, swish
from mslite_train.compiler.ops.movement import expand, full, narrow, pad, select, split, stack, unsqueeze
from mslite_train.compiler.ops.pointwise import (
    absolute,
    elu,
    gelu,
    leaky_relu,
    minimum,
    relu,
    sigmoid,
    softplus,
    tanh,
    where,
)
from mslite_train.compiler.ops.rounding import rounded_to_steps
from mslite_train.compiler.ops.sizes import arange
from mslite_train.limits import MAX_NODES

Function: TypeAlias = Callable[[Value], Value]
# The name of an entry of `RECURRENT_ACTIVATIONS`, followed by its parameters, such as ("leaky_relu", 0.2).
NamedActivation: TypeAlias = tuple[Any, ...]

RECURRENT_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "sigmoid": sigmoid,
    "tanh": tanh,
    "relu": relu,
    "softplus": softplus,
    "softsign": lambda x: x / (absolute(x) + 1),
    "leaky_relu": lambda x, alpha: leaky_relu(x, alpha=alpha),
    "elu": lambda x, alpha: elu(x, alpha=alpha),
    "hard_sigmoid": lambda x, slope, offset: clip(x * slope + offset, 0, 1),
    "affine": lambda x, slope, offset: x * slope + offset,
    "clip": clip,
    "gelu": gelu,
    "swish": swish,
}
_PROBABILITY_ACTIVATIONS = ("sigmoid", "hard_sigmoid")
GATE_COUNTS = {"rnn": 1, "gru": 3, "lstm": 4}


@dataclass(frozen=True)
class Cell:
    """What one step computes. Its fields are the attributes of `recurrent`.

    The activations are ONNX's: an RNN has one, a GRU those of the gates and the candidate, and an LSTM also that of the
    output. A GRU's gates are update, reset and candidate.
    """

    kind: str  # A key of `GATE_COUNTS`.
    activations: tuple[NamedActivation | Function, ...]
    reverse: bool = False
    gate_order: str = "iofc"  # An LSTM's input, output and forget gate, and its candidate. The default is ONNX's.
    reset_after: bool = False  # Whether a GRU applies its reset gate after the recurrent matmul.
    cell_clip: float = 0.0  # If it is not 0, it limits the magnitude of an LSTM's cell state.
    # If it is not empty, an LSTM's hidden state is fake-quantized after each step, with this scale, low and high.
    hidden_rounding: tuple[float, ...] = ()

    @property
    def attributes(self) -> dict[str, Any]:
        """The attributes of its nodes. Only a cell that rounds has `hidden_rounding` among them."""
        return {name: item for name, item in vars(self).items() if item or name != "hidden_rounding"}

    @property
    def state_count(self) -> int:
        return 2 if self.kind == "lstm" else 1

    def activate(self, position: int, x: Value) -> Value:
        activation = self.activations[position]
        if callable(activation):
            return activation(x)
        name, *parameters = activation
        return RECURRENT_ACTIVATIONS[name](x, *parameters)


class RecurrentInputs(NamedTuple):
    """The inputs of `recurrent`. The `width` is the number of gates times the units."""

    x: Value  # (time, batch, features)
    input_weights: Value  # (width, features)
    recurrent_weights: Value  # (width, units)
    bias: Value | None = None  # (width,)
    recurrent_bias: Value | None = None  # (width,). It is added to the recurrent matmul, which a GRU may then reset.
    hidden: Value | None = None  # (batch, units). An initial state that is left out is zero.
    cell_state: Value | None = None
    mask: Value | None = None  # Booleans, (time, batch). Where it is false, a step leaves the sample's states alone.
    dropout_mask: Value | None = None  # (batch, units). It multiplies what goes into the recurrent matmul.
    peepholes: Value | None = None  # (3 * units,), for an LSTM's input, output and forget gate.
    lengths: Value | None = None  # Integers, (batch,). The steps from there on are masked, and their result is zero.

    @staticmethod
    def of(inputs: Sequence[Value]) -> RecurrentInputs:
        x, input_weights, recurrent_weights, *optional = inputs
        return RecurrentInputs(x, input_weights, recurrent_weights, *map(if_given, optional))

    @property
    def units(self) -> int:
        return self.recurrent_weights.shape[-1]


_BATCH_AXES = {"x": 1, "hidden": 0, "cell_state": 0, "mask": 1, "dropout_mask": 0, "lengths": 0}


def cell_of(y: Value) -> Cell:
    """Return the cell of a result of `recurrent`."""
    return Cell(**node_attributes(y))


def initial_states(cell: Cell, inputs: RecurrentInputs) -> list[Value]:
    zeros = full((inputs.x.shape[1], inputs.units), 0, inputs.x.dtype)
    return [inputs.hidden or zeros, inputs.cell_state or zeros][: cell.state_count]


def project_input(inputs: RecurrentInputs, x: Value) -> Value:
    """Return what `x`, which is one step of the input or all of them, adds to the gates."""
    projected = numpy_matmul(x, inputs.input_weights, flip_b=True)
    return projected + inputs.bias if inputs.bias else projected


def recurrent_step(
    cell: Cell, inputs: RecurrentInputs, projected: Value, states: Sequence[Value], mask: Value | None = None
) -> list[Value]:
    """Return the states after one step, the hidden one first. `projected` and `mask` are that step's."""
    new_states = _STEPS[cell.kind](cell, inputs, projected, *states)
    if not mask:
        return new_states
    is_running = unsqueeze(mask, 1)
    return [where(is_running, new, old) for new, old in zip(new_states, states, strict=True)]


def _project_state(inputs: RecurrentInputs, state: Value, first_gate: int = 0, gates: int | None = None) -> Value:
    """Multiply the state by the recurrent weights of some gates, by default all, and add their bias."""
    start = first_gate * inputs.units
    size = gates * inputs.units if gates else inputs.recurrent_weights.shape[0]
    if inputs.dropout_mask:
        state = state * inputs.dropout_mask
    y = numpy_matmul(state, narrow(inputs.recurrent_weights, 0, start, size), flip_b=True)
    return y + narrow(inputs.recurrent_bias, 0, start, size) if inputs.recurrent_bias else y


def _split_gates(x: Value, count: int) -> list[Value]:
    return split(x, -1, [x.shape[-1] // count] * count)


def _simple_step(cell: Cell, inputs: RecurrentInputs, projected: Value, hidden: Value) -> list[Value]:
    return [cell.activate(0, projected + _project_state(inputs, hidden))]


def _gru_step(cell: Cell, inputs: RecurrentInputs, projected: Value, hidden: Value) -> list[Value]:
    from_input = _split_gates(projected, 3)
    gates = 3 if cell.reset_after else 2
    from_state = _split_gates(_project_state(inputs, hidden, gates=gates), gates)
    update = cell.activate(0, from_input[0] + from_state[0])
    reset = cell.activate(0, from_input[1] + from_state[1])
    if cell.reset_after:
        after_reset = reset * from_state[2]
    else:
        after_reset = _project_state(inputs, reset * hidden, first_gate=2, gates=1)
    candidate = cell.activate(1, from_input[2] + after_reset)
    return [candidate + update * (hidden - candidate)]


def _lstm_step(cell: Cell, inputs: RecurrentInputs, projected: Value, hidden: Value, cell_state: Value) -> list[Value]:
    gates = _split_gates(projected + _project_state(inputs, hidden), 4)
    input_gate, output_gate, forget_gate, candidate = (gates[cell.gate_order.index(gate)] for gate in "iofc")
    if inputs.peepholes:
        input_peephole, output_peephole, forget_peephole = _split_gates(inputs.peepholes, 3)
        input_gate = input_gate + input_peephole * cell_state
        forget_gate = forget_gate + forget_peephole * cell_state
    retained = cell.activate(0, forget_gate) * cell_state
    cell_state = retained + cell.activate(0, input_gate) * cell.activate(1, candidate)
    if cell.cell_clip:
        cell_state = clip(cell_state, -cell.cell_clip, cell.cell_clip)
    if inputs.peepholes:
        output_gate = output_gate + output_peephole * cell_state
    hidden = cell.activate(0, output_gate) * cell.activate(2, cell_state)
    if cell.hidden_rounding:
        hidden = rounded_to_steps(hidden, *cell.hidden_rounding)
    return [hidden, cell_state]


_STEPS: dict[str, Callable[..., list[Value]]] = {"rnn": _simple_step, "gru": _gru_step, "lstm": _lstm_step}


def _infer_recurrent(*values: Value, of: int, **attrs: Any) -> tuple[Shape, DType]:
    cell, inputs = Cell(**attrs), RecurrentInputs.of(values)
    _check_shapes(cell, inputs)
    require(0 <= of <= cell.state_count and sorted(cell.gate_order) == sorted("iofc"), "its settings are damaged")
    time_steps, batch_size, _ = inputs.x.shape
    state_shape = batch_size, inputs.units
    return (time_steps, *state_shape) if of == 0 else state_shape, inputs.x.dtype


def _check_shapes(cell: Cell, inputs: RecurrentInputs) -> None:
    require(inputs.x.rank == 3 and inputs.recurrent_weights.rank == 2, "it needs a sequence, and matrices of weights")
    time_steps, batch_size, features = inputs.x.shape
    require(example_of(time_steps), "its sequence is empty")
    units = inputs.units
    width = GATE_COUNTS[cell.kind] * units
    shapes = {
        "input_weights": (width, features),
        "recurrent_weights": (width, units),
        **dict.fromkeys(("bias", "recurrent_bias"), (width,)),
        **dict.fromkeys(("hidden", "cell_state", "dropout_mask"), (batch_size, units)),
        "mask": (time_steps, batch_size),
        "peepholes": (3 * units,),
        "lengths": (batch_size,),
    }
    for name, shape in shapes.items():
        x = getattr(inputs, name)
        if x and not are_equal(x.shape, shape):
            require(False, f"it needs the shape {shape} for its {name.replace('_', ' ')}, and has {x.shape}")


def _recurrent_axis(y: Value, position: int, axis: int) -> int | None:
    """Only the batch axis can be followed."""
    if not if_given(y.inputs[position]) or axis != _BATCH_AXES.get(RecurrentInputs._fields[position]):
        return None
    return y.rank - 2


def _simplify_recurrent(*values: Value, **attrs: Any) -> Value | None:
    """Leave out each optional input that changes nothing, such as a state of zeros."""
    inputs = RecurrentInputs.of(values)
    neutral = {"hidden": 0, "cell_state": 0, "mask": 1, "dropout_mask": 1, "lengths": inputs.x.shape[0]}
    needless: dict[str, Any] = {
        name: None
        for name, fill in neutral.items()
        if getattr(inputs, name) and getattr(inputs, name).fill_value == fill
    }
    return recurrent(*map(or_empty, inputs._replace(**needless)), **attrs) if needless else None


def _decompose(*values: Value, **attrs: Any) -> list[Value]:
    return _unrolled(Cell(**attrs), RecurrentInputs.of(values))


recurrent = composite("recurrent", _infer_recurrent, _decompose, axis=_recurrent_axis, simplify=_simplify_recurrent)


def recurrent_layer(cell: Cell, inputs: RecurrentInputs) -> list[Value]:
    """Return all results of a recurrent layer. An initial state may have one sample for all."""
    state_shape = inputs.x.shape[1], inputs.units
    hidden, cell_state = (x and expand(x, state_shape) for x in (inputs.hidden, inputs.cell_state))
    inputs = inputs._replace(hidden=hidden, cell_state=cell_state)
    if inputs.bias and inputs.recurrent_bias and not (cell.kind == "gru" and cell.reset_after):
        inputs = inputs._replace(bias=inputs.bias + inputs.recurrent_bias, recurrent_bias=None)
    # The passes that ask whether an output holds probabilities have to see the activation that makes them.
    last_activation = cell.activations[-1]
    if any(map(callable, cell.activations)) or (
        not callable(last_activation) and last_activation[0] in _PROBABILITY_ACTIVATIONS
    ):
        _check_shapes(cell, inputs)
        return unrolled_for_one_length(cell, inputs, "for its activation")
    values = list(map(or_empty, inputs))
    return [recurrent(*values, of=result, **cell.attributes) for result in range(1 + cell.state_count)]


def unrolled_for_one_length(cell: Cell, inputs: RecurrentInputs, reason: str) -> list[Value]:
    """Return the layer's results in primitive operators, which makes its length static."""
    time_steps = inputs.x.shape[0]
    if isinstance(time_steps, Size):
        raise StaticSizeError(time_steps.names, f"its recurrent layer {current_layer()!r} is unrolled {reason}")
    return _unrolled(cell, inputs)


def with_lengths_as_mask(
    layer: Callable[[Cell, RecurrentInputs], list[Value]], cell: Cell, inputs: RecurrentInputs
) -> list[Value]:
    """Return the results of a layer that has `lengths`, from those that `layer` gives for a mask in their place."""
    assert inputs.lengths
    is_running = unsqueeze(arange(inputs.x.shape[0], inputs.lengths.dtype), 1) < inputs.lengths
    mask = minimum(inputs.mask, is_running) if inputs.mask else is_running
    sequence, *states = layer(cell, inputs._replace(mask=mask, lengths=None))
    return [where(unsqueeze(is_running, 2), sequence, 0), *states]


def with_largest_length(
    layer: Callable[[Cell, RecurrentInputs], list[Value]], cell: Cell, inputs: RecurrentInputs
) -> list[Value]:
    """Return the results of a layer, from those that `layer` gives at the largest length, padded with masked steps."""
    if inputs.lengths:
        return with_lengths_as_mask(functools.partial(with_largest_length, layer), cell, inputs)
    length = inputs.x.shape[0]
    if not isinstance(length, Size):
        return layer(cell, inputs)
    time_steps = example_of(length)
    require(length <= time_steps, f"it takes at most {time_steps} steps")

    def padded(x: Value) -> Value:
        return pad(x, axes=(0,), before=(0,), after=(time_steps - length,), fill=0)

    mask = as_float(inputs.mask) if inputs.mask else full(inputs.x.shape[:2], 1, FLOAT)
    # As a constant, each step's part of the mask would have to be computed again for each length.
    sequence, *states = layer(cell, inputs._replace(x=padded(inputs.x), mask=padded(unfolded(mask)) > 0))
    return [narrow(sequence, 0, 0, length), *states]


def _unrolled(cell: Cell, inputs: RecurrentInputs) -> list[Value]:
    return with_largest_length(_steps_one_by_one, cell, inputs)


def _steps_one_by_one(cell: Cell, inputs: RecurrentInputs) -> list[Value]:
    x, mask = inputs.x, inputs.mask
    time_steps = example_of(x.shape[0])
    projected = project_input(inputs, x)
    states = initial_states(cell, inputs)
    hidden_states: dict[int, Value] = {}
    for time in reversed(range(time_steps)) if cell.reverse else range(time_steps):
        new_states = recurrent_step(cell, inputs, select(projected, 0, time), states, mask and select(mask, 0, time))
        if len(hidden_states) == 1:  # The second step is measured, since a zero state simplifies the first one.
            _check_unrolled_size([*inputs, projected, mask, *states], new_states, time_steps)
        states = new_states
        hidden_states[time] = states[0]
    return [stack([hidden_states[time] for time in range(time_steps)], 0), *states]


def _check_unrolled_size(step_inputs: Sequence[Value | None], step_outputs: Sequence[Value], time_steps: int) -> None:
    """Refuse a sequence that is too long before building it, by counting the nodes of one step."""
    outside = set(filter(None, step_inputs))
    nodes = time_steps * len(set(ancestors(step_outputs, stop=outside)) - outside)
    require(
        nodes <= MAX_NODES,
        f"the {time_steps} steps of its layer {current_layer()!r} unroll to {nodes} nodes, "
        f"and the limit is {MAX_NODES}",
    )
