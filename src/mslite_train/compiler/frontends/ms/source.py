"""A .ms inference graph as a source."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace

import numpy as np

from mslite_train import capi
from mslite_train.arguments import listing
from mslite_train.compiler.frontends.fixed import frozen_by_default
from mslite_train.compiler.frontends.ms.lifting import Lifter
from mslite_train.compiler.frontends.ms.names import is_own, manifest_of
from mslite_train.compiler.frontends.ms.resizing import at_own_batch, with_other_sizes
from mslite_train.compiler.frontends.ms.rules import RULES
from mslite_train.compiler.frontends.source import Source, Use, copies_of_merged
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Array, DType, Graph, Role, Shape, Value
from mslite_train.compiler.passes import batch
from mslite_train.compiler.passes.masking import with_safe_masks
from mslite_train.compiler.passes.pools import with_plain_pools
from mslite_train.compiler.passes.tanh import with_plain_tanh
from mslite_train.errors import ModelError, NativeError
from mslite_train.formats import msfile
from mslite_train.formats.msfile import edits
from mslite_train.formats.msfile.enums import DTYPES, TYPE_CODES, Quantization
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.roles import is_training_graph
from mslite_train.formats.msfile.shapes import infer, infer_node, value_of

_SIZED_BY_DATA = {"NonMaxSuppression", "NonZero", "Unique", "DetectionPostProcess", "Range", "SparseToDense"}


def source_of(graph: msfile.Graph, wanted_outputs: Sequence[str] = ()) -> Source:
    msfile.check(graph)
    if is_training_graph(graph):
        raise ModelError("it is a training model already. Open it with mt.TrainModel, or start from its export")
    graph = edits.with_unique_names(graph)
    shapes = {graph.tensors[index].name: graph.tensors[index].shape for index in graph.inputs}
    quantized = any(node.quantization for node in graph.nodes)
    untouchable = quantized or len(graph.subgraphs) > 1 or any(map(_is_sized_by_data, graph.nodes))
    manifest = manifest_of(graph)
    folded = [name for name, constant in manifest.constants.items() if constant.role == "buffer"]
    cautions = [f"The constants {listing(folded, 3)} were folded from others, and do not train."] if folded else []
    has_int8_layers = any(node.quantization not in (Quantization.NONE, Quantization.WEIGHTS) for node in graph.nodes)
    incomplete = (
        "its layers with int8 activations cannot train, so start from a float32 export" if has_int8_layers else ""
    )
    build = functools.partial(_build, graph, wanted_outputs)
    verbatim_graph, frozen = graph if untouchable else None, frozen_by_default(_real_parameters(graph, manifest))
    return Source(
        shapes, build, cautions, verbatim_graph, manifest.dynamic_axes, manifest.metadata, frozen, incomplete=incomplete
    )


def _real_parameters(graph: msfile.Graph, manifest: Manifest) -> dict[str, Array]:
    names = {name for name, constant in manifest.constants.items() if constant.role == "parameter"}
    stored = (tensor for tensor in graph.tensors if tensor.name in names and tensor.constant and not tensor.packed)
    return {tensor.name: tensor.array() for tensor in stored if DTYPES[tensor.type] == FLOAT}


def _is_sized_by_data(node: msfile.Node) -> bool:
    return node.op in _SIZED_BY_DATA or (node.op == "Where" and len(node.inputs) == 1)


def _build(graph: msfile.Graph, wanted_outputs: Sequence[str], shapes: Mapping[str, Shape]) -> Graph:
    if len(graph.subgraphs) > 1:
        raise ModelError("it has control flow, which MindSpore Lite cannot train")
    wanted = [shapes[graph.tensors[index].name] for index in graph.inputs]
    wanted, rows = at_own_batch(graph, wanted) if is_own(graph) else (wanted, None)
    graph = edits.with_zeroed_scatters(with_other_sizes(graph, wanted))
    if not is_own(graph):
        chosen = tuple(index for index in graph.outputs if graph.tensors[index].name in wanted_outputs)
        graph = _from_a_converter(
            edits.pruned(replace(graph, outputs=chosen if len(chosen) == len(wanted_outputs) > 0 else graph.outputs))
        )
    manifest = manifest_of(graph)
    inputs = {index: _input(graph.tensors[index], manifest) for index in graph.inputs}
    lifter = Lifter(graph, manifest, dict(inputs), _Measure(graph))
    lifter.lift(graph.nodes)
    outputs = {graph.tensors[index].name: lifter.values[index] for index in graph.outputs}
    sized = manifest.sized or any(node.op == "Shape" or node.attrs.get("round_mode") for node in graph.nodes)
    result = with_safe_masks(with_plain_tanh(with_plain_pools(Graph(tuple(inputs.values()), outputs, sized=sized))))
    return batch.with_batch_size(replace(result, batch_axes=manifest.batch_axes), rows) if rows else result


def _input(tensor: msfile.Tensor, manifest: Manifest) -> Value:
    attrs: dict[str, object] = {} if DTYPES[tensor.type] in (FLOAT, INT, BOOL) else {"tensor": tensor}
    attrs |= {"range": manifest.ranges[tensor.name]} if tensor.name in manifest.ranges else {}
    attrs |= {"quantized": astuple(manifest.quantized[tensor.name])} if tensor.name in manifest.quantized else {}
    return Value(tensor.shape, DTYPES[tensor.type], Role.INPUT, tensor.name, attrs=attrs)


def _from_a_converter(graph: msfile.Graph) -> msfile.Graph:
    """With the weights apart that the converter stored once, and with the momentum that the kernel takes."""
    tensors, nodes, producers = list(graph.tensors), list(graph.nodes), graph.producers()
    names = set(manifest_of(graph).weights)
    weights = {
        i: t.array() for i, t in enumerate(tensors) if t.name in names and DTYPES.get(t.type) == FLOAT and not t.packed
    }
    layers = (producers.get(node.inputs[0], node) if node.op in ("BiasAdd", "AddFusion") else node for node in nodes)
    uses = [Use(node.inputs, layer.inputs) for node, layer in zip(nodes, layers, strict=True)]
    for number, position, copy in copies_of_merged(uses, weights):
        inputs = list(nodes[number].inputs)
        tensors[len(graph.tensors) + copy : len(graph.tensors) + copy + 1] = [tensors[inputs[position]]]
        inputs[position] = len(graph.tensors) + copy
        nodes[number] = replace(nodes[number], inputs=tuple(inputs))
    for number, node in enumerate(nodes):
        if node.op == "FusedBatchNorm":  # Some copy ONNX's, the weight of the old statistics, and not that of the new.
            nodes[number] = replace(node, attrs=node.attrs | {"momentum": min(m := node.attrs["momentum"], 1 - m)})
    return edits.with_unique_names(graph.edited(tensors, nodes))


class _Measure:
    """Finds the outputs of nodes that no rule covers, if need be by one run."""

    def __init__(self, graph: msfile.Graph) -> None:
        self._graph = graph

    def __call__(self, node: msfile.Node, inputs: Sequence[Value | None]) -> list[tuple[Shape, DType]]:
        stored = [value_of(self._graph.tensors[index]) for index in node.inputs]
        given = [
            replace(s, shape=x.shape, type=TYPE_CODES[x.dtype]) if x else s for x, s in zip(inputs, stored, strict=True)
        ]
        found = (infer_node(node, given) or [])[: len(node.outputs)]
        if len(found) == len(node.outputs) and all(y.shape is not None and y.type in DTYPES for y in found):
            return [(y.shape or (), DTYPES[y.type or 0]) for y in found]
        known = self._run_once if node.outputs[0] in self._run_once else self._run(node.outputs)
        return [known[index] for index in node.outputs]

    @functools.cached_property
    def _run_once(self) -> dict[int, tuple[Shape, DType]]:
        values = infer(self._graph)
        unknown = [node for node in self._graph.nodes if node.op not in RULES or node.quantization]
        outputs = [i for node in unknown if any(values[i].type is None for i in node.outputs) for i in node.outputs]
        return self._run(outputs) if outputs else {}

    def _run(self, outputs: Sequence[int]) -> dict[int, tuple[Shape, DType]]:
        graph = edits.with_safe_padding(edits.pruned(replace(self._graph, outputs=tuple(outputs))))
        try:
            with capi.Model(msfile.write(graph)) as model:
                results = model.predict([capi.Tensor("", np.zeros(x.shape, x.dtype)) for x in model.inputs])
                return {index: (y.shape, y.dtype) for index, y in zip(outputs, results, strict=True)}
        except MemoryError:
            raise
        except NativeError as error:
            raise ModelError(f"a trial run failed ({str(error).rstrip('.')})") from None
