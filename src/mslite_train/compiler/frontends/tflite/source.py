"""A .tflite file as a source."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends import ranges
from mslite_train.compiler.frontends.source import Source, reporting_damage
from mslite_train.compiler.frontends.tflite import layers, movement
from mslite_train.compiler.frontends.tflite.file import File, Operator, Subgraph, read
from mslite_train.compiler.frontends.tflite.parameters import (
    BATCH_NORM,
    Place,
    constants_of,
    frozen_of,
    mark_padding_rows,
)
from mslite_train.compiler.frontends.tflite.tensors import Tensor
from mslite_train.compiler.ir import FLOAT, Graph, Role, Shape, Value, literal, require, scope
from mslite_train.compiler.passes import batch
from mslite_train.compiler.passes.masking import with_safe_masks
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_NODES, MAX_RANK

RULES = layers.RULES | movement.RULES
CONTROL = ("WHILE", "IF", "CALL_ONCE", "VAR_HANDLE", "ASSIGN_VARIABLE", "READ_VARIABLE")
_DEEPEST = 32
# Their kernels copy the integers of the first input, and do not look at its scale or at the result's.
_COPYING = (
    "RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE", "TILE",
    "BROADCAST_TO", "REVERSE_V2", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE", "MAX_POOL_2D", "AVERAGE_POOL_2D",
    "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "CAST",
)  # fmt: skip


@contextlib.contextmanager
def _as_damage(what: str) -> Iterator[None]:
    with reporting_damage(what), np.errstate(all="ignore"):
        yield


def _needed(subgraph: Subgraph, outputs: Sequence[Tensor]) -> list[Operator]:
    wanted, found = set[Tensor | None](outputs), []
    for operator in reversed(subgraph.operators):
        if not operator.outputs or wanted.intersection(operator.outputs):
            wanted.update(operator.inputs)
            found.append(operator)
    return found[::-1]


class _Importer:
    def __init__(self, file: File, constants: Mapping[Place, Value]) -> None:
        self._file, self._constants, self._start = file, constants, literal(0).serial
        self._variables: dict[object, Value] = {}
        self._steps, self._initializes = 0, False

    def run(self, number: int, inputs: Sequence[Any], depth: int, outputs: Sequence[Tensor] = ()) -> list[Any]:
        require(depth < _DEEPEST, f"its loops or branches are nested more than {_DEEPEST} deep")
        subgraph = self._file.subgraphs[number]
        values, self._steps = dict(zip(subgraph.inputs, inputs, strict=True)), self._steps + 1 + len(subgraph.operators)
        fits = max(self._steps, literal(0).serial - self._start) < 4 * MAX_NODES
        require(fits, f"it unfolds to more than {MAX_NODES} nodes")

        rules = RULES
        if len(self._file.subgraphs) > 1:
            rules = RULES | {"RESHAPE": functools.partial(movement.reshape_of_one_row, in_loop=depth > 0)}

        def value(x: Tensor) -> Any:
            require(x in values or x.data is not None or x.is_variable or 0 in x.shape, f"nothing computes {x.name!r}")
            return (
                values[x]
                if x in values
                else literal(np.broadcast_to(np.zeros((), x.dtype), x.shape) if x.data is None else x.data)
            )

        for op in _needed(subgraph, outputs or subgraph.outputs):
            try:
                with scope(op.name or op.kind), _as_damage("it is damaged, or is used in a way that is not supported"):
                    given = [x and (self._constants.get((op, at)) or value(x)) for at, x in enumerate(op.inputs)]
                    found = self._control(op, given, depth + 1) if op.kind in CONTROL else _computed(rules, op, given)
            except ModelError as error:
                raise ModelError(f"at its {op}, {error}") from None
            for tensor, y in zip(op.outputs, found, strict=True):
                values[tensor] = y
                if isinstance(y, Value) and y.op and not depth:
                    y.name = y.name or tensor.name
        return [value(y) for y in outputs or subgraph.outputs]

    def _control(self, op: Operator, inputs: list[Any], depth: int) -> list[Any]:
        if op.kind == "WHILE":
            while layers.numbers(self.run(op.options["condition"], inputs, depth)[0])[0]:
                inputs = self.run(op.options["body"], inputs, depth)
            return inputs
        if op.kind == "IF":
            return self.run(op.options["yes" if layers.numbers(inputs[0])[0] else "no"], inputs[1:], depth)
        if op.kind == "CALL_ONCE":
            self._initializes = True
            self.run(op.options["body"], [], depth)
            self._initializes = False
        elif op.kind == "ASSIGN_VARIABLE":
            require(self._initializes, "the model keeps a state between its calls. Pass that as an input")
            self._variables[inputs[0]] = inputs[1]
        else:
            return [tuple(op.options.values()) if op.kind == "VAR_HANDLE" else self._variables[inputs[0]]]
        return []


def _computed(rules: Mapping[str, layers.Rule], op: Operator, inputs: Sequence[Any]) -> list[Any]:
    require(op.kind in rules, "the operator is not supported. If the model is from Keras, start from its .keras file")
    if op.kind in _COPYING:
        inputs = [_with_result_scale(op, inputs[0]), *inputs[1:]]
    found = rules[op.kind](op, *inputs)
    results = [layers.ACTIVATIONS[op.options.get("activation", 0)](found)] if isinstance(found, Value) else list(found)
    for at, (tensor, y) in enumerate(zip(op.outputs, results, strict=True)):
        require(not isinstance(y, Value) or min(y.shape, default=0) >= 0, "it has a negative size")
        if (quant_params := tensor.quantized) and (y.depends_on_inputs or op.kind == "QUANTIZE"):
            results[at] = ranges.in_range(
                y, *ranges.ends_of(np.dtype(quant_params.dtype), quant_params.scale, quant_params.zero)
            )
    return results


def _with_result_scale(op: Operator, x: Value) -> Value:
    """The real values that the integers of the operator's first input stand for in its result."""
    source, target = op.inputs[0], op.outputs[0]
    if not (source and source.scales == 1 and source.quantized and (target.quantized or op.kind == "CAST")):
        return x
    old, new = source.quantized, target.quantized or replace(source.quantized, scale=1.0, zero=0)
    if not old.scale or (old.scale, old.zero) == (new.scale, new.zero):
        return x
    factor, shift = ranges.rescaling(old, new)
    y = x * factor + shift
    return y if target.dtype == FLOAT else ops.rint(y)


