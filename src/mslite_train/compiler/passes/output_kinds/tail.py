"""Finds the tail of an output: the nodes after its last layers, which alone decide what kind of values it holds.

In `softmax(dense(features)).mean(axis=1)`, the tail is the dense layer's bias, the softmax and the mean.
"""

from __future__ import annotations

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Value, ancestors, rebuild, scope
from mslite_train.compiler.ir.sizes import analysis
from mslite_train.compiler.passes.composites import decomposition
from mslite_train.compiler.passes.output_kinds.fusion import fuse_activation
from mslite_train.compiler.passes.patterns import LINEAR_LAYER_OPS, constant_data
from mslite_train.system import lazy


def _is_layer(y: Value) -> bool:
    """Whether `y` is a layer whose result is no probability, whatever its input is.

    That holds for any norm, a recurrent layer, and for weights that are unknown, all zero, or negative in places.
    Other weights may just average their input.
    """
    if y.op not in LINEAR_LAYER_OPS or all(x.depends_on_inputs for x in y.inputs):
        return y.op in (ops.batch_norm, ops.norm, ops.recurrent)
    weights = constant_data(min(y.inputs, key=lambda x: x.depends_on_inputs))
    # The first block nearly always settles it, which saves reading a large matrix.
    if weights is None or any(block.min() < 0 for block in lazy.blocks(weights)):
        return True
    return not any(block.any() for block in lazy.blocks(weights))


@analysis()
def find_tail(output: Value) -> tuple[list[Value], set[Value]]:
    """Return the values from the last layers to `output`, in order, and the layers and constants where they start."""
    visited: set[Value] = set()
    starts: set[Value] = set()
    pending = [output]
    while pending:
        y = pending.pop()
        if y in visited:
            continue
        visited.add(y)
        # The softmax of a constant belongs to the tail, since it may hold the weights of a mean.
        if _is_layer(y) or not (y.depends_on_inputs or y.op is ops.softmax):
            starts.add(y)
        else:
            pending.extend(y.inputs)
    return ancestors([output], starts), starts


def fuse_tail(output: Value) -> dict[Value, Value]:
    """Make one operator of each decomposed softmax or sigmoid in the tail. Return the new value of all that change.

    Attention is decomposed, since it may be a weighted mean of probabilities.
    """
    replacements: dict[Value, Value] = {}
    order, starts = find_tail(output)
    for y in order:
        if not y.op or y in starts:
            continue
        result = y
        with scope(y.layer, y.phase):
            if any(x in replacements for x in y.inputs):
                result = rebuild(y, [replacements.get(x, x) for x in y.inputs])
            if result.op is ops.attention:
                (result,) = decomposition(result, result.inputs)
            result = fuse_activation(result) or result
        if result is not y:
            result.name = result.name or y.name
            replacements[y] = result
    return replacements
