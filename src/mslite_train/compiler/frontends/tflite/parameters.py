"""Tells the parameters of a .tflite file from its other constants, and undoes what the converter did to them.

The file does not mark them. The converter stores equal constants once, and drops the biases that are zero.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.fixed import frozen_by_default, padding_row
from mslite_train.compiler.frontends.source import PREPROCESSING, RESTORED, Use, copies_of_merged
from mslite_train.compiler.frontends.tflite.file import BIASES, File, Operator, Subgraph
from mslite_train.compiler.frontends.tflite.tensors import Tensor
from mslite_train.compiler.ir import FLOAT, Role, Value, constant, literal

Place = tuple[Operator, int]

_LAYERS = (*BIASES, "PRELU", "UNIDIRECTIONAL_SEQUENCE_LSTM")
# The order in which a filter's axes are kept.
_FILTERS = {
    "CONV_2D": (0, 1, 2, 3),
    "DEPTHWISE_CONV_2D": (3, 1, 2, 0),
    "TRANSPOSE_CONV": (3, 1, 2, 0),
    "CONV_3D": (4, 0, 1, 2, 3),
}
_TABLES = {"GATHER": 0, "GATHER_ND": 0, "EMBEDDING_LOOKUP": 1}
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")
_VIEWS = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "BATCH_TO_SPACE_ND", "CAST", "QUANTIZE", "DEQUANTIZE")
_SETTINGS = re.compile(r"SELECT.*|M..IMUM|.*EQUAL|LESS|GREATER|POW|PAD.*|FILL|ONE_HOT|FLOOR_.*|custom Flex.*")
_SEPARABLE = re.compile(r"/separable_conv\w*/depthwise\d*$")
BATCH_NORM = re.compile(r"batch_?norm", re.IGNORECASE)


class _Classifier:
    def __init__(self, file: File) -> None:
        self.operators = [operator for subgraph in file.subgraphs for operator in subgraph.operators]
        self._readers: defaultdict[Tensor | None, list[Operator]] = defaultdict(list)
        self.makers = {y: operator for operator in self.operators for y in operator.outputs}
        self._raw = set(file.subgraphs[0].inputs)  # The inputs, and what preprocessing has made of them.
        for operator in self.operators:
            for x in operator.inputs:
                self._readers[x].append(operator)
            computed = [x for x in operator.inputs if x and x.data is None]
            if operator.kind in (*_ARITHMETIC, *_VIEWS) and len(computed) == 1 and computed[0] in self._raw:
                self._raw.update(operator.outputs)

    def _sum_after(self, operator: Operator) -> tuple[Operator, Tensor] | None:
        """The ADD that alone reads its result, with the operand that is not that."""
        for _ in range(4):
            y, readers = operator.outputs[0], self._readers[operator.outputs[0]]
            if len(readers) != 1 or operator.options.get("activation"):
                return None
            if (operator := readers[0]).kind not in _VIEWS:
                other = next((x for x in operator.inputs if x is not y), None)
                return (operator, other) if operator.kind == "ADD" and other else None
        return None

    def has_a_later_bias(self, operator: Operator) -> bool:
        found = self._sum_after(operator)
        return bool(found and found[1].data is not None and found[1].data.ndim)

    def lacks_a_bias(self, layer: Operator) -> bool:
        """Of two products that are added, as in a recurrent cell, the first has the bias."""
        weights, at = layer.inputs[1], BIASES[layer.kind]
        if any(layer.inputs[at:]) or not weights or weights.data is None or self.has_a_later_bias(layer):
            return False
        found = self._sum_after(layer)
        if not found or found[1] not in self.makers or self.makers[found[1]].kind != "FULLY_CONNECTED":
            return True
        twin = self.makers[found[1]]
        return found[0].inputs[1] is found[1] and not any(twin.inputs[2:]) and not self.has_a_later_bias(found[0])

    def role(self, operator: Operator, position: int, x: Tensor) -> Role:
        assert x.data is not None
        kind, data = operator.kind, x.data
        if data.dtype != FLOAT or not data.size or not np.isfinite(data).all() or _SETTINGS.fullmatch(kind):
            return Role.LITERAL
        if kind in _LAYERS:
            if position == (2 if kind == "TRANSPOSE_CONV" else 0) or x.is_variable:
                return Role.LITERAL
            has_none = kind == "DEPTHWISE_CONV_2D" and _SEPARABLE.search(operator.name)
            is_spare = position == BIASES.get(kind) and not data.any() and (has_none or self.has_a_later_bias(operator))
            return Role.BUFFER if is_spare else Role.PARAMETER
        is_mask = data.min() <= -1e4 and np.isin(data, (0, data.min())).all()
        if is_mask or (kind in ("WHILE", "IF", "DYNAMIC_UPDATE_SLICE") and not data.any()):
            return Role.LITERAL
        if data.size == 1 and not (data.ndim and re.search("(?i)bias|ReadVariable", x.name)):
            return Role.LITERAL
        names = ";".join([x.name, *(y.name for y in operator.outputs)])
        is_raw = operator.outputs[:1] and operator.outputs[0] in self._raw and data.size == max(data.shape)
        if kind in _ARITHMETIC and (PREPROCESSING.search(names) or (is_raw and not BATCH_NORM.search(names))):
            return Role.BUFFER
        return Role.PARAMETER


def _is_trained(operator: Operator) -> bool:
    """Fresh biases are zeros, or in an LSTM zeros and ones."""
    biases = operator.inputs[BIASES.get(operator.kind, 0) :] if operator.kind in (*BIASES, "ADD") else ()
    return any(x and x.data is not None and x.dtype == FLOAT and len(np.unique(x.data)) > 2 for x in biases)


def _restore_biases(file: File, classifier: _Classifier) -> None:
    """Before a layer that has been trained, one without a bias was built that way. So may one in a loop have been."""
    restored: dict[Tensor, Tensor] = {}
    for subgraph in file.subgraphs[: 1 if any(map(_is_trained, classifier.operators)) else None]:
        for layer in reversed(subgraph.operators):
            if _is_trained(layer):
                break
            if layer.kind in BIASES and classifier.lacks_a_bias(layer) and (weights := layer.inputs[1]):
                shape = (weights.shape[-1 if layer.kind in ("CONV_3D", "DEPTHWISE_CONV_2D") else 0],)
                bias = Tensor(weights.name + RESTORED, shape, shape, FLOAT, np.zeros(shape, FLOAT), None, False)
                layer.inputs[BIASES[layer.kind] :] = [restored.setdefault(weights, bias)]


def _places(operators: list[Operator]) -> Iterator[tuple[Place, Tensor]]:
    for operator in operators:
        yield from (((operator, at), x) for at, x in enumerate(operator.inputs) if x and x.data is not None)


def _first_copy_number(main: Subgraph) -> int:
    """Names are part of the interface, and these have the count of tensors in MindSpore Lite's form of the graph.

    There a gather's axis is a tensor, a padding is part of the convolution after it, and a swish is one operator.
    """
    count = len({x for operator in main.operators for x in (*operator.inputs, *operator.outputs) if x})
    makers = {y: operator for operator in main.operators for y in operator.outputs}
    for operator in main.operators:
        before = [makers[x] for x in operator.inputs if x in makers]
        count += operator.kind == "GATHER"
        count -= 2 * ("CONV_2D" in operator.kind and any(op.kind == "PAD" for op in before))
        count -= operator.kind == "MUL" and any(
            op.kind == "LOGISTIC" and op.inputs[0] in operator.inputs for op in before
        )
    return count


def constants_of(file: File) -> dict[Place, Value]:
    """What each operator reads at each position that has a constant. Filters are kept as the kernels take them."""
    classifier = _Classifier(file)
    operators, first = classifier.operators, _first_copy_number(file.subgraphs[0])
    if not file.is_own:
        _restore_biases(file, classifier)
    roles = {place: classifier.role(*place, x) for place, x in _places(operators)}
    weights = {x: np.asarray(x.data) for place, x in _places(operators) if roles[place] is not Role.LITERAL}

    def named(operator: Operator) -> list[Tensor | None]:
        return [None if roles.get((operator, at)) is Role.LITERAL else x for at, x in enumerate(operator.inputs)]

    layers = (classifier.makers.get(op.inputs[0], op) if op.kind == "ADD" and op.inputs[0] else op for op in operators)
    uses = [Use(named(operator), layer.inputs) for operator, layer in zip(operators, layers, strict=True)]
    copies = {(operators[number], at): first + copy for number, at, copy in copies_of_merged(uses, weights)}
    values: dict[object, Value] = {}
    found, taken = {}, {x.name for x in file.subgraphs[0].inputs}
    for place, x in _places(operators):
        order = _FILTERS.get(place[0].kind) if place[1] == 1 else None
        if (key := (x, roles[place], copies.get(place), order)) not in values:
            data = np.asarray(x.data).transpose(order) if order else np.asarray(x.data)
            name = (x.name or "constant") + (f"_{copies[place]}" if place in copies else "")
            while name in taken and roles[place] is not Role.LITERAL:
                name += "_0"
            attrs = {"filter_rank": data.ndim - 2} if order else {}
            is_literal = roles[place] is Role.LITERAL
            values[key] = literal(data) if is_literal else constant(name, data.copy(), roles[place], **attrs)
            taken.add(values[key].name)
        found[place] = values[key]
    return found


def frozen_of(constants: Mapping[Place, Value], *, quantized: bool) -> frozenset[str]:
    parameters = {x.name: np.asarray(x.data) for x in constants.values() if x.role is Role.PARAMETER}
    biases = [
        (constants[operator, 1].name, bias.name)
        for (operator, at), bias in constants.items()
        if BIASES.get(operator.kind) == at and (operator, 1) in constants
    ]
    return frozen_by_default(parameters, quantized=quantized, biases=biases)


def mark_padding_rows(constants: Mapping[Place, Value]) -> None:
    """On each operator that looks up rows of an embedding."""
    for (operator, at), table in constants.items():
        if _TABLES.get(operator.kind) == at and not operator.options.get("axis") and table.role is Role.PARAMETER:
            operator.padding_row = padding_row(np.asarray(table.data), operator.name)


def as_kept(operator: Operator, filters: Value) -> Value:
    """Filters that are computed have the file's layout."""
    stored = operator.inputs[1]
    return filters if stored and stored.data is not None else ops.permute(filters, _FILTERS[operator.kind])
