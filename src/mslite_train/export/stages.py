"""Runs a .ms graph for calibration a few layers at a time, so that the runtime never holds all of its weights.

A *stage* is a model of its own, with some layers and all that follows from them without further weights. Several
batches go through one stage before the next is built, and wait as the few tensors that later stages read.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of
from mslite_train.formats import msfile
from mslite_train.formats.msfile.composites import Composite, CompositeTable
from mslite_train.formats.msfile.edits import prune
from mslite_train.formats.msfile.enums import TYPE_CODES
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.formats.msfile.old_composites import composites_of
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.model import batch_runner

_STAGE_SIZE = 2**21  # A stage has about so many weights, or those of one layer. As many activations wait for it.
_MIN_WEIGHT_SIZE = 2**14  # Smaller constants are not counted, so that a bias stays with its layer.

_Values: TypeAlias = dict[int, Array]  # The tensors of one batch, by their indices.


@dataclass
class _Stage:
    nodes: list[msfile.Node] = field(default_factory=list)
    weight_count: int = 0
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    composites: Sequence[Composite] = ()  # Those of the whole file.
    kept: set[int] = field(default_factory=set)  # The tensors that wait after it.


def run_in_stages(file: msfile.Graph, batches: Iterable[Sequence[Array]]) -> Iterator[tuple[Array, ...]]:
    """Yield the outputs for each batch, whose arrays have been checked and have the shapes of the inputs."""
    stages = _split(file)
    if len(stages) == 1:
        with batch_runner(file) as run:
            yield from (tuple(run(batch)) for batch in batches)
        return
    composites = composites_of(file, manifest_of(file))
    stages = [replace(stage, composites=composites) for stage in stages]
    waiting_size = max(sum(file.tensors[index].size for index in stage.kept) for stage in stages[:-1])
    batch_count = max(_STAGE_SIZE, *(stage.weight_count for stage in stages)) // waiting_size or 1
    remaining = (dict(zip(file.inputs, batch, strict=True)) for batch in batches)
    while group := list(itertools.islice(remaining, batch_count)):
        for stage in stages[:-1]:
            group = list(_run(file, stage, group))
        for values in _run(file, stages[-1], group):
            yield tuple(values[index] for index in file.outputs)


def _split(file: msfile.Graph) -> list[_Stage]:
    """Put each node into the first stage that has its inputs. New weights go into the last stage, or a new one."""
    stages = [_Stage()]
    stage_of = dict.fromkeys(file.inputs, 0)  # It has the tensors that depend on the inputs.
    # For each other tensor, the constants that it is or is computed from. Every stage that reads it computes it.
    sources = {index: {index} for index, tensor in enumerate(file.tensors) if tensor.is_constant}
    constant_nodes = []
    counted: set[int] = set()
    for node in file.nodes:
        constants = {source for index in node.inputs for source in sources.get(index, ())}
        if stage_of.keys().isdisjoint(node.inputs):
            sources |= dict.fromkeys(node.outputs, constants)
            constant_nodes.append(node)
            continue
        number = max(stage_of.get(index, 0) for index in node.inputs)
        new_size = sum(file.tensors[index].size for index in constants - counted)
        if new_size >= _MIN_WEIGHT_SIZE:
            if stages[-1].weight_count and stages[-1].weight_count + new_size > _STAGE_SIZE:
                stages.append(_Stage())
            number = len(stages) - 1
            stages[number].weight_count += new_size
            counted |= constants
        stages[number].nodes.append(node)
        stage_of |= dict.fromkeys(node.outputs, number)

    needed = set(file.outputs)
    for stage in reversed(stages):
        results = {index for node in stage.nodes for index in node.outputs}
        stage.kept = needed
        stage.outputs = sorted(needed & results)
        stage.inputs = sorted({index for node in stage.nodes for index in node.inputs if index in stage_of} - results)
        stage.nodes = [*constant_nodes, *stage.nodes]
        needed = (needed - results) | set(stage.inputs)
    return stages


def _run(file: msfile.Graph, stage: _Stage, group: list[_Values]) -> Iterator[_Values]:
    """Yield what is still needed of each batch after the stage. This empties `group`."""
    with batch_runner(_graph_of(file, stage, group[0])) as run:
        while group:
            values = group.pop(0)
            values |= zip(stage.outputs, run([values[index] for index in stage.inputs]), strict=True)
            yield {index: values[index] for index in stage.kept}


def _graph_of(file: msfile.Graph, stage: _Stage, example: _Values) -> msfile.Graph:
    tensors = list(file.tensors)
    for index in set(stage.inputs).difference(file.inputs):
        tensors[index] = msfile.Tensor(tensors[index].name, example[index].shape, TYPE_CODES[example[index].dtype])
    graph = prune(replace(file.edited(tensors, stage.nodes), inputs=tuple(stage.inputs), outputs=tuple(stage.outputs)))
    results = {graph.tensors[index].name for index in graph.producers()}
    entries = tuple(entry for entry in stage.composites if not results.isdisjoint(entry.results))
    return replace(Manifest({}, {}), composites=CompositeTable(entries=entries)).attached_to(graph)
