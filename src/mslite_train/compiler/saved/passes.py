"""The steps of `make_trainable` that keep what a saved training model has, unless an argument says otherwise.

`pipeline.py` calls them. `setup_of` is the other direction: it records a job, so that its file can be a source later.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from mslite_train.arguments import check_integer, format_items
from mslite_train.compiler import stateful
from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of
from mslite_train.compiler.ir import Array, Graph, Value, require
from mslite_train.compiler.ir.sizes import analysis, example_of, examples_of
from mslite_train.compiler.ir.static import with_static_sizes
from mslite_train.compiler.job import Job
from mslite_train.compiler.keras_defaults import without_keras_clipping
from mslite_train.compiler.losses import OPTION_CLASSES
from mslite_train.compiler.objective import LossSpec, parse_losses
from mslite_train.compiler.optimizers import LearningRateOverride
from mslite_train.compiler.outputs import parse_num_classes
from mslite_train.compiler.passes import rounding
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.parameters import matching_parameters
from mslite_train.compiler.passes.state import own_outputs
from mslite_train.compiler.passes.updates import OptimizerGroups
from mslite_train.compiler.saved.setup import ParameterGroup, TrainingSetup, store_losses
from mslite_train.compiler.saved.source import SavedModel
from mslite_train.compiler.sizing import parse_input_shapes
from mslite_train.errors import InputError, ModelError, Option
from mslite_train.formats.msfile import edits
from mslite_train.formats.msfile.manifest import BINARY_LOSSES
from mslite_train.formats.msfile.roles import find_roles


def setup_of(job: Job) -> TrainingSetup:
    groups = []
    by_pattern = iter(job.optimizers.items())  # The groups follow their order, and may leave some out.
    for optimizer, weights in job.groups:
        pattern = next(pattern for pattern, other in by_pattern if other is optimizer)
        groups.append(ParameterGroup.of(optimizer, pattern, sorted(x.name for x in weights)))
    return TrainingSetup(
        losses=store_losses(job.loss_specs),
        groups=tuple(groups),
        freeze_statistics=job.freeze_statistics,
        call_count=job.calls.count,
        time_axes=job.calls.time_axes,
        constraints=job.source.constraints,
        refusals=job.source.refusals,
    )


def _saved_model(job: Job) -> SavedModel:
    assert isinstance(job.source, SavedModel)
    return job.source


def keep_settings(job: Job) -> None:
    """Give the job the saved model's value of each argument that was left out."""
    saved = _saved_model(job)
    if "batch_size" in job.left_out:
        job.batch_size = example_of(batch_size_of(saved.network.graph))
    if "freeze_statistics" in job.left_out:
        job.freeze_statistics = saved.setup.freeze_statistics
    if "quantize_frozen" in job.left_out:
        job.quantize_frozen = bool(saved.manifest.scales) and not job.quantize_aware
    job.adapters = saved.manifest.adapters
    for option, is_set in ((Option.LORA, job.lora), (Option.QUANTIZE_AWARE, job.quantize_aware)):
        require(not (job.adapters and is_set), f"it has adapters already. For {option}, start from its export")
    _keep_calls(job, saved)
    _keep_optimizers(job, saved)
    if not job.has_explicit_loss:
        _keep_losses(job, saved)
    _keep_rounding(job)


def _keep_calls(job: Job, saved: SavedModel) -> None:
    count = saved.setup.call_count
    is_first_sequence = job.call_count is not None and count is None
    for option, is_set in (
        (Option.STATE, job.state),
        (Option.BATCH_AXIS, job.batch_axis is not None),
        (Option.CALLS, is_first_sequence),
    ):
        require(not is_set, f"it is a training model, for which it is too late to pass {option}. Start from its source")
    if job.call_count is not None:
        count = check_integer("calls", job.call_count, 1)
    job.calls = stateful.Calls(count, saved.setup.time_axes)
    job.freeze_statistics |= bool(count)


