"""Drops the class names of an output when loaded weights replace its head. The caller holds the model's lock."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from mslite_train.formats.msfile.roles import CONVOLUTIONS
from mslite_train.runtime import weights
from mslite_train.runtime.model_file import ModelFile
from mslite_train.runtime.trainer import Trainer

_LAYER_OPS = "MatMulFusion", "FullConnection", *CONVOLUTIONS


def forget_names_of_replaced_heads(trainer: Trainer, changed_names: Collection[str]) -> None:
    """Drop the class names of each output whose head's matrix is among the weights `changed_names`.

    A head with another matrix may have other classes. One that only gets another bias keeps its own.
    """
    file = trainer.file
    matrices = {file.roles.weights.get(name) for name in changed_names if len(weights.shape_of(trainer, name)) > 1}
    replaced_outputs = {
        file.graph.tensors[output].name
        for output in file.roles.predictions
        if not matrices.isdisjoint(_tensors_of_head(trainer.file, output))
    }
    metadata = file.manifest.metadata
    class_names = {output: names for output, names in metadata.class_names.items() if output not in replaced_outputs}
    file.set_metadata(replace(metadata, class_names=class_names))


def _tensors_of_head(file: ModelFile, output: int) -> set[int]:
    """Return the tensors that an output depends on, back to the weights of the last dense layer or convolution."""
    forward_nodes = file.roles.forward
    activations = set(file.graph.inputs)
    for node in forward_nodes:
        if not activations.isdisjoint(node.inputs):
            activations.update(node.outputs)
    head = {output}
    for node in reversed(forward_nodes):
        if not head.isdisjoint(node.outputs):
            head.update(index for index in node.inputs if node.op not in _LAYER_OPS or index not in activations)
    return head
