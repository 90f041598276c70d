"""Chooses the dense layers that get LoRA adapters, and records what is needed to exchange them with peft.

peft wraps PyTorch *modules*, while a graph has only matmuls and weights. So this module recovers each layer's module
path from the names that the exporter left, and notes where an adapter would act differently in peft than it does here.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Role, Value, require
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.lora import ALL_LINEAR, LORA_A_SUFFIX, LoRA, TorchModules, module_path_of
from mslite_train.compiler.passes.composites import expand_composites
from mslite_train.compiler.passes.parameters import MAX_LISTED_NAMES, matching_parameters
from mslite_train.compiler.passes.patterns import skip_layout_changes
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import Adapters

_CALL_SUFFIX = re.compile(r"_\d+$")  # PyTorch's older exporter names the second call of the module "fc" as "fc_1".
_UNNAMED_PREFIX = "onnx::"  # That exporter gives a weight which it has transposed a name such as "onnx::MatMul_42".
# The modules that `get_output_embeddings` returns in the models of transformers.
_OUTPUT_EMBEDDING = re.compile(
    r"(.*\.)?(lm_head(\.decoder|\.out_proj)?|(predictions|mlm_score)\.decoder|pred_layer\.proj|generator_lm_head"
    r"|embed_out|vocab_projector|output_projection)|proj_out|decoder"
)
_ATTENTION_WEIGHTS = "in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight"


def plan_adapters(
    graph: Graph, lora: LoRA, modules: TorchModules, head_weights: Collection[str], trainable_patterns: Sequence[str]
) -> Adapters:
    """Return the manifest's record of the adapters. The weights of a new head train in full, and so get none."""
    if any(y.op is ops.recurrent for y in graph.values()):
        graph = with_recurrent_matmuls(with_static_sizes(graph, graph.dimensions.examples))
    dense = _DenseLayers(graph, modules, excluded=head_weights)
    trainable = {x for pattern in trainable_patterns for x in matching_parameters(dense.parameters, pattern)}
    layers = _select_layers(dense, lora.targets or modules.default_targets, trainable)
    for layer in layers:
        require(layer + LORA_A_SUFFIX not in dense.parameters, f"its layer {layer!r} has an adapter already")
        weight_names = {dense.weights[y].name for y in dense.matmuls[layer]}
        require(len(weight_names) == 1, f"two of its layers are named {layer!r}")
    return Adapters(
        rank=lora.rank,
        alpha=float(lora.alpha),
        dropout=float(lora.dropout),
        layers={layer: dense.weight(layer).name for layer in layers},
        tied=tuple(sorted(dense.tied_weights)),
        shared=tuple(_shared_weights(graph, modules)),
        folded=tuple(name for name in modules.folded if name not in head_weights),
        bypassed=tuple(filter(dense.is_bypassed, layers)),
        modules=tuple(sorted(set(modules.paths.values()) - {""})),
        state_keys=modules.state_keys,
        fan_in_fan_out=any(_is_stored_transposed(dense.matmuls[layer][0], layer) for layer in layers),
    )


def with_recurrent_matmuls(graph: Graph, weight_names: Container[str] | None = None) -> Graph:
    """Unroll each recurrent layer that has one of those weights, by default any, so that its matmuls can be adapted."""

    def unroll(y: Value, inputs: Sequence[Value]) -> list[Value] | None:
        if y.op is not ops.recurrent:
            return None
        weights = [skip_layout_changes(x) for x in inputs[1:3]]
        if not any(x.role is Role.PARAMETER and (weight_names is None or x.name in weight_names) for x in weights):
            return None
        return ops.unrolled_for_one_length(ops.cell_of(y), ops.RecurrentInputs.of(inputs), "for its adapters")

    return expand_composites(graph, unroll)


def dense_weight_of(y: Value) -> Value | None:
    """Return the weight parameter if `y` is the matmul of a dense layer."""
    if y.op is not ops.matmul or not y.inputs[0].depends_on_inputs or y.inputs[1].rank != 2:
        return None
    weight = skip_layout_changes(y.inputs[1])
    return weight if weight.role is Role.PARAMETER else None


def layer_name(matmul: Value, weight: Value, tied_weights: Container[str]) -> str:
    """Return a dense layer's name, such as "fc" for the weight "fc.weight".

    PyTorch's older exporter may leave a weight unnamed, or name a tied one for its embedding. The name of the node then
    has the module's path.
    """
    if (weight.name.startswith(_UNNAMED_PREFIX) or weight.name in tied_weights) and "/" in matmul.layer:
        return module_path_of(matmul.layer)
    return weight.name.removesuffix(".weight").removesuffix("/kernel")


def is_in_multihead_attention(layer: str, weight_names: Container[str]) -> bool:
    """Whether `layer` is a projection of `nn.MultiheadAttention`, which calls no module for any, even `out_proj`."""
    if f".{layer}".endswith(".out_proj"):
        return any(layer.removesuffix("out_proj") + name in weight_names for name in _ATTENTION_WEIGHTS)
    return layer.rpartition(".")[2] in _ATTENTION_WEIGHTS


