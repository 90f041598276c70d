"""What Model and TrainModel have in common."""

from __future__ import annotations

from types import TracebackType
from typing import TypeVar

from mslite_train import capi
from mslite_train.capi.handle import ModelLock
from mslite_train.errors import ClosedError, UnsupportedError
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime.arrays import TensorInfo
from mslite_train.runtime.interface import Interface

M = TypeVar("M", bound="OpenModel")


class OpenModel:
    """Calls from several threads take turns."""

    _lock: ModelLock
    _native: capi.Model
    _interface: Interface
    _manifest: Manifest

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        """The name, shape and dtype of each input. A training model's labels are among them."""
        return self._interface.inputs

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        """The name, shape and dtype of what `predict` returns."""
        return self._interface.outputs

    @property
    def class_names(self) -> list[str] | dict[str, list[str]] | None:
        """The names of the classes, if they were set. A model with several outputs has a dict by output name."""
        found = {name: list(classes) for name, classes in self._manifest.metadata.class_names.items()}
        chosen = {info.name: found[info.name] for info in self.outputs if info.name in found}
        return (chosen if len(self.outputs) > 1 else next(iter(chosen.values()))) if chosen else None

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, as it is at the end of a `with` block."""
        return self._native.closed

    def _check_open(self) -> None:
        if self._native.closed:
            raise ClosedError(f"This {type(self).__name__} is closed.")

    def close(self) -> None:
        """Free the native memory now. Closing twice is fine."""
        if self._lock.inherited:
            self._native.close()
            return
        with self._lock:
            self._native.close()

    def __enter__(self: M) -> M:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise UnsupportedError(f"A {type(self).__name__} cannot be copied or pickled. Pass its file or bytes instead.")

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{t.dtype}{list(t.shape)}" for t in side) for side in (self.inputs, self.outputs))
        return f"<{'closed ' * self.closed}{type(self).__name__} {inputs} -> {outputs}>"


def native_of(model: OpenModel) -> capi.Model:
    return model._native  # noqa: SLF001


def facts_of(model: OpenModel) -> tuple[Manifest, Interface]:
    """For the parts of this package that build on a model."""
    return model._manifest, model._interface  # noqa: SLF001
