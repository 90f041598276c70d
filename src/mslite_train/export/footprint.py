"""Finds the memory that an export takes on its device, for the report that the `fit` command ends with."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.ir.sizes import example_of
from mslite_train.compiler.passes.batch import batch_size_of
from mslite_train.compiler.passes.layer_fusion import fuse_layers
from mslite_train.export.calibration import at_example_sizes
from mslite_train.formats.tflite_file import read_editable
from mslite_train.formats.tflite_schema import TYPES

T = TypeVar("T", bound=Hashable)
_BYTES_BY_TFLITE_TYPE = {code: dtype.itemsize for dtype, code in TYPES.items()}


class _Step(NamedTuple):
    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]


def _peak_bytes(steps: Sequence[_Step], results: Iterable[Hashable], sizes: Mapping[T, int]) -> int:
    """Return the most bytes that are needed at once as the steps run in order. A tensor without a size is constant."""
    first_use: dict[Hashable, int] = {}
    last_use: dict[Hashable, int] = {}
    for position, step in enumerate(steps):
        first_use |= dict.fromkeys(step.outputs, position)
        last_use |= dict.fromkeys([*step.inputs, *step.outputs], position)
    last_use |= dict.fromkeys(results, len(steps))
    changes = [0] * (len(steps) + 2)
    for tensor, size in sizes.items():
        if tensor in last_use:
            changes[first_use.get(tensor, 0)] += size
            changes[last_use[tensor] + 1] -= size
    return max(itertools.accumulate(changes))


def tflite_tensor_bytes(path: str) -> int:
    """Return the peak bytes of a .tflite file's tensors at the sizes that it declares, without any inside a loop."""
    file = read_editable(Path(path).read_bytes())
    sizes = {
        index: math.prod(tensor["shape"] or ()) * _BYTES_BY_TFLITE_TYPE.get(tensor["type"], 0)
        for index, tensor in enumerate(file.main["tensors"])
        if file.data_of(tensor) is None
    }
    steps = [_Step(operator["inputs"], operator["outputs"]) for operator in file.main["operators"]]
    return _peak_bytes(steps, file.main["outputs"], sizes)


def float_tensor_bytes(network: Network) -> int:
    """Return the peak bytes of the results of the network's layers for one sample, before any is quantized."""
    graph = at_example_sizes(network.graph)
    layers = {y: layer for y, layer in fuse_layers(graph).items() if y.depends_on_inputs}
    sizes = {y: example_of(y.size) * y.dtype.itemsize for y in (*graph.inputs, *layers)}
    steps = [_Step(layer.core.inputs, [y]) for y, layer in layers.items()]
    return _peak_bytes(steps, graph.outputs.values(), sizes) // batch_size_of(graph)
