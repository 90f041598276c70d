"""The two halves of a step, each in a session of its own: up to the gradients, and from them on.

`model_c.h` has no word for either, so each half is a graph. The caller holds the lock.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.arguments import listing, suggestion
from mslite_train.compiler.frontends.ms.names import gradients_in
from mslite_train.errors import InputError, UnsupportedError
from mslite_train.formats.msfile import Graph, Node, Tensor
from mslite_train.formats.msfile.edits import pruned
from mslite_train.formats.msfile.repairs import without_repairs
from mslite_train.formats.msfile.roles import BACKWARD_NAME, is_update
from mslite_train.formats.msfile.sizes import Sized
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array, check_finite
from mslite_train.runtime.learning_rate import current_learning_rate
from mslite_train.runtime.masks import MaskKey
from mslite_train.runtime.session import Session
from mslite_train.runtime.trainer import Trainer

_SCOPE = f"{BACKWARD_NAME}/of/"
_IDLE = "Default/idle"


def _trainable(trainer: Trainer) -> list[str]:
    return [name for name in weights.names_of(trainer) if weights.is_trainable(trainer, name)]


def _places(trainer: Trainer, graph: Graph) -> dict[str, tuple[int, int]]:
    """Where each trainable weight and its gradient are."""
    found, places = (
        trainer.file.manifest.gradients or gradients_in(graph),
        {t.name: i for i, t in enumerate(graph.tensors)},
    )
    for name in (name for name in _trainable(trainer) if found.get(name) not in places):
        raise UnsupportedError(f"This model has no optimizer node for {name!r}, so its gradient cannot be told.")
    return {name: (places[name], places[found[name]]) for name in _trainable(trainer)}


def _first_half(trainer: Trainer, sized: Sized | None) -> Graph:
    """SGD at the rate 0 stands for each update, so that the kernels go on expecting the weights to change."""
    graph = trainer.file.at_sizes(without_repairs(trainer.snapshot()), sized)
    tensors, nodes = list(graph.tensors), [node for node in graph.nodes if not is_update(node)]
    outputs, updates = [], []

    def added(tensor: Tensor) -> int:
        tensors.append(replace(tensor, name=tensor.name or f"{_SCOPE}-{len(tensors)}"))
        return len(tensors) - 1

    zero = Tensor("").holding(np.zeros(1, np.float32))
    for name, (weight, gradient) in _places(trainer, graph).items():
        size = added(Tensor("").holding(np.array([tensors[weight].size], np.int32)))
        outputs.append(added(Tensor(_SCOPE + name, (tensors[weight].size,))))
        updates.append(added(Tensor("", (1,))))
        nodes.append(Node(_SCOPE + name, "Reshape", (gradient, size), (outputs[-1],)))
        # The bridge leaves the momentum alone where there is none.
        momentum = (
            weight
            if not trainer.extensions.has_official_faults
            else added(Tensor("").holding(np.zeros_like(tensors[weight].array())))
        )
        inputs = weight, gradient, added(zero), momentum, added(zero), added(zero)
        nodes.append(Node(f"{_SCOPE}{name}/update", "SGD", inputs, (updates[-1],)))
    loss = next(index for index, tensor in enumerate(tensors) if tensor.name == trainer.file.manifest.loss)
    whole = replace(graph.edited(tensors, nodes), outputs=(loss, *outputs))
    return trainer.with_extra_inputs(pruned(whole, updates), seeds_dropout=True)


def _second_half(trainer: Trainer) -> Graph:
    """Its inputs are the gradients. A training graph needs an output, so it has an idle one."""
    graph = without_repairs(trainer.snapshot())
    places, tensors = _places(trainer, graph), [*graph.tensors, Tensor(_IDLE, (1,)), Tensor(f"{_IDLE}/input", (1,))]
    given = {gradient: weight for weight, gradient in places.values()}
    for gradient, weight in given.items():
        tensors[gradient] = Tensor(tensors[gradient].name, tensors[weight].shape)
    nodes, of_the_batch = [], set(graph.inputs)
    for node in (node for node in graph.nodes if given.keys().isdisjoint(node.outputs)):
        if of_the_batch.isdisjoint(node.inputs):
            nodes.append(node)
        else:
            of_the_batch.update(node.outputs)
    updates = [node for node in nodes if is_update(node)]
    if len(given) < len(places) or not {weight for weight, _ in places.values()} <= {n.inputs[0] for n in updates}:
        raise UnsupportedError(
            "This model's updates read more than one gradient for each weight. Make it again with mt.make_trainable."
        )
    nodes.append(Node(_IDLE, "Neg", (len(tensors) - 1,), (len(tensors) - 2,)))
    half = replace(
        graph.edited(tensors, nodes), inputs=(*given, len(tensors) - 1), outputs=(len(tensors) - 2,), name=""
    )
    return pruned(half, (node.outputs[0] for node in updates))


def _copy(state: Mapping[str, Array], session: Session, names: Iterable[str]) -> None:
    for name in names:
        np.copyto(session.constant(name), state[name])


def _gradient_session(trainer: Trainer, sized: Sized | None) -> Session:
    """The bridge resizes one for the file's sizes. For the official library it is built anew."""
    helpers, built_for = trainer.gradient_sessions, None if trainer.extensions.can_resize_training else sized
    if not trainer.extensions.can_resize_training and "gradients" in helpers and helpers["gradients"].sized != sized:
        helpers.pop("gradients").native.close()
    if "gradients" not in helpers:
        helpers["gradients"] = trainer.build_session(
            _first_half(trainer, built_for), "for gradients", loss=trainer.file.manifest.loss
        )
        helpers["gradients"].sized = built_for
    if trainer.file.sizes:
        helpers["gradients"].resize(trainer.file.sizes, sized or trainer.file.sizes.full)
    return helpers["gradients"]


