"""The passes from a source to a .ms file, in their order. A ModelError from here has a clause as its text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from mslite_train.arguments import listing
from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms import lower, unrepaired, without_groups
from mslite_train.compiler.compiled import (
    compiled_goals,
    compiled_losses,
    default_optimizer,
    keeps_losses,
)
from mslite_train.compiler.frontends.formats import open_source
from mslite_train.compiler.frontends.ms.names import manifest_of
from mslite_train.compiler.frontends.ms.resizing import at_own_batch, with_other_sizes
from mslite_train.compiler.frontends.ms.source import source_of
from mslite_train.compiler.frontends.network import can_be_stored, packed
from mslite_train.compiler.frontends.ranges import with_free_outputs
from mslite_train.compiler.frontends.source import CompiledLoss, Source
from mslite_train.compiler.ir import Graph, Role, Shape, Value
from mslite_train.compiler.lora import DOWN, UP, LoRA
from mslite_train.compiler.objective import Goal, goals_of, with_loss, with_options
from mslite_train.compiler.optimizers import AtRate, KerasOptimizer, Optimizer, settings_of
from mslite_train.compiler.outputs import kind_of_loss, new_heads, with_outputs, with_plain_endings
from mslite_train.compiler.passes import batch
from mslite_train.compiler.passes.adapter_targets import adapters_for
from mslite_train.compiler.passes.adapters import with_lora
from mslite_train.compiler.passes.cleanup import without_common_subexpressions, without_dropout
from mslite_train.compiler.passes.frozen import QuantizedWeight, frozen_in_int8
from mslite_train.compiler.passes.gradients import gradients_of
from mslite_train.compiler.passes.heads import with_new_head
from mslite_train.compiler.passes.layout import without_transposes
from mslite_train.compiler.passes.parameters import grouped, in_training_mode, looks_untrained, select
from mslite_train.compiler.passes.pixels import with_pixel_scaling
from mslite_train.compiler.passes.updates import Groups, updates_for
from mslite_train.compiler.sizing import Sizing
from mslite_train.compiler.trials import network_of, with_sizes
from mslite_train.compiler.workarounds import with_workarounds
from mslite_train.errors import InputError, ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import Adapters, Manifest, Metadata
from mslite_train.formats.msfile.repairs import repaired
from mslite_train.system.files import Bytes, PathLike

_FOLDED = (
    "The model looks untrained, and its converter has folded its batch norms away, so it will learn badly. "
    "Start from the .keras file, or export it from PyTorch with the batch norms kept."
)


def inference_file(
    source: PathLike | Bytes,
    input_shapes: Mapping[str, Sequence[int]] | None,
    batch_axis: int | Mapping[str, int] | None,
) -> tuple[bytes, list[str]]:
    """The file, and what the user should be warned of."""
    opened = open_source(source, augment=False)
    sizing = Sizing(opened, input_shapes, batch_axis)
    if opened.verbatim_graph:
        return msfile.write(resized(opened.verbatim_graph, list(sizing.closed(1).values()))), []
    graph = sizing.for_inference()
    metadata = with_pixel_scaling(opened.metadata, graph, folded=opened.folds_scaling)
    file = lower(without_transposes(without_dropout(graph)))
    data = msfile.write(replace(manifest_of(file), metadata=metadata).attached_to(file), opened.release)
    return data, [opened.notice] if opened.notice else []


def resized(graph: msfile.Graph, shapes: Sequence[Shape]) -> msfile.Graph:
    """A .ms inference graph for inputs of other shapes. Converters write the batch size into reshapes and constants."""
    shapes, rows = at_own_batch(graph, shapes)
    graph = with_other_sizes(graph, shapes)
    if rows:
        inputs = {graph.tensors[index].name for index in graph.inputs}
        axes = {name: axis for name, axis in manifest_of(graph).batch_axes.items() if name in inputs}
        graph = lower(without_dropout(batch.with_batch_size(Sizing(source_of(graph), None, axes).as_declared(), rows)))
    graph = with_workarounds(graph)
    msfile.check(graph)
    return graph


@dataclass(kw_only=True)
class Job:
    """One call of `make_trainable`: its checked arguments, and then what each pass adds."""

    goals: list[Goal]
    has_own_loss: bool  # Otherwise a compiled Keras file brings the loss.
    loss_weights: Mapping[str, float] | None
    labels: object
    outputs: list[str] | None
    optimizer: dict[str, Optimizer] | AtRate | None
    clip_norm: float | None
    batch_size: int
    input_shapes: Mapping[str, Sequence[int]] | None
    batch_axis: int | Mapping[str, int] | None
    patterns: list[str]
    trains_everything: bool
    num_classes: int | Mapping[str, int] | None
    keep_head: bool
    lora: LoRA | None
    freeze_statistics: bool
    quantize_frozen: bool
    augment: bool

    source: Source = field(init=False)
    optimizers: dict[str, Optimizer] = field(init=False)
    compiled: dict[str, CompiledLoss] = field(init=False)
    shapes: Mapping[str, Shape] = field(init=False)
    batch_axes: dict[str, int] = field(init=False)
    graph: Graph = field(init=False)
    metadata: Metadata = field(init=False)
    heads: dict[str, int] = field(init=False)  # The number of classes of each new head.
    keeps_compiled_losses: bool = field(init=False)
    new_weights: set[str] = field(init=False)
    adapters: Adapters | None = field(init=False)
    trainable: set[Value] = field(init=False)
    groups: Groups = field(init=False)
    int8_weights: dict[str, QuantizedWeight] = field(init=False)
    file: msfile.Graph = field(init=False)
    why_static: str = field(init=False)  # Why the file takes only the sizes in `input_shapes`, if so.
    manifest: Manifest = field(init=False)


def training_file(source: PathLike | Bytes, job: Job) -> tuple[bytes, list[str]]:
    """The file, and what the user should be warned of."""
    with ops.keeping_full_slices(bool(job.input_shapes)):
        fed = job.input_shapes if isinstance(job.input_shapes, Mapping) else ()
        job.source = open_source(source, job.outputs or (), fed, augment=job.augment)
        for run_pass in (
            _choose_optimizers,
            _choose_outputs,
            _build_network,
            _choose_losses,
            _replace_heads,
            _add_adapters,
            _choose_weights,
            _quantize_frozen_weights,
            _lower,
            _describe,
            _store_network,
        ):
            run_pass(job)
        return msfile.write(job.manifest.attached_to(job.file), job.source.release), _cautions(job)


def _choose_optimizers(job: Job) -> None:
    if isinstance(job.optimizer, dict):
        job.optimizers = job.optimizer
    else:
        default, job.clip_norm = default_optimizer(job.source, job.optimizer, job.clip_norm)
        job.optimizers = {"*": default}


def _choose_outputs(job: Job) -> None:
    """From here on, the source builds only the outputs that train."""
    job.compiled = {} if job.has_own_loss else compiled_losses(job.source, job.outputs)
    if job.compiled:  # What each loss is depends on its output, so these goals only say which outputs train.
        job.goals, job.outputs = goals_of(dict.fromkeys(job.compiled, "mse"), None, None), list(job.compiled)
    elif not job.has_own_loss:
        job.goals = goals_of("cross_entropy", job.loss_weights, job.labels)
    whole = job.source.build

    def build(shapes: Mapping[str, Shape]) -> Graph:
        return with_outputs(with_free_outputs(whole(shapes)), job.outputs, job.goals)

    job.source = replace(job.source, build=build)


def _build_network(job: Job) -> None:
    sizing = Sizing(job.source, job.input_shapes, job.batch_axis)
    graph = sizing.for_training(job.batch_size)
    job.graph, job.shapes = graph, sizing.closed(job.batch_size)
    job.metadata = with_pixel_scaling(job.source.metadata, graph, folded=job.source.folds_scaling)
    job.batch_axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}


def _choose_losses(job: Job) -> None:
    if job.compiled:
        job.goals, job.heads = compiled_goals(
            job.compiled, job.source, job.graph, job.num_classes, job.loss_weights, job.labels
        )
    else:
        job.heads = new_heads(job.num_classes, job.graph, job.goals)
    job.keeps_compiled_losses = keeps_losses(job.compiled, job.graph, job.heads)


def _replace_heads(job: Job) -> None:
    job.graph, job.new_weights = _with_heads(job, job.graph)
    for name, classes in job.heads.items():
        job.metadata = job.metadata.with_new_head(name, classes, keep=job.keep_head)


def _with_heads(job: Job, graph: Graph) -> tuple[Graph, set[str]]:
    """Also gives the names of the new weights."""
    graph, new_weights = with_plain_endings(graph, job.goals), set[str]()
    for name, classes in job.heads.items():
        kind, is_named = kind_of_loss(job.goals, name), name in job.source.metadata.class_names
        graph, fresh = with_new_head(graph, name, classes, keep=job.keep_head, loss=kind, has_class_names=is_named)
        new_weights |= fresh
    return graph, new_weights


def _add_adapters(job: Job) -> None:
    job.adapters = None
    if job.lora:
        job.adapters = adapters_for(job.graph, job.lora, job.source.modules(), job.new_weights, job.patterns)
        job.graph = with_lora(job.graph, job.adapters)


def _choose_weights(job: Job) -> None:
    layers = job.adapters.layers if job.adapters else ()
    patterns = [*job.patterns, *job.new_weights, *(layer + end for layer in layers for end in (DOWN, UP))]
    parameters = job.graph.constants(Role.PARAMETER)
    job.trainable = _chosen(parameters, patterns, job.source, everything=job.trains_everything)
    _check_obstacles(job.source, job.graph, job.trainable, freeze_statistics=job.freeze_statistics)
    job.groups = grouped(parameters, job.trainable, job.optimizers)


def _chosen(parameters: Mapping[str, Value], patterns: list[str], opened: Source, *, everything: bool) -> set[Value]:
    if not parameters:
        raise ModelError(
            opened.incomplete or " ".join(["it has no parameters of real numbers.", *opened.cautions])[:-1]
        )
    if everything and opened.incomplete:
        raise ModelError(f"{opened.incomplete}. To train the others, pass trainable='*'")
    chosen = select(parameters, patterns)
    chosen |= {x for name, x in parameters.items() if everything and name not in opened.frozen}
    if not chosen:
        raise ModelError("all its layers are frozen. Pass trainable= with those to train, or num_classes=")
    return chosen


def _check_obstacles(opened: Source, graph: Graph, chosen: set[Value], *, freeze_statistics: bool) -> None:
    if not opened.obstacles:
        return
    values = in_training_mode(graph, chosen, freeze_statistics=freeze_statistics).values()
    statistics = {y.inputs[3] for y in values if y.op is ops.batch_norm and y.attrs["training"]}
    changing = {"", *(x.name for x in chosen | statistics)}
    reasons = [reason for name, reason in opened.obstacles.items() if name in changing]
    if reasons:
        raise ModelError(reasons[0])


def _quantize_frozen_weights(job: Job) -> None:
    job.int8_weights = frozen_in_int8(job.graph, job.trainable, job.source.release) if job.quantize_frozen else {}
    if job.quantize_frozen and not job.int8_weights:
        raise InputError("quantize_frozen finds no large weight that is frozen. Pass lora= or trainable= too.")


def _lower(job: Job) -> None:
    """Builds the training file, and finds how it changes with the dynamic dimensions."""
    network_at, file_of = partial(_network_at, job), partial(_file_of, job)
    file, job.why_static = with_sizes(file_of(job.graph), job.graph, job.source, job.shapes, network_at, file_of)
    job.file = repaired(file)


def _network_at(job: Job, shapes: Mapping[str, Shape], batch_size: int) -> Graph:
    graph, _ = _with_heads(job, Sizing(job.source, shapes, job.batch_axes).for_training(batch_size))
    return with_lora(graph, job.adapters) if job.adapters else graph


def _file_of(job: Job, network: Graph) -> msfile.Graph:
    parameters = network.constants(Role.PARAMETER)
    groups = [(optimizer, {parameters[x.name] for x in group}) for optimizer, group in job.groups]
    graph = training_graph(network, job.goals, groups, clip_norm=job.clip_norm, freeze_statistics=job.freeze_statistics)
    return unrepaired(graph, job.int8_weights)


def training_graph(
    network: Graph,
    goals: Sequence[Goal],
    groups: Groups,
    *,
    clip_norm: float | None = None,
    freeze_statistics: bool = False,
) -> Graph:
    """With the loss, its gradients, and the updates of each group's parameters."""
    chosen = {x for _, parameters in groups for x in parameters}
    graph = in_training_mode(without_groups(network, training=True), chosen, freeze_statistics=freeze_statistics)
    graph = without_common_subexpressions(without_transposes(with_loss(graph, goals, chosen)))
    assert graph.loss
    if not (gradients := gradients_of(graph.loss, chosen)):
        raise ModelError("its loss does not depend on any of the trainable parameters")
    limit = None if clip_norm is None else float(clip_norm)
    return replace(graph, updates=updates_for(groups, gradients, limit), clip_norm=limit)


