"""Turns the compiler's values, with their dynamic sizes and guards, into text for a manifest, and back.

The text is the compressed form of JSON, a zero byte, and the literals' bytes. The stored network and the record of a
training file's sizes both use it.
"""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of
from mslite_train.compiler.ir import Array, DType, Role, Value, constant, empty, literal, operator_named, scope
from mslite_train.compiler.ir.sizes import RELATIONS, Dimensions, Factor, Guard, Size, apply_function
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import compress_field, decompress_field
from mslite_train.system import lazy

_MIN_SHARED_BYTES = 4096  # A literal of this size is worth looking for among the file's tensors.


def _encode_item(item: Any) -> Any:
    """Return a form that JSON can hold for a size, a window, a dtype or a NumPy scalar."""
    if isinstance(item, Size):
        return {"size": [[coefficient, *monomial] for monomial, coefficient in item.terms.items()]}
    if isinstance(item, Factor):
        return item.name or [item.function, *item.operands]
    if isinstance(item, ops.Window):
        return {"window": list(vars(item).values())}
    if isinstance(item, np.dtype):
        return {"dtype": item.name}
    return item.item()


def _numeric_dtype(name: str) -> DType:
    dtype = np.dtype(name)
    if dtype.kind not in "biuf":
        raise TypeError(name)
    return dtype


class Encoder:
    """Turns values into JSON records, and collects the bytes of their literals, each once.

    A literal may refer to the bytes of a tensor of `file`, but not to one of those that are `changing`.
    """

    def __init__(self, file: msfile.Graph, changing: Container[str]) -> None:
        self._shareable_tensors = [
            tensor
            for tensor in file.tensors
            if len(tensor.data or b"") >= _MIN_SHARED_BYTES and tensor.name not in changing
        ]
        self._blob_offsets: dict[bytes, int] = {}
        self._blob_bytes = 0

    def encode_values(self, order: Iterable[Value]) -> tuple[dict[Value, int], list[Any]]:
        """Return the number of each value, and their records. The values are in topological order."""
        indices = {x: index for index, x in enumerate(order)}
        return indices, [self._encode_value(x, indices) for x in indices]

    def finish(self, dimensions: Dimensions, **record: Any) -> str:
        """Return the text of a record, whose fields may hold encoded values and sizes."""
        record["dimensions"] = dimensions.examples
        record["guards"] = [[*guard, layer] for guard, layer in dimensions.guards.items()]
        text = json.dumps(record, default=_encode_item, separators=(",", ":")).encode()
        return compress_field(b"".join([text, b"\0", *self._blob_offsets]))

    def _encode_value(self, x: Value, indices: Mapping[Value, int]) -> list[Any]:
        if x.op:
            return [x.op.name, x.name, dict(x.attrs), [indices[operand] for operand in x.inputs], x.layer]
        entry = [x.role.name, x.name, dict(x.attrs), x.shape, x.dtype.name]
        data = x.literal_data
        if data is None:
            return entry
        # An axis with a stride of 0 is a broadcast one, of which one entry is enough.
        compact = np.asarray(data[tuple(slice(None if stride else 1) for stride in data.strides)])
        return [*entry, compact.shape, self._store(compact.tobytes())]

    def _store(self, data: bytes) -> str | int:
        """Return the name of a tensor of the file that has those bytes, or else their offset among the blobs."""
        if data in self._blob_offsets:
            return self._blob_offsets[data]
        if len(data) >= _MIN_SHARED_BYTES:
            for tensor in self._shareable_tensors:
                if tensor.data and len(tensor.data) == len(data) and bytes(tensor.data) == data:
                    return tensor.name
        self._blob_offsets[data] = self._blob_bytes
        self._blob_bytes += len(data)
        return self._blob_offsets[data]


