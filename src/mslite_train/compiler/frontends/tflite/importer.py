"""Builds the compiler's graph from the operators of a .tflite file.

Loops are unrolled during the import, so their conditions must not depend on the data. Most results are values, but a
tensor list is a dict of them, and the handle of a variable is a tuple that names it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends import quantized_ranges
from mslite_train.compiler.frontends.branches import select_branch
from mslite_train.compiler.frontends.common import MAX_CREATED_VALUES, count_created_values
from mslite_train.compiler.frontends.source import reporting_damage
from mslite_train.compiler.frontends.tflite import fourier, layers, mediapipe, movement
from mslite_train.compiler.frontends.tflite.file import File, Operator, Subgraph
from mslite_train.compiler.frontends.tflite.parameters import InputSlot
from mslite_train.compiler.frontends.tflite.tensors import Tensor
from mslite_train.compiler.frontends.tflite.variables import SVDF_MEMORY_POSITION, Handle, handle_of, memory_handle_of
from mslite_train.compiler.ir import FLOAT, Value, evaluate, literal, require, scope
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_NODES

RULES = layers.RULES | movement.RULES | mediapipe.RULES | fourier.RULES
CONTROL = ("WHILE", "IF", "CALL_ONCE", "VAR_HANDLE", "ASSIGN_VARIABLE", "READ_VARIABLE")  # These have no rules.
_MAX_DEPTH = 32
_UNSUPPORTED_USE = "it is damaged, or is used in a way that is not supported"
# Their kernels copy the integers of the first input, and do not look at its scale or at the result's.
_COPY_INTEGERS = (
    "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE", "TILE",
    "BROADCAST_TO", "REVERSE_V2", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "MAX_POOL_2D", "AVERAGE_POOL_2D",
    "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "CAST",
)  # fmt: skip


@contextlib.contextmanager
def reporting_file_damage(clause: str) -> Iterator[None]:
    """Report any exception as a ModelError with that clause, and silence NumPy's warnings about damaged numbers."""
    with reporting_damage(clause), np.errstate(all="ignore"):
        yield


class Importer:
    """The state of one build. `constants` has the value for each input of an operator that reads a constant.

    `state` has an input for each variable that a call assigns: how far the variable is from its first value.
    """

    def __init__(self, file: File, constants: Mapping[InputSlot, Value], state: Mapping[Handle, Value]) -> None:
        self._file = file
        self._constants = constants
        self._first_serial = count_created_values()
        self._visited_operators = 0
        self._state = state
        self._variables = dict(state)
        self._first_values: dict[Handle, Value] = {}  # Of the state's variables that do not start as zeros.
        self._is_initializing = False

    def import_subgraph(
        self, index: int, inputs: Sequence[Any], *, depth: int = 0, outputs: Sequence[Tensor] = ()
    ) -> list[Any]:
        """Return the subgraph's results for those inputs: the given `outputs`, or else all of its own."""
        require(depth < _MAX_DEPTH, f"its loops or branches are nested more than {_MAX_DEPTH} deep")
        subgraph = self._file.subgraphs[index]
        outputs = outputs or subgraph.outputs
        values = dict(zip(subgraph.inputs, inputs, strict=True))
        self._visited_operators += 1 + len(subgraph.operators)  # An endless loop may create no values.
        work = max(self._visited_operators, count_created_values() - self._first_serial)
        require(work < MAX_CREATED_VALUES, f"it unfolds to more than {MAX_NODES} nodes")

        rules = RULES
        if len(self._file.subgraphs) > 1:
            rules = RULES | {"RESHAPE": functools.partial(movement.reshape_keeping_batch_axis, in_loop=depth > 0)}
        for op in _needed_operators(subgraph, outputs):
            try:
                with scope(op.name or op.kind), reporting_file_damage(_UNSUPPORTED_USE):
                    operands = [self._operand(op, position, values) for position in range(len(op.inputs))]
                    if op.kind == "SVDF":
                        operands[SVDF_MEMORY_POSITION] = self._advance_memory(op, *operands[:2])
                    if op.kind in CONTROL:
                        results = self._import_control(op, operands, depth + 1)
                    else:
                        results = _apply_rule(rules, op, operands)
            except ModelError as error:
                raise ModelError(f"at its {op}, {error}") from None
            for tensor, y in zip(op.outputs, results, strict=True):
                values[tensor] = y
                if isinstance(y, Value) and y.op and not depth and not y.name:
                    y.name = tensor.name
        results = [_value_of(tensor, values) for tensor in outputs]
        require(not any(isinstance(y, fourier.Complex) for y in results), "it has an output of complex numbers")
        return results

    def _operand(self, op: Operator, position: int, values: Mapping[Tensor, Any]) -> Any:
        tensor = op.inputs[position]
        if tensor is None:
            return None
        if constant := self._constants.get(InputSlot(op, position)):
            return constant
        return _value_of(tensor, values)

    def _advance_memory(self, svdf: Operator, x: Value, feature_weights: Value) -> Value:
        handle = memory_handle_of(svdf)
        self._variables[handle] = layers.next_svdf_memory(svdf, x, feature_weights, self._variables[handle])
        return self._variables[handle]

    def _import_control(self, op: Operator, inputs: list[Any], depth: int) -> list[Any]:
        if op.kind == "WHILE":
            state = inputs
            while _continues(self.import_subgraph(op.options["condition"], state, depth=depth)[0]):
                state = self.import_subgraph(op.options["body"], state, depth=depth)
            return state
        if op.kind == "IF":
            return self._import_if(op, inputs[0], inputs[1:], depth)
        if op.kind == "CALL_ONCE":  # Its subgraph gives the variables their first values.
            self._is_initializing = True
            self.import_subgraph(op.options["body"], [], depth=depth)
            self._is_initializing = False
            return []
        if op.kind == "VAR_HANDLE":
            return [handle_of(op)]
        if op.kind == "ASSIGN_VARIABLE":
            self._assign(*inputs)
            return []
        return [self._variables[inputs[0]]]

    def _assign(self, handle: Handle, value: Value) -> None:
        if handle not in self._state:
            require(self._is_initializing, "it assigns a variable that a loop or a branch gets from outside")
        elif self._is_initializing:
            (first_value,) = evaluate([value], {})
            value = self._state[handle]
            if first_value.any():
                self._first_values[handle] = literal(first_value)
                value += self._first_values[handle]
        self._variables[handle] = value

    def next_state(self, handle: Handle) -> Value:
        """Return what the state's input has to be in the next call, once the model is imported."""
        value = self._variables[handle]
        return value - self._first_values[handle] if handle in self._first_values else value

    def _import_if(self, op: Operator, condition: Value, inputs: list[Any], depth: int) -> list[Any]:
        if not condition.depends_on_inputs:
            return self.import_subgraph(op.options["yes" if _is_true(condition) else "no"], inputs, depth=depth)
        variables = dict(self._variables)
        results = select_branch(
            condition,
            lambda: self.import_subgraph(op.options["yes"], inputs, depth=depth),
            lambda: self.import_subgraph(op.options["no"], inputs, depth=depth),
        )
        require(self._variables == variables, "its condition depends on the data, and a branch assigns a variable")
        return results


