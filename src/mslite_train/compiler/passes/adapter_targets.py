"""Chooses the dense layers that get adapters, and notes what peft would make of them and of the other weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from mslite_train.arguments import listing
from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, require
from mslite_train.compiler.lora import ALL_LINEAR, DOWN, LoRA, Modules, module_of_trace
from mslite_train.compiler.passes.parameters import matching
from mslite_train.errors import InputError
from mslite_train.formats.msfile.manifest import Adapters

_LATER_CALL = re.compile(r"_\d+$")  # PyTorch's older exporter calls a module "fc_1" the second time.
# What `get_output_embeddings` returns in the models of transformers.
_OUTPUT_EMBEDDING = re.compile(
    r"(.*\.)?(lm_head(\.decoder|\.out_proj)?|(predictions|mlm_score)\.decoder|pred_layer\.proj|generator_lm_head"
    r"|embed_out|vocab_projector|output_projection)|proj_out|decoder"
)
_ATTENTION_WEIGHTS = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"


def _parameter_in(x: Value) -> Value | None:
    while x.op in (ops.reshape, ops.transpose):
        x = x.inputs[0]
    return x if x.role is Role.PARAMETER else None


def weight_of(y: Value) -> Value | None:
    """If it is a dense layer's matmul."""
    is_dense = y.op is ops.matmul and y.inputs[0].depends_on_inputs and y.inputs[1].rank == 2
    return _parameter_in(y.inputs[1]) if is_dense else None


def tied_weights(graph: Graph) -> set[str]:
    """Those that are an embedding and a dense layer's weight at once."""
    tables = {_parameter_in(y.inputs[0]) for y in graph.values() if y.op is ops.take}
    return {x.name for x in map(weight_of, graph.values()) if x and x in tables}


def layer_name(y: Value, weight: Value, tied: Container[str]) -> str:
    """PyTorch's older exporter numbers a weight, or names a tied one for its embedding. Its node has the path."""
    if (weight.name.startswith("onnx::") or weight.name in tied) and "/" in y.layer:
        return module_of_trace(y.layer)
    return weight.name.removesuffix(".weight").removesuffix("/kernel")


def is_in_multihead_attention(layer: str, weight_names: Container[str]) -> bool:
    """`nn.MultiheadAttention` has weights of its own, and reads those of `out_proj` without calling that."""
    if f".{layer}".endswith(".out_proj"):
        return any(layer.removesuffix("out_proj") + name in weight_names for name in _ATTENTION_WEIGHTS)
    return layer.rpartition(".")[2] in _ATTENTION_WEIGHTS


class _DenseLayers:
    """`matmuls` has those of each layer, by its name. A layer that is called twice has two."""

    def __init__(self, graph: Graph, modules: Modules, spared: Container[str]) -> None:
        self.tied, self.parameters, self._modules = tied_weights(graph), graph.constants(Role.PARAMETER), modules
        self.weights = {y: x for y in graph.values() if (x := weight_of(y)) and x.name not in spared}
        self.matmuls: dict[str, list[Value]] = {}
        for y, weight in self.weights.items():
            self.matmuls.setdefault(layer_name(y, weight, self.tied), []).append(y)

    def weight(self, layer: str) -> Value:
        return self.weights[self.matmuls[layer][0]]

    def _is_own_call(self, layer: str, y: Value) -> bool:
        """The older exporter leaves containers out of a path, so only the last part is compared."""
        path = self._modules.paths.get(y.layer)
        if path is None:
            return not is_in_multihead_attention(layer, self.parameters)
        called = path.rpartition(".")[2]
        is_named_alike = layer.rpartition(".")[2] in (called, _LATER_CALL.sub("", called))
        return is_named_alike and path not in self._modules.not_linear

    def is_linear_module(self, layer: str) -> bool:
        """Where the file names the classes, that also holds for a module whose weight has lost its name."""
        matmuls, modules = self.matmuls[layer], self._modules
        if modules.model_class and {modules.paths.get(y.layer, "") for y in matmuls} - modules.not_linear - {""}:
            return True
        return any(self._is_own_call(layer, y) for y in matmuls)

    def is_bypassed(self, layer: str) -> bool:
        """Whether one of its matmuls is out of the reach of an adapter that peft wraps around the module."""
        first_call = _LATER_CALL.sub("", layer)
        if first_call != layer and first_call in self.matmuls and self.weight(layer).name.startswith("onnx::"):
            own, first = (np.asarray(self.weight(name).data) for name in (layer, first_call))
            if np.array_equal(own, first):  # The exporter has made a copy of the weight for each call.
                return True
        matmuls = self.matmuls[layer]
        return len(_callers(matmuls, self._modules)) > 1 or not all(self._is_own_call(layer, y) for y in matmuls)

    def is_output_embedding(self, layer: str) -> bool:
        """peft knows of one only in a model of transformers. A file that names no class may be from one."""
        if self._modules.model_class and not self._modules.model_class.startswith("transformers"):
            return False
        return self.weight(layer).name in self.tied or bool(_OUTPUT_EMBEDDING.fullmatch(layer))


