"""A Program as a C file and its header. Of names, only ASCII letters and digits get into them as they are."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mslite_train.compiler.backends.c import fixed_point
from mslite_train.compiler.backends.c.arena import Block, blocks_of, placed
from mslite_train.compiler.backends.c.kernels import VIEW
from mslite_train.compiler.backends.c.text import TYPES, block, loop, number
from mslite_train.compiler.backends.program import Program, Tensor, constants_once, unique_names
from mslite_train.compiler.ir import require
from mslite_train.formats.msfile.manifest import Manifest, Metadata
from mslite_train.limits import MAX_C_NUMBERS

BANNER = "/* Written by mslite-train. */"
_CALLS = 200  # In one function. Compilers take quadratic time over longer ones.


def _identifier(name: str) -> str:
    return "_".join(re.findall("[A-Za-z0-9]+", name))[:40]


def _string(text: str) -> str:
    data = text.encode(errors="backslashreplace")[:1000]
    return '"' + "".join(chr(n) if re.match(rb"[\w ,.-]", bytes([n])) else f"\\{n:03o}" for n in data) + '"'


class _Writer:
    def __init__(self, program: Program, name: str, metadata: Metadata) -> None:
        self._program, self._blocks, self._file_name = program, blocks_of(program), name
        self._name = re.sub("^(?![A-Za-z])", "net_", _identifier(name)).rstrip("_")
        self._macro, self._int8 = self._name.upper(), any(x.quant_params for x in (*program.inputs, *program.outputs))
        self._ends = {
            x: kind + f"_{at}" * (len(side) > 1)
            for kind, side in (("input", program.inputs), ("output", program.outputs))
            for at, x in enumerate(side)
        }
        constants = (x for x in program.tensors() if x.data is not None)
        self._constants = unique_names((x, f"k_{_identifier(x.name)}".rstrip("_")) for x in constants)
        # The call for real numbers keeps the int8 inputs and outputs in the arena.
        own = self._blocks
        self._copies = {
            x: own[x] if own[x].owner is x else replace(own[x], first=len(program.nodes))
            for x in self._ends
            if x.quant_params
        }
        inner = dict.fromkeys([*(found for found in own.values() if not found.owner), *self._copies.values()])
        self._sizes = {whole: placed([found for found in inner if found.whole == whole]) for whole in (False, True)}
        self._interface = "\n".join(self._macros(metadata))
        self._interface_id = f"{zlib.crc32((self._interface + self._declarations()).encode()):08x}"

    def _in_arena(self, x: Tensor, found: Block) -> str:
        if x.dtype.itemsize == 1:
            return f"({TYPES[x.dtype]} *)arena.reals + {found.start}"
        return f"arena.{'integers' if found.whole else 'reals'} + {found.start // 4}"

    def _pointer(self, x: Tensor) -> str:
        found = self._blocks[x]
        return self._constants.get(found.owner) or self._ends[found.owner] if found.owner else self._in_arena(x, found)

    def _signature(self, name: str, *, real: bool) -> str:
        parameters = (
            f"{'const ' * (x in self._program.inputs)}{'float' if real and x.quant_params else TYPES[x.dtype]} *{label}"
            for x, label in self._ends.items()
        )
        return f"void {name}({', '.join(parameters)})"

    def _macros(self, metadata: Metadata) -> Iterator[str]:
        yield "/* All the RAM that it needs beside the stack. */"
        yield f"#define {self._macro}_ARENA_BYTES {sum(self._sizes.values())}"
        for x, label in self._ends.items():
            macro = f"#define {self._macro}_{label.upper()}"
            yield f"\n/* {label}: {_identifier(x.name)}, of the shape {list(x.shape)} */"
            yield f"{macro}_SIZE {math.prod(x.shape)}"
            if x.quant_params:
                yield f"{macro}_SCALE {number(x.quant_params.scale)}\n{macro}_ZERO_POINT ({x.quant_params.zero_point})"
            if x in self._program.outputs and x.name in metadata.class_names:
                yield f"{macro}_CLASS_NAMES {{{', '.join(map(_string, metadata.class_names[x.name]))}}}"
            if x in self._program.inputs and (metadata.mean or metadata.std):
                yield "/* For an image, pass (pixel / 255 - MEAN) / STD. Each has one number, or one a channel. */"
                yield f"{macro}_MEAN {{{', '.join(f'{value:#.9g}f' for value in metadata.mean or [0])}}}"
                yield f"{macro}_STD {{{', '.join(f'{value:#.9g}f' for value in metadata.std or [1])}}}"

    def _calls(self) -> dict[str, bool]:
        """The functions that callers have, and whether each takes real numbers."""
        name = f"{self._name}_predict"
        return {name: True, f"{name}_int8": False} if self._int8 else {name: True}

    def _declarations(self) -> str:
        calls = ["/* Runs one sample. The arrays must not overlap, and only one call may run at a time. */"]
        calls.append(self._signature(f"{self._name}_predict", real=True) + ";")
        if self._int8:
            calls.append("/* The same, where a real number is SCALE * (its int8 - ZERO_POINT). */")
            calls.append(self._signature(f"{self._name}_predict_int8", real=False) + ";")
        return "\n\n".join(
            ['#ifdef __cplusplus\nextern "C" {\n#endif', "\n".join(calls), "#ifdef __cplusplus\n}\n#endif"]
        )

    def header(self) -> str:
        renames = [
            "/* These names link only with a source file that has the interface above. */",
            f"#define {self._macro}_INTERFACE_ID 0x{self._interface_id}u",
            *(f"#define {name} {name}_{self._interface_id}" for name in self._calls()),
        ]
        parts = [
            f"{BANNER}\n#ifndef {self._macro}_MODEL_H\n#define {self._macro}_MODEL_H",
            "#include <stdint.h>",
            self._interface,
            "\n".join(renames),
            self._declarations(),
            "#endif\n",
        ]
        return "\n\n".join(parts)

    def _header_check(self) -> list[str]:
        """Headers of earlier releases call the plain names, so the source looks at the one beside it."""
        if not re.fullmatch(r"[\w +.,()-]+", self._file_name):  # Other text cannot be quoted in an #include.
            return []
        header, guard, interface_id = f'"{self._file_name}.h"', f"{self._macro}_MODEL_H", f"{self._macro}_INTERFACE_ID"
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

    def _plain_names(self) -> Iterator[str]:
        yield "\n".join(["/* For callers without the header. */", *(f"#undef {name}" for name in self._calls())])
        yield self._declarations()
        arguments = ", ".join(self._ends.values())
        for name, real in self._calls().items():
            yield block(self._signature(name, real=real), f"{name}_{self._interface_id}({arguments});")

    def _data(self) -> Iterator[str]:
        for x, name in self._constants.items():
            assert x.data is not None
            flat, width = x.data.ravel(), 8 if x.dtype.itemsize > 1 else 20
            texts = [*map(number, flat if x.dtype.kind == "f" else flat.tolist())]
            rows = (", ".join(texts[at : at + width]) + "," for at in range(0, len(texts), width))
            yield block(f"static const {TYPES[x.dtype]} {name}[{flat.size}] =", *rows) + ";"
        members = zip(("float reals", "int32_t integers"), self._sizes.values(), strict=True)
        if fields := [f"{member}[{size // 4}];" for member, size in members if size]:
            yield block("static struct", *fields) + " arena;"

    def _steps(self) -> tuple[list[str], list[str]]:
        """The functions, each once, and the calls."""
        functions, calls = dict[tuple[str, str], str](), []
        for node in (node for node in self._program.nodes if node.op != VIEW):
            (y,), inputs = node.outputs, node.inputs[: -1 if node.attrs.get("continues") else None]
            listed = (f"const {TYPES[x.dtype]} *{name}" for x, name in zip(inputs, "abcde", strict=False))
            key = ", ".join([*listed, f"{TYPES[y.dtype]} *y"]), node.op
            name = functions.setdefault(key, f"step_{len(functions) + 1}")
            label = _identifier(node.name)
            calls.append(f"{name}({', '.join(map(self._pointer, (*inputs, y)))});" + f" /* {label} */" * bool(label))
        for y in (y for y in self._program.outputs if self._blocks[y].owner is not y):
            calls.append(loop("i", math.prod(y.shape), f"{self._ends[y]}[i] = {self._pointer(y)}[i];"))
        return [block(f"static void {name}({head})", body) for (head, body), name in functions.items()], calls

    def _function(self, head: str, calls: Sequence[str]) -> str:
        text = "\n".join(calls)
        unread = (f"(void){label};" for label in self._ends.values() if not re.search(rf"[( ]{label}[,)[]", f" {text}"))
        return block(head, *unread, text)

    def _code(self) -> Iterator[str]:
        functions, calls = self._steps()
        yield from functions
        if len(calls) > _CALLS:
            starts, arguments = range(0, len(calls), _CALLS), ", ".join(self._ends.values())
            for at in starts:
                yield self._function(f"static {self._signature(f'from_{at}', real=False)}", calls[at : at + _CALLS])
            calls = [f"from_{at}({arguments});" for at in starts]
        name = f"{self._name}_predict"
        yield self._function(self._signature(name + "_int8" * self._int8, real=False), calls)
        if self._int8:
            yield block(self._signature(name, real=True), *self._through_int8(name))

    def _through_int8(self, name: str) -> Iterator[str]:
        before, after = [], []
        for x, label in self._ends.items():
            if x.quant_params:
                yield f"int8_t *{label}_int8 = {self._in_arena(x, self._copies[x])};"
                if x in self._program.inputs:
                    before.append(
                        loop(
                            "i",
                            math.prod(x.shape),
                            f"{label}_int8[i] = {fixed_point.whole_of(f'{label}[i]', x.quant_params)};",
                        )
                    )
                else:
                    after.append(
                        loop(
                            "i",
                            math.prod(x.shape),
                            f"{label}[i] = {fixed_point.real_of(f'{label}_int8[i]', x.quant_params)};",
                        )
                    )
        arguments = (label + "_int8" * bool(x.quant_params) for x, label in self._ends.items())
        yield from (*before, f"{name}_int8({', '.join(arguments)});", *after)

    def source(self) -> str:
        code = "\n\n".join(self._code())
        helpers = (text for name, text in fixed_point.HELPERS.items() if f"{name}(" in code)
        parts = ["\n#include <math.h>", *self._header_check(), *self._data(), *helpers, code, *self._plain_names()]
        return "\n\n".join(parts) + "\n"


def write(program: Program, trained: Manifest, name: str) -> list[bytes]:
    """The source begins with the header's text, and so compiles under any file name."""
    program = constants_once(program)
    count = sum(x.data.size for x in program.tensors() if x.data is not None)
    require(count <= MAX_C_NUMBERS, f"its constants have {count} numbers, and the limit for C is {MAX_C_NUMBERS}")
    writer = _Writer(program, name, trained.metadata)
    header = writer.header()
    return [(header + writer.source()).encode(), header.encode()]
