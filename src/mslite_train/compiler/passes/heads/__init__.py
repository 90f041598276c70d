"""Gives an output a new classification head, for `make_trainable(num_classes=...)`.

A classifier or segmenter gets fresh last layers with the new number of classes (`replacement`). An encoder, whose
output holds features, gets a mean pool and a dense layer on top (`encoders`). `detection` tells the two apart.
"""

from __future__ import annotations

from mslite_train.compiler.ir import Graph, require, scope
from mslite_train.compiler.passes.composites import with_composites_expanded
from mslite_train.compiler.passes.heads import detection
from mslite_train.compiler.passes.heads.encoders import with_pooled_head
from mslite_train.compiler.passes.heads.replacement import HeadOptions, HeadReplacer
from mslite_train.compiler.passes.output_kinds import OutputKind, analyze_output, with_fused_activations
from mslite_train.errors import ModelError, Option
from mslite_train.formats.msfile.manifest import BINARY_LOSSES


def with_new_head(
    graph: Graph, output_name: str, num_classes: int, *, keep_head: bool, loss_kind: str, has_class_names: bool
) -> tuple[Graph, set[str]]:
    """Return the graph with a head for `num_classes` on that output, and the names of the head's parameters.

    `loss_kind` is the loss that will train the output, and decides between a softmax and sigmoids. With `keep_head`,
    the old classes keep their weights.
    """
    graph = with_fused_activations(graph, output_name)
    output = graph.outputs[output_name]
    info = analyze_output(output)
    has_probabilities = info.kind is not OutputKind.LOGITS
    is_segmenter = detection.is_segmentation_map(graph, output_name)
    is_known_head = has_probabilities or is_segmenter
    last_layers, tail = detection.find_last_layers(info.activations or [output], is_known_head=is_known_head)
    if composites := {y for y in tail if y.op in detection.FEATURE_COMPOSITES and y not in last_layers}:
        # The class axis is followed through their decompositions.
        graph = with_composites_expanded(graph, keeps=lambda y: y not in composites)
        return with_new_head(
            graph, output_name, num_classes, keep_head=keep_head, loss_kind=loss_kind, has_class_names=has_class_names
        )
    obstacle = detection.find_obstacle(last_layers, tail)

    if obstacle is None:
        if loss_kind == "cross_entropy" or loss_kind in BINARY_LOSSES:
            is_exclusive = loss_kind == "cross_entropy"
            is_classifier = True
        else:
            is_exclusive = info.class_axis is not None and num_classes > 1
            is_classifier = has_probabilities or has_class_names
        options = HeadOptions(num_classes, keep_head, is_exclusive, is_classifier)
        replacer = HeadReplacer(graph, output_name, last_layers, info, options)
        return replacer.run(), replacer.new_parameter_names

    require(
        not detection.concatenates_heads(last_layers, tail),
        f"{Option.NUM_CLASSES} cannot replace the {len(last_layers)} last layers of {output_name!r}, "
        "which lie side by side as a detector's do. Put the new head on before exporting the model",
    )
    if keep_head or is_known_head:
        option = Option.KEEP_HEAD if keep_head else Option.NUM_CLASSES
        raise ModelError(
            f"{option} needs a dense layer or a convolution at the end, and there is the {obstacle}. "
            "Put the new head on before exporting the model"
        )
    require(
        not detection.is_quantized_classifier(output),
        f"{Option.NUM_CLASSES} cannot replace its last layer, which has int8 activations. Start from a float32 export",
    )
    with scope("head"):
        return with_pooled_head(graph, output_name, num_classes)
