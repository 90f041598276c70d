"""The rules for If, Loop and Scan. A loop is unrolled during the import.

So its condition and its trip count may depend on sizes and constants, but not on the data. If the condition of an `If`
does, the graph gets both branches.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from mslite_train.compiler import ops
from mslite_train.compiler.frontends.branches import select_branch
from mslite_train.compiler.frontends.onnx.call import Call, OnnxValue, Rule, constant_data
from mslite_train.compiler.ir import Role, Value, literal, require
from mslite_train.errors import ModelError
from mslite_train.limits import MAX_NODES

_DEPENDS_ON_DATA = "its number of steps depends on the data"
_UNLIMITED_TRIPS = 2**62


def _is_true(condition: OnnxValue) -> bool:
    if not isinstance(condition, Value) or condition.depends_on_inputs:
        raise ModelError(_DEPENDS_ON_DATA)
    return bool(constant_data(condition).item())


def _if(call: Call, condition: Value) -> tuple[OnnxValue, ...]:
    then_branch = functools.partial(call.import_subgraph, call.get("then_branch"), [])
    else_branch = functools.partial(call.import_subgraph, call.get("else_branch"), [])
    if not condition.depends_on_inputs:
        return tuple(then_branch() if _is_true(condition) else else_branch())
    try:
        return tuple(select_branch(condition, then_branch, else_branch))
    except ModelError:
        if not _compares_setting(condition):
            raise
        return _with_setting_required(condition, then_branch())


def _compares_setting(condition: Value) -> bool:
    """Whether the condition is that a scalar integer input of the model equals a constant."""
    if condition.op is not ops.equal or condition.rank:
        return False
    setting, number = condition.inputs
    return setting.role is Role.INPUT and setting.dtype.kind == "i" and number.literal_data is not None


def _with_setting_required(condition: Value, results: Sequence[OnnxValue]) -> tuple[Value, ...]:
    """Return the results of the then-branch alone, and restrict the input to the one value that leads there.

    Each branch may be made for inputs of another size, as for 16 kHz and 8 kHz of audio. An export that does not check
    the ranges of its inputs gives NaN for another value.
    """
    setting, number = condition.inputs
    required = int(constant_data(number).item())
    setting.attrs = {**setting.attrs, "range": (required, required)}
    floats = [y for y in results if isinstance(y, Value) and y.dtype.kind == "f"]
    require(len(floats) == len(results), "only its first branch fits these inputs, and that gives other than floats")
    return tuple(ops.where(condition, y, np.nan) for y in floats)


def _check_unrolled_size(call: Call, step_count: int) -> None:
    nodes = step_count * len(call.get("body").node)
    require(nodes <= MAX_NODES, f"its {step_count} steps unroll to {nodes} nodes, and the limit is {MAX_NODES}")


def _stack_steps(steps: Sequence[OnnxValue], axis: int) -> Value:
    return ops.stack([step for step in steps if isinstance(step, Value)], axis)


def _loop(
    call: Call, max_trips: Value | None = None, first_condition: OnnxValue | None = None, *initial_state: OnnxValue
) -> tuple[OnnxValue, ...]:
    """The body takes the step, a condition and the state. It returns a condition, the state and its scan outputs."""
    require(not (max_trips and max_trips.depends_on_inputs), _DEPENDS_ON_DATA)
    trip_count = call.numbers(max_trips, default=[_UNLIMITED_TRIPS])[0]
    has_condition = first_condition is not None
    condition: OnnxValue = first_condition or literal(True)
    if not has_condition:
        _check_unrolled_size(call, trip_count)
    state = list(initial_state)
    outputs_by_step = []
    for step in range(trip_count):
        if has_condition and not _is_true(condition):
            break
        _check_unrolled_size(call, step)
        condition, *results = call.import_subgraph(call.get("body"), [literal(step, np.int64), condition, *state])
        state = results[: len(state)]
        outputs_by_step.append(results[len(state) :])
    scan_outputs = [_stack_steps(steps, 0) for steps in zip(*outputs_by_step, strict=True)]
    return *state, *scan_outputs


def _scan(call: Call, *inputs: Value) -> tuple[OnnxValue, ...]:
    """The inputs are the state and then the scanned tensors. The body takes the state and a slice of each of those."""
    require(call.opset >= 9, "opset 8 has another Scan, which is not supported")
    scanned_count = call.get("num_scan_inputs")
    state = list[OnnxValue](inputs[:-scanned_count])
    scanned = inputs[-scanned_count:]
    input_axes = call.get("scan_input_axes", [0] * scanned_count)
    input_directions = call.get("scan_input_directions", [0] * scanned_count)
    length = inputs[-1].shape[input_axes[-1]]
    _check_unrolled_size(call, length)

    outputs_by_step = []
    for step in range(length):
        slices = [
            ops.select(x, axis, length - 1 - step if backwards else step)
            for x, axis, backwards in zip(scanned, input_axes, input_directions, strict=True)
        ]
        results = call.import_subgraph(call.get("body"), [*state, *slices])
        state = results[: len(state)]
        outputs_by_step.append(results[len(state) :])

    output_count = len(outputs_by_step[0])
    output_axes = call.get("scan_output_axes", [0] * output_count)
    output_directions = call.get("scan_output_directions", [0] * output_count)
    steps_by_output = zip(*outputs_by_step, strict=True)
    scan_outputs = [
        _stack_steps(steps[::-1] if backwards else steps, axis)
        for steps, axis, backwards in zip(steps_by_output, output_axes, output_directions, strict=True)
    ]
    return *state, *scan_outputs


RULES: dict[str, Rule] = {"If": _if, "Loop": _loop, "Scan": _scan}
