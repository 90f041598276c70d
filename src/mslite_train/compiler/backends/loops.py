"""Loops in a `Program`, for the ONNX, TFLite and C backends. `passes/loops.py` describes them in the graph.

While a program is built, a loop's body lies among the other nodes, between a BEGIN and an END node. Only a backend's
`write` takes it out, with `group_loops`. Whatever is the same at each step thereby ends up before the loop.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from mslite_train.compiler.backends.builder import Builder, Emitter
from mslite_train.compiler.backends.program import Node, Tensor
from mslite_train.compiler.ir import Op, Value
from mslite_train.compiler.passes.loops import Loop, loop_begin, loop_end

BEGIN, END = "loop begin", "loop end"


@dataclass(frozen=True)
class LoopNodes:
    """One loop. The lists about states are in one order, and so are those about sequences, and those about results."""

    name: str
    reverse: bool
    body: Sequence[Node]
    initial_states: Sequence[Tensor]
    states: Sequence[Tensor]  # Before a step. The body reads them.
    new_states: Sequence[Tensor]  # After a step. The body computes them.
    final_states: Sequence[Tensor]
    sequences: Sequence[Tensor]
    slices: Sequence[Tensor]  # One step of each sequence. The body reads them.
    step_results: Sequence[Tensor]  # The body computes them.
    result_sequences: Sequence[Tensor]
    backend_inputs: Sequence[Tensor]  # What the backend has added to the inputs of the END node.


def emit_begin(builder: Builder, y: Value, *inputs: Value) -> Tensor:
    loop: Loop = y.attrs["loop"]

    def emit_node() -> list[Tensor]:
        likes = [
            Tensor(x.shape if position < loop.state_count else x.shape[1:], x.dtype, quant_params=x.quant_params)
            for position, x in enumerate(builder[x] for x in inputs)
        ]
        return builder.multi_output_node(BEGIN, inputs, likes, loop=loop)

    return builder.result_of_node(y, emit_node, key=(BEGIN, loop))


def end_node(builder: Builder, y: Value, *backend_inputs: Tensor | Value) -> list[Tensor]:
    """Add the END node for `y`, which is one of its results, and return them all."""
    loop: Loop = y.attrs["loop"]
    likes = []
    for position, x in enumerate(builder[x] for x in y.inputs):
        shape = x.shape if position < loop.state_count else (y.attrs["length"], *x.shape)
        likes.append(Tensor(shape, x.dtype, quant_params=x.quant_params))
    return builder.multi_output_node(END, [*y.inputs, *backend_inputs], likes, loop=loop)


def emit_end(builder: Builder, y: Value, *inputs: Value) -> Tensor:
    return builder.result_of_node(y, lambda: end_node(builder, y), key=(END, y.attrs["loop"]))


EMITTERS: dict[Op, Emitter] = {loop_begin: emit_begin, loop_end: emit_end}


def group_loops(nodes: Iterable[Node]) -> list[Node | LoopNodes]:
    """Return the nodes with each loop as one item, which stands where its END node was."""
    items: list[Node | LoopNodes] = []
    begin_of: dict[Tensor, Node] = {}  # For each tensor of a body.
    bodies: dict[Node, list[Node]] = {}
    for node in nodes:
        begin = next((begin_of[x] for x in node.inputs if x in begin_of), None)
        if node.op == BEGIN:
            bodies[node] = []
            begin_of |= dict.fromkeys(node.outputs, node)
        elif not begin:
            items.append(node)
        elif node.op == END:
            items.append(_loop_nodes(begin, bodies[begin], node))
        else:
            bodies[begin].append(node)
            begin_of |= dict.fromkeys(node.outputs, begin)
    return items


def _loop_nodes(begin: Node, body: Sequence[Node], end: Node) -> LoopNodes:
    loop: Loop = begin.attrs["loop"]
    count = loop.state_count
    return LoopNodes(
        begin.name,
        loop.reverse,
        body,
        initial_states=begin.inputs[:count],
        states=begin.outputs[:count],
        new_states=end.inputs[:count],
        final_states=end.outputs[:count],
        sequences=begin.inputs[count:],
        slices=begin.outputs[count:],
        step_results=end.inputs[count : len(end.outputs)],
        result_sequences=end.outputs[count:],
        backend_inputs=end.inputs[len(end.outputs) :],
    )


def outside_inputs(nodes: Sequence[Node], arguments: Iterable[Tensor]) -> list[Tensor]:
    """Return the computed tensors that the nodes read, but that are neither their own results nor among `arguments`."""
    known = {*arguments, *(y for node in nodes for y in node.outputs)}
    return list(dict.fromkeys(x for node in nodes for x in node.inputs if x.data is None and x not in known))
