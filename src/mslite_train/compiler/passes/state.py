"""State: what a model carries from one call to the next.

In a graph it is a pair of an input and an output. The input's attribute `next` names the output, whose value the input
has in the next call. In the first call it is zero. An export has such pairs behind the model's own inputs and outputs.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import DType, Graph, Role, Shape, Value, ancestors, require, rewrite
from mslite_train.compiler.ir.scopes import current_layer
from mslite_train.compiler.passes.composites import expand_composites

NEXT = "next"


def state_inputs(graph: Graph) -> list[Value]:
    return [x for x in graph.inputs if NEXT in x.attrs]


def own_inputs(graph: Graph) -> list[Value]:
    """Return the inputs that are not state."""
    return [x for x in graph.inputs if NEXT not in x.attrs]


def own_outputs(graph: Graph) -> dict[str, Value]:
    """Return the outputs that are not the next state."""
    next_names = {x.attrs[NEXT] for x in state_inputs(graph)}
    return {name: y for name, y in graph.outputs.items() if name not in next_names}


def with_outputs_changed(graph: Graph, change: Callable[[Graph], Graph]) -> Graph:
    """Apply `change`, which chooses among the graph's own outputs or adds nodes behind them, and keep the state."""
    state = state_inputs(graph)
    if not state:
        return change(graph)
    outputs = change(replace(graph, outputs=own_outputs(graph))).outputs
    outputs = {**outputs, **{x.attrs[NEXT]: graph.outputs[x.attrs[NEXT]] for x in state}}
    used = set(ancestors([*outputs.values(), *state]))
    return replace(graph, inputs=tuple(x for x in graph.inputs if x in used), outputs=outputs)


def with_state_last(graph: Graph) -> Graph:
    """Put the state behind the other inputs and outputs, in one order on both sides."""
    state = state_inputs(graph)
    inputs = (*(x for x in graph.inputs if x not in state), *state)
    next_state = {x.attrs[NEXT]: graph.outputs[x.attrs[NEXT]] for x in state}
    return replace(graph, inputs=inputs, outputs=own_outputs(graph) | next_state)


class NewState:
    """Collects the state that a pass gives a graph."""

    def __init__(self, graph: Graph) -> None:
        self._taken_names = {x.name for x in graph.values()} | graph.outputs.keys()
        self._batch_axes: dict[str, int] = {}
        self._next_values: dict[Value, Value] = {}

    def checked_batch_axis(self, axis: int | None) -> int:
        require(axis is not None, f"its layer {current_layer()!r} needs a state, but has no axis for the samples alone")
        return axis or 0

    def add(self, shape: Shape, dtype: DType, batch_axis: int | None) -> Value:
        """Return a new input, which then needs `set_next`."""
        names = (f"state_{number}" for number in itertools.count())
        name = next(name for name in names if self._taken_names.isdisjoint((name, f"next_{name}")))
        self._taken_names.add(name)
        self._batch_axes |= dict.fromkeys((name, f"next_{name}"), self.checked_batch_axis(batch_axis))
        return Value(shape, dtype, Role.INPUT, name, attrs={NEXT: f"next_{name}"})

    def set_next(self, state: Value, value: Value) -> None:
        self._next_values[state] = value

    def recurrent_layer(self, cell: ops.Cell, inputs: ops.RecurrentInputs, batch_axis: int | None = 0) -> list[Value]:
        """Return the results of a layer that goes on where its last call ended.

        The state starts as zeros, so it holds the difference from the layer's own initial state.
        """
        initial = [inputs.hidden, inputs.cell_state][: cell.state_count]
        states = [self.add((inputs.x.shape[1], inputs.units), inputs.x.dtype, batch_axis) for _ in initial]
        current = [state + first if first else state for state, first in zip(states, initial, strict=True)]
        cell_state = current[1] if cell.state_count > 1 else None
        results = ops.recurrent_layer(cell, inputs._replace(hidden=current[0], cell_state=cell_state))
        for state, first, last in zip(states, initial, results[1:], strict=True):
            self.set_next(state, last - first if first else last)
        return results

    def added_to(self, graph: Graph) -> Graph:
        return replace(
            graph,
            inputs=(*graph.inputs, *self._next_values),
            outputs={**graph.outputs, **{x.attrs[NEXT]: y for x, y in self._next_values.items()}},
            batch_axes={**graph.batch_axes, **self._batch_axes},
        )


def with_recurrent_state(graph: Graph) -> Graph:
    """Make each recurrent layer keep its states from call to call."""
    state = NewState(graph)

    def expand(y: Value, inputs: Sequence[Value]) -> Sequence[Value] | None:
        return state.recurrent_layer(ops.cell_of(y), ops.RecurrentInputs.of(inputs)) if y.op is ops.recurrent else None

    return state.added_to(expand_composites(graph, expand))


