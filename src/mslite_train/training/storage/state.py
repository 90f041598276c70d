"""Reads and writes a model's state: its weights and its optimizer's tensors. The caller holds the model's lock.

Stored state is in the user's layout, which is that of `get_weights`, whatever layout the kernels need in the .ms file.
What an optimizer keeps for each value of a weight has that weight's layout.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer


def stored_weight_names(trainer: Trainer) -> list[str]:
    """Return the weights that a run stores. A frozen base is left out, and only described by `frozen_base.py`."""
    return weights.changing_names(trainer) if trainer.file.manifest.has_frozen_base else weights.names_of(trainer)


def optimizer_state_names(trainer: Trainer) -> list[str]:
    constant_names = trainer.session.constant_names
    return [name for name in trainer.file.roles.optimizer_state if name in constant_names]


def state_names(trainer: Trainer) -> list[str]:
    """Return the tensors that a checkpoint stores: all that training changes, or that a user can set."""
    buffers = [] if trainer.file.manifest.has_frozen_base else weights.names_of(trainer, "buffer")
    return [*stored_weight_names(trainer), *buffers, *optimizer_state_names(trainer)]


class Layouts:
    """Gives views in the user's layout of arrays that are in the layout of one model's file."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        file = trainer.file
        # make_trainable names optimizer state "kind.weight". Other files show the weight only by the optimizer's node.
        candidates = {name: name.partition(".")[2] for name in optimizer_state_names(trainer)}
        for node in file.roles.optimizers:
            weight, *other_inputs = [file.graph.tensors[index].name for index in node.inputs]
            candidates |= {name: weight for name in other_inputs if name in candidates}
        # For each tensor that has the layout of a weight: the name of that weight.
        self.weight_of = {name: name for name in file.manifest.constants}
        for name, weight in candidates.items():
            if weight in file.manifest.constants and self._size(name) == self._size(weight) > 1:
                self.weight_of[name] = weight

    def _size(self, name: str) -> int:
        return weights.stored_parts(self._trainer, name)[0].size

    def to_user_layout(self, name: str, array: Array) -> Array:
        """Return a view of `array`, which has values for the tensor `name` in the file's layout."""
        weight = self.weight_of.get(name)
        if weight is None:
            return array
        file_shape = self._trainer.session.constant(weight).shape
        return weights.in_user_layout(array.reshape(file_shape), self._trainer.file.manifest.constants[weight])

    def user_shape(self, name: str) -> tuple[int, ...]:
        return self.to_user_layout(name, self._trainer.session.constant(name)).shape


def read_state(trainer: Trainer, names: Iterable[str]) -> dict[str, Array]:
    """Return views of those tensors in the user's layout, with their values as of the last update."""
    layouts = Layouts(trainer)
    values = trainer.constant_values()
    return {name: layouts.to_user_layout(name, values[name]) for name in names}


def write_state(trainer: Trainer, names: Iterable[str], fill: Callable[[str, Array], object]) -> None:
    """Have `fill` write those tensors. It gets each one's name, and a view of its memory in the user's layout."""
    layouts = Layouts(trainer)
    trainer.fill_constants(names, lambda name, target: fill(name, layouts.to_user_layout(name, target)))
    trainer.output_ranges.forget()


def mismatched_names(trainer: Trainer, shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
    """Return the names of the tensors that the model lacks, or has in another shape."""
    layouts = Layouts(trainer)
    constant_names = trainer.session.constant_names
    return {name for name, shape in shapes.items() if name not in constant_names or layouts.user_shape(name) != shape}
