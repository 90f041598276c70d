"""Exports that the library itself makes, through `MSExportModelBuffer` and its sibling for Micro.

They serve `export(optimize=False)`, `export_micro_weights`, and files in which no network is stored for the compiler
to export. The caller holds the model's lock.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from mslite_train import capi
from mslite_train.arguments import format_items, suggest_names
from mslite_train.errors import InputError, ModelError, UnsupportedError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Constant, Manifest, read_manifest
from mslite_train.formats.msfile.repairs import is_repair, without_repairs
from mslite_train.formats.msfile.roles import VIEWS, find_roles
from mslite_train.runtime import weights
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer


def forward_tensor_names(file: ModelFile) -> list[str]:
    """Return the names of the tensors that the forward pass computes, which an export may have as its outputs."""
    names: list[str] = []
    for node in file.roles.forward:
        if not is_repair(node):
            # The further outputs of other nodes, such as dropout's mask, are for the backward pass.
            results = node.outputs if node.op == "Split" else node.outputs[:1]
            names.extend(file.graph.tensors[index].name for index in results)
    return names


def export_inference_model(trainer: Trainer, *, quantize: bool, outputs: Sequence[str] | None) -> bytes:
    """Return the bytes of a .ms inference model. `outputs` names tensors to give in place of the predictions."""
    known = forward_tensor_names(trainer.file)
    if unknown := [name for name in outputs or () if name not in known]:
        raise InputError(
            f"The forward pass has no tensor {format_items(unknown)}. {suggest_names(unknown[0], known[::-1])}"
        )
    quantization = capi.QuantizationType.WEIGHT if quantize else capi.QuantizationType.NONE
    with _export_session(trainer) as session:
        data = session.native.export_buffer(quantization=quantization, outputs=outputs or ())
    # The official exporter can fuse a chosen output away, or quantize a list of sizes, and report success.
    try:
        graph = replace(msfile.read(data), name="")
        msfile.check(graph)
    except ModelError as error:
        raise UnsupportedError(f"The runtime cannot make this export. In what it wrote, {error}.") from None
    if not read_manifest(trainer.file.graph):
        return data
    return msfile.write(_with_manifest(graph, trainer.file, outputs))


def export_micro_weights(trainer: Trainer, *, float16: bool, changeable: Sequence[str]) -> bytes:
    known = weights.names_of(trainer)
    if unknown := [name for name in changeable if name not in known]:
        raise InputError(f"The model has no weight {format_items(unknown)}. {suggest_names(unknown[0], known)}")
    with tempfile.TemporaryDirectory() as folder, _export_session(trainer) as session:
        path = os.path.join(folder, "weights")
        session.native.export_micro_weights(path, float16=float16, changeable=changeable)
        return Path(path).read_bytes()


def _with_manifest(export: msfile.Graph, file: ModelFile, outputs: Sequence[str] | None) -> msfile.Graph:
    """Give the export a manifest that is derived from the training file's, and put its outputs in order."""
    manifest = file.manifest
    # Only the predictions are known to hold the samples one after the other.
    is_batch_independent = manifest.batch_independent and set(outputs or ()) <= set(manifest.predictions)
    constants = {**manifest.constants, **_describe_folded_constants(file, export)}
    order = list(outputs or manifest.predictions)
    output_indices = {export.tensors[index].name: index for index in export.outputs}
    if sorted(order) == sorted(output_indices):
        export = replace(export, outputs=tuple(output_indices[name] for name in order), subgraphs=())
    manifest = replace(manifest.for_inference(), constants=constants, batch_independent=is_batch_independent)
    return manifest.attached_to(export)


def _describe_folded_constants(file: ModelFile, export: msfile.Graph) -> dict[str, Constant]:
    """Return manifest entries for the constants that the exporter has computed from other constants.

    A part or a view of a parameter is a parameter, which can go on training. Anything else is a buffer.
    """
    graph, constants = file.graph, file.manifest.constants
    roles = {name: constant.role for name, constant in constants.items()}
    for node in file.roles.forward:
        name = graph.tensors[node.outputs[0]].name
        input_names = [graph.tensors[index].name for index in node.inputs]
        input_roles = {roles[input_name] for input_name in input_names if input_name in roles}
        if input_roles:
            is_part = input_roles == {"parameter"} and node.op in (*VIEWS, "SliceFusion", "Concat")
            roles[name] = "parameter" if is_part and name not in file.manifest.detached else "buffer"
    stored = {tensor.name for tensor in export.tensors if tensor.is_constant}
    return {name: Constant(role) for name, role in roles.items() if name in stored and name not in constants}


@contextlib.contextmanager
def _export_session(trainer: Trainer) -> Iterator[Session]:
    """Yield a session in eval mode. The official library gets a second one, for a graph that it exports correctly."""
    if not trainer.extensions.has_official_faults:
        with trainer.eval_session() as session:
            yield session
        return
    graph = _with_constants_folded(without_repairs(trainer.snapshot()), trainer.file.manifest)
    session = trainer.build_session(graph, "for an export", runs=False)
    with session.native:
        session.set_mode(train=False)
        yield session


def _refuse_node(node: msfile.Node, inputs: object) -> NoReturn:
    raise UnsupportedError(
        f"The official library may export stale memory for {node}, which reads only constants. "
        "Save the model, and export it with MSLITE_HOME unset."
    )


def _with_constants_folded(graph: msfile.Graph, manifest: Manifest) -> msfile.Graph:
    """Compute in NumPy the forward nodes that read only constants, such as those that expand a class token.

    The official exporter would fold them into memory that it then uses again.
    """
    from mslite_train.compiler import ir
    from mslite_train.compiler.frontends.ms.lifting import Lifter

    forward = find_roles(graph, manifest).forward
    constant_indices = {index for index, tensor in enumerate(graph.tensors) if tensor.is_constant}
    for node in forward:
        if constant_indices.issuperset(node.inputs):
            constant_indices.update(node.outputs)
    foldable = [node for node in forward if node.outputs[0] in constant_indices]
    read_by_others = {index for node in forward if node.outputs[0] not in constant_indices for index in node.inputs}
    needed = [index for node in foldable for index in node.outputs if index in read_by_others]

    lifter = Lifter(graph, manifest, {}, _refuse_node)
    lifter.lift(foldable)
    arrays = ir.evaluate([lifter.values[index] for index in needed], {})
    # A new constant takes over each result's name and its readers.
    tensors = list(graph.tensors)
    replacements = {}
    for index, array in zip(needed, arrays, strict=True):
        tensors[index] = replace(tensors[index], name=f"{tensors[index].name}/unfolded")
        replacements[index] = len(tensors)
        tensors.append(graph.tensors[index].with_value(array.astype(lifter.values[index].dtype)))
    nodes = [replace(node, inputs=tuple(replacements.get(x, x) for x in node.inputs)) for node in graph.nodes]
    return graph.edited(tensors, nodes)
