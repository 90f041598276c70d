"""Gets the network that an export starts from: the forward pass as the compiler's graph, with the trained weights.

`make_trainable` stores the network in the training file, as a graph with dynamic sizes and the guards on them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from mslite_train.arguments import format_items, suggest_names
from mslite_train.compiler.frontends.ms.source import open_ms_graph
from mslite_train.compiler.frontends.stored_network import Network, decode_network, with_dynamic_batch
from mslite_train.compiler.ir import Graph, ancestors
from mslite_train.compiler.ir.sizes import Binding
from mslite_train.compiler.passes import batch
from mslite_train.compiler.passes.state import NEXT, state_inputs, with_state_last
from mslite_train.compiler.sizing import NetworkBuilder
from mslite_train.errors import InputError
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
        network = decode_network(manifest.network, trainer.snapshot()).for_inference()
        if outputs is None:
            return network
        if graph := _with_outputs(network.graph, outputs):
            return replace(network, graph=graph)
        _check_tensors_exist(network.graph, outputs, forward_tensor_names(trainer.file))
    file = msfile.read(export_inference_model(trainer, quantize=False, outputs=outputs))
    source = open_ms_graph(file, probe=probe_output_shapes)
    batch_axes = {name: axis for name, axis in manifest.batch_axes.items() if name in source.shapes}
    return with_dynamic_batch(NetworkBuilder(source, None, batch_axes).as_declared(), {})


def with_outputs(network: Network, outputs: Sequence[str]) -> Network:
    """Return the network that ends at the tensors with those names."""
    _check_tensors_exist(network.graph, outputs, network.graph.outputs)
    graph = _with_outputs(network.graph, outputs)
    if graph is None:
        raise InputError(f"Each output has to depend on the inputs, and one of {format_items(outputs)} does not.")
    return replace(network, graph=graph)


def _check_tensors_exist(graph: Graph, names: Sequence[str], also_known: Collection[str]) -> None:
    known = [value.name for value in graph.values() if value.op and value.depends_on_inputs]
    if unknown := [name for name in names if name not in known and name not in also_known]:
        advice = suggest_names(unknown[0], [name for name in reversed(known) if name])
        raise InputError(f"The forward pass has no tensor {format_items(unknown)}. {advice}")


def _with_outputs(graph: Graph, names: Sequence[str]) -> Graph | None:
    """Return the part of `graph` that computes those tensors, or None unless it computes them all from its inputs."""
    by_name = {value.name: value for value in graph.values() if value.op} | dict(graph.outputs)
    if not all(name in by_name and by_name[name].depends_on_inputs for name in names):
        return None
    state = state_inputs(graph)
    outputs = {name: by_name[name] for name in (*names, *(x.attrs[NEXT] for x in state))}
    needed = set(ancestors([*outputs.values(), *state]))
    inputs = tuple(x for x in graph.inputs if x in needed)
    batch_axes = {x.name: graph.batch_axes[x.name] for x in inputs if x.name in graph.batch_axes}
    graph = replace(graph, inputs=inputs, outputs=outputs, batch_axes=batch_axes, batch_independent=None)
    graph = with_state_last(graph)
    first_input = next((x.name for x in inputs if x.rank), "")
    if first_input not in batch_axes:
        return graph
    return batch.with_batch_axes(graph, batch_axes[first_input], batch_axes)


def sizes_at_batch_size(network: Network, batch_size: int) -> Binding | None:
    """Return the training sizes with that batch size, or None if the network does not take them."""
    dimensions = network.graph.dimensions
    if network.batch not in dimensions.examples:
        return dimensions.examples if batch_size == batch.batch_size_of(network.graph) else None
    sizes = dimensions.examples | {network.batch: batch_size}
    return sizes if all(guard.holds(sizes) for guard in dimensions.guards) else None
