"""The struct in which a streaming C export has its state, and the functions that reset it and take a step.

A step calls the export's `predict` function, which has a pointer for each tensor of the state and of the next state.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from mslite_train.compiler.backends.c.text import TYPES, block, loop
from mslite_train.compiler.backends.program import Program, Tensor


class Function(NamedTuple):
    """A public C function."""

    name: str
    comment: str
    head: str
    arguments: str  # The names of its parameters, with which a wrapper calls it.
    body: list[str]


def state_labels(program: Program) -> dict[Tensor, str]:
    """Name the parameters of `predict` that are state. Those that it reads are also the members of the struct."""
    labels = {}
    for prefix, tensors in (("state", program.inputs), ("next_state", program.outputs)):
        for position, x in enumerate(tensors[len(tensors) - (program.state_count or 0) :]):
            labels[x] = f"{prefix}_{position}"
    return labels


class StateStruct:
    """`prefix` begins the export's C names, and `parameters` names each parameter of `predict`, in their order."""

    def __init__(self, program: Program, prefix: str, parameters: Mapping[Tensor, str]) -> None:
        self._program = program
        self._prefix = prefix
        self._type = f"{prefix}_state"
        self._parameters = parameters
        self._labels = state_labels(program)
        self._members = {x: label for x, label in self._labels.items() if x in program.inputs}

    @property
    def size_in_bytes(self) -> int:
        """An upper bound, in which each member is padded to four bytes."""
        return max(sum(4 * math.ceil(math.prod(x.shape) * x.dtype.itemsize / 4) for x in self._members), 4)

    def typedef(self) -> str:
        members = [f"{TYPES[x.dtype]} {label}[{math.prod(x.shape)}];" for x, label in self._members.items()]
        struct = block(f"typedef struct {self._type}", *members or ["float unused;"])
        guard = f"{self._type.upper()}_DEFINED"  # The source repeats the header, and then includes it to check it.
        comment = "/* What the model keeps of the earlier frames of one stream. */"
        return f"#ifndef {guard}\n#define {guard}\n{comment}\n{struct} {self._type};\n#endif"

    def scratch(self) -> str:
        """Return the definition of the struct that a step writes, since `predict` must not overwrite what it reads."""
        return f"static {self._type} next_state;" if self._members else ""

    def functions(self, *, has_int8_interface: bool) -> list[Function]:
        name = f"{self._prefix}_reset"
        zeros = [loop("i", math.prod(x.shape), f"state->{label}[i] = 0;") for x, label in self._members.items()]
        head = f"void {name}({self._type} *state)"
        functions = [Function(name, "Starts a stream.", head, "state", zeros or ["state->unused = 0;"])]
        functions.append(self._step("", "Takes the next frames, and gives their outputs. A failure keeps the state."))
        if has_int8_interface:
            functions.append(self._step("_int8", "The same, for quantized inputs and outputs."))
        return functions

    def _step(self, suffix: str, comment: str) -> Function:
        parameters = [f"{self._type} *state"]
        own_labels = ["state"]
        arguments = []
        for x, label in self._parameters.items():
            if x in self._labels:
                struct = "state->" if x in self._members else "next_state."
                arguments.append(struct + label.removeprefix("next_"))
                continue
            c_type = "float" if x.quant_params and not suffix else TYPES[x.dtype]
            parameters.append(f"{'const ' if x in self._program.inputs else ''}{c_type} *{label}")
            own_labels.append(label)
            arguments.append(label)
        body = [f"const int status = {self._prefix}_predict{suffix}({', '.join(arguments)});"]
        body.append(block("if (!status)", "*state = next_state;") if self._members else "(void)state;")
        body.append("return status;")
        name = f"{self._prefix}_step{suffix}"
        return Function(name, comment, f"int {name}({', '.join(parameters)})", ", ".join(own_labels), body)
