"""Branches and loops whose course is known before a run."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.onnx.call import Call, Rule, Term, fixed
from mslite_train.compiler.ir import Value, literal, require
from mslite_train.limits import MAX_NODES


def _truth(condition: Term) -> bool:
    require(
        isinstance(condition, Value) and not condition.depends_on_inputs, "it has control flow that depends on the data"
    )
    assert isinstance(condition, Value)
    return bool(fixed(condition).item())


def _if(call: Call, condition: Value) -> tuple[Term, ...]:
    branches = call.get("else_branch"), call.get("then_branch")
    return tuple(call.run(branches[_truth(condition)], []))


def _check_length(call: Call, count: int) -> None:
    nodes = count * len(call.get("body").node)
    require(nodes <= MAX_NODES, f"its {count} steps unroll to {nodes} nodes, and the limit is {MAX_NODES}")


def _tensors(terms: Sequence[Term]) -> list[Value]:
    return [term for term in terms if isinstance(term, Value)]


def _loop(call: Call, most: Value | None = None, going: Term | None = None, *carried: Term) -> tuple[Term, ...]:
    require(not (most and most.depends_on_inputs), "it has control flow that depends on the data")
    count, state, steps = call.numbers(most, default=[2**62])[0], list(carried), []
    condition: Term = going or literal(True)
    if going is None:
        _check_length(call, count)
    for step in range(count):
        if going is not None and not _truth(condition):
            break
        _check_length(call, step)
        condition, *results = call.run(call.get("body"), [literal(step, np.int64), condition, *state])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return *state, *(ops.stack(_tensors(parts), 0) for parts in zip(*steps, strict=True))


def _scan(call: Call, *inputs: Value) -> tuple[Term, ...]:
    require(call.opset >= 9, "opset 8 has another Scan, which is not supported")
    count = call.get("num_scan_inputs")
    state, steps = list[Term](inputs[:-count]), []
    axes, turned = (call.get(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    length = inputs[-1].shape[axes[-1]]
    _check_length(call, length)
    for step in range(length):
        scanned = zip(inputs[-count:], axes, turned, strict=True)
        results = call.run(
            call.get("body"),
            [*state, *(ops.select(x, at, length - 1 - step if back else step) for x, at, back in scanned)],
        )
        state = results[: len(state)]
        steps.append(results[len(state) :])
    axes, turned = (call.get(f"scan_output_{name}", [0] * len(steps[0])) for name in ("axes", "directions"))
    outputs = zip(zip(*steps, strict=True), axes, turned, strict=True)
    return *state, *(ops.stack(_tensors(parts[:: -1 if back else 1]), at) for parts, at, back in outputs)


RULES: dict[str, Rule] = {"If": _if, "Loop": _loop, "Scan": _scan}
