"""Makes a network round as its int8 export will, for `make_trainable(quantize_aware=True)`.

An int8 source has its `fake_quantize` nodes from its frontend. A float source is quantized as for an export, and
`as_fake_quantized` turns the result back into floats. From there on the two are alike: their weights are rounded too,
and `fixed_quantization.py` exports them.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import replace

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import (
    Graph,
    QuantParams,
    Role,
    Value,
    ancestors,
    copy_values,
    evaluate,
    literal,
    rebuild,
    rewrite,
)
from mslite_train.compiler.passes.folding import FOLDED_SUFFIX, channel_axis
from mslite_train.compiler.passes.output_kinds import OutputKind, analyze_output
from mslite_train.compiler.passes.patterns import LINEAR_LAYER_OPS, skip_layout_changes
from mslite_train.compiler.passes.quantization import FIXED_PARAMS
from mslite_train.compiler.passes.rounding import WeightScales, find_rounding, find_weight_scales, rounded_to

# A new head has not trained, so calibration says nothing of its logits. They get the range from -16 to 16.
_NEW_LOGIT_PARAMS = QuantParams((1 / 8,))
_ARITHMETIC_WITH_INT8_KERNELS = (ops.add, ops.subtract, ops.multiply)
_MAX_ROUNDING_SHIFT = 1 / 64  # As a share of the largest weight. A weight that has moved further was rescaled.


def as_fake_quantized(quantized: Graph, source_parameters: Mapping[str, Value]) -> tuple[Graph, dict[Value, Value]]:
    """Return a float graph that rounds where `quantized` does, and for each of its parameters that of the source.

    A weight keeps its name only if it still means the same, so that the float model's weights cannot be loaded.
    """
    origins: dict[Value, Value] = {}
    leaves = {x: replace(x, quant_params=None) for x in quantized.inputs}
    given = {x: rounded_to(new, x.quant_params) if x.quant_params else new for x, new in leaves.items()}
    names: set[str] = set()
    for x in quantized.values():
        if x.data is None or x.role is Role.LITERAL:
            continue
        origin = source_parameters.get(x.name) or source_parameters.get(x.name.removesuffix(FOLDED_SUFFIX))
        if x.role is not Role.PARAMETER or not origin:
            given[x] = literal(x.data)
            continue
        name = origin.name + FOLDED_SUFFIX if _was_rescaled(x, origin) else x.name
        while name in names:
            name += "_"
        names.add(name)
        attrs = {key: item for key, item in x.attrs.items() if key != "origin"}
        given[x] = replace(x, name=name, attrs=attrs, quant_params=None)
        origins[given[x]] = origin

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value:
        result = inputs[0] if y.op is ops.convert else rebuild(y, inputs)
        return rounded_to(result, y.quant_params) if y.quant_params else result

    return replace(rewrite(quantized, rule, given), inputs=tuple(leaves.values())), origins


def _was_rescaled(x: Value, origin: Value) -> bool:
    """Whether `x` is a matrix or a filter that differs from `origin` by more than rounding."""
    if x.rank < 2 or x.shape != origin.shape:
        return False
    data = np.asarray(origin.data)
    return bool(np.abs(x.data - data).max() > _MAX_ROUNDING_SHIFT * np.abs(data).max())


def _descendants(order: Iterable[Value], starts: Iterable[Value]) -> set[Value]:
    values = set(starts)
    for y in order:
        if not values.isdisjoint(y.inputs):
            values.add(y)
    return values


def with_new_head_rounded(graph: Graph, output_name: str, head_weights: Collection[Value]) -> Graph:
    """Give the logits of a new head a range that they can grow into, and round its probabilities."""
    output = graph.outputs[output_name]
    info = analyze_output(output)
    order = ancestors([output])
    logits = {activation.inputs[0] for activation in info.activations} or {output}
    before_activations = _descendants(order, head_weights) - _descendants(order, info.activations)

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if y.op is ops.fake_quantize and y in before_activations:
            return rounded_to(inputs[0], _NEW_LOGIT_PARAMS)
        if y in logits:
            return rounded_to(rebuild(y, inputs), _NEW_LOGIT_PARAMS)
        if y is output and info.kind is OutputKind.PROBABILITIES and not find_rounding(y):
            return rounded_to(rebuild(y, inputs), FIXED_PARAMS[ops.softmax])
        return None

    return rewrite(graph, rule)


def rounded_as_stored(
    parameters: Iterable[Value], stored_scales: Mapping[str, WeightScales], fresh: Container[Value]
) -> dict[Value, Value]:
    """Return the fake-quantized value for each parameter that the source stores in integers."""
    rounded = {}
    for x in parameters:
        if stored := stored_scales.get(x.name):
            unscaled = replace(stored, scales=np.zeros(1), zero_points=stored.zero_points[:1])
            rounded[x] = (unscaled if x in fresh else stored).apply(x)
    return rounded


def with_weights_rounded(graph: Graph, stored_scales: Mapping[str, WeightScales], fresh: Container[Value]) -> Graph:
    """Fake-quantize the weights that an export stores as int8.

    `stored_scales` says by name how the source stored some of them. The scales of any other are found from its values.
    The `fresh` ones are those of a new head, and owe nothing to the old scales.
    """
    given = rounded_as_stored(graph.constants(Role.PARAMETER).values(), stored_scales, fresh)

    @functools.cache
    def rounded_by_channel(weights: Value, axis: int, *, only_if_exact: bool) -> Value:
        found = find_weight_scales(evaluate([weights], {})[0], axis)
        return weights if only_if_exact and np.mean(found.scales > 0) < 0.5 else found.apply(weights)

    def is_unrounded_weight(x: Value) -> bool:
        return skip_layout_changes(x).role is Role.PARAMETER

    def rule(y: Value, inputs: tuple[Value, ...]) -> Value | None:
        if (
            y.op in LINEAR_LAYER_OPS
            and is_unrounded_weight(inputs[1])
            and (y.op is not ops.matmul or inputs[1].rank == 2)
        ):
            x, weights = inputs
            return rebuild(y, [x, rounded_by_channel(weights, channel_axis(y), only_if_exact=not find_rounding(x))])
        if y.op is ops.take and is_unrounded_weight(inputs[0]) and inputs[0].rank == 2 and y.attrs["axes"] == (0,):
            return rebuild(y, [rounded_by_channel(inputs[0], 0, only_if_exact=True), inputs[1]])
        if y.op in _ARITHMETIC_WITH_INT8_KERNELS and any(map(find_rounding, inputs)):
            return rebuild(y, [_rounded_as_operand(x) if is_unrounded_weight(x) and x.size > 1 else x for x in inputs])
        return None

    return rewrite(graph, rule, given)


def _rounded_as_operand(x: Value) -> Value:
    """An int8 sum or product takes a constant with one scale and a zero point, which just cover it."""
    return WeightScales(np.zeros(1), np.zeros(1), low=0, high=255).apply(x)


def without_rounded_probabilities(graph: Graph) -> Graph:
    """Leave out the rounding after each output's softmax or sigmoid. A loss cannot take a probability that is 0."""
    order = graph.values()
    if not any(y.op is ops.fake_quantize for y in order):
        return graph
    activations = [activation for y in graph.outputs.values() for activation in analyze_output(y).activations]
    probabilities = _descendants(order, activations)
    return rewrite(graph, lambda y, inputs: inputs[0] if y.op is ops.fake_quantize and y in probabilities else None)


def with_gradients_past_clipped_logits(graph: Graph, output_names: Collection[str]) -> Graph:
    """Let the gradient of those outputs pass the clipping at their end.

    A source's logits have only the range of its old task. A wrong class that is clipped there would stay on top.
    """
    outputs = dict(graph.outputs)
    for name in output_names:
        y = outputs[name]
        if (rounding := find_rounding(y)) and analyze_output(y).kind is OutputKind.LOGITS:
            passing = ops.straight_through(rounding, rounding.inputs[0])
            outputs[name] = copy_values([y], {rounding: passing})[0]
    return replace(graph, outputs=outputs)
