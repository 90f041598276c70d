"""Gets the network that an export starts from: the forward pass as the compiler's graphs, with the trained weights.

`make_trainable` stores the network in the training file, as one graph at the training sizes and some at other sizes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mslite_train.arguments import format_items, suggest_names
from mslite_train.compiler.frontends.ms.source import open_ms_graph
from mslite_train.compiler.frontends.stored_network import Network, decode_network, with_dynamic_batch
from mslite_train.compiler.ir import Graph, ancestors
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.passes import batch
from mslite_train.compiler.sizing import NetworkBuilder
from mslite_train.errors import InputError, ModelError
from mslite_train.formats import msfile
from mslite_train.runtime.native_export import export_inference_model, forward_tensor_names
from mslite_train.runtime.shape_probe import probe_output_shapes
from mslite_train.runtime.trainer import Trainer


def network_of(trainer: Trainer, outputs: Sequence[str] | None) -> Network:
    """Return the network, which ends at the tensors named in `outputs` if there are any.

    If the file has no stored network, or that lacks those tensors, it is read from the library's own export.
    """
    manifest = trainer.file.manifest
    if manifest.network:
        network = decode_network(manifest.network, trainer.snapshot())
        if outputs is None:
            return network
        if graph := _with_outputs(network.graph, outputs):
            return replace(network, graph=graph)
        known = [value.name for value in network.graph.values() if value.op and value.depends_on_inputs]
        known_anywhere = {*known, *forward_tensor_names(trainer.file)}
        if unknown := [name for name in outputs if name not in known_anywhere]:
            advice = suggest_names(unknown[0], [name for name in reversed(known) if name])
            raise InputError(f"The forward pass has no tensor {format_items(unknown)}. {advice}")
    file = msfile.read(export_inference_model(trainer, quantize=False, outputs=outputs))
    source = open_ms_graph(file, probe=probe_output_shapes)
    batch_axes = {name: axis for name, axis in manifest.batch_axes.items() if name in source.shapes}
    return with_dynamic_batch(NetworkBuilder(source, None, batch_axes).as_declared(), {})


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph | None:
    """Return the part of `graph` that computes those tensors, or None unless it computes them all from its inputs."""
    by_name = {value.name: value for value in graph.values() if value.op} | dict(graph.outputs)
    if not all(name in by_name and by_name[name].depends_on_inputs for name in names):
        return None
    outputs = {name: by_name[name] for name in names}
    needed = set(ancestors(outputs.values()))
    inputs = tuple(x for x in graph.inputs if x in needed)
    batch_axes = {x.name: graph.batch_axes[x.name] for x in inputs if x.name in graph.batch_axes}
    graph = replace(graph, inputs=inputs, outputs=outputs, batch_axes=batch_axes, batch_independent=None)
    first_input = next((x.name for x in inputs if x.rank), "")
    if first_input not in batch_axes:
        return graph
    return batch.with_batch_axes(graph, batch_axes[first_input], batch_axes)


def _all_or_none(graphs: Sequence[Graph | None]) -> list[Graph]:
    """Return the graphs, or an empty list if one is missing."""
    present = [graph for graph in graphs if graph]
    return present if len(present) == len(graphs) else []


def at_batch_size(network: Network, batch_size: int) -> Graph | None:
    """Return the network's graph for that batch size, or None if it mixes the samples of a batch."""
    sizes = dict(network.graph.dimensions.examples)
    if network.batch not in sizes and batch_size != batch.batch_size_of(network.graph):
        return None
    try:
        return with_static_sizes(network.graph, sizes | {str(network.batch): batch_size})
    except ModelError:
        return None


def at_sample_batch_sizes(network: Network) -> list[Graph]:
    """Return the graphs whose merging makes the batch size dynamic, or none if it cannot change."""
    if not network.graph.batch_axes:
        return []
    return _all_or_none([at_batch_size(network, batch_size) for batch_size in (3, 5, 7, 11)])
