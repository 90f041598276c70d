"""Helpers that reduce a loss: to one number, to one for each sample, or to the time steps that are not masked."""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import FLOAT, Graph, Value, copy_values, literal
from mslite_train.compiler.ir.sizes import are_equal, exact_quotient

_MAX_DEPTH = 32  # How many nodes `split_by_sample` follows back from a loss.


def sum_all(x: Value) -> Value:
    return ops.reduce_sum(ops.view(x, -1), axes=(0,))


def sample_means(x: Value, batch_size: int) -> Value:
    """Return the mean of each sample's elements. The samples lie along the first axis."""
    if x.size != batch_size:
        x = ops.reduce_mean(ops.view(x, batch_size, -1), axes=(1,))
    return ops.view(x, batch_size)


def split_by_sample(loss: Value, batch_size: int, depth: int = 0) -> Value | None:
    """Undo the reduction in a scalar loss: return a value for each sample, whose mean is `loss`.

    That works for a mean or a sum over the batch, and for linear combinations of such: `2 * a.mean() + b.mean()` gives
    `2 * a + b`. For anything else, the result is None.
    """
    if not loss.depends_on_inputs:
        return ops.expand(ops.view(loss, 1), (batch_size,))
    if depth > _MAX_DEPTH or not loss.op:
        return None
    if loss.op in (ops.reduce_mean, ops.reduce_sum) and loss.inputs[0].size != 1:
        (x,) = loss.inputs
        if exact_quotient(x.shape[0], batch_size) is None:
            return None
        return sample_means(x, batch_size) * (x.size if loss.op is ops.reduce_sum else 1)
    if not _is_linear(loss):
        return None
    splits = [split_by_sample(x, batch_size, depth + 1) for x in loss.inputs]
    operands = [split for split in splits if split]
    if len(operands) < len(splits):
        return None
    return operands[0] if loss.op is ops.reshape else loss.op(*operands)


def _is_linear(y: Value) -> bool:
    if y.op is ops.multiply:
        return not all(x.depends_on_inputs for x in y.inputs)
    if y.op is ops.divide:
        return not y.inputs[1].depends_on_inputs
    return y.op in (ops.add, ops.subtract, ops.negative, ops.reshape)


def without_masked_steps(
    graph: Graph, output_name: str, losses: Value, counts: Value | None
) -> tuple[Value, Value | None]:
    """Zero the losses at the time steps that Keras has masked in that output. Call this in the scope of the loss.

    `counts` is what each loss adds to the divisor of their mean, and is zeroed likewise. Losses that have no axis of
    steps, as after a head that pools the steps, are returned as they are.
    """
    mask = graph.masks.get(output_name)
    if (
        mask is None
        or graph.outputs[output_name].rank <= mask.rank
        or not are_equal(losses.shape[: mask.rank], mask.shape)
    ):
        return losses, counts
    # The runtime would take a node of the network that the loss reads for an output, so the loss gets its own copy.
    (mask,) = copy_values([mask], {})
    mask = ops.unsqueeze(mask, *range(mask.rank, losses.rank))
    step_counts = ops.expand(literal(1, FLOAT) if graph.divides_by_all_steps else ops.as_float(mask), losses.shape)
    masked_losses = ops.where(mask, losses, 0)
    return masked_losses, step_counts if counts is None else counts * step_counts
