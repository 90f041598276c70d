"""Eval mode with the penalties of Keras's activity regularizers. The caller holds the lock."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.roles import LOSS_NAMES
from mslite_train.formats.msfile.sizes import Sized
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer

_NEGATED, _READER = "Default/activity", f"Default/{LOSS_NAMES[1]}-activity"


def _predicting(graph: Graph, name: str) -> Graph:
    """In eval mode the runtime computes only what a loss node reads, so one is added for that tensor."""
    source, first = next(at for at, tensor in enumerate(graph.tensors) if tensor.name == name), len(graph.tensors)
    tensors = [Tensor(label, graph.tensors[source].shape) for label in (_NEGATED, _READER)]
    nodes = [Node(_NEGATED, "Neg", (source,), (first,)), Node(_READER, "Neg", (first,), (first + 1,))]
    return replace(
        graph.edited([*graph.tensors, *tensors], [*graph.nodes, *nodes]), outputs=(*graph.outputs, first + 1)
    )


@contextlib.contextmanager
def in_eval_mode(trainer: Trainer, sized: Sized | None) -> Iterator[tuple[Session, Callable[[int], float]]]:
    """The trainer's eval mode, and a function that sums the last run's penalties over that many first rows."""
    name = next((term.activity for term in trainer.file.manifest.terms if term.activity), None)
    if name is None:
        with trainer.eval_session(sized) as session:
            yield session, lambda count: 0.0
        return
    session = trainer.build_session(
        _predicting(trainer.file.at_sizes(trainer.snapshot(), sized), name),
        "for the activity penalties",
        loss=trainer.file.manifest.loss,
    )
    with session.native:
        found = {tensor.name: tensor for tensor in session.predictions}
        session.predictions = [found[output] for output in trainer.file.manifest.predictions]
        session.set_mode(train=False)
        yield session, lambda count: -float(found[_NEGATED].read()[:count].sum())
