"""Leaves the steps that Keras has masked out of a loss."""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Graph, Value, copied, literal


def without_masked_steps(graph: Graph, output: str, losses: Value, counts: Value | None) -> tuple[Value, Value | None]:
    """The losses and what each adds to their divisor, both 0 at a masked step. Call it in the scope of the loss.

    Losses that have no axis of steps are returned as they are, as after a head that pools the steps.
    """
    mask = graph.masks.get(output)
    if mask is None or losses.shape[: mask.rank] != mask.shape or graph.outputs[output].rank <= mask.rank:
        return losses, counts
    # The runtime would take a node of the network that the loss reads for an output, so the loss gets its own.
    (kept,) = copied([mask], {})
    kept = ops.unsqueeze(kept, *range(mask.rank, losses.rank))
    counted = ops.expand(literal(1, FLOAT) if graph.divides_by_all_steps else ops.as_float(kept), losses.shape)
    return ops.where(kept, losses, 0), counted if counts is None else counts * counted
