"""Finds the variables in which a .tflite file keeps state between its calls.

A variable that only the subgraph of CALL_ONCE assigns is a weight. Any other becomes an input and an output of the
graph, as `passes/state.py` describes. So does the variable tensor in which an SVDF operator remembers its inputs.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

from mslite_train.compiler.frontends.tflite.file import File, Operator
from mslite_train.compiler.frontends.tflite.tensors import Tensor
from mslite_train.compiler.ir import DType, Shape

Handle: TypeAlias = tuple[object, ...]  # A variable's container and its name, or its tensor.
SVDF_MEMORY_POSITION = 4


class StateVariable(NamedTuple):
    input_name: str
    output_name: str
    shape: Shape
    dtype: DType


def handle_of(op: Operator) -> Handle:
    """Return the result of a VAR_HANDLE operator."""
    return tuple(op.options.values())


def memory_handle_of(svdf: Operator) -> Handle:
    return (svdf.inputs[SVDF_MEMORY_POSITION],)


def find_state_variables(file: File) -> dict[Handle, StateVariable]:
    operators = [op for subgraph in file.subgraphs for op in subgraph.operators]
    handles: dict[Tensor | None, Handle] = {op.outputs[0]: handle_of(op) for op in operators if op.kind == "VAR_HANDLE"}
    main = file.subgraphs[0]
    prefix = "state"
    while any(x.name.removeprefix("next_").startswith(f"{prefix}_") for x in (*main.inputs, *main.outputs)):
        prefix = f"variable_{prefix}"
    variables: dict[Handle, StateVariable] = {}
    for index in _subgraphs_of_a_call(file):
        for op in file.subgraphs[index].operators:
            if op.kind == "SVDF":
                handle, value = memory_handle_of(op), op.inputs[SVDF_MEMORY_POSITION]
            elif op.kind == "ASSIGN_VARIABLE":
                handle, value = handles.get(op.inputs[0], ()), op.inputs[1]
            else:
                continue
            # The importer refuses to assign any variable that is left out here.
            if not (handle and value and value.dtype) or handle in variables:
                continue
            name = f"{prefix}_{len(variables)}"
            variables[handle] = StateVariable(name, f"next_{name}", value.shape, value.dtype)
    return variables


def _subgraphs_of_a_call(file: File) -> list[int]:
    """Return the model's subgraph with its loops and branches. Those of other signatures may assign variables too."""
    indices = [0]
    for index in indices:
        for op in file.subgraphs[index].operators:
            if op.kind in ("WHILE", "IF"):
                indices += [other for other in op.options.values() if other not in indices]
    return indices
