"""Reads the scales of a .tflite file's integer weights, with which quantization-aware training rounds them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mslite_train.compiler.frontends.quantized_ranges import integer_range
from mslite_train.compiler.frontends.tflite.parameters import InputSlot, filter_permutation
from mslite_train.compiler.ir import Role, Value
from mslite_train.compiler.passes.rounding import WeightScales

_MAX_BITS = 8  # The steps of a bias or of an int16 constant are too fine to matter.


def read_weight_scales(constants: Mapping[InputSlot, Value]) -> dict[str, WeightScales]:
    """Return the scales by the name of their parameter. Those of blocks are left out: only float kernels take them."""
    by_name = {}
    for slot, value in constants.items():
        tensor = slot.operator.inputs[slot.position]
        stored = (tensor.integers or tensor.dequantized_integers) if tensor else None
        if not stored or stored.bits > _MAX_BITS or value.role is not Role.PARAMETER:
            continue
        permutation = filter_permutation(slot)
        scales = stored.scales.transpose(permutation) if permutation else stored.scales
        axes = [axis for axis, size in enumerate(scales.shape) if size > 1]
        if len(axes) <= 1:
            low, high = integer_range(f"{'uint' if stored.values.dtype.kind == 'u' else 'int'}{stored.bits}")
            axis = axes[0] if axes else None
            by_name[value.name] = WeightScales(scales.ravel(), np.ravel(stored.zero_points), axis, low, high)
    return by_name
