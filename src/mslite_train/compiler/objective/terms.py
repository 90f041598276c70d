"""Builds the loss term of one output: creates its label inputs, applies the loss, and takes the weighted mean.

There are four sorts: cross-entropy over a class axis, a loss for each element such as "mse", an anomaly score, which
has no labels, and the user's NumPy function, which is traced into operators.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mslite_train.arguments import format_items
from mslite_train.compiler import losses, ops
from mslite_train.compiler.ir import BOOL, FLOAT, INT, Array, DType, Graph, Role, Shape, Term, Value, ancestors, require
from mslite_train.compiler.ir.graph import Classifier
from mslite_train.compiler.ir.sizes import (
    StaticSizeError,
    TiedSizesError,
    exact_quotient,
    example_of,
    examples_of,
    is_dynamic,
)
from mslite_train.compiler.objective.arguments import LossSpec
from mslite_train.compiler.objective.reduction import sample_means, split_by_sample, sum_all, without_masked_steps
from mslite_train.compiler.passes.axes import find_class_axis
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.output_kinds import OutputKind, ScoreInfo, analyze_output
from mslite_train.compiler.passes.stable_logs import TINY
from mslite_train.compiler.tracing import is_per_sample, trace_loss
from mslite_train.errors import InputError, ModelError, Option, python_only
from mslite_train.formats.msfile.manifest import ANOMALY_LOSS, BINARY_LOSSES

_LABEL_DTYPES = {"f": FLOAT, "b": BOOL}  # By the kind of the example's dtype. Any other gives integers.


def build_term(spec: LossSpec, graph: Graph) -> Term:
    output_names = tuple(graph.outputs) if spec.output is None else (spec.output,)
    if spec.kind == "function":
        return _function_term(spec, graph, output_names)
    if spec.kind == "cross_entropy":
        return _cross_entropy_term(spec, graph, output_names)
    if spec.kind == ANOMALY_LOSS:
        return _anomaly_term(spec, graph)
    return _elementwise_term(spec, graph, output_names)


def _label_input(shape: Sequence[int], dtype: DType, batch_axis: int) -> Value:
    return Value(tuple(shape), dtype, Role.LABEL, attrs={"batch_axis": batch_axis})


def _mean_term(spec: LossSpec, unreduced: Value, counts: Value | None = None, **term_fields: Any) -> Term:
    """Return the term `sum(unreduced * sample_weight) / sum(counts)`. Without `counts`, each loss counts as 1."""
    unreduced = losses.barrier(unreduced)
    # The weights are ones in the file. A run that has others turns this constant into an input.
    weights = Value(unreduced.shape, FLOAT, Role.STATE, "sample_weight", np.ones(examples_of(unreduced.shape), FLOAT))
    divisor: Value | int = unreduced.size
    if counts:
        counts = losses.barrier(counts)
        divisor = ops.maximum(sum_all(counts), TINY)
    value = sum_all(unreduced * (weights / divisor))
    return Term(spec.kind, spec.factor, value, losses=unreduced, counts=counts, weights=weights, **term_fields)


def _analyze_scores(spec: LossSpec, name: str, output: Value) -> ScoreInfo:
    """Return what a classifier's output holds, and refuse one that is neither logits nor probabilities."""
    info = analyze_output(output)
    if info.kind is OutputKind.UNCLEAR:
        raise ModelError(
            f"{spec.kind} needs logits or probabilities, and its output {name!r} is neither: it is made of a sigmoid "
            "or a softmax, but may exceed 1. Export the model with its logits"
            + python_only(", or pass a NumPy function as loss=")
        )
    return info


def _choose_class_axis(loss: losses.CrossEntropy, output: Value, info: ScoreInfo, batch_axis: int) -> int:
    """Return the axis that the user gave, or else that of the output's softmax, or else that of its last layer."""
    if output.rank >= 2:
        if loss.axis is not None:
            require(
                -output.rank <= loss.axis < output.rank,
                f"the class axis is given as {loss.axis}, and its output has only the axes 0 to {output.rank - 1}",
            )
            axis = ops.normalize_axis(loss.axis, output.rank)
        elif info.class_axis is not None:
            axis = info.class_axis
        else:
            axis = find_class_axis(output, batch_axis)
        require(axis != batch_axis, f"axis {axis} of its output holds the batch, and so not the classes")
        if output.shape[axis] >= 2:
            return axis
    raise ModelError(
        f"cross-entropy needs two classes or more for each sample, and the output has the shape {output.shape}. "
        f"For a single score, use {Option.LOSS_CALLED.spell('binary_cross_entropy')}"
    )