def gradients(trainer: Trainer, batch: Sequence[Array], sized: Sized | None) -> dict[str, Array]:
    session, names = _gradient_session(trainer, sized), _trainable(trainer)
    _copy({name: trainer.session.constant(name) for name in names}, session, names)
    key = MaskKey(trainer.state.mask_key.seed, trainer.state.mask_key.steps + trainer.state.mask_key.gradient_calls)
    if trainer.extensions.can_seed_dropout:
        session.native.seed_dropout(key.seed, key.steps)
    trainer.feed(session, batch, key)
    session.native.run_step_unlocked()
    trainer.state.mask_key.gradient_calls += 1

    def read(name: str) -> Array:
        stored = session.train_outputs[_SCOPE + name].read().reshape(session.constant(name).shape)
        return np.require(weights.in_user_layout(stored, trainer.file.manifest.constants[name]), None, "C")

    return {name: read(name) for name in names}


def apply_gradients(trainer: Trainer, given: Mapping[str, object]) -> None:
    names = _trainable(trainer)
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"The model has no trainable parameter {listing(unknown)}. {suggestion(unknown[0], names)}")
    if missing := [name for name in names if name not in given]:
        raise InputError(
            f"apply_gradients needs a gradient for each trainable parameter, and lacks {listing(missing)}."
        )
    arrays = [weights.shaped_like(trainer, name, given[name], f"The gradient of {name!r}") for name in names]
    for name, array in zip(names, arrays, strict=True):
        check_finite(array, f"The gradient of {name!r}")
    if "updates" not in trainer.gradient_sessions:
        trainer.gradient_sessions["updates"] = trainer.build_session(
            _second_half(trainer), "for apply_gradients", loss=_IDLE
        )
    session = trainer.gradient_sessions["updates"]
    for name, array, target in zip(names, arrays, session.inputs, strict=False):
        weights.in_user_layout(target, trainer.file.manifest.constants[name])[...] = array
    trainer.finish_virtual_batch()
    changing = [name for name in trainer.file.updated_names() if name in session.constant_names]
    _copy(trainer.constant_values(), session, changing)
    if trainer.state.chosen_learning_rate is not None or trainer.state.scheduled_learning_rate is not None:
        session.native.learning_rate = current_learning_rate(trainer)
    session.native.run_step_unlocked()
    trainer.set_constants({name: session.constant(name) for name in changing})
    trainer.apply_constraints()
    trainer.skip_dropout_masks(max(trainer.state.mask_key.gradient_calls, 1))
