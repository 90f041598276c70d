"""Tells the parameters of a .tflite file from its other constants, and makes the compiler's values of all of them.

The file does not mark parameters, so they are guessed from the operators that read them. The converter also stores
equal constants once, so one tensor may become several values, and the result has a value for each input that reads one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.common import is_additive_mask
from mslite_train.compiler.frontends.frozen_weights import find_padding_row, frozen_by_default
from mslite_train.compiler.frontends.merged_weights import NodeInputs, find_needed_copies
from mslite_train.compiler.frontends.source import PREPROCESSING_NAME
from mslite_train.compiler.frontends.tflite.biases import VIEWS, Wiring, restore_biases
from mslite_train.compiler.frontends.tflite.file import (
    BIAS_POSITIONS,
    MEDIAPIPE_TRANSPOSED_CONV,
    File,
    Operator,
    Subgraph,
    data_position,
)
from mslite_train.compiler.frontends.tflite.tensors import Tensor
from mslite_train.compiler.ir import FLOAT, Role, Shape, Value, constant, literal

BATCH_NORM_NAME = re.compile(r"batch_?norm", re.IGNORECASE)
_LAYERS = (*BIAS_POSITIONS, "PRELU", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")
# The permutation from the file's layout of a layer's filters to that of the compiler's operators.
_FILTER_PERMUTATIONS = {
    "CONV_2D": (0, 1, 2, 3),
    "DEPTHWISE_CONV_2D": (3, 1, 2, 0),
    "TRANSPOSE_CONV": (3, 1, 2, 0),
    MEDIAPIPE_TRANSPOSED_CONV: (3, 1, 2, 0),
    "CONV_3D": (4, 0, 1, 2, 3),
}
_TABLE_POSITIONS = {"GATHER": 0, "GATHER_ND": 0, "EMBEDDING_LOOKUP": 1}
_ARITHMETIC = ("ADD", "SUB", "MUL", "DIV")
# The constants that these operators read are thresholds, exponents or fills.
_READS_ONLY_LITERALS = re.compile(
    r"SELECT.*|MAXIMUM|MINIMUM|.*EQUAL|LESS|GREATER|POW|PAD.*|FILL|ONE_HOT|FLOOR_.*|custom Flex.*"
)
_SEPARABLE_DEPTHWISE_NAME = re.compile(r"/separable_conv\w*/depthwise\d*$")
_UNNAMED_CONSTANT = re.compile(r"(t|constant)(_\d+)?")  # What an export calls a constant that is no weight.
_VARIABLE_NAME = re.compile("(?i)bias|ReadVariable")


class InputSlot(NamedTuple):
    """One input of one operator."""

    operator: Operator
    position: int


def constant_values(file: File) -> dict[InputSlot, Value]:
    """Return the value for each input that reads a constant. Filters are stored as the kernels take them."""
    wiring = Wiring(file)
    operators = wiring.operators
    first_copy_number = _first_copy_number(file.subgraphs[0])
    preprocessed = _preprocessed_inputs(file, operators)
    if not file.is_written_by_us:
        restore_biases(file, wiring)
    tensors = dict(_constant_inputs(operators))
    roles = {slot: _guess_role(slot, x, wiring, preprocessed) for slot, x in tensors.items()}
    if file.is_written_by_us:
        roles |= dict.fromkeys(_state_offsets(tensors), Role.LITERAL)
    copy_numbers = _find_copies(wiring, tensors, roles)

    taken_names = {x.name for x in file.subgraphs[0].inputs}
    shared: dict[object, Value] = {}
    values = {}
    for slot, x in tensors.items():
        permutation = filter_permutation(slot)
        key = (x, roles[slot], copy_numbers.get(slot), permutation)
        if key not in shared:
            name = x.name or "constant"
            if slot in copy_numbers:
                name += f"_{first_copy_number + copy_numbers[slot]}"
            shared[key] = _make_value(x, roles[slot], name, permutation, taken_names)
            taken_names.add(shared[key].name)
        values[slot] = shared[key]
    return values


def filter_permutation(slot: InputSlot) -> Shape | None:
    """Return how the value of that input has the axes of the file's tensor, or None unless it is a layer's filters."""
    return _FILTER_PERMUTATIONS.get(slot.operator.kind) if slot.position == 1 else None


def _constant_inputs(operators: list[Operator]) -> Iterator[tuple[InputSlot, Tensor]]:
    for operator in operators:
        for position, x in enumerate(operator.inputs):
            if x and x.data is not None:
                yield InputSlot(operator, position), x


def _state_offsets(tensors: Mapping[InputSlot, Tensor]) -> list[InputSlot]:
    """Return the inputs that read an initial state in an export of this package, whose stored state starts as zeros.

    The export adds that constant to the state, and subtracts it from the next one.
    """
    added = {x for slot, x in tensors.items() if slot.operator.kind == "ADD"}
    subtracted = {x for slot, x in tensors.items() if slot.operator.kind == "SUB"}
    offsets = {x for x in added & subtracted if _UNNAMED_CONSTANT.fullmatch(x.name)}
    return [slot for slot, x in tensors.items() if x in offsets]


def _make_value(x: Tensor, role: Role, name: str, permutation: Shape | None, taken_names: set[str]) -> Value:
    data = np.asarray(x.data)
    if permutation:
        data = data.transpose(permutation)
    if role is Role.LITERAL:
        return literal(data)
    while name in taken_names:
        name += "_0"
    attrs = {"filter_rank": data.ndim - 2} if permutation else {}
    return constant(name, data.copy(), role, **attrs)


def _preprocessed_inputs(file: File, operators: list[Operator]) -> set[Tensor]:
    """Return the model's inputs, and what is made of them by views and by arithmetic with constants alone."""
    tensors = set(file.subgraphs[0].inputs)
    for operator in operators:
        computed = [x for x in operator.inputs if x and x.data is None]
        if operator.kind in (*_ARITHMETIC, *VIEWS) and len(computed) == 1 and computed[0] in tensors:
            tensors.update(operator.outputs)
    return tensors


