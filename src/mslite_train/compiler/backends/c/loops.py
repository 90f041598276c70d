"""Turns each loop of a `Program` into a C `for` over the time steps t, with its states in the arena.

The body's nodes stay in the list, between a FOR and an END_FOR node. Further nodes copy a step out of each sequence, a
step's results into their sequences, and the new states over the old ones.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from mslite_train.compiler.backends.c.text import loop
from mslite_train.compiler.backends.loops import LoopNodes, group_loops, outside_inputs
from mslite_train.compiler.backends.program import Node, Program, Tensor

# FOR has the statement's head as its attribute `head`. Its outputs and END_FOR's inputs keep their memory all along.
FOR, END_FOR = "for", "end for"


def with_for_nodes(program: Program) -> Program:
    nodes: list[Node] = []
    for item in group_loops(program.nodes):
        nodes += [item] if isinstance(item, Node) else _loop_as_nodes(item)
    return replace(program, nodes=nodes)


def _copy_text(x: Tensor) -> str:
    return loop("i", math.prod(x.shape), "y[i] = a[i];")


def _loop_as_nodes(nodes: LoopNodes) -> Iterator[Node]:
    """The attribute `time_strides` says how far each of a node's pointers advances at each step."""
    for initial, state in zip(nodes.initial_states, nodes.states, strict=True):
        yield Node(_copy_text(state), [initial], [state], name=nodes.name)

    length = nodes.sequences[0].shape[0]
    counting = f"t = {length - 1}; t >= 0; t--" if nodes.reverse else f"t = 0; t < {length}; t++"
    unfilled = [replace(x) for x in nodes.result_sequences]
    yield Node(FOR, [], unfilled, {"head": f"for (int32_t {counting})"})

    body = [
        Node(_copy_text(step), [sequence], [step], {"time_strides": (math.prod(step.shape), 0)})
        for sequence, step in zip(nodes.sequences, nodes.slices, strict=True)
    ]
    body += nodes.body
    for step, memory, sequence in zip(nodes.step_results, unfilled, nodes.result_sequences, strict=True):
        attrs = {"continues": True, "time_strides": (0, math.prod(step.shape))}
        body.append(Node(_copy_text(step), [step, memory], [sequence], attrs))
    for new, old, final in zip(nodes.new_states, nodes.states, nodes.final_states, strict=True):
        body.append(Node(_copy_text(new), [new, old], [final], {"continues": True}))
    yield from body
    yield Node(END_FOR, [*outside_inputs(body, ()), *nodes.final_states, *nodes.result_sequences], [])