def _check_exclusive_classes(name: str, info: ScoreInfo, axis: int) -> None:
    if info.class_axis is None:
        raise ModelError(
            f"cross-entropy needs classes that exclude each other, and its output {name!r} has a probability of its "
            "own in each score, as from a sigmoid. "
            f"Use {Option.LOSS_CALLED.spell('binary_cross_entropy')}, or {Option.NUM_CLASSES} for a softmax"
        )
    if info.class_axis != axis:
        raise ModelError(f"the softmax of its output {name!r} is along axis {info.class_axis}, and not axis {axis}")


def _cross_entropy_term(spec: LossSpec, graph: Graph, output_names: tuple[str, ...]) -> Term:
    loss: losses.CrossEntropy = spec.options
    name = output_names[0]
    output, batch_axis = graph.outputs[name], graph.batch_axes.get(name, 0)
    info = _analyze_scores(spec, name, output)
    class_axis = _choose_class_axis(loss, output, info, batch_axis)
    has_probabilities = info.kind is OutputKind.PROBABILITIES
    if has_probabilities:
        _check_exclusive_classes(name, info, class_axis)
    # The labels have the output's shape without its class axis.
    label_batch_axis = batch_axis - 1 if class_axis < batch_axis else batch_axis
    labels = _label_input(output.shape[:class_axis] + output.shape[class_axis + 1 :], INT, label_batch_axis)
    unreduced, label_weights = losses.cross_entropy(loss, output, info, labels, class_axis)
    unreduced, counts = without_masked_steps(graph, name, unreduced, label_weights)
    return _mean_term(
        spec,
        unreduced,
        counts,
        outputs=output_names,
        labels=(labels,),
        batch_axis=label_batch_axis,
        ignored=None if loss.ignore_index is None else int(loss.ignore_index),
        classifier=Classifier(class_axis, has_probabilities),
    )


def _elementwise_term(spec: LossSpec, graph: Graph, output_names: tuple[str, ...]) -> Term:
    name = output_names[0]
    output, batch_axis = graph.outputs[name], graph.batch_axes.get(name, 0)
    labels = _label_input(output.shape, FLOAT, batch_axis)
    classifier = None
    if spec.kind in BINARY_LOSSES:
        info = _analyze_scores(spec, name, output)
        scores = losses.binary_logits(output, info)
        classifier = Classifier(
            axis=None,
            has_probabilities=info.kind is OutputKind.PROBABILITIES,
            has_log_probabilities=info.kind is OutputKind.LOG_PROBABILITIES,
        )
    else:
        scores = losses.barrier(output)
    unreduced = losses.ELEMENTWISE_LOSSES[spec.kind](spec.options, scores, labels)
    if batch_axis < unreduced.rank - 1:  # As in Keras, sample weights apply to the mean along the last axis.
        unreduced = ops.reduce(ops.reduce_mean, unreduced, [-1], keep=False)
    unreduced, counts = without_masked_steps(graph, name, unreduced, None)
    return _mean_term(
        spec, unreduced, counts, outputs=output_names, labels=(labels,), batch_axis=batch_axis, classifier=classifier
    )


def _anomaly_term(spec: LossSpec, graph: Graph) -> Term:
    """The output is itself the loss, as an autoencoder's error is."""
    name, output = next(iter(graph.outputs.items()))
    batch_size = batch_size_of(graph)
    require(
        len(graph.outputs) == 1 and output.rank and output.shape[0] == output.size == batch_size,
        f"an anomaly score is the only output, with one number for each sample, and {name!r} has the shape "
        f"{output.shape}. For a net that gives its input back, use {Option.LOSS_CALLED.spell('mse')}",
    )
    return _mean_term(spec, ops.view(losses.barrier(output), batch_size), outputs=(name,), labels=())


