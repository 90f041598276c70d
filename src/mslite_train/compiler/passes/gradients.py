"""Reverse-mode automatic differentiation: adds the nodes that compute the gradient of a loss for each parameter.

Each operator has its own gradient rule in `ops`. This pass applies the rules from the loss backwards, and adds up the
contributions for a value that several nodes read. Unrolled recurrent layers give many, so those sums are batched.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping

from mslite_train.arguments import format_items
from mslite_train.compiler import ops
from mslite_train.compiler.ir import Phase, Role, Value, ancestors, rebuild, scope
from mslite_train.compiler.ir.sizes import examples_of
from mslite_train.compiler.passes.parameters import patterns_for, values_requiring_gradient
from mslite_train.errors import Option, UnsupportedError

_MIN_BATCHED_TERMS = 4


def gradients_of(loss: Value, trainable: set[Value]) -> dict[Value, Value]:
    """Return the gradient for each trainable parameter that the loss depends on, in the order of their first use."""
    order = ancestors([loss])
    requires_gradient = values_requiring_gradient(order, trainable)
    terms = defaultdict(list, {loss: [ops.full(loss.shape, 1, loss.dtype)]})  # Their sum is a value's gradient.
    without_rule = []
    for y in reversed(order):
        if not y.op or y not in terms or y not in requires_gradient:
            continue
        if not y.op.gradient:
            without_rule.append(y)
            continue
        with scope(y.layer, Phase.BACKWARD):
            dy = _sum_terms(terms.pop(y))
            for x, dx in zip(y.inputs, y.op.gradient(dy, y, *y.inputs, **y.attrs), strict=True):
                if dx and x in requires_gradient:
                    terms[x].append(ops.sum_to(dx, x.shape) if y.op.elementwise else dx)
    if without_rule:
        raise _missing_rule_error(without_rule, {x.name: x for x in order if x.role is Role.PARAMETER})
    reached = dict.fromkeys(x for y in order for x in y.inputs if x in trainable and x in terms)
    with scope("parameters", Phase.BACKWARD):
        return {x: _sum_terms(terms[x]) for x in reached}


def _sum_terms(terms: list[Value]) -> Value:
    """Add up the contributions to one gradient, with fewer and larger nodes where their form allows it."""
    keys = [_batching_key(term) for term in terms]
    groups = defaultdict(list)
    for term, key in zip(terms, keys, strict=True):
        groups[key].append(term)
    batched = {key: _batched_sum(group) for key, group in groups.items() if key and len(group) >= _MIN_BATCHED_TERMS}
    remaining = [term for term, key in zip(terms, keys, strict=True) if key not in batched]
    if concatenated := _concatenate_slice_gradients(remaining):
        remaining = [concatenated]
    return functools.reduce(ops.add, [*batched.values(), *remaining])


def _skip_reshape(x: Value) -> Value:
    return x.inputs[0] if x.op is ops.reshape else x


def _batching_key(term: Value) -> Hashable:
    """Return a key that is equal for terms that `_batched_sum` can merge, or None.

    Those are sums over the rows of matrices: `x.T @ dy` for a weight, or `dy.sum(0)` for a bias.
    """
    node = _skip_reshape(term)
    is_weight_gradient = node.op is ops.matmul and node.attrs["flips"] == (True, False)
    is_bias_gradient = node.op is ops.reduce_sum and node.attrs["axes"] == (0,)
    if (is_weight_gradient or is_bias_gradient) and all(x.rank == 2 for x in node.inputs):
        return node.op, *(x.shape for x in node.inputs)
    return None


def _batched_sum(terms: list[Value]) -> Value:
    """Turn `x1.T @ dy1 + x2.T @ dy2 + ...` into one matmul of the stacked operands, and likewise for sums.

    A recurrent weight has such a term for each step. The steps are stacked in their forward order, as those of the
    layer's input are.
    """
    nodes = [_skip_reshape(term) for term in reversed(terms)]
    operands = []
    for steps in zip(*(node.inputs for node in nodes), strict=True):
        stacked = ops.join([ops.reshape(x, shape=(1, *x.shape)) for x in steps], 0)
        operands.append(ops.view(stacked, -1, stacked.shape[-1]))
    return ops.reshape(rebuild(nodes[0], operands), shape=terms[0].shape)


def _concatenate_slice_gradients(terms: list[Value]) -> Value | None:
    """Return the sum of `terms` as one concatenation, or None unless they are the gradients of adjacent slices.

    The gradient of a slice, such as one time step, is padded with zeros to the full size, which this saves.
    """
    if len(terms) < 2:
        return None
    first = terms[0]
    if any(term.op is not ops.pad or term.attrs["axes"] != first.attrs["axes"][:1] for term in terms):
        return None
    (axis,) = first.attrs["axes"]
    slices = []
    offset = 0
    for term in sorted(terms, key=lambda term: examples_of(term.attrs["before"])):
        if term.attrs["before"] != (offset,) or term.attrs["fill"]:
            return None
        slices.append(term.inputs[0])
        offset += term.inputs[0].shape[axis]
    return ops.pad_or_crop(ops.join(slices, axis), {axis: (0, first.shape[axis] - offset)})


def _missing_rule_error(nodes: list[Value], parameters: Mapping[str, Value]) -> UnsupportedError:
    """Name the nodes that have no gradient rule, and suggest training only the parameters that come after them."""
    upstream = set(ancestors(nodes))
    reachable = [name for name, x in parameters.items() if x not in upstream]
    if reachable:
        patterns = patterns_for(reachable, parameters.keys() - set(reachable))
        quoted = [repr(pattern) for pattern in patterns]
        advice = f"Freeze what comes before it: {Option.TRAINABLE_PATTERNS.spell(patterns, ' '.join(quoted))}."
    else:
        advice = "No parameter comes after it."
    first, *others = map(_operator_name, nodes)
    also = f" (nor for {format_items(dict.fromkeys(others))})" if others else ""
    return UnsupportedError(f"There is no gradient rule for the {first} node {nodes[0].layer!r}{also}. {advice}")


def _operator_name(y: Value) -> str:
    assert y.op
    return str(y.attrs["node"].op) if y.op is ops.native else y.op.name
