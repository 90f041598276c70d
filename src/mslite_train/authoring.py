"""From a model that another framework wrote to one that MindSpore Lite runs or trains."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from mslite_train import msfile, ops
from mslite_train.arguments import check_flag, listing, names, non_negative, whole_number
from mslite_train.backends.ms import lower, unrepaired, without_groups
from mslite_train.calls import PublicCall
from mslite_train.compiled import compiled_goals, compiled_losses, default_optimizer, keeps_losses
from mslite_train.errors import InputError, InputTypeError, ModelError
from mslite_train.files import Bytes, PathLike, path_of
from mslite_train.frontends.formats import open_source
from mslite_train.frontends.ms.names import manifest_of
from mslite_train.frontends.ms.resizing import at_own_batch, with_other_sizes
from mslite_train.frontends.ms.source import source_of
from mslite_train.frontends.network import can_be_stored, packed
from mslite_train.frontends.ranges import with_free_outputs
from mslite_train.frontends.source import Source
from mslite_train.ir import Graph, Role, Shape, Value
from mslite_train.lora import DOWN, UP, LoRA
from mslite_train.msfile.repairs import repaired
from mslite_train.objective import Goal, Loss, goals_of, with_loss, with_options
from mslite_train.optimizers import AtRate, KerasOptimizer, Optimizer, optimizers_of, settings_of
from mslite_train.outputs import kind_of_loss, new_heads, wanted_outputs, with_outputs, with_plain_endings
from mslite_train.passes import batch
from mslite_train.passes.adapter_targets import adapters_for
from mslite_train.passes.adapters import with_lora
from mslite_train.passes.cleanup import without_dropout, without_repeats
from mslite_train.passes.frozen import frozen_in_int8
from mslite_train.passes.gradients import gradients_of
from mslite_train.passes.heads import with_new_head
from mslite_train.passes.layout import without_transposes
from mslite_train.passes.parameters import grouped, in_training_mode, looks_untrained, select
from mslite_train.passes.pixels import with_pixel_scaling
from mslite_train.passes.updates import Groups, updates_for
from mslite_train.runtime.workarounds import with_workarounds
from mslite_train.sizing import Sizing
from mslite_train.trials import network_of, with_sizes

_FOLDED = (
    "The model looks untrained, and its converter has folded its batch norms away, so it will learn badly. "
    "Start from the .keras file, or export it from PyTorch with the batch norms kept."
)


def convert(
    source: PathLike | Bytes,
    *,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
) -> bytes:
    """The bytes of a .ms inference model, from the path or the bytes of a Keras, ONNX, TFLite or MindIR file.

    An open batch size becomes 1, and `Model.predict` takes any number of rows all the same. Other open sizes must be
    given in `input_shapes`, by input name. `batch_axis` says where the inputs have the batch, if the graph does not.
    """
    with _explained(source, "converted"):
        opened = open_source(source, augment=False)
        sizing = Sizing(opened, input_shapes, batch_axis)
        if opened.as_it_is:
            return msfile.write(resized(opened.as_it_is, list(sizing.closed(1).values())))
        graph = sizing.for_inference()
        legend = with_pixel_scaling(opened.legend, graph, folded=opened.folds_scaling)
        file = lower(without_transposes(without_dropout(graph)))
        data = msfile.write(replace(manifest_of(file), legend=legend).attached_to(file), opened.release)
    if opened.notice:
        warnings.warn(opened.notice, stacklevel=2)
    return data


def resized(graph: msfile.Graph, shapes: Sequence[Shape]) -> msfile.Graph:
    """A .ms inference graph for inputs of other shapes. Converters write the batch size into reshapes and constants."""
    shapes, rows = at_own_batch(graph, shapes)
    graph = with_other_sizes(graph, shapes)
    if rows:
        inputs = {graph.tensors[index].name for index in graph.inputs}
        axes = {name: axis for name, axis in manifest_of(graph).batch_axes.items() if name in inputs}
        graph = lower(without_dropout(batch.with_rows(Sizing(source_of(graph), None, axes).as_declared(), rows)))
    graph = with_workarounds(graph)
    msfile.check(graph)
    return graph


def make_trainable(
    source: PathLike | Bytes,
    *,
    loss: Loss | Mapping[str, Loss] | None = None,
    optimizer: Optimizer | Mapping[str, Optimizer] | AtRate | None = None,
    batch_size: int = 32,
    trainable: str | Iterable[str] | None = None,
    num_classes: int | Mapping[str, int] | None = None,
    output: str | Iterable[str] | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    batch_axis: int | Mapping[str, int] | None = None,
    labels: object = None,
    loss_weights: Mapping[str, float] | None = None,
    clip_norm: float | None = None,
    freeze_statistics: bool = False,
    keep_head: bool = False,
    lora: LoRA | None = None,
    quantize_frozen: bool = False,
    augment: bool = True,
) -> bytes:
    """The bytes of a .ms training model, from the path or bytes of a Keras, ONNX, TFLite, MindIR or .ms model.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse", "l1", "huber", "focal", one of `mt.losses`, or a NumPy
    function of (labels, outputs) that returns each row's loss. Its labels are float32 in the output's shape, unless
    `labels` has an example, such as y[:1]. A dict has a loss for each output, which `loss_weights` may weigh.
    `output` names the outputs that a single loss reads, if there are several.

    `loss` and `optimizer` default to what a Keras file was compiled with, and else to "cross_entropy" and `mt.Adam()`.

    `trainable` has patterns of parameter names, such as "fc.*". The default is all but the source's frozen layers, its
    fixed bases, and the base under its adapters.
    `optimizer` may be a dict by such patterns, of which the first that matches wins. `clip_norm` limits the norm of all
    gradients together. With `freeze_statistics`, batch norms use their running statistics and keep them.

    `num_classes` replaces the last layer with a fresh one, or adds one to an encoder. It always trains. With
    `keep_head` the old classes keep their weights. `input_shapes` and `batch_axis` are as in `convert`.

    Along an open axis besides the batch, the model then takes any size up to the one in `input_shapes`.

    `lora` adds adapters. Only they train then, with a new head and what `trainable` names. With `quantize_frozen`,
    the large weights that do not train are int8, in the file and in memory.

    `augment=False` leaves out a Keras model's augmentation layers.
    """
    goals = goals_of("cross_entropy", None, None) if loss is None else goals_of(loss, loss_weights, labels)
    optimizers = None if isinstance(optimizer, AtRate | None) else optimizers_of(optimizer)
    rows = whole_number("batch_size", batch_size, 1)
    patterns = [] if trainable is None else names("trainable", trainable)
    if trainable is not None and not patterns and num_classes is None and lora is None:
        raise InputError("trainable is empty, so there is nothing to train. Leave it out to train every parameter.")
    flags = {"freeze_statistics": freeze_statistics, "keep_head": keep_head, "quantize_frozen": quantize_frozen}
    _check_options(clip_norm, lora, **flags, augment=augment)
    if keep_head and num_classes is None:
        raise InputError("keep_head needs num_classes, the number of old and new classes together.")
    wanted, everything = wanted_outputs(goals, output), trainable is None and lora is None
    with _explained(source, "made trainable"), ops.keeping_whole_slices(bool(input_shapes)):
        fed = input_shapes if isinstance(input_shapes, Mapping) else ()
        opened = open_source(source, wanted or (), fed, augment=augment)
        if optimizers is None:
            default, clip_norm = default_optimizer(opened, optimizer, clip_norm)
            optimizers = {"*": default}
        compiled = compiled_losses(opened, wanted) if loss is None else {}
        if compiled:  # What each loss is depends on its output, so these goals only say which outputs train.
            goals, wanted = goals_of(dict.fromkeys(compiled, "mse"), None, None), list(compiled)
        elif loss is None:
            goals = goals_of("cross_entropy", loss_weights, labels)
        whole = opened.build
        opened = replace(opened, build=lambda shapes: with_outputs(with_free_outputs(whole(shapes)), wanted, goals))
        sizing = Sizing(opened, input_shapes, batch_axis)
        graph = sizing.for_training(rows)
        legend = with_pixel_scaling(opened.legend, graph, folded=opened.folds_scaling)
        axes = {x.name: graph.batch_axes[x.name] for x in graph.inputs if x.name in graph.batch_axes}
        if compiled:
            goals, heads = compiled_goals(compiled, opened, graph, num_classes, loss_weights, labels)
        else:
            heads = new_heads(num_classes, graph, goals)
        has_compiled_losses = keeps_losses(compiled, graph, heads)
        graph = with_plain_endings(graph, goals)

        def with_head(network: Graph, name: str, classes: int) -> tuple[Graph, set[str]]:
            kind, is_named = kind_of_loss(goals, name), name in opened.legend.class_names
            return with_new_head(network, name, classes, keep=keep_head, loss=kind, has_class_names=is_named)

        new = set[str]()
        for name, classes in heads.items():
            legend = legend.with_new_head(name, classes, keep=keep_head)
            graph, fresh = with_head(graph, name, classes)
            new |= fresh
        adapters = adapters_for(graph, lora, opened.modules(), new, patterns) if lora else None
        patterns += new
        if adapters:
            graph = with_lora(graph, adapters)
            patterns += [layer + end for layer in adapters.layers for end in (DOWN, UP)]
        parameters = graph.constants(Role.PARAMETER)
        chosen = _chosen(parameters, patterns, opened, everything=everything)
        _check_obstacles(opened, graph, chosen, freeze_statistics=freeze_statistics)
        groups = grouped(parameters, chosen, optimizers)
        coded = frozen_in_int8(graph, chosen, opened.release) if quantize_frozen else {}
        if quantize_frozen and not coded:
            raise InputError("quantize_frozen finds no large weight that is frozen. Pass lora= or trainable= too.")

        def at_sizes(shapes: Mapping[str, Shape], count: int) -> Graph:
            other = with_plain_endings(Sizing(opened, shapes, axes).for_training(count), goals)
            for name, classes in heads.items():
                other, _ = with_head(other, name, classes)
            return with_lora(other, adapters) if adapters else other

        def file_of(network: Graph) -> msfile.Graph:
            own = network.constants(Role.PARAMETER)
            same = [(optimizer, {own[x.name] for x in group}) for optimizer, group in groups]
            training = training_graph(network, goals, same, clip_norm=clip_norm, freeze_statistics=freeze_statistics)
            return unrepaired(training, coded)

        file, closed = with_sizes(file_of(graph), graph, opened, sizing.closed(rows), at_sizes, file_of)
        manifest = with_options(replace(manifest_of(file := repaired(file)), legend=legend), goals)
        constraints = {name: own for name, own in opened.constraints.items() if name in manifest.gradients}
        nonlinear = any(isinstance(own, KerasOptimizer) and not own.is_linear for own in optimizers.values())
        manifest = replace(manifest, constraints=constraints, nonlinear_updates=nonlinear)
        manifest = replace(manifest, optimizer_settings=settings_of(optimizers.values()))
        idle = {x.name for x in chosen} - manifest.gradients.keys()
        cautions = [opened.notice, *opened.cautions, *_cautions(idle)]
        cautions += [_FOLDED] * (opened.has_folded_norms and looks_untrained(graph))
        if can_be_stored(graph, file):
            with ops.keeping_whole_slices(False):
                network = network_of(graph, opened, sizing.closed(rows), at_sizes)
            manifest = replace(manifest, network=packed(network, file, list(manifest.constants)))
        origin = opened.origin(manifest.constants, has_compiled_losses) if opened.origin else ""
        manifest = replace(manifest, origin=origin, plain_scales=opened.has_plain_scales)
        if adapters:
            manifest = replace(manifest, adapters=adapters)
            cautions += [f"The model takes only the sizes in input_shapes: {closed}."] * bool(closed)
        data = msfile.write(manifest.attached_to(file), opened.release)
    for caution in filter(None, cautions):
        warnings.warn(caution, stacklevel=2)
    return data


def _check_options(clip_norm: float | None, lora: object, **flags: object) -> None:
    if clip_norm is not None and not non_negative("clip_norm", clip_norm):
        raise InputError("clip_norm must be above 0. Leave it out for no clipping.")
    if not isinstance(lora, LoRA | None):
        raise InputTypeError(f"lora must be an mt.LoRA, got {lora!r}.")
    for name, flag in flags.items():
        check_flag(name, flag)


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
    graph = without_repeats(without_transposes(with_loss(graph, goals, chosen)))
    assert graph.loss
    if not (gradients := gradients_of(graph.loss, chosen)):
        raise ModelError("its loss does not depend on any of the trainable parameters")
    limit = None if clip_norm is None else float(clip_norm)
    return replace(graph, updates=updates_for(groups, gradients, limit), clip_norm=limit)


@contextlib.contextmanager
def _explained(source: object, verb: str) -> Iterator[None]:
    """Makes a sentence of the clause in a ModelError."""
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputTypeError(
            f"Expected the path or bytes of a Keras, ONNX, TFLite, MindIR or .ms file, got {type(source).__name__}. "
            "Save a Keras model, or export a PyTorch module with torch.onnx.export, first."
        )
    with PublicCall([source]):
        try:
            yield
        except ModelError as error:
            label = "The model" if isinstance(source, Bytes) else path_of(source)
            raise ModelError(f"{label} cannot be {verb}: {error}.") from None


def _cautions(idle: set[str]) -> Iterator[str]:
    if idle:
        yield (
            f"No gradient reaches {listing(sorted(idle), 3)}, which so will not train: "
            "a detach, a rounding or a comparison stands in the way."
        )
