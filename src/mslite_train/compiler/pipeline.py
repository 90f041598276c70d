"""The compiler's entry points, and the passes that turn a source model into a .ms training file, in their order.

The text of a ModelError from the compiler is a clause, such as "its loss does not depend on ...". The public API makes
a sentence of it that names the file.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

from mslite_train.arguments import format_items
from mslite_train.compiler import int8_training, ops, stateful
from mslite_train.compiler.backends.ms import (
    lower,
    lower_with_sizes,
    split_grouped_convolutions,
    with_dynamic_padding_apart,
)
from mslite_train.compiler.backends.ms.sizes import with_size_record
from mslite_train.compiler.dynamic_network import dynamic_network
from mslite_train.compiler.frontends.formats import open_source
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of
from mslite_train.compiler.frontends.ms.output_shapes import ShapeProbe
from mslite_train.compiler.frontends.ms.resizing import split_off_batch_size, with_other_sizes
from mslite_train.compiler.frontends.ms.source import open_ms_graph
from mslite_train.compiler.frontends.quantized_ranges import with_rounding, without_output_clamps
from mslite_train.compiler.frontends.source import Source
from mslite_train.compiler.frontends.stored_network import AxisNames, Network, can_be_stored, encode_network
from mslite_train.compiler.ir import Graph, Role, Shape, require
from mslite_train.compiler.ir.sizes import analysis
from mslite_train.compiler.ir.static import as_dynamic_as_possible, with_static_sizes
from mslite_train.compiler.job import Job
from mslite_train.compiler.keras_defaults import (
    default_optimizer,
    keeps_keras_losses,
    read_keras_losses,
    translate_keras_losses,
)
from mslite_train.compiler.lora import LORA_A_SUFFIX, LORA_B_SUFFIX
from mslite_train.compiler.objective import LossSpec, parse_losses, with_loss, with_loss_options
from mslite_train.compiler.optimizers import summarize_settings
from mslite_train.compiler.outputs import (
    loss_kind_of,
    parse_num_classes,
    with_classifier_activations_fused,
    with_outputs,
)
from mslite_train.compiler.passes.adapter_targets import plan_adapters
from mslite_train.compiler.passes.adapters import with_lora
from mslite_train.compiler.passes.batch import batch_size_of, with_batch_size
from mslite_train.compiler.passes.cleanup import without_common_subexpressions, without_dropout
from mslite_train.compiler.passes.composites import with_composites_listed, with_cross_entropy_listed
from mslite_train.compiler.passes.frozen_int8 import quantize_frozen_weights
from mslite_train.compiler.passes.gelu import with_gelu_fused
from mslite_train.compiler.passes.gradients import gradients_of
from mslite_train.compiler.passes.heads import with_new_head
from mslite_train.compiler.passes.layout import without_transposes
from mslite_train.compiler.passes.merged_dense import with_dense_layers_merged
from mslite_train.compiler.passes.normalizations import means_awaiting_fit, with_weights_redrawn
from mslite_train.compiler.passes.parameters import (
    group_by_optimizer,
    in_training_mode,
    looks_untrained,
    select_parameters,
)
from mslite_train.compiler.passes.pixel_range import with_pixel_scaling
from mslite_train.compiler.passes.pooled_tokens import with_early_pooling
from mslite_train.compiler.passes.quantize_aware import (
    with_gradients_past_clipped_logits,
    without_rounded_probabilities,
)
from mslite_train.compiler.passes.rounding import rounds_activations
from mslite_train.compiler.passes.state import own_outputs, with_outputs_changed
from mslite_train.compiler.passes.updates import OptimizerGroups, build_updates
from mslite_train.compiler.saved import passes as saved_passes
from mslite_train.compiler.saved.source import SavedModel, open_saved_model
from mslite_train.compiler.sizing import NetworkBuilder
from mslite_train.compiler.workarounds import with_workarounds
from mslite_train.errors import InputError, ModelError, Option
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import ANOMALY_LOSS, BINARY_LOSSES, Manifest, Metadata
from mslite_train.formats.msfile.repairs import with_repairs
from mslite_train.formats.source_interface import SourceInterface
from mslite_train.limits import MAX_FILE_BYTES
from mslite_train.system.files import Bytes, PathLike

_CLASSIFICATION_LOSSES = ("cross_entropy", *BINARY_LOSSES)


def compile_for_training(
    source: PathLike | Bytes | Archive, job: Job, probe: ShapeProbe
) -> tuple[Iterator[Bytes], list[str]]:
    """Compile `source` for training. Return the parts of the .ms file, and the warnings for the user.

    The parts read the source's weights as they are taken, which has to be within the same public call.
    """
    shaped_inputs = job.input_shapes if isinstance(job.input_shapes, Mapping) else ()
    wanted_outputs = [*job.outputs, *job.state.values()] if job.outputs else ()
    job.source = open_source(
        source,
        wanted_outputs,
        [*shaped_inputs, *job.state],
        probe=probe,
        augment=job.augment,
        open_training_model=partial(open_saved_model, augment=job.augment),
    )
    first_passes: tuple[Callable[[Job], None], ...]
    if isinstance(job.source, SavedModel):
        first_passes = saved_passes.keep_settings, _choose_outputs, saved_passes.take_network
    else:
        first_passes = _choose_rounding, _choose_state, _choose_optimizers, _choose_outputs, _build_network
    passes = (
        *first_passes,
        _choose_losses,
        _replace_heads,
        _add_adapters,
        _choose_trainable_parameters,
        _round_as_int8,
        _check_weights_fit,
        _quantize_frozen_weights,
        _lower_to_file,
        saved_passes.keep_optimizer_state,
        _complete_manifest,
        _store_network,
    )
    for run_pass in passes:
        run_pass(job)
    return msfile.parts_of(job.manifest.attached_to(job.file), job.source.release), _collect_warnings(job)


def _choose_rounding(job: Job) -> None:
    """A source with integers trains with their rounding, unless an option needs weights or ranges that it lacks."""
    job.rounds_by_default = job.quantize_aware is None and not (job.lora or job.quantize_frozen)
    has_only_classifiers = all(spec.kind in _CLASSIFICATION_LOSSES for spec in job.loss_specs)
    has_head_of_unknown_range = job.keep_head or (job.num_classes is not None and not has_only_classifiers)
    if job.source.has_int8_activations and has_head_of_unknown_range:
        job.rounds_by_default = False
    if job.quantize_aware or (job.rounds_by_default and job.source.has_int8_activations):
        job.source = with_rounding(job.source)


def _choose_state(job: Job) -> None:
    job.source = stateful.with_state_ports(job.source, job.state)
    job.input_shapes, job.calls = stateful.split_into_calls(job.source, job.input_shapes, job.call_count)
    if job.calls.count:  # A batch norm has one set of statistics, which all calls would update in the same step.
        job.freeze_statistics = True


def _choose_optimizers(job: Job) -> None:
    if isinstance(job.optimizer, dict):
        job.optimizers = job.optimizer
    else:
        default, job.clip_norm = default_optimizer(job.source, job.optimizer, job.clip_norm)
        job.optimizers = {"*": default}


def _choose_outputs(job: Job) -> None:
    """Decide which outputs train. From here on, the source builds only those."""
    job.keras_losses = {} if job.has_explicit_loss else read_keras_losses(job.source, job.outputs)
    if job.keras_losses:
        # Translating a Keras loss takes the built graph. Until `_choose_losses`, these only name the outputs.
        job.loss_specs = parse_losses(dict.fromkeys(job.keras_losses, "mse"), None, None)
        job.outputs = list(job.keras_losses)
    elif not job.has_explicit_loss:
        job.loss_specs = parse_losses("cross_entropy", job.loss_weights, job.labels)
    build_all_outputs = job.source.build

    def choose(graph: Graph) -> Graph:
        return with_outputs(without_output_clamps(graph), job.outputs, job.loss_specs)

    def build(shapes: Mapping[str, Shape]) -> Graph:
        return with_outputs_changed(build_all_outputs(shapes), choose)

    job.source = replace(job.source, build=build)


def _build_network(job: Job) -> None:
    builder = NetworkBuilder(job.source, job.input_shapes, job.batch_axis)
    network = dynamic_network(job.source, builder, job.batch_size)
    job.network = replace(network, graph=stateful.with_all_state(network.graph, job.source, job.calls))
    with analysis():
        job.metadata = with_pixel_scaling(
            job.source.metadata, without_dropout(job.network.graph), scaling_may_be_folded=job.source.folds_scaling
        )
    job.metadata = _with_labels(job.metadata, job.source, job.network.graph)


def _with_labels(metadata: Metadata, source: Source, graph: Graph) -> Metadata:
    """Add the class names that the source's label files have for the graph's outputs."""
    labels = {name: classes for name, classes in source.class_names.items() if name in graph.outputs}
    return replace(metadata, class_names={**metadata.class_names, **labels})


@analysis()
def _choose_losses(job: Job) -> None:
    """Settle the losses, and the outputs that get a new head. Each depends on the other."""
    graph = job.network.graph
    if job.keras_losses:
        job.loss_specs, job.head_classes = translate_keras_losses(
            job.keras_losses, job.source, graph, job.num_classes, job.loss_weights, job.labels
        )
    else:
        job.head_classes = parse_num_classes(job.num_classes, graph, job.loss_specs)
    job.keeps_keras_losses = keeps_keras_losses(job.keras_losses, graph, job.head_classes)


def _edit_network(job: Job, edit: Callable[[Graph], Graph]) -> None:
    """Apply `edit` to the network. A dimension that it needs the value of becomes static."""
    network = job.network
    largest = network.graph.dimensions.examples

    def attempt(static: Collection[str]) -> Graph:
        sizes = {name: largest[name] for name in static}
        return edit(with_static_sizes(network.graph, sizes) if sizes else network.graph)

    graph, why_static = as_dynamic_as_possible(attempt, list(largest), network.batch)
    job.network = replace(network, graph=graph, why_static={**network.why_static, **why_static})


def _replace_heads(job: Job) -> None:
    def replace_heads(graph: Graph) -> Graph:
        graph, job.head_weights = _with_new_heads(job, graph)
        return graph if job.keep_head else with_weights_redrawn(graph, job.head_weights)

    _edit_network(job, replace_heads)
    for name, classes in job.head_classes.items():
        job.metadata = job.metadata.with_new_head(name, classes, keep=job.keep_head)


def _add_adapters(job: Job) -> None:
    if job.lora:
        graph = job.network.graph
        job.adapters = plan_adapters(graph, job.lora, job.source.modules(), job.head_weights, job.trainable_patterns)
        _edit_network(job, partial(with_lora, adapters=job.adapters))


def _choose_trainable_parameters(job: Job) -> None:
    """New heads and adapters always train. So does what the user names, or by default all that is not frozen."""
    source, parameters = job.source, job.network.graph.constants(Role.PARAMETER)
    if not parameters:
        explanation = " ".join(["it has no float parameters.", *source.training_warnings])
        raise ModelError(source.why_some_cannot_train or explanation[:-1])  # A clause has no period at its end.
    if job.trains_everything and source.why_some_cannot_train:
        raise ModelError(f"{source.why_some_cannot_train}. To train the others, pass {Option.TRAINABLE_ALL}")
    adapted_layers = job.adapters.layers if job.adapters else ()
    adapter_weights = [layer + suffix for layer in adapted_layers for suffix in (LORA_A_SUFFIX, LORA_B_SUFFIX)]
    job.trainable = select_parameters(parameters, [*job.trainable_patterns, *job.head_weights, *adapter_weights])
    if job.trains_everything:
        job.trainable |= {x for name, x in parameters.items() if name not in source.frozen}
    if not job.trainable:
        raise ModelError(
            f"all its layers are frozen. Pass {Option.TRAINABLE} with those to train, or {Option.NUM_CLASSES}"
        )
    _check_weights_may_change(job)
    job.groups = saved_passes.kept_groups(job) or group_by_optimizer(parameters, job.trainable, job.optimizers)


def _round_as_int8(job: Job) -> None:
    """Make the network round as its int8 export will. With `quantize_aware`, that may replace its parameters."""
    if job.rounds_by_default and job.source.has_int8_activations and rounds_activations(job.network.graph):
        outputs = own_outputs(job.network.graph)
        regressions = [name for name in outputs if loss_kind_of(job.loss_specs, name) not in _CLASSIFICATION_LOSSES]
        _edit_network(job, partial(int8_training.with_outputs_unclipped, output_names=regressions))
        if rounds_activations(job.network.graph):
            _round_weights_and_activations(job)
            return
    if job.quantize_aware:
        _round_weights_and_activations(job)
    elif job.rounds_by_default:
        graph = int8_training.with_stored_weights_rounded(
            job.network.graph, job.source, job.trainable, job.head_weights
        )
        job.network = replace(job.network, graph=graph)


def _round_weights_and_activations(job: Job) -> None:
    if means := means_awaiting_fit(job.network.graph):
        raise ModelError(
            f"{Option.QUANTIZE_AWARE} needs the ranges behind {format_items(means)}, whose Normalization layer was "
            "never adapted. Fit the model without that option first, and start from the result"
        )
    require(
        all(spec.kind != ANOMALY_LOSS for spec in job.loss_specs),
        "an anomaly score that rounds to int8 would end with the normal samples' range. Train it in float32",
    )
    for name in job.head_classes:
        is_classifier = loss_kind_of(job.loss_specs, name) in _CLASSIFICATION_LOSSES
        require(is_classifier, f"{Option.QUANTIZE_AWARE} knows the range of a new head only for a classification loss")
    network = job.network
    largest = network.graph.dimensions.examples

    def round_network(static: Collection[str]) -> int8_training.RoundedNetwork:
        graph = with_static_sizes(network.graph, {name: largest[name] for name in static})
        return int8_training.round_as_int8(graph, job.source, job.calibration, job.head_classes, job.head_weights)

    rounded, why_static = as_dynamic_as_possible(round_network, list(largest), network.batch)
    job.network = replace(network, graph=rounded.graph, why_static={**network.why_static, **why_static})
    groups = [(optimizer, {x for x, old in rounded.origins.items() if old in group}) for optimizer, group in job.groups]
    job.groups = [(optimizer, group) for optimizer, group in groups if group]
    job.trainable = {x for _, group in job.groups for x in group}
    require(job.trainable, f"{Option.QUANTIZE_AWARE} folds all of its trainable parameters into others")
    if not rounded.has_source_weights:
        job.source = int8_training.without_own_file(job.source)


def _check_weights_fit(job: Job) -> None:
    """Refuse a model that is far too large before its weights are read, which would take long and fill the memory."""
    parameters = job.network.graph.constants(Role.PARAMETER).values()
    frozen_count = sum(x.size for x in parameters if x not in job.trainable)
    size_as_float = 4 * sum(x.size for x in parameters)
    size_with_int8 = size_as_float - 3 * frozen_count
    size = size_with_int8 if job.quantize_frozen else size_as_float
    if size > MAX_FILE_BYTES:
        advice = f". With {Option.QUANTIZE_FROZEN} they would fit" if size_with_int8 <= MAX_FILE_BYTES else ""
        raise ModelError(f"its weights take {size} bytes, and a .ms file holds {MAX_FILE_BYTES} at most{advice}")


def _quantize_frozen_weights(job: Job) -> None:
    job.int8_weights = {}
    if job.quantize_frozen:
        known = job.source.int8_weights() if isinstance(job.source, SavedModel) else {}
        job.int8_weights = quantize_frozen_weights(job.network.graph, job.trainable, job.source.release, known)
        if not job.int8_weights and "quantize_frozen" not in job.left_out:
            raise InputError(
                f"{Option.QUANTIZE_FROZEN} finds no large weight that is frozen, and that an embedding, a dense layer "
                f"or a convolution reads directly. {Option.LORA} or {Option.TRAINABLE} says what is frozen."
            )


def _lower_to_file(job: Job) -> None:
    """Add the loss, gradients and updates, and write them as .ms nodes for the largest sizes."""
    network = stateful.network_for_samples(job.network, job.calls)
    largest = network.graph.dimensions.examples

    def compile_step(why_static: Mapping[str, str]) -> msfile.Graph:
        job.why_static = {**network.why_static, **why_static}
        sizes = {name: size for name, size in largest.items() if size == 1 or name in why_static}
        graph = with_static_sizes(network.graph, sizes) if sizes else network.graph
        with graph.dimensions.temporary_guards():  # Exports must not get the guards that only training needs.
            step = training_graph(
                graph, job.loss_specs, job.groups, clip_norm=job.clip_norm, freeze_statistics=job.freeze_statistics
            )
            lowered = lower_with_sizes(step, job.int8_weights)
            return with_size_record(lowered, replace(network, why_static=job.why_static))

    names = [name for name, size in largest.items() if size > 1]
    file, _ = as_dynamic_as_possible(compile_step, names, network.batch)
    job.file = with_repairs(file)


def _complete_manifest(job: Job) -> None:
    """Add to the file's manifest what its nodes do not say."""
    manifest = with_loss_options(manifest_of(job.file), job.loss_specs)
    if not manifest.trains_anomaly_score:
        job.metadata = replace(job.metadata, threshold=None)
    optimizers = job.optimizers.values()
    job.manifest = replace(
        manifest,
        metadata=job.metadata,
        constraints={name: rule for name, rule in job.source.constraints.items() if name in manifest.gradients},
        optimizer_settings=summarize_settings(optimizers),
        plain_scales=job.source.has_per_tensor_scales,
        adapters=job.adapters,
    )


