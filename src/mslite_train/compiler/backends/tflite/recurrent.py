"""Writes a loop, and so a recurrent layer, as a WHILE node with a subgraph for its condition and one for its body.

UNIDIRECTIONAL_SEQUENCE_LSTM is only for a source that has it: see `state.py`. Its states are variable tensors, which no
other operator can reset or resize: a second call starts from the first one's states, and another batch size fails.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mslite_train.compiler.backends import loops
from mslite_train.compiler.backends.builder import Builder, Emitter
from mslite_train.compiler.backends.program import Node, Program, Tensor, constant_tensor
from mslite_train.compiler.ir import BOOL, INT, Op, Value
from mslite_train.compiler.passes.loops import loop_end


def _emit_end(builder: Builder, y: Value, *inputs: Value) -> Tensor:
    """Give the END node what has dynamic sizes: the length, and two tensors for each of a step's results.

    Those are the sequence that it is written into, and the result itself as a sequence of one step.
    """
    loop, length = y.attrs["loop"], y.attrs["length"]

    def emit_node() -> list[Tensor]:
        backend_inputs = [constant_tensor(length, INT)]
        for x in (builder[result] for result in inputs[loop.state_count :]):
            zero = constant_tensor(np.zeros((1,) * (len(x.shape) + 1)), x.dtype, x.quant_params)
            for op, source, shape in ("BROADCAST_TO", zero, (length, *x.shape)), ("RESHAPE", x, (1, *x.shape)):
                like = replace(x, shape=shape)
                backend_inputs.append(builder.node(op, source, constant_tensor(shape, INT), like=like))
        return loops.end_node(builder, y, *backend_inputs)

    return builder.result_of_node(y, emit_node, key=(loops.END, loop))


EMITTERS: dict[Op, Emitter] = loops.EMITTERS | {loop_end: _emit_end}


def subgraphs_of(program: Program) -> list[Program]:
    """Return the file's subgraphs: the model with a WHILE node for each loop, then the conditions and the bodies."""
    dequantizers = {
        node.outputs[0]: node for node in program.nodes if node.op == "DEQUANTIZE" and node.inputs[0].data is not None
    }
    nodes: list[Node] = []
    subgraphs: list[Program] = []
    for item in loops.group_loops(program.nodes):
        nodes.append(item if isinstance(item, Node) else _while_node(item, dequantizers, subgraphs))
    return [replace(program, nodes=nodes).pruned(), *subgraphs]


def _like(x: Tensor) -> Tensor:
    return Tensor(x.shape, x.dtype, quant_params=x.quant_params, labels=x.labels)


def _while_node(loop: loops.LoopNodes, dequantizers: Mapping[Tensor, Node], subgraphs: list[Program]) -> Node:
    """Return the node for `loop`, and append its two subgraphs, which are numbered from 1, to `subgraphs`.

    The node and both subgraphs take a counter, the states, the result sequences so far, and then what never changes.
    The counter goes from 0 up to the length, or from there down to 0.
    """
    length, *for_results = loop.backend_inputs
    empty_sequences, one_step_sequences = for_results[::2], for_results[1::2]
    zero = constant_tensor(0, INT)
    counter, next_counter = Tensor((), INT), Tensor((), INT)
    time = next_counter if loop.reverse else counter

    # Weights are dequantized within the body, since every step would copy them if they were passed in.
    nodes = [dequantizers[x] for x in loops.outside_inputs(loop.body, ()) if x in dequantizers]
    nodes.append(Node("ADD", [counter, constant_tensor(-1 if loop.reverse else 1, INT)], [next_counter]))
    nodes += [Node("GATHER", [x, time], [step]) for x, step in zip(loop.sequences, loop.slices, strict=True)]
    nodes += loop.body
    sequences_before, sequences_after = ([_like(x) for x in loop.result_sequences] for _ in range(2))
    for before, step, after in zip(sequences_before, one_step_sequences, sequences_after, strict=True):
        start = Tensor((len(step.shape),), INT)
        nodes.append(Node("MUL", [time, constant_tensor(np.arange(len(step.shape)) == 0, INT)], [start]))
        nodes.append(Node("DYNAMIC_UPDATE_SLICE", [before, step, start], [after]))

    goes_on = Tensor((), BOOL)
    comparison = Node("LESS", [zero, counter] if loop.reverse else [counter, length], [goes_on])
    changing = [counter, *loop.states, *sequences_before]
    unchanging = loops.outside_inputs([*nodes, comparison], changing)
    subgraphs.append(Program([*changing, *unchanging], [goes_on], [comparison]))
    subgraphs.append(
        Program([*changing, *unchanging], [next_counter, *loop.new_states, *sequences_after, *unchanging], nodes)
    )
    inputs = [length if loop.reverse else zero, *loop.initial_states, *empty_sequences, *unchanging]
    outputs = [_like(counter), *loop.final_states, *loop.result_sequences, *map(_like, unchanging)]
    return Node("WHILE", inputs, outputs, {"condition": len(subgraphs) - 1, "body": len(subgraphs)}, loop.name)