def _function_term(spec: LossSpec, graph: Graph, output_names: tuple[str, ...]) -> Term:
    """Trace the user's function, which sees the samples along the first axis of each array."""
    outputs = [(graph.outputs[name], graph.batch_axes.get(name, 0)) for name in output_names]
    batch_size, examples = batch_size_of(graph), spec.example_labels
    output_arguments = [_batch_first(losses.barrier(y), batch_axis) for y, batch_axis in outputs]
    if examples is None:
        labels = [_label_input(y.shape, FLOAT, batch_axis) for y, batch_axis in outputs]
    else:
        labels = _labels_like(examples, spec, graph, output_arguments)
    label_arguments = [_batch_first(x, x.attrs["batch_axis"]) for x in labels]
    result = trace_loss(spec.options, label_arguments, output_arguments, examples)
    _check_function_result(result, dict(zip(output_names, output_arguments, strict=True)), batch_size)

    term_fields: dict[str, Any] = {"outputs": output_names, "labels": tuple(labels)}
    masked, counts = without_masked_steps(graph, output_names[0], result, None)
    if counts:
        return _mean_term(spec, sample_means(masked, batch_size), sample_means(counts, batch_size), **term_fields)
    per_sample = None
    if result.size == 1 and batch_size != 1:
        per_sample = split_by_sample(result, batch_size)
    elif exact_quotient(result.size, batch_size) is not None:
        per_sample = sample_means(result, batch_size)
    sizes = graph.dimensions.examples
    if per_sample and is_per_sample(per_sample, label_arguments, output_arguments, examples, sizes):
        return _mean_term(spec, per_sample, **term_fields)
    # The loss is one of the whole batch, so it has no part for each sample that could be weighted.
    return Term(spec.kind, spec.factor, sample_means(result, 1), **term_fields)


def _labels_like(examples: Sequence[Array], spec: LossSpec, graph: Graph, outputs: Sequence[Value]) -> list[Value]:
    """Return a label input for each example. Its axes follow the outputs' dynamic sizes, if the loss ties them."""

    def labels_of(shapes: Sequence[Shape]) -> list[Value]:
        return [
            _label_input((batch_size_of(graph), *shape), _LABEL_DTYPES.get(example.dtype.kind, INT), batch_axis=0)
            for shape, example in zip(shapes, examples, strict=True)
        ]

    static_labels = labels_of([example.shape[1:] for example in examples])
    shapes = [_follow_outputs(example.shape[1:], outputs) for example in examples]
    if not is_dynamic(shapes):
        return static_labels
    # A size may equal an output's by chance. Then the loss can be traced with static labels, and assumes no equality.
    dimensions = graph.dimensions
    guards, equal_pairs = dict(dimensions.guards), set(dimensions.equal_pairs)
    try:
        trace_loss(spec.options, static_labels, outputs, examples)
        is_tied = dimensions.equal_pairs != equal_pairs
    except (StaticSizeError, TiedSizesError):
        is_tied = True
    dimensions.guards, dimensions.equal_pairs = guards, equal_pairs
    return labels_of(shapes) if is_tied else static_labels


def _follow_outputs(sample_shape: Shape, outputs: Sequence[Value]) -> Shape:
    """Return the shape of one sample's labels, with an output's size for each axis that can stand for no other.

    If an output has a size on as many axes as the labels have, as a square image does, they correspond in order.
    """
    shape = []
    for axis, size in enumerate(sample_shape):
        candidates = set()
        for y in outputs:
            matches = [other for other in y.shape[1:] if example_of(other) == size]
            if len(matches) == sample_shape.count(size):
                matches = [matches[sample_shape[:axis].count(size)]]
            candidates.update(matches)
        shape.append(candidates.pop() if len(candidates) == 1 else size)
    return tuple(shape)


def _batch_first(x: Value, batch_axis: int) -> Value:
    return ops.move_axis(x, batch_axis, 0) if batch_axis else x


def _check_function_result(result: Value, outputs: dict[str, Value], batch_size: int) -> None:
    used = set(ancestors([result], stop=set(outputs.values())))
    if unused := [name for name, y in outputs.items() if y not in used]:
        advice = " Name the outputs that it does read with output=." if len(unused) < len(outputs) else ""
        raise InputError(f"The result of the loss does not depend on the output {format_items(unused)}.{advice}")
    batch_size, shape = example_of(batch_size), examples_of(result.shape)
    if example_of(result.size) != 1 and shape[0] % batch_size:
        raise InputError(
            f"The loss must return a value for each of the batch's {batch_size} rows, got the shape {shape}."
        )