def _store_network(job: Job) -> None:
    """Keep the network as the source had it, since the file's own nodes have kernel workarounds and a loss."""
    constants = job.manifest.constants
    graph = stateful.with_only_weights(job.network.graph, {tensor.name for tensor in job.file.tensors})
    if can_be_stored(graph, job.file):
        network = replace(job.network, graph=graph, setup=asdict(saved_passes.setup_of(job)))
        job.manifest = replace(job.manifest, network=encode_network(network, job.file, list(constants)))
    else:
        require(not job.quantize_aware, f"{Option.QUANTIZE_AWARE} could not export it. Start from the model's source")
    job.manifest = replace(job.manifest, source=_source_interface(job))
    if job.source.encode_keras_file:
        job.manifest = replace(job.manifest, origin=job.source.encode_keras_file(constants, job.keeps_keras_losses))


def _source_interface(job: Job) -> SourceInterface | None:
    """Return the source's record. It keeps the weights that the training file lacks, and those of replaced heads."""
    interface = job.source.interface(job.manifest.constants.keys() - job.head_weights)
    if interface is None:
        return None
    if not job.manifest.network:  # An export then has no weights under the source's names.
        interface = replace(interface, template="", why_no_template="its network could not be stored")
    # A saved model's record has the heads that it got earlier.
    head_weights = job.head_weights.union(interface.head_weights)
    if any(name.endswith(LORA_B_SUFFIX) for name in head_weights):
        interface = replace(interface, template="", why_no_template="its new head has an adapter")
    ranges = interface.output_ranges
    return replace(
        interface,
        new_heads={**interface.new_heads, **job.head_classes},
        head_weights=tuple(sorted(head_weights)),
        output_ranges=ranges and {name: bounds for name, bounds in ranges.items() if name not in job.head_classes},
    )


