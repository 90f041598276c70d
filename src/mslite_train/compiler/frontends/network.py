"""The network as its source had it, which a training file keeps for exports. docs/reference/formats.md has the format.

The file's own nodes will not do: they hold for one size, and have detours for MindSpore Lite's kernels.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.ms.names import manifest_of
from mslite_train.compiler.ir import Array, Graph, Role, Value, constant, literal, operator_named, scope
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, compress_field, decompress_field

VERSION = 1
_SHARED_FROM = 4096  # The bytes of a literal that is worth looking for among the file's tensors.


@dataclass(frozen=True)
class Network:
    """`own` has the training sizes. `batches` has it for other batch sizes, unless those follow from `own`.

    In `sizes`, all open axes vary. `labels` names them by input, and `closed` says why some cannot vary.
    """

    own: Graph
    batches: Sequence[Graph] = ()
    sizes: Sequence[Graph] = ()
    labels: Mapping[str, tuple[str | None, ...]] = field(default_factory=dict)
    closed: str = ""


def can_be_stored(graph: Graph, file: msfile.Graph) -> bool:
    """Whether it has only operators of the table, and constants that the file has under their names."""
    shapes, values = {t.name: t.shape for t in file.tensors if t.constant}, graph.values()
    named = [x for x in values if x.data is not None and x.role is not Role.LITERAL]
    foreign = any(x.op is ops.native or "tensor" in x.attrs for x in values)
    return not foreign and len({x.name for x in named if shapes.get(x.name) == x.shape}) == len(named)


def _plain(item: Any) -> Any:
    if isinstance(item, ops.Window):
        return {"window": astuple(item)}
    return {"dtype": item.name} if isinstance(item, np.dtype) else item.item()


def _restored(item: Any) -> Any:
    if isinstance(item, dict):
        return ops.Window(*_restored(item["window"])) if "window" in item else _dtype(item["dtype"])
    return tuple(map(_restored, item)) if isinstance(item, list) else item


def _dtype(name: str) -> np.dtype[Any]:
    if (dtype := np.dtype(name)).kind not in "biuf":
        raise TypeError(name)
    return dtype


class _Packer:
    def __init__(self, file: msfile.Graph, known: Sequence[str]) -> None:
        self._tensors = [t for t in file.tensors if len(t.data or b"") >= _SHARED_FROM and t.name not in known]
        self.blobs: dict[bytes, int] = {}
        self._size = 0

    def _place(self, data: bytes) -> str | int:
        """The name of a tensor that has those bytes, or where they start among the others."""
        if data not in self.blobs:
            for tensor in self._tensors if len(data) >= _SHARED_FROM else ():
                if tensor.data and len(tensor.data) == len(data) and bytes(tensor.data) == data:
                    return tensor.name
            self.blobs[data], self._size = self._size, self._size + len(data)
        return self.blobs[data]

    def _value(self, x: Value, places: Mapping[Value, int]) -> list[Any]:
        if x.op:
            return [x.op.name, x.name, dict(x.attrs), [places[other] for other in x.inputs], x.layer]
        entry = [x.role.name, x.name, dict(x.attrs), x.shape, x.dtype.name]
        if (data := x.literal_data) is None:
            return entry
        once = np.asarray(data[tuple(slice(None if stride else 1) for stride in data.strides)])
        return [*entry, once.shape, self._place(once.tobytes())]

    def graph(self, graph: Graph) -> dict[str, Any]:
        places = {x: at for at, x in enumerate(graph.values())}
        return {
            "values": [self._value(x, places) for x in places],
            "inputs": [places[x] for x in graph.inputs],
            "outputs": {name: places[y] for name, y in graph.outputs.items()},
            "facts": [dict(graph.batch_axes), graph.batch_independent, graph.sized],
        }


def packed(network: Network, file: msfile.Graph, changing: Sequence[str]) -> str:
    """The constants of the `file` that are `changing` are stored by name alone."""
    packer = _Packer(file, changing)
    table = {
        "version": VERSION,
        "own": packer.graph(network.own),
        "batches": list(map(packer.graph, network.batches)),
        "sizes": list(map(packer.graph, network.sizes)),
        "labels": network.labels,
        "closed": network.closed,
    }
    text = json.dumps(table, default=_plain, separators=(",", ":")).encode()
    return compress_field(b"".join([text, b"\0", *packer.blobs]))


class _Unpacker:
    def __init__(self, file: msfile.Graph, blobs: bytes) -> None:
        self._scales = manifest_of(file).scales
        self._tensors, self._blobs = {tensor.name: tensor for tensor in file.tensors}, blobs
        self._constants: dict[str, Value] = {}  # All graphs share them.

    def _leaf(self, role: Role, name: str, attrs: dict[str, Any], shape: Any, kind: str, *stored: Any) -> Value:
        if role is Role.INPUT:
            return Value(tuple(map(int, shape)), _dtype(kind), role, str(name), attrs=attrs)
        if (key := repr((role, name, shape, kind, stored))) not in self._constants:
            if role is Role.LITERAL:
                self._constants[key] = literal(np.broadcast_to(self._numbers(_dtype(kind), *stored), shape))
            else:
                data = self._tensors[name].array()
                data = data * self._tensors[self._scales[name]].array() if name in self._scales else data
                self._constants[key] = constant(name, data.reshape(shape), role, **attrs)
        return self._constants[key]

    def _numbers(self, dtype: np.dtype[Any], shape: Sequence[int], place: str | int) -> Array:
        data, start = (self._tensors[place].data or b"", 0) if isinstance(place, str) else (self._blobs, place)
        return np.require(np.frombuffer(data, dtype, int(np.prod(shape)), start), requirements="A").reshape(shape)

    def graph(self, table: Mapping[str, Any]) -> Graph:
        values: list[Value] = []
        for kind, name, given, *rest in table["values"]:
            attrs = {key: _restored(item) for key, item in given.items()}
            if kind in Role.__members__:
                values.append(self._leaf(Role[kind], name, attrs, *rest))
                continue
            with scope(str(rest[1])):
                values.append(y := operator_named(kind)(*(values[at] for at in rest[0]), **attrs))
            y.name = y.name or str(name) * bool(y.op)
        axes, apart, sized = table["facts"]
        inputs, outputs = tuple(values[at] for at in table["inputs"]), table["outputs"].items()
        return Graph(
            inputs, {n: values[at] for n, at in outputs}, batch_axes=axes, batch_independent=apart, sized=sized
        )


def unpacked(text: str, file: msfile.Graph) -> Network:
    """With the weights of the `file`, which are not copied. Raises ModelError with a clause."""
    try:
        head, _, blobs = decompress_field(text).partition(b"\0")
        if (version := (table := json.loads(head))["version"]) > VERSION:
            raise ModelError(
                f"its network has the newer version {version}, and this is {VERSION}. Upgrade mslite-train"
            )
        read, labels = _Unpacker(file, blobs).graph, {name: tuple(own) for name, own in table["labels"].items()}
        batches, sizes = ([*map(read, table[key])] for key in ("batches", "sizes"))
        return Network(read(table["own"]), batches, sizes, labels, str(table["closed"]))
    except ModelError:
        raise
    except DAMAGE_ERRORS:
        raise ModelError("the network in its manifest is damaged. Pass optimize=False") from None
