"""Stores the forward network, as its source had it, in a training file's manifest, and reads it back for exports.

The training file's own nodes will not do for an export: they hold for one size, and have workarounds for MindSpore
Lite's kernels. The stored form is JSON, a zero byte, and the literals' bytes. docs/reference/formats.md describes it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.ms.inferred_manifest import manifest_of
from mslite_train.compiler.ir import Array, DType, Graph, Role, Value, constant, literal, operator_named, scope
from mslite_train.errors import ModelError, Option
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, compress_field, decompress_field

VERSION = 1
_MIN_SHARED_BYTES = 4096  # A literal of this size is worth looking for among the file's tensors.


@dataclass(frozen=True)
class Network:
    """One network, built for several input sizes. An export compares the builds to see what depends on a size."""

    graph: Graph  # The build for the sizes that it trains with.
    batch_variants: Sequence[Graph] = ()  # Builds for other batch sizes, unless those follow from the first.
    size_variants: Sequence[Graph] = ()  # Builds in which all dynamic dimensions vary.
    # The names of each input's dynamic dimensions, with None for a static one.
    dynamic_axes: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    why_static: str = ""  # Why some dimensions that the source calls dynamic cannot vary.


def can_be_stored(graph: Graph, file: msfile.Graph) -> bool:
    """Whether `graph` needs nothing that only the runtime knows, and `file` has each of its named constants."""
    values = graph.values()
    if any(x.op is ops.native or "tensor" in x.attrs for x in values):
        return False
    stored_shapes = {tensor.name: tensor.shape for tensor in file.tensors if tensor.is_constant}
    constants = [x for x in values if x.data is not None and x.role is not Role.LITERAL]
    # Counting names also catches two constants that have one name.
    stored_names = {x.name for x in constants if stored_shapes.get(x.name) == x.shape}
    return len(stored_names) == len(constants)


def encode_network(network: Network, file: msfile.Graph, changing: Sequence[str]) -> str:
    """Return `network` as text for the manifest of `file`. Weights are stored by name alone.

    `changing` names the tensors of `file` whose values may change, so that no literal refers to their bytes.
    """
    writer = _Writer(file, changing)
    record = {
        "version": VERSION,
        "own": writer.encode_graph(network.graph),
        "batches": [writer.encode_graph(graph) for graph in network.batch_variants],
        "sizes": [writer.encode_graph(graph) for graph in network.size_variants],
        "labels": network.dynamic_axes,
        "closed": network.why_static,
    }
    text = json.dumps(record, default=_encode_attribute, separators=(",", ":")).encode()
    return compress_field(b"".join([text, b"\0", *writer.blob_offsets]))


def decode_network(text: str, file: msfile.Graph) -> Network:
    """Return the network that `text` stores, with the weights of `file`, which are not copied.

    A ModelError's text is a clause.
    """
    try:
        json_text, _, blobs = decompress_field(text).partition(b"\0")
        record = json.loads(json_text)
        version = record["version"]
        if version > VERSION:
            raise ModelError(
                f"its network has the newer version {version}, and this is {VERSION}. Upgrade mslite-train"
            )
        reader = _Reader(file, blobs)
        axis_names = {name: tuple(axes) for name, axes in record["labels"].items()}
        batches = [reader.decode_graph(graph) for graph in record["batches"]]
        sizes = [reader.decode_graph(graph) for graph in record["sizes"]]
        return Network(reader.decode_graph(record["own"]), batches, sizes, axis_names, str(record["closed"]))
    except ModelError:
        raise
    except DAMAGE_ERRORS:
        raise ModelError(f"the network in its manifest is damaged. Pass {Option.NO_OPTIMIZE}") from None


def _encode_attribute(item: Any) -> Any:
    """Return a form that JSON can hold for a window, a dtype or a NumPy scalar."""
    if isinstance(item, ops.Window):
        return {"window": astuple(item)}
    if isinstance(item, np.dtype):
        return {"dtype": item.name}
    return item.item()


def _decode_attribute(item: Any) -> Any:
    if isinstance(item, dict):
        return ops.Window(*_decode_attribute(item["window"])) if "window" in item else _numeric_dtype(item["dtype"])
    if isinstance(item, list):
        return tuple(_decode_attribute(entry) for entry in item)
    return item


def _numeric_dtype(name: str) -> DType:
    dtype = np.dtype(name)
    if dtype.kind not in "biuf":
        raise TypeError(name)
    return dtype


class _Writer:
    """Turns graphs into JSON records, and collects the bytes of their literals, each once."""

    def __init__(self, file: msfile.Graph, changing: Sequence[str]) -> None:
        self._shareable_tensors = [
            tensor
            for tensor in file.tensors
            if len(tensor.data or b"") >= _MIN_SHARED_BYTES and tensor.name not in changing
        ]
        self.blob_offsets: dict[bytes, int] = {}
        self._blob_bytes = 0

    def encode_graph(self, graph: Graph) -> dict[str, Any]:
        indices = {x: index for index, x in enumerate(graph.values())}
        return {
            "values": [self._encode_value(x, indices) for x in indices],
            "inputs": [indices[x] for x in graph.inputs],
            "outputs": {name: indices[y] for name, y in graph.outputs.items()},
            "facts": [dict(graph.batch_axes), graph.batch_independent, graph.has_baked_sizes],
        }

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
        if data in self.blob_offsets:
            return self.blob_offsets[data]
        if len(data) >= _MIN_SHARED_BYTES:
            for tensor in self._shareable_tensors:
                if tensor.data and len(tensor.data) == len(data) and bytes(tensor.data) == data:
                    return tensor.name
        self.blob_offsets[data] = self._blob_bytes
        self._blob_bytes += len(data)
        return self.blob_offsets[data]


class _Reader:
    """Turns JSON records into graphs, which share their constants."""

    def __init__(self, file: msfile.Graph, blobs: bytes) -> None:
        self._scale_names = manifest_of(file).scales
        self._tensors = {tensor.name: tensor for tensor in file.tensors}
        self._blobs = blobs
        self._constants: dict[str, Value] = {}

    def decode_graph(self, record: Mapping[str, Any]) -> Graph:
        values: list[Value] = []
        for role_or_op, name, encoded_attrs, *details in record["values"]:
            attrs = {key: _decode_attribute(item) for key, item in encoded_attrs.items()}
            if role_or_op in Role.__members__:
                values.append(self._decode_leaf(Role[role_or_op], name, attrs, *details))
                continue
            input_indices, layer, *_ = details
            with scope(str(layer)):
                y = operator_named(role_or_op)(*(values[index] for index in input_indices), **attrs)
            if y.op and not y.name:
                y.name = str(name)
            values.append(y)
        batch_axes, batch_independent, sized = record["facts"]
        inputs = tuple(values[index] for index in record["inputs"])
        outputs = {name: values[index] for name, index in record["outputs"].items()}
        return Graph(inputs, outputs, batch_axes=batch_axes, batch_independent=batch_independent, has_baked_sizes=sized)

    def _decode_leaf(
        self, role: Role, name: str, attrs: dict[str, Any], shape: Any, dtype_name: str, *storage: Any
    ) -> Value:
        """Return an input or a constant. Only a literal has `storage`, which is its compact shape and its location."""
        if role is Role.INPUT:
            return Value(tuple(map(int, shape)), _numeric_dtype(dtype_name), role, str(name), attrs=attrs)
        key = repr((role, name, shape, dtype_name, storage))
        if key not in self._constants:
            if role is Role.LITERAL:
                compact = self._read_literal(_numeric_dtype(dtype_name), *storage)
                self._constants[key] = literal(np.broadcast_to(compact, shape))
            else:
                self._constants[key] = constant(name, self._read_weight(name).reshape(shape), role, **attrs)
        return self._constants[key]

    def _read_weight(self, name: str) -> Array:
        data = self._tensors[name].array()
        if name in self._scale_names:  # It is a frozen weight that the file has as int8.
            return np.asarray(data * self._tensors[self._scale_names[name]].array())
        return data

    def _read_literal(self, dtype: DType, shape: Sequence[int], location: str | int) -> Array:
        """`location` is what `_Writer._store` returned."""
        count = int(np.prod(shape))
        if isinstance(location, str):
            flat = np.frombuffer(self._tensors[location].data or b"", dtype, count)
        else:
            flat = np.frombuffer(self._blobs, dtype, count, offset=location)
        return np.require(flat, requirements=["ALIGNED"]).reshape(shape)
