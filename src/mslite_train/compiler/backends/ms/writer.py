"""Collects the tensors and nodes of a .ms graph while the emitters of `kernels.py` run, and attaches its manifest.

Names matter: the C API finds tensors by name, and MindSpore Lite tells the loss and the gradients by node names.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.backends.ms.composites import CompositeList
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
    evaluate,
    literal,
    require,
)
from mslite_train.compiler.ir.sizes import Dimensions, example_of, examples_of, is_dynamic
from mslite_train.compiler.passes.frozen_int8 import QuantizedWeight
from mslite_train.errors import ModelError
from mslite_train.formats import msfile
from mslite_train.formats.flatbuffer import layout
from mslite_train.formats.msfile.edits import prune
from mslite_train.formats.msfile.enums import DTYPES, FLOAT32, TYPE_CODES, Quantization
from mslite_train.formats.msfile.manifest import Classifier, Constant, InputQuantization, Manifest, Term
from mslite_train.formats.msfile.roles import BACKWARD_NAME, LOSS_NAMES, NETWORK_SCOPE
from mslite_train.formats.msfile.schema import SCHEMA
from mslite_train.limits import MAX_NODES, MAX_RANK

Emitter: TypeAlias = Callable[..., int]  # Takes the writer, a value and its inputs, and returns a tensor's index.

_SCOPES = {
    Phase.FORWARD: NETWORK_SCOPE,
    Phase.LOSS: "Default/_loss_fn-",
    Phase.BACKWARD: f"{BACKWARD_NAME}/Default/",
    Phase.UPDATE: "Default/optimizer-",
}
_ROLES: dict[Role, Any] = {Role.PARAMETER: "parameter", Role.STATISTIC: "statistic", Role.BUFFER: "buffer"}
_MAX_SHARED_LITERAL = 1024  # Literals with more numbers are not searched for duplicates.
_QUANTIZATION_DEFAULTS = {field.name: field.default for field in layout(SCHEMA.tables["Quantization"])}
_QUANTIZATION_DEFAULTS["initialized"] = True


@dataclass(frozen=True)
class LoweredFile:
    """A .ms graph at the example sizes of `dimensions`, and what is needed to give it others. Tensors go by name."""

    file: msfile.Graph
    dimensions: Dimensions
    shapes: Mapping[str, Shape]  # The dynamic shapes.
    size_constants: Mapping[str, Value]  # What computes each constant that depends on the sizes.
    norm_counts: Mapping[str, int]  # For each biased running variance, how many numbers a channel has in a batch.
    index_limits: Mapping[str, int] = field(default_factory=dict)  # For an input that indexes a dynamic axis, its size.


def stored_array(data: Array) -> Array:
    """Return a constant's data in its stored type. `integers.py` has made sure that saturating changes no result."""
    if data.dtype.kind in "iu" and data.dtype.itemsize >= 4:
        data = data.clip(max(np.iinfo(data.dtype).min, -(2**31)), 2**31 - 1)
    with np.errstate(over="ignore"):
        return np.asarray(data).astype(stored_dtype(data.dtype), copy=False)


def stored_dtype(dtype: DType) -> DType:
    """Return the type in the file. Booleans are stored as 0.0 and 1.0, since few kernels take bool."""
    return INT if dtype.kind in "iu" else FLOAT


def _safe_layer_name(layer: str) -> str:
    """Disguise the words by which the runtime would take a node for part of the loss or the backward pass."""
    for word in (*LOSS_NAMES, BACKWARD_NAME):
        layer = layer.replace(word, word.swapcase())
    return layer.replace("\0", "").strip("/")


def quantization_entries(quant_params: QuantParams) -> tuple[dict[str, Any], ...]:
    shared = _QUANTIZATION_DEFAULTS | {"zero_point": quant_params.zero_point, "bits": 8 * quant_params.dtype.itemsize}
    return tuple(shared | {"scale": scale} for scale in quant_params.scales)


def _weight_tensor(x: Value, data: Array) -> msfile.Tensor:
    if not x.quant_params:
        return msfile.Tensor(x.name).with_value(data, lazily=True)
    return replace(
        msfile.Tensor(x.name).with_value(x.quant_params.quantize(data), lazily=True),
        quantization=quantization_entries(x.quant_params),
    )


def _int8_tensor(name: str, values: Array) -> msfile.Tensor:
    unit_scale = quantization_entries(QuantParams((1.0,)))
    return replace(msfile.Tensor(name).with_value(values, lazily=True), quantization=unit_scale)


