"""The fast path of `Model.predict`, which copies arrays straight into and out of the native model's memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mslite_train import capi
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.system.mapped import mapping_of


class DirectRunner:
    """Runs a model with a tuned plan, whose inputs and outputs keep their addresses. The caller holds the lock."""

    def __init__(self, native: capi.Model, specs: Sequence[InputSpec]) -> None:
        self._run = native.run_step_unlocked
        self._inputs = [tensor.view() for tensor in native.inputs]
        self._outputs = [tensor.view() for tensor in native.outputs]
        self._ranges = [_plain_range(spec) for spec in specs]

    def run(self, batch: Sequence[Array]) -> list[Array]:
        """Return copies of the outputs for one batch that has been checked."""
        for view, array in zip(self._inputs, batch, strict=True):
            view[...] = array
        self._run()
        return [view.copy() for view in self._outputs]

    def try_predict(self, values: Sequence[object]) -> Array | tuple[Array, ...] | None:
        """Return what `predict` returns, or None if the values need its checks and conversions.

        They do not if each is an array of its input's shape, is not memory-mapped, and has either floats of the input's
        dtype without NaN, or integers in the input's range.
        """
        if len(values) != len(self._inputs):
            return None
        for view, accepted, x in zip(self._inputs, self._ranges, values):  # noqa: B905 - That argument takes time.
            if type(x) is not np.ndarray or x.shape != view.shape or (x.base is not None and mapping_of(x)):
                return None
            if accepted is None:
                if x.dtype != view.dtype:
                    return None
                view[...] = x
                if math.isnan(np.vdot(view, view)):
                    return None
            elif x.dtype.kind == "i" and x.item(x.argmin()) in accepted and x.item(x.argmax()) in accepted:
                view[...] = x  # Above, `argmin` takes a third of the time of `min`.
            else:
                return None
        self._run()
        outputs = self._outputs
        return outputs[0].copy() if len(outputs) == 1 else tuple(view.copy() for view in outputs)


def _plain_range(spec: InputSpec) -> range | None:
    """Return the integers that an input takes as they are, which may be none. Return None for an input of floats."""
    dtype = spec.info.dtype
    if dtype.kind == "f":
        return None
    if dtype.kind != "i" or spec.quantized:
        return range(0)
    low, high = spec.bounds or (-math.inf, math.inf)
    if spec.index_limit is not None:
        low, high = max(low, 0), min(high, spec.index_limit - 1)
    limits = np.iinfo(dtype)
    return range(math.ceil(max(low, limits.min)), math.floor(min(high, limits.max)) + 1)
