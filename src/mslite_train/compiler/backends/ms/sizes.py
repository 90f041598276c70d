"""Records in a training file's manifest how the file depends on its dynamic dimensions, and reads that record.

The file is written for the largest sizes. At smaller ones its nodes stay the same. Only its inputs' shapes change, and
some constants: lists of sizes, masks, or one over a count. The record has an expression for each of those shapes, the
operators that compute those constants, and the guards. docs/reference/formats.md describes it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mslite_train.compiler.backends.ms.writer import LoweredFile, stored_array
from mslite_train.compiler.frontends.stored_network import Network
from mslite_train.compiler.frontends.stored_values import Decoder, Encoder
from mslite_train.compiler.ir import Array, Value, ancestors, evaluate
from mslite_train.compiler.ir.sizes import StaticSizeError, TiedSizesError, bind, example_of, examples_of
from mslite_train.compiler.ir.static import describe_guard
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, Manifest, read_manifest
from mslite_train.formats.msfile.sizes import DynamicSizes, FittedSizes, SizeChoice, record_version

VERSION = 2
_DAMAGE_ERRORS = (*DAMAGE_ERRORS, ArithmeticError, StaticSizeError, TiedSizesError)
_MIN_SIZE_LIMIT = 2**24
_DAMAGED = "the sizes in its manifest are damaged"


def with_size_record(lowered: LoweredFile, network: Network) -> msfile.Graph:
    """Return the training file with the record. `network` names the dimensions, and says why some are static."""
    file = lowered.file
    manifest = read_manifest(file)
    assert manifest
    if not lowered.dimensions.examples and not network.why_static:
        return file
    stored_names = {tensor.name for tensor in file.tensors}
    constants = {name: x for name, x in lowered.size_constants.items() if name in stored_names}
    encoder = Encoder(file, changing=stored_names)
    indices, values = encoder.encode_values(ancestors(constants.values()))
    listed = [*(file.tensors[index].name for index in file.inputs), *manifest.predictions, *constants]
    text = encoder.finish(
        lowered.dimensions,
        version=VERSION,
        axes=network.dynamic_axes,
        batch=network.batch,
        static=network.why_static,
        shapes={name: lowered.shapes[name] for name in listed if name in lowered.shapes},
        counts=lowered.norm_counts,
        limits=lowered.index_limits,
        values=values,
        constants={name: indices[x] for name, x in constants.items()},
    )
    return replace(manifest, sizes=text).attached_to(file)


def read_sizes(file: msfile.Graph, manifest: Manifest) -> DynamicSizes | None:
    """Return how a training file takes other sizes, or None if it says nothing of that. Raises a ModelError clause."""
    if not manifest.sizes:
        return None
    try:
        return FittedSizes(file, manifest) if record_version(manifest) == 1 else DerivedSizes(file, manifest)
    except ModelError:
        raise
    except _DAMAGE_ERRORS:
        raise ModelError(_DAMAGED) from None


class DerivedSizes(DynamicSizes):
    """The record that `with_size_record` writes."""

    def __init__(self, file: msfile.Graph, manifest: Manifest) -> None:
        tensors = {tensor.name: tensor for tensor in file.tensors}
        self._decoder = decoder = Decoder(manifest.sizes, msfile.Graph((), (), (), ()), "record of sizes", VERSION)
        record = decoder.record
        super().__init__(file, record["axes"], record["constants"], str(record["batch"]) if record["batch"] else None)
        self.why_static = {name: str(reason) for name, reason in record["static"].items()}
        for name in self.largest.keys() - decoder.dimensions.examples.keys():
            self.why_static.setdefault(name, "it was built for that size")
        self._shapes = {name: decoder.decode_shape(shape) for name, shape in record["shapes"].items()}
        self._counts = self._decode_named_sizes(record["counts"])
        self._index_limits = self._decode_named_sizes(record.get("limits", {}))
        shapes_agree = all(examples_of(shape) == tensors[name].shape for name, shape in self._shapes.items())
        if not shapes_agree or not decoder.dimensions.examples.items() <= self.largest.items():
            raise ModelError(_DAMAGED)
        self._static_shapes = {name: tensors[name].shape for name in (*self._input_names, *manifest.predictions)}

    def _decode_named_sizes(self, encoded: Mapping[str, Any]) -> dict[str, int]:
        return dict(zip(encoded, self._decoder.decode_shape(list(encoded.values())), strict=True))

    @cached_property
    def _constants(self) -> dict[str, Value]:
        record = self._decoder.record
        values = self._decoder.decode_values(record["values"])
        # This keeps a damaged record from allocating much more than the model does.
        limit = max(2 * max(map(math.prod, self.full.shapes.values())), _MIN_SIZE_LIMIT)
        if any(example_of(x.size) > limit for x in values):
            raise ModelError(_DAMAGED)
        return {name: values[index] for name, index in record["constants"].items()}

    def _choose(self, sizes: Mapping[str, int]) -> SizeChoice:
        for guard, layer in self._decoder.dimensions.guards.items():
            if not guard.holds(sizes):
                raise ModelError(describe_guard(guard, layer))
        shapes = dict(self._static_shapes)
        for name, expressions in self._shapes.items():
            shapes[name] = shape = tuple(bind(size, sizes) for size in expressions)
            if min(shape) < 1 or math.prod(shape) > math.prod(self.full.shapes[name]):
                raise ModelError(f"{name!r} would have the shape {shape}")
        counts = {name: bind(count, sizes) for name, count in self._counts.items()}
        limits = {name: bind(limit, sizes) for name, limit in self._index_limits.items()}
        return SizeChoice(tuple(sizes[name] for name in self.largest), shapes, counts, limits)

    def _compute_constants(self, sized: SizeChoice) -> dict[str, Array]:
        try:
            arrays = evaluate(list(self._constants.values()), {}, dict(zip(self.largest, sized.key, strict=True)))
            constants = {}
            for (name, original), array in zip(self.varying_constants.items(), arrays, strict=True):
                stored = array if original.dtype == bool else stored_array(array)
                constants[name] = np.asarray(stored, original.dtype).reshape(sized.shapes.get(name, original.shape))
        except _DAMAGE_ERRORS:
            raise ModelError(_DAMAGED) from None
        return constants