def _with_new_heads(job: Job, network: Graph) -> tuple[Graph, set[str]]:
    """Return the network with its outputs ready for their losses, and the names of the new heads' parameters."""
    network = with_classifier_activations_fused(network, job.loss_specs)
    head_weights: set[str] = set()
    for name, classes in job.head_classes.items():
        network, new_weights = with_new_head(
            network,
            name,
            classes,
            keep_head=job.keep_head,
            loss_kind=loss_kind_of(job.loss_specs, name),
            has_class_names=name in job.source.metadata.class_names,
        )
        head_weights |= new_weights
    return network, head_weights


def _check_weights_may_change(job: Job) -> None:
    """Refuse to train if that would change a weight for which the source has noted an obstacle."""
    if not job.source.refusals:
        return
    values = in_training_mode(job.network.graph, job.trainable, freeze_statistics=job.freeze_statistics).values()
    running_means = {y.inputs[3] for y in values if y.op is ops.batch_norm and y.attrs["training"]}
    changing = {x.name for x in job.trainable | running_means}
    for name, reason in job.source.refusals.items():
        if name == "" or name in changing:  # An obstacle without a name always applies.
            raise ModelError(reason)


def training_graph(
    network: Graph,
    loss_specs: Sequence[LossSpec],
    groups: OptimizerGroups,
    *,
    clip_norm: float | None = None,
    freeze_statistics: bool = False,
) -> Graph:
    """Return one training step: the network, its loss, the gradients, and the updates of each group's parameters."""
    trainable = {x for _, parameters in groups for x in parameters}
    classifiers = [
        name
        for name in network.outputs
        if any(spec.output in (None, name) and spec.kind in _CLASSIFICATION_LOSSES for spec in loss_specs)
    ]
    graph = with_gradients_past_clipped_logits(without_rounded_probabilities(network), classifiers)
    graph = split_grouped_convolutions(with_dynamic_padding_apart(graph), training=True)
    graph = in_training_mode(graph, trainable, freeze_statistics=freeze_statistics)
    graph = with_loss(graph, loss_specs, trainable)
    graph = with_early_pooling(without_transposes(with_gelu_fused(graph)))
    graph = without_common_subexpressions(with_dense_layers_merged(graph, trainable))
    graph = with_composites_listed(with_cross_entropy_listed(graph))
    assert graph.loss
    gradients = gradients_of(graph.loss, trainable)
    if not gradients:
        raise ModelError("its loss does not depend on any of the trainable parameters")
    clip_norm = None if clip_norm is None else float(clip_norm)
    return replace(graph, updates=build_updates(groups, gradients, clip_norm), clip_norm=clip_norm)