def _keep_optimizers(job: Job, saved: SavedModel) -> None:
    if isinstance(job.optimizer, dict):
        job.optimizers = job.optimizer
    else:
        require(
            saved.optimizers, f"an earlier release wrote it, and did not store its optimizer. Pass {Option.OPTIMIZER}"
        )
        patterns = [group.pattern for group in saved.setup.groups]
        optimizers = saved.optimizers if job.clip_norm is None else map(without_keras_clipping, saved.optimizers)
        job.optimizers = dict(zip(patterns, optimizers, strict=True))
    if job.clip_norm is None:
        job.clip_norm = saved.manifest.clip_norm


def _keep_losses(job: Job, saved: SavedModel) -> None:
    """Take the stored losses. Without any, those of a Keras source apply as they did at first."""
    specs, graph = saved.loss_specs, saved.network.graph
    if not specs:
        is_function = any(term.kind == "function" for term in saved.manifest.terms)
        cause = "its loss is a function, which a file cannot hold" if is_function else "it does not store its loss"
        require(saved.losses(), f"{cause}. Pass {Option.LOSS}")
        return
    if job.labels is not None:
        raise InputError(f"labels= is for a loss that is a function. Pass that as {Option.LOSS}.")
    names = [spec.output or next(iter(own_outputs(graph))) for spec in specs]
    if job.loss_weights is not None:
        losses = {name: spec.options or spec.kind for name, spec in zip(names, specs, strict=True)}
        specs = parse_losses(losses, job.loss_weights, None)
    head_classes = parse_num_classes(job.num_classes, graph, specs)
    job.loss_specs = [
        _loss_for_head(spec, graph.outputs[name], head_classes.get(name))
        for name, spec in zip(names, specs, strict=True)
    ]
    job.outputs = job.outputs or names
    job.has_explicit_loss = True
    encode_keras_file = saved.encode_keras_file
    if encode_keras_file and job.loss_specs == saved.loss_specs:  # Its compiled losses are as right as they were.
        job.source = replace(saved, encode_keras_file=lambda stored, _: encode_keras_file(stored, True))


@analysis()
def _loss_for_head(spec: LossSpec, output: Value, classes: int | None) -> LossSpec:
    """A single score that becomes several classes needs cross-entropy, and the reverse. Other losses stay."""
    has_single_score = math.prod(examples_of(output.shape)[1:]) == 1
    if classes is None:
        return spec
    if spec.kind in BINARY_LOSSES and has_single_score and classes > 1:
        kind = "cross_entropy"
    elif spec.kind == "cross_entropy" and classes == 1:
        kind = "binary_cross_entropy"
    else:
        return spec
    return replace(spec, kind=kind, options=OPTION_CLASSES[kind]())


def _keep_rounding(job: Job) -> None:
    """A network that rounds as int8 goes on doing so, unless an argument needs weights or ranges that it lacks."""
    saved = _saved_model(job)
    graph = saved.network.graph
    job.rounds_by_default = False
    rounds_activations = rounding.rounds_activations(graph)
    if not (rounds_activations or rounding.rounds_weights(graph)):
        return
    has_new_weights = job.num_classes is not None or job.lora or job.quantize_frozen
    # If only weights are rounded, those are the ones that have trained so far.
    needs_new_ranges = job.calibration or (not rounds_activations and (job.trainable_patterns or job.quantize_aware))
    if job.quantize_aware is False or has_new_weights or needs_new_ranges:
        graph = rounding.without_weight_rounding(rounding.without_hidden_rounding(rounding.without_rounding(graph)))
        job.source = replace(saved, build=lambda shapes: graph)
    else:
        job.quantize_aware = None


def take_network(job: Job) -> None:
    """Give the job the saved network, for its batch size and input shapes."""
    saved = _saved_model(job)
    graph = saved.build({})
    if lost := saved.network.graph.outputs.keys() - graph.outputs.keys():
        raise ModelError(
            f"it is a training model, which keeps all its outputs, and {format_items(sorted(lost))} would have no "
            f"loss. To ignore an output, give it 0 in {Option.LOSS_WEIGHTS}"
        )
    sizes = _chosen_sizes(job, saved, graph)
    if not sizes.items() <= graph.dimensions.examples.items():
        graph = with_static_sizes(graph, {}, examples=sizes)
    job.network = replace(saved.network, graph=graph)
    job.metadata = saved.metadata


