"""Fills the inputs of a training session. The caller holds the model's lock.

A session's inputs are those of the model's graph, then the sample weights once any were given, and then the dropout
masks if NumPy draws them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mslite_train.formats.msfile import Graph, edits
from mslite_train.runtime import masks
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.session import Session

if TYPE_CHECKING:
    from mslite_train.runtime.trainer import Trainer


def with_extra_inputs(trainer: Trainer, graph: Graph, *, seeds_dropout: bool) -> Graph:
    """Return `graph` with the inputs for sample weights and dropout masks that the run needs."""
    if trainer.state.uses_sample_weights:
        graph = edits.with_constants_as_inputs(graph, trainer.file.sample_weight_names)
    if seeds_dropout and trainer.file.dropout_layers and not trainer.extensions.can_seed_dropout:
        graph = masks.with_mask_inputs(graph)
    return graph


def feed(trainer: Trainer, session: Session, batch: Sequence[Array], key: masks.MaskKey) -> None:
    """Fill every input. `batch` has the graph's, and may go on with each loss term's sample weights, by default 1."""
    inputs = session.inputs
    for position, array in enumerate(batch):  # This is faster than a strict zip.
        inputs[position][...] = array
    if len(inputs) == len(batch):
        return
    first_mask = len(trainer.file.graph.inputs)
    if trainer.state.uses_sample_weights:
        first_mask += len(trainer.file.sample_weight_names)
    for sample_weights in inputs[len(batch) : first_mask]:
        sample_weights[...] = 1
    if inputs[first_mask:]:
        masks.draw_masks(key, trainer.file.dropout_layers, inputs[first_mask:])
