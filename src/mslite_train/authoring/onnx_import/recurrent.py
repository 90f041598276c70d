"""LSTM and GRU, unrolled. The converter has no GRU, and its LSTM crashes on what PyTorch writes."""

from __future__ import annotations

from collections.abc import Callable

from mslite_train.authoring.onnx_import.values import Call, Placed, Rule, Term, place
from mslite_train.errors import ModelError
from mslite_train.msfile.builder import Builder
from mslite_train.msfile.enums import Activation

# Takes the gates' inputs from the sequence, those from the hidden state, and the states. Returns the new states.
Cell = Callable[[Builder, int, int, list[int]], list[int]]


def _gates(b: Builder, x: int, count: int) -> list[int]:
    width = b.shape(x)[1] // count
    return [b.narrow(x, 1, number * width, width) for number in range(count)]


def _lstm(b: Builder, fed: int, recurred: int, states: list[int]) -> list[int]:
    *gates, candidate = _gates(b, b.add(fed, recurred), 4)
    let_in, let_out, keep = (b.activation(gate, Activation.SIGMOID) for gate in gates)
    memory = b.add(b.mul(keep, states[1]), b.mul(let_in, b.activation(candidate, Activation.TANH)))
    return [b.mul(let_out, b.activation(memory, Activation.TANH)), memory]


def _gru(b: Builder, fed: int, recurred: int, states: list[int]) -> list[int]:
    *gates, (new, old) = zip(_gates(b, fed, 3), _gates(b, recurred, 3), strict=True)
    keep, reset = (b.activation(b.add(*pair), Activation.SIGMOID) for pair in gates)
    candidate = b.activation(b.add(new, b.mul(reset, old)), Activation.TANH)
    return [b.add(candidate, b.mul(keep, b.sub(states[0], candidate)))]


def _unrolled(cell: Cell, state_count: int, **required: int) -> Rule:
    def rule(call: Call) -> list[Term]:
        b, attrs = call.b, dict(call.attrs)
        direction, width = attrs.pop("direction", "forward"), attrs.pop("hidden_size")
        unusual = {name: value for name, value in attrs.items() if value} != required
        if unusual or call.optional(4) is not None or call.optional(7) is not None:
            raise ModelError("only PyTorch's kind of cell is supported, on sequences of one length")
        x, runs = place(b, call.terms[0]), []

        def part(tensor: int, number: int) -> int:
            return b.squeeze(b.narrow(tensor, 0, number, 1), [0])

        for side, backward in enumerate({"forward": [0], "reverse": [1], "bidirectional": [0, 1]}[direction]):
            _, weights, loop, bias, _, *given = (
                None if term is None or not position else part(place(b, term), side)
                for position, term in enumerate(map(call.optional, range(5 + state_count)))
            )
            if weights is None or loop is None:
                raise ModelError("it has no weights")
            fed, size = b.emit("MatMulFusion", x, weights, transpose_b=True), b.shape(loop)[0]
            fed = fed if bias is None else b.add(fed, b.narrow(bias, 0, 0, size))
            zeros = b.mul(b.narrow(part(fed, 0), 1, 0, width), 0.0)
            states, steps = [zeros if state is None else b.add(zeros, state) for state in given], {}
            for step in range(b.shape(x)[0])[:: -1 if backward else 1]:
                recurred = b.emit("MatMulFusion", states[0], loop, transpose_b=True)
                recurred = recurred if bias is None else b.add(recurred, b.narrow(bias, 0, size, size))
                states = cell(b, part(fed, step), recurred, states)
                steps[step] = states[0]
            runs.append([b.stack([steps[step] for step in sorted(steps)], 0), *states])
        results = (b.stack(list(sides), int(not at)) for at, sides in enumerate(zip(*runs, strict=True)))
        return [Placed.plain(b, result) for result in results]

    return rule


RULES: dict[str, Rule] = {"LSTM": _unrolled(_lstm, 2), "GRU": _unrolled(_gru, 1, linear_before_reset=1)}
