"""Inference models of a training run. The caller holds the lock."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mslite_train import capi, msfile
from mslite_train.arguments import listing, suggestion
from mslite_train.errors import InputError, ModelError, UnsupportedError
from mslite_train.msfile.manifest import Constant, stored_manifest
from mslite_train.msfile.roles import VIEWS
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer


def inference_model(trainer: Trainer, *, quantize: bool, outputs: Sequence[str] | None) -> bytes:
    tensors, forward = trainer.graph.tensors, trainer.roles.forward
    known = [tensors[index].name for node in forward for index in node.outputs[: None if node.op == "Split" else 1]]
    if outputs is not None and (not outputs or len(set(outputs)) < len(outputs)):
        raise InputError(f"outputs needs at least one name, and each once. Got {outputs}.")
    if unknown := [name for name in outputs or () if name not in known]:
        raise InputError(f"The forward pass has no tensor {listing(unknown)}. {suggestion(unknown[0], known[::-1])}")
    quantization = capi.QuantizationType.WEIGHT if quantize else capi.QuantizationType.NONE
    with trainer.in_eval_mode(exporting=True) as session:
        data = session.native.export_buffer(quantization=quantization, outputs=outputs or ())
    # The official exporter can fuse a chosen output away, or quantize a list of sizes, and report success.
    try:
        msfile.check(graph := replace(msfile.read(data), name=""))
    except ModelError as error:
        raise UnsupportedError(f"The runtime cannot make this export. In what it wrote, {error}.") from None
    if not stored_manifest(trainer.graph):
        return data
    manifest = trainer.manifest
    # Only the predictions are known to hold the rows one after the other.
    apart = manifest.rows_apart and set(outputs or ()) <= set(manifest.predictions)
    constants = {**manifest.constants, **_folded(trainer, graph)}
    return msfile.write(
        replace(manifest, constants=constants, rows_apart=apart, predictions=(), loss=None).attached_to(graph)
    )


def _folded(trainer: Trainer, export: msfile.Graph) -> dict[str, Constant]:
    """The export has computed what reads only constants. A part or a view of a parameter can go on training."""
    graph, constants = trainer.graph, trainer.manifest.constants
    roles = {name: constant.role for name, constant in constants.items()}
    for node in trainer.roles.forward:
        read = [roles.get(graph.tensors[index].name) for index in node.inputs]
        if any(read):
            is_part = set(filter(None, read)) == {"parameter"} and node.op in (*VIEWS, "SliceFusion", "Concat")
            roles[graph.tensors[node.outputs[0]].name] = "parameter" if is_part else "buffer"
    stored = {tensor.name for tensor in export.tensors if tensor.constant}
    return {name: Constant(role) for name, role in roles.items() if name in stored and name not in constants}


def micro_weights(trainer: Trainer, *, float16: bool, changeable: Sequence[str]) -> bytes:
    known = weights.names_of(trainer)
    if unknown := [name for name in changeable if name not in known]:
        raise InputError(f"The model has no weight {listing(unknown)}. {suggestion(unknown[0], known)}")
    with tempfile.TemporaryDirectory() as folder, trainer.in_eval_mode(exporting=True) as session:
        scratch = os.path.join(folder, "weights")
        session.native.export_micro_weights(scratch, float16=float16, changeable=changeable)
        return Path(scratch).read_bytes()
