"""The layer and the phase of a training step that newly created values belong to."""

from __future__ import annotations

from contextvars import ContextVar
from enum import Enum, auto


class Phase(Enum):
    """The part of a training step to which a value belongs."""

    FORWARD = auto()
    LOSS = auto()
    BACKWARD = auto()
    UPDATE = auto()


_scope: ContextVar[tuple[str, Phase]] = ContextVar("scope", default=("", Phase.FORWARD))


class scope:
    """A context manager that tags the values created inside it with a layer, and with a phase if one is given."""

    def __init__(self, layer: str, phase: Phase | None = None) -> None:
        self._tags = layer, phase or current_phase()

    def __enter__(self) -> None:
        self._token = _scope.set(self._tags)

    def __exit__(self, *_: object) -> None:
        _scope.reset(self._token)


def current_layer() -> str:
    return _scope.get()[0]


def current_phase() -> Phase:
    return _scope.get()[1]
