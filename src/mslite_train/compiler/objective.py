"""From what `make_trainable` is told about the loss to a graph that has it: a term for each output, and their sum."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.arguments import as_array, listing, non_negative, suggestion
from mslite_train.compiler import losses, ops
from mslite_train.compiler.ir import (
    BOOL,
    FLOAT,
    INT,
    Array,
    Graph,
    Phase,
    Role,
    Term,
    Value,
    ancestors,
    constant,
    require,
    scope,
)
from mslite_train.compiler.ir.graph import Classifier
from mslite_train.compiler.passes.activities import activity_penalties
from mslite_train.compiler.passes.classes import class_axis
from mslite_train.compiler.passes.log_odds import TINY
from mslite_train.compiler.passes.meaning import Kind, Meaning, meaning_of
from mslite_train.compiler.passes.step_masks import without_masked_steps
from mslite_train.compiler.tracing import is_per_sample, traced
from mslite_train.errors import InputError, InputTypeError, ModelError
from mslite_train.formats.msfile.manifest import BINARY, Manifest

Loss: TypeAlias = str | losses.Named | Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Goal:
    """One loss. `options` is an object of `losses`, or the user's function. Without `output` it is for all."""

    kind: str
    options: Any
    output: str | None = None
    factor: float = 1.0
    examples: tuple[Array, ...] | None = None


def _goal(loss: object, labels: object) -> Goal:
    kinds = {options: kind for kind, options in losses.OPTIONS.items()}
    if isinstance(loss, type) and loss in kinds:
        raise InputTypeError(f"loss got the class {loss.__name__}. Call it: mt.losses.{loss.__name__}().")
    if callable(loss):
        return Goal("function", loss, examples=None if labels is None else _examples(labels))
    if labels is not None:
        raise InputError(f"labels= is for a loss that is a function. {loss!r} has labels of its own.")
    if type(loss) in kinds:
        return Goal(kinds[type(loss)], loss)  # type: ignore[index]
    if not isinstance(loss, str) or loss not in losses.KINDS:
        raise InputError(
            f"loss must be one of {listing(losses.KINDS)}, one of mt.losses, or a function of (labels, outputs). "
            f"Got {loss!r}."
        )
    return Goal(loss, losses.OPTIONS[loss]() if loss in losses.OPTIONS else None)


def _examples(labels: object) -> tuple[Array, ...]:
    arrays = tuple(as_array(item, "labels=") for item in (labels if isinstance(labels, tuple) else [labels]))
    if not all(array.ndim and array.size for array in arrays):
        raise InputError("labels= takes one or more rows of the labels, such as y[:1], or a tuple of such arrays.")
    return arrays


def goals_of(loss: object, weights: object, labels: object) -> list[Goal]:
    """For the arguments `loss`, `loss_weights` and `labels`."""
    if not isinstance(loss, Mapping):
        if weights is not None:
            raise InputError("loss_weights needs a loss for each output, as in loss={'box': 'l1', 'kind': ...}.")
        return [_goal(loss, labels)]
    if not loss:
        raise InputError("loss is empty. It needs a loss for at least one output, by name.")
    factors, examples = _by_output("loss_weights", weights, loss), _by_output("labels", labels, loss)
    return [
        replace(
            _goal(own, examples.get(name)),
            output=name,
            factor=non_negative(f"The weight of the loss of {name!r}", factors.get(name, 1)),
        )
        for name, own in loss.items()
    ]


def _by_output(argument: str, given: object, loss: Mapping[str, object]) -> Mapping[str, object]:
    if not isinstance(given, Mapping | None):
        raise InputTypeError(f"With a loss for each output, {argument} must be a dict by output name.")
    for name in (name for name in given or {} if name not in loss):
        raise InputError(f"{argument} names {name!r}, which has no loss. {suggestion(name, map(str, loss))}")
    return given or {}


def with_options(manifest: Manifest, goals: Sequence[Goal]) -> Manifest:
    """Each term gets the options of its loss, by which a checkpoint tells one objective from another."""
    pairs = zip(manifest.terms, goals, strict=True)
    return replace(manifest, terms=tuple(replace(term, options=_options_of(goal)) for term, goal in pairs))


def _options_of(goal: Goal) -> str | None:
    if goal.kind == "function":
        return None
    changed: dict[str, object] = {}
    for option in fields(goal.options) if goal.options else ():
        value = getattr(goal.options, option.name)
        if value == option.default:
            continue
        if option.name in ("weight", "pos_weight"):
            changed[option.name] = hashlib.sha256(np.asarray(value, FLOAT).tobytes()).hexdigest()
        else:
            changed[option.name] = None if value is None else float(value)
    return json.dumps(changed, sort_keys=True)


