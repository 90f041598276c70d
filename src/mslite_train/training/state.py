"""The weights and the optimizer's state, under the names and in the layouts of `get_weights`.

What an optimizer keeps for each value of a weight has that weight's layout. The caller holds the lock.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer


def kept_names(trainer: Trainer) -> list[str]:
    """The weights that a run stores. Of a model with a frozen base, it stores only a record of that."""
    return weights.changing_names(trainer) if trainer.file.manifest.has_frozen_base else weights.names_of(trainer)


def optimizer_names(trainer: Trainer) -> list[str]:
    return [name for name in trainer.file.roles.optimizer_state if name in trainer.session.constant_names]


def state_names(trainer: Trainer) -> list[str]:
    """All that training changes, or that a user can set."""
    buffers = [] if trainer.file.manifest.has_frozen_base else weights.names_of(trainer, "buffer")
    return [*kept_names(trainer), *buffers, *optimizer_names(trainer)]


class Layouts:
    """Turns the arrays of one model from its file's layouts into the user's, and back."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, graph, constants = trainer, trainer.file.graph, trainer.file.manifest.constants
        # make_trainable names a weight's state after it. Other files show the weight only by the optimizer's node.
        candidates = {name: name.partition(".")[2] for name in optimizer_names(trainer)}
        for node in trainer.file.roles.optimizers:
            weight, *others = (graph.tensors[index].name for index in node.inputs)
            candidates |= {name: weight for name in others if name in candidates}
        self._owners = {name: name for name in constants}
        for name, weight in candidates.items():
            if weight in constants and self._size(name) == self._size(weight) > 1:
                self._owners[name] = weight

    def _size(self, name: str) -> int:
        return weights.stored_parts(self._trainer, name)[0].size

    def owner_of(self, name: str) -> str | None:
        """The weight whose layout the constant has."""
        return self._owners.get(name)

    def user_view(self, name: str, stored: Array) -> Array:
        """`stored` has the constant's values in the file's layout."""
        if (owner := self.owner_of(name)) is None:
            return stored
        shape = self._trainer.session.constant(owner).shape
        return weights.in_user_layout(stored.reshape(shape), self._trainer.file.manifest.constants[owner])

    def user_shape(self, name: str) -> tuple[int, ...]:
        return self.user_view(name, self._trainer.session.constant(name)).shape


def state_of(trainer: Trainer, names: Iterable[str]) -> dict[str, Array]:
    """Views, as of the last update."""
    layouts, stored = Layouts(trainer), trainer.constant_values()
    return {name: layouts.user_view(name, stored[name]) for name in names}


def restore(trainer: Trainer, names: Iterable[str], fill: Callable[[str, Array], object]) -> None:
    """Calls `fill` with each name, and that constant's memory in the user's layout."""
    layouts = Layouts(trainer)
    trainer.fill_constants(names, lambda name, target: fill(name, layouts.user_view(name, target)))


def misfits(trainer: Trainer, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """The names that the model lacks, or has in another shape."""
    layouts, known = Layouts(trainer), trainer.session.constant_names
    return [name for name, shape in shapes.items() if name not in known or layouts.user_shape(name) != shape]
