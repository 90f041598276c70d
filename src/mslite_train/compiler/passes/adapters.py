"""Adds LoRA adapters to dense layers for training, and merges them into the weights for an export.

With an adapter, `x @ W.T` becomes `x @ W.T + (dropout(x) @ A.T * alpha / rank) @ B.T`. `A` is the down projection, and
`B` the up projection. Merging turns that into `x @ (W + alpha / rank * B @ A).T`.
"""

from __future__ import annotations

import math

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Graph, Role, Value, constant, rebuild, rewrite
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.compiler.passes.adapter_targets import dense_weight_of, layer_name, with_recurrent_matmuls
from mslite_train.formats.msfile.manifest import Adapters


def with_lora(graph: Graph, adapters: Adapters) -> Graph:
    """Add an adapter to each of `adapters.layers`. `B` starts as zeros, so the outputs do not change at first."""
    random = np.random.default_rng(0)
    matrices: dict[str, tuple[Value, Value]] = {}  # By layer. One that is called twice has one adapter.

    def new_matrices(layer: str, in_features: int, out_features: int) -> tuple[Value, Value]:
        down = random.uniform(-1, 1, (adapters.rank, in_features)) / math.sqrt(in_features)
        up = np.zeros((out_features, adapters.rank), FLOAT)
        return constant(layer + LORA_A_SUFFIX, down, Role.PARAMETER), constant(
            layer + LORA_B_SUFFIX, up, Role.PARAMETER
        )

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        parameter = dense_weight_of(y)
        if parameter is None:
            return None
        layer = layer_name(y, parameter, adapters.tied)
        if adapters.layers.get(layer) != parameter.name:
            return None
        x, weight = inputs
        x_is_transposed, weight_is_transposed = y.attrs["flips"]
        if layer not in matrices:
            in_features, out_features = weight.shape[::-1] if weight_is_transposed else weight.shape
            matrices[layer] = new_matrices(layer, in_features, out_features)
        down, up = matrices[layer]
        hidden = ops.numpy_matmul(ops.dropout(x, keep=1 - adapters.dropout), down, flip_a=x_is_transposed, flip_b=True)
        return rebuild(y, inputs) + ops.numpy_matmul(hidden * (adapters.alpha / adapters.rank), up, flip_b=True)

    return rewrite(with_recurrent_matmuls(graph, set(adapters.layers.values())), rule)


def with_adapters_merged(graph: Graph) -> Graph:
    """Add each adapter to its layer's weight. Dropout must be gone, and the sums are left to constant folding."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.add or any(x.op is not ops.matmul for x in inputs):
            return None
        base, adapter = inputs
        x, weight = base.inputs
        hidden, up = adapter.inputs
        if not up.name.endswith(LORA_B_SUFFIX):
            return None
        hidden, scale = hidden.inputs if hidden.op is ops.multiply else (hidden, 1)
        if hidden.op is not ops.matmul or hidden.inputs[0] is not x:
            return None
        down = hidden.inputs[1]
        delta = ops.numpy_matmul(up * scale, down)
        if not base.attrs["flips"][1]:
            delta = ops.permute(delta, (1, 0))
        return rebuild(base, (x, weight + delta))

    return rewrite(graph, rule)
