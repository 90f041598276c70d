"""Puts low-rank adapters beside dense layers, and merges them into those."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container
from fnmatch import fnmatchcase

import numpy as np

from mslite_train import ops
from mslite_train.arguments import listing
from mslite_train.errors import InputError
from mslite_train.ir import FLOAT, Graph, Role, Value, constant, need, rebuilt, rewrite
from mslite_train.lora import DOWN, UP, LoRA
from mslite_train.msfile.manifest import Adapters
from mslite_train.passes.adapter_targets import layer_name, weight_of


def _parameter_in(x: Value) -> Value | None:
    while x.op in (ops.reshape, ops.transpose):
        x = x.inputs[0]
    return x if x.role is Role.PARAMETER else None


def _weight_of(y: Value) -> Value | None:
    """If it is a dense layer's product."""
    is_dense = y.op is ops.matmul and y.inputs[0].varies and y.inputs[1].rank == 2
    return _parameter_in(y.inputs[1]) if is_dense else None


def tied_weights(graph: Graph) -> set[str]:
    """Those that are an embedding and a dense layer's weight at once."""
    tables = {_parameter_in(y.inputs[0]) for y in graph.values() if y.op is ops.take}
    return {x.name for x in map(_weight_of, graph.values()) if x and x in tables}


def _layer_name(y: Value, weight: Value, tied: Container[str]) -> str:
    """PyTorch's older exporter numbers a weight, or names a tied one for its embedding. Its node has the path."""
    if (weight.name.startswith("onnx::") or weight.name in tied) and "/" in y.layer:
        steps = itertools.pairwise([*y.layer.split("/")[:-1], ""])
        return ".".join(step for step, following in steps if not following.startswith(f"{step}."))
    return weight.name.removesuffix(".weight").removesuffix("/kernel")


def _targeted(layers: dict[Value, str], patterns: tuple[str, ...]) -> set[str]:
    known, chosen = dict.fromkeys(layers.values()), set[str]()
    for pattern in patterns:
        found = {name for name in known if fnmatchcase(name, pattern) or f".{name}".endswith(f".{pattern}")}
        if not found:
            there = listing(known, 1000) or "none"
            raise InputError(f"The pattern {pattern!r} in targets matches no dense layer. The layers are {there}.")
        chosen |= found
    return chosen


def with_adapters(graph: Graph, lora: LoRA, spared: Container[str]) -> tuple[Graph, dict[str, str]]:
    """Also gives the name of each adapted layer's weight, by the layer's. The `spared` weights train as they are."""
    weights = {y: x for y in graph.values() if (x := _weight_of(y)) and x.name not in spared}
    tied = tied_weights(graph)
    layers = {y: _layer_name(y, x, tied) for y, x in weights.items()}
    chosen, taken = _targeted(layers, tuple(lora.targets or "*")), graph.constants(Role.PARAMETER)
    random, pairs, adapted = np.random.default_rng(0), dict[str, tuple[Value, Value]](), dict[str, str]()

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if (name := layers.get(y, "")) not in chosen:
            return None
        (flip_x, flip_weights), x = y.attrs["flips"], inputs[0]
        depth, width = inputs[1].shape[:: -1 if flip_weights else 1]
        need(name + DOWN not in taken, f"its layer {name!r} has an adapter already")
        need(adapted.setdefault(name, weights[y].name) == weights[y].name, f"two of its layers are named {name!r}")
        if name not in pairs:
            drawn = random.uniform(-1, 1, (lora.rank, depth)) / math.sqrt(depth)
            starts = (DOWN, drawn), (UP, np.zeros((width, lora.rank)))
            down, up = (constant(name + end, data.astype(FLOAT), Role.PARAMETER) for end, data in starts)
            pairs[name] = down, up
        narrow = ops.product(ops.dropout(x, keep=1 - lora.dropout), pairs[name][0], flip_a=flip_x, flip_b=True)
        return rebuilt(y, inputs) + ops.product(narrow * (lora.alpha / lora.rank), pairs[name][1], flip_b=True)

    return rewrite(graph, rule), adapted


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
        narrow = ops.product(ops.dropout(x, keep=1 - adapters.dropout), pairs[name][0], flip_a=flip_x, flip_b=True)
        return rebuilt(y, inputs) + ops.product(narrow * scale, pairs[name][1], flip_b=True)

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
        change = ops.product(up * scale, narrow.inputs[1])
        change = change if base.attrs["flips"][1] else ops.permute(change, (1, 0))
        return rebuilt(base, (base.inputs[0], base.inputs[1] + change))

    return rewrite(graph, rule)
