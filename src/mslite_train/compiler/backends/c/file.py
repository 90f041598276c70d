"""Assembles a `Program`, whose nodes are pieces of C, into a source file and its header.

The source has the constants, one static arena for the intermediate tensors, a function for each distinct node, and
`<name>_predict`, which calls those in order. Of the model's names, only ASCII letters and digits get in as they are.
"""

from __future__ import annotations

import itertools
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from mslite_train.compiler.backends.c import fixed_point, int8, spectrograms, status
from mslite_train.compiler.backends.c.arena import Block, assign_blocks, place_blocks
from mslite_train.compiler.backends.c.kernels import VIEW
from mslite_train.compiler.backends.c.loops import END_FOR, FOR, with_for_nodes
from mslite_train.compiler.backends.c.ports import RAW_PIXELS
from mslite_train.compiler.backends.c.state import Function, StateStruct, state_labels
from mslite_train.compiler.backends.c.text import TYPES, array_rows, block, loop, number
from mslite_train.compiler.backends.program import Node, Program, Tensor, merge_equal_constants, unique_names
from mslite_train.compiler.ir import FLOAT, INT, DType, require
from mslite_train.formats.msfile.manifest import Manifest, Metadata
from mslite_train.limits import MAX_C_CONSTANT_ELEMENTS
from mslite_train.system import lazy

BANNER = "/* Written by mslite-train. */"
_MAX_CALLS = 200  # In one function. Compilers take quadratic time over longer ones.

# The arrays of the arena, by their types.
_POOLS: dict[DType, str] = {FLOAT: "reals", INT: "integers", np.dtype(np.int16): "shorts"}