def _guess_role(slot: InputSlot, x: Tensor, wiring: Wiring, preprocessed: set[Tensor]) -> Role:
    operator = slot.operator
    kind = operator.kind
    data = x.data
    assert data is not None
    if data.dtype != FLOAT or not data.size or not np.isfinite(data).all() or _READS_ONLY_LITERALS.fullmatch(kind):
        return Role.LITERAL
    if kind in _LAYERS:
        if slot.position == data_position(operator) or x.is_variable:
            return Role.LITERAL
        is_zero_bias = slot.position == BIAS_POSITIONS.get(kind) and not data.any()
        return Role.BUFFER if is_zero_bias and _had_no_bias(operator, wiring) else Role.PARAMETER
    is_initial_state = kind in ("WHILE", "IF", "DYNAMIC_UPDATE_SLICE") and not data.any()
    if is_additive_mask(data) or is_initial_state:
        return Role.LITERAL
    if data.size == 1 and not (data.ndim and _VARIABLE_NAME.search(x.name)):
        return Role.LITERAL
    if kind in _ARITHMETIC:
        names = ";".join([x.name, *(y.name for y in operator.outputs)])
        is_vector = data.size == max(data.shape)
        scales_input = is_vector and bool(operator.outputs) and operator.outputs[0] in preprocessed
        if PREPROCESSING_NAME.search(names) or (scales_input and not BATCH_NORM_NAME.search(names)):
            return Role.BUFFER
        if _reads_crop_matrix(operator, wiring):  # The constant converts between the sizes of two images.
            return Role.BUFFER
    return Role.PARAMETER