def _chosen_sizes(job: Job, saved: SavedModel, graph: Graph) -> dict[str, int]:
    """Return the largest size of each dynamic dimension that `batch_size` and `input_shapes` speak of."""
    network, dynamic_names = saved.network, graph.dimensions.examples
    sizes = {}
    if job.batch_size != example_of(batch_size_of(graph)):
        reason = network.why_static.get(network.batch or "", "its inputs have no batch axis")
        require(network.batch in dynamic_names, f"its batch size cannot be changed, since {reason}")
        sizes[str(network.batch)] = job.batch_size
    stored_shapes = {x.name: examples_of(x.shape) for x in graph.inputs}
    for name, shape in parse_input_shapes(job.input_shapes, saved.shapes).items():
        for axis, (size, dimension) in enumerate(zip(shape, network.dynamic_axes[name], strict=True)):
            if axis == graph.batch_axes.get(name) or size == stored_shapes[name][axis]:
                continue
            require(
                dimension in dynamic_names,
                f"it is a training model that takes only the size {stored_shapes[name][axis]} along axis {axis} of "
                f"{name!r}, and {Option.INPUT_SHAPES} gives {size}. Start from its source",
            )
            sizes[str(dimension)] = size
    return sizes


def kept_groups(job: Job) -> OptimizerGroups:
    """Return the groups of a saved model's own optimizers, or none if the job has others.

    A parameter stays in its group. One that begins to train joins the first whose pattern matches, or else the last.
    """
    saved = job.source
    if not isinstance(saved, SavedModel) or isinstance(job.optimizer, dict):
        return []
    by_name = {x.name: x for x in job.trainable}
    members = [{by_name.pop(name) for name in group.parameters if name in by_name} for group in saved.setup.groups]
    newcomers = set(by_name.values())
    for group, weights in zip(saved.setup.groups, members, strict=True):
        weights |= matching_parameters(by_name, group.pattern) & newcomers
        newcomers -= weights
    members[-1] |= newcomers
    return [
        (optimizer, weights) for optimizer, weights in zip(job.optimizers.values(), members, strict=True) if weights
    ]


def keep_optimizer_state(job: Job) -> None:
    """Give the new file the learning rate and the state of a saved model's own optimizers."""
    saved = job.source
    if not isinstance(saved, SavedModel) or isinstance(job.optimizer, dict):
        return
    first_optimizer, _ = job.groups[0]
    learning_rate = saved.learning_rate
    if isinstance(job.optimizer, LearningRateOverride):
        learning_rate = job.optimizer.learning_rate
    if first_optimizer is not next(iter(job.optimizers.values())):  # Nothing of the first group trains any more.
        learning_rate *= first_optimizer.learning_rate / saved.optimizers[0].learning_rate
    job.file = edits.with_learning_rate(job.file, learning_rate)

    # Adam counts its steps for all parameters together, and would move one without a history several times too far.
    has_fresh_weights = job.quantize_aware or (job.head_weights and not job.keep_head)
    has_newcomers = any(x.name in saved.frozen or x.name not in saved.roles.weights for x in job.trainable)
    if has_fresh_weights or has_newcomers or len(job.groups) != len(saved.optimizers):
        return
    old_state = {name: saved.file.tensors[index].array() for name, index in saved.roles.optimizer_state.items()}
    new_state = find_roles(job.file, manifest_of(job.file)).optimizer_state
    values = {
        name: _grown(old_state[name], job.file.tensors[index].array())
        for name, index in new_state.items()
        if name in old_state
    }
    job.file = edits.with_values(job.file, values)


def _grown(old: Array, fresh: Array) -> Array:
    """Return the state of a weight that may have gained classes, which start `fresh`. So does a split single score."""
    if old.shape == fresh.shape:
        return old
    state = np.array(fresh)
    if old.ndim == fresh.ndim and all(
        size > 1 or size == new for size, new in zip(old.shape, fresh.shape, strict=True)
    ):
        state[tuple(map(slice, old.shape))] = old
    return state