def _collect_warnings(job: Job) -> list[str]:
    warnings = [text for text in (job.source.warning, *job.source.training_warnings) if text]
    warnings += stateful.first_call_warnings(job.network.graph, job.calls)
    if unreached := {x.name for x in job.trainable} - job.manifest.gradients.keys():
        warnings.append(
            f"No gradient reaches {format_items(sorted(unreached), 3)}, which so will not train: "
            "a detach, a rounding or a comparison stands in the way."
        )
    if job.source.has_folded_norms and looks_untrained(job.network.graph):
        warnings.append(
            "The model looks untrained, and its converter has folded its batch norms away, so it will learn badly. "
            "Start from the .keras file, or export it from PyTorch with the batch norms kept."
        )
    if job.int8_weights and job.calibration:
        graph = without_dropout(stateful.network_for_samples(job.network, job.calls).graph)
        rounded = int8_training.with_frozen_weights_rounded(graph, job.int8_weights)
        warnings += job.calibration.compare(graph, rounded, job.manifest.classifiers)
    reasons = [reason for name, reason in job.why_static.items() if name != job.network.batch]
    if job.adapters and reasons:
        warnings.append(f"The model takes only the sizes in {Option.INPUT_SHAPES}: {reasons[0]}.")
    return warnings


class CompiledModel(NamedTuple):
    data: bytes  # A .ms inference model.
    warnings: list[str]  # For the user.
    dynamic_axes: AxisNames  # The axes that the source leaves dynamic, and that have one size in `data`.


