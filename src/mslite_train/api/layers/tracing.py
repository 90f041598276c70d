"""Runs a layer or a net through the Keras frontend, on tensors without values.

That gives the shapes of its results, and asks for each weight in its shape. A net with dynamic sizes is run twice, at
two sets of sizes, and a size that differs between them is dynamic.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mslite_train.api.layers.config import map_items
from mslite_train.compiler.frontends.keras.archive import Archive
from mslite_train.compiler.frontends.keras.call import MaskedValue, SourceState, WeightMaker
from mslite_train.compiler.frontends.keras.importer import Importer
from mslite_train.compiler.frontends.keras.layer_tree import Layer, parse_layer, weights_of
from mslite_train.compiler.frontends.keras.references import flatten
from mslite_train.compiler.ir import Array, DType, Role, Shape, Value, require
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_TENSOR_BYTES

KERAS_VERSION = "3.16.0"  # The version whose behaviour the layers have.
_BATCH_SIZE = 2
# The two sizes of a dynamic dimension, by how many an input has. They can be halved often, and fit a frame of sound.
_EXAMPLE_SIZES = {1: (3072, 4096), 2: (192, 256)}
_SMALL_EXAMPLE_SIZES = (32, 48)


@dataclass(frozen=True)
class Example:
    """A tensor's type, and its shape in each of the two runs."""

    shapes: tuple[Shape, Shape]
    dtype: DType

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape as Keras shows it, with None for the batch and the other dynamic sizes."""
        return None, *(first if first == second else None for first, second in list(zip(*self.shapes, strict=True))[1:])


def example_input(shape: Sequence[int | None], dtype: str) -> Example:
    sizes = _EXAMPLE_SIZES.get(shape.count(None), _SMALL_EXAMPLE_SIZES)
    first, second = ((_BATCH_SIZE, *(size or example for size in shape)) for example in sizes)
    return Example((first, second), np.dtype(dtype))


def zeros(config: Mapping[str, Any], weight_name: str, option_stem: str, shape: Shape) -> Array:
    """The `WeightMaker` for a run that is only after shapes."""
    require(4 * math.prod(shape) <= MAX_TENSOR_BYTES, f"its {weight_name} of shape {shape} would take over 2 GiB")
    return np.broadcast_to(np.float32(0), shape)


def trace(
    entry: dict[str, Any],
    arguments: list[Any],
    keywords: dict[str, Any],
    weights: dict[str, Array],
    make_weight: WeightMaker,
) -> list[Example]:
    """Call the layer `entry` of a config, and return its results. The tensors among its arguments are `Example`s.

    `weights` gets those that it lacks, by their paths in a .keras file. A ModelError's text is a clause.
    """
    archive = Archive("keras", KERAS_VERSION, entry, {"": {}}, weights)
    layer = parse_layer(archive)
    is_dynamic = any(isinstance(x, Example) and x.shapes[0] != x.shapes[1] for x in flatten([arguments, keywords]))
    first = second = _run(archive, layer, [arguments, keywords], 0, make_weight)
    if is_dynamic:
        try:
            second = _run(archive, layer, [arguments, keywords], 1, make_weight)
        except ModelError:
            raise ModelError("it needs a fixed size where its input has None") from None
    for weight in weights_of(layer):  # No rule reads a Normalization's count, but Keras wants it.
        weights.setdefault(weight.path, np.zeros((), np.int64))
    return [Example((a.shape, b.shape), a.dtype) for a, b in zip(first, second, strict=True)]


def _run(archive: Archive, layer: Layer, arguments: list[Any], run: int, make_weight: WeightMaker) -> list[Value]:
    def as_value(x: object) -> object:
        return MaskedValue(Value(x.shapes[run], x.dtype, Role.INPUT)) if isinstance(x, Example) else x

    importer = Importer(archive, SourceState(make_weight=make_weight), augment=True)
    positional, keywords = map_items(arguments, as_value)
    try:
        results = [y.value for y in flatten(importer.run(layer, positional, keywords, None))]
    except ModelError as error:
        if error.__cause__:  # The importer takes what no rule expects for a damaged file.
            raise ModelError(f"its arguments do not fit ({error.__cause__})") from None
        raise ModelError(str(error).removeprefix(f"at its {layer}, ")) from None
    for y in results:
        require(y.size, f"its result would be empty, with the shape {(None, *y.shape[1:])}")
        require(y.shape[:1] == (_BATCH_SIZE,), "it would mix the samples of a batch")
    return results
