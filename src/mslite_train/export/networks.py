"""The network of a training run, with its present weights."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from mslite_train.arguments import listing, suggestion
from mslite_train.compiler.frontends.ms.source import source_of
from mslite_train.compiler.frontends.network import Network, unpacked
from mslite_train.compiler.ir import Graph, ancestors
from mslite_train.compiler.passes import batch
from mslite_train.compiler.sizing import Sizing
from mslite_train.compiler.trials import BATCHES
from mslite_train.errors import InputError
from mslite_train.formats import msfile
from mslite_train.runtime.exports import inference_model, tensor_names
from mslite_train.runtime.trainer import Trainer


def network_of(trainer: Trainer, outputs: Sequence[str] | None) -> Network:
    """A file without a stored one, and tensors that only the file has, go through the runtime's own export."""
    if trainer.file.manifest.network:
        network = unpacked(trainer.file.manifest.network, trainer.snapshot())
        if outputs is None:
            return network
        own, known = (
            _ending_at(network.own, outputs),
            [*(y.name for y in network.own.values() if y.op and y.depends_on_inputs)],
        )
        if own:
            batches, sizes = ([_ending_at(g, outputs) for g in side] for side in (network.batches, network.sizes))
            batches, sizes = (side if all(side) else [] for side in (batches, sizes))
            return replace(network, own=own, batches=[*filter(None, batches)], sizes=[*filter(None, sizes)])
        if unknown := [name for name in outputs if name not in (*known, *tensor_names(trainer))]:
            close = suggestion(unknown[0], filter(None, known[::-1]))
            raise InputError(f"The forward pass has no tensor {listing(unknown)}. {close}")
    source = source_of(msfile.read(inference_model(trainer, quantize=False, outputs=outputs)))
    axes = {name: axis for name, axis in trainer.file.manifest.batch_axes.items() if name in source.shapes}
    return Network(Sizing(source, None, axes).as_declared())


def _ending_at(graph: Graph, names: Sequence[str]) -> Graph | None:
    known = {y.name: y for y in graph.values() if y.op} | dict(graph.outputs)
    if not all(name in known and known[name].depends_on_inputs for name in names):
        return None
    outputs = {name: known[name] for name in names}
    read = set(ancestors(outputs.values()))
    inputs = tuple(x for x in graph.inputs if x in read)
    axes = {x.name: graph.batch_axes[x.name] for x in inputs if x.name in graph.batch_axes}
    first = next((x.name for x in inputs if x.rank), "")
    graph = replace(graph, inputs=inputs, outputs=outputs, batch_axes=axes, batch_independent=None)
    return batch.batched_along(graph, axes[first], axes) if first in axes else graph


def at_rows(network: Network, rows: int) -> Graph | None:
    for graph in (network.own, *network.batches):
        if batch.batch_size_of(graph) == rows:
            return graph
    with contextlib.suppress(batch.MixesSamples):
        return batch.with_batch_size(network.batches[0] if network.batches else network.own, rows)
    return None


def other_batches(network: Network) -> list[Graph]:
    found = [at_rows(network, rows) for rows in BATCHES] if network.own.batch_axes else []
    return [*filter(None, found)] if all(found) else []