class Decoder:
    """Reads what an `Encoder` wrote. A damaged text raises one of the manifest's `DAMAGE_ERRORS`."""

    def __init__(self, text: str, file: msfile.Graph, subject: str, newest_version: int) -> None:
        json_text, _, self._blobs = decompress_field(text).partition(b"\0")
        self.record = json.loads(json_text)
        version = self.record["version"]
        if version > newest_version:
            raise ModelError(
                f"its {subject} has the newer version {version}, and this is {newest_version}. Upgrade mslite-train"
            )
        self._file = file
        self._constants: dict[str, Value] = {}
        self._sizes: dict[str, int] = {}
        self.dimensions = Dimensions()
        for name, example in self.record.get("dimensions", {}).items():
            self.dimensions.add(name, operator.index(example))
        for encoded, relation, layer in self.record.get("guards", ()):
            size = self.decode_item(encoded)
            if not isinstance(size, Size) or relation not in RELATIONS:
                raise ValueError(relation)
            self.dimensions.guards[Guard(size, relation)] = str(layer)

    @cached_property
    def _tensors(self) -> dict[str, msfile.Tensor]:
        return {tensor.name: tensor for tensor in self._file.tensors}

    @cached_property
    def _scale_names(self) -> Mapping[str, str]:
        return manifest_of(self._file).scales

    def decode_item(self, item: Any) -> Any:
        """Return an attribute, a shape or a size."""
        if isinstance(item, list):
            return tuple(map(self.decode_item, item))
        if not isinstance(item, dict):
            return item
        if "size" in item:
            key = repr(item)
            if key not in self._sizes:
                terms = item["size"]
                self._sizes[key] = sum(
                    operator.index(n) * math.prod(map(self._decode_factor, rest)) for n, *rest in terms
                )
            return self._sizes[key]
        return ops.Window(*self.decode_item(item["window"])) if "window" in item else _numeric_dtype(item["dtype"])

    def _decode_factor(self, factor: Any) -> int:
        if isinstance(factor, str):
            return self.dimensions[factor]
        function, *operands = factor
        return apply_function(function, *self.decode_shape(operands))

    def decode_shape(self, sizes: Sequence[Any]) -> tuple[int, ...]:
        return tuple(size if isinstance(size, Size) else operator.index(size) for size in self.decode_item(sizes))

    def decode_values(self, records: Iterable[Sequence[Any]]) -> list[Value]:
        values: list[Value] = []
        for role_or_op, name, encoded_attrs, *details in records:
            attrs = {key: self.decode_item(item) for key, item in encoded_attrs.items()}
            if role_or_op in Role.__members__:
                values.append(self._decode_leaf(Role[role_or_op], name, attrs, *details))
                continue
            input_indices, layer, *_ = details
            with scope(str(layer)):
                y = operator_named(role_or_op)(*(values[index] for index in input_indices), **attrs)
            if y.op and not y.name:
                y.name = str(name)
            values.append(y)
        return values

    def _decode_leaf(
        self, role: Role, name: str, attrs: dict[str, Any], shape: Any, dtype_name: str, *storage: Any
    ) -> Value:
        """Return an input or a constant. Only a literal has `storage`, which is its compact shape and its location."""
        if role is Role.INPUT:
            return Value(self.decode_shape(shape), _numeric_dtype(dtype_name), role, str(name), attrs=attrs)
        if 0 in shape:
            return empty(self.decode_shape(shape), _numeric_dtype(dtype_name))
        key = repr((role, name, shape, dtype_name, storage))
        if key not in self._constants:
            if role is Role.LITERAL:
                compact = self._read_literal(_numeric_dtype(dtype_name), *storage)
                self._constants[key] = literal(np.broadcast_to(compact, shape))
            else:
                self._constants[key] = constant(
                    name, lazy.reshape(self._read_weight(name), tuple(shape)), role, **attrs
                )
        return self._constants[key]

    def _read_weight(self, name: str) -> Array:
        data = self._tensors[name].array()
        if name in self._scale_names:  # It is a frozen weight that the file has as int8.
            return lazy.elementwise(np.multiply, data, self._tensors[self._scale_names[name]].array(), dtype=np.float32)
        return data

    def _read_literal(self, dtype: DType, shape: Sequence[int], location: str | int) -> Array:
        """`location` is what `Encoder._store` returned."""
        count = int(np.prod(shape))
        if isinstance(location, str):
            flat = np.frombuffer(self._tensors[location].data or b"", dtype, count)
        else:
            flat = np.frombuffer(self._blobs, dtype, count, offset=location)
        return np.require(flat, requirements=["ALIGNED"]).reshape(shape)
