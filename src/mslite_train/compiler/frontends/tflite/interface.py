"""Makes the `SourceInterface` of a .tflite file, with the template into which an export writes the trained weights.

`backends/tflite/template.py` fills that template.
"""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mslite_train.compiler.frontends.tflite.file import File, Operator
from mslite_train.compiler.frontends.tflite.parameters import InputSlot, filter_permutation
from mslite_train.compiler.frontends.tflite.tensors import Tensor
from mslite_train.compiler.ir import Role, Shape, Value
from mslite_train.errors import ModelError
from mslite_train.formats.flatbuffer import Table
from mslite_train.formats.msfile.manifest import DAMAGE_ERRORS, compress_field
from mslite_train.formats.source_interface import OperatorInput, Port, SourceInterface
from mslite_train.formats.tflite_file import EditableFile, read_editable
from mslite_train.formats.tflite_labels import class_names_in, label_files
from mslite_train.formats.tflite_schema import PACKED_TYPES


def declared_shape(x: Tensor) -> Shape:
    return tuple(-1 if declared < 0 else size for declared, size in zip(x.shape_signature, x.shape, strict=True))


def _port(x: Tensor) -> Port:
    if x.quantized:
        return Port(x.name, x.quantized.dtype, declared_shape(x), x.quantized.scale, x.quantized.zero)
    return Port(x.name, x.dtype.name if x.dtype else "", declared_shape(x))


def read_interface(
    data: bytes, file: File, constants: Mapping[InputSlot, Value], stored_weights: Collection[str]
) -> SourceInterface:
    """`file` and `constants` were read from `data`. The template lacks the numbers of the `stored_weights`."""
    main = file.subgraphs[0]
    activation_types = {y.quantized.dtype for operator in main.operators for y in operator.outputs if y.quantized}
    inputs, outputs = (tuple(map(_port, side)) for side in (main.inputs, main.outputs))
    interface = SourceInterface("tflite", inputs, outputs, activation_types=tuple(sorted(activation_types)))
    try:
        editable = read_editable(data)
        operators = editable.operator_versions()
        uses = tuple(_weight_uses(file, constants, stored_weights, len(editable.model["signatures"])))
        _remove_weights(editable, [use for use in uses if use.weight in stored_weights])
        template = compress_field(editable.to_bytes())
    except ModelError as error:
        return replace(interface, why_no_template=str(error))
    except DAMAGE_ERRORS:
        return replace(interface, why_no_template="a part of it is damaged")
    return replace(interface, operators=operators, template=template, operator_inputs=uses)


def read_labels(data: bytes, file: File) -> dict[str, tuple[str, ...]]:
    """Return the class names that the file's appended label files give its outputs."""
    if b"PK\x05\x06" not in data[-(2**17) :]:  # A zip archive ends with this mark and a short comment.
        return {}
    labels = {}
    try:
        editable = read_editable(data)
        for position, y in enumerate(file.subgraphs[0].outputs):
            classes = y.shape[-1] if y.shape else 0
            for name in label_files(editable, position, classes)[:1]:
                class_names = class_names_in(editable.appended[name])
                if len(set(class_names)) == len(class_names) == classes > 1:
                    labels[y.name] = class_names
    except (ModelError, *DAMAGE_ERRORS):  # An export in place is then refused.
        return {}
    return labels


def _weight_uses(
    file: File, constants: Mapping[InputSlot, Value], stored_weights: Collection[str], signature_count: int
) -> Iterator[OperatorInput]:
    """Yield each input of an operator that reads a weight.

    Another signature has operators of its own for the layers that it shares with the first. Those get the trained
    weights too. They are known by their equal weights, in a subgraph of which nothing trains.
    """
    names: defaultdict[Operator, dict[int, str]] = defaultdict(dict)
    for (operator, position), value in constants.items():
        if value.role is not Role.LITERAL:
            names[operator][position] = value.name
    trained = {operator for operator in names if any(name in stored_weights for name in names[operator].values())}
    originals = {}
    if signature_count > 1:
        originals = {key: operator for operator in names if operator in trained and (key := _weights_key(operator))}
    for index, subgraph in enumerate(file.subgraphs):
        may_have_copies = originals and trained.isdisjoint(subgraph.operators)
        for operator in subgraph.operators:
            original = originals.get(_weights_key(operator), operator) if may_have_copies else operator
            for position, name in names.get(original, {}).items():
                permutation = filter_permutation(InputSlot(operator, position))
                order = tuple(np.argsort(permutation).tolist()) if permutation else ()
                yield OperatorInput(name, index, operator.index, position, order)


def _weights_key(operator: Operator) -> object:
    """Return what is equal for the copies of a layer, or None if its weights could be equal by chance."""
    arrays = {position: x.data for position, x in enumerate(operator.inputs) if x and x.data is not None}
    if not any(data.dtype.kind == "f" and data.size and data.min() < data.max() for data in arrays.values()):
        return None
    digests = [(position, hashlib.sha256(data.tobytes()).digest()) for position, data in arrays.items() if data.any()]
    return operator.kind, *digests


class StoredConstant(NamedTuple):
    """Where the numbers are that an operator reads. A DEQUANTIZE and a DENSIFY operator may come in between."""

    tensor: int  # The tensor that has them, or that a DENSIFY operator gives.
    densify: Table | None
    is_dequantized: bool
    is_shared: bool  # Whether `tensor` is read in another way than through that DEQUANTIZE.


class SubgraphWiring:
    """Which operator writes each tensor of a subgraph, and how many read it."""

    def __init__(self, file: EditableFile, subgraph: Table) -> None:
        self._file = file
        self.producers = {y: operator for operator in subgraph["operators"] for y in operator["outputs"]}
        self.reader_counts = Counter(x for operator in subgraph["operators"] for x in operator["inputs"])
        self.reader_counts.update(subgraph["outputs"])

    def producer(self, tensor: int, kind: str) -> Table | None:
        """Return the operator that writes the tensor, if it is of that kind."""
        operator = self.producers.get(tensor)
        return operator if operator and self._file.kind_of(operator) == kind else None

    def stored_constant(self, operand: int) -> StoredConstant:
        tensor = operand
        while dequantize := self.producer(tensor, "DEQUANTIZE"):
            tensor = dequantize["inputs"][0]
            if self.reader_counts[tensor] > 1:
                return StoredConstant(tensor, self.producer(tensor, "DENSIFY"), is_dequantized=True, is_shared=True)
        densify = self.producer(tensor, "DENSIFY")
        return StoredConstant(tensor, densify, is_dequantized=tensor != operand, is_shared=False)


def _remove_weights(file: EditableFile, uses: Collection[OperatorInput]) -> None:
    """Empty each plainly stored constant that an export will write anew for all its readers."""
    for index, subgraph in enumerate(file.model["subgraphs"]):
        wiring = SubgraphWiring(file, subgraph)
        use_counts: Counter[int] = Counter()
        for use in uses:
            if use.subgraph == index:
                use_counts.update(subgraph["operators"][use.operator]["inputs"][use.position :][:1])
        for operand, count in use_counts.items():
            if operand < 0 or count < wiring.reader_counts[operand]:
                continue
            stored = wiring.stored_constant(operand)
            tensor = subgraph["tensors"][stored.tensor]
            has_blocks = tensor["quantization"] and tensor["quantization"]["details_kind"]
            if not (stored.is_shared or tensor["sparsity"] or tensor["type"] in PACKED_TYPES or has_blocks):
                tensor["buffer"] = 0
