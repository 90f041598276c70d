"""Finds the bias and the ReLU that belong to a layer, for formats whose kernels do all three at once."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Op, Value, rebuilt, rewrite
from mslite_train.compiler.passes.folding import bias_of, is_weighted, keeps_channels

_RECTIFIERS = (ops.relu, ops.relu6)


@dataclass(frozen=True)
class Layer:
    """Any computed value is one, with nothing after it."""

    core: Value
    bias: Value | None = None
    activation: Op | None = None


def _is_layer(x: Value) -> bool:
    pair = bias_of(x, x.inputs)
    return is_weighted(pair[0] if pair else x)


def with_layers_together(graph: Graph) -> Graph:
    """Moves a bias and a ReLU in front of the reshapes that follow their layer."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        pair, moves = bias_of(y, inputs), []
        if not (pair or y.op in _RECTIFIERS):
            return None
        x = pair[0] if pair else inputs[0]
        while keeps_channels(x) and x.size <= 2 * y.size >= x.inputs[0].size:
            moves.append(x)
            x = x.inputs[0]
        if not _is_layer(x):
            return None
        x = x + ops.view(pair[1], -1) if pair else rebuilt(y, [x])
        for move in reversed(moves):
            x = rebuilt(move, [x])
        return x

    return rewrite(graph, rule)


def layers_of(graph: Graph) -> dict[Value, Layer]:
    """By their last value, in an order in which they can be computed."""
    order = [y for y in graph.values() if y.op]
    readers = Counter([*graph.outputs.values(), *(x for y in order for x in y.inputs)])
    found: dict[Value, Layer] = {}
    for y in order:
        pair = bias_of(y, y.inputs)
        x = pair[0] if pair else y.inputs[0]
        before = found.get(x) if readers[x] == 1 else None
        weighted = bool(before and not before.activation and is_weighted(before.core))
        if before and weighted and pair and pair[1].rank == 1 and not before.bias:
            found[y] = Layer(found.pop(x).core, pair[1])
        elif (
            before
            and y.op in _RECTIFIERS
            and (weighted or (x.op is ops.add and x.rank <= 4 and x.quant_params is None))
        ):
            found[y] = Layer(found.pop(x).core, before.bias, y.op)
        else:
            found[y] = Layer(y)
    return found
