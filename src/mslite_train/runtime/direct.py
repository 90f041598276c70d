"""The fast paths of `step` and `Model.predict`, which copy arrays straight into and out of the native model's memory.

They only accept or decline. Whatever they decline goes through the full checks, which convert it or name the fault.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mslite_train import capi
from mslite_train.runtime.arrays import Array, InputSpec
from mslite_train.system.mapped import mapping_of


class DirectInputs:
    """Fills a native model's inputs, given as `views` of their memory, with values that need no conversion."""

    def __init__(self, views: Sequence[Array], specs: Sequence[InputSpec]) -> None:
        self.views = views
        self._targets = [(view, view.shape, _plain_range(spec)) for view, spec in zip(views, specs, strict=False)]

    def try_fill(self, values: Sequence[object]) -> bool:
        """Copy the values and return True if all are plain. Otherwise the inputs hold anything.

        A plain value is an array of its input's shape that is not memory-mapped, and has either finite floats of the
        input's dtype, or integers in the input's range.
        """
        if not len(values) == len(self._targets) == len(self.views):
            return False
        for (view, shape, accepted), x in zip(self._targets, values):  # noqa: B905 - That argument takes time.
            if type(x) is not np.ndarray or x.shape != shape or (x.base is not None and mapping_of(x)):
                return False
            if accepted is None:
                if x.dtype != view.dtype:
                    return False
                view[...] = x
                if not math.isfinite(np.vdot(view, view)):
                    return False
            elif x.dtype.kind == "i" and x.item(x.argmin()) in accepted and x.item(x.argmax()) in accepted:
                view[...] = x  # Above, `argmin` takes a third of the time of `min`.
            else:
                return False
        return True


class DirectRunner:
    """Runs a model with a tuned plan, whose inputs and outputs keep their addresses. The caller holds the lock."""

    def __init__(self, native: capi.Model, specs: Sequence[InputSpec]) -> None:
        self._run = native.run_step_unlocked
        self._inputs = DirectInputs([tensor.view() for tensor in native.inputs], specs)
        self._outputs = [tensor.view() for tensor in native.outputs]

    def run(self, batch: Sequence[Array]) -> list[Array]:
        """Return copies of the outputs for one batch that has been checked."""
        for view, array in zip(self._inputs.views, batch, strict=True):
            view[...] = array
        self._run()
        return list(map(np.ndarray.copy, self._outputs))

    def try_run(self, values: Sequence[object]) -> list[Array] | None:
        """Return copies of the outputs, or None unless the values are one batch of plain arrays."""
        if not self._inputs.try_fill(values):
            return None
        self._run()
        return list(map(np.ndarray.copy, self._outputs))


def _plain_range(spec: InputSpec) -> range | None:
    """Return the integers that an input takes as they are, which may be none. Return None if it takes any floats."""
    dtype = spec.info.dtype
    if dtype.kind == "f" and spec.index_limit is None and not spec.bounds:
        return None
    if dtype.kind != "i" or spec.quantized:
        return range(0)
    low, high = spec.bounds or (-math.inf, math.inf)
    if spec.index_limit is not None:
        low, high = max(low, 0), min(high, spec.index_limit - 1)
    limits = np.iinfo(dtype)
    return range(math.ceil(max(low, limits.min)), math.floor(min(high, limits.max)) + 1)
