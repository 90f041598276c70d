"""A node of a .ms source that no other operator stands for. Only the .ms backend can write it."""

from __future__ import annotations

from mslite_train.compiler.ir import Op, Value


def _first_axis(y: Value, position: int, axis: int) -> int | None:
    """MindSpore Lite's operators take the batch first, unless they are told to work along that axis."""
    return (
        0
        if axis == 0 and y.inputs[position].depends_on_inputs and y.attrs["node"].attrs.get("axis") not in (0, (0,))
        else None
    )


# `node` is the file's, and `tensors` are those of its inputs and outputs. The inputs at `positions` are the value's,
# and the others constants. The value is the node's output number `output`.
native = Op("native", lambda *inputs, shape, dtype, **_: (shape, dtype), None, axis=_first_axis)
