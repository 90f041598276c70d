"""Runs a .ms file once to see the shapes of its outputs.

The compiler needs that for nodes that only the runtime knows. It never loads the runtime itself, so its callers pass it
this function.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mslite_train import capi


def probe_output_shapes(data: bytes) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
    """Return the shape and dtype of each output for inputs of zeros. Raises NativeError if the model does not run."""
    with capi.Model(data) as model:
        outputs = model.predict([capi.Tensor("", np.zeros(x.shape, x.dtype)) for x in model.inputs])
        return [(y.shape, y.dtype) for y in outputs]
