"""Finds the order of axes in which a checkpoint or a client's state of version 1 or 2 has its convolution filters.

The first release stored every filter with its channels last. The second kept OIHW where an ONNX node read the filter's
shape before its convolution did, and so does this one. The second release also ran the files of the first, so version 2
may have either order. Its shapes tell which, or else the order in which it resembles the model's own filters.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mslite_train.formats.checkpoint.current_model import CurrentModel
from mslite_train.formats.msfile.roles import CONVOLUTIONS, VIEWS
from mslite_train.formats.msfile.structure import Shape

_FIRST_RELEASE_GRAPH_NAME = "mslite-train"
_SIGNIFICANT_COSINE = 0.6  # Two unrelated filters are not this similar.


def channels_last_shape(shape: Shape) -> Shape:
    """Return the OHWI shape of a filter that users see as OIHW or OIK."""
    outputs, inputs, *window = shape
    return (outputs, *[1] * (2 - len(window)), *window, inputs)


def to_channels_first(stored: NDArray[Any], user_shape: Shape) -> NDArray[Any]:
    return np.moveaxis(stored, -1, 1).reshape(user_shape)


def find_channel_orders(
    model: CurrentModel, version: int, shapes: Mapping[str, Shape], read: Callable[[str], NDArray[Any]]
) -> dict[str, bool]:
    """Return, for each filter whose order is in doubt, whether it was stored with its channels last.

    `shapes` and `read` give the stored tensors by the model's names. Other weights were stored as its file has them.
    """

    def is_channels_last(filters: list[str], *, default: bool) -> bool:
        """Decide for some filters that were all stored in one order."""
        for name, stored_shape in shapes.items():
            if model.weight_of.get(name) in filters:
                user_shape = model.user_view(name).shape
                if user_shape != channels_last_shape(user_shape):
                    return stored_shape != user_shape
        # Both orders give the same shapes, as with 3x3 filters for 3 channels.
        pairs = [
            (model.user_view(name), read(name))
            for name in filters
            if name in shapes and shapes[name] == model.user_view(name).shape
        ]
        default_cosine = _mean_cosine(pairs, channels_last=default)
        other_cosine = _mean_cosine(pairs, channels_last=not default)
        return not default if other_cosine > max(default_cosine, _SIGNIFICANT_COSINE) else default

    transposed = _filters_transposed_at_each_step(model)
    orders = dict.fromkeys(transposed, version == 1 or is_channels_last(transposed, default=False))
    if version > 1 and model.graph.name == _FIRST_RELEASE_GRAPH_NAME:
        for name, constant in model.manifest.constants.items():
            if constant.filter_rank:
                orders[name] = is_channels_last([name], default=True)
    return orders


def _mean_cosine(pairs: list[tuple[NDArray[Any], NDArray[Any]]], *, channels_last: bool) -> float:
    """Return how similar the model's filters are to the stored ones, if those are taken to be in that order."""
    total = 0.0
    for current, stored in pairs:
        norms = float(np.linalg.norm(current) * np.linalg.norm(stored))
        reordered = to_channels_first(stored, current.shape) if channels_last else stored
        total += float(np.vdot(current, reordered)) / max(norms, 1e-30)
    return total / max(len(pairs), 1)


def _filters_transposed_at_each_step(model: CurrentModel) -> list[str]:
    """Return the weights that the file has as OIHW or OIK, and that a convolution is the first to read, transposed."""
    tensors, weights = model.graph.tensors, model.roles.weights
    # For each tensor that only rearranges a weight: that weight's name, and its long axes in the tensor's order.
    views = {index: (name, _long_axes(tensors[index].shape)) for name, index in weights.items()}
    is_read_as_filter: dict[str, bool] = {}
    for node in model.roles.forward:
        for position, index in enumerate(node.inputs):
            if index not in views:
                continue
            name, axes = views[index]
            if node.op == "Transpose" and position == 0:
                permutation = tensors[node.inputs[1]].array().tolist()
                views[node.outputs[0]] = name, _permute_axes(axes, tensors[index].shape, permutation)
            elif node.op in (*VIEWS, "SliceFusion") and position == 0:
                views[node.outputs[0]] = name, axes
            else:
                rank = len(tensors[weights[name]].shape)
                channels_last = [axis for axis in (0, *range(2, rank), 1) if axis in axes]
                is_filter = node.op in CONVOLUTIONS and position == 1 and axes == channels_last and rank in (3, 4)
                is_read_as_filter.setdefault(name, is_filter)
    constants = model.manifest.constants
    return [
        name
        for name, is_filter in is_read_as_filter.items()
        if is_filter and not (constants[name].filter_rank or constants[name].layout)
    ]


def _long_axes(shape: Shape) -> list[int]:
    """Return the axes of more than one value, which are all that the order in memory depends on."""
    return [axis for axis, size in enumerate(shape) if size > 1]


def _permute_axes(weight_axes: list[int], shape: Shape, permutation: list[int]) -> list[int]:
    """Follow a weight's long axes through the transpose of a tensor of that shape. Return [] if they are lost."""
    if len(weight_axes) != len(_long_axes(shape)):
        return []
    weight_axis_of = dict(zip(_long_axes(shape), weight_axes, strict=True))
    return [weight_axis_of[axis] for axis in permutation if axis in weight_axis_of]
