"""Simplifies a network's graph for inference, before it is quantized and handed to a backend."""

from __future__ import annotations

import operator
from dataclasses import replace

from mslite_train.compiler import ops
from mslite_train.compiler.backends import decompositions
from mslite_train.compiler.backends.integers import with_int32
from mslite_train.compiler.backends.size_limits import guard_against_overflow
from mslite_train.compiler.ir import Graph, Value, rebuild, rewrite
from mslite_train.compiler.ir.sizes import is_dynamic
from mslite_train.compiler.passes import folding, layout, rounding
from mslite_train.compiler.passes.adapters import with_adapters_merged
from mslite_train.compiler.passes.cleanup import without_common_subexpressions, without_dropout
from mslite_train.compiler.passes.composites import with_composites_expanded
from mslite_train.compiler.passes.image_inputs import with_scaling_in_filters
from mslite_train.compiler.passes.layer_fusion import with_fusable_nodes_adjacent, with_shifts_in_biases
from mslite_train.compiler.passes.patterns import LINEAR_LAYER_OPS, constant_data, is_computed_from_sizes
from mslite_train.compiler.passes.rounding import is_int8_rounding
from mslite_train.compiler.passes.spectrogram_fusion import with_spectrograms_fused
from mslite_train.compiler.passes.state import own_outputs
from mslite_train.export.options import Options, Target, target_of

_SMALLEST_DIVISOR = 1e-30  # The reciprocal of a smaller one may overflow.


def clean(graph: Graph, options: Options) -> Graph:
    """Return the graph that an export with those options starts from."""
    format, quantize = options.format, options.quantize
    target = target_of(options)
    graph = with_adapters_merged(without_dropout(graph))
    graph, target = _with_rounding_for(options, target, graph)
    graph = _in_operators_of(target, graph, quantize)
    guard_against_overflow(graph)
    if format != "ms":  # A .ms export can go on training, and its backend sees to the types.
        graph = _with_inference_types(graph)
    if options.activation_bits:
        graph = rewrite(graph, _in_operators_with_integer_kernels)
    graph = layout.without_transposes(without_common_subexpressions(graph))
    if format == "tflite":
        graph = layout.with_resizes_of_images(graph)
    # The other formats keep a dense layer's weights as they were, under their names.
    may_rearrange_weights = format in ("tflite", "c")
    if may_rearrange_weights:
        graph = layout.with_dense_inputs_flattened(layout.without_transpose_before_dense(graph))
    graph = folding.with_norms_folded(folding.with_constants_folded(graph))
    if format == "c":
        graph = with_spectrograms_fused(graph)
    graph = with_fusable_nodes_adjacent(with_scaling_in_filters(folding.with_constants_folded(graph)))
    if options.activation_bits:
        graph = with_shifts_in_biases(folding.with_constants_folded(graph))
    if may_rearrange_weights:
        graph = layout.with_reshapes_merged(graph)
    return rewrite(folding.with_constants_folded(graph), _state_padding)


def _with_rounding_for(options: Options, target: Target, graph: Graph) -> tuple[Graph, Target]:
    """Settle what becomes of the graph's own rounding. The returned target keeps the nodes that are to become int8.

    Int8 weights alone and int16 ask for finer activations, so those keep only the ranges. Sixteen bits are never worth
    the operators that would round to them in float32.
    """
    graph = rounding.with_weight_rounding_folded(graph)
    stays_int8 = options.quantize in (None, False, "full") and rounding.rounds_activations(graph, is_int8_rounding)
    if options.activation_bits and options.calibration is not None and _lacks_int8_ranges(graph, options):
        stays_int8 = False
    if options.quantize and not stays_int8:
        graph = rounding.without_hidden_rounding(graph)
    most_steps = rounding.INT8_STEPS if stays_int8 or not options.quantize else 0
    graph = rounding.without_rounding(graph, lambda y: not y.depends_on_inputs or rounding.count_steps(y) <= most_steps)
    if not stays_int8:
        return graph, target
    return graph, replace(target, keeps=lambda y, quantize: is_int8_rounding(y) or target.keeps(y, "full"))


def _lacks_int8_ranges(graph: Graph, options: Options) -> bool:
    """Whether only calibration can make int8 of the graph: it has a fused LSTM, or a regression's unclipped layer."""
    if any(map(rounding.rounds_hidden_state, graph.values())):
        return True
    integer_ports = options.source.quantized_ports if options.source else {}
    for name, y in own_outputs(graph).items():
        if name in integer_ports and not rounding.find_rounding(y):
            return True
        while y.op in (ops.reshape, ops.transpose, ops.relu, ops.add):
            y = y.inputs[0]
        if y.op in LINEAR_LAYER_OPS:
            return True
    return False


def _in_operators_of(target: Target, graph: Graph, quantize: object) -> Graph:
    """Expand the composites that the target does not keep, and give recurrent layers the form that it has for them."""
    if not target.with_recurrent_layers:
        return with_composites_expanded(graph, lambda y: target.keeps(y, quantize))
    graph = with_composites_expanded(graph, lambda y: y.op is ops.recurrent or target.keeps(y, quantize))
    return target.with_recurrent_layers(graph)


def _state_padding(y: Value, inputs: tuple[Value, ...]) -> Value | None:
    """Give a window on an image of dynamic size a padding that every format can state: fixed widths, or "same".

    Any other is done by a node before the layer. So is "same" with a dilation or with gaps between the windows, on
    which the runtimes disagree.
    """
    if y.op not in (ops.conv, ops.max_pool, ops.average_pool):
        return None
    x, *weights = inputs
    window: ops.Window = y.attrs["window"]
    if not is_dynamic(window.pads):
        return rebuild(y, inputs, window=replace(window, same=False)) if is_dynamic(x.shape[1:3]) else None
    has_no_gaps = max(window.dilations) == 1 and all(map(operator.ge, window.size, window.strides))
    if has_no_gaps and window.has_same_pads(x.shape[1:3]):
        return rebuild(y, inputs, window=replace(window, same=True))
    if y.op is ops.conv:
        return decompositions.conv_of_padded(y, x, *weights)
    return decompositions.pool_of_padded(y, x)


def _with_inference_types(graph: Graph) -> Graph:
    """Drop what only training needs, and make integers int32. An input whose range that limits is marked with it."""
    graph, ranges = with_int32(folding.with_float32(folding.without_detaches(graph)))
    marked_inputs = {x: replace(x, attrs={"range": bounds[:2]}) for x, bounds in ranges.items()}
    return rewrite(graph, given=marked_inputs)


def _in_operators_with_integer_kernels(y: Value, inputs: tuple[Value, ...]) -> Value | None:
    """Decompose a hard sigmoid, and turn a division by a constant, as in a normalization, into a multiplication."""
    if y.op is ops.hard_sigmoid:
        return decompositions.hard_sigmoid(y, *inputs)
    if y.op is not ops.divide or y.dtype.kind != "f" or not y.depends_on_inputs or is_computed_from_sizes(inputs[1]):
        return None
    divisor = constant_data(inputs[1])
    if divisor is None or not (abs(divisor) > _SMALLEST_DIVISOR).all():
        return None
    return inputs[0] * (1.0 / inputs[1])