def with_loss(graph: Graph, goals: Sequence[Goal], trainable: Container[Value] = ()) -> Graph:
    terms, axes = [], dict(graph.batch_axes)
    taken = {*graph.outputs, *(x.name for x in graph.inputs)}
    for goal in goals:
        outputs = tuple(graph.outputs) if goal.output is None else (goal.output,)
        prefix = f"{goal.output}_" * (len(goals) > 1)
        with scope(prefix + goal.kind, Phase.LOSS):
            build = {"cross_entropy": _cross_entropy, "function": _function}.get(goal.kind, _by_element)
            terms.append(term := build(goal, graph, outputs))
        for number, labels in enumerate(term.labels, 1):
            labels.name = f"{prefix}labels" + f"_{number}" * (len(term.labels) > 1)
            while labels.name in taken:
                labels.name += "_"
            taken.add(labels.name)
            axes[labels.name] = labels.attrs["batch_axis"]
    # The runtime would take whatever a loss node reads for an output of the model.
    with scope("penalty", Phase.BACKWARD):
        penalties = list(_penalties(graph, trainable))
        if activity := activity_penalties(graph):
            terms[0] = replace(terms[0], activity=activity)
            penalties.append(_sum(activity) / float(activity.size))
    with scope("total", Phase.LOSS):
        total = functools.reduce(ops.add, [*(term.value * term.factor for term in terms), *penalties])
    inputs = (*graph.inputs, *(labels for term in terms for labels in term.labels))
    return replace(graph, inputs=inputs, loss=total, terms=tuple(terms), batch_axes=axes, activities=(), masks={})


def _penalties(graph: Graph, trainable: Container[Value]) -> Iterator[Value]:
    parameters = (x for x in graph.constants(Role.PARAMETER).values() if x in trainable)
    weights = ((x, *x.attrs["penalty"]) for x in parameters if "penalty" in x.attrs)
    for x, l1, l2 in weights:
        yield from (_sum(size(x)) * factor for size, factor in ((ops.absolute, l1), (ops.square, l2)) if factor)


def _labels(shape: Sequence[int], dtype: np.dtype[Any], batch_axis: int) -> Value:
    return Value(tuple(shape), dtype, Role.LABEL, attrs={"batch_axis": batch_axis})


def _sum(x: Value) -> Value:
    return ops.reduce_sum(ops.view(x, -1), axes=(0,))


def _mean(goal: Goal, each: Value, counts: Value | None = None, **facts: Any) -> Term:
    """The weights are ones in the file. A run that has others makes an input of them."""
    each, weights = losses.pinned(each), constant("sample_weight", np.ones(each.shape), Role.STATE)
    counts = counts and losses.pinned(counts)
    value = _sum(each * (weights / (ops.maximum(_sum(counts), TINY) if counts else each.size)))
    return Term(goal.kind, goal.factor, value, losses=each, counts=counts, weights=weights, **facts)


def _clear_meaning(goal: Goal, name: str, output: Value) -> Meaning:
    meaning = meaning_of(output)
    if meaning.kind is Kind.UNCLEAR:
        raise ModelError(
            f"{goal.kind} needs logits or probabilities, and its output {name!r} is neither: it is made of a sigmoid "
            "or a softmax, but may exceed 1. Pass a NumPy function as loss=, or export the model with its logits"
        )
    return meaning


def _check_classes_exclude_each_other(name: str, meaning: Meaning, axis: int) -> None:
    if meaning.axis is None:
        raise ModelError(
            f"cross-entropy needs classes that exclude each other, and its output {name!r} has a probability of its "
            "own in each score, as from a sigmoid. Use loss='binary_cross_entropy', or num_classes= for a softmax"
        )
    require(
        meaning.axis == axis, f"the softmax of its output {name!r} is along axis {meaning.axis}, and not axis {axis}"
    )


def _cross_entropy(goal: Goal, graph: Graph, outputs: tuple[str, ...]) -> Term:
    loss, output, batch_axis = goal.options, graph.outputs[outputs[0]], graph.batch_axes.get(outputs[0], 0)
    meaning = _clear_meaning(goal, outputs[0], output)
    has_probabilities = meaning.kind is Kind.PROBABILITIES
    if output.rank >= 2:
        if loss.axis is not None:
            axis = ops.axis_of(loss.axis, output.rank)
        else:
            axis = class_axis(output, batch_axis) if meaning.axis is None else meaning.axis
        require(axis != batch_axis, f"axis {axis} of its output holds the batch, and so not the classes")
    if output.rank < 2 or output.shape[axis] < 2:
        raise ModelError(
            f"cross-entropy needs two classes or more for each row, and the output has the shape {output.shape}. "
            "For a single score, use loss='binary_cross_entropy'"
        )
    if has_probabilities:
        _check_classes_exclude_each_other(outputs[0], meaning, axis)
    batch_axis -= axis < batch_axis
    labels = _labels(output.shape[:axis] + output.shape[axis + 1 :], INT, batch_axis)
    return _mean(
        goal,
        *without_masked_steps(graph, outputs[0], *losses.cross_entropy(loss, output, meaning, labels, axis)),
        outputs=outputs,
        labels=(labels,),
        batch_axis=batch_axis,
        ignored=None if loss.ignore_index is None else int(loss.ignore_index),
        classifier=Classifier(axis, has_probabilities),
    )


