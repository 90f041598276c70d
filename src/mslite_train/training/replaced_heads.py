"""Class names belong to a head, and go when a file brings another. The caller holds the lock."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from mslite_train.formats.msfile.roles import CONVOLUTIONS
from mslite_train.runtime import weights
from mslite_train.runtime.trainer import Trainer

_LAYERS = "MatMulFusion", "FullConnection", *CONVOLUTIONS


def forget_names_of_replaced_heads(trainer: Trainer, changed: Collection[str]) -> None:
    """A head with another matrix may have other classes. One that only gets another bias keeps its own."""
    metadata = trainer.file.manifest.metadata
    matrices = {trainer.file.roles.weights.get(name) for name in changed if len(weights.shape_of(trainer, name)) > 1}
    replaced = {
        trainer.file.graph.tensors[output].name
        for output in trainer.file.roles.predictions
        if not matrices.isdisjoint(_tensors_of_head(trainer, output))
    }
    kept = {output: names for output, names in metadata.class_names.items() if output not in replaced}
    trainer.file.set_metadata(replace(metadata, class_names=kept))


def _tensors_of_head(trainer: Trainer, output: int) -> set[int]:
    """What the output is computed from, back to the last dense layer or convolution and its weights."""
    varying = set(trainer.file.graph.inputs)
    for node in trainer.file.roles.forward:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    found = {output}
    for node in reversed(trainer.file.roles.forward):
        if not found.isdisjoint(node.outputs):
            found.update(index for index in node.inputs if node.op not in _LAYERS or index not in varying)
    return found
