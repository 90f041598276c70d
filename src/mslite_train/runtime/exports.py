"""The runtime's own exports of a training run. The caller holds the lock."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from mslite_train import capi
from mslite_train.arguments import listing, suggestion
from mslite_train.errors import InputError, ModelError, UnsupportedError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Constant, Manifest, stored_manifest
from mslite_train.formats.msfile.repairs import is_repair, without_repairs
from mslite_train.formats.msfile.roles import VIEWS, find_roles
from mslite_train.runtime import weights
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer


def tensor_names(trainer: Trainer) -> list[str]:
    """Of what the forward pass computes."""
    tensors, forward = trainer.file.graph.tensors, (node for node in trainer.file.roles.forward if not is_repair(node))
    return [tensors[index].name for node in forward for index in node.outputs[: None if node.op == "Split" else 1]]


def inference_model(trainer: Trainer, *, quantize: bool, outputs: Sequence[str] | None) -> bytes:
    known = tensor_names(trainer)
    if unknown := [name for name in outputs or () if name not in known]:
        raise InputError(f"The forward pass has no tensor {listing(unknown)}. {suggestion(unknown[0], known[::-1])}")
    quantization = capi.QuantizationType.WEIGHT if quantize else capi.QuantizationType.NONE
    with _exporting(trainer) as session:
        data = session.native.export_buffer(quantization=quantization, outputs=outputs or ())
    # The official exporter can fuse a chosen output away, or quantize a list of sizes, and report success.
    try:
        msfile.check(graph := replace(msfile.read(data), name=""))
    except ModelError as error:
        raise UnsupportedError(f"The runtime cannot make this export. In what it wrote, {error}.") from None
    if not stored_manifest(trainer.file.graph):
        return data
    manifest = trainer.file.manifest
    # Only the predictions are known to hold the rows one after the other.
    apart = manifest.batch_independent and set(outputs or ()) <= set(manifest.predictions)
    constants = {**manifest.constants, **_folded(trainer, graph)}
    order = list(outputs or manifest.predictions)
    if sorted(order) == sorted(places := {graph.tensors[index].name: index for index in graph.outputs}):
        graph = replace(graph, outputs=tuple(places[name] for name in order), subgraphs=())
    return msfile.write(
        replace(manifest.for_inference(), constants=constants, batch_independent=apart).attached_to(graph)
    )


@contextlib.contextmanager
def _exporting(trainer: Trainer) -> Iterator[Session]:
    if not trainer.extensions.has_official_faults:
        with trainer.eval_session() as session:
            yield session
        return
    session = trainer.build_session(
        _with_constants_folded(without_repairs(trainer.snapshot()), trainer.file.manifest), "for an export", runs=False
    )
    with session.native:
        session.set_mode(train=False)
        yield session


def _with_constants_folded(graph: msfile.Graph, manifest: Manifest) -> msfile.Graph:
    """The official exporter folds a class token and the like into memory that it uses again, so it is left none."""
    from mslite_train.compiler import ir
    from mslite_train.compiler.frontends.ms.lifting import Lifter

    def no_rule(node: msfile.Node, inputs: object) -> NoReturn:
        raise UnsupportedError(
            f"The official library may export stale memory for {node}, which reads only constants. "
            "Save the model, and export it with MSLITE_HOME unset."
        )

    forward, fixed = find_roles(graph, manifest).forward, {i for i, t in enumerate(graph.tensors) if t.constant}
    for node in forward:
        fixed.update(node.outputs if fixed.issuperset(node.inputs) else ())
    folded = {node.outputs: node for node in forward if node.outputs[0] in fixed}
    read = {index for node in forward if node.outputs not in folded for index in node.inputs}
    needed = [index for outputs in folded for index in outputs if index in read]
    lifter = Lifter(graph, manifest, {}, no_rule)
    lifter.lift(list(folded.values()))
    tensors, moved = list(graph.tensors), {}
    for index, array in zip(needed, ir.evaluate([lifter.values[index] for index in needed], {}), strict=True):
        tensors[index], moved[index] = replace(tensors[index], name=f"{tensors[index].name}/unfolded"), len(tensors)
        tensors.append(graph.tensors[index].holding(array.astype(lifter.values[index].dtype)))
    nodes = (replace(node, inputs=tuple(moved.get(index, index) for index in node.inputs)) for node in graph.nodes)
    return graph.edited(tensors, nodes)


def _folded(trainer: Trainer, export: msfile.Graph) -> dict[str, Constant]:
    """The export has computed what reads only constants. A part or a view of a parameter can go on training."""
    graph, constants = trainer.file.graph, trainer.file.manifest.constants
    roles = {name: constant.role for name, constant in constants.items()}
    for node in trainer.file.roles.forward:
        name = graph.tensors[node.outputs[0]].name
        read = [roles.get(graph.tensors[index].name) for index in node.inputs]
        if any(read):
            is_part = set(filter(None, read)) == {"parameter"} and node.op in (*VIEWS, "SliceFusion", "Concat")
            roles[name] = "parameter" if is_part and name not in trainer.file.manifest.detached else "buffer"
    stored = {tensor.name for tensor in export.tensors if tensor.constant}
    return {name: Constant(role) for name, role in roles.items() if name in stored and name not in constants}


def micro_weights(trainer: Trainer, *, float16: bool, changeable: Sequence[str]) -> bytes:
    known = weights.names_of(trainer)
    if unknown := [name for name in changeable if name not in known]:
        raise InputError(f"The model has no weight {listing(unknown)}. {suggestion(unknown[0], known)}")
    with tempfile.TemporaryDirectory() as folder, _exporting(trainer) as session:
        scratch = os.path.join(folder, "weights")
        session.native.export_micro_weights(scratch, float16=float16, changeable=changeable)
        return Path(scratch).read_bytes()
