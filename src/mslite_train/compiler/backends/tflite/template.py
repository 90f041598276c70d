"""Writes trained weights into the template of a TFLite source, so that the file keeps its operators and its types.

A quantized weight is stored as the source stored it, and activations keep their scales.
`frontends/tflite/interface.py` makes the template.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from mslite_train.compiler.backends.tflite import template_weights
from mslite_train.compiler.backends.tflite.template_weights import Encoded
from mslite_train.compiler.frontends.tflite.file import BIAS_POSITIONS
from mslite_train.compiler.frontends.tflite.interface import SubgraphWiring
from mslite_train.compiler.frontends.tflite.tensors import has_scales, read_stored_data
from mslite_train.compiler.ir import FLOAT, Array, require
from mslite_train.formats.flatbuffer import Table
from mslite_train.formats.pieces import joined
from mslite_train.formats.source_interface import OperatorInput
from mslite_train.formats.tflite_file import EditableFile
from mslite_train.formats.tflite_schema import TYPES

# It gives each tensor its place in TFLite Micro's arena, and no longer holds if tensors are added or resized.
MEMORY_PLAN = "OfflineMemoryAllocation"


class _Sum(NamedTuple):
    """The positions of the inputs whose product a quantized bias is added to. Its scale is the product of theirs."""

    data: int
    weights: int


# By operator, and by the position of the bias.
_SUMS = {
    **{kind: {position: _Sum(0, 1)} for kind, position in BIAS_POSITIONS.items()},
    "TRANSPOSE_CONV": {3: _Sum(2, 1)},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {12 + gate: _Sum(0, 1 + gate) for gate in range(4)},
    "SVDF": {3: _Sum(4, 2)},
}
# Their kernels take a constant with a scale of its own. Others need that of their result, and clip to its range.
_RESCALING = (*_SUMS, "ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "PRELU", "BATCH_MATMUL", "EMBEDDING_LOOKUP")
_SUM_THEIR_WEIGHTS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "UNIDIRECTIONAL_SEQUENCE_LSTM")


class _Replacement(NamedTuple):
    """New numbers for a constant, and the inputs of operators that are to read them."""

    name: str
    floats: Array
    encoded: Encoded
    readers: list[tuple[Table, int]]


def write_weights(
    file: EditableFile,
    uses: Iterable[OperatorInput],
    weights: Mapping[str, Array],
    fresh: Collection[str] = (),
    *,
    trained_rounded: bool = False,
) -> None:
    """Put the `weights` into `file`. Those that are `fresh`, as a new head's are, owe nothing to the old scales.

    `trained_rounded` says that training saw each weight rounded to its nearest step, so the file has to have that one.
    """
    by_subgraph: defaultdict[int, list[OperatorInput]] = defaultdict(list)
    for use in uses:
        by_subgraph[use.subgraph].append(use)
    buffers: dict[bytes, int] = {}
    for index, subgraph_uses in by_subgraph.items():
        writer = _SubgraphWriter(file, file.model["subgraphs"][index], buffers, fresh, keeps_sums=not trained_rounded)
        writer.write(subgraph_uses, weights)


def holds_exactly(file: EditableFile, uses: Iterable[OperatorInput], weights: Mapping[str, Array]) -> bool:
    """Whether each of the `weights` that `file` stores in integers is a multiple of its scales there."""
    wirings = [SubgraphWiring(file, subgraph) for subgraph in file.model["subgraphs"]]
    for use in uses:
        subgraph = file.model["subgraphs"][use.subgraph]
        operands = subgraph["operators"][use.operator]["inputs"][use.position :][:1]
        if use.weight not in weights or operands in ([], [-1]):
            continue
        tensor = subgraph["tensors"][wirings[use.subgraph].stored_constant(operands[0]).tensor]
        floats = weights[use.weight].transpose(use.order) if use.order else weights[use.weight]
        if not template_weights.is_exact(floats, tensor):
            return False
    return True


class _SubgraphWriter:
    """`buffers` has the number of each new buffer by its digest, so that equal constants are stored once."""

    def __init__(
        self,
        file: EditableFile,
        subgraph: Table,
        buffers: dict[bytes, int],
        fresh: Collection[str],
        *,
        keeps_sums: bool,
    ) -> None:
        self._file = file
        self._subgraph = subgraph
        self._tensors: list[Table] = subgraph["tensors"]
        self._buffers = buffers
        self._fresh = fresh
        self._keeps_sums = keeps_sums
        self._wiring = SubgraphWiring(file, subgraph)
        # By the tensor that is read. A converter stores equal constants once, and training may have parted them.
        self._replacements: defaultdict[int, dict[bytes, _Replacement]] = defaultdict(dict)

    def write(self, uses: Iterable[OperatorInput], weights: Mapping[str, Array]) -> None:
        by_operator: defaultdict[int, dict[int, tuple[str, Array]]] = defaultdict(dict)
        for use in uses:
            if use.weight not in weights:  # Nothing that trained needs it, so the template has it.
                operand = self._operand(self._subgraph["operators"][use.operator], use.position)
                require(operand < 0 or self._original(operand), f"its weight {use.weight!r} is missing")
                continue
            floats = weights[use.weight]
            by_operator[use.operator][use.position] = use.weight, floats.transpose(use.order) if use.order else floats
        tensor_count = len(self._tensors)
        for index, inputs in by_operator.items():
            self._encode_inputs(self._subgraph["operators"][index], inputs)
        for operand, replacements in self._replacements.items():
            self._replace(operand, list(replacements.values()))
        self._remove_unread_constants()
        if len(self._tensors) != tensor_count:
            self._file.set_metadata(MEMORY_PLAN, None)

    def _operand(self, operator: Table, position: int) -> int:
        return int(operator["inputs"][position]) if position < len(operator["inputs"]) else -1

    def _stored_tensor(self, operand: int) -> Table:
        """Return the table that says how the constant behind an operand is stored."""
        stored = self._wiring.stored_constant(operand)
        tensor = self._tensors[stored.tensor]
        if stored.densify and not has_scales(tensor):
            return tensor | {"quantization": self._tensors[stored.densify["inputs"][0]]["quantization"]}
        return tensor

    def _encode_inputs(self, operator: Table, inputs: Mapping[int, tuple[str, Array]]) -> None:
        """Encode the weights of one operator, and then its biases, whose scales follow from theirs."""
        kind = self._file.kind_of(operator)
        has_float_result = all(self._tensors[y]["type"] == TYPES[FLOAT] for y in operator["outputs"])
        sums = {} if has_float_result else _SUMS.get(kind, {})
        sums = {position: factors for position, factors in sums.items() if position in inputs}
        data_tensors = {position: self._tensors[operator["inputs"][factors.data]] for position, factors in sums.items()}
        least_scales = {
            factors.weights: template_weights.least_weight_scales(inputs[position][1], data_tensors[position])
            for position, factors in sums.items()
        }
        encoded: dict[int, Encoded] = {}
        for position in sorted(inputs, key=lambda position: position in sums):
            name, floats = inputs[position]
            operand = self._operand(operator, position)
            tensor = self._stored_tensor(operand) if operand >= 0 else None
            if position in sums:
                weights = sums[position].weights
                quantization = self._stored_tensor(operator["inputs"][weights])["quantization"]
                if weights in encoded:
                    quantization = encoded[weights].quantization
                encoded[position] = template_weights.encode_bias(floats, tensor, data_tensors[position], quantization)
            elif tensor is None:
                encoded[position] = Encoded(floats.astype(FLOAT, copy=False), TYPES[FLOAT])
            else:
                is_dequantized = self._wiring.stored_constant(operand).is_dequantized
                encoded[position] = template_weights.encode(
                    name,
                    floats,
                    tensor,
                    may_rescale=is_dequantized or kind in _RESCALING,
                    is_hybrid=has_float_result and not is_dequantized,
                    is_fresh=name in self._fresh,
                    least_scales=least_scales.get(position),
                    keeps_sums=self._keeps_sums and kind in _SUM_THEIR_WEIGHTS and floats.ndim > 1,
                )
            replacement = _Replacement(name, floats, encoded[position], [])
            known = self._replacements[operand].setdefault(encoded[position].digest(), replacement)
            known.readers.append((operator, position))

    def _replace(self, operand: int, replacements: list[_Replacement]) -> None:
        if operand < 0:  # These are biases that the converter had dropped because they were zeros.
            for replacement in replacements:
                if replacement.encoded.numbers.any():
                    self._add_constant(replacement, replacement.encoded)
            return
        stored = self._wiring.stored_constant(operand)
        original = self._original(operand)
        changed = [
            replacement for replacement in replacements if not (original and original.equals(replacement.encoded))
        ]
        moved_readers = sum(len(replacement.readers) for replacement in changed)
        if moved_readers == self._wiring.reader_counts[operand] and not stored.is_shared:
            first = changed.pop(0)
            self._tensors[stored.tensor] |= self._fields(first.encoded)
            if stored.densify:
                self._remove_operator(stored.densify)
            if stored.is_dequantized:
                self._tensors[operand] |= {"shape": first.floats.shape, "signature": None}
                if first.encoded.type == TYPES[FLOAT]:
                    self._add_constant(first, first.encoded)
        for replacement in changed:
            as_floats = Encoded(replacement.floats.astype(FLOAT, copy=False), TYPES[FLOAT])
            self._add_constant(replacement, as_floats if stored.is_dequantized else replacement.encoded)

    def _original(self, operand: int) -> Encoded | None:
        """Return the source's numbers of a constant, if the template still has them."""
        stored = self._wiring.stored_constant(operand)
        holder = self._tensors[stored.densify["inputs"][0] if stored.densify else stored.tensor]
        data = self._file.data_of(holder)
        numbers = read_stored_data(holder, memoryview(joined([data]))) if data else None
        if numbers is None:
            return None
        return Encoded(numbers, holder["type"], self._stored_tensor(operand)["quantization"])

    def _fields(self, encoded: Encoded) -> Table:
        """Return the fields of a tensor that holds those numbers."""
        digest = encoded.digest_of_bytes
        if digest not in self._buffers:
            self._buffers[digest] = self._file.add_buffer(encoded.to_piece())
        return {
            "shape": encoded.numbers.shape,
            "signature": None,
            "type": encoded.type,
            "buffer": self._buffers[digest],
            "quantization": encoded.quantization,
            "sparsity": None,
        }

    def _add_constant(self, replacement: _Replacement, encoded: Encoded) -> None:
        self._tensors.append({"name": replacement.name, "has_rank": True} | self._fields(encoded))
        for operator, position in replacement.readers:
            operator["inputs"] += [-1] * (position + 1 - len(operator["inputs"]))
            operator["inputs"][position] = len(self._tensors) - 1

    def _remove_operator(self, operator: Table) -> None:
        self._subgraph["operators"] = [other for other in self._subgraph["operators"] if other is not operator]

    def _remove_unread_constants(self) -> None:
        """Drop the numbers that have lost their readers. Their tensors stay, so that the others keep their numbers."""
        previously_read = self._wiring.reader_counts
        for kind in ("DEQUANTIZE", "DENSIFY", None):
            wiring = SubgraphWiring(self._file, self._subgraph)
            for index in previously_read.keys() - wiring.reader_counts.keys() - {-1}:
                if kind and (operator := wiring.producer(index, kind)):
                    self._remove_operator(operator)
                self._tensors[index] |= {"shape": (), "signature": None, "buffer": 0}
                self._tensors[index] |= {"quantization": None, "sparsity": None}