def _callers(values: Iterable[Value], modules: Modules) -> set[str]:
    return {_LATER_CALL.sub("", modules.paths[y.layer]) for y in values if y.layer in modules.paths}


def _shared_weights(graph: Graph, modules: Modules) -> list[str]:
    """A parent that reads its child's weight gets what peft has put there, and so does not count."""
    readers = defaultdict(list)
    for y in graph.values():
        for x in y.inputs:
            if x.role in (Role.PARAMETER, Role.STATISTIC):
                readers[x.name].append(y)
    shared = []
    for name, values in readers.items():
        callers = _callers(values, modules) - {""}
        innermost = [path for path in callers if not any(other.startswith(f"{path}.") for other in callers)]
        if len(innermost) > 1:
            shared.append(name)
    return sorted(shared)


def _matching(dense: _DenseLayers, pattern: str | None, trained: Container[Value]) -> list[str]:
    if pattern is None:
        return [name for name in dense.matmuls if dense.weight(name).name not in dense.tied]
    if pattern.lower() == ALL_LINEAR:
        linear = filter(dense.is_linear_module, dense.matmuls)
        return [name for name in linear if not dense.is_output_embedding(name) and dense.weight(name) not in trained]
    return [name for name in dense.matmuls if fnmatchcase(name, pattern) or f".{name}".endswith(f".{pattern}")]


def _targeted(dense: _DenseLayers, targets: Iterable[str] | None, trained: Container[Value]) -> list[str]:
    chosen = set[str]()
    patterns: Iterable[str | None] = (None,) if targets is None else targets
    for pattern in patterns:
        found = _matching(dense, pattern, trained)
        if not found:
            subject = "The default of targets" if pattern is None else f"The pattern {pattern!r} in targets"
            there = listing(dense.matmuls, 1000) or "none"
            raise InputError(f"{subject} matches no dense layer. The layers are {there}.")
        chosen.update(found)
    return [name for name in dense.matmuls if name in chosen]


def adapters_for(
    graph: Graph, lora: LoRA, modules: Modules, spared: Collection[str], trainable: Sequence[str]
) -> Adapters:
    """The `spared` weights train as they are. `trainable` has the user's patterns."""
    dense = _DenseLayers(graph, modules, spared)
    trained = {x for pattern in trainable for x in matching(dense.parameters, pattern)}
    layers = _targeted(dense, lora.targets, trained)
    for layer in layers:
        require(layer + DOWN not in dense.parameters, f"its layer {layer!r} has an adapter already")
        require(
            len({dense.weights[y].name for y in dense.matmuls[layer]}) == 1, f"two of its layers are named {layer!r}"
        )
    return Adapters(
        lora.rank,
        float(lora.alpha),
        float(lora.dropout),
        {layer: dense.weight(layer).name for layer in layers},
        tied=tuple(sorted(dense.tied)),
        shared=tuple(_shared_weights(graph, modules)),
        folded=tuple(name for name in modules.folded if name not in spared),
        bypassed=tuple(filter(dense.is_bypassed, layers)),
        modules=tuple(sorted(set(modules.paths.values()) - {""})),
        state_keys=modules.state_keys,
        fan_in_fan_out=any(_is_stored_transposed(dense.matmuls[layer][0], layer) for layer in layers),
    )


def _is_stored_transposed(matmul: Value, layer: str) -> bool:
    """GPT-2's Conv1D keeps its weight as inputs by outputs."""
    return matmul.inputs[1].name == f"{layer}.weight" and not matmul.attrs["flips"][1]