def _is_true(condition: Value) -> bool:
    return bool(layers.constant_list(condition)[0])


def _continues(condition: Value) -> bool:
    """Whether a loop takes another step. It is unrolled, so the dimensions that count its steps become static."""
    return _is_true(literal(evaluate([condition], {})[0]) if condition.is_size_constant else condition)


def _needed_operators(subgraph: Subgraph, outputs: Sequence[Tensor]) -> list[Operator]:
    """Return the operators that those outputs need, and those that have no outputs and so run for their effect."""
    needed_tensors = set[Tensor | None](outputs)
    needed = []
    for operator in reversed(subgraph.operators):
        if not operator.outputs or needed_tensors.intersection(operator.outputs):
            needed_tensors.update(operator.inputs)
            needed.append(operator)
    return needed[::-1]


def _value_of(tensor: Tensor, values: Mapping[Tensor, Any]) -> Any:
    if tensor in values:
        return values[tensor]
    if tensor.data is not None:
        return literal(tensor.data)
    # A variable tensor is the state of a recurrent layer, which starts as zeros.
    require(tensor.is_variable or 0 in tensor.shape, f"nothing computes {tensor.name!r}")
    return literal(np.broadcast_to(np.zeros((), tensor.dtype), tensor.shape))


def _apply_rule(rules: Mapping[str, layers.Rule], op: Operator, inputs: Sequence[Any]) -> list[Any]:
    """Return the operator's results, with its fused activation, and clipped to their ranges if they were quantized."""
    require(op.kind in rules, "the operator is not supported. If the model is from Keras, start from its .keras file")
    if any(isinstance(x, fourier.Complex) for x in inputs) and op.kind not in fourier.RULES:
        require(op.kind in fourier.MOVES_COMPLEX_NUMBERS, "the operator is not supported for complex numbers")
        return [fourier.Complex(*(_apply_rule(rules, op, [part, *inputs[1:]])[0] for part in inputs[0]))]
    if op.kind in _COPY_INTEGERS:
        inputs = [_rescale_to_result(op, inputs[0]), *inputs[1:]]
    result = rules[op.kind](op, *inputs)
    if isinstance(result, Value):
        results = [layers.ACTIVATIONS[op.options.get("activation", layers.NO_ACTIVATION)](result)]
    else:
        results = list(result)
    for position, (tensor, y) in enumerate(zip(op.outputs, results, strict=True)):
        require(not isinstance(y, Value) or all(size >= 0 for size in y.shape), "it has a negative size")
        params = tensor.quantized
        if params and (y.depends_on_inputs or op.kind == "QUANTIZE"):
            results[position] = quantized_ranges.as_quantized(y, params.dtype, params.scale, params.zero)
    return results


def _rescale_to_result(op: Operator, x: Value) -> Value:
    """Return the floats that the integers of the operator's first input stand for once they are in its result."""
    source = op.inputs[0]
    target = op.outputs[0]
    if not (source and source.scale_count == 1 and source.quantized and (target.quantized or op.kind == "CAST")):
        return x
    written = source.quantized
    read = target.quantized or replace(written, scale=1.0, zero=0)  # A cast gives the integers themselves.
    if not written.scale or (written.scale, written.zero) == (read.scale, read.zero):
        return x
    factor, shift = quantized_ranges.rescaling(written, read)
    y = x * factor + shift
    return y if target.dtype == FLOAT else ops.rint(y)
