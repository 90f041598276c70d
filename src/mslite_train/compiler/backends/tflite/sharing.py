"""Keeps LiteRT from writing over a tensor that is still needed.

It lets a reshape share its input's memory, and arithmetic work in place. Before the latter it counts the readers of the
first and the last tensor that share the memory, but not of those between.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mslite_train.compiler.backends.program import Node, Program, Tensor

_IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX")


def _with_single_reshapes(program: Program) -> Program:
    sources, nodes = dict[Tensor, Tensor](), []
    for node in program.nodes:
        if node.op == "RESHAPE":
            sources[node.outputs[0]] = source = sources.get(node.inputs[0], node.inputs[0])
            node = replace(node, inputs=[source, node.inputs[1]])
        nodes.append(node)
    return replace(program, nodes=nodes).pruned()


def safely_shared(program: Program) -> Program:
    program = _with_single_reshapes(program)
    readers = Counter([*program.outputs, *(x for node in program.nodes for x in node.inputs)])
    makers, nodes = {node.outputs[0]: node for node in program.nodes}, list[Node]()

    def guarded(x: Tensor) -> Tensor:
        source = view.inputs[0] if (view := makers.get(x)) and view.op == "RESHAPE" and x.shape else None
        if not (source and readers[x] == 1 < readers[source] and source in makers and makers[source].op in _IN_PLACE):
            return x
        nodes.append(Node("CONCATENATION", [x], [copy := replace(x, name="")]))
        return copy

    for node in program.nodes:
        nodes.append(replace(node, inputs=[*map(guarded, node.inputs)]) if node.op in _IN_PLACE else node)
    return replace(program, nodes=nodes)