def _by_element(goal: Goal, graph: Graph, outputs: tuple[str, ...]) -> Term:
    """As in Keras, what can be weighted is the mean along the last axis."""
    output, batch_axis = graph.outputs[outputs[0]], graph.batch_axes.get(outputs[0], 0)
    labels = _labels(output.shape, FLOAT, batch_axis)
    if goal.kind in BINARY:
        meaning = _clear_meaning(goal, outputs[0], output)
        scores = losses.logits_of(output, meaning)
        classifier = Classifier(None, meaning.kind is Kind.PROBABILITIES, meaning.kind is Kind.LOG_PROBABILITIES)
    else:
        scores, classifier = losses.pinned(output), None
    each = losses.BY_ELEMENT[goal.kind](goal.options, scores, labels)
    each = ops.reduce(ops.reduce_mean, each, [-1], keep=False) if batch_axis < each.rank - 1 else each
    each, counts = without_masked_steps(graph, outputs[0], each, None)
    return _mean(goal, each, counts, outputs=outputs, labels=(labels,), batch_axis=batch_axis, classifier=classifier)


def _function(goal: Goal, graph: Graph, outputs: tuple[str, ...]) -> Term:
    """The function sees the rows along the first axis of each array."""
    ends = [(graph.outputs[name], graph.batch_axes.get(name, 0)) for name in outputs]
    rows = next((x.shape[graph.batch_axes[x.name]] for x in graph.inputs if x.name in graph.batch_axes), 1)
    if goal.examples is None:
        labels = [_labels(y.shape, FLOAT, axis) for y, axis in ends]
    else:
        dtypes = {"f": FLOAT, "b": BOOL}
        labels = [_labels((rows, *a.shape[1:]), dtypes.get(a.dtype.kind, INT), 0) for a in goal.examples]
    seen = [_rows_first(losses.pinned(y), axis) for y, axis in ends]
    arguments = [_rows_first(x, x.attrs["batch_axis"]) for x in labels], seen, goal.examples
    result = traced(goal.options, *arguments)
    read = set(ancestors([result], seen))
    if unread := [name for name, y in zip(outputs, seen, strict=True) if y not in read]:
        advice = " Name the outputs that it does read with output=." * (len(unread) < len(outputs))
        raise InputError(f"The result of the loss does not depend on the output {listing(unread)}.{advice}")
    if result.size > 1 and result.shape[0] % rows:
        raise InputError(
            f"The loss must return a value for each of the batch's {rows} rows, got the shape {result.shape}."
        )
    facts: dict[str, Any] = {"outputs": outputs, "labels": tuple(labels)}
    masked, counts = without_masked_steps(graph, outputs[0], result, None)
    if counts:
        return _mean(goal, _row_means(masked, rows), _row_means(counts, rows), **facts)
    each = _shares(result, rows) if result.size < rows else _row_means(result, rows)
    if each and is_per_sample(each, *arguments):
        return _mean(goal, each, **facts)
    return Term(goal.kind, goal.factor, _row_means(result, 1), **facts)


def _rows_first(x: Value, axis: int) -> Value:
    return ops.move_axis(x, axis, 0) if axis else x


def _row_means(x: Value, rows: int) -> Value:
    return ops.view(ops.reduce_mean(ops.view(x, rows, -1), axes=(1,)) if x.size > rows else x, rows)


def _shares(y: Value, rows: int, depth: int = 0) -> Value | None:
    """For one number that is a mean or a sum over the rows, or adds such up: a value for each row, with that mean."""
    if not y.depends_on_inputs:
        return ops.expand(ops.view(y, 1), (rows,))
    if depth > 32 or not y.op:
        return None
    x = y.inputs[0]
    if y.op in (ops.reduce_mean, ops.reduce_sum) and x.size > 1:
        scale = x.size if y.op is ops.reduce_sum else 1
        return None if x.shape[0] % rows else _row_means(x, rows) * scale
    varying = [x.depends_on_inputs for x in y.inputs]
    scales = (y.op is ops.multiply and not all(varying)) or (y.op is ops.divide and not varying[1])
    if not (scales or y.op in (ops.add, ops.subtract, ops.negative, ops.reshape)):
        return None
    parts = [part for x in y.inputs if (part := _shares(x, rows, depth + 1))]
    return None if len(parts) < len(y.inputs) else parts[0] if y.op is ops.reshape else y.op(*parts)
