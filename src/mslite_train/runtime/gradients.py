"""`TrainModel.gradients` and `apply_gradients`: the two halves of a step, up to the gradients and from them on.

`model_c.h` has a function for neither. So each half is a graph of its own, which runs in a second native model with a
copy of the trainable weights. The caller holds the model's lock.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mslite_train.arguments import format_items, suggest_names
from mslite_train.compiler.frontends.ms.inferred_manifest import find_gradient_names
from mslite_train.errors import InputError, UnsupportedError
from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.edits import prune
from mslite_train.formats.msfile.repairs import without_repairs
from mslite_train.formats.msfile.roles import BACKWARD_NAME, is_update
from mslite_train.formats.msfile.sizes import SizeChoice
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array, check_finite
from mslite_train.runtime.feeding import feed, with_extra_inputs
from mslite_train.runtime.learning_rate import current_learning_rate
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.normalizations import check_unadapted_layers
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer

_GRADIENT_PREFIX = f"{BACKWARD_NAME}/of/"
_DUMMY_LOSS = "Default/idle"


class _TensorIndices(NamedTuple):
    weight: int
    gradient: int


def compute_gradients(trainer: Trainer, batch: Sequence[Array], sized: SizeChoice | None) -> dict[str, Array]:
    """Return the gradient of each trainable weight, in the user's layout."""
    if not trainer.gradient_sessions:
        check_unadapted_layers(trainer, batch)
    session = _gradient_session(trainer, sized)
    names = _trainable_names(trainer)
    for name in names:
        np.copyto(session.constant(name), trainer.session.constant(name))
    run_key = trainer.state.mask_key
    key = MaskKey(run_key.seed, run_key.steps + run_key.gradient_calls)
    if trainer.extensions.can_seed_dropout:
        session.native.seed_dropout(key.seed, key.steps)
    feed(trainer, session, batch, key)
    session.run()
    run_key.gradient_calls += 1
    gradients = {}
    for name in names:
        stored = session.train_outputs[_GRADIENT_PREFIX + name].read().reshape(session.constant(name).shape)
        gradient = weights.in_user_layout(stored, trainer.file.manifest.constants[name])
        gradients[name] = np.require(gradient, requirements="C")
    return gradients


def apply_gradients(trainer: Trainer, gradients: Mapping[str, object]) -> None:
    """Make one update of the optimizer from a gradient for each trainable weight."""
    state = trainer.state
    arrays = _checked_gradients(trainer, gradients)
    trainer.finish_virtual_batch()
    if "updates" not in trainer.gradient_sessions:
        graph = _update_graph(trainer)
        trainer.gradient_sessions["updates"] = trainer.build_session(graph, "for apply_gradients", loss=_DUMMY_LOSS)
        trainer.gradient_sessions["updates"].takes_batches = False
    session = trainer.gradient_sessions["updates"]
    for (name, array), target in zip(arrays.items(), session.inputs, strict=False):
        weights.in_user_layout(target, trainer.file.manifest.constants[name])[...] = array
    updated = [name for name in trainer.file.updated_names() if name in session.constant_names]
    values = trainer.constant_values()
    for name in updated:
        np.copyto(session.constant(name), values[name])
    if state.chosen_learning_rate is not None or state.scheduled_learning_rate is not None:
        session.native.learning_rate = current_learning_rate(trainer)
    session.run()
    trainer.set_constants({name: session.constant(name) for name in updated})
    trainer.output_ranges.forget()
    trainer.apply_constraints()
    trainer.skip_dropout_masks(max(state.mask_key.gradient_calls, 1))


def _checked_gradients(trainer: Trainer, gradients: Mapping[str, object]) -> dict[str, Array]:
    """Return the user's gradients as finite float32 arrays, in the order of the weights."""
    names = _trainable_names(trainer)
    if unknown := [name for name in gradients if name not in names]:
        raise InputError(
            f"The model has no trainable parameter {format_items(unknown)}. {suggest_names(unknown[0], names)}"
        )
    if missing := [name for name in names if name not in gradients]:
        raise InputError(
            f"apply_gradients needs a gradient for each trainable parameter, and lacks {format_items(missing)}."
        )
    arrays = {name: weights.shaped_like(trainer, name, gradients[name], f"The gradient of {name!r}") for name in names}
    for name, array in arrays.items():
        check_finite(array, f"The gradient of {name!r}")
    return arrays


def _trainable_names(trainer: Trainer) -> list[str]:
    return [name for name in weights.names_of(trainer) if weights.is_trainable(trainer, name)]


def _find_gradients(trainer: Trainer, graph: Graph) -> dict[str, _TensorIndices]:
    """Return where each trainable weight and its gradient are in `graph`, by the weight's name."""
    gradient_names = trainer.file.manifest.gradients or find_gradient_names(graph)
    indices = {tensor.name: index for index, tensor in enumerate(graph.tensors)}
    names = _trainable_names(trainer)
    if missing := [name for name in names if gradient_names.get(name) not in indices]:
        raise UnsupportedError(f"This model has no optimizer node for {missing[0]!r}, so its gradient cannot be told.")
    return {name: _TensorIndices(indices[name], indices[gradient_names[name]]) for name in names}