class _DenseLayers:
    """The dense layers of a graph by name, and how each relates to the PyTorch module that it came from."""

    def __init__(self, graph: Graph, modules: TorchModules, excluded: Container[str]) -> None:
        self._modules = modules
        self.parameters = graph.constants(Role.PARAMETER)
        self.tied_weights = _tied_weights(graph)
        self.weights: dict[Value, Value] = {}  # By matmul.
        self.matmuls: dict[str, list[Value]] = {}  # By layer. One that is called twice has two.
        for y in graph.values():
            weight = dense_weight_of(y)
            if weight and weight.name not in excluded:
                self.weights[y] = weight
                self.matmuls.setdefault(layer_name(y, weight, self.tied_weights), []).append(y)

    def weight(self, layer: str) -> Value:
        return self.weights[self.matmuls[layer][0]]

    def _is_module_call(self, layer: str, matmul: Value) -> bool:
        """Whether `matmul` came from calling the layer's own linear module, and not from another use of its weight."""
        path = self._modules.paths.get(matmul.layer)
        if path is None:
            return not is_in_multihead_attention(layer, self.parameters)
        # The older exporter leaves containers out of a path, so only the last parts are compared.
        called = path.rpartition(".")[2]
        has_same_name = layer.rpartition(".")[2] in (called, _CALL_SUFFIX.sub("", called))
        return has_same_name and path not in self._modules.not_linear

    def is_linear_module(self, layer: str) -> bool:
        """Whether the layer was an `nn.Linear`. A file that names the classes tells that even of an unnamed weight."""
        matmuls, modules = self.matmuls[layer], self._modules
        paths = {modules.paths.get(y.layer, "") for y in matmuls} - {""}
        if modules.model_class and paths - modules.not_linear:
            return True
        return any(self._is_module_call(layer, y) for y in matmuls)

    def is_bypassed(self, layer: str) -> bool:
        """Whether one of the layer's matmuls is out of the reach of an adapter that peft wraps around its module."""
        first_call = _CALL_SUFFIX.sub("", layer)
        weight = self.weight(layer)
        if first_call != layer and first_call in self.matmuls and weight.name.startswith(_UNNAMED_PREFIX):
            is_copy = np.array_equal(np.asarray(weight.data), np.asarray(self.weight(first_call).data))
            if is_copy:  # The exporter has made a copy of the weight for each call.
                return True
        matmuls = self.matmuls[layer]
        has_several_modules = len(_calling_modules(matmuls, self._modules)) > 1
        return has_several_modules or not all(self._is_module_call(layer, y) for y in matmuls)

    def is_output_embedding(self, layer: str) -> bool:
        """Whether peft takes the layer for a language model's head. It does so only in a model of transformers."""
        model_class = self._modules.model_class  # A file that names no class may well be from such a model.
        if model_class and not model_class.startswith("transformers"):
            return False
        return self.weight(layer).name in self.tied_weights or bool(_OUTPUT_EMBEDDING.fullmatch(layer))


def _tied_weights(graph: Graph) -> set[str]:
    """Return the names of the weights that are an embedding table and a dense layer's weight at once."""
    tables = {skip_layout_changes(y.inputs[0]) for y in graph.values() if y.op is ops.take}
    return {weight.name for weight in map(dense_weight_of, graph.values()) if weight and weight in tables}


def _calling_modules(nodes: Iterable[Value], modules: TorchModules) -> set[str]:
    return {_CALL_SUFFIX.sub("", modules.paths[y.layer]) for y in nodes if y.layer in modules.paths}


def _shared_weights(graph: Graph, modules: TorchModules) -> list[str]:
    """Return the names of the weights that several modules read.

    A parent that reads its child's weight gets whatever peft has put there, and so does not count.
    """
    readers = defaultdict(list)
    for y in graph.values():
        for x in y.inputs:
            if x.role in (Role.PARAMETER, Role.STATISTIC):
                readers[x.name].append(y)
    shared = []
    for name, nodes in readers.items():
        paths = _calling_modules(nodes, modules) - {""}
        innermost = [path for path in paths if not any(other.startswith(f"{path}.") for other in paths)]
        if len(innermost) > 1:
            shared.append(name)
    return sorted(shared)


def _select_layers(dense: _DenseLayers, targets: Iterable[str] | None, trainable: Container[Value]) -> list[str]:
    """Return the layers that `LoRA.targets` names, in the graph's order."""
    selected: set[str] = set()
    patterns: Iterable[str | None] = (None,) if targets is None else targets
    for pattern in patterns:
        matches = _matching_layers(dense, pattern, trainable)
        if not matches:
            subject = (
                "The default of targets" if pattern is None else f"The pattern {pattern!r} in {Option.LORA_TARGETS}"
            )
            names = format_items(dense.matmuls, MAX_LISTED_NAMES) or "none"
            raise InputError(f"{subject} matches no dense layer. The layers are {names}.")
        selected.update(matches)
    return [layer for layer in dense.matmuls if layer in selected]


def _matching_layers(dense: _DenseLayers, pattern: str | None, trainable: Container[Value]) -> list[str]:
    """Return the layers that one target names. None stands for the default."""
    if pattern is None:
        return [layer for layer in dense.matmuls if dense.weight(layer).name not in dense.tied_weights]
    if pattern.lower() == ALL_LINEAR:
        linear = filter(dense.is_linear_module, dense.matmuls)
        return [
            layer for layer in linear if not dense.is_output_embedding(layer) and dense.weight(layer) not in trainable
        ]
    return [layer for layer in dense.matmuls if fnmatchcase(layer, pattern) or f".{layer}".endswith(f".{pattern}")]


def _is_stored_transposed(matmul: Value, layer: str) -> bool:
    """Whether the module keeps its weight as (inputs, outputs), as GPT-2's Conv1D does."""
    return matmul.inputs[1].name == f"{layer}.weight" and not matmul.attrs["flips"][1]
