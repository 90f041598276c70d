"""The base class of `Model` and `TrainModel`: their inputs and outputs, and closing them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TypeVar

from mslite_train import capi
from mslite_train.capi.handle import ModelLock
from mslite_train.errors import ClosedError, UnsupportedError
from mslite_train.formats.msfile.manifest import Manifest
from mslite_train.runtime.arrays import TensorInfo
from mslite_train.runtime.interface import Interface
from mslite_train.runtime.prediction import Prediction

M = TypeVar("M", bound="OpenModel")


class OpenModel:
    """A model that holds native memory until it is closed. Calls from several threads take turns."""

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
        stored = self._manifest.metadata.class_names
        by_output = {info.name: list(stored[info.name]) for info in self.outputs if info.name in stored}
        if not by_output:
            return None
        return by_output if len(self.outputs) > 1 else by_output[self.outputs[0].name]

    @property
    def threshold(self) -> float | None:
        """An anomaly detector's score above which a sample is an anomaly. `fit` sets it from the validation data."""
        return self._manifest.metadata.threshold

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, as it is at the end of a `with` block."""
        return self._native.closed

    def _prediction(self, inputs: Sequence[object]) -> AbstractContextManager[Prediction]:
        raise NotImplementedError

    def _check_open(self) -> None:
        if self._native.closed:
            raise ClosedError(f"This {type(self).__name__} is closed.")

    def close(self) -> None:
        """Free the native memory now. Closing twice is fine."""
        if self._lock.is_inherited:  # After a fork, the lock cannot be taken.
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
        prefix = "closed " if self.closed else ""
        return f"<{prefix}{type(self).__name__} {_summarize(self.inputs)} -> {_summarize(self.outputs)}>"


def _summarize(tensors: tuple[TensorInfo, ...]) -> str:
    return ", ".join(f"{info.dtype}{list(info.shape)}" for info in tensors)


def native_of(model: OpenModel) -> capi.Model:
    """Return the native model, for the parts of this package that build on a model."""
    return model._native  # noqa: SLF001


def prediction_of(model: OpenModel, inputs: Sequence[object]) -> AbstractContextManager[Prediction]:
    """Lock the model and start `predict`, for the parts of this package that need not hold all of its outputs."""
    return model._prediction(inputs)  # noqa: SLF001


def manifest_and_interface_of(model: OpenModel) -> tuple[Manifest, Interface]:
    """Return the manifest and the interface, for the parts of this package that build on a model."""
    return model._manifest, model._interface  # noqa: SLF001