def _identifier(name: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", name))[:40]


def _string(text: str) -> str:
    """Return a C string literal, with an octal escape for each byte that is not plainly safe."""
    data = text.encode(errors="backslashreplace")[:1000]
    characters = (chr(byte) if re.match(rb"[\w ,.-]", bytes([byte])) else f"\\{byte:03o}" for byte in data)
    return '"' + "".join(characters) + '"'


def _parameter_names(program: Program) -> dict[Tensor, str]:
    """Name the parameters of the public C functions, which are the model's inputs and outputs."""
    names = {}
    state = state_labels(program)
    for kind, tensors in (("input", program.inputs), ("output", program.outputs)):
        has_several = sum(x not in state for x in tensors) > 1
        for position, x in enumerate(tensors):
            names[x] = state.get(x) or (f"{kind}_{position}" if has_several else kind)
    return names


class _Writer:
    """`header` and `source` return the two files' text. `name` is the file's name without its suffix."""

    def __init__(self, program: Program, name: str, metadata: Metadata) -> None:
        self._program = program
        self._blocks = assign_blocks(program)
        self._file_name = name
        self._prefix = re.sub("^(?![A-Za-z])", "net_", _identifier(name)).rstrip("_")
        self._macro_prefix = self._prefix.upper()
        self._parameters = _parameter_names(program)
        self._has_int8_interface = any(x.quant_params for x in self._parameters)
        self._state = None if program.state_count is None else StateStruct(program, self._prefix, self._parameters)
        self._state_functions: list[Function] = []
        if self._state:
            self._state_functions = self._state.functions(has_int8_interface=self._has_int8_interface)
        constants = (x for x in program.tensors() if x.data is not None)
        self._constants = unique_names((x, f"k_{_identifier(x.name).rstrip('_') or 'table'}") for x in constants)
        # The entry point for floats keeps the int8 inputs and outputs in the arena.
        self._int8_blocks: dict[Tensor, Block] = {}
        for x in self._parameters:
            if x.quant_params:
                memory = self._blocks[x]
                if memory.owner is not x:
                    # An output that is a view of another tensor is copied after the last node, to a block of its own.
                    memory = replace(memory, first=len(program.nodes))
                self._int8_blocks[x] = memory
        intermediates = [memory for memory in self._blocks.values() if not memory.owner]
        in_arena = dict.fromkeys([*intermediates, *self._int8_blocks.values()])
        self._pool_bytes = {pool: place_blocks([each for each in in_arena if each.pool == pool]) for pool in _POOLS}
        self.arena_bytes = sum(self._pool_bytes.values()) + (self._state.size_in_bytes if self._state else 0)
        self._macro_text = "\n".join(self._macros(metadata))
        # This checksum goes into the functions' names, so that a header from another export does not link.
        self._interface_id = f"{zlib.crc32((self._macro_text + self._declarations()).encode()):08x}"

    def _in_arena(self, x: Tensor, memory: Block) -> str:
        """Return a pointer into the arena. Tensors of single bytes lie among the floats, which C allows."""
        if x.dtype.itemsize == 1:
            return f"({TYPES[x.dtype]} *)arena.reals + {memory.offset}"
        return f"arena.{_POOLS[memory.pool]} + {memory.offset // x.dtype.itemsize}"

    def _pointer(self, x: Tensor) -> str:
        memory = self._blocks[x]
        if not memory.owner:
            return self._in_arena(x, memory)
        return self._constants.get(memory.owner) or self._parameters[memory.owner]

    def _signature(self, name: str, *, takes_floats: bool, result: str = "int") -> str:
        parameters = []
        for x, label in self._parameters.items():
            qualifier = "const " if x in self._program.inputs else ""
            c_type = "float" if takes_floats and x.quant_params else TYPES[x.dtype]
            parameters.append(f"{qualifier}{c_type} *{label}")
        return f"{result} {name}({', '.join(parameters)})"

    def _macros(self, metadata: Metadata) -> Iterator[str]:
        yield "/* All the RAM that it needs beside the stack. */"
        yield f"#define {self._macro_prefix}_ARENA_BYTES {self.arena_bytes}"
        yield from status.macros(self._macro_prefix)
        state = state_labels(self._program)
        for x, label in self._parameters.items():
            macro = f"#define {self._macro_prefix}_{label.upper()}"
            yield f"\n/* {label}: {_identifier(x.name)}, of the shape {list(x.shape)} */"
            yield f"{macro}_SIZE {math.prod(x.shape)}"
            if x.quant_params:
                yield f"{macro}_SCALE {number(x.quant_params.scale)}\n{macro}_ZERO_POINT ({x.quant_params.zero_point})"
            if x in self._program.outputs and x.name in metadata.class_names:
                yield f"{macro}_CLASS_NAMES {{{', '.join(map(_string, metadata.class_names[x.name]))}}}"
            if x in self._program.inputs and x not in state and metadata.columns:
                yield f"{macro}_COLUMN_NAMES {{{', '.join(map(_string, metadata.columns))}}}"
            if x in self._program.inputs and x not in state and metadata.sample_rate:
                yield f"/* Pass one channel of sound, from -1 to 1. */\n{macro}_SAMPLE_RATE {metadata.sample_rate}"
            if x in self._program.outputs and x not in state and metadata.threshold is not None:
                yield "/* A score above this is an anomaly. */"
                yield f"#define {self._macro_prefix}_THRESHOLD {number(float(metadata.threshold))}"
            if x.backend_data == RAW_PIXELS:
                yield "/* Pass an image's pixels as they are, from 0 to 255. */"
            elif x in self._program.inputs and x not in state and (metadata.mean or set(metadata.std) - {1}):
                yield "/* For an image, pass (pixel / 255 - MEAN) / STD. Each has one number, or one a channel. */"
                yield f"{macro}_MEAN {{{', '.join(f'{value:#.9g}f' for value in metadata.mean or [0])}}}"
                yield f"{macro}_STD {{{', '.join(f'{value:#.9g}f' for value in metadata.std or [1])}}}"

    def _entry_points(self) -> dict[str, bool]:
        """Return the name of each public function, and whether it takes floats."""
        name = f"{self._prefix}_predict"
        return {name: True, f"{name}_int8": False} if self._has_int8_interface else {name: True}

    def _public_names(self) -> list[str]:
        return [*self._entry_points(), *(function.name for function in self._state_functions)]

    def _declarations(self) -> str:
        calls = ["/* Runs one sample. The arrays must not overlap, and only one call may run at a time. */"]
        calls.append(self._signature(f"{self._prefix}_predict", takes_floats=True) + ";")
        if self._has_int8_interface:
            calls.append("/* The same, where a real number is SCALE * (its int8 - ZERO_POINT). */")
            calls.append(self._signature(f"{self._prefix}_predict_int8", takes_floats=False) + ";")
        calls += [f"/* {function.comment} */\n{function.head};" for function in self._state_functions]
        return "\n\n".join(
            ['#ifdef __cplusplus\nextern "C" {\n#endif', "\n".join(calls), "#ifdef __cplusplus\n}\n#endif"]
        )

    def header(self) -> str:
        renames = [
            "/* These names link only with a source file that has the interface above. */",
            f"#define {self._macro_prefix}_INTERFACE_ID 0x{self._interface_id}u",
            *(f"#define {name} {name}_{self._interface_id}" for name in self._public_names()),
        ]
        parts = [
            f"{BANNER}\n#ifndef {self._macro_prefix}_MODEL_H\n#define {self._macro_prefix}_MODEL_H",
            "#include <stdint.h>",
            self._macro_text,
            *([self._state.typedef()] if self._state else []),
            "\n".join(renames),
            self._declarations(),
            "#endif\n",
        ]
        return "\n\n".join(parts)

    def _header_check(self) -> list[str]:
        """Make the source check the header beside it, since earlier releases' headers have no checksum."""
        if not re.fullmatch(r"[\w +.,()-]+", self._file_name):  # Other text cannot be quoted in an #include.
            return []
        header = f'"{self._file_name}.h"'
        guard = f"{self._macro_prefix}_MODEL_H"
        interface_id = f"{self._macro_prefix}_INTERFACE_ID"
        lines = [
            "#if defined(__has_include) && defined(__INCLUDE_LEVEL__)",
            f"#if __INCLUDE_LEVEL__ == 0 && __has_include({header})",  # Saved as a header, it would include itself.
            f"#undef {guard}",
            f"#undef {interface_id}",
            f"#include {header}",
            f"#if defined({guard}) && {interface_id} != 0x{self._interface_id}u",
            '#error "The header is from another export than this file. Export again, or copy both files."',
            *["#endif"] * 3,
        ]
        return ["\n".join(lines)]

    def _unsuffixed_entry_points(self) -> Iterator[str]:
        yield "\n".join(["/* For callers without the header. */", *(f"#undef {name}" for name in self._public_names())])
        yield self._declarations()
        arguments = ", ".join(self._parameters.values())
        for name, takes_floats in self._entry_points().items():
            call = f"return {name}_{self._interface_id}({arguments});"
            yield block(self._signature(name, takes_floats=takes_floats), call)
        for function in self._state_functions:
            call = f"{function.name}_{self._interface_id}({function.arguments});"
            yield block(function.head, call if function.head.startswith("void") else f"return {call}")

    def _constant_definitions(self) -> Iterator[str]:
        for x, name in self._constants.items():
            yield f"static const {TYPES[x.dtype]} {name}[{math.prod(x.shape)}] = {{\n"
            assert x.data is not None
            for rows in lazy.blocks(x.data):
                yield from array_rows(rows)
            yield "};\n\n"

    def _arena(self) -> list[str]:
        sizes = self._pool_bytes.items()
        fields = [f"{TYPES[pool]} {_POOLS[pool]}[{size // pool.itemsize}];" for pool, size in sizes if size]
        return [block("static struct", *fields) + " arena;"] if fields else []

    def _call(self, node: Node, functions: dict[tuple[str, str], str]) -> str:
        """Return the call of the node's function. `functions` has a name for each parameter list and body."""
        # The last input of a node that continues to fill a tensor, as in a concatenation, is its result's memory.
        inputs = node.inputs[:-1] if node.attrs.get("continues") else node.inputs
        parameters = [f"const {TYPES[x.dtype]} *{name}" for x, name in zip(inputs, "abcde", strict=False)]
        parameters += [f"{TYPES[y.dtype]} *{name}" for y, name in zip(node.outputs, ("y", "scratch"), strict=False)]
        body = node.op  # C statements, which call the inputs a, b, c and so on, and the result y.
        name = functions.setdefault((", ".join(parameters), body), f"step_{len(functions) + 1}")
        pointers = [self._pointer(x) for x in (*inputs, *node.outputs)]
        for position, stride in enumerate(node.attrs.get("time_strides", ())):
            if stride:
                pointers[position] += f" + t * {stride}"
        call = f"{name}({', '.join(pointers)});"
        label = _identifier(node.name)
        return f"{call} /* {label} */" if label else call

    def _step_functions(self) -> tuple[list[str], list[str]]:
        """Return the definitions of the nodes' functions, and the calls in order. Nodes with equal code share one.

        A loop with the calls in it counts as one call.
        """
        functions: dict[tuple[str, str], str] = {}
        calls: list[str] = []
        loop_start = 0
        for node in self._program.nodes:
            if node.op == FOR:
                loop_start = len(calls)
                calls.append(node.attrs["head"])
            elif node.op == END_FOR:
                calls[loop_start:] = [block(*calls[loop_start:])]
            elif node.op != VIEW:
                calls.append(self._call(node, functions))
        for y in self._program.outputs:  # Copy the outputs that are views of other tensors.
            if self._blocks[y].owner is y:
                continue
            calls.append(loop("i", math.prod(y.shape), f"{self._parameters[y]}[i] = {self._pointer(y)}[i];"))
        definitions = [
            block(f"{'LAYER' if int8.files_for(body) else 'static'} void {name}({head})", body)
            for (head, body), name in functions.items()
        ]
        return definitions, calls

    def _function(self, head: str, calls: Sequence[str]) -> str:
        """Return a function that makes those calls. Unused parameters are cast to void, to avoid warnings."""
        text = "\n".join(calls)
        unread = (
            f"(void){label};"
            for label in self._parameters.values()
            if not re.search(rf"[( ]{label}([,)[]| \+)", f" {text}")
        )
        return block(head, *unread, text)

    def _code(self) -> Iterator[str]:
        functions, calls = self._step_functions()
        checks = list(status.input_checks(self._parameters, self._program.backend_data or {}))
        can_fail = any(status.FLAG in text for text in (*functions, *checks))
        if can_fail:
            yield status.FLAG_DEFINITION
        yield from functions
        if len(calls) > _MAX_CALLS:
            starts = range(0, len(calls), _MAX_CALLS)
            arguments = ", ".join(self._parameters.values())
            for position in starts:
                signature = self._signature(f"from_{position}", takes_floats=False, result="void")
                yield self._function(f"static {signature}", calls[position : position + _MAX_CALLS])
            calls = [f"from_{position}({arguments});" for position in starts]
        calls = (
            [f"{status.FLAG} = 0;", *checks, *calls, f"return {status.FLAG};"] if can_fail else [*calls, "return 0;"]
        )
        name = f"{self._prefix}_predict"
        yield self._function(
            self._signature(f"{name}_int8" if self._has_int8_interface else name, takes_floats=False), calls
        )
        if self._has_int8_interface:
            yield block(self._signature(name, takes_floats=True), *self._float_entry_body(name))
        if self._state:
            yield self._state.scratch()
            yield from (block(function.head, *function.body) for function in self._state_functions)

    def _float_entry_body(self, name: str) -> list[str]:
        """Return the statements that quantize the inputs, call the int8 function, and dequantize the outputs."""
        pointers, before, after, arguments = [], [], [], []
        for x, label in self._parameters.items():
            if not x.quant_params:
                arguments.append(label)
                continue
            int8 = f"{label}_int8"
            arguments.append(int8)
            pointers.append(f"int8_t *{int8} = {self._in_arena(x, self._int8_blocks[x])};")
            size = math.prod(x.shape)
            if x in self._program.inputs:
                before.append(loop("i", size, f"{int8}[i] = {fixed_point.quantized(f'{label}[i]', x.quant_params)};"))
            else:
                after.append(loop("i", size, f"{label}[i] = {fixed_point.dequantized(f'{int8}[i]', x.quant_params)};"))
        return [
            *pointers,
            *before,
            f"const int status = {name}_int8({', '.join(arguments)});",
            *after,
            "return status;",
        ]

    def source(self) -> Iterator[str]:
        """Return the text in pieces. That of the constants, which is most of it, is made only as it is asked for."""
        code = "\n\n".join(self._code())
        kernels = [int8.read_file(name) for name in int8.files_for(code)] + spectrograms.helpers_for(code)
        callers = "".join([code, *kernels])
        helpers = (text for name, text in fixed_point.HELPERS.items() if re.search(rf"\b{name}\(", callers))
        before = "\n\n".join(["\n#include <math.h>", *self._header_check(), ""])
        after = "\n\n".join([*self._arena(), *helpers, *kernels, code, *self._unsuffixed_entry_points()])
        return itertools.chain([self.header(), before], self._constant_definitions(), [after, "\n"])


def memory_of(program: Program) -> tuple[int, int]:
    """Return the bytes of the constants, which go into flash beside the code, and those of the arena."""
    program = merge_equal_constants(with_for_nodes(program))
    constant_bytes = sum(x.data.size * x.dtype.itemsize for x in program.tensors() if x.data is not None)
    return constant_bytes, _Writer(program, "net", Metadata()).arena_bytes


def write(program: Program, trained: Manifest, name: str) -> list[Iterable[bytes]]:
    """Return the source and the header. The source repeats the header, so that it compiles under any file name."""
    program = merge_equal_constants(with_for_nodes(program))
    count = sum(x.data.size for x in program.tensors() if x.data is not None)
    require(
        count <= MAX_C_CONSTANT_ELEMENTS,
        f"its constants have {count} numbers, and the limit for C is {MAX_C_CONSTANT_ELEMENTS}",
    )
    writer = _Writer(program, name, trained.metadata)
    return [map(str.encode, writer.source()), [writer.header().encode()]]