def _describe(job: Job) -> None:
    """Adds to the manifest what the nodes do not say."""
    manifest, optimizers = with_options(manifest_of(job.file), job.goals), job.optimizers.values()
    job.manifest = replace(
        manifest,
        metadata=job.metadata,
        constraints={name: own for name, own in job.source.constraints.items() if name in manifest.gradients},
        nonlinear_updates=any(isinstance(own, KerasOptimizer) and not own.is_linear for own in optimizers),
        optimizer_settings=settings_of(optimizers),
        plain_scales=job.source.has_plain_scales,
        adapters=job.adapters,
    )


def _store_network(job: Job) -> None:
    """Exports start from the network as the source had it."""
    constants = job.manifest.constants
    if can_be_stored(job.graph, job.file):
        with ops.keeping_full_slices(False):
            network = network_of(job.graph, job.source, job.shapes, partial(_network_at, job))
        job.manifest = replace(job.manifest, network=packed(network, job.file, list(constants)))
    if job.source.origin:
        job.manifest = replace(job.manifest, origin=job.source.origin(constants, job.keeps_compiled_losses))


def _cautions(job: Job) -> list[str]:
    cautions = [text for text in (job.source.notice, *job.source.cautions) if text]
    idle = {x.name for x in job.trainable} - job.manifest.gradients.keys()
    if idle:
        cautions.append(
            f"No gradient reaches {listing(sorted(idle), 3)}, which so will not train: "
            "a detach, a rounding or a comparison stands in the way."
        )
    if job.source.has_folded_norms and looks_untrained(job.graph):
        cautions.append(_FOLDED)
    if job.adapters and job.why_static:
        cautions.append(f"The model takes only the sizes in input_shapes: {job.why_static}.")
    return cautions