def _input(x: Tensor, shape: Shape) -> Value:
    fits = x.dtype and x.name and 0 not in shape and len(shape) <= MAX_RANK
    require(fits, f"its input {x.name!r} is no array of numbers with a name, and with at most {MAX_RANK} axes")
    attrs = {"quantized": astuple(x.quantized)} if x.quantized else {}
    return Value(shape, x.dtype or FLOAT, Role.INPUT, x.name, attrs=attrs)


def open_tflite(data: bytes, wanted: Sequence[str] = ()) -> Source:
    with _as_damage("it is damaged"):
        file = read(data)
        main, constants = file.subgraphs[0], constants_of(file)
        mark_padding_rows(constants)
        frozen = frozen_of(constants, quantized=file.is_quantized)
    chosen = [y for y in main.outputs if y.name in wanted]
    outputs = chosen if len(chosen) == len(wanted) > 0 else main.outputs
    require(main.inputs and outputs and all(y.name for y in outputs), "it has no inputs or no outputs")
    require(len({x.name for x in main.inputs}) == len(main.inputs), "two of its inputs have one name")

    def built(shapes: Mapping[str, Shape]) -> Graph:
        inputs = tuple(_input(x, shapes[x.name]) for x in main.inputs)
        with _as_damage("it is damaged"):
            results = _Importer(file, constants).run(0, inputs, 0, outputs)
        require(all(isinstance(y, Value) for y in results), "an output is not an array of numbers")
        sized = any(op.kind in ("SHAPE", "WHILE") or op.kind.startswith("RESIZE") for op in main.operators)
        return with_safe_masks(Graph(inputs, {y.name: v for y, v in zip(outputs, results, strict=True)}, sized=sized))

    def build(shapes: Mapping[str, Shape]) -> Graph:
        try:
            return built(shapes)
        except ModelError:  # The converter may write the stored batch size into constants, and call it open.
            own = {x.name: (*x.shape[:1], *shapes[x.name][1:]) for x in main.inputs}
            if own == shapes or not main.inputs[0].shape:
                raise
            return batch.with_batch_size(batch.batched_along(built(own), 0), shapes[main.inputs[0].name][0])

    shapes = {
        x.name: tuple(-1 if n < 0 else size for n, size in zip(x.signature, x.shape, strict=True)) for x in main.inputs
    }
    dynamic_axes = {
        name: tuple(None if size > 0 else f"{name}_{axis}" if axis else "batch" for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }
    dense = [op.inputs[1] for op in main.operators if op.kind == "FULLY_CONNECTED" and op.inputs[1:]]
    return Source(
        shapes,
        build,
        dynamic_axes=dynamic_axes,
        metadata=file.metadata,
        frozen=frozen,
        folds_scaling=True,
        notice=ranges.NOTICE * file.is_quantized,
        has_folded_norms=any(BATCH_NORM.search(y.name) for op in main.operators for y in op.outputs),
        has_plain_scales=bool(dense) and all(x and x.scales == 1 for x in dense),
    )
