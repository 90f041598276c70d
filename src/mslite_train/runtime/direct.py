"""The shortest way through an inference model, for arrays that need no conversion."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mslite_train import capi
from mslite_train.runtime.arrays import Array
from mslite_train.system.mapped import mapping_of


class Direct:
    """For a tuned model, whose inputs and outputs stay where they are. The caller holds the lock."""

    def __init__(self, native: capi.Model) -> None:
        self._run = native.run_step_unlocked
        self._inputs, self._outputs = ([tensor.view() for tensor in side] for side in (native.inputs, native.outputs))

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        for view, array in zip(self._inputs, arrays, strict=True):
            view[...] = array
        self._run()
        return [view.copy() for view in self._outputs]

    def predict(self, given: Sequence[object]) -> Array | tuple[Array, ...] | None:
        """None unless each input is a float32 array of the model's own shape, without NaN, and of no file."""
        if len(given) != len(self._inputs):
            return None
        for view, x in zip(self._inputs, given):  # noqa: B905 - That argument takes a third of a microsecond.
            if type(x) is not np.ndarray or x.shape != view.shape or x.dtype != view.dtype or x.dtype.kind != "f":
                return None
            if x.base is not None and mapping_of(x):
                return None
            view[...] = x
            if math.isnan(np.vdot(view, view)):
                return None
        self._run()
        outputs = self._outputs
        return outputs[0].copy() if len(outputs) == 1 else tuple(view.copy() for view in outputs)
