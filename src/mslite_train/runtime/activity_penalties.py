"""Eval mode for `evaluate`, with the penalties of Keras's activity regularizers. The caller holds the model's lock.

In eval mode the library skips the nodes of those penalties. A model that has any is therefore evaluated in a second
native model, which lists them among its predictions.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.roles import LOSS_NAMES
from mslite_train.formats.msfile.sizes import SizeChoice
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer

_NEGATED_PENALTIES = "Default/activity"
_LOSS_NODE = f"Default/{LOSS_NAMES[1]}-activity"


@contextlib.contextmanager
def eval_session_with_penalties(
    trainer: Trainer, sized: SizeChoice | None
) -> Iterator[tuple[Session, Callable[[int], float]]]:
    """Yield a session in eval mode, and a function that sums the last run's penalties over its first n samples."""
    manifest = trainer.file.manifest
    penalties = next((term.activity for term in manifest.terms if term.activity), None)
    if penalties is None:
        with trainer.eval_session(sized) as session:
            yield session, lambda count: 0.0
        return
    graph = _with_negated_prediction(trainer.file.at_sizes(trainer.snapshot(), sized), penalties)
    session = trainer.build_session(graph, "for the activity penalties", loss=manifest.loss)
    with session.native:
        by_name = {tensor.name: tensor for tensor in session.predictions}
        session.predictions = [by_name[name] for name in manifest.predictions]
        session.set_mode(train=False)
        yield session, lambda count: -float(by_name[_NEGATED_PENALTIES].read()[:count].sum())


def _with_negated_prediction(graph: Graph, name: str) -> Graph:
    """Make the negative of that tensor a prediction, which to the library is whatever a loss node reads."""
    source = next(index for index, tensor in enumerate(graph.tensors) if tensor.name == name)
    shape = graph.tensors[source].shape
    negated = len(graph.tensors)
    loss = negated + 1
    tensors = [*graph.tensors, Tensor(_NEGATED_PENALTIES, shape), Tensor(_LOSS_NODE, shape)]
    nodes = [
        *graph.nodes,
        Node(_NEGATED_PENALTIES, "Neg", (source,), (negated,)),
        Node(_LOSS_NODE, "Neg", (negated,), (loss,)),
    ]
    return replace(graph.edited(tensors, nodes), outputs=(*graph.outputs, loss))
