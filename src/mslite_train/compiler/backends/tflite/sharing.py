"""Keeps LiteRT from overwriting a tensor that is still needed.

LiteRT lets a reshape share its input's memory, and lets arithmetic work in place. Before it works in place, it counts
the readers of the first and the last tensor that share the memory, but not those of the tensors in between.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mslite_train.compiler.backends.program import Node, Program, Tensor

_IN_PLACE = ("ADD", "SUB", "MUL", "DIV", "SOFTMAX")


def _with_single_reshapes(program: Program) -> Program:
    """Make each reshape of a reshape read the original tensor, so that no chain has one in between."""
    sources: dict[Tensor, Tensor] = {}
    nodes = []
    for node in program.nodes:
        if node.op == "RESHAPE":
            source = sources.get(node.inputs[0], node.inputs[0])
            sources[node.outputs[0]] = source
            node = replace(node, inputs=[source, node.inputs[1]])
        nodes.append(node)
    return replace(program, nodes=nodes).pruned()


def with_safe_memory_sharing(program: Program) -> Program:
    """Return the program with a copy before each node that would overwrite what another node still has to read."""
    program = _with_single_reshapes(program)
    reader_counts = Counter([*program.outputs, *(x for node in program.nodes for x in node.inputs)])
    producers = {node.outputs[0]: node for node in program.nodes}

    def is_unsafe_to_overwrite(x: Tensor) -> bool:
        """Whether `x` is a reshape of a tensor that has other readers and may have been computed in place."""
        if x not in producers or producers[x].op != "RESHAPE":
            return False
        if not x.shape:  # CONCATENATION cannot copy a scalar.
            return False
        if reader_counts[x] != 1:  # LiteRT counts these readers itself.
            return False
        source = producers[x].inputs[0]
        return reader_counts[source] > 1 and source in producers and producers[source].op in _IN_PLACE

    nodes = []
    for node in program.nodes:
        inputs = list(node.inputs)
        for position, x in enumerate(node.inputs):
            if node.op in _IN_PLACE and is_unsafe_to_overwrite(x):
                inputs[position] = replace(x, name="")
                nodes.append(Node("CONCATENATION", [x], [inputs[position]]))  # With one input, it is a copy.
        nodes.append(replace(node, inputs=inputs))
    return replace(program, nodes=nodes)