def compile_for_inference(
    source: PathLike | Bytes | Archive,
    input_shapes: Mapping[str, Sequence[int]] | None,
    batch_axis: int | Mapping[str, int] | None,
    probe: ShapeProbe,
) -> CompiledModel:
    model = with_rounding(open_source(source, probe=probe, augment=False))
    input_shapes, calls = stateful.split_into_calls(model, input_shapes)
    sizing = NetworkBuilder(model, input_shapes, batch_axis)
    if model.verbatim_graph:
        shapes = list(sizing.static_shapes(1).values())
        return CompiledModel(msfile.write(resize_inference_model(model.verbatim_graph, shapes, probe)), [], {})
    one_call = stateful.with_all_state(sizing.for_inference(), model, calls)
    graph = stateful.for_samples(one_call, calls)
    metadata = with_pixel_scaling(model.metadata, graph, scaling_may_be_folded=model.folds_scaling)
    file = lower(with_early_pooling(without_transposes(with_gelu_fused(without_dropout(graph)))))
    manifest = replace(manifest_of(file), metadata=_with_labels(metadata, model, graph))
    warnings = [model.warning] if model.warning else []
    warnings += stateful.first_call_warnings(one_call, calls)
    dynamic_axes = {
        x.name: tuple(f"{x.name}_{axis}" if model.is_dynamic(x.name, axis) else None for axis in range(x.rank))
        for x in graph.inputs
    }
    return CompiledModel(msfile.write(manifest.attached_to(file), model.release), warnings, dynamic_axes)


