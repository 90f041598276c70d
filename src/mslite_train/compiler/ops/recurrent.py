"""Recurrent layers, unrolled. Gates are in ONNX's order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from mslite_train.compiler.ir import Value, ancestors, require
from mslite_train.compiler.ops.contractions import numpy_matmul
from mslite_train.compiler.ops.movement import narrow, select, split, stack, unsqueeze
from mslite_train.compiler.ops.pointwise import where
from mslite_train.limits import MAX_NODES

Function: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True)
class Cell:
    """What one direction of a layer does with its state. `loop` and `bias` have a row for each unit of each gate."""

    loop: Value
    bias: Value | None
    activations: Sequence[Function]
    peepholes: Value | None = None
    reset_after: bool = True

    def recurred(self, state: Value, start: int = 0, gates: int | None = None) -> Value:
        width = self.loop.shape[1]
        part = start * width, gates * width if gates else self.loop.shape[0]
        y = numpy_matmul(state, narrow(self.loop, 0, *part), flip_b=True)
        return y if self.bias is None else y + narrow(self.bias, 0, *part)


def _gates(x: Value, count: int) -> list[Value]:
    return split(x, -1, [x.shape[-1] // count] * count)


def simple_step(cell: Cell, fed: Value, hidden: Value) -> list[Value]:
    return [cell.activations[0](fed + cell.recurred(hidden))]


def gru_step(cell: Cell, fed: Value, hidden: Value) -> list[Value]:
    gate, squash = cell.activations
    *inner, new = _gates(fed, 3)
    old = _gates(cell.recurred(hidden), 3) if cell.reset_after else _gates(cell.recurred(hidden, 0, 2), 2)
    keep, reset = (gate(a + b) for a, b in zip(inner, old, strict=False))
    candidate = squash(new + (reset * old[2] if cell.reset_after else cell.recurred(reset * hidden, 2, 1)))
    return [candidate + keep * (hidden - candidate)]


def lstm_step(cell: Cell, fed: Value, hidden: Value, memory: Value) -> list[Value]:
    gate, squash_in, squash_out = cell.activations
    let_in, let_out, keep, candidate = _gates(fed + cell.recurred(hidden), 4)
    peep = _gates(cell.peepholes, 3) if cell.peepholes else None
    if peep:
        let_in, keep = let_in + peep[0] * memory, keep + peep[2] * memory
    memory = gate(keep) * memory + gate(let_in) * squash_in(candidate)
    return [gate(let_out + peep[1] * memory if peep else let_out) * squash_out(memory), memory]


def unroll(
    step: Callable[..., list[Value]],
    cell: Cell,
    fed: Value,
    states: list[Value],
    lengths: Value | None,
    *,
    reverse: bool,
) -> list[Value]:
    """All hidden states, time first, and the last of each state. Past its length, a row keeps its state and gives 0."""
    count, outputs = fed.shape[0], dict[int, Value]()
    for time in range(count)[:: -1 if reverse else 1]:
        new = step(cell, select(fed, 0, time), *states)
        if len(outputs) == 1:  # In the first step, a state of zeros saves some.
            before = {fed, cell.loop, *filter(None, (cell.bias, cell.peepholes)), *states}
            nodes = count * len(set(ancestors(new, before)) - before)
            require(nodes <= MAX_NODES, f"its {count} steps unroll to {nodes} nodes, and the limit is {MAX_NODES}")
        outputs[time] = new[0]
        if lengths:
            going = unsqueeze(lengths > time, 1)
            outputs[time], new = where(going, new[0], 0), [where(going, a, b) for a, b in zip(new, states, strict=True)]
        states = new
    return [stack([outputs[time] for time in range(count)], 0), *states]