def _zeros_for(state: Collection[Value]) -> dict[Value, Value]:
    return {x: ops.full(x.shape, 0, x.dtype) for x in state}


def _with_ports(graph: Graph, inputs: Sequence[Value], outputs: Mapping[str, Value]) -> Graph:
    used = set(ancestors(outputs.values()))
    inputs = [x for x in inputs if x in used or NEXT in x.attrs]
    names = {x.name for x in inputs} | outputs.keys()
    batch_axes = {name: axis for name, axis in graph.batch_axes.items() if name in names}
    return replace(graph, inputs=tuple(inputs), outputs=outputs, batch_axes=batch_axes)


def with_zeros_for(graph: Graph, state: Collection[Value]) -> Graph:
    """Return the graph without that part of its state, which is zero as in the first call."""
    if not state:
        return graph
    next_names = {x.attrs[NEXT] for x in state}
    outputs = {name: y for name, y in graph.outputs.items() if name not in next_names}
    outputs = dict(rewrite(replace(graph, outputs=outputs), given=_zeros_for(state)).outputs)
    return _with_ports(graph, [x for x in graph.inputs if x not in state], outputs)


def first_call(graph: Graph) -> Graph:
    """Return the graph without state that computes the first call."""
    return with_zeros_for(graph, state_inputs(graph))


def over_calls(graph: Graph, count: int, time_axes: Mapping[str, int]) -> Graph:
    """Return the graph without state that computes the first `count` calls.

    Each output gets an axis for the calls behind its batch axis. So does each input that has a batch axis, unless it
    has the calls' frames one after the other along its entry in `time_axes`. All calls share the other inputs.
    """
    state = state_inputs(graph)
    sequences = {x: _sequence_input(graph, x, count, time_axes) for x in graph.inputs if x not in state}
    current = _zeros_for(state)
    calls = []
    for index in range(count):
        frames = {x: _part_for_call(x, sequence, index, graph, time_axes) for x, sequence in sequences.items()}
        calls.append(rewrite(graph, given=frames | current).outputs)
        current = {x: calls[-1][x.attrs[NEXT]] for x in state}
    outputs = {
        name: ops.stack([call[name] for call in calls], graph.batch_axes.get(name, -1) + 1)
        for name in own_outputs(graph)
    }
    return _with_ports(graph, list(sequences.values()), outputs)


def _sequence_input(graph: Graph, x: Value, count: int, time_axes: Mapping[str, int]) -> Value:
    if (axis := time_axes.get(x.name)) is not None:
        return replace(x, shape=ops.with_sizes(x.shape, [axis], [count * x.shape[axis]]))
    if x.name not in graph.batch_axes or time_axes:
        return x
    axis = graph.batch_axes[x.name] + 1
    return replace(x, shape=(*x.shape[:axis], count, *x.shape[axis:]))


def _part_for_call(x: Value, sequence: Value, index: int, graph: Graph, time_axes: Mapping[str, int]) -> Value:
    if (axis := time_axes.get(x.name)) is not None:
        return ops.narrow(sequence, axis, index * x.shape[axis], x.shape[axis])
    return x if sequence is x else ops.select(sequence, graph.batch_axes[x.name] + 1, index)


def with_float_state(graph: Graph) -> Graph:
    """Return a quantized graph whose state goes in and out as floats.

    An app can then start it as zeros and pass it back as it is, and a loop's states are never rounded. Unlike
    `rewrite`, this keeps the values' quantization parameters.
    """
    floats = {x: replace(x, quant_params=None) for x in state_inputs(graph) if x.quant_params}
    next_names = graph.outputs.keys() - own_outputs(graph).keys()
    if not floats and not any(graph.outputs[name].quant_params for name in next_names):
        return graph
    copies: dict[Value, Value] = {}
    for y in graph.values():
        if y in floats:
            copies[y] = replace(ops.convert(floats[y]), quant_params=y.quant_params)
        elif y.op is ops.convert and y.inputs[0] in floats:
            copies[y] = replace(y, inputs=(floats[y.inputs[0]],)) if y.quant_params else floats[y.inputs[0]]
        else:
            copies[y] = replace(y, inputs=tuple(copies[x] for x in y.inputs)) if y.op else y
    outputs = {name: _as_float(copies[y]) if name in next_names else copies[y] for name, y in graph.outputs.items()}
    return replace(graph, inputs=tuple(floats.get(x, x) for x in graph.inputs), outputs=outputs)


def _as_float(y: Value) -> Value:
    if not y.quant_params:
        return y
    return y.inputs[0] if y.op is ops.convert and not y.inputs[0].quant_params else ops.convert(y)
