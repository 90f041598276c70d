"""Loops over time, which is how an export computes a recurrent layer that its format has no operator for.

A loop's body is part of the graph: it is all that lies between the results of a `loop_begin` node and the inputs of its
`loop_end` node. So the passes that fold, fuse and quantize treat one step as they treat any other nodes, and all steps
share the outcome. Whatever else the body reads, such as weights, is the same at each step.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import DType, Graph, Op, Shape, Value, rebuild, rewrite, scope
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.passes.composites import decomposition, expand_composites


@dataclass(frozen=True, eq=False)
class Loop:
    """Ties a `loop_begin` to its `loop_end`. A loop in `reverse` starts at the last step, but keeps the time order."""

    state_count: int
    reverse: bool


def _infer_begin(*inputs: Value, loop: Loop, of: int) -> tuple[Shape, DType]:
    x = inputs[of]
    return x.shape if of < loop.state_count else x.shape[1:], x.dtype


def _infer_end(*inputs: Value, loop: Loop, length: int, of: int) -> tuple[Shape, DType]:
    x = inputs[of]
    return x.shape if of < loop.state_count else (length, *x.shape), x.dtype


# It takes the initial states and then sequences, with time first. It gives the states before a step, and that step of
# each sequence.
loop_begin = Op("loop_begin", _infer_begin, None)
# It takes the states after a step, and then its results. It gives the last states, and a sequence of each result.
loop_end = Op("loop_end", _infer_end, None)

# The body of a loop. It takes the states and one step of each sequence, and returns the new states and the results.
Step = Callable[[list[Value], list[Value]], tuple[list[Value], list[Value]]]


def scan(
    step: Step, states: Sequence[Value], sequences: Sequence[Value], *, reverse: bool
) -> tuple[list[Value], list[Value]]:
    """Build a loop over the first axis of `sequences`. Return its last states, and a sequence of each result."""
    count = len(states)
    loop = Loop(count, reverse)
    inputs = [*states, *sequences]
    arguments = [loop_begin(*inputs, loop=loop, of=position) for position in range(len(inputs))]
    new_states, step_results = step(arguments[:count], arguments[count:])
    outputs = [*new_states, *step_results]
    length = sequences[0].shape[0]
    results = [loop_end(*outputs, loop=loop, length=length, of=position) for position in range(len(outputs))]
    return results[:count], results[count:]


def is_state(y: Value) -> bool:
    """Whether `y`, a result of `loop_begin` or `loop_end`, is a state."""
    return bool(y.attrs["of"] < y.attrs["loop"].state_count)


def recurrent_loop(cell: ops.Cell, inputs: ops.RecurrentInputs) -> list[Value]:
    """Return the results of a recurrent layer, as a loop. Each step projects its own input, to save memory."""
    if inputs.lengths:
        return ops.with_lengths_as_mask(recurrent_loop, cell, inputs)

    def step(states: list[Value], slices: list[Value]) -> tuple[list[Value], list[Value]]:
        mask = slices[1] > 0 if inputs.mask else None
        new_states = ops.recurrent_step(cell, inputs, ops.project_input(inputs, slices[0]), states, mask)
        return new_states, new_states[:1]

    # TensorFlow Lite Micro cannot take a step out of a sequence of booleans.
    sequences = [inputs.x, ops.as_float(inputs.mask)] if inputs.mask else [inputs.x]
    states, hidden_sequence = scan(step, ops.initial_states(cell, inputs), sequences, reverse=cell.reverse)
    return [*hidden_sequence, *states]


def with_recurrent_loops(
    graph: Graph, layer: Callable[[ops.Cell, ops.RecurrentInputs], list[Value]] = recurrent_loop
) -> Graph:
    """Replace each recurrent layer by what `layer` builds. A loop then collects only the sequences that are read."""

    def expand(y: Value, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if y.op is not ops.recurrent:
            return None
        layer_inputs = ops.RecurrentInputs.of(inputs)
        if not (y.depends_on_inputs or is_dynamic(layer_inputs.x.shape)):  # It folds to a constant.
            return decomposition(y, inputs)
        return layer(ops.cell_of(y), layer_inputs)

    graph = expand_composites(graph, expand)
    with_sequences = {y.attrs["loop"] for y in graph.values() if y.op is loop_end and not is_state(y)}

    def drop_step_results(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not loop_end or y.attrs["loop"] in with_sequences:
            return None
        return rebuild(y, inputs[: y.attrs["loop"].state_count])

    return rewrite(graph, drop_step_results)


def with_loops_unrolled(graph: Graph) -> Graph:
    """Repeat each body for all its steps, whose number must be static. Values keep their quantization parameters.

    An output that lies within a body becomes the sequence of its values at all steps.
    """
    order = graph.values()
    if not any(y.op is loop_end for y in order):
        return graph
    loop_of: dict[Value, Loop] = {}
    bodies: dict[Loop, list[Value]] = defaultdict(list)
    steps_of: dict[Loop, list[dict[Value, Value]]] = {}
    copies: dict[Value, Value] = {}

    def sequence_of(x: Value) -> Value:
        return ops.stack([step[x] for step in steps_of[loop_of[x]]], 0)

    for y in order:
        loop = y.attrs["loop"] if y.op is loop_begin else next((loop_of[x] for x in y.inputs if x in loop_of), None)
        if not loop:
            copies[y] = replace(y, inputs=tuple(copies[x] for x in y.inputs)) if y.op else y
        elif y.op is not loop_end:
            loop_of[y] = loop
            bodies[loop].append(y)
        else:
            with scope(y.layer):
                if loop not in steps_of:
                    steps_of[loop] = _copies_by_step(bodies[loop], y, copies)
                x = y.inputs[y.attrs["of"]]
                result = steps_of[loop][0 if loop.reverse else -1][x] if is_state(y) else sequence_of(x)
            copies[y] = _quantized_like(result, y)
    outputs = {name: sequence_of(y) if y in loop_of else copies[y] for name, y in graph.outputs.items()}
    return replace(graph, outputs=outputs)


def _quantized_like(x: Value, model: Value) -> Value:
    return x if x.quant_params == model.quant_params else replace(x, quant_params=model.quant_params)


def _copies_by_step(body: Sequence[Value], end: Value, outside: dict[Value, Value]) -> list[dict[Value, Value]]:
    """Return the copies of the body's values for each step, in the order of time. `outside` has those of all others."""
    loop: Loop = end.attrs["loop"]
    begin_inputs = [outside[x] for x in body[0].inputs]
    states = begin_inputs[: loop.state_count]
    times = range(end.attrs["length"])
    steps = {}
    for time in reversed(times) if loop.reverse else times:
        copies: dict[Value, Value] = {}
        for y in body:
            if y.op is not loop_begin:
                copies[y] = replace(y, inputs=tuple(copies.get(x) or outside[x] for x in y.inputs), name="")
            elif is_state(y):
                copies[y] = states[y.attrs["of"]]
            else:
                copies[y] = _quantized_like(ops.select(begin_inputs[y.attrs["of"]], 0, time), y)
        states = [copies[x] for x in end.inputs[: loop.state_count]]
        steps[time] = copies
    return [steps[time] for time in times]