def read_for_export(
    source: PathLike | Bytes | Archive,
    input_shapes: Mapping[str, Sequence[int]] | None,
    batch_axis: int | Mapping[str, int] | None,
    compiled: Manifest,
    probe: ShapeProbe,
) -> tuple[Manifest, Network]:
    """Return the manifest and the network that an export of an untrained `source` starts from.

    `compiled` is the manifest of the .ms file that runs the source. It says what the inputs and outputs stand for.
    """
    model = with_rounding(open_source(source, probe=probe, augment=False))
    input_shapes, calls = stateful.split_into_calls(model, input_shapes)
    builder = NetworkBuilder(model, input_shapes, batch_axis)
    network = dynamic_network(model, builder, batch_size_of(builder.as_declared()))
    network = replace(network, graph=stateful.with_all_state(network.graph, model, calls))
    manifest = replace(
        compiled,
        constants={},
        plain_scales=model.has_per_tensor_scales,
        source=model.interface(network.graph.constants(Role.PARAMETER, Role.STATISTIC, Role.BUFFER)),
        origin=model.encode_keras_file((), True) if model.encode_keras_file else "",
    )
    return manifest, network


def resize_inference_model(file: msfile.Graph, shapes: Sequence[Shape], probe: ShapeProbe) -> msfile.Graph:
    """Return a .ms inference model for inputs of other shapes."""
    shapes, new_batch_size = split_off_batch_size(file, shapes)
    file = with_other_sizes(file, shapes)
    if new_batch_size:  # Converters write the batch size into reshapes and constants, so this takes a recompilation.
        input_names = {file.tensors[index].name for index in file.inputs}
        batch_axes = {name: axis for name, axis in manifest_of(file).batch_axes.items() if name in input_names}
        graph = NetworkBuilder(open_ms_graph(file, probe=probe), None, batch_axes).as_declared()
        file = lower(without_dropout(with_batch_size(graph, new_batch_size)))
    file = with_workarounds(file)
    msfile.check(file)
    return file
