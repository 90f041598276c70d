"""Groups a convolution or matmul with the bias and the ReLU after it, for formats whose kernels do all three at once.

The graph has `relu(conv(x, W) + b)` as three nodes. A backend that calls `fuse_layers` gets them as one `FusedLayer`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from mslite_train.compiler import ops
from mslite_train.compiler.ir import Graph, Op, Value, rebuild, rewrite
from mslite_train.compiler.ir.sizes import example_of, examples_of
from mslite_train.compiler.passes.folding import is_weighted_layer, keeps_channels, match_bias_add
from mslite_train.compiler.passes.patterns import count_readers

_RELU_OPS = (ops.relu, ops.relu6)


@dataclass(frozen=True)
class FusedLayer:
    """Stands for `activation(core + bias)`. A node that fuses with no other is a layer with only a `core`."""

    core: Value
    bias: Value | None = None
    activation: Op | None = None

    def completed(self, core: Value, bias: Value | None) -> Value:
        """Return the layer's result for another core and bias, such as quantized ones."""
        result = core + bias if bias else core
        return self.activation(result) if self.activation else result


def with_fusable_nodes_adjacent(graph: Graph) -> Graph:
    """Move a bias or a ReLU next to its layer: `relu(reshape(conv(x)))` becomes `reshape(relu(conv(x)))`."""

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        bias_add = match_bias_add(y, inputs)
        if not bias_add and y.op not in _RELU_OPS:
            return None
        x, bias = bias_add or (inputs[0], None)
        reshapes = []
        # Ahead of a slice that drops more than half of the elements, the node would do too much needless work.
        while keeps_channels(x) and max(examples_of([x.size, x.inputs[0].size])) <= 2 * example_of(y.size):
            reshapes.append(x)
            x = x.inputs[0]
        if not _is_weighted_with_optional_bias(x):
            return None
        x = x + ops.view(bias, -1) if bias else rebuild(y, [x])
        for reshape in reversed(reshapes):
            x = rebuild(reshape, [x])
        return x

    return rewrite(graph, rule)


def with_shifts_in_biases(graph: Graph) -> Graph:
    """Add a number to a layer's bias and not to its result, as for the `+ 3` of a hard sigmoid."""
    readers = count_readers(graph)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is not ops.add:
            return None
        position = int(y.inputs[0].data is not None)
        x, shift = inputs[position], inputs[1 - position]
        bias_add = match_bias_add(x, x.inputs)
        if shift.data is None or shift.size != 1 or x.shape != y.shape or readers[y.inputs[position]] > 1:
            return None
        if not bias_add or not is_weighted_layer(bias_add[0]) or readers[bias_add[1]] > 1:
            return None
        layer, bias = bias_add
        return layer + replace(bias, data=bias.data + shift.data.ravel())

    return rewrite(graph, rule)


def _is_weighted_with_optional_bias(x: Value) -> bool:
    bias_add = match_bias_add(x, x.inputs)
    return is_weighted_layer(bias_add[0] if bias_add else x)


def fuse_layers(graph: Graph) -> dict[Value, FusedLayer]:
    """Return the graph's nodes as layers, each under its last node, in an order in which they can be computed."""
    readers = count_readers(graph)
    layers: dict[Value, FusedLayer] = {}
    for y in graph.values():
        if not y.op:
            continue
        if not y.inputs:
            layers[y] = FusedLayer(y)
            continue
        x, bias = match_bias_add(y, y.inputs) or (y.inputs[0], None)
        previous = layers.get(x) if readers[x] == 1 else None
        if previous and bias and bias.rank == 1 and _is_unactivated(previous) and not previous.bias:
            layers[y] = replace(layers.pop(x), bias=bias)
        elif previous and y.op in _RELU_OPS and (_is_unactivated(previous) or _is_fusable_add(x)):
            layers[y] = replace(layers.pop(x), activation=y.op)
        else:
            layers[y] = FusedLayer(y)
    return layers


def _is_unactivated(layer: FusedLayer) -> bool:
    """Whether `layer` is a convolution or a dense layer that has no activation yet."""
    return is_weighted_layer(layer.core) and not layer.activation


def _is_fusable_add(x: Value) -> bool:
    """Whether `x` is a sum whose kernel can apply an activation too, as at the end of a residual block."""
    return x.op is ops.add and x.rank <= 4 and x.quant_params is None
