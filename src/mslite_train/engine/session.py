"""One native build of a training graph, with direct access to its memory. The caller holds the turn."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from mslite_train import capi
from mslite_train.capi.handle import Turn
from mslite_train.engine.arrays import Array
from mslite_train.errors import ModelError


@dataclass(frozen=True)
class BuildOptions:
    threads: int
    loss_names: Sequence[str]
    optimization_level: capi.OptimizationLevel


class Session:
    def __init__(self, data: bytes, loss_name: str, options: BuildOptions, turn: Turn) -> None:
        config = capi.TrainConfig(loss_names=options.loss_names, optimization_level=options.optimization_level)
        self.native = capi.Model(data, context=capi.Context(threads=options.threads), train=config, _turn=turn)
        self.predictions = self.native.outputs
        self.inputs = [tensor._view() for tensor in self.native.inputs]
        for array in self.inputs:
            array[...] = 0
        self._constants = {tensor.name: tensor for tensor in self.native.get_weights()}
        self._training = False
        self.set_mode(train=True)
        losses = [tensor for tensor in self.native.outputs if tensor.name == loss_name]
        if not losses:
            raise ModelError(f"The runtime does not list the loss {loss_name!r} among the model's outputs.")
        self._loss = losses[0]
        self._read_loss = self._loss._scalar_reader()

    @property
    def constant_names(self) -> set[str]:
        return set(self._constants)

    def constant(self, name: str) -> Array:
        """The memory of a float32 constant. Kernels that keep copies do not notice a write to it."""
        return self._constants[name]._view()

    def set_mode(self, *, train: bool) -> None:
        if train != self._training:
            self.native.train_mode = self._training = train

    def loss(self) -> float:
        """A graph that leaves its loss unreduced gets the mean."""
        return self._read_loss() if self._read_loss else float(self._loss.read().mean())
