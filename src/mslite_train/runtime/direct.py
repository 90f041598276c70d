"""The fast path of `Model.predict`, which copies arrays straight into and out of the native model's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mslite_train import capi
from mslite_train.runtime.arrays import Array
from mslite_train.system.mapped import mapping_of


class DirectRunner:
    """Runs a model with a tuned plan, whose inputs and outputs keep their addresses. The caller holds the lock."""

    def __init__(self, native: capi.Model) -> None:
        self._run = native.run_step_unlocked
        self._inputs = [tensor.view() for tensor in native.inputs]
        self._outputs = [tensor.view() for tensor in native.outputs]
        # `try_predict` serves floats alone, since integers may need their range checked.
        self._takes_floats = all(view.dtype.kind == "f" for view in self._inputs)

    def run(self, batch: Sequence[Array]) -> list[Array]:
        """Return copies of the outputs for one batch that has been checked."""
        for view, array in zip(self._inputs, batch, strict=True):
            view[...] = array
        self._run()
        return [view.copy() for view in self._outputs]

    def try_predict(self, values: Sequence[object]) -> Array | tuple[Array, ...] | None:
        """Return what `predict` returns, or None if the values need its checks and conversions.

        They do not if each is a float array of its input's shape and dtype, without NaN, and not memory-mapped.
        """
        if len(values) != len(self._inputs) or not self._takes_floats:
            return None
        for view, x in zip(self._inputs, values):  # noqa: B905 - That argument takes a third of a microsecond.
            if type(x) is not np.ndarray or x.shape != view.shape or x.dtype != view.dtype:
                return None
            if x.base is not None and mapping_of(x):
                return None
            view[...] = x
            if math.isnan(np.vdot(view, view)):
                return None
        self._run()
        outputs = self._outputs
        return outputs[0].copy() if len(outputs) == 1 else tuple(view.copy() for view in outputs)
