"""Puts low-rank adapters beside dense layers, and merges them into those."""

from __future__ import annotations

import math

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Graph, Role, Value, constant, rebuilt, rewrite
from mslite_train.compiler.lora import DOWN, UP
from mslite_train.compiler.passes.adapter_targets import layer_name, weight_of
from mslite_train.formats.msfile.manifest import Adapters


def with_lora(graph: Graph, adapters: Adapters) -> Graph:
    random, pairs = np.random.default_rng(0), dict[str, tuple[Value, Value]]()
    rank, scale = adapters.rank, adapters.alpha / adapters.rank

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        weight = weight_of(y)
        if weight is None:
            return None
        name = layer_name(y, weight, adapters.tied)
        if adapters.layers.get(name) != weight.name:
            return None
        (flip_x, flip_weights), x = y.attrs["flips"], inputs[0]
        depth, width = inputs[1].shape[:: -1 if flip_weights else 1]
        if name not in pairs:
            drawn = random.uniform(-1, 1, (rank, depth)) / math.sqrt(depth)
            starts = (DOWN, drawn), (UP, np.zeros((width, rank)))
            down, up = (constant(name + end, data.astype(FLOAT), Role.PARAMETER) for end, data in starts)
            pairs[name] = down, up
        narrow = ops.numpy_matmul(ops.dropout(x, keep=1 - adapters.dropout), pairs[name][0], flip_a=flip_x, flip_b=True)
        return rebuilt(y, inputs) + ops.numpy_matmul(narrow * scale, pairs[name][1], flip_b=True)

    return rewrite(graph, rule)


def with_adapters_merged(graph: Graph) -> Graph:
    """For a graph without dropout. The sums are left to constant folding."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.add or {x.op for x in inputs} != {ops.matmul} or not inputs[1].inputs[1].name.endswith(UP):
            return None
        base, (narrow, up) = inputs[0], inputs[1].inputs
        narrow, scale = narrow.inputs if narrow.op is ops.multiply else (narrow, 1)
        if narrow.op is not ops.matmul or narrow.inputs[0] is not base.inputs[0]:
            return None
        change = ops.numpy_matmul(up * scale, narrow.inputs[1])
        change = change if base.attrs["flips"][1] else ops.permute(change, (1, 0))
        return rebuilt(base, (base.inputs[0], base.inputs[1] + change))

    return rewrite(graph, rule)