def _biased_variances(values: Iterable[Value]) -> dict[Value, tuple[float, int]]:
    """Find the running variances that should be biased, as in Keras, although the kernel keeps the unbiased one.

    Each gets the fraction of it that a training step leaves, and the count of numbers that a channel has in a batch.
    """
    variances: dict[Value, tuple[float, int]] = {}
    for y in values:
        if y.op is ops.batch_norm and y.attrs["training"] and y.attrs.get("biased"):
            variance = y.inputs[4]
            fraction, count = variances.get(variance, (1, y.size // y.shape[3]))
            variances[variance] = fraction * (1 - y.attrs["momentum"]), count
    return variances


def _manifest_entry(x: Value, biased: Mapping[Value, tuple[float, int]]) -> Constant:
    fields = {key: x.attrs[key] for key in ("filter_rank", "layout", "penalty", "inline", "adapts") if key in x.attrs}
    if x in biased:
        fraction, count = biased[x]
        fields["biased"] = fraction, example_of(count)
    return Constant(_ROLES[x.role], **fields)


class Writer:
    """Call `add` for each value of the graph in order, and then `finish`.

    A tensor is an index into `tensors`, and `writer[x]` is that of the value `x`. Only the constants that a node
    reads get into the file.
    """

    def __init__(
        self, graph: Graph, int8_weights: Mapping[str, QuantizedWeight], *, computes_sizes: bool = False
    ) -> None:
        self.graph = graph
        self._computes_sizes = computes_sizes
        self.tensors: list[msfile.Tensor] = []
        self.nodes: list[msfile.Node] = []
        self._int8_weights = int8_weights
        self._int8_tensors: dict[Value, tuple[int, int]] = {}  # The int8 values and the scales of each such weight.
        self.reader_counts = Counter(x for y in graph.values() for x in y.inputs)
        self.outputs_of: dict[object, tuple[int, ...]] = {}  # All outputs of the nodes that have several.
        self.bool_tensors: dict[Value, int] = {}  # The tensors of bool that comparisons gave.
        self._composites = CompositeList()
        self._node_results: set[Value] = set()  # The values for which a node with that one output was added.
        self.sized = graph.has_baked_sizes  # Whether the file holds for its present input sizes only.
        self.inputs = [self._input(x) for x in graph.inputs]
        # The int8 weights lie side by side, since Linux also maps the pages around those that are read.
        self._int8_values = {name: self.tensor(_int8_tensor(name, x.values)) for name, x in int8_weights.items()}
        self._indices: dict[Value, int] = {}
        self._literals: dict[object, int] = {}
        self._size_constants: dict[int, Value] = {}
        self._preferred_names: dict[int, str] = {}  # The names that computed tensors would like to have.
        self._scope = _SCOPES[Phase.FORWARD] + "input"  # How the names of new nodes start.
        self._output_names: dict[Value, list[str]] = {}
        for name, y in graph.outputs.items():
            self._output_names.setdefault(y, []).append(name)
        self._outputs: dict[str, int] = {}

    def _input(self, x: Value) -> int:
        type_code = TYPE_CODES[BOOL if x.dtype == BOOL else stored_dtype(x.dtype)]
        return self.tensor(replace(x.attrs.get("tensor") or msfile.Tensor(x.name, type=type_code), shape=x.shape))

    def tensor(self, tensor: msfile.Tensor) -> int:
        """Add a tensor, and return its index."""
        if len(tensor.shape) > MAX_RANK:
            raise ModelError(f"it needs a tensor with {len(tensor.shape)} axes, and the limit is {MAX_RANK}")
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def shape(self, index: int) -> Shape:
        return self.tensors[index].shape

    def dtype(self, index: int) -> DType:
        return DTYPES[self.tensors[index].type]

    def literal(self, array: Array) -> int:
        """Return the tensor for a constant without a name. Small ones that are equal share a tensor."""
        key = (array.dtype, array.shape, array.tobytes()) if array.size <= _MAX_SHARED_LITERAL else object()
        if key not in self._literals:
            self._literals[key] = self.tensor(msfile.Tensor(f"Default/data-{len(self.tensors)}").with_value(array))
        return self._literals[key]

    def integers(self, numbers: Iterable[Any]) -> int:
        listed = list(numbers)
        return self[literal(listed, INT)] if is_dynamic(listed) else self.literal(np.array(listed, INT))

    def stored_literal(self, data: Array) -> int:
        return self.literal(stored_array(data))

    def _is_stored_size_constant(self, x: Value) -> bool:
        """Whether `x` is a size constant that no node computes. An export has nodes for all that have inputs."""
        return x.is_size_constant and not (self._computes_sizes and x.inputs)

    def _size_constant(self, x: Value, *, as_bool: bool = False) -> int:
        """Return a tensor that has the size constant's numbers at the example sizes."""
        key = as_bool, *((x.shape, x.attrs["entries"]) if x.op is ops.size_list else (x,))
        if key not in self._literals:
            (data,) = evaluate([x], {}, self.graph.dimensions.examples)
            tensor = msfile.Tensor(f"Default/data-{len(self.tensors)}").with_value(
                data if as_bool else stored_array(data)
            )
            self._literals[key] = self.tensor(replace(tensor, shape=x.shape))
            self._size_constants[self._literals[key]] = x
        return self._literals[key]

    def __getitem__(self, x: Value) -> int:
        if x not in self._indices:
            if x.is_size_constant:
                self._indices[x] = self._size_constant(x)
                return self._indices[x]
            assert x.data is not None
            if x.role is Role.STATE and is_dynamic(x.shape):  # Sample weights are ones until a run has others.
                self._indices[x] = self.tensor(replace(_weight_tensor(x, x.data), shape=x.shape))
                self._size_constants[self._indices[x]] = ops.full(x.shape, 1, x.dtype)
            elif x.role is Role.PARAMETER and x.name in self._int8_weights:
                self._indices[x] = self._dequantize(x, *self._int8_weights[x.name])
            elif x.role is Role.LITERAL:
                self._indices[x] = self.stored_literal(x.data)
            else:
                self._indices[x] = self.tensor(_weight_tensor(x, x.data))
        return self._indices[x]

    def _dequantize(self, x: Value, values: Array, scales: Array, is_dense: bool) -> int:
        """Store a frozen weight as int8, with nodes that cast it and multiply it by its scales.

        The format's own quantized weights would take a table for each scale, and be float32 once they are loaded.
        """
        values_index = self._int8_values[x.name]
        scales_index = self.tensor(msfile.Tensor(f"{x.name}/scales").with_value(scales))
        self._int8_tensors[x] = values_index, scales_index
        types = {"src_t": TYPE_CODES[values.dtype], "dst_t": FLOAT32}
        (floats,) = self.multi_output_node("QuantDTypeCast", [values_index], [msfile.Tensor("", x.shape)], **types)
        self.nodes[-1] = replace(self.nodes[-1], quantization=Quantization.NONE)
        weight = self.node("MulFusion", floats, scales_index, result=x.shape)
        listed = ops.ListedComposite("int8_weight", {"is_dense": is_dense})
        self._composites.add_whole(listed, [values_index, scales_index], weight)
        return weight

    def boundary(self, y: Value, x: Value) -> int:
        """Emit a `boundary`. What a composite computes must be a tensor of its own, so that a kernel can write it."""
        index = self[x]
        is_computed = y.attrs["side"] in ("results", "operand_gradients")
        if is_computed and not (x in self._node_results and self.reader_counts[x] == 1 and x.op is not ops.boundary):
            index = self.copy(index)
        self._composites.add(y.attrs["listed"], y.attrs["side"], y.attrs["position"], index)
        return index

    def multi_output_node(
        self, op: str, inputs: Iterable[int], outputs: Iterable[msfile.Tensor], **attrs: Any
    ) -> tuple[int, ...]:
        """Add a node and the tensors `outputs`, which are named after it. Return their indices."""
        if len(self.nodes) >= MAX_NODES:
            raise ModelError(f"it needs more than {MAX_NODES} nodes")
        inputs = tuple(inputs)
        name = f"{self._scope}/{op}-op{len(self.tensors)}"
        indices = tuple(self.tensor(y.with_name(f"{name}:{n}" if n else name)) for n, y in enumerate(outputs))
        reads_quantized = any(self.tensors[index].quantization and self.tensors[index].is_constant for index in inputs)
        quantization = Quantization.WEIGHTS if reads_quantized else Quantization.NONE
        self.nodes.append(msfile.Node(name, op, inputs, indices, attrs, int(quantization)))
        return indices

    def node(self, op: str, *inputs: int, result: Shape, dtype: DType | None = None, **attrs: Any) -> int:
        """Add a node whose one output has the shape `result`, and the first input's type unless `dtype` is given."""
        first = self.tensors[inputs[0]]
        if dtype is not None:
            type_code = TYPE_CODES[dtype]
        elif first.quantization and first.data:  # The runtime dequantizes such a weight as it loads it.
            type_code = FLOAT32
        else:
            type_code = first.type
        return self.multi_output_node(op, inputs, [msfile.Tensor("", result, type_code)], **attrs)[0]

    def cast(self, x: int, dtype: DType) -> int:
        if self.dtype(x) == dtype:
            return x
        return self.node("Cast", x, self.integers([TYPE_CODES[dtype]]), result=self.shape(x), dtype=dtype)

    def reshape(self, x: int, shape: Shape, inferred: int | None = None) -> int:
        return x if self.shape(x) == shape else self.copy(x, shape, inferred)

    def copy(self, x: int, shape: Shape | None = None, inferred: int | None = None) -> int:
        """Add a Reshape, even if the shape stays. The axis `inferred` is written as -1, so that it can be resized."""
        shape = self.shape(x) if shape is None else shape
        if not shape:  # An empty list of sizes cannot be stored.
            return self.node("Squeeze", self.copy(x, (1,)), result=(), axis=(0,))
        sizes = self.integers(-1 if axis == inferred else size for axis, size in enumerate(shape))
        return self.node("Reshape", x, sizes, result=shape)

    def bool_tensor(self, x: Value) -> int:
        """Return the boolean value `x` as a tensor of bool, where `writer[x]` has it as floats."""
        if x.literal_data is not None:
            return self.literal(x.literal_data)
        if self._is_stored_size_constant(x):
            return self._size_constant(x, as_bool=True)
        return self.bool_tensors[x] if x in self.bool_tensors else self.cast(self[x], BOOL)

    def add(self, y: Value, emitters: Mapping[Op, Emitter]) -> None:
        """Add the nodes that compute `y`, whose inputs must have been added."""
        self._scope = _SCOPES[y.phase] + _safe_layer_name(y.layer or "layer")
        first_new_index = len(self.tensors)
        if y.op and not self._is_stored_size_constant(y):
            require(
                y.op is not ops.uniform, f"its layer {y.layer!r} draws numbers for neither dropout nor stochastic depth"
            )
            self._indices[y] = emitters[y.op](self, y, *y.inputs)
            if self._indices[y] >= first_new_index and self.nodes and self.nodes[-1].outputs == (self._indices[y],):
                self._node_results.add(y)
            has_own_tensor = self._indices[y] >= first_new_index or y.attrs.get("side") == "results"
            if y.name and y.phase is Phase.FORWARD and has_own_tensor and y.dtype != BOOL:
                self._preferred_names[self._indices[y]] = y.name.replace("\0", "")
        elif y.depends_on_inputs:
            index = self.inputs[self.graph.inputs.index(y)]
            if y.dtype == BOOL:
                self.bool_tensors[y] = index
                index = self.cast(index, FLOAT)
            self._indices[y] = index
        for name in self._output_names.get(y, ()):
            self._add_output(name, y)

    def _add_output(self, name: str, y: Value) -> None:
        if y.size == 0:
            raise ModelError(f"its output {name!r} is empty, which MindSpore Lite cannot give")
        index = self[y] if y.depends_on_inputs else self._tie_to_an_input(self[y])
        index = self.cast(index, BOOL) if y.dtype == BOOL else index
        if index in (*self.inputs, *self._outputs.values()):  # Each output needs a tensor with its own name.
            index = self.copy(index, inferred=self.graph.batch_axes.get(name))
        self._outputs[name] = index
        if y.dtype != BOOL:
            self._indices[y] = index

    def _tie_to_an_input(self, x: int) -> int:
        """Return `x` by way of an input: a run would wait for ever for an output that no input leads to.

        The first input is appended to `x` and sliced off again.
        """
        flat = self.reshape(x, (self.tensors[x].size,))
        source = self.inputs[0]
        source = self.cast(self.cast(self.reshape(source, (self.tensors[source].size,)), FLOAT), self.dtype(x))
        both = self.node("Concat", flat, source, result=(self.shape(flat)[0] + self.shape(source)[0],), axis=0)
        start = self.integers([0])
        size = self.integers(self.shape(flat))
        sliced = self.node("SliceFusion", both, start, size, result=self.shape(flat), axes=(0,))
        return self.reshape(sliced, self.shape(x))

    def _name_tensors(self) -> None:
        """Make the names unique. Of two tensors that want one, that which users are likelier to ask for gets it."""
        constants = sorted((x for x in self._indices if not x.op and x.name), key=lambda x: x.role is Role.STATE)
        requests = [
            *((index, self.tensors[index].name) for index in self.inputs),
            *((self._indices[x], x.name) for x in constants if not x.depends_on_inputs),
            *((index, name) for name, index in self._outputs.items()),
            *self._preferred_names.items(),
            *((index, tensor.name) for index, tensor in enumerate(self.tensors)),
        ]
        named = set()
        taken = {""}
        for index, name in requests:
            if index not in named:
                while name in taken:
                    name += "_"
                named.add(index)
                taken.add(name)
                self.tensors[index] = self.tensors[index].with_name(name)

    def finish(self, ranges: Mapping[Value, Bounds]) -> LoweredFile:
        """Return the .ms graph with its manifest. `ranges` has the range that each input has to stay in."""
        graph = self.graph
        loss_parts = [self[x] for term in graph.terms for x in term.parts.values()]
        # From here on, an int8 weight stands for its stored tensor, and no longer for the dequantized one.
        self._indices |= {x: values for x, (values, _) in self._int8_tensors.items()}
        self._name_tensors()
        manifest = self._manifest(ranges)
        if graph.loss:  # A training file's outputs are the loss, and its terms if there are several.
            outputs = [self[graph.loss]]
            if len(graph.terms) > 1:
                outputs += [self[term.value] for term in graph.terms]
        else:
            outputs = [self._outputs[name] for name in graph.outputs]
        updates = [self[y] for y in graph.updates]
        shapes = {tensor.name: tensor.shape for tensor in self.tensors if is_dynamic(tensor.shape)}
        tensors = tuple(x.with_shape(examples_of(x.shape)) if x.name in shapes else x for x in self.tensors)
        file = msfile.Graph(tensors, tuple(self.nodes), tuple(self.inputs), tuple(dict.fromkeys(outputs)))
        variances = _biased_variances(x for x in self._indices if x.phase is Phase.FORWARD)
        return LoweredFile(
            manifest.attached_to(prune(file, [*loss_parts, *updates])),
            graph.dimensions,
            shapes,
            {self.tensors[index].name: x for index, x in self._size_constants.items()},
            {self.tensors[self[x]].name: count for x, (_, count) in variances.items()},
        )

    def _manifest(self, ranges: Mapping[Value, Bounds]) -> Manifest:
        """Record, by the tensors' final names, what the graph knows and the format cannot say."""
        graph = self.graph

        def name_of(x: Value) -> str:
            return self.tensors[self._indices[x]].name

        interface = {x.name: index for x, index in zip(graph.inputs, self.inputs, strict=True)} | self._outputs
        renamed = {name: self.tensors[index].name for name, index in interface.items()}
        values = [x for x in self._indices if x.phase is Phase.FORWARD]
        biased = _biased_variances(values)
        return Manifest(
            constants={name_of(x): _manifest_entry(x, biased) for x in values if x.role in _ROLES},
            quantized={
                name_of(x): InputQuantization(*x.attrs["quantized"]) for x in graph.inputs if "quantized" in x.attrs
            },
            batch_axes={renamed[name]: axis for name, axis in graph.batch_axes.items() if name in renamed},
            batch_independent=bool(graph.batch_independent),
            sized=self.sized,
            ranges={renamed[x.name]: (float(low), float(high)) for x, (low, high, _) in ranges.items()},
            detached=tuple(name_of(x) for x in values if x.op is ops.straight_through and len(x.inputs) == 1),
            frozen_rows={name_of(x): x.attrs["frozen"] for x in values if x.op and x.attrs.get("frozen") is not None},
            predictions=tuple(self.tensors[self._outputs[name]].name for name in graph.outputs) if graph.loss else (),
            loss=name_of(graph.loss) if graph.loss else None,
            terms=tuple(
                Term(
                    term.kind,
                    term.factor,
                    tuple(renamed[name] for name in term.outputs),
                    tuple(renamed[x.name] for x in term.labels),
                    batch_axis=term.batch_axis,
                    ignored=term.ignored,
                    **{part: name_of(x) for part, x in term.parts.items()},
                )
                for term in graph.terms
            ),
            gradients={name_of(x.inputs[0]): name_of(x) for x in self._indices if x.op is ops.gradient_of},
            clip_norm=graph.clip_norm,
            composites=self._composites.table(lambda index: self.tensors[index].name),
            scales={name_of(x): self.tensors[scales].name for x, (_, scales) in self._int8_tensors.items()},
            classifiers={
                renamed[term.outputs[0]]: Classifier(*astuple(term.classifier))
                for term in graph.terms
                if term.classifier
            },
        )
