"""Collects the tensors and nodes of a .ms graph, and names them as MindSpore Lite's rules want."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.ir import (
    BOOL,
    FLOAT,
    INT,
    Array,
    Bounds,
    DType,
    Graph,
    Op,
    Phase,
    QuantParams,
    Role,
    Shape,
    Value,
    require,
)
from mslite_train.compiler.passes.frozen import QuantizedWeight
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.flatbuffer import layout
from mslite_train.formats.msfile.edits import pruned
from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, TYPE_CODES, Quantization
from mslite_train.formats.msfile.manifest import Classifier, Constant, Manifest, Quantized, Term
from mslite_train.formats.msfile.roles import BACKWARD_NAME, LOSS_NAMES, NETWORK_SCOPE
from mslite_train.formats.msfile.schema import SCHEMA
from mslite_train.limits import MAX_NODES, MAX_RANK

Kernel: TypeAlias = Callable[..., int]  # Takes the writer, the value and its inputs, and gives the result's tensor.

_SCOPES = {
    Phase.FORWARD: NETWORK_SCOPE,
    Phase.LOSS: "Default/_loss_fn-",
    Phase.BACKWARD: f"{BACKWARD_NAME}/Default/",
    Phase.UPDATE: "Default/optimizer-",
}
_ROLES: dict[Role, Any] = {Role.PARAMETER: "parameter", Role.STATISTIC: "statistic", Role.BUFFER: "buffer"}
_GRID = {field.name: field.default for field in layout(SCHEMA.tables["Quantization"])} | {"initialized": True}


def stored_dtype(dtype: DType) -> DType:
    """Truth values are stored as 0.0 and 1.0, since few kernels take bool."""
    return INT if dtype.kind in "iu" else FLOAT


def _neutral(layer: str) -> str:
    """The runtime takes a node for part of the loss or the backward pass by its name."""
    for word in (*LOSS_NAMES, BACKWARD_NAME):
        layer = layer.replace(word, word.swapcase())
    return layer.replace("\0", "").strip("/")


def entries_of(quant_params: QuantParams) -> tuple[dict[str, Any], ...]:
    shared = _GRID | {"zero_point": quant_params.zero_point, "bits": 8 * quant_params.dtype.itemsize}
    return tuple(shared | {"scale": scale} for scale in quant_params.scales)


def _named(x: Value, data: Array) -> msfile.Tensor:
    if not x.quant_params:
        return msfile.Tensor(x.name).holding(data, lazily=True)
    return replace(
        msfile.Tensor(x.name).holding(x.quant_params.quantize(data)), quantization=entries_of(x.quant_params)
    )


def _biased_variances(values: Iterable[Value]) -> dict[Value, tuple[float, int]]:
    found: dict[Value, tuple[float, int]] = {}
    for y in (y for y in values if y.op is ops.batch_norm and y.attrs["training"] and y.attrs.get("biased")):
        left, count = found.get(y.inputs[4], (1, y.size // y.shape[3]))
        found[y.inputs[4]] = left * (1 - y.attrs["momentum"]), count
    return found


def _entry(x: Value, biased: Mapping[Value, tuple[float, int]]) -> Constant:
    own = {key: x.attrs[key] for key in ("filter_rank", "layout", "penalty", "inline") if key in x.attrs}
    return Constant(_ROLES[x.role], **own, biased=biased.get(x, ()))


class Writer:
    """Tensors are given by their index. Of the constants, only those that a node reads get into the file."""

    def __init__(self, graph: Graph, coded: Mapping[str, QuantizedWeight]) -> None:
        self._coded, self._stored = coded, dict[Value, tuple[int, int]]()  # Where the codes and their scales are.
        self.graph, self.tensors, self.nodes = graph, list[msfile.Tensor](), list[msfile.Node]()
        self.readers = Counter(x for y in graph.values() for x in y.inputs)
        self.extras: dict[object, tuple[int, ...]] = {}  # All outputs of the nodes that have several.
        self.truths: dict[Value, int] = {}  # The tensors of bool that comparisons gave.
        self.sized = graph.sized
        self.inputs = [self._input(x) for x in graph.inputs]
        self._places: dict[Value, int] = {}
        self._literals: dict[object, int] = {}
        self._labels: dict[int, str] = {}  # The names that computed tensors would like to have.
        self._scope = _SCOPES[Phase.FORWARD] + "input"
        self._ends: dict[Value, list[str]] = {}
        for name, y in graph.outputs.items():
            self._ends.setdefault(y, []).append(name)
        self._outputs: dict[str, int] = {}

    def _input(self, x: Value) -> int:
        code = TYPE_CODES[BOOL if x.dtype == BOOL else stored_dtype(x.dtype)]
        return self.tensor(replace(x.attrs.get("tensor") or msfile.Tensor(x.name, type=code), shape=x.shape))

    def tensor(self, tensor: msfile.Tensor) -> int:
        if len(tensor.shape) > MAX_RANK:
            raise ModelError(f"it needs a tensor with {len(tensor.shape)} axes, and the limit is {MAX_RANK}")
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def shape(self, index: int) -> Shape:
        return self.tensors[index].shape

    def dtype(self, index: int) -> DType:
        return DTYPES[self.tensors[index].type]

    def literal(self, array: Array) -> int:
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= 1024 else object()
        if key not in self._literals:
            self._literals[key] = self.tensor(msfile.Tensor(f"Default/data-{len(self.tensors)}").holding(array))
        return self._literals[key]

    def integers(self, numbers: Iterable[Any]) -> int:
        return self.literal(np.array(list(numbers), INT))

    def stored(self, data: Array) -> int:
        """A literal in its stored type. The pass for integers has made sure that saturating them changes nothing."""
        if data.dtype.kind in "iu" and data.dtype.itemsize >= 4:
            data = data.clip(max(np.iinfo(data.dtype).min, -(2**31)), 2**31 - 1)
        with np.errstate(over="ignore"):
            return self.literal(np.asarray(data).astype(stored_dtype(data.dtype), copy=False))

    def __getitem__(self, x: Value) -> int:
        if x not in self._places:
            assert x.data is not None
            if x.role is Role.PARAMETER and x.name in self._coded:
                self._places[x] = self._decoded(x, *self._coded[x.name])
            else:
                self._places[x] = self.stored(x.data) if x.role is Role.LITERAL else self.tensor(_named(x, x.data))
        return self._places[x]

    def _decoded(self, x: Value, codes: Array, scales: Array, dense: bool) -> int:
        """The format's own quantized weights would take a table for each scale, and be float32 once they are loaded."""
        whole = self.tensor(replace(msfile.Tensor(x.name).holding(codes), quantization=entries_of(QuantParams((1.0,)))))
        self._stored[x] = whole, self.tensor(msfile.Tensor(f"{x.name}/{'dense_' * dense}scales").holding(scales))
        kinds = {"src_t": TYPE_CODES[codes.dtype], "dst_t": FLOAT32}
        real = self.several("QuantDTypeCast", [whole], [msfile.Tensor("", x.shape)], **kinds)[0]
        self.nodes[-1] = replace(self.nodes[-1], quantization=Quantization.NONE)
        return self.node("MulFusion", real, self._stored[x][1], result=x.shape)

    def several(
        self, op: str, inputs: Iterable[int], outputs: Iterable[msfile.Tensor], **attrs: Any
    ) -> tuple[int, ...]:
        if len(self.nodes) >= MAX_NODES:
            raise ModelError(f"it needs more than {MAX_NODES} nodes")
        read, name = tuple(inputs), f"{self._scope}/{op}-op{len(self.tensors)}"
        made = tuple(self.tensor(t.named(f"{name}:{n}" if n else name)) for n, t in enumerate(outputs))
        decodes = any(self.tensors[index].quantization and self.tensors[index].constant for index in read)
        self.nodes.append(msfile.Node(name, op, read, made, attrs, Quantization.WEIGHTS * decodes))
        return made

    def node(self, op: str, *inputs: int, result: Shape, dtype: DType | None = None, **attrs: Any) -> int:
        """The result has the type of the first input, unless `dtype` is given."""
        first = self.tensors[inputs[0]]
        code = TYPE_CODES[dtype] if dtype is not None else FLOAT32 if first.quantization and first.data else first.type
        return self.several(op, inputs, [msfile.Tensor("", result, code)], **attrs)[0]

    def cast(self, x: int, dtype: DType) -> int:
        same = self.dtype(x) == dtype
        return (
            x if same else self.node("Cast", x, self.integers([TYPE_CODES[dtype]]), result=self.shape(x), dtype=dtype)
        )

    def reshape(self, x: int, shape: Shape, inferred: int | None = None) -> int:
        return x if self.shape(x) == shape else self.copy(x, shape, inferred)

    def copy(self, x: int, shape: Shape | None = None, inferred: int | None = None) -> int:
        shape = self.shape(x) if shape is None else shape
        if not shape:  # An empty list of sizes cannot be stored.
            return self.node("Squeeze", self.copy(x, (1,)), result=(), axis=(0,))
        sizes = self.integers(-1 if axis == inferred else size for axis, size in enumerate(shape))
        return self.node("Reshape", x, sizes, result=shape)

    def truth(self, x: Value) -> int:
        """The value as a tensor of bool."""
        if x.literal_data is not None:
            return self.literal(x.literal_data)
        return self.truths[x] if x in self.truths else self.cast(self[x], BOOL)

    def add(self, y: Value, kernels: Mapping[Op, Kernel]) -> None:
        """Call for each value, in order."""
        self._scope = _SCOPES[y.phase] + _neutral(y.layer or "layer")
        first = len(self.tensors)
        if y.op:
            require(
                y.op is not ops.uniform, f"its layer {y.layer!r} draws numbers for neither dropout nor stochastic depth"
            )
            self._places[y] = kernels[y.op](self, y, *y.inputs)
            if y.name and y.phase is Phase.FORWARD and self._places[y] >= first and y.dtype != BOOL:
                self._labels[self._places[y]] = y.name.replace("\0", "")
        elif y.depends_on_inputs:
            self._places[y] = index = self.inputs[self.graph.inputs.index(y)]
            if y.dtype == BOOL:
                self.truths[y], self._places[y] = index, self.cast(index, FLOAT)
        for name in self._ends.get(y, ()):
            self._add_output(name, y)

    def _add_output(self, name: str, y: Value) -> None:
        if not y.size:
            raise ModelError(f"its output {name!r} is empty, which MindSpore Lite cannot give")
        index = self[y] if y.depends_on_inputs else self._tied_to_an_input(self[y])
        index = self.cast(index, BOOL) if y.dtype == BOOL else index
        if index in (*self.inputs, *self._outputs.values()):
            index = self.copy(index, inferred=self.graph.batch_axes.get(name))
        self._outputs[name] = index
        if y.dtype != BOOL:
            self._places[y] = index

    def _tied_to_an_input(self, x: int) -> int:
        """A run would wait for ever for an output that no input leads to."""
        flat, source = self.reshape(x, (self.tensors[x].size,)), self.inputs[0]
        source = self.cast(self.cast(self.reshape(source, (self.tensors[source].size,)), FLOAT), self.dtype(x))
        both = self.node("Concat", flat, source, result=(self.shape(flat)[0] + self.shape(source)[0],), axis=0)
        start, size = self.integers([0]), self.integers(self.shape(flat))
        return self.reshape(
            self.node("SliceFusion", both, start, size, result=self.shape(flat), axes=(0,)), self.shape(x)
        )

    def _name_tensors(self) -> None:
        """The C API finds tensors by name. Of two that want one, the one that users are likelier to ask for gets it."""
        constants = sorted((x for x in self._places if not x.op and x.name), key=lambda x: x.role is Role.STATE)
        wishes = [
            *((index, self.tensors[index].name) for index in self.inputs),
            *((self._places[x], x.name) for x in constants if not x.depends_on_inputs),
            *((index, name) for name, index in self._outputs.items()),
            *self._labels.items(),
            *((index, tensor.name) for index, tensor in enumerate(self.tensors)),
        ]
        named, taken = set(), {""}
        for index, name in wishes:
            if index not in named:
                while name in taken:
                    name += "_"
                named.add(index)
                taken.add(name)
                self.tensors[index] = self.tensors[index].named(name)

    def finish(self, ranges: Mapping[Value, Bounds]) -> msfile.Graph:
        graph = self.graph
        parts = [self[x] for term in graph.terms for x in term.parts.values()]
        self._places |= {x: codes for x, (codes, _) in self._stored.items()}
        self._name_tensors()

        def name_of(x: Value) -> str:
            return self.tensors[self._places[x]].name

        ends = {x.name: index for x, index in zip(graph.inputs, self.inputs, strict=True)} | self._outputs
        values = [x for x in self._places if x.phase is Phase.FORWARD]
        biased = _biased_variances(values)
        manifest = Manifest(
            constants={name_of(x): _entry(x, biased) for x in values if x.role in _ROLES},
            quantized={name_of(x): Quantized(*x.attrs["quantized"]) for x in graph.inputs if "quantized" in x.attrs},
            batch_axes={self.tensors[ends[name]].name: axis for name, axis in graph.batch_axes.items() if name in ends},
            batch_independent=bool(graph.batch_independent),
            sized=self.sized,
            ranges={self.tensors[ends[x.name]].name: (float(low), float(high)) for x, (low, high, _) in ranges.items()},
            detached=tuple(name_of(x) for x in values if x.op is ops.straight_through and len(x.inputs) == 1),
            frozen_rows={name_of(x): x.attrs["frozen"] for x in values if x.op and x.attrs.get("frozen") is not None},
            predictions=tuple(self.tensors[self._outputs[name]].name for name in graph.outputs) if graph.loss else (),
            loss=name_of(graph.loss) if graph.loss else None,
            terms=tuple(
                Term(
                    term.kind,
                    term.factor,
                    tuple(self.tensors[ends[name]].name for name in term.outputs),
                    tuple(self.tensors[ends[x.name]].name for x in term.labels),
                    batch_axis=term.batch_axis,
                    ignored=term.ignored,
                    **{part: name_of(x) for part, x in term.parts.items()},
                )
                for term in graph.terms
            ),
            gradients={name_of(x.inputs[0]): name_of(x) for x in self._places if x.op is ops.gradient_of},
            clip_norm=graph.clip_norm,
            scales={name_of(x): self.tensors[scales].name for x, (_, scales) in self._stored.items()},
            classifiers={
                self.tensors[ends[term.outputs[0]]].name: Classifier(*astuple(term.classifier))
                for term in graph.terms
                if term.classifier
            },
        )
        outputs = tuple(self._outputs[name] for name in graph.outputs)
        if graph.loss:
            outputs = (self[graph.loss], *(self[term.value] for term in graph.terms if len(graph.terms) > 1))
        result = msfile.Graph(tuple(self.tensors), tuple(self.nodes), tuple(self.inputs), tuple(dict.fromkeys(outputs)))
        return manifest.attached_to(pruned(result, [*parts, *map(self.__getitem__, graph.updates)]))
