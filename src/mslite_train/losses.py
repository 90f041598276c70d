"""The losses, with PyTorch's definitions. Each is a forward function: training differentiates it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from mslite_train import ops
from mslite_train.arguments import listing, whole_number
from mslite_train.errors import InputError, ModelError
from mslite_train.ir import FLOAT, INT, Graph, Op, Phase, Role, Value, need, rebuilt, scope
from mslite_train.passes.classes import class_axis

__all__ = ["CrossEntropy"]

# The least that float32 can tell from 0, and from 1.
_TINY, _EPSILON = 1e-37, 2.0**-24


@dataclass(frozen=True)
class Term:
    """A loss on one output. `batch_axis` is that of the labels."""

    labels: Value
    value: Value
    batch_axis: int


def _before(activation: Op, output: Value, axis: int | None = None) -> Value | None:
    """What the output would be without its last softmax or sigmoid, if it has one."""
    if output.op in (ops.reshape, ops.transpose):
        (x,) = output.inputs
        inner: Sequence[int | None] = (
            [None] if axis is None else [at for at, size in enumerate(x.shape) if size == output.shape[axis]]
        )
        logits = next(filter(None, (_before(activation, x, at) for at in inner)), None)
        return logits and rebuilt(output, [logits])
    return output.inputs[0] if output.op is activation and output.attrs.get("axes", (axis,)) == (axis,) else None


def _log(chances: Value, least: float = _TINY) -> Value:
    return ops.log(ops.clip(chances, least, 2))


def _read(output: Value) -> Value:
    """A runtime predicts what its loss reads, so no rewrite may look through this."""
    return ops.stand_in(output, output)


@dataclass(frozen=True, kw_only=True)
class CrossEntropy:
    """Cross-entropy with class numbers as labels. `axis` is the output's class axis, if the graph does not tell."""

    axis: int | None = None

    def __post_init__(self) -> None:
        if self.axis is not None:
            whole_number("axis", self.axis, -8, 7)


def _cross_entropy(loss: CrossEntropy, output: Value, batch_axis: int) -> Term:
    if output.rank >= 2:
        axis = class_axis(output, batch_axis) if loss.axis is None else ops.axis_of(loss.axis, output.rank)
        need(axis != batch_axis, f"axis {axis} of its output holds the batch, and so not the classes")
    if output.rank < 2 or output.shape[axis] < 2:
        raise ModelError(
            f"cross-entropy needs two classes or more for each row, and the output has the shape {output.shape}. "
            "For a single score, use loss='binary_cross_entropy'"
        )
    labels = Value(output.shape[:axis] + output.shape[axis + 1 :], INT, Role.LABEL, "labels")
    source = _before(ops.softmax, output, axis)
    logits = ops.stand_in(_log(_read(output)), source) if source else _read(output)
    rows = ops.view(ops.move_axis(logits, axis, -1), -1, output.shape[axis])
    return Term(labels, ops.cross_entropy(rows, ops.view(labels, -1)), batch_axis - (axis < batch_axis))


def _binary_cross_entropy(output: Value, labels: Value) -> Value:
    logits = _read(output)
    if source := _before(ops.sigmoid, output):
        logits = ops.stand_in(_log(logits) - _log(1 - logits, _EPSILON), source)
    return ops.binary_cross_entropy(logits, labels)


_BY_ELEMENT: dict[str, Callable[[Value, Value], Value]] = {
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": lambda output, labels: ops.square(_read(output) - labels),
    "l1": lambda output, labels: ops.absolute(_read(output) - labels),
}


def parse(loss: object) -> CrossEntropy | str:
    if isinstance(loss, CrossEntropy) or (isinstance(loss, str) and loss in _BY_ELEMENT):
        return loss
    if not isinstance(loss, str) or loss != "cross_entropy":
        raise InputError(f"loss must be one of {listing(['cross_entropy', *_BY_ELEMENT])}, got {loss!r}.")
    return CrossEntropy()


def with_loss(graph: Graph, loss: CrossEntropy | str) -> Graph:
    ((name, output),) = graph.outputs.items()
    batch_axis = graph.batch_axes.get(name, 0)
    with scope(loss if isinstance(loss, str) else "cross_entropy", Phase.LOSS):
        if isinstance(loss, CrossEntropy):
            term = _cross_entropy(loss, output, batch_axis)
        else:
            labels = Value(output.shape, FLOAT, Role.LABEL, "labels")
            term = Term(labels, ops.mean(_BY_ELEMENT[loss](output, labels)), batch_axis)
    while term.labels.name in {name, *(x.name for x in graph.inputs)}:
        term.labels.name += "_"
    axes = {**graph.batch_axes, term.labels.name: term.batch_axis}
    return replace(graph, inputs=(*graph.inputs, term.labels), loss=term.value, batch_axes=axes)
