"""In which order of axes a checkpoint or a client state of version 1 or 2 has the filters of convolutions.

The first release stored every filter with its channels last. The second kept OIHW where an ONNX node read the filter's
shape before its convolution did, and so does this one. The second release also ran the files of the first, so version 2
may have either order. Its shapes tell which, or else the order in which it resembles the model's filters.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from mslite_train.compiler.frontends.ms.names import OWN_NAME
from mslite_train.formats.msfile.roles import CONVOLUTIONS, VIEWS
from mslite_train.formats.msfile.structure import Shape
from mslite_train.runtime import weights
from mslite_train.runtime.arrays import Array
from mslite_train.runtime.trainer import Trainer
from mslite_train.training.state import Layouts

_NO_CHANCE = 0.6  # A cosine that two unrelated filters do not reach.


def stored_shape(shape: Shape, *, last: bool) -> Shape:
    """Of a filter that users see as OIHW or OIK. With its channels `last`, it has at least four axes."""
    return (shape[0], *[1] * (4 - len(shape)), *shape[2:], shape[1]) if last else shape


def user_filter(stored: Array, shape: Shape, *, last: bool) -> Array:
    return np.moveaxis(stored, -1, 1).reshape(shape) if last else stored


def channels_last(
    trainer: Trainer, version: int, shapes: Mapping[str, Shape], read: Callable[[str], Array]
) -> dict[str, bool]:
    """Whether each filter in doubt was stored so. The other weights were stored as the model's file has them."""
    layouts = Layouts(trainer)

    def is_last(names: list[str], *, usually: bool) -> bool:
        for name in (name for name in shapes if layouts.owner_of(name) in names):
            shape = layouts.user_shape(name)
            if shape != stored_shape(shape, last=True):
                return shapes[name] != shape
        own = {name: weights.view_of(trainer, name) for name in names}
        pairs = [(array, read(name)) for name, array in own.items() if shapes.get(name) == array.shape]
        usual, other = _resemblance(pairs, last=usually), _resemblance(pairs, last=not usually)
        return not usually if other > max(usual, _NO_CHANCE) else usually

    transposed = _transposed_at_each_step(trainer)
    found = dict.fromkeys(transposed, version == 1 or is_last(transposed, usually=False))
    if version > 1 and trainer.file.graph.name == OWN_NAME:  # The model's file is of the first release.
        filters = (name for name, entry in trainer.file.manifest.constants.items() if entry.filter_rank)
        found |= {name: is_last([name], usually=True) for name in filters}
    return found


def _resemblance(pairs: list[tuple[Array, Array]], *, last: bool) -> float:
    """The mean cosine between the model's filters and the stored ones, if those are in that order."""
    total = 0.0
    for own, stored in pairs:
        norms = float(np.linalg.norm(own) * np.linalg.norm(stored))
        total += float(np.vdot(own, user_filter(stored, own.shape, last=last))) / max(norms, 1e-30)
    return total / max(len(pairs), 1)


def _transposed_at_each_step(trainer: Trainer) -> list[str]:
    """The weights that the file has as OIHW or OIK, and whose first reader is a convolution."""
    graph, constants = trainer.file.graph, trainer.file.manifest.constants
    views = {index: (name, _axes(graph.tensors[index].shape)) for name, index in trainer.file.roles.weights.items()}
    first_readers: dict[str, bool] = {}
    for node in trainer.file.roles.forward:
        for position, index in enumerate(node.inputs):
            if index not in views:
                continue
            name, axes = views[index]
            if node.op == "Transpose" and position == 0:
                order = graph.tensors[node.inputs[1]].array()
                views[node.outputs[0]] = name, _transposed(axes, graph.tensors[index].shape, order)
            elif node.op in (*VIEWS, "SliceFusion") and position == 0:
                views[node.outputs[0]] = name, axes
            else:
                shape = graph.tensors[trainer.file.roles.weights[name]].shape
                wanted = [axis for axis in (0, *range(2, len(shape)), 1) if axis in axes]
                first_readers.setdefault(name, node.op in CONVOLUTIONS and position == 1 and axes == wanted)
    plain = (name for name in first_readers if not (constants[name].filter_rank or constants[name].layout))
    return [name for name in plain if first_readers[name] and len(weights.shape_of(trainer, name)) in (3, 4)]


def _axes(shape: Shape) -> list[int]:
    """Those of more than one value, which are all that the order in memory depends on."""
    return [axis for axis, size in enumerate(shape) if size > 1]


def _transposed(axes: list[int], shape: Shape, order: Array) -> list[int]:
    """`axes` has the weight's axis for each of `_axes(shape)`."""
    if len(axes) != len(_axes(shape)):
        return []
    origins = dict(zip(_axes(shape), axes, strict=True))
    return [origins[axis] for axis in order.tolist() if axis in origins]