def _reads_crop_matrix(operator: Operator, wiring: Wiring) -> bool:
    producers = [wiring.producers[x] for x in operator.inputs if x in wiring.producers]
    return any(producer.kind == "custom Landmarks2TransformMatrix" for producer in producers)


def _had_no_bias(layer: Operator, wiring: Wiring) -> bool:
    """Whether the layer's bias is one that the converter added, since the source had its bias elsewhere."""
    is_first_half_of_separable = layer.kind == "DEPTHWISE_CONV_2D" and _SEPARABLE_DEPTHWISE_NAME.search(layer.name)
    return bool(is_first_half_of_separable) or wiring.is_followed_by_bias(layer)


def _find_copies(
    wiring: Wiring, tensors: Mapping[InputSlot, Tensor], roles: Mapping[InputSlot, Role]
) -> dict[InputSlot, int]:
    """Return the inputs that need a copy of a weight which the converter has merged, with the number of that copy."""
    weights = {x: np.asarray(x.data) for slot, x in tensors.items() if roles[slot] is not Role.LITERAL}
    readers = []
    for operator in wiring.operators:
        inputs = [
            None if roles.get(InputSlot(operator, position)) is Role.LITERAL else x
            for position, x in enumerate(operator.inputs)
        ]
        layer = operator
        if operator.kind == "ADD" and operator.inputs[0]:
            layer = wiring.producers.get(operator.inputs[0], operator)
        readers.append(NodeInputs(inputs, layer.inputs))
    return {
        InputSlot(wiring.operators[copy.node_index], copy.position): copy.number
        for copy in find_needed_copies(readers, weights)
    }


def _first_copy_number(main: Subgraph) -> int:
    """Return the number at the end of the first copy's name. Names of weights are stored, so it must not change.

    It is the count of tensors in the graph that MindSpore Lite's converter makes of the file.
    """
    count = len({x for operator in main.operators for x in (*operator.inputs, *operator.outputs) if x})
    producers = {y: operator for operator in main.operators for y in operator.outputs}
    for operator in main.operators:
        sources = [producers[x] for x in operator.inputs if x in producers]
        if operator.kind == "GATHER":
            count += 1  # Its axis is a tensor there.
        if "CONV_2D" in operator.kind and any(source.kind == "PAD" for source in sources):
            count -= 2  # The padding is a part of the convolution there.
        if operator.kind == "MUL" and any(
            source.kind == "LOGISTIC" and source.inputs[0] in operator.inputs for source in sources
        ):
            count -= 1  # A swish is one operator there.
    return count


def find_frozen_parameters(constants: Mapping[InputSlot, Value], *, quantized: bool) -> frozenset[str]:
    """Return the names of the parameters that train only if the user asks for them."""
    parameters = {x.name: np.asarray(x.data) for x in constants.values() if x.role is Role.PARAMETER}
    biases = []
    for (operator, position), bias in constants.items():
        weights = constants.get(InputSlot(operator, 1))
        if weights and BIAS_POSITIONS.get(operator.kind) == position:
            biases.append((weights.name, bias.name))
    return frozen_by_default(parameters, quantized=quantized, biases=biases)


def mark_padding_rows(constants: Mapping[InputSlot, Value]) -> None:
    """Set `padding_row` on each operator that looks up rows of an embedding table."""
    for (operator, position), table in constants.items():
        looks_up_rows = _TABLE_POSITIONS.get(operator.kind) == position and not operator.options.get("axis")
        if looks_up_rows and table.role is Role.PARAMETER:
            operator.padding_row = find_padding_row(np.asarray(table.data), operator.name)


def filters_in_kernel_layout(operator: Operator, filters: Value) -> Value:
    """Constant filters have that layout already. Those that the model computes still have the file's."""
    tensor = operator.inputs[1]
    is_constant = tensor is not None and tensor.data is not None
    return filters if is_constant else ops.permute(filters, _FILTER_PERMUTATIONS[operator.kind])
