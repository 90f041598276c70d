"""Estimates the memory that a run adds on the official library, which has no function to ask."""

from __future__ import annotations

import math

from mslite_train.capi.model import MemoryUse
from mslite_train.formats.msfile.roles import CONVOLUTIONS
from mslite_train.formats.msfile.shapes import infer_shapes
from mslite_train.formats.msfile.sizes import SizeChoice
from mslite_train.runtime.model_file import ModelFile

_FLOAT_BYTES = 4
_ALLOWANCE_BYTES = 2 * 2**20  # For small buffers, and the pages of code that a first run reads.
_GAP_SHARE = 0.1  # For the gaps between tensors, and the kernels' own tables.
_MATMULS = ("MatMulFusion", "FullConnection")


def estimate_memory(file: ModelFile, sized: SizeChoice | None, *, train: bool) -> MemoryUse:
    """The arena is the most that is alive at once as the nodes run in order, which no run can do without."""
    graph = file.at_sizes(file.graph, sized)
    nodes = graph.nodes if train else graph.ancestors(file.roles.predictions)
    sizes = [_FLOAT_BYTES * math.prod(value.shape or ()) for value in infer_shapes(graph)]
    last_uses = {index: node for node in nodes for index in (*node.inputs, *node.outputs)}
    computed = {index for node in nodes for index in node.outputs}
    alive = peak = workspace = 0
    for node in nodes:
        alive += sum(sizes[index] for index in node.outputs)
        peak = max(peak, alive)
        alive -= sum(sizes[index] for index in computed & {*node.inputs, *node.outputs} if last_uses[index] is node)
        if node.op in _MATMULS:  # The kernel packs both operands.
            workspace = max(workspace, sizes[node.inputs[0]] + sizes[node.inputs[1]])
        elif node.op in CONVOLUTIONS:
            workspace = max(workspace, sizes[node.inputs[1]])
    return MemoryUse(peak, workspace + int(_GAP_SHARE * peak), _ALLOWANCE_BYTES)