def _gradient_session(trainer: Trainer, sized: SizeChoice | None) -> Session:
    """Return the session of `_gradient_graph` at those sizes. If it cannot be resized, it is built anew."""
    sessions, sizes = trainer.gradient_sessions, trainer.file.sizes
    can_resize = trainer.extensions.can_resize_training
    if not can_resize and "gradients" in sessions and sessions["gradients"].sized != sized:
        sessions.pop("gradients").native.close()
    if "gradients" not in sessions:
        build_sizes = None if can_resize else sized
        graph = _gradient_graph(trainer, build_sizes)
        sessions["gradients"] = trainer.build_session(graph, "for gradients", loss=trainer.file.manifest.loss)
        sessions["gradients"].sized = build_sizes
        # The arrays that a call returns count too.
        sessions["gradients"].copied_bytes += sum(trainer.session.constant(x).nbytes for x in _trainable_names(trainer))
    if sizes:
        sessions["gradients"].resize(sizes, sized)
    return sessions["gradients"]


def _gradient_graph(trainer: Trainer, sized: SizeChoice | None) -> Graph:
    """Return the training graph with each gradient as a flat output, and with updates that change nothing.

    SGD at a learning rate of 0 replaces each update, so that the kernels go on expecting the weights to change.
    """
    graph = trainer.file.at_sizes(without_repairs(trainer.snapshot()), sized)
    tensors = list(graph.tensors)
    nodes = [node for node in graph.nodes if not is_update(node)]
    outputs, updates = [], []

    def add_tensor(shape: tuple[int, ...] = (), name: str = "") -> int:
        tensors.append(Tensor(name or f"{_GRADIENT_PREFIX}-{len(tensors)}", shape))
        return len(tensors) - 1

    def add_constant(array: Array) -> int:
        index = add_tensor()
        tensors[index] = tensors[index].with_value(array)
        return index

    zero = np.zeros(1, np.float32)
    for name, (weight, gradient) in _find_gradients(trainer, graph).items():
        flat_shape = add_constant(np.array([tensors[weight].size], np.int32))
        flat_gradient = add_tensor((tensors[weight].size,), _GRADIENT_PREFIX + name)
        update = add_tensor((1,))
        nodes.append(Node(_GRADIENT_PREFIX + name, "Reshape", (gradient, flat_shape), (flat_gradient,)))
        if trainer.extensions.has_official_faults:
            velocity = add_constant(np.zeros_like(tensors[weight].array()))
        else:  # At a momentum of 0 the bridge leaves the velocity alone, so any tensor of its shape will do.
            velocity = weight
        learning_rate = add_constant(zero)
        momentum = add_constant(zero)
        first_step_flag = add_constant(zero)
        inputs = weight, gradient, learning_rate, velocity, momentum, first_step_flag
        nodes.append(Node(f"{_GRADIENT_PREFIX}{name}/update", "SGD", inputs, (update,)))
        outputs.append(flat_gradient)
        updates.append(update)
    loss = next(index for index, tensor in enumerate(tensors) if tensor.name == trainer.file.manifest.loss)
    graph = replace(graph.edited(tensors, nodes), outputs=(loss, *outputs))
    return with_extra_inputs(trainer, prune(graph, updates), seeds_dropout=True)


def _update_graph(trainer: Trainer) -> Graph:
    """Return the optimizer's part of the training graph, with the gradients as its inputs.

    A training graph needs a loss, so this one has a dummy, which negates a last input.
    """
    graph = without_repairs(trainer.snapshot())
    indices = _find_gradients(trainer, graph)
    weight_of_gradient = {gradient: weight for weight, gradient in indices.values()}
    dummy_loss = len(graph.tensors)
    dummy_input = dummy_loss + 1
    tensors = [*graph.tensors, Tensor(_DUMMY_LOSS, (1,)), Tensor(f"{_DUMMY_LOSS}/input", (1,))]
    for gradient, weight in weight_of_gradient.items():
        tensors[gradient] = Tensor(tensors[gradient].name, tensors[weight].shape)

    # Keep the nodes that depend on the batch through the gradients alone, or not at all.
    nodes = []
    batch_dependent = set(graph.inputs)
    for node in graph.nodes:
        if not weight_of_gradient.keys().isdisjoint(node.outputs):
            continue
        if batch_dependent.isdisjoint(node.inputs):
            nodes.append(node)
        else:
            batch_dependent.update(node.outputs)
    updates = [node for node in nodes if is_update(node)]
    updated_weights = {node.inputs[0] for node in updates}
    shares_gradients = len(weight_of_gradient) < len(indices)
    if shares_gradients or not all(weight in updated_weights for weight, _ in indices.values()):
        raise UnsupportedError(
            "This model's updates read more than one gradient for each weight. Make it again with mt.make_trainable."
        )
    nodes.append(Node(_DUMMY_LOSS, "Neg", (dummy_input,), (dummy_loss,)))
    inputs = (*weight_of_gradient, dummy_input)
    graph = replace(graph.edited(tensors, nodes), inputs=inputs, outputs=(dummy_loss,), name="")
    return prune(graph, (node.outputs[0] for node in updates))
