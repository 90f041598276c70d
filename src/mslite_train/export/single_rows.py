"""A training model's network for one row, so that predicting a few rows does not cost a whole batch."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mslite_train import capi
from mslite_train.compiler.backends.ms import lower
from mslite_train.compiler.passes.layout import without_transposes
from mslite_train.errors import ModelError
from mslite_train.export.networks import at_rows, network_of
from mslite_train.formats import msfile
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.direct import Direct
from mslite_train.runtime.interface import Interface, describe
from mslite_train.runtime.trainer import Trainer

_MOST_BYTES = 2**28  # It has two copies of the weights.


class SingleRows:
    """It holds for one session of the trainer. The caller holds the lock."""

    def __init__(self, trainer: Trainer, file: msfile.Graph) -> None:
        self._session, self._version = trainer.session, trainer.session.version
        context = capi.Context(threads=self._session.threads)
        context.tune_inference()
        self.native = capi.Model(msfile.write(file), context=context, lock=trainer.lock)
        inputs, manifest = describe(self.native.inputs), replace(trainer.manifest, terms=())
        self._interface = Interface(file, manifest, inputs, describe(self.native.outputs), range(len(inputs)))
        self._direct = Direct(self.native)
        self._weights = [x for x in self.native.get_weights() if x.name in trainer.manifest.constants]

    def predict(self, given: Sequence[object]) -> Array | tuple[Array, ...]:
        if self._version != self._session.version:
            for weight in self._weights:
                np.copyto(weight.view(), self._session.constant(weight.name))
            self.native.update_weights(self._weights)
            self._version = self._session.version
        found = self._direct.predict(given)
        return self._interface.predict(given, self._direct.run) if found is None else found


def single_rows(trainer: Trainer) -> SingleRows | None:
    """None if the model has no such form, or is too large to be copied."""
    manifest, interface = trainer.manifest, trainer.interface
    size = sum(4 * tensor.size for tensor in trainer.graph.tensors if tensor.name in manifest.constants)
    with contextlib.suppress(ModelError):
        if manifest.network and size <= _MOST_BYTES and (graph := at_rows(network_of(trainer, None), 1)):
            file = lower(without_transposes(graph))
            names = [[file.tensors[index].name for index in side] for side in (file.inputs, file.outputs)]
            if names == [[interface.inputs[at].name for at in interface.features], [*manifest.predictions]]:
                return SingleRows(trainer, file)
    return None
