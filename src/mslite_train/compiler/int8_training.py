"""The steps of `make_trainable` that `quantize_aware` and `calibration` add. `pipeline.py` calls them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.quantized_ranges import without_output_clamps
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.ir import Graph, Role, Value, require, rewrite
from mslite_train.compiler.passes.cleanup import without_dropout
from mslite_train.compiler.passes.frozen_int8 import QuantizedWeight
from mslite_train.compiler.passes.output_kinds import OutputKind, analyze_output
from mslite_train.compiler.passes.quantize_aware import (
    as_fake_quantized,
    rounded_as_stored,
    with_new_head_rounded,
    with_weights_rounded,
)
from mslite_train.compiler.passes.rounding import rounds_activations, without_rounding
from mslite_train.compiler.passes.state import state_inputs, with_outputs_changed
from mslite_train.errors import InputError, Option
from mslite_train.formats.msfile.manifest import Classifier
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.system import lazy

_EXPORT_FIRST = "Train it in float32, and start from its .tflite or .onnx export"


class Calibration(Protocol):
    """The user's samples, with what needs the runtime to run a graph on them."""

    def quantize(self, graph: Graph) -> Graph:
        """Return the graph as an export in int8 throughout has it."""

    def compare(self, float_graph: Graph, rounded: Graph, classifiers: Mapping[str, Classifier]) -> list[str]:
        """Log how far each output of `rounded` has moved, and return a warning for each that moved much."""


class RoundedNetwork(NamedTuple):
    graph: Graph
    origins: Mapping[Value, Value]  # For each parameter, the source's one that it was made of.
    has_source_weights: bool  # Whether the weights still fit into the source's file: none is folded or rescaled.


def round_as_int8(
    graph: Graph,
    source: Source,
    calibration: Calibration | None,
    new_heads: Collection[str],
    head_weights: Collection[str],
) -> RoundedNetwork:
    """Return the network that rounds its weights and activations. `new_heads` names the outputs that have one."""
    parameters = graph.constants(Role.PARAMETER)
    for y in graph.values():
        require(y.op is not ops.native, f"{Option.QUANTIZE_AWARE} cannot read the {y}. Start from the model's source")
    is_quantized = rounds_activations(graph)
    if is_quantized:
        origins = {x: x for x in parameters.values()}
    else:
        _check_can_be_rescaled(graph, source)
        if not calibration:
            raise InputError(
                f"{Option.QUANTIZE_AWARE} needs {Option.CALIBRATION} with typical inputs, such as 200 training "
                "samples, since the source has no int8 activations."
            )
        graph, origins = as_fake_quantized(calibration.quantize(without_rounding(without_dropout(graph))), parameters)
    fresh = {x for x, origin in origins.items() if origin.name in head_weights}
    for name in new_heads:
        graph = with_new_head_rounded(graph, name, fresh)
    graph = with_weights_rounded(graph, source.weight_scales() if is_quantized else {}, fresh)
    return RoundedNetwork(graph, origins, has_source_weights=is_quantized)


def with_stored_weights_rounded(
    graph: Graph, source: Source, trainable: Collection[Value], head_weights: Collection[str]
) -> Graph:
    """Round those of the trainable weights that the source stores in integers. Its activations stay as they are."""
    fresh = {x for x in trainable if x.name in head_weights}
    rounded = rounded_as_stored(trainable, source.weight_scales(), fresh)
    return rewrite(graph, given=rounded) if rounded else graph


def with_outputs_unclipped(graph: Graph, output_names: Collection[str]) -> Graph:
    """Let those outputs leave the source's ranges, unless they are probabilities. A regression has new targets."""
    roundings = set()
    for name in output_names:
        y = graph.outputs[name]
        if analyze_output(y).kind is OutputKind.PROBABILITIES:
            continue
        while y.op in (ops.fake_quantize, ops.reshape, ops.transpose):
            roundings.add(y)
            y = y.inputs[0]
    if not roundings:
        return graph
    return with_outputs_changed(without_rounding(graph, lambda y: y not in roundings), without_output_clamps)


def _check_can_be_rescaled(graph: Graph, source: Source) -> None:
    """Refuse what holds only for the source's own weights and activations, which quantizing folds and rescales."""
    require(not state_inputs(graph), f"{Option.QUANTIZE_AWARE} supports state only in an int8 source")
    has_recurrent_layer = any(y.op is ops.recurrent for y in graph.values())
    require(not has_recurrent_layer, f"{Option.QUANTIZE_AWARE} supports recurrent layers only in an int8 source")
    has_penalties = any("penalty" in x.attrs for x in graph.constants(Role.PARAMETER).values())
    require(
        not (has_penalties or graph.activity_regularizers or source.constraints or graph.masks),
        f"{Option.QUANTIZE_AWARE} cannot keep Keras's regularizers, constraints or masks. {_EXPORT_FIRST}",
    )


def without_own_file(source: Source) -> Source:
    """Return the source for a network whose weights have been folded or rescaled. Exports keep only its interface."""

    def interface(stored_weights: Collection[str]) -> SourceInterface | None:
        whole = source.interface(())  # Its template keeps the source's own weights.
        return whole and replace(whole, activation_types=(), operator_inputs=())

    return replace(source, interface=interface, encode_keras_file=None)


def with_frozen_weights_rounded(graph: Graph, int8_weights: Mapping[str, QuantizedWeight]) -> Graph:
    """Return the float graph that computes what a model with those int8 weights does."""
    rounded = {
        x: replace(
            x,
            data=lazy.elementwise(np.multiply, int8_weights[name].values, int8_weights[name].scales, dtype=np.float32),
        )
        for name, x in graph.constants(Role.PARAMETER).items()
        if name in int8_weights
    }
    return rewrite(graph, given=rounded)
